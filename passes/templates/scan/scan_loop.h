// The loop of a kernel that scans, and the steps that all schedules take in it.
#pragma once

#include <span>
#include <vector>

#include "passes/kernel/inner_loops.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"
#include "passes/lower/states.h"

namespace kiln::scan {

// If the scans restart, the states of a stretch end with a flag: whether they do so within it.
// Those of all that came before some position need none.
struct ScanLoop {
  explicit ScanLoop(const Kernel& kernel);

  // Loads all that does not wait for a result.
  void Load(LoopBuilder& builder, std::span<AxisBinding> bindings) const;
  // The stretch of one element, or of none where `mask` is false.
  States ElementAt(AxisBinding& binding, Expr mask) const;
  // Stores the outputs, given the states so far.
  void Store(LoopBuilder& builder, AxisBinding& binding, const States& states) const;

  // It has a flag if `earlier` has.
  States Joined(const States& earlier, const States& later) const;
  // `states` where `mask` holds, and those of an empty stretch elsewhere.
  States Where(Expr mask, const States& states) const;
  bool HasFlag(const States& states) const { return states.size() > Identities(scans).size(); }

  LoopSequence reductions;  // plain ones, which run first; only rows on a GPU may have any
  InnerLoop scans;          // as reductions, with no outputs
  InnerLoop outputs;        // in terms of their results
  Expr restart;
  std::vector<Expr> early_loads;  // of the outputs
};

// A stretch of a sequence that doubles: with a neighbour's lanes, and then with its threads.
class Stretch {
 public:
  Stretch(const ScanLoop& loop, States total) : loop_(loop), total_(std::move(total)) {}

  // Joins all lanes of the vector. Each then holds the whole total.
  void JoinLanes(ExprPool& pool, int lanes);
  // Joins each `count` threads of a warp that stand `stride` apart. `rank` is this one's place
  // among them.
  void JoinThreads(LoopBuilder& builder, Expr rank, int64_t count, int64_t stride);
  // Puts `earlier` before the stretch, and leaves the total as it is.
  void Follow(const States& earlier) { earlier_.push_back(earlier); }

  const States& total() const { return total_; }
  // The results at a position, given its states within the stretch as that first was.
  States Results(States own) const;

 private:
  void Join(Expr is_second, const States& other);

  const ScanLoop& loop_;
  States total_;
  std::vector<States> earlier_;  // the nearest first
  size_t vector_levels_ = 0;     // how many of those differ from lane to lane
};

}  // namespace kiln::scan
