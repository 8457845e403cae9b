#include "passes/host/dependent_launch.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "passes/analysis/estimate.h"
#include "passes/lower/prefetch.h"
#include "passes/lower/statements.h"

namespace kiln {
namespace {

// A kernel that moves more has little to gain, and would have to do without read-only loads. The
// next one's blocks would also hold processors that other streams could use.
constexpr int64_t kShortKernelBytes = 16 << 20;
// Up to here a kernel asks for all its inputs before it waits, so that a norm's weights come from
// the cache. That is wasted on those that an earlier kernel has yet to write.
constexpr int64_t kPrefetchedBytes = 256 << 10;

bool Waits(const LoopStatement& statement) {
  const auto* barrier = std::get_if<Barrier>(&statement);
  return barrier != nullptr && barrier->earlier_kernels;
}

// Returns false if the kernel has no wait.
bool MarkEarlyBuffers(LoopFunction& function) {
  std::vector<Expr> before;
  bool has_waited = false;
  ForEachStatement(function.body, [&](LoopStatement& statement) {
    has_waited |= Waits(statement);
    const auto* evaluate = std::get_if<Evaluate>(&statement);
    if (evaluate != nullptr && !has_waited) before.push_back(evaluate->value);
  });
  if (!has_waited) return false;
  for (Expr load : WorkOf(before).loads) function.buffers[load->payload].early = true;
  return true;
}

Body Prefetches(const LoopFunction& function) {
  const auto is_computed = [&](Expr node) {
    return node->op == Op::kVariable && node != function.block && node != function.thread;
  };
  Body prefetches;
  for (const LoopStatement& statement : function.body) {
    const auto* evaluate = std::get_if<Evaluate>(&statement);
    const std::optional<Prefetch> prefetch = evaluate ? PrefetchFor(evaluate->value) : std::nullopt;
    if (prefetch && std::ranges::none_of(PostOrder(evaluate->value), is_computed))
      prefetches.emplace_back(*prefetch);
  }
  return prefetches;
}

void RemoveWaits(Body& body) {
  std::erase_if(body, Waits);
  for (LoopStatement& statement : body) {
    if (auto* loop = std::get_if<For>(&statement)) RemoveWaits(loop->body);
  }
}

}  // namespace

void LaunchDependently(Variants& variants, const Target& target) {
  if (!target.is_gpu()) return;
  for (Variant& variant : variants) {
    for (Variant::Part& part : variant.parts) {
      Launch& launch = part.launch.value();
      LoopFunction function = *launch.kernel;
      if (target.kind != DeviceKind::kCuda || target.generation < 90) {
        RemoveWaits(function.body);
      } else if (MarkEarlyBuffers(function)) {
        function.dependent = true;
      } else if (Likely(launch.bytes) <= kShortKernelBytes) {
        function.dependent = true;
        Body start = Likely(launch.bytes) <= kPrefetchedBytes ? Prefetches(function) : Body();
        start.emplace_back(Barrier{.earlier_kernels = true});
        function.body.insert(function.body.begin(), start.begin(), start.end());
      }
      launch.kernel = std::make_shared<const LoopFunction>(std::move(function));
    }
  }
}

bool MayStartEarly(const Graph& graph, const Launch& launch) {
  const size_t per_member = launch.buffers.size() / launch.kernel->members;
  for (size_t b = 0; b < launch.buffers.size(); ++b) {
    const TensorId tensor = launch.buffers[b];
    const bool is_settled = graph.external.contains(tensor) && !graph.AliasSetOf(tensor);
    if (launch.kernel->buffers[b % per_member].early && !is_settled) return false;
  }
  return launch.kernel->dependent;
}

}  // namespace kiln
