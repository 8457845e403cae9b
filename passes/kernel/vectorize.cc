#include "passes/kernel/vectorize.h"

#include <algorithm>
#include <optional>

#include "ir/expr/build.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/interleave.h"

namespace kiln {
namespace {

// As kEnoughShare, for few lanes where all stores are whole: one store beside one or two loads.
constexpr double kEnoughWithStores = 0.33;
// Peeling gives each of up to 2 * (lanes - 1) end elements a thread, so rows must be long enough to
// have as many.
constexpr int64_t kMinPeeledVectors = 12;
// Eight lanes of float32 are as much as a thread should hold of one value.
constexpr int kMaxLanes = 8;
constexpr int kMaxVectorBytes = 32;
// Where a lane takes many registers, more threads gain more than wider accesses do.
constexpr int kFewLanes = 4;

// Binds `axes` to the lanes of some unknown vector.
ExprMap SomeVector(const Indices& axes, int lanes, Expr head) {
  ExprPool& pool = *head->pool;
  const Expr start = head + (pool.NewVariable(DType::kIndex, 1, Facts::Size()) * lanes);
  const Indices indices = Unflatten(start + pool.Lane(lanes), ExtentsOf(axes));
  ExprMap bound;
  for (size_t d = 0; d < axes.size(); ++d) {
    if (axes[d]->op == Op::kAxis) bound[axes[d]] = indices[d];
  }
  return bound;
}

bool IsWholeVector(Expr offset, int lanes) {
  if (const Expr base = ContiguousBase(offset)) return base->facts.MultipleOf(lanes);
  const Expr reversed = offset + offset->pool->Lane(lanes) + 1;
  return reversed->lanes == 1 && reversed->facts.MultipleOf(lanes);
}

VectorAccess AsVector(const Access& access, ExprMap& bound) {
  const Expr guard = access.load ? access.load[0] : access.offset->pool->Bool(true);
  return {access.buffer, Substitute(access.offset, bound), Substitute(guard, bound), !access.load};
}

// Of the bytes that differ from lane to lane, the share for which `is_good` holds. A member of an
// interleaved set is judged as the set's first vector, and a shifted load as its source.
double ShareOf(const std::vector<Access>& accesses, const std::vector<VectorAccess>& vectors,
               const Target& target, absl::FunctionRef<bool(const VectorAccess&)> is_good) {
  std::vector<bool> are_good;
  for (const VectorAccess& vector : vectors)
    are_good.push_back(vector.offset->lanes > 1 && is_good(vector));
  for (const InterleavedSet& set : FindInterleaved(vectors)) {
    for (size_t member : set.members) {
      VectorAccess first = vectors[member];
      first.offset = set.base + set.base->pool->Lane(first.offset->lanes);
      are_good[member] = is_good(first);
    }
  }
  if (target.is_gpu()) {
    for (const ShiftedLoad& shifted : FindShifted(vectors, are_good)) are_good[shifted.load] = true;
  }
  double good = 0;
  double all = 0;
  for (size_t a = 0; a < accesses.size(); ++a) {
    if (accesses[a].offset->has_reduce || vectors[a].offset->lanes == 1) continue;
    all += accesses[a].weight + 1;
    if (are_good[a]) good += accesses[a].weight + 1;
  }
  return all > 0 ? good / all : 1;
}

// With these lanes, if `is_enough` holds for the share that moves in whole vectors.
std::optional<Vectorization> TryLanes(const Problem& problem, int lanes,
                                      absl::FunctionRef<bool(double share, Expr head)> is_enough) {
  const Kernel& kernel = problem.kernel;
  const auto is_whole = [&](Expr extent) { return extent->facts.MultipleOf(lanes); };
  const bool may_peel = problem.layout.peels && kernel.reduced.size() == 1 &&
                        Likely(kernel.RowLength()) >= kMinPeeledVectors * lanes;
  for (const bool peel : {false, true}) {
    if (!(peel ? may_peel : std::ranges::all_of(problem.layout.whole_extents, is_whole))) continue;
    const Expr head = peel ? UnalignedHead(kernel, lanes) : kernel.pool->Index(0);
    if (!head) continue;
    const double share = ShareInVectors(problem, problem.features.accesses, lanes, head);
    if (is_enough(share, head)) return Vectorization{lanes, peel, share};
  }
  return std::nullopt;
}

}  // namespace

// The narrowest of the main buffers fills an access, unless that makes the widest too wide.
int WidestLanes(const Problem& problem) {
  const Kernel& kernel = problem.kernel;
  const std::vector<Access>& accesses = problem.features.accesses;
  const double heaviest = std::ranges::max(accesses, {}, &Access::weight).weight;
  int narrowest = 8;
  int widest = 1;
  for (const Access& access : accesses) {
    if (access.weight < heaviest / 8) continue;
    narrowest = std::min(narrowest, ByteSize(kernel.buffers[access.buffer].dtype));
    widest = std::max(widest, ByteSize(kernel.buffers[access.buffer].dtype));
  }
  // Only a sum may have an atomic instruction for a vector. Other atomics share one among threads
  // that stand side by side.
  const bool has_wide_sums =
      problem.target.kind == DeviceKind::kCuda && problem.target.generation >= 90;
  for (const Output& output : kernel.outputs) {
    const bool is_wide = has_wide_sums && output.combiner == Combiner::kSum &&
                         IsFloat(output.value->dtype) && ByteSize(output.value->dtype) <= 4;
    if (output.combiner != Combiner::kReplace && !is_wide &&
        StrideAlong(output.offset, problem.layout.axes.back()) == kernel.pool->Index(1))
      return 1;
  }
  const RegisterUse registers = problem.layout.registers;
  int most = registers == RegisterUse::kLow && widest == 1 ? 2 * kMaxLanes : kMaxLanes;
  if (narrowest > 1 && (registers == RegisterUse::kHigh || kernel.copies > 1)) most = kFewLanes;
  return std::min({problem.target.vector_bytes / narrowest, kMaxVectorBytes / widest, most});
}

Vectorization ChooseVectorization(const Problem& problem) {
  const int widest = WidestLanes(problem);
  for (int lanes = widest; lanes > 1; lanes /= 2) {
    const auto most = [](double share, Expr) { return share >= kEnoughShare; };
    if (const auto chosen = TryLanes(problem, lanes, most)) return *chosen;
  }
  // The cache gathers the scraps that a few lanes load, and those lanes share their arithmetic.
  const int lanes = std::min(widest, kFewLanes);
  if (lanes == 1 || !problem.layout.gathers) return {};
  std::vector<Access> stores = problem.features.accesses;
  std::erase_if(stores, [](const Access& access) { return static_cast<bool>(access.load); });
  const auto all_stores = [&](double share, Expr head) {
    return share >= kEnoughWithStores && ShareInVectors(problem, stores, lanes, head) >= kAlmostAll;
  };
  return TryLanes(problem, lanes, all_stores).value_or(Vectorization());
}

double ShareInVectors(const Problem& problem, const std::vector<Access>& accesses, int lanes,
                      Expr head) {
  const LaneLayout& layout = problem.layout;
  ExprMap straight = SomeVector(layout.axes, lanes, head);
  ExprMap transposed;
  if (layout.transposed_axis)
    transposed = SomeVector({layout.transposed_axis}, lanes, head->pool->Index(0));
  std::vector<VectorAccess> vectors;
  for (const Access& access : accesses) {
    const bool is_transposed = std::ranges::count(layout.transposed_loads, access.load) > 0;
    vectors.push_back(AsVector(access, is_transposed ? transposed : straight));
  }
  return ShareOf(accesses, vectors, problem.target, [&](const VectorAccess& vector) {
    const Buffer& buffer = problem.kernel.buffers[vector.buffer];
    return buffer.alignment >= std::min(16, lanes * ByteSize(buffer.dtype)) &&
           vector.guard->lanes == 1 && IsWholeVector(vector.offset, lanes);
  });
}

double DenseShare(const Kernel& kernel, const Target& target) {
  const int lanes = target.vector_bytes / 4;
  const Expr inner = kernel.KeptAxes().back();
  const Expr some = kernel.pool->NewVariable(DType::kIndex, 1, Facts::Size());
  ExprMap bound = {{inner, (some * lanes) + kernel.pool->Lane(lanes)}};
  const std::vector<Access> accesses = AccessesOf(kernel);
  std::vector<VectorAccess> vectors;
  for (const Access& access : accesses) vectors.push_back(AsVector(access, bound));
  return ShareOf(accesses, vectors, target, [](const VectorAccess& vector) {
    return static_cast<bool>(ContiguousBase(vector.offset));
  });
}

Expr UnalignedHead(const Kernel& kernel, int lanes) {
  const Expr axis = kernel.ReducedAxes().back();
  const auto claim = [](const Access& access) { return std::pair(access.weight, !access.load); };
  const Expr base = std::ranges::max(AccessesOf(kernel), {}, claim).offset - axis;
  if (DependsOn(base, axis) || base->reads_memory) return {};
  return (CeilDiv(base, lanes) * lanes) - base;
}

}  // namespace kiln
