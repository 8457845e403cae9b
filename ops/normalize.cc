#include "ops/normalize.h"

#include <array>
#include <limits>
#include <numeric>
#include <utility>
#include <variant>
#include <vector>

#include "ir/expr/build.h"
#include "ir/expr/status.h"
#include "ir/text/print.h"
#include "ops/broadcast.h"
#include "ops/elementwise.h"
#include "ops/reduction.h"
#include "ops/view.h"

namespace kiln {
namespace {

using Elements = std::span<const Expr>;

Accuracy OfSummedTerms(DType type) { return IsHalf(type) ? Accuracy::kCoarse : Accuracy::kSummed; }

// The stages of the greatest element and of the sum of SoftmaxTerm().
absl::StatusOr<std::array<Operand, 2>> SoftmaxState(FunctionBuilder& builder, const char* operation,
                                                    TensorId x, std::span<const int64_t> axes,
                                                    bool keepdims, Accuracy accuracy) {
  KILN_RETURN_IF_ERROR(CheckFloat(builder, operation, x));
  KILN_ASSIGN_OR_RETURN(const ReductionDomain domain,
                        DomainOf(builder, operation, x, axes, keepdims));
  const State element = {domain.element, IntegerLike(domain.element, 1)};
  std::array<Operand, 2> parts;
  for (const int part : {0, 1}) {
    const Expr value = Reduce(Reducer::kSoftmax, element, part, accuracy);
    KILN_ASSIGN_OR_RETURN(parts[part], builder.AddStage(domain.shape, value, domain.reduced));
  }
  return parts;
}

// One stage of `finish(x, max, per_row(sum))`. A row that holds +inf is all NaN, as in PyTorch.
absl::StatusOr<TensorId> OverSoftmaxRows(FunctionBuilder& builder, const char* operation,
                                         TensorId x, std::span<const int64_t> axes,
                                         Accuracy accuracy, Op per_row,
                                         absl::FunctionRef<Expr(Expr, Expr, Expr)> finish) {
  KILN_ASSIGN_OR_RETURN(const auto state,
                        SoftmaxState(builder, operation, x, axes, true, accuracy));
  const auto row_formula = [&](Elements row) {
    return Select(Equal(row[0], ConstantLike(row[0], std::numeric_limits<double>::infinity())),
                  ConstantLike(row[0], std::numeric_limits<double>::quiet_NaN()),
                  Apply(per_row, {row[1]}, Accuracy::kRelaxed));
  };
  KILN_ASSIGN_OR_RETURN(const TensorId row, Map(builder, operation, state, row_formula));
  return Map(builder, operation, std::array<Operand, 3>{x, state[0], row}, [&](Elements e) {
    return Cast(e[0]->dtype, finish(Cast(e[1]->dtype, e[0]), e[1], e[2]));
  });
}

absl::StatusOr<Norm> Normalize(FunctionBuilder& builder, const char* operation, TensorId x,
                               std::span<const int64_t> axes, const NormOptions& options,
                               bool centered) {
  if (!IsFloat(options.type)) {
    return TypeError(operation, ": the result must be a float, not ", TypeName(options.type));
  }
  KILN_RETURN_IF_ERROR(CheckArithmetic(operation, options.type));
  KILN_ASSIGN_OR_RETURN(const ReductionDomain domain, DomainOf(builder, operation, x, axes, true));
  const DType type = WorkingType(options.type);
  const Expr element = Cast(type, domain.element);
  const State moments = {IntegerLike(element, 1), element, IntegerLike(element, 0)};
  Norm norm{};
  if (centered) {
    const Expr mean = Reduce(Reducer::kMoments, moments, 1, Accuracy::kRelaxed);
    KILN_ASSIGN_OR_RETURN(norm.mean, builder.AddStage(domain.shape, mean, domain.reduced));
  }
  const Expr sum = centered ? Reduce(Reducer::kMoments, moments, 2, Accuracy::kRelaxed)
                            : Reduce(Reducer::kSum, State{element * element});
  KILN_ASSIGN_OR_RETURN(const Operand squares, builder.AddStage(domain.shape, sum, domain.reduced));
  const auto per_row = [&](Elements row) {
    const Expr share = Apply(Op::kReciprocal, {Cast(type, domain.count)});
    const Expr variance =
        Apply(Op::kFma, {row[0], share, Cast(type, options.epsilon)}, Accuracy::kRelaxed);
    return Apply(Op::kRsqrt, {variance}, Accuracy::kRelaxed);
  };
  KILN_ASSIGN_OR_RETURN(norm.reciprocal_deviation, Map(builder, operation, {&squares, 1}, per_row));
  KILN_ASSIGN_OR_RETURN(norm.output, ScaleAndShift(builder, operation, x, norm, options));
  return norm;
}

absl::StatusOr<TensorId> Reshape(FunctionBuilder& builder, TensorId x, const Indices& shape) {
  KILN_ASSIGN_OR_RETURN(const TensorView view, ReshapedTo(builder, WholeOf(builder, x), shape));
  return ReadView(builder, x, view);
}

}  // namespace

absl::StatusOr<TensorId> Softmax(FunctionBuilder& builder, TensorId x,
                                 std::span<const int64_t> axes) {
  const Accuracy accuracy = WorkingAccuracy(builder.TypeOf(x));
  return OverSoftmaxRows(builder, "softmax", x, axes, accuracy, Op::kReciprocal,
                         [&](Expr element, Expr max, Expr scale) {
                           return SoftmaxTerm(element, max, accuracy) * scale;
                         });
}

absl::StatusOr<TensorId> LogSoftmax(FunctionBuilder& builder, TensorId x,
                                    std::span<const int64_t> axes) {
  return OverSoftmaxRows(builder, "log_softmax", x, axes, OfSummedTerms(builder.TypeOf(x)),
                         Op::kLog,
                         [](Expr element, Expr max, Expr log) { return (element - max) - log; });
}

absl::StatusOr<TensorId> LogSumExp(FunctionBuilder& builder, TensorId x,
                                   std::span<const int64_t> axes, bool keepdims) {
  KILN_ASSIGN_OR_RETURN(const auto state, SoftmaxState(builder, "logsumexp", x, axes, keepdims,
                                                       OfSummedTerms(builder.TypeOf(x))));
  return Map(builder, "logsumexp", state, [&](Elements row) {
    return Cast(builder.TypeOf(x),
                Apply(Op::kLog, {row[1]}, Accuracy::kRelaxed) + SoftmaxShift(row[0]));
  });
}

absl::StatusOr<std::pair<TensorId, TensorId>> SoftmaxStatistics(FunctionBuilder& builder,
                                                                TensorId x, int64_t axis) {
  KILN_ASSIGN_OR_RETURN(const auto state,
                        SoftmaxState(builder, "softmax", x, {&axis, 1}, /*keepdims=*/true,
                                     OfSummedTerms(builder.TypeOf(x))));
  return std::pair(std::get<TensorId>(state[0]), std::get<TensorId>(state[1]));
}

absl::StatusOr<TensorId> ScaleAndShift(FunctionBuilder& builder, const char* operation, TensorId x,
                                       const Norm& norm, const NormOptions& options) {
  for (const std::optional<TensorId>& affine : {options.weight, options.bias}) {
    if (!affine) continue;
    KILN_RETURN_IF_ERROR(
        CheckBroadcast(builder, operation, builder.ShapeOf(*affine), builder.ShapeOf(x)));
  }
  const Indices shape = builder.ShapeOf(x);
  const Indices axes = AxesOf(shape);
  const auto read = [&](TensorId id) {
    return Cast(WorkingType(options.type), ReadBroadcast(builder, id, axes));
  };
  Expr value = (norm.mean ? read(x) - read(*norm.mean) : read(x)) * read(norm.reciprocal_deviation);
  if (options.weight && options.bias) {
    value = Apply(Op::kFma, {value, read(*options.weight), read(*options.bias)},
                  WorkingAccuracy(options.type));
  } else if (options.weight) {
    value = value * read(*options.weight);
  } else if (options.bias) {
    value = value + read(*options.bias);
  }
  return builder.AddStage(shape, Cast(options.type, value));
}

absl::StatusOr<Norm> LayerNorm(FunctionBuilder& builder, TensorId x, std::span<const int64_t> axes,
                               const NormOptions& options) {
  return Normalize(builder, "layer_norm", x, axes, options, /*centered=*/true);
}

absl::StatusOr<Norm> RmsNorm(FunctionBuilder& builder, TensorId x, std::span<const int64_t> axes,
                             const NormOptions& options) {
  return Normalize(builder, "rms_norm", x, axes, options, /*centered=*/false);
}

absl::StatusOr<Norm> GroupNorm(FunctionBuilder& builder, TensorId x, Expr groups,
                               const NormOptions& options) {
  Assumptions& assumptions = builder.assumptions();
  const Indices shape = builder.ShapeOf(x);
  const auto unfit = [&] {
    return absl::StrCat("group_norm: shape ", ShapeToString(shape),
                        " must be (batch, channels, ...), with channels divisible into ",
                        ToString(groups), " groups");
  };
  if (shape.size() < 2) return ValueError(unfit());
  KILN_RETURN_IF_ERROR(assumptions.Require(Less(0, groups), unfit));
  const Expr width = FloorDiv(shape[1], groups);
  KILN_RETURN_IF_ERROR(assumptions.RequireEqual(width * groups, shape[1], unfit));

  // Splitting the channels, where flattening would not, keeps weights free of divisions.
  Indices split = shape;
  split[1] = width;
  split.insert(split.begin() + 1, groups);
  Indices per_channel(shape.size(), builder.pool().Index(1));
  per_channel[0] = groups;
  per_channel[1] = width;
  NormOptions grouped = options;
  for (std::optional<TensorId>* affine : {&grouped.weight, &grouped.bias}) {
    if (!*affine) continue;
    const Indices given = builder.ShapeOf(**affine);
    const auto message = [&] {
      return absl::StrCat("group_norm: a weight or bias for shape ", ShapeToString(shape),
                          " has shape (", ToString(shape[1]), ",), not ", ShapeToString(given));
    };
    if (given.size() != 1) return ValueError(message());
    KILN_RETURN_IF_ERROR(assumptions.RequireEqual(given[0], shape[1], message));
    KILN_ASSIGN_OR_RETURN(*affine, Reshape(builder, **affine, per_channel));
  }
  std::vector<int64_t> axes(shape.size() - 1);
  std::iota(axes.begin(), axes.end(), 2);
  KILN_ASSIGN_OR_RETURN(const TensorId input, Reshape(builder, x, split));
  KILN_ASSIGN_OR_RETURN(Norm norm, Normalize(builder, "group_norm", input, axes, grouped, true));
  KILN_ASSIGN_OR_RETURN(norm.output, Reshape(builder, norm.output, shape));
  return norm;
}

}  // namespace kiln
