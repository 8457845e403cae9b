// The template for reductions whose lanes run along the reduced axes, such as a softmax or a norm
// over the last axis. It suits any kernel that reduces.
#pragma once

#include <optional>
#include <string>

#include "passes/templates/support/template.h"

namespace kiln::row {

std::optional<LaneLayout> Match(const Kernel& kernel, const KernelFeatures& features);

// A loop for each dependent reduction, while the row is in the cache.
struct Cpu {
  static constexpr TemplateInfo kInfo = {"row", Processor::kCpu, Match};

  int vector;    // lanes
  int band = 1;  // neighbouring rows that one loop runs along together
  Expr bands_per_task;
  // A row is summed in one run, with none of the loops that long ones need.
  bool short_rows = false;

  static Choices<Cpu> Choose(const Problem& problem, Coverage coverage);
  Lowered Lower(const Kernel& kernel, const Target& target) const;
  std::string Describe() const;
};

// A row stays in the registers of a warp, a block or a cluster; longer ones are streamed.
struct Gpu {
  static constexpr TemplateInfo kInfo = {"row", Processor::kGpu, Match};

  int vector;            // lanes
  int unroll;            // vectors that a thread loads before it uses any
  Expr threads_per_row;  // in each block
  Expr rows_per_block;
  int cluster;             // blocks that share a row
  bool resident;           // one step covers a row, so it stays in registers
  bool peel;               // a row's unaligned ends go one element to a thread
  int64_t rows_ahead = 0;  // if set, a resident row's threads prefetch the row so many later

  static Choices<Gpu> Choose(const Problem& problem, Coverage coverage);
  Lowered Lower(const Kernel& kernel, const Target& target) const;
  std::string Describe() const;
};

// For rows that are short runs with those of other rows between them, as a group norm's are with
// channels last: a split that reads memory in its own order, as columns. It is offered where a run
// has under `run_bytes`.
std::optional<Choice<ReductionSplit>> SplitByPosition(const Problem& problem, int run_bytes);

}  // namespace kiln::row
