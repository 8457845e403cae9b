#include "passes/graph/tile_attention.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <span>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/expr/attention.h"
#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/reducer.h"
#include "ir/expr/shape.h"
#include "ir/expr/traverse.h"
#include "ir/lowered/target.h"
#include "ir/module/module.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/graph/graph.h"

namespace kiln {
namespace {

// Up to here the time goes into reading keys and values.
constexpr int64_t kMostRowsWithoutTiles = 16;
// A GPU's tiles divide this.
constexpr int64_t kSummarySide = 128;
// With keys for so few of those there is little to skip, and the tables cost a launch.
constexpr int64_t kMostSidesWithoutSummary = 2;
// Of the rows of a copy, in elements, so that each starts a whole vector.
constexpr int64_t kCopiedRowStep = 8;
constexpr int64_t kVectorBytes = 16;
// A GPU fetches unaligned rows slowly, but only a tensor that is read this often repays a copy.
constexpr double kMinReadsOfUnaligned = 4;
// A smaller tensor stays in the nearest cache, in any layout.
constexpr double kMinRepackedElements = 1 << 16;

std::vector<Expr> ConjunctsOf(Expr mask) {
  const auto is_conjunct = [](Expr node) { return node->op != Op::kAnd; };
  if (is_conjunct(mask)) return {mask};
  std::vector<Expr> conjuncts;
  for (const Expr node : PostOrder({&mask, 1}, is_conjunct)) {
    for (const Expr operand : node->operands) {
      if (is_conjunct(operand)) conjuncts.push_back(operand);
    }
  }
  return conjuncts;
}

// Makes a reduction give each of its results once. Returns whether its shape changed.
bool DropRepeatingAxes(Graph& graph, ComputeNode& compute) {
  if (compute.value->op != Op::kReduce || compute.target == graph.sink ||
      graph.AliasSetOf(compute.target)) {
    return false;
  }
  Indices shape = compute.kept;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d]->facts.min > 0 && !DependsOn(compute.value, compute.indices[d]))
      shape[d] = graph.pool().Index(1);
  }
  if (shape == compute.kept) return false;
  compute.kept = shape;
  compute.indices = AxesOf(shape);
  graph.function->tensors[compute.target] = {.dtype = compute.value->dtype, .shape = shape};
  return true;
}

void ReadNarrowed(const Graph& graph, const absl::flat_hash_set<TensorId>& narrowed,
                  ComputeNode& compute) {
  ExprMap done;
  compute.value = RewriteVarying(compute.value, done, [&](Expr node, std::span<const Expr> given) {
    if (node->op != Op::kLoad || !narrowed.contains(SourceOf(node))) return Expr();
    Indices operands(given.begin(), given.end());
    const Indices& shape = graph.tensor(SourceOf(node)).shape;
    for (size_t d = 0; d < shape.size(); ++d) {
      // An index that makes a check keeps making it.
      Expr& index = operands[d + 1];
      if (IntegerOf(shape[d]) == 1)
        index = index->has_check ? Min(index, 0) : IntegerLike(index, 0);
    }
    return Rebuild(node, operands);
  });
}

class AttentionTiler {
 public:
  AttentionTiler(Graph& graph, const Target& target)
      : graph_(graph), pool_(graph.pool()), on_gpu_(target.is_gpu()) {}

  void Run() {
    for (GraphNode& node : graph_.nodes) {
      auto* compute = std::get_if<ComputeNode>(&node);
      const auto* call = std::get_if<Call>(&node);
      if (compute != nullptr && AttendsInTiles(*compute)) {
        const size_t rank = compute->kept.size();
        row_ = AxesOf(compute->kept)[rank - 2];
        key_ = Axis(static_cast<int>(rank), compute->reduced[0]);
        RepackBiases(*compute);
        // A CPU's template looks through the mask itself, a tile at a time.
        if (on_gpu_) SummariseMask(*compute);
      }
      if ((compute != nullptr && compute->overwrites) ||
          (call != nullptr && !call->writes.empty())) {
        copies_.clear();
        summaries_.clear();
      }
      nodes_.push_back(std::move(node));
    }
    graph_.nodes = std::move(nodes_);
  }

 private:
  bool VariesInTile(Expr node) const { return DependsOn(node, row_) || DependsOn(node, key_); }

  TensorId AddStage(const Indices& shape, const Indices& reduced, Expr value) {
    const TensorId id = graph_.AddTensor({.dtype = value->dtype, .shape = shape});
    nodes_.emplace_back(ComputeNode{shape, reduced, id, AxesOf(shape), value});
    return id;
  }

  void RepackBiases(ComputeNode& compute) {
    ExprMap done;
    compute.value =
        RewriteVarying(compute.value, done, [&](Expr node, std::span<const Expr> operands) {
          const bool is_bias =
              node->op == Op::kLoad && DependsOn(node, row_) && DependsOn(node, key_);
          return is_bias ? Repacked(compute, node, operands) : Expr();
        });
  }

  bool GainsByAligning(const ComputeNode& compute, Expr load, const Indices& strides) const {
    Indices shared = AxesOf(std::span(compute.kept).first(compute.kept.size() - 1));
    std::erase_if(shared,
                  [&](Expr axis) { return axis->op != Op::kAxis || DependsOn(load, axis); });
    if (!on_gpu_ || LikelyProduct(ExtentsOf(shared)) < kMinReadsOfUnaligned) return false;
    bool is_aligned = true;
    for (size_t d = 0; d < strides.size(); ++d) {
      const Expr index = load[d + 1];
      if (IntegerOf(graph_.tensor(SourceOf(load)).shape[d]) == 1) continue;
      // The copy of a broadcast tensor would be larger than it is.
      if (Likely(strides[d]) == 0 || (VariesInTile(index) && index != row_ && index != key_))
        return false;
      if (VariesInTile(index) && IntegerOf(strides[d]) != 1)
        is_aligned &= strides[d]->facts.MultipleOf(kVectorBytes / ByteSize(load->dtype));
    }
    return !is_aligned;
  }

  Expr Repacked(const ComputeNode& compute, Expr load, std::span<const Expr> operands) {
    const Tensor source = graph_.tensor(SourceOf(load));
    const std::span<const Expr> indices = operands.subspan(1);
    const Indices strides = StridesOf(pool_, source);
    for (size_t d = 0; d < indices.size(); ++d) {
      if (VariesInTile(indices[d]) && std::abs(Likely(strides[d])) <= 1 &&
          !GainsByAligning(compute, load, strides)) {
        return {};
      }
    }
    if (LikelyProduct(source.shape) < kMinRepackedElements) return {};
    std::vector<size_t> order(indices.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](size_t d) { return std::pair(VariesInTile(indices[d]), d); });
    Indices shape;
    Indices in_copy;
    Indices in_source(indices.size());
    for (const size_t d : order) {
      in_source[d] = Axis(static_cast<int>(shape.size()), source.shape[d]);
      shape.push_back(source.shape[d]);
      in_copy.push_back(indices[d]);
    }
    const Expr element = Load(load->dtype, SourceOf(load), pool_.Bool(true), in_source);
    const auto [copy, is_new] = copies_.try_emplace(element);
    if (is_new) {
      copy->second = AddStage(shape, {}, element);
      const int64_t step = std::max(kCopiedRowStep, kVectorBytes / ByteSize(load->dtype));
      shape.back() = CeilDiv(shape.back(), step) * step;
      graph_.function->tensors[copy->second].strides = RowMajorStrides(pool_, shape);
    }
    return Load(load->dtype, copy->second, operands[0], in_copy);
  }

  // The templates can bound any other conjunct over a tile themselves.
  bool NeedsSummary(Expr conjunct) const {
    return std::ranges::any_of(WorkOf({&conjunct, 1}).loads,
                               [&](Expr load) { return VariesInTile(load); });
  }

  void SummariseMask(ComputeNode& compute) {
    if (Likely(compute.reduced[0]) <= kMostSidesWithoutSummary * kSummarySide ||
        compute.kept.size() == kMaxRank)
      return;
    const Attention attention = AttentionIn({&compute.value, 1});
    Expr plain = pool_.Bool(true);
    Expr loaded = pool_.Bool(true);
    for (const Expr conjunct : ConjunctsOf(attention.mask)) {
      Expr& part = NeedsSummary(conjunct) ? loaded : plain;
      part = And(part, conjunct);
    }
    if (IsTrue(loaded)) return;

    // The tables have the kept axes and then the keys. In an empty domain nothing may be loaded.
    Indices axes = AxesOf(compute.kept);
    Indices shape = compute.kept;
    axes.push_back(key_);
    shape.push_back(compute.reduced[0]);
    const int rank = static_cast<int>(shape.size());
    Indices indices = axes;
    Indices reduced;
    ExprMap in_tile;
    for (int d = 0; d < rank; ++d) {
      const Expr extent = shape[d];
      if (!DependsOn(loaded, axes[d])) {
        shape[d] = Min(extent, 1);
        indices[d] = pool_.Index(0);
      } else if (axes[d] == row_ || axes[d] == key_) {
        shape[d] = CeilDiv(extent, kSummarySide);
        indices[d] = FloorDiv(axes[d], kSummarySide);
        const Expr within =
            Axis(rank + static_cast<int>(reduced.size()), pool_.Index(kSummarySide));
        reduced.push_back(pool_.Index(kSummarySide));
        in_tile[axes[d]] = Min((Axis(d, shape[d]) * kSummarySide) + within, extent - 1);
      }
    }
    const Expr element = SubstituteVarying(loaded, in_tile);
    const auto table = [&](Reducer reducer) {
      const Expr value = Reduce(reducer, State{element});
      const auto [made, is_new] = summaries_.try_emplace(std::tuple(shape, value));
      if (is_new) made->second = AddStage(shape, reduced, value);
      return Load(DType::kBool, made->second, pool_.Bool(true), indices);
    };
    const Expr any = table(Reducer::kMax);
    const Expr mask = And(plain, And(any, Or(table(Reducer::kMin), loaded)));
    ExprMap done;
    for (const Expr attend : attention.attends)
      done[attend] = Rebuild(attend, Indices{attend[0], attend[1], mask});
    compute.value = SubstituteVarying(compute.value, done);
  }

  Graph& graph_;
  ExprPool& pool_;
  const bool on_gpu_;
  std::vector<GraphNode> nodes_;
  Expr row_;  // these two of the node in hand
  Expr key_;
  // Layers share these, until something is written.
  absl::flat_hash_map<Expr, TensorId> copies_;
  absl::flat_hash_map<std::tuple<Indices, Expr>, TensorId> summaries_;
};

}  // namespace

bool AttendsInTiles(const ComputeNode& compute) {
  const size_t rank = compute.kept.size();
  if (rank < 2 || Likely(compute.kept[rank - 2]) <= kMostRowsWithoutTiles ||
      !Attends({&compute.value, 1})) {
    return false;
  }
  const Attention attention = AttentionIn({&compute.value, 1});
  const Expr row = AxesOf(compute.kept)[rank - 2];
  return !DependsOn(attention.value, row) &&
         std::ranges::none_of(attention.dots, [&](Expr dot) { return DependsOn(dot[1], row); });
}

void TileAttention(Graph& graph, const Target& target) {
  const auto is_tiled = [](const GraphNode& node) {
    const auto* compute = std::get_if<ComputeNode>(&node);
    return compute != nullptr && AttendsInTiles(*compute);
  };
  if (std::ranges::none_of(graph.nodes, is_tiled)) return;
  absl::flat_hash_set<TensorId> read_elsewhere;
  for (const TensorId tensor : TensorsOf(graph.function->results)) read_elsewhere.insert(tensor);
  for (const GraphNode& node : graph.nodes) {
    if (is_tiled(node)) continue;
    for (const TensorId tensor : TensorsReadBy(node)) read_elsewhere.insert(tensor);
  }
  absl::flat_hash_set<TensorId> narrowed;
  for (GraphNode& node : graph.nodes) {
    auto* compute = std::get_if<ComputeNode>(&node);
    if (is_tiled(node)) {
      ReadNarrowed(graph, narrowed, *compute);
    } else if (compute != nullptr && !read_elsewhere.contains(compute->target) &&
               DropRepeatingAxes(graph, *compute)) {
      narrowed.insert(compute->target);
    }
  }
  AttentionTiler(graph, target).Run();
}

}  // namespace kiln
