// Attention and its gradient, for operands of [..., heads, length, size] and one type. Consecutive
// heads of the queries may share a head of the keys and values. Only results are rounded.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "ops/builder.h"

namespace kiln {

// a @ b.T in the working type, of [..., heads, a's length, b's length].
absl::StatusOr<TensorId> AttentionProducts(FunctionBuilder& builder, TensorId a, TensorId b);

// What pointwise stages have made of such products. Neither those nor the products are stored:
// see ops/scores.h.
struct Scores {
  TensorId products;             // the first, which gives the shape
  TensorId values;               // these two are broadcast
  std::optional<TensorId> mask;  // of bools, which say which keys count
};

// softmax(scores) @ value. A query with every key masked gives zeros.
absl::StatusOr<TensorId> AttendTo(FunctionBuilder& builder, const Scores& scores, TensorId value);

// Of each query's softmax, in [..., heads, queries, 1]. With every key masked it is minus infinity.
// It shares the kernel of AttendTo() for values of `type`.
enum class SoftmaxStatistic : uint8_t {
  kLogSumExp,
  kMax,
  kLogTotal,  // the first less the second, which keeps its digits however large those are
};
absl::StatusOr<TensorId> StatisticOf(FunctionBuilder& builder, const Scores& scores,
                                     SoftmaxStatistic statistic, DType type);

// What the gradient needs of AttendTo().
struct Attended {
  TensorId value;
  TensorId result;
  std::vector<TensorId> statistics;  // whose sum is the log-sum-exp
  TensorId gradient;                 // of the result
  std::optional<TensorId> of_log_sum_exp;
};

// Both are pointwise stages after `scores`, and mean nothing where those are masked.
struct SoftmaxSlopes {
  TensorId probabilities;
  TensorId gradient;  // of the scores
};
absl::StatusOr<SoftmaxSlopes> ScoreGradient(FunctionBuilder& builder, TensorId scores,
                                            const Attended& attended);

// weights @ x * scale, for an `x` with a row for each key. Masked weights count as zero.
absl::StatusOr<TensorId> SumOverKeys(FunctionBuilder& builder, const Scores& weights, TensorId x,
                                     Expr scale);
// weights.T @ x * scale, for an `x` with a row for each query. Consecutive heads are summed, so
// that `heads` are left.
absl::StatusOr<TensorId> SumOverQueries(FunctionBuilder& builder, const Scores& weights, TensorId x,
                                        Expr scale, Expr heads);
// Sums the weights along `axes`, which stay with one position. Unless the queries' or the keys' is
// among them, the products are stored.
absl::StatusOr<TensorId> SumWeights(FunctionBuilder& builder, const Scores& weights,
                                    std::span<const int64_t> axes);

struct AttentionOptions {
  Expr scale;  // a uniform float
  // Broadcast to [..., heads, queries, keys]. A bool says which keys count, and a float is added to
  // the scaled scores.
  std::optional<TensorId> mask;
  bool causal = false;  // query i sees the keys up to i
};

// query @ key.T * scale + mask.
absl::StatusOr<Scores> ScaledScores(FunctionBuilder& builder, TensorId query, TensorId key,
                                    const AttentionOptions& options);

}  // namespace kiln
