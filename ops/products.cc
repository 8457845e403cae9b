#include "ops/products.h"

#include <array>

#include "ir/expr/build.h"
#include "ir/expr/status.h"
#include "ir/expr/traverse.h"
#include "ir/module/few_rows.h"
#include "ir/text/print.h"
#include "ops/broadcast.h"
#include "ops/elementwise.h"
#include "ops/reduction.h"

namespace kiln {
namespace {

absl::Status CheckSameType(const FunctionBuilder& builder, const char* operation, TensorId a,
                           TensorId b) {
  if (builder.TypeOf(a) == builder.TypeOf(b)) return CheckArithmetic(operation, builder.TypeOf(a));
  return TypeError(operation, ": operands must have one element type, not ",
                   TypeName(builder.TypeOf(a)), " and ", TypeName(builder.TypeOf(b)));
}

Expr SumOfProducts(Expr x, Expr y, const MatMulOptions& options = {}) {
  const bool coarse = options.coarse;
  const DType type = x->dtype;
  if (type == DType::kBool) return Reduce(Reducer::kMax, State{And(x, y)});
  const Expr term =
      Apply(Op::kMul, {Cast(WorkingType(type), x), Cast(WorkingType(type), y)},
            coarse && type == DType::kFloat32 ? Accuracy::kCoarse : Accuracy::kRelaxed);
  const Accuracy usual = coarse || options.for_library ? Accuracy::kRelaxed : Accuracy::kExact;
  return Reduce(Reducer::kSum, State{term}, 0, coarse && IsHalf(type) ? Accuracy::kCoarse : usual);
}

// Lets a product fuse whose symbolic number of rows is small now.
void SpecializeOnFewRows(FunctionBuilder& builder, const Indices& shape, Expr rows, Expr weights,
                         Expr terms) {
  // With fewer weights, what that saves is not worth compiling again for more rows.
  constexpr int64_t kFewestWeights = 1 << 18;
  Expr row_count = builder.pool().Index(1);
  Expr weight_count = terms;
  for (const Expr axis : AxesOf(shape)) {
    if ((weights->axes & axis->axes) != 0) {
      weight_count = weight_count * axis[0];
    } else if ((rows->axes & axis->axes) != 0) {
      row_count = row_count * axis[0];
    }
  }
  const Expr are_few = LessEqual(row_count, kFewRows);
  if (EvaluateHints(are_few) == 1 && EvaluateHints(weight_count).value_or(0) >= kFewestWeights)
    builder.assumptions().Decide(are_few);
}

}  // namespace

absl::StatusOr<TensorId> MatMul(FunctionBuilder& builder, TensorId a, TensorId b,
                                const MatMulOptions& options) {
  const DType type = builder.TypeOf(a);
  KILN_RETURN_IF_ERROR(CheckSameType(builder, "matmul", a, b));
  const Indices left = builder.ShapeOf(a);
  const Indices right = builder.ShapeOf(b);
  const auto refusal = [&](const char* why) {
    return absl::StrCat("matmul: shapes ", ShapeToString(left), " and ", ShapeToString(right), why);
  };
  if (left.empty() || right.empty()) return ValueError(refusal(" include a scalar; use *"));
  // A vector has no rows, or no columns.
  const bool rows = left.size() > 1;
  const bool columns = right.size() > 1;
  const std::array batches = {Indices(left.begin(), left.end() - (rows ? 2 : 1)),
                              Indices(right.begin(), right.end() - (columns ? 2 : 1))};
  KILN_RETURN_IF_ERROR(
      builder.assumptions().RequireEqual(left.back(), right[batches[1].size()], [&] {
        return refusal(" do not fit: the first must have as many columns as the second has rows");
      }));
  KILN_ASSIGN_OR_RETURN(Indices shape, BroadcastShapes(builder, "matmul", batches));
  Indices in_a = BroadcastIndices(builder, batches[0], AxesOf(shape));
  Indices in_b = BroadcastIndices(builder, batches[1], AxesOf(shape));
  const auto add_axis = [&](Expr extent) {
    shape.push_back(extent);
    return Axis(static_cast<int>(shape.size()) - 1, extent);
  };
  if (rows) in_a.push_back(add_axis(left[left.size() - 2]));
  const Expr column = columns ? add_axis(right.back()) : Expr();
  const Expr inner = Axis(static_cast<int>(shape.size()), left.back());
  in_a.push_back(inner);
  in_b.push_back(inner);
  if (columns) in_b.push_back(column);
  const Expr x = builder.Read(a, in_a);
  const Expr y = builder.Read(b, in_b);
  if (options.specializes) SpecializeOnFewRows(builder, shape, x, y, left.back());
  Expr value = SumOfProducts(x, y, options);
  if (options.bias) {
    KILN_RETURN_IF_ERROR(CheckFloat(builder, "a bias", a));
    KILN_RETURN_IF_ERROR(CheckSameType(builder, "matmul", a, *options.bias));
    KILN_RETURN_IF_ERROR(CheckBroadcast(builder, "matmul", builder.ShapeOf(*options.bias), shape));
    value = value + Cast(value->dtype, ReadBroadcast(builder, *options.bias, AxesOf(shape)));
  }
  return builder.AddStage(shape, Cast(type, value), {left.back()});
}

absl::StatusOr<TensorId> SumProducts(FunctionBuilder& builder, TensorId a, TensorId b,
                                     std::span<const int64_t> axes, bool keepdims, DType type) {
  constexpr const char* kName = "a sum of products";
  KILN_RETURN_IF_ERROR(CheckSameType(builder, kName, a, b));
  const std::array shapes = {builder.ShapeOf(a), builder.ShapeOf(b)};
  KILN_ASSIGN_OR_RETURN(const Indices shape, BroadcastShapes(builder, kName, shapes));
  KILN_ASSIGN_OR_RETURN(const SplitAxes split,
                        SplitForReduction(builder.pool(), kName, shape, axes, keepdims));
  const Expr sum = SumOfProducts(ReadBroadcast(builder, a, split.position),
                                 ReadBroadcast(builder, b, split.position));
  return builder.AddStage(split.shape, Cast(type, sum), split.reduced);
}

}  // namespace kiln
