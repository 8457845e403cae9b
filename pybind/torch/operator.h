// A call of one of ATen's operations that needs neither Python nor the GIL.
// kiln._torch.translate.native decides which calls can be made so, and how.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "pybind/torch/values.h"

namespace kiln::python {

// How one argument is made.
struct OperatorArgument {
  enum class Form : uint8_t {
    kBits,    // `number` as it is
    kTensor,  // these three: the pick whose place in the call's list is `number`
    kInt,
    kFloat,
    kUndefined,  // a tensor that is none, where the schema allows no optional
    kText,
    kList,
    kSome,  // an optional that holds the one item
  };

  Form form;
  int64_t number;
  std::string text;
  std::vector<OperatorArgument> items;
};

class Operator {
 public:
  enum class Route : uint8_t {
    kDispatcher,
    // The dispatcher's C interface refuses a Scalar. These call the shim of that name instead.
    kScaledProduct,  // three tensors, beta and alpha, as in addmm
    kItem,           // the one element of a tensor of float32, float64, int64 or bool
    // It also reads the types of results in reverse order, so it fails where those differ.
    kAttention,  // flash attention or cuDNN's, which return four tensors, two ints, three tensors
    kReserve,    // no operator: ReserveRandomWords() of a device and a count, into a new tensor
    // These need nothing of PyTorch's.
    kSame,    // returns its tensor
    kAssert,  // fails if its number is 0
  };
  enum class Return : uint8_t { kTensor, kTensorList, kInt, kFloat };

  // What was returned, with lists spread out. A tensor is an opaque value that the caller owns.
  using Results = absl::InlinedVector<KilnValue, 10>;

  // Needs the GIL. For a shim, `overload` is the whole name of the operator that it stands for.
  Operator(Route route, std::string name, std::string overload,
           std::vector<OperatorArgument> arguments, std::vector<Return> returns);

  // False if the call failed or was not made. PyTorch's C interface does not tell the exception.
  bool Call(std::span<const Pick> picks, Values values, Results& results) const;

 private:
  struct Given;

  bool Dispatch(Given& given, Results& results) const;
  bool MultiplyAndScale(const Given& given, Results& results) const;
  bool Attend(Given& given, Results& results) const;
  bool ReadItem(const Given& given, Results& results) const;
  bool Reserve(Given& given, Results& results) const;
  Boxed Box(const OperatorArgument& argument, Given& given) const;
  void Unbox(Return type, Boxed boxed, Results& results) const;

  const TorchValues* torch_ = &TorchValues::Get();
  Route route_;
  std::string name_;
  std::string overload_;
  std::vector<OperatorArgument> arguments_;
  std::vector<Return> returns_;
  void* shim_ = nullptr;
};

}  // namespace kiln::python
