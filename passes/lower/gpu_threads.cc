#include "passes/lower/gpu_threads.h"

#include <bit>
#include <optional>

#include "ir/expr/build.h"
#include "passes/lower/accesses.h"

namespace kiln {
namespace {

constexpr int kMaxThreads = 1024;

// Each warp holds its own result already.
Expr ReduceAcrossWarps(LoopBuilder& builder, int warp, Reducer plain, Expr value, Expr threads) {
  ExprPool& pool = builder.pool();
  const Expr thread = builder.thread();
  const Expr warps = FloorDiv(threads, warp);
  const auto span = static_cast<int64_t>(std::bit_ceil<uint64_t>(warps->facts.max));
  const int partials = builder.AddLocal(value->dtype, kMaxThreads / warp);
  builder.Store(partials, FloorDiv(thread, warp), value, Equal(Mod(thread, warp), 0));
  builder.Barrier();
  const Expr first = FloorDiv(thread, threads) * warps;
  if (const std::optional<int64_t> count = IntegerOf(warps); count && *count <= 4) {
    std::vector<Expr> all;
    for (int64_t w = 0; w < *count; ++w)
      all.push_back(builder.Read(partials, first + w, pool.Bool(true)));
    return FoldPairwise(plain, all);
  }
  const Expr own = Mod(thread, span);
  const Expr exists = Less(own, warps);
  const Expr partial = builder.Read(partials, first + own, exists);
  return ReduceInWarp(builder, warp, plain,
                      Select(exists, partial, Identity(plain, {&value, 1})[0]), pool.Index(span));
}

}  // namespace

std::vector<States> EmitChunks(LoopBuilder& builder, const Kernel& kernel, const InnerLoop& loop,
                               const AxisBinding& row, const std::vector<Chunk>& chunks) {
  std::vector<AxisBinding> bindings;
  for (const Chunk& chunk : chunks)
    bindings.push_back(row.WithFlat(kernel.ReducedAxes(), chunk.position, chunk.mask));
  EmitAccesses(builder, loop, bindings);
  std::vector<States> elements;
  for (size_t c = 0; c < chunks.size(); ++c)
    elements.push_back(ElementsAt(loop, bindings[c], chunks[c].mask));
  return elements;
}

States FoldLanes(const InnerLoop& loop, const std::vector<States>& states, size_t vectors,
                 int lanes) {
  return CombineStates(loop, states, [&](Reducer plain, std::span<const Expr> values) {
    const Expr vector = FoldPairwise(plain, values.first(vectors));
    std::vector<Expr> scalars;
    for (int l = 0; l < lanes; ++l) scalars.push_back(ExtractLane(vector, l));
    scalars = {FoldPairwise(plain, scalars)};
    scalars.insert(scalars.end(), values.begin() + static_cast<ptrdiff_t>(vectors), values.end());
    return FoldPairwise(plain, scalars);
  });
}

Expr ReduceInWarp(LoopBuilder& builder, int warp, Reducer plain, Expr value, Expr count) {
  for (int mask = 1; mask < warp; mask *= 2) {
    // A loop of one turn or none is a branch that yields a value.
    const Expr turns = Select(Less(mask, count), IntegerLike(count, 1), IntegerLike(count, 0));
    value = builder.For(turns, {value}, 1, [&](Expr, const std::vector<Expr>& own) {
      return std::vector{FoldPairwise(plain, std::vector{own[0], Shuffle(own[0], mask)})};
    })[0];
  }
  // Here, while the whole warp is still together.
  builder.Evaluate(value);
  return value;
}

Expr ReduceInBlock(LoopBuilder& builder, int warp, Reducer plain, Expr value, Expr count) {
  value = ReduceInWarp(builder, warp, plain, value, count);
  const Expr turns = Select(Less(warp, count), IntegerLike(count, 1), IntegerLike(count, 0));
  return builder.For(turns, {value}, 1, [&](Expr, const std::vector<Expr>& own) {
    return std::vector{ReduceAcrossWarps(builder, warp, plain, own[0], count)};
  })[0];
}

std::vector<Expr> GatherFromCluster(LoopBuilder& builder, int cluster,
                                    const std::vector<Expr>& values) {
  ExprPool& pool = builder.pool();
  std::vector<int> slots;
  for (Expr value : values) {
    slots.push_back(builder.AddLocal(value->dtype, 1));
    builder.Store(slots.back(), pool.Index(0), value, Equal(builder.thread(), 0));
  }
  builder.Barrier(/*cluster=*/true);
  std::vector<Expr> theirs;
  for (int slot : slots) {
    theirs.push_back(
        builder.Read(slot, pool.Index(0), pool.Bool(true), Mod(builder.thread(), cluster)));
  }
  return theirs;
}

}  // namespace kiln
