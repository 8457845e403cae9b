// Finds the values that are small whole numbers, as quantised weights are until they are scaled:
//
//      cast<bfloat16>(and(b, 15:uint8)) - 8:bfloat16
//
//   => the bfloat16 that equals and(cast<int32>(b), 15) - 8
//
// A CPU then widens each byte once for all of its codes, and rounds nothing.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "ir/expr/expr.h"

namespace kiln {

class SmallIntegers {
 public:
  // Takes each node after its operands. Returns an int32 that equals it, if it is a float that is
  // sure to be a whole number which even bfloat16 holds. `legal` is its operands after legalizing.
  Expr Visit(Expr node, std::span<const Expr> legal);

 private:
  struct Whole {
    Expr value;  // int32
    int64_t min;
    int64_t max;
  };

  std::optional<Whole> Derive(Expr node, std::span<const Expr> legal) const;
  std::optional<Whole> Of(Expr node, Expr legal) const;

  absl::flat_hash_map<Expr, Whole> known_;
};

}  // namespace kiln
