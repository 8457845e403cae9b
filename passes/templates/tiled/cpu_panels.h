// Matrices in a CPU task's local memory: how they are filled, and multiplied in registers.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"

namespace kiln::tiled {

// Consecutive positions of an axis.
struct Stretch {
  Expr axis;
  Expr first;
  Expr count;
};

// A matrix that is cut into strips of `width` columns, each of which lies in one piece.
struct Panel {
  int buffer;
  int64_t lines;
  int64_t width;

  Expr At(Expr line, Expr column) const;
};

// Squares of this side are transposed in registers, and a panel has room for whole ones. Larger
// ones run no faster, and take LLVM longer.
inline constexpr int kCpuSquare = 4;

// Whether `value` loads more along `axis` in the order of memory than along `other`.
bool RunsAlong(Expr value, Expr axis, Expr other);

// Computes `value` into `panel`, in vectors of `lanes`, which divide its width. If its loads run
// along the lines, it is computed that way and transposed in registers.
void FillPanel(LoopBuilder& builder, const Panel& panel, Expr value, const AxisBinding& binding,
               const Stretch& lines, const Stretch& columns, int lanes);

// Asks for part number `part` of `parts` of the memory that `load` reads in a block, which starts
// at the first positions of `a` and `b` and may reach past their axes.
void PrefetchPart(LoopBuilder& builder, Expr load, const AxisBinding& binding, Stretch a, Stretch b,
                  Expr part, int64_t parts);

// For each of `items`, the sum over `terms` of scalar(item, term) * vector(term).
struct PanelProduct {
  DType dtype;
  int lanes;
  Expr items;
  Expr terms;
  absl::FunctionRef<Expr(Expr item, Expr term)> scalar;
  absl::FunctionRef<Expr(Expr term)> vector;
  absl::FunctionRef<void(Expr item, Expr sum)> finish;
  absl::FunctionRef<void(Expr number)> before_tile;  // of those that are not short
};

// Takes `tile` items at a time, and ends with a tile of `last_tile` if that is enough. The last
// tile may reach past the items.
void MultiplyPanels(LoopBuilder& builder, const PanelProduct& product, int tile, int last_tile);

}  // namespace kiln::tiled
