// On a GPU, lets products of one row normalise that row themselves. Each of their blocks repeats
// the work, which takes less time than a kernel that they would all wait for:
//
//      group [] over [512] {
//        @3[i0] = @0[i0] * rsqrt(reduce.sum(@0[i0] * @0[i0]))
//      }
//      group [64] over [512] {
//        @4[i0] = reduce.sum(mul.relaxed(@3[i1], @1[i0, i1]))
//      }
//
//   => group [64] over [512] {
//        @4[i0] = reduce.sum(mul.relaxed(@0[i1] * rsqrt(reduce.sum(@0[i1] * @0[i1])), @1[i0, i1]))
//      }
#pragma once

#include "passes/graph/fuse.h"

namespace kiln {

void FuseNorms(FusedGraph& fused);

}  // namespace kiln
