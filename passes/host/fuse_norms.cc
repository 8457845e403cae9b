#include "passes/host/fuse_norms.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/few_rows.h"
#include "passes/analysis/strides.h"
#include "passes/graph/products.h"

namespace kiln {
namespace {

// A block keeps the normalised row in shared memory, and three products may share a launch.
constexpr int64_t kMostRowBytes = 12 << 10;
// With more results or more arithmetic, the repeated work outweighs the launch.
constexpr double kMostResults = 32768;
constexpr int kMostNormNodes = 60;

bool IsNormOfOneRow(const Graph& graph, const Group& group) {
  if (group.members.size() != 1 || group.reduced.size() != 1 || group.ordered ||
      IntegerOf(Product(graph.pool(), group.kept)) != 1)
    return false;
  const Member& member = group.members[0];
  const int64_t length = IntegerOf(group.reduced[0]).value_or(kMostRowBytes + 1);
  const auto may_change = [&](TensorId tensor) { return graph.AliasSetOf(tensor).has_value(); };
  const auto is_statistic = [](Expr e) {
    return e->op == Op::kReduce && std::ranges::none_of(e->operands, &ExprNode::has_reduce) &&
           (ReducerOf(e) == Reducer::kSum || ReducerOf(e) == Reducer::kMoments);
  };
  return !member.per_row && !member.value->has_check && member.target != graph.sink &&
         length * ByteSize(member.value->dtype) <= kMostRowBytes &&
         WorkOf({&member.value, 1}).nodes <= kMostNormNodes && !may_change(member.target) &&
         std::ranges::none_of(member.loads, may_change, SourceOf) &&
         std::ranges::all_of(ReductionsIn({&member.value, 1}), is_statistic);
}

// The norm's member in terms of the axes of `reader`.
Member MovedInto(const Group& norm, const Group& reader) {
  ExprMap done = {{norm.Axes().back(), reader.Axes().back()}};
  Member member = norm.members[0];
  for (Expr& index : member.indices) index = SubstituteVarying(index, done);
  member.value = SubstituteVarying(member.value, done);
  return member;
}

bool OnlyMultipliesBy(const Graph& graph, const Group& reader, const Group& norm) {
  if (reader.reduced != norm.reduced || IsProduct(graph, reader) || reader.ordered ||
      !SuitsProductOfFewRows(1, LikelyProduct(reader.kept), LikelyProduct(reader.reduced)))
    return false;
  const Member row = MovedInto(norm, reader);
  const uint32_t kept = AxisBitsOf(AxesOf(reader.kept));
  const auto is_product = [&](Expr e) {
    return e->op == Op::kReduce && ReducerOf(e) == Reducer::kSum && e[0]->op == Op::kMul &&
           e[0]->accuracy != Accuracy::kExact && !e[0]->has_reduce &&
           ((e[0][0]->axes & kept) == 0 || (e[0][1]->axes & kept) == 0);
  };
  // Only sums can be written out for each of the codes in a packed integer.
  const bool only_sums = std::ranges::all_of(ReductionsIn({&row.value, 1}),
                                             [](Expr e) { return ReducerOf(e) == Reducer::kSum; });
  const auto suits = [&](Expr load) {
    if (SourceOf(load) != row.target)
      return only_sums || !IsInteger(load->dtype) || load->axes == 0;
    return IsTrue(load[0]) && std::ranges::equal(IndicesOf(load), row.indices);
  };
  return std::ranges::all_of(reader.members, [&](const Member& member) {
    return member.per_row && std::ranges::all_of(member.loads, suits) &&
           std::ranges::all_of(ReductionsIn({&member.value, 1}), is_product);
  });
}

void Inline(const Group& norm, Group& reader) {
  const Member row = MovedInto(norm, reader);
  ExprMap done = {
      {Load(row.value->dtype, row.target, row.value->pool->Bool(true), row.indices), row.value}};
  for (Member& member : reader.members) {
    member.value = SubstituteVarying(member.value, done);
    member.loads = WorkOf({&member.value, 1}).loads;
  }
  reader.nodes += norm.nodes;
}

}  // namespace

void FuseNorms(FusedGraph& fused) {
  const Graph& graph = fused.graph;
  absl::flat_hash_map<TensorId, std::vector<Group*>> readers = ReadersIn(fused);
  std::vector<bool> is_gone(fused.nodes.size());
  const auto group_at = [&](size_t n) {
    return n < fused.nodes.size() ? std::get_if<Group>(&fused.nodes[n]) : nullptr;
  };
  for (size_t n = 0; n < fused.nodes.size(); ++n) {
    const Group* norm = group_at(n);
    if (norm == nullptr || !IsNormOfOneRow(graph, *norm) || norm->joins_batch ||
        (group_at(n + 1) != nullptr && group_at(n + 1)->joins_batch))
      continue;
    const std::vector<Group*>& users = readers[norm->members[0].target];
    double results = 0;
    const auto takes_it = [&](const Group* user) {
      return user != nullptr && OnlyMultipliesBy(graph, *user, *norm) &&
             FitsOneKernel(graph, *user, *norm) &&
             (results += LikelyProduct(user->kept)) <= kMostResults;
    };
    if (!std::ranges::all_of(users, takes_it)) continue;
    for (Group* user : users) Inline(*norm, *user);
    is_gone[n] = true;
  }
  std::vector<FusedNode> nodes = std::exchange(fused.nodes, {});
  for (size_t n = 0; n < nodes.size(); ++n) {
    if (!is_gone[n]) fused.nodes.push_back(std::move(nodes[n]));
  }
}

}  // namespace kiln
