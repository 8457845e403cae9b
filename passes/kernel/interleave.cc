#include "passes/kernel/interleave.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "ir/expr/build.h"
#include "ir/expr/polynomial.h"
#include "ir/expr/traverse.h"

namespace kiln {
namespace {

// The distance between the lanes of `offset`, or 0 unless that is one constant.
int64_t StepOf(Expr offset) {
  if (offset->lanes == 1) return 0;
  const Term last = ToPolynomial(offset).back();
  const Expr lane = offset->pool->Lane(offset->lanes);
  if (last.atoms.size() != 1 || last.atoms[0] != lane) return 0;
  return (offset - (lane * last.coefficient))->lanes == 1 ? last.coefficient : 0;
}

// Whether `guard` is the conjunction of `other`'s conditions, and perhaps of more.
bool Implies(Expr guard, Expr other) {
  const auto conditions = [](Expr root) {
    std::vector<Expr> found;
    PostOrder({&root, 1}, [&](Expr node) {
      if (node->op != Op::kAnd && !IsTrue(node)) found.push_back(node);
      return node->op != Op::kAnd;
    });
    return found;
  };
  const std::vector<Expr> known = conditions(guard);
  return std::ranges::all_of(conditions(other),
                             [&](Expr one) { return std::ranges::count(known, one) > 0; });
}

// Sorting by one prime factor after another takes fewer shuffles than doing it at once.
int LeastFactor(int count) {
  int factor = 2;
  while (count % factor != 0) ++factor;
  return factor;
}

}  // namespace

std::vector<InterleavedSet> FindInterleaved(std::span<const VectorAccess> accesses) {
  absl::flat_hash_map<std::tuple<int, Expr, Expr, bool>, size_t> unclaimed;
  auto key = [](const VectorAccess& access, int64_t ahead) {
    return std::tuple(access.buffer, access.offset + ahead, access.guard, access.stores);
  };
  std::vector<int64_t> steps;
  for (const VectorAccess& access : accesses) {
    steps.push_back(access.offset->reads_memory ? 0 : StepOf(access.offset));
    if (steps.back() > 1 && steps.back() <= kMaxInterleaved) {
      unclaimed.try_emplace(key(access, 0), steps.size() - 1);
    }
  }
  std::vector<InterleavedSet> sets;
  for (size_t a = 0; a < accesses.size() && !unclaimed.empty(); ++a) {
    if (steps[a] <= 1 || steps[a] > kMaxInterleaved) continue;
    std::vector<size_t> members;
    for (int64_t ahead = 0; ahead < steps[a]; ++ahead) {
      const auto found = unclaimed.find(key(accesses[a], ahead));
      if (found == unclaimed.end()) break;
      members.push_back(found->second);
    }
    if (std::ssize(members) < steps[a]) continue;
    for (size_t member : members) unclaimed.erase(key(accesses[member], 0));
    const Expr offset = accesses[a].offset;
    sets.push_back({std::move(members), offset - (offset->pool->Lane(offset->lanes) * steps[a])});
  }
  return sets;
}

std::vector<ShiftedLoad> FindShifted(std::span<const VectorAccess> accesses,
                                     const std::vector<bool>& is_whole) {
  absl::flat_hash_map<std::pair<int, Expr>, size_t> sources;
  for (size_t a = 0; a < accesses.size(); ++a) {
    if (is_whole[a] && !accesses[a].stores && accesses[a].guard->lanes == 1)
      sources.try_emplace(std::pair(accesses[a].buffer, accesses[a].offset), a);
  }
  std::vector<ShiftedLoad> shifted;
  for (size_t a = 0; a < accesses.size() && !sources.empty(); ++a) {
    const VectorAccess& load = accesses[a];
    const bool is_candidate =
        !is_whole[a] && !load.stores && !load.offset->reads_memory && !load.guard->reads_memory;
    const int64_t step = is_candidate ? StepOf(load.offset) : 0;
    // The nearest first: 1, -1, 2, -2 and so on.
    for (int distance = 1; step > 0 && std::abs(distance) <= load.offset->lanes / 2;
         distance = distance > 0 ? -distance : 1 - distance) {
      const auto found = sources.find(std::pair(load.buffer, load.offset - (step * distance)));
      if (found == sources.end() || !Implies(load.guard, accesses[found->second].guard)) continue;
      shifted.push_back({a, found->second, distance});
      break;
    }
  }
  return shifted;
}

Expr Shifted(const VectorAccess& load, Expr source, int distance) {
  ExprPool& pool = *source->pool;
  Expr vector = source;
  const int lanes = load.offset->lanes;
  const int step = distance > 0 ? 1 : -1;
  for (int left = distance; left != 0; left -= step) {
    const int lane = step > 0 ? lanes - left : -left - 1;
    ExprMap at_lane = {{pool.Lane(lanes), pool.Index(lane)}};
    const Expr offset = Substitute(load.offset, at_lane);
    const Expr fill = Load(vector->dtype, load.buffer,
                           ExtractLane(Substitute(load.guard, at_lane), lane), {&offset, 1});
    vector = ShiftLanes(vector, fill, step);
  }
  return Select(load.guard, vector, IntegerLike(vector, 0));
}

std::vector<Expr> Interleave(std::span<const Expr> vectors, int lanes) {
  const auto count = static_cast<int>(vectors.size());
  if (count == 1) return {vectors[0]};
  const int factor = LeastFactor(count);
  std::vector<std::vector<Expr>> streams(factor);
  for (int v = 0; v < count; ++v) streams[v % factor].push_back(vectors[v]);
  for (std::vector<Expr>& stream : streams) stream = Interleave(stream, lanes);
  std::vector<Expr> result;
  for (int v = 0; v < count / factor; ++v) {
    std::vector<Expr> abreast;
    for (const std::vector<Expr>& stream : streams) abreast.push_back(stream[v]);
    for (int part = 0; part < factor; ++part) {
      result.push_back(TransposeLanes(abreast, lanes, factor, part));
    }
  }
  return result;
}

std::vector<Expr> Deinterleave(std::span<const Expr> vectors, int lanes) {
  const auto count = static_cast<int>(vectors.size());
  if (count == 1) return {vectors[0]};
  const int factor = LeastFactor(count);
  std::vector<Expr> result(count);
  for (int phase = 0; phase < factor; ++phase) {
    std::vector<Expr> stream;
    for (int first = 0; first < count; first += factor) {
      stream.push_back(TransposeLanes(vectors.subspan(first, factor), lanes, lanes, phase));
    }
    stream = Deinterleave(stream, lanes);
    for (size_t v = 0; v < stream.size(); ++v) result[(v * factor) + phase] = stream[v];
  }
  return result;
}

}  // namespace kiln
