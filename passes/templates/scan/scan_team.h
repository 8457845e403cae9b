// The threads of a GPU's block that share sequences, and how they pass states along them.
#pragma once

#include <cstdint>
#include <vector>

#include "passes/lower/loop_builder.h"
#include "passes/lower/states.h"
#include "passes/templates/scan/scan_loop.h"

namespace kiln::scan {

// `along` threads have consecutive stretches of one sequence in each of `lanes` lanes. They stand
// `across` apart, with the threads of other sequences between them.
struct Team {
  int64_t along;
  int64_t across;
  int lanes;

  Expr Rank(const LoopBuilder& builder) const;
  // Which of the `across` teams this thread is in.
  Expr Place(const LoopBuilder& builder) const;
  // How many of its threads are in each warp.
  int64_t InWarp(int warp) const;
};

// Shared memory with `slots` states for each team.
class SharedStates {
 public:
  SharedStates(LoopBuilder& builder, const Team& team, const States& like, int64_t slots);

  void Write(Expr slot, const States& states, Expr guard) const;
  States Read(Expr slot) const;

 private:
  Expr OffsetOf(Expr slot) const;

  LoopBuilder& builder_;
  Team team_;
  std::vector<int> arrays_;
};

// The warps of a team have consecutive stretches, each of which ends in its `total`. Returns what
// stands before this warp's, and advances `running` past all of them. `turn` counts the calls.
States JoinWarps(LoopBuilder& builder, const ScanLoop& loop, const Team& team, int warp, Expr turn,
                 const States& total, States& running);

}  // namespace kiln::scan
