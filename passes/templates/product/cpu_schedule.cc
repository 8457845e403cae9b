// Which products a CPU's template takes, and their tiles, blocks and chunks.
#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ir/expr/build.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/few_rows.h"
#include "passes/templates/product/cpu.h"
#include "passes/templates/product/cpu_form.h"
#include "passes/templates/support/cpu_heuristics.h"
#include "passes/templates/tiled/cpu.h"

namespace kiln::product {
namespace {

// With fewer, blocks are mostly empty, or their sums take longer to finish than to add up.
constexpr int64_t kLeastCpuColumns = 16;
constexpr int64_t kLeastCpuTerms = 32;
// One row shares no weights. If they are plain and their lines are shorter, the templates for rows
// and columns spend less on each line.
constexpr int64_t kLeastLineOfOneRow = 96;
// Half a vector, as a small group of packed weights has.
constexpr int64_t kLeastCpuRun = 4;
// Each sum has its own loops to compile, and its own results on the stack.
constexpr size_t kMaxCpuSums = 4;
// With more rows, which only a symbolic count can have, it pays to copy the weights into panels.
constexpr int64_t kMostCpuRows = 32;

// A chunk's activations take half of a first-level cache, and the weights stream through the rest.
constexpr int kActivationBytes = 16 << 10;
// Where the lanes run along the columns, a block's sums take this much of the second-level cache.
// The wider the block, the longer the runs in which it reads memory.
constexpr int kSumBytes = 64 << 10;
constexpr int kMaxBlockColumns = 4096;
// A core reads several streams faster than one, and their sums hide each other's latency. More
// would evict each other from a cache's set, if their distance is a power of two.
constexpr int kStreams = 8;
// Whole tiles and whole vectors of any size. More would share the activations' cost more widely,
// but leave a narrow product too few tasks.
constexpr int kBlockColumns = 48;

int RoundUpTo(int64_t value, int unit) {
  return static_cast<int>((value + unit - 1) / unit * unit);
}

// The size of the fewest equal parts of at most `most`, a multiple of `unit`, that cover `whole`.
int EvenPart(int64_t whole, int most, int unit) {
  const int64_t parts = std::max<int64_t>((whole + most - 1) / most, 1);
  return RoundUpTo(std::max<int64_t>((whole + parts - 1) / parts, 1), unit);
}

Expr CountOf(const Kernel& kernel, const Indices& axes) {
  return Product(*kernel.pool, ExtentsOf(axes));
}

// A load and its conversion need no registers of their own, and cost about as much as a load of the
// converted value.
bool HasPlainWeights(const CpuForm& form) {
  return std::ranges::all_of(form.sums, [&](const std::vector<Pair>& sum) {
    Expr weight = sum[0].weight;
    while (weight->op == Op::kCast) weight = weight[0];
    const bool converts_slowly = IsFloat(weight->dtype) && ByteSize(weight->dtype) == 1;
    return sum.size() == 1 && !converts_slowly && std::ranges::count(form.Streams(sum), weight) > 0;
  });
}

// Three quarters of the registers hold sums, or fewer if the weights need some to be unpacked. A
// symbolic count of rows gets short tiles, so that the last one wastes little.
void ChooseTile(const CpuForm& form, const Target& target, int rows, bool is_fixed, Cpu& schedule) {
  constexpr int kShortTile = 4;
  const int registers = target.vector_bytes == 64 ? 32 : 16;
  const bool is_plain = HasPlainWeights(form);
  const int sums = registers * 3 / 4;
  if (!is_plain && rows <= (is_fixed ? registers / 4 : kShortTile)) {
    schedule.tile_rows = rows;
    schedule.tile_columns = std::min(registers / 2 / rows, kStreams / 2);
  } else {
    schedule.tile_rows = is_fixed ? EvenPart(rows, rows <= sums / 2 ? rows : sums / 3, 1)
                                  : std::min(rows, kShortTile);
    schedule.tile_columns = std::min(sums / schedule.tile_rows, kStreams);
    schedule.stages_weights = !is_plain;
  }
  while (kBlockColumns % schedule.tile_columns != 0) --schedule.tile_columns;
  schedule.block_rows = RoundUpTo(rows, schedule.tile_rows);
}

// For at most `most_rows` rows in a block.
Cpu ScheduleFor(const Problem& problem, const CpuForm& form, int most_rows) {
  const Kernel& kernel = problem.kernel;
  const int bytes = ByteSize(form.sums[0][0].weight->dtype);
  const Expr inner = kernel.reduced.back();
  const Expr columns = CountOf(kernel, form.columns);
  Cpu schedule = {.vector = problem.target.vector_bytes / bytes,
                  .along_columns = form.along_columns};
  const bool is_fixed = IntegerOf(CountOf(kernel, form.rows)).has_value();
  ChooseTile(form, problem.target, most_rows, is_fixed, schedule);

  const auto products = static_cast<int>(std::ranges::max(form.sums, {}, std::ranges::size).size());
  int chunk = kStreams;
  if (form.along_columns) {
    const int tile = schedule.tile_columns * schedule.vector;
    const int fitting =
        kSumBytes / bytes / schedule.block_rows / static_cast<int>(form.sums.size());
    const int most = RoundUpTo(std::min(fitting, kMaxBlockColumns), tile);
    schedule.block_columns = IntegerOf(columns) ? EvenPart(Likely(columns), most, tile) : most;
    schedule.run = IntegerOf(inner) ? EvenPart(Likely(inner), chunk, 1) : chunk;
  } else {
    schedule.vector = LanesWithin(schedule.vector * 4, inner);
    schedule.block_columns = kBlockColumns;
    chunk = RoundUpTo(kActivationBytes / bytes / schedule.block_rows / products, schedule.vector);
    // A hint may be far below the size of a later call.
    const bool is_open = !IntegerOf(inner) && kernel.reduced.size() == 1;
    schedule.run = is_open ? chunk : EvenPart(Likely(inner), chunk, schedule.vector);
  }
  schedule.runs_per_chunk = kernel.reduced.size() == 1 ? 1 : std::max(chunk / schedule.run, 1);
  schedule.blocks_per_task = UnitsPerTask(
      problem, Min(columns, schedule.block_columns) * kernel.RowLength() * schedule.tile_rows);
  return schedule;
}

}  // namespace

std::optional<LaneLayout> MatchOnCpu(const Kernel& kernel, const KernelFeatures& /*features*/) {
  const std::optional<CpuForm> form = CpuFormOf(kernel);
  if (!form || form->sums.size() > kMaxCpuSums ||
      IntegerOf(CountOf(kernel, form->rows)) > kFewRows ||
      Likely(CountOf(kernel, form->columns)) < kLeastCpuColumns ||
      Likely(kernel.RowLength()) < kLeastCpuTerms || Likely(kernel.reduced.back()) < kLeastCpuRun) {
    return std::nullopt;
  }
  const int64_t along_lanes = Likely(form->along_columns ? form->lanes[0] : kernel.RowLength());
  if (form->rows.empty() && along_lanes < kLeastLineOfOneRow && HasPlainWeights(*form)) {
    return std::nullopt;
  }
  return LaneLayout{.axes = {form->lanes}, .whole_extents = {form->lanes[0]}};
}

Choices<Cpu> Cpu::Choose(const Problem& problem, Coverage coverage) {
  const Kernel& kernel = problem.kernel;
  const CpuForm form = CpuFormOf(kernel).value();
  const Expr rows = CountOf(kernel, form.rows);
  const auto most_rows = static_cast<int>(std::clamp<int64_t>(rows->facts.max, 1, kFewRows));
  const Cpu whole = ScheduleFor(problem, form, most_rows);

  // Wide blocks, or few columns, leave too few tasks unless the terms are shared out as well.
  const Expr columns = CountOf(kernel, form.columns);
  const Expr blocks = CountOf(kernel, form.batch) * CeilDiv(rows, whole.block_rows) *
                      CeilDiv(columns, whole.block_columns);
  const Expr length = kernel.RowLength();
  const Expr block_weights = Min(columns, whole.block_columns) * length;
  // Each part stores all of its results, which must be few beside its weights.
  const int64_t least_length = form.along_columns ? std::max(64, 16 * most_rows) : kLongRow / 32;
  const Expr parts = Min(Min(FloorDiv(block_weights, kLongRow / 2), FloorDiv(length, least_length)),
                         CeilDiv(kernel.pool->Index(kEnoughTasks), Max(blocks, 1)));
  const ReductionSplit split = {ReductionSplit::Cut::kColumns, parts};
  const Expr too_few = And(Less(blocks, kEnoughTasks / 2), Less(1, parts));
  Choices<Cpu> choices = WithSplit(problem, whole, too_few, split, coverage);

  // One row in a tile for four would waste arithmetic that narrow weights have none of to spare.
  if (coverage == Coverage::kAllSizes && rows->facts.min <= 1 && most_rows > 1) {
    Prefer(Choice<Cpu>{And(LessEqual(rows, 1), Not(too_few)), ScheduleFor(problem, form, 1)},
           choices);
  }
  return choices;
}

Expr Cpu::Yields(const Problem& problem) {
  const Expr many =
      Less(kMostCpuRows, CountOf(problem.kernel, CpuFormOf(problem.kernel).value().rows));
  const bool has_tiles = Likely(many) != 0 && tiled::MatchOnCpu(problem.kernel, problem.features);
  return has_tiles ? many : problem.kernel.pool->Bool(false);
}

std::string Cpu::Describe() const {
  return absl::StrCat("vector=", vector, along_columns ? " along_columns" : "", " tile=", tile_rows,
                      "x", tile_columns, " block=", block_rows, "x", block_columns,
                      " chunk=", runs_per_chunk, "x", run, stages_weights ? " stages_weights" : "",
                      " blocks_per_task=", Show(blocks_per_task));
}

}  // namespace kiln::product
