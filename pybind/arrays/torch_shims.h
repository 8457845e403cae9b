// What Kiln needs of PyTorch's stable C interface, found in the running process.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/expr/dtype.h"
#include "kiln/abi.h"

namespace kiln::python {

// An AtenTensorHandle: the address of an at::Tensor.
using TensorHandle = void*;

// The at::Tensor that a tensor object holds right after its header, unless TorchShims::from_object
// is set. PyTorch does not promise that, but an argument costs eight times as much the stable way.
inline TensorHandle PayloadOf(nanobind::handle tensor) { return tensor.ptr() + 1; }

// The C++ types of ATen's own allocating functions, which its shims reach through the dispatcher.
namespace aten {
struct IntArrayRef {
  const int64_t* data;
  size_t size;
};
struct OptionalDevice {
  int8_t type;
  int8_t index;
  bool is_set;
};
struct TensorBase {
  // Having one makes it return through memory, as ATen's does.
  ~TensorBase() {}  // NOLINT(modernize-use-equals-default)
  void* implementation;
};
}  // namespace aten

// A StableIValue: one argument or result of the dispatcher.
using Boxed = uint64_t;

// Only those that take or give a Python object need the GIL. Those that return int32_t return 0 for
// success.
struct TorchShims {
  // Imports PyTorch, and so needs the GIL the first time.
  static const TorchShims& Get();

  // Null before that. It needs no GIL.
  static const TorchShims* IfLoaded();

  // Null if this PyTorch lacks it.
  void* Find(const std::string& name) const;

  // The number that stands for "dtype_float32", "layout_strided" and the like.
  std::optional<int32_t> CodeOf(const std::string& name) const;

  bool (*grad_enabled)();

  int32_t (*share)(TensorHandle tensor, TensorHandle* same);
  int32_t (*new_undefined)(TensorHandle* tensor);
  int32_t (*release)(TensorHandle tensor);
  int32_t (*reinterpret)(TensorHandle tensor, int64_t rank, const int64_t* shape,
                         const int64_t* strides, int64_t offset, TensorHandle* view);
  int32_t (*empty_strided)(int64_t rank, const int64_t* shape, const int64_t* strides,
                           int32_t dtype, int32_t device_type, int32_t device_index,
                           TensorHandle* tensor);

  int32_t (*is_defined)(TensorHandle tensor, bool* defined);
  int32_t (*data_of)(TensorHandle tensor, void** data);
  int32_t (*rank_of)(TensorHandle tensor, int64_t* rank);
  int32_t (*shape_of)(TensorHandle tensor, int64_t** shape);
  int32_t (*strides_of)(TensorHandle tensor, int64_t** strides);
  int32_t (*dtype_of)(TensorHandle tensor, int32_t* dtype);
  int32_t (*device_type_of)(TensorHandle tensor, int32_t* type);
  int32_t (*device_index_of)(TensorHandle tensor, int32_t* index);

  // It consumes the arguments on `stack`, even if it fails, and leaves the results there.
  int32_t (*dispatch)(const char* name, const char* overload, Boxed* stack, uint64_t version);
  int32_t (*new_list)(size_t capacity, void** list);
  int32_t (*append)(void* list, Boxed item);
  int32_t (*size_of_list)(void* list, size_t* size);
  int32_t (*item_of_list)(void* list, size_t index, Boxed* item);
  int32_t (*delete_list)(void* list);  // but not its items
  int32_t (*new_text)(const char* bytes, size_t size, void** text);

  // Each of these may be null, as in an earlier release or a build without a GPU.
  int32_t (*new_boxed)(Boxed** boxed);
  bool (*print_failures)(bool print);  // in this thread; returns the old setting
  int32_t (*current_stream)(int32_t device_index, void** stream);
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain,
                          void (*run)(int64_t begin, int64_t end, void* closure), void* closure);
  int32_t (*thread_count)(uint32_t* count);
  bool (*is_profiling)();  // if it is there, so are the next two
  int32_t (*begin_range)(const char* name, void* keywords, const void* inputs, uint64_t count,
                         void** range);
  int32_t (*end_range)(void* range);
  // They take half the time of empty_strided, and throw where it would print.
  aten::TensorBase (*empty_on_cpu)(aten::IntArrayRef shape, aten::IntArrayRef strides, int8_t dtype,
                                   bool pinned);
  aten::TensorBase (*empty_on_gpu)(aten::IntArrayRef shape, aten::IntArrayRef strides, int8_t dtype,
                                   aten::OptionalDevice device);

  // Null if PayloadOf() serves.
  int32_t (*from_object)(void* object, TensorHandle* tensor);
  // One of these two is set: the first from PyTorch 2.14, and THPVariable_Wrap before.
  int32_t (*to_object)(TensorHandle tensor, void* type, void** object);
  PyObject* (*wrap)(TensorHandle tensor);

  // Of the running PyTorch, whose schemas are the ones that calls are made by.
  uint64_t version;
  int32_t cpu;
  int32_t cuda;                      // also under ROCm
  int32_t gpu_type;                  // what `cuda` is to Kiln
  std::vector<KilnDataType> dtypes;  // by ATen's number; no bits for one that Kiln lacks
  std::array<int32_t, kElementTypeCount> dtype_codes;  // by Kiln's type

  void* library;
};

}  // namespace kiln::python
