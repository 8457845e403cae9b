// The steps of a radix sort of long rows on a CPU, where a tile is a task.
#include <utility>

#include "ir/expr/build.h"
#include "passes/analysis/estimate.h"
#include "passes/lower/cpu_tasks.h"
#include "passes/templates/sort/radix.h"
#include "passes/templates/support/cpu_heuristics.h"

namespace kiln::sort {
namespace {

// A shorter row stays in the second-level cache, where asking ahead only costs instructions.
constexpr int64_t kLeastPrefetchedRow = 1 << 17;

class CpuTile {
 public:
  CpuTile(const RadixStep& step, const Target& target, LoopBuilder& builder, const Indices& place)
      : step_(step),
        target_(target),
        builder_(builder),
        always_(builder.pool().Bool(true)),
        digits_(builder.pool().Index(step.radix.digits())),
        row_(place[0]),
        tile_(place[1]),
        start_(tile_ * step.radix.tile),
        count_(Min(step.radix.tile, step.sorting.length - start_)),
        counters_(builder.AddLocal(step.count_type, step.radix.digits())) {}

  void Count() {
    if (step_.computes_keys()) ComputeKeys();
    ForEachDigit([&](Expr digit) { builder_.Store(counters_, digit, Zero(), always_); });
    builder_.For(count_, [&](Expr i) {
      const Expr offset = step_.OffsetOf(row_, start_ + i);
      Advance(step_.computes_keys() ? builder_.Read(step_.keys, offset, always_)
                                    : LoadAt(step_.kernel, step_.keys, offset));
    });
    ForEachDigit([&](Expr digit) {
      builder_.Store(step_.counts, step_.CountOffset(row_, tile_, digit),
                     builder_.Read(counters_, digit, always_), always_);
    });
  }

  void Move() {
    FindStarts();
    builder_.For(count_, [&](Expr i) {
      const Element element = step_.ElementAt(row_, start_ + i, always_);
      const Expr rank = Cast(DType::kIndex, Advance(element.key));
      if (Likely(step_.sorting.length) >= kLeastPrefetchedRow) PrefetchNextLines(rank);
      step_.Place(builder_, row_, rank, element, always_);
    });
  }

 private:
  Expr Zero() const { return builder_.pool().Integer(step_.count_type, 0); }

  void ForEachDigit(absl::FunctionRef<void(Expr digit)> visit) {
    VectorLoop(builder_, digits_, digits_, LanesWithin(target_.vector_bytes, digits_),
               [&](Expr digit, Expr /*mask*/) { visit(digit); });
  }

  // Each digit fills lines of its own, which are too many streams for the processor to follow.
  void PrefetchNextLines(Expr rank) {
    const auto prefetch = [&](int buffer, Expr offset) {
      builder_.Prefetch(buffer, offset + (64 / ByteSize(step_.kernel.buffers[buffer].dtype)));
    };
    const Sorting& sorting = step_.sorting;
    if (step_.moves_to_scratch()) {
      prefetch(step_.keys + 1, step_.OffsetOf(row_, rank));
      if (sorting.needs_positions) prefetch(step_.positions + 1, step_.OffsetOf(row_, rank));
      return;
    }
    AxisBinding place = RowAt(sorting, row_).With(sorting.picks, {rank});
    for (const Output& output : step_.kernel.outputs) {
      const bool has_memory = step_.kernel.buffers[output.buffer].space != Space::kNowhere;
      if (has_memory && !output.offset->reads_memory) prefetch(output.buffer, place(output.offset));
    }
  }

  void ComputeKeys() {
    const Sorting& sorting = step_.sorting;
    const AxisBinding row = RowAt(sorting, row_);
    VectorLoop(builder_, count_, sorting.length, LanesWithin(target_.vector_bytes, sorting.length),
               [&](Expr i, Expr mask) {
                 builder_.Store(step_.keys, step_.OffsetOf(row_, start_ + i),
                                KeyAt(sorting, row, start_ + i, mask), mask);
               });
  }

  // Adds one to the counter of the key's digit, and returns what it was.
  Expr Advance(Expr key) {
    const Expr digit = Cast(DType::kIndex, step_.DigitOf(key));
    const Expr before = builder_.Read(counters_, digit, always_);
    builder_.Store(counters_, digit, before + 1, always_);
    return before;
  }

  // Sets each counter to the rank of this tile's first element with that digit.
  void FindStarts() {
    const int totals = builder_.AddLocal(step_.count_type, step_.radix.digits());
    ForEachDigit([&](Expr digit) {
      const LoopBuilder::Values sums = builder_.For(
          step_.tiles, {Zero(), Zero()}, digit->lanes, [&](Expr tile, const auto& sum) {
            const Expr count =
                LoadAt(step_.kernel, step_.counts, step_.CountOffset(row_, tile, digit));
            return LoopBuilder::Values{sum[0] + count,
                                       sum[1] + Select(Less(tile, tile_), count, Zero())};
          });
      builder_.Store(totals, digit, sums[0], always_);
      builder_.Store(counters_, digit, sums[1], always_);
    });
    builder_.For(digits_, {Zero()}, 1, [&](Expr digit, const auto& lower) {
      builder_.Store(counters_, digit, builder_.Read(counters_, digit, always_) + lower[0],
                     always_);
      return LoopBuilder::Values{lower[0] + builder_.Read(totals, digit, always_)};
    });
  }

  const RadixStep& step_;
  const Target& target_;
  LoopBuilder& builder_;
  Expr always_;
  Expr digits_;
  Expr row_;
  Expr tile_;
  Expr start_;
  Expr count_;
  int counters_;
};

}  // namespace

Lowered LowerCpuRadix(const RadixStep& step, const Target& target) {
  const auto emit = [&](LoopBuilder& builder, const Indices& place) {
    CpuTile tile(step, target, builder, place);
    step.radix.step() == Radix::Step::kCount ? tile.Count() : tile.Move();
  };
  return step.ForItsPass(LowerAsTasks(step.kernel, {step.sorting.row_count, step.tiles},
                                      step.kernel.pool->Index(1), emit));
}

}  // namespace kiln::sort
