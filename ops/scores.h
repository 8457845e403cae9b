// The scores of attention, as front ends write them: ordinary stages over [..., heads, queries,
// keys]. They define what attention means, but are not stored, since the stage that attends absorbs
// them:
//
//      @s: float32[4, 99] over [32] = reduce.sum(mul.relaxed(@q[i0, i2], @k[i1, i2]))
//      @t: float32[4, 99] = tanh(@s[i0, i1])
//
//   => tanh(dot(@q[i0, i3], @k[i2, i3]))
#pragma once

#include <cstddef>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ir/expr/expr.h"
#include "ir/expr/shape.h"
#include "ir/module/module.h"
#include "ops/builder.h"

namespace kiln {

// Reads tensors for one stage that attends.
class ScoreReader {
 public:
  // Only stages from `first` on are absorbed. `place` is a position among the scores, in terms of
  // the `rank` kept axes and the keys' axis.
  ScoreReader(FunctionBuilder& builder, TensorId first, Indices place, size_t rank);

  // The element of `x`, which must broadcast to the scores. Sums of products become dots.
  Expr Read(TensorId x);
  // The same for a mask, which may hold no dot.
  Expr ReadMask(TensorId x);

  // Of the dots so far, and never none.
  Indices Depths() const;

 private:
  struct Absorbable {
    const Stage* stage;
    bool holds_product;
    bool reads_memory;
  };

  Expr Absorbed(TensorId x, bool with_dots);
  Expr ValueAt(Expr load, const Stage& stage);

  FunctionBuilder& builder_;
  const Indices place_;
  const size_t rank_;
  absl::flat_hash_map<TensorId, Absorbable> stages_;
  Indices depths_;
};

}  // namespace kiln
