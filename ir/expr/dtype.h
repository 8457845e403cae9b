// The one table of element types. Python reads it too.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace kiln {

// Saved programs hold the numbers of the element types, so a new one goes just before kIndex.
enum class DType : uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3FN,
  kFloat8E5M2,
  // Sizes and positions: exact integers that never wrap, so algebra may rearrange them. Lowering
  // picks their machine width. No tensor holds them.
  kIndex,
};

// The types that a tensor can hold are numbered from 0 up to this.
inline constexpr size_t kElementTypeCount = static_cast<size_t>(DType::kIndex);

// With NumPy's letters.
enum class DTypeKind : char { kBool = 'b', kSigned = 'i', kUnsigned = 'u', kFloat = 'f' };

struct DTypeInfo {
  std::string_view name;  // as in NumPy, ml_dtypes and PyTorch
  DTypeKind kind;
  int bits;  // in memory
  uint8_t dlpack_code;

  // Floats only.
  int exponent_bits = 0;
  int fraction_bits = 0;
  // Without it, the greatest exponent holds numbers too, and only its greatest fraction is NaN.
  bool has_infinity = false;

  constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  // The bits of what too great a magnitude becomes: infinity, or else NaN. All below are finite.
  constexpr int64_t overflow_bits() const {
    const int64_t top = ((int64_t{1} << exponent_bits) - 1) << fraction_bits;
    return has_infinity ? top : top | ((int64_t{1} << fraction_bits) - 1);
  }
};

inline constexpr std::array<DTypeInfo, kElementTypeCount + 1> kDTypes = {{
    {"bool", DTypeKind::kBool, 8, 6},
    {"int8", DTypeKind::kSigned, 8, 0},
    {"int16", DTypeKind::kSigned, 16, 0},
    {"int32", DTypeKind::kSigned, 32, 0},
    {"int64", DTypeKind::kSigned, 64, 0},
    {"uint8", DTypeKind::kUnsigned, 8, 1},
    {"uint16", DTypeKind::kUnsigned, 16, 1},
    {"uint32", DTypeKind::kUnsigned, 32, 1},
    {"uint64", DTypeKind::kUnsigned, 64, 1},
    {"float16", DTypeKind::kFloat, 16, 2, 5, 10, true},
    {"bfloat16", DTypeKind::kFloat, 16, 4, 8, 7, true},
    {"float32", DTypeKind::kFloat, 32, 2, 8, 23, true},
    {"float64", DTypeKind::kFloat, 64, 2, 11, 52, true},
    {"float8_e4m3fn", DTypeKind::kFloat, 8, 10, 4, 3, false},
    {"float8_e5m2", DTypeKind::kFloat, 8, 12, 5, 2, true},
    {"index", DTypeKind::kSigned, 64, 0},
}};

constexpr const DTypeInfo& Info(DType type) { return kDTypes[static_cast<size_t>(type)]; }

constexpr std::string_view Name(DType type) { return Info(type).name; }
std::optional<DType> DTypeNamed(std::string_view name);

constexpr int ByteSize(DType type) { return Info(type).bits / 8; }

constexpr bool IsUnsigned(DType type) { return Info(type).kind == DTypeKind::kUnsigned; }
constexpr bool IsSigned(DType type) { return Info(type).kind == DTypeKind::kSigned; }
constexpr bool IsInteger(DType type) { return IsSigned(type) || IsUnsigned(type); }
constexpr bool IsFloat(DType type) { return Info(type).kind == DTypeKind::kFloat; }
constexpr bool IsHalf(DType type) { return IsFloat(type) && ByteSize(type) == 2; }
// These are for storage: they are moved, selected, cast and bitcast, and have no arithmetic.
constexpr bool IsFloat8(DType type) { return IsFloat(type) && ByteSize(type) == 1; }
// Generated code holds these as their bits.
constexpr bool IsShortFloat(DType type) { return IsFloat(type) && ByteSize(type) < 4; }

// The greatest finite value of a floating type.
double GreatestFinite(DType type);

// The nearest value of a floating type, ties to even. Without infinities, overflow gives NaN.
double RoundTo(DType type, double value);

// The low bits of `value` as an integer type, extended to 64 bits by that type's signedness.
int64_t WrapTo(DType type, int64_t value);

// The bits that hold `value`, which must be a value of the short floating type.
uint16_t ShortFloatBits(DType type, double value);

}  // namespace kiln
