#include "passes/graph/call_views.h"

#include "ir/expr/build.h"
#include "passes/analysis/strides.h"
#include "passes/graph/dead_nodes.h"

namespace kiln {
namespace {

class ViewFinder {
 public:
  explicit ViewFinder(Graph& graph) : graph_(graph) {}

  void Run() {
    std::vector<GraphNode> nodes;
    for (GraphNode& node : graph_.nodes) {
      if (const auto* compute = std::get_if<ComputeNode>(&node);
          compute != nullptr && !compute->overwrites) {
        stages_[compute->target] = compute->value;
      } else if (auto* call = std::get_if<Call>(&node)) {
        for (Operand& argument : call->arguments) {
          const auto* tensor = std::get_if<TensorId>(&argument);
          if (const std::optional<View> view = tensor ? AsView(*tensor) : std::nullopt) {
            argument = view->tensor;
            nodes.emplace_back(*view);
          }
        }
      }
      nodes.push_back(std::move(node));
    }
    graph_.nodes = std::move(nodes);
    RemoveDeadNodes(graph_);
  }

 private:
  // Kiln lays out what it computes. The others are as declared only under exact layouts.
  Indices RealStrides(TensorId id) const {
    Indices strides = StridesOf(graph_.pool(), graph_.tensor(id));
    if (stages_.contains(id) || graph_.function->exact_layouts || graph_.tensor(id).exact)
      return strides;
    for (size_t d = 0; d < strides.size(); ++d) {
      strides[d] = StrideOf(graph_.pool(), id, static_cast<int>(d));
    }
    return strides;
  }

  std::optional<View> AsView(TensorId id) {
    const auto stage = stages_.find(id);
    if (stage == stages_.end()) return std::nullopt;
    const Expr load = stage->second;
    if (load->op != Op::kLoad || !IsTrue(load[0])) return std::nullopt;
    // A stage holds the values of its moment, which a view of changing memory would not.
    const TensorId base = SourceOf(load);
    if (graph_.AliasSetOf(id) || graph_.AliasSetOf(base)) return std::nullopt;

    Tensor view = graph_.tensor(id);
    const bool has_layout = !view.strides.empty();
    view.strides = StridesOf(graph_.pool(), view);
    Expr offset = Offset(graph_.pool(), IndicesOf(load), RealStrides(base));
    const Indices axes = AxesOf(view.shape);
    for (size_t d = 0; d < axes.size(); ++d) {
      if (axes[d]->op != Op::kAxis) continue;
      const Expr stride = StrideAlong(offset, axes[d]);
      // Frameworks refuse negative strides.
      if (!stride || stride->facts.max < 0) return std::nullopt;
      if (has_layout && stride != view.strides[d]) return std::nullopt;
      view.strides[d] = stride;
      offset = offset - (axes[d] * stride);
    }
    if (!offset->uniform) return std::nullopt;
    return View{graph_.AddTensor(std::move(view)), base, offset};
  }

  Graph& graph_;
  absl::flat_hash_map<TensorId, Expr> stages_;
};

}  // namespace

void PassViewsToCalls(Graph& graph) { ViewFinder(graph).Run(); }

}  // namespace kiln
