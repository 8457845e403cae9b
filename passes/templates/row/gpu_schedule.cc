// Chooses the row template's schedule on a GPU.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "ir/expr/build.h"
#include "passes/analysis/estimate.h"
#include "passes/templates/row/gpu.h"

namespace kiln::row {
namespace {

// Values of a row that a thread holds: more would cost occupancy, then spill.
constexpr int kHeldValues = 32;
// Of a long row with several inputs it holds up to these bytes, which spares a second reading.
constexpr int kLongRowBytes = 192;
// Past this many vectors of an input, a thread holds more only if a row leaves it no choice.
constexpr int kManyVectors = 8;
// Costlier arithmetic on so many values takes all registers, and leaves room for one large block.
constexpr int kLightCost = 48;
// So few blocks with longer rows fit a processor that its loads stop while they compute.
constexpr int64_t kPrefetchedRowBytes = 48 << 10;
// A block gets through a shorter row in less time than a second launch takes.
constexpr int64_t kSplitRowLength = 32768;
// Rows of shorter runs waste more of each memory transaction than a second reading costs. Runs that
// are not whole vectors also cost a load and a division for each element.
constexpr int kShortWholeRunBytes = 64;
constexpr int kShortOddRunBytes = 512;

// The fewest threads that take `vectors` in one step: a power of two within a warp, else whole
// warps.
Expr ThreadsFor(const GpuHeuristics& gpu, Expr vectors, int unroll, int at_most) {
  const int warp = gpu.problem.target.warp_lanes;
  const Expr needed = CeilDiv(vectors, unroll);
  Expr threads = Min(Max(CeilDiv(needed, warp), 1) * warp, at_most);
  const int64_t least = gpu.vectors.peel ? 2 * gpu.vectors.lanes : 1;
  for (int64_t count = warp / 2; count >= least; count /= 2) {
    // So few threads with whole vectors would each take their sectors from a different place.
    const bool scattered = count < 4 && gpu.load_bytes >= gpu.problem.target.vector_bytes;
    const Expr enough = LessEqual(scattered ? vectors : needed, count);
    threads = Select(enough, vectors->pool->Index(count), threads);
  }
  return threads;
}

class GpuScheduler {
 public:
  GpuScheduler(const Problem& problem, Coverage coverage)
      : kernel_(problem.kernel),
        target_(problem.target),
        features_(problem.features),
        pool_(*kernel_.pool),
        coverage_(coverage),
        gpu_(problem) {}

  Choices<Gpu> Choose() const {
    Choices<Gpu> choices = ChooseForWholeRows();
    const double elements = LikelyProduct(kernel_.kept) * LikelyProduct(kernel_.reduced);
    if (coverage_ == Coverage::kAllSizes && elements > kCachedElements / 4) {
      const bool in_vectors = gpu_.vectors.lanes == WidestLanes(gpu_.problem);
      const int run_bytes = in_vectors ? kShortWholeRunBytes : kShortOddRunBytes;
      if (const auto by_position = SplitByPosition(gpu_.problem, run_bytes))
        Prefer(*by_position, choices);
    }
    return choices;
  }

 private:
  // As much of `unroll` as rows of the likely length would fill.
  int LikelyUnroll(int unroll) const {
    const Expr vectors = pool_.Index(Likely(kernel_.RowLength()) / gpu_.vectors.lanes);
    return static_cast<int>(std::clamp<int64_t>(
        CeilDiv(vectors, ThreadsFor(gpu_, vectors, unroll, kLargeBlock))->payload, 1, unroll));
  }

  // Each byte is read once if the row fits the registers of a block, or failing that of a cluster.
  // Returns whether the choices cover every length.
  bool OfferResident(int usual_unroll, Choices<Gpu>& choices) const {
    usual_unroll = std::min(usual_unroll, HeldVectors(gpu_));
    const int held = std::max(HeldVectors(gpu_), gpu_.UnrollFor(kLongRowBytes, 4));
    const Expr length = kernel_.RowLength();
    // A symbolic length gets the usual schedule, and the first that suits its hint.
    bool hint_served = false;
    auto offer = [&](int unroll, int threads, int cluster) {
      const Expr fits = LessEqual(length, int64_t{threads} * unroll * gpu_.vectors.lanes * cluster);
      const bool is_usual = cluster == 1 && unroll == usual_unroll;
      const bool suits_hint = !hint_served && Likely(fits) != 0;
      if (IsTrue(fits) ||
          (coverage_ == Coverage::kAllSizes && !IsFalse(fits) && (is_usual || suits_hint))) {
        choices.push_back({fits, FitThreads(gpu_, length, unroll, threads, cluster, true)});
        hint_served |= suits_hint;
      }
      return IsTrue(fits);
    };
    const int likely = IntegerOf(length) ? usual_unroll : LikelyUnroll(usual_unroll);
    if (likely < usual_unroll && offer(likely, target_.warp_lanes, 1)) return true;
    if (offer(usual_unroll, kLargeBlock, 1) || (held > usual_unroll && offer(held, kLargeBlock, 1)))
      return true;
    // Several small blocks on a processor hide each other's waits at the cluster's barriers.
    const int widest = target_.max_cluster;
    if (widest == 1) return false;
    const bool is_heavy = held > HeldVectors(gpu_) && features_.cost > kLightCost;
    const int threads = is_heavy ? kSmallBlock : kUsualBlock;
    if (offer(held * kUsualBlock / threads, threads, widest / 2)) return true;
    // The more blocks wait for each other, the more each thread should have loaded by then.
    return offer(std::min(2 * held, kManyVectors), threads, widest) ||
           offer(2 * held, threads, widest);
  }

  Choices<Gpu> ChooseForWholeRows() const {
    const Expr length = kernel_.RowLength();
    const int unroll = gpu_.UnrollFor(2 * kBytesInFlight, gpu_.vectors.lanes == 1 ? 8 : 4);
    Choices<Gpu> choices;
    if (features_.rereads && OfferResident(unroll, choices)) return choices;

    const Expr few_rows =
        Less(kernel_.Rows(), int64_t{features_.rereads ? 2 : 4} * target_.processors);
    Gpu streaming;
    if (features_.rereads) {
      // With a cluster to each, few enough rows are open at once for the cache to keep them.
      const bool clustered = length->facts.min >= kSplitRowLength;
      streaming =
          FitThreads(gpu_, length, unroll, kLargeBlock, clustered ? target_.max_cluster : 1, false);
    } else {
      const bool crowded = Likely(few_rows) == 0 || kernel_.length;
      streaming = FitThreads(gpu_, length,
                             IntegerOf(length) || kernel_.length ? unroll : LikelyUnroll(unroll),
                             crowded ? kUsualBlock : kLargeBlock, 1, false);
    }
    const Expr wants_split = And(few_rows, LessEqual(kSplitRowLength, length));
    const Expr parts =
        Min(CeilDiv(pool_.Index(int64_t{8} * target_.processors), Max(kernel_.Rows(), 1)),
            FloorDiv(length, kSplitRowLength / 4));
    const ReductionSplit split{ReductionSplit::Cut::kRows, parts};
    for (const auto& choice : WithSplit(gpu_.problem, streaming, wants_split, split, coverage_))
      choices.push_back(choice);
    return choices;
  }

  const Kernel& kernel_;
  const Target& target_;
  const KernelFeatures& features_;
  ExprPool& pool_;
  Coverage coverage_;
  GpuHeuristics gpu_;
};

}  // namespace

int HeldVectors(const GpuHeuristics& gpu) {
  return std::clamp(kHeldValues / (gpu.vectors.lanes * std::max(gpu.main_loads, 1)), 1,
                    kManyVectors);
}

Gpu FitThreads(const GpuHeuristics& gpu, Expr length, int unroll, int most_threads, int cluster,
               bool resident) {
  const Kernel& kernel = gpu.problem.kernel;
  const Expr vectors = CeilDiv(FloorDiv(length, gpu.vectors.lanes), cluster);
  // With few rows, more threads to each shorten the wait.
  if (const std::optional<int64_t> known = IntegerOf(vectors)) {
    const double all = static_cast<double>(kernel.Rows()->facts.max) * static_cast<double>(*known);
    while (unroll > 1 && all / unroll < static_cast<double>(gpu.busy_threads) / 2 &&
           *known <= int64_t{most_threads} * (unroll / 2)) {
      unroll /= 2;
    }
  }
  const Expr threads = ThreadsFor(gpu, vectors, unroll, most_threads);
  const Expr steps = CeilDiv(vectors, threads);
  const int used = static_cast<int>(std::clamp<int64_t>(steps->facts.max, 1, unroll));
  const Expr rows = cluster > 1 ? kernel.pool->Index(1)
                                : Max(FloorDiv(kernel.pool->Index(gpu.BlockFor(used)), threads), 1);
  const bool is_resident = resident || steps->facts.max <= unroll;
  const bool prefetches =
      is_resident && gpu.problem.features.rereads && !kernel.length &&
      Likely(length) / gpu.vectors.lanes * gpu.load_bytes >= kPrefetchedRowBytes;
  return {.vector = gpu.vectors.lanes,
          .unroll = used,
          .threads_per_row = threads,
          .rows_per_block = rows,
          .cluster = cluster,
          .resident = is_resident,
          .peel = gpu.vectors.peel,
          .rows_ahead = prefetches ? gpu.BlocksAhead(Likely(length)) : 0};
}

Choices<Gpu> Gpu::Choose(const Problem& problem, Coverage coverage) {
  return GpuScheduler(problem, coverage).Choose();
}

std::string Gpu::Describe() const {
  return absl::StrCat("vector=", vector, " unroll=", unroll,
                      " threads_per_row=", Show(threads_per_row),
                      " rows_per_block=", Show(rows_per_block),
                      cluster > 1 ? absl::StrCat(" cluster=", cluster) : "",
                      resident ? " resident" : "", peel ? " peeled" : "");
}

}  // namespace kiln::row
