// A group is a set of compute nodes that run as one kernel, over one set of axes.
#pragma once

#include <optional>
#include <vector>

#include "ir/lowered/target.h"
#include "passes/graph/graph.h"

namespace kiln {

// A compute node, in terms of its group's axes.
struct Member {
  size_t position;  // in the graph
  TensorId target;
  Indices indices;
  Expr value;
  std::vector<Expr> loads;  // those in `value`
  bool overwrites;
  // Stores once for each position of the kept axes, and not for each of the reduced ones too.
  bool per_row;
  // Stores once for each position of the reduced axes; its reductions run over the kept ones.
  bool per_column = false;
  Repeats repeats = Repeats::kNone;
};

// Its axes are AxesOf(kept) and AxesOf(reduced, kept.size()). Members are in the graph's order, and
// one may load what an earlier one stores only at the very same indices.
struct Group {
  Indices kept;
  Indices reduced;
  std::vector<Member> members;
  int nodes = 0;  // of the expressions: a measure of its size
  // Only with members that are per_column: groups that do the same work in turn, without such
  // members.
  std::vector<Group> fallback;
  bool ordered = false;  // its reduced axes must run in order
  // It shares a launch with the group before it where it can. No group of a batch needs another.
  bool joins_batch = false;

  bool reduces() const { return !reduced.empty(); }
  Indices Axes() const;
};

Group MakeGroup(const ComputeNode& compute, size_t position);

// Whether their sizes together are within the limits of a kernel.
bool FitsOneKernel(const Graph& graph, const Group& a, const Group& b);

// Whether neither stores to memory that the other uses. They may both make checks.
bool AreIndependent(const Graph& graph, const Group& a, const Group& b);

enum class Saving : uint8_t { kTraffic, kLaunch };

// Both as one group, if a template can run that and it saves what is asked for.
std::optional<Group> Merge(const Graph& graph, const Group& a, const Group& b, Saving saving,
                           const Target& target);

// Replaces loads of what members store by the stored values, then drops the members for which
// `is_needed` is false and those that a later one overwrites. Their checks stay.
void ForwardStores(const Graph& graph, Group& group, absl::FunctionRef<bool(TensorId)> is_needed);

}  // namespace kiln
