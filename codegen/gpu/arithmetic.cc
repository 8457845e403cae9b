#include "codegen/gpu/arithmetic.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "codegen/support/libm.h"
#include "ir/expr/build.h"

namespace kiln {
namespace {

using absl::StrCat;

// The functions named *Form give C for one part of a node, with $0, $1 and $2 for its operands.
// They give "" for what they cannot do.

std::string CallForm(const std::string& function, Expr node) {
  constexpr const char* kArguments[] = {"($0)", "($0, $1)", "($0, $1, $2)"};
  return function.empty() ? "" : function + kArguments[node->operands.size() - 1];
}

std::string OperatorForm(Expr node) {
  switch (node->op) {
    case Op::kSelect:
      return "$0 ? $1 : $2";
    case Op::kAdd:
      return "$0 + $1";
    case Op::kSub:
      return "$0 - $1";
    case Op::kMul:
      return "$0 * $1";
    case Op::kDiv:
    case Op::kTruncDiv:
      return "$0 / $1";
    case Op::kNeg:
      return "-$0";
    case Op::kAnd:
      return "$0 & $1";
    case Op::kOr:
      return "$0 | $1";
    case Op::kXor:
      return "$0 ^ $1";
    case Op::kNot:
      return node->dtype == DType::kBool ? "!$0" : "~$0";
    case Op::kShiftRight:
      return "$0 >> $1";
    case Op::kEqual:
      return "$0 == $1";
    case Op::kNotEqual:
      return "$0 != $1";
    case Op::kLess:
      return "$0 < $1";
    case Op::kLessEqual:
      return "$0 <= $1";
    default:
      return "";
  }
}

std::string FloatForm(Expr node) {
  const bool single = node->dtype == DType::kFloat32;
  switch (node->op) {
    case Op::kMin:
      return single ? "kiln_min($0, $1)" : "$0 < $1 || $0 != $0 ? $0 : $1";
    case Op::kMax:
      return single ? "kiln_max($0, $1)" : "$0 > $1 || $0 != $0 ? $0 : $1";
    case Op::kRsqrt:
      return "kiln_rsqrt($0)";
    case Op::kFastLog:
    case Op::kFastSin:
    case Op::kFastCos:
      return StrCat("kiln_", std::string(Info(node->op).name), "($0)");
    case Op::kApproxExp2:
      return "kiln_approx_exp2($0)";
    case Op::kApproxReciprocal:
      return "kiln_approx_reciprocal($0)";
    case Op::kApproxDiv:
      return "kiln_approx_divide($0, $1)";
    default:
      const std::string form = OperatorForm(node);
      return form.empty() ? CallForm(LibmName(node->op, node->dtype), node) : form;
  }
}

const char* HalfName(DType type) { return type == DType::kFloat16 ? "f16" : "bf16"; }

std::string PairForm(Expr node) {
  if (node->op == Op::kSelect) return OperatorForm(node);
  constexpr Op kPaired[] = {Op::kAdd, Op::kSub, Op::kMul, Op::kMin, Op::kMax};
  if (!IsHalf(node->dtype) || std::ranges::count(kPaired, node->op) == 0) return "";
  return StrCat("kiln_", std::string(Info(node->op).name), "_", HalfName(node->dtype),
                "x2($0, $1)");
}

std::string IndexDivisionForm(Expr node, int bits) {
  const bool wants_quotient = node->op == Op::kFloorDiv;
  const int64_t known = IntegerOf(node[1]).value_or(0);
  if (known > 0 && known <= INT32_MAX && std::has_single_bit(static_cast<uint64_t>(known))) {
    return wants_quotient ? StrCat("$0 >> ", std::countr_zero(static_cast<uint64_t>(known)))
                          : StrCat("$0 & ", known - 1);
  }
  const std::string as_unsigned = StrCat("(u", bits, ")");
  if (node[0]->facts.min >= 0 && node[1]->facts.min >= 0) {
    // Facts need not hold under a false guard.
    return StrCat(as_unsigned, wants_quotient ? "$0 / " : "$0 % ",
                  known > 0 ? "$1" : "($1 ? $1 : 1)");
  }
  const std::string quotient = StrCat("kiln_floor_div", bits, "($0, $1)");
  return wants_quotient ? quotient : StrCat("$0 - ", as_unsigned, "$1 * ", quotient);
}

std::string ByReciprocalForm(Expr node, const std::string& reciprocal) {
  const std::string quotient =
      node[0]->facts.min >= 0 ? StrCat("kiln_divide($0, ", reciprocal, ")")
                              : StrCat("(kiln_divide($0 ^ $0 >> 31, ", reciprocal, ") ^ $0 >> 31)");
  return node->op == Op::kFloorDiv ? quotient : StrCat("$0 - (u32)$1 * ", quotient);
}

// Plain signed arithmetic then tells the compiler so.
bool NeverOverflows(Expr node, int bits) {
  const int64_t limit = bits == 32 ? INT32_MAX : Facts::kUnbounded - 1;
  auto fits = [&](Expr expr) { return expr->facts.min >= -limit && expr->facts.max <= limit; };
  return node->dtype == DType::kIndex && fits(node) && std::ranges::all_of(node->operands, fits);
}

// `bits` is the width that C computes in.
std::string IntegerForm(Expr node, int bits) {
  const std::string as_unsigned = NeverOverflows(node, bits) ? "" : StrCat("(u", bits, ")");
  switch (node->op) {
    case Op::kAdd:
    case Op::kSub:
    case Op::kMul:
      return as_unsigned + OperatorForm(node);
    case Op::kShiftLeft:
      return as_unsigned + "$0 << $1";
    case Op::kNeg:
      return StrCat("-", as_unsigned, "$0");
    case Op::kAbs:
      return StrCat("$0 < 0 ? -", as_unsigned, "$0 : $0");
    case Op::kMin:
      return "$0 < $1 ? $0 : $1";
    case Op::kMax:
      return "$0 > $1 ? $0 : $1";
    case Op::kRem:
      return "$0 % $1";
    case Op::kPow:
      return node->dtype == DType::kUInt64 ? "kiln_power($0, $1)" : "";
    case Op::kFloorDiv:
    case Op::kMod:
      return node->dtype == DType::kIndex ? IndexDivisionForm(node, bits) : "";
    default:
      return OperatorForm(node);
  }
}

// Each part from the same part of each operand.
ValueParts ByParts(const GpuWriter& writer, Expr node) {
  const DType type = node->operands.back()->dtype;
  const bool narrow = writer.IsNarrow(node) || std::ranges::any_of(node->operands, [&](Expr e) {
                        return writer.IsNarrow(e);
                      });
  const bool divides = narrow && (node->op == Op::kFloorDiv || node->op == Op::kMod);
  std::string form;
  if (const Expr reciprocal = divides ? writer.ReciprocalOf(node[1]) : Expr()) {
    form = ByReciprocalForm(node, writer.Part(reciprocal, 0));
  } else if (IsFloat(type)) {
    form = IsShortFloat(type) ? PairForm(node) : FloatForm(node);
  } else {
    form = IntegerForm(node, ByteSize(type) == 8 && !narrow ? 64 : 32);
  }
  if (form.empty()) return {};
  return MakeParts(PartCount(node->dtype, node->lanes), [&](int part) {
    std::string operands[3];
    for (size_t i = 0; i < node->operands.size(); ++i) {
      operands[i] = writer.Operand(node[i], part, narrow, node->op);
    }
    return absl::Substitute(form, operands[0], operands[1], operands[2]);
  });
}

ValueParts SelectPacked(const GpuWriter& writer, Expr node) {
  const int bits = Info(node->dtype).bits;
  const int together = std::min<int>(LanesPerPart(node->dtype), node->lanes);
  return MakeParts(PartCount(node->dtype, node->lanes), [&](int word) {
    const ValueParts lanes = MakeParts(together, [&](int lane) {
      return absl::StrFormat("(%s ? %s : %s) & %#xu", writer.Part(node[0], together * word + lane),
                             writer.Part(node[1], word), writer.Part(node[2], word),
                             ((1U << bits) - 1) << (bits * lane));
    });
    return absl::StrJoin(lanes, " | ");
  });
}

ValueParts WidenFloat8(const GpuWriter& writer, Expr value) {
  return MakeParts(PartCount(DType::kFloat16, value->lanes), [&](int word) {
    return StrCat(value->dtype == DType::kFloat8E5M2 ? "kiln_widen_e5m2(" : "kiln_widen_e4m3(",
                  writer.Part(value, word / 2), word % 2 == 0 ? ", false)" : ", true)");
  });
}

// A bfloat16 is the upper half of a float32, which spares the slow conversion unit.
ValueParts Widen(const GpuWriter& writer, Expr half) {
  constexpr const char* kForms[2][2] = {{"kiln_f16_low($0)", "kiln_f16_high($0)"},
                                        {"kiln_f32($0 << 16)", "kiln_f32($0 & 0xffff0000u)"}};
  return MakeParts(half->lanes, [&](int lane) {
    return absl::Substitute(kForms[half->dtype == DType::kFloat16 ? 0 : 1][lane % 2],
                            writer.Part(half, lane / 2));
  });
}

ValueParts Narrow(const GpuWriter& writer, Expr node) {
  return MakeParts(PartCount(node->dtype, node->lanes), [&](int word) {
    return StrCat("kiln_pack_", HalfName(node->dtype), "(", writer.Part(node[0], 2 * word), ", ",
                  writer.Part(node[0], 2 * word + 1), ")");
  });
}

// The bytes of `bytes`, four to a word. Masks and shifts then take one instruction for all four.
ValueParts WordsOf(const GpuWriter& writer, Expr bytes, int lanes) {
  const bool shifts = bytes->op == Op::kShiftRight && bytes->dtype == DType::kUInt8;
  const std::optional<int64_t> known =
      shifts || bytes->op == Op::kAnd ? IntegerOf(bytes[1]) : std::nullopt;
  if (!known) {
    const ValueParts parts = MakeParts(lanes, [&](int lane) { return writer.Part(bytes, lane); });
    return Regroup(ToBits(bytes->dtype, parts), 4).pieces;
  }
  const auto mask = static_cast<uint32_t>(0xff & (shifts ? 0xff >> *known : *known)) * 0x01010101U;
  ValueParts words = WordsOf(writer, bytes[0], lanes);
  for (std::string& word : words)
    word = StrCat("(", word, shifts ? StrCat(" >> ", *known) : "", " & ", mask, "u)");
  return words;
}

// A byte becomes the significand of a power of two, which is then subtracted. A bfloat16 has room
// for only 7 bits, so the eighth chooses what is subtracted.
ValueParts WidenBytes(GpuWriter& writer, Expr node) {
  const bool is_whole = (node->payload & 0xff) == 8;
  const bool is_signed = IsSigned(node[0]->dtype) && is_whole;
  const int64_t zeros = (node->payload >> 8) * 0x10001;
  const char* form = "kiln_sub_bf16x2(kiln_permute($0, 0x43u, $1), 0x43004300u + $2)";
  if (node->dtype == DType::kFloat16) {
    form = is_signed ? "kiln_sub_f16x2(kiln_permute($0 ^ 0x80808080u, 0x64u, $1), 0x64806480u + $2)"
                     : "kiln_sub_f16x2(kiln_permute($0, 0x64u, $1), 0x64006400u + $2)";
  } else if (is_signed) {
    form =
        "kiln_sub_bf16x2(kiln_permute($0 & 0x7f7f7f7fu, 0x43u, $1), "
        "kiln_permute($0 & 0x80808080u, 0x43u, $1))";
  } else if (is_whole) {
    form =
        "kiln_add_bf16x2(kiln_permute($0 & 0x7f7f7f7fu, 0x43u, $1), "
        "kiln_sub_bf16x2(kiln_permute($0 & 0x80808080u, 0x43u, $1), 0x43804380u))";
  }
  const ValueParts words = writer.Declare("u32", WordsOf(writer, node[0], node->lanes));
  return MakeParts(node->lanes / 2, [&](int pair) {
    return absl::Substitute(form, words[pair / 2], pair % 2 == 0 ? "0x4140" : "0x4342", zeros);
  });
}

ValueParts MultiplyTile(GpuWriter& writer, Expr node) {
  const ValueParts sums = writer.Declare(
      "float", MakeParts(node->lanes, [&](int lane) { return writer.Part(node[0], lane); }), false);
  for (int word = 0; word < node->payload / 2; word += 2) {
    ValueParts arguments = sums;
    for (Expr terms : node->operands.subspan(1)) {
      arguments.insert(arguments.end(), {writer.Part(terms, word), writer.Part(terms, word + 1)});
    }
    writer.Line("kiln_tile_product_", HalfName(node[1]->dtype), "(", absl::StrJoin(arguments, ", "),
                ");");
  }
  return sums;
}

ValueParts Convert(const GpuWriter& writer, Expr node) {
  if (IsShortFloat(node->dtype) || IsShortFloat(node[0]->dtype)) return {};
  return MakeParts(node->lanes, [&](int lane) {
    return StrCat("(", writer.TypeOf(node), ")", writer.Part(node[0], lane));
  });
}

ValueParts ShuffleWords(GpuWriter& writer, Expr node) {
  const DType type = writer.IsNarrow(node) ? DType::kInt32 : node->dtype;
  Bits bits = ToBits(type, writer.values()[node[0]]);
  for (std::string& piece : bits.pieces) {
    piece = StrCat("kiln_shuffle(", piece, ", ", node->payload, ")");
  }
  bits.pieces = writer.Declare("u32", bits.pieces);
  return FromBits(type, node->lanes, bits);
}

ValueParts MoveLanes(GpuWriter& writer, Expr node) {
  const auto payload = static_cast<int>(node->payload);
  return Permute(node->dtype, writer.values()[node[0]], node->lanes,
                 [&](int lane) { return lane ^ payload; });
}

// `source` gives a position in the operands, laid end to end.
ValueParts GatherLanes(GpuWriter& writer, Expr node, absl::FunctionRef<int(int)> source) {
  ValueParts all;
  for (Expr operand : node->operands) {
    for (int part = 0; part < PartCount(node->dtype, node->lanes); ++part) {
      all.push_back(writer.Part(operand, part));
    }
  }
  // Two float8s leave half of their word unused.
  const int slots = std::max<int>(node->lanes, LanesPerPart(node->dtype));
  return Permute(node->dtype, all, node->lanes, [&](int lane) {
    return (source(lane) / node->lanes * slots) + (source(lane) % node->lanes);
  });
}

// Two 16-bit scalars that come from one word become that word, which NVRTC would not see.
ValueParts Transposed(GpuWriter& writer, Expr node) {
  ValueParts parts = GatherLanes(writer, node, [&](int lane) { return SourceOfLane(node, lane); });
  for (int word = 0; IsHalf(node->dtype) && word < node->lanes / 2; ++word) {
    const Expr low = node[SourceOfLane(node, 2 * word) / node->lanes];
    const Expr high = node[SourceOfLane(node, (2 * word) + 1) / node->lanes];
    if (low->op == Op::kExtractLane && high->op == Op::kExtractLane && low[0] == high[0] &&
        low->payload % 2 == 0 && high->payload == low->payload + 1) {
      parts[word] = writer.Part(low[0], static_cast<int>(low->payload / 2));
    }
  }
  return parts;
}

ValueParts Compute(GpuWriter& writer, Expr node) {
  switch (node->op) {
    case Op::kCast:
      return Convert(writer, node);
    case Op::kBitcast:
      return FromBits(node->dtype, node->lanes, ToBits(node[0]->dtype, writer.values()[node[0]]));
    case Op::kWiden:
      return IsFloat8(node[0]->dtype) ? WidenFloat8(writer, node[0]) : Widen(writer, node[0]);
    case Op::kWidenBytes:
      return WidenBytes(writer, node);
    case Op::kTileProduct:
      return MultiplyTile(writer, node);
    case Op::kNarrow:
      return Narrow(writer, node);
    case Op::kShuffle:
      return ShuffleWords(writer, node);
    case Op::kMatch:
      return {StrCat("kiln_match(", writer.Part(node[0], 0), ", ", node->payload, ")")};
    case Op::kExtractLane:
    case Op::kSwapLanes:
      return MoveLanes(writer, node);
    case Op::kShiftLanes:
      return GatherLanes(writer, node, [&](int lane) {
        const auto source = static_cast<int>(lane + node->payload);
        return source < 0 ? int{node->lanes} : source;
      });
    case Op::kTranspose:
      return Transposed(writer, node);
    case Op::kSelect:
      return IsShortFloat(node->dtype) && node[0]->lanes > 1 ? SelectPacked(writer, node)
                                                             : ByParts(writer, node);
    default:
      return Info(node->op).typing == OpTyping::kSpecial ? ValueParts() : ByParts(writer, node);
  }
}

}  // namespace

ValueParts EmitGpuArithmetic(GpuWriter& writer, Expr node) {
  if (node->op == Op::kConstant) return {Literal(node)};
  if (node->op == Op::kLane) {
    return MakeParts(node->lanes,
                     [&](int lane) { return StrCat(lane, writer.IsNarrow(node) ? "" : "ll"); });
  }
  ValueParts parts = Compute(writer, node);
  const bool renames =
      (node->op == Op::kExtractLane || node->op == Op::kSwapLanes) && !IsShortFloat(node->dtype);
  return parts.empty() || renames ? parts : writer.Declare(writer.TypeOf(node), parts);
}

}  // namespace kiln
