// Reads a kernel as a product of a few rows of activations with many columns of weights:
//
//   kernel [4, 512] over [256] {
//     per row b3[i0 * 512 + i1] = reduce.sum(mul.relaxed(b0[i0 * 256 + i2],
//                                                        cast<float32>(b1[i1 * 256 + i2]) *
//                                                        b2[i1]))
//   }
//
// has the rows i0 and the columns i1. Either factor may be any expression.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/expr/shape.h"
#include "passes/kernel/inner_loops.h"
#include "passes/kernel/kernel.h"

namespace kiln::product {

struct Pair {
  Expr activation;  // the same for all columns
  Expr weight;      // the same for all rows
};

struct Contraction {
  LoopSequence sequence;  // one loop, which only sums
  // The reductions that the activations need first, as a norm does. There is then only one row.
  std::optional<InnerLoop> statistics;
  // What each of its sums adds at one position of the reduced axes. Packed weights give several.
  std::vector<std::vector<Pair>> sums;
  Indices batch;  // the kept axes, in three parts
  Indices rows;
  Indices columns;

  // These list each once.
  std::vector<Expr> Activations() const;
  std::vector<Expr> Weights() const;
  // The loads of weights that run through memory `along` this axis, unlike those of scales or
  // tables.
  std::vector<Expr> MainLoads(Expr along) const;
};

// Nothing unless the kernel is sums of products that may be fused, all of one type, and functions
// of those. The weights are the side with more results; a symbolic count passes for a few.
std::optional<Contraction> ContractionOf(const Kernel& kernel, int64_t few_rows);

}  // namespace kiln::product
