#include "passes/templates/row/trim.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"

namespace kiln::row {
namespace {

// In a shorter row, a tail of another length each time costs what the skipped part saves.
constexpr int64_t kShortestTrimmedRow = 128;
// Each try rewrites the whole loop.
constexpr int kMostBoundsTried = 4;

InnerLoop WithOutcome(InnerLoop loop, Expr comparison, bool holds) {
  ExprMap done = {{comparison, comparison->pool->Bool(holds)}};
  for (Reduction& reduction : loop.reductions) {
    for (Expr& part : reduction.element) part = SubstituteVarying(part, done);
  }
  return loop;
}

bool AddsNothing(const InnerLoop& loop) {
  return std::ranges::all_of(loop.reductions, [](const Reduction& reduction) {
    return reduction.element == Identity(reduction.reducer, reduction.element);
  });
}

}  // namespace

std::optional<TrimmedLoop> Trim(const Kernel& kernel, const InnerLoop& loop) {
  const std::vector<Expr> roots = loop.Roots();
  if (kernel.reduced.size() != 1 || Likely(kernel.reduced[0]) < kShortestTrimmedRow ||
      !loop.outputs.empty() || !loop.reloaded.empty() ||
      std::ranges::any_of(roots, [](Expr root) { return root->has_check; })) {
    return std::nullopt;
  }
  const Expr axis = kernel.ReducedAxes()[0];
  std::optional<TrimmedLoop> trimmed;
  int tries = 0;
  for (const Expr node : PostOrder(roots, [&](Expr e) { return !DependsOn(e, axis); })) {
    if (node->op != Op::kLess || node[0]->dtype != DType::kIndex || node->reads_memory) continue;
    // It holds where this is at least 0.
    const Expr margin = node[1] - node[0] - 1;
    const Expr stride = StrideAlong(margin, axis);
    const int64_t slope = stride ? IntegerOf(stride).value_or(0) : 0;
    if (slope != 1 && slope != -1) continue;
    const Expr rest = margin - (axis * slope);
    // An end that all rows share is a few elements of padding, and rows in bands gain more.
    if (rest->axes == 0) continue;
    if (++tries > kMostBoundsTried) break;
    for (const bool holds : {true, false}) {
      const InnerLoop present = trimmed ? trimmed->loop : loop;
      if (!AddsNothing(WithOutcome(present, node, !holds))) continue;
      if (!trimmed) trimmed = {loop, kernel.pool->Index(0), kernel.reduced[0]};
      trimmed->loop = WithOutcome(present, node, holds);
      const Expr turning = slope > 0 ? -rest : rest + 1;
      if ((slope > 0) == holds) {
        trimmed->begin = Max(trimmed->begin, turning);
      } else {
        trimmed->end = Min(trimmed->end, turning);
      }
      break;
    }
  }
  return trimmed;
}

}  // namespace kiln::row
