#include "passes/graph/expand_attention.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <variant>
#include <vector>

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

namespace kiln {
namespace {

// A query and its result must fit the registers of a warp.
constexpr int64_t kMaxHeadSize = 512;
// The template writes the score out for each of several queries and keys.
constexpr int kMaxAttentionNodes = 400;
// Fewer rows leave most of a CPU's lanes idle, and their scores are small enough to store.
constexpr int64_t kLeastCpuRows = 10;
// Each sum of a kernel takes registers and shared memory. A softmax has three parts.
constexpr size_t kMaxAttends = 3;

bool IsHeadSize(Expr extent) {
  const int64_t size = IntegerOf(extent).value_or(0);
  return size > 0 && size <= kMaxHeadSize;
}

Expr SumOfTerms(Expr a, Expr b) {
  return Reduce(Reducer::kSum, State{Apply(Op::kMul, {a, b}, Accuracy::kRelaxed)});
}

class AttentionExpander {
 public:
  AttentionExpander(Function& function, std::vector<Statement>& body)
      : function_(function), pool_(*function.pool), body_(body) {}

  void Expand(Stage& stage) {
    const Attention attention = AttentionIn({&stage.value, 1});
    const Expr keys = stage.reduced[0];
    Expr score = Select(attention.mask, attention.score, attention.Masked());
    const Indices shape = function_.tensors[stage.result].shape;
    const auto axis = [&](int place, Expr extent) {
      return Axis(static_cast<int>(shape.size()) + place, extent);
    };
    // The positions that `value` tells apart, with the keys last.
    const auto places_of = [&](Expr value) {
      Indices places = shape;
      for (size_t d = 0; d < places.size(); ++d) {
        // In an empty domain, nothing may be loaded.
        if ((value->axes >> d & 1) == 0) places[d] = Min(places[d], 1);
      }
      places.push_back(keys);
      used_axes_ = value->axes | uint32_t{1} << shape.size();
      return places;
    };

    // The stage of the scores can hold one sum. Several get a stage each.
    ExprMap dots;
    Expr depth;
    for (const Expr dot : attention.dots) {
      depth = stage.reduced[DepthOf(dot)];
      ExprMap renamed = {{axis(DepthOf(dot), depth), axis(1, depth)}};
      const Expr sum = SubstituteVarying(SumOfTerms(dot[0], dot[1]), renamed);
      dots[dot] = attention.dots.size() == 1 ? sum : Stored(sum, places_of(sum), depth);
    }
    score = SubstituteVarying(score, dots);

    const Indices places = places_of(score);
    const Indices rows(places.begin(), places.end() - 1);
    const Expr scores = Stored(score, places, depth);
    const Expr max = Stored(Reduce(Reducer::kMax, State{scores}), rows, keys);
    const Expr weights = Stored(SoftmaxTerm(scores, max, attention.accuracy), places, {});
    const Expr total = Stored(Reduce(Reducer::kSum, State{weights}), rows, keys);
    ExprMap done;
    stage.value = RewriteVarying(stage.value, done, [&](Expr node, std::span<const Expr>) {
      if (node->op != Op::kAttend) return Expr();
      if (attention.is_linear) return SumOfTerms(scores, attention.value);
      return std::array{SumOfTerms(weights, attention.value) / total, max, total}[PartOf(node)];
    });
    stage.reduced.resize(stage.value->has_reduce ? 1 : 0);
  }

 private:
  // Makes a stage of `value`, and loads from it.
  Expr Stored(Expr value, const Indices& shape, Expr reduced) {
    const auto id = static_cast<TensorId>(function_.tensors.size());
    function_.tensors.push_back({.dtype = value->dtype, .shape = shape});
    body_.emplace_back(Stage{id, value->has_reduce ? Indices{reduced} : Indices(), value});
    Indices indices = AxesOf(shape);
    for (size_t d = 0; d < shape.size(); ++d) {
      if ((used_axes_ >> d & 1) == 0) indices[d] = pool_.Index(0);
    }
    return Load(value->dtype, id, pool_.Bool(true), indices);
  }

  Function& function_;
  ExprPool& pool_;
  std::vector<Statement>& body_;
  uint32_t used_axes_ = 0;
};

// For the template in passes/templates/tiled/.
bool SuitsTiles(const Indices& kept, const Indices& reduced, std::span<const Expr> values) {
  if (kept.size() < 2 || reduced[0]->facts.max <= 1 || WorkOf(values).nodes > kMaxAttentionNodes)
    return false;
  const Indices axes = AxesOf(kept);
  const Expr row = axes[kept.size() - 2];
  const Expr key = Axis(static_cast<int>(kept.size()), reduced[0]);
  const Attention attention = AttentionIn(values);
  const auto is_product = [&](Expr dot) {
    return dot->dtype == attention.score->dtype && !DependsOn(dot[0], key) &&
           !DependsOn(dot[1], row);
  };
  const auto is_sum = [&](Expr attend) {
    return !DependsOn(attend[0], axes.back()) && !DependsOn(attend[1], row) &&
           !DependsOn(attend[2], axes.back());
  };
  return attention.attends.size() <= kMaxAttends &&
         std::ranges::all_of(attention.dots, is_product) &&
         std::ranges::all_of(attention.attends, is_sum);
}

// A CPU's lanes run along the rows. A symbolic length that the keys share is a prompt's, which may
// be long in a later call.
bool FillsCpuLanes(Expr rows, Expr keys) {
  return Likely(rows) >= kLeastCpuRows || (!IntegerOf(rows) && rows == keys);
}

}  // namespace

bool SuitsFewQueries(const Indices& kept, const Indices& reduced, std::span<const Expr> values) {
  if (values.size() != 1 || reduced.size() != 2 || kept.empty() || !IsHeadSize(kept.back()) ||
      !IsHeadSize(reduced[1]) || reduced[0]->facts.max <= 1 || values[0]->has_check ||
      WorkOf(values).nodes > kMaxAttentionNodes) {
    return false;
  }
  const Attention attention = AttentionIn(values);
  const Expr channel = AxesOf(kept).back();
  const Expr key = Axis(static_cast<int>(kept.size()), reduced[0]);
  return attention.dots.size() <= 1 && attention.score->dtype == DType::kFloat32 &&
         !DependsOn(attention.score, channel) && !DependsOn(attention.mask, channel) &&
         (!attention.dot ||
          (attention.dot->dtype == DType::kFloat32 && !DependsOn(attention.dot[0], key)));
}

bool SuitsAttentionTemplate(const Indices& kept, const Indices& reduced,
                            std::span<const Expr> values, const Target& target) {
  if (target.is_gpu())
    return SuitsFewQueries(kept, reduced, values) || SuitsTiles(kept, reduced, values);
  return SuitsTiles(kept, reduced, values) && FillsCpuLanes(kept.end()[-2], reduced[0]);
}

void ExpandAttention(Function& function, const Target& target) {
  std::vector<Statement> body;
  body.reserve(function.body.size());
  for (Statement& statement : function.body) {
    auto* stage = std::get_if<Stage>(&statement);
    if (stage != nullptr && Attends({&stage->value, 1}) &&
        !SuitsAttentionTemplate(function.tensors[stage->result].shape, stage->reduced,
                                {&stage->value, 1}, target)) {
      AttentionExpander(function, body).Expand(*stage);
    }
    body.push_back(std::move(statement));
  }
  function.body = std::move(body);
}

}  // namespace kiln
