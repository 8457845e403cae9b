#include "passes/graph/group.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "ir/expr/attention.h"
#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/disjoint.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/graph/axis_match.h"
#include "passes/graph/checks.h"
#include "passes/graph/expand_attention.h"

namespace kiln {
namespace {

// Larger kernels save almost no more traffic, and the time to compile one grows faster than its
// size.
constexpr int kMaxNodes = 600;
constexpr size_t kMaxMembers = 64;
// Each reduction has accumulators and shared memory of its own.
constexpr int kMaxReductions = 12;
// Each reduction that waits for another is one more pass, which computes the earlier ones' elements
// again wherever the row does not stay in registers.
constexpr int kMaxChainedReductions = 3;
// One block gets a row that is both reduced and scanned. Longer rows are better shared among many.
constexpr int64_t kMaxReducedAndScanned = 32768;

std::vector<Member> Mapped(const Group& guest, const AxisMatch& match, bool anchor_reduces) {
  ExprMap done;
  const Indices axes = guest.Axes();
  for (size_t d = 0; d < axes.size(); ++d) {
    if (axes[d] != match.guest_axes[d]) done[axes[d]] = match.guest_axes[d];
  }
  const bool same_axes = done.empty();
  std::vector<Member> members = guest.members;
  for (Member& member : members) {
    if (!guest.reduces()) member.per_row = anchor_reduces && match.per_row;
    if (same_axes) continue;
    for (Expr& index : member.indices) index = SubstituteVarying(index, done);
    member.value = SubstituteVarying(member.value, done);
    member.loads = WorkOf({&member.value, 1}).loads;
  }
  return members;
}

// Whether each iteration touches only its own elements of what the members store.
bool IterationsAreIndependent(const Graph& graph, const std::vector<Member>& members) {
  // Tensors that may share memory get one key, distinct from those of tensors that never change.
  auto key = [&](TensorId tensor) {
    const std::optional<int> alias_set = graph.AliasSetOf(tensor);
    return alias_set ? ~*alias_set : tensor;
  };
  absl::flat_hash_map<int, const Member*> first_store;
  for (const Member& member : members) {
    const Member& first = *first_store.try_emplace(key(member.target), &member).first->second;
    if (first.target != member.target || first.indices != member.indices) return false;
  }
  for (const Member& member : members) {
    for (Expr load : member.loads) {
      const auto found = first_store.find(key(SourceOf(load)));
      if (found == first_store.end()) continue;
      const Member& store = *found->second;
      if (store.target == SourceOf(load) && AreDisjoint(IndicesOf(load), store.indices)) continue;
      if (store.target != SourceOf(load) || !std::ranges::equal(IndicesOf(load), store.indices)) {
        return false;
      }
      // One thread would overwrite what the other threads of its row are still reading.
      if (store.per_row && store.position >= member.position) return false;
    }
  }
  return true;
}

// Whether one side uses the other's values, or both load the same large part of their inputs.
bool SavesTraffic(const Group& anchor, const std::vector<Member>& guests) {
  absl::flat_hash_set<TensorId> stored;
  absl::flat_hash_set<TensorId> loaded;
  absl::flat_hash_set<Expr> loads;
  uint32_t all_axes = 0;
  for (const Member& member : anchor.members) {
    stored.insert(member.target);
    for (Expr load : member.loads) {
      loads.insert(load);
      loaded.insert(SourceOf(load));
    }
  }
  for (Expr axis : anchor.Axes()) all_axes |= axis->axes;
  return std::ranges::any_of(guests, [&](const Member& member) {
    return loaded.contains(member.target) || stored.contains(member.target) ||
           std::ranges::any_of(member.loads, [&](Expr load) {
             return stored.contains(SourceOf(load)) ||
                    (loads.contains(load) && (load->axes == all_axes || load->has_check));
           });
  });
}

int ChainedReductions(const std::vector<Member>& members) {
  absl::flat_hash_map<TensorId, int> depths;
  int deepest = 0;
  for (const Member& member : members) {
    int depth = 0;
    for (Expr load : member.loads) depth = std::max(depth, depths[SourceOf(load)]);
    deepest = std::max(deepest, depths[member.target] = depth + (member.value->has_reduce ? 1 : 0));
  }
  return deepest;
}

bool WritesArgumentAfterCheck(const Graph& graph, const std::vector<Member>& members) {
  const auto check = std::ranges::find(members, *graph.sink, &Member::target);
  return std::any_of(check, members.end(), [&](const Member& member) {
    return member.overwrites && IsArgument(graph, member.target);
  });
}

std::vector<Expr> ReductionsOf(const std::vector<Member>& members) {
  std::vector<Expr> values;
  for (const Member& member : members) values.push_back(member.value);
  return ReductionsIn(values);
}

bool Sorts(const Group& group) {
  return std::ranges::count(ReductionsOf(group.members), Op::kSort, [](Expr e) { return e->op; }) >
         0;
}

// Whether the group's scans run along rows of memory that a GPU's block can reduce before it scans
// them, and no row's result waits for a scan.
bool ReducesRowsFirst(const Graph& graph, const Group& group) {
  if (group.reduced.size() != 1 || Likely(group.reduced[0]) > kMaxReducedAndScanned) return false;
  absl::flat_hash_set<TensorId> scanned;
  for (const Member& member : group.members) {
    const std::vector<Expr> own = ReductionsOf({member});
    const bool scans = !own.empty() && own[0]->op == Op::kScan;
    const bool follows = std::ranges::any_of(
        member.loads, [&](TensorId t) { return scanned.contains(t); }, SourceOf);
    if (follows && member.per_row) return false;
    if (scans || follows) scanned.insert(member.target);
    if (!scans) continue;
    if (IsScatter(member) || !IsFalse(own[0][1])) return false;
    const Expr offset =
        Offset(graph.pool(), member.indices, StridesOf(graph.pool(), graph.tensor(member.target)));
    const Expr axis = group.Axes().back();
    if (axis->op != Op::kAxis || StrideAlong(offset, axis) != graph.pool().Index(1)) return false;
  }
  return !scanned.empty();
}

// Scans share their restart and sorts their key, and none waits for another. Only a GPU's template
// for scans along rows takes plain reductions too.
bool SuitsOneTemplate(const Graph& graph, Group group, const Target& target) {
  std::vector<Expr> all = ReductionsOf(group.members);
  const size_t plain = std::erase_if(all, [](Expr e) { return e->op == Op::kReduce; });
  if (all.empty()) return !group.ordered;
  if (plain > 0) {
    if (!target.is_gpu() || !ReducesRowsFirst(graph, group)) return false;
    std::erase_if(group.members, [](const Member& member) { return member.per_row; });
  }
  const bool sorts = all[0]->op == Op::kSort;
  const auto is_alike = [&](Expr e) {
    return e->op == all[0]->op && e[1] == all[0][1] &&
           (!sorts || KeyBitsOf(e) == KeyBitsOf(all[0]));
  };
  const auto belongs = [&](const Member& m) { return sorts ? m.value->has_reduce : !m.per_row; };
  return std::ranges::all_of(all, is_alike) && std::ranges::all_of(group.members, belongs) &&
         ChainedReductions(group.members) == 1;
}

// Whether `a` is a scatter that runs one position after another, which the lanes of a scan in `b`
// would not: of those with equal indices, all but one would be lost.
bool ScattersBesideScan(const Group& a, const Group& b) {
  return a.ordered && std::ranges::any_of(a.members, IsScatter<Member>) &&
         ReductionsOf(a.members).empty() && !ReductionsOf(b.members).empty();
}

// Whether `a` scatters into memory that `b` uses, where any iteration may meet any other.
bool ScattersInto(const Graph& graph, const Group& a, const Group& b) {
  return std::ranges::any_of(a.members, [&](const Member& scatter) {
    const auto is_hit = [&](TensorId t) {
      return graph.AliasSetOf(t) == graph.AliasSetOf(scatter.target);
    };
    return IsScatter(scatter) && std::ranges::any_of(b.members, [&](const Member& other) {
             return is_hit(other.target) || std::ranges::any_of(other.loads, is_hit, SourceOf);
           });
  });
}

bool GroupAttends(const Group& group) { return Attends({&group.members[0].value, 1}); }

// Attention shares a kernel only with attention over the same positions: with the statistics of
// its softmax, whose last axis has one position, or with other sums under the same mask.
std::optional<Group> MergeAttention(const Graph& graph, const Group& a, const Group& b,
                                    const Target& target) {
  if (!GroupAttends(a) || !GroupAttends(b) || a.kept.empty() || a.reduced != b.reduced ||
      !AreIndependent(graph, a, b)) {
    return std::nullopt;
  }
  const bool a_is_anchor = IntegerOf(a.kept.back()) != 1;
  const Group& anchor = a_is_anchor ? a : b;
  Group guest = a_is_anchor ? b : a;
  const Attention own = AttentionIn({&anchor.members[0].value, 1});
  const Attention other = AttentionIn({&guest.members[0].value, 1});
  Indices kept = anchor.kept;
  if (!own.is_linear && !kept.empty() && kept.back()->facts.min > 0)
    kept.back() = graph.pool().Index(1);
  if (guest.kept != kept || own.is_linear != other.is_linear || own.mask != other.mask ||
      own.accuracy != other.accuracy || own.score->dtype != other.score->dtype ||
      (!own.is_linear && own.score != other.score)) {
    return std::nullopt;
  }
  for (Member& member : guest.members) {
    if (own.is_linear) break;
    ExprMap shared;
    for (const Expr node : AttentionIn({&member.value, 1}).attends) {
      const auto part = static_cast<AttendPart>(PartOf(node));
      if (part == AttendPart::kMean) return std::nullopt;
      shared[node] = Attend(own.score, own.value, own.mask, part, own.accuracy);
    }
    member.value = SubstituteVarying(member.value, shared);
    member.loads = WorkOf({&member.value, 1}).loads;
  }
  Group merged{anchor.kept, anchor.reduced, {}, std::max(a.nodes, b.nodes)};
  std::ranges::merge(anchor.members, guest.members, std::back_inserter(merged.members), {},
                     &Member::position, &Member::position);
  std::vector<Expr> values;
  for (const Member& member : merged.members) values.push_back(member.value);
  // Sums that share no work would only crowd each other's tiles.
  const auto dots_of = [](const std::vector<Member>& members) {
    return std::ranges::count(ReductionsOf(members), Op::kDot, [](Expr e) { return e->op; });
  };
  if (dots_of(merged.members) > std::max(dots_of(a.members), dots_of(b.members)))
    return std::nullopt;
  if (!SuitsAttentionTemplate(merged.kept, merged.reduced, values, target)) return std::nullopt;
  return merged;
}

// Adds to `kept` the checks that only `dropped` members make.
void KeepChecks(const Graph& graph, const std::vector<Member>& dropped, std::vector<Member>& kept) {
  absl::flat_hash_set<Expr> made;
  const auto makes_more = [&](const Member& member) {
    const size_t before = made.size();
    for (Expr check : ChecksIn({&member.value, 1})) made.insert(check);
    return made.size() > before;
  };
  std::ranges::for_each(kept, makes_more);
  for (const Member& member : dropped) {
    if (!makes_more(member)) continue;
    kept.push_back(
        {member.position, *graph.sink, {}, OnlyChecks(member.value), {}, false, member.per_row});
  }
}

}  // namespace

bool FitsOneKernel(const Graph& graph, const Group& a, const Group& b) {
  if (a.nodes + b.nodes > kMaxNodes || a.members.size() + b.members.size() > kMaxMembers) {
    return false;
  }
  absl::flat_hash_set<TensorId> tensors;
  int words = 0;
  int reductions = 0;
  auto count = [&](TensorId tensor) {
    if (tensors.insert(tensor).second) words += ParameterWords(graph.tensor(tensor));
  };
  for (const Group* group : {&a, &b}) {
    for (const Member& member : group->members) {
      count(member.target);
      for (Expr load : member.loads) count(SourceOf(load));
      reductions += member.value->has_reduce ? 1 : 0;
    }
  }
  return words <= kMaxParameterWords && reductions <= kMaxReductions;
}

bool AreIndependent(const Graph& graph, const Group& a, const Group& b) {
  const auto memory = [&](TensorId tensor) {
    const std::optional<int> alias_set = graph.AliasSetOf(tensor);
    return alias_set ? ~*alias_set : tensor;
  };
  const auto stores_into = [&](const Group& one, const Group& other) {
    return std::ranges::any_of(one.members, [&](const Member& store) {
      const auto is_hit = [&](TensorId tensor) { return memory(tensor) == memory(store.target); };
      return store.target != graph.sink &&
             std::ranges::any_of(other.members, [&](const Member& member) {
               return is_hit(member.target) || std::ranges::any_of(member.loads, is_hit, SourceOf);
             });
    });
  };
  return !stores_into(a, b) && !stores_into(b, a);
}

Indices Group::Axes() const {
  Indices axes = AxesOf(kept);
  for (Expr axis : AxesOf(reduced, static_cast<int>(kept.size()))) axes.push_back(axis);
  return axes;
}

Group MakeGroup(const ComputeNode& compute, size_t position) {
  Work work = WorkOf({&compute.value, 1});
  const bool has_rows = compute.value->has_reduce || !compute.per_row;
  Group group{compute.kept,    has_rows ? compute.reduced : Indices(), {}, work.nodes, {},
              !compute.per_row};
  group.members.push_back({position, compute.target, compute.indices, compute.value,
                           std::move(work.loads), compute.overwrites, has_rows && compute.per_row,
                           false, compute.repeats});
  return group;
}

std::optional<Group> Merge(const Graph& graph, const Group& a, const Group& b, Saving saving,
                           const Target& target) {
  if (!FitsOneKernel(graph, a, b) || ScattersInto(graph, a, b) || ScattersInto(graph, b, a))
    return std::nullopt;
  if (GroupAttends(a) || GroupAttends(b)) return MergeAttention(graph, a, b, target);
  if (ScattersBesideScan(a, b) || ScattersBesideScan(b, a)) return std::nullopt;
  // The anchor keeps its axes. One that reduces must; otherwise the larger has more to rewrite.
  const bool a_is_anchor = a.reduces() != b.reduces() ? a.reduces() : a.nodes >= b.nodes;
  const Group& anchor = a_is_anchor ? a : b;
  const Group& guest = a_is_anchor ? b : a;
  for (const AxisMatch& match : MatchAxes(graph, anchor, guest)) {
    const std::vector<Member> guests = Mapped(guest, match, anchor.reduces());
    if (saving == Saving::kTraffic && !SavesTraffic(anchor, guests) && !Sorts(anchor)) continue;
    Group merged{anchor.kept, anchor.reduced,        {}, anchor.nodes + guest.nodes,
                 {},          a.ordered || b.ordered};
    std::ranges::merge(anchor.members, guests, std::back_inserter(merged.members), {},
                       &Member::position, &Member::position);
    if (ChainedReductions(merged.members) > kMaxChainedReductions) break;
    if (!SuitsOneTemplate(graph, merged, target)) continue;
    if (graph.checks_before_writes && WritesArgumentAfterCheck(graph, merged.members)) break;
    if (IterationsAreIndependent(graph, merged.members)) return merged;
  }
  return std::nullopt;
}

void ForwardStores(const Graph& graph, Group& group, absl::FunctionRef<bool(TensorId)> is_needed) {
  absl::flat_hash_map<TensorId, const Member*> latest;
  for (Member& member : group.members) {
    ExprMap done;
    member.value =
        RewriteVarying(member.value, done, [&](Expr node, std::span<const Expr> operands) {
          const auto stored = node->op == Op::kLoad ? latest.find(SourceOf(node)) : latest.end();
          if (stored == latest.end() || AreDisjoint(IndicesOf(node), stored->second->indices))
            return Expr();
          return Select(operands[0], stored->second->value, IntegerLike(node, 0));
        });
    latest[member.target] = &member;
  }
  std::vector<Member> stores;
  std::vector<Member> dropped;
  for (const Member& member : group.members) {
    const bool stays = member.target == graph.sink ||
                       (latest[member.target] == &member && is_needed(member.target));
    (stays ? stores : dropped).push_back(member);
  }
  KeepChecks(graph, dropped, stores);
  for (Member& store : stores) store.loads = WorkOf({&store.value, 1}).loads;
  group.members = std::move(stores);
}

}  // namespace kiln
