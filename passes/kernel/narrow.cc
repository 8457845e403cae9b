#include "passes/kernel/narrow.h"

#include <algorithm>

#include "ir/expr/attention.h"
#include "ir/expr/build.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/few_rows.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/sorts.h"

namespace kiln {
namespace {

// Leaves room for the last block to count past the end.
constexpr int64_t kLimit = (int64_t{1} << 31) - (int64_t{1} << 24);
constexpr int64_t kMaxAttentionStates = 64;

// A uniform bound on the magnitude of an index, given those of its operands.
Expr Magnitude(Expr node, const ExprMap& bounds) {
  if (node->uniform) return Abs(node);
  auto of = [&](size_t operand) { return bounds.at(node[operand]); };
  switch (node->op) {
    case Op::kAxis:
      return node[0];
    case Op::kCheckIndex:
      return of(2);
    case Op::kAdd:
      return of(0) + of(1);
    case Op::kMul:
      return of(0) * of(1);
    case Op::kFloorDiv:
      return node[1]->uniform ? FloorDiv(of(0), Max(of(1), 1)) + 1 : of(0);
    case Op::kMod:
      return of(1);
    case Op::kMin:
      return node->facts.min >= 0 ? Min(of(0), of(1)) : Max(of(0), of(1));
    case Op::kMax:
      return Max(of(0), of(1));
    case Op::kSelect:
      return Max(of(1), of(2));
    case Op::kReduce:
    case Op::kScan:
      return of(node->operands.size() - 1);
    default:
      return node->pool->Index(std::min(std::max(-node->facts.min, node->facts.max), kLimit + 1));
  }
}

// Whether `node` bounds a value that was an int32, and so fits however near the limit it is.
bool ClampsInt32(Expr node, Expr operand) {
  if (node->op != Op::kMin && node->op != Op::kMax) return false;
  if (operand->op == Op::kMax && IntegerOf(operand[1]) == 0) operand = operand[0];
  return operand->op == Op::kCast && operand[0]->dtype == DType::kInt32;
}

// Those run in tiles, which share out their keys only while the rows are few.
bool HasManyQueries(const Kernel& kernel) {
  if (kernel.kept.size() < 2) return false;
  const Expr row = kernel.KeptAxes().end()[-2];
  const Attention attention = AttentionIn(kernel.Roots());
  const auto varies = [&](Expr node) { return DependsOn(node[1], row); };
  return Likely(kernel.kept.end()[-2]) > kFewRows && std::ranges::none_of(attention.dots, varies) &&
         std::ranges::none_of(attention.attends, varies);
}

}  // namespace

Expr FitsNarrowIndices(const Kernel& kernel, int overhang) {
  const Expr rows = Sorts(kernel) ? SortingOf(kernel).row_count : kernel.Rows();
  // Attention never counts its positions flat, but it may keep a state for each part of each row.
  const int64_t states =
      Attends(kernel.Roots()) && HasManyQueries(kernel) ? 1 : kMaxAttentionStates;
  Expr fits = Attends(kernel.Roots()) ? LessEqual(Max(rows * states, kernel.reduced[0]), kLimit)
                                      : LessEqual(rows * kernel.RowLength(), kLimit);
  fits = And(fits, LessEqual(kernel.Rows(), kLimit));
  ExprMap bounds;
  std::vector<Expr> required;
  auto require = [&](Expr index) {
    const Facts& facts = index->facts;
    if (overhang == 0 && facts.min >= -kLimit && facts.max <= kLimit) return;
    // What comes from memory in 32 bits does not grow where a block counts past the end.
    if (index->reads_memory && facts.min >= INT32_MIN && facts.max <= INT32_MAX) return;
    const Expr bound = bounds.at(index);
    if (std::ranges::count(required, bound) > 0) return;
    required.push_back(bound);
    fits = And(fits, LessEqual(bound, kLimit));
  };
  const Expr overhung = overhang > 0 ? kernel.KeptAxes().back() : Expr();
  for (Expr node : PostOrder(kernel.Roots())) {
    const bool is_index = node->dtype == DType::kIndex;
    if (node->op == Op::kSort) {
      bounds[node] = kernel.RowLength();
    } else if (is_index) {
      bounds[node] = node == overhung ? node[0] + overhang : Magnitude(node, bounds);
    }
    // The host computes what is uniform, in 64 bits.
    if (node->uniform || (is_index && (node->op == Op::kAdd || node->op == Op::kMul))) continue;
    for (Expr operand : node->operands) {
      if (operand->dtype == DType::kIndex && !ClampsInt32(node, operand)) require(operand);
    }
  }
  for (const Output& output : kernel.outputs) require(output.offset);
  return fits;
}

bool ComputesWithPositions(const Kernel& kernel) {
  return std::ranges::any_of(PostOrder(kernel.Roots()), [](Expr node) {
    if (node->op == Op::kAdd || node->op == Op::kMul || node->op == Op::kLoad) return false;
    return std::ranges::any_of(node->operands,
                               [](Expr e) { return e->dtype == DType::kIndex && !e->uniform; });
  });
}

}  // namespace kiln
