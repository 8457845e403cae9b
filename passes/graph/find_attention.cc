#include "passes/graph/find_attention.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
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
#include "passes/graph/dead_nodes.h"
#include "passes/graph/expand_attention.h"
#include "passes/graph/graph.h"
#include "passes/graph/product_form.h"

namespace kiln {
namespace {

// Between these few queries and those that fill tiles, a library's products win. With fewer keys a
// block would idle.
constexpr int64_t kMaxFoundQueries = 16;
constexpr int64_t kMinFoundKeys = 64;
// With larger heads the products outweigh the traffic of the scores, and a library's are faster.
constexpr int64_t kMaxTiledHead = 128;
// Of the stages between the two products. It keeps the pass linear.
constexpr int kMaxStagesBetween = 24;

// A stage, and how many pointwise stages lead to it from the nearest reduction of each kind.
struct Lineage {
  const ComputeNode* stage;
  size_t position;
  int from_softmax = kMaxStagesBetween;
  int from_product = kMaxStagesBetween;
};

// What the pass knows of the nodes before the one in hand.
struct EarlierNodes {
  absl::flat_hash_map<TensorId, Lineage> stages;
  absl::flat_hash_map<int, size_t> last_write;  // by alias set
  // The targets of the nodes that read each tensor, in the whole graph. -1 stands for any other
  // use.
  absl::flat_hash_map<TensorId, std::vector<TensorId>> readers;
};

bool IsPartOfSoftmax(Expr value, int part) {
  return value->op == Op::kReduce && ReducerOf(value) == Reducer::kSoftmax &&
         PartOf(value) == part && FloatOf(value[1]) == 1.0;
}

Expr MinusInfinity(Expr like) {
  return ConstantLike(like, -std::numeric_limits<double>::infinity());
}

// The part of `score` that its dot product has no share in, which holds any mask. Null if a mask
// may hide under other arithmetic.
Expr BiasOf(Expr score, Expr key_axis) {
  const Expr zero = score->pool->Float(DType::kFloat32, 0);
  ExprMap biases;
  const auto of = [&](Expr node) {
    return node->has_reduce ? biases.at(node) : Cast(DType::kFloat32, node);
  };
  for (const Expr node : PostOrder({&score, 1}, [](Expr e) { return !e->has_reduce; })) {
    Expr bias = zero;
    if (node->op == Op::kCast && IsFloat(node->dtype) && IsFloat(node[0]->dtype)) {
      bias = of(node[0]);
    } else if (node->op == Op::kAdd) {
      bias = of(node[0]) == zero ? of(node[1]) : of(node[0]) + of(node[1]);
    } else if (node->op == Op::kSub) {
      bias = of(node[0]) - of(node[1]);
    } else if (node->op == Op::kSelect && !node[0]->has_reduce) {
      bias = Select(node[0], of(node[1]), of(node[2]));
    } else if (node->op != Op::kDot && std::ranges::any_of(node->operands, [&](Expr operand) {
                 return DependsOn(operand->has_reduce ? of(operand) : operand, key_axis);
               })) {
      return {};
    }
    biases[node] = bias;
  }
  return biases.at(score);
}

// Matches one sum of weights times values.
class AttentionMatcher {
 public:
  AttentionMatcher(const Graph& graph, const Target& target, const EarlierNodes& earlier,
                   const ComputeNode& node)
      : graph_(graph),
        target_(target),
        earlier_(earlier),
        node_(node),
        pool_(graph.pool()),
        key_axis_(Axis(static_cast<int>(node.kept.size()), node.reduced[0])) {}

  // The nodes that replace it, or none.
  std::vector<ComputeNode> Run(Expr sum, Expr weights, Expr value) {
    weights = Inlined(weights, &Lineage::from_softmax);
    if (!MatchSoftmax(weights) || !MatchScore() || !IsOnlyUser()) return {};
    const bool has_few_queries = target_.is_gpu() && queries_ <= kMaxFoundQueries;
    if (!has_few_queries && !GainsByTiles(value)) return {};
    // Tensor cores round the probabilities before they are divided by their total.
    const Accuracy accuracy = rounds_ && !has_few_queries ? Accuracy::kCoarse : Accuracy::kRelaxed;
    const Indices reduced = {node_.reduced[0], depth_};
    const Expr bias = BiasOf(score_, key_axis_);
    const Expr probe =
        Attend(score_, value, pool_.Bool(true), AttendPart::kMean, Accuracy::kRelaxed);
    if (!SuitsAttentionTemplate(node_.kept, reduced, {&probe, 1}, target_) ||
        IntegerOf(node_.kept.back()) == 1) {
      return {};
    }

    const Expr mask = bias && DependsOn(bias, key_axis_) ? MaskOf(bias) : pool_.Bool(true);
    const auto part = [&](Expr of, AttendPart which) {
      return Attend(score_, of, mask, which, accuracy);
    };
    const Expr zero = ConstantLike(score_, 0);
    Expr result;
    if (rounds_ && has_few_queries) {
      // It has the shape of the result, so that it gets the same order of terms for each score.
      Indices indices = AxesOf(node_.kept);
      const TensorId statistics =
          AddStage(node_.kept, reduced,
                   Select(Equal(indices.back(), 0), part(zero, AttendPart::kMax),
                          part(zero, AttendPart::kTotal)));
      ExprMap done = {{element_, score_}};
      for (const Expr statistic : {max_, total_}) {
        indices.back() = pool_.Index(statistic == max_ ? 0 : 1);
        done[statistic] = Load(DType::kFloat32, statistics, pool_.Bool(true), indices);
      }
      if (is_empty_) done[is_empty_] = Equal(done.at(max_), MinusInfinity(zero));
      result = AttendLinearly(SubstituteVarying(weights, done), value, mask);
    } else {
      result = part(value, AttendPart::kMean);
      if (is_empty_)
        result = Select(Equal(part(value, AttendPart::kMax), MinusInfinity(zero)), zero, result);
    }
    ExprMap done = {{sum, result}};
    ComputeNode& replaced = made_.emplace_back(node_);
    replaced.value = SubstituteVarying(node_.value, done);
    replaced.reduced = reduced;
    return std::move(made_);
  }

 private:
  const Lineage* LineageOf(Expr load) const {
    if (load->op != Op::kLoad || !IsTrue(load[0])) return nullptr;
    const auto found = earlier_.stages.find(SourceOf(load));
    return found == earlier_.stages.end() ? nullptr : &found->second;
  }

  // `part` of the stage that `load` reads, there, with `along` for its reduced axis.
  Expr At(Expr load, Expr part, Expr along = {}) {
    const Lineage& lineage = *LineageOf(load);
    const ComputeNode& stage = *lineage.stage;
    absorbed_.insert(stage.target);
    first_position_ = std::min(first_position_, lineage.position);
    ExprMap axes;
    for (size_t d = 0; d < stage.indices.size(); ++d) {
      if (stage.indices[d]->op == Op::kAxis) axes[stage.indices[d]] = IndicesOf(load)[d];
    }
    if (along) axes[Axis(static_cast<int>(stage.kept.size()), stage.reduced[0])] = along;
    return SubstituteVarying(part, axes);
  }

  // With the pointwise stages inlined that lie within reach of such a reduction.
  Expr Inlined(Expr value, int Lineage::* distance) {
    for (int round = 0; round < kMaxStagesBetween; ++round) {
      ExprMap done;
      for (const Expr load : WorkOf({&value, 1}).loads) {
        const Lineage* lineage = LineageOf(load);
        if (lineage == nullptr || lineage->stage->value->has_reduce ||
            lineage->*distance >= kMaxStagesBetween || --inlines_left_ < 0) {
          continue;
        }
        done[load] = At(load, lineage->stage->value);
      }
      if (done.empty()) break;
      value = SubstituteVarying(value, done);
    }
    return value;
  }

  // The element at the key in hand, if `load` reads a reduction over the keys that `is_right`.
  Expr ElementReducedBy(Expr load, absl::FunctionRef<bool(Expr)> is_right) {
    const Lineage* lineage = LineageOf(load);
    if (lineage == nullptr || lineage->stage->reduced != node_.reduced ||
        DependsOn(load, key_axis_) || !is_right(lineage->stage->value)) {
      return {};
    }
    return At(load, lineage->stage->value[0], key_axis_);
  }

  // As ops/normalize.cc writes it, under casts, and with zeros for empty rows as PyTorch may add.
  bool MatchSoftmax(Expr weights) {
    for (;;) {
      if (!IsFloat(weights->dtype)) return false;
      if (weights->dtype != DType::kFloat32) {
        // A second type, which tensor cores could not round to, counts as none that they have.
        rounds_to_ = !rounds_ || rounds_to_ == weights->dtype ? weights->dtype : DType::kFloat32;
        rounds_ = true;
      }
      if (weights->op == Op::kSelect && !is_empty_ && FloatOf(weights[1]) == 0.0) {
        is_empty_ = weights[0];
        weights = weights[2];
      } else if (weights->op == Op::kCast) {
        weights = weights[0];
      } else {
        break;
      }
    }
    if (weights->op != Op::kMul || weights->dtype != DType::kFloat32) return false;
    const Expr scale = weights[1];
    if (scale->op != Op::kSelect || scale[0]->op != Op::kEqual || scale[2]->op != Op::kReciprocal)
      return false;
    max_ = scale[0][0];
    total_ = scale[2][0];
    const double infinity = std::numeric_limits<double>::infinity();
    element_ = ElementReducedBy(max_, [](Expr e) { return IsPartOfSoftmax(e, 0); });
    if (!element_ || FloatOf(scale[0][1]) != infinity ||
        !std::isnan(FloatOf(scale[1]).value_or(0)) ||
        weights[0] != SoftmaxTerm(element_, max_, weights[0]->accuracy) ||
        element_ != ElementReducedBy(total_, [](Expr e) { return IsPartOfSoftmax(e, 1); })) {
      return false;
    }
    if (!is_empty_) return true;
    Expr test = ElementReducedBy(
        is_empty_, [](Expr e) { return e->op == Op::kReduce && ReducerOf(e) == Reducer::kMin; });
    if (const Lineage* lineage = test ? LineageOf(test) : nullptr;
        lineage != nullptr && !lineage->stage->value->has_reduce) {
      test = At(test, lineage->stage->value);
    }
    return test == Equal(element_, MinusInfinity(element_));
  }

  // The score must hold one product of a query and a key.
  bool MatchScore() {
    score_ = Inlined(element_, &Lineage::from_product);
    std::vector<Expr> products = WorkOf({&score_, 1}).loads;
    std::erase_if(products, [&](Expr load) {
      const Lineage* lineage = LineageOf(load);
      return lineage == nullptr || lineage->from_product != 0 || !DependsOn(load, key_axis_);
    });
    if (products.size() != 1) return false;
    const ComputeNode& stage = *LineageOf(products[0])->stage;
    depth_ = stage.reduced[0];
    const Expr product =
        At(products[0], stage.value, Axis(static_cast<int>(node_.kept.size()) + 1, depth_));
    const Expr sum = SumOfProductsIn(product);
    if (!sum) return false;
    Expr query = sum[0][0];
    Expr key = sum[0][1];
    if (DependsOn(query, key_axis_)) std::swap(query, key);
    ExprMap dot = {{sum, Dot(query, key)}};
    ExprMap done = {{products[0], SubstituteVarying(product, dot)}};
    score_ = SubstituteVarying(score_, done);

    for (const Expr axis : AxesOf(node_.kept)) {
      if (DependsOn(score_, axis) && !DependsOn(key, axis))
        queries_ *= static_cast<double>(axis[0]->facts.max);
    }
    return std::ranges::none_of(WorkOf({&score_, 1}).loads, [&](Expr load) {
      const auto write = earlier_.last_write.find(graph_.AliasSetOf(SourceOf(load)).value_or(-1));
      return write != earlier_.last_write.end() && write->second > first_position_;
    });
  }

  // A CPU's tiles do not round, and a GPU's are fast only on tensor cores.
  bool GainsByTiles(Expr value) const {
    const auto is_head = [](Expr size) { return Likely(size) <= kMaxTiledHead; };
    if (node_.kept.size() < 2 || Likely(node_.kept.end()[-2]) <= kMostFewQueries ||
        !is_head(depth_) || !is_head(node_.kept.back())) {
      return false;
    }
    if (!target_.is_gpu()) return !rounds_;
    const Expr dot = ReductionsIn({&score_, 1})[0];
    const auto is_widened = [&](Expr x) { return x->op == Op::kCast && x[0]->dtype == rounds_to_; };
    const auto is_whole = [](Expr size) { return IntegerOf(size).value_or(1) % 8 == 0; };
    return target_.kind == DeviceKind::kCuda && target_.generation >= 80 && IsHalf(rounds_to_) &&
           is_widened(value) && is_widened(dot[0]) && is_widened(dot[1]) && is_whole(depth_) &&
           is_whole(node_.kept.back());
  }

  // If the scores or the probabilities must be stored anyway, nothing is gained.
  bool IsOnlyUser() const {
    return std::ranges::all_of(absorbed_, [&](TensorId tensor) {
      return std::ranges::all_of(earlier_.readers.at(tensor), [&](TensorId reader) {
        return reader == node_.target || absorbed_.contains(reader);
      });
    });
  }

  TensorId AddStage(const Indices& shape, const Indices& reduced, Expr value) {
    const TensorId id = graph_.AddTensor({.dtype = value->dtype, .shape = shape});
    made_.push_back({shape, reduced, id, AxesOf(shape), value});
    return id;
  }

  Expr MaskOf(Expr bias) {
    Indices shape = node_.kept;
    Indices indices = AxesOf(shape);
    for (size_t d = 0; d < shape.size(); ++d) {
      if (DependsOn(bias, indices[d])) continue;
      shape[d] = Min(shape[d], 1);
      indices[d] = pool_.Index(0);
    }
    const TensorId greatest = AddStage(shape, node_.reduced, Reduce(Reducer::kMax, State{bias}));
    return IsUnmasked(bias, Load(bias->dtype, greatest, pool_.Bool(true), indices));
  }

  const Graph& graph_;
  const Target& target_;
  const EarlierNodes& earlier_;
  const ComputeNode& node_;
  ExprPool& pool_;
  const Expr key_axis_;
  absl::flat_hash_set<TensorId> absorbed_;
  size_t first_position_ = std::numeric_limits<size_t>::max();
  int inlines_left_ = kMaxStagesBetween;
  double queries_ = 1;   // that share a key, at most
  bool rounds_ = false;  // the probabilities
  DType rounds_to_ = DType::kFloat32;
  Expr is_empty_;  // the loads of what the softmax knows of its row
  Expr max_;
  Expr total_;
  Expr element_;  // of the softmax
  Expr score_;    // the same, in terms of the dot product
  Expr depth_;
  std::vector<ComputeNode> made_;
};

Lineage LineageFrom(const EarlierNodes& earlier, const ComputeNode& stage, size_t position) {
  Lineage lineage = {&stage, position};
  if (stage.value->has_reduce) {
    if (IsPartOfSoftmax(stage.value, 0)) lineage.from_softmax = 0;
    if (stage.reduced.size() == 1 && SumOfProductsIn(stage.value)) lineage.from_product = 0;
    return lineage;
  }
  for (const Expr load : WorkOf({&stage.value, 1}).loads) {
    const auto found = earlier.stages.find(SourceOf(load));
    if (found == earlier.stages.end()) continue;
    lineage.from_softmax = std::min(lineage.from_softmax, found->second.from_softmax + 1);
    lineage.from_product = std::min(lineage.from_product, found->second.from_product + 1);
  }
  return lineage;
}

std::vector<ComputeNode> AttentionFor(const Graph& graph, const Target& target,
                                      const EarlierNodes& earlier, const ComputeNode& node) {
  const bool has_shape = node.reduced.size() == 1 && node.reduced[0]->facts.max >= kMinFoundKeys &&
                         node.kept.size() < kMaxRank;
  const Expr sum = has_shape ? SumOfProductsIn(node.value) : Expr();
  if (!sum || sum->dtype != DType::kFloat32) return {};
  std::vector<ComputeNode> made;
  for (size_t side = 0; side < 2 && made.empty(); ++side)
    made = AttentionMatcher(graph, target, earlier, node).Run(sum, sum[0][side], sum[0][1 - side]);
  return made;
}

}  // namespace

void FindAttention(Graph& graph, const Target& target) {
  const auto is_softmax = [](const GraphNode& node) {
    const auto* compute = std::get_if<ComputeNode>(&node);
    return compute != nullptr && IsPartOfSoftmax(compute->value, 0);
  };
  if (std::ranges::none_of(graph.nodes, is_softmax)) return;
  EarlierNodes earlier;
  for (const TensorId tensor : TensorsOf(graph.function->results))
    earlier.readers[tensor].push_back(-1);
  for (const GraphNode& node : graph.nodes) {
    const auto* compute = std::get_if<ComputeNode>(&node);
    for (const TensorId tensor : TensorsReadBy(node))
      earlier.readers[tensor].push_back(compute != nullptr ? compute->target : -1);
  }

  std::vector<GraphNode> nodes;
  for (size_t position = 0; position < graph.nodes.size(); ++position) {
    const GraphNode& node = graph.nodes[position];
    const auto* compute = std::get_if<ComputeNode>(&node);
    std::vector<ComputeNode> made;
    if (const auto* call = std::get_if<Call>(&node)) {
      for (const TensorId tensor : call->writes)
        earlier.last_write[graph.alias_sets.at(tensor)] = position;
    } else if (compute != nullptr && compute->overwrites) {
      earlier.last_write[graph.alias_sets.at(compute->target)] = position;
    } else if (compute != nullptr && !compute->value->has_check) {
      made = AttentionFor(graph, target, earlier, *compute);
      if (made.empty() && !graph.AliasSetOf(compute->target))
        earlier.stages.emplace(compute->target, LineageFrom(earlier, *compute, position));
    }
    if (made.empty()) nodes.push_back(node);
    nodes.insert(nodes.end(), made.begin(), made.end());
  }
  graph.nodes = std::move(nodes);
  RemoveDeadNodes(graph);
}

}  // namespace kiln
