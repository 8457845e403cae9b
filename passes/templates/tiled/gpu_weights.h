// Turns a band's dots into its weights, and keeps the running softmax of its rows.
#pragma once

#include <span>
#include <vector>

#include "ir/expr/expr.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/tiled/form.h"
#include "passes/templates/tiled/gpu.h"
#include "passes/templates/tiled/gpu_multiply.h"
#include "passes/templates/tiled/gpu_panel.h"
#include "passes/templates/tiled/gpu_steps.h"

namespace kiln::tiled {

// Of one of a thread's rows.
struct RunningSoftmax {
  Expr max;    // without the scores' constant factor
  Expr total;  // of the thread's own keys
};

// What a thread has found at one check of an index. A branch for each score would cost more than
// the rest of its work, so the check is made once, after the last key.
struct BadIndex {
  Expr is_found;
  Expr value;
};

class BandWeigher {
 public:
  BandWeigher(LoopBuilder& builder, const Form& form, const Gpu& schedule,
              const AxisBinding& in_batch, const ThreadPlace& place, Expr first_row);

  AxisBinding InRow(int band, int half) const;

  // Makes the loads that all steps share. The other functions must stay within its scope.
  void LoadRows();

  // For each sum, the weights or the scores, masked. `loads` are the panels of Operands::loads.
  std::vector<Fragment> Weigh(int band, const KeyStep& step, std::span<const Fragment> dots,
                              std::span<const SharedPanel> loads, std::span<BadIndex> bad);

  // What Weigh() starts with, and the checks of what it ends with.
  std::vector<BadIndex> NoBadIndices() const;
  void Check(std::span<const BadIndex> bad);

  // Replaces the scores by their weights, and scales `sums` to match.
  void UpdateSoftmax(Fragment& scores, std::span<RunningSoftmax, 2> rows, Fragment& sums);
  // The row's maximum and total, as the kernel means them.
  RunningSoftmax Finished(const RunningSoftmax& row);

 private:
  // Moves its checks for each key to `checks_`.
  Expr Unchecked(Expr weight, ExprMap& done);
  void BindLoads(int band, const SharedPanel& panel, std::vector<AxisBinding>& elements);
  Expr Term(Expr score, Expr max) const;

  LoopBuilder& builder_;
  const Form& form_;
  const Gpu& schedule_;
  const AxisBinding& in_batch_;
  const ThreadPlace& place_;
  const Expr first_row_;
  const bool is_coarse_;
  struct IndexCheck {
    Expr fails;
    Expr value;
    Expr extent;
  };
  std::vector<IndexCheck> checks_;
  std::vector<Expr> weights_;
  double factor_ = 1;  // of the scores, which `weights_` leaves out
  std::vector<AxisBinding> rows_;
};

}  // namespace kiln::tiled
