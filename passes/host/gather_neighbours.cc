#include "passes/host/gather_neighbours.h"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "passes/analysis/estimate.h"
#include "passes/graph/product_form.h"
#include "passes/graph/products.h"
#include "passes/host/side_by_side.h"

namespace kiln {
namespace {

// A group moves past so many others at most, so that its results are not held for long.
constexpr size_t kFarthestMove = 8;
// A kernel with no more elements takes less time than its launch.
constexpr double kShortElements = 1 << 17;

// Groups of one kind are likely to get blocks of one size: the kind is the length of their rows.
Expr KindOf(const Graph& graph, const Group& group) {
  if (group.ordered || !group.fallback.empty() || IsProduct(graph, group)) return {};
  const double rows = LikelyProduct(group.kept);
  const bool multiplies = std::ranges::any_of(group.members, [](const Member& member) {
    return static_cast<bool>(SumOfProductsIn(member.value));
  });
  if (rows * (multiplies ? 1 : LikelyProduct(group.reduced)) > kShortElements) return {};
  const Expr length = Product(graph.pool(), group.reduced);
  return multiplies ? -length : length;
}

class Gatherer {
 public:
  explicit Gatherer(FusedGraph& fused) : graph_(fused.graph), nodes_(fused.nodes) {}

  void Run() {
    std::vector<FusedNode> old = std::exchange(nodes_, {});
    const auto joins_batch = [&](size_t n) {
      const auto* group = n < old.size() ? std::get_if<Group>(&old[n]) : nullptr;
      return group != nullptr && group->joins_batch;
    };
    for (size_t n = 0; n < old.size(); ++n) {
      auto* group = std::get_if<Group>(&old[n]);
      const bool is_fixed = group == nullptr || joins_batch(n) || joins_batch(n + 1);
      const Expr kind = is_fixed ? Expr() : KindOf(graph_, *group);
      const std::optional<size_t> place = kind ? PlaceFor(*group, kind) : std::nullopt;
      if (place) group->joins_batch = true;
      const auto at = static_cast<ptrdiff_t>(place.value_or(nodes_.size()));
      nodes_.insert(nodes_.begin() + at, std::move(old[n]));
      kinds_.insert(kinds_.begin() + at, kind);
    }
  }

 private:
  // The end of the nearest batch of its kind that the group may join.
  std::optional<size_t> PlaceFor(const Group& group, Expr kind) const {
    size_t end = nodes_.size();
    for (size_t n = end; n > 0 && nodes_.size() - n < kFarthestMove;) {
      const auto* other = std::get_if<Group>(&nodes_[--n]);
      if (other == nullptr || !AreIndependent(graph_, *other, group)) break;
      if (other->joins_batch) continue;
      if (kinds_[n] == kind && end - n < kMostSideBySide) return end;
      end = n;
    }
    return std::nullopt;
  }

  const Graph& graph_;
  std::vector<FusedNode>& nodes_;
  std::vector<Expr> kinds_;  // of those
};

}  // namespace

void GatherNeighbours(FusedGraph& fused) { Gatherer(fused).Run(); }

}  // namespace kiln
