#include "passes/templates/scan/scan_loop.h"

#include <algorithm>
#include <utility>

#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/lower/accesses.h"

namespace kiln::scan {

ScanLoop::ScanLoop(const Kernel& kernel) : reductions(DistributeLoops(kernel, Rereading::kCheap)) {
  Kernel scanning = kernel;
  scanning.outputs.clear();
  for (InnerLoop& loop : reductions.loops) {
    for (const Output& output : std::exchange(loop.outputs, {})) scanning.outputs.push_back(output);
  }
  std::erase_if(reductions.loops, [](const InnerLoop& loop) { return loop.reductions.empty(); });
  early_loads = WorkOf(scanning.Roots()).loads;
  std::erase_if(early_loads, [](Expr load) { return load->has_reduce; });

  ExprMap done;
  RewriteOutputs(scanning, [&](Expr root) {
    return Rewrite(root, done, [&](Expr node, std::span<const Expr> operands) {
      if (node->op != Op::kScan) return Expr();
      restart = operands[1];
      return Reduce(ReducerOf(node), operands.subspan(2), PartOf(node), node->accuracy);
    });
  });
  const LoopSequence sequence = DistributeLoops(scanning, Rereading::kCostly);
  scans.reductions = sequence.loops[0].reductions;
  for (const InnerLoop& loop : sequence.loops) {
    outputs.outputs.insert(outputs.outputs.end(), loop.outputs.begin(), loop.outputs.end());
  }
}

void ScanLoop::Load(LoopBuilder& builder, std::span<AxisBinding> bindings) const {
  EmitLoads(builder, early_loads, bindings);
}

States ScanLoop::ElementAt(AxisBinding& binding, Expr mask) const {
  States states = ElementsAt(scans, binding, mask);
  if (!IsFalse(restart)) states.push_back(And(mask, binding(restart)));
  return states;
}

void ScanLoop::Store(LoopBuilder& builder, AxisBinding& binding, const States& states) const {
  BindResults(scans, states, binding);
  for (const StoreRun& run : StoresAt(outputs, binding)) EmitStores(builder, run);
}

States ScanLoop::Joined(const States& earlier, const States& later) const {
  if (!HasFlag(later)) return CombineStates(scans, std::vector{earlier, later});
  States joined = CombineStates(scans, std::vector{Where(Not(later.back()), earlier), later});
  if (HasFlag(earlier)) joined.push_back(Or(earlier.back(), later.back()));
  return joined;
}

States ScanLoop::Where(Expr mask, const States& states) const {
  States masked;
  for (const Reduction& reduction : scans.reductions) {
    const auto own = std::span(states).subspan(masked.size(), reduction.element.size());
    for (Expr part : Masked(reduction.reducer, own, mask)) masked.push_back(part);
  }
  if (HasFlag(states)) masked.push_back(And(mask, states.back()));
  return masked;
}

void Stretch::Join(Expr is_second, const States& other) {
  earlier_.push_back(loop_.Where(is_second, other));
  // Without restarts, the order of two stretches makes no difference.
  total_ = loop_.HasFlag(total_) ? loop_.Joined(loop_.Joined(earlier_.back(), total_),
                                                loop_.Where(Not(is_second), other))
                                 : loop_.Joined(total_, other);
}

void Stretch::JoinLanes(ExprPool& pool, int lanes) {
  for (int mask = 1; mask < lanes; mask *= 2) {
    States other = total_;
    for (Expr& part : other) part = SwapLanes(part, mask);
    Join(LessEqual(mask, Mod(pool.Lane(lanes), int64_t{2} * mask)), other);
  }
  for (Expr& part : total_) part = ExtractLane(part, 0);
  vector_levels_ = earlier_.size();
}

void Stretch::JoinThreads(LoopBuilder& builder, Expr rank, int64_t count, int64_t stride) {
  for (int64_t mask = 1; mask < count; mask *= 2) {
    States other = total_;
    for (Expr& part : other)
      builder.Evaluate(part = Shuffle(part, static_cast<int>(mask * stride)));
    Join(LessEqual(mask, Mod(rank, 2 * mask)), other);
  }
}

// Only a sum of floats needs each level applied to each element. Other scans join the levels first.
States Stretch::Results(States own) const {
  const bool rounds = std::ranges::any_of(loop_.scans.reductions, [](const Reduction& scan) {
    return scan.reducer == Reducer::kSum && IsFloat(scan.element[0]->dtype);
  });
  const size_t apart = rounds ? earlier_.size() : vector_levels_;
  for (const States& level : std::span(earlier_).first(apart)) own = loop_.Joined(level, own);
  if (apart == earlier_.size()) return own;
  States before = earlier_[apart];
  for (const States& level : std::span(earlier_).subspan(apart + 1))
    before = loop_.Joined(level, before);
  return loop_.Joined(before, own);
}

}  // namespace kiln::scan
