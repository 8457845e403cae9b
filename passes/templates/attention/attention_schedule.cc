#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "ir/expr/attention.h"
#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/shape.h"
#include "ir/lowered/target.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/flatten.h"
#include "passes/kernel/kernel.h"
#include "passes/kernel/problem.h"
#include "passes/kernel/split.h"
#include "passes/lower/gpu_threads.h"
#include "passes/templates/attention/attention.h"
#include "passes/templates/support/template.h"

namespace kiln::attention {
namespace {

// A thread's registers for the queries of its tile, and as many for their results. More would read
// the keys less often, but leave room for fewer blocks.
constexpr int64_t kTileRegisters = 32;
constexpr int64_t kMaxRows = 8;
// Of the elements of keys that a thread has in flight, and as many of values.
constexpr int64_t kElementsInFlight = 32;
constexpr int64_t kMaxUnroll = 4;
constexpr int64_t kMaxLanes = 8;
// Smaller teams would leave a block too many states to merge. The largest fits any warp.
constexpr int64_t kMinTeam = 8;
constexpr int64_t kMaxTeam = 32;
constexpr int64_t kMinThreads = 64;  // a whole warp anywhere
// A thread merges all parts of its result at once.
constexpr int64_t kMaxParts = 32;
// Larger heads would not leave a step's keys and values in registers.
constexpr int64_t kMaxTensorHead = 128;
// A cluster saves a launch, which takes about as long as this many steps through the keys.
constexpr int64_t kClusterSteps = 2;
// A symbolic number of keys gets one schedule for up to so many, and one for long contexts.
constexpr int64_t kShortContext = 2048;
constexpr int64_t kLongContext = 8192;

int64_t Ceil(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t PowerOfTwoFor(int64_t n) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(n)); }

// A whole access of the narrowest type that the keys are read in.
int64_t LanesOf(const Form& form, const Target& target) {
  int64_t lanes = target.vector_bytes / 4;
  for (const Expr load : WorkOf({&form.key, 1}).loads) {
    if (DependsOn(load, form.key_axis) && DependsOn(load, form.depth_axis))
      lanes = std::max<int64_t>(lanes, target.vector_bytes / ByteSize(load->dtype));
  }
  lanes = std::min(lanes, kMaxLanes);
  while (form.depth % lanes != 0 || form.width % lanes != 0 ||
         (lanes > 1 && std::max(form.depth, form.width) <= lanes * kMinTeam / 2)) {
    lanes /= 2;
  }
  return lanes;
}

// They round the weights to the type of the values, as ATen's kernels do.
bool SuitsTensorCores(const Form& form, const Target& target) {
  const auto is_widened = [&](Expr x) {
    return x->op == Op::kCast && IsHalf(x[0]->dtype) && x[0]->dtype == form.query[0]->dtype;
  };
  const auto fits = [](int64_t size) { return size % kMaxLanes == 0 && size <= kMaxTensorHead; };
  return target.kind == DeviceKind::kCuda && target.generation >= 80 &&
         form.accuracy == Accuracy::kCoarse && !form.is_linear && is_widened(form.query) &&
         is_widened(form.key) && is_widened(form.value) && fits(form.depth) && fits(form.width);
}

// The shape of a block, with as many rows as it can take.
Gpu BlockFor(const Form& form, const Target& target) {
  const int64_t size = std::max(form.depth, form.width);
  if (SuitsTensorCores(form, target)) {
    return {.vector = kMaxLanes,
            .team = target.warp_lanes,
            .rows = Gpu::kTensorRows,
            .unroll = Gpu::kTensorKeys,
            .threads = kSmallBlock,
            .parts = 1,
            .resident = 2 * size <= kMaxTensorHead ? 3 : 2,
            .on_tensor_cores = true};
  }
  const int64_t lanes = LanesOf(form, target);
  const int64_t team = std::clamp(PowerOfTwoFor(size / lanes), kMinTeam, kMaxTeam);
  const int64_t elements = Ceil(size / lanes, team) * lanes;
  return {
      .vector = static_cast<int>(lanes),
      .team = static_cast<int>(team),
      .rows = static_cast<int>(std::clamp<int64_t>(kTileRegisters / elements, 1, kMaxRows)),
      .unroll = static_cast<int>(std::clamp<int64_t>(kElementsInFlight / elements, 1, kMaxUnroll)),
      .threads = kUsualBlock,
      .parts = 1,
      .resident = 2};
}

Gpu ScheduleFor(const Form& form, const Target& target, int64_t keys) {
  Gpu block = BlockFor(form, target);
  const int64_t teams = Ceil(std::min(keys, kShortContext), block.unroll);
  const auto threads = static_cast<int>(
      std::clamp<int64_t>(PowerOfTwoFor(teams * block.team), kMinThreads, block.threads));
  block.resident *= block.threads / threads;
  block.threads = threads;
  const int64_t steps =
      std::max<int64_t>(Ceil(keys, int64_t{threads} / block.team * block.unroll), 1);

  const int64_t shared = std::max<int64_t>(Likely(form.shared_count), 1);
  const int64_t heads = std::max<int64_t>(Likely(form.head_count), 1);
  int64_t rows = Ceil(shared, Ceil(shared, block.rows));
  const auto tiles = [&] { return heads * Ceil(shared, rows); };

  // All blocks should run at once, and clusters cannot use the last few places.
  const int64_t places = int64_t{block.resident} * target.processors;
  int64_t parts = std::clamp<int64_t>(places / tiles(), 1, std::min(steps, kMaxParts));
  if (target.max_cluster > 1 &&
      (parts <= target.max_cluster || steps <= kClusterSteps * target.max_cluster)) {
    parts = std::min<int64_t>(parts, target.max_cluster);
    if (8 * parts * tiles() > 7 * places) parts = std::max<int64_t>(parts - 1, 1);
    block.clustered = parts > 1;
  }
  // Where processors would idle, smaller tiles finish sooner, and the cache serves their keys.
  while (!block.on_tensor_cores && rows > 1 && 2 * tiles() * parts <= target.processors)
    rows = Ceil(rows, 2);
  block.rows = static_cast<int>(rows);
  block.parts = static_cast<int>(parts);
  return block;
}

}  // namespace

Form::Form(const Kernel& kernel)
    : Attention(AttentionIn(kernel.Roots())),
      query(dot ? dot[0] : ConstantLike(score, 0)),
      key(dot ? dot[1] : query),
      channel(kernel.KeptAxes().back()),
      key_axis(kernel.ReducedAxes()[0]),
      depth_axis(kernel.ReducedAxes()[1]),
      depth(IntegerOf(kernel.reduced[1]).value_or(1)),
      width(IntegerOf(kernel.kept.back()).value_or(1)) {
  for (const Expr axis : AxesOf(std::span(kernel.kept).first(kernel.kept.size() - 1))) {
    if (axis->op == Op::kAxis)
      (DependsOn(key, axis) || DependsOn(value, axis) ? heads : shared).push_back(axis);
  }
  head_count = Product(*kernel.pool, ExtentsOf(heads));
  shared_count = Product(*kernel.pool, ExtentsOf(shared));
}

std::optional<LaneLayout> Match(const Kernel& kernel, const KernelFeatures& /*features*/) {
  if (!Attends(kernel.Roots())) return std::nullopt;
  return LaneLayout{.axes = {kernel.ReducedAxes().back()}};
}

Choices<Gpu> Gpu::Choose(const Problem& problem, Coverage coverage) {
  const Form form(problem.kernel);
  const Expr keys = problem.kernel.reduced[0];
  if (IntegerOf(keys) || keys->facts.max <= kShortContext)
    return Always(problem, ScheduleFor(form, problem.target, keys->facts.max));
  Choices<Gpu> choices = Always(problem, ScheduleFor(form, problem.target, kLongContext));
  const Gpu for_short = ScheduleFor(form, problem.target, kShortContext);
  if (coverage == Coverage::kAllSizes &&
      for_short.Describe() != std::get<Gpu>(choices[0].schedule).Describe()) {
    Prefer(Choice<Gpu>{LessEqual(keys, kShortContext), for_short}, choices);
  }
  return choices;
}

// The two buffers hold each part's weighted sums, and its maxima and totals.
std::optional<SplitKernel> Gpu::Split(const Kernel& kernel) const {
  if (parts == 1 || clustered) return std::nullopt;
  const Form form(kernel);
  const Expr states = form.head_count * form.shared_count * parts;
  Kernel part = kernel;
  part.buffers.insert(part.buffers.end(), 2, {.dtype = DType::kFloat32, .alignment = kAlignment});
  using enum SplitKernel::Scheduling;
  return SplitKernel{{{part, kInherited}, {std::move(part), kInherited}},
                     {{DType::kFloat32, states * form.width}, {DType::kFloat32, states * 2}}};
}

Gpu Gpu::OfPart(size_t part) const {
  Gpu schedule = *this;
  schedule.merges = part > 0;
  return schedule;
}

std::string Gpu::Describe() const {
  if (merges) return absl::StrCat("merge parts=", parts);
  return absl::StrCat(on_tensor_cores ? "tensor_cores " : "", "vector=", vector, " team=", team,
                      " rows=", rows, " unroll=", unroll, " threads=", threads,
                      clustered ? " cluster=" : " parts=", parts);
}

}  // namespace kiln::attention
