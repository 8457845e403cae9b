// A bias that runs through memory along neither rows nor keys, as T5's does with its heads
// innermost, would have each block use a scrap of every sector that it reads. So a kernel before
// copies it, with the keys innermost.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <utility>
#include <vector>

#include "ir/expr/build.h"
#include "ir/expr/expr.h"
#include "ir/expr/shape.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/arrange_axes.h"
#include "passes/kernel/flatten.h"
#include "passes/kernel/kernel.h"
#include "passes/kernel/split.h"
#include "passes/templates/tiled/form.h"
#include "passes/templates/tiled/gpu.h"
#include "passes/templates/tiled/gpu_operands.h"

namespace kiln::tiled {
namespace {

// Fewer stay in the first-level cache, and are not worth a launch.
constexpr double kLeastCopiedScores = 1 << 16;

// Only one that has an element for each row and key, so that its copy is no larger than it is.
bool IsSpreadOut(const Form& form, Expr load) {
  const Expr by_row = StrideAlong(load[1], form.row);
  const Expr by_key = StrideAlong(load[1], form.key);
  if (!by_row || !by_key || !IsTrue(load[0])) return false;
  const auto is_inner = [](Expr inner, Expr extent, Expr outer) {
    return IntegerOf(inner) > 1 && IsTrue(LessEqual(inner * extent, outer));
  };
  return (is_inner(by_key, form.keys, by_row) || is_inner(by_row, form.rows, by_key)) &&
         LikelyProduct(std::vector{form.rows, form.keys}) >= kLeastCopiedScores;
}

}  // namespace

std::optional<SplitKernel> Gpu::Split(const Kernel& kernel) const {
  const Form form = FormOf(kernel).value();
  if (!form.attends || sharing < Sharing::kScoreLoads) return std::nullopt;
  std::vector<Expr> roots = {form.mask};
  for (const WeightedSum& sum : form.sums) roots.push_back(sum.weight);
  std::vector<Expr> loads = ScoreLoads(form, roots);
  std::erase_if(loads, [&](Expr load) { return !IsSpreadOut(form, load); });
  if (loads.empty()) return std::nullopt;

  ExprPool& pool = *kernel.pool;
  Kernel rest = kernel;
  for (const Expr load : loads)
    rest.buffers.push_back({.dtype = load->dtype, .alignment = kAlignment});
  SplitKernel split;
  ExprMap copied;
  for (const Expr load : loads) {
    Indices axes = form.batch;
    axes.insert(axes.end(), {form.row, form.key});
    std::erase_if(axes, [&](Expr axis) { return !DependsOn(load, axis); });
    const Indices extents = ExtentsOf(axes);
    const Expr offset = Offset(pool, axes, RowMajorStrides(pool, extents));
    const auto buffer = static_cast<int>(kernel.buffers.size() + split.scratch.size());
    split.scratch.push_back({load->dtype, Product(pool, extents)});
    copied[load] = Load(load->dtype, buffer, pool.Bool(true), {&offset, 1});

    Kernel copy = rest;
    copy.outputs = {{buffer, offset, load, false}};
    Indices indices = kernel.Axes();
    for (size_t d = 0; d < axes.size(); ++d)
      indices[axes[d]->payload] = Axis(static_cast<int>(d), extents[d]);
    ReplaceAxes(copy, extents, {}, indices);
    ArrangeAxes(copy);
    split.parts.push_back({std::move(copy)});
  }
  // It is scheduled anew, since the copies need room in shared memory.
  RewriteOutputs(rest, [&](Expr root) { return Substitute(root, copied); });
  split.parts.push_back({std::move(rest)});
  return split;
}

}  // namespace kiln::tiled
