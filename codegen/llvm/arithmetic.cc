#include "codegen/llvm/arithmetic.h"

#include <bit>
#include <cmath>
#include <optional>

#include "codegen/llvm/helpers.h"
#include "codegen/llvm/scalar.h"
#include "codegen/support/index_width.h"
#include "codegen/support/libm.h"
#include "codegen/support/scoped_values.h"
#include "ir/expr/build.h"
#include "ir/expr/status.h"
#include "llvm/IR/IRBuilder.h"

namespace kiln {
namespace {

using llvm::Value;
namespace intrinsic = llvm::Intrinsic;

intrinsic::ID FloatIntrinsic(Op op) {
  switch (op) {
    case Op::kAbs:
      return intrinsic::fabs;
    case Op::kFma:
      return intrinsic::fma;
    case Op::kFloor:
      return intrinsic::floor;
    case Op::kCeil:
      return intrinsic::ceil;
    case Op::kTrunc:
      return intrinsic::trunc;
    case Op::kRound:
      return intrinsic::rint;
    case Op::kCopySign:
      return intrinsic::copysign;
    case Op::kSqrt:
      return intrinsic::sqrt;
    default:
      return intrinsic::not_intrinsic;
  }
}

bool IsNumberConstant(Expr expr) {
  const std::optional<double> value = FloatOf(expr);
  return value && !std::isnan(*value);
}

// Takes lanes from one operand after another, since a shuffle has two sources.
Value* GatherLanes(llvm::IRBuilderBase& builder, Expr transpose, llvm::ArrayRef<Value*> operands) {
  const int lanes = transpose->lanes;
  auto first_equal = [&](int operand) {
    return llvm::find(operands, operands[operand]) - operands.begin();
  };
  Value* result = llvm::PoisonValue::get(operands.back()->getType());
  for (int operand = 1; operand < operands.size(); ++operand) {
    llvm::SmallVector<int, 16> sources;
    bool is_used = false;
    for (int lane = 0; lane < lanes; ++lane) {
      const int source = SourceOfLane(transpose, lane);
      const bool is_here = first_equal(source / lanes) == operand;
      is_used |= is_here;
      sources.push_back(is_here ? lanes + (source % lanes) : lane);
    }
    if (is_used) result = builder.CreateShuffleVector(result, operands[operand], sources);
  }
  return result;
}

// vector * reciprocal >> 63, from the products of 32-bit halves that x86 has for vectors.
Value* TimesReciprocal(llvm::IRBuilderBase& builder, Value* vector, Value* reciprocal) {
  auto* type = llvm::cast<llvm::VectorType>(vector->getType());
  llvm::Type* wide = llvm::VectorType::getExtendedElementVectorType(type);
  auto times = [&](Value* half) {
    half = builder.CreateTrunc(half, builder.getInt32Ty());
    return builder.CreateMul(
        builder.CreateZExt(vector, wide),
        builder.CreateZExt(builder.CreateVectorSplat(type->getElementCount(), half), wide));
  };
  Value* low = builder.CreateLShr(times(reciprocal), 32);
  Value* sum = builder.CreateAdd(times(builder.CreateLShr(reciprocal, 32)), low);
  return builder.CreateTrunc(builder.CreateLShr(sum, 31), type);
}

}  // namespace

llvm::Type* LlvmType(llvm::LLVMContext& context, DType type) {
  if (type == DType::kFloat32) return llvm::Type::getFloatTy(context);
  if (type == DType::kFloat64) return llvm::Type::getDoubleTy(context);
  return llvm::Type::getIntNTy(context, type == DType::kBool ? 1 : 8 * ByteSize(type));
}

llvm::Type* LlvmArithmetic::TypeOf(DType type, int lanes) const {
  if (lanes == 1) return LlvmType(builder_.getContext(), type);
  if (type == DType::kIndex && narrow_indices_) type = DType::kInt32;
  return llvm::FixedVectorType::get(LlvmType(builder_.getContext(), type), lanes);
}

Value* LlvmArithmetic::Broadcast(Expr expr, Value* value, int lanes, Op user) const {
  if (lanes == 1 || expr->lanes > 1) return value;
  if (expr->dtype == DType::kIndex && narrow_indices_) {
    value = expr->op == Op::kConstant ? builder_.getInt32(NarrowConstant(expr->payload, user))
                                      : builder_.CreateTrunc(value, builder_.getInt32Ty());
  }
  return builder_.CreateVectorSplat(lanes, value);
}

Value* LlvmArithmetic::Emit(Expr node, Operands operands) const {
  llvm::Type* type = TypeOf(node->dtype, node->lanes);
  llvm::SmallVector<Value*, 3> values;
  for (size_t i = 0; i < operands.size(); ++i) {
    values.push_back(Broadcast(node[i], operands[i], node->lanes, node->op));
  }
  switch (node->op) {
    case Op::kConstant:
      return Constant(node);
    case Op::kLane: {
      llvm::SmallVector<llvm::Constant*, 16> numbers;
      for (int lane = 0; lane < node->lanes; ++lane) {
        numbers.push_back(llvm::ConstantInt::get(type->getScalarType(), lane));
      }
      return llvm::ConstantVector::get(numbers);
    }
    case Op::kExtractLane: {
      Value* lane = builder_.CreateExtractElement(values[0], node->payload);
      return node->dtype == DType::kIndex ? builder_.CreateSExt(lane, type) : lane;
    }
    case Op::kSwapLanes: {
      llvm::SmallVector<int, 16> sources;
      for (int lane = 0; lane < node->lanes; ++lane) {
        sources.push_back(lane ^ static_cast<int>(node->payload));
      }
      return builder_.CreateShuffleVector(values[0], sources);
    }
    case Op::kTranspose:
      return GatherLanes(builder_, node, values);
    case Op::kSelect:
      return builder_.CreateSelect(values[0], values[1], values[2]);
    case Op::kBitcast:
      return builder_.CreateBitCast(values[0], type);
    case Op::kCast:
      return Cast(node[0]->dtype, node->dtype, values[0], type);
    case Op::kWiden:
      return builder_.CreateFPExt(
          builder_.CreateBitCast(values[0], type->getWithNewType(builder_.getHalfTy())), type);
    case Op::kNarrow: {
      // Unfenced, LLVM may join this with a rounding from float64, and call a library to do both.
      Value* fenced = builder_.CreateArithmeticFence(values[0], values[0]->getType());
      return builder_.CreateBitCast(
          builder_.CreateFPTrunc(fenced, type->getWithNewType(builder_.getHalfTy())), type);
    }
    default:
      if (Info(node->op).typing == OpTyping::kSpecial || IsShortFloat(node[0]->dtype))
        return nullptr;
      return IsFloat(node[0]->dtype) ? OnFloats(node, values) : OnIntegers(node, values);
  }
}

Value* LlvmArithmetic::Constant(Expr node) const {
  llvm::Type* type = TypeOf(node->dtype, 1);
  const std::optional<double> real = FloatOf(node);
  if (!real)
    return builder_.getInt(llvm::APInt(64, node->payload).trunc(type->getIntegerBitWidth()));
  if (IsShortFloat(node->dtype))
    return llvm::ConstantInt::get(type, ShortFloatBits(node->dtype, *real));
  return llvm::ConstantFP::get(type, *real);
}

Value* LlvmArithmetic::Cast(DType from, DType to, Value* value, llvm::Type* type) const {
  if (IsShortFloat(from) || IsShortFloat(to)) return nullptr;
  if (to == DType::kBool) {
    Value* zero = llvm::Constant::getNullValue(value->getType());
    return IsFloat(from) ? builder_.CreateFCmpUNE(value, zero) : builder_.CreateICmpNE(value, zero);
  }
  return builder_.CreateCast(
      llvm::CastInst::getCastOpcode(value, IsSigned(from), type, IsSigned(to)), value, type);
}

Value* LlvmArithmetic::OnIntegers(Expr node, Operands operands) const {
  const bool is_signed = IsSigned(node[0]->dtype);
  Value* a = operands.front();
  Value* b = operands.back();
  switch (node->op) {
    case Op::kAdd:
      return builder_.CreateAdd(a, b);
    case Op::kSub:
      return builder_.CreateSub(a, b);
    case Op::kMul:
      return builder_.CreateMul(a, b);
    case Op::kFloorDiv:
    case Op::kMod:
      return node->dtype == DType::kIndex ? DivideIndices(node, a, b) : nullptr;
    case Op::kTruncDiv:
      return is_signed ? builder_.CreateSDiv(a, b) : builder_.CreateUDiv(a, b);
    case Op::kRem:
      return is_signed ? builder_.CreateSRem(a, b) : builder_.CreateURem(a, b);
    case Op::kPow:
      return node->dtype == DType::kUInt64 ? CallIntegerPower(builder_, a, b) : nullptr;
    case Op::kMin:
      return builder_.CreateBinaryIntrinsic(is_signed ? intrinsic::smin : intrinsic::umin, a, b);
    case Op::kMax:
      return builder_.CreateBinaryIntrinsic(is_signed ? intrinsic::smax : intrinsic::umax, a, b);
    case Op::kNeg:
      return builder_.CreateNeg(a);
    case Op::kAbs:
      return builder_.CreateBinaryIntrinsic(intrinsic::abs, a, builder_.getFalse());
    case Op::kAnd:
      return builder_.CreateAnd(a, b);
    case Op::kOr:
      return builder_.CreateOr(a, b);
    case Op::kXor:
      return builder_.CreateXor(a, b);
    case Op::kNot:
      return builder_.CreateNot(a);
    case Op::kShiftLeft:
      return builder_.CreateShl(a, b);
    case Op::kShiftRight:
      return is_signed ? builder_.CreateAShr(a, b) : builder_.CreateLShr(a, b);
    case Op::kEqual:
      return builder_.CreateICmpEQ(a, b);
    case Op::kNotEqual:
      return builder_.CreateICmpNE(a, b);
    case Op::kLess:
      return is_signed ? builder_.CreateICmpSLT(a, b) : builder_.CreateICmpULT(a, b);
    case Op::kLessEqual:
      return is_signed ? builder_.CreateICmpSLE(a, b) : builder_.CreateICmpULE(a, b);
    default:
      return nullptr;
  }
}

Value* LlvmArithmetic::OnFloats(Expr node, Operands operands) const {
  Value* a = operands.front();
  Value* b = operands.back();
  switch (node->op) {
    case Op::kAdd:
      return builder_.CreateFAdd(a, b);
    case Op::kSub:
      return builder_.CreateFSub(a, b);
    case Op::kMul:
      return builder_.CreateFMul(a, b);
    case Op::kDiv:
      return builder_.CreateFDiv(a, b);
    case Op::kNeg:
      return builder_.CreateFNeg(a);
    case Op::kMin:
    case Op::kMax:
      return FloatExtremum(node, operands);
    case Op::kEqual:
      return builder_.CreateFCmpOEQ(a, b);
    case Op::kNotEqual:
      return builder_.CreateFCmpUNE(a, b);
    case Op::kLess:
      return builder_.CreateFCmpOLT(a, b);
    case Op::kLessEqual:
      return builder_.CreateFCmpOLE(a, b);
    default:
      break;
  }
  if (const intrinsic::ID id = FloatIntrinsic(node->op); id != intrinsic::not_intrinsic) {
    return builder_.CreateIntrinsic(id, {a->getType()}, {operands.data(), operands.size()});
  }
  const std::string name = LibmName(node->op, node->dtype);
  return name.empty() ? nullptr : CallLibm(builder_, name, operands);
}

// A compare and select is x86's one instruction, which passes a NaN of one operand only.
Value* LlvmArithmetic::FloatExtremum(Expr node, Operands operands) const {
  const int other = IsNumberConstant(node[0]) ? 0 : 1;
  Value* a = operands[1 - other];
  Value* b = operands[other];
  Value* wins = node->op == Op::kMin ? builder_.CreateFCmpOLT(b, a) : builder_.CreateFCmpOGT(b, a);
  Value* extremum = builder_.CreateSelect(wins, b, a);
  if (IsNumberConstant(node[other])) return extremum;
  return builder_.CreateSelect(builder_.CreateFCmpUNO(b, b), b, extremum);
}

// Always by an unsigned division, which can trap only on zero.
Value* LlvmArithmetic::DivideIndices(Expr node, Value* a, Value* b) const {
  llvm::Type* type = a->getType();
  const bool wants_quotient = node->op == Op::kFloorDiv;
  const Facts& left = node[0]->facts;
  const Facts& right = node[1]->facts;
  const int64_t known = IntegerOf(node[1]).value_or(0);
  if (known > 0 && known <= INT32_MAX && std::has_single_bit(static_cast<uint64_t>(known))) {
    return wants_quotient ? builder_.CreateAShr(a, std::countr_zero(static_cast<uint64_t>(known)))
                          : builder_.CreateAnd(a, known - 1);
  }
  Value* dividend = a;
  Value* divisor = b;
  if (right.min < 0) {
    Value* flips = builder_.CreateICmpSLT(b, llvm::Constant::getNullValue(type));
    dividend = builder_.CreateSelect(flips, builder_.CreateNeg(a), a);
    divisor = builder_.CreateSelect(flips, builder_.CreateNeg(b), b);
  }
  // Facts need not hold under a false guard.
  if (known <= 0) {
    divisor =
        builder_.CreateBinaryIntrinsic(intrinsic::umax, divisor, llvm::ConstantInt::get(type, 1));
  }
  const auto reciprocal = node->lanes > 1 ? reciprocals_.find(node[1]) : reciprocals_.end();
  const bool multiplies = reciprocal != reciprocals_.end();
  const bool is_natural = left.min >= 0 && right.min >= 0;
  if (is_natural && !multiplies && !wants_quotient) return builder_.CreateURem(a, divisor);
  Value* sign =
      is_natural ? nullptr : builder_.CreateAShr(dividend, type->getScalarSizeInBits() - 1);
  if (sign != nullptr) dividend = builder_.CreateXor(dividend, sign);
  Value* quotient = multiplies ? TimesReciprocal(builder_, dividend, reciprocal->second)
                               : builder_.CreateUDiv(dividend, divisor);
  if (sign != nullptr) quotient = builder_.CreateXor(quotient, sign);
  return wants_quotient ? quotient : builder_.CreateSub(a, builder_.CreateMul(quotient, b));
}

absl::StatusOr<Value*> EmitScalar(llvm::IRBuilderBase& builder, Expr expr,
                                  absl::FunctionRef<Value*(Expr)> leaf) {
  const LlvmArithmetic arithmetic(builder, /*narrow_indices=*/false);
  ScopedValues<Value*> values;
  absl::Status status;
  Value* result = values.Evaluate(expr, [&](Expr node) -> Value* {
    if (!status.ok()) return nullptr;
    Value* value = nullptr;
    if (node->op == Op::kSymbol || node->op == Op::kStride || node->op == Op::kAddress) {
      value = leaf(node);
    } else if (node->uniform) {
      llvm::SmallVector<Value*, 3> operands;
      for (Expr operand : node->operands) operands.push_back(values[operand]);
      value = arithmetic.Emit(node, operands);
    }
    if (value == nullptr) status = CannotEmit(node);
    return value;
  });
  if (!status.ok()) return status;
  return result;
}

}  // namespace kiln
