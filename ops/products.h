// Sums of products, written so that the passes may hand them to a library. Their operands have one
// type, and 16-bit floats are multiplied and summed in float32.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "ops/builder.h"

namespace kiln {

struct MatMulOptions {
  // Broadcast, and added before the sum is rounded to a 16-bit type.
  std::optional<TensorId> bias;
  // For float32: the factors may be rounded to TF32. For 16-bit types: so may partial sums, to
  // those.
  bool coarse = false;
  // A library is all but sure to compute it, so a kernel that compiles quickly will do in its
  // place. `coarse` implies this.
  bool for_library = false;
  // The function may require that a symbolic number of rows stay small, since its caller compiles
  // another for the calls that it refuses.
  bool specializes = false;
};

// NumPy's matmul.
absl::StatusOr<TensorId> MatMul(FunctionBuilder& builder, TensorId a, TensorId b,
                                const MatMulOptions& options = {});

// Broadcasts, multiplies, and sums over `axes`. The result has `type`.
absl::StatusOr<TensorId> SumProducts(FunctionBuilder& builder, TensorId a, TensorId b,
                                     std::span<const int64_t> axes, bool keepdims, DType type);

}  // namespace kiln
