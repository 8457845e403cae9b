#include "passes/templates/scatter/scatter.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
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
// From this cost, or from so many loads that each wait for the last, updates are worth computing as
// vectors, though they are stored one by one.
constexpr int kPreparedCost = 64;
constexpr int kPreparedChain = 4;
// So many are prepared at a time, in the first-level cache.
constexpr int64_t kPreparedRun = 256;

void ForEachLine(LoopBuilder& builder, const AxisBinding& outer, std::span<const Expr> axes,
                 std::span<const Expr> extents,
                 absl::FunctionRef<void(const AxisBinding& line)> visit) {
  if (axes.size() == 1) return visit(outer);
  builder.For(extents[0], [&](Expr position) {
    ForEachLine(builder, outer.With({axes[0]}, {position}), axes.subspan(1), extents.subspan(1),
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

// Asks for the first `elements` of each row that an index chooses, in the target or in a table,
// and of each row of which a task takes only a segment.
void PrefetchChosen(const Kernel& kernel, LoopBuilder& builder, AxisBinding ahead,
                    int64_t elements) {
  for (const Access& access : AccessesOf(kernel)) {
    const int bytes = ByteSize(kernel.buffers[access.buffer].dtype);
    const bool is_far = access.offset->reads_memory
                            ? Likely(SpanOf(access.offset)) >= kPrefetchedBytes / bytes
                            : elements > 1 && elements < Likely(kernel.kept.back()) &&
                                  DependsOn(access.offset, kernel.KeptAxes().back()) &&
                                  access.weight >= kPrefetchedBytes;
    if (!is_far) continue;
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

int LongestChainOfLoads(const Kernel& kernel) {
  absl::flat_hash_map<Expr, int> lengths;
  int longest = 0;
  for (const Expr node : PostOrder(kernel.Roots(), [](Expr e) { return !e->reads_memory; })) {
    int length = 0;
    for (const Expr operand : node->operands) length = std::max(length, lengths[operand]);
    longest = std::max(longest, lengths[node] = length + (node->op == Op::kLoad ? 1 : 0));
  }
  return longest;
}

// Computes the updates along `axis` in runs of vectors, and then stores each run in order.
void EmitInRuns(LoopBuilder& builder, const Kernel& kernel, const AxisBinding& line, Expr axis,
                Expr extent, int lanes) {
  const Expr always = builder.pool().Bool(true);
  const InnerLoop loop = {.outputs = kernel.outputs};
  const Expr skipped = builder.pool().Integer(DType::kInt64, INT64_MIN);  // others may be negative
  std::vector<std::pair<int, int>> locals;
  for (const Output& output : kernel.outputs) {
    locals.emplace_back(builder.AddLocal(DType::kInt64, kPreparedRun),
                        builder.AddLocal(output.value->dtype, kPreparedRun));
  }
  builder.For(CeilDiv(extent, kPreparedRun), [&](Expr run) {
    const Expr count = Min(extent - (run * kPreparedRun), kPreparedRun);
    VectorLoop(builder, count, extent, lanes, [&](Expr position, Expr mask) {
      AxisBinding binding = line.With({axis}, {(run * kPreparedRun) + position}, mask);
      EmitLoads(builder, loop, {&binding, 1});
      for (size_t o = 0; o < locals.size(); ++o) {
        const Output& output = kernel.outputs[o];
        const Expr offset = Cast(DType::kInt64, binding(output.offset));
        const Expr guard = output.guard ? binding(output.guard) : always;
        builder.Store(locals[o].first, position, Select(guard, offset, skipped), always);
        builder.Store(locals[o].second, position, binding(output.value), always);
      }
    });
    builder.For(count, [&](Expr position) {
      for (size_t o = 0; o < locals.size(); ++o) {
        const Output& output = kernel.outputs[o];
        const Expr offset = builder.Read(locals[o].first, position, always);
        const Expr value = builder.Read(locals[o].second, position, always);
        builder.If(NotEqual(offset, skipped), [&] {
          builder.Store(output.buffer, Cast(DType::kIndex, offset), value, always, output.combiner);
        });
      }
    });
  });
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
    const bool is_costly =
        problem.features.cost >= kPreparedCost || LongestChainOfLoads(kernel) >= kPreparedChain;
    if (is_costly && Likely(kernel.reduced.back()) >= kPreparedRun)
      scalar.prepared = LanesFor(problem, kernel.reduced.back());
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
    const auto emit_position = [&](const AxisBinding& line, Expr position) {
      const Expr later = Min(position + kIndicesAhead, extents.back() - 1);
      PrefetchChosen(kernel, builder, line.With({ordered.back(), kept.back()}, {later, part.start}),
                     std::min<int64_t>(segment, Likely(part.extent)));
      AxisBinding row = line.With({ordered.back()}, {position});
      if (segment == 1) return EmitOneElement(builder, loop, row);
      HoistInvariants(builder, row, loop.Roots(), part.axes);
      VectorLoop(builder, part.count, part.extent, vector, [&](Expr column, Expr mask) {
        AxisBinding binding = row.WithFlat(part.axes, part.start + column, mask);
        EmitAccesses(builder, loop, {&binding, 1});
      });
    };
    ForEachLine(
        builder, segment == 1 ? first : part.outer, ordered, extents, [&](const AxisBinding& line) {
          if (prepared > 0)
            return EmitInRuns(builder, kernel, line, ordered.back(), extents.back(), prepared);
          builder.For(extents.back(), [&](Expr position) { emit_position(line, position); });
        });
  };
  return LowerInSegments(kernel, {kept.begin(), kept.end() - 1}, {kept.back()}, segment,
                         segments_per_task, emit);
}

std::string Cpu::Describe() const {
  return absl::StrCat("vector=", vector, prepared > 0 ? absl::StrCat(" prepared=", prepared) : "",
                      " segment=", segment, " segments_per_task=", Show(segments_per_task));
}

}  // namespace kiln::scatter
