#include "ops/view.h"

#include <algorithm>
#include <cstdlib>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "ir/build.h"
#include "ir/print.h"
#include "ir/status.h"
#include "ir/verify.h"
#include "ops/broadcast.h"

namespace kiln {
namespace {

// The view of shape `shape` whose elements are those of `view` at `position`.
TensorView Compose(const TensorView& view, Indices shape, const Indices& position) {
  ExprMap done;
  TensorView composed{std::move(shape), {}};
  for (const Expr index : view.indices) {
    composed.indices.push_back(RewriteVarying(index, done, [&](Expr node, std::span<const Expr>) {
      return node->op == Op::kAxis ? position[node->payload] : Expr();
    }));
  }
  return composed;
}

Indices ShapeOf(FunctionBuilder& builder, const TensorView& view) {
  return builder.assumptions().Resolve(view.shape);
}

absl::Status CheckExtents(FunctionBuilder& builder, const char* operation, const Indices& shape) {
  KILN_RETURN_IF_ERROR(CheckRank(operation, shape.size()));
  for (const Expr extent : shape) {
    KILN_RETURN_IF_ERROR(builder.assumptions().Require(LessEqual(0, extent), [&] {
      return absl::StrCat(operation, ": shape ", ShapeToString(shape), " has a negative size");
    }));
  }
  return VerifySize(shape);
}

// Clamps the bounds of a slice. Deciding by the hints gives simpler sizes, and exact arithmetic
// serves every call, so it decides only what later calls are unlikely to contradict: sizes cross a
// constant such as 100 far more often than a bound that moves with them, or 1.
class Clamper {
 public:
  Clamper(Assumptions& assumptions, const Slice& slice) : assumptions_(assumptions) {
    for (const Expr bound : {slice.start, slice.stop}) {
      if (bound && std::abs(IntegerOf(bound).value_or(0)) > 1) decides_ = false;
    }
  }

  Expr Least(Expr a, Expr b) {
    const std::optional<bool> first = Choose(LessEqual(a, b));
    if (!first) return Min(a, b);
    return *first ? a : b;
  }

  Expr Greatest(Expr a, Expr b) {
    const std::optional<bool> first = Choose(LessEqual(b, a));
    if (!first) return Max(a, b);
    return *first ? a : b;
  }

  // The low end of a range needs no clamp above, nor the high end below: the range is then empty.
  Expr LowEnd(Expr bound, Expr extent, Expr least) {
    const std::optional<bool> negative = assumptions_.Decide(Less(bound, 0));
    if (!negative) return Select(Less(bound, 0), Max(bound + extent, least), bound);
    return *negative ? Greatest(bound + extent, least) : bound;
  }

  Expr HighEnd(Expr bound, Expr extent, Expr greatest) {
    const std::optional<bool> negative = assumptions_.Decide(Less(bound, 0));
    if (!negative) return Select(Less(bound, 0), bound + extent, Min(bound, greatest));
    return *negative ? bound + extent : Least(bound, greatest);
  }

 private:
  std::optional<bool> Choose(Expr condition) {
    return decides_ ? assumptions_.Decide(condition) : std::nullopt;
  }

  Assumptions& assumptions_;
  bool decides_ = true;
};

LayoutFact Judge(FunctionBuilder& builder, Expr condition) {
  // Without a hint any size above 1 gives the same answer.
  return {EvaluateHints(builder.assumptions().Resolve(condition), /*fallback=*/720) == 1,
          condition};
}

// How far the first step along an axis of `view` moves in the memory of `base`.
Expr StrideOf(FunctionBuilder& builder, TensorId base, const TensorView& view, size_t axis) {
  ExprPool& pool = builder.pool();
  const Indices strides = StridesOf(pool, builder.TensorOf(base));
  Indices position(view.shape.size(), pool.Index(0));
  const Expr origin = Offset(pool, Compose(view, {}, position).indices, strides);
  position[axis] = pool.Index(1);
  return Offset(pool, Compose(view, {}, position).indices, strides) - origin;
}

}  // namespace

TensorView WholeOf(FunctionBuilder& builder, TensorId base) {
  const Indices shape = builder.ShapeOf(base);
  return {shape, AxesOf(shape)};
}

absl::StatusOr<TensorView> Permuted(FunctionBuilder& builder, const TensorView& view,
                                    std::span<const int64_t> order) {
  const Indices from = ShapeOf(builder, view);
  if (order.size() != from.size()) {
    return ValueError("permute_dims: axes (", absl::StrJoin(order, ", "),
                      ") must name each axis of shape ", ShapeToString(from), " once");
  }
  KILN_ASSIGN_OR_RETURN(const std::vector<int> axes, CheckAxes("permute_dims", order, from.size()));
  Indices shape;
  Indices position(from.size());
  for (const int axis : axes) {
    position[axis] = Axis(static_cast<int>(shape.size()), from[axis]);
    shape.push_back(from[axis]);
  }
  return Compose(view, shape, position);
}

absl::StatusOr<TensorView> ReshapedTo(FunctionBuilder& builder, const TensorView& view,
                                      Indices shape) {
  ExprPool& pool = builder.pool();
  Assumptions& assumptions = builder.assumptions();
  const Indices given = shape;
  const auto message = [&] {
    return absl::StrCat("reshape: shapes ", ShapeToString(view.shape), " and ",
                        ShapeToString(given), " must hold equally many elements");
  };
  const auto is_unknown = [&](Expr e) { return EvaluateHints(e) == -1 && assumptions.Fix(e); };
  if (std::ranges::count_if(shape, is_unknown) > 1) {
    return ValueError("reshape: only one size of ", ShapeToString(given), " may be -1");
  }
  const auto unknown = std::ranges::find_if(shape, is_unknown);
  if (unknown != shape.end()) *unknown = pool.Index(1);
  KILN_RETURN_IF_ERROR(CheckExtents(builder, "reshape", shape));
  const Expr elements = Product(pool, ShapeOf(builder, view));
  if (unknown != shape.end()) {
    const Expr known = Product(pool, assumptions.Resolve(shape));
    KILN_RETURN_IF_ERROR(assumptions.Require(Less(0, known), message));
    *unknown = FloorDiv(elements, known);
  }
  KILN_RETURN_IF_ERROR(assumptions.RequireEqual(elements, Product(pool, shape), message));
  shape = assumptions.Resolve(shape);
  return Compose(view, shape, Reshaped(pool, AxesOf(shape), shape, ShapeOf(builder, view)));
}

absl::StatusOr<TensorView> BroadcastTo(FunctionBuilder& builder, const TensorView& view,
                                       const Indices& shape) {
  KILN_RETURN_IF_ERROR(CheckExtents(builder, "broadcast_to", shape));
  KILN_RETURN_IF_ERROR(CheckBroadcast(builder, "broadcast_to", ShapeOf(builder, view), shape));
  const Indices to = builder.assumptions().Resolve(shape);
  return Compose(view, to, BroadcastIndices(builder, ShapeOf(builder, view), AxesOf(to)));
}

absl::StatusOr<TensorView> Sliced(FunctionBuilder& builder, const TensorView& view, int64_t axis,
                                  Slice slice) {
  Indices shape = ShapeOf(builder, view);
  KILN_ASSIGN_OR_RETURN(const int at, CheckAxis("slice", axis, shape.size()));
  if (slice.step == 0) return ValueError("slice: the step cannot be zero");
  // No tensor is this long, and arithmetic on anything longer could overflow.
  const auto limited = [](int64_t value) { return std::clamp(value, -kMaxElements, kMaxElements); };
  ExprPool& pool = builder.pool();
  for (Expr* bound : {&slice.start, &slice.stop}) {
    if (*bound) *bound = builder.assumptions().Resolve(*bound);
    if (*bound && IntegerOf(*bound)) *bound = pool.Index(limited((*bound)->payload));
  }
  const int64_t step = limited(slice.step);
  const bool forward = step > 0;
  const Expr extent = shape[at];
  const Expr low_bound = forward ? slice.start : slice.stop;
  const Expr high_bound = forward ? slice.stop : slice.start;
  Expr low = pool.Index(forward ? 0 : -1);
  Expr high = extent + low;
  Clamper clamper(builder.assumptions(), slice);
  if (low_bound) low = clamper.LowEnd(low_bound, extent, low);
  if (high_bound) high = clamper.HighEnd(high_bound, extent, high);
  shape[at] = CeilDiv(clamper.Greatest(high - low, pool.Index(0)), std::abs(step));
  Indices position = AxesOf(shape);
  position[at] = (forward ? low : high) + (position[at] * step);
  return Compose(view, shape, position);
}

absl::StatusOr<TensorView> Selected(FunctionBuilder& builder, const TensorView& view, int64_t axis,
                                    Expr index) {
  Indices shape = ShapeOf(builder, view);
  KILN_ASSIGN_OR_RETURN(const int at, CheckAxis("index", axis, shape.size()));
  const Expr extent = shape[at];
  const auto message = [&] {
    return absl::StrCat("index ", ToString(index), " is out of range for an axis of size ",
                        ToString(extent));
  };
  for (const Expr condition : {Less(index, extent), LessEqual(-extent, index)}) {
    const absl::Status status = builder.assumptions().Require(condition, message);
    if (!status.ok()) return IndexError(status.message());
  }
  shape.erase(shape.begin() + at);
  Indices position = AxesOf(shape);
  position.insert(position.begin() + at, Select(Less(index, 0), index + extent, index));
  return Compose(view, shape, position);
}

absl::StatusOr<TensorView> Expanded(FunctionBuilder& builder, const TensorView& view,
                                    int64_t axis) {
  Indices shape = ShapeOf(builder, view);
  KILN_RETURN_IF_ERROR(CheckRank("expand_dims", shape.size() + 1));
  KILN_ASSIGN_OR_RETURN(const int at, CheckAxis("expand_dims", axis, shape.size() + 1));
  shape.insert(shape.begin() + at, builder.pool().Index(1));
  Indices position = AxesOf(shape);
  position.erase(position.begin() + at);
  return Compose(view, shape, position);
}

absl::StatusOr<TensorView> Diagonal(FunctionBuilder& builder, const TensorView& view) {
  Indices shape = ShapeOf(builder, view);
  if (shape.size() < 2) {
    return ValueError("diagonal: shape ", ShapeToString(shape), " has fewer than two axes");
  }
  const Expr columns = shape.back();
  shape.pop_back();
  shape.back() = Min(shape.back(), columns);
  Indices position = AxesOf(shape);
  position.push_back(position.back());
  return Compose(view, shape, position);
}

LayoutFact ReshapeSharesMemory(FunctionBuilder& builder, TensorId base, const TensorView& view,
                               const Indices& shape) {
  ExprPool& pool = builder.pool();
  // Wherever the memory of one axis does not continue that of the next, a new axis must start too.
  Indices starts;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    starts.push_back(Product(pool, std::span(shape).subspan(axis)));
  }
  Expr inner = pool.Index(1);
  Expr continuation = pool.Index(1);
  Expr shares = pool.Bool(true);
  for (size_t axis = view.shape.size(); axis-- > 0;) {
    const Expr extent = view.shape[axis];
    const Expr stride = StrideOf(builder, base, view, axis);
    Expr fits = Or(Or(Equal(extent, 1), Equal(inner, 1)), Equal(stride - continuation, 0));
    for (const Expr start : starts) fits = Or(fits, Equal(start - inner, 0));
    shares = And(shares, fits);
    inner = inner * extent;
    // An axis of extent 1 has no stride of its own.
    continuation = stride == continuation ? stride * extent
                                          : Select(Equal(extent, 1), continuation, stride * extent);
  }
  return Judge(builder, shares);
}

LayoutFact IsRowMajor(FunctionBuilder& builder, TensorId base, const TensorView& view) {
  const Indices dense = RowMajorStrides(builder.pool(), view.shape);
  Expr is_dense = builder.pool().Bool(true);
  for (size_t axis = 0; axis < dense.size(); ++axis) {
    const Expr gap = StrideOf(builder, base, view, axis) - dense[axis];
    is_dense = And(is_dense, Or(Equal(view.shape[axis], 1), Equal(gap, 0)));
  }
  return Judge(builder, is_dense);
}

bool SameView(FunctionBuilder& builder, const TensorView& a, const TensorView& b) {
  Assumptions& assumptions = builder.assumptions();
  return ShapeOf(builder, a) == ShapeOf(builder, b) &&
         assumptions.Resolve(a.indices) == assumptions.Resolve(b.indices);
}

absl::StatusOr<TensorId> ReadView(FunctionBuilder& builder, TensorId base, const TensorView& view) {
  return builder.AddStage(view.shape, builder.Read(base, view.indices));
}

absl::StatusOr<TensorId> Filled(FunctionBuilder& builder, const char* operation,
                                const Indices& shape, DType type, const Operand& value) {
  KILN_RETURN_IF_ERROR(CheckExtents(builder, operation, shape));
  // As in NumPy, the value may have more axes if those in front have size 1.
  const Indices from = builder.ShapeOf(value);
  const auto is_one = [](Expr extent) { return EvaluateHints(extent) == 1; };
  const auto extra = std::max<ptrdiff_t>(std::ssize(from) - std::ssize(shape), 0);
  const bool drops = std::all_of(from.begin(), from.begin() + extra, is_one);
  Indices padded(drops ? extra : 0, builder.pool().Index(1));
  padded.insert(padded.end(), shape.begin(), shape.end());
  KILN_RETURN_IF_ERROR(CheckBroadcast(builder, operation, from, padded));
  Indices axes = AxesOf(shape);
  axes.insert(axes.begin(), extra, builder.pool().Index(0));
  return builder.AddStage(shape, Cast(type, ReadBroadcast(builder, value, axes)));
}

absl::Status WriteView(FunctionBuilder& builder, TensorId base, const TensorView& view,
                       const Operand& value) {
  KILN_ASSIGN_OR_RETURN(const TensorId source,
                        Filled(builder, "assignment", view.shape, builder.TypeOf(base), value));
  builder.AddWrite(base, view.indices, source);
  return absl::OkStatus();
}

}  // namespace kiln
