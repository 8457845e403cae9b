#include "passes/graph/product_form.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/few_rows.h"
#include "passes/analysis/strides.h"

namespace kiln {

Expr Uncast(Expr value) { return value->op == Op::kCast ? value[0] : value; }

Expr SumOfProductsIn(Expr value) {
  Expr sum;
  for (const Expr node : PostOrder({&value, 1}, [](Expr e) { return !e->has_reduce; })) {
    if (node->op != Op::kReduce) continue;
    if (sum) return {};
    sum = node;
  }
  const bool fits = sum && ReducerOf(sum) == Reducer::kSum && sum[0]->op == Op::kMul &&
                    sum[0]->accuracy != Accuracy::kExact && ByteSize(sum->dtype) >= 4;
  return fits ? sum : Expr();
}

uint32_t FewRowsOf(const ComputeNode& compute) {
  const Expr sum = SumOfProductsIn(compute.value);
  if (!sum) return 0;
  std::pair<double, uint32_t> fewest = {HUGE_VAL, 0};
  for (const int side : {0, 1}) {
    const uint32_t own =
        sum[0][side]->axes & ~sum[0][1 - side]->axes & AxisBitsOf(AxesOf(compute.kept));
    double rows = 1;
    for (size_t d = 0; d < compute.kept.size(); ++d) {
      if ((own >> d & 1) != 0) rows *= static_cast<double>(Likely(compute.kept[d]));
    }
    fewest = std::min(fewest, {rows, own});
  }
  return fewest.first <= kFewRows ? fewest.second : 0;
}

Expr BiasIn(Expr value, Expr sum) {
  const Expr total = Uncast(value);
  return total->op == Op::kAdd && total[0] == sum ? Uncast(total[1]) : Expr();
}

std::optional<StridedAccess> AccessOf(const Graph& graph, Expr load, const Indices& axes,
                                      bool as_declared) {
  if (load->op != Op::kLoad || !IsTrue(load[0])) return std::nullopt;
  const TensorId id = SourceOf(load);
  Indices layout = StridesOf(graph.pool(), graph.tensor(id));
  for (size_t d = 0; d < layout.size() && !as_declared; ++d) {
    layout[d] = StrideOf(graph.pool(), id, static_cast<int>(d));
  }
  StridedAccess access = {id, Offset(graph.pool(), IndicesOf(load), layout), {}};
  for (const Expr axis : axes) {
    const Expr stride = axis->op == Op::kAxis ? StrideAlong(access.offset, axis) : axis;
    if (!stride) return std::nullopt;
    access.strides.push_back(stride);
    access.offset = access.offset - (axis * stride);
  }
  return access.offset->uniform ? std::optional(std::move(access)) : std::nullopt;
}

}  // namespace kiln
