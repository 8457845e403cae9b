#include "passes/templates/scan/scan.h"

#include <algorithm>
#include <vector>

#include "ir/expr/build.h"
#include "ir/expr/reducer.h"

namespace kiln::scan {
namespace {

std::vector<Expr> ScansOf(const Kernel& kernel) {
  std::vector<Expr> scans = kernel.ordered ? ReductionsIn(kernel.Roots()) : std::vector<Expr>();
  std::erase_if(scans, [](Expr node) { return node->op != Op::kScan; });
  return scans;
}

LaneLayout AcrossColumns(const Kernel& kernel) {
  return {.axes = kernel.KeptAxes(), .whole_extents = {kernel.kept.back()}};
}

}  // namespace

bool AlsoReduces(const Kernel& kernel) {
  return ScansOf(kernel).size() < ReductionsIn(kernel.Roots()).size();
}

std::optional<LaneLayout> MatchColumns(const Kernel& kernel, const KernelFeatures& features) {
  const std::vector<Expr> scans = ScansOf(kernel);
  if (scans.empty() || AlsoReduces(kernel)) return std::nullopt;
  const Expr last = kernel.KeptAxes().back();
  const bool runs_across =
      last->op == Op::kAxis && Contiguity(features.accesses, last) >
                                   Contiguity(features.accesses, kernel.ReducedAxes().back());
  if (!runs_across && IsFalse(scans[0][1])) return std::nullopt;
  return AcrossColumns(kernel);
}

std::optional<LaneLayout> MatchCpuColumns(const Kernel& kernel, const KernelFeatures& features) {
  const bool multiplies = std::ranges::any_of(ScansOf(kernel), [](Expr scan) {
    return ReducerOf(scan) == Reducer::kProduct && IsFloat(scan->dtype);
  });
  return multiplies ? AcrossColumns(kernel) : MatchColumns(kernel, features);
}

std::optional<LaneLayout> MatchRows(const Kernel& kernel, const KernelFeatures& /*features*/) {
  if (ScansOf(kernel).empty()) return std::nullopt;
  return LaneLayout{.axes = kernel.ReducedAxes(), .whole_extents = kernel.reduced};
}

}  // namespace kiln::scan
