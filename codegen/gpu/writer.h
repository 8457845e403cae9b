// The text of one GPU kernel as it grows, and the names of its values.
//
// A vector is one variable for each lane, so nothing can end up in local memory. The exception is
// 16-bit and 8-bit floats, which stay packed: a u32 holds two or four lanes, or copies of a single
// value.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "codegen/support/scoped_values.h"
#include "ir/lowered/loop.h"

namespace kiln {

// C expressions that need no parentheses as operands.
using ValueParts = std::vector<std::string>;

inline int LanesPerPart(DType type) { return IsShortFloat(type) ? 4 / ByteSize(type) : 1; }
inline int PartCount(DType type, int lanes) {
  return (lanes + LanesPerPart(type) - 1) / LanesPerPart(type);
}

ValueParts MakeParts(int count, absl::FunctionRef<std::string(int)> part);

// The C type of an element in memory.
const char* MemoryType(DType type);

std::string Literal(Expr constant);

// The bytes of a value in memory, in order, as u32s that each hold `bytes` of them: 1, 2 or 4.
struct Bits {
  ValueParts pieces;
  int bytes;
};

Bits ToBits(DType type, const ValueParts& parts);
ValueParts FromBits(DType type, int lanes, const Bits& bits);
Bits Regroup(const Bits& bits, int bytes);

// The value whose lane l is lane `source(l)` of `parts`.
ValueParts Permute(DType type, const ValueParts& parts, int lanes,
                   absl::FunctionRef<int(int)> source);

class GpuWriter {
 public:
  explicit GpuWriter(const LoopFunction& kernel) : kernel_(kernel) {}

  ScopedValues<ValueParts>& values() { return values_; }
  const LoopFunction& kernel() const { return kernel_; }
  const std::string& text() const { return text_; }

  // Uniform indices keep 64 bits, since one may be a number rather than a position.
  bool IsNarrow(Expr expr) const {
    return kernel_.narrow_indices && expr->dtype == DType::kIndex && !expr->uniform;
  }

  const char* TypeOf(Expr expr) const;

  // Null if it has none. See LoopFunction::reciprocals.
  Expr ReciprocalOf(Expr divisor) const;

  // A part of an evaluated expression; a single value stands for every part.
  const std::string& Part(Expr expr, int part) const;

  // The same as an operand of `user`, in 32 bits if it is an index and `narrow`.
  std::string Operand(Expr expr, int part, bool narrow, Op user = Op::kSelect) const;

  // Makes a variable of each of the C expressions, and returns their names.
  ValueParts Declare(const char* type, const ValueParts& initial, bool constant = true);

  template <typename... Text>
  void Line(const Text&... text) {
    absl::StrAppend(&text_, std::string(2 * depth_, ' '), text..., "\n");
  }

  // `head` and then `body` in braces, with a scope of its own.
  void Block(const std::string& head, absl::FunctionRef<void()> body);

  std::string NewName() { return absl::StrCat("v", names_++); }

 private:
  const LoopFunction& kernel_;
  ScopedValues<ValueParts> values_;
  std::string text_;
  size_t depth_ = 0;
  int names_ = 0;
};

}  // namespace kiln
