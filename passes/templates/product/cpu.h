// The template for products of a few rows on a CPU, which take as long as reading their weights.
#pragma once

#include <optional>
#include <string>

#include "passes/templates/support/template.h"

namespace kiln::product {

std::optional<LaneLayout> MatchOnCpu(const Kernel& kernel, const KernelFeatures& features);

// A task takes a block of the results, and goes through the terms of their sums a chunk at a time.
// It computes the chunk's activations once, into the first-level cache. Each weight then comes from
// memory once, and tiles of the block are summed in registers.
struct Cpu {
  static constexpr TemplateInfo kInfo = {"product", Processor::kCpu, MatchOnCpu};

  int vector;  // lanes
  // The lanes follow the weights in memory: along the columns, or else along the terms.
  bool along_columns;
  int tile_rows;
  int tile_columns;  // vectors of them, if the lanes run along them
  int block_rows;
  int block_columns;
  int run;  // consecutive positions of the last reduced axis
  int runs_per_chunk;
  bool stages_weights;  // they too are computed once, for all the tiles that use them
  Expr blocks_per_task;

  static Choices<Cpu> Choose(const Problem& problem, Coverage coverage);
  static Expr Yields(const Problem& problem);
  Lowered Lower(const Kernel& kernel, const Target& target) const;
  std::string Describe() const;
};

}  // namespace kiln::product
