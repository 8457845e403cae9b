// Writes out the terms of a sum that take their codes from one packed integer, so that lanes run
// along the integers and each is loaded once:
//
//      kernel [64] over [512, 2] { reduce.sum(b0[i1 * 2 + i2] * code(b1[i0 * 512 + i1], i2)) }
//
//   => kernel [64] over [512] { reduce.sum(b0[i1 * 2] * code(b1[i0 * 512 + i1], 0) +
//                                          b0[i1 * 2 + 1] * code(b1[i0 * 512 + i1], 1)) }
#pragma once

#include "passes/kernel/kernel.h"

namespace kiln {

// The axes must be arranged, and stay so.
void UnpackTerms(Kernel& kernel);

}  // namespace kiln
