#include "ops/promotion.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/cord.h"
#include "ir/expr/build.h"
#include "ir/expr/status.h"
#include "ir/text/print.h"
#include "ops/broadcast.h"

namespace kiln {
namespace {

constexpr const char* kOverflowMark = "kiln/overflow";

int KindOf(DType type) { return IsFloat(type) ? 2 : static_cast<int>(type != DType::kBool); }

DType Wider(DType a, DType b) { return ByteSize(a) >= ByteSize(b) ? a : b; }

// The narrowest type with a sign that holds an unsigned one.
DType SignedTypeFor(DType type) {
  switch (type) {
    case DType::kUInt8:
      return DType::kInt16;
    case DType::kUInt16:
      return DType::kInt32;
    case DType::kUInt32:
      return DType::kInt64;
    default:
      return DType::kFloat64;
  }
}

// Whether the integer scalar `value` lies in the range of the integer type.
Expr Fits(Expr value, DType type) {
  ExprPool& pool = *value->pool;
  if (value->dtype == DType::kUInt64 && value->op == Op::kConstant && value->payload < 0) {
    return pool.Bool(type == DType::kUInt64);
  }
  if (type == DType::kInt64) return pool.Bool(true);
  const Expr index = Cast(DType::kIndex, value);
  if (type == DType::kUInt64) return LessEqual(0, index);
  const int64_t count = int64_t{1} << (8 * ByteSize(type));
  const int64_t least = IsSigned(type) ? -count / 2 : 0;
  return And(LessEqual(least, index), Less(index, least + count));
}

DType OperatingType(const FunctionBuilder& builder, Domain domain,
                    std::span<const Operand> operands, DType common) {
  if (domain == Domain::kTruth) return DType::kBool;
  if (IsFloat(common)) return common;
  if (domain == Domain::kQuotient) return DType::kFloat64;
  if (domain == Domain::kFloat) {
    const auto is_tensor = [](const Operand& x) { return std::holds_alternative<TensorId>(x); };
    // Each converts on its own: int8 and uint8 meet in float16, though their common type is int16.
    if (!std::ranges::all_of(operands, is_tensor)) return FloatTypeFor(common);
    return Wider(FloatTypeFor(builder.TypeOf(operands.front())),
                 FloatTypeFor(builder.TypeOf(operands.back())));
  }
  const bool counts = domain == Domain::kCounted || domain == Domain::kShifted;
  return counts && common == DType::kBool ? DType::kInt8 : common;
}

// Integers compare by value, even where no one type holds both.
Expr CompareIntegers(const ElementwiseFunction& function, std::span<const Expr> x) {
  const auto compare_as = [&](DType type) {
    return function.formula(std::array{Cast(type, x[0]), Cast(type, x[1])});
  };
  if (x[0]->dtype != DType::kUInt64 && x[1]->dtype != DType::kUInt64) {
    return compare_as(DType::kInt64);
  }
  const size_t other = x[0]->dtype == DType::kUInt64 ? 1 : 0;
  if (!IsSigned(x[other]->dtype)) return compare_as(DType::kUInt64);
  ExprPool& pool = *x[0]->pool;
  const Expr if_negative =
      function.formula(std::array{pool.Bool(other != 0), pool.Bool(other == 0)});
  return Select(Less(x[other], 0), if_negative, compare_as(DType::kUInt64));
}

bool NeedsWideComparison(const FunctionBuilder& builder, std::span<const Operand> operands,
                         DType common) {
  return std::ranges::none_of(operands,
                              [&](const Operand& x) { return IsFloat(builder.TypeOf(x)); }) &&
         std::ranges::any_of(operands, [&](const Operand& x) {
           const auto* scalar = std::get_if<Expr>(&x);
           return IsFloat(common) || (scalar != nullptr && IsInteger((*scalar)->dtype) &&
                                      !IsTrue(Fits(*scalar, common)));
         });
}

}  // namespace

DType FloatTypeFor(DType type) {
  if (IsFloat(type)) return type;
  if (ByteSize(type) == 1) return DType::kFloat16;
  return ByteSize(type) == 2 ? DType::kFloat32 : DType::kFloat64;
}

absl::StatusOr<DType> PromoteTypes(DType a, DType b) {
  if (KindOf(a) < KindOf(b)) std::swap(a, b);
  if (a == b || b == DType::kBool) return a;
  if (IsFloat8(a) || IsFloat8(b)) {
    return TypeError(TypeName(a), " and ", TypeName(b), " have no common type; convert one first");
  }
  if (IsHalf(a) && IsHalf(b)) return DType::kFloat32;
  if (IsFloat(a)) return Wider(a, FloatTypeFor(b));
  if (IsSigned(a) == IsSigned(b)) return Wider(a, b);
  return IsSigned(a) ? Wider(SignedTypeFor(b), a) : Wider(SignedTypeFor(a), b);
}

absl::StatusOr<DType> CommonType(const FunctionBuilder& builder,
                                 std::span<const Operand> operands) {
  // Floats first: uint8, int8 and float16 meet in float16, whatever their order.
  DType common = DType::kBool;
  int weak_kind = 0;
  for (const bool floats : {true, false}) {
    for (const Operand& operand : operands) {
      const DType type = builder.TypeOf(operand);
      if (std::holds_alternative<Expr>(operand)) {
        weak_kind = std::max(weak_kind, KindOf(type));
      } else if (IsFloat(type) == floats) {
        KILN_ASSIGN_OR_RETURN(common, PromoteTypes(common, type));
      }
    }
  }
  if (weak_kind <= KindOf(common)) return common;
  return weak_kind == KindOf(DType::kFloat64) ? DType::kFloat64 : DType::kInt64;
}

absl::StatusOr<Operand> Convert(FunctionBuilder& builder, const char* operation,
                                const Operand& operand, DType type) {
  if (builder.TypeOf(operand) == type) return operand;
  const auto* scalar = std::get_if<Expr>(&operand);
  if (scalar == nullptr) return AsType(builder, operand, type);
  if (IsInteger((*scalar)->dtype) && IsInteger(type)) {
    absl::Status status = builder.assumptions().Require(Fits(*scalar, type), [&] {
      return absl::StrCat(operation, ": the Python integer ", ToString(*scalar), " does not fit ",
                          TypeName(type), "; convert the tensor to a wider type");
    });
    status.SetPayload(kOverflowMark, absl::Cord());
    KILN_RETURN_IF_ERROR(status);
  }
  return Cast(type, builder.assumptions().Resolve(*scalar));
}

bool IsOverflow(const absl::Status& status) { return status.GetPayload(kOverflowMark).has_value(); }

absl::StatusOr<TensorId> PromotedElementwise(FunctionBuilder& builder,
                                             const ElementwiseFunction& function,
                                             std::span<const Operand> operands) {
  if (operands.size() != function.arity) return Elementwise(builder, function, operands);
  for (const Operand& operand : operands) {
    KILN_RETURN_IF_ERROR(CheckArithmetic(function.name, builder.TypeOf(operand)));
  }
  KILN_ASSIGN_OR_RETURN(const DType common, CommonType(builder, operands));
  const DType type = OperatingType(builder, function.domain, operands, common);
  if (function.domain == Domain::kCompared && NeedsWideComparison(builder, operands, type)) {
    return Map(builder, function.name, operands,
               [&](std::span<const Expr> x) { return CompareIntegers(function, x); });
  }
  std::vector<Operand> converted;
  for (const Operand& operand : operands) {
    KILN_ASSIGN_OR_RETURN(converted.emplace_back(), Convert(builder, function.name, operand, type));
  }
  const auto* last = std::get_if<Expr>(&converted.back());
  if (function.name == std::string_view("pow") && IsSigned(type) && last != nullptr) {
    KILN_RETURN_IF_ERROR(builder.assumptions().Require(LessEqual(0, *last), [&] {
      return absl::StrCat("pow: integers have no power ", ToString(*last),
                          "; convert the base to a float");
    }));
  }
  return Elementwise(builder, function, converted);
}

}  // namespace kiln
