#include "passes/templates/sort/radix.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "ir/expr/build.h"
#include "ir/expr/traverse.h"
#include "passes/kernel/arrange_axes.h"

namespace kiln::sort {
namespace {

constexpr int kRadixBuffers = 7;

// Whether each rank stands for at most one position of the kept axes, which it also tells.
bool StoresByRank(const Sorting& sorting) {
  return sorting.picks.size() == 1 &&
         std::ranges::all_of(sorting.sorts, [&](Expr sort) { return sort[0] == sorting.picks[0]; });
}

// The pointwise kernel that reads the outputs' ranks from the sorted rows.
Kernel PickingRanks(const RadixStep& step) {
  const Sorting& sorting = step.sorting;
  ExprPool& pool = *step.kernel.pool;
  const Expr row = Offset(pool, sorting.rows, RowMajorStrides(pool, ExtentsOf(sorting.rows)));
  const int side = step.radix.passes % 2;
  Kernel picking = step.kernel;
  picking.outputs = OutputsAt(step.kernel, sorting, AxisBinding(pool), [&](Expr rank) {
    const auto load = [&](int buffer) {
      return LoadAt(picking, buffer + side, step.OffsetOf(row, rank), Less(0, sorting.length));
    };
    return Element{load(step.keys), load(step.positions)};
  });
  picking.reduced.clear();
  picking.ordered = false;
  for (Output& output : picking.outputs) output.per_row = false;
  ArrangeAxes(picking);
  return picking;
}

}  // namespace

Radix::Step Radix::step() const {
  if (part % steps() == 0) return Step::kCount;
  return part % steps() == steps() - 1 ? Step::kMove : Step::kScan;
}

std::string Radix::Describe() const {
  return absl::StrCat("radix passes=", passes, " digit_bits=", digit_bits, " tile=", Show(tile),
                      scans ? " scans" : "");
}

Radix RadixFor(int bits, int most_digit_bits) {
  const int passes = std::max((bits + most_digit_bits - 1) / most_digit_bits, 1);
  return {.passes = passes, .digit_bits = std::max((bits + passes - 1) / passes, 1)};
}

SplitKernel SplitIntoPasses(const Kernel& kernel, const Radix& radix) {
  const Sorting sorting = SortingOf(kernel);
  const bool picks = !StoresByRank(sorting);
  const int moves = radix.passes - (picks ? 0 : 1);  // into scratch
  const Expr elements = sorting.row_count * sorting.length;
  const Expr totals = sorting.row_count * radix.digits();
  const Expr counts = totals * CeilDiv(sorting.length, radix.tile);
  SplitKernel split;
  Kernel step = kernel;
  const auto add = [&](DType type, Expr size, bool is_used) {
    AddScratch(split, step, type, is_used ? size : kernel.pool->Index(0));
  };
  const DType count_type = CountType(kernel);
  add(sorting.key->dtype, elements, true);
  add(sorting.key->dtype, elements, moves > 0);
  add(count_type, elements, sorting.needs_positions && moves > 1);
  add(count_type, elements, sorting.needs_positions && moves > 0);
  add(count_type, counts, true);
  add(count_type, counts, radix.scans);
  add(count_type, totals, radix.scans);
  split.parts.assign(static_cast<size_t>(radix.passes) * radix.steps(),
                     {step, SplitKernel::Scheduling::kInherited});
  if (picks) split.parts.push_back({PickingRanks(RadixStep(step, radix))});
  return split;
}

RadixStep::RadixStep(const Kernel& kernel, const Radix& radix)
    : kernel(kernel),
      radix(radix),
      sorting(SortingOf(kernel)),
      tiles(CeilDiv(sorting.length, radix.tile)),
      count_type(CountType(kernel)),
      keys(static_cast<int>(kernel.buffers.size()) - kRadixBuffers),
      positions(keys + 2),
      counts(positions + 2),
      earlier(counts + 1),
      totals(earlier + 1),
      shift_(kernel.pool->NewSymbol(DType::kIndex, {}, {.min = 0, .max = 63})) {}

Expr RadixStep::CountOffset(Expr row, Expr tile, Expr digit) const {
  return radix.scans ? (((row * radix.digits()) + digit) * tiles) + tile
                     : (((row * tiles) + tile) * radix.digits()) + digit;
}

bool RadixStep::moves_to_scratch() const {
  return radix.pass() + 1 < radix.passes || !StoresByRank(sorting);
}

Element RadixStep::ElementAt(Expr row, Expr position, Expr mask) const {
  const Expr offset = OffsetOf(row, position);
  const Expr key = LoadAt(kernel, keys, offset, mask);
  Element element = {Select(mask, key, IntegerLike(key, -1)), {}};
  if (sorting.needs_positions) {
    const Expr has_moved = Less(0, shift_);
    element.position = Select(has_moved, LoadAt(kernel, positions, offset, And(has_moved, mask)),
                              Cast(count_type, position));
  }
  return element;
}

void RadixStep::Place(LoopBuilder& builder, Expr row, Expr rank, const Element& element,
                      Expr mask) const {
  if (moves_to_scratch()) {
    builder.Store(keys + 1, OffsetOf(row, rank), element.key, mask);
    if (element.position) builder.Store(positions + 1, OffsetOf(row, rank), element.position, mask);
    return;
  }
  if (sorting.pick_count != sorting.length) mask = And(mask, Less(rank, sorting.pick_count));
  EmitOutputs(builder, kernel, sorting, RowAt(sorting, row).With(sorting.picks, {rank}, mask),
              [&](Expr) { return element; });
}

Lowered RadixStep::ForItsPass(Lowered lowered) const {
  ExprMap done = {{shift_, kernel.pool->Index(int64_t{radix.pass()} * radix.digit_bits)}};
  for (Expr& scalar : lowered.scalars) scalar = Substitute(scalar, done);
  for (int& buffer : lowered.buffers) {
    if (buffer >= keys && buffer < counts) buffer = keys + ((buffer - keys) ^ (radix.pass() % 2));
  }
  return lowered;
}

}  // namespace kiln::sort
