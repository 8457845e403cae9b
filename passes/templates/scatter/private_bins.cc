#include "passes/templates/scatter/private_bins.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "ir/expr/build.h"
#include "passes/kernel/arrange_axes.h"
#include "passes/kernel/flatten.h"
#include "passes/templates/support/cpu_heuristics.h"

namespace kiln::scatter {
namespace {

// A part with fewer indices does not repay waking a thread.
constexpr int64_t kLeastPartLength = 1 << 16;
// With fewer indices for each bin, clearing and adding up the bins would show on a single core.
constexpr int64_t kIndicesPerBin = 32;
// The bins of two parts share no cache line.
constexpr int64_t kBinGranule = 64;

// A bound on the offsets of an output, or null if there is none or they may be negative.
Expr BinsOf(const Output& output) {
  const Expr offset = output.offset;
  if (offset->op == Op::kCheckIndex && offset[2]->uniform) return offset[2];
  if (offset->facts.min < 0 || offset->facts.max >= Facts::kMaxSize) return {};
  return offset->pool->Index(offset->facts.max + 1);
}

}  // namespace

Expr CountPrivateParts(const Kernel& kernel) {
  ExprPool& pool = *kernel.pool;
  const Expr one = pool.Index(1);
  if (kernel.kept.size() != 1 || kernel.kept[0] != one) return one;
  Expr length = pool.Index(kLeastPartLength);
  for (const Output& output : kernel.outputs) {
    if (kernel.buffers[output.buffer].space == Space::kNowhere && !output.per_row) continue;
    const bool counts = output.guard && output.combiner == Combiner::kSum &&
                        IsInteger(output.value->dtype) && BinsOf(output);
    if (!counts) return one;
    length = Max(length, BinsOf(output) * kIndicesPerBin);
  }
  return Min(Min(FloorDiv(kernel.RowLength(), length), kernel.reduced[0]), kEnoughTasks);
}

SplitKernel SplitIntoPrivateBins(const Kernel& kernel, Expr parts) {
  ExprPool& pool = *kernel.pool;
  const Expr piece = Max(CeilDiv(kernel.reduced[0], Max(parts, 1)), 1);
  parts = CeilDiv(kernel.reduced[0], piece);
  const Expr part = Axis(0, parts);

  Kernel counting = kernel;
  Indices reduced = kernel.reduced;
  reduced[0] = piece;
  Indices indices = AxesOf(reduced, 1);
  indices[0] = indices[0] + (part * piece);
  indices.insert(indices.begin(), pool.Index(0));
  ReplaceAxes(counting, {parts}, reduced, indices);
  counting.length = Min(piece, kernel.reduced[0] - (part * piece));

  SplitKernel split;
  std::vector<Kernel> adding;
  for (size_t o = 0; o < kernel.outputs.size(); ++o) {
    Output& output = counting.outputs[o];
    if (kernel.buffers[output.buffer].space == Space::kNowhere) continue;
    const DType type = output.value->dtype;
    const Expr bins = BinsOf(kernel.outputs[o]);
    const Expr stride = CeilDiv(bins, kBinGranule) * kBinGranule;
    const int scratch = static_cast<int>(counting.buffers.size());
    split.scratch.push_back({type, parts * stride});
    counting.buffers.push_back({.dtype = type, .alignment = kAlignment});

    Kernel clearing = {.pool = kernel.pool, .kept = {parts * stride}};
    clearing.outputs = {{scratch, clearing.KeptAxes()[0], pool.Integer(type, 0), false}};
    split.parts.push_back({std::move(clearing)});

    // The target may have gaps, so a bin that got nothing is not touched.
    Kernel& sum = adding.emplace_back(
        Kernel{.pool = kernel.pool, .kept = {bins}, .reduced = {parts}, .ordered = true});
    const Expr bin = sum.KeptAxes()[0];
    const Expr slot = (sum.ReducedAxes()[0] * stride) + bin;
    const Expr count = Load(type, scratch, pool.Bool(true), {&slot, 1});
    sum.outputs = {{.buffer = output.buffer,
                    .offset = bin,
                    .value = count,
                    .per_row = false,
                    .guard = Not(Equal(count, 0)),
                    .combiner = Combiner::kSum}};

    output.buffer = scratch;
    output.offset = output.offset + (part * stride);
  }
  split.parts.push_back({counting});
  for (Kernel& sum : adding) split.parts.push_back({std::move(sum)});
  for (SplitKernel::Part& each : split.parts) each.kernel.buffers = counting.buffers;
  return split;
}

}  // namespace kiln::scatter
