#include "ops/elementwise.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>
#include <string>

#include "ir/expr/build.h"
#include "ir/expr/status.h"
#include "ops/broadcast.h"

namespace kiln {
namespace {

using Elements = std::span<const Expr>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <Op kOp>
Expr Plain(Elements x) {
  return Apply(kOp, x);
}

template <Op kOp>
Expr Swapped(Elements x) {
  return Apply(kOp, {x[1], x[0]});
}

template <Op kOnNumbers, Op kOnBools>
Expr Arithmetic(Elements x) {
  return Apply(x[0]->dtype == DType::kBool ? kOnBools : kOnNumbers, x);
}

template <Op kOp>
Expr Rounding(Elements x) {
  return IsFloat(x[0]->dtype) ? Apply(kOp, x) : x[0];
}

Expr Widened(Expr x) { return Cast(WorkingType(x->dtype), x); }

Expr Identity(Elements x) { return x[0]; }
Expr Square(Elements x) { return x[0] * x[0]; }
Expr Relu(Elements x) { return Max(x[0], 0); }
Expr Absolute(Elements x) { return x[0]->dtype == DType::kBool ? x[0] : Abs(x[0]); }

Expr Reciprocal(Elements x) {
  if (IsFloat(x[0]->dtype)) return Apply(Op::kReciprocal, x);
  return Apply(Op::kTruncDiv, {IntegerLike(x[0], 1), x[0]});
}

Expr Sign(Elements x) {
  const DType type = x[0]->dtype;
  const Expr sign = Cast(type, Less(0, x[0])) - Cast(type, Less(x[0], 0));
  return IsFloat(type) ? Select(Equal(x[0], x[0]), sign, x[0]) : sign;
}

Expr SignBit(Elements x) {
  const DType type = x[0]->dtype;
  if (!IsFloat(type)) return Less(x[0], 0);
  if (IsHalf(type)) return Less(Bitcast(DType::kInt16, x[0]), 0);
  return Less(Bitcast(type == DType::kFloat32 ? DType::kInt32 : DType::kInt64, x[0]), 0);
}

Expr IsNan(Elements x) {
  return IsFloat(x[0]->dtype) ? NotEqual(x[0], x[0]) : x[0]->pool->Bool(false);
}

Expr IsInf(Elements x) {
  if (!IsFloat(x[0]->dtype)) return x[0]->pool->Bool(false);
  return Equal(Abs(x[0]), ConstantLike(x[0], kInfinity));
}

Expr IsFinite(Elements x) {
  if (!IsFloat(x[0]->dtype)) return x[0]->pool->Bool(true);
  return Less(Abs(x[0]), ConstantLike(x[0], kInfinity));
}

template <Op kOp>
Expr IgnoringNan(Elements x) {
  return Select(IsNan(x.first(1)), x[1], Select(IsNan(x.last(1)), x[0], Apply(kOp, x)));
}

// Small constant exponents need no logarithm. As in NumPy, 0.5 is the square root even at -inf.
Expr Power(Elements x) {
  const DType type = x[0]->dtype;
  if (x[1]->op != Op::kConstant) return Apply(Op::kPow, x);
  const double exponent = FloatOf(x[1]).value_or(static_cast<double>(x[1]->payload));
  const Expr wide = Widened(x[0]);
  if (exponent == 0) return IntegerLike(x[0], 1);
  if (exponent == 1) return x[0];
  if (exponent == 2) return x[0] * x[0];
  if (exponent == 3) return Cast(type, wide * wide * wide);
  if (exponent == 4) return Cast(type, (wide * wide) * (wide * wide));
  if (exponent == 0.5) return Apply(Op::kSqrt, {x[0]});
  if (exponent == -1 && IsFloat(type)) return Apply(Op::kReciprocal, {x[0]});
  if (exponent == -0.5) {
    const Expr has_no_sign = Or(Equal(x[0], 0), IsInf(x.first(1)));
    return Apply(Op::kRsqrt, {Select(has_no_sign, Abs(x[0]), x[0])});
  }
  return Apply(Op::kPow, x);
}

Expr LogAddExp(Elements x) {
  const Expr a = Widened(x[0]);
  const Expr b = Widened(x[1]);
  // Equal infinities would give NaN as their difference.
  const Expr excess = Select(Equal(a, b), ConstantLike(a, std::numbers::ln2),
                             Apply(Op::kLog1p, {Apply(Op::kExp, {-Abs(a - b)})}));
  return Cast(x[0]->dtype, Max(a, b) + excess);
}

Expr Sigmoid(Elements x) {
  const DType type = x[0]->dtype;
  return Cast(type, Apply(Op::kSigmoid, {Widened(x[0])}, WorkingAccuracy(type)));
}

template <Op kGate>
Expr Gated(Elements x) {
  const Accuracy accuracy = WorkingAccuracy(x[0]->dtype);
  const Expr wide = Widened(x[0]);
  return Cast(x[0]->dtype, wide * Apply(kGate, {wide}, accuracy));
}

// A quotient rounds once less than a product with the sigmoid, which only 16-bit results can spare.
Expr Silu(Elements x) {
  if (IsHalf(x[0]->dtype)) return Gated<Op::kSigmoid>(x);
  return x[0] / (Apply(Op::kExp, {-x[0]}, Accuracy::kRelaxed) + 1);
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
Expr GeluTanh(Elements x) {
  const Accuracy accuracy = WorkingAccuracy(x[0]->dtype);
  const Expr wide = Widened(x[0]);
  const Expr slope = Apply(
      Op::kFma, {wide * wide, ConstantLike(wide, kGeluCubic), ConstantLike(wide, kGeluLinear)},
      accuracy);
  return Cast(x[0]->dtype, wide * Apply(Op::kSigmoid, {wide * slope}, accuracy));
}

// Widened, since the 16-bit form gives up on the far tail.
Expr NormalCdf(Elements x) { return Cast(x[0]->dtype, Apply(Op::kNormalCdf, {Widened(x[0])})); }

Expr LogNormalCdf(Elements x) {
  const Expr wide = Widened(x[0]);
  const Expr half = ConstantLike(wide, 0.5);
  const Expr a = Abs(wide * ConstantLike(wide, std::numbers::sqrt2 / 2));
  // The lower tail underflows long before its logarithm is large.
  const Expr lower = Apply(Op::kLog, {Apply(Op::kErfcx, {a}) * half}) - wide * half * wide;
  const Expr upper = Apply(Op::kLog1p, {-(Apply(Op::kErfc, {a}) * half)});
  return Cast(x[0]->dtype, Select(Less(wide, 0), lower, upper));
}

// As in NumPy, SciPy and PyTorch, it overflows with the exponential, and is NaN at infinity.
template <Op kScaled>
Expr ModifiedBessel(Elements x) {
  const Expr wide = Widened(x[0]);
  return Cast(x[0]->dtype, Apply(kScaled, {wide}) * Apply(Op::kExp, {Abs(wide)}));
}

using enum Domain;

constexpr auto kFunctions = std::to_array<ElementwiseFunction>({
    {"abs", 1, kAny, Absolute},
    {"acos", 1, kFloat, Plain<Op::kAcos>},
    {"acosh", 1, kFloat, Plain<Op::kAcosh>},
    {"add", 2, kAny, Arithmetic<Op::kAdd, Op::kOr>},
    {"asin", 1, kFloat, Plain<Op::kAsin>},
    {"asinh", 1, kFloat, Plain<Op::kAsinh>},
    {"atan", 1, kFloat, Plain<Op::kAtan>},
    {"atan2", 2, kFloat, Plain<Op::kAtan2>},
    {"atanh", 1, kFloat, Plain<Op::kAtanh>},
    {"bitwise_and", 2, kBits, Plain<Op::kAnd>},
    {"bitwise_invert", 1, kBits, Plain<Op::kNot>},
    {"bitwise_left_shift", 2, kShifted, Plain<Op::kShiftLeft>},
    {"bitwise_or", 2, kBits, Plain<Op::kOr>},
    {"bitwise_right_shift", 2, kShifted, Plain<Op::kShiftRight>},
    {"bitwise_xor", 2, kBits, Plain<Op::kXor>},
    {"ceil", 1, kAny, Rounding<Op::kCeil>},
    {"conj", 1, kAny, Identity},
    {"copysign", 2, kFloat, Plain<Op::kCopySign>},
    {"cos", 1, kFloat, Plain<Op::kCos>},
    {"cosh", 1, kFloat, Plain<Op::kCosh>},
    {"digamma", 1, kFloat, Plain<Op::kDigamma>},
    {"divide", 2, kQuotient, Plain<Op::kDiv>},
    {"equal", 2, kCompared, Plain<Op::kEqual>},
    {"erf", 1, kFloat, Plain<Op::kErf>},
    {"erfc", 1, kFloat, Plain<Op::kErfc>},
    {"erfcx", 1, kFloat, Plain<Op::kErfcx>},
    {"erfinv", 1, kFloat, Plain<Op::kErfinv>},
    {"exp", 1, kFloat, Plain<Op::kExp>},
    {"exp2", 1, kFloat, Plain<Op::kExp2>},
    {"expm1", 1, kFloat, Plain<Op::kExpm1>},
    {"fabs", 1, kFloat, Plain<Op::kAbs>},
    {"floor", 1, kAny, Rounding<Op::kFloor>},
    {"floor_divide", 2, kCounted, Plain<Op::kFloorDiv>},
    {"fmax", 2, kAny, IgnoringNan<Op::kMax>},
    {"fmin", 2, kAny, IgnoringNan<Op::kMin>},
    {"fmod", 2, kCounted, Plain<Op::kRem>},
    {"gelu", 1, kFloat, Gated<Op::kNormalCdf>},
    {"gelu_tanh", 1, kFloat, GeluTanh},
    {"greater", 2, kCompared, Swapped<Op::kLess>},
    {"greater_equal", 2, kCompared, Swapped<Op::kLessEqual>},
    {"hypot", 2, kFloat, Plain<Op::kHypot>},
    {"i0", 1, kFloat, ModifiedBessel<Op::kI0e>},
    {"i0e", 1, kFloat, Plain<Op::kI0e>},
    {"i1", 1, kFloat, ModifiedBessel<Op::kI1e>},
    {"i1e", 1, kFloat, Plain<Op::kI1e>},
    {"isfinite", 1, kAny, IsFinite},
    {"isinf", 1, kAny, IsInf},
    {"isnan", 1, kAny, IsNan},
    {"less", 2, kCompared, Plain<Op::kLess>},
    {"less_equal", 2, kCompared, Plain<Op::kLessEqual>},
    {"lgamma", 1, kFloat, Plain<Op::kLgamma>},
    {"log", 1, kFloat, Plain<Op::kLog>},
    {"log10", 1, kFloat, Plain<Op::kLog10>},
    {"log1p", 1, kFloat, Plain<Op::kLog1p>},
    {"log2", 1, kFloat, Plain<Op::kLog2>},
    {"log_ndtr", 1, kFloat, LogNormalCdf},
    {"logaddexp", 2, kFloat, LogAddExp},
    {"logical_and", 2, kTruth, Plain<Op::kAnd>},
    {"logical_not", 1, kTruth, Plain<Op::kNot>},
    {"logical_or", 2, kTruth, Plain<Op::kOr>},
    {"logical_xor", 2, kTruth, Plain<Op::kXor>},
    {"maximum", 2, kAny, Plain<Op::kMax>},
    {"minimum", 2, kAny, Plain<Op::kMin>},
    {"multiply", 2, kAny, Arithmetic<Op::kMul, Op::kAnd>},
    {"ndtr", 1, kFloat, NormalCdf},
    {"ndtri", 1, kFloat, Plain<Op::kNormalQuantile>},
    {"negative", 1, kNumber, Plain<Op::kNeg>},
    {"nextafter", 2, kFloat, Plain<Op::kNextAfter>},
    {"not_equal", 2, kCompared, Plain<Op::kNotEqual>},
    {"positive", 1, kNumber, Identity},
    {"pow", 2, kCounted, Power},
    {"real", 1, kAny, Identity},
    {"reciprocal", 1, kCounted, Reciprocal},
    {"relu", 1, kAny, Relu},
    {"remainder", 2, kCounted, Plain<Op::kMod>},
    {"rint", 1, kFloat, Plain<Op::kRound>},
    {"round", 1, kAny, Rounding<Op::kRound>},
    {"rsqrt", 1, kFloat, Plain<Op::kRsqrt>},
    {"sigmoid", 1, kFloat, Sigmoid},
    {"sign", 1, kNumber, Sign},
    {"signbit", 1, kAny, SignBit},
    {"silu", 1, kFloat, Silu},
    {"sin", 1, kFloat, Plain<Op::kSin>},
    {"sinh", 1, kFloat, Plain<Op::kSinh>},
    {"sqrt", 1, kFloat, Plain<Op::kSqrt>},
    {"square", 1, kCounted, Square},
    {"subtract", 2, kNumber, Plain<Op::kSub>},
    {"tan", 1, kFloat, Plain<Op::kTan>},
    {"tanh", 1, kFloat, Plain<Op::kTanh>},
    {"trunc", 1, kAny, Rounding<Op::kTrunc>},
    {"trunc_divide", 2, kShifted, Plain<Op::kTruncDiv>},
});

bool Contains(Domain domain, DType type) {
  switch (domain) {
    case kAny:
    case kCompared:
      return true;
    case kNumber:
    case kCounted:
      return type != DType::kBool;
    case kBits:
      return !IsFloat(type);
    case kShifted:
      return IsInteger(type);
    case kFloat:
    case kQuotient:
      return IsFloat(type);
    case kTruth:
      return type == DType::kBool;
  }
  return false;
}

absl::Status CheckOneType(FunctionBuilder& builder, const char* operation,
                          std::span<const Operand> operands) {
  const DType type = builder.TypeOf(operands.front());
  for (const Operand& operand : operands) {
    const DType other = builder.TypeOf(operand);
    if (other != type || other == DType::kIndex) {
      return TypeError(operation, ": operands must have one element type, not ", TypeName(type),
                       " and ", TypeName(other));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<const ElementwiseFunction*> ElementwiseNamed(std::string_view name) {
  const auto named = [&](const ElementwiseFunction& function) { return function.name == name; };
  const auto* found = std::ranges::find_if(kFunctions, named);
  if (found == kFunctions.end()) return ValueError("no function is named ", std::string(name));
  return found;
}

absl::StatusOr<TensorId> Elementwise(FunctionBuilder& builder, const ElementwiseFunction& function,
                                     std::span<const Operand> operands) {
  if (operands.size() != function.arity) {
    return TypeError(function.name, " takes ", function.arity, " operands, not ", operands.size());
  }
  KILN_RETURN_IF_ERROR(CheckOneType(builder, function.name, operands));
  const DType type = builder.TypeOf(operands.front());
  KILN_RETURN_IF_ERROR(CheckArithmetic(function.name, type));
  if (!Contains(function.domain, type)) {
    return TypeError(function.name, " is not defined for ", TypeName(type),
                     type == DType::kBool ? "; use ~ or ^" : "; use integers",
                     ", or convert with astype");
  }
  return Map(builder, function.name, operands, [&](Elements x) { return function.formula(x); });
}

absl::StatusOr<TensorId> Where(FunctionBuilder& builder, const Operand& condition, const Operand& a,
                               const Operand& b) {
  const std::array operands = {condition, a, b};
  KILN_RETURN_IF_ERROR(CheckOneType(builder, "where", std::span(operands).last(2)));
  return Map(builder, "where", operands,
             [](Elements x) { return Select(Cast(DType::kBool, x[0]), x[1], x[2]); });
}

absl::StatusOr<TensorId> AsType(FunctionBuilder& builder, const Operand& x, DType type) {
  return Map(builder, "astype", {&x, 1}, [&](Elements element) { return Cast(type, element[0]); });
}

absl::StatusOr<TensorId> Reinterpret(FunctionBuilder& builder, TensorId x, DType type) {
  const DType from = builder.TypeOf(x);
  if (ByteSize(from) != ByteSize(type)) {
    return TypeError("view: ", TypeName(from), " and ", TypeName(type), " differ in size");
  }
  const bool has_bits = from != DType::kBool && type != DType::kBool;
  return Map(builder, "view", std::array{Operand(x)}, [&](Elements element) {
    return has_bits ? Bitcast(type, element[0]) : Cast(type, element[0]);
  });
}

}  // namespace kiln
