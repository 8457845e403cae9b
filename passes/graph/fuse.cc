#include "passes/graph/fuse.h"

#include <algorithm>
#include <type_traits>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/expr/overloaded.h"
#include "passes/analysis/estimate.h"
#include "passes/graph/checks.h"
#include "passes/graph/products.h"

namespace kiln {
namespace {

// Siblings are sought among a tensor's last few readers, and only nearby: fusing with a distant one
// would keep a result alive over all the work between them.
constexpr size_t kSiblingsTried = 4;
constexpr size_t kSiblingDistance = 64;

// A GPU gets through a pointwise kernel of this many elements in less time than it takes to launch.
constexpr int64_t kLaunchBoundElements = 1 << 19;
// Larger horizontal fusions of such kernels would seldom recur, and so each be compiled anew.
constexpr int kMaxHorizontalNodes = 200;
// Updates of this many tensors at once most likely have a few kernels in common.
constexpr size_t kManyUpdates = 32;

// Takes the nodes in order and merges each with the groups that it depends on or shares inputs
// with. Units always stand in a valid order, so that a merge needs no search for cycles: it is
// allowed if the later one can move up to the earlier, or the earlier down to the later.
class Fuser {
 public:
  Fuser(const Graph& graph, const Target& target)
      : graph_(graph), target_(target), tensors_(graph.function->tensors.size()) {
    units_.reserve(graph.nodes.size());
  }

  std::vector<FusedNode> Run() {
    for (const GraphNode& node : graph_.nodes) Add(node);
    if (target_.is_gpu()) FuseHorizontally();
    std::vector<FusedNode> nodes;
    for (size_t u : UnitsInOrder()) {
      if (auto* group = std::get_if<Group>(&units_[u].node)) {
        ForwardStores(graph_, *group, [&](TensorId tensor) { return IsNeededOutside(tensor, u); });
        if (group->members.empty()) continue;
      }
      nodes.push_back(std::move(units_[u].node));
    }
    return nodes;
  }

 private:
  struct Unit {
    FusedNode node;
    size_t merged_into;
    size_t place;
    std::vector<size_t> before;  // the units that must run before it
    std::vector<size_t> after;
  };

  struct History {
    std::optional<size_t> writer;
    std::vector<size_t> readers;  // since the writer
  };

  size_t Find(size_t unit) {
    while (units_[unit].merged_into != unit) {
      unit = units_[unit].merged_into = units_[units_[unit].merged_into].merged_into;
    }
    return unit;
  }

  std::vector<size_t> UnitsInOrder() {
    std::vector<size_t> order;
    for (size_t u = 0; u < units_.size(); ++u) {
      if (Find(u) == u) order.push_back(u);
    }
    std::ranges::sort(order, {}, [&](size_t u) { return units_[u].place; });
    return order;
  }

  // The groups that write, where many tensors are written with no call between, as by an optimiser.
  // They are left to passes/host/batch_groups.h, for which they must stay alike.
  absl::flat_hash_set<size_t> ManyUpdates(const std::vector<size_t>& order) const {
    absl::flat_hash_set<size_t> many;
    for (auto next = order.begin(); next != order.end();) {
      std::vector<size_t> writers;
      absl::flat_hash_set<TensorId> written;
      while (next != order.end()) {
        const size_t unit = *next++;
        const auto* group = std::get_if<Group>(&units_[unit].node);
        if (group == nullptr || IsProduct(graph_, *group)) break;
        for (const Member& member : group->members) {
          if (member.overwrites && written.insert(member.target).second) writers.push_back(unit);
        }
      }
      if (written.size() >= kManyUpdates) many.insert(writers.begin(), writers.end());
    }
    return many;
  }

  // Saves launches, where no traffic is left to save. It comes last so as to prevent no other
  // merge.
  void FuseHorizontally() {
    absl::flat_hash_map<Expr, size_t> latest;  // by the number of elements
    const std::vector<size_t> order = UnitsInOrder();
    const absl::flat_hash_set<size_t> left_apart = ManyUpdates(order);
    for (size_t unit : order) {
      const auto* group = std::get_if<Group>(&units_[unit].node);
      if (group == nullptr || group->reduces() || left_apart.contains(unit)) continue;
      const Expr elements = Product(graph_.pool(), group->kept);
      if (Likely(elements) > kLaunchBoundElements) continue;
      size_t& last = latest.try_emplace(elements, unit).first->second;
      const Unit& other = units_[Find(last)];
      if (units_[unit].place - other.place <= kSiblingDistance &&
          group->nodes + std::get<Group>(other.node).nodes <= kMaxHorizontalNodes) {
        TryMerge(Find(last), unit, Saving::kLaunch);
      }
      last = unit;
    }
  }

  History& HistoryOf(TensorId tensor) {
    return tensors_[graph_.AliasSetOf(tensor).value_or(tensor)];
  }

  bool IsNeededOutside(TensorId tensor, size_t unit) {
    if (results_.contains(tensor) || graph_.AliasSetOf(tensor)) return true;
    return std::ranges::any_of(HistoryOf(tensor).readers,
                               [&](size_t r) { return Find(r) != unit; });
  }

  void Order(std::optional<size_t> first, size_t second) {
    if (!first || *first == second) return;
    units_[second].before.push_back(*first);
    units_[Find(*first)].after.push_back(second);
  }

  void NoteWrite(TensorId tensor, size_t unit, std::vector<size_t>& candidates) {
    History& history = HistoryOf(tensor);
    Order(history.writer, unit);
    if (history.writer) candidates.push_back(*history.writer);
    for (size_t reader : history.readers) Order(reader, unit);
    history = {unit, {}};
  }

  // A write into an argument counts as a reader of what the checks store.
  void OrderChecksAndWrites(const GraphNode& node, size_t unit) {
    History& checks = HistoryOf(*graph_.sink);
    const auto* compute = std::get_if<ComputeNode>(&node);
    if (WritesArgument(graph_, node)) {
      Order(checks.writer, unit);
      checks.readers.push_back(unit);
    } else if (compute != nullptr && compute->value->has_check) {
      for (size_t write : checks.readers) Order(write, unit);
    }
  }

  void Add(const GraphNode& node) {
    const size_t unit = units_.size();
    units_.push_back(
        {std::visit(Overloaded{[&](const ComputeNode& n) { return FusedNode(MakeGroup(n, unit)); },
                               [](const auto& other) { return FusedNode(other); }},
                    node),
         unit,
         unit,
         {},
         {}});
    Order(barrier_, unit);
    if (graph_.checks_before_writes) OrderChecksAndWrites(node, unit);
    std::vector<size_t> producers;
    std::vector<size_t> siblings;
    for (TensorId tensor : TensorsReadBy(node)) {
      History& history = HistoryOf(tensor);
      Order(history.writer, unit);
      if (history.writer) producers.push_back(*history.writer);
      const size_t count = std::min(history.readers.size(), kSiblingsTried);
      for (size_t reader : std::span(history.readers).last(count)) {
        if (unit - reader <= kSiblingDistance) siblings.push_back(reader);
      }
      history.readers.push_back(unit);
    }
    std::visit(Overloaded{[&](const ComputeNode& compute) {
                            NoteWrite(compute.target, unit, producers);
                            MergeWithAny(unit, producers);
                            MergeWithAny(unit, siblings);
                          },
                          [&](const View& view) { NoteWrite(view.tensor, unit, producers); },
                          [&](const Call& call) {
                            for (TensorId t : call.writes) NoteWrite(t, unit, producers);
                            for (TensorId t : TensorsOf(call.results))
                              NoteWrite(t, unit, producers);
                            if (BindsSymbols(call)) barrier_ = unit;
                          },
                          [&](const Require&) { barrier_ = unit; }},
               node);
  }

  // Whether later work may depend on it through a size or a scalar, and not through a tensor.
  bool BindsSymbols(const Call& call) const {
    return std::ranges::any_of(call.results, [&](const Operand& result) {
      const auto* tensor = std::get_if<TensorId>(&result);
      return tensor == nullptr || std::ranges::any_of(graph_.tensor(*tensor).shape, [&](Expr e) {
               return e->op == Op::kSymbol && !known_.contains(e);
             });
    });
  }

  // The latest go first: merging with one often clears the way to those before it.
  void MergeWithAny(size_t unit, std::vector<size_t> candidates) {
    for (size_t& candidate : candidates) candidate = Find(candidate);
    std::ranges::sort(candidates, std::greater(), [&](size_t u) { return units_[u].place; });
    candidates.erase(std::unique(candidates.begin(), candidates.end()), candidates.end());
    for (size_t candidate : candidates) TryMerge(Find(unit), Find(candidate), Saving::kTraffic);
  }

  void TryMerge(size_t a, size_t b, Saving saving) {
    if (a == b) return;
    if (units_[a].place > units_[b].place) std::swap(a, b);
    Unit& earlier = units_[a];
    Unit& later = units_[b];
    const auto* first = std::get_if<Group>(&earlier.node);
    const auto* second = std::get_if<Group>(&later.node);
    if (first == nullptr || second == nullptr) return;
    if (IsProduct(graph_, *first) || IsProduct(graph_, *second)) return;
    auto none_between = [&](const std::vector<size_t>& units) {
      return std::ranges::none_of(units, [&](size_t u) {
        const size_t place = units_[Find(u)].place;
        return earlier.place < place && place < later.place;
      });
    };
    const bool moves_up = none_between(later.before);
    if (!moves_up && !none_between(earlier.after)) return;
    std::optional<Group> merged = Merge(graph_, *first, *second, saving, target_);
    if (!merged) return;
    earlier.node = *std::move(merged);
    if (!moves_up) earlier.place = later.place;
    earlier.before.insert(earlier.before.end(), later.before.begin(), later.before.end());
    earlier.after.insert(earlier.after.end(), later.after.begin(), later.after.end());
    later = {Group(), a, later.place, {}, {}};
  }

  absl::flat_hash_set<Expr> ParameterSymbols() const {
    absl::flat_hash_set<Expr> symbols;
    for (const Operand& parameter : graph_.function->parameters) {
      if (const auto* tensor = std::get_if<TensorId>(&parameter)) {
        symbols.insert(graph_.tensor(*tensor).shape.begin(), graph_.tensor(*tensor).shape.end());
      } else {
        symbols.insert(std::get<Expr>(parameter));
      }
    }
    return symbols;
  }

  absl::flat_hash_set<TensorId> Results() const {
    const std::vector<TensorId> results = TensorsOf(graph_.function->results);
    return {results.begin(), results.end()};
  }

  const Graph& graph_;
  const Target& target_;
  const absl::flat_hash_set<Expr> known_ = ParameterSymbols();
  const absl::flat_hash_set<TensorId> results_ = Results();
  std::vector<Unit> units_;
  std::vector<History> tensors_;
  std::optional<size_t> barrier_;  // nothing moves up past it
};

}  // namespace

absl::flat_hash_map<TensorId, std::vector<Group*>> ReadersIn(FusedGraph& fused) {
  absl::flat_hash_map<TensorId, std::vector<Group*>> readers;
  for (const TensorId tensor : TensorsOf(fused.graph.function->results))
    readers[tensor].push_back(nullptr);
  for (FusedNode& node : fused.nodes) {
    std::visit(Overloaded{[&](Group& group) {
                            absl::flat_hash_set<TensorId> seen;
                            for (const Member& member : group.members) {
                              for (const Expr load : member.loads) {
                                if (seen.insert(SourceOf(load)).second)
                                  readers[SourceOf(load)].push_back(&group);
                              }
                            }
                          },
                          [&](auto& other) {
                            if constexpr (std::is_constructible_v<GraphNode, decltype(other)>) {
                              for (const TensorId t : TensorsReadBy(other))
                                readers[t].push_back(nullptr);
                            }
                          }},
               node);
  }
  return readers;
}

FusedGraph Fuse(const Graph& graph, const Target& target) {
  return {graph, Fuser(graph, target).Run()};
}

}  // namespace kiln
