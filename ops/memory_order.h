// How views lie in memory, given the strides of their base. A front end needs this where its
// library's meaning depends on it; the passes are free to store intermediates in another way.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ops/view.h"

namespace kiln {

// Something about a layout that may differ between calls.
struct LayoutFact {
  bool holds;  // judged by the hints
  Expr condition;
};

// Whether strides can express `view` in another shape. Where they cannot, NumPy's reshape makes a
// copy, which later writes do not reach.
LayoutFact ReshapeSharesMemory(FunctionBuilder& builder, const Indices& strides,
                               const TensorView& view, const Indices& shape);

// Whether the elements of `view` follow each other in memory.
LayoutFact IsRowMajor(FunctionBuilder& builder, const Indices& strides, const TensorView& view);

// The stride of each axis of `view` for typical sizes, to sort the axes by. It is 0 for a fixed
// extent of 1, while a symbolic extent counts as a longer one.
std::vector<int64_t> Distances(FunctionBuilder& builder, const Indices& strides,
                               const TensorView& view);

// Strides with no gaps, for the axes in `order` from the outermost in.
absl::StatusOr<Indices> DenseStrides(FunctionBuilder& builder, const Indices& shape,
                                     std::span<const int64_t> order);

}  // namespace kiln
