// Attention: a softmax of scores that weighs values. It stands in a stage with two reduced axes,
// the keys and the depth, and its score may hold a dot product over the depth:
//
//   @y: float32[4, 64] over [1024, 64] =
//       attend(dot(@q[i0, i3], @k[i2, i3]) * 0.125:float32, @v[i2, i1], i2 <= i0)[0]
#pragma once

#include <cstdint>
#include <span>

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
// as zero, and so may the value.
Expr AttendLinearly(Expr weight, Expr value, Expr mask);
inline constexpr int64_t kLinearAttention = 1 << 8;  // its payload

// The sum of query * key over the depth.
Expr Dot(Expr query, Expr key);

// Whether a key counts, given what is added to its score and the greatest such bias in its row. It
// does unless its bias is one that stands for a mask, and the greatest is far above that.
Expr IsUnmasked(Expr bias, Expr greatest);

// The operands that all parts of a stage's attention share.
struct Attention {
  Expr score;  // or the weight
  Expr value;
  Expr mask;
  Expr dot;  // null if the score has none
  Accuracy accuracy = Accuracy::kExact;
  bool is_linear = false;

  // The score that a masked key counts as.
  Expr Masked() const;
};

bool Attends(std::span<const Expr> roots);

// `roots` must attend.
Attention AttentionIn(std::span<const Expr> roots);

}  // namespace kiln
