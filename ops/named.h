// The names by which both front ends, Python's and the C++ Builder, ask for types and reductions.
#pragma once

#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "ops/builder.h"

namespace kiln {

// Any type that a tensor can hold.
absl::StatusOr<DType> ElementTypeOfName(std::string_view name);

// "sum", "prod", "min", "max", "argmin", "argmax", "mean", "var", "std" or "logsumexp".
absl::StatusOr<TensorId> ReduceByName(FunctionBuilder& builder, std::string_view name, TensorId x,
                                      std::span<const int64_t> axes, bool keepdims);

}  // namespace kiln
