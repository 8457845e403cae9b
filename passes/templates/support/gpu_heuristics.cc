#include "passes/templates/support/gpu_heuristics.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/expr/build.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/lower/gpu_threads.h"

namespace kiln {
namespace {

// A device starts under two billion blocks a second, so each must load this much to keep memory
// busy.
constexpr int kBytesPerBlock = 2048;
// For each processor: enough to cover the latency of memory, and little enough to stay in the
// cache.
constexpr int64_t kPrefetchedBytes = 48 << 10;
// How far apart along an axis two loads of a stencil may be.
constexpr int64_t kMaxShift = 8;

// Whether `b` loads what `a` does a few positions away, and so finds it in the cache.
bool IsShifted(const Access& a, const Access& b, const Indices& axes) {
  if (a.buffer != b.buffer || !(b.offset - a.offset)->uniform) return false;
  int64_t gap = Likely(b.offset - a.offset);
  for (Expr axis : axes) {
    const Expr stride = axis->op == Op::kAxis ? StrideAlong(a.offset, axis) : Expr();
    if (!stride || Likely(stride) == 0) continue;
    const double steps = std::round(static_cast<double>(gap) / static_cast<double>(Likely(stride)));
    if (std::abs(steps) > static_cast<double>(std::min(kMaxShift, Likely(axis[0]) / 2))) break;
    gap -= static_cast<int64_t>(steps) * Likely(stride);
  }
  return gap == 0;
}

}  // namespace

int64_t PowerOfTwoAbove(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(value, 1)));
}

GpuHeuristics::GpuHeuristics(const Problem& problem)
    : problem(problem),
      vectors(ChooseVectorization(problem)),
      busy_threads(int64_t{kBusyThreads} * problem.target.processors) {
  const Kernel& kernel = problem.kernel;
  const std::vector<Access>& accesses = problem.features.accesses;
  const double heaviest = std::ranges::max(accesses, {}, &Access::weight).weight;
  const Indices axes = kernel.Axes();
  const Access* last = nullptr;
  for (const Access& access : accesses) {
    if (!access.load || access.weight < heaviest / 8) continue;
    ++main_loads;
    if (last != nullptr && IsShifted(*last, access, axes)) continue;
    last = &access;
    load_bytes += vectors.lanes * ByteSize(kernel.buffers[access.buffer].dtype);
  }
}

int GpuHeuristics::UnrollFor(int bytes_in_flight, int at_most) const {
  const int wanted = std::min(bytes_in_flight / std::max(load_bytes, 1),
                              kMaxUnrolledNodes / std::max(problem.features.nodes, 1));
  return static_cast<int>(std::bit_floor<unsigned>(std::clamp(wanted, 1, at_most)));
}

int64_t GpuHeuristics::BlocksAhead(int64_t elements) const {
  const int64_t bytes = std::max<int64_t>(elements * load_bytes / vectors.lanes, 1);
  return std::max<int64_t>(kPrefetchedBytes * problem.target.processors / bytes, 1);
}

int64_t GpuHeuristics::BlockFor(int unroll) const {
  if (LikelyProduct(problem.kernel.kept) < static_cast<double>(busy_threads)) return kSmallBlock;
  return std::clamp<int64_t>(PowerOfTwoAbove(kBytesPerBlock / std::max(unroll * load_bytes, 1)),
                             kSmallBlock, kLargeBlock);
}

}  // namespace kiln
