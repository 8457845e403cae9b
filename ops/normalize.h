// Softmax and the norms: composites that work in at least float32, with the freedom of formula that
// docs/numerics.md gives them. Values that a whole row shares have stages of their own.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "ops/builder.h"

namespace kiln {

absl::StatusOr<TensorId> Softmax(FunctionBuilder& builder, TensorId x,
                                 std::span<const int64_t> axes);
absl::StatusOr<TensorId> LogSoftmax(FunctionBuilder& builder, TensorId x,
                                    std::span<const int64_t> axes);
absl::StatusOr<TensorId> LogSumExp(FunctionBuilder& builder, TensorId x,
                                   std::span<const int64_t> axes, bool keepdims);

// What those take from each row in one pass, in the working type and with the axis kept: its
// greatest element, and the sum of exp(x - max). An infinite maximum is not subtracted.
absl::StatusOr<std::pair<TensorId, TensorId>> SoftmaxStatistics(FunctionBuilder& builder,
                                                                TensorId x, int64_t axis);

struct NormOptions {
  DType type;  // of the output
  Expr epsilon;
  // Of any types. They broadcast to the shape of x; in GroupNorm they have one value a channel.
  std::optional<TensorId> weight;
  std::optional<TensorId> bias;
};

struct Norm {
  TensorId output;
  // In the working type, with extent 1 along the normalised axes.
  std::optional<TensorId> mean;
  TensorId reciprocal_deviation;
};

// The output that goes with the statistics of `norm`.
absl::StatusOr<TensorId> ScaleAndShift(FunctionBuilder& builder, const char* operation, TensorId x,
                                       const Norm& norm, const NormOptions& options);

absl::StatusOr<Norm> LayerNorm(FunctionBuilder& builder, TensorId x, std::span<const int64_t> axes,
                               const NormOptions& options);
absl::StatusOr<Norm> RmsNorm(FunctionBuilder& builder, TensorId x, std::span<const int64_t> axes,
                             const NormOptions& options);
// x has shape (batch, channels, ...), and the statistics (batch, groups, 1, ...).
absl::StatusOr<Norm> GroupNorm(FunctionBuilder& builder, TensorId x, Expr groups,
                               const NormOptions& options);

}  // namespace kiln
