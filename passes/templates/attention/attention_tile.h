// What a block does with its tile of rows, however its teams multiply.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "ir/expr/build.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/attention/attention.h"

namespace kiln::attention {

using Values = LoopBuilder::Values;

class TileEmitter {
 protected:
  TileEmitter(const Kernel& kernel, const Gpu& schedule);

  // The last tile repeats its last row, and stores it once.
  AxisBinding InRow(Expr row) const;
  // At a key, whatever the mask says: for prefetching the first step before the mask may be read.
  AxisBinding Unmasked(Expr position) const {
    return in_head_.With({form_.key_axis}, {position}, Less(position, kernel_.reduced[0]));
  }
  Expr Lanes(Expr start) const { return start + pool_.Lane(schedule_.vector); }

  // A query may be costly to compute, so each of its elements is left to one thread. The second
  // returns a shared array of the tile's queries.
  Values LoadQueries();
  int PostQueries(const Values& own);

  // Starts the loads of `value`, and leaves its arithmetic for later.
  Expr Fetched(Expr value, AxisBinding& binding);
  // The vector of a key or a value from `start` along `axis`. What is not read counts as zero.
  Expr FetchVector(Expr value, const AxisBinding& at_key, Expr axis, Expr start);
  void PrefetchAt(Expr value, const AxisBinding& at_key, Expr axis, Expr start);

  // Each team posts its state for each row. Finish() then merges them, and stores what they make.
  void PostStatistics(Expr row, Expr max, Expr total, Expr guard);
  void PostSums(Expr row, Expr channels, Expr sums, Expr guard);
  Lowered Finish();

  const Kernel& kernel_;
  const Form form_;
  const Gpu& schedule_;
  ExprPool& pool_;
  const int teams_;   // of a block
  const Expr tiles_;  // of a head
  LoopBuilder builder_;
  const Expr part_;
  const Expr tile_;
  const Expr head_;
  const AxisBinding in_head_;
  const Expr always_;
  const Expr zero_;
  const Expr masked_;
  Values score_loads_;  // of the mask too, but not of the dot product

 private:
  Expr SharedRow(Expr row) const { return (tile_ * schedule_.rows) + row; }
  // Deals out `count` elements of the tile's results to the threads, from `first` on.
  void ForEachElement(Expr first, int64_t count,
                      absl::FunctionRef<void(Expr row, Expr channel)> body);
  void MergeTeams();
  // Each block finishes a share of the tile.
  void MergeCluster(int posted, int64_t pairs);

  const int statistics_;  // shared arrays
  const int sums_;
};

Lowered LowerOnTensorCores(const Kernel& kernel, const Gpu& schedule);

}  // namespace kiln::attention
