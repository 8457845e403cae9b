// Accesses that move as whole vectors, whose lanes are then sorted in registers. Interleaved ones
// each skip elements, but together leave none out: the red, green and blue of packed pixels.
#pragma once

#include <span>
#include <vector>

#include "ir/expr/expr.h"

namespace kiln {

// The most accesses in a set. Sorting costs a shuffle for each pair of them, at worst.
inline constexpr int kMaxInterleaved = 16;

struct VectorAccess {
  int buffer;
  Expr offset;
  Expr guard;
  bool stores;
};

struct InterleavedSet {
  std::vector<size_t> members;  // places among the accesses, by rising address
  Expr base;                    // the offset of the first element, with one lane
};

std::vector<InterleavedSet> FindInterleaved(std::span<const VectorAccess> accesses);

// A load that has most of the lanes of another, as neighbouring taps of a window do.
struct ShiftedLoad {
  size_t load;  // places among the accesses
  size_t source;
  int distance;  // in lanes, from the source on
};

// A GPU loads an unaligned vector one element at a time, unless it can shift one that `is_whole`.
std::vector<ShiftedLoad> FindShifted(std::span<const VectorAccess> accesses,
                                     const std::vector<bool>& is_whole);

// The value of `load`, from that of its source and a few single loads.
Expr Shifted(const VectorAccess& load, Expr source, int distance);

// The consecutive vectors that hold lane 0 of each of `vectors`, then lane 1 of each, and so on.
std::vector<Expr> Interleave(std::span<const Expr> vectors, int lanes);
// The inverse.
std::vector<Expr> Deinterleave(std::span<const Expr> vectors, int lanes);

}  // namespace kiln
