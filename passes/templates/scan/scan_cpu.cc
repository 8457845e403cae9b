// Scans on a CPU. Sums of floats are carried in float64.
#include <algorithm>
#include <bit>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ir/expr/build.h"
#include "passes/analysis/estimate.h"
#include "passes/lower/accesses.h"
#include "passes/lower/cpu_tasks.h"
#include "passes/lower/prefetch.h"
#include "passes/templates/scan/scan.h"
#include "passes/templates/scan/scan_loop.h"
#include "passes/templates/support/cpu_heuristics.h"

namespace kiln::scan {
namespace {

// Wider segments read longer runs of memory, and narrower ones make more tasks.
constexpr int64_t kMostColumns = 1024;
constexpr int64_t kFewestColumns = 64;
constexpr int64_t kWantedSegments = 8;
// Columns that lie apart are each a stream of their own, and so many hide the latency of a step.
constexpr int kColumnsApart = 4;

void EmitColumns(const Kernel& kernel, const ColumnsCpu& schedule, LoopBuilder& builder,
                 const Segment& segment) {
  const ScanLoop loop(kernel);
  const Expr always = kernel.pool->Bool(true);
  const States identities = Widened(loop.scans, Identities(loop.scans));
  Prefetcher prefetcher(kernel, builder);
  const auto step = [&](Expr position, Expr column, Expr mask, const States& before) {
    AxisBinding binding = segment.outer.WithFlat(segment.axes, segment.start + column, mask)
                              .With(kernel.ReducedAxes(), {position});
    prefetcher.Ahead(binding, kernel.ReducedAxes()[0], /*steps=*/4);
    loop.Load(builder, {&binding, 1});
    States states = loop.Joined(before, Widened(loop.scans, loop.ElementAt(binding, always)));
    loop.Store(builder, binding, states);
    return states;
  };
  const Expr lane = kernel.pool->Lane(schedule.vector);
  if (schedule.segment == schedule.vector) {
    const Expr mask =
        segment.extent->facts.MultipleOf(schedule.vector) ? always : Less(lane, segment.count);
    builder.For(
        kernel.RowLength(), identities, schedule.vector,
        [&](Expr position, const States& carried) { return step(position, lane, mask, carried); });
    return;
  }
  std::vector<int> locals;
  for (Expr part : identities) locals.push_back(builder.AddLocal(part->dtype, schedule.segment));
  const auto write = [&](Expr column, const States& states) {
    for (size_t p = 0; p < locals.size(); ++p) builder.Store(locals[p], column, states[p], always);
  };
  builder.For(CeilDiv(segment.count, schedule.vector),
              [&](Expr vector) { write((vector * schedule.vector) + lane, identities); });
  builder.For(kernel.RowLength(), [&](Expr position) {
    VectorLoop(builder, segment.count, segment.extent, schedule.vector,
               [&](Expr column, Expr mask) {
                 States before;
                 for (int local : locals) before.push_back(builder.Read(local, column, always));
                 write(column, step(position, column, mask, before));
               });
  });
}

}  // namespace

Choices<ColumnsCpu> ColumnsCpu::Choose(const Problem& problem, Coverage /*coverage*/) {
  const Kernel& kernel = problem.kernel;
  const Expr columns = kernel.kept.back();
  const int lanes = LanesWithin(problem.target.vector_bytes, columns);
  const bool adjacent = Contiguity(problem.features.accesses, kernel.KeptAxes().back()) > 0;
  const int vector = adjacent ? lanes : std::min(lanes, kColumnsApart);
  const int64_t wanted =
      std::clamp(Likely(kernel.Rows()) / kWantedSegments, kFewestColumns, kMostColumns);
  const bool in_registers = !adjacent || columns->facts.max <= vector;
  const int segment = in_registers ? vector : static_cast<int>(std::bit_floor<uint64_t>(wanted));
  return Always(problem,
                ColumnsCpu{vector, segment,
                           UnitsPerTask(problem, Min(columns, segment) * kernel.RowLength())});
}

Lowered ColumnsCpu::Lower(const Kernel& kernel, const Target& /*target*/) const {
  const Indices axes = kernel.KeptAxes();
  return LowerInSegments(kernel, {axes.begin(), axes.end() - 1}, {axes.back()}, segment,
                         segments_per_task, [&](LoopBuilder& builder, const Segment& part) {
                           EmitColumns(kernel, *this, builder, part);
                         });
}

std::string ColumnsCpu::Describe() const {
  return absl::StrCat("vector=", vector, " segment=", segment,
                      " segments_per_task=", Show(segments_per_task));
}

Choices<RowsCpu> RowsCpu::Choose(const Problem& problem, Coverage /*coverage*/) {
  const Expr length = problem.kernel.RowLength();
  return Always(problem, RowsCpu{LanesWithin(problem.target.vector_bytes, length),
                                 UnitsPerTask(problem, length)});
}

Lowered RowsCpu::Lower(const Kernel& kernel, const Target& /*target*/) const {
  const ScanLoop loop(kernel);
  const Expr length = kernel.RowLength();
  const auto emit = [&](LoopBuilder& builder, const Indices& place) {
    Prefetcher prefetcher(kernel, builder);
    AxisBinding row = AxisBinding(*kernel.pool).With(kernel.KeptAxes(), place);
    HoistInvariants(builder, row, kernel.Roots(), kernel.ReducedAxes());
    const auto step = [&](const Indices& positions, Expr mask, const States& carried) {
      AxisBinding binding = row.With(kernel.ReducedAxes(), positions, mask);
      prefetcher.Ahead(binding, kernel.ReducedAxes()[0], kPrefetchDistance);
      loop.Load(builder, {&binding, 1});
      const States element = loop.ElementAt(binding, mask);
      Stretch stretch(loop, element);
      stretch.JoinLanes(*kernel.pool, vector);
      loop.Store(builder, binding,
                 loop.Joined(carried, Widened(loop.scans, stretch.Results(element))));
      return loop.Joined(carried, Widened(loop.scans, stretch.total()));
    };
    VectorLoop(builder, length, length, vector, 1, Widened(loop.scans, Identities(loop.scans)),
               step);
  };
  return LowerAsTasks(kernel, kernel.kept, rows_per_task, emit);
}

std::string RowsCpu::Describe() const {
  return absl::StrCat("vector=", vector, " rows_per_task=", Show(rows_per_task));
}

}  // namespace kiln::scan
