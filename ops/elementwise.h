// Functions of corresponding elements, on operands of one type. ops/promotion.h mixes types.
#pragma once

#include <cstdint>
#include <numbers>
#include <span>
#include <string_view>

#include "ops/builder.h"

namespace kiln {

// The types that a function is defined on, which also tells how NumPy converts the others.
enum class Domain : uint8_t {
  kAny,
  kCompared,  // any, with a bool result
  kNumber,    // bools are refused
  kCounted,   // numbers; bools count as int8
  kBits,      // bools and integers
  kShifted,   // integers; bools count as int8
  kFloat,     // others become the narrowest float that holds them
  kQuotient,  // floats; others become float64
  kTruth,     // bools; others are compared with zero
};

// The approximate GELU is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
inline constexpr double kGeluLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
inline constexpr double kGeluCubic = kGeluLinear * 0.044715;

struct ElementwiseFunction {
  const char* name;  // the Array API's, where it has one
  size_t arity;
  Domain domain;
  Expr (*formula)(std::span<const Expr>);
};

absl::StatusOr<const ElementwiseFunction*> ElementwiseNamed(std::string_view name);

// Operands broadcast. Scalars among them have the type of the tensors.
absl::StatusOr<TensorId> Elementwise(FunctionBuilder& builder, const ElementwiseFunction& function,
                                     std::span<const Operand> operands);

absl::StatusOr<TensorId> Where(FunctionBuilder& builder, const Operand& condition, const Operand& a,
                               const Operand& b);

// Always a new tensor. A scalar, which may be an index, gives one of rank 0.
absl::StatusOr<TensorId> AsType(FunctionBuilder& builder, const Operand& x, DType type);
absl::StatusOr<TensorId> Reinterpret(FunctionBuilder& builder, TensorId x, DType type);

// How composite operations compute a result of this type.
constexpr DType WorkingType(DType type) { return IsHalf(type) ? DType::kFloat32 : type; }
constexpr Accuracy WorkingAccuracy(DType type) {
  return IsHalf(type) ? Accuracy::kCoarse : Accuracy::kRelaxed;
}

}  // namespace kiln
