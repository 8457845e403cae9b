// Rewrites arithmetic into what the emitters have instructions for, so that all targets share one
// statement of each operation's corner cases. With `b0` of bfloat16, on a CPU:
//
//   sqrt(b0[0])    =>    %0 = bitcast.float32(shift_left(int32(bitcast.uint16(b0[0])), 16:int32))
//                        %1 = sqrt(%0)
//                        ... and the steps that round %1 to bfloat16
//
// Arithmetic on indices stays as it is. Afterwards:
//
// - 16-bit floats are only moved, selected and bitcast. kWiden makes a float32 of one and kNarrow
//   rounds a float32 to one, where the target has such instructions. kWidenBytes makes one of
//   each byte of a vector. The low byte of its payload says how many bits count, and the next is a
//   number to subtract. A GPU keeps those adds,
//   subtracts, multiplies, minima and maxima that it has for pairs.
// - So are 8-bit floats. On a GPU, kWiden makes a float16 of one.
// - Integers divide by kTruncDiv and kRem alone, by neither 0 nor -1. Shift counts are in range,
//   as are floats cast to integers. kPow of integers takes uint64.
// - No kFloorDiv, kMod, kNextAfter, kPhilox, kReciprocal, kSigmoid or kNormalCdf is left, and of
//   the special functions only kErfc. A math function that is left stands for the C library's, as
//   does kFallback(condition, x, otherwise) in the rare lanes where its condition holds; its
//   payload is the Op to apply to x.
// - On a GPU, kRsqrt and the kApprox operations are the float32 instructions of the prelude. So
//   are the kFast operations, which are left only for CUDA.
#pragma once

#include "absl/status/status.h"
#include "ir/expr/expr.h"
#include "ir/lowered/loop.h"
#include "ir/lowered/target.h"

namespace kiln {

void Legalize(LoopFunction& function, const Target& target);

// The same for an expression of host code.
Expr LegalizeForHost(Expr expr);

// Refuses an operation that Legalize() replaces on every target.
absl::Status VerifyLegal(const LoopFunction& function);

}  // namespace kiln
