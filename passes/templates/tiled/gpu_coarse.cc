#include "passes/templates/tiled/gpu_coarse.h"

#include <cmath>
#include <numbers>
#include <optional>
#include <span>
#include <utility>

#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/traverse.h"

namespace kiln::tiled {
namespace {

// The short form of tanh is accurate to about 2^-22, and only absolutely. A cap on the scores
// scales that up by as much as it scaled the dots down, so this bounds the error at 2^-10 of a
// dot's unit.
constexpr double kLeastTanhFactor = 0x1p-12;

// A constant that can join others, and be inverted, with no overflow.
std::optional<double> ModerateConstant(Expr value) {
  const std::optional<double> known = FloatOf(value);
  return known && std::abs(*known) > 0x1p-30 && std::abs(*known) < 0x1p30 ? known : std::nullopt;
}

std::optional<double> FactorOf(Expr value) {
  return value->op == Op::kMul && value->has_reduce ? ModerateConstant(value[1]) : std::nullopt;
}

Expr Fused(Expr a, Expr b, Expr c) { return Apply(Op::kFma, {a, b, c}); }

Expr Scaled(Expr value, double factor) {
  if (const std::optional<double> own = FactorOf(value)) {
    factor *= *own;
    value = value[0];
  }
  return factor == 1 ? value : value * ConstantLike(value, factor);
}

// 2 to the power of value * factor. What is added to a scaled dot is scaled on its own, so that the
// rest takes one instruction.
Expr PowerOfScaled(Expr value, double factor) {
  const std::optional<double> own =
      value->op == Op::kFma && !value[2]->has_reduce ? ModerateConstant(value[1]) : std::nullopt;
  return Apply(Op::kApproxExp2, {own ? Fused(value[0], ConstantLike(value, *own * factor),
                                             value[2] * ConstantLike(value, factor))
                                     : Scaled(value, factor)});
}

Expr CoarseNode(Op op, std::span<const Expr> operands) {
  const Expr a = operands.front();
  const Expr b = operands.back();
  const auto number = [&](double value) { return ConstantLike(a, value); };
  switch (op) {
    case Op::kMul:
      if (const std::optional<double> factor = ModerateConstant(a)) return Scaled(b, *factor);
      if (const std::optional<double> factor = ModerateConstant(b)) return Scaled(a, *factor);
      // Constants move outward, where they meet.
      if (const std::optional<double> factor = FactorOf(a)) return Scaled(a[0] * b, *factor);
      if (const std::optional<double> factor = FactorOf(b)) return Scaled(a * b[0], *factor);
      return {};
    case Op::kDiv:
      if (const std::optional<double> divisor = ModerateConstant(b)) return Scaled(a, 1 / *divisor);
      return Apply(op, operands, Accuracy::kCoarse);
    case Op::kExp:
      return PowerOfScaled(a, std::numbers::log2e);
    case Op::kExp2:
      return PowerOfScaled(a, 1);
    case Op::kTanh:
      if (std::abs(FactorOf(a).value_or(0)) >= kLeastTanhFactor) {
        const Expr growth = PowerOfScaled(a, 2 * std::numbers::log2e);
        return Fused(Apply(Op::kApproxReciprocal, {growth + number(1)}), number(-2), number(1));
      }
      [[fallthrough]];
    case Op::kSigmoid:
    case Op::kReciprocal:
      return Apply(op, operands, Accuracy::kCoarse);
    case Op::kAdd:
    case Op::kSub:
      if (a->op == Op::kMul && a->has_reduce) return Fused(a[0], a[1], op == Op::kAdd ? b : -b);
      if (b->op == Op::kMul && b->has_reduce) return Fused(op == Op::kAdd ? b[0] : -b[0], b[1], a);
      return {};
    default:
      return {};
  }
}

}  // namespace

Expr Coarsened(Expr weight) {
  ExprMap done;
  return RewriteVarying(weight, done, [](Expr node, std::span<const Expr> operands) {
    const bool follows_dot = node->has_reduce && node->dtype == DType::kFloat32;
    return follows_dot ? CoarseNode(node->op, operands) : Expr();
  });
}

std::pair<Expr, double> WithoutFactor(Expr value) {
  const double factor = FactorOf(value).value_or(0);
  return factor > 0 ? std::pair(value[0], factor) : std::pair(value, 1.0);
}

}  // namespace kiln::tiled
