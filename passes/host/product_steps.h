// The steps that offer a matrix product to a library.
#pragma once

#include "ir/lowered/host.h"
#include "ir/lowered/target.h"
#include "passes/graph/group.h"

namespace kiln {

// They take the `generated` steps if the library declines, or on a CPU if the call has few rows.
Steps ProductSteps(const Graph& graph, const Group& product, const Target& target, Steps generated);

}  // namespace kiln
