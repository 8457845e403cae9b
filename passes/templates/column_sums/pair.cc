#include "passes/templates/column_sums/pair.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/graph/products.h"

namespace kiln {
namespace {

// Each sum holds a vector of accumulators in every thread.
constexpr int kMaxColumnSums = 3;
// A few unrelated groups, such as the cast of another gradient, may stand between the two.
constexpr int kPartnersTried = 4;

bool IsPlainSums(const Group& group) {
  std::vector<Expr> values;
  for (const Member& member : group.members) {
    if (!member.per_row || IsScatter(member)) return false;
    values.push_back(member.value);
  }
  int sums = 0;
  for (Expr node : PostOrder(values)) {
    if (!IsReduction(node->op)) continue;
    if (node->op != Op::kReduce || ReducerOf(node) != Reducer::kSum || node[0]->has_reduce)
      return false;
    ++sums;
  }
  return sums > 0 && sums <= kMaxColumnSums;
}

bool OnlyReduces(const Group& group) {
  return group.reduces() &&
         std::ranges::all_of(group.members,
                             [](const Member& member) {
                               const std::vector<Expr> all = ReductionsIn({&member.value, 1});
                               return !IsScatter(member) &&
                                      (all.empty() || all[0]->op == Op::kReduce);
                             }) &&
         !group.ordered;
}

const Member* StoreOf(const Group& group, TensorId tensor) {
  const auto found = std::ranges::find(group.members, tensor, &Member::target);
  return found == group.members.end() ? nullptr : &*found;
}

// The axes of `columns` in terms of those of `rows`, with kept and reduced exchanged.
std::optional<ExprMap> Crosswise(ExprPool& pool, const Group& rows, const Group& columns) {
  if (Product(pool, rows.kept) != Product(pool, columns.reduced) ||
      Product(pool, rows.reduced) != Product(pool, columns.kept)) {
    return std::nullopt;
  }
  Indices indices = Reshaped(pool, AxesOf(rows.reduced, static_cast<int>(rows.kept.size())),
                             rows.reduced, columns.kept);
  for (Expr index : Reshaped(pool, AxesOf(rows.kept), rows.kept, columns.reduced))
    indices.push_back(index);
  ExprMap axes;
  for (size_t d = 0; d < indices.size(); ++d) axes[columns.Axes()[d]] = indices[d];
  return axes;
}

std::optional<Group> Paired(const Graph& graph, const Group& rows, const Group& columns) {
  if (!OnlyReduces(rows) || !rows.fallback.empty() || !columns.fallback.empty() ||
      !IsPlainSums(columns) ||
      std::ranges::count(columns.members, graph.sink, &Member::target) > 0 ||
      !FitsOneKernel(graph, rows, columns) || IsProduct(graph, rows) || IsProduct(graph, columns)) {
    return std::nullopt;
  }
  std::optional<ExprMap> done = Crosswise(graph.pool(), rows, columns);
  if (!done) return std::nullopt;
  Group paired = rows;
  bool independent = true;
  for (Member member : columns.members) {
    for (Expr& index : member.indices) index = Substitute(index, *done);
    member.value = Rewrite(member.value, *done, [&](Expr node, std::span<const Expr> operands) {
      const Member* store = node->op == Op::kLoad ? StoreOf(rows, SourceOf(node)) : nullptr;
      if (store == nullptr) return Expr();
      independent &= !store->per_row && !store->value->has_reduce &&
                     std::ranges::equal(operands.subspan(1), store->indices);
      return Select(operands[0], store->value, IntegerLike(node, 0));
    });
    member.loads = WorkOf({&member.value, 1}).loads;
    member.per_row = false;
    member.per_column = true;
    paired.members.push_back(std::move(member));
  }

  // Some load must be one that both make, along what is likely the contiguous axis.
  bool shares = false;
  for (const Member& member : paired.members) {
    independent &= !graph.AliasSetOf(member.target);
    if (member.per_column) continue;
    for (Expr load : member.loads) {
      independent &= StoreOf(columns, SourceOf(load)) == nullptr;
      const bool along_row = (load->operands.back()->axes >> rows.kept.size()) != 0;
      shares |= along_row && std::ranges::any_of(paired.members, [&](const Member& other) {
                  return other.per_column && std::ranges::count(other.loads, load) > 0;
                });
    }
  }
  return independent && shares ? std::optional(std::move(paired)) : std::nullopt;
}

// Drops the stores that only the sums read. In the fallback those compute the values again.
void DropHandOvers(Group& paired, const absl::flat_hash_set<TensorId>& read_once) {
  const bool rows_go_first = StoreOf(paired.fallback[0], paired.members[0].target) != nullptr;
  if (!rows_go_first) return;
  Group& rows = paired.fallback[0];
  absl::flat_hash_set<TensorId> dropped;
  for (Member& member : paired.fallback[1].members) {
    ExprMap done;
    member.value = Rewrite(member.value, done, [&](Expr node, std::span<const Expr> operands) {
      const Member* store = node->op == Op::kLoad ? StoreOf(rows, SourceOf(node)) : nullptr;
      const auto is_plain = [](Expr index) { return index->op == Op::kAxis || index->axes == 0; };
      if (store == nullptr || !read_once.contains(store->target) || store->value->has_check ||
          !IsTrue(operands[0]) || !std::ranges::all_of(store->indices, is_plain))
        return Expr();
      ExprMap axes;
      for (size_t d = 0; d < store->indices.size(); ++d) {
        if (store->indices[d]->op == Op::kAxis) axes[store->indices[d]] = operands[d + 1];
      }
      dropped.insert(store->target);
      return SubstituteVarying(store->value, axes);
    });
    member.loads = WorkOf({&member.value, 1}).loads;
  }
  for (const Member& member : paired.fallback[1].members) {
    for (const Expr load : member.loads) dropped.erase(SourceOf(load));
  }
  for (Group* group : {&paired, &rows})
    std::erase_if(group->members, [&](const Member& m) { return dropped.contains(m.target); });
}

// Moves `second` into a group near the end of `nodes`, if one can be its partner.
bool JoinPartner(const Graph& graph, std::vector<FusedNode>& nodes, Group& second) {
  for (FusedNode& node : nodes | std::views::reverse | std::views::take(kPartnersTried)) {
    auto* first = std::get_if<Group>(&node);
    if (first == nullptr) return false;
    std::optional<Group> paired = Paired(graph, *first, second);
    if (!paired) paired = Paired(graph, second, *first);
    if (paired) {
      paired->fallback = {std::move(*first), std::move(second)};
      node = *std::move(paired);
      return true;
    }
    if (!AreIndependent(graph, *first, second)) return false;
  }
  return false;
}

}  // namespace

void PairColumnSums(FusedGraph& fused) {
  absl::flat_hash_set<TensorId> read_once;
  for (const auto& [tensor, readers] : ReadersIn(fused)) {
    if (readers.size() == 1) read_once.insert(tensor);
  }
  auto& [graph, nodes] = fused;
  for (FusedNode& node : std::exchange(nodes, {})) {
    auto* group = std::get_if<Group>(&node);
    if (group == nullptr || !group->reduces() || !JoinPartner(graph, nodes, *group))
      nodes.push_back(std::move(node));
  }
  for (FusedNode& node : nodes) {
    auto* group = std::get_if<Group>(&node);
    if (group != nullptr && !group->fallback.empty()) DropHandOvers(*group, read_once);
  }
}

}  // namespace kiln
