// Lets many blocks share a few long sequences, and still read them only once. Each block scans one
// tile, publishes its total, and looks back at the totals of the tiles before it.
//
// Tiles form windows. A block joins, in their order, the totals of the earlier tiles of its window.
// The last one of a window publishes the total of all tiles so far, for the next window. So the
// order of a sum never depends on which block is first.
#pragma once

#include <cstdint>

#include "passes/kernel/kernel.h"
#include "passes/kernel/split.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/scan/scan_loop.h"
#include "passes/templates/scan/scan_team.h"

namespace kiln::scan {

// A kernel that clears the scratch memory for the totals of so many blocks, and then `kernel` with
// that memory as its last buffer.
SplitKernel WithLookBack(const Kernel& kernel, const Team& team, Expr blocks);

// Its blocks take a strip of sequences each, and step along them once they have taken all `strips`.
class LookBack {
 public:
  // Numbers the blocks as they start, so that none waits for one that has yet to.
  LookBack(LoopBuilder& builder, const Kernel& kernel, const Team& team, Expr strips);

  Expr number() const { return number_; }

  // What stands before this block's tile: its own window's tiles, and then all earlier windows.
  std::vector<States> Before(const ScanLoop& loop, const States& total);

 private:
  Expr OffsetOf(Expr step, int word) const;
  void Publish(Expr step, const States& states, Expr guard);
  States Await(const ScanLoop& loop, Expr step, const States& like, Expr guard);

  LoopBuilder& builder_;
  Team team_;
  Expr strips_;
  int buffer_;
  int words_;  // of one state
  Expr number_;
};

}  // namespace kiln::scan
