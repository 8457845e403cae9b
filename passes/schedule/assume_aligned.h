// Assumes that the symbolic sizes and strides which stand in the way of the widest vectors are
// multiples of them:
//
//      kernel [64, $0] { b2[$0 * i0 + i1] = ... }
//
//   => if mod($0, 4) == 0:
//      kernel [64, floor_div($0, 4) * 4] { b2[floor_div($0, 4) * 4 * i0 + i1] = ... }
#pragma once

#include "ir/lowered/target.h"
#include "passes/kernel/kernel.h"

namespace kiln {

struct Alignment {
  Expr condition;  // under which the kernel still means the same
  bool is_usual;   // sizes that break it deserve no fast variant of their own
};

// Rewrites the kernel.
Alignment AssumeAligned(Kernel& kernel, const Target& target);

}  // namespace kiln
