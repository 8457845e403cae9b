// The parts of the row template on a GPU, for other templates that work row by row.
#pragma once

#include <vector>

#include "passes/kernel/inner_loops.h"
#include "passes/lower/binding.h"
#include "passes/lower/gpu_threads.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/row/row.h"
#include "passes/templates/support/gpu_heuristics.h"

namespace kiln::row {

// The vectors of each input that a thread can hold in registers.
int HeldVectors(const GpuHeuristics& gpu);

// The schedule with the fewest threads for rows of `length`. It is resident if they take a row in
// one step, or if the caller knows that they do.
Gpu FitThreads(const GpuHeuristics& gpu, Expr length, int unroll, int most_threads, int cluster,
               bool resident);

class GpuEmitter {
 public:
  GpuEmitter(const Kernel& kernel, const Gpu& schedule, const Target& target, Expr blocks);

  LoopBuilder& builder() { return builder_; }

  // The number of this thread's team among those of the whole grid. A team shares a row.
  Expr Team() const;

  // This thread's vectors in one step along a row that has `vectors` of them after `head` elements.
  std::vector<Chunk> ChunksOf(Expr step, Expr head, Expr vectors) const;

  // Returns the binding of the row and of its reductions' results.
  AxisBinding EmitRow(Expr number);

  Lowered Finish() &&;

 private:
  Expr RankInTeam() const;
  Expr TeamSize() const { return schedule_.threads_per_row * schedule_.cluster; }
  void PrefetchRow(Expr number);
  States AcrossTeam(const InnerLoop& loop, const States& own);

  const Kernel& kernel_;
  const Gpu& schedule_;
  ExprPool& pool_;
  LoopSequence sequence_;
  LoopBuilder builder_;
  int warp_;
  int lanes_;
  Expr lane_;
};

}  // namespace kiln::row
