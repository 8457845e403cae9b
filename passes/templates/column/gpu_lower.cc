// Lowers the column template on a GPU.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "ir/expr/build.h"
#include "passes/lower/accesses.h"
#include "passes/lower/gpu_threads.h"
#include "passes/templates/column/column.h"

namespace kiln::column {
namespace {

// The values that a thread reads in one round: more rounds cost barriers, wider ones cost reads.
constexpr int64_t kColumnRadix = 8;

// For lanes that have all met equally many elements: one count of them serves all.
States WithSharedCounts(const InnerLoop& loop, States states) {
  size_t next = 0;
  for (const Reduction& reduction : loop.reductions) {
    if (reduction.reducer == Reducer::kMoments && reduction.element[0]->uniform) {
      states[next] = ExtractLane(states[next], 0);
    }
    next += reduction.element.size();
  }
  return states;
}

class GpuEmitter {
 public:
  GpuEmitter(const Kernel& kernel, const Gpu& schedule)
      : kernel_(kernel),
        schedule_(schedule),
        pool_(*kernel.pool),
        sequence_(
            DistributeLoops(kernel, schedule.resident ? Rereading::kCheap : Rereading::kCostly)),
        builder_(kernel, CeilDiv(FloorDiv(kernel.Rows(), schedule.vector), schedule.threads_across),
                 pool_.Index(schedule.threads_across * schedule.threads_down)) {}

  Lowered Run() && {
    const int lanes = schedule_.vector;
    const Expr lane = pool_.Lane(lanes);
    const int64_t down = schedule_.threads_down;
    const Expr vector = (builder_.block() * schedule_.threads_across) +
                        Mod(builder_.thread(), schedule_.threads_across);
    AxisBinding top = AxisBinding(pool_).WithFlat(kernel_.KeptAxes(), (vector * lanes) + lane,
                                                  Less(vector, FloorDiv(kernel_.Rows(), lanes)));
    const Expr place = FloorDiv(builder_.thread(), schedule_.threads_across);
    const Expr length = top(Product(pool_, kernel_.RealReduced()));
    for (const InnerLoop& loop : sequence_.loops) {
      HoistInvariants(builder_, top, loop.Roots(), kernel_.ReducedAxes());
      const auto step = [&](Expr number, bool is_whole) {
        std::vector<Chunk> chunks;
        for (int u = 0; u < schedule_.unroll; ++u) {
          const Expr position = (((number * schedule_.unroll) + u) * down) + place;
          chunks.push_back({position, is_whole ? pool_.Bool(true) : Less(position, length)});
        }
        return EmitChunks(builder_, kernel_, loop, top, chunks);
      };
      const auto steps = [&](Expr first, Expr end, const States& initial, bool are_whole) {
        return builder_.For(end - first, initial, lanes, [&](Expr number, const States& carried) {
          std::vector<States> states = step(first + number, are_whole);
          states.push_back(WithSharedCounts(loop, carried));
          return CombineStates(loop, states);
        });
      };
      const Expr zero = pool_.Index(0);
      const int64_t per_step = down * schedule_.unroll;
      States own = Identities(loop);
      if (schedule_.resident) {
        own = CombineStates(loop, step(zero, false));
      } else if (schedule_.peels_tail) {
        const Expr whole = FloorDiv(length, per_step);
        own = steps(whole, CeilDiv(length, per_step), steps(zero, whole, own, true), false);
      } else {
        own = steps(zero, CeilDiv(kernel_.RowLength(), per_step), own, false);
      }
      own = WithSharedCounts(loop, own);
      BindResults(loop,
                  CombineStates(loop, {&own, 1},
                                [&](Reducer plain, std::span<const Expr> values) {
                                  return ReduceDown(plain, values[0]);
                                }),
                  top);
    }
    EmitRowOutputs(builder_, sequence_, top, Equal(place, 0));
    Lowered lowered = std::move(builder_).Finish();
    // The parts of a split must all run at once, or the last few would run alone.
    if (schedule_.peels_tail) lowered.function.min_resident_blocks = Gpu::kPeeledBlocks;
    return lowered;
  }

 private:
  // Combines a vector across the threads that share its columns, in a fixed order.
  Expr ReduceDown(Reducer plain, Expr value) {
    const int64_t down = schedule_.threads_down;
    if (down == 1) return value;
    const Expr always = pool_.Bool(true);
    const Expr thread = builder_.thread();
    const int lanes = schedule_.vector;
    const Expr lane = pool_.Lane(lanes);
    const int64_t across = schedule_.threads_across;
    const auto [found, is_new] = shared_arrays_.try_emplace(value->dtype, 0);
    if (is_new) found->second = builder_.AddLocal(value->dtype, across * down * lanes);
    if (!is_new) builder_.Barrier();
    const int array = found->second;
    builder_.Store(array, (thread * lanes) + lane, value, always);
    builder_.Barrier();
    // Each round folds the array onto its beginning, with one element to a thread.
    for (int64_t rows = down; rows > 1;) {
      const int64_t radix = std::min(kColumnRadix, rows);
      rows /= radix;
      const int64_t left = rows * across * lanes;
      for (int64_t first = 0; first < left; first += across * down) {
        builder_.If(Less(thread + first, left), [&] {
          std::vector<Expr> values;
          for (int64_t r = 0; r < radix; ++r) {
            values.push_back(builder_.Read(array, thread + first + (r * left), always));
          }
          builder_.Store(array, thread + first, FoldPairwise(plain, values), always);
        });
      }
      builder_.Barrier();
    }
    return builder_.Read(array, (Mod(thread, across) * lanes) + lane, always);
  }

  const Kernel& kernel_;
  const Gpu& schedule_;
  ExprPool& pool_;
  LoopSequence sequence_;
  LoopBuilder builder_;
  absl::flat_hash_map<DType, int> shared_arrays_;
};

}  // namespace

Lowered Gpu::Lower(const Kernel& kernel, const Target& target) const {
  Lowered lowered = GpuEmitter(kernel, *this).Run();
  // So few blocks all run at once, and may have the registers to keep every load in flight.
  constexpr int kFewBlocks = 2;
  if (lowered.blocks->facts.max <= int64_t{kFewBlocks} * target.processors && !peels_tail)
    lowered.function.min_resident_blocks = kFewBlocks;
  return lowered;
}

}  // namespace kiln::column
