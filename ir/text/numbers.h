// Numbers in .kir text: the constants of expressions, and the elements of tables.
#pragma once

#include <charconv>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "ir/expr/dtype.h"

namespace kiln {

template <typename Number, typename... Base>
std::optional<Number> ParseNumber(std::string_view text, Base... base) {
  Number number{};
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(std::to_address(text.begin()), end, number, base...);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return number;
}

std::string FloatText(DType type, double value);
std::optional<double> ReadFloat(std::string_view text);
std::optional<int64_t> ReadInteger(DType type, std::string_view text);

// Both keep every bit of an element: a NaN is written as the bits of its own type, in hexadecimal.
std::string ElementText(DType type, std::string_view bytes);
std::optional<std::string> ReadElement(DType type, std::string_view text);

}  // namespace kiln
