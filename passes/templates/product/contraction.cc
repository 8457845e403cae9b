#include "passes/templates/product/contraction.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <optional>
#include <utility>
#include <vector>

#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"

namespace kiln::product {
namespace {

// The products that `element` adds up; none if it adds anything else.
std::vector<Expr> AddedProducts(Expr element) {
  // A sum that shares its parts would be exponentially long as a list.
  constexpr size_t kMaxProducts = 32;
  std::vector<Expr> products;
  for (std::vector<Expr> left = {element}; !left.empty();) {
    const Expr node = left.back();
    left.pop_back();
    if (node->op == Op::kAdd) {
      left.insert(left.end(), {node[1], node[0]});
    } else if (node->op == Op::kMul && node->accuracy != Accuracy::kExact &&
               products.size() < kMaxProducts) {
      products.push_back(node);
    } else {
      return {};
    }
  }
  return products;
}

// Orders the two factors of a product by how many results they have to themselves.
std::pair<int, int64_t> Breadth(const Kernel& kernel, Expr factor, Expr other, int64_t few_rows) {
  Expr count = kernel.pool->Index(1);
  for (const Expr axis : kernel.KeptAxes()) {
    if (DependsOn(factor, axis) && !DependsOn(other, axis)) count = count * axis[0];
  }
  if (count->facts.max <= few_rows) return {0, Likely(count)};
  return {IntegerOf(count) ? 2 : 1, Likely(count)};
}

std::vector<Expr> Side(const Contraction& product, Expr Pair::* side) {
  std::vector<Expr> values;
  for (const std::vector<Pair>& sum : product.sums) {
    for (const Pair& pair : sum) {
      if (std::ranges::count(values, pair.*side) == 0) values.push_back(pair.*side);
    }
  }
  return values;
}

// Whether the statistics are for the activations of a single row, and for nothing else.
bool ServeOnlyActivations(const Contraction& product) {
  std::vector<Expr> others = RootsOf(product.sequence.row_outputs);
  std::ranges::copy(product.Weights(), std::back_inserter(others));
  others = PostOrder(others);
  const auto is_used = [&](const Reduction& reduction) {
    return std::ranges::find_first_of(others, reduction.result) != others.end();
  };
  return product.rows.empty() && product.batch.empty() &&
         std::ranges::none_of(product.statistics.value().reductions, is_used);
}

}  // namespace

std::vector<Expr> Contraction::Activations() const { return Side(*this, &Pair::activation); }
std::vector<Expr> Contraction::Weights() const { return Side(*this, &Pair::weight); }

std::vector<Expr> Contraction::MainLoads(Expr along) const {
  std::vector<Expr> loads = WorkOf(Weights()).loads;
  std::erase_if(loads, [&](Expr load) {
    return (load[1]->axes & AxisBitsOf(columns)) == 0 ||
           StrideAlong(load[1], along) != along->pool->Index(1);
  });
  return loads;
}

std::optional<Contraction> ContractionOf(const Kernel& kernel, int64_t few_rows) {
  if (!kernel.reduces() || kernel.ordered || kernel.sums_columns()) {
    return std::nullopt;
  }
  const uint32_t kept = AxisBitsOf(kernel.KeptAxes());
  const auto is_of_all_results = [&](Expr e) { return (e->axes & kept) == 0; };
  for (const Expr reduction : ReductionsIn(kernel.Roots())) {
    if (reduction->op != Op::kReduce ||
        (!is_of_all_results(reduction) && AddedProducts(reduction[0]).empty()))
      return std::nullopt;
  }
  Contraction found = {.sequence = DistributeLoops(kernel, Rereading::kCostly)};
  std::vector<InnerLoop>& loops = found.sequence.loops;
  if (loops.size() == 2 && loops[0].outputs.empty() &&
      std::ranges::all_of(loops[0].Roots(), is_of_all_results)) {
    found.statistics = std::move(loops[0]);
    loops.erase(loops.begin());
  }
  if (loops.size() != 1) return std::nullopt;
  const InnerLoop& loop = loops[0];
  const auto sums_products = [](const Reduction& reduction) {
    return reduction.reducer == Reducer::kSum && IsFloat(reduction.element[0]->dtype) &&
           !AddedProducts(reduction.element[0]).empty();
  };
  if (!loop.outputs.empty() || loop.reductions.empty() ||
      !std::ranges::all_of(loop.reductions, sums_products))
    return std::nullopt;

  // The parts of a split sum differ in length, so they can share neither factor.
  uint32_t of_activations = kernel.length ? kernel.length->axes : 0;
  uint32_t of_weights = of_activations;
  for (const Reduction& reduction : loop.reductions) {
    if (reduction.element[0]->dtype != loop.reductions[0].element[0]->dtype) return std::nullopt;
    found.sums.emplace_back();
    for (const Expr product : AddedProducts(reduction.element[0])) {
      Pair factors = {product[0], product[1]};
      if (Breadth(kernel, product[0], product[1], few_rows) >
          Breadth(kernel, product[1], product[0], few_rows)) {
        std::swap(factors.activation, factors.weight);
      }
      of_activations |= factors.activation->axes;
      of_weights |= factors.weight->axes;
      found.sums.back().push_back(factors);
    }
  }
  for (const Expr axis : kernel.KeptAxes()) {
    if (axis->op != Op::kAxis) continue;
    if ((of_weights & axis->axes) == 0) {
      found.rows.push_back(axis);
    } else {
      ((of_activations & axis->axes) == 0 ? found.columns : found.batch).push_back(axis);
    }
  }
  if (found.statistics && !ServeOnlyActivations(found)) return std::nullopt;
  return found;
}

}  // namespace kiln::product
