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

namespace kiln::tiled {
namespace {

constexpr int kChunksInLine = 8;  // at most
constexpr int kSquare = 8;
// Of a thread that fills a panel through its registers. More would hide more latency, but these
// registers come on top of the sums'.
constexpr int kChunksInFlight = 2;

// Copies of single words pay only for small panels, such as those of a statistic of each key.
constexpr int64_t kMostWordCopies = 8;

bool IsAlignedLoad(const Kernel& kernel, Expr value, int lanes) {
  if (value->op != Op::kLoad || value->lanes != lanes) return false;
  const Expr base = lanes > 1 ? ContiguousBase(value[1]) : value[1];
  return base && base->facts.MultipleOf(lanes) &&
         kernel.buffers[value->payload].alignment >= lanes * ByteSize(value->dtype);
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

Expr SharedPanel::ReadSquares(LoopBuilder& builder, Role terms, Expr own, Expr term) const {
  const Expr line = Mod(builder.thread(), kSquare);
  const bool along = inner.role == terms;
  return builder.Read(along ? Read::Kind::kSquares : Read::Kind::kTransposedSquares, buffer,
                      along ? Offset(own + line, term, kSquare) : Offset(term + line, own, kSquare),
                      builder.pool().Bool(true));
}

LocalMatrix SharedPanel::Matrix(Role terms, Expr own) const {
  const bool transposed = inner.role != terms;
  const Expr zero = own->pool->Index(0);
  // The hardware swizzles, so this is the address as if nothing were.
  const Expr start =
      transposed ? Offset(zero, own, 1) : Offset(zero, zero, 1) + (own * LineElements());
  return {buffer, start, LineElements(), outer.size, transposed};
}

Store SharedPanel::StoreOfPiece(const AxisBinding& in_batch, Expr piece, int lanes) const {
  const int in_line = LineElements() / lanes;
  const Expr line = FloorDiv(piece, in_line);
  const Expr at_outer = Mod(line, outer.size);
  const Expr at_inner = ((FloorDiv(line, outer.size) * in_line) + Mod(piece, in_line)) * lanes;
  return {buffer, Offset(at_outer, at_inner, lanes), ValueAt(in_batch, at_outer, at_inner, lanes),
          Less(piece, Elements() / lanes)};
}

void SharedPanel::Fill(LoopBuilder& builder, const Kernel& kernel, const Target& target,
                       const AxisBinding& in_batch, int threads) const {
  const auto turns_for = [&](int lanes) { return ((Elements() / lanes) + threads - 1) / threads; };
  const auto copy = [&](int lanes) {
    std::vector<Store> stores;
    for (int64_t turn = 0; turn < turns_for(lanes); ++turn) {
      Store& store =
          stores.emplace_back(StoreOfPiece(in_batch, builder.thread() + (turn * threads), lanes));
      // Only the end of the axis may cut a copy short.
      store.asynchronous = IsAlignedLoad(kernel, store.value, lanes) &&
                           (store.value[0]->lanes == 1 || !DependsOn(value[0], inner.axis));
      if (!store.asynchronous && store.value->op != Op::kConstant) return false;
    }
    for (const Store& store : stores) builder.Add(store);
    return true;
  };
  if (CopiesAsynchronously(target) && value->op == Op::kLoad) {
    const int word = std::max(4 / ByteSize(value->dtype), 1);
    if (copy(ChunkElements()) || (turns_for(word) <= kMostWordCopies && copy(word))) return;
  }

  const int64_t turns = turns_for(ChunkElements());
  const int64_t together = std::gcd(turns, kChunksInFlight);
  builder.For(builder.pool().Index(turns / together), [&](Expr turn) {
    std::vector<Store> stores;
    for (int64_t own = 0; own < together; ++own) {
      const Expr piece = (((turn * together) + own) * threads) + builder.thread();
      stores.push_back(StoreOfPiece(in_batch, piece, ChunkElements()));
      for (const Expr load : WorkOf({&stores.back().value, 1}).loads) builder.Evaluate(load);
    }
    for (const Store& store : stores) builder.Add(store);
  });
}

}  // namespace kiln::tiled
