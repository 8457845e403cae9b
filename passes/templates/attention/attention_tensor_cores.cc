// Lowers attention on tensor cores. A warp takes 32 keys at a time, and its thread 4 * g + t
//
// - loads a quarter of the keys g, g + 8, g + 16 and g + 24,
// - gets the scores of row g for its *own* keys 2 * t and 2 * t + 1 of each of those four eights,
// - loads an eighth of its own keys' values, and
// - keeps the sums of row g for 16 of every 64 channels.
//
// The order of a sum's terms is free, so all loads are whole vectors and nothing is exchanged.
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/reducer.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/kernel.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/attention/attention.h"
#include "passes/templates/attention/attention_merge.h"
#include "passes/templates/attention/attention_tile.h"

namespace kiln::attention {
namespace {

constexpr int kQuad = 4;   // threads that share a row
constexpr int kEight = 8;  // quads, a vector's lanes, a thread's own keys, and a product's columns
constexpr int64_t kLineElements = 64;  // of 16 bits, in a line of the cache

Expr Packed(const Values& scalars) {
  const auto count = static_cast<int>(scalars.size());
  return TransposeLanes(scalars, count, count, 0);
}

Expr IsSet(Expr bits, Expr place) {
  const Expr shifted = Apply(Op::kShiftRight, {bits, Cast(bits->dtype, place)});
  return Equal(And(shifted, IntegerLike(bits, 1)), 1);
}

class TensorEmitter : TileEmitter {
 public:
  TensorEmitter(const Kernel& kernel, const Gpu& schedule)
      : TileEmitter(kernel, schedule),
        lane_(Mod(builder_.thread(), schedule.team)),
        quad_(FloorDiv(lane_, kQuad)),
        in_quad_(Mod(lane_, kQuad)),
        own_row_(Min(quad_, schedule.rows - 1)),
        row_(InRow(own_row_)),
        no_terms_(ConstantLike(form_.key[0], 0)) {}

  Lowered Run() && {
    const Values state = RunOverKeys();
    Expr total = state[1];
    for (int mask = 1; mask < kQuad; mask *= 2) total = total + Shuffle(total, mask);
    builder_.Evaluate(total);
    const Expr exists = Less(quad_, schedule_.rows);
    PostStatistics(quad_, state[0], total, And(exists, Equal(in_quad_, 0)));
    for (int64_t v = 0; v < ValueVectors(); ++v) {
      for (int column = 0; column < 2; ++column) {
        Values sums;
        for (int lane = 0; lane < kEight; ++lane) sums.push_back(state[SumAt(v, lane) + column]);
        const Expr start = ((in_quad_ * 2) + ((v * kEight) + column)) * kEight;
        PostSums(quad_, Lanes(start), Packed(sums), And(exists, Less(start, form_.width)));
      }
    }
    return Finish();
  }

 private:
  // The loads of one step.
  struct Chunk {
    std::vector<Values> keys;    // for each eight keys, the thread's vectors
    std::vector<Values> values;  // for each of the thread's vectors, those of its own keys
    std::vector<AxisBinding> own;
  };

  // The state is the row's maximum, the thread's share of its total, and then pairs of sums.
  int64_t ValueVectors() const { return (form_.width + (kEight * kEight) - 1) / (kEight * kEight); }
  static size_t SumAt(int64_t vector, int lane) { return 2 + (2 * ((vector * kEight) + lane)); }

  Values DepthStarts() const {
    Values starts;
    for (int64_t at = 0; at < form_.depth; at += int64_t{kQuad} * kEight)
      starts.push_back((in_quad_ * kEight) + at);
    return starts;
  }

  Expr FirstKey(Expr step) const {
    const Expr warp = (step * teams_) + FloorDiv(builder_.thread(), schedule_.team);
    return ((warp * schedule_.parts) + part_) * Gpu::kTensorKeys;
  }

  // Among the keys of a step, counted from the thread's first own one.
  static int OwnKey(int k) { return (k / 2 * kEight) + (k % 2); }

  AxisBinding AtOwnKey(Expr step, int k) const {
    const Expr position = FirstKey(step) + (in_quad_ * 2) + OwnKey(k);
    return row_.With({form_.key_axis}, {position}, Less(position, kernel_.reduced[0]));
  }

  // Two sets of bits: the own keys that the thread's row wants, and the keys that any row does.
  Values Wanted(Expr step) {
    std::vector<AxisBinding> own;
    for (int k = 0; k < kEight; ++k) own.push_back(AtOwnKey(step, k));
    Expr bits = pool_.Integer(DType::kUInt32, 0);
    for (int k = 0; k < kEight; ++k) {
      const Expr wanted = And(own[k].mask(), Fetched(form_.mask, own[k]));
      bits = Or(bits,
                Select(wanted, IntegerLike(bits, int64_t{1} << OwnKey(k)), IntegerLike(bits, 0)));
    }
    Expr any = Apply(Op::kShiftLeft, {bits, Cast(DType::kUInt32, in_quad_ * 2)});
    const bool rows_differ = (form_.mask->axes & AxisBitsOf(form_.shared)) != 0;
    for (int mask = 1; mask < (rows_differ ? schedule_.team : kQuad); mask *= 2)
      any = Or(any, Shuffle(any, mask));
    builder_.Evaluate(any);
    return {bits, any};
  }

  AxisBinding AtKey(Expr step, Expr key, Expr needed) const {
    return in_head_.With({form_.key_axis}, {FirstKey(step) + key}, IsSet(needed, key));
  }

  // Only for the first step. Later, prefetches would slow down the loads that are in flight.
  void Prefetch(const AxisBinding& at_key) {
    for (int64_t at = 0; at < form_.depth; at += kLineElements)
      PrefetchAt(form_.key, at_key, form_.depth_axis, pool_.Index(at));
    for (int64_t at = 0; at < form_.width; at += kLineElements)
      PrefetchAt(form_.value, at_key, form_.channel, pool_.Index(at));
  }

  Chunk Load(Expr step, Expr needed) {
    Chunk chunk;
    for (int first = 0; first < Gpu::kTensorKeys; first += kEight) {
      const AxisBinding at_key = AtKey(step, quad_ + first, needed);
      Values& vectors = chunk.keys.emplace_back();
      for (const Expr start : DepthStarts())
        vectors.push_back(FetchVector(form_.key[0], at_key, form_.depth_axis, start));
    }
    chunk.values.resize(ValueVectors());
    for (int k = 0; k < kEight; ++k) {
      const AxisBinding at_key = AtKey(step, (in_quad_ * 2) + OwnKey(k), needed);
      for (int64_t v = 0; v < ValueVectors(); ++v) {
        const Expr start = (quad_ + (v * kEight)) * kEight;
        chunk.values[v].push_back(FetchVector(form_.value[0], at_key, form_.channel, start));
      }
      AxisBinding& own = chunk.own.emplace_back(AtOwnKey(step, k));
      for (const Expr load : score_loads_) builder_.Evaluate(own(load));
    }
    return chunk;
  }

  void ShareQueries(const Values& own) {
    const int shared = PostQueries(own);
    for (const Expr start : DepthStarts()) {
      const Expr offset = Lanes((own_row_ * form_.depth) + start);
      query_.push_back(
          Cast(no_terms_->dtype, builder_.Read(shared, offset, Less(start, form_.depth))));
      builder_.Evaluate(query_.back());
    }
  }

  Values RunOverKeys() {
    Values state(SumAt(ValueVectors(), 0), zero_);
    state[0] = masked_;
    Prefetch(Unmasked(FirstKey(pool_.Index(0)) + lane_));
    builder_.AwaitEarlierKernels();
    for (const Expr load : score_loads_) {
      if (!DependsOn(load, form_.key_axis)) builder_.Evaluate(row_(load));
    }
    const Values own_queries = LoadQueries();
    const Expr steps =
        CeilDiv(kernel_.reduced[0], int64_t{teams_} * Gpu::kTensorKeys * schedule_.parts);
    const Values first = Wanted(pool_.Index(0));
    if (IntegerOf(steps) == 1) {
      Chunk chunk = Load(pool_.Index(0), first[1]);
      ShareQueries(own_queries);
      return IfAny(first[1], state, [&](const Values&) { return Step(chunk, first[0], state); });
    }
    ShareQueries(own_queries);
    const size_t size = state.size();
    state.insert(state.end(), first.begin(), first.end());
    return builder_.For(steps, state, 1, [&](Expr step, Values carried) {
      const Expr wanted = carried[size];
      const Expr needed = carried[size + 1];
      carried.resize(size);
      Chunk chunk = Load(step, needed);
      const Values next = Wanted(step + 1);
      carried = IfAny(needed, carried, [&](const Values& old) { return Step(chunk, wanted, old); });
      carried.insert(carried.end(), next.begin(), next.end());
      return carried;
    });
  }

  Values Step(Chunk& chunk, Expr wanted, const Values& old) {
    Values scores;
    for (const Values& key : chunk.keys) {
      Expr dots = zero_;
      for (size_t v = 0; v < key.size(); ++v)
        builder_.Evaluate(dots = TileProduct(dots, query_[v], no_terms_, key[v], kEight));
      for (int column = 0; column < 2; ++column) {
        const auto k = static_cast<int>(scores.size());
        chunk.own[k].Bind(form_.dot, ExtractLane(dots, column));
        scores.push_back(
            Select(IsSet(wanted, pool_.Index(OwnKey(k))), chunk.own[k](form_.score), masked_));
      }
    }
    Expr max = Max(FoldPairwise(Reducer::kMax, scores), old[0]);
    for (int mask = 1; mask < kQuad; mask *= 2) max = Max(max, Shuffle(max, mask));
    for (Expr& score : scores) score = SoftmaxTerm(score, max, form_.accuracy);
    const Expr decay = SoftmaxTerm(old[0], max, form_.accuracy);
    const auto decayed = [&](Expr sum) { return sum == zero_ ? sum : sum * decay; };
    Values next = {max, MultiplyAdd(old[1], decay, FoldPairwise(Reducer::kSum, scores))};
    const Expr weights = Cast(no_terms_->dtype, Packed(scores));
    for (const Values& vectors : chunk.values) {
      for (int lane = 0; lane < kEight; ++lane) {
        const size_t at = next.size();
        const Expr sums =
            TileProduct(Packed({decayed(old[at]), decayed(old[at + 1]), zero_, zero_}), weights,
                        no_terms_, TransposeLanes(vectors, kEight, kEight, lane), kEight);
        builder_.Evaluate(sums);
        next.insert(next.end(), {ExtractLane(sums, 0), ExtractLane(sums, 1)});
      }
    }
    return next;
  }

  // A warp whose keys are all masked does no arithmetic.
  Values IfAny(Expr needed, const Values& state, const auto& body) {
    const Expr turns = Select(Equal(needed, 0), pool_.Index(0), pool_.Index(1));
    return builder_.For(turns, state, 1, [&](Expr, const Values& old) { return body(old); });
  }

  const Expr lane_;
  const Expr quad_;
  const Expr in_quad_;
  const Expr own_row_;  // quads beyond the tile repeat its last row
  AxisBinding row_;
  const Expr no_terms_;  // for the lower half of each product, which is not used
  Values query_;
};

}  // namespace

Lowered LowerOnTensorCores(const Kernel& kernel, const Gpu& schedule) {
  return TensorEmitter(kernel, schedule).Run();
}

}  // namespace kiln::attention
