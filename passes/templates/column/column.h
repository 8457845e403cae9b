// The template for reductions whose memory runs along the kept axes, such as y[j] = sum(x[:, j]).
// Each lane has a column of its own.
#pragma once

#include <optional>
#include <string>

#include "passes/templates/support/template.h"

namespace kiln::column {

std::optional<LaneLayout> Match(const Kernel& kernel, const KernelFeatures& features);

// Memory is read in its own order, a few rows at a time, and each column's state waits in a local
// array.
struct Cpu {
  static constexpr TemplateInfo kInfo = {"column", Processor::kCpu, Match};

  int vector;   // lanes
  int segment;  // the most columns whose states are held at once
  Expr segments_per_task;

  static Choices<Cpu> Choose(const Problem& problem, Coverage coverage);
  Lowered Lower(const Kernel& kernel, const Target& target) const;
  std::string Describe() const;
};

// Threads stand side by side, and those down a column combine their states through shared memory.
struct Gpu {
  static constexpr TemplateInfo kInfo = {"column", Processor::kGpu, Match};
  // So many blocks with states of several parts fit the registers of a processor.
  static constexpr int kPeeledBlocks = 3;

  int vector;  // lanes
  int unroll;  // vectors that a thread loads before it uses any
  int64_t threads_across;
  int64_t threads_down;
  bool resident;            // one step covers a column, so it stays in registers
  bool peels_tail = false;  // the last step is apart, so that the others need no masks

  static Choices<Gpu> Choose(const Problem& problem, Coverage coverage);
  Lowered Lower(const Kernel& kernel, const Target& target) const;
  std::string Describe() const;
};

}  // namespace kiln::column
