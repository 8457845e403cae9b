// Chooses the schedule of a product of few rows on a GPU.
#include <algorithm>
#include <bit>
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
// One instruction of the tensor cores takes so many terms from a thread.
constexpr int kFewestLanes = 4;
// Of weights, for a thread. Few blocks share a processor, so each must keep many loads in flight.
constexpr int kWeightBytesInFlight = 128;
// Unrolling to more terms than this costs registers and compile time.
constexpr int64_t kMostUnrolledTerms = 128;
constexpr int64_t kFewestWarps = 4;
// More warps would each load less at a time, and all their partial sums have to be added.
constexpr int64_t kMostWarps = 8;

// The most lanes for which the weights are loaded in whole vectors, or 0.
int LanesOf(const Kernel& kernel, const Contraction& product) {
  const Expr along = kernel.ReducedAxes().back();
  if (along->op != Op::kAxis) return 0;
  int lanes = 0;
  for (Expr load : product.MainLoads(along)) {
    int own = std::max(16 / ByteSize(load->dtype), kFewestLanes);
    while (!along[0]->facts.MultipleOf(own) || !(load[1] - along)->facts.MultipleOf(own)) own /= 2;
    if (kernel.buffers[load->payload].alignment < 16) return 0;
    lanes = lanes == 0 ? own : std::min(lanes, own);
  }
  return lanes >= kFewestLanes ? lanes : 0;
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

}  // namespace

std::optional<LaneLayout> MatchOnGpu(const Kernel& kernel, const KernelFeatures& /*features*/) {
  const std::optional<Contraction> product = ContractionOf(kernel, kFewRows);
  if (!product || kernel.length || product->sums.size() > kMostSums ||
      LikelyProduct(ExtentsOf(product->rows)) > kFewRows || LanesOf(kernel, *product) == 0)
    return std::nullopt;
  const double columns = LikelyProduct(ExtentsOf(product->columns));
  const double length =
      LikelyProduct(kernel.reduced) * static_cast<double>(product->sums[0].size());
  if (!SuitsProductOfFewRows(LikelyProduct(ExtentsOf(product->batch)), columns, length))
    return std::nullopt;
  return LaneLayout{.axes = kernel.ReducedAxes(), .whole_extents = {kernel.reduced.back()}};
}

Choices<Gpu> Gpu::Choose(const Problem& problem, Coverage /*coverage*/) {
  const Kernel& kernel = problem.kernel;
  const Target& target = problem.target;
  const Contraction product = ContractionOf(kernel, kFewRows).value();
  const int lanes = LanesOf(kernel, product);
  const bool on_tensor_cores =
      target.kind == DeviceKind::kCuda && target.generation >= 80 && HasHalves(product);
  const Expr count = Product(*kernel.pool, ExtentsOf(product.rows));
  // Tensor cores take several rows for the price of one.
  const int64_t least_rows = on_tensor_cores && !IntegerOf(count) ? 2 * kAcross : 1;
  const auto rows = static_cast<int>(PowerOfTwoAbove(std::max(Likely(count), least_rows)));

  int64_t bytes = 0;  // of one vector of each of a thread's rows of weights
  for (Expr load : product.MainLoads(kernel.ReducedAxes().back()))
    bytes += int64_t{2} * lanes * ByteSize(load->dtype);
  const int64_t terms = std::ranges::distance(product.sums | std::views::join) * lanes;
  const int64_t work = terms * (on_tensor_cores ? (rows + kAcross - 1) / kAcross : rows);
  const int64_t vectors = std::max<int64_t>(Likely(kernel.RowLength()) / lanes / kAlong, 1);
  const int64_t unroll = std::bit_floor<uint64_t>(std::max<int64_t>(
      std::min({kWeightBytesInFlight / bytes, kMostUnrolledTerms / work, vectors / kFewestWarps}),
      1));
  const int64_t warps = std::clamp<int64_t>(PowerOfTwoAbove((vectors + unroll - 1) / unroll),
                                            kFewestWarps, kMostWarps);
  return Always(problem, Gpu{.vector = lanes,
                             .unroll = static_cast<int>(unroll),
                             .warps = static_cast<int>(warps),
                             .rows = rows,
                             .on_tensor_cores = on_tensor_cores});
}

std::string Gpu::Describe() const {
  return absl::StrCat("vector=", vector, " unroll=", unroll, " warps=", warps, " rows=", rows,
                      on_tensor_cores ? " on_tensor_cores" : "");
}

}  // namespace kiln::product
