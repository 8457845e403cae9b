#include "ops/attention.h"

#include <cstddef>
#include <limits>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ir/expr/attention.h"
#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/reducer.h"
#include "ir/expr/shape.h"
#include "ir/expr/status.h"
#include "ir/module/module.h"
#include "ir/text/print.h"
#include "ops/broadcast.h"
#include "ops/builder.h"
#include "ops/elementwise.h"

namespace kiln {
namespace {

absl::Status CheckAttentionOperands(FunctionBuilder& builder, TensorId query, TensorId key,
                                    TensorId value) {
  const DType type = builder.TypeOf(query);
  if (!IsFloat(type) || builder.TypeOf(key) != type || builder.TypeOf(value) != type)
    return TypeError("attention: queries, keys and values must be floats of one type");
  const Indices q = builder.ShapeOf(query);
  const Indices k = builder.ShapeOf(key);
  const Indices v = builder.ShapeOf(value);
  const auto refusal = [&] {
    return absl::StrCat("attention: shapes ", ShapeToString(q), ", ", ShapeToString(k), " and ",
                        ShapeToString(v), " do not fit [..., heads, length, size]");
  };
  const size_t rank = q.size();
  if (rank < 3 || k.size() != rank || v.size() != rank || q.back()->facts.min <= 0)
    return ValueError(refusal());
  Assumptions& assumptions = builder.assumptions();
  for (size_t d = 0; d < rank; ++d) {
    if (d + 1 < rank) KILN_RETURN_IF_ERROR(assumptions.RequireEqual(k[d], v[d], refusal));
    if (d + 3 < rank || d + 1 == rank)
      KILN_RETURN_IF_ERROR(assumptions.RequireEqual(q[d], k[d], refusal));
  }
  const Expr heads = k[rank - 3];
  return assumptions.Require(And(Less(0, heads), Equal(Mod(q[rank - 3], heads), 0)), refusal);
}

// The greatest element in each row of `bias`, with the last axis kept.
absl::StatusOr<TensorId> GreatestBias(FunctionBuilder& builder, TensorId bias, DType type) {
  Indices shape = builder.ShapeOf(bias);
  if (shape.empty()) return bias;
  const Expr keys = shape.back();
  shape.back() = builder.pool().Index(1);
  Indices indices = AxesOf(shape);
  indices.back() = Axis(static_cast<int>(shape.size()), keys);
  return builder.AddStage(
      shape, Reduce(Reducer::kMax, State{Cast(type, builder.Read(bias, indices))}), {keys});
}

}  // namespace

absl::StatusOr<TensorId> ScaledDotProductAttention(FunctionBuilder& builder, TensorId query,
                                                   TensorId key, TensorId value,
                                                   const AttentionOptions& options) {
  KILN_RETURN_IF_ERROR(CheckAttentionOperands(builder, query, key, value));
  Indices shape = builder.ShapeOf(query);
  const size_t rank = shape.size();
  if (options.mask) {
    shape.back() = builder.ShapeOf(key)[rank - 2];
    KILN_RETURN_IF_ERROR(
        CheckBroadcast(builder, "attention", builder.ShapeOf(*options.mask), shape));
    shape = builder.ShapeOf(query);
  }
  const Indices of_keys = builder.ShapeOf(key);
  const Indices reduced = {of_keys[rank - 2], shape.back()};
  shape.back() = builder.ShapeOf(value).back();
  const Indices axes = AxesOf(shape);
  const Indices inner = AxesOf(reduced, static_cast<int>(rank));
  const DType type = builder.TypeOf(query);
  const DType wide = WorkingType(type);
  const auto ending_in = [](Indices indices, Expr last) {
    indices.back() = last;
    return indices;
  };

  Indices at_key = axes;
  if (shape[rank - 3] != of_keys[rank - 3])
    at_key[rank - 3] = FloorDiv(axes[rank - 3], FloorDiv(shape[rank - 3], of_keys[rank - 3]));
  at_key[rank - 2] = inner[0];
  Expr score = Dot(Cast(wide, builder.Read(query, ending_in(axes, inner[1]))),
                   Cast(wide, builder.Read(key, ending_in(at_key, inner[1])))) *
               Cast(wide, options.scale);
  Expr mask = options.causal ? LessEqual(inner[0], axes[rank - 2]) : builder.pool().Bool(true);
  if (options.mask) {
    const Indices place = ending_in(axes, inner[0]);
    const Expr given = ReadBroadcast(builder, *options.mask, place);
    if (given->dtype == DType::kBool) {
      mask = And(mask, given);
    } else {
      score = score + Cast(wide, given);
      // The greatest bias may lie where a causal mask hides it.
      if (!options.causal) {
        KILN_ASSIGN_OR_RETURN(const TensorId greatest, GreatestBias(builder, *options.mask, wide));
        mask = IsUnmasked(Cast(wide, given), Cast(wide, ReadBroadcast(builder, greatest, place)));
      }
    }
  }

  const auto part = [&](AttendPart which) {
    return Attend(score, Cast(wide, builder.Read(value, at_key)), mask, which,
                  WorkingAccuracy(type));
  };
  const Expr is_empty =
      Equal(part(AttendPart::kMax), ConstantLike(score, -std::numeric_limits<double>::infinity()));
  return builder.AddStage(
      shape, Cast(type, Select(is_empty, ConstantLike(score, 0), part(AttendPart::kMean))),
      reduced);
}

}  // namespace kiln
