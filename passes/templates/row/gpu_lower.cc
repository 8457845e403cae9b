// Lowers the row template on a GPU.
#include "ir/expr/build.h"
#include "passes/kernel/vectorize.h"
#include "passes/lower/accesses.h"
#include "passes/lower/prefetch.h"
#include "passes/templates/row/gpu.h"

namespace kiln::row {

GpuEmitter::GpuEmitter(const Kernel& kernel, const Gpu& schedule, const Target& target, Expr blocks)
    : kernel_(kernel),
      schedule_(schedule),
      pool_(*kernel.pool),
      // Between blocks, each exchange is slow enough to pay for the arithmetic of a single loop.
      sequence_(DistributeLoops(kernel, schedule.resident && schedule.cluster == 1
                                            ? Rereading::kCheap
                                            : Rereading::kCostly)),
      // No block is larger, though the facts of a product of run-time values cannot show it.
      builder_(kernel, blocks,
               Min(schedule.threads_per_row * schedule.rows_per_block, kLargeBlock)),
      warp_(target.warp_lanes),
      lanes_(schedule.vector),
      lane_(pool_.Lane(schedule.vector)) {}

Expr GpuEmitter::Team() const {
  return (FloorDiv(builder_.block(), schedule_.cluster) * schedule_.rows_per_block) +
         FloorDiv(builder_.thread(), schedule_.threads_per_row);
}

Expr GpuEmitter::RankInTeam() const {
  const Expr threads = schedule_.threads_per_row;
  return (Mod(builder_.block(), schedule_.cluster) * threads) + Mod(builder_.thread(), threads);
}

std::vector<Chunk> GpuEmitter::ChunksOf(Expr step, Expr head, Expr vectors) const {
  std::vector<Chunk> chunks;
  for (int u = 0; u < schedule_.unroll; ++u) {
    const Expr vector = (((step * schedule_.unroll) + u) * TeamSize()) + RankInTeam();
    chunks.push_back({head + (vector * lanes_) + lane_, Less(vector, vectors)});
  }
  return chunks;
}

AxisBinding GpuEmitter::EmitRow(Expr number) {
  AxisBinding row =
      AxisBinding(pool_).WithFlat(kernel_.KeptAxes(), number, Less(number, kernel_.Rows()));
  const Expr length = row(Product(pool_, kernel_.RealReduced()));
  const Expr head = schedule_.peel ? row(UnalignedHead(kernel_, lanes_)) : pool_.Index(0);
  const Expr vectors = FloorDiv(Max(length - head, 0), lanes_);
  const Expr end =
      Select(Less(RankInTeam(), head), RankInTeam(), RankInTeam() + (vectors * lanes_));
  const Chunk ends{end, Less(end, length)};

  for (const InnerLoop& loop : sequence_.loops) {
    HoistInvariants(builder_, row, loop.Roots(), kernel_.ReducedAxes());
    States own;
    if (schedule_.resident) {
      std::vector<Chunk> chunks = ChunksOf(pool_.Index(0), head, vectors);
      if (schedule_.peel) chunks.push_back(ends);
      own = FoldLanes(loop, EmitChunks(builder_, kernel_, loop, row, chunks), schedule_.unroll,
                      lanes_);
      if (&loop == sequence_.loops.data()) PrefetchRow(number + schedule_.rows_ahead);
    } else {
      own = schedule_.peel ? CombineStates(loop, EmitChunks(builder_, kernel_, loop, row, {ends}))
                           : Identities(loop);
      const Expr steps =
          CeilDiv(FloorDiv(kernel_.RowLength(), lanes_), TeamSize() * schedule_.unroll);
      own = builder_.For(steps, own, 1, [&](Expr step, const States& carried) {
        std::vector<States> states =
            EmitChunks(builder_, kernel_, loop, row, ChunksOf(step, head, vectors));
        states.push_back(carried);
        return FoldLanes(loop, states, schedule_.unroll, lanes_);
      });
    }
    BindResults(loop, AcrossTeam(loop, own), row);
  }
  EmitRowOutputs(builder_, sequence_, row, Equal(RankInTeam(), 0));
  return row;
}

void GpuEmitter::PrefetchRow(Expr number) {
  if (schedule_.rows_ahead == 0) return;
  const AxisBinding row =
      AxisBinding(pool_).WithFlat(kernel_.KeptAxes(), number, Less(number, kernel_.Rows()));
  const Expr zero = pool_.Index(0);
  std::vector<AxisBinding> bindings;
  for (const Chunk& chunk : ChunksOf(zero, zero, FloorDiv(kernel_.RowLength(), lanes_)))
    bindings.push_back(row.WithFlat(kernel_.ReducedAxes(), chunk.position, chunk.mask));
  Prefetcher(kernel_, builder_).At(bindings);
}

States GpuEmitter::AcrossTeam(const InnerLoop& loop, const States& own) {
  States in_block =
      CombineStates(loop, {&own, 1}, [&](Reducer plain, std::span<const Expr> values) {
        return ReduceInBlock(builder_, warp_, plain, values[0], schedule_.threads_per_row);
      });
  if (schedule_.cluster == 1 || in_block.empty()) return in_block;
  const States of_a_block = GatherFromCluster(builder_, schedule_.cluster, in_block);
  return CombineStates(loop, {&of_a_block, 1}, [&](Reducer plain, std::span<const Expr> values) {
    return ReduceInWarp(builder_, warp_, plain, values[0], pool_.Index(schedule_.cluster));
  });
}

Lowered GpuEmitter::Finish() && {
  // No block may leave while another can still read its shared memory.
  if (schedule_.cluster > 1) builder_.Barrier(/*cluster=*/true);
  Lowered lowered = std::move(builder_).Finish();
  lowered.function.cluster = schedule_.cluster;
  return lowered;
}

Lowered Gpu::Lower(const Kernel& kernel, const Target& target) const {
  GpuEmitter emitter(kernel, *this, target, CeilDiv(kernel.Rows(), rows_per_block) * cluster);
  emitter.EmitRow(emitter.Team());
  return std::move(emitter).Finish();
}

}  // namespace kiln::row
