#include "ops/view.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/status.h"
#include "ir/text/print.h"
#include "ir/verify/verify.h"
#include "ops/arrange.h"
#include "ops/broadcast.h"

namespace kiln {
namespace {

// The view of shape `shape` whose elements are those of `view` at `position`.
TensorView Compose(const TensorView& view, Indices shape, const Indices& position) {
  ExprMap done;
  TensorView composed{std::move(shape), {}, view.choices};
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
    const std::optional<bool> first = ChoosePosition(LessEqual(a, b));
    if (!first) return Min(a, b);
    return *first ? a : b;
  }

  Expr Greatest(Expr a, Expr b) {
    const std::optional<bool> first = ChoosePosition(LessEqual(b, a));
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
  std::optional<bool> ChoosePosition(Expr condition) {
    return decides_ ? assumptions_.Decide(condition) : std::nullopt;
  }

  Assumptions& assumptions_;
  bool decides_ = true;
};

// The indices of `view`, with `value_of(k)` for its k-th choice.
Indices WithChoices(const TensorView& view, absl::FunctionRef<Expr(size_t)> value_of) {
  if (view.choices.empty()) return view.indices;
  ExprMap values;
  for (size_t k = 0; k < view.choices.size(); ++k) values[view.choices[k].symbol] = value_of(k);
  Indices indices;
  for (const Expr index : view.indices) indices.push_back(Substitute(index, values));
  return indices;
}

}  // namespace

absl::Status CheckExtents(FunctionBuilder& builder, const char* operation, const Indices& shape) {
  KILN_RETURN_IF_ERROR(CheckRank(operation, shape.size()));
  for (const Expr extent : shape) {
    KILN_RETURN_IF_ERROR(builder.assumptions().Require(LessEqual(0, extent), [&] {
      return absl::StrCat(operation, ": shape ", ShapeToString(shape), " has a negative size");
    }));
  }
  return VerifySize(shape);
}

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

absl::StatusOr<ChosenPosition> ChoosePosition(FunctionBuilder& builder, TensorId index,
                                              Expr extent) {
  const absl::Status status = builder.assumptions().Require(
      Less(0, extent), [] { return "every index is out of range for an axis of size 0"; });
  if (!status.ok()) return IndexError(status.message());
  // A lookup checks the index and counts it from the front. One that fails gives 0.
  KILN_ASSIGN_OR_RETURN(const TensorId ordinals,
                        builder.AddStage({extent}, Cast(DType::kInt64, Axis(0, extent) + 1)));
  KILN_ASSIGN_OR_RETURN(const TensorId ordinal,
                        Gather(builder, ordinals, std::array<int64_t, 1>{0}, {&index, 1}, 0));
  KILN_ASSIGN_OR_RETURN(const TensorId position,
                        builder.AddStage({}, builder.Read(ordinal, {}) - 1));
  return ChosenPosition{builder.pool().NewSymbol(DType::kIndex, {"choice", 0}, Facts::Size()),
                        extent, position};
}

absl::StatusOr<TensorView> Chosen(FunctionBuilder& builder, const TensorView& view, int64_t axis,
                                  const ChosenPosition& choice) {
  Indices shape = ShapeOf(builder, view);
  KILN_ASSIGN_OR_RETURN(const int at, CheckAxis("index", axis, shape.size()));
  shape.erase(shape.begin() + at);
  Indices position = AxesOf(shape);
  position.insert(position.begin() + at, choice.symbol);
  TensorView chosen = Compose(view, shape, position);
  if (std::ranges::count(chosen.choices, choice.symbol, &ChosenPosition::symbol) == 0) {
    chosen.choices.push_back(choice);
  }
  return chosen;
}

absl::StatusOr<TensorView> Windowed(FunctionBuilder& builder, const TensorView& view, int64_t axis,
                                    Expr length) {
  constexpr const char* kName = "sliding_window_view";
  Indices shape = ShapeOf(builder, view);
  KILN_RETURN_IF_ERROR(CheckRank(kName, shape.size() + 1));
  KILN_ASSIGN_OR_RETURN(const int at, CheckAxis(kName, axis, shape.size()));
  for (const Expr condition : {LessEqual(0, length), LessEqual(length, shape[at])}) {
    KILN_RETURN_IF_ERROR(builder.assumptions().Require(condition, [&] {
      return absl::StrCat(kName, ": a window of ", ToString(length), " does not fit shape ",
                          ShapeToString(shape));
    }));
  }
  shape[at] = shape[at] - length + 1;
  shape.push_back(length);
  Indices position = AxesOf(shape);
  position[at] = position[at] + position.back();
  position.pop_back();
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

absl::StatusOr<TensorView> Widened(FunctionBuilder& builder, const TensorView& view) {
  if (view.choices.empty()) return view;
  Indices shape;
  for (const ChosenPosition& choice : view.choices) shape.push_back(choice.extent);
  shape.insert(shape.end(), view.shape.begin(), view.shape.end());
  KILN_RETURN_IF_ERROR(CheckRank("index", shape.size()));
  shape = builder.assumptions().Resolve(shape);
  const Indices axes = AxesOf(shape);
  const TensorView moved =
      Compose(view, {}, Indices(axes.begin() + std::ssize(view.choices), axes.end()));
  return TensorView{shape, WithChoices(moved, [&](size_t k) { return axes[k]; })};
}

Indices IndicesAt(const TensorView& view, const Indices& position) {
  return WithChoices(Compose(view, {}, position),
                     [&](size_t k) { return view.choices[k].symbol->pool->Index(0); });
}

bool SameView(FunctionBuilder& builder, const TensorView& a, const TensorView& b) {
  Assumptions& assumptions = builder.assumptions();
  return ShapeOf(builder, a) == ShapeOf(builder, b) &&
         assumptions.Resolve(a.indices) == assumptions.Resolve(b.indices);
}

absl::StatusOr<TensorId> ReadView(FunctionBuilder& builder, TensorId base, const TensorView& view) {
  // The indices of an empty view may lie outside the base.
  const auto is_zero = [](Expr extent) { return IntegerOf(extent) == 0; };
  const Expr has_elements = builder.pool().Bool(std::ranges::none_of(view.shape, is_zero));
  const Indices indices = WithChoices(view, [&](size_t k) {
    const ChosenPosition& choice = view.choices[k];
    const Expr position = Max(builder.Read(choice.position, {}), 0);
    return CheckIndex(builder.pool().Bool(true), position, choice.extent);
  });
  return builder.AddStage(view.shape, builder.Read(base, indices, has_elements));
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
  if (!view.choices.empty()) {
    return ScatterIntoView(builder, base, view, {view.shape, AxesOf(view.shape)}, value,
                           Combiner::kReplace, /*repeatable=*/false);
  }
  KILN_ASSIGN_OR_RETURN(const TensorId source,
                        Filled(builder, "assignment", view.shape, builder.TypeOf(base), value));
  builder.AddWrite(base, view.indices, source);
  return absl::OkStatus();
}

absl::Status ScatterIntoView(FunctionBuilder& builder, TensorId base, const TensorView& view,
                             const Indexing& chosen, const Operand& value, Combiner combiner,
                             bool repeatable) {
  const DType type = builder.TypeOf(base);
  KILN_ASSIGN_OR_RETURN(const TensorId source,
                        Filled(builder, "assignment", chosen.shape, type, value));
  if (combiner != Combiner::kReplace) KILN_RETURN_IF_ERROR(CheckArithmetic("a scatter", type));
  if (!Accepts(combiner, type))
    combiner = combiner == Combiner::kSum ? Combiner::kMax : Combiner::kMin;
  // An axis of size 1 vanishes from a view's indices, and its check must not go with it.
  Expr guard = chosen.in_range ? chosen.in_range : builder.pool().Bool(true);
  for (const Expr index : chosen.element) {
    if (index->has_check) guard = And(guard, LessEqual(0, index));
  }
  const Indices indices = WithChoices(Compose(view, chosen.shape, chosen.element), [&](size_t k) {
    const ChosenPosition& choice = view.choices[k];
    const Expr position = builder.Read(choice.position, {});
    guard = And(guard, LessEqual(0, position));
    return CheckIndex(builder.pool().Bool(true), Max(position, 0), choice.extent);
  });
  builder.AddWrite(base, indices, source, Scatter{combiner, guard, repeatable});
  return absl::OkStatus();
}

}  // namespace kiln
