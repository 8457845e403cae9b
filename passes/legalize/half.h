// Conversions between float32 and the 16-bit and 8-bit floats.
#pragma once

#include "ir/expr/expr.h"
#include "ir/expr/traverse.h"
#include "ir/lowered/target.h"

namespace kiln {

// Remembers the float32 form of each half that it makes, so that a chain of operations rounds
// within 32-bit lanes and only what is stored gets packed.
class Halves {
 public:
  explicit Halves(const Target& target) : target_(target) {}

  bool HasInstruction(Op op, DType type) const;

  Expr Widen(Expr half);

  // A float8 as float32 or as a half, each of which holds it exactly.
  Expr FromFloat8(DType type, Expr value);

  // The nearest value of the short float `type` to a `value` that is no short float, ties to even.
  Expr Round(DType type, Expr value);

  // The same for a float32 that is already a value of `type`.
  Expr Narrow(DType type, Expr value);

  Expr Choose(Expr condition, Expr a, Expr b);

 private:
  bool Converts(DType type) const;

  const Target& target_;
  ExprMap wide_;
};

}  // namespace kiln
