#include "passes/legalize/half.h"

#include <cmath>
#include <cstdint>

#include "absl/strings/match.h"
#include "ir/expr/build.h"
#include "passes/legalize/bits.h"

namespace kiln {
namespace {

constexpr int kFloat16Shift = 23 - 10;                     // between the two significands
constexpr int64_t kFloat16Rebias = (127 - 15) << 23;       // between the two exponents
constexpr int64_t kFloat16LeastNormal = (127 - 14) << 23;  // as a float32
constexpr int64_t kFloat16Infinity = 0x7c00;
constexpr int64_t kFloat16NaN = 0x7e00;
constexpr int64_t kFloat8NaN = 0x7f;
constexpr int64_t kFloat32NaN = 0x7fc00000;

Expr AsFloat32(Expr bits) { return Bitcast(DType::kFloat32, bits); }
Expr HalfAsInt32(Expr half) { return Cast(DType::kInt32, Bitcast(DType::kUInt16, half)); }
Expr FromInt32(DType type, Expr bits) { return Bitcast(type, Cast(UnsignedLike(type), bits)); }

// Adds what carries into the bits above the lowest `dropped` exactly when they must round up.
Expr WithRoundingCarry(Expr bits, int dropped) {
  return bits + ((bits >> dropped) & 1) + ((int64_t{1} << (dropped - 1)) - 1);
}

// Arithmetic on widened halves and integers passes on one of their NaNs or makes the default one.
// Neither has low bits that could carry.
bool HasShortNaNs(Expr value) {
  auto is_widened = [](Expr x) {
    if (x->op == Op::kCast && IsInteger(x[0]->dtype)) return true;
    return x->op == Op::kBitcast &&
           ((x[0]->op == Op::kShiftLeft && IntegerOf(x[0][1]) == 16) ||
            (x[0]->op == Op::kAnd && IntegerOf(x[0][1]) == ~int64_t{0xffff}));
  };
  return (value->op == Op::kAdd || value->op == Op::kSub || value->op == Op::kMul) &&
         is_widened(value[0]) && is_widened(value[1]);
}

// The upper 16 bits are the bfloat16.
Expr RoundedBFloat16Bits(Expr value) {
  const Expr bits = WithRoundingCarry(BitsOf(value), 16);
  return HasShortNaNs(value) ? bits : Select(IsNaN(value), IntegerLike(bits, kFloat32NaN), bits);
}

Expr UpperHalf(Expr bits) {
  return FromInt32(DType::kBFloat16, Bitcast(DType::kUInt32, bits) >> 16);
}

Expr WidenFloat16ByBits(Expr half) {
  const Expr bits = HalfAsInt32(half);
  const Expr normal = ((bits & 0x7fff) << kFloat16Shift) + kFloat16Rebias;
  const Expr subnormal =
      AsFloat32(normal + (1 << 23)) - half->pool->Float(DType::kFloat32, 0x1p-14);
  const Expr is_finite = Less(bits & 0x7fff, kFloat16Infinity);
  const Expr magnitude = Select(Less(normal, kFloat16LeastNormal), BitsOf(subnormal),
                                Select(is_finite, normal, normal + kFloat16Rebias));
  return AsFloat32(Or(magnitude, (bits & 0x8000) << 16));
}

// For a type with fewer exponents than float32.
Expr RoundByBits(DType type, Expr value) {
  const DTypeInfo& format = Info(type);
  const int dropped = 23 - format.fraction_bits;
  const int64_t rebias = int64_t{127 - format.bias()} << 23;
  const Expr magnitude = BitsOf(Abs(value));
  // The last place of this number is the type's least subnormal, so adding it does the rounding.
  const Expr rounder = ConstantLike(value, std::ldexp(1.0, 1 - format.bias() + dropped));
  const Expr subnormal = BitsOf(Abs(value) + rounder) & 0xffff;
  const Expr normal = WithRoundingCarry(magnitude - rebias, dropped) >> dropped;
  Expr bits =
      Select(Less(magnitude, rebias + (1 << 23)), subnormal, Min(normal, format.overflow_bits()));
  if (format.has_infinity) {
    bits = Select(IsNaN(value), IntegerLike(bits, IsHalf(type) ? kFloat16NaN : kFloat8NaN), bits);
  }
  const Expr sign = (BitsOf(value) >> (32 - format.bits)) & (1 << (format.bits - 1));
  return FromInt32(type, Or(bits, sign));
}

// With a zero bit put before its exponent, an e4m3 is the float16 that is this many times smaller.
constexpr double kE4M3Scale = 256;

Expr E4M3AsScaledFloat16(Expr value) {
  // That bit starts as a copy of the sign. Only the NaN carries into it, and so is left with a one.
  const Expr bits = Cast(DType::kInt16, BitsOf(value)) << 7;
  return Bitcast(DType::kFloat16, Xor(bits, (bits + 0x80) & 0x4000));
}

// Truncating, and setting the last bit if that lost anything, never makes a false tie for a later
// rounding to fewer bits.
Expr Float64RoundedToOdd(Expr value) {
  const Expr nearest = Cast(DType::kFloat32, value);
  const Expr back = Cast(DType::kFloat64, nearest);
  const Expr truncated = BitsOf(nearest) - Cast(DType::kInt32, Less(Abs(value), Abs(back)));
  return AsFloat32(Or(truncated, Cast(DType::kInt32, NotEqual(back, value))));
}

Expr Integer64RoundedToOdd(Expr value) {
  constexpr int64_t kDropped = (1 << 11) - 1;
  const Expr bits = Cast(DType::kUInt64, value);
  const Expr odd = Or(bits, (bits & kDropped) + kDropped) & ~kDropped;
  const DType type = IsSigned(value->dtype) ? DType::kInt64 : DType::kUInt64;
  const Expr nearest = Cast(DType::kFloat64, value);
  return Select(Less(Abs(nearest), ConstantLike(nearest, 0x1p53)), nearest,
                Cast(DType::kFloat64, Cast(type, odd)));
}

// For an integer that fits a byte: 7 if it is known to lie in [0, 127], and otherwise 8. Else 0.
int BitsOfByte(Expr value) {
  if (!IsInteger(value->dtype) || value->dtype == DType::kIndex) return 0;
  const bool masks = value->op == Op::kAnd;
  const bool shifts = value->op == Op::kShiftRight && value->dtype == DType::kUInt8;
  const int64_t known = masks || shifts ? IntegerOf(value[1]).value_or(-1) : -1;
  if (masks ? known >= 0 && known < 128 : known > 0) return 7;
  return ByteSize(value->dtype) == 1 ? 8 : 0;
}

// A float32 that rounds to the same value of the short `type` as `value` does.
Expr Float32StandIn(DType type, Expr value) {
  if (value->dtype == DType::kFloat64) return Float64RoundedToOdd(value);
  constexpr int64_t kExact = 1 << 24;
  const Facts& facts = value->facts;
  const bool small = ByteSize(value->dtype) < 4 ||
                     (value->dtype == DType::kIndex && facts.min >= -kExact && facts.max <= kExact);
  // An integer that float32 must round overflows the others anyway.
  if (value->dtype == DType::kFloat32 || small || type != DType::kBFloat16) {
    return Cast(DType::kFloat32, value);
  }
  return Float64RoundedToOdd(ByteSize(value->dtype) == 4 ? Cast(DType::kFloat64, value)
                                                         : Integer64RoundedToOdd(value));
}

}  // namespace

bool Halves::HasInstruction(Op op, DType type) const {
  if (target_.kind != DeviceKind::kCuda) return false;
  if (op == Op::kMin || op == Op::kMax) return target_.generation >= 80;
  return (op == Op::kAdd || op == Op::kSub || op == Op::kMul) &&
         (type == DType::kFloat16 || target_.generation >= 90);
}

// x86's bfloat16 conversion flushes subnormals, so it is of no use.
bool Halves::Converts(DType type) const {
  if (target_.is_gpu()) return IsHalf(type);
  return type == DType::kFloat16 && absl::StrContains(target_.features, "+f16c");
}

Expr Halves::Widen(Expr half) {
  if (half->op == Op::kConstant) return Cast(DType::kFloat32, half);
  if (const auto known = wide_.find(half); known != wide_.end()) return known->second;
  if (Converts(half->dtype)) return half->pool->Intern(Op::kWiden, DType::kFloat32, {&half, 1});
  if (half->dtype == DType::kFloat16) return WidenFloat16ByBits(half);
  return AsFloat32(HalfAsInt32(half) << 16);
}

Expr Halves::FromFloat8(DType type, Expr value) {
  if (value->op == Op::kConstant) return Cast(type, value);
  const bool scaled = !target_.is_gpu() && value->dtype == DType::kFloat8E4M3FN;
  Expr half;
  if (target_.is_gpu()) {
    half = value->pool->Intern(Op::kWiden, DType::kFloat16, {&value, 1});
  } else if (scaled) {
    half = E4M3AsScaledFloat16(value);
  } else {
    half = Bitcast(DType::kFloat16, Cast(DType::kUInt16, Bitcast(DType::kUInt8, value)) << 8);
  }
  if (type == DType::kFloat16 && !scaled) return half;
  Expr wide = Widen(half);
  if (scaled) wide = wide * ConstantLike(wide, kE4M3Scale);
  return IsHalf(type) ? Narrow(type, wide) : wide;
}

Expr Halves::Round(DType type, Expr value) {
  // A GPU converts integers at an eighth of the rate at which it does arithmetic.
  if (const int bits = BitsOfByte(value);
      bits > 0 && IsHalf(type) && value->lanes >= 4 && HasInstruction(Op::kSub, type)) {
    if (ByteSize(value->dtype) > 1) value = Cast(DType::kUInt8, value);
    return value->pool->Intern(Op::kWidenBytes, type, {&value, 1}, bits);
  }
  value = Float32StandIn(type, value);
  if (value->op == Op::kConstant) return Cast(type, value);
  if (Converts(type)) return value->pool->Intern(Op::kNarrow, type, {&value, 1});
  if (type != DType::kBFloat16) return RoundByBits(type, value);
  const Expr bits = RoundedBFloat16Bits(value);
  const Expr half = UpperHalf(bits);
  wide_.emplace(half, AsFloat32(bits & ~int64_t{0xffff}));
  return half;
}

Expr Halves::Narrow(DType type, Expr value) {
  const bool truncates = type == DType::kBFloat16 && !Converts(type);
  const Expr half = truncates ? UpperHalf(BitsOf(value)) : Round(type, value);
  wide_.emplace(half, value);
  return half;
}

Expr Halves::Choose(Expr condition, Expr a, Expr b) {
  const Expr half = Select(condition, a, b);
  // Lanes that share a word cost more to choose between than whole registers do.
  const bool wide_is_cheaper =
      wide_.contains(a) || wide_.contains(b) || a->op == Op::kConstant || b->op == Op::kConstant;
  if (wide_is_cheaper && half->op == Op::kSelect) {
    const Expr wide = Select(condition, Widen(a), Widen(b));
    wide_.emplace(half, wide);
  }
  return half;
}

}  // namespace kiln
