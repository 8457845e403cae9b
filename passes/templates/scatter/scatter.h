// The template for a scatter on a CPU, such as y[index[i], j] += x[i, j]. Tasks and lanes share out
// the kept axes, along which no element repeats, and each runs through the others in order.
//
// A GPU needs no such template: its stores are atomic, or passes/graph/sort_scatters.h has made
// them distinct.
#pragma once

#include <optional>
#include <string>

#include "passes/templates/support/template.h"

namespace kiln::scatter {

std::optional<LaneLayout> Match(const Kernel& kernel, const KernelFeatures& features);

struct Cpu {
  static constexpr TemplateInfo kInfo = {"scatter", Processor::kCpu, Match};

  int vector;   // lanes
  int segment;  // of the last kept axis
  Expr segments_per_task;
  int prepared = 0;  // if `vector` is 1, the lanes that compute updates ahead of their stores
  Expr parts;        // if set, so many tasks count in private bins

  static Choices<Cpu> Choose(const Problem& problem, Coverage coverage);
  std::optional<SplitKernel> Split(const Kernel& kernel) const;
  Lowered Lower(const Kernel& kernel, const Target& target) const;
  std::string Describe() const;
};

}  // namespace kiln::scatter
