// Moves the expressions of stages into their users, and drops the stages that are then unused.
#pragma once

#include "ir/lowered/target.h"
#include "passes/graph/graph.h"

namespace kiln {

// Inlines what is only index arithmetic, and makes equal stages one:
//
//   @1: float32[8, 4] = @0[i1, i0]
//   @2: float32[8, 4] = exp(@1[i0, i1])    =>    @2: float32[8, 4] = exp(@0[i1, i0])
void InlineViews(Graph& graph);

// Inlines a stage wherever computing it again is cheaper than storing and loading it:
//
//      @1: float32[64, 64] = neg(@0[i0, i1])
//      @2: float32[64, 64] = @1[i0, i1] + @1[i1, i0]
//
//   => @2: float32[64, 64] = neg(@0[i0, i1]) + neg(@0[i1, i0])
void InlineCheapStages(Graph& graph, const Target& target);

}  // namespace kiln
