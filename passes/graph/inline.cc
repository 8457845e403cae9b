#include "passes/graph/inline.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "ir/expr/attention.h"
#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/graph/checks.h"
#include "passes/graph/dead_nodes.h"
#include "passes/graph/product_form.h"
#include "passes/graph/tile_attention.h"

namespace kiln {
namespace {

// Bounds the work of inlining one stage, and so keeps the pass linear. Fusion joins the pieces
// again.
constexpr int kMaxInlinedNodes = 200;
// Each reshape that cuts across the axes before it adds two or more to a chain of views. Past this
// many, a pass through memory is faster to run, and far faster to compile.
constexpr int kMaxInlinedDivisions = 24;
// Arithmetic of about this cost hides behind a load, so repeating it is free.
constexpr int kFreeCost = 12;
// A few gathers from small tables, and a function of them, take a GPU about as long to repeat as
// their larger result takes to store and load. Repeating them needs no memory.
constexpr int kRegatheredCost = 80;
// What does not change along the last axis is computed once for a whole vector of this many.
constexpr int kUsualLanes = 8;
// Below this many operations, a launch of its own costs more than any repeated arithmetic.
constexpr double kLaunchCost = 1 << 16;

// The value of `producer` at `load`, touching no memory where the load's guard is false.
Expr ValueAt(const ComputeNode& producer, std::span<const Expr> load_operands) {
  const Expr guard = load_operands[0];
  const std::span<const Expr> indices = load_operands.subspan(1);
  if (IsTrue(guard) && std::ranges::equal(indices, producer.indices)) return producer.value;
  ExprMap done;
  for (size_t d = 0; d < indices.size(); ++d) {
    if (producer.indices[d]->op == Op::kAxis) done[producer.indices[d]] = indices[d];
  }
  const Expr value =
      RewriteVarying(producer.value, done, [&](Expr node, std::span<const Expr> operands) {
        if (!IsGuarded(node->op)) return Expr();
        std::vector<Expr> guarded(operands.begin(), operands.end());
        guarded[0] = And(guard, guarded[0]);
        return Rebuild(node, guarded);
      });
  return Select(guard, value, IntegerLike(value, 0));
}

// Without the axes in `shared`. A scan or a sort also reads a row once for all of its results.
double Iterations(const ComputeNode& compute, uint32_t shared = 0) {
  for (Expr node : ReductionsIn({&compute.value, 1})) {
    if (node->op == Op::kScan || node->op == Op::kSort)
      shared |= node[0]->axes & AxisBitsOf(AxesOf(compute.kept));
  }
  Indices extents = compute.kept;
  extents.insert(extents.end(), compute.reduced.begin(), compute.reduced.end());
  double count = 1;
  for (size_t d = 0; d < extents.size(); ++d) {
    if ((shared >> d & 1) == 0) count *= static_cast<double>(Likely(extents[d]));
  }
  return count;
}

// Whether a large reduction loads each element for several windows that overlap. It is then bound
// by arithmetic, and counts on the layout that it was given.
bool LoadsInOverlappingWindows(const Graph& graph, const ComputeNode& user, Expr load) {
  if (user.reduced.empty() || Iterations(user) <= kLaunchCost) return false;
  Indices extents = user.kept;
  extents.insert(extents.end(), user.reduced.begin(), user.reduced.end());
  const Indices& shape = graph.tensor(SourceOf(load)).shape;
  for (size_t d = 0; d < shape.size(); ++d) {
    const Expr index = IndicesOf(load)[d];
    if (index->op != Op::kAdd || index->reads_memory || index->axes >> user.kept.size() == 0)
      continue;
    double visits = 1;
    for (size_t a = 0; a < extents.size(); ++a) {
      if ((index->axes >> a & 1) != 0) visits *= static_cast<double>(Likely(extents[a]));
    }
    if (visits > 2 * static_cast<double>(Likely(shape[d]))) return true;
  }
  return false;
}

// Walks the graph in order, so that each producer already holds what was inlined into it.
class Inliner {
 public:
  struct Producer {
    ComputeNode* compute;
    size_t position;
    Work work;
  };
  using Policy = absl::FunctionRef<bool(const Producer&, const ComputeNode& user, Expr load)>;

  explicit Inliner(Graph& graph) : graph_(graph) {}

  void Run(Policy worthwhile) {
    for (size_t position = 0; position < graph_.nodes.size(); ++position) {
      if (const auto* call = std::get_if<Call>(&graph_.nodes[position])) {
        for (TensorId tensor : call->writes) NoteWrite(tensor, position);
      }
      auto* compute = std::get_if<ComputeNode>(&graph_.nodes[position]);
      if (compute == nullptr || (!compute->overwrites && graph_.products.contains(compute->target)))
        continue;
      InlineInto(*compute, worthwhile);
      if (compute->overwrites) NoteWrite(compute->target, position);
      if (graph_.AliasSetOf(compute->target) || compute->target == graph_.sink) continue;
      ShareWithEqual(*compute, position);
      if (!compute->value->has_reduce) {
        producers_[compute->target] = {compute, position, WorkOf({&compute->value, 1})};
      }
    }
    RemoveDeadNodes(graph_);
  }

 private:
  void NoteWrite(TensorId tensor, size_t position) {
    last_write_[graph_.alias_sets[tensor]] = position;
  }

  bool InputsChangedSince(const Producer& producer) const {
    return std::ranges::any_of(producer.work.loads, [&](Expr load) {
      const auto write = last_write_.find(graph_.AliasSetOf(SourceOf(load)).value_or(-1));
      return write != last_write_.end() && write->second > producer.position;
    });
  }

  void InlineInto(ComputeNode& user, Policy worthwhile) {
    const Work own = WorkOf({&user.value, 1});
    const bool attends = Attends({&user.value, 1});
    int nodes = 0;
    int words = 0;
    absl::flat_hash_set<TensorId> sources;
    auto take_sources = [&](const Work& work) {
      for (Expr load : work.loads) {
        if (sources.insert(SourceOf(load)).second) {
          words += ParameterWords(graph_.tensor(SourceOf(load)));
        }
      }
    };
    take_sources(own);
    // To inline a producer at only some of its loads would leave it stored as well.
    absl::flat_hash_map<TensorId, int> loads_left;
    for (Expr load : own.loads) ++loads_left[SourceOf(load)];
    ExprMap done;
    user.value = RewriteVarying(user.value, done, [&](Expr node, std::span<const Expr> operands) {
      const auto found = node->op == Op::kLoad ? producers_.find(SourceOf(node)) : producers_.end();
      if (found == producers_.end()) return Expr();
      const Producer& producer = found->second;
      const bool is_view =
          producer.compute->value->op == Op::kLoad && graph_.tensor(SourceOf(node)).strides.empty();
      if (!is_view && LoadsInOverlappingWindows(graph_, user, node)) return Expr();
      int& left = loads_left[SourceOf(node)];
      if (nodes + (left * producer.work.nodes) > kMaxInlinedNodes ||
          words > kMaxParameterWords / 4 || producer.work.divisions > kMaxInlinedDivisions ||
          InputsChangedSince(producer) || !worthwhile(producer, user, node)) {
        return Expr();
      }
      nodes += producer.work.nodes;
      --left;
      take_sources(producer.work);
      // Attention skips what is masked, and so cannot make the producer's checks for it.
      if (!attends) NoteInlinedChecks(graph_, *producer.compute, user, operands);
      return ValueAt(*producer.compute, operands);
    });
  }

  // A stage equal to an earlier one becomes a view of it, unless what they read has changed.
  void ShareWithEqual(ComputeNode& compute, size_t position) {
    const Expr value = compute.value;
    if (value->op == Op::kLoad || !(value->reads_memory || value->has_reduce)) return;
    const auto [first, is_new] = stages_.try_emplace(
        std::tuple(compute.kept, compute.reduced, compute.value), compute.target, position);
    if (is_new) return;
    const auto [tensor, since] = first->second;
    if (InputsChangedSince({&compute, since, WorkOf({&compute.value, 1})})) {
      first->second = {compute.target, position};
      return;
    }
    compute.value = Load(compute.value->dtype, tensor, graph_.pool().Bool(true), compute.indices);
    compute.reduced.clear();
  }

  Graph& graph_;
  absl::flat_hash_map<TensorId, Producer> producers_;
  absl::flat_hash_map<int, size_t> last_write_;
  absl::flat_hash_map<std::tuple<Indices, Indices, Expr>, std::pair<TensorId, size_t>> stages_;
};

bool IsView(const Inliner::Producer& producer) {
  return producer.work.cost <= 1 &&
         (producer.compute->value->op == Op::kLoad || producer.work.loads.empty());
}

class CostModel {
 public:
  CostModel(const Graph& graph, const Target& target)
      : graph_(graph), on_gpu_(target.is_gpu()), uses_(graph.function->tensors.size()) {
    for (const GraphNode& node : graph.nodes) {
      if (const auto* compute = std::get_if<ComputeNode>(&node)) {
        const bool attends = Attends({&compute->value, 1});
        const uint32_t rows = FewRowsOf(*compute);
        for (Expr load : WorkOf({&compute->value, 1}).loads) {
          // Attention evaluates each operand about once, and a product of few rows its weights.
          const uint32_t shared = attends ? ~load->axes : (load->axes & rows) == 0 ? rows : 0;
          Count(SourceOf(load), Iterations(*compute, shared));
        }
      } else {
        for (TensorId tensor : TensorsReadBy(node)) Count(tensor, Elements(tensor));
      }
    }
    for (TensorId tensor : TensorsOf(graph.function->results)) Count(tensor, Elements(tensor));
  }

  bool Worthwhile(const Inliner::Producer& producer, const ComputeNode& user, Expr load) const {
    if (IsView(producer)) return true;
    const TensorId tensor = producer.compute->target;
    const double elements = Elements(tensor);
    const Uses& uses = uses_[tensor];
    const int cost = producer.work.cost;
    const bool gathers = producer.compute->value->has_check;
    if (AttendsInTiles(user)) {
      // Each tile reads the operands of its products again, and copies them as they lie. The rest
      // is evaluated for each score, even if it depends only on the key.
      const Indices axes = AxesOf(user.kept);
      const uint32_t inner = axes.back()->axes | ~uint32_t{0} << (axes.size() + 1);
      const bool is_of_key =
          (load->axes >> axes.size()) != 0 && (load->axes & axes.end()[-2]->axes) == 0;
      if ((load->axes & inner) != 0 || (is_of_key && !producer.work.loads.empty())) return false;
      return (cost <= kFreeCost && !gathers) || Iterations(user, inner) <= elements;
    }
    if (uses.evaluations <= elements) return true;
    if (uses.count > 1) {
      if (!on_gpu_ && GathersLanes(producer)) return false;
      // Stored once and loaded by each user, against each user loading all of its inputs.
      const double growth = Bytes(tensor, elements) / std::max(BytesRead(producer), 1.0);
      const bool is_broadcast = uses.evaluations > uses.count * elements;
      if (gathers && growth > 1 && !is_broadcast && on_gpu_) return cost <= kRegatheredCost;
      return cost <= kFreeCost && 1.5 * growth >= 1;
    }
    // Its one user broadcasts it. A gather would make each of that one's threads wait.
    return cost <= kFreeCost * (gathers || VariesAlongLastAxis(load, user) ? 1 : kUsualLanes) ||
           cost * Iterations(user) <= kLaunchCost;
  }

 private:
  struct Uses {
    int count = 0;
    double evaluations = 0;
  };

  static bool VariesAlongLastAxis(Expr load, const ComputeNode& user) {
    const size_t rank = user.kept.size() + user.reduced.size();
    return rank > 0 && (load->axes >> (rank - 1)) != 0;
  }

  // Whether neighbours in its memory load from places that are looked up or computed in floats. A
  // CPU fetches those one lane at a time.
  bool GathersLanes(const Inliner::Producer& producer) const {
    const Indices& strides = graph_.tensor(producer.compute->target).strides;
    uint32_t lanes = 0;
    for (size_t d = 0; d < producer.compute->indices.size(); ++d) {
      const uint32_t axis = producer.compute->indices[d]->axes;
      if (axis != 0 && (strides.empty() || Likely(strides[d]) == 1)) lanes = axis;
    }
    return std::ranges::any_of(producer.work.loads, [&](Expr load) {
      const auto is_shared = [&](Expr node) { return (node->axes & lanes) == 0; };
      return std::ranges::any_of(PostOrder(IndicesOf(load), is_shared), [](Expr node) {
        return node->op == Op::kLoad || IsFloat(node->dtype);
      });
    });
  }

  void Count(TensorId tensor, double evaluations) {
    ++uses_[tensor].count;
    uses_[tensor].evaluations += evaluations;
  }

  double Elements(TensorId tensor) const { return LikelyProduct(graph_.tensor(tensor).shape); }

  double Bytes(TensorId tensor, double at_most) const {
    return std::min(Elements(tensor), at_most) * ByteSize(graph_.tensor(tensor).dtype);
  }

  double BytesRead(const Inliner::Producer& producer) const {
    const double elements = Elements(producer.compute->target);
    double bytes = 0;
    for (Expr load : producer.work.loads) {
      // A guarded load, as in a concatenation, happens for only part of the elements.
      bytes += Bytes(SourceOf(load), IsTrue(load[0]) ? elements : elements / 2);
    }
    return bytes;
  }

  const Graph& graph_;
  const bool on_gpu_;
  std::vector<Uses> uses_;
};

}  // namespace

void InlineViews(Graph& graph) {
  Inliner(graph).Run(
      [](const Inliner::Producer& producer, const ComputeNode&, Expr) { return IsView(producer); });
}

void InlineCheapStages(Graph& graph, const Target& target) {
  const CostModel model(graph, target);
  Inliner(graph).Run([&](const Inliner::Producer& producer, const ComputeNode& user, Expr load) {
    return model.Worthwhile(producer, user, load);
  });
}

}  // namespace kiln
