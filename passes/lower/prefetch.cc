#include "passes/lower/prefetch.h"

#include <algorithm>

#include "ir/expr/build.h"
#include "passes/analysis/strides.h"

namespace kiln {
namespace {

constexpr int kLineBytes = 64;
// Smaller arrays are likely to be in a core's own caches, where asking only costs instructions.
constexpr double kLeastBytes = 1 << 20;
// More would take the slots that loads need, and lengthen the compile.
constexpr size_t kMaxPrefetched = 8;

bool RunsAlong(const Access& access, Expr axis) {
  const Expr stride = StrideAlong(access.offset, axis);
  return stride && IntegerOf(stride) == 1;
}

}  // namespace

std::optional<Prefetch> PrefetchFor(Expr load) {
  if (load->op != Op::kLoad || load[0]->reads_memory || load[1]->reads_memory) return std::nullopt;
  const Expr offset = load[1]->lanes == 1 ? load[1] : ContiguousBase(load[1]);
  if (!offset || load[0]->lanes > 1) return std::nullopt;
  return Prefetch{static_cast<int>(load->payload), offset, load[0]};
}

Prefetcher::Prefetcher(const Kernel& kernel, LoopBuilder& builder)
    : kernel_(kernel), builder_(builder) {
  for (const Access& access : AccessesOf(kernel)) {
    const Expr offset = access.offset;
    const bool is_plain = !offset->reads_memory && !offset->has_reduce && !offset->has_check;
    const bool is_new = std::ranges::none_of(streams_, [&](const Access& known) {
      return known.buffer == access.buffer && known.offset == offset && !known.load == !access.load;
    });
    if (is_plain && is_new && access.weight >= kLeastBytes) streams_.push_back(access);
    if (streams_.size() == kMaxPrefetched) break;
  }
}

void Prefetcher::Line(AxisBinding& start, Expr axis, Expr count) {
  for (const Access& stream : streams_) {
    if (!RunsAlong(stream, axis)) continue;
    const int line = kLineBytes / ByteSize(kernel_.buffers[stream.buffer].dtype);
    const Expr first = start(stream.offset);
    builder_.For(CeilDiv(count, line),
                 [&](Expr step) { builder_.Prefetch(stream.buffer, first + (step * line)); });
    // Elements that start inside a cache line reach into one more.
    builder_.Prefetch(stream.buffer, first + count - 1);
  }
}

void Prefetcher::At(std::span<AxisBinding> bindings) {
  for (AxisBinding& binding : bindings) {
    for (const Access& stream : streams_) {
      const Expr load = stream.load ? binding(stream.load) : Expr();
      if (!load || load->op != Op::kLoad || load[0]->lanes > 1 || load[0]->reads_memory) continue;
      const Expr first = load[1]->lanes == 1 ? load[1] : ContiguousBase(load[1]);
      if (first) builder_.Prefetch(stream.buffer, first, load[0]);
    }
  }
}

bool Prefetcher::HasStreamsAlong(Expr axis) const {
  return std::ranges::any_of(streams_, [&](const Access& s) { return RunsAlong(s, axis); });
}

void Prefetcher::Ahead(AxisBinding& binding, Expr axis, int64_t steps, Streams which) {
  for (const Access& stream : streams_) {
    if (which == (stream.load ? Streams::kStores : Streams::kLoads)) continue;
    if (!DependsOn(stream.offset, axis)) continue;
    const Expr stride = StrideAlong(stream.offset, axis);
    const Expr offset = binding(stream.offset);
    const Expr base = ContiguousBase(offset);
    if (!stride || !base) continue;
    const int line = kLineBytes / ByteSize(kernel_.buffers[stream.buffer].dtype);
    for (int lane = 0; lane < offset->lanes; lane += line) {
      builder_.Prefetch(stream.buffer, base + (stride * steps) + lane);
    }
  }
}

}  // namespace kiln
