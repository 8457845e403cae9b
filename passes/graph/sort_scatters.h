// On a GPU, turns a scatter whose result depends on the order of equal indices into scatters that
// name no element twice. The positions are sorted by the element that they name, so equal indices
// form a run:
//
//      y[index[i], j] += x[i, j]
//
//   => keys, order = sort(index)
//      y[keys[i] if a run ends at i, j] += scan.sum(i, a run starts at i, x[order[i], j])
//
// The scan is cut into chunks. What a chunk has of a run that goes on is added by a second scatter.
// Where values replace each other, only the last of a run is stored.
//
// A large sum of long rows goes this way even if it may use atomics, which would be slower.
#pragma once

#include "passes/graph/graph.h"

namespace kiln {

void SortScatters(Graph& graph);

}  // namespace kiln
