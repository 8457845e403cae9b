// One call from Python to a compiled function: its arguments, its context and its results.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "backends/program.h"
#include "kiln/abi.h"
#include "pybind/arrays/framework.h"
#include "runtime/support/error.h"

namespace kiln {
class Replayer;
}  // namespace kiln

namespace kiln::python {

// It lives on the stack, and a call with a few arguments takes nothing from the heap.
class Call {
 public:
  Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  void AddInteger(nb::handle object, int64_t value);
  void AddFloat(nb::handle object, double value);

  // A refusal is a predicate, as that of Framework::Borrow. A `captured` array has a say in the
  // kind of the results only if the caller passed no array.
  absl::Status AddArray(nb::handle array, Framework& framework, bool captured = false);

  // Has the function fill `array`, in place of a new result. It comes after all the arguments.
  absl::Status SupplyResult(size_t result, nb::handle array, Framework& framework);

  // Keeps the first `count` arguments.
  void Truncate(size_t count);

  std::span<const KilnValue> arguments() const { return values_; }
  nb::handle object(size_t argument) const { return sources_[argument].object; }
  const BorrowInfo& borrow(size_t argument) const { return sources_[argument].borrow; }
  Arena& arena() { return arena_; }

  // That of the arrays; null if there is none.
  const KilnDevice* device() const;

  // False for KILN_MISMATCH, after which another function may be tried. Throws other failures.
  bool Run(const EntryPoint& function, Replayer* replayer = nullptr);

  // Throws the failure of the last Run.
  [[noreturn]] void RaiseFailure() const;

  // Of a Run that succeeded.
  nb::handle result(size_t index) const { return results_[index]; }

 private:
  struct Source {
    nb::object object;
    Framework* framework = nullptr;  // null for a scalar
    BorrowInfo borrow;
    bool captured = false;
    std::optional<size_t> result;  // the one that it is supplied for
  };

  bool IsWritten(const Signature& signature, size_t source) const;
  std::string LabelOf(const Signature& signature, size_t source) const;
  const Source* SuppliedFor(size_t result) const;
  int32_t ArgumentCount() const { return static_cast<int32_t>(values_.size() - supplied_count_); }

  KilnDevice ChooseDevice(const Signature& signature) const;
  void ChooseFramework(KilnDevice device);
  static KilnStatus AllocateFromLender(KilnContext* context, KilnValue* value, int32_t purpose);
  KilnContext MakeContext(KilnDevice device);
  KilnStatus RunOnGpu(const EntryPoint& function, Replayer* replayer, KilnContext& context,
                      std::span<KilnValue> results);
  runtime::Error PrepareForCapture(KilnContext& context, bool on_lenders_stream);
  bool CanDeferFaults(const Signature& signature) const;
  runtime::Error ScreenArguments(KilnContext& context, bool defers, bool captures);
  void MarkCheckPending(const Signature& signature, KilnDevice device);
  void ExplainReadOnly(const Signature& signature);
  void FreeResults(KilnContext& context, std::span<KilnValue> results, size_t first) const;
  void AdoptResults(const Signature& signature, KilnContext& context, std::span<KilnValue> results);

  alignas(std::max_align_t) std::array<std::byte, 4096> buffer_;
  Arena arena_;
  std::pmr::vector<KilnValue> values_;
  std::pmr::vector<Source> sources_;
  std::pmr::vector<nb::object> results_;
  size_t supplied_count_ = 0;  // the last of the values and sources

  // The library that lends its stream, allocator and threads, and one of its arrays, if any.
  Framework* lender_ = nullptr;
  nb::handle like_;
  std::pmr::vector<void*> own_scratch_;  // in a capture, the owners that are not the lender's

  uint64_t faults_before_ = 0;
  KilnStatus status_ = KILN_OK;
  std::pmr::string message_;
};

// For a message: "argument 'x'", or "argument 2" if it has no name.
std::string ArgumentLabel(const Signature& signature, size_t index);

}  // namespace kiln::python
