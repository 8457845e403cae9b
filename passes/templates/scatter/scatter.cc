#include "passes/templates/scatter/scatter.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/str_cat.h"
#include "ir/expr/build.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/lower/accesses.h"
#include "passes/lower/cpu_tasks.h"
#include "passes/templates/scatter/private_bins.h"
#include "passes/templates/support/cpu_heuristics.h"

namespace kiln::scatter {
namespace {

// Each segment of a row is one more task, which reads all indices again, and shorter runs of
// memory.
constexpr int64_t kShortestSegment = 64;
constexpr int64_t kLongestSegment = 1 << 14;
constexpr int64_t kSegmentsInRow = 8;
// So many indices ahead, a random row is on its way by the time that it is needed.
constexpr int64_t kIndicesAhead = 16;
// Indices that choose among fewer bytes find them in the cache.
constexpr int64_t kPrefetchedBytes = 1 << 19;
constexpr int64_t kPrefetchedLines = 4;

void ForEachPosition(LoopBuilder& builder, const AxisBinding& outer, std::span<const Expr> axes,
                     std::span<const Expr> extents,
                     absl::FunctionRef<void(const AxisBinding& line, Expr position)> visit) {
  builder.For(extents[0], [&](Expr position) {
    if (axes.size() == 1) return visit(outer, position);
    ForEachPosition(builder, outer.With({axes[0]}, {position}), axes.subspan(1), extents.subspan(1),
                    visit);
  });
}

// How far apart the elements are that the indices in `offset` choose among.
Expr SpanOf(Expr offset) {
  ExprMap done;
  return RewriteVarying(offset, done, [](Expr node, std::span<const Expr>) {
    if (node->op == Op::kCheckIndex) return node[2];
    const bool is_unknown = node->op == Op::kAxis || node->op == Op::kLoad;
    return is_unknown ? IntegerLike(node, 0) : Expr();
  });
}

// Where each row of a large target has a short stretch that its indices hit all over, asks for that
// in order. The processor cannot foresee such accesses.
void PrefetchStretch(const Kernel& kernel, LoopBuilder& builder, AxisBinding row) {
  for (const Output& output : kernel.outputs) {
    if (!output.offset->has_check) continue;
    ExprMap done;
    const Expr start = RewriteVarying(output.offset, done, [](Expr node, std::span<const Expr>) {
      return node->op == Op::kCheckIndex ? IntegerLike(node, 0) : Expr();
    });
    const Expr span = SpanOf(output.offset);
    const int bytes = ByteSize(kernel.buffers[output.buffer].dtype);
    const Expr lines = CeilDiv(span, 64 / bytes);
    const double stretch = static_cast<double>(Likely(span)) * bytes;
    if (start->reads_memory || (start->axes & AxisBitsOf(kernel.ReducedAxes())) != 0 ||
        stretch >= kPrefetchedBytes || stretch * LikelyProduct(kernel.kept) < kPrefetchedBytes) {
      continue;
    }
    builder.If(LessEqual(lines, kernel.RowLength()), [&] {
      builder.For(lines, [&](Expr line) {
        builder.Prefetch(output.buffer, row(start) + (line * (64 / bytes)));
      });
    });
  }
}

// Asks for the first `elements` of each row that an index chooses, in the target or in a table.
void PrefetchChosen(const Kernel& kernel, LoopBuilder& builder, AxisBinding ahead,
                    int64_t elements) {
  for (const Access& access : AccessesOf(kernel)) {
    const int bytes = ByteSize(kernel.buffers[access.buffer].dtype);
    if (!access.offset->reads_memory || Likely(SpanOf(access.offset)) < kPrefetchedBytes / bytes)
      continue;
    const int64_t line = 64 / bytes;
    for (int64_t at = 0; at < std::min(elements, kPrefetchedLines * line); at += line) {
      builder.Prefetch(access.buffer, ahead(access.offset) + at);
    }
  }
}

// A guard nearly always holds. A branch on it is then free, where a choice of addresses would make
// each access wait.
void EmitOneElement(LoopBuilder& builder, const InnerLoop& loop, AxisBinding& binding) {
  EmitLoads(builder, loop, {&binding, 1});
  for (const StoreRun& run : StoresAt(loop, binding)) {
    for (Store store : run) {
      // Their checks are made whatever the guard says.
      builder.Evaluate(store.offset);
      builder.Evaluate(store.value);
      const Expr guard = std::exchange(store.guard, builder.pool().Bool(true));
      builder.If(guard, [&] { EmitStores(builder, {store}); });
    }
  }
}

}  // namespace

std::optional<LaneLayout> Match(const Kernel& kernel, const KernelFeatures& /*features*/) {
  if (!kernel.scatters()) return std::nullopt;
  return LaneLayout{.axes = kernel.KeptAxes()};
}

Choices<Cpu> Cpu::Choose(const Problem& problem, Coverage coverage) {
  const Kernel& kernel = problem.kernel;
  const std::vector<Access>& accesses = problem.features.accesses;
  const Expr last = kernel.KeptAxes().back();
  if (last->op != Op::kAxis || kernel.length ||
      Contiguity(accesses, last) < Contiguity(accesses, kernel.ReducedAxes().back())) {
    Cpu scalar = {1, 1, UnitsPerTask(problem, kernel.RowLength())};
    Choices<Cpu> choices = Always(problem, scalar);
    scalar.parts = CountPrivateParts(kernel);
    if (coverage == Coverage::kAllSizes && Likely(scalar.parts) > 1)
      Prefer(Choice<Cpu>{Less(1, scalar.parts), scalar}, choices);
    return choices;
  }
  const int64_t wanted =
      std::clamp(Likely(kernel.Rows()) / kSegmentsInRow, kShortestSegment, kLongestSegment);
  const auto segment = static_cast<int>(std::bit_floor<uint64_t>(wanted));
  return Always(problem, Cpu{LanesWithin(problem.target.vector_bytes, last[0]), segment,
                             UnitsPerTask(problem, Min(last[0], segment) * kernel.RowLength())});
}

std::optional<SplitKernel> Cpu::Split(const Kernel& kernel) const {
  if (!parts) return std::nullopt;
  return SplitIntoPrivateBins(kernel, parts);
}

Lowered Cpu::Lower(const Kernel& kernel, const Target& /*target*/) const {
  const InnerLoop loop = {.outputs = kernel.outputs};
  const Indices kept = kernel.KeptAxes();
  const Indices ordered = kernel.ReducedAxes();
  const auto emit = [&](LoopBuilder& builder, const Segment& part) {
    AxisBinding first = part.outer.With({kept.back()}, {part.start});
    if (segment == 1) PrefetchStretch(kernel, builder, first);
    Indices extents = kernel.RealReduced();
    for (Expr& extent : extents) extent = first(extent);
    ForEachPosition(builder, part.outer, ordered, extents,
                    [&](const AxisBinding& line, Expr position) {
                      const Expr later = Min(position + kIndicesAhead, extents.back() - 1);
                      PrefetchChosen(kernel, builder,
                                     line.With({ordered.back(), kept.back()}, {later, part.start}),
                                     std::min<int64_t>(segment, Likely(part.extent)));
                      AxisBinding row = line.With({ordered.back()}, {position});
                      HoistInvariants(builder, row, loop.Roots(), part.axes);
                      const Expr count = segment == 1 ? kernel.pool->Index(1) : part.count;
                      VectorLoop(builder, count, part.extent, vector, [&](Expr column, Expr mask) {
                        AxisBinding binding = row.WithFlat(part.axes, part.start + column, mask);
                        vector > 1 ? EmitAccesses(builder, loop, {&binding, 1})
                                   : EmitOneElement(builder, loop, binding);
                      });
                    });
  };
  return LowerInSegments(kernel, {kept.begin(), kept.end() - 1}, {kept.back()}, segment,
                         segments_per_task, emit);
}

std::string Cpu::Describe() const {
  return absl::StrCat("vector=", vector, " segment=", segment,
                      " segments_per_task=", Show(segments_per_task));
}

}  // namespace kiln::scatter
