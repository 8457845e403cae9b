#include "passes/host/batch_launches.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ir/expr/build.h"
#include "ir/expr/expr.h"
#include "ir/lowered/host.h"
#include "ir/lowered/loop.h"
#include "ir/lowered/target.h"
#include "passes/analysis/estimate.h"
#include "passes/graph/graph.h"
#include "passes/host/batch_groups.h"
#include "passes/host/dependent_launch.h"
#include "passes/host/kernel_table.h"
#include "passes/host/side_by_side.h"

namespace kiln {
namespace {

// A kernel's parameters must fit 4,096 bytes, with room for those that a driver adds.
constexpr size_t kMaxTableWords = 480;
// A grid on an AMD GPU has fewer than 2^32 threads, and one on any GPU fewer than 2^31 blocks.
constexpr int64_t kMaxThreadsInGrid = INT32_MAX;
// A CPU does less work than this sooner on the calling thread than by waking the others.
constexpr int64_t kMinParallelBytes = 1 << 19;

constexpr int64_t kShortLaunchBytes = 4 << 20;

// The launch that is all of the step, or all of its first case, if it can be a member of another.
const Launch* LikelyLaunch(const Step& step) {
  const auto* choose = std::get_if<Choose>(&step);
  if (choose != nullptr && choose->cases.front().steps.size() != 1) return nullptr;
  const auto* launch =
      std::get_if<Launch>(choose != nullptr ? &choose->cases.front().steps.front() : &step);
  return launch != nullptr && launch->kernel->cluster == 1 ? launch : nullptr;
}

// A longer kernel would lose more, by having the registers of another, than a launch costs. Those
// that stream weights are alike.
bool IsShort(const Launch& launch) {
  return Likely(launch.bytes) <= kShortLaunchBytes ||
         std::ranges::any_of(launch.kernel->buffers, &Buffer::streamed);
}

class LaunchBatcher {
 public:
  LaunchBatcher(const Graph& graph, KernelTable& kernels, const Target& target)
      : graph_(graph), kernels_(kernels), target_(target) {}

  Steps Run(Steps steps) {
    for (Step& step : steps) {
      const Launch* launch = LikelyLaunch(step);
      // A CPU's checks must stay ahead of what follows them.
      if (launch == nullptr || (launch->kernel->checks_indices && !target_.is_gpu())) {
        Flush();
        done_.push_back(std::move(step));
        continue;
      }
      Accesses accesses;
      AddAccesses(step, accesses);
      if (DependsOnWaiting(accesses)) Flush();
      for (const auto& [memory, is_written] : accesses) is_written_[memory] |= is_written;
      const auto kind =
          kinds_.try_emplace({launch->kernel.get(), launch->threads}, waiting_.size());
      if (kind.second) waiting_.emplace_back();
      waiting_[kind.first->second].push_back(std::move(step));
    }
    Flush();
    return std::move(done_);
  }

 private:
  // Memory, and whether it is written.
  using Accesses = std::vector<std::pair<int, bool>>;

  void AddAccesses(const Step& step, Accesses& accesses) const {
    if (const auto* launch = std::get_if<Launch>(&step)) {
      for (size_t b = 0; b < launch->buffers.size(); ++b) {
        const TensorId tensor = launch->buffers[b];
        accesses.emplace_back(graph_.AliasSetOf(tensor).value_or(tensor),
                              launch->kernel->buffers[b].written);
      }
    } else if (const auto* choose = std::get_if<Choose>(&step)) {
      for (const Choose::Case& option : choose->cases) {
        for (const Step& inner : option.steps) AddAccesses(inner, accesses);
      }
    }
  }

  bool DependsOnWaiting(const Accesses& accesses) const {
    return std::ranges::any_of(accesses, [&](const auto& access) {
      const auto used = is_written_.find(access.first);
      return used != is_written_.end() && (used->second || access.second);
    });
  }

  void Flush() {
    Steps left;
    for (Steps& alike : waiting_) {
      const Launch& first = *LikelyLaunch(alike.front());
      const size_t most = kMaxTableWords / (first.buffers.size() + first.scalars.size() + 1);
      // Powers of two leave few sizes of table to compile.
      const size_t members = std::min(most, std::bit_ceil(alike.size()));
      if (alike.size() < kMinBatch / 2 || members < 2 || first.kernel->checks_indices) {
        std::ranges::move(alike, std::back_inserter(left));
        continue;
      }
      for (size_t begin = 0; begin < alike.size(); begin += members) {
        AddJoined(std::span(alike).subspan(begin, std::min(members, alike.size() - begin)),
                  members);
      }
    }
    for (std::span<Step> rest = left; !rest.empty();) rest = rest.subspan(AddSideBySide(rest));
    waiting_.clear();
    kinds_.clear();
    is_written_.clear();
  }

  // Members beyond the steps have no blocks.
  void AddJoined(std::span<Step> steps, size_t members) {
    ExprPool& pool = graph_.pool();
    const Launch& first = *LikelyLaunch(steps.front());
    Launch joined = {.kernel = kernels_.WithMembers(first.kernel, static_cast<int>(members)),
                     .blocks = pool.Index(0),
                     .threads = first.threads,
                     .bytes = pool.Index(0)};
    Expr applies = pool.Bool(true);
    for (size_t m = 0; m < members; ++m) {
      const Step& step = steps[std::min(m, steps.size() - 1)];
      const Launch& launch = *LikelyLaunch(step);
      if (m < steps.size()) {
        joined.blocks = joined.blocks + Max(launch.blocks, 0);
        joined.bytes = joined.bytes + launch.bytes;
        if (const auto* choose = std::get_if<Choose>(&step)) {
          applies = And(applies, choose->cases.front().condition);
        }
      }
      std::ranges::copy(launch.buffers, std::back_inserter(joined.buffers));
      std::ranges::copy(launch.scalars, std::back_inserter(joined.scalars));
      joined.scalars.push_back(joined.blocks);
    }
    if (target_.is_gpu()) {
      applies =
          And(applies, LessEqual(joined.blocks, kMaxThreadsInGrid / first.kernel->max_threads));
    } else if (Likely(joined.bytes) < kMinParallelBytes) {
      applies = pool.Bool(false);
    }
    Add(std::move(joined), applies, steps);
  }

  // Returns how many of the first steps it has taken.
  size_t AddSideBySide(std::span<Step> steps) {
    ExprPool& pool = graph_.pool();
    Launch joined = {.blocks = pool.Index(0),
                     .threads = LikelyLaunch(steps.front())->threads,
                     .bytes = pool.Index(0)};
    std::vector<const LoopFunction*> functions;
    std::vector<Expr> ends;
    Expr applies = pool.Bool(true);
    for (const Step& step : steps) {
      const Launch& launch = *LikelyLaunch(step);
      functions.push_back(launch.kernel.get());
      if (!target_.is_gpu() || launch.threads != joined.threads || !IsShort(launch) ||
          !FitSideBySide(functions)) {
        functions.pop_back();
        break;
      }
      ends.push_back(joined.blocks = joined.blocks + Max(launch.blocks, 0));
      joined.bytes = joined.bytes + launch.bytes;
      std::ranges::copy(launch.buffers, std::back_inserter(joined.buffers));
      std::ranges::copy(launch.scalars, std::back_inserter(joined.scalars));
      if (const auto* choose = std::get_if<Choose>(&step))
        applies = And(applies, choose->cases.front().condition);
    }
    if (functions.size() < 2) {
      done_.push_back(std::move(steps.front()));
      return 1;
    }
    joined.kernel = kernels_.Beside(functions);
    std::ranges::copy(ends, std::back_inserter(joined.scalars));
    applies =
        And(applies, LessEqual(joined.blocks, kMaxThreadsInGrid / joined.kernel->max_threads));
    Add(std::move(joined), applies, steps.first(functions.size()));
    return functions.size();
  }

  // `joined` where it `applies`, and elsewhere the steps that it stands for.
  void Add(Launch joined, Expr applies, std::span<Step> steps) {
    Steps apart(std::make_move_iterator(steps.begin()), std::make_move_iterator(steps.end()));
    joined.dependent = MayStartEarly(graph_, joined);
    if (IsTrue(applies)) {
      done_.emplace_back(std::move(joined));
    } else if (IsFalse(applies)) {
      std::ranges::move(apart, std::back_inserter(done_));
    } else {
      done_.emplace_back(
          Choose{{{applies, {std::move(joined)}}, {graph_.pool().Bool(true), std::move(apart)}}});
    }
  }

  const Graph& graph_;
  KernelTable& kernels_;
  const Target& target_;
  Steps done_;
  // Steps of which none depends on another, by their kernel and its threads.
  std::vector<Steps> waiting_;
  absl::flat_hash_map<std::pair<const LoopFunction*, Expr>, size_t> kinds_;
  absl::flat_hash_map<int, bool> is_written_;  // for the memory that those use
};

}  // namespace

void BatchLaunches(HostFunction& plan, const Graph& graph, KernelTable& kernels,
                   const Target& target) {
  plan.steps = LaunchBatcher(graph, kernels, target).Run(std::move(plan.steps));
}

}  // namespace kiln
