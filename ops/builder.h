// Builds a function statement by statement. The operations of this folder are written with it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "ir/module/module.h"
#include "ops/assumptions.h"

namespace kiln {

// What a call gives back: a tensor or opaque value of this type, or a new symbol.
using CallResult = std::variant<Tensor, Expr>;

class FunctionBuilder {
 public:
  explicit FunctionBuilder(std::string name, bool exact_layouts = false);

  ExprPool& pool() const { return *function_.pool; }
  // What the function takes for granted about its symbols, and checks at each call.
  Assumptions& assumptions() { return assumptions_; }

  absl::StatusOr<TensorId> AddParameter(Tensor tensor);
  void AddParameter(Expr symbol);

  // What has been built so far.
  const Function& function() const { return function_; }

  bool Has(TensorId id) const;
  const Tensor& TensorOf(TensorId id) const { return function_.tensors[id]; }
  DType TypeOf(const Operand& operand) const;
  // In the symbols that are still in use. A scalar's is empty.
  Indices ShapeOf(const Operand& operand);

  Expr Read(TensorId id, std::span<const Expr> indices) const;
  Expr Read(TensorId id, std::span<const Expr> indices, Expr guard) const;

  // A new tensor whose elements are `value`, in terms of AxesOf(shape) and AxesOf(reduced, rank).
  absl::StatusOr<TensorId> AddStage(Indices shape, Expr value, Indices reduced = {});
  absl::StatusOr<TensorId> Copy(TensorId id);

  // The layout that the result of a stage has if it is stored.
  absl::Status SetStrides(TensorId id, Indices strides);

  // See Write. The target must not be the result of a call.
  void AddWrite(TensorId target, Indices indices, TensorId source,
                std::optional<Scatter> scatter = {});

  // See Assertion.
  absl::Status AddCheck(TensorId condition, Failure failure);

  // Symbols in `results` that nothing has bound yet are bound by the call.
  absl::StatusOr<std::vector<Operand>> AddCall(std::string callee, std::vector<Operand> arguments,
                                               std::vector<CallResult> results,
                                               std::vector<TensorId> writes = {});

  // The verified function. Results that are parameters, or repeated, are copied.
  absl::StatusOr<Function> Finish(std::vector<Operand> results);

 private:
  absl::StatusOr<TensorId> AddTensor(Tensor tensor);
  void BindSymbolsOf(const Tensor& tensor, size_t place);

  Function function_;
  std::vector<bool> is_stage_;
  Assumptions assumptions_;
};

// Axes counted from the front. Negative ones count from the back, and none may be repeated.
absl::StatusOr<int> CheckAxis(const char* operation, int64_t axis, size_t rank);
absl::StatusOr<std::vector<int>> CheckAxes(const char* operation, std::span<const int64_t> axes,
                                           size_t rank);

// Must come before AxesOf() on a shape of the user's.
absl::Status CheckRank(const char* operation, size_t rank);

// Refuses the types that are only for storage.
absl::Status CheckArithmetic(const char* operation, DType type);

// For messages.
inline std::string TypeName(DType type) { return std::string(Name(type)); }

}  // namespace kiln
