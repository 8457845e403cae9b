#include "passes/host/product_steps.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>

#include "ir/expr/build.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/few_rows.h"
#include "passes/analysis/strides.h"
#include "passes/graph/product_form.h"
#include "passes/graph/products.h"

namespace kiln {
namespace {

// Whether a call has few rows, which a CPU's generated kernel multiplies faster than its library.
Expr HasFewRowsNow(const Group& product, Expr sum) {
  ExprPool& pool = *sum->pool;
  std::array counts = {pool.Index(1), pool.Index(1)};
  for (const Expr axis : AxesOf(product.kept)) {
    const bool in_left = DependsOn(sum[0][0], axis);
    Expr& count = counts[in_left ? 0 : 1];
    if (in_left != DependsOn(sum[0][1], axis)) count = count * axis[0];
  }
  const double outputs = static_cast<double>(std::max(Likely(counts[0]), Likely(counts[1])));
  if (!SuitsFewRowsOnCpu(outputs, LikelyProduct(product.reduced))) return pool.Bool(false);
  return LessEqual(Min(counts[0], counts[1]), kFewRows);
}

}  // namespace

Steps ProductSteps(const Graph& graph, const Group& product, const Target& target,
                   Steps generated) {
  ExprPool& pool = graph.pool();
  const Member& member = product.members[0];
  const Expr sum = SumOfProductsIn(member.value);
  if (!sum || generated.empty()) return generated;
  const Expr left = Uncast(sum[0][0]);
  const Expr result = Load(member.value->dtype, member.target, pool.Bool(true), member.indices);

  Call call = {.callee = std::string(kProductCallee)};
  for (const int64_t number :
       {static_cast<int64_t>(left->dtype), static_cast<int64_t>(result->dtype),
        int64_t{sum[0]->accuracy == Accuracy::kCoarse}, int64_t{sum->accuracy == Accuracy::kCoarse},
        std::ssize(product.kept)}) {
    call.arguments.emplace_back(pool.Index(number));
  }
  const Indices axes = product.Axes();
  Expr skips = target.is_gpu() ? pool.Bool(false) : HasFewRowsNow(product, sum);
  std::vector<Indices> columns = {product.kept};
  columns[0].insert(columns[0].end(), product.reduced.begin(), product.reduced.end());
  for (const Expr load : {left, Uncast(sum[0][1]), result, BiasIn(member.value, sum)}) {
    if (!load) {
      call.arguments.insert(call.arguments.end(), 2, pool.Index(0));
      columns.emplace_back(axes.size(), pool.Index(0));
      continue;
    }
    const bool as_declared = graph.function->exact_layouts || graph.tensor(SourceOf(load)).exact ||
                             !graph.external.contains(SourceOf(load));
    const std::optional<StridedAccess> access = AccessOf(graph, load, axes, as_declared);
    if (!access) return generated;
    call.arguments.emplace_back(AddressOf(pool, access->tensor));
    call.arguments.emplace_back(access->offset);
    columns.push_back(access->strides);
    // The generated kernel is fast only with the strides that it expects.
    const Indices expected = AccessOf(graph, load, axes, true).value_or(*access).strides;
    for (size_t d = 0; d < axes.size(); ++d) {
      skips = And(skips, Equal(access->strides[d], expected[d]));
    }
  }
  // A library declines a product with no terms.
  columns[0].back() = Select(skips, pool.Index(0), columns[0].back());
  for (size_t d = 0; d < axes.size(); ++d) {
    for (const Indices& column : columns) call.arguments.emplace_back(column[d]);
  }
  const Expr served = pool.NewSymbol(DType::kBool, {"served"});
  call.results.emplace_back(served);
  return {std::move(call), Choose{{{served, {}}, {pool.Bool(true), std::move(generated)}}}};
}

}  // namespace kiln
