// Chooses the schedules of scans on a GPU.
#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "ir/expr/build.h"
#include "passes/analysis/estimate.h"
#include "passes/lower/gpu_threads.h"
#include "passes/templates/scan/scan.h"
#include "passes/templates/scan/scan_loop.h"
#include "passes/templates/support/gpu_heuristics.h"

namespace kiln::scan {
namespace {

// A block gets through fewer steps in less time than it takes to clear memory and look back.
constexpr int64_t kStepsWorthLookingBack = 4;
// The states of a thread's lanes cross shared memory.
constexpr int kMostStateBytes = kSharedBytes / kLargeBlock;
// Threads that share columns hold their values while they wait for each other. With more lanes, too
// few of them would fit a processor.
constexpr int kMostSharedLanes = 4;
// Side by side, they cover whole sectors of memory. More would leave fewer strips for the blocks.
constexpr int64_t kLeastAcross = 8;
// Even a long kernel unrolls so far, since it is likely to wait for gathers.
constexpr int kLeastUnroll = 2;

// `looking_back` where `when` holds, and elsewhere `stepping`.
template <typename Record>
Choices<Record> MaybeLookingBack(const Problem& problem, const Record& stepping, Expr when,
                                 const Record& looking_back, Coverage coverage) {
  Choices<Record> choices = Always(problem, stepping);
  if (coverage == Coverage::kOneWhole || IsFalse(when) ||
      (coverage == Coverage::kOne && Likely(when) == 0))
    return choices;
  if (coverage == Coverage::kOne) return Always(problem, looking_back);
  Prefer(Choice<Record>{when, looking_back}, choices);
  return choices;
}

int LanesThatFit(const Kernel& kernel) {
  const ScanLoop loop(kernel);
  int bytes = IsFalse(loop.restart) ? 0 : 1;
  for (Expr part : Identities(loop.scans)) bytes += ByteSize(part->dtype);
  return static_cast<int>(std::bit_floor<unsigned>(kMostStateBytes / bytes));
}

}  // namespace

Choices<ColumnsGpu> ColumnsGpu::Choose(const Problem& problem, Coverage coverage) {
  const Kernel& kernel = problem.kernel;
  const GpuHeuristics gpu(problem);
  const Expr length = kernel.RowLength();
  const auto unrolled = [&](int by) {
    const int wanted = std::max(gpu.UnrollFor(4 * kBytesInFlight, 8), kLeastUnroll);
    return static_cast<int>(std::clamp<int64_t>(length->facts.max, 1, int64_t{by} * wanted));
  };
  const ColumnsGpu alone = {gpu.vectors.lanes, unrolled(1), kSmallBlock, 1, false};
  const int lanes = std::min({gpu.vectors.lanes, kMostSharedLanes, LanesThatFit(kernel)});
  if (lanes == 0) return Always(problem, alone);

  // Threads with fewer lanes load more vectors, and more of them share a column.
  const int narrowing = gpu.vectors.lanes > lanes ? 2 : 1;
  const int unroll = unrolled(narrowing);
  const Expr vectors = FloorDiv(kernel.Rows(), lanes);
  const int64_t likely = std::max<int64_t>(Likely(vectors), 1);
  const int64_t least_across = std::min(PowerOfTwoAbove(likely), kLeastAcross);
  const int64_t most_down = narrowing * kUsualBlock / least_across;
  const int64_t down =
      std::min({PowerOfTwoAbove(gpu.busy_threads / 2 / likely),
                PowerOfTwoAbove(Likely(length) / (int64_t{2} * unroll)), most_down});
  const int64_t across = std::max(least_across, (down > 4 ? kUsualBlock : kSmallBlock) / down);
  const int64_t processors = problem.target.processors;
  const bool is_alone_on_processor = likely <= across * processors;
  const ColumnsGpu stepping = {lanes, unroll, across, down, false, is_alone_on_processor ? 1 : 0};
  const ColumnsGpu looking_back = {
      lanes,        unrolled(1),
      least_across, kUsualBlock / least_across,
      true,         gpu.BlocksAhead(int64_t{kUsualBlock} * unrolled(1) * lanes)};
  const Expr too_few = And(Less(vectors, least_across * processors * 2 / 3),
                           Less(kStepsWorthLookingBack * most_down * unroll, length));
  return MaybeLookingBack(problem, down > 1 ? stepping : alone, too_few, looking_back, coverage);
}

std::string ColumnsGpu::Describe() const {
  return absl::StrCat("vector=", vector, " unroll=", unroll, " threads_across=", threads_across,
                      " threads_down=", threads_down, looks_back ? " looks_back" : "");
}

Choices<RowsGpu> RowsGpu::Choose(const Problem& problem, Coverage coverage) {
  const Kernel& kernel = problem.kernel;
  const GpuHeuristics gpu(problem);
  const int lanes = gpu.vectors.lanes;
  const int64_t warp = problem.target.warp_lanes;
  const bool rereads = AlsoReduces(kernel);
  const int64_t vectors = PowerOfTwoAbove(Likely(kernel.RowLength()) / lanes);
  const int most_unroll = gpu.UnrollFor(2 * kBytesInFlight, 4);
  // A row gets a large block only while the device has room for that, or to stay in registers.
  const int64_t room =
      PowerOfTwoAbove(2 * gpu.busy_threads / std::max<int64_t>(Likely(kernel.Rows()), 1));
  const int64_t threads = std::min({rereads ? vectors : std::max<int64_t>(room, kUsualBlock),
                                    std::max(vectors / most_unroll, std::min<int64_t>(vectors, 8)),
                                    int64_t{kLargeBlock}});
  const auto unroll = static_cast<int>(std::clamp<int64_t>(vectors / threads, 1, most_unroll));
  const RowsGpu stepping = {lanes, unroll, threads, threads > warp ? 1 : kSmallBlock / threads,
                            false};
  if (rereads || LanesThatFit(kernel) == 0) return Always(problem, stepping);
  const Expr too_few =
      And(Less(kernel.Rows() * threads, gpu.busy_threads / 2),
          Less(kStepsWorthLookingBack * kLargeBlock * most_unroll * lanes, kernel.RowLength()));
  return MaybeLookingBack(problem, stepping, too_few,
                          RowsGpu{lanes, most_unroll, kUsualBlock, 1, true,
                                  gpu.BlocksAhead(int64_t{kUsualBlock} * most_unroll * lanes)},
                          coverage);
}

std::string RowsGpu::Describe() const {
  return absl::StrCat("vector=", vector, " unroll=", unroll, " threads_per_row=", threads_per_row,
                      looks_back ? " looks_back" : "");
}

}  // namespace kiln::scan
