// NumPy 2's rules for operands of different types. bfloat16 follows float16, and the two together
// give float32.
//
// A scalar operand is weak, as Python's numbers are: it tells only its kind (bool, integer or
// float), and takes the type of the tensors where their kind is at least its own.
#pragma once

#include <span>

#include "ops/builder.h"
#include "ops/elementwise.h"

namespace kiln {

// A float8 has no common type with another: PyTorch refuses them, and NumPy's do not always hold
// it.
absl::StatusOr<DType> PromoteTypes(DType a, DType b);
absl::StatusOr<DType> CommonType(const FunctionBuilder& builder, std::span<const Operand> operands);

// The narrowest float that NumPy converts this type to.
DType FloatTypeFor(DType type);

// `operand` as `type`. An integer scalar must fit an integer type.
absl::StatusOr<Operand> Convert(FunctionBuilder& builder, const char* operation,
                                const Operand& operand, DType type);

absl::StatusOr<TensorId> PromotedElementwise(FunctionBuilder& builder,
                                             const ElementwiseFunction& function,
                                             std::span<const Operand> operands);

// Whether a status from this file says that an integer scalar did not fit.
bool IsOverflow(const absl::Status& status);

}  // namespace kiln
