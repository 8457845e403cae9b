#include "ir/expr/build.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/container/inlined_vector.h"
#include "ir/expr/fold.h"
#include "ir/expr/index_algebra.h"

namespace kiln {
namespace {

bool IsIndexArithmetic(Op op) {
  constexpr std::array kOps = {Op::kAdd,      Op::kSub, Op::kMul, Op::kNeg, Op::kAbs,
                               Op::kFloorDiv, Op::kMod, Op::kMin, Op::kMax};
  return std::ranges::find(kOps, op) != kOps.end() || Info(op).typing == OpTyping::kCompare;
}

bool IsZero(Expr value) { return value->op == Op::kConstant && value->payload == 0; }

// Small enough that sums and differences of two cannot overflow.
bool IsModerate(const Facts& facts) {
  constexpr int64_t kLimit = int64_t{1} << 60;
  return facts.min > -kLimit && facts.max < kLimit;
}

// The index that an int64 merely stands for, or null.
Expr AsIndex(Expr value) {
  if (value->dtype != DType::kInt64) return {};
  Expr index;
  if (value->op == Op::kConstant) index = value->pool->Index(value->payload);
  if (value->op == Op::kCast && value[0]->dtype == DType::kIndex) index = value[0];
  return index && IsModerate(index->facts) ? index : Expr();
}

// Arithmetic on positions, as on an arange, moves back to indices where it cannot wrap. There a
// gather turns into a plain load and a mask into a comparison of loop counters.
Expr ApplyAsIndices(Op op, std::span<const Expr> operands) {
  if (!IsIndexArithmetic(op)) return {};
  absl::InlinedVector<Expr, 2> indices;
  for (Expr operand : operands) {
    indices.push_back(AsIndex(operand));
    if (!indices.back()) return {};
  }
  const Facts& right = indices.back()->facts;
  if ((op == Op::kFloorDiv || op == Op::kMod) && right.min <= 0) return {};
  if (op == Op::kMul) {
    const Facts& left = indices.front()->facts;
    const double bound = static_cast<double>(std::max(-left.min, left.max)) *
                         static_cast<double>(std::max(-right.min, right.max));
    if (bound >= 0x1p60) return {};
  }
  const Expr result = ApplyToIndices(op, indices);
  return result->dtype == DType::kBool ? result : Cast(DType::kInt64, result);
}

Expr SimplifyLogic(Op op, Expr a, Expr b) {
  if (op == Op::kNot) {
    if (a->op == Op::kNot) return a[0];
    if (a->op == Op::kLess && a[0]->dtype == DType::kIndex) return LessEqual(a[1], a[0]);
    return {};
  }
  if (op != Op::kAnd && op != Op::kOr) return {};
  const int64_t neutral = op == Op::kAnd ? 1 : 0;
  if (IntegerOf(a) == neutral) return b;
  if (IntegerOf(b) == neutral) return a;
  if (IntegerOf(a) && !b->has_check) return a;
  if (IntegerOf(b) && !a->has_check) return b;
  if (a == b || (a->op == op && (a[0] == b || a[1] == b))) return a;
  if (b->op == op && (b[0] == a || b[1] == a)) return b;
  return {};
}

Expr MakeSelect(Expr condition, Expr a, Expr b) {
  // Both sides are evaluated, so the checks of either can fail the call.
  if (IsTrue(condition) && !b->has_check) return a;
  if (IsFalse(condition) && !a->has_check) return b;
  if (condition->op == Op::kNot) return MakeSelect(condition[0], b, a);
  if (a->op == Op::kSelect && a[0] == condition && !a[2]->has_check) a = a[1];
  if (b->op == Op::kSelect && b[0] == condition && !b[1]->has_check) b = b[2];
  if (b->op == Op::kSelect && b[0] == Not(condition) && !b[2]->has_check) b = b[1];
  if (a == b && !condition->has_check) return a;
  if (a->op == Op::kLoad && a[0] == condition && IsZero(b)) return a;
  if (!condition->reads_memory && AsIndex(a) && AsIndex(b)) {
    return Cast(DType::kInt64, MakeSelect(condition, AsIndex(a), AsIndex(b)));
  }
  return a->pool->Intern(Op::kSelect, a->dtype, std::array{condition, a, b});
}

struct Fraction {
  Expr numerator;
  int64_t denominator;  // a power of two
};

// What a float is exactly, if it is a position with at most `steps` constants added or multiplied.
std::optional<Fraction> AsFraction(Expr value, int steps) {
  if (!IsFloat(value->dtype) || IsShortFloat(value->dtype)) return std::nullopt;
  std::optional<Fraction> result;
  if (value->op == Op::kCast && value[0]->dtype == DType::kIndex) result = {value[0], 1};
  if (steps > 0 && (value->op == Op::kAdd || value->op == Op::kMul)) {
    const std::optional<double> constant = FloatOf(value[1]);
    const std::optional<Fraction> rest = constant ? AsFraction(value[0], steps - 1) : std::nullopt;
    for (int64_t scale = 1; rest && !result && scale <= 64; scale *= 2) {
      const double scaled = *constant * static_cast<double>(scale);
      if (scaled != std::trunc(scaled) || std::abs(scaled) > 0x1p16) continue;
      const auto whole = static_cast<int64_t>(scaled);
      result = {value->op == Op::kMul ? rest->numerator * whole
                                      : (rest->numerator * scale) + (whole * rest->denominator),
                rest->denominator * scale};
    }
  }
  const bool is_exact =
      result && result->numerator->facts.min >= 0 && result->numerator->facts.max <= 1 << 24;
  return is_exact ? result : std::nullopt;
}

// Whether the cast `value` keeps every value of its operand.
bool IsLossless(Expr value) {
  const DType from = value[0]->dtype;
  const DType to = value->dtype;
  if (IsFloat(from)) return IsFloat(to) && ByteSize(to) > ByteSize(from);
  if (!IsInteger(to)) return false;
  if (from == DType::kBool) return true;
  if (from == DType::kIndex) {
    const Facts& facts = value[0]->facts;
    return IsSigned(to) && WrapTo(to, facts.min) == facts.min && WrapTo(to, facts.max) == facts.max;
  }
  if (IsSigned(from)) return IsSigned(to) && ByteSize(to) >= ByteSize(from);
  return ByteSize(to) > ByteSize(from);
}

}  // namespace

std::optional<DType> ResultType(Op op, std::span<const Expr> operands) {
  const OpInfo& info = Info(op);
  if (operands.empty() || static_cast<int>(operands.size()) != info.arity) return std::nullopt;
  if (op == Op::kSelect) {
    const bool typed =
        operands[0]->dtype == DType::kBool && operands[1]->dtype == operands[2]->dtype;
    return typed ? std::optional(operands[1]->dtype) : std::nullopt;
  }
  const DType type = operands[0]->dtype;
  if (std::ranges::any_of(operands, [&](Expr e) { return e->dtype != type; })) return std::nullopt;
  if (IsFloat8(type) || (type == DType::kIndex && !IsIndexArithmetic(op))) return std::nullopt;
  auto when = [&](bool typed) { return typed ? std::optional(type) : std::nullopt; };
  switch (info.typing) {
    case OpTyping::kAny:
      return type;
    case OpTyping::kNumber:
      return when(type != DType::kBool);
    case OpTyping::kInteger:
      return when(IsInteger(type));
    case OpTyping::kBits:
      return when(!IsFloat(type));
    case OpTyping::kFloat:
      return when(IsFloat(type));
    case OpTyping::kCompare:
      return DType::kBool;
    case OpTyping::kSpecial:
      break;
  }
  return std::nullopt;
}

Expr Apply(Op op, std::span<const Expr> operands, Accuracy accuracy) {
  if (op == Op::kSelect) return MakeSelect(operands[0], operands[1], operands[2]);
  const DType type = operands[0]->dtype;
  if (type == DType::kIndex) return ApplyToIndices(op, operands);
  if (const Expr folded = FoldConstants(op, operands)) return folded;
  Expr simpler;
  if (type == DType::kInt64) simpler = ApplyAsIndices(op, operands);
  if (type == DType::kBool) simpler = SimplifyLogic(op, operands.front(), operands.back());
  if (simpler) return simpler;
  const bool compares = Info(op).typing == OpTyping::kCompare;
  return operands[0]->pool->Intern(op, compares ? DType::kBool : type, operands, 0,
                                   IsFloat(type) && !compares ? accuracy : Accuracy::kExact);
}

Expr Rebuild(Expr like, std::span<const Expr> operands) {
  const auto payload = static_cast<int>(like->payload);
  switch (like->op) {
    case Op::kAxis:
      return Axis(payload, operands[0]);
    case Op::kLoad:
      return Load(like->dtype, payload, operands[0], operands.subspan(1));
    case Op::kCheckIndex:
      return CheckIndex(operands[0], operands[1], operands[2]);
    case Op::kCheck:
      return CheckThat(operands[0], operands[1], payload);
    case Op::kCast:
      return Cast(like->dtype, operands[0]);
    case Op::kBitcast:
      return Bitcast(like->dtype, operands[0]);
    case Op::kExtractLane:
      return ExtractLane(operands[0], payload);
    case Op::kSwapLanes:
      return SwapLanes(operands[0], payload);
    case Op::kShuffle:
      return Shuffle(operands[0], payload);
    default:
      if (like->op == Op::kSelect || Info(like->op).typing != OpTyping::kSpecial) {
        return Apply(like->op, operands, like->accuracy);
      }
      return operands[0]->pool->Intern(like->op, like->dtype, operands, like->payload,
                                       like->accuracy);
  }
}

Expr Axis(int position, Expr extent) {
  if (IntegerOf(extent) == 1) return extent->pool->Index(0);
  return extent->pool->Intern(Op::kAxis, DType::kIndex, {&extent, 1}, position);
}

Expr Load(DType type, int source, Expr guard, std::span<const Expr> indices) {
  if (IsFalse(guard) && std::ranges::none_of(indices, [](Expr e) { return e->has_check; })) {
    return guard->pool->Integer(type, 0);
  }
  absl::InlinedVector<Expr, 8> operands = {guard};
  operands.insert(operands.end(), indices.begin(), indices.end());
  return guard->pool->Intern(Op::kLoad, type, operands, source);
}

Expr CheckIndex(Expr guard, Expr value, Expr extent) {
  if (IsFalse(guard)) return guard->pool->Index(0);
  const Expr index = AsIndex(value);
  if (index && IsTrue(And(LessEqual(0, index), Less(index, extent)))) return index;
  return guard->pool->Intern(Op::kCheckIndex, DType::kIndex, std::array{guard, value, extent});
}

Expr Cast(DType type, Expr value) {
  if (value->op == Op::kCast && IsLossless(value)) value = value[0];
  if (value->dtype == type) return value;
  if (const Expr folded = FoldCast(type, value)) return folded;
  // Resizing an image computes its sources so. As indices they make a plain load.
  if (const auto exact = type == DType::kInt64 ? AsFraction(value, 3) : std::nullopt) {
    return Cast(type, FloorDiv(exact->numerator, exact->denominator));
  }
  return value->pool->Intern(Op::kCast, type, {&value, 1});
}

Expr Bitcast(DType type, Expr value) {
  if (value->op == Op::kBitcast) value = value[0];
  if (value->dtype == type) return value;
  return value->pool->Intern(Op::kBitcast, type, {&value, 1});
}

Expr ConstantLike(Expr like, double value) { return like->pool->Float(like->dtype, value); }

Expr CheckThat(Expr guard, Expr condition, int failure) {
  if (IsFalse(guard) || IsTrue(condition)) return condition;
  return guard->pool->Intern(Op::kCheck, DType::kBool, std::array{guard, condition}, failure);
}

Expr Update(Combiner combiner, Expr guard, Expr value, std::span<const Expr> indices) {
  absl::InlinedVector<Expr, 8> operands = {guard, value};
  operands.insert(operands.end(), indices.begin(), indices.end());
  return guard->pool->Intern(Op::kUpdate, value->dtype, operands, static_cast<int64_t>(combiner));
}

Expr ExtractLane(Expr vector, int lane) {
  if (vector->lanes == 1) return vector;
  return vector->pool->Intern(Op::kExtractLane, vector->dtype, {&vector, 1}, lane);
}

Expr SwapLanes(Expr vector, int mask) {
  if (vector->lanes == 1) return vector;
  return vector->pool->Intern(Op::kSwapLanes, vector->dtype, {&vector, 1}, mask);
}

Expr ShiftLanes(Expr vector, Expr fill, int step) {
  return vector->pool->Intern(Op::kShiftLanes, vector->dtype, std::array{vector, fill}, step);
}

Expr TransposeLanes(std::span<const Expr> vectors, int lanes, int rows, int part) {
  if (lanes == 1) return vectors[part];
  std::vector<Expr> operands = {vectors[0]->pool->Lane(lanes)};
  operands.insert(operands.end(), vectors.begin(), vectors.end());
  return vectors[0]->pool->Intern(Op::kTranspose, vectors[0]->dtype, operands, (rows << 8) | part);
}

int SourceOfLane(Expr transpose, int lane) {
  const int lanes = transpose->lanes;
  const auto rows = static_cast<int>(transpose->payload >> 8);
  const int columns = lanes * static_cast<int>(transpose->operands.size() - 1) / rows;
  const int position = (static_cast<int>(transpose->payload & 0xff) * lanes) + lane;
  return lanes + (position % rows * columns) + (position / rows);
}

Expr Shuffle(Expr value, int mask) {
  if (value->uniform) return value;
  return value->pool->Intern(Op::kShuffle, value->dtype, {&value, 1}, mask);
}

Expr Match(Expr value, int bits) {
  return value->pool->Intern(Op::kMatch, DType::kUInt32, {&value, 1}, bits);
}

Expr TileProduct(Expr sums, Expr upper_row, Expr lower_row, Expr column, int lanes) {
  return sums->pool->Intern(Op::kTileProduct, DType::kFloat32,
                            std::array{sums, upper_row, lower_row, column}, lanes);
}

Expr StrideOf(ExprPool& pool, int tensor, int dimension) {
  return pool.Intern(Op::kStride, DType::kIndex, {}, (int64_t{tensor} << 8) | dimension);
}

Expr AddressOf(ExprPool& pool, int tensor) {
  return pool.Intern(Op::kAddress, DType::kIndex, {}, tensor);
}

}  // namespace kiln
