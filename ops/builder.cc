#include "ops/builder.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "ir/expr/build.h"
#include "ir/expr/status.h"
#include "ir/module/limits.h"
#include "ir/text/print.h"
#include "ir/verify/verify.h"

namespace kiln {

FunctionBuilder::FunctionBuilder(std::string name, bool exact_layouts) {
  function_.name = std::move(name);
  function_.exact_layouts = exact_layouts;
}

absl::StatusOr<TensorId> FunctionBuilder::AddTensor(Tensor tensor) {
  KILN_RETURN_IF_ERROR(
      CheckRank(tensor.name.empty() ? "tensor" : tensor.name.c_str(), tensor.shape.size()));
  KILN_RETURN_IF_ERROR(VerifySize(tensor.shape));
  // It is at least this large, so a loop that never ends stops here and not in Finish().
  const ModuleSize size = {.operations = std::ssize(function_.tensors) + 1,
                           .expressions = static_cast<int64_t>(pool().size())};
  KILN_RETURN_IF_ERROR(size.Check());
  function_.tensors.push_back(std::move(tensor));
  is_stage_.push_back(false);
  return static_cast<TensorId>(function_.tensors.size() - 1);
}

void FunctionBuilder::BindSymbolsOf(const Tensor& tensor, size_t place) {
  for (const Indices* list : {&tensor.shape, &tensor.strides}) {
    for (const Expr entry : *list) {
      if (entry->op == Op::kSymbol) assumptions_.Bind(entry, place, /*by_tensor=*/true);
    }
  }
}

absl::StatusOr<TensorId> FunctionBuilder::AddParameter(Tensor tensor) {
  KILN_ASSIGN_OR_RETURN(const TensorId id, AddTensor(std::move(tensor)));
  BindSymbolsOf(TensorOf(id), 0);
  function_.parameters.emplace_back(id);
  return id;
}

void FunctionBuilder::AddParameter(Expr symbol) {
  assumptions_.Bind(symbol, 0, /*by_tensor=*/false);
  function_.parameters.emplace_back(symbol);
}

bool FunctionBuilder::Has(TensorId id) const {
  return id >= 0 && static_cast<size_t>(id) < function_.tensors.size();
}

DType FunctionBuilder::TypeOf(const Operand& operand) const {
  const auto* id = std::get_if<TensorId>(&operand);
  return id != nullptr ? TensorOf(*id).dtype : std::get<Expr>(operand)->dtype;
}

Indices FunctionBuilder::ShapeOf(const Operand& operand) {
  const auto* id = std::get_if<TensorId>(&operand);
  return id != nullptr ? assumptions_.Resolve(TensorOf(*id).shape) : Indices();
}

Expr FunctionBuilder::Read(TensorId id, std::span<const Expr> indices) const {
  return Read(id, indices, pool().Bool(true));
}

Expr FunctionBuilder::Read(TensorId id, std::span<const Expr> indices, Expr guard) const {
  return Load(TensorOf(id).dtype, id, guard, indices);
}

absl::StatusOr<TensorId> FunctionBuilder::AddStage(Indices shape, Expr value, Indices reduced) {
  Tensor tensor;
  tensor.dtype = value->dtype;
  tensor.shape = std::move(shape);
  KILN_ASSIGN_OR_RETURN(const TensorId id, AddTensor(std::move(tensor)));
  is_stage_[id] = true;
  function_.body.emplace_back(Stage{id, std::move(reduced), value});
  return id;
}

absl::StatusOr<TensorId> FunctionBuilder::Copy(TensorId id) {
  const Indices shape = ShapeOf(id);
  return AddStage(shape, Read(id, AxesOf(shape)));
}

absl::Status FunctionBuilder::SetStrides(TensorId id, Indices strides) {
  if (!is_stage_[id]) return ValueError("only the result of a stage can be given strides");
  if (strides.size() != TensorOf(id).shape.size()) {
    return ValueError("strides ", ShapeToString(strides), " do not fit shape ",
                      ShapeToString(ShapeOf(id)));
  }
  function_.tensors[id].strides = std::move(strides);
  return absl::OkStatus();
}

void FunctionBuilder::AddWrite(TensorId target, Indices indices, TensorId source,
                               std::optional<Scatter> scatter) {
  function_.body.emplace_back(Write{target, std::move(indices), source, scatter});
}

absl::Status FunctionBuilder::AddCheck(TensorId condition, Failure failure) {
  if (TypeOf(condition) != DType::kBool) {
    return TypeError("a check takes a tensor of bool, not of ", TypeName(TypeOf(condition)));
  }
  function_.body.emplace_back(Assertion{condition, std::move(failure)});
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Operand>> FunctionBuilder::AddCall(std::string callee,
                                                              std::vector<Operand> arguments,
                                                              std::vector<CallResult> results,
                                                              std::vector<TensorId> writes) {
  const size_t after = function_.body.size() + 1;
  std::vector<Operand> operands;
  for (CallResult& result : results) {
    if (auto* tensor = std::get_if<Tensor>(&result)) {
      BindSymbolsOf(*tensor, after);
      KILN_ASSIGN_OR_RETURN(operands.emplace_back(), AddTensor(std::move(*tensor)));
    } else {
      assumptions_.Bind(std::get<Expr>(result), after, /*by_tensor=*/false);
      operands.emplace_back(std::get<Expr>(result));
    }
  }
  function_.body.emplace_back(
      Call{std::move(callee), std::move(arguments), operands, std::move(writes)});
  return operands;
}

absl::StatusOr<Function> FunctionBuilder::Finish(std::vector<Operand> results) {
  absl::flat_hash_set<TensorId> taken;
  for (const Operand& parameter : function_.parameters) {
    if (const auto* id = std::get_if<TensorId>(&parameter)) taken.insert(*id);
  }
  for (Operand& result : results) {
    auto* id = std::get_if<TensorId>(&result);
    if (id == nullptr || taken.insert(*id).second) continue;
    if (TensorOf(*id).opaque) return TypeError("an opaque value cannot be copied into a result");
    KILN_ASSIGN_OR_RETURN(*id, Copy(*id));
  }
  Function function = function_;
  function.results = std::move(results);
  KILN_RETURN_IF_ERROR(assumptions_.ApplyTo(function));
  KILN_RETURN_IF_ERROR(Verify(function));
  return function;
}

absl::StatusOr<int> CheckAxis(const char* operation, int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count) {
    return IndexError(operation, ": axis ", axis, " is out of range for rank ", rank);
  }
  return static_cast<int>(axis < 0 ? axis + count : axis);
}

absl::StatusOr<std::vector<int>> CheckAxes(const char* operation, std::span<const int64_t> axes,
                                           size_t rank) {
  std::vector<int> checked;
  for (const int64_t axis : axes) {
    KILN_ASSIGN_OR_RETURN(const int position, CheckAxis(operation, axis, rank));
    if (std::ranges::count(checked, position) > 0) {
      return ValueError(operation, ": axis ", position, " is repeated in (",
                        absl::StrJoin(axes, ", "), ")");
    }
    checked.push_back(position);
  }
  return checked;
}

absl::Status CheckArithmetic(const char* operation, DType type) {
  if (!IsFloat8(type)) return absl::OkStatus();
  return TypeError(operation, " is not defined for ", TypeName(type),
                   ", which Kiln only stores and converts; convert it to a wider float first");
}

absl::Status CheckRank(const char* operation, size_t rank) {
  if (rank <= kMaxRank) return absl::OkStatus();
  return ValueError(operation, ": rank ", rank, " is above the limit of ", kMaxRank);
}

}  // namespace kiln
