// Tells from a mask's expression whether it leaves a whole tile out, or a whole tile in. For the
// rows i0 from a to b, and the keys i1 from c to d:
//
//      i1 <= i0 and b0[i0 // 128, i1 // 128]
//
//   => any: c <= b and (not same or b0[a // 128, c // 128])
//      all: d <= a and same and b0[a // 128, c // 128]
//
// where `same` says that a // 128 == b // 128 and c // 128 == d // 128.
#pragma once

#include <span>

#include "ir/expr/expr.h"

namespace kiln::tiled {

// One side of a tile. Both ends are in range and `first` <= `last`, for memory is read at `first`.
struct TileSide {
  Expr axis;  // ignored if it is a constant, as an axis of extent 1 is
  Expr first;
  Expr last;
};

// Both may err only toward a tile that is partly masked. Of a mask that tells nothing, `any` is the
// constant true and `all` the constant false.
struct TileCover {
  Expr any;  // if false, the mask is false throughout the tile
  Expr all;  // if true, it is true throughout
};

// Axes that are no side stay in the result, for the caller to bind.
TileCover CoverOf(Expr mask, std::span<const TileSide> sides);

}  // namespace kiln::tiled
