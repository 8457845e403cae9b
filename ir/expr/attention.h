// Attention: a softmax of scores that weighs values. The reduced axes of its stage are the keys and
// one or two depths, and its score may hold dot products over a depth:
//
//   @y: float32[4, 64] over [1024, 64] =
//       attend(dot(@q[i0, i3], @k[i2, i3]) * 0.125:float32, @v[i2, i1], i2 <= i0)[0]
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ir/expr/expr.h"

namespace kiln {

enum class AttendPart : uint8_t {
  kMean,   // of the values, weighed by the softmax of the scores; NaN if no key has any weight
  kMax,    // of the scores
  kTotal,  // of SoftmaxTerm(score, max)
};

// Runs over the keys. Where `mask` is false the score counts as minus infinity, and the value may
// count as zero. The score and the value are both float32 or both float64.
Expr Attend(Expr score, Expr value, Expr mask, AttendPart part, Accuracy accuracy);

// With no softmax: the sum of weight * value over the keys. Where `mask` is false the weight counts
// as zero, and so may the value. With Accuracy::kCoarse the weights may be rounded to the 16-bit
// type that the values were widened from, as those of a softmax may.
Expr AttendLinearly(Expr weight, Expr value, Expr mask, Accuracy accuracy = Accuracy::kExact);
inline constexpr int64_t kLinearAttention = 1 << 8;  // its payload

// The sum of query * key over the first depth, or over the second if `depth` is 1.
Expr Dot(Expr query, Expr key, int depth = 0);
// The place of its depth among the reduced axes.
inline int DepthOf(Expr dot) { return 1 + static_cast<int>(dot->payload); }

// Whether a key counts, given what is added to its score and the greatest such bias in its row. It
// does unless its bias is one that stands for a mask, and the greatest is far above that.
Expr IsUnmasked(Expr bias, Expr greatest);

// The attends of a stage or of a kernel. Those of a softmax share all their operands. Linear ones
// share their mask, and a kernel may hold several.
struct Attention {
  Expr score;  // or the first weight
  Expr value;  // the first
  Expr mask;
  Expr dot;  // the first, or null
  Accuracy accuracy = Accuracy::kExact;
  bool is_linear = false;
  std::vector<Expr> dots;
  std::vector<Expr> attends;  // the nodes, whose operands are a score, a value and the mask

  // The score that a masked key counts as.
  Expr Masked() const;
};

bool Attends(std::span<const Expr> roots);

// `roots` must attend.
Attention AttentionIn(std::span<const Expr> roots);

}  // namespace kiln
