// Lowers the tiled template: a block's loop over its keys, and its stores.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/shape.h"
#include "ir/lowered/loop.h"
#include "ir/lowered/target.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/kernel.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/tiled/form.h"
#include "passes/templates/tiled/gpu.h"
#include "passes/templates/tiled/gpu_multiply.h"
#include "passes/templates/tiled/gpu_operands.h"
#include "passes/templates/tiled/gpu_panel.h"
#include "passes/templates/tiled/gpu_steps.h"
#include "passes/templates/tiled/gpu_weights.h"

namespace kiln::tiled {
namespace {

// Under a mask, the heaviest tiles of so many heads start before their lighter ones. With more, the
// keys and values that are in use at one time would outgrow the cache.
constexpr int64_t kHeadsTogether = 8;
constexpr int kMatrixAlignment = 1024;

// Which tile a block takes.
struct BlockPlace {
  AxisBinding in_batch;
  Expr first_row;
  Expr first_channel;
};

BlockPlace PlaceOf(Expr block, const Form& form, const Gpu& schedule, const Operands& operands) {
  const Expr channel_tiles = CeilDiv(form.channels, schedule.channels);
  const Expr row_tiles = CeilDiv(form.rows, schedule.Rows());
  const bool is_uneven = DependsOn(form.mask, form.row);
  const int64_t together = is_uneven ? std::gcd(form.batches->facts.divisor, kHeadsTogether) : 1;
  const Expr tile = FloorDiv(block, channel_tiles);
  Expr row_tile = Mod(FloorDiv(tile, together), row_tiles);
  if (is_uneven && LaterRowsAreHeavier(form)) row_tile = Max(row_tiles - row_tile - 1, 0);

  // Blocks that share a bias run at about the same time.
  uint32_t of_biases = 0;
  for (const size_t load : operands.loads) {
    const Expr value = operands.panels[load].value;
    if (DependsOn(value, form.row)) of_biases |= value->axes;
  }
  Indices batch;
  for (const bool has_bias : {true, false}) {
    for (const Expr axis : form.batch) {
      if (((axis->axes & of_biases) != 0) == has_bias) batch.push_back(axis);
    }
  }
  const Expr flat =
      (FloorDiv(FloorDiv(tile, together), row_tiles) * together) + Mod(tile, together);
  return {AxisBinding(*block->pool).WithFlat(batch, flat), row_tile * schedule.Rows(),
          Mod(block, channel_tiles) * schedule.channels};
}

// What a thread carries from step to step.
struct ThreadSums {
  std::vector<std::vector<Fragment>> sums;  // for each sum, of each band
  std::vector<RunningSoftmax> rows;
  std::vector<BadIndex> bad_indices;

  void ForEach(absl::FunctionRef<void(Expr&)> visit) {
    for (std::vector<Fragment>& bands : sums) {
      for (Fragment& fragment : bands) std::ranges::for_each(fragment, visit);
    }
    for (RunningSoftmax& row : rows) {
      visit(row.max);
      visit(row.total);
    }
    for (BadIndex& bad : bad_indices) {
      visit(bad.is_found);
      visit(bad.value);
    }
  }
};

class BlockEmitter {
 public:
  BlockEmitter(const Kernel& kernel, const Gpu& schedule, const Target& target)
      : kernel_(kernel),
        form_(FormOf(kernel).value()),
        schedule_(schedule),
        target_(target),
        pool_(*kernel.pool),
        operands_(form_, schedule),
        builder_(kernel, BlocksOf(form_, schedule), pool_.Index(schedule.Threads())),
        block_(PlaceOf(builder_.block(), form_, schedule, operands_)),
        thread_(builder_.thread(), schedule),
        multiplier_(builder_, block_.in_batch, thread_),
        weigher_(builder_, form_, schedule, block_.in_batch, thread_, block_.first_row) {}

  Lowered Run() && {
    AddBuffers();
    KeySteps steps(builder_, form_, schedule_, block_.in_batch, block_.first_row);
    const Expr zero = pool_.Float(form_.dtype(), 0);
    ThreadSums state = {
        .sums = {form_.sums.size(),
                 std::vector(schedule_.bands, Fragment(schedule_.channels / 2, zero))},
        .rows = std::vector<RunningSoftmax>(form_.has_softmax ? 2 * schedule_.bands : 0,
                                            {form_.Masked(), zero}),
        .bad_indices = weigher_.NoBadIndices()};
    Loop(steps.Rounds(), state, [&](Expr round) { Round(steps, round, state); });
    weigher_.Check(state.bad_indices);
    for (int row = 0; row < 2 * schedule_.bands; ++row) StoreRow(state, row / 2, row % 2);
    Lowered lowered = std::move(builder_).Finish();
    lowered.function.min_resident_blocks = schedule_.resident;
    return lowered;
  }

 private:
  using Filled = SharedPanel::Filled;

  bool InGroups() const { return schedule_.dots == Unit::kGroup || schedule_.sums == Unit::kGroup; }

  // The matrices come first and are whole multiples of their alignment, so no gaps open.
  void AddBuffers() {
    for (size_t p = 0; p < operands_.panels.size(); ++p) {
      SharedPanel& panel = operands_.panels[p];
      panel = panel.From(Role::kRow, block_.first_row).From(Role::kChannel, block_.first_channel);
      if (panel.filled == Filled::kNever) continue;
      const int64_t elements = panel.Elements() * (panel.Steps() ? schedule_.stages : 1);
      const bool is_matrix = InGroups() && std::ranges::count(operands_.loads, p) == 0;
      panel.buffer =
          builder_.AddLocal(panel.value->dtype, elements, is_matrix ? kMatrixAlignment : 16);
    }
  }

  // `body` changes `state`.
  void Loop(Expr count, ThreadSums& state, absl::FunctionRef<void(Expr counter)> body) {
    const auto get = [&] {
      LoopBuilder::Values values;
      state.ForEach([&](Expr& value) { values.push_back(value); });
      return values;
    };
    const auto set = [&](const LoopBuilder::Values& values) {
      auto next = values.begin();
      state.ForEach([&](Expr& value) { value = *next++; });
    };
    set(builder_.For(count, get(), 1, [&](Expr counter, const LoopBuilder::Values& carried) {
      set(carried);
      body(counter);
      return get();
    }));
  }

  void AwaitStores(int pending) {
    if (CopiesAsynchronously(target_)) builder_.Add(Await{Await::What::kStores, pending});
  }

  std::vector<SharedPanel> PanelsAt(Expr step, const KeyStep& keys) const {
    std::vector<SharedPanel> panels;
    for (const SharedPanel& panel : operands_.panels) {
      panels.push_back(panel.From(Role::kKey, keys.first_key));
      panels.back().stage = Mod(step, schedule_.stages);
    }
    return panels;
  }

  void Fill(const std::vector<SharedPanel>& panels, Filled filled) {
    for (const SharedPanel& panel : panels) {
      if (panel.filled == filled)
        panel.Fill(builder_, kernel_, target_, block_.in_batch, schedule_.Threads());
    }
  }

  void Round(KeySteps& steps, Expr round, ThreadSums& state) {
    Fill(operands_.panels, Filled::kOnce);
    if (form_.attends) weigher_.LoadRows();
    const Expr count = steps.BeginRound(round);
    const auto fetch = [&](Expr step) {
      builder_.If(Less(step, count), [&] {
        const KeyStep keys = steps.At(step);
        const std::vector<SharedPanel> panels = PanelsAt(step, keys);
        Fill(panels, Filled::kEachStep);
        if (std::ranges::count(panels, Filled::kWhereMasked, &SharedPanel::filled) > 0)
          builder_.If(keys.is_masked, [&] { Fill(panels, Filled::kWhereMasked); });
      });
    };
    const int ahead = schedule_.stages - 1;
    builder_.For(pool_.Index(ahead), [&](Expr step) {
      fetch(step);
      if (ahead > 1) AwaitStores(ahead);
    });
    Loop(count, state, [&](Expr step) {
      const KeyStep keys = steps.At(step);
      // Past this barrier the step's operands are there, and those of the one before are done with.
      AwaitStores(ahead - 1);
      builder_.Barrier();
      Step(keys, PanelsAt(step, keys), state, [&] { fetch(step + ahead); });
    });
    AwaitStores(0);
    if (steps.Rounds()->facts.max > 1) builder_.Barrier();
  }

  // A group's threads are free to `fetch` while its first products run.
  void Step(const KeyStep& keys, const std::vector<SharedPanel>& panels, ThreadSums& state,
            absl::FunctionRef<void()> fetch) {
    if (!InGroups()) fetch();
    std::vector<std::vector<Fragment>> dots(schedule_.bands);
    for (size_t d = 0; d < form_.dots.size(); ++d) {
      const std::vector<Fragment> results =
          multiplier_.Start({.unit = schedule_.dots,
                             .dtype = form_.dots[d].node->dtype,
                             .left = &panels[operands_.queries[d]],
                             .right = &panels[operands_.keys[d]],
                             .first_column = pool_.Index(0),
                             .columns = schedule_.keys,
                             .terms = Role::kDepth});
      for (int band = 0; band < schedule_.bands; ++band) dots[band].push_back(results[band]);
    }
    if (!form_.attends) StartSums(panels, {}, state);
    if (InGroups()) fetch();
    multiplier_.Await();
    if (!form_.attends) return;

    std::vector<std::vector<Fragment>> weights(form_.sums.size());
    for (int band = 0; band < schedule_.bands; ++band) {
      std::vector<Fragment> of_band = Weigh(band, keys, dots[band], panels, state);
      for (size_t s = 0; s < weights.size(); ++s) weights[s].push_back(std::move(of_band[s]));
    }
    if (schedule_.sums == Unit::kThread) builder_.WarpBarrier();
    StartSums(panels, weights, state);
    multiplier_.Await();
  }

  std::vector<Fragment> Weigh(int band, const KeyStep& keys, const std::vector<Fragment>& dots,
                              const std::vector<SharedPanel>& panels, ThreadSums& state) {
    std::vector<SharedPanel> loads;
    for (const size_t load : operands_.loads) loads.push_back(panels[load]);
    std::vector<Fragment> weights = weigher_.Weigh(band, keys, dots, loads, state.bad_indices);
    if (form_.has_softmax) {
      weigher_.UpdateSoftmax(weights[0], std::span(state.rows).subspan(size_t{2} * band).first<2>(),
                             state.sums[0][band]);
    }
    for (size_t s = 0; s < operands_.weights.size(); ++s) {
      const SharedPanel& panel = panels[operands_.weights[s]];
      for (int e = 0; e < std::ssize(weights[s]); e += 2) {
        const Expr row = thread_.Row(band, ThreadPlace::HalfOf(e));
        builder_.Store(panel.buffer, panel.Offset(row, thread_.Column(e), 2),
                       Joined({weights[s][e], weights[s][e + 1]}), pool_.Bool(true));
      }
    }
    return weights;
  }

  void StartSums(const std::vector<SharedPanel>& panels,
                 const std::vector<std::vector<Fragment>>& weights, ThreadSums& state) {
    for (size_t s = 0; s < form_.sums.size(); ++s) {
      const SharedPanel& values = panels[operands_.values[s]];
      // A dot's keys have all channels, and not only the block's.
      const bool is_whole = values.inner.role == Role::kDepth || values.outer.role == Role::kDepth;
      TileMultiplication product = {
          .unit = schedule_.sums,
          .dtype = form_.dtype(),
          .right = &values,
          .first_column = is_whole ? block_.first_channel : pool_.Index(0),
          .columns = schedule_.channels,
          .terms = Role::kKey,
          .sums = state.sums[s]};
      if (operands_.weights.empty()) {
        product.fragments = weights[s];
      } else {
        product.left = &panels[operands_.weights[s]];
      }
      state.sums[s] = multiplier_.Start(product);
    }
  }

  // All loads come before the stores, which they could not overtake.
  void StoreRow(const ThreadSums& state, int band, int half) {
    const AxisBinding in_row = weigher_.InRow(band, half);
    const RunningSoftmax softmax =
        form_.has_softmax ? weigher_.Finished(state.rows[(2 * band) + half]) : RunningSoftmax();
    std::vector<Store> stores;
    // An output that has no channels is stored with the first of them, as a scalar.
    const auto add = [&](int element, int lanes) {
      const Expr channel = block_.first_channel + thread_.Column(element) + pool_.Lane(lanes);
      const Expr exists = lanes == 1 ? Equal(channel, 0) : Less(channel, form_.channels);
      AxisBinding binding = in_row.With({form_.channel}, {channel}, exists);
      std::vector<Expr> results;
      for (const std::vector<Fragment>& bands : state.sums) {
        const auto first = bands[band].begin() + element;
        results.push_back(Joined({first, first + lanes}));
      }
      if (form_.has_softmax) {
        results = {results[0] * Apply(Op::kReciprocal, {softmax.total}, form_.accuracy),
                   softmax.max, softmax.total};
      }
      form_.BindResults(results, binding);
      for (const Output& output : kernel_.outputs) {
        if (HasChannels(kernel_, form_, output) == (lanes > 1) && !IsFalse(binding.mask()))
          stores.push_back(
              {output.buffer, binding(output.offset), binding(output.value), binding.mask()});
      }
    };
    add(2 * half, 1);
    for (int element = 2 * half; element < schedule_.channels / 2; element += 4) add(element, 2);
    std::vector<Expr> values;
    for (const Store& store : stores) values.push_back(store.value);
    for (const Expr load : WorkOf(values).loads) builder_.Evaluate(load);
    for (const Store& store : stores)
      builder_.Store(store.buffer, store.offset, store.value, store.guard);
  }

  const Kernel& kernel_;
  const Form form_;
  const Gpu& schedule_;
  const Target& target_;
  ExprPool& pool_;
  Operands operands_;
  LoopBuilder builder_;
  const BlockPlace block_;
  const ThreadPlace thread_;
  TileMultiplier multiplier_;
  BandWeigher weigher_;
};

}  // namespace

Lowered Gpu::Lower(const Kernel& kernel, const Target& target) const {
  return BlockEmitter(kernel, *this, target).Run();
}

}  // namespace kiln::tiled
