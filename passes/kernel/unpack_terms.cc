#include "passes/kernel/unpack_terms.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/arrange_axes.h"

namespace kiln {
namespace {

// Eight codes of 4 bits fill a word.
constexpr int64_t kMostCodes = 8;

bool OnlySums(const Kernel& kernel) {
  const auto is_plain_sum = [](Expr node) {
    return node->op == Op::kReduce && ReducerOf(node) == Reducer::kSum;
  };
  return !kernel.ordered && std::ranges::all_of(kernel.outputs, &Output::per_row) &&
         std::ranges::all_of(ReductionsIn(kernel.Roots()), is_plain_sum);
}

// Whether integers that lie one after another along a reduced axis stay the same along `axis`.
bool ChoosesCodes(const Kernel& kernel, Expr axis) {
  if (axis->op != Op::kAxis || IntegerOf(axis[0]).value_or(INT64_MAX) > kMostCodes) return false;
  return std::ranges::any_of(WorkOf(kernel.Roots()).loads, [&](Expr load) {
    const auto is_dense = [&](Expr other) {
      return StrideAlong(load[1], other) == kernel.pool->Index(1);
    };
    return IsInteger(load->dtype) && ByteSize(load->dtype) <= 4 && !DependsOn(load[1], axis) &&
           std::ranges::any_of(kernel.ReducedAxes(), is_dense);
  });
}

}  // namespace

void UnpackTerms(Kernel& kernel) {
  if (kernel.reduced.size() < 2 || !OnlySums(kernel)) return;
  const Indices axes = kernel.ReducedAxes();
  const auto found =
      std::ranges::find_if(axes, [&](Expr axis) { return ChoosesCodes(kernel, axis); });
  if (found == axes.end()) return;
  const Expr axis = *found;
  const int64_t codes = axis[0]->payload;
  if (codes == 0) return;
  ExprMap done;
  RewriteOutputs(kernel, [&](Expr root) {
    return Rewrite(root, done, [&](Expr node, std::span<const Expr> operands) {
      if (node->op != Op::kReduce) return Expr();
      Expr terms;
      for (int64_t code = 0; code < codes; ++code) {
        ExprMap at_code = {{axis, kernel.pool->Index(code)}};
        const Expr term = Substitute(operands[0], at_code);
        terms = terms ? Apply(Op::kAdd, {terms, term}, Accuracy::kRelaxed) : term;
      }
      return Rebuild(node, {&terms, 1});
    });
  });
  kernel.reduced[found - axes.begin()] = kernel.pool->Index(1);
  ArrangeAxes(kernel);
}

}  // namespace kiln
