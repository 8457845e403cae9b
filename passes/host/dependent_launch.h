// Lets a short kernel start while those ahead of it still run, on CUDA from sm_90 on. Its launch
// then costs the GPU no time:
//
//      store neg(b0[thread]) to b1[thread]
//
//   => dependent
//      wait for earlier kernels
//      store neg(b0[thread]) to b1[thread]
//
// A template may place the wait itself, after some loads. Their buffers are marked as early.
#pragma once

#include "ir/lowered/target.h"
#include "passes/graph/graph.h"
#include "passes/host/variant.h"

namespace kiln {

void LaunchDependently(Variants& variants, const Target& target);

// Whether the kernel is dependent, and no kernel of the function writes what it reads early.
bool MayStartEarly(const Graph& graph, const Launch& launch);

}  // namespace kiln
