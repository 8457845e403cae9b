#include "passes/templates/tiled/gpu_panel.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/lowered/loop.h"
#include "ir/lowered/target.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/kernel.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/tiled/gpu.h"

namespace kiln::tiled {
namespace {

constexpr int kChunksInLine = 8;  // at most
constexpr int kSquare = 8;
// Of a thread that fills a panel through its registers. More would hide more latency, but these
// registers come on top of the sums'.
constexpr int kChunksInFlight = 2;

bool IsWholeChunk(const Kernel& kernel, Expr value) {
  if (value->op != Op::kLoad || value[0]->lanes > 1) return false;
  const Expr base = ContiguousBase(value[1]);
  return base && base->facts.MultipleOf(value->lanes) &&
         kernel.buffers[value->payload].alignment >= 16;
}

}  // namespace

int SharedPanel::LineElements() const {
  return std::gcd(inner.size, kChunksInLine * ChunkElements());
}

SharedPanel SharedPanel::From(Role role, Expr first) const {
  SharedPanel moved = *this;
  if (outer.role == role) moved.outer.first = first;
  if (inner.role == role) moved.inner.first = first;
  return moved;
}

Expr SharedPanel::Offset(Expr at_outer, Expr at_inner, int lanes) const {
  const int line = LineElements();
  const int chunks = line / ChunkElements();
  Expr chunk = Mod(FloorDiv(at_inner, ChunkElements()), chunks);
  const Expr turn = Mod(FloorDiv(at_outer, kChunksInLine / chunks), chunks);
  if (IntegerOf(turn) != 0) {
    chunk = Cast(DType::kIndex,
                 Apply(Op::kXor, {Cast(DType::kUInt8, chunk), Cast(DType::kUInt8, turn)}));
  }
  const Expr start = (((FloorDiv(at_inner, line) * outer.size) + at_outer) * line) +
                     (chunk * ChunkElements()) + Mod(at_inner, ChunkElements());
  return (Steps() ? start + (stage * Elements()) : start) + value->pool->Lane(lanes);
}

Expr SharedPanel::ValueAt(const AxisBinding& in_batch, Expr at_outer, Expr at_inner,
                          int lanes) const {
  const Expr a = outer.first + at_outer;
  const Expr b = inner.first + at_inner + value->pool->Lane(lanes);
  const Expr has_a = Less(a, outer.extent);
  const Expr has_b = Less(b, inner.extent);
  const Expr bound = in_batch.With({outer.axis}, {a}, has_a).With({inner.axis}, {b}, has_b)(value);
  const auto guards = [&](const PanelSide& side, Expr has) {
    return IsTrue(has) || (value->op == Op::kLoad && DependsOn(value, side.axis));
  };
  if (guards(outer, has_a) && guards(inner, has_b)) return bound;
  return Select(And(has_a, has_b), bound, IntegerLike(bound, 0));
}

Expr SharedPanel::Read(LoopBuilder& builder, const AxisBinding& in_batch, Expr at_outer,
                       Expr at_inner, int lanes) const {
  if (filled == Filled::kNever) return ValueAt(in_batch, at_outer, at_inner, lanes);
  return builder.Read(buffer, Offset(at_outer, at_inner, lanes), builder.pool().Bool(true));
}

Expr SharedPanel::ReadSquares(LoopBuilder& builder, Role terms, Expr own, int term) const {
  const Expr lane = Mod(builder.thread(), Gpu::kWarp);
  const Expr always = builder.pool().Bool(true);
  if (inner.role != terms) {
    return builder.Read(Read::Kind::kTransposedSquares, buffer, Offset(lane + term, own, kSquare),
                        always);
  }
  const Expr offset =
      Offset(own + Mod(lane, kSquare), (FloorDiv(lane, kSquare) * kSquare) + term, kSquare);
  return builder.Read(Read::Kind::kSquares, buffer, offset, always);
}

LocalMatrix SharedPanel::Matrix(Role terms, Expr own) const {
  const bool transposed = inner.role != terms;
  const Expr zero = own->pool->Index(0);
  // The hardware swizzles, so this is the address as if nothing were.
  const Expr start =
      transposed ? Offset(zero, own, 1) : Offset(zero, zero, 1) + (own * LineElements());
  return {buffer, start, LineElements(), outer.size, transposed};
}

void SharedPanel::Fill(LoopBuilder& builder, const Kernel& kernel, const Target& target,
                       const AxisBinding& in_batch, int threads) const {
  const int lanes = ChunkElements();
  const int in_line = LineElements() / lanes;
  const int64_t chunks = Elements() / lanes;
  const auto store_at = [&](Expr turn) {
    const Expr chunk = (turn * threads) + builder.thread();
    const Expr line = FloorDiv(chunk, in_line);
    const Expr at_outer = Mod(line, outer.size);
    const Expr at_inner = ((FloorDiv(line, outer.size) * in_line) + Mod(chunk, in_line)) * lanes;
    return Store{buffer, Offset(at_outer, at_inner, lanes),
                 ValueAt(in_batch, at_outer, at_inner, lanes), Less(chunk, chunks)};
  };

  const int64_t turns = (chunks + threads - 1) / threads;
  std::vector<Store> stores;
  for (int64_t turn = 0; turn < turns && CopiesAsynchronously(target); ++turn) {
    Store store = store_at(builder.pool().Index(turn));
    store.asynchronous = IsWholeChunk(kernel, store.value);
    if (!store.asynchronous && store.value->op != Op::kConstant) break;
    stores.push_back(store);
  }
  if (std::ssize(stores) == turns) {
    for (const Store& store : stores) builder.Add(store);
    return;
  }
  const int64_t together = std::gcd(turns, kChunksInFlight);
  builder.For(builder.pool().Index(turns / together), [&](Expr turn) {
    stores.clear();
    for (int64_t own = 0; own < together; ++own) {
      stores.push_back(store_at((turn * together) + own));
      for (const Expr load : WorkOf({&stores.back().value, 1}).loads) builder.Evaluate(load);
    }
    for (const Store& store : stores) builder.Add(store);
  });
}

}  // namespace kiln::tiled
