#include "passes/schedule/assume_aligned.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "ir/expr/attention.h"
#include "ir/expr/build.h"
#include "ir/expr/polynomial.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/sorts.h"
#include "passes/kernel/vectorize.h"
#include "passes/schedule/schedule.h"

namespace kiln {
namespace {

// Uniform atoms, each with the number that it is assumed to be a multiple of.
using Multiples = std::vector<std::pair<Expr, int64_t>>;

// Whether rows would keep their speed peeled: small operands that all rows share, such as a norm's
// weights, are then read lane by lane.
bool PeelsForFree(const Problem& problem) {
  const std::vector<Access>& accesses = problem.features.accesses;
  const Expr axis = problem.layout.axes.back();
  const Expr main = std::ranges::max(accesses, {}, &Access::weight).offset;
  return std::ranges::all_of(accesses, [&](const Access& access) {
    return !DependsOn(access.offset, axis) || access.offset->has_reduce || access.offset == main;
  });
}

// Adds to `multiples` an atom of each term of `value` that is not yet a multiple of `lanes`.
void ChooseMultiples(Expr value, int64_t lanes, Multiples& multiples) {
  for (const Term& term : ToPolynomial(value)) {
    if (FactsOf({term}).MultipleOf(lanes)) continue;
    Expr chosen;
    for (Expr atom : term.atoms) {
      const auto known = std::ranges::find(multiples, atom, &Multiples::value_type::first);
      if (known != multiples.end()) {
        known->second = std::max(known->second, lanes);
        chosen = {};
        break;
      }
      if (atom->uniform && (!chosen || Likely(atom) % lanes == 0)) chosen = atom;
    }
    if (!chosen) continue;
    // A count of windows, (n - 1) / 2 + 1, is a multiple of 8 if n is one of 16.
    const Expr last = chosen->op == Op::kAdd ? chosen - 1 : chosen;
    if (last->op == Op::kFloorDiv && IntegerOf(last[1]) == 2 && (Likely(last) + 1) % lanes == 0) {
      ChooseMultiples(last[0], 2 * lanes, multiples);
    } else {
      multiples.emplace_back(chosen, lanes);
    }
  }
}

// So that the lanes of a vector agree on each quotient and comparison of their positions.
void ChooseForSharedArithmetic(const Kernel& kernel, Expr along, int lanes, Multiples& multiples) {
  for (Expr node : PostOrder(kernel.Roots())) {
    const bool shared = node->op == Op::kFloorDiv || node->op == Op::kMod || node->op == Op::kLess;
    if (!shared || node[0]->dtype != DType::kIndex || !DependsOn(node, along)) continue;
    for (Expr operand : node->operands) ChooseMultiples(operand, lanes, multiples);
  }
}

void ChooseForAccesses(const Problem& problem, Expr along, int lanes, Multiples& multiples) {
  if (along->op == Op::kAxis) ChooseMultiples(along[0], lanes, multiples);
  for (Expr extent : problem.layout.whole_extents) ChooseMultiples(extent, lanes, multiples);
  const Expr turned = problem.layout.transposed_axis ? problem.layout.transposed_axis : along;
  for (const Access& access : problem.features.accesses) {
    for (Expr axis : {along, turned}) {
      const Expr stride = StrideAlong(access.offset, axis);
      if (stride && IntegerOf(stride) == 1) ChooseMultiples(access.offset - axis, lanes, multiples);
    }
  }
}

bool IsAlignedAlready(const Problem& problem) {
  const Vectorization plain = ChooseVectorization(problem);
  const bool one_run =
      problem.layout.peels ? !plain.peel || PeelsForFree(problem) : problem.kernel.kept.size() == 1;
  return one_run && plain.lanes == WidestLanes(problem) && plain.share >= kAlmostAll;
}

// Columns that are split end in a pointwise kernel, which takes wider vectors than they do.
int LanesToAssume(const Problem& problem) {
  if (!problem.target.is_gpu()) return problem.target.vector_bytes / 2;
  Problem pointwise = problem;
  pointwise.layout.registers = RegisterUse::kMedium;
  const int wide = WidestLanes(pointwise);
  const bool suits = problem.features.rereads && problem.layout.registers == RegisterUse::kHigh &&
                     Likely(problem.kernel.kept.back()) % wide == 0;
  return suits ? wide : WidestLanes(problem);
}

}  // namespace

Alignment AssumeAligned(Kernel& kernel, const Target& target) {
  const Alignment none = {kernel.pool->Bool(true), true};
  if (Sorts(kernel) || Attends(kernel.Roots())) return none;
  const Problem problem = MatchTemplate(kernel, target);
  const int lanes = LanesToAssume(problem);
  const Expr along = problem.layout.axes.back();
  Multiples multiples;
  ChooseForSharedArithmetic(kernel, along, lanes, multiples);
  if (target.is_gpu()) {
    if (multiples.empty() && IsAlignedAlready(problem)) return none;
    ChooseForAccesses(problem, along, lanes, multiples);
  }

  Expr condition = none.condition;
  bool is_usual = true;
  ExprMap done;
  for (const auto& [atom, factor] : multiples) {
    // Its one multiple is 0. Such an extent would lose its axis, and the loads along it their mask.
    if (atom->facts.min >= 0 && atom->facts.max < factor) continue;
    condition = And(condition, Equal(Mod(atom, factor), 0));
    is_usual &= factor == lanes;
    done[atom] = FloorDiv(atom, factor) * factor;
  }
  Kernel assumed = kernel;
  SubstituteSizes(assumed, done);
  const bool in_vain = target.is_gpu()
                           ? ChooseVectorization(MatchTemplate(assumed, target)).lanes == 1
                           : Likely(condition) == 0;
  if (in_vain) return none;
  kernel = std::move(assumed);
  // Sizes that were odd once are likely to be odd again.
  return {condition, is_usual && Likely(condition) != 0};
}

}  // namespace kiln
