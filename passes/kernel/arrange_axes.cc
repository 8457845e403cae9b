#include "passes/kernel/arrange_axes.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ir/expr/attention.h"
#include "ir/expr/build.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/sorts.h"

namespace kiln {
namespace {

// Axis positions end at 32, and splitting a reduction adds one.
constexpr size_t kMaxAxes = 24;

// All extents in one list, where the first `kept` are kept.
struct Domain {
  Indices extents;
  size_t kept;

  explicit Domain(const Kernel& kernel) : extents(kernel.kept), kept(kernel.kept.size()) {
    extents.insert(extents.end(), kernel.reduced.begin(), kernel.reduced.end());
  }

  void Apply(Kernel& kernel, const Indices& indices) const {
    const auto boundary = extents.begin() + static_cast<ptrdiff_t>(kept);
    ReplaceAxes(kernel, {extents.begin(), boundary}, {boundary, extents.end()}, indices);
  }
};

template <typename Vector>
auto At(Vector& vector, size_t position) {
  return vector.begin() + static_cast<ptrdiff_t>(position);
}

// An axis that a reshape in `roots` takes apart, as a / d and a % d, becomes two, unless it is
// among the last `fixed` ones.
bool SplitOneAxis(Kernel& kernel, const std::vector<Expr>& roots, size_t fixed) {
  Domain domain(kernel);
  if (domain.extents.size() >= kMaxAxes) return false;
  for (Expr node : PostOrder(roots)) {
    if ((node->op != Op::kFloorDiv && node->op != Op::kMod) || node[0]->op != Op::kAxis) continue;
    const Expr inner = node[1];
    const Expr extent = node[0][0];
    if (!inner->uniform || inner->facts.min < 0 || IntegerOf(Mod(extent, inner)) != 0) continue;
    const auto position = static_cast<size_t>(node[0]->payload);
    if (kernel.ordered && position >= domain.kept) continue;
    if (position + fixed >= domain.extents.size()) continue;
    domain.extents[position] = inner;
    domain.extents.insert(At(domain.extents, position), FloorDiv(extent, inner));
    if (position < domain.kept) ++domain.kept;
    Indices indices = AxesOf(domain.extents);
    indices[position + 1] = (indices[position] * inner) + indices[position + 1];
    indices.erase(At(indices, position));
    domain.Apply(kernel, indices);
    return true;
  }
  return false;
}

std::vector<Expr> KeysAndValues(const Kernel& kernel) {
  const Attention attention = AttentionIn(kernel.Roots());
  std::vector<Expr> operands;
  for (const Expr dot : attention.dots) operands.push_back(dot[1]);
  for (const Expr attend : attention.attends) operands.push_back(attend[1]);
  return operands;
}

// The mean logarithm of the strides along `axis`. A pointwise kernel follows its stores, since the
// transpose template can rearrange loads. Reduced axes follow the loads, which every pass makes.
double Slowness(const Kernel& kernel, const std::vector<Access>& accesses, Expr axis) {
  const bool is_reduced = axis->op == Op::kAxis && axis->payload >= std::ssize(kernel.kept);
  double total = 0;
  double weight = 0;
  for (const Access& access : accesses) {
    const Expr stride = StrideAlong(access.offset, axis);
    if ((access.load ? !kernel.reduces() : is_reduced) || !stride || Likely(stride) == 0) continue;
    total += (access.weight + 1) * std::log2(std::abs(static_cast<double>(Likely(stride))));
    weight += access.weight + 1;
  }
  return weight > 0 ? total / weight : HUGE_VAL;
}

// Also drops the axes of extent 1.
void SortAxes(Kernel& kernel) {
  const Domain old(kernel);
  const Indices axes = kernel.Axes();
  const std::vector<Access> accesses = AccessesOf(kernel);
  std::vector<std::pair<bool, double>> keys;
  std::vector<size_t> order;
  for (size_t d = 0; d < axes.size(); ++d) {
    const bool stays = kernel.ordered && d >= old.kept;
    keys.emplace_back(d >= old.kept, stays ? 0 : -Slowness(kernel, accesses, axes[d]));
    if (axes[d]->op == Op::kAxis) order.push_back(d);
  }
  std::ranges::sort(order, {}, [&](size_t d) { return std::pair(keys[d], d); });
  Domain sorted = old;
  sorted.kept = std::ranges::count_if(order, [&](size_t d) { return d < old.kept; });
  sorted.extents.assign(sorted.kept == 0 ? 1 : 0, kernel.pool->Index(1));
  sorted.kept += sorted.extents.size();
  Indices indices = axes;
  for (size_t d : order) {
    indices[d] = Axis(static_cast<int>(sorted.extents.size()), old.extents[d]);
    sorted.extents.push_back(old.extents[d]);
  }
  // A reduction keeps an axis even if it has but one element.
  if (kernel.reduces() && sorted.extents.size() == sorted.kept) {
    sorted.extents.push_back(kernel.pool->Index(1));
  }
  sorted.Apply(kernel, indices);
}

// The indices that something other than index arithmetic uses.
std::vector<Expr> UsedIndices(const Kernel& kernel) {
  std::vector<Expr> used;
  for (const Output& output : kernel.outputs) used.push_back(output.offset);
  for (Expr node : PostOrder(kernel.Roots())) {
    if (node->dtype == DType::kIndex && (node->op == Op::kAdd || node->op == Op::kMul)) continue;
    for (Expr operand : node->operands) {
      if (operand->dtype == DType::kIndex && !operand->uniform) used.push_back(operand);
    }
  }
  return used;
}

// Whether `index` uses two axes only through outer * (inner's extent) + inner.
bool StepsAsOne(Expr index, Expr outer, Expr inner) {
  auto direct_stride = [&](Expr axis) {
    // Other atoms that hold the axis have operands of their own among the used indices.
    ExprMap hidden;
    for (Expr node : PostOrder({&index, 1}, [](Expr e) { return e->uniform; })) {
      if (node->op != Op::kAdd && node->op != Op::kMul && node->op != Op::kAxis) {
        hidden[node] = node->pool->NewVariable(node->dtype);
      }
    }
    return StrideAlong(Substitute(index, hidden), axis);
  };
  if (!DependsOn(index, outer) && !DependsOn(index, inner)) return true;
  const Expr outer_stride = direct_stride(outer);
  const Expr inner_stride = direct_stride(inner);
  return outer_stride && inner_stride && outer_stride == inner_stride * inner[0];
}

void JoinAxes(Kernel& kernel) {
  for (size_t inner = kernel.kept.size() + kernel.reduced.size(); inner-- > 1;) {
    if (inner == kernel.kept.size()) continue;
    const Indices axes = kernel.Axes();
    const bool joins = std::ranges::all_of(UsedIndices(kernel), [&](Expr index) {
      return StepsAsOne(index, axes[inner - 1], axes[inner]);
    });
    if (!joins) continue;
    Domain domain(kernel);
    domain.extents[inner] = domain.extents[inner - 1] * domain.extents[inner];
    domain.extents.erase(At(domain.extents, inner - 1));
    if (inner < domain.kept) --domain.kept;
    Indices indices = AxesOf(domain.extents);
    indices.insert(At(indices, inner - 1), kernel.pool->Index(0));
    domain.Apply(kernel, indices);
  }
}

}  // namespace

void ReplaceAxes(Kernel& kernel, Indices kept, Indices reduced, const Indices& indices) {
  const Indices axes = kernel.Axes();
  kernel.kept = std::move(kept);
  kernel.reduced = std::move(reduced);
  ExprMap done;
  for (size_t d = 0; d < axes.size(); ++d) {
    if (axes[d]->op == Op::kAxis && axes[d] != indices[d]) done[axes[d]] = indices[d];
  }
  if (!done.empty()) RewriteOutputs(kernel, [&](Expr root) { return Substitute(root, done); });
}

void ArrangeAxes(Kernel& kernel) {
  if (Sorts(kernel)) return;
  // Attention knows its channels, keys and depth by their places. Splitting its heads tells which
  // of them share their keys.
  if (Attends(kernel.Roots())) {
    while (SplitOneAxis(kernel, KeysAndValues(kernel), kernel.reduced.size() + 1)) {
    }
    return;
  }
  while (SplitOneAxis(kernel, kernel.Roots(), 0)) {
  }
  SortAxes(kernel);
  JoinAxes(kernel);
}

}  // namespace kiln
