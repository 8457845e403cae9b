#include "passes/kernel/unswitch.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "ir/expr/build.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"

namespace kiln {
namespace {

// A smaller kernel would never win back the time that a second loop takes to compile.
constexpr double kLeastUnswitchedElements = 1 << 14;
// Less arithmetic than this hides behind the loads.
constexpr int kLeastSkippedCost = 24;
// Each try rewrites the whole kernel.
constexpr int kMostTries = 4;

std::vector<Expr> NodesWithChecks(const Kernel& kernel) {
  return PostOrder(kernel.Roots(), [](Expr node) { return !node->has_check; });
}

// Nothing if a check would be lost, since one must be made even on the side that is not chosen.
std::optional<Branch> Assuming(const Kernel& kernel, Expr condition, bool holds) {
  Branch branch = {holds ? condition : Not(condition), kernel};
  ExprMap done = {{condition, kernel.pool->Bool(holds)}};
  RewriteOutputs(branch.kernel, [&](Expr root) { return SubstituteVarying(root, done); });
  const std::vector<Expr> nodes = NodesWithChecks(branch.kernel);
  const absl::flat_hash_set<Expr> kept(nodes.begin(), nodes.end());
  for (const Expr node : NodesWithChecks(kernel)) {
    if (node->op != Op::kCheck && node->op != Op::kCheckIndex) continue;
    const bool is_off = IsFalse(SubstituteVarying(node[0], done));
    if (!is_off && !kept.contains(SubstituteVarying(node, done))) return std::nullopt;
  }
  return branch;
}

}  // namespace

std::vector<Branch> Unswitch(const Kernel& kernel) {
  const std::vector<Expr> roots = kernel.Roots();
  std::vector<Branch> whole = {{kernel.pool->Bool(true), kernel}};
  if (LikelyProduct(kernel.kept) < kLeastUnswitchedElements) return whole;
  const int cost = WorkOf(roots).cost;
  int tries = 0;
  for (const Expr node : PostOrder(roots, [](Expr e) { return e->axes == 0; })) {
    if (node->op != Op::kSelect || node[0]->axes != 0 || !node[0]->reads_memory) continue;
    if (++tries > kMostTries) break;
    const std::optional<Branch> yes = Assuming(kernel, node[0], true);
    const std::optional<Branch> no = Assuming(kernel, node[0], false);
    if (!yes || !no) continue;
    const int least = std::min(WorkOf(yes->kernel.Roots()).cost, WorkOf(no->kernel.Roots()).cost);
    if (cost - least >= kLeastSkippedCost) return {*yes, *no};
  }
  return whole;
}

}  // namespace kiln
