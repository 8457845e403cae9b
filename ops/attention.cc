#include "ops/attention.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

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
#include "ir/expr/traverse.h"
#include "ir/module/module.h"
#include "ir/text/print.h"
#include "ops/broadcast.h"
#include "ops/builder.h"
#include "ops/elementwise.h"
#include "ops/reduction.h"
#include "ops/scores.h"

namespace kiln {
namespace {

// One kernel can sum over the heads that share a key, if no tile of their queries straddles two
// heads, and if the keys alone give enough blocks for a GPU. Otherwise each head gets partial sums.
constexpr int64_t kQueryTile = 128;
constexpr double kEnoughKeys = 256 * 128;

Expr NoScore(Expr like) { return ConstantLike(like, -std::numeric_limits<double>::infinity()); }

Indices EndingIn(Indices indices, Expr last) {
  indices.back() = last;
  return indices;
}

// `x` must have the leading axes of `like`, but for heads that are shared. Its axis `own`, counted
// from the back, must be as long as the last of `like`.
absl::Status CheckHeads(FunctionBuilder& builder, const Indices& like, TensorId x, size_t own) {
  const Indices shape = builder.ShapeOf(x);
  const auto refusal = [&] {
    return absl::StrCat("attention: shapes ", ShapeToString(like), " and ", ShapeToString(shape),
                        own == 1 ? " of queries and keys" : " of scores and values",
                        " do not fit [..., heads, length, size]");
  };
  const size_t rank = like.size();
  if (rank < 3 || rank + 1 >= kMaxRank || shape.size() != rank) return ValueError(refusal());
  Assumptions& assumptions = builder.assumptions();
  for (size_t d = 0; d + 3 < rank; ++d)
    KILN_RETURN_IF_ERROR(assumptions.RequireEqual(like[d], shape[d], refusal));
  KILN_RETURN_IF_ERROR(assumptions.RequireEqual(like.back(), shape[rank - own], refusal));
  const Expr heads = shape[rank - 3];
  if (heads == like[rank - 3]) return absl::OkStatus();
  return assumptions.Require(And(Less(0, heads), Equal(Mod(like[rank - 3], heads), 0)), refusal);
}

// The element of `x` in the row `row` of the head that `indices`, which are into `shape`, share.
Expr ReadShared(FunctionBuilder& builder, TensorId x, const Indices& shape, Indices indices,
                Expr row) {
  const size_t at = shape.size() - 3;
  const Expr heads = builder.ShapeOf(x)[at];
  if (shape[at] != heads) indices[at] = FloorDiv(indices[at], FloorDiv(shape[at], heads));
  indices[at + 1] = row;
  return Cast(WorkingType(builder.TypeOf(x)), builder.Read(x, indices));
}

absl::Status CheckScores(FunctionBuilder& builder, const Scores& scores) {
  const Indices shape = builder.ShapeOf(scores.products);
  if (shape.size() < 3 ||
      builder.TypeOf(scores.products) != WorkingType(builder.TypeOf(scores.products)) ||
      !IsFloat(builder.TypeOf(scores.products))) {
    return TypeError("attention: its products are not those of queries and keys");
  }
  KILN_RETURN_IF_ERROR(CheckBroadcast(builder, "attention", builder.ShapeOf(scores.values), shape));
  if (!scores.mask) return absl::OkStatus();
  if (builder.TypeOf(*scores.mask) != DType::kBool) {
    return TypeError("attention: a mask is of bool, not of ",
                     TypeName(builder.TypeOf(*scores.mask)));
  }
  return CheckBroadcast(builder, "attention", builder.ShapeOf(*scores.mask), shape);
}

absl::Status CheckWeighed(FunctionBuilder& builder, const Scores& scores, TensorId x) {
  KILN_RETURN_IF_ERROR(CheckScores(builder, scores));
  if (WorkingType(builder.TypeOf(x)) == builder.TypeOf(scores.products)) return absl::OkStatus();
  return TypeError("attention: queries, keys and values must be floats of one type");
}

// The operands of a stage that attends, but for its value.
struct Weighing {
  Expr score;
  Expr mask;
  Indices reduced;
};

// `place` is the position among the scores, and `length` that of the stage's first reduced axis.
Weighing WeighingOf(FunctionBuilder& builder, const Scores& scores, const Indices& place,
                    Expr length, Accuracy accuracy) {
  ScoreReader reader(builder, scores.products, place, place.size());
  Weighing weighing = {Cast(builder.TypeOf(scores.products), reader.Read(scores.values)),
                       scores.mask ? reader.ReadMask(*scores.mask) : builder.pool().Bool(true),
                       reader.Depths()};
  weighing.reduced.insert(weighing.reduced.begin(), length);
  if (accuracy != Accuracy::kCoarse) return weighing;
  // What follows from the products is on its way to a 16-bit result.
  ExprMap done;
  weighing.score =
      RewriteVarying(weighing.score, done, [](Expr node, std::span<const Expr> operands) {
        const bool is_coarse = node->has_reduce && node->dtype == DType::kFloat32 &&
                               Info(node->op).typing != OpTyping::kSpecial;
        return is_coarse ? Apply(node->op, operands, Accuracy::kCoarse) : Expr();
      });
  return weighing;
}

// For a stage with a row for each query, and `width` channels.
struct ByQuery : Weighing {
  ByQuery(FunctionBuilder& builder, const Scores& scores, Expr width, Accuracy accuracy)
      : shape(EndingIn(builder.ShapeOf(scores.products), width)) {
    const Expr keys = builder.ShapeOf(scores.products).back();
    key = Axis(static_cast<int>(shape.size()), keys);
    static_cast<Weighing&>(*this) =
        WeighingOf(builder, scores, EndingIn(AxesOf(shape), key), keys, accuracy);
  }

  Indices shape;
  Expr key;
};

// With a row for each key, of `heads` heads. With no `x` it sums the weights alone.
absl::StatusOr<TensorId> SumByKey(FunctionBuilder& builder, const Scores& weights,
                                  std::optional<TensorId> x, Expr scale, Expr heads, DType type) {
  const Indices all = builder.ShapeOf(weights.products);
  const size_t rank = all.size();
  const Expr queries = all[rank - 2];
  const Expr shared =
      heads == all[rank - 3] ? builder.pool().Index(1) : FloorDiv(all[rank - 3], heads);
  Indices shape = EndingIn(all, x ? builder.ShapeOf(*x).back() : builder.pool().Index(1));
  shape[rank - 3] = heads;
  shape[rank - 2] = all.back();

  const Indices axes = AxesOf(shape);
  const Expr along = Axis(static_cast<int>(rank), shared * queries);
  Indices place = EndingIn(axes, axes[rank - 2]);
  place[rank - 2] = along;
  if (IntegerOf(shared) != 1) {
    place[rank - 3] = (axes[rank - 3] * shared) + FloorDiv(along, queries);
    place[rank - 2] = Mod(along, queries);
  }
  const Accuracy accuracy = x ? WorkingAccuracy(builder.TypeOf(*x)) : Accuracy::kRelaxed;
  const Weighing weighing = WeighingOf(builder, weights, place, shared * queries, accuracy);
  const DType wide = weighing.score->dtype;
  const Expr value = x ? Cast(wide, builder.Read(*x, EndingIn(place, axes.back())))
                       : ConstantLike(weighing.score, 1);
  const Expr sum = AttendLinearly(weighing.score, value, weighing.mask, accuracy);
  return builder.AddStage(shape, Cast(type, sum * Cast(wide, scale)), weighing.reduced);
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

absl::StatusOr<TensorId> AttentionProducts(FunctionBuilder& builder, TensorId a, TensorId b) {
  const DType type = builder.TypeOf(a);
  if (!IsFloat(type) || IsFloat8(type) || builder.TypeOf(b) != type)
    return TypeError("attention: queries, keys and values must be floats of one type");
  KILN_RETURN_IF_ERROR(CheckHeads(builder, builder.ShapeOf(a), b, 1));
  const Expr depth = builder.ShapeOf(a).back();
  if (depth->facts.min <= 0) return ValueError("attention: the size of a head must not be 0");
  const size_t rank = builder.ShapeOf(a).size();
  const Indices shape = EndingIn(builder.ShapeOf(a), builder.ShapeOf(b)[rank - 2]);
  const Indices axes = AxesOf(shape);
  const Indices at = EndingIn(axes, Axis(static_cast<int>(rank), depth));
  const Expr term = Apply(Op::kMul,
                          {Cast(WorkingType(type), builder.Read(a, at)),
                           ReadShared(builder, b, shape, at, axes.back())},
                          Accuracy::kRelaxed);
  return builder.AddStage(shape, Reduce(Reducer::kSum, State{term}), {depth});
}

absl::StatusOr<TensorId> AttendTo(FunctionBuilder& builder, const Scores& scores, TensorId value) {
  KILN_RETURN_IF_ERROR(CheckWeighed(builder, scores, value));
  KILN_RETURN_IF_ERROR(CheckHeads(builder, builder.ShapeOf(scores.products), value, 2));
  const DType type = builder.TypeOf(value);
  const ByQuery stage(builder, scores, builder.ShapeOf(value).back(), WorkingAccuracy(type));
  const Expr element = ReadShared(builder, value, stage.shape, AxesOf(stage.shape), stage.key);
  const auto part = [&](AttendPart which) {
    return Attend(stage.score, element, stage.mask, which, WorkingAccuracy(type));
  };
  const Expr is_empty = Equal(part(AttendPart::kMax), NoScore(element));
  return builder.AddStage(
      stage.shape, Cast(type, Select(is_empty, ConstantLike(element, 0), part(AttendPart::kMean))),
      stage.reduced);
}

absl::StatusOr<TensorId> StatisticOf(FunctionBuilder& builder, const Scores& scores,
                                     SoftmaxStatistic statistic, DType type) {
  KILN_RETURN_IF_ERROR(CheckScores(builder, scores));
  const ByQuery stage(builder, scores, builder.pool().Index(1), WorkingAccuracy(type));
  const auto part = [&](AttendPart which) {
    return Attend(stage.score, ConstantLike(stage.score, 0), stage.mask, which,
                  WorkingAccuracy(type));
  };
  const Expr max = part(AttendPart::kMax);
  const Expr log_total = Apply(Op::kLog, {part(AttendPart::kTotal)});
  const std::array values = {SoftmaxShift(max) + log_total, max, log_total};
  return builder.AddStage(stage.shape, values[static_cast<size_t>(statistic)], stage.reduced);
}

absl::StatusOr<SoftmaxSlopes> ScoreGradient(FunctionBuilder& builder, TensorId scores,
                                            const Attended& attended) {
  KILN_ASSIGN_OR_RETURN(const TensorId products,
                        AttentionProducts(builder, attended.gradient, attended.value));
  const DType wide = builder.TypeOf(products);
  const Indices of_result = builder.ShapeOf(attended.gradient);
  const Indices rows = EndingIn(of_result, builder.pool().Index(1));
  KILN_RETURN_IF_ERROR(
      CheckBroadcast(builder, "attention", builder.ShapeOf(attended.result), of_result));
  const auto read = [&](TensorId x, const Indices& at) {
    return Cast(wide, ReadBroadcast(builder, x, at));
  };

  // The mean of the probabilities' gradients, weighed by those.
  const Indices along =
      EndingIn(AxesOf(rows), Axis(static_cast<int>(rows.size()), of_result.back()));
  Expr mean =
      Reduce(Reducer::kSum, State{read(attended.gradient, along) * read(attended.result, along)});
  if (const std::optional<TensorId> more = attended.of_log_sum_exp) {
    KILN_RETURN_IF_ERROR(CheckBroadcast(builder, "attention", builder.ShapeOf(*more), rows));
    mean = mean - read(*more, AxesOf(rows));
  }
  KILN_ASSIGN_OR_RETURN(const TensorId means, builder.AddStage(rows, mean, {of_result.back()}));

  const Indices shape = builder.ShapeOf(products);
  const Indices axes = AxesOf(shape);
  KILN_RETURN_IF_ERROR(CheckBroadcast(builder, "attention", builder.ShapeOf(scores), shape));
  Expr exponent = read(scores, axes);
  for (const TensorId statistic : attended.statistics) {
    KILN_RETURN_IF_ERROR(CheckBroadcast(builder, "attention", builder.ShapeOf(statistic), rows));
    // A row whose scores are all minus infinity has probabilities of zero.
    const Expr given = read(statistic, AxesOf(rows));
    KILN_ASSIGN_OR_RETURN(const TensorId shift,
                          builder.AddStage(rows, Select(Equal(given, NoScore(given)),
                                                        ConstantLike(given, 0), given)));
    exponent = exponent - read(shift, axes);
  }
  SoftmaxSlopes slopes;
  KILN_ASSIGN_OR_RETURN(slopes.probabilities,
                        builder.AddStage(shape, Apply(Op::kExp, {exponent}, Accuracy::kRelaxed)));
  KILN_ASSIGN_OR_RETURN(slopes.gradient,
                        builder.AddStage(shape, read(slopes.probabilities, axes) *
                                                    (read(products, axes) - read(means, axes))));
  return slopes;
}

absl::StatusOr<TensorId> SumOverKeys(FunctionBuilder& builder, const Scores& weights, TensorId x,
                                     Expr scale) {
  KILN_RETURN_IF_ERROR(CheckWeighed(builder, weights, x));
  KILN_RETURN_IF_ERROR(CheckHeads(builder, builder.ShapeOf(weights.products), x, 2));
  const DType type = builder.TypeOf(x);
  const ByQuery stage(builder, weights, builder.ShapeOf(x).back(), WorkingAccuracy(type));
  const Expr element = ReadShared(builder, x, stage.shape, AxesOf(stage.shape), stage.key);
  const Expr sum = AttendLinearly(stage.score, element, stage.mask, WorkingAccuracy(type));
  return builder.AddStage(stage.shape, Cast(type, sum * Cast(sum->dtype, scale)), stage.reduced);
}

absl::StatusOr<TensorId> SumOverQueries(FunctionBuilder& builder, const Scores& weights, TensorId x,
                                        Expr scale, Expr heads) {
  KILN_RETURN_IF_ERROR(CheckWeighed(builder, weights, x));
  const Indices all = builder.ShapeOf(weights.products);
  const size_t rank = all.size();
  const Indices given = builder.ShapeOf(x);
  const auto refusal = [&] {
    return absl::StrCat("attention: shape ", ShapeToString(given), " in ", ToString(heads),
                        " heads does not fit the scores' ", ShapeToString(all));
  };
  if (given.size() != rank) return ValueError(refusal());
  Assumptions& assumptions = builder.assumptions();
  for (size_t d = 0; d + 1 < rank; ++d)
    KILN_RETURN_IF_ERROR(assumptions.RequireEqual(given[d], all[d], refusal));
  const DType type = builder.TypeOf(x);
  heads = assumptions.Resolve(heads);
  const Expr all_heads = assumptions.Resolve(all[rank - 3]);
  if (heads == all_heads) return SumByKey(builder, weights, x, scale, heads, type);
  KILN_RETURN_IF_ERROR(
      assumptions.Require(And(Less(0, heads), Equal(Mod(all_heads, heads), 0)), refusal));

  Indices shape = builder.ShapeOf(x);
  shape[rank - 3] = heads;
  shape[rank - 2] = assumptions.Resolve(all.back());
  double keys = 1;
  for (size_t d = 0; d + 1 < rank; ++d)
    keys *= static_cast<double>(EvaluateHints(shape[d]).value_or(1));
  const int64_t queries = IntegerOf(all[rank - 2]).value_or(0);
  if (queries > 0 && queries % kQueryTile == 0 && keys >= kEnoughKeys)
    return SumByKey(builder, weights, x, scale, heads, type);

  KILN_ASSIGN_OR_RETURN(const TensorId parts,
                        SumByKey(builder, weights, x, scale, all_heads, WorkingType(type)));
  const Expr shared = FloorDiv(all_heads, heads);
  Indices at = AxesOf(shape);
  at[rank - 3] = (at[rank - 3] * shared) + Axis(static_cast<int>(rank), shared);
  return builder.AddStage(shape, Cast(type, Reduce(Reducer::kSum, State{builder.Read(parts, at)})),
                          {shared});
}

absl::StatusOr<TensorId> SumWeights(FunctionBuilder& builder, const Scores& weights,
                                    std::span<const int64_t> axes) {
  KILN_RETURN_IF_ERROR(CheckScores(builder, weights));
  const Indices all = builder.ShapeOf(weights.products);
  const int rank = static_cast<int>(all.size());
  KILN_ASSIGN_OR_RETURN(const std::vector<int> summed, CheckAxes("attention", axes, rank));
  const DType type = builder.TypeOf(weights.products);
  const Expr one = builder.pool().Float(type, 1);
  TensorId terms;
  if (std::ranges::count(summed, rank - 1) > 0) {
    const ByQuery stage(builder, weights, builder.pool().Index(1), Accuracy::kRelaxed);
    KILN_ASSIGN_OR_RETURN(
        terms, builder.AddStage(stage.shape,
                                AttendLinearly(stage.score, one, stage.mask, Accuracy::kRelaxed),
                                stage.reduced));
  } else if (std::ranges::count(summed, rank - 2) > 0) {
    KILN_ASSIGN_OR_RETURN(const TensorId by_key,
                          SumByKey(builder, weights, std::nullopt, one, all[rank - 3], type));
    Indices shape = all;
    shape[rank - 2] = builder.pool().Index(1);
    Indices at = AxesOf(shape);
    std::swap(at[rank - 2], at[rank - 1]);
    KILN_ASSIGN_OR_RETURN(terms, builder.AddStage(shape, builder.Read(by_key, at)));
  } else {
    const Indices at = AxesOf(all);
    const Expr weight = Cast(type, ReadBroadcast(builder, weights.values, at));
    const Expr mask =
        weights.mask ? ReadBroadcast(builder, *weights.mask, at) : builder.pool().Bool(true);
    KILN_ASSIGN_OR_RETURN(terms, builder.AddStage(all, Select(mask, weight, ConstantLike(one, 0))));
  }
  if (axes.empty()) return terms;
  return ReduceAxes(builder, Reducer::kSum, terms, axes, /*keepdims=*/true);
}

absl::StatusOr<Scores> ScaledScores(FunctionBuilder& builder, TensorId query, TensorId key,
                                    const AttentionOptions& options) {
  KILN_ASSIGN_OR_RETURN(const TensorId products, AttentionProducts(builder, query, key));
  if (options.mask) {
    KILN_RETURN_IF_ERROR(CheckBroadcast(builder, "attention", builder.ShapeOf(*options.mask),
                                        builder.ShapeOf(products)));
  }
  const Indices shape = builder.ShapeOf(products);
  const Indices axes = AxesOf(shape);
  const DType wide = builder.TypeOf(products);
  Expr score = builder.Read(products, axes) * Cast(wide, options.scale);
  Expr mask =
      options.causal ? LessEqual(axes.back(), axes[axes.size() - 2]) : builder.pool().Bool(true);
  if (options.mask) {
    const Expr given = ReadBroadcast(builder, *options.mask, axes);
    if (given->dtype == DType::kBool) {
      mask = And(mask, given);
    } else {
      score = score + Cast(wide, given);
      // The greatest bias may lie where a causal mask hides it.
      if (!options.causal) {
        KILN_ASSIGN_OR_RETURN(const TensorId greatest, GreatestBias(builder, *options.mask, wide));
        mask = IsUnmasked(Cast(wide, given), Cast(wide, ReadBroadcast(builder, greatest, axes)));
      }
    }
  }
  Scores scores = {.products = products};
  KILN_ASSIGN_OR_RETURN(scores.values, builder.AddStage(shape, score));
  KILN_ASSIGN_OR_RETURN(scores.mask, builder.AddStage(shape, mask));
  return scores;
}

}  // namespace kiln
