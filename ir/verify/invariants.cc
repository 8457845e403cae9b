#include "ir/verify/invariants.h"

#include <algorithm>
#include <string>

#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/status.h"
#include "ir/expr/traverse.h"
#include "ir/expr/typing.h"
#include "ir/text/print.h"

namespace kiln {
namespace {

// A kernel gives the position of an argmin or argmax a machine type, which a buffer can hold.
bool ReducesMachinePositions(Expr node) {
  return (node->op == Op::kReduce || node->op == Op::kScan) && ElementOf(node).size() == 2 &&
         IsInteger(ElementOf(node)[1]->dtype) &&
         (ReducerOf(node) == Reducer::kArgMin || ReducerOf(node) == Reducer::kArgMax);
}

// For the nodes that VerifyTyping() refuses in a stage.
bool IsWellTypedWhenLowered(Expr node) {
  const OpInfo& info = Info(node->op);
  if (info.arity >= 0 && std::ssize(node->operands) != info.arity) return false;
  switch (node->op) {
    case Op::kSymbol:
    case Op::kVariable:
      return true;
    case Op::kReduce:
    case Op::kScan:
      return PartOf(node) < 2 && node->dtype == ElementOf(node)[PartOf(node)]->dtype;
    case Op::kUpdate:
      return node[0]->dtype == DType::kBool && node->dtype == node[1]->dtype;
    case Op::kLane:
    case Op::kStride:
    case Op::kAddress:
      return node->dtype == DType::kIndex;
    case Op::kCheck:
      return node[0]->dtype == DType::kBool && node[1]->dtype == DType::kBool;
    case Op::kExtractLane:
    case Op::kSwapLanes:
    case Op::kShiftLanes:
    case Op::kShuffle:
    case Op::kMatch:
    case Op::kTranspose:
      return !node->operands.empty() && node->dtype == node->operands.back()->dtype;
    case Op::kWiden:
      if (IsFloat8(node[0]->dtype)) return node->dtype == DType::kFloat16;
      return IsHalf(node[0]->dtype) && node->dtype == DType::kFloat32;
    case Op::kWidenBytes:
      return IsInteger(node[0]->dtype) && ByteSize(node[0]->dtype) == 1 && IsHalf(node->dtype);
    case Op::kTileProduct:
      return node[0]->dtype == DType::kFloat32 && IsHalf(node[1]->dtype) &&
             node[2]->dtype == node[1]->dtype && node[3]->dtype == node[1]->dtype;
    case Op::kNarrow:
      return node[0]->dtype == DType::kFloat32 && IsHalf(node->dtype);
    case Op::kFallback:
      return node[0]->dtype == DType::kBool && node->dtype == node[2]->dtype;
    default:
      return ResultType(node->op, node->operands) == node->dtype;
  }
}

absl::Status VerifyAxis(const IterationSpace& space, Expr axis) {
  const auto position = static_cast<size_t>(axis->payload);
  const size_t rank = space.kept.size();
  if (position < rank + space.reduced.size() &&
      axis[0] == (position < rank ? space.kept[position] : space.reduced[position - rank])) {
    return absl::OkStatus();
  }
  return ValueError("i", position, " with extent ", ToString(axis[0]), " is not an axis of ",
                    ShapeToString(space.kept), " reducing ", ShapeToString(space.reduced));
}

}  // namespace

absl::Status VerifyNode(Expr node, const ExprPool& pool) {
  if (node->pool != &pool) return ValueError(ToString(node), " belongs to another pool");
  if (AllowedInStages(node->op) && node->op != Op::kSymbol && !ReducesMachinePositions(node)) {
    KILN_RETURN_IF_ERROR(VerifyTyping(node->op, node->dtype, node->operands, node->payload));
  } else if (!IsWellTypedWhenLowered(node)) {
    return ValueError(std::string(Info(node->op).name), " has operands of the wrong types");
  }
  const auto fits = [&](Expr operand) {
    return operand->lanes == 1 || operand->lanes == node->lanes;
  };
  if (node->op == Op::kExtractLane || node->op == Op::kTileProduct ||
      std::ranges::all_of(node->operands, fits)) {
    return absl::OkStatus();
  }
  return ValueError("the operands of ", ToString(node), " differ in their lanes");
}

absl::Status VerifyType(Expr value, DType type, const char* what) {
  if (!value) return ValueError(what, " is missing");
  if (value->dtype == type) return absl::OkStatus();
  return ValueError(what, " has type ", std::string(Name(value->dtype)), ", not ",
                    std::string(Name(type)));
}

absl::Status VerifyOver(const IterationSpace& space, std::span<const Expr> roots,
                        const ExprPool& pool, absl::FunctionRef<absl::Status(Expr)> verify_leaf) {
  std::vector<Expr> uniform(space.kept.begin(), space.kept.end());
  uniform.insert(uniform.end(), space.reduced.begin(), space.reduced.end());
  for (Expr extent : uniform) {
    KILN_RETURN_IF_ERROR(VerifyType(extent, DType::kIndex, "an extent"));
    if (!extent->uniform) return ValueError("the extent ", ToString(extent), " is not uniform");
  }
  const auto set_aside = [&](Expr node) {
    if (node->uniform) uniform.push_back(node);
    return node->uniform;
  };
  for (Expr node : PostOrder(roots, set_aside)) {
    KILN_RETURN_IF_ERROR(VerifyNode(node, pool));
    if (!AllowedInStages(node->op) && node->op != Op::kCheck && node->op != Op::kUpdate) {
      return ValueError(std::string(Info(node->op).name), " belongs to lowered code");
    }
    if (IsReduction(node->op) && space.reduced.empty()) {
      return ValueError("a reduction has no axes to run over");
    }
    if (node->op == Op::kAxis) KILN_RETURN_IF_ERROR(VerifyAxis(space, node));
    if (IsGuarded(node->op)) KILN_RETURN_IF_ERROR(verify_leaf(node));
  }
  for (Expr node : uniform) KILN_RETURN_IF_ERROR(verify_leaf(node));
  return absl::OkStatus();
}

absl::Status VerifyStoredOnce(const IterationSpace& space, std::span<const Expr> roots,
                              bool per_row, bool per_column) {
  if (!per_row && !per_column) return absl::OkStatus();
  const uint32_t along = per_row ? ~space.KeptBits() : space.KeptBits();
  const auto is_finished = [](Expr node) { return IsReduction(node->op) || node->uniform; };
  for (Expr node : PostOrder(roots, is_finished)) {
    if (node->op != Op::kAxis || (node->axes & along) == 0) continue;
    return ValueError("what is stored once for each ", per_row ? "row" : "column", " uses i",
                      node->payload, " outside a reduction");
  }
  return absl::OkStatus();
}

absl::Status Definitions::Bind(std::span<const Operand> operands) {
  // They bind together, so an extent may use a symbol that a later operand binds.
  for (const Operand& operand : operands) {
    if (const auto* scalar = std::get_if<Expr>(&operand)) {
      if ((*scalar)->op != Op::kSymbol) return ValueError(ToString(*scalar), " is not a symbol");
      settled_.insert(*scalar);
      continue;
    }
    KILN_RETURN_IF_ERROR(CheckExists(std::get<TensorId>(operand)));
    const Tensor& tensor = function_.tensors[std::get<TensorId>(operand)];
    for (const Indices* list : {&tensor.shape, &tensor.strides}) {
      for (Expr entry : *list) {
        if (entry->op == Op::kSymbol) settled_.insert(entry);
      }
    }
  }
  for (const Operand& operand : operands) {
    if (const auto* tensor = std::get_if<TensorId>(&operand)) KILN_RETURN_IF_ERROR(Define(*tensor));
  }
  return absl::OkStatus();
}

absl::Status Definitions::Define(TensorId tensor) {
  KILN_RETURN_IF_ERROR(CheckExists(tensor));
  if (states_[tensor] != State::kUndefined) return ValueError("@", tensor, " is defined twice");
  const Tensor& declared = function_.tensors[tensor];
  if (!declared.strides.empty() && declared.strides.size() != declared.shape.size()) {
    return ValueError("@", tensor, " does not have one stride for each axis");
  }
  for (Expr extent : declared.shape) KILN_RETURN_IF_ERROR(Use(extent));
  for (Expr stride : declared.strides) KILN_RETURN_IF_ERROR(Use(stride));
  states_[tensor] = State::kLive;
  return absl::OkStatus();
}

absl::Status Definitions::Release(TensorId tensor) {
  KILN_RETURN_IF_ERROR(Use(tensor));
  states_[tensor] = State::kReleased;
  return absl::OkStatus();
}

absl::Status Definitions::Use(TensorId tensor) const {
  KILN_RETURN_IF_ERROR(CheckExists(tensor));
  if (IsLive(tensor)) return absl::OkStatus();
  return ValueError(
      "@", tensor, " is used ",
      states_[tensor] == State::kReleased ? "after it is freed" : "before it is defined");
}

absl::Status Definitions::Use(Expr scalar) {
  if (!scalar) return ValueError("a scalar is missing");
  if (!scalar->uniform) return ValueError(ToString(scalar), " is not uniform");
  const auto is_settled = [&](Expr node) { return settled_.contains(node); };
  for (Expr node : PostOrder({&scalar, 1}, is_settled)) {
    KILN_RETURN_IF_ERROR(VerifyNode(node, *function_.pool));
    if (node->op == Op::kSymbol) return ValueError(ToString(node), " is used before it is bound");
    if (node->op == Op::kStride) {
      KILN_RETURN_IF_ERROR(Use(StrideTensor(node)));
    } else if (node->op == Op::kAddress) {
      KILN_RETURN_IF_ERROR(Use(static_cast<TensorId>(node->payload)));
    } else if (std::ranges::all_of(node->operands, is_settled)) {
      settled_.insert(node);
    }
  }
  return absl::OkStatus();
}

absl::Status Definitions::Use(std::span<const Operand> operands) {
  for (const Operand& operand : operands) {
    KILN_RETURN_IF_ERROR(std::visit([&](auto used) { return Use(used); }, operand));
  }
  return absl::OkStatus();
}

absl::Status Definitions::CheckExists(TensorId tensor) const {
  if (tensor >= 0 && tensor < std::ssize(states_)) return absl::OkStatus();
  return ValueError("there is no tensor @", tensor);
}

}  // namespace kiln
