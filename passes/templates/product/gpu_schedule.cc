// Chooses the schedule of a product of few rows on a GPU.
#include <algorithm>
#include <bit>
#include <optional>
#include <ranges>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ir/expr/build.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/few_rows.h"
#include "passes/lower/gpu_threads.h"
#include "passes/templates/product/contraction.h"
#include "passes/templates/product/gpu.h"
#include "passes/templates/support/gpu_heuristics.h"

namespace kiln::product {
namespace {

// Each has a tile of partial sums for every warp, in shared memory.
constexpr size_t kMostSums = 3;
constexpr int64_t kMostStagedBytes = 24 << 10;
// One instruction of the tensor cores takes so many terms from a thread.
constexpr int kFewestLanes = 4;
// Along the columns, a thread holds a square with this side.
constexpr int kMostLanesOfColumns = 8;
// Of weights, for a thread. Few blocks share a processor, so each must keep many loads in flight.
constexpr int kWeightBytesInFlight = 128;
// Unrolling to more terms than this costs registers and compile time.
constexpr int64_t kMostUnrolledTerms = 128;
constexpr int64_t kFewestWarps = 4;
// More warps would each load less at a time, and all their partial sums have to be added.
constexpr int64_t kMostWarps = 8;
// Tiles along the columns are so few that each has a processor to itself. It gets twice the warps,
// with twice the bytes in flight.
constexpr int64_t kMostWarpsAlongColumns = 16;

// The most lanes for which the weights are loaded in whole vectors along `axis`, or 0.
int AlignedLanes(const Kernel& kernel, const Contraction& product, Expr axis) {
  int lanes = 0;
  for (Expr load : product.MainLoads(axis)) {
    int own = std::max(16 / ByteSize(load->dtype), kFewestLanes);
    while (!axis[0]->facts.MultipleOf(own) || !(load[1] - axis)->facts.MultipleOf(own)) own /= 2;
    if (kernel.buffers[load->payload].alignment < 16) return 0;
    lanes = lanes == 0 ? own : std::min(lanes, own);
  }
  return lanes >= kFewestLanes ? lanes : 0;
}

// A schedule with only its direction and its most lanes, if the weights lie in a way that suits.
std::optional<Gpu> LayoutOf(const Kernel& kernel, const Contraction& product) {
  const double batches = LikelyProduct(ExtentsOf(product.batch));
  const double columns = LikelyProduct(ExtentsOf(product.columns));
  const double length = LikelyProduct(kernel.reduced) * static_cast<double>(product.sums[0].size());
  const Expr terms = kernel.ReducedAxes().back();
  if (terms->op != Op::kAxis || !SuitsProductOfFewRows(batches, columns, length))
    return std::nullopt;
  if (const int lanes = AlignedLanes(kernel, product, terms)) return Gpu{.vector = lanes};
  if (!product.MainLoads(terms).empty()) {
    // Rows of an odd length are loaded an element at a time, and the cache puts those together.
    const bool is_odd = kernel.reduced.size() == 1 && IntegerOf(terms[0]);
    return is_odd ? std::optional(Gpu{.vector = kFewestLanes}) : std::nullopt;
  }
  const int lanes = AlignedLanes(kernel, product, product.columns.back());
  if (lanes == 0 || !SuitsProductAlongColumns(batches * columns, length)) return std::nullopt;
  return Gpu{.along_columns = true, .vector = std::min(lanes, kMostLanesOfColumns)};
}

bool HasHalves(const Contraction& product) {
  const auto is_widened = [](Expr value) {
    return value->op == Op::kCast && IsHalf(value[0]->dtype);
  };
  return std::ranges::all_of(product.sums | std::views::join, [&](const Pair& term) {
    return term.activation->dtype == DType::kFloat32 && is_widened(term.activation) &&
           is_widened(term.weight) && term.activation[0]->dtype == term.weight[0]->dtype;
  });
}

// Of the shared memory for activations that need statistics, as it is without tensor cores.
int64_t StagedBytes(const Kernel& kernel, const Contraction& product) {
  if (!product.statistics) return 0;
  const std::vector<Expr> activations = product.Activations();
  return IntegerOf(kernel.RowLength()).value_or(kSharedBytes) * std::ssize(activations) *
         ByteSize(activations[0]->dtype);
}

// Fills in the unrolling and the warps.
void ShareOutTerms(const Kernel& kernel, const Contraction& product, Gpu& schedule) {
  const int lanes = schedule.vector;
  const int columns = schedule.along_columns ? lanes : 2;  // of a thread
  int64_t bytes = 0;                                       // of the weights of a vector of terms
  for (Expr load : product.MainLoads(schedule.along_columns ? product.columns.back()
                                                            : kernel.ReducedAxes().back()))
    bytes += int64_t{columns} * lanes * ByteSize(load->dtype);
  const int rows_at_once = schedule.on_tensor_cores ? Gpu::kWarp / schedule.Sharers() : 1;
  const int64_t work = std::ranges::distance(product.sums | std::views::join) * lanes *
                       (columns / 2) * ((schedule.rows + rows_at_once - 1) / rows_at_once);
  const int64_t vectors =
      std::max<int64_t>(Likely(kernel.RowLength()) / lanes / schedule.Sharers(), 1);
  const int64_t in_flight = (schedule.along_columns ? 2 : 1) * kWeightBytesInFlight;
  schedule.unroll = static_cast<int>(std::bit_floor<uint64_t>(std::max<int64_t>(
      std::min({in_flight / bytes, kMostUnrolledTerms / work, vectors / kFewestWarps}), 1)));
  const int64_t shared_bytes = std::ssize(product.sums) * schedule.Columns() * schedule.rows *
                               ByteSize(product.sums[0][0].weight->dtype);
  const int64_t most = std::min<int64_t>(
      schedule.along_columns ? kMostWarpsAlongColumns : kMostWarps,
      std::bit_floor<uint64_t>((kSharedBytes - StagedBytes(kernel, product)) / shared_bytes));
  const int64_t wanted = PowerOfTwoAbove((vectors + schedule.unroll - 1) / schedule.unroll);
  schedule.warps = static_cast<int>(std::min(std::max(wanted, kFewestWarps), most));
}

}  // namespace

std::optional<LaneLayout> MatchOnGpu(const Kernel& kernel, const KernelFeatures& /*features*/) {
  const std::optional<Contraction> product = ContractionOf(kernel, kFewRows);
  if (!product || product->columns.empty() || kernel.length || product->sums.size() > kMostSums ||
      LikelyProduct(ExtentsOf(product->rows)) > kFewRows ||
      StagedBytes(kernel, *product) > kMostStagedBytes)
    return std::nullopt;
  const std::optional<Gpu> layout = LayoutOf(kernel, *product);
  if (!layout) return std::nullopt;
  if (layout->along_columns)
    return LaneLayout{.axes = product->columns, .whole_extents = {product->columns.back()[0]}};
  return LaneLayout{.axes = kernel.ReducedAxes(), .whole_extents = {kernel.reduced.back()}};
}

Choices<Gpu> Gpu::Choose(const Problem& problem, Coverage /*coverage*/) {
  const Kernel& kernel = problem.kernel;
  const Target& target = problem.target;
  const Contraction product = ContractionOf(kernel, kFewRows).value();
  Gpu schedule = LayoutOf(kernel, product).value();
  schedule.on_tensor_cores =
      target.kind == DeviceKind::kCuda && target.generation >= 80 && HasHalves(product);
  const Expr count = Product(*kernel.pool, ExtentsOf(product.rows));
  // Tensor cores take several rows for the price of one.
  const int64_t least_rows = schedule.on_tensor_cores && !IntegerOf(count) ? kAlong : 1;
  schedule.rows = static_cast<int>(PowerOfTwoAbove(std::max(Likely(count), least_rows)));
  if (schedule.along_columns) {
    // Without tensor cores, a thread has a sum for each of its columns in each row.
    if (!schedule.on_tensor_cores) schedule.rows = std::min(schedule.rows, kAcross);
    // Narrower tiles take half lines, and are worth that only where processors would idle.
    const double results =
        LikelyProduct(ExtentsOf(product.batch)) * LikelyProduct(ExtentsOf(product.columns));
    if (results / schedule.Columns() < 0.5 * target.processors) schedule.vector = kFewestLanes;
  }
  ShareOutTerms(kernel, product, schedule);
  return Always(problem, schedule);
}

std::string Gpu::Describe() const {
  return absl::StrCat("vector=", vector, " unroll=", unroll, " warps=", warps, " rows=", rows,
                      along_columns ? " along_columns" : "",
                      on_tensor_cores ? " on_tensor_cores" : "");
}

}  // namespace kiln::product
