#include "passes/graph/elide_copies.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ir/expr/build.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/shape.h"
#include "ir/expr/traverse.h"
#include "ir/module/module.h"
#include "passes/analysis/estimate.h"
#include "passes/graph/callees.h"
#include "passes/graph/copies.h"
#include "passes/graph/dead_nodes.h"
#include "passes/graph/graph.h"

namespace kiln {
namespace {

// A launch takes about as long as a pass over this many elements.
constexpr double kElementsPerLaunch = 1 << 14;
// Selects of this many writes add as much to a kernel as one more pass through memory.
constexpr double kSelectsPerPass = 8;
// More selects than this are slow to compile, and give kernels that all differ.
constexpr size_t kMaxSelects = 32;

// Whether one of the sorted positions lies strictly between two others.
bool AnyBetween(const std::vector<size_t>& positions, size_t after, size_t before) {
  const auto next = std::ranges::upper_bound(positions, after);
  return next != positions.end() && *next < before;
}

// Decides from the graph as it finds it, and changes it only at the end.
class CopyElider {
 public:
  explicit CopyElider(Graph& graph)
      : graph_(graph),
        uses_(graph.function->tensors.size()),
        memories_(uses_.size()),
        names_(uses_.size()) {
    std::iota(names_.begin(), names_.end(), 0);
    for (size_t n = 0; n < graph.nodes.size(); ++n) Note(n);
    for (const TensorId tensor : TensorsOf(graph.function->results)) uses_[tensor].escapes = true;
    for (const TensorId tensor : TensorsOf(graph.function->parameters)) {
      uses_[tensor].is_parameter = true;
    }
    FindChains();
  }

  void ElideIntoParameters() {
    for (const Chain& chain : chains_) {
      const std::optional<size_t> back = WriteBackOf(chain);
      if (!back) continue;
      if (CanWriteEarly(chain, *back) && IsCheaperInPlace(chain, /*ends_are_stored=*/true)) {
        Rename(chain, Compute(*back).target);
        replaced_[DefinitionOf(chain.front())] = {};
        replaced_[*back] = {};
        MemoryOf(Compute(*back).target).lent_until = LastUseOf(chain.back());
      } else {
        MoveWritesDown(chain, *back);
      }
    }
    Apply();
  }

  void ElideOrSelect() {
    for (const Chain& chain : chains_) {
      const bool is_first_stored =
          uses_[chain.front()].is_passed || Compute(DefinitionOf(chain.front())).value->has_reduce;
      const bool is_last_stored = uses_[chain.back()].is_passed || uses_[chain.back()].escapes;
      if (IsCheaperInPlace(chain, is_first_stored && is_last_stored)) {
        Rename(chain, chain.back());
        continue;
      }
      for (const TensorId tensor : chain) {
        if (uses_[tensor].writes.empty()) continue;
        ComputeNode stage = Compute(DefinitionOf(tensor));
        stage.value = SelectFor(tensor);
        replaced_[DefinitionOf(tensor)] = {std::move(stage)};
        replaced_[uses_[tensor].writes.front()] = {};
      }
    }
    Apply();
  }

 private:
  // Tensors of which each is a copy of the one before, and may take over its memory.
  using Chain = std::vector<TensorId>;

  // All positions are those of nodes, in order.
  struct Uses {
    std::optional<size_t> definition;  // by a stage
    std::vector<size_t> reads;
    std::vector<size_t> writes;  // by compute nodes
    bool is_parameter = false;
    bool is_in_chain = false;
    bool is_taken_over = false;
    bool is_passed = false;  // to a call
    bool escapes = false;    // as a result, or to a call that may write it, keep it or return it
  };

  // Of all tensors that may share it.
  struct Memory {
    std::vector<size_t> reads;
    std::vector<size_t> writes;
    size_t lent_until = 0;  // the last use of a copy that has come to live in it
  };

  const ComputeNode& Compute(size_t node) const {
    return std::get<ComputeNode>(graph_.nodes[node]);
  }
  size_t DefinitionOf(TensorId tensor) const { return uses_[tensor].definition.value_or(0); }
  Memory& MemoryOf(TensorId tensor) {
    return memories_[graph_.AliasSetOf(tensor).value_or(tensor)];
  }

  void Note(size_t n) {
    const GraphNode& node = graph_.nodes[n];
    for (const TensorId tensor : TensorsReadBy(node)) {
      uses_[tensor].reads.push_back(n);
      if (graph_.AliasSetOf(tensor)) MemoryOf(tensor).reads.push_back(n);
    }
    if (const auto* call = std::get_if<Call>(&node)) {
      for (const TensorId tensor : TensorsOf(call->arguments)) {
        uses_[tensor].is_passed = true;
        uses_[tensor].escapes |= !OnlyBorrows(*call);
      }
      for (const TensorId tensor : call->writes) {
        uses_[tensor].escapes = true;
        MemoryOf(tensor).writes.push_back(n);
      }
      if (!DeclaresItsFailures(*call)) exits_.push_back(n);
    } else if (const auto* compute = std::get_if<ComputeNode>(&node); compute == nullptr) {
      exits_.push_back(n);
    } else if (compute->target == graph_.sink) {
      if (graph_.checks_before_writes) exits_.push_back(n);
    } else if (compute->overwrites) {
      uses_[compute->target].writes.push_back(n);
      MemoryOf(compute->target).writes.push_back(n);
    } else {
      uses_[compute->target].definition = n;
    }
  }

  size_t LastUseOf(TensorId tensor) const {
    const Uses& uses = uses_[tensor];
    return std::max(uses.reads.empty() ? 0 : uses.reads.back(),
                    uses.writes.empty() ? 0 : uses.writes.back());
  }

  bool HaveEqualStrides(TensorId a, TensorId b) const {
    const Indices first = StridesOf(graph_.pool(), graph_.tensor(a));
    const Indices second = StridesOf(graph_.pool(), graph_.tensor(b));
    for (size_t d = 0; d < first.size(); ++d) {
      if (first[d] != second[d] && IntegerOf(graph_.tensor(a).shape[d]) != 1) return false;
    }
    return true;
  }

  // The tensor that a stage copies whole, if it does.
  std::optional<TensorId> OriginalOf(TensorId tensor) const {
    const ComputeNode& stage = Compute(DefinitionOf(tensor));
    if (!LoadsWhole(graph_, stage.value, stage.kept)) return std::nullopt;
    return SourceOf(stage.value);
  }

  // The original may still be read while the two are equal.
  bool CanTakeOver(TensorId copy, TensorId original) {
    const Uses& uses = uses_[original];
    if (!uses.definition || uses.escapes || uses.is_taken_over) return false;
    const size_t copied = DefinitionOf(copy);
    const size_t last_use = LastUseOf(original);
    if (last_use > copied &&
        (uses_[copy].writes.empty() || AnyBetween(uses.writes, copied, last_use + 1) ||
         AnyBetween(MemoryOf(copy).writes, copied, last_use + 1))) {
      return false;
    }
    if (!uses.writes.empty()) return HaveEqualStrides(copy, original);
    // One that is not written begins a chain, unless it is itself a copy.
    const bool may_change_layout = !uses.is_passed && !OriginalOf(original);
    return !uses_[copy].writes.empty() && (may_change_layout || HaveEqualStrides(copy, original));
  }

  void FindChains() {
    absl::flat_hash_map<TensorId, size_t> ends;
    for (const GraphNode& node : graph_.nodes) {
      const ComputeNode* stage = AsViewStage(node);
      if (stage == nullptr || stage->target == graph_.sink) continue;
      const std::optional<TensorId> original = OriginalOf(stage->target);
      size_t chain = chains_.size();
      if (original && CanTakeOver(stage->target, *original)) {
        uses_[*original].is_taken_over = true;
        chain = ends.try_emplace(*original, chain).first->second;
        if (chain == chains_.size()) chains_.push_back({*original});
      } else if (!uses_[stage->target].writes.empty()) {
        chains_.emplace_back();
      } else {
        continue;
      }
      chains_[chain].push_back(stage->target);
      ends[stage->target] = chain;
      uses_[chains_[chain].front()].is_in_chain = uses_[stage->target].is_in_chain = true;
    }
  }

  std::vector<size_t> WritesOf(const Chain& chain) const {
    std::vector<size_t> writes;
    for (const TensorId tensor : chain) {
      writes.insert(writes.end(), uses_[tensor].writes.begin(), uses_[tensor].writes.end());
    }
    return writes;
  }

  // The value of one stage that stands for a copy and its write; null if there is none.
  Expr SelectFor(TensorId tensor) const {
    const size_t at = DefinitionOf(tensor);
    if (uses_[tensor].writes != std::vector{at + 1}) return {};
    const ComputeNode* copy = AsViewStage(graph_.nodes[at]);
    const ComputeNode* write = AsPlainWrite(graph_, graph_.nodes[at + 1]);
    if (copy == nullptr || write == nullptr || SourceOf(write->value) == tensor) return {};
    return ValueAfter(graph_, *write, copy->value);
  }

  // Costs are in elements.
  double CostOfPass(const Chain& chain) const {
    return LikelyProduct(graph_.tensor(chain.front()).shape) + kElementsPerLaunch;
  }

  double CostOfWrites(const Chain& chain) const {
    double cost = 0;
    for (const size_t write : WritesOf(chain)) {
      cost += LikelyProduct(Compute(write).kept) + kElementsPerLaunch;
    }
    return cost;
  }

  // Unless both ends are stored in any case, writing in place keeps the producers of the first from
  // fusing with the users of the last. With selects, each tensor that has other readers is stored.
  bool IsCheaperInPlace(const Chain& chain, bool ends_are_stored) const {
    if (WritesOf(chain).size() > kMaxSelects) return true;
    double passes = 1;
    for (const TensorId tensor : chain) {
      if (uses_[tensor].writes.empty()) continue;
      if (!SelectFor(tensor)) return true;
      passes += 1 / kSelectsPerPass;
      if (tensor != chain.back() && uses_[tensor].reads.size() > 1) ++passes;
    }
    return CostOfWrites(chain) < (ends_are_stored ? passes : passes - 2) * CostOfPass(chain);
  }

  // The node that writes the last tensor into the parameter of which the first is a copy, if the
  // parameter has not changed since then and the last tensor does not afterwards.
  std::optional<size_t> WriteBackOf(const Chain& chain) {
    const std::optional<TensorId> parameter = OriginalOf(chain.front());
    if (!parameter || !uses_[*parameter].is_parameter) return std::nullopt;
    const std::vector<size_t>& writes = MemoryOf(*parameter).writes;
    const auto next = std::ranges::upper_bound(writes, DefinitionOf(chain.front()));
    if (next == writes.end() || *next < WritesOf(chain).back()) return std::nullopt;
    const ComputeNode* back = AsPlainWrite(graph_, graph_.nodes[*next]);
    const bool is_back = back != nullptr && back->target == *parameter &&
                         LoadsWhole(graph_, back->value, back->kept) &&
                         SourceOf(back->value) == chain.back() &&
                         back->indices == AxesOf(back->kept);
    if (!is_back) return std::nullopt;
    // A callee may write into the last tensor, or into a view of it that another one returned.
    const Uses& last = uses_[chain.back()];
    const bool has_other_writes = MemoryOf(chain.back()).writes.size() > last.writes.size();
    return last.escapes && has_other_writes ? std::nullopt : std::optional(*next);
  }

  bool CanWriteEarly(const Chain& chain, size_t back) {
    const TensorId parameter = Compute(back).target;
    const Memory& memory = MemoryOf(parameter);
    const size_t before_first = WritesOf(chain).front() - 1;
    if (memory.lent_until > before_first || AnyBetween(memory.reads, before_first, back) ||
        AnyBetween(exits_, before_first, back) ||
        AnyBetween(memory.writes, back, LastUseOf(chain.back()) + 1)) {
      return false;
    }
    // A callee may count on the layout that a stage declares.
    const bool is_exact = graph_.function->exact_layouts || graph_.tensor(parameter).exact;
    return std::ranges::all_of(chain, [&](TensorId tensor) {
      return !uses_[tensor].escapes &&
             (!uses_[tensor].is_passed || (is_exact && HaveEqualStrides(tensor, parameter)));
    });
  }

  void MoveWritesDown(const Chain& chain, size_t back) {
    if (CostOfWrites(chain) >= CostOfPass(chain)) return;
    std::vector<ComputeNode> moved;
    for (const size_t n : WritesOf(chain)) {
      const ComputeNode* write = AsPlainWrite(graph_, graph_.nodes[n]);
      if (write == nullptr) return;
      const TensorId source = SourceOf(write->value);
      if (graph_.AliasSetOf(source) || uses_[source].is_in_chain) return;
      moved.push_back(*write);
      moved.back().target = Compute(back).target;
    }
    replaced_[back] = std::move(moved);
  }

  void Rename(const Chain& chain, TensorId name) {
    for (const TensorId tensor : chain) {
      names_[tensor] = name;
      if (tensor != chain.front()) replaced_[DefinitionOf(tensor)] = {};
    }
  }

  void Apply() {
    if (replaced_.empty()) return;
    ExprMap done;
    const auto rename_load = [&](Expr node, std::span<const Expr> operands) {
      if (node->op != Op::kLoad || names_[SourceOf(node)] == SourceOf(node)) return Expr();
      return Load(node->dtype, names_[SourceOf(node)], operands[0], operands.subspan(1));
    };
    const auto add = [&](GraphNode node) {
      if (auto* compute = std::get_if<ComputeNode>(&node)) {
        compute->target = names_[compute->target];
        compute->value = RewriteVarying(compute->value, done, rename_load);
      } else if (auto* call = std::get_if<Call>(&node)) {
        for (Operand& argument : call->arguments) {
          if (auto* tensor = std::get_if<TensorId>(&argument)) *tensor = names_[*tensor];
        }
      }
      graph_.nodes.push_back(std::move(node));
    };
    std::vector<GraphNode> nodes = std::exchange(graph_.nodes, {});
    for (size_t n = 0; n < nodes.size(); ++n) {
      if (const auto found = replaced_.find(n); found != replaced_.end()) {
        std::ranges::for_each(found->second, add);
      } else {
        add(std::move(nodes[n]));
      }
    }
    FindAliasSets(graph_);
    RemoveDeadNodes(graph_);
  }

  Graph& graph_;
  std::vector<Uses> uses_;
  std::vector<Memory> memories_;
  std::vector<size_t> exits_;  // the nodes at which a failure must find parameters unchanged
  std::vector<Chain> chains_;
  std::vector<TensorId> names_;
  absl::flat_hash_map<size_t, std::vector<ComputeNode>> replaced_;
};

}  // namespace

void ElideCopies(Graph& graph) {
  if (graph.alias_sets.empty()) return;
  CopyElider(graph).ElideIntoParameters();
  CopyElider(graph).ElideOrSelect();
}

}  // namespace kiln
