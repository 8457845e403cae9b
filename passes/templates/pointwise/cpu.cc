// The pointwise template on a CPU.
#include <optional>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ir/expr/build.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/interior.h"
#include "passes/kernel/unswitch.h"
#include "passes/lower/accesses.h"
#include "passes/lower/cpu_tasks.h"
#include "passes/lower/prefetch.h"
#include "passes/templates/pointwise/pointwise.h"
#include "passes/templates/support/cpu_heuristics.h"

namespace kiln::pointwise {
namespace {

// As many runs of memory as a core follows at once.
constexpr int64_t kMaxStreams = 32;
// Up to so many elements at both ends of a line together, they go faster one by one than as
// vectors.
constexpr int64_t kMostScalarEnds = 8;

// The last axis, or two if it would fill no vector.
int InnerRank(const Kernel& kernel, const Target& target) {
  return kernel.kept.size() > 1 && kernel.kept.back()->facts.max <= target.vector_bytes / 8 ? 2 : 1;
}

// The last outer axis, unless the main load would then jump from page to page for each short run,
// while another axis has few enough positions to be streams of stores.
int FastestOuterAxis(const Problem& problem, size_t inner_rank) {
  const Kernel& kernel = problem.kernel;
  const Indices axes = kernel.KeptAxes();
  const int last = static_cast<int>(axes.size() - inner_rank) - 1;
  const Access main = MainLoad(problem.features.accesses);
  const auto run = static_cast<int64_t>(LikelyProduct(std::span(kernel.kept).last(inner_rank)));
  if (last < 1 || run * ByteSize(kernel.buffers[main.buffer].dtype) > 4 * kShortRunBytes)
    return last;
  for (int d = 0; d < last; ++d) {
    const Expr stride = StrideAlong(main.offset, axes[d]);
    const int64_t count = Likely(kernel.kept[d]);
    if (stride && Likely(stride) == run && count <= kMaxStreams &&
        count < Likely(kernel.kept[last]))
      return d;
  }
  return last;
}

// Runs `loop` over what the segment has before `begin` and from `end` on.
void EmitEnds(LoopBuilder& builder, const InnerLoop& loop, const Segment& part, Expr begin,
              Expr end, int lanes) {
  ExprPool& pool = builder.pool();
  builder.For(pool.Index(2), [&](Expr side) {
    const Expr count = Select(Equal(side, 0), begin, part.count - end);
    builder.For(CeilDiv(count, lanes), [&](Expr turn) {
      const Expr position = (turn * lanes) + pool.Lane(lanes);
      AxisBinding binding = part.outer.WithFlat(part.axes, part.start + (side * end) + position,
                                                lanes > 1 ? Less(position, count) : Expr());
      EmitAccesses(builder, loop, {&binding, 1});
    });
  });
}

void EmitSegment(LoopBuilder& builder, const Kernel& kernel, Segment part, int lanes) {
  const std::optional<Interior> interior =
      part.axes.size() == 1 ? InteriorOf(kernel) : std::nullopt;
  if (interior) {
    const Expr begin = Min(Max(interior->begin - part.start, 0), part.count);
    const Expr end = Min(Max(interior->end - part.start, begin), part.count);
    const bool are_short =
        Likely(part.extent - (interior->end - interior->begin)) <= kMostScalarEnds;
    EmitEnds(builder, PointwiseLoop(kernel), part, begin, end, are_short ? 1 : lanes);
    part.start = part.start + begin;
    part.extent = part.count = Max(end - begin, 0);
  }
  const Kernel& main = interior ? interior->kernel : kernel;
  const InnerLoop loop = PointwiseLoop(main);
  // What an empty interior would hoist may have lost the guard that it needs.
  builder.If(interior ? Less(0, part.count) : kernel.pool->Bool(true), [&] {
    Prefetcher prefetcher(main, builder);
    HoistInvariants(builder, part.outer, loop.Roots(), part.axes);
    VectorLoop(builder, part.count, part.extent, lanes, [&](Expr position, Expr mask) {
      AxisBinding binding = part.outer.WithFlat(part.axes, part.start + position, mask);
      prefetcher.Ahead(binding, part.axes.back(), kPrefetchDistance);
      EmitAccesses(builder, loop, {&binding, 1});
    });
  });
}

}  // namespace

Choices<Cpu> Cpu::Choose(const Problem& problem, Coverage /*coverage*/) {
  const Kernel& kernel = problem.kernel;
  const int inner_rank = InnerRank(kernel, problem.target);
  const Expr inner = Product(*kernel.pool, std::span(kernel.kept).last(inner_rank));
  return Always(problem, Cpu{.vector = LanesFor(problem, inner),
                             .inner_rank = inner_rank,
                             .segment = static_cast<int>(TaskElements(problem)),
                             .segments_per_task = UnitsPerTask(problem, inner),
                             .fastest_outer = FastestOuterAxis(problem, inner_rank)});
}

Lowered Cpu::Lower(const Kernel& kernel, const Target& /*target*/) const {
  const std::vector<Branch> branches = Unswitch(kernel);
  const Indices axes = kernel.KeptAxes();
  const Indices inner(axes.end() - inner_rank, axes.end());
  Indices outer(axes.begin(), axes.end() - inner_rank);
  if (!outer.empty()) std::swap(outer[fastest_outer], outer.back());
  const auto emit = [&](LoopBuilder& builder, const Segment& part) {
    for (const Branch& branch : branches) builder.Evaluate(branch.when);
    for (const Branch& branch : branches)
      builder.If(branch.when, [&] { EmitSegment(builder, branch.kernel, part, vector); });
  };
  return LowerInSegments(kernel, outer, inner, segment, segments_per_task, emit);
}

std::string Cpu::Describe() const {
  return absl::StrCat("vector=", vector, " segment=", segment,
                      " segments_per_task=", Show(segments_per_task));
}

}  // namespace kiln::pointwise
