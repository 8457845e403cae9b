#include "ir/expr/dtype.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>

namespace kiln {
namespace {

// The exponent of the binade that holds `value`; subnormals share the lowest.
int ExponentOf(const DTypeInfo& format, double value) {
  return std::max(std::ilogb(value), 1 - format.bias());
}

}  // namespace

std::optional<DType> DTypeNamed(std::string_view name) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

double GreatestFinite(DType type) {
  const DTypeInfo& format = Info(type);
  const int64_t bits = format.overflow_bits() - 1;
  const int64_t one = int64_t{1} << format.fraction_bits;
  return std::ldexp(static_cast<double>(one + (bits % one)),
                    static_cast<int>(bits / one) - format.bias() - format.fraction_bits);
}

double RoundTo(DType type, double value) {
  if (type == DType::kFloat64 || value == 0 || std::isnan(value)) return value;
  const DTypeInfo& format = Info(type);
  double rounded = value;
  if (std::isfinite(value)) {
    // IEEE's remainder rounds ties to even whatever the host's rounding mode.
    rounded -=
        std::remainder(value, std::ldexp(1.0, ExponentOf(format, value) - format.fraction_bits));
  }
  if (std::abs(rounded) > GreatestFinite(type)) {
    using Limits = std::numeric_limits<double>;
    rounded = format.has_infinity ? Limits::infinity() : Limits::quiet_NaN();
  }
  return std::copysign(rounded, value);
}

int64_t WrapTo(DType type, int64_t value) {
  if (type == DType::kBool) return value != 0 ? 1 : 0;
  const int unused_bits = 64 - Info(type).bits;
  const uint64_t high = static_cast<uint64_t>(value) << unused_bits;
  return IsUnsigned(type) ? static_cast<int64_t>(high >> unused_bits)
                          : static_cast<int64_t>(high) >> unused_bits;
}

uint16_t ShortFloatBits(DType type, double value) {
  const DTypeInfo& format = Info(type);
  int64_t magnitude = 0;
  if (std::isnan(value)) {
    magnitude = format.overflow_bits() | (1 << (format.fraction_bits - 1));
  } else if (std::isinf(value)) {
    magnitude = format.overflow_bits();
  } else if (value != 0) {
    const int exponent = ExponentOf(format, value);
    // The leading one, which subnormals lack, carries into the exponent field.
    magnitude = ((exponent + format.bias() - 1) << format.fraction_bits) +
                static_cast<int>(std::ldexp(std::abs(value), format.fraction_bits - exponent));
  }
  return static_cast<uint16_t>(magnitude | (std::signbit(value) ? 1 << (format.bits - 1) : 0));
}

}  // namespace kiln
