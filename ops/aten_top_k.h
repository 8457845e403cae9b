// The first k of each row, with ties in the order that ATen's kernels for NVIDIA GPUs give them.
#pragma once

#include <cstdint>

#include "ops/builder.h"
#include "ops/sort.h"

namespace kiln {

// The work for each result grows with the square of k.
inline constexpr int kMostAtenTopK = 16;

// Along the last axis of `x`, whose type is float32 or a 16-bit float and whose length is fixed.
absl::StatusOr<Sorted> AtenTopK(FunctionBuilder& builder, TensorId x, int k, bool largest,
                                bool sorted);

}  // namespace kiln
