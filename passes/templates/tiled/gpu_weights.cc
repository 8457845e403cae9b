#include "passes/templates/tiled/gpu_weights.h"

#include <cstddef>
#include <cstdint>
#include <numbers>
#include <span>
#include <tuple>
#include <vector>

#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/strides.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/tiled/form.h"
#include "passes/templates/tiled/gpu.h"
#include "passes/templates/tiled/gpu_coarse.h"
#include "passes/templates/tiled/gpu_multiply.h"
#include "passes/templates/tiled/gpu_operands.h"
#include "passes/templates/tiled/gpu_panel.h"
#include "passes/templates/tiled/gpu_steps.h"

namespace kiln::tiled {

BandWeigher::BandWeigher(LoopBuilder& builder, const Form& form, const Gpu& schedule,
                         const AxisBinding& in_batch, const ThreadPlace& place, Expr first_row)
    : builder_(builder),
      form_(form),
      schedule_(schedule),
      in_batch_(in_batch),
      place_(place),
      first_row_(first_row),
      is_coarse_(form.accuracy == Accuracy::kCoarse && form.dtype() == DType::kFloat32) {
  // The operands of dots make their own checks.
  ExprMap unchecked;
  for (const DotProduct& dot : form.dots) unchecked[dot.node] = dot.node;
  for (const WeightedSum& sum : form.sums)
    weights_.push_back(Unchecked(is_coarse_ ? Coarsened(sum.weight) : sum.weight, unchecked));
  if (is_coarse_ && form.has_softmax) std::tie(weights_[0], factor_) = WithoutFactor(weights_[0]);
}

Expr BandWeigher::Unchecked(Expr weight, ExprMap& done) {
  return RewriteVarying(weight, done, [&](Expr node, std::span<const Expr> operands) {
    if (node->op != Op::kCheckIndex || !DependsOn(node, form_.key) || !node[2]->uniform)
      return Expr();
    const Expr value = operands[1];
    const Expr in_range = And(LessEqual(0, value), Less(value, Cast(value->dtype, operands[2])));
    checks_.push_back({And(operands[0], Not(in_range)), value, operands[2]});
    return Select(in_range, Cast(DType::kIndex, value), builder_.pool().Index(0));
  });
}

std::vector<BadIndex> BandWeigher::NoBadIndices() const {
  ExprPool& pool = builder_.pool();
  return std::vector<BadIndex>(checks_.size(), {pool.Bool(false), pool.Integer(DType::kInt64, 0)});
}

void BandWeigher::Check(std::span<const BadIndex> bad) {
  for (size_t c = 0; c < checks_.size(); ++c)
    builder_.Evaluate(CheckIndex(bad[c].is_found, bad[c].value, checks_[c].extent));
}

AxisBinding BandWeigher::InRow(int band, int half) const {
  const Expr row = first_row_ + place_.Row(band, half);
  return in_batch_.With({form_.row}, {row}, Less(row, form_.rows));
}

void BandWeigher::LoadRows() {
  std::vector<Expr> roots = weights_;
  roots.push_back(form_.mask);
  for (const IndexCheck& check : checks_) roots.push_back(check.fails);
  const std::vector<Expr> nodes = PostOrder(roots, [](Expr e) { return e->op == Op::kDot; });
  for (int row = 0; row < 2 * schedule_.bands; ++row) {
    AxisBinding& binding = rows_.emplace_back(InRow(row / 2, row % 2));
    for (const Expr node : nodes) {
      if (node->op == Op::kLoad && !node->has_reduce && !DependsOn(node, form_.key))
        builder_.Evaluate(binding(node));
    }
  }
}

void BandWeigher::BindLoads(int band, const SharedPanel& panel,
                            std::vector<AxisBinding>& elements) {
  const auto bind = [&](int element, Expr vector, int lane) {
    elements[element].Bind(panel.value, ExtractLane(vector, lane));
    // Lanes of 16 bits are cheaper to widen than to take out of their word.
    if (IsHalf(vector->dtype)) {
      elements[element].Bind(Cast(DType::kFloat32, panel.value),
                             ExtractLane(Cast(DType::kFloat32, vector), lane));
    }
  };
  const bool by_row = panel.outer.role != Role::kNone;
  const bool has_squares = schedule_.dots != Unit::kThread || schedule_.sums != Unit::kThread;
  Expr vector;
  for (int half = 0; half < 2 && by_row && has_squares && IsHalf(panel.value->dtype); ++half) {
    for (int key = 0; key < schedule_.keys; key += kTensorTerms) {
      vector = panel.ReadSquares(builder_, Role::kKey, place_.FirstRow(band) + (int64_t{8} * half),
                                 (place_.square * 8) + key);
      for (int k = 0; k < 8; ++k) bind((key / 2) + (k / 2 * 4) + (2 * half) + (k % 2), vector, k);
    }
  }
  if (vector) return;
  for (int e = 0; e < std::ssize(elements); ++e) {
    const Expr row = by_row ? place_.Row(band, ThreadPlace::HalfOf(e)) : builder_.pool().Index(0);
    if (panel.inner.role != Role::kKey) {
      bind(e, panel.Read(builder_, in_batch_, place_.Column(e), row, 1), 0);
      continue;
    }
    if (e % (by_row ? 2 : 4) == 0)
      vector = panel.Read(builder_, in_batch_, row, place_.Column(e), 2);
    bind(e, vector, e % 2);
  }
}

std::vector<Fragment> BandWeigher::Weigh(int band, const KeyStep& step,
                                         std::span<const Fragment> dots,
                                         std::span<const SharedPanel> loads,
                                         std::span<BadIndex> bad) {
  const int size = schedule_.keys / 2;
  std::vector<AxisBinding> elements;
  std::vector<Expr> exist;
  for (int e = 0; e < size; ++e) {
    const Expr key = step.first_key + place_.Column(e);
    exist.push_back(Less(key, form_.keys));
    elements.push_back(
        rows_[(2 * band) + ThreadPlace::HalfOf(e)].With({form_.key}, {key}, exist[e]));
    for (size_t d = 0; d < dots.size(); ++d) elements[e].Bind(form_.dots[d].node, dots[d][e]);
  }
  const auto bind_loads = [&](SharedPanel::Filled filled) {
    for (const SharedPanel& panel : loads) {
      if (panel.filled == filled) BindLoads(band, panel, elements);
    }
  };
  bind_loads(SharedPanel::Filled::kEachStep);
  LoopBuilder::Values all;
  for (AxisBinding& element : elements) {
    for (const Expr weight : weights_) all.push_back(element(weight));
    for (size_t c = 0; c < checks_.size(); ++c) {
      const Expr fails = And(element.mask(), element(checks_[c].fails));
      bad[c] = {Or(bad[c].is_found, fails), Select(fails, element(checks_[c].value), bad[c].value)};
      builder_.Evaluate(bad[c].is_found);
      builder_.Evaluate(bad[c].value);
    }
  }
  // A loop of one turn or none is a branch that yields values.
  all = builder_.For(
      Cast(DType::kIndex, step.is_masked), all, 1, [&](Expr, LoopBuilder::Values kept) {
        bind_loads(SharedPanel::Filled::kWhereMasked);
        for (size_t w = 0; w < kept.size(); ++w) {
          const size_t e = w / weights_.size();
          kept[w] = Select(And(exist[e], elements[e](form_.mask)), kept[w], form_.Masked());
        }
        return kept;
      });
  std::vector<Fragment> weights(weights_.size());
  for (size_t w = 0; w < all.size(); ++w) weights[w % weights.size()].push_back(all[w]);
  return weights;
}

// The difference comes first, for it is exact where it matters, however large the scores are.
Expr BandWeigher::Term(Expr score, Expr max) const {
  if (!is_coarse_) return SoftmaxTerm(score, max, form_.accuracy);
  return Apply(Op::kApproxExp2,
               {(score - SoftmaxShift(max)) * ConstantLike(score, factor_ * std::numbers::log2e)});
}

void BandWeigher::UpdateSoftmax(Fragment& scores, std::span<RunningSoftmax, 2> rows,
                                Fragment& sums) {
  const auto own = [&](int half) {
    std::vector<Expr> values;
    for (int e = 0; e < std::ssize(scores); ++e) {
      if (ThreadPlace::HalfOf(e) == half) values.push_back(scores[e]);
    }
    return values;
  };
  std::vector<Expr> maxima;
  for (const int half : {0, 1})
    maxima.push_back(Max(FoldPairwise(Reducer::kMax, own(half)), rows[half].max));
  for (const int mask : {1, 2}) {
    for (Expr& max : maxima) builder_.Evaluate(max = Max(max, Shuffle(max, mask)));
  }
  for (int e = 0; e < std::ssize(scores); ++e)
    scores[e] = Term(scores[e], maxima[ThreadPlace::HalfOf(e)]);
  for (const int half : {0, 1}) {
    const Expr decay = Term(rows[half].max, maxima[half]);
    const Expr added = FoldPairwise(Reducer::kSum, own(half));
    rows[half] = {maxima[half],
                  Apply(Op::kFma, {rows[half].total, decay, added}, Accuracy::kRelaxed)};
    builder_.Evaluate(rows[half].total);
    for (int e = 0; e < std::ssize(sums); ++e) {
      if (ThreadPlace::HalfOf(e) == half) sums[e] = sums[e] * decay;
    }
  }
}

RunningSoftmax BandWeigher::Finished(const RunningSoftmax& row) {
  Expr total = row.total;
  for (const int mask : {1, 2}) builder_.Evaluate(total = total + Shuffle(total, mask));
  return {factor_ == 1 ? row.max : row.max * ConstantLike(row.max, factor_), total};
}

}  // namespace kiln::tiled
