#include "ir/expr/reducer.h"

#include <algorithm>
#include <array>
#include <limits>

#include "ir/expr/build.h"
#include "ir/expr/traverse.h"

namespace kiln {
namespace {

constexpr std::array<std::string_view, 8> kNames = {"sum",    "product", "min",     "max",
                                                    "argmin", "argmax",  "moments", "softmax"};
constexpr std::array<std::string_view, 5> kCombinerNames = {"replace", "sum", "product", "min",
                                                            "max"};
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Expr Extreme(Expr like, bool greatest) {
  const DType type = like->dtype;
  if (IsFloat(type)) return ConstantLike(like, greatest ? kInfinity : -kInfinity);
  if (!IsSigned(type)) return IntegerLike(like, greatest ? -1 : 0);
  const auto sign = uint64_t{1} << ((8 * ByteSize(type)) - 1);
  return IntegerLike(like, static_cast<int64_t>(greatest ? sign - 1 : sign));
}

// weight * value, where a single element's weight is the constant 1.
Expr Weighted(Expr weight, Expr value) { return FloatOf(weight) == 1.0 ? value : weight * value; }

Expr Deviation(std::span<const Expr> moments, Expr mean) {
  const Expr distance = moments[1] - mean;
  const Expr squared = Weighted(moments[0], distance * distance);
  return FloatOf(moments[2]) == 0.0 ? squared : moments[2] + squared;
}

// The mean of no elements is 0 here, so that it drops out of later sums.
Expr MeanOf(Expr total, Expr count) {
  const std::optional<double> known = FloatOf(count);
  return total / (known ? ConstantLike(count, std::max(*known, 1.0)) : Max(count, 1));
}

}  // namespace

std::string_view Name(Reducer reducer) { return kNames[static_cast<size_t>(reducer)]; }

std::optional<Reducer> ReducerNamed(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) return std::nullopt;
  return static_cast<Reducer>(found - kNames.begin());
}

bool AcceptsState(Reducer reducer, std::span<const Expr> state) {
  if (state.empty() || state[0]->dtype == DType::kIndex || IsFloat8(state[0]->dtype)) return false;
  const DType type = state[0]->dtype;
  switch (reducer) {
    case Reducer::kSum:
    case Reducer::kProduct:
      return state.size() == 1 && !IsHalf(type) && type != DType::kBool;
    case Reducer::kMin:
    case Reducer::kMax:
      return state.size() == 1;
    case Reducer::kArgMin:
    case Reducer::kArgMax:
      return state.size() == 2 && state[1]->dtype == DType::kIndex;
    case Reducer::kMoments:
    case Reducer::kSoftmax:
      return state.size() == (reducer == Reducer::kMoments ? 3 : 2) && IsFloat(type) &&
             !IsHalf(type) && std::ranges::all_of(state, [&](Expr e) { return e->dtype == type; });
  }
  return false;
}

Expr Reduce(Reducer reducer, std::span<const Expr> element, int part, Accuracy accuracy) {
  return element[0]->pool->Intern(Op::kReduce, element[part]->dtype, element,
                                  (static_cast<int64_t>(reducer) << 8) | part, accuracy);
}

Expr Scan(Reducer reducer, Expr position, Expr restart, std::span<const Expr> element, int part,
          Accuracy accuracy) {
  std::vector<Expr> operands = {position, restart};
  operands.insert(operands.end(), element.begin(), element.end());
  return position->pool->Intern(Op::kScan, element[part]->dtype, operands,
                                (static_cast<int64_t>(reducer) << 8) | part, accuracy);
}

Expr SortedAt(Expr rank, Expr key, int bits, SortPart part) {
  return key->pool->Intern(Op::kSort, part == SortPart::kKey ? key->dtype : DType::kIndex,
                           std::array{rank, key}, (int64_t{bits} << 8) | static_cast<int>(part));
}

std::vector<Expr> ReductionsIn(std::span<const Expr> roots) {
  std::vector<Expr> nodes = PostOrder(roots, [](Expr node) { return !node->has_reduce; });
  std::erase_if(nodes, [](Expr node) { return !IsReduction(node->op); });
  return nodes;
}

std::string_view Name(Combiner combiner) { return kCombinerNames[static_cast<size_t>(combiner)]; }

std::optional<Combiner> CombinerNamed(std::string_view name) {
  const auto* found = std::ranges::find(kCombinerNames, name);
  if (found == kCombinerNames.end()) return std::nullopt;
  return static_cast<Combiner>(found - kCombinerNames.begin());
}

bool Accepts(Combiner combiner, DType type) {
  if (IsFloat8(type)) return combiner == Combiner::kReplace;
  return type != DType::kBool || (combiner != Combiner::kSum && combiner != Combiner::kProduct);
}

Expr Combined(Combiner combiner, Expr old, Expr value) {
  switch (combiner) {
    case Combiner::kSum:
      return old + value;
    case Combiner::kProduct:
      return old * value;
    case Combiner::kMin:
      return Min(old, value);
    case Combiner::kMax:
      return Max(old, value);
    case Combiner::kReplace:
      break;
  }
  return value;
}

Expr SoftmaxShift(Expr max) {
  return Select(Equal(Abs(max), ConstantLike(max, kInfinity)), ConstantLike(max, 0), max);
}

Expr SoftmaxTerm(Expr x, Expr max, Accuracy accuracy) {
  return Apply(Op::kExp, {x - SoftmaxShift(max)}, accuracy);
}

State Identity(Reducer reducer, std::span<const Expr> like) {
  switch (reducer) {
    case Reducer::kSum:
      return {IntegerLike(like[0], 0)};
    case Reducer::kProduct:
      return {IntegerLike(like[0], 1)};
    case Reducer::kMin:
    case Reducer::kMax:
      return {Extreme(like[0], reducer == Reducer::kMin)};
    case Reducer::kArgMin:
    case Reducer::kArgMax:
      return {Extreme(like[0], reducer == Reducer::kArgMin), Extreme(like[1], true)};
    case Reducer::kMoments:
      return State(3, IntegerLike(like[0], 0));
    case Reducer::kSoftmax:
      return {Extreme(like[0], false), IntegerLike(like[0], 0)};
  }
  return {};
}

State Masked(Reducer reducer, std::span<const Expr> state, Expr mask) {
  State masked = Identity(reducer, state);
  for (size_t part = 0; part < state.size(); ++part) {
    masked[part] = Select(mask, state[part], masked[part]);
  }
  // A maximum of minus infinity already makes the term zero.
  if (reducer == Reducer::kSoftmax && FloatOf(state[1])) masked[1] = state[1];
  return masked;
}

Expr FoldPairwise(Reducer plain, std::span<const Expr> values) {
  if (values.size() == 1) return values[0];
  const Expr a = FoldPairwise(plain, values.first(values.size() / 2));
  const Expr b = FoldPairwise(plain, values.subspan(values.size() / 2));
  if (plain == Reducer::kSum) return a + b;
  if (plain == Reducer::kProduct) return a * b;
  return plain == Reducer::kMin ? Min(a, b) : Max(a, b);
}

State Combine(Reducer reducer, std::span<const State> states, Accuracy accuracy, Fold fold) {
  auto over_states = [&](Reducer plain, auto value_of) {
    std::vector<Expr> values;
    for (const State& state : states) values.push_back(value_of(state));
    return fold(plain, values);
  };
  auto first = [](const State& state) { return state[0]; };
  switch (reducer) {
    case Reducer::kArgMin:
    case Reducer::kArgMax: {
      const Expr best =
          over_states(reducer == Reducer::kArgMin ? Reducer::kMin : Reducer::kMax, first);
      return {best, over_states(Reducer::kMin, [&](const State& state) {
                Expr wins = Equal(state[0], best);
                if (IsFloat(best->dtype)) wins = Or(wins, NotEqual(state[0], state[0]));
                return Select(wins, state[1], Extreme(state[1], true));
              })};
    }
    case Reducer::kMoments: {
      const Expr count = over_states(Reducer::kSum, first);
      const Expr mean = MeanOf(
          over_states(Reducer::kSum, [](const State& s) { return Weighted(s[0], s[1]); }), count);
      return {count, mean,
              over_states(Reducer::kSum, [&](const State& s) { return Deviation(s, mean); })};
    }
    case Reducer::kSoftmax: {
      const Expr max = over_states(Reducer::kMax, first);
      return {max, over_states(Reducer::kSum, [&](const State& s) {
                return Weighted(s[1], SoftmaxTerm(s[0], max, accuracy));
              })};
    }
    default:
      return {over_states(reducer, first)};
  }
}

Expr InTwoPasses(Expr reduce, Expr count) {
  const Reducer reducer = ReducerOf(reduce);
  if (reducer != Reducer::kMoments && reducer != Reducer::kSoftmax) return reduce;
  const State element(reduce->operands.begin(), reduce->operands.end());
  auto as_reduction = [&](Reducer plain, std::span<const Expr> value) {
    if (plain == Reducer::kSum && FloatOf(value[0]) == 1.0) return Cast(value[0]->dtype, count);
    return Reduce(plain, value);
  };
  return Combine(reducer, {&element, 1}, reduce->accuracy, as_reduction)[PartOf(reduce)];
}

}  // namespace kiln
