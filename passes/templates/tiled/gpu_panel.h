// Tiles of operands in a block's shared memory.
#pragma once

#include <cstdint>

#include "ir/expr/expr.h"
#include "ir/lowered/loop.h"
#include "ir/lowered/target.h"
#include "passes/kernel/kernel.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"

namespace kiln::tiled {

enum class Role : uint8_t { kNone, kRow, kKey, kChannel, kDepth };

// The positions that a panel holds along one axis. Those from `extent` on hold zeros.
struct PanelSide {
  Role role;
  Expr axis;
  Expr extent;
  int size;
  Expr first;
};

// It is laid out as LocalMatrix says, whatever its type. Reading one element of each of eight lines
// then meets no conflict of banks.
struct SharedPanel {
  enum class Filled : uint8_t {
    kNever,  // it takes no memory, and whoever reads it evaluates its value
    kOnce,
    kEachStep,
    kWhereMasked,  // at the steps that evaluate the mask
    kByWarps,      // with weights, each warp its own rows
  };

  Expr value;
  PanelSide outer;
  PanelSide inner;  // runs along the lines
  Filled filled;
  int buffer = -1;
  Expr stage;  // the one in use, if it is filled anew for each step

  bool Steps() const { return filled == Filled::kEachStep || filled == Filled::kWhereMasked; }
  int64_t Elements() const { return int64_t{outer.size} * inner.size; }
  // Of 16 bytes, and of a line.
  int ChunkElements() const { return 16 / ByteSize(value->dtype); }
  int LineElements() const;

  // The same with another first position for the side that has `role`, if one does.
  SharedPanel From(Role role, Expr first) const;

  // Positions count from the panel's first. A vector along `inner` must lie within 16 bytes.
  Expr Offset(Expr at_outer, Expr at_inner, int lanes) const;
  Expr Read(LoopBuilder& builder, const AxisBinding& in_batch, Expr at_outer, Expr at_inner,
            int lanes) const;
  // A warp reads four squares, each eight of its threads naming one: 8 positions from `own` on, and
  // 8 from `term` on along the side that has the role `terms`. Thread 4 * g + t gets the terms 2 *
  // t and 2 * t + 1 of each, at position g.
  Expr ReadSquares(LoopBuilder& builder, Role terms, Expr own, Expr term) const;
  // From the position `own` on, for a group's product.
  LocalMatrix Matrix(Role terms, Expr own) const;

  // By all `threads` of the block. It is full after an Await, if the target has those, and a
  // barrier.
  void Fill(LoopBuilder& builder, const Kernel& kernel, const Target& target,
            const AxisBinding& in_batch, int threads) const;

 private:
  // Of the vector with this number, in the order of shared memory.
  Store StoreOfPiece(const AxisBinding& in_batch, Expr piece, int lanes) const;
  Expr ValueAt(const AxisBinding& in_batch, Expr at_outer, Expr at_inner, int lanes) const;
};

inline bool CopiesAsynchronously(const Target& target) {
  return target.kind == DeviceKind::kCuda && target.generation >= 80;
}

}  // namespace kiln::tiled
