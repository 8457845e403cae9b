// Attention with many queries on a CPU, and matrix products that no library computes.
//
// The lanes of a vector are neighbouring rows, a *strip*. So a softmax never looks across lanes,
// and keys and values are only broadcast, which needs no transposing. A task takes a block of
// strips, and goes through the keys a block at a time. It computes each operand into a local
// *panel*, and multiplies panels in tiles of registers. Each strip leaves out the keys at either
// end of a block that the mask does.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/lowered/target.h"
#include "passes/kernel/kernel.h"
#include "passes/kernel/problem.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/support/template.h"
#include "passes/templates/tiled/form.h"

namespace kiln::tiled {

std::optional<LaneLayout> MatchOnCpu(const Kernel& kernel, const KernelFeatures& features);

// In a matrix product, rows and channels change places, so that the lanes run along its results.
std::optional<Form> CpuFormOf(const Kernel& kernel);

// The loads under `roots`, with their casts, that run through memory along the keys and differ
// from row to row, as a bias does. They are transposed before a strip uses them.
std::vector<Expr> LoadsAcrossLanes(const Form& form, std::span<const Expr> roots);

struct Cpu {
  static constexpr TemplateInfo kInfo = {"tiled", Processor::kCpu, MatchOnCpu};

  // The mask is asked about so many keys at a time. A block has a whole number of them.
  static constexpr int kKeysInGroup = 16;

  int vector;  // the rows of a strip
  int tile;    // the vectors of sums in registers
  int block_rows;
  int block_keys;
  int block_channels;  // more channels make other tasks, which compute the weights again
  int block_depth;     // with a greater depth, the queries are computed for each block of keys
  DType total_type;    // in which the blocks of keys are added up
  Expr blocks_per_task;

  static Choices<Cpu> Choose(const Problem& problem, Coverage coverage);
  Lowered Lower(const Kernel& kernel, const Target& target) const;
  std::string Describe() const;
};

}  // namespace kiln::tiled
