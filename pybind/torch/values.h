// PyTorch's tensors and Python's objects as the values of a compiled graph, and back.
//
// The owner of a tensor is a TensorHandle. So is that of an opaque value that is an ordinary
// tensor, which native code can then pass on. Any other opaque value is owned by its Python object.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backends/support/signature.h"
#include "kiln/abi.h"
#include "pybind/arrays/framework.h"
#include "pybind/arrays/torch_shims.h"

namespace kiln::python {

using Values = std::span<const KilnValue>;

// How one object is made from a list of values.
struct Pick {
  int place = -1;  // none stands for None
  bool is_bool = false;
  // If not empty, the object is a view of that tensor. The places of its sizes, of its strides, and
  // of its offset from the tensor's first element.
  std::vector<int> view;
};

struct ReleaseTensor {
  void operator()(TensorHandle tensor) const { TorchShims::Get().release(tensor); }
};
using OwnedTensor = std::unique_ptr<void, ReleaseTensor>;

class TorchValues {
 public:
  // Imports PyTorch.
  static const TorchValues& Get();

  Framework& framework() const { return *framework_; }
  const TorchShims& shims() const { return shims_; }

  // These need the GIL.

  // A value that owns its tensor or object until Release(). Shapes and strides go into `arena`.
  KilnValue Hold(nb::handle object, ValueType::Kind kind, Arena& arena) const;

  // A quicker way to take a tensor that is known to have no pending negation and no tangent. The
  // value owns nothing, and lasts as long as `object`. False if only Hold() can tell.
  bool Borrow(nb::handle object, Arena& arena, KilnValue& value) const;

  TensorHandle NewHandle(nb::handle tensor) const;

  // The values stay as they are.
  nb::object Make(const Pick& pick, Values values) const;

  // Whether a TorchDispatchMode is watching this thread, and whether its tensors may have tangents.
  bool InDispatchMode() const;
  bool InForwardMode() const;

  // These do not.

  // Makes `value` the tensor, with `tensor` as its owner. False if kernels could not read it.
  bool Describe(TensorHandle tensor, Arena& arena, KilnValue& value) const;

  // Of an opaque value.
  static bool HasHandle(const KilnValue& value);
  static bool IsNone(const KilnValue& value);

  // Null if the value is no tensor, or one that only Python can pass on.
  OwnedTensor TensorOf(const Pick& pick, Values values) const;

  void Release(const KilnValue& value) const;

 private:
  TorchValues();
  bool IsOrdinaryTensor(nb::handle object) const;

  const TorchShims& shims_ = TorchShims::Get();
  Framework* framework_;
  nb::object tensor_type_;
  nb::object parameter_type_;
  nb::object count_modes_;
  nb::object forward_ad_;
  nb::object current_level_ = nb::steal(PyUnicode_InternFromString("_current_level"));
};

}  // namespace kiln::python
