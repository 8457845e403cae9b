// Makes one launch of consecutive, independent launches of one kernel. Each of them is a member,
// and a block finds its member by the numbers of the blocks at which they end:
//
//      launch scale(@0, 4096) blocks 4 threads 256
//      launch scale(@1, 1000) blocks 1 threads 256
//
//   => launch scale(@0, @1, 4096, 4, 1000, 5) blocks 5 threads 256
//
// On a GPU, a few short launches of different kernels become one of a kernel that runs them side by
// side.
#pragma once

#include "ir/lowered/host.h"
#include "ir/lowered/target.h"
#include "passes/graph/graph.h"
#include "passes/host/kernel_table.h"

namespace kiln {

// Where the launches are the first cases of choices, the joint one runs if all their conditions
// hold, and otherwise the choices do.
void BatchLaunches(HostFunction& plan, const Graph& graph, KernelTable& kernels,
                   const Target& target);

}  // namespace kiln
