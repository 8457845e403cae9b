// Finds attention that is written out as a product, a softmax and a product:
//
//      @s: float32[4, 1024] over [32] = reduce.sum(mul.relaxed(@q[i0, i2], @k[i1, i2]))
//      @p: float32[4, 1024] = ... the softmax of tanh(@s[i0, i1]) + @b[i1] ...
//      @y: float32[4, 64] over [1024] = reduce.sum(mul.relaxed(@p[i0, i2], @v[i2, i1]))
//
//   => @g: float32[1, 1] over [1024] = reduce.max(@b[i2])
//      @y: float32[4, 64] over [1024, 32] = attend(tanh(dot(@q[i0, i3], @k[i2, i3])) + @b[i2],
//                                                  @v[i2, i1], ... IsUnmasked(@b[i2], @g[0, 0])
//                                                  ...)[0]
//
// Probabilities that are rounded to a 16-bit type need their row's maximum and total first. One
// stage then finds those, and another computes the scores again and weighs the values. That is for
// a few queries: with many, tensor cores round the probabilities before the division.
#pragma once

#include "ir/lowered/target.h"
#include "passes/graph/graph.h"

namespace kiln {

// Views must have been inlined.
void FindAttention(Graph& graph, const Target& target);

}  // namespace kiln
