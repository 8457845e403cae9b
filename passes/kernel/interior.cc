#include "passes/kernel/interior.h"

#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "ir/expr/build.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"

namespace kiln {
namespace {

// A smaller kernel would never win back the time that a second loop takes to compile.
constexpr double kLeastPeeledElements = 1 << 14;
// A shorter interior fills no vector.
constexpr int64_t kShortestInterior = 8;
// In plain loads: one that goes lane by lane, and the least that the interior must save.
constexpr int kLaneByLaneCost = 8;
constexpr int kLeastSaving = 3;

int LoadCost(const Kernel& kernel) {
  const Expr axis = kernel.KeptAxes().back();
  int cost = 0;
  for (const Expr load : WorkOf(kernel.Roots()).loads) {
    const bool is_masked = DependsOn(load[0], axis);
    // AVX2 has no masks for narrow elements.
    const bool by_lanes = !StrideAlong(load[1], axis) || (is_masked && ByteSize(load->dtype) < 4);
    cost += (by_lanes ? kLaneByLaneCost : 1) + (is_masked ? 1 : 0);
  }
  return cost;
}

// Settles each comparison as it comes out in the middle of the axis, and narrows the interior to
// where that holds.
class InteriorFinder {
 public:
  explicit InteriorFinder(const Kernel& kernel)
      : axis_(kernel.KeptAxes().back()),
        extent_(Likely(kernel.kept.back())),
        interior_{kernel, kernel.pool->Index(0), kernel.kept.back()} {}

  Interior Run() && {
    ExprMap done;
    RewriteOutputs(interior_.kernel, [&](Expr root) {
      return RewriteVarying(root, done, [&](Expr node, std::span<const Expr> operands) {
        return Settle(node, operands);
      });
    });
    return std::move(interior_);
  }

 private:
  Expr Settle(Expr node, std::span<const Expr> operands) {
    if (operands.size() != 2 || operands[0]->dtype != DType::kIndex || node->reads_memory ||
        node->has_check || !DependsOn(node, axis_)) {
      return {};
    }
    const Expr a = operands[0];
    const Expr b = operands[1];
    ExprPool& pool = *node->pool;
    switch (node->op) {
      case Op::kMin:
      case Op::kMax:
        if (Holds(a - b)) return node->op == Op::kMax ? a : b;
        if (Holds(b - a)) return node->op == Op::kMax ? b : a;
        return {};
      case Op::kLess:
      case Op::kLessEqual: {
        const Expr margin = b - a - (node->op == Op::kLess ? 1 : 0);
        if (Holds(margin)) return pool.Bool(true);
        return Holds(-margin - 1) ? pool.Bool(false) : Expr();
      }
      case Op::kEqual:
      case Op::kNotEqual:
        return Holds(a - b - 1) || Holds(b - a - 1) ? pool.Bool(node->op == Op::kNotEqual) : Expr();
      case Op::kMod:
        return SettleRemainder(a, b);
      default:
        return {};
    }
  }

  Expr SettleRemainder(Expr dividend, Expr divisor) {
    ExprMap middle = {{axis_, axis_->pool->Index(extent_ / 2)}};
    const Expr there = SubstituteVarying(dividend, middle);
    if (!there->uniform || !divisor->uniform) return {};
    const Expr rest = dividend - (divisor * Likely(FloorDiv(there, divisor)));
    return Holds(divisor - rest - 1) && Holds(rest) ? rest : Expr();
  }

  // Whether `margin` is at least 0 in the interior, which gives up at most a quarter of the axis
  // at either end to make it so.
  bool Holds(Expr margin) {
    const Expr stride = StrideAlong(margin, axis_);
    const int64_t slope = stride ? IntegerOf(stride).value_or(0) : 0;
    if (slope == 0) return false;
    const Expr rest = margin - (axis_ * slope);
    if (!rest->uniform) return false;
    if (slope > 0) {
      const Expr first = CeilDiv(-rest, slope);
      if (Likely(first) > extent_ / 4) return false;
      interior_.begin = Max(interior_.begin, first);
    } else {
      const Expr end = FloorDiv(rest, -slope) + 1;
      if (Likely(end) < extent_ - (extent_ / 4)) return false;
      interior_.end = Min(interior_.end, end);
    }
    return true;
  }

  Expr axis_;
  int64_t extent_;
  Interior interior_;
};

}  // namespace

std::optional<Interior> InteriorOf(const Kernel& kernel) {
  if (kernel.reduces() || LikelyProduct(kernel.kept) < kLeastPeeledElements ||
      Likely(kernel.kept.back()) < kShortestInterior) {
    return std::nullopt;
  }
  const int before = LoadCost(kernel);
  if (before == std::ssize(WorkOf(kernel.Roots()).loads)) return std::nullopt;
  Interior interior = InteriorFinder(kernel).Run();
  if (Likely(interior.end - interior.begin) < kShortestInterior ||
      before - LoadCost(interior.kernel) < kLeastSaving) {
    return std::nullopt;
  }
  return interior;
}

}  // namespace kiln
