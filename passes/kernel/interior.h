// The stretch of a pointwise kernel's last axis in which no bound of an array is near. Padding and
// windows clamp or test their indices everywhere, and there these are settled:
//
//      kernel [58] { b1[i0] = b0[min(max(i0 - 1, 0), 55)] }
//
//   => kernel [58] { b1[i0] = b0[i0 - 1] }, for 1 <= i0 < 57
#pragma once

#include <optional>

#include "passes/kernel/kernel.h"

namespace kiln {

struct Interior {
  Kernel kernel;  // equals the whole one in [begin, end)
  Expr begin;     // both are uniform, and may lie outside the axis or in the wrong order
  Expr end;
};

// Nothing unless it is most of the axis, and a CPU's vectors load much faster there.
std::optional<Interior> InteriorOf(const Kernel& kernel);

}  // namespace kiln
