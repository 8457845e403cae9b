// The templates for scans, such as y[i, j] = sum(x[i, :j + 1]).
//
// A parallel scan keeps a sum of terms that are not negative from going down by this rule: where
// two stretches are joined, each result of the second becomes the last result of the first plus its
// own. Rounding is monotonic, so the order survives each level of joins.
#pragma once

#include <optional>
#include <string>

#include "passes/templates/support/template.h"

namespace kiln::scan {

// Whether a kernel that scans has plain reductions too.
bool AlsoReduces(const Kernel& kernel);

// A scan runs down columns if memory runs along a kept axis, or if it restarts. On a CPU so does a
// product of floats, of which a part may overflow where no result does.
std::optional<LaneLayout> MatchColumns(const Kernel& kernel, const KernelFeatures& features);
std::optional<LaneLayout> MatchCpuColumns(const Kernel& kernel, const KernelFeatures& features);
std::optional<LaneLayout> MatchRows(const Kernel& kernel, const KernelFeatures& features);

// Each lane runs down a column of its own, whose state waits in a register or a local array.
struct ColumnsCpu {
  static constexpr TemplateInfo kInfo = {"column_scan", Processor::kCpu, MatchCpuColumns};

  int vector;   // lanes
  int segment;  // the most columns whose states are held at once
  Expr segments_per_task;

  static Choices<ColumnsCpu> Choose(const Problem& problem, Coverage coverage);
  Lowered Lower(const Kernel& kernel, const Target& target) const;
  std::string Describe() const;
};

// Threads stand side by side, and each runs through consecutive positions of its columns.
struct ColumnsGpu {
  static constexpr TemplateInfo kInfo = {"column_scan", Processor::kGpu, MatchColumns};

  int vector;  // lanes
  int unroll;  // vectors that a thread loads before it uses any
  int64_t threads_across;
  int64_t threads_down;
  bool looks_back;  // the columns are too few, so each step along them has a block of its own
  int64_t tiles_ahead = 0;  // if set, a block prefetches the tile that is so many after its own

  static Choices<ColumnsGpu> Choose(const Problem& problem, Coverage coverage);
  std::optional<SplitKernel> Split(const Kernel& kernel) const;
  Lowered Lower(const Kernel& kernel, const Target& target) const;
  std::string Describe() const;
};

// Each vector is scanned in its register, and joined to all that came before it.
struct RowsCpu {
  static constexpr TemplateInfo kInfo = {"row_scan", Processor::kCpu, MatchRows};

  int vector;  // lanes
  Expr rows_per_task;

  static Choices<RowsCpu> Choose(const Problem& problem, Coverage coverage);
  Lowered Lower(const Kernel& kernel, const Target& target) const;
  std::string Describe() const;
};

// A part of a warp, or a whole block, steps along a row. It may first reduce the row, as for the
// running sum of a softmax.
struct RowsGpu {
  static constexpr TemplateInfo kInfo = {"row_scan", Processor::kGpu, MatchRows};

  int vector;               // lanes
  int unroll;               // vectors that a thread loads before it uses any
  int64_t threads_per_row;  // a power of two
  int64_t rows_per_block;
  bool looks_back;          // the rows are too few, so each step along them has a block of its own
  int64_t tiles_ahead = 0;  // if set, a block prefetches the tile that is so many after its own

  static Choices<RowsGpu> Choose(const Problem& problem, Coverage coverage);
  std::optional<SplitKernel> Split(const Kernel& kernel) const;
  Lowered Lower(const Kernel& kernel, const Target& target) const;
  std::string Describe() const;
};

}  // namespace kiln::scan
