#include "passes/templates/product/cpu_form.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "passes/analysis/estimate.h"
#include "passes/analysis/few_rows.h"
#include "passes/analysis/strides.h"

namespace kiln::product {

std::vector<Expr> CpuForm::Streams(const std::vector<Pair>& sum) const {
  std::vector<Expr> weights;
  for (const Pair& factors : sum) weights.push_back(factors.weight);
  std::vector<Expr> loads = WorkOf(weights).loads;
  std::erase_if(loads, [&](Expr load) {
    return StrideAlong(load[1], lanes) != load->pool->Index(1) || !DependsOn(load[1], across);
  });
  return loads;
}

std::optional<CpuForm> CpuFormOf(const Kernel& kernel) {
  std::optional<Contraction> contraction = ContractionOf(kernel, kFewRows);
  if (!contraction || contraction->columns.empty() || contraction->statistics || kernel.scatters())
    return std::nullopt;
  CpuForm form = {*std::move(contraction)};
  form.lanes = kernel.ReducedAxes().back();
  form.across = form.columns.back();
  const auto all_stream = [&] {
    return std::ranges::none_of(
        form.sums, [&](const std::vector<Pair>& sum) { return form.Streams(sum).empty(); });
  };
  if (all_stream()) return form;
  std::swap(form.lanes, form.across);
  if (!all_stream()) return std::nullopt;
  form.along_columns = true;
  form.batch.insert(form.batch.end(), form.columns.begin(), form.columns.end() - 1);
  form.columns = {form.lanes};
  return form;
}

}  // namespace kiln::product
