// Reads the parts of a matrix product out of an expression.
#pragma once

#include <optional>

#include "passes/graph/graph.h"

namespace kiln {

Expr Uncast(Expr value);

// The one reduction in `value`, if it is a sum of products that may be fused.
Expr SumOfProductsIn(Expr value);

// If `compute` is a product of few rows, the axes of those, as in ExprNode::axes. Its kernel reads
// the other factor once for all of them.
uint32_t FewRowsOf(const ComputeNode& compute);

// What is added to `sum`, if `value` is only that addition.
Expr BiasIn(Expr value, Expr sum);

// Where a load finds its elements: `offset` plus each axis times its stride.
struct StridedAccess {
  TensorId tensor;
  Expr offset;
  Indices strides;
};

// With the strides that the tensor is declared to have, or else with those of each call.
std::optional<StridedAccess> AccessOf(const Graph& graph, Expr load, const Indices& axes,
                                      bool as_declared);

}  // namespace kiln
