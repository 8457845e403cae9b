// Reads a kernel as sums, over the keys, of weight(row, key) * value(key, channel):
//
//   kernel [8, 512, 64] over [512, 64] {
//     per row b3[...] = attend(dot(b0[i0, i1, i4], b1[i0, i3, i4]), b2[i0, i3, i2], i3 <= i1)[0]
//   }
//
// has the batch i0, the row i1, the channel i2, the key i3 and the depth i4. A weight may hold dot
// products of query(row, depth) and key(key, depth), and may pass through a softmax. A matrix
// product is the case with no dot, no mask and no softmax.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/shape.h"
#include "passes/kernel/kernel.h"
#include "passes/lower/binding.h"

namespace kiln::tiled {

struct DotProduct {
  Expr node;    // as it stands in the weights
  Expr query;   // the same for all keys
  Expr key;     // the same for all rows
  Expr depth;   // the axis, or the constant 0
  Expr depths;  // its extent
};

struct WeightedSum {
  Expr weight;  // or the score; the same for all channels
  Expr value;   // the same for all rows
};

struct Form {
  bool attends = false;      // if not, it is a matrix product
  bool has_softmax = false;  // it then has one sum
  Accuracy accuracy = Accuracy::kExact;
  std::vector<DotProduct> dots;
  std::vector<WeightedSum> sums;
  Expr mask;  // of all sums

  // An axis of one position is the constant 0, and so is one that the kernel lacks.
  Indices batch;  // the other kept axes. Keys and values may be the same along some.
  Expr row;       // the longest kept axis along which they are the same
  Expr channel;   // the last kept axis
  Expr key;

  // Their extents.
  Expr batches;
  Expr rows;
  Expr channels;
  Expr keys;

  DType dtype() const { return sums[0].weight->dtype; }
  // The weight, or the score, that a masked key counts as.
  Expr Masked() const;

  // Makes `results` the values of the kernel's reductions: one for each sum, which under a softmax
  // is the mean, followed by the maximum and the total.
  void BindResults(std::span<const Expr> results, AxisBinding& binding) const;
  std::vector<std::pair<Expr, size_t>> reductions;  // each with its place among those results
};

std::optional<Form> FormOf(const Kernel& kernel);

}  // namespace kiln::tiled
