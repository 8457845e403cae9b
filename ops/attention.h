// Scaled dot-product attention.
#pragma once

#include <optional>

#include "ops/builder.h"

namespace kiln {

struct AttentionOptions {
  Expr scale;  // a uniform float
  // Broadcast to [..., heads, queries, keys]. A bool says which keys count, and a float is added to
  // the scaled scores.
  std::optional<TensorId> mask;
  bool causal = false;  // query i sees the keys up to i
};

// softmax(query @ key.T * scale + mask) @ value, for operands of [..., heads, length, size] and one
// type. Consecutive heads of the queries may share a head of the keys and values. It rounds only at
// the end, and a query with every key masked gives zeros.
absl::StatusOr<TensorId> ScaledDotProductAttention(FunctionBuilder& builder, TensorId query,
                                                   TensorId key, TensorId value,
                                                   const AttentionOptions& options);

}  // namespace kiln
