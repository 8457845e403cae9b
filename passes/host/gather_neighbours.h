// On a GPU, brings together short groups of one kind that do not need each other, so that
// passes/host/batch_launches.h can run them side by side. They are the products that share an
// input, such as those of queries, keys and values, and what is then done to each:
//
//      q = product(x)   rotate(q)   k = product(x)   rotate(k)
//
//   => [q = product(x)   k = product(x)]   [rotate(q)   rotate(k)]
#pragma once

#include "passes/graph/fuse.h"

namespace kiln {

void GatherNeighbours(FusedGraph& fused);

}  // namespace kiln
