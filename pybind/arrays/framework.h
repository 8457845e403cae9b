// The libraries whose arrays Kiln takes and returns. Kiln is linked against none of them: it meets
// each through the first array that a caller hands over.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory_resource>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "codegen/support/abi_types.h"
#include "ir/expr/dtype.h"
#include "kiln/abi.h"
#include "runtime/gpu/deferred_faults.h"
#include "runtime/support/error.h"

namespace kiln::python {

namespace nb = nanobind;

// Memory that lasts for one call.
using Arena = std::pmr::monotonic_buffer_resource;

class Framework;

// What goes with a borrowed array.
struct BorrowInfo {
  nb::object keep;                  // must outlive the call, besides the array itself
  const char* read_only = nullptr;  // if the array must not be written: "is read-only", or why
  Framework* sharer = nullptr;      // another library that uses this memory, in its own stream
  bool in_unknown_streams = false;  // others may be using it in streams that Kiln cannot name
};

// Methods need the GIL unless they say otherwise. The defaults use Kiln's own allocator, threads
// and Array, on the default stream.
class Framework {
 public:
  virtual ~Framework() = default;

  // Sets the tensor and the owner of `value`, without a copy of the elements. A refusal is a
  // predicate, "is a masked array", for the caller to give a subject.
  virtual absl::Status Borrow(nb::handle array, Arena& arena, KilnValue& value,
                              BorrowInfo& borrow) = 0;

  // An object that keeps the present memory of `array` alive, whatever becomes of the array.
  virtual nb::object Pin(nb::handle array) { return nb::borrow(array); }

  // Null unless every way to the elements of `array` leads through Kiln. It needs no GIL.
  virtual runtime::MemoryOwner OwnerOf(nb::handle /*array*/) const { return nullptr; }

  // The stream in whose order the library uses and frees its memory on a GPU.
  virtual void* Stream(KilnDevice /*device*/) { return nullptr; }

  // Whether memory may be used again elsewhere as soon as Kiln lets go of an array.
  virtual bool IgnoresStreamOrder() const { return false; }

  // Whether memory that is freed while a stream is captured stays reserved for that graph.
  virtual bool KeepsMemoryForGpuGraphs() const { return true; }

  // For an array that a function has captured, when the context's stream is captured into a graph.
  virtual runtime::Error PrepareForGpuGraph(nb::handle /*array*/, const KilnContext& /*context*/) {
    return {};
  }

  // As in KilnContext. They have the GIL in a call on the CPU, but not in one on a GPU.
  virtual KilnStatus Allocate(KilnContext* context, KilnValue* value, int32_t purpose);
  virtual void Free(KilnContext* context, KilnValue* value);

  // Never has the GIL.
  virtual void ParallelFor(int64_t count, KilnTasks tasks, const void* closure);

  // Makes an array of a result of Allocate, which it consumes even if it throws. `like` is an
  // argument from this library, if there was one.
  virtual nb::object Adopt(KilnValue& result, nb::handle like);

  virtual void NoteWrite(nb::handle /*array*/) {}
};

// Null if `object` is no array.
Framework* FrameworkOf(nb::handle object);

// Describes `array` in `value`, as Framework::Borrow does, and marks it if it must not be written.
absl::Status BorrowArray(nb::handle array, Framework& framework, Arena& arena, KilnValue& value,
                         BorrowInfo& borrow);

// `refusal` with a subject: "norm: argument 'x' is a masked array".
absl::Status Blame(const std::string& function, const std::string& argument,
                   const absl::Status& refusal);

// Each is null unless `type` is an array type of that library.
Framework* MatchNumPy(nb::handle type);
Framework* MatchTorch(nb::handle type);
Framework* MatchCuPy(nb::handle type);
Framework* MatchKiln(nb::handle type);
Framework* MatchDlpack(nb::handle type);

// Imports NumPy if need be.
Framework& NumPyFramework();
Framework& KilnFramework();

bool IsNumPy(const Framework* framework);

// `framework` is that of `object`.
bool IsNumPyScalar(nb::handle object, const Framework* framework);
std::optional<DType> NumPyScalarType(nb::handle scalar);

// Conversions for numpy.dtype. The second is null, with no error pending, if the type is not
// NumPy's and ml_dtypes is not installed.
std::optional<DType> FromNumPyType(nb::handle dtype);
nb::handle ToNumPyType(DType type);

// Whether `type` derives from the class `name` of a module that is already imported.
bool DerivesFrom(nb::handle type, const char* module, const char* name);

// "cpu", "cuda:0"
std::string DeviceName(KilnDevice device);

constexpr bool SameDevice(KilnDevice a, KilnDevice b) { return a.type == b.type && a.id == b.id; }

// Points `tensor`, which has its type, rank and shape, at copies of its shape and strides, and
// turns the strides into elements if they are `in_bytes`. A stride that no element depends on
// becomes the row-major one, since libraries leave anything there.
absl::Status KeepLayout(KilnTensor& tensor, bool in_bytes, Arena& arena);

// The bytes from the first element of a tensor with no negative stride to the end of its last, or
// nothing if that overflows.
std::optional<int64_t> SpanBytes(const KilnTensor& tensor);

bool IsEmpty(const KilnTensor& tensor);

absl::Status RefuseElementType(const std::string& name);

// The first line of a library's complaint. Throws again what is no Exception, such as Ctrl-C.
std::string Complaint(nb::python_error& error);

// Reports that `value` could not be allocated.
KilnStatus ReportOutOfMemory(KilnContext* context, const KilnValue& value);

}  // namespace kiln::python
