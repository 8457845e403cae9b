// The wording of a stub's errors.
#include <array>
#include <cstdarg>
#include <cstdio>
#include <string>

#include "runtime/stub/frame.h"
#include "runtime/support/exceptions.h"

namespace kiln::stub {

// NOLINTNEXTLINE(modernize-avoid-variadic-functions): the compiler checks these formats.
KilnStatus Fail(Frame& frame, KilnStatus status, const char* format, ...) {
  // On the stack, so that it can report a lack of memory. Tables hold only short texts.
  std::array<char, 2048> message;
  const int start =
      std::snprintf(message.data(), message.size(), "%s: ", TextAt(frame, frame.header->name));
  va_list parts;
  va_start(parts, format);
  std::vsnprintf(message.data() + start, message.size() - start, format, parts);
  va_end(parts);
  frame.context->report(frame.context, status, message.data());
  return frame.status = status;
}

KilnStatus Fail(Frame& frame, const std::exception& exception) {
  return frame.status = runtime::ReportException(frame.context, exception);
}

std::string Describe(std::span<const int64_t> numbers) {
  std::string text = "(";
  for (const int64_t number : numbers) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(number);
  }
  return text + (numbers.size() == 1 ? ",)" : ")");
}

std::string Describe(KilnDataType type) {
  constexpr int kComplex = 5;
  const std::string bits = std::to_string(type.bits);
  const std::string lanes = type.lanes == 1 ? "" : " with " + std::to_string(type.lanes) + " lanes";
  switch (type.code) {
    case KILN_INT:
      return "int" + bits + lanes;
    case KILN_UINT:
      return "uint" + bits + lanes;
    case KILN_FLOAT:
      return "float" + bits + lanes;
    case KILN_BFLOAT:
      return "bfloat" + bits + lanes;
    case KILN_FLOAT8_E4M3FN:
      return "float" + bits + "_e4m3fn" + lanes;
    case KILN_FLOAT8_E5M2:
      return "float" + bits + "_e5m2" + lanes;
    case kComplex:
      return "complex" + bits + lanes;
    case KILN_BOOL:
      return "bool" + (type.bits == 8 ? "" : bits) + lanes;
    default:
      return "code " + std::to_string(type.code) + " of " + bits + " bits" + lanes;
  }
}

std::string Describe(KilnDevice device) {
  switch (device.type) {
    case KILN_CPU:
      return "cpu";
    case KILN_CUDA:
      return "cuda:" + std::to_string(device.id);
    case KILN_ROCM:
      return "hip:" + std::to_string(device.id);
    default:
      return "a device of type " + std::to_string(device.type);
  }
}

const char* Describe(Kind kind) {
  constexpr std::array kNames = {"a tensor", "an int", "a bool", "a float", "an object"};
  return kNames[static_cast<size_t>(kind)];
}

const char* DescribeKindOf(const KilnValue& value) {
  constexpr std::array kNames = {"nothing", "an int", "a float", "a tensor", "an object"};
  const auto kind = static_cast<size_t>(value.kind);
  return kind < kNames.size() ? kNames[kind] : "a value of an unknown kind";
}

}  // namespace kiln::stub
