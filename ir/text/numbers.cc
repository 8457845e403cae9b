#include "ir/text/numbers.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace kiln {
namespace {

template <typename Real>
std::string Shortest(Real value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

double FloatOfBits(DType type, uint64_t bits) {
  if (type == DType::kFloat64) return std::bit_cast<double>(bits);
  const DTypeInfo& format = Info(type);
  const uint64_t sign = uint64_t{1} << (format.bits - 1);
  const auto magnitude = static_cast<int64_t>(bits & (sign - 1));
  const int64_t one = int64_t{1} << format.fraction_bits;
  const auto exponent = static_cast<int>(magnitude / one);
  const int64_t significand = (magnitude % one) + (exponent > 0 ? one : 0);
  double value = std::ldexp(static_cast<double>(significand),
                            (exponent > 0 ? exponent : 1) - format.bias() - format.fraction_bits);
  if (magnitude >= format.overflow_bits()) {
    const bool is_infinite = format.has_infinity && magnitude == format.overflow_bits();
    using Limits = std::numeric_limits<double>;
    value = is_infinite ? Limits::infinity() : Limits::quiet_NaN();
  }
  return (bits & sign) != 0 ? -value : value;
}

std::optional<uint64_t> ReadBits(DType type, std::string_view text) {
  if (type == DType::kBool) {
    return text == "true" || text == "false" ? std::optional<uint64_t>(text == "true")
                                             : std::nullopt;
  }
  if (!IsFloat(type)) return ReadInteger(type, text);
  if (text.starts_with("0x")) {
    const std::optional<uint64_t> bits = ParseNumber<uint64_t>(text.substr(2), 16);
    return bits && static_cast<int>(std::bit_width(*bits)) <= Info(type).bits ? bits : std::nullopt;
  }
  const std::optional<double> read = ReadFloat(text);
  if (!read) return std::nullopt;
  const double value = RoundTo(type, *read);
  if (IsShortFloat(type)) return ShortFloatBits(type, value);
  return type == DType::kFloat64 ? std::bit_cast<uint64_t>(value)
                                 : std::bit_cast<uint32_t>(static_cast<float>(value));
}

}  // namespace

std::string FloatText(DType type, double value) {
  if (std::isnan(value)) {
    const auto bits = std::bit_cast<uint64_t>(value);
    const bool usual = bits == std::bit_cast<uint64_t>(std::numeric_limits<double>::quiet_NaN());
    return usual ? "nan" : absl::StrFormat("0x%016x", bits);
  }
  if (type != DType::kFloat64) {
    // The reader rounds twice, through a double, which a few short forms do not survive.
    std::string text = Shortest(static_cast<float>(value));
    double read = 0;
    std::from_chars(text.data(), text.data() + text.size(), read);
    if (RoundTo(type, read) == value) return text;
  }
  return Shortest(value);
}

std::optional<double> ReadFloat(std::string_view text) {
  if (text == "nan") return std::numeric_limits<double>::quiet_NaN();
  if (!text.starts_with("0x")) return ParseNumber<double>(text);
  const std::optional<uint64_t> bits = ParseNumber<uint64_t>(text.substr(2), 16);
  return bits ? std::optional(std::bit_cast<double>(*bits)) : std::nullopt;
}

std::optional<int64_t> ReadInteger(DType type, std::string_view text) {
  if (type == DType::kUInt64) return ParseNumber<uint64_t>(text);
  const std::optional<int64_t> value = ParseNumber<int64_t>(text);
  if (!value || type == DType::kBool) return std::nullopt;
  return type == DType::kIndex || WrapTo(type, *value) == *value ? value : std::nullopt;
}

std::string ElementText(DType type, std::string_view bytes) {
  uint64_t bits = 0;
  std::memcpy(&bits, bytes.data(), bytes.size());
  if (type == DType::kBool) return bits != 0 ? "true" : "false";
  if (IsUnsigned(type)) return absl::StrCat(bits);
  if (IsSigned(type)) return absl::StrCat(WrapTo(type, static_cast<int64_t>(bits)));
  const double value = FloatOfBits(type, bits);
  return std::isnan(value) ? absl::StrFormat("0x%x", bits) : FloatText(type, value);
}

std::optional<std::string> ReadElement(DType type, std::string_view text) {
  const std::optional<uint64_t> bits = ReadBits(type, text);
  if (!bits) return std::nullopt;
  return std::string(reinterpret_cast<const char*>(&*bits), ByteSize(type));
}

}  // namespace kiln
