#include "passes/kernel/problem.h"

#include "ir/expr/attention.h"
#include "passes/analysis/estimate.h"
#include "passes/kernel/inner_loops.h"
#include "passes/kernel/sorts.h"

namespace kiln {

KernelFeatures FeaturesOf(const Kernel& kernel) {
  const Work work = WorkOf(kernel.Roots());
  return {.accesses = AccessesOf(kernel),
          .cost = work.cost,
          .nodes = work.nodes,
          .rereads = kernel.reduces() && !Sorts(kernel) && !Attends(kernel.Roots()) &&
                     DistributeLoops(kernel, Rereading::kCostly).loops.size() > 1};
}

}  // namespace kiln
