// Chooses the column template's schedule on a GPU.
#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "ir/expr/build.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/kernel/inner_loops.h"
#include "passes/lower/gpu_threads.h"
#include "passes/templates/column/column.h"
#include "passes/templates/support/gpu_heuristics.h"

namespace kiln::column {
namespace {

// The values that a thread holds down a column, where that saves reading them again.
constexpr int kHeldColumnValues = 64;
constexpr int kMaxColumnUnroll = 16;
// A block gets through a shorter column in less time than a second launch takes.
constexpr int64_t kSplitColumnLength = 512;

class GpuScheduler {
 public:
  explicit GpuScheduler(const Problem& problem) : kernel_(problem.kernel), gpu_(problem) {}

  Choices<Gpu> Choose(Coverage coverage) const {
    const int lanes = std::min(gpu_.vectors.lanes, LanesThatFitSharedMemory());
    const Expr length = kernel_.RowLength();
    const Expr vectors = FloorDiv(kernel_.Rows(), lanes);
    const int64_t down = ThreadsDown(lanes);
    const Expr steps = CeilDiv(length, down);
    const int unroll = ColumnUnroll(steps, lanes);
    const Gpu whole{.vector = lanes,
                    .unroll = static_cast<int>(std::clamp<int64_t>(steps->facts.max, 1, unroll)),
                    .threads_across = kUsualBlock / down,
                    .threads_down = down,
                    .resident = steps->facts.max <= unroll,
                    .peels_tail = !IsPlain() && Likely(steps) >= int64_t{4} * unroll};

    const int64_t narrow = SpareThreads(lanes);
    const Expr wants_split = And(Less(vectors * down, gpu_.busy_threads / 2),
                                 LessEqual(kSplitColumnLength * down / 8, length));
    const int64_t threads =
        IsPlain() ? gpu_.busy_threads * (unroll * gpu_.load_bytes < kBytesInFlight ? 2 : 1)
                  : int64_t{Gpu::kPeeledBlocks} * kUsualBlock * gpu_.problem.target.processors;
    const Expr parts =
        Min(FloorDiv(kernel_.pool->Index(threads), Max(vectors, 1) * std::max<int64_t>(narrow, 8)),
            FloorDiv(length, 8 * std::max<int64_t>(narrow, 8)));
    return WithSplit(gpu_.problem, whole, wants_split, {ReductionSplit::Cut::kColumns, parts},
                     coverage);
  }

 private:
  // Partial results cross between threads through one shared array for each type.
  int LanesThatFitSharedMemory() const {
    std::vector<DType> types;
    int bytes = 0;
    for (const InnerLoop& loop : DistributeLoops(kernel_, Rereading::kCostly).loops) {
      for (const Reduction& reduction : loop.reductions) {
        for (Expr part : reduction.element) {
          if (std::ranges::count(types, part->dtype) > 0) continue;
          types.push_back(part->dtype);
          bytes += ByteSize(part->dtype) * kUsualBlock;
        }
      }
    }
    return static_cast<int>(std::bit_floor<unsigned>(kSharedBytes / std::max(bytes, 1)));
  }

  int HeldDownColumn(int lanes) const {
    return std::clamp(kHeldColumnValues / (lanes * std::max(gpu_.main_loads, 1)), 1,
                      kMaxColumnUnroll);
  }

  // The threads that a block has left over once it covers all of the last axis.
  int64_t SpareThreads(int lanes) const {
    return kUsualBlock / PowerOfTwoAbove(Likely(kernel_.kept.back()) / lanes);
  }

  // Side by side, threads should cover 128 bytes or all of the last axis. The rest of the block
  // goes down the columns, as far as it takes to fill the device or to hold a column.
  int64_t ThreadsDown(int lanes) const {
    const Expr length = kernel_.RowLength();
    const Expr vectors = FloorDiv(kernel_.Rows(), lanes);
    const int64_t in_line =
        PowerOfTwoAbove(std::clamp(128 * gpu_.main_loads / std::max(gpu_.load_bytes, 1), 8, 32));
    // A short kernel gains more from using every processor than from taking whole lines. Longer
    // columns are split for that.
    const bool leaves_some_idle = Likely(vectors) < in_line * gpu_.problem.target.processors &&
                                  Likely(length) < 2 * kSplitColumnLength;
    const bool is_short =
        !kernel_.length && LikelyProduct(kernel_.kept) * LikelyProduct(kernel_.reduced) <=
                               (leaves_some_idle ? 4 : 1) * kCachedElements;
    const int64_t least_across = std::min<int64_t>(
        in_line / (is_short ? 4 : 1), PowerOfTwoAbove(Likely(kernel_.kept.back()) / lanes));
    const int64_t to_fill =
        PowerOfTwoAbove(gpu_.busy_threads / std::max<int64_t>(Likely(vectors), 1));
    const int64_t to_hold =
        gpu_.problem.features.rereads
            ? PowerOfTwoAbove(((Likely(length) - 1) / HeldDownColumn(lanes)) + 1)
            : 1;
    const int64_t down =
        std::min({std::max({to_fill, SpareThreads(lanes), to_hold}), kUsualBlock / least_across,
                  PowerOfTwoAbove(length->facts.max / 4)});
    if (IntegerOf(vectors) && IntegerOf(length)) return down;
    return std::max(down, std::min<int64_t>(8, PowerOfTwoAbove(Likely(length) / 8)));
  }

  // Whether each state has one part. The others take more registers, and more work to mask.
  bool IsPlain() const {
    return std::ranges::none_of(PostOrder(kernel_.Roots()), [](Expr node) {
      return node->op == Op::kReduce && node->operands.size() > 1;
    });
  }

  int ColumnUnroll(Expr steps, int lanes) const {
    const int held = HeldDownColumn(lanes);
    if (gpu_.problem.features.rereads && steps->facts.max <= held &&
        held * gpu_.problem.features.nodes <= 2 * kMaxUnrolledNodes) {
      return held;
    }
    const int unroll = gpu_.UnrollFor(2 * kBytesInFlight, kMaxColumnUnroll);
    return static_cast<int>(std::min<int64_t>(unroll, std::max<int64_t>(Likely(steps), 2)));
  }

  const Kernel& kernel_;
  GpuHeuristics gpu_;
};

}  // namespace

Choices<Gpu> Gpu::Choose(const Problem& problem, Coverage coverage) {
  return GpuScheduler(problem).Choose(coverage);
}

std::string Gpu::Describe() const {
  return absl::StrCat("vector=", vector, " unroll=", unroll, " threads_across=", threads_across,
                      " threads_down=", threads_down, resident ? " resident" : "",
                      peels_tail ? " peeled" : "");
}

}  // namespace kiln::column
