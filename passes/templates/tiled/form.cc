#include "passes/templates/tiled/form.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ir/expr/attention.h"
#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/reducer.h"
#include "ir/expr/shape.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/kernel.h"
#include "passes/lower/binding.h"

namespace kiln::tiled {
namespace {

size_t AddSum(Form& form, Expr weight, Expr value) {
  for (size_t s = 0; s < form.sums.size(); ++s) {
    if (form.sums[s].weight == weight && form.sums[s].value == value) return s;
  }
  form.sums.push_back({weight, value});
  return form.sums.size() - 1;
}

bool AddAttention(const Kernel& kernel, Form& form, std::span<const Expr> reductions) {
  for (const Expr node : reductions) {
    if (node->op == Op::kDot) {
      const DotProduct& dot =
          form.dots.emplace_back(node, node[0], node[1], kernel.ReducedAxes()[DepthOf(node)],
                                 kernel.reduced[DepthOf(node)]);
      if (DependsOn(dot.query, form.key) || dot.query->has_reduce || dot.key->has_reduce)
        return false;
      continue;
    }
    if (node->op != Op::kAttend || node[1]->has_reduce || node[2]->has_reduce) return false;
    const bool has_softmax = node->payload != kLinearAttention;
    if (form.sums.empty()) {
      form.has_softmax = has_softmax;
      form.accuracy = node->accuracy;
      form.mask = node[2];
    }
    const size_t sum = AddSum(form, node[0], node[1]);
    if (has_softmax != form.has_softmax || node[2] != form.mask || (has_softmax && sum > 0))
      return false;
    form.reductions.emplace_back(node, has_softmax ? PartOf(node) : sum);
  }
  return true;
}

bool AddProducts(Form& form, std::span<const Expr> reductions) {
  for (const Expr node : reductions) {
    if (node->op != Op::kReduce || ReducerOf(node) != Reducer::kSum || !IsFloat(node->dtype))
      return false;
    const Expr term = node[0];
    if (term->op != Op::kMul || term->accuracy == Accuracy::kExact || term->has_reduce)
      return false;
    const bool swapped = DependsOn(term[0], form.channel);
    form.accuracy = term->accuracy;
    form.reductions.emplace_back(node, AddSum(form, term[swapped], term[!swapped]));
  }
  return true;
}

// Returns false if something depends on an axis that it may not.
bool DivideAxes(const Kernel& kernel, Form& form) {
  uint32_t of_keys = 0;
  uint32_t of_weights = form.mask->axes;
  for (const DotProduct& dot : form.dots) of_keys |= dot.key->axes;
  for (const WeightedSum& sum : form.sums) {
    of_keys |= sum.value->axes;
    of_weights |= sum.weight->axes;
    if (sum.weight->dtype != form.dtype()) return false;
  }
  if ((of_weights & form.channel->axes) != 0) return false;

  form.batch = AxesOf(std::span(kernel.kept).first(kernel.kept.size() - 1));
  std::erase_if(form.batch, [](Expr axis) { return axis->op != Op::kAxis; });
  for (const Expr axis : form.batch) {
    if ((of_keys & axis->axes) != 0 || Likely(axis[0]) < Likely(form.rows)) continue;
    form.row = axis;
    form.rows = axis[0];
  }
  std::erase(form.batch, form.row);
  form.batches = Product(*kernel.pool, ExtentsOf(form.batch));
  return true;
}

}  // namespace

Expr Form::Masked() const {
  return ConstantLike(sums[0].weight, has_softmax ? -std::numeric_limits<double>::infinity() : 0);
}

void Form::BindResults(std::span<const Expr> results, AxisBinding& binding) const {
  for (const auto& [node, place] : reductions) binding.Bind(node, results[place]);
}

std::optional<Form> FormOf(const Kernel& kernel) {
  if (!kernel.reduces() || kernel.kept.empty() || kernel.length || kernel.ordered ||
      kernel.sums_columns() || kernel.scatters() ||
      !std::ranges::all_of(kernel.outputs, &Output::per_row)) {
    return std::nullopt;
  }
  ExprPool& pool = *kernel.pool;
  const std::vector<Expr> roots = kernel.Roots();
  const bool attends = Attends(roots);
  if (!attends && kernel.reduced.size() != 1) return std::nullopt;
  Form form = {.attends = attends,
               .mask = pool.Bool(true),
               .row = pool.Index(0),
               .channel = kernel.KeptAxes().back(),
               .key = kernel.ReducedAxes()[0],
               .rows = pool.Index(1),
               .channels = kernel.kept.back(),
               .keys = kernel.reduced[0]};
  const std::vector<Expr> reductions = ReductionsIn(roots);
  const bool fits =
      attends ? AddAttention(kernel, form, reductions) : AddProducts(form, reductions);
  if (!fits || form.sums.empty() || !DivideAxes(kernel, form)) return std::nullopt;
  return form;
}

}  // namespace kiln::tiled
