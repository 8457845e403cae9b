// Gathers compute nodes into groups, each of which becomes one kernel:
//
//      @1: float32[4] over [64] = reduce.sum(@0[i0, i1])
//      @2: float32[4, 64] = @0[i0, i1] / @1[i0]
//
//   => group [4] over [64] {
//        @2[i0, i1] = @0[i0, i1] / reduce.sum(@0[i0, i1])
//      }
#pragma once

#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ir/lowered/target.h"
#include "passes/graph/graph.h"
#include "passes/graph/group.h"

namespace kiln {

// The steps for memory come later, from AssignMemory().
using FusedNode = std::variant<Group, View, Call, Require, Allocate, Reuse, Free>;

struct FusedGraph {
  const Graph& graph;  // for all but its nodes
  std::vector<FusedNode> nodes;
};

// For each tensor, the groups that load it. Null stands for any other reader, and for the caller.
absl::flat_hash_map<TensorId, std::vector<Group*>> ReadersIn(FusedGraph& fused);

// The groups hold only what must be stored, and never load what they have stored themselves.
FusedGraph Fuse(const Graph& graph, const Target& target);

}  // namespace kiln
