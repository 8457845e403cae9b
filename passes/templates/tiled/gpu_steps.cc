#include "passes/templates/tiled/gpu_steps.h"

#include <array>
#include <cstdint>

#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "passes/analysis/estimate.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/tiled/form.h"
#include "passes/templates/tiled/gpu.h"
#include "passes/templates/tiled/tile_mask.h"

namespace kiln::tiled {
namespace {

TileCover CoverOfTile(const Form& form, const Gpu& schedule, Expr first_row, Expr first_key) {
  const auto side = [](Expr axis, Expr first, int size, Expr extent) {
    return TileSide{axis, first, Min(first + size, extent) - 1};
  };
  return CoverOf(form.mask, std::array{side(form.row, first_row, schedule.Rows(), form.rows),
                                       side(form.key, first_key, schedule.keys, form.keys)});
}

}  // namespace

KeySteps::KeySteps(LoopBuilder& builder, const Form& form, const Gpu& schedule,
                   const AxisBinding& in_batch, Expr first_row)
    : builder_(builder),
      form_(form),
      schedule_(schedule),
      in_batch_(in_batch),
      first_row_(first_row),
      tiles_(CeilDiv(form.keys, schedule.keys)) {
  const Expr any_key = builder.pool().NewVariable(DType::kIndex, 1, Facts::Size());
  const TileCover cover = CoverOfTile(form, schedule, first_row, any_key);
  if (IsTrue(form.mask) || (IsTrue(cover.any) && IsFalse(cover.all))) return;
  list_ = builder.AddLocal(DType::kUInt16, schedule.Threads());
  counts_ = builder.AddLocal(DType::kUInt8, schedule.warps);
}

Expr KeySteps::Rounds() const {
  return list_ < 0 ? Min(tiles_, 1) : CeilDiv(tiles_, schedule_.Threads());
}

Expr KeySteps::Overhangs(Expr tile) const { return Less(form_.keys, (tile + 1) * schedule_.keys); }

Expr KeySteps::BeginRound(Expr round) {
  if (list_ < 0) return tiles_;
  round_ = round;
  ExprPool& pool = builder_.pool();
  const Expr thread = builder_.thread();
  const Expr own = (round * schedule_.Threads()) + thread;
  const Expr tile = Min(own, Max(tiles_ - 1, 0));
  const TileCover cover = CoverOfTile(form_, schedule_, first_row_, tile * schedule_.keys);
  const Expr wanted = And(Less(own, tiles_), in_batch_(cover.any));
  const Expr entry =
      (thread * 2) + Cast(DType::kIndex, Or(Not(in_batch_(cover.all)), Overhangs(tile)));
  builder_.Evaluate(entry);

  Expr in_warp = Cast(DType::kUInt32, wanted);
  Expr earlier = IntegerLike(in_warp, 0);
  for (int mask = 1; mask < Gpu::kWarp; mask *= 2) {
    const Expr others = Shuffle(in_warp, mask);
    builder_.Evaluate(others);
    earlier = Select(Equal(Mod(FloorDiv(thread, mask), 2), 1), earlier + others, earlier);
    in_warp = in_warp + others;
  }
  const Expr warp = FloorDiv(thread, Gpu::kWarp);
  builder_.Store(counts_, warp, Cast(DType::kUInt8, in_warp), Equal(Mod(thread, Gpu::kWarp), 0));
  builder_.Barrier();
  Expr place = Cast(DType::kIndex, Cast(DType::kUInt8, earlier));
  Expr steps = pool.Index(0);
  for (int other = 0; other < schedule_.warps; ++other) {
    const Expr count =
        Cast(DType::kIndex, builder_.Read(counts_, pool.Index(other), pool.Bool(true)));
    place = place + Select(Less(other, warp), count, pool.Index(0));
    steps = steps + count;
  }
  builder_.Store(list_, place, Cast(DType::kUInt16, entry), wanted);
  builder_.Barrier();
  return steps;
}

KeyStep KeySteps::At(Expr step) const {
  // The bound tells what is known of the keys, so that whole tiles need no guards.
  const Expr last = Max(tiles_ - 1, 0);
  if (list_ < 0) {
    const Expr tile = Min(step, last);
    return {tile * schedule_.keys,
            IsTrue(form_.mask) ? Overhangs(tile) : builder_.pool().Bool(true)};
  }
  const Expr entry = Cast(DType::kIndex, builder_.Read(list_, step, builder_.pool().Bool(true)));
  return {Min((round_ * schedule_.Threads()) + FloorDiv(entry, 2), last) * schedule_.keys,
          Equal(Mod(entry, 2), 1)};
}

bool LaterRowsAreHeavier(const Form& form) {
  ExprPool& pool = *form.mask->pool;
  const auto is_masked = [&](int64_t row, int64_t key) {
    const Expr mask =
        AxisBinding(pool).With({form.row, form.key}, {pool.Index(row), pool.Index(key)})(form.mask);
    return Likely(mask) == 0;
  };
  return is_masked(0, Likely(form.keys) - 1) || !is_masked(Likely(form.rows) - 1, 0);
}

}  // namespace kiln::tiled
