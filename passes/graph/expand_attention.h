// Writes attention as plain reductions, where no template would run it. Its scores are then stored:
//
//      @y: float32[4, 64] over [1024, 32] = attend(dot(@q[i0, i3], @k[i2, i3]), @v[i2, i1],
//      true)[0]
//
//   => @3: float32[4, 1, 1024] over [32] = reduce.sum(mul.relaxed(@q[i0, i3], @k[i2, i3]))
//      @4: float32[4, 1] over [1024] = reduce.max(@3[i0, 0, i2])
//      @5: float32[4, 1, 1024] = exp(@3[i0, 0, i2] - @4[i0, 0])
//      @6: float32[4, 1] over [1024] = reduce.sum(@5[i0, 0, i2])
//      @y: float32[4, 64] over [1024] = reduce.sum(mul.relaxed(@5[i0, 0, i2], @v[i2, i1])) / @6[i0,
//      0]
#pragma once

#include <span>

#include "ir/lowered/target.h"
#include "ir/module/module.h"

namespace kiln {

// Whether a template takes a kernel that stores these values, which attend. One that takes several
// also takes each alone, and inlining keeps it true.
bool SuitsAttentionTemplate(const Indices& kept, const Indices& reduced,
                            std::span<const Expr> values, const Target& target);

// With more queries than this, attention that is written out gains by running in tiles.
inline constexpr int kMostFewQueries = 64;

// Whether the GPU's template for a few queries can, in passes/templates/attention/.
bool SuitsFewQueries(const Indices& kept, const Indices& reduced, std::span<const Expr> values);

void ExpandAttention(Function& function, const Target& target);

}  // namespace kiln
