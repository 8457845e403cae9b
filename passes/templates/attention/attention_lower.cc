// Lowers attention with plain multiply-adds, which any GPU has for any type.
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/reducer.h"
#include "ir/lowered/target.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/kernel.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/attention/attention.h"
#include "passes/templates/attention/attention_merge.h"
#include "passes/templates/attention/attention_tile.h"

namespace kiln::attention {
namespace {

// One key of a team's step.
struct Key {
  std::vector<AxisBinding> in_row;  // for each row of the tile
  Values wanted;                    // by each row
  Expr needed;                      // by any
  Values key;                       // the thread's vectors
  Values value;
};

class PlainEmitter : TileEmitter {
 public:
  PlainEmitter(const Kernel& kernel, const Gpu& schedule, const Target& target)
      : TileEmitter(kernel, schedule), warp_(target.warp_lanes) {
    for (int r = 0; r < schedule.rows; ++r) rows_.push_back(InRow(pool_.Index(r)));
  }

  Lowered Run() && {
    const Values state = RunOverKeys();
    const Expr leads = Equal(Mod(builder_.thread(), schedule_.team), 0);
    const Expr* value = state.data();
    for (int r = 0; r < schedule_.rows; ++r, value += StateSize()) {
      PostStatistics(pool_.Index(r), value[0], value[1], leads);
      const Values starts = Starts(form_.width);
      for (size_t v = 0; v < starts.size(); ++v)
        PostSums(pool_.Index(r), Lanes(starts[v]), value[2 + v], Less(starts[v], form_.width));
    }
    return Finish();
  }

 private:
  // Where this thread's vectors start in a key or a value of `size` elements. The last may be
  // beyond its end.
  Values Starts(int64_t size) const {
    Values starts;
    const Expr own = Mod(builder_.thread(), schedule_.team) * schedule_.vector;
    for (int64_t at = 0; at < size; at += int64_t{schedule_.team} * schedule_.vector)
      starts.push_back(own + at);
    return starts;
  }

  // The state of a team holds, for each row, its maximum, its total and its vectors of sums.
  size_t StateSize() const { return 2 + Starts(form_.width).size(); }

  Values RunOverKeys() {
    Values state;
    for (int r = 0; r < schedule_.rows; ++r) {
      state.push_back(masked_);
      state.resize(state.size() + StateSize() - 1, zero_);
      lanes_.resize(lanes_.size() + 2, 1);
      lanes_.resize(state.size(), schedule_.vector);
    }
    for (const Expr position : Positions(pool_.Index(0))) Prefetch(Unmasked(position));
    builder_.AwaitEarlierKernels();
    // All that the first loads of keys wait for is asked for at once.
    for (const Expr load : score_loads_) {
      if (DependsOn(load, form_.key_axis)) continue;
      for (AxisBinding& row : rows_) builder_.Evaluate(row(load));
    }
    const Values own_queries = LoadQueries();
    const Expr steps =
        CeilDiv(kernel_.reduced[0], int64_t{teams_} * schedule_.unroll * schedule_.parts);
    const Values needed_first = Needed(pool_.Index(0));
    if (IntegerOf(steps) == 1) {
      std::vector<Key> keys = LoadKeys(pool_.Index(0), needed_first);
      ShareQueries(own_queries);
      return Step(keys, state, /*is_first=*/true);
    }
    ShareQueries(own_queries);
    // Each step finds out which keys the next one needs, whose loads then wait for no mask.
    const auto size = std::ssize(state);
    state.insert(state.end(), needed_first.begin(), needed_first.end());
    std::vector<int> lanes = lanes_;
    lanes.resize(state.size(), 1);
    return builder_.For(steps, state, lanes, [&](Expr step, const Values& carried) {
      std::vector<Key> keys = LoadKeys(step, {carried.begin() + size, carried.end()});
      const Values needed = Needed(step + 1);
      Values next = Step(keys, {carried.begin(), carried.begin() + size}, /*is_first=*/false);
      next.insert(next.end(), needed.begin(), needed.end());
      return next;
    });
  }

  void ShareQueries(const Values& own) {
    const int shared = PostQueries(own);
    for (int r = 0; r < schedule_.rows; ++r) {
      Values& query = queries_.emplace_back();
      for (const Expr start : Starts(form_.depth)) {
        query.push_back(
            builder_.Read(shared, Lanes(start + (r * form_.depth)), Less(start, form_.depth)));
      }
    }
  }

  Values FetchVectors(Expr value, const AxisBinding& at_key, Expr axis, int64_t size) {
    Values vectors;
    for (const Expr start : Starts(size))
      vectors.push_back(FetchVector(value, at_key, axis, start));
    return vectors;
  }

  // Of the team's keys in this step. They may lie beyond the last.
  Values Positions(Expr step) const {
    const int teams_in_warp = warp_ / schedule_.team;
    const Expr warp = (step * (schedule_.threads / warp_)) + FloorDiv(builder_.thread(), warp_);
    const Expr chunk = (warp * schedule_.parts) + part_;
    const Expr team = Mod(FloorDiv(builder_.thread(), schedule_.team), teams_in_warp);
    Values positions;
    for (int k = 0; k < schedule_.unroll; ++k)
      positions.push_back((((chunk * schedule_.unroll) + k) * teams_in_warp) + team);
    return positions;
  }

  // With nothing loaded yet.
  Key KeyAt(Expr position) const {
    Key key;
    const Expr exists = Less(position, kernel_.reduced[0]);
    for (const AxisBinding& row : rows_) {
      key.in_row.push_back(row.With({form_.key_axis}, {position}, exists));
      key.wanted.push_back(And(exists, key.in_row.back()(form_.mask)));
    }
    return key;
  }

  // For each of the team's keys, whether any row wants it.
  Values Needed(Expr step) {
    Values needed;
    for (const Expr position : Positions(step)) {
      Expr any = pool_.Bool(false);
      for (const Expr wanted : KeyAt(position).wanted) any = Or(any, wanted);
      needed.push_back(any);
    }
    for (const Expr load : WorkOf(needed).loads) builder_.Evaluate(load);
    return needed;
  }

  // Only for the first step. Later, prefetches would slow down the loads that are in flight.
  void Prefetch(const AxisBinding& at_key) {
    for (const Expr start : Starts(form_.depth))
      PrefetchAt(form_.key, at_key, form_.depth_axis, start);
    for (const Expr start : Starts(form_.width))
      PrefetchAt(form_.value, at_key, form_.channel, start);
  }

  std::vector<Key> LoadKeys(Expr step, const Values& needed) {
    std::vector<Key> keys;
    std::vector<AxisBinding> at_keys;
    for (const Expr position : Positions(step)) {
      at_keys.push_back(in_head_.With({form_.key_axis}, {position}, needed[keys.size()]));
      Key& key = keys.emplace_back(KeyAt(position));
      key.needed = needed[keys.size() - 1];
      key.key = FetchVectors(form_.key, at_keys.back(), form_.depth_axis, form_.depth);
    }
    for (size_t k = 0; k < keys.size(); ++k)
      keys[k].value = FetchVectors(form_.value, at_keys[k], form_.channel, form_.width);
    for (Key& key : keys) {
      for (AxisBinding& binding : key.in_row) {
        for (const Expr load : score_loads_) builder_.Evaluate(binding(load));
      }
    }
    return keys;
  }

  // A warp whose keys are all masked does no arithmetic.
  Values Step(std::vector<Key>& keys, const Values& state, bool is_first) {
    Expr needed = pool_.Bool(false);
    for (const Key& key : keys) needed = Or(needed, key.needed);
    Expr vote = Cast(DType::kUInt32, needed);
    for (int mask = schedule_.team; mask < warp_; mask *= 2) vote = Or(vote, Shuffle(vote, mask));
    // A loop of one turn or none is a branch that yields values.
    const Expr turns = Select(Equal(vote, 0), pool_.Index(0), pool_.Index(1));
    return builder_.For(turns, state, lanes_, [&](Expr, const Values& carried) {
      const Values dots = Dots(keys);
      Values next;
      for (size_t r = 0; r < rows_.size(); ++r) {
        Values scores;
        for (size_t k = 0; k < keys.size(); ++k) {
          AxisBinding& binding = keys[k].in_row[r];
          if (form_.dot) binding.Bind(form_.dot, dots[(k * rows_.size()) + r]);
          scores.push_back(Select(keys[k].wanted[r], binding(form_.score), masked_));
        }
        Accumulate(keys, scores, is_first ? nullptr : &carried[r * StateSize()], next);
      }
      return next;
    });
  }

  // Of each key with each row. Every thread of a team gets the same.
  Values Dots(const std::vector<Key>& keys) {
    Values dots;
    for (const Key& key : keys) {
      for (const Values& query : queries_) {
        Expr dot;
        for (size_t v = 0; v < query.size(); ++v) {
          for (int lane = 0; lane < schedule_.vector; ++lane) {
            const Expr a = ExtractLane(query[v], lane);
            const Expr b = ExtractLane(key.key[v], lane);
            dot = dot ? MultiplyAdd(a, b, dot) : a * b;
          }
        }
        builder_.Evaluate(dots.emplace_back(dot));
      }
    }
    // Shuffles keep their order, so those that do not wait for each other go together.
    for (int mask = 1; mask < schedule_.team; mask *= 2) {
      for (Expr& dot : dots) builder_.Evaluate(dot = dot + Shuffle(dot, mask));
    }
    return dots;
  }

  // Appends a row's state to `next`. `old` points to what it was, if anything.
  void Accumulate(const std::vector<Key>& keys, const Values& scores, const Expr* old,
                  Values& next) const {
    Values weights = scores;
    Expr decay;
    if (form_.is_linear) {
      next.insert(next.end(), 2, zero_);
    } else {
      Expr max = FoldPairwise(Reducer::kMax, scores);
      if (old != nullptr) max = Max(max, old[0]);
      for (Expr& weight : weights) weight = SoftmaxTerm(weight, max, form_.accuracy);
      if (old != nullptr) decay = SoftmaxTerm(old[0], max, form_.accuracy);
      const Expr total = FoldPairwise(Reducer::kSum, weights);
      next.push_back(max);
      next.push_back(decay ? MultiplyAdd(old[1], decay, total) : total);
      // A weight that is not finite spoils the mean through the total.
      if (form_.value == zero_) return next.resize(next.size() + keys[0].value.size(), zero_);
    }
    for (size_t v = 0; v < keys[0].value.size(); ++v) {
      Expr sum = old != nullptr ? old[2 + v] : Expr();
      if (decay) sum = sum * decay;
      for (size_t k = 0; k < keys.size(); ++k) {
        sum = sum ? MultiplyAdd(keys[k].value[v], weights[k], sum) : keys[k].value[v] * weights[k];
      }
      next.push_back(sum);
    }
  }

  const int warp_;
  std::vector<AxisBinding> rows_;
  std::vector<Values> queries_;  // the thread's vectors, for each row
  std::vector<int> lanes_;       // of the state
};

}  // namespace

Lowered Gpu::Lower(const Kernel& kernel, const Target& target) const {
  if (merges) return LowerMerge(kernel, parts);
  return on_tensor_cores ? LowerOnTensorCores(kernel, *this)
                         : PlainEmitter(kernel, *this, target).Run();
}

}  // namespace kiln::attention
