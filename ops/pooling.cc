#include "ops/pooling.h"

#include <array>
#include <limits>
#include <vector>

#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/status.h"
#include "ops/elementwise.h"
#include "ops/reduction.h"
#include "ops/taps.h"

namespace kiln {
namespace {

absl::Status CheckPooled(FunctionBuilder& builder, TensorId x, const Indices& shape) {
  KILN_RETURN_IF_ERROR(CheckFloat(builder, "pooling", x));
  return RequireShape(builder, x, shape);
}

Expr ValueOrLowest(FunctionBuilder& builder, TensorId x, const SlidingWindows::Element& element) {
  const Expr value = builder.Read(x, element.position, element.exists);
  return Select(element.exists, value,
                ConstantLike(value, -std::numeric_limits<double>::infinity()));
}

// Labels rise in the order in which a window is read.
Expr LabelOf(const SlidingWindows& windows, MaximumLabel label, const Indices& position,
             const Indices& place) {
  ExprPool& pool = *place.front()->pool;
  if (label == MaximumLabel::kOffset) {
    return Offset(pool, place, RowMajorStrides(pool, windows.Sizes()));
  }
  return Offset(pool, windows.Sliding(position),
                RowMajorStrides(pool, windows.Sliding(windows.shape())));
}

Expr DivisorOf(const SlidingWindows& windows, const PoolDivisor& divisor, const Indices& window,
               DType type) {
  // A window that does not exist must not divide its zero by zero.
  return Cast(type, divisor.fixed ? window.front()->pool->Index(*divisor.fixed)
                                  : Max(windows.CountElements(window, divisor.counts_padding), 1));
}

}  // namespace

absl::StatusOr<TensorId> MaxPool(FunctionBuilder& builder, TensorId x,
                                 const SlidingWindows& windows) {
  KILN_RETURN_IF_ERROR(CheckPooled(builder, x, windows.shape()));
  const Indices grid = windows.Grid();
  const auto value_at = [&](const Indices& place) {
    return ValueOrLowest(builder, x, windows.ElementOf(AxesOf(grid), place));
  };
  const Indices sizes = windows.Sizes();
  if (const std::optional<std::vector<Indices>> places = UnrolledTaps(sizes)) {
    // LabelMaxima() has the same running maxima, so a kernel that does both computes them once.
    Expr best;
    for (const Indices& place : *places) best = best ? Max(best, value_at(place)) : value_at(place);
    return builder.AddStage(grid, best);
  }
  const Expr value = value_at(AxesOf(sizes, static_cast<int>(grid.size())));
  return builder.AddStage(grid, Reduce(Reducer::kMax, {&value, 1}), sizes);
}

absl::StatusOr<TensorId> LabelMaxima(FunctionBuilder& builder, TensorId x,
                                     const SlidingWindows& windows, MaximumLabel label) {
  KILN_RETURN_IF_ERROR(CheckPooled(builder, x, windows.shape()));
  ExprPool& pool = builder.pool();
  const Indices grid = windows.Grid();
  const Indices sizes = windows.Sizes();
  const bool is_offset = label == MaximumLabel::kOffset;
  if (is_offset && Product(pool, sizes)->facts.max > kMaxOffsets) {
    return ValueError("pooling: the places of so large a window do not fit a byte");
  }
  const DType type = is_offset ? DType::kUInt8 : DType::kInt64;
  const std::optional<std::vector<Indices>> places = UnrolledTaps(sizes);
  if (!places) {
    const Indices place = AxesOf(sizes, static_cast<int>(grid.size()));
    const SlidingWindows::Element element = windows.ElementOf(AxesOf(grid), place);
    const Expr value = ValueOrLowest(builder, x, element);
    const Expr own = LabelOf(windows, label, element.position, place);
    const Expr beyond =
        is_offset ? pool.Index(kMaxOffsets) : Product(pool, windows.Sliding(windows.shape()));
    // The reducer takes the least label among the NaNs, and so the last one if they are negated.
    const Expr key = Select(element.exists, Select(NotEqual(value, value), -own, own), beyond);
    const Expr found = Reduce(Reducer::kArgMax, std::array{value, key}, 1);
    return builder.AddStage(grid, Cast(type, Abs(Cast(DType::kInt64, found))), sizes);
  }
  const DType counted = is_offset ? DType::kInt32 : DType::kInt64;
  Expr best;
  Expr found;
  Expr has_any = pool.Bool(false);
  for (const Indices& place : *places) {
    const SlidingWindows::Element element = windows.ElementOf(AxesOf(grid), place);
    const Expr value = ValueOrLowest(builder, x, element);
    const Expr own = Cast(counted, LabelOf(windows, label, element.position, place));
    // Places before the first element hold the label only until that comes.
    found =
        best ? Select(Or(Or(Not(has_any), Less(best, value)), NotEqual(value, value)), own, found)
             : own;
    best = best ? Max(best, value) : value;
    has_any = Or(has_any, element.exists);
  }
  return builder.AddStage(grid, Cast(type, found));
}

absl::StatusOr<TensorId> MaxPoolGradient(FunctionBuilder& builder, TensorId gradient,
                                         TensorId labels, const SlidingWindows& windows) {
  KILN_RETURN_IF_ERROR(CheckPooled(builder, gradient, windows.Grid()));
  KILN_RETURN_IF_ERROR(RequireShape(builder, labels, windows.Grid()));
  const DType type = builder.TypeOf(gradient);
  const MaximumLabel label =
      builder.TypeOf(labels) == DType::kUInt8 ? MaximumLabel::kOffset : MaximumLabel::kIndex;
  const Indices position = AxesOf(windows.shape());
  const auto [total, reduced] =
      SumOverTaps(position.size(), windows.MostHolders(), [&](const Indices& numbers) {
        const auto [window, place, exists] = windows.HolderOf(position, numbers);
        const Expr found = builder.Read(labels, window, exists);
        const Expr own = Cast(found->dtype, LabelOf(windows, label, position, place));
        const Expr share = Cast(WorkingType(type), builder.Read(gradient, window, exists));
        return WeightedTerm{Select(Equal(found, own), share, IntegerLike(share, 0)), {}};
      });
  return builder.AddStage(windows.shape(), Cast(type, total), reduced);
}

absl::StatusOr<TensorId> AveragePool(FunctionBuilder& builder, TensorId x,
                                     const SlidingWindows& windows, const PoolDivisor& divisor) {
  KILN_RETURN_IF_ERROR(CheckPooled(builder, x, windows.shape()));
  const DType type = builder.TypeOf(x);
  const Indices window = AxesOf(windows.Grid());
  const auto [total, reduced] =
      SumOverTaps(window.size(), windows.Sizes(), [&](const Indices& place) {
        const auto [position, exists] = windows.ElementOf(window, place);
        return WeightedTerm{Cast(WorkingType(type), builder.Read(x, position, exists)), {}};
      });
  const Expr mean = total / DivisorOf(windows, divisor, window, total->dtype);
  return builder.AddStage(windows.Grid(), Cast(type, mean), reduced);
}

absl::StatusOr<TensorId> AveragePoolGradient(FunctionBuilder& builder, TensorId gradient,
                                             const SlidingWindows& windows,
                                             const PoolDivisor& divisor) {
  KILN_RETURN_IF_ERROR(CheckPooled(builder, gradient, windows.Grid()));
  const DType type = builder.TypeOf(gradient);
  const DType wide = WorkingType(type);
  const Indices position = AxesOf(windows.shape());
  const auto [total, reduced] =
      SumOverTaps(position.size(), windows.MostHolders(), [&](const Indices& numbers) {
        const SlidingWindows::Holder holder = windows.HolderOf(position, numbers);
        return WeightedTerm{
            Cast(wide, builder.Read(gradient, holder.window, holder.exists)),
            Apply(Op::kReciprocal, {DivisorOf(windows, divisor, holder.window, wide)})};
      });
  return builder.AddStage(windows.shape(), Cast(type, total), reduced);
}

}  // namespace kiln
