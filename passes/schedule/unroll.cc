#include "passes/schedule/unroll.h"

#include <algorithm>

#include "ir/expr/attention.h"
#include "ir/expr/build.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/arrange_axes.h"
#include "passes/kernel/interior.h"
#include "passes/kernel/interleave.h"
#include "passes/kernel/sorts.h"
#include "passes/kernel/vectorize.h"
#include "passes/lower/binding.h"
#include "passes/lower/states.h"
#include "passes/schedule/assume_aligned.h"
#include "passes/schedule/schedule.h"

namespace kiln {
namespace {

// With less work, the time that a longer kernel takes to compile would never be won back.
constexpr double kMinCpuElements = 1 << 12;
constexpr double kMinGpuElements = 1 << 16;
// Of all copies together. More would not fit the registers.
constexpr int kMaxUnrolledCost = 1024;
// The axis that takes over must fill a few vectors.
constexpr int64_t kMinInnerExtent = 32;
// On a CPU, one vector and a tail already beat lanes that run along a kept axis of 2 or 3.
constexpr int64_t kMinCpuInnerExtent = 12;

// The kernel with these symbolic extents at their hints.
std::optional<Unrolled> WithFixed(const Kernel& kernel, std::span<const Expr> extents) {
  Unrolled fixed{kernel, kernel.pool->Bool(true)};
  ExprMap done;
  for (Expr extent : extents) {
    if (IntegerOf(extent)) continue;
    if (extent->op != Op::kSymbol) return std::nullopt;
    done[extent] = kernel.pool->Index(Likely(extent));
    fixed.when = And(fixed.when, Equal(extent, Likely(extent)));
  }
  SubstituteSizes(fixed.kernel, done);
  return fixed;
}

void UnrollReductions(Kernel& kernel) {
  ExprPool& pool = *kernel.pool;
  const LoopSequence sequence = DistributeLoops(kernel, Rereading::kCheap);
  kernel.copies = static_cast<int>(kernel.RowLength()->payload);
  kernel.outputs.clear();
  AxisBinding row(pool);
  for (const InnerLoop& loop : sequence.loops) {
    std::vector<States> states = {Identities(loop)};
    for (int position = 0; position < kernel.copies; ++position) {
      AxisBinding binding = row.WithFlat(kernel.ReducedAxes(), pool.Index(position));
      states.push_back(ElementsAt(loop, binding, pool.Bool(true)));
      for (const Output& output : loop.outputs) {
        kernel.outputs.push_back(
            {output.buffer, binding(output.offset), binding(output.value), false});
      }
    }
    BindResults(loop, CombineStates(loop, states), row);
  }
  for (const Output& output : sequence.row_outputs) {
    kernel.outputs.push_back({output.buffer, row(output.offset), row(output.value), false});
  }
  kernel.reduced.clear();
}

void UnrollKeptAxis(Kernel& kernel, size_t position) {
  const Expr axis = kernel.KeptAxes()[position];
  const std::vector<Output> outputs = std::exchange(kernel.outputs, {});
  kernel.copies = static_cast<int>(kernel.kept[position]->payload);
  for (int index = 0; index < kernel.copies; ++index) {
    AxisBinding binding = AxisBinding(*kernel.pool).With({axis}, {kernel.pool->Index(index)});
    for (const Output& output : outputs) {
      kernel.outputs.push_back(
          {output.buffer, binding(output.offset), binding(output.value), false});
    }
  }
  kernel.kept[position] = kernel.pool->Index(1);
}

// The kept axis, if any, that is short although a main access runs along it.
std::optional<size_t> ShortContiguousAxis(const Kernel& kernel,
                                          const std::vector<Access>& accesses) {
  const double heaviest = std::ranges::max(accesses, {}, &Access::weight).weight;
  const Indices axes = kernel.KeptAxes();
  for (size_t d = axes.size(); d-- > 0;) {
    if (Likely(kernel.kept[d]) > kMaxInterleaved) continue;
    for (const Access& access : accesses) {
      const Expr stride = StrideAlong(access.offset, axes[d]);
      if (access.weight >= heaviest / 2 && stride && IntegerOf(stride) == 1) return d;
    }
  }
  return std::nullopt;
}

// As it would be scheduled, sizes that are likely whole vectors included.
Vectorization LikelyVectorization(const Kernel& kernel, const Target& target) {
  Kernel aligned = kernel;
  const Kernel& likely = Likely(AssumeAligned(aligned, target).condition) != 0 ? aligned : kernel;
  return ChooseVectorization(MatchTemplate(likely, target));
}

bool IsAtFullSpeed(const Problem& problem) {
  const Kernel& kernel = problem.kernel;
  const Target& target = problem.target;
  if (!target.is_gpu()) {
    return !kernel.reduces() && Likely(kernel.kept.back()) % (target.vector_bytes / 4) == 0 &&
           DenseShare(kernel, target) >= kAlmostAll;
  }
  // Lanes that run along the kept axes of a reduction do not care how short the reduced ones are.
  if (kernel.reduces() && problem.layout.axes == kernel.KeptAxes()) return true;
  const Vectorization vectors = LikelyVectorization(kernel, target);
  return vectors.lanes == WidestLanes(problem) && vectors.share >= kAlmostAll;
}

bool Pays(const Kernel& unrolled, const Target& target) {
  const int64_t least = target.is_gpu() ? kMinInnerExtent : kMinCpuInnerExtent;
  if (Likely(unrolled.kept.back()) < least) return false;
  const std::optional<Interior> interior = target.is_gpu() ? std::nullopt : InteriorOf(unrolled);
  if (DenseShare(interior ? interior->kernel : unrolled, target) < kAlmostAll) return false;
  if (!target.is_gpu() || LikelyVectorization(unrolled, target).lanes > 1) return true;
  // A GPU's cache gathers the scraps that neighbouring threads load, but not those that they store.
  const Expr inner = unrolled.KeptAxes().back();
  return std::ranges::all_of(unrolled.outputs, [&](const Output& output) {
    const Expr stride = StrideAlong(output.offset, inner);
    return stride && IntegerOf(stride) == 1;
  });
}

}  // namespace

std::optional<Unrolled> UnrollShortAxes(const Kernel& kernel, const Target& target) {
  const double elements = LikelyProduct(kernel.kept) * LikelyProduct(kernel.reduced);
  if (kernel.sums_columns() || kernel.ordered || kernel.scatters() || Sorts(kernel) ||
      Attends(kernel.Roots()) || elements < (target.is_gpu() ? kMinGpuElements : kMinCpuElements) ||
      LikelyProduct(kernel.reduced) > kMaxInterleaved) {
    return std::nullopt;
  }
  const Problem problem = MatchTemplate(kernel, target);
  std::optional<size_t> axis;
  if (!kernel.reduces() && !(axis = ShortContiguousAxis(kernel, problem.features.accesses)))
    return std::nullopt;
  const std::span<const Expr> extents =
      axis ? std::span(kernel.kept).subspan(*axis, 1) : std::span(kernel.reduced);
  const double copies = LikelyProduct(extents);
  if (copies < 2 || copies * problem.features.cost > kMaxUnrolledCost) return std::nullopt;

  std::optional<Unrolled> unrolled = WithFixed(kernel, extents);
  if (!unrolled || IsAtFullSpeed(problem)) return std::nullopt;
  if (axis) {
    UnrollKeptAxis(unrolled->kernel, *axis);
  } else {
    UnrollReductions(unrolled->kernel);
  }
  ArrangeAxes(unrolled->kernel);
  return Pays(unrolled->kernel, target) ? unrolled : std::nullopt;
}

}  // namespace kiln
