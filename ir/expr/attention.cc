#include "ir/expr/attention.h"

#include <algorithm>
#include <array>
#include <limits>
#include <span>

#include "ir/expr/build.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/reducer.h"

namespace kiln {

Expr Attend(Expr score, Expr value, Expr mask, AttendPart part, Accuracy accuracy) {
  return score->pool->Intern(Op::kAttend, score->dtype, std::array{score, value, mask},
                             static_cast<int>(part), accuracy);
}

Expr AttendLinearly(Expr weight, Expr value, Expr mask, Accuracy accuracy) {
  return weight->pool->Intern(Op::kAttend, weight->dtype, std::array{weight, value, mask},
                              kLinearAttention, accuracy);
}

Expr Dot(Expr query, Expr key, int depth) {
  return query->pool->Intern(Op::kDot, query->dtype, std::array{query, key}, depth);
}

Expr IsUnmasked(Expr bias, Expr greatest) {
  const auto number = [&](double value) { return ConstantLike(greatest, value); };
  // transformers masks with the least number of the type. PyTorch uses float16's for cuDNN, and
  // bfloat16 rounds that to -65536. Any other bias is a number, which a score may outweigh.
  const Expr is_mask = Or(Less(bias, number(-3.38e38)),
                          Or(Equal(bias, number(-65504)), Equal(bias, number(-65536))));
  // A row that has only masks, or a NaN, keeps all of its keys.
  return Not(And(is_mask, Less(bias, greatest - number(60000))));
}

Expr Attention::Masked() const {
  return ConstantLike(score, is_linear ? 0 : -std::numeric_limits<double>::infinity());
}

bool Attends(std::span<const Expr> roots) {
  return std::ranges::any_of(roots, [](Expr root) { return root->has_reduce; }) &&
         std::ranges::any_of(ReductionsIn(roots), [](Expr e) { return e->op == Op::kAttend; });
}

Attention AttentionIn(std::span<const Expr> roots) {
  Attention attention;
  for (const Expr node : ReductionsIn(roots)) {
    if (node->op == Op::kDot) attention.dots.push_back(node);
    if (node->op == Op::kAttend) attention.attends.push_back(node);
  }
  const Expr first = attention.attends[0];
  attention.score = first[0];
  attention.value = first[1];
  attention.mask = first[2];
  if (!attention.dots.empty()) attention.dot = attention.dots[0];
  attention.accuracy = first->accuracy;
  attention.is_linear = first->payload == kLinearAttention;
  return attention;
}

}  // namespace kiln
