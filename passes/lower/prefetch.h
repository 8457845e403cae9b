// Asks for memory before it is needed. By itself, a CPU's core fetches ahead only within a page,
// and only while it is reading: not while it computes on a row that it already has.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "passes/kernel/kernel.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"

namespace kiln {

// In elements: far enough to cover the latency of memory, near enough to stay in the first-level
// cache.
inline constexpr int64_t kPrefetchDistance = 512;

// For a lowered load of consecutive elements whose place depends on no other load.
std::optional<Prefetch> PrefetchFor(Expr load);

// Accesses that are not contiguous, or are likely to be in a cache, are left out.
class Prefetcher {
 public:
  enum class Streams : uint8_t { kAll, kLoads, kStores };

  Prefetcher(const Kernel& kernel, LoopBuilder& builder);

  // For the vector that will be accessed `steps` further along `axis` than at `binding`.
  void Ahead(AxisBinding& binding, Expr axis, int64_t steps, Streams which = Streams::kAll);

  // For `count` elements along `axis`, from `start` on.
  void Line(AxisBinding& start, Expr axis, Expr count);

  bool HasStreams() const { return !streams_.empty(); }
  // On a GPU: what the loads will read at each of `bindings`.
  void At(std::span<AxisBinding> bindings);

  bool HasStreamsAlong(Expr axis) const;

 private:
  const Kernel& kernel_;
  LoopBuilder& builder_;
  std::vector<Access> streams_;
};

}  // namespace kiln
