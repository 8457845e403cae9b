// Multiplies a warp's bands of rows with a panel, on any of the units.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/tiled/gpu.h"
#include "passes/templates/tiled/gpu_panel.h"

namespace kiln::tiled {

// A thread's share of a band. For every eight columns it has two of its upper row, and then the
// same two of its lower one.
using Fragment = std::vector<Expr>;

// The vector of these scalars.
inline Expr Joined(const std::vector<Expr>& scalars) {
  const auto count = static_cast<int>(scalars.size());
  return TransposeLanes(scalars, count, count, 0);
}

// Where a thread's elements lie in the block's tile.
struct ThreadPlace {
  ThreadPlace(Expr thread, const Gpu& schedule);

  // Each four warps have 64 consecutive rows of a band, as a group's product needs.
  Expr FirstRow(int band) const { return (warp + (int64_t{band} * warps)) * Gpu::kBand; }
  Expr Row(int band, int half) const { return FirstRow(band) + quad + (int64_t{8} * half); }
  // Of an element of a fragment.
  Expr Column(int element) const { return (in_quad * 2) + ((element / 4 * 8) + (element % 2)); }
  static int HalfOf(int element) { return element / 2 % 2; }

  int warps;
  int bands;
  Expr warp;
  Expr quad;
  Expr in_quad;
  Expr square;  // the one that it names when its warp reads four
};

struct TileMultiplication {
  Unit unit;
  DType dtype;  // of the sums
  // The rows: a panel, or else for tensor cores a fragment for each band.
  const SharedPanel* left = nullptr;
  std::span<const Fragment> fragments;
  const SharedPanel* right;
  Expr first_column;  // in that panel
  int columns;
  Role terms;
  std::span<const Fragment> sums;  // to add to, if any
};

class TileMultiplier {
 public:
  TileMultiplier(LoopBuilder& builder, const AxisBinding& in_batch, const ThreadPlace& place)
      : builder_(builder), in_batch_(in_batch), place_(place) {}

  // The results may be used only after an Await().
  std::vector<Fragment> Start(const TileMultiplication& product);
  void Await();

 private:
  std::vector<Fragment> ByThreads(const TileMultiplication& product, std::vector<Fragment> sums);
  std::vector<Fragment> ByWarps(const TileMultiplication& product, std::vector<Fragment> sums);
  // The thread's 8 of the 32 terms from `term` on, in its upper and its lower row of a band.
  std::array<Expr, 2> RowsForWarp(const TileMultiplication& product, int band, int term);
  Fragment ByGroup(const TileMultiplication& product, int band);
  // For each of `count` positions from `own` on, `lanes` terms from `term` on.
  std::vector<std::vector<Expr>> ReadTerms(const TileMultiplication& product,
                                           const SharedPanel& panel, Expr own, int count, Expr term,
                                           int lanes);

  LoopBuilder& builder_;
  const AxisBinding& in_batch_;
  const ThreadPlace& place_;
  bool is_busy_ = false;
};

}  // namespace kiln::tiled
