#include "passes/templates/attention/attention_tile.h"

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/kernel.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/attention/attention.h"
#include "passes/templates/attention/attention_merge.h"

namespace kiln::attention {

TileEmitter::TileEmitter(const Kernel& kernel, const Gpu& schedule)
    : kernel_(kernel),
      form_(kernel),
      schedule_(schedule),
      pool_(*kernel.pool),
      teams_(schedule.threads / schedule.team),
      tiles_(CeilDiv(form_.shared_count, schedule.rows)),
      builder_(kernel, form_.head_count * tiles_ * schedule.parts, pool_.Index(schedule.threads)),
      part_(Mod(builder_.block(), schedule.parts)),
      tile_(Mod(FloorDiv(builder_.block(), schedule.parts), tiles_)),
      head_(FloorDiv(FloorDiv(builder_.block(), schedule.parts), tiles_)),
      in_head_(AxisBinding(pool_).WithFlat(form_.heads, head_)),
      always_(pool_.Bool(true)),
      zero_(pool_.Float(DType::kFloat32, 0)),
      masked_(form_.Masked()),
      statistics_(builder_.AddLocal(DType::kFloat32, int64_t{2} * schedule.rows * teams_)),
      sums_(builder_.AddLocal(DType::kFloat32, form_.width * schedule.rows * teams_)) {
  const auto is_dot = [](Expr node) { return node->op == Op::kDot; };
  for (const Expr node : PostOrder(std::array{form_.mask, form_.score}, is_dot)) {
    if (node->op == Op::kLoad) score_loads_.push_back(node);
  }
}

AxisBinding TileEmitter::InRow(Expr row) const {
  return in_head_.WithFlat(form_.shared, Min(SharedRow(row), Max(form_.shared_count - 1, 0)));
}

Values TileEmitter::LoadQueries() {
  Values queries;
  const int64_t count = schedule_.rows * form_.depth;
  for (int64_t first = 0; first < count; first += schedule_.threads) {
    const Expr element = Min(builder_.thread() + first, count - 1);
    AxisBinding binding =
        InRow(FloorDiv(element, form_.depth)).With({form_.depth_axis}, {Mod(element, form_.depth)});
    queries.push_back(Fetched(form_.query, binding));
  }
  return queries;
}

int TileEmitter::PostQueries(const Values& own) {
  const int64_t count = schedule_.rows * form_.depth;
  const int shared = builder_.AddLocal(DType::kFloat32, count);
  Expr element = builder_.thread();
  for (const Expr query : own) {
    builder_.Store(shared, element, query, Less(element, count));
    element = element + schedule_.threads;
  }
  builder_.Barrier();
  return shared;
}

Expr TileEmitter::Fetched(Expr value, AxisBinding& binding) {
  for (const Expr load : WorkOf({&value, 1}).loads) builder_.Evaluate(binding(load));
  return binding(value);
}

Expr TileEmitter::FetchVector(Expr value, const AxisBinding& at_key, Expr axis, Expr start) {
  const bool is_value = axis == form_.channel;
  const Expr inside = Less(start, is_value ? form_.width : form_.depth);
  AxisBinding binding = at_key.With({axis}, {Lanes(start)}, inside);
  const Expr vector = Fetched(value, binding);
  const Expr source = value->op == Op::kCast ? value[0] : value;
  if (source->op == Op::kLoad && DependsOn(source, axis) && DependsOn(source, form_.key_axis))
    return vector;
  // The score of a key that is not read is dropped anyway.
  return Select(is_value ? binding.mask() : inside, vector, ConstantLike(vector, 0));
}

void TileEmitter::PrefetchAt(Expr value, const AxisBinding& at_key, Expr axis, Expr start) {
  const Expr inside = Less(start, axis == form_.channel ? form_.width : form_.depth);
  AxisBinding binding = at_key.With({axis}, {start}, inside);
  for (const Expr load : WorkOf({&value, 1}).loads) {
    if (!DependsOn(load, axis) || !DependsOn(load, form_.key_axis) || load[0]->reads_memory ||
        load[1]->reads_memory)
      continue;
    const Expr at = binding(load);
    if (at->op == Op::kLoad) builder_.Prefetch(static_cast<int>(at->payload), at[1], at[0]);
  }
}

void TileEmitter::PostStatistics(Expr row, Expr max, Expr total, Expr guard) {
  const Expr place = (row * (int64_t{2} * teams_)) + FloorDiv(builder_.thread(), schedule_.team);
  builder_.Store(statistics_, place, max, guard);
  builder_.Store(statistics_, place + teams_, total, guard);
}

void TileEmitter::PostSums(Expr row, Expr channels, Expr sums, Expr guard) {
  const Expr team = FloorDiv(builder_.thread(), schedule_.team);
  builder_.Store(sums_, (((team * schedule_.rows) + row) * form_.width) + channels, sums, guard);
}

Lowered TileEmitter::Finish() {
  MergeTeams();
  Lowered lowered = std::move(builder_).Finish();
  if (schedule_.clustered) lowered.function.cluster = schedule_.parts;
  lowered.function.min_resident_blocks = schedule_.resident;
  return lowered;
}

void TileEmitter::ForEachElement(Expr first, int64_t count,
                                 absl::FunctionRef<void(Expr row, Expr channel)> body) {
  const int64_t turns = (count + schedule_.threads - 1) / schedule_.threads;
  builder_.For(pool_.Index(turns), [&](Expr turn) {
    const Expr own = (turn * schedule_.threads) + builder_.thread();
    const Expr row = FloorDiv(first + own, form_.width);
    const Expr exists = And(Less(row, schedule_.rows), Less(SharedRow(row), form_.shared_count));
    builder_.If(And(Less(own, count), exists), [&] { body(row, Mod(first + own, form_.width)); });
  });
}

void TileEmitter::MergeTeams() {
  const int64_t elements = schedule_.rows * form_.width;
  builder_.Barrier();

  // For the other blocks of a cluster: the sums, and then each row's maximum and total.
  const int64_t pairs = elements + (elements % 2);
  const int posted =
      schedule_.clustered ? builder_.AddLocal(DType::kFloat32, pairs + (2L * schedule_.rows)) : -1;
  ForEachElement(pool_.Index(0), elements, [&](Expr row, Expr channel) {
    const Expr element = (row * form_.width) + channel;
    const Values both = ReadRun(row * (int64_t{2} * teams_), 2 * teams_, [&](Expr offset) {
      return builder_.Read(statistics_, offset, always_);
    });
    std::vector<Partial> partials;
    partials.reserve(teams_);
    for (int t = 0; t < teams_; ++t) {
      partials.push_back(
          {both[t], both[teams_ + t], builder_.Read(sums_, element + (t * elements), always_)});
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

void TileEmitter::MergeCluster(int posted, int64_t pairs) {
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
    StoreResults(builder_, kernel_, form_, head_, SharedRow(row), channel, Merged(partials, form_));
  });
  // A block's shared memory goes with it.
  builder_.Barrier(/*cluster=*/true);
}

}  // namespace kiln::attention
