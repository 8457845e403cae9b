// Leaves out the ends of a row where a mask on the position makes each element the identity, as
// beyond the diagonal of a triangle:
//
//      for i1 in [0, 900): sum += select(i1 <= i0, b0[i0 * 900 + i1], 0)
//
//   => for i1 in [0, i0 + 1): sum += b0[i0 * 900 + i1]
#pragma once

#include <optional>

#include "ir/expr/expr.h"
#include "passes/kernel/inner_loops.h"
#include "passes/kernel/kernel.h"

namespace kiln::row {

struct TrimmedLoop {
  InnerLoop loop;
  Expr begin;  // both depend on the kept axes, and may lie outside the row or in the wrong order
  Expr end;
};

std::optional<TrimmedLoop> Trim(const Kernel& kernel, const InnerLoop& loop);

}  // namespace kiln::row
