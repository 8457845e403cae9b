#include "passes/templates/tiled/tile_mask.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/traverse.h"

namespace kiln::tiled {
namespace {

// Positions may be compared in 32 bits, which leave room to add this much to one.
constexpr int64_t kFarthestPosition = int64_t{1} << 23;

// Where `holds` is true, a value lies between these throughout the tile, and is no NaN. For a bool,
// of which false is the lesser, it is always true.
struct TileBounds {
  Expr least;
  Expr greatest;
  Expr holds;
  bool slopes = false;  // it changes with an axis at each step, so no tile is likely to be level
};

// Interval arithmetic, with expressions for the ends.
class TileBounder {
 public:
  TileBounder(ExprPool& pool, std::span<const TileSide> sides) : always_(pool.Bool(true)) {
    for (const auto& [axis, first, last] : sides) {
      if (axis->op != Op::kAxis) continue;
      axes_ |= axis->axes;
      corner_[axis] = first;
      bounds_[axis] = {first, last, always_, first != last};
    }
  }

  TileBounds Of(Expr root) {
    const auto is_leaf = [&](Expr node) { return !Varies(node) || bounds_.contains(node); };
    for (const Expr node : PostOrder({&root, 1}, is_leaf)) {
      const std::optional<TileBounds> derived = Derive(node);
      bounds_[node] = derived ? *derived : IfLevel(node);
    }
    return Known(root);
  }

 private:
  bool Varies(Expr node) const { return (node->axes & axes_) != 0; }

  TileBounds Known(Expr node) const {
    return Varies(node) ? bounds_.at(node) : Exactly(node, always_);
  }

  TileBounds Truth(Expr all, Expr any, Expr holds) const {
    return {And(holds, all), Or(Not(holds), any), always_};
  }

  TileBounds Exactly(Expr value, Expr holds) const {
    if (value->dtype == DType::kBool) return Truth(value, value, holds);
    if (IsFloat8(value->dtype)) return {value, value, Not(always_)};
    return {value, value, IsFloat(value->dtype) ? And(holds, Equal(value, value)) : holds};
  }

  Expr IsLevel(const TileBounds& bounds) const {
    if (bounds.least == bounds.greatest) return bounds.holds;
    // Floats that are equal may still be zeros of two signs.
    if (bounds.slopes || IsFloat(bounds.least->dtype)) return Not(always_);
    return And(bounds.holds, Equal(bounds.least, bounds.greatest));
  }

  // Any operation has one value in a tile where its operands do.
  TileBounds IfLevel(Expr node) {
    Expr level = node->pool->Bool(!node->has_reduce);
    for (const Expr operand : node->operands) {
      if (!Varies(operand) || IsFalse(level)) continue;
      const Expr is_level = IsLevel(Known(operand));
      level = IsFalse(is_level) ? is_level : And(level, is_level);
    }
    return Exactly(IsFalse(level) ? IntegerLike(node, 0) : SubstituteVarying(node, corner_), level);
  }

  std::optional<TileBounds> Derive(Expr node) const {
    if (node->op == Op::kCast) return Converted(Known(node[0]), node->dtype);
    if (node->op == Op::kSelect) return Chosen(Known(node[0]), Known(node[1]), Known(node[2]));
    if (Info(node->op).typing == OpTyping::kSpecial || node->operands.size() > 2) return {};
    const TileBounds a = Known(node->operands.front());
    const TileBounds b = Known(node->operands.back());
    if (node->op == Op::kMin || node->op == Op::kMax) return Rising(node->op, a, b);
    if (Info(node->op).typing == OpTyping::kCompare) return Compared(node->op, a, b);
    if (node->dtype == DType::kBool) {
      if (node->op == Op::kNot) return Negated(a);
      return node->op == Op::kXor ? Compared(Op::kNotEqual, a, b) : Rising(node->op, a, b);
    }
    const DType type = node->dtype;
    if (type != DType::kIndex && type != DType::kInt64 && type != DType::kInt32) return {};
    return Arithmetic(node->op, a, b);
  }

  TileBounds Negated(const TileBounds& a) const { return {Not(a.greatest), Not(a.least), always_}; }

  // Of an operation that rises with both operands.
  static TileBounds Rising(Op op, const TileBounds& a, const TileBounds& b) {
    return {Apply(op, {a.least, b.least}), Apply(op, {a.greatest, b.greatest}),
            And(a.holds, b.holds), op == Op::kAdd && (a.slopes || b.slopes)};
  }

  TileBounds Compared(Op op, const TileBounds& a, const TileBounds& b) const {
    const Expr holds = And(a.holds, b.holds);
    if (op == Op::kLess || op == Op::kLessEqual) {
      return Truth(Apply(op, {a.greatest, b.least}), Apply(op, {a.least, b.greatest}), holds);
    }
    const TileBounds equal =
        Truth(And(LessEqual(a.greatest, b.least), LessEqual(b.greatest, a.least)),
              And(LessEqual(a.least, b.greatest), LessEqual(b.least, a.greatest)), holds);
    return op == Op::kEqual ? equal : Negated(equal);
  }

  static TileBounds Chosen(const TileBounds& condition, const TileBounds& a, const TileBounds& b) {
    const auto pick = [&](Expr of_a, Expr of_b, Expr of_both) {
      return Select(condition.least, of_a, Select(condition.greatest, of_both, of_b));
    };
    if (IsFloat8(a.least->dtype)) return a;
    const Expr both_hold = And(a.holds, b.holds);
    return {pick(a.least, b.least, Min(a.least, b.least)),
            pick(a.greatest, b.greatest, Max(a.greatest, b.greatest)),
            pick(a.holds, b.holds, both_hold)};
  }

  // The same bounds, which hold only while they lie in [-limit, limit].
  static TileBounds Within(TileBounds a, int64_t limit) {
    const auto limit_for = [&](Expr end) {
      const bool is_position = (end->op == Op::kCast ? end[0] : end)->dtype == DType::kIndex;
      return is_position ? std::min(limit, kFarthestPosition) : limit;
    };
    a.holds = And(a.holds, And(LessEqual(-limit_for(a.least), a.least),
                               LessEqual(a.greatest, limit_for(a.greatest))));
    return a;
  }

  std::optional<TileBounds> Converted(TileBounds a, DType to) const {
    const DType from = a.least->dtype;
    if (IsFloat8(from) || IsFloat8(to)) return {};
    if (to == DType::kBool) {
      return Compared(Op::kNotEqual, a, Exactly(IntegerLike(a.least, 0), always_));
    }
    if (to == DType::kInt32 && (from == DType::kIndex || from == DType::kInt64)) {
      a = Within(a, INT32_MAX);
    } else if (!IsFloat(to) && from != DType::kBool) {
      const bool widens =
          !IsFloat(from) && IsSigned(to) && to != DType::kIndex &&
          (from == DType::kIndex ? to == DType::kInt64 : ByteSize(to) > ByteSize(from));
      if (!widens) return {};
    }
    return TileBounds{Cast(to, a.least), Cast(to, a.greatest), a.holds, a.slopes};
  }

  std::optional<TileBounds> Arithmetic(Op op, TileBounds a, TileBounds b) const {
    if (op == Op::kFloorDiv || op == Op::kMod) return Divided(op, a, b);
    // Indices are exact, but other integers wrap.
    if (const DType type = a.least->dtype; type != DType::kIndex) {
      const int bits = (8 * ByteSize(type)) - 2;
      const int64_t limit = (int64_t{1} << (op == Op::kMul ? bits / 2 : bits)) - 1;
      const std::optional<int64_t> factor = op == Op::kMul ? IntegerOf(b.least) : std::nullopt;
      const bool scales = factor && b.least == b.greatest && -limit < *factor && *factor < limit;
      a = Within(a, scales ? limit * (limit / (std::abs(*factor) + 1)) : limit);
      b = Within(b, limit);
    }
    const auto minus = [](const TileBounds& x) {
      return TileBounds{-x.greatest, -x.least, x.holds, x.slopes};
    };
    switch (op) {
      case Op::kAdd:
        return Rising(op, a, b);
      case Op::kSub:
        return Rising(Op::kAdd, a, minus(b));
      case Op::kNeg:
        return minus(a);
      case Op::kAbs:
        return TileBounds{Max(Max(a.least, -a.greatest), 0), Max(a.greatest, -a.least), a.holds};
      case Op::kMul:
        return Multiplied(a, b);
      default:
        return {};
    }
  }

  static TileBounds Multiplied(const TileBounds& a, const TileBounds& b) {
    TileBounds product = Rising(Op::kMul, a, b);
    product.slopes = a.slopes || b.slopes;
    const bool is_index = a.least->dtype == DType::kIndex;
    if (is_index && a.least->facts.min >= 0 && b.least->facts.min >= 0) return product;
    const Expr corners[] = {product.greatest, a.least * b.greatest, a.greatest * b.least};
    product.greatest = product.least;
    for (const Expr corner : corners) {
      product.least = Min(product.least, corner);
      product.greatest = Max(product.greatest, corner);
    }
    return product;
  }

  static std::optional<TileBounds> Divided(Op op, const TileBounds& a, const TileBounds& b) {
    if (b.least != b.greatest) return {};
    const Expr divisor = b.least;
    const Expr holds = And(And(a.holds, b.holds), Less(0, divisor));
    const TileBounds quotient = {FloorDiv(a.least, divisor), FloorDiv(a.greatest, divisor), holds};
    if (op == Op::kFloorDiv) return quotient;
    const Expr one_period = Equal(quotient.least, quotient.greatest);
    return TileBounds{Select(one_period, Mod(a.least, divisor), IntegerLike(divisor, 0)),
                      Select(one_period, Mod(a.greatest, divisor), divisor - 1), holds, a.slopes};
  }

  const Expr always_;
  uint32_t axes_ = 0;
  ExprMap corner_;  // values at the first position of each side
  absl::flat_hash_map<Expr, TileBounds> bounds_;
};

}  // namespace

TileCover CoverOf(Expr mask, std::span<const TileSide> sides) {
  const TileBounds bounds = TileBounder(*mask->pool, sides).Of(mask);
  return {.any = bounds.greatest, .all = bounds.least};
}

}  // namespace kiln::tiled
