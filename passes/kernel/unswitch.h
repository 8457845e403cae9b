// Finds a choice that all elements of a pointwise kernel make alike, so that a CPU can branch on it
// and compute only one side:
//
//      kernel [4096] { b2[i0] = select(b0[0], b1[i0], exp(sin(b1[i0]))) }
//
//   => if b0[0]: kernel [4096] { b2[i0] = b1[i0] }
//      else:     kernel [4096] { b2[i0] = exp(sin(b1[i0])) }
#pragma once

#include <vector>

#include "ir/expr/expr.h"
#include "passes/kernel/kernel.h"

namespace kiln {

struct Branch {
  Expr when;
  Kernel kernel;
};

// Exactly one of the conditions holds. If no choice repays a second loop, the kernel stays whole.
std::vector<Branch> Unswitch(const Kernel& kernel);

}  // namespace kiln
