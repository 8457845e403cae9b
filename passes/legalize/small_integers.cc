#include "passes/legalize/small_integers.h"

#include <cmath>
#include <cstdint>
#include <optional>
#include <span>

#include "ir/expr/build.h"

namespace kiln {
namespace {

// bfloat16 holds every integer up to this.
constexpr int64_t kMostSmallInteger = 256;

bool IsByte(DType type) { return type == DType::kInt8 || type == DType::kUInt8; }

}  // namespace

Expr SmallIntegers::Visit(Expr node, std::span<const Expr> legal) {
  const std::optional<Whole> whole = IsFloat8(node->dtype) ? std::nullopt : Derive(node, legal);
  if (!whole || whole->min < -kMostSmallInteger || whole->max > kMostSmallInteger) return {};
  known_.emplace(node, *whole);
  return IsFloat(node->dtype) ? whole->value : Expr();
}

std::optional<SmallIntegers::Whole> SmallIntegers::Of(Expr node, Expr legal) const {
  if (const auto found = known_.find(node); found != known_.end()) return found->second;
  if (IsByte(node->dtype)) {
    const int64_t min = IsSigned(node->dtype) ? INT8_MIN : 0;
    return Whole{Cast(DType::kInt32, legal), min, min + UINT8_MAX};
  }
  // No integer stands for a negative zero.
  const std::optional<double> real = FloatOf(node);
  if (!real || std::abs(*real) > kMostSmallInteger || std::trunc(*real) != *real ||
      (*real == 0 && std::signbit(*real))) {
    return std::nullopt;
  }
  const auto number = static_cast<int64_t>(*real);
  return Whole{node->pool->Integer(DType::kInt32, number), number, number};
}

std::optional<SmallIntegers::Whole> SmallIntegers::Derive(Expr node,
                                                          std::span<const Expr> legal) const {
  if (node->op == Op::kCast) return IsFloat(node->dtype) ? Of(node[0], legal[0]) : std::nullopt;
  if (node->op == Op::kAnd || node->op == Op::kShiftRight) {
    const int64_t constant = IntegerOf(node[1]).value_or(-1);
    if (!IsInteger(node->dtype) || constant < 0) return std::nullopt;
    const std::optional<Whole> a = Of(node[0], legal[0]);
    const Expr wide = node->pool->Integer(DType::kInt32, constant);
    if (node->op == Op::kAnd) {
      return Whole{And(a ? a->value : Cast(DType::kInt32, legal[0]), wide), 0, constant};
    }
    if (!a || constant >= 8) return std::nullopt;
    return Whole{Apply(Op::kShiftRight, {a->value, wide}), a->min >> constant, a->max >> constant};
  }
  if ((node->op != Op::kAdd && node->op != Op::kSub) || !IsFloat(node->dtype)) return std::nullopt;
  const std::optional<Whole> a = Of(node[0], legal[0]);
  const std::optional<Whole> b = Of(node[1], legal[1]);
  if (!a || !b) return std::nullopt;
  if (node->op == Op::kAdd) return Whole{a->value + b->value, a->min + b->min, a->max + b->max};
  return Whole{a->value - b->value, a->min - b->max, a->max - b->min};
}

}  // namespace kiln
