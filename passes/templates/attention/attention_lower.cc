#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>  // TUNING
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"
#include "ir/lowered/target.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/kernel.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/attention/attention.h"
#include "passes/templates/attention/attention_merge.h"

namespace kiln::attention {
namespace {

using Values = LoopBuilder::Values;

// One key of a team's step.
struct Key {
  std::vector<AxisBinding> in_row;  // for each row of the tile
  Values wanted;                    // by each row
  Expr needed;                      // by any
  Values key;                       // the thread's vectors
  Values value;
};

class TileEmitter {
 public:
  TileEmitter(const Kernel& kernel, const Gpu& schedule, const Target& target)
      : kernel_(kernel),
        form_(kernel),
        schedule_(schedule),
        pool_(*kernel.pool),
        warp_(target.warp_lanes),
        teams_(schedule.threads / schedule.team),
        tiles_(CeilDiv(form_.shared_count, schedule.rows)),
        builder_(kernel, form_.head_count * tiles_ * schedule.parts, pool_.Index(schedule.threads)),
        part_(Mod(builder_.block(), schedule.parts)),
        tile_(Mod(FloorDiv(builder_.block(), schedule.parts), tiles_)),
        head_(FloorDiv(FloorDiv(builder_.block(), schedule.parts), tiles_)),
        in_head_(AxisBinding(pool_).WithFlat(form_.heads, head_)),
        always_(pool_.Bool(true)),
        zero_(pool_.Float(DType::kFloat32, 0)),
        masked_(form_.Masked()) {
    for (int r = 0; r < schedule.rows; ++r) rows_.push_back(InRow(pool_.Index(r)));
    for (const Expr node :
         PostOrder(std::array{form_.mask, form_.score}, [](Expr e) { return e->op == Op::kDot; })) {
      if (node->op == Op::kLoad) score_loads_.push_back(node);
    }
  }

  Lowered Run() && {
    MergeTeams(RunOverKeys());
    Lowered lowered = std::move(builder_).Finish();
    if (schedule_.clustered) lowered.function.cluster = schedule_.parts;
    lowered.function.min_resident_blocks =
        (std::getenv("K_ONE") ? 384 : 512) / schedule_.threads;  // TUNING
    return lowered;
  }

 private:
  Expr SharedRow(Expr row) const { return (tile_ * schedule_.rows) + row; }

  // The last tile repeats its last row, and stores it once.
  AxisBinding InRow(Expr row) const {
    return in_head_.WithFlat(form_.shared, Min(SharedRow(row), Max(form_.shared_count - 1, 0)));
  }

  // Where this thread's vectors start in a key or a value of `size` elements. The last may be
  // beyond its end.
  Values Starts(int64_t size) const {
    Values starts;
    const Expr own = Mod(builder_.thread(), schedule_.team) * schedule_.vector;
    for (int64_t at = 0; at < size; at += int64_t{schedule_.team} * schedule_.vector)
      starts.push_back(own + at);
    return starts;
  }

  Expr Lanes(Expr start) const { return start + pool_.Lane(schedule_.vector); }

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
    Prefetch(pool_.Index(0), needed_first);
    ShareQueries(own_queries);
    // Each step finds out which keys the next one needs, whose loads then wait for no mask.
    const auto size = std::ssize(state);
    state.insert(state.end(), needed_first.begin(), needed_first.end());
    std::vector<int> lanes = lanes_;
    lanes.resize(state.size(), 1);
    return builder_.For(steps, state, lanes, [&](Expr step, const Values& carried) {
      std::vector<Key> keys = LoadKeys(step, {carried.begin() + size, carried.end()});
      const Values needed = Needed(step + 1);
      Prefetch(step + 1, needed);
      Values next = Step(keys, {carried.begin(), carried.begin() + size}, /*is_first=*/false);
      next.insert(next.end(), needed.begin(), needed.end());
      return next;
    });
  }

  // A query may be costly to compute, so each of its elements is left to one thread.
  Values LoadQueries() {
    Values queries;
    const int64_t count = schedule_.rows * form_.depth;
    for (int64_t first = 0; first < count; first += schedule_.threads) {
      const Expr element = Min(builder_.thread() + first, count - 1);
      AxisBinding binding = InRow(FloorDiv(element, form_.depth))
                                .With({form_.depth_axis}, {Mod(element, form_.depth)});
      queries.push_back(Fetched(form_.query, binding));
    }
    return queries;
  }

  void ShareQueries(const Values& own) {
    const int64_t count = schedule_.rows * form_.depth;
    const int shared = builder_.AddLocal(DType::kFloat32, count);
    Expr element = builder_.thread();
    for (const Expr query : own) {
      builder_.Store(shared, element, query, Less(element, count));
      element = element + schedule_.threads;
    }
    builder_.Barrier();
    for (int r = 0; r < schedule_.rows; ++r) {
      Values& query = queries_.emplace_back();
      for (const Expr start : Starts(form_.depth)) {
        query.push_back(
            builder_.Read(shared, Lanes(start + (r * form_.depth)), Less(start, form_.depth)));
      }
    }
  }

  // Starts the loads of `value`, and leaves its arithmetic for later.
  Expr Fetched(Expr value, AxisBinding& binding) {
    for (const Expr load : WorkOf({&value, 1}).loads) builder_.Evaluate(binding(load));
    return binding(value);
  }

  // The thread's vectors of `value`, which runs along `axis`. What is not read counts as zero.
  Values FetchVectors(Expr value, const AxisBinding& at_key, Expr axis, int64_t size) {
    const Expr source = value->op == Op::kCast ? value[0] : value;
    const bool is_zeroed =
        source->op == Op::kLoad && DependsOn(source, axis) && DependsOn(source, form_.key_axis);
    Values vectors;
    for (const Expr start : Starts(size)) {
      AxisBinding binding = at_key.With({axis}, {Lanes(start)}, Less(start, size));
      const Expr vector = Fetched(value, binding);
      // The score of a key that is not read is dropped anyway.
      const Expr counts = axis == form_.channel ? binding.mask() : Less(start, size);
      vectors.push_back(is_zeroed ? vector : Select(counts, vector, zero_));
    }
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

  // Registers hold one step's keys and values. The cache fetches the next one's meanwhile.
  void Prefetch(Expr step, const Values& needed) {
    if (std::getenv("K_NOPRE")) return;  // TUNING
    const Values positions = Positions(step);
    const auto prefetch = [&](Expr value, Expr axis, int64_t size) {
      for (const Expr load : WorkOf({&value, 1}).loads) {
        if (!DependsOn(load, axis) || !DependsOn(load, form_.key_axis) || load->has_check) continue;
        for (size_t k = 0; k < positions.size(); ++k) {
          for (const Expr start : Starts(size)) {
            const Expr at = in_head_.With({form_.key_axis}, {positions[k]}, needed[k])
                                .With({axis}, {start}, Less(start, size))(load);
            if (at->op == Op::kLoad) builder_.Prefetch(static_cast<int>(at->payload), at[1], at[0]);
          }
        }
      }
    };
    prefetch(form_.key, form_.depth_axis, form_.depth);
    prefetch(form_.value, form_.channel, form_.width);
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

  // Deals out `count` elements of the tile's results to the threads, from `first` on.
  void ForEachElement(Expr first, int64_t count,
                      absl::FunctionRef<void(Expr row, Expr channel)> body) {
    const int64_t turns = (count + schedule_.threads - 1) / schedule_.threads;
    builder_.For(pool_.Index(turns), [&](Expr turn) {
      const Expr own = (turn * schedule_.threads) + builder_.thread();
      const Expr row = FloorDiv(first + own, form_.width);
      const Expr exists = And(Less(row, schedule_.rows), Less(SharedRow(row), form_.shared_count));
      builder_.If(And(Less(own, count), exists), [&] { body(row, Mod(first + own, form_.width)); });
    });
  }

  void MergeTeams(const Values& state) {
    const int64_t elements = schedule_.rows * form_.width;
    const int statistics = builder_.AddLocal(DType::kFloat32, int64_t{2} * schedule_.rows * teams_);
    const int sums = builder_.AddLocal(DType::kFloat32, teams_ * elements);
    const Expr team = FloorDiv(builder_.thread(), schedule_.team);
    const Expr leads = Equal(Mod(builder_.thread(), schedule_.team), 0);
    const Expr* value = state.data();
    for (int64_t r = 0; r < schedule_.rows; ++r) {
      builder_.Store(statistics, team + (2 * r * teams_), *value++, leads);
      builder_.Store(statistics, team + (((2 * r) + 1) * teams_), *value++, leads);
      for (const Expr start : Starts(form_.width)) {
        builder_.Store(sums, Lanes((team * elements) + (r * form_.width) + start), *value++,
                       Less(start, form_.width));
      }
    }
    builder_.Barrier();

    // For the other blocks of a cluster: the sums, and then each row's maximum and total.
    const int64_t pairs = elements + (elements % 2);
    const int posted = schedule_.clustered
                           ? builder_.AddLocal(DType::kFloat32, pairs + (2L * schedule_.rows))
                           : -1;
    ForEachElement(pool_.Index(0), elements, [&](Expr row, Expr channel) {
      const Expr element = (row * form_.width) + channel;
      const Values both = ReadRun(row * (int64_t{2} * teams_), 2 * teams_, [&](Expr offset) {
        return builder_.Read(statistics, offset, always_);
      });
      std::vector<Partial> partials;
      partials.reserve(teams_);
      for (int t = 0; t < teams_; ++t) {
        partials.push_back(
            {both[t], both[teams_ + t], builder_.Read(sums, element + (t * elements), always_)});
      }
      const Partial merged = Merged(partials, form_);
      if (schedule_.clustered) {
        builder_.Store(posted, element, merged.sum, always_);
        builder_.Store(posted, (row * 2) + pairs, merged.max, Equal(channel, 0));
        builder_.Store(posted, (row * 2) + pairs + 1, merged.total, Equal(channel, 0));
      } else if (schedule_.parts > 1) {
        StorePart(builder_, kernel_, form_, schedule_.parts,
                  (head_ * form_.shared_count) + SharedRow(row), part_, channel, merged);
      } else {
        StoreResults(builder_, kernel_, form_, head_, SharedRow(row), channel, merged);
      }
    });
    if (schedule_.clustered) MergeCluster(posted, pairs);
  }

  // Each block finishes a share of the tile.
  void MergeCluster(int posted, int64_t pairs) {
    builder_.Barrier(/*cluster=*/true);
    const int64_t share = ((schedule_.rows * form_.width) + schedule_.parts - 1) / schedule_.parts;
    ForEachElement(part_ * share, share, [&](Expr row, Expr channel) {
      std::vector<Partial> partials;
      for (int part = 0; part < schedule_.parts; ++part) {
        const auto read = [&](Expr offset) {
          return builder_.Read(posted, offset, always_, pool_.Index(part));
        };
        const Values both = ReadRun((row * 2) + pairs, 2, read);
        partials.push_back({both[0], both[1], read((row * form_.width) + channel)});
      }
      StoreResults(builder_, kernel_, form_, head_, SharedRow(row), channel,
                   Merged(partials, form_));
    });
    // A block's shared memory goes with it.
    builder_.Barrier(/*cluster=*/true);
  }

  const Kernel& kernel_;
  const Form form_;
  const Gpu& schedule_;
  ExprPool& pool_;
  const int warp_;
  const int teams_;   // of a block
  const Expr tiles_;  // of a head
  LoopBuilder builder_;
  const Expr part_;
  const Expr tile_;
  const Expr head_;
  const AxisBinding in_head_;
  const Expr always_;
  const Expr zero_;
  const Expr masked_;
  std::vector<AxisBinding> rows_;
  Values score_loads_;           // of the mask too, but not of the dot product
  std::vector<Values> queries_;  // the thread's vectors, for each row
  std::vector<int> lanes_;       // of the state
};

}  // namespace

Lowered Gpu::Lower(const Kernel& kernel, const Target& target) const {
  return merges ? LowerMerge(kernel, parts) : TileEmitter(kernel, *this, target).Run();
}

}  // namespace kiln::attention
