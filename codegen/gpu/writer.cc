#include "codegen/gpu/writer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "codegen/support/index_width.h"

namespace kiln {
namespace {

using absl::StrCat;

constexpr size_t kColumns = 100;

// C has no negative literals, so the least integer of a type cannot be written directly.
template <typename Integer>
std::string SignedLiteral(Integer value) {
  const char* suffix = sizeof(Integer) == 8 ? "ll" : "";
  if (value == std::numeric_limits<Integer>::min()) return StrCat("(", value + 1, suffix, " - 1)");
  return value < 0 ? StrCat("(", value, suffix, ")") : StrCat(value, suffix);
}

// Multiplying the bits of a short float by this fills a word with copies of it.
uint32_t Copier(DType type) { return IsHalf(type) ? 0x10001U : 0x1010101U; }

std::string FloatLiteral(DType type, double value) {
  if (IsShortFloat(type))
    return absl::StrFormat("0x%08xu", ShortFloatBits(type, value) * Copier(type));
  const bool single = type == DType::kFloat32;
  if (!std::isfinite(value)) {
    return single ? absl::StrFormat("kiln_f32(%#xu)",
                                    std::bit_cast<uint32_t>(static_cast<float>(value)))
                  : absl::StrFormat("kiln_f64(%#xull)", std::bit_cast<uint64_t>(value));
  }
  std::string text = absl::StrFormat("%.*g", single ? 9 : 17, value);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  if (single) text += 'f';
  return std::signbit(value) ? StrCat("(", text, ")") : text;
}

// How many bytes each piece holds when no piece holds more than one part.
int NaturalBytes(DType type) { return IsShortFloat(type) ? 4 : std::min(ByteSize(type), 4); }

}  // namespace

ValueParts MakeParts(int count, absl::FunctionRef<std::string(int)> part) {
  ValueParts parts;
  parts.reserve(count);
  for (int i = 0; i < count; ++i) parts.push_back(part(i));
  return parts;
}

const char* MemoryType(DType type) {
  if (type == DType::kFloat32) return "float";
  if (type == DType::kFloat64) return "double";
  constexpr const char* kIntegers[2][4] = {{"u8", "u16", "u32", "u64"},
                                           {"i8", "i16", "i32", "i64"}};
  return kIntegers[IsSigned(type) ? 1 : 0][std::countr_zero(static_cast<unsigned>(ByteSize(type)))];
}

std::string Literal(Expr constant) {
  const DType type = constant->dtype;
  const int64_t value = constant->payload;
  if (IsFloat(type)) return FloatLiteral(type, std::bit_cast<double>(value));
  if (type == DType::kBool) return value != 0 ? "true" : "false";
  if (type == DType::kUInt64) return StrCat(static_cast<uint64_t>(value), "ull");
  if (type == DType::kUInt32) return StrCat(value, "u");
  return ByteSize(type) == 8 ? SignedLiteral(value) : SignedLiteral(static_cast<int32_t>(value));
}

Bits ToBits(DType type, const ValueParts& parts) {
  Bits bits{.bytes = NaturalBytes(type)};
  for (const std::string& part : parts) {
    if (ByteSize(type) == 8) {
      const std::string whole = StrCat(IsFloat(type) ? "kiln_f64_bits(" : "(u64)(", part, ")");
      bits.pieces.push_back(StrCat("(u32)", whole));
      bits.pieces.push_back(StrCat("(u32)(", whole, " >> 32)"));
    } else if (IsFloat(type)) {
      bits.pieces.push_back(IsShortFloat(type) ? part : StrCat("kiln_f32_bits(", part, ")"));
    } else {
      bits.pieces.push_back(
          StrCat(bits.bytes == 4 ? "" : "(u32)", "(u", 8 * bits.bytes, ")", part));
    }
  }
  return bits;
}

ValueParts FromBits(DType type, int lanes, const Bits& bits) {
  if (IsShortFloat(type) && lanes == 1) {
    return {absl::StrFormat("(%s * %#xu)", Regroup(bits, ByteSize(type)).pieces[0], Copier(type))};
  }
  const ValueParts pieces = Regroup(bits, NaturalBytes(type)).pieces;
  return MakeParts(PartCount(type, lanes), [&](size_t i) {
    if (type == DType::kBool) return StrCat("(", pieces[i], " != 0)");
    if (type == DType::kFloat32) return StrCat("kiln_f32(", pieces[i], ")");
    if (ByteSize(type) < 8) return pieces[i];
    return StrCat(IsFloat(type) ? "kiln_f64" : "", "((u64)", pieces[2 * i + 1], " << 32 | ",
                  pieces[2 * i], ")");
  });
}

Bits Regroup(const Bits& bits, int bytes) {
  if (bytes == bits.bytes) return bits;
  Bits result{.bytes = bytes};
  if (bytes < bits.bytes) {
    for (const std::string& piece : bits.pieces) {
      for (int at = 0; at < bits.bytes; at += bytes) {
        result.pieces.push_back(StrCat("(", piece, at > 0 ? StrCat(" >> ", 8 * at) : "",
                                       bytes == 1 ? " & 0xff)" : " & 0xffff)"));
      }
    }
    return result;
  }
  const size_t group = bytes / bits.bytes;
  for (size_t first = 0; first < bits.pieces.size(); first += group) {
    std::string joined = StrCat("(", bits.pieces[first]);
    for (size_t i = 1; i < group && first + i < bits.pieces.size(); ++i) {
      absl::StrAppend(&joined, " | ", bits.pieces[first + i], " << ", 8 * i * bits.bytes);
    }
    result.pieces.push_back(joined + ")");
  }
  return result;
}

ValueParts Permute(DType type, const ValueParts& parts, int lanes,
                   absl::FunctionRef<int(int)> source) {
  const ValueParts from = IsShortFloat(type) ? Regroup({parts, 4}, ByteSize(type)).pieces : parts;
  const ValueParts to = MakeParts(lanes, [&](int lane) { return from[source(lane)]; });
  return IsShortFloat(type) ? FromBits(type, lanes, {to, ByteSize(type)}) : to;
}

const char* GpuWriter::TypeOf(Expr expr) const {
  if (expr->dtype == DType::kBool) return "bool";
  if (IsShortFloat(expr->dtype)) return "u32";
  return IsNarrow(expr) ? "i32" : MemoryType(expr->dtype);
}

Expr GpuWriter::ReciprocalOf(Expr divisor) const {
  const auto found = std::ranges::find(kernel_.reciprocals, divisor, &std::pair<Expr, Expr>::first);
  return found == kernel_.reciprocals.end() ? Expr() : found->second;
}

const std::string& GpuWriter::Part(Expr expr, int part) const {
  const ValueParts& parts = values_[expr];
  return parts[parts.size() == 1 ? 0 : part];
}

std::string GpuWriter::Operand(Expr expr, int part, bool narrow, Op user) const {
  if (!narrow || expr->dtype != DType::kIndex || IsNarrow(expr)) return Part(expr, part);
  if (expr->op == Op::kConstant) return SignedLiteral(NarrowConstant(expr->payload, user));
  return StrCat("(i32)", Part(expr, part));
}

ValueParts GpuWriter::Declare(const char* type, const ValueParts& initial, bool constant) {
  const std::string name = NewName();
  ValueParts names;
  std::string line = StrCat(constant ? "const " : "", type);
  for (size_t i = 0; i < initial.size(); ++i) {
    names.push_back(initial.size() == 1 ? name : StrCat(name, "_", i));
    const std::string next =
        StrCat(" ", names[i], " = ", initial[i], i + 1 < initial.size() ? "," : ";");
    if (i > 0 && 2 * depth_ + line.size() + next.size() > kColumns) {
      Line(line);
      line = "   ";
    }
    line += next;
  }
  Line(line);
  return names;
}

void GpuWriter::Block(const std::string& head, absl::FunctionRef<void()> body) {
  Line(head, " {");
  ++depth_;
  values_.InScope(body);
  --depth_;
  Line("}");
}

}  // namespace kiln
