// The kernels and the memory of a radix sort of long rows, on any processor.
#pragma once

#include "passes/kernel/sorts.h"
#include "passes/templates/sort/elements.h"
#include "passes/templates/sort/sort.h"

namespace kiln::sort {

// The fewest passes over keys of `bits` bits, with equal digits of at most `most_digit_bits`.
Radix RadixFor(int bits, int most_digit_bits);

// Each of its steps is the whole kernel again, with more buffers. Unless the last step can store
// the outputs, a pointwise kernel follows.
SplitKernel SplitIntoPasses(const Kernel& kernel, const Radix& radix);

// One step, as its lowering sees it. It is lowered alike for every pass, so that the passes share
// their code, and ForItsPass() then gives the launch what differs.
class RadixStep {
 public:
  RadixStep(const Kernel& kernel, const Radix& radix);

  Expr DigitOf(Expr key) const { return sort::DigitOf(key, shift_, radix.digit_bits); }
  // Of an element in the buffers of keys and positions.
  Expr OffsetOf(Expr row, Expr position) const { return (row * sorting.length) + position; }
  // Of a count, in `counts` and `earlier`. Neighbouring threads read neighbouring counts.
  Expr CountOffset(Expr row, Expr tile, Expr digit) const;

  // The first count computes the keys, and leaves them in `keys`.
  bool computes_keys() const { return radix.part == 0; }
  // If not, it stores the outputs.
  bool moves_to_scratch() const;
  // What the pass before left here.
  Element ElementAt(Expr row, Expr position, Expr mask) const;
  // Stores an element for the next pass, or else the outputs that come of it.
  void Place(LoopBuilder& builder, Expr row, Expr rank, const Element& element, Expr mask) const;

  Lowered ForItsPass(Lowered lowered) const;

  const Kernel& kernel;
  const Radix& radix;
  const Sorting sorting;
  const Expr tiles;  // of a row
  const DType count_type;
  // Buffers. Those for the next pass follow `keys` and `positions`.
  const int keys;
  const int positions;
  const int counts;
  const int earlier;  // the sum of the counts of earlier tiles
  const int totals;   // for each row and digit

 private:
  Expr shift_;
};

Lowered LowerCpuRadix(const RadixStep& step, const Target& target);
Lowered LowerGpuRadix(const RadixStep& step, const Target& target);

}  // namespace kiln::sort
