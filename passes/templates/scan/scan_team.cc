#include "passes/templates/scan/scan_team.h"

#include <algorithm>
#include <utility>

#include "ir/expr/build.h"

namespace kiln::scan {

Expr Team::Rank(const LoopBuilder& builder) const {
  return Mod(FloorDiv(builder.thread(), across), along);
}

Expr Team::Place(const LoopBuilder& builder) const { return Mod(builder.thread(), across); }

int64_t Team::InWarp(int warp) const { return std::clamp<int64_t>(warp / across, 1, along); }

SharedStates::SharedStates(LoopBuilder& builder, const Team& team, const States& like,
                           int64_t slots)
    : builder_(builder), team_(team) {
  for (Expr part : like)
    arrays_.push_back(builder.AddLocal(part->dtype, slots * team.across * team.lanes));
}

Expr SharedStates::OffsetOf(Expr slot) const {
  return (((slot * team_.across) + team_.Place(builder_)) * team_.lanes) +
         builder_.pool().Lane(team_.lanes);
}

void SharedStates::Write(Expr slot, const States& states, Expr guard) const {
  for (size_t p = 0; p < states.size(); ++p)
    builder_.Store(arrays_[p], OffsetOf(slot), states[p], guard);
}

States SharedStates::Read(Expr slot) const {
  States states;
  for (int array : arrays_)
    states.push_back(builder_.Read(array, OffsetOf(slot), builder_.pool().Bool(true)));
  return states;
}

States JoinWarps(LoopBuilder& builder, const ScanLoop& loop, const Team& team, int warp, Expr turn,
                 const States& total, States& running) {
  const int64_t in_warp = team.InWarp(warp);
  const int64_t warps = team.along / in_warp;
  if (warps == 1) return std::exchange(running, loop.Joined(running, total));
  const Expr own = FloorDiv(team.Rank(builder), in_warp);
  // Turns alternate between two halves, so that a warp may go on while others still read.
  const Expr first = Mod(turn, 2) * warps;
  const SharedStates totals(builder, team, total, first->facts.max + warps);
  totals.Write(first + own, total, Equal(Mod(team.Rank(builder), in_warp), 0));
  builder.Barrier();
  States before = running;
  for (int64_t other = 0; other < warps; ++other) {
    running = loop.Joined(running, totals.Read(first + other));
    for (size_t p = 0; p < before.size(); ++p)
      before[p] = Select(Less(other, own), running[p], before[p]);
  }
  return before;
}

}  // namespace kiln::scan
