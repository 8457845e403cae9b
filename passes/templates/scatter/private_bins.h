// Lets several tasks count at once. Each adds its part of the indices into bins of its own, and a
// last kernel adds those to the target:
//
//      kernel [1] over [1000000] { b1[b0[i1]] += 1 }
//
//   => kernel [30 * 256] { b2[i0] = 0 }
//      kernel [30] over [33334] { b2[i0 * 256 + b0[i0 * 33334 + i1]] += 1 }
//      kernel [256] over [30] { b1[i0] += b2[i1 * 256 + i0] }
//
// Only integers are summed so, since floats would round otherwise than in the order of the indices.
#pragma once

#include "ir/expr/expr.h"
#include "passes/kernel/kernel.h"
#include "passes/kernel/split.h"

namespace kiln::scatter {

// How many parts repay their bins. Below 2, the kernel is better left whole.
Expr CountPrivateParts(const Kernel& kernel);

SplitKernel SplitIntoPrivateBins(const Kernel& kernel, Expr parts);

}  // namespace kiln::scatter
