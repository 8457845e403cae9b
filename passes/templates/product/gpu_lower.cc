// Lowers a product of few rows on a GPU.
#include <algorithm>
#include <utility>
#include <vector>

#include "ir/expr/build.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/few_rows.h"
#include "passes/lower/accesses.h"
#include "passes/lower/gpu_threads.h"
#include "passes/templates/product/contraction.h"
#include "passes/templates/product/gpu.h"

namespace kiln::product {
namespace {

// Sets the budget of registers. Left to itself, NVRTC saves them by making each load only just
// before its use.
int ResidentThreads(const Gpu& schedule) { return schedule.rows > Gpu::kAcross ? 512 : 768; }

Kernel WithStreamedWeights(Kernel kernel) {
  for (Expr load : ContractionOf(kernel, kFewRows).value().MainLoads(kernel.ReducedAxes().back()))
    kernel.buffers[load->payload].streamed = true;
  return kernel;
}

class GpuEmitter {
 public:
  GpuEmitter(const Kernel& kernel, const Gpu& schedule)
      : kernel_(WithStreamedWeights(kernel)),
        schedule_(schedule),
        pool_(*kernel.pool),
        product_(ContractionOf(kernel, kFewRows).value()),
        loop_(product_.sequence.loops[0]),
        tiles_({CountOf(product_.batch), CeilDiv(CountOf(product_.columns), Gpu::kColumns),
                CeilDiv(CountOf(product_.rows), schedule.rows)}),
        builder_(kernel_, Product(pool_, tiles_),
                 pool_.Index(int64_t{schedule.warps} * Gpu::kWarp)),
        tile_(Unflatten(builder_.block(), tiles_)),
        batch_(AxisBinding(pool_).WithFlat(product_.batch, tile_[0])),
        group_(FloorDiv(Mod(builder_.thread(), Gpu::kWarp), Gpu::kAlong)) {
    for (const int row : {0, 1})
      weights_.push_back(AtColumn(batch_, group_ + (row * Gpu::kAcross)));
    for (int row = 0; row < schedule.rows; row += schedule.on_tensor_cores ? Gpu::kAcross : 1) {
      const Expr own = schedule.on_tensor_cores ? Mod(group_, schedule.rows) : pool_.Index(0);
      inputs_.push_back(AtRow(batch_, own + row));
    }
  }

  Lowered Run() && {
    // An earlier kernel is likely to compute which weights are gathered.
    if (std::ranges::any_of(product_.MainLoads(kernel_.ReducedAxes().back()),
                            [](Expr load) { return load[1]->reads_memory; }))
      builder_.AwaitEarlierKernels();
    for (AxisBinding& row : weights_)
      HoistInvariants(builder_, row, product_.Weights(), kernel_.ReducedAxes());

    const size_t per_sum = inputs_.size() * (schedule_.on_tensor_cores ? 1 : 2);
    States zeros;
    for (Expr zero : Identities(loop_)) zeros.insert(zeros.end(), per_sum, zero);
    const Expr steps = CeilDiv(FloorDiv(kernel_.RowLength(), schedule_.vector),
                               int64_t{schedule_.warps} * schedule_.unroll * Gpu::kAlong);
    // The first step has the wait, so there is always one.
    const States sums =
        builder_.For(Max(steps, 1), zeros, schedule_.on_tensor_cores ? 4 : 1,
                     [&](Expr step, const States& so_far) { return Step(step, so_far); });

    // What the results are combined with arrives while the warps add up their sums.
    std::vector<Expr> operands = WorkOf(RootsOf(product_.sequence.row_outputs)).loads;
    std::erase_if(operands, [&](Expr load) { return UsesSums(load); });
    std::vector<AxisBinding> results = Results();
    EmitLoads(builder_, operands, results);
    std::vector<int> arrays;
    for (size_t first = 0; first < sums.size(); first += per_sum)
      arrays.push_back(Share(std::span(sums).subspan(first, per_sum)));
    builder_.Barrier();
    for (size_t turn = 0; turn < results.size(); ++turn) {
      builder_.If(Less(PlaceOfResult(turn), TileSize()), [&] {
        States totals;
        for (int array : arrays) totals.push_back(TotalOfWarps(array, PlaceOfResult(turn)));
        BindResults(loop_, totals, results[turn]);
        EmitRowOutputs(builder_, product_.sequence, results[turn], pool_.Bool(true));
      });
    }
    Lowered lowered = std::move(builder_).Finish();
    lowered.function.min_resident_blocks = static_cast<int>(ResidentThreads(schedule_) / Threads());
    return lowered;
  }

 private:
  Expr CountOf(const Indices& axes) const { return Product(pool_, ExtentsOf(axes)); }
  int64_t TileSize() const { return int64_t{Gpu::kColumns} * schedule_.rows; }
  int64_t Threads() const { return int64_t{schedule_.warps} * Gpu::kWarp; }
  Expr PlaceOfResult(size_t turn) const {
    return builder_.thread() + (static_cast<int64_t>(turn) * Threads());
  }

  AxisBinding AtColumn(const AxisBinding& binding, Expr in_tile) const {
    const Expr column = (tile_[1] * Gpu::kColumns) + in_tile;
    return binding.WithFlat(product_.columns, column, Less(column, CountOf(product_.columns)));
  }

  AxisBinding AtRow(const AxisBinding& binding, Expr in_tile) const {
    const Expr row = (tile_[2] * schedule_.rows) + in_tile;
    return binding.WithFlat(product_.rows, row, Less(row, CountOf(product_.rows)));
  }

  // Those that this thread finishes. A thread beyond the tile loads what another does, in vain.
  std::vector<AxisBinding> Results() const {
    std::vector<AxisBinding> results;
    for (size_t turn = 0; static_cast<int64_t>(turn) * Threads() < TileSize(); ++turn) {
      const Expr place = PlaceOfResult(turn);
      results.push_back(AtColumn(AtRow(batch_, Mod(FloorDiv(place, Gpu::kColumns), schedule_.rows)),
                                 Mod(place, Gpu::kColumns)));
    }
    return results;
  }

  bool UsesSums(Expr value) const {
    return std::ranges::any_of(PostOrder(value),
                               [](Expr node) { return node->op == Op::kVariable; });
  }

  // A warp's vectors are consecutive.
  std::vector<Chunk> ChunksOf(Expr step) const {
    const Expr warp = (step * schedule_.warps) + FloorDiv(builder_.thread(), Gpu::kWarp);
    const int lanes = schedule_.vector;
    std::vector<Chunk> chunks;
    for (int u = 0; u < schedule_.unroll; ++u) {
      const Expr vector =
          (((warp * schedule_.unroll) + u) * Gpu::kAlong) + Mod(builder_.thread(), Gpu::kAlong);
      chunks.push_back({(vector * lanes) + pool_.Lane(lanes),
                        Less(vector, FloorDiv(kernel_.RowLength(), lanes))});
    }
    return chunks;
  }

  // For each chunk, each of `outer` in turn.
  std::vector<AxisBinding> At(const std::vector<AxisBinding>& outer,
                              const std::vector<Chunk>& chunks) const {
    std::vector<AxisBinding> bindings;
    for (const Chunk& chunk : chunks) {
      for (const AxisBinding& one : outer)
        bindings.push_back(one.WithFlat(kernel_.ReducedAxes(), chunk.position, chunk.mask));
    }
    return bindings;
  }

  // The sums are in the order of the kernel's, then of `inputs_`, then of `weights_`.
  States Step(Expr step, States sums) {
    const std::vector<Chunk> chunks = ChunksOf(step);
    std::vector<AxisBinding> weights = At(weights_, chunks);
    std::vector<AxisBinding> inputs = At(inputs_, chunks);
    EmitLoads(builder_, WorkOf(product_.Weights()).loads, weights);
    builder_.AwaitEarlierKernels();
    for (size_t c = 0; c < chunks.size(); ++c) {
      const std::span own_inputs = std::span(inputs).subspan(c * inputs_.size(), inputs_.size());
      EmitLoads(builder_, WorkOf(product_.Activations()).loads, own_inputs);
      const auto at = [&](AxisBinding& binding, Expr factor) {
        const Expr value = binding(schedule_.on_tensor_cores ? factor[0] : factor);
        return Select(chunks[c].mask, value, IntegerLike(value, 0));
      };
      auto sum = sums.begin();
      for (const std::vector<Pair>& terms : product_.sums) {
        for (AxisBinding& input : own_inputs) {
          for (const auto& [activation, weight] : terms) {
            Accumulate(sum, at(input, activation), at(weights[2 * c], weight),
                       at(weights[(2 * c) + 1], weight));
          }
          sum += schedule_.on_tensor_cores ? 1 : 2;
        }
      }
    }
    return sums;
  }

  void Accumulate(States::iterator sum, Expr input, Expr upper, Expr lower) {
    if (schedule_.on_tensor_cores) {
      builder_.Evaluate(*sum = TileProduct(*sum, upper, lower, input, schedule_.vector));
      return;
    }
    for (int lane = 0; lane < schedule_.vector; ++lane) {
      for (const auto& [own, weight] : {std::pair(sum, upper), std::pair(sum + 1, lower)}) {
        *own = Apply(Op::kFma, {ExtractLane(input, lane), ExtractLane(weight, lane), *own},
                     Accuracy::kRelaxed);
      }
    }
  }

  // Returns a shared array with each warp's tile of one sum.
  int Share(std::span<const Expr> sums) {
    const int array = builder_.AddLocal(sums[0]->dtype, schedule_.warps * TileSize());
    const Expr along = Mod(builder_.thread(), Gpu::kAlong);
    const auto store = [&](Expr row, int lower, Expr value, Expr guard) {
      const Expr first = FloorDiv(builder_.thread(), Gpu::kWarp) * TileSize();
      builder_.Store(array, first + (row * Gpu::kColumns) + group_ + (lower * Gpu::kAcross), value,
                     guard);
    };
    for (int s = 0; s < std::ssize(sums); ++s) {
      if (!schedule_.on_tensor_cores) {
        const Expr total =
            ReduceInWarp(builder_, Gpu::kWarp, Reducer::kSum, sums[s], pool_.Index(Gpu::kAlong));
        store(pool_.Index(s / 2), s % 2, total, Equal(along, 0));
        continue;
      }
      // To the tensor cores, four threads make a row or a column. Each of ours is therefore two of
      // theirs, and only the sums of like halves mean anything.
      const Expr is_first_half = Less(along, 4);
      const Expr row = along + (s * Gpu::kAcross);
      for (const int lower : {0, 1}) {
        const Expr half = Select(is_first_half, ExtractLane(sums[s], 2 * lower),
                                 ExtractLane(sums[s], (2 * lower) + 1));
        const Expr total = half + Shuffle(half, 4);
        builder_.Evaluate(total);
        store(row, lower, total, And(is_first_half, Less(row, schedule_.rows)));
      }
    }
    return array;
  }

  Expr TotalOfWarps(int array, Expr place) {
    std::vector<Expr> parts;
    for (int warp = 0; warp < schedule_.warps; ++warp)
      parts.push_back(builder_.Read(array, place + (warp * TileSize()), pool_.Bool(true)));
    return FoldPairwise(Reducer::kSum, parts);
  }

  const Kernel kernel_;
  const Gpu& schedule_;
  ExprPool& pool_;
  const Contraction product_;
  const InnerLoop& loop_;
  const Indices tiles_;  // along the batches, the columns and the rows
  LoopBuilder builder_;
  const Indices tile_;
  const AxisBinding batch_;
  const Expr group_;                  // of the threads along one row of weights, in the warp
  std::vector<AxisBinding> weights_;  // this thread's two rows
  std::vector<AxisBinding> inputs_;   // its rows: one for each tile of the tensor cores, or all
};

}  // namespace

Lowered Gpu::Lower(const Kernel& kernel, const Target& /*target*/) const {
  return GpuEmitter(kernel, *this).Run();
}

}  // namespace kiln::product
