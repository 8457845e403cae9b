// The row template on a CPU.
#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ir/expr/build.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/lower/accesses.h"
#include "passes/lower/cpu_tasks.h"
#include "passes/lower/prefetch.h"
#include "passes/templates/row/row.h"
#include "passes/templates/row/trim.h"
#include "passes/templates/support/cpu_heuristics.h"

namespace kiln::row {
namespace {

// Up to this length, the loops that keep a long sum accurate would take much of a row's time.
constexpr int64_t kShortRow = 1024;
// A row is summed in runs of this many elements, and the runs in float64, which keeps the error of
// any length near that of a short row.
constexpr int64_t kRunLength = 2048;
// About the square root of the runs in a row that is not split, which makes the error least.
constexpr int64_t kRunsInBatch = 128;
// Vectors that are added to each other before the sum, so that fewer additions wait for the last.
constexpr int kMaxUnroll = 4;
// Unrolled loops stay under this cost. Dearer ones have enough independent work without it.
constexpr int kUnrolledCost = 24;
// A longer next row would push the present one out of the second-level cache.
constexpr int64_t kLongestNextRow = 1 << 16;
// Rows that share an operand, as points share the one that they are compared with, go in bands. One
// load of it then serves them all, and a core reads several streams faster than one.
constexpr int kBand = 4;
// Shorter rows are one stream anyway, and fewer would leave much of the last band idle.
constexpr int64_t kLeastBandLength = 256;
constexpr int64_t kLeastBandedRows = 32;
// Dearer rows wait for arithmetic, and would only take longer to compile.
constexpr int kBandedCost = 10;

bool SuitsBands(const Problem& problem) {
  const Kernel& kernel = problem.kernel;
  // The parts of a split differ in length.
  if (kernel.kept.empty() || kernel.length || problem.features.cost > kBandedCost ||
      Likely(kernel.kept.back()) < kLeastBandedRows ||
      Likely(kernel.reduced.back()) < kLeastBandLength) {
    return false;
  }
  const auto is_shared = [&](const Access& access) {
    return DependsOn(access.offset, kernel.ReducedAxes().back()) &&
           !DependsOn(access.offset, kernel.KeptAxes().back());
  };
  if (std::ranges::none_of(problem.features.accesses, is_shared)) return false;
  const std::vector<InnerLoop> loops = DistributeLoops(kernel, Rereading::kCheap).loops;
  return loops.size() == 1 && loops[0].outputs.empty() && loops[0].reductions.size() == 1 &&
         !Trim(kernel, loops[0]);
}

// The reductions of `loop` once for each of `rows` rows, whose states lie end to end.
InnerLoop Repeated(const InnerLoop& loop, size_t rows) {
  InnerLoop all;
  for (size_t row = 0; row < rows; ++row) {
    all.reductions.insert(all.reductions.end(), loop.reductions.begin(), loop.reductions.end());
  }
  return all;
}

class CpuEmitter {
 public:
  CpuEmitter(const Kernel& kernel, const Cpu& schedule, LoopBuilder& builder)
      : kernel_(kernel),
        schedule_(schedule),
        pool_(*kernel.pool),
        sequence_(DistributeLoops(kernel, Rereading::kCheap)),
        builder_(builder),
        prefetcher_(kernel, builder) {}

  void EmitBand(const Indices& place) {
    SpillCostlyValues(kernel_, sequence_);
    std::vector<AxisBinding> rows;
    std::vector<Expr> exists;
    for (int number = 0; number < schedule_.band; ++number) {
      Indices own = place;
      exists.push_back(pool_.Bool(true));
      if (schedule_.band > 1) {
        // The last band repeats the last row, which spares its loads a mask.
        own.back() = (place.back() * schedule_.band) + number;
        exists.back() = Less(own.back(), kernel_.kept.back());
        own.back() = Min(own.back(), kernel_.kept.back() - 1);
      }
      rows.push_back(AxisBinding(pool_).With(kernel_.KeptAxes(), own));
    }
    for (const InnerLoop& loop : sequence_.loops) {
      for (AxisBinding& row : rows) {
        HoistInvariants(builder_, row, loop.Roots(), kernel_.ReducedAxes());
      }
      const InnerLoop all = Repeated(loop, rows.size());
      const States by_lane = EmitLoop(loop, all, rows);
      const States states =
          CombineStates(all, {&by_lane, 1}, [&](Reducer plain, std::span<const Expr> values) {
            Expr value = values[0];
            for (int mask = schedule_.vector / 2; mask > 0; mask /= 2) {
              value = FoldPairwise(plain, std::vector{value, SwapLanes(value, mask)});
            }
            return ExtractLane(value, 0);
          });
      const std::ptrdiff_t each = std::ssize(states) / schedule_.band;
      for (int number = 0; number < schedule_.band; ++number) {
        const auto first = states.begin() + (number * each);
        BindResults(loop, States(first, first + each), rows[number]);
      }
    }
    for (int number = 0; number < schedule_.band; ++number) {
      builder_.If(exists[number],
                  [&] { EmitRowOutputs(builder_, sequence_, rows[number], pool_.Bool(true)); });
    }
  }

 private:
  // `all` is `loop` repeated for the rows.
  States EmitLoop(const InnerLoop& loop, const InnerLoop& all, std::span<AxisBinding> rows) {
    Indices extents = kernel_.RealReduced();
    for (Expr& extent : extents) extent = rows[0](extent);
    const Indices axes = kernel_.ReducedAxes();
    const std::optional<TrimmedLoop> trimmed = Trim(kernel_, loop);
    Expr first = pool_.Index(0);
    const Expr whole = extents.back();
    Expr inner = whole;
    if (trimmed) {
      first = Min(rows[0](trimmed->begin), whole);
      inner = Min(Max(Min(rows[0](trimmed->end), whole) - first, 0), whole);
    }
    const bool accumulates = !loop.reductions.empty();
    const bool in_runs = accumulates && !schedule_.short_rows && inner->facts.max > 2 * kRunLength;
    const int cost = std::max(WorkOf(loop.Roots()).cost, 1);
    const int64_t longest = schedule_.short_rows ? Likely(whole) : inner->facts.max;
    int unroll = accumulates ? kMaxUnroll : 1;
    while (unroll > 1 && (unroll * cost * schedule_.band > kUnrolledCost ||
                          longest < int64_t{2} * unroll * schedule_.vector)) {
      unroll /= 2;
    }

    Indices grid = {extents.begin(), extents.end() - 1};
    grid.push_back(in_runs ? CeilDiv(inner, kRunLength) : pool_.Index(1));
    auto run = [&](Expr number) {
      const Indices place = Unflatten(number, grid);
      std::vector<AxisBinding> lines;
      for (const AxisBinding& row : rows) {
        lines.push_back(row.With({axes.begin(), axes.end() - 1}, place));
      }
      const Expr start = place.back() * kRunLength;
      return VectorLoop(builder_, in_runs ? Min(inner - start, kRunLength) : inner, inner,
                        schedule_.vector, unroll, Identities(all),
                        [&](const Indices& positions, Expr mask, const States& carried) {
                          States added;
                          for (const AxisBinding& line : lines) {
                            const States own = EmitStep(loop, trimmed ? trimmed->loop : loop, line,
                                                        first + start, positions, mask);
                            added.insert(added.end(), own.begin(), own.end());
                          }
                          // Only the last step of the sum waits for the previous turn.
                          return CombineStates(all, std::vector{carried, added});
                        });
    };
    const Expr runs = Product(pool_, grid);
    if (IntegerOf(runs) == 1) return run(pool_.Index(0));
    return CombineRuns(all, runs, run);
  }

  // The vectors of one row in one turn of a loop, combined. `work` is `loop` or what Trim() left.
  States EmitStep(const InnerLoop& loop, const InnerLoop& work, const AxisBinding& line, Expr start,
                  const Indices& positions, Expr mask) {
    std::vector<AxisBinding> bindings;
    for (Expr position : positions) {
      bindings.push_back(line.With({kernel_.ReducedAxes().back()}, {start + position}, mask));
      if (&work == &loop) Prefetch(loop, bindings.back());
    }
    EmitAccesses(builder_, work, bindings);
    std::vector<States> elements;
    for (AxisBinding& binding : bindings) elements.push_back(ElementsAt(work, binding, mask));
    return CombineStates(loop, elements);
  }

  States CombineRuns(const InnerLoop& loop, Expr count, absl::FunctionRef<States(Expr)> run) {
    auto in_turn = [&](Expr turns, absl::FunctionRef<States(Expr)> next) {
      return builder_.For(turns, Widened(loop, Identities(loop)), schedule_.vector,
                          [&](Expr turn, const States& carried) {
                            return CombineStates(loop,
                                                 std::vector{carried, Widened(loop, next(turn))});
                          });
    };
    // float64 has nothing wider to be summed in, so it gets one more level instead.
    const bool sums_float64 = std::ranges::any_of(loop.reductions, [](const Reduction& r) {
      return r.reducer == Reducer::kSum && r.element[0]->dtype == DType::kFloat64;
    });
    if (!sums_float64 || count->facts.max <= kRunsInBatch) return in_turn(count, run);
    return in_turn(CeilDiv(count, kRunsInBatch), [&](Expr batch) {
      const Expr first = batch * kRunsInBatch;
      return in_turn(Min(count - first, kRunsInBatch),
                     [&](Expr turn) { return run(first + turn); });
    });
  }

  // Only the first loop that reads or writes an array waits for it. The busiest has time to fetch
  // the next row.
  void Prefetch(const InnerLoop& loop, AxisBinding& binding) {
    using enum Prefetcher::Streams;
    // A band keeps enough loads in flight by itself.
    if (!prefetcher_.HasStreams() || schedule_.band > 1) return;
    const std::vector<InnerLoop>& all = sequence_.loops;
    const Expr along = kernel_.ReducedAxes().back();
    const int64_t length = std::max<int64_t>(Likely(kernel_.RowLength()), 1);
    const auto writer =
        std::ranges::find_if(all, [](const InnerLoop& s) { return !s.outputs.empty(); });
    const auto busiest = std::ranges::max_element(
        all, {}, [](const InnerLoop& s) { return WorkOf(s.Roots()).cost; });
    if (&loop == all.data()) prefetcher_.Ahead(binding, along, kPrefetchDistance, kLoads);
    if (writer != all.end() && &loop == &*writer)
      prefetcher_.Ahead(binding, along, kPrefetchDistance, kStores);
    if (&loop == &*busiest && all.size() > 1 && length <= kLongestNextRow) {
      prefetcher_.Ahead(binding, kernel_.KeptAxes().back(),
                        std::max<int64_t>(kPrefetchDistance / length, 1), kLoads);
    }
  }

  const Kernel& kernel_;
  const Cpu& schedule_;
  ExprPool& pool_;
  LoopSequence sequence_;
  LoopBuilder& builder_;
  Prefetcher prefetcher_;
};

}  // namespace

Choices<Cpu> Cpu::Choose(const Problem& problem, Coverage coverage) {
  const Kernel& kernel = problem.kernel;
  const Expr length = kernel.RowLength();
  const Expr inner = kernel.reduced.back();
  const int band = SuitsBands(problem) ? kBand : 1;
  const Cpu whole{.vector = LanesFor(problem, inner),
                  .band = band,
                  .bands_per_task = UnitsPerTask(problem, length * band)};
  const int64_t enough_rows = problem.features.rereads ? kEnoughTasks / 4 : kEnoughTasks;
  const Expr too_few = And(Less(kernel.Rows(), enough_rows), Less(kLongRow, length));
  const ReductionSplit split{ReductionSplit::Cut::kRows, CeilDiv(length, kLongRow / 2)};
  Choices<Cpu> choices = WithSplit(problem, whole, too_few, split, coverage);
  if (coverage != Coverage::kAllSizes) return choices;
  if (!IntegerOf(inner) && Likely(inner) <= kShortRow / 2) {
    Cpu short_rows = whole;
    short_rows.short_rows = true;
    Prefer(Choice<Cpu>{And(LessEqual(inner, kShortRow), Not(too_few)), short_rows}, choices);
  }
  if (Likely(kernel.Rows() * length) >= kLongRow) {
    if (const auto by_position = SplitByPosition(problem, kShortRunBytes))
      Prefer(*by_position, choices);
  }
  return choices;
}

Lowered Cpu::Lower(const Kernel& kernel, const Target& /*target*/) const {
  const auto emit = [&](LoopBuilder& builder, const Indices& place) {
    CpuEmitter(kernel, *this, builder).EmitBand(place);
  };
  Indices grid = kernel.kept;
  if (band > 1) grid.back() = CeilDiv(grid.back(), band);
  return LowerAsTasks(kernel, grid, bands_per_task, emit);
}

std::string Cpu::Describe() const {
  return absl::StrCat("vector=", vector, band > 1 ? absl::StrCat(" band=", band) : "",
                      " rows_per_task=", Show(bands_per_task * band),
                      short_rows ? " short_rows" : "");
}

}  // namespace kiln::row
