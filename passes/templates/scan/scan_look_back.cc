#include "passes/templates/scan/scan_look_back.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "ir/expr/build.h"
#include "passes/kernel/flatten.h"

namespace kiln::scan {
namespace {

// Windows wait for each other in turn, so they must be long to keep memory busy. Within one, a
// single thread joins the totals.
constexpr int64_t kMostTilesInWindow = 128;
constexpr int64_t kTotalsPerTurn = 8;

// A word of scratch memory holds 32 bits of a state, and this bit once it has been published.
constexpr int64_t kPublished = int64_t{1} << 32;

int WordsOf(Expr part) { return ByteSize(part->dtype) == 8 ? 2 : 1; }

int WordsOfState(const Kernel& kernel) {
  const ScanLoop loop(kernel);
  int words = IsFalse(loop.restart) ? 0 : 1;
  for (Expr part : Identities(loop.scans)) words += WordsOf(part);
  return words;
}

DType BitsType(DType type) {
  if (!IsFloat(type)) return type;
  return IsHalf(type) ? DType::kUInt16 : ByteSize(type) == 4 ? DType::kUInt32 : DType::kUInt64;
}

}  // namespace

SplitKernel WithLookBack(const Kernel& kernel, const Team& team, Expr blocks) {
  // The first word counts the blocks that have started.
  const Expr words = (blocks * (WordsOfState(kernel) * team.across * team.lanes)) + 1;
  Kernel scanning = kernel;
  const auto buffer = static_cast<int>(kernel.buffers.size());
  scanning.buffers.push_back({.dtype = DType::kUInt64, .alignment = kAlignment});
  Kernel clearing = {
      .pool = kernel.pool, .kept = {words}, .buffers = scanning.buffers, .narrow = kernel.narrow};
  clearing.outputs = {{buffer, Axis(0, words), kernel.pool->Integer(DType::kUInt64, 0), false}};
  return {{{std::move(clearing)}, {std::move(scanning), SplitKernel::Scheduling::kInherited}},
          {{DType::kUInt64, words}}};
}

LookBack::LookBack(LoopBuilder& builder, const Kernel& kernel, const Team& team, Expr strips)
    : builder_(builder),
      team_(team),
      strips_(strips),
      buffer_(static_cast<int>(kernel.buffers.size()) - 1),
      words_(WordsOfState(kernel)) {
  const Expr zero = builder.pool().Index(0);
  const Expr is_first = Equal(builder.thread(), 0);
  const int shared = builder.AddLocal(DType::kUInt64, 1);
  builder.Store(shared, zero, builder.Read(Read::Kind::kTicket, buffer_, zero, is_first), is_first);
  builder.Barrier();
  const Expr ticket = Cast(DType::kInt32, builder.Read(shared, zero, builder.pool().Bool(true)));
  // The bounds change no ticket, but say what is known of it.
  number_ = Min(Max(Cast(DType::kIndex, ticket), 0), builder.block()->facts.max);
}

Expr LookBack::OffsetOf(Expr step, int word) const {
  const Expr tile = (step * strips_) + Mod(number_, strips_);
  const Expr line = (((tile * words_) + word) * team_.lanes) + builder_.pool().Lane(team_.lanes);
  return (line * team_.across) + team_.Place(builder_) + 1;
}

void LookBack::Publish(Expr step, const States& states, Expr guard) {
  int word = 0;
  for (Expr part : states) {
    const Expr bits = Cast(DType::kUInt64, Bitcast(BitsType(part->dtype), part));
    for (int half = 0; half < WordsOf(part); ++half) {
      const Expr piece = Apply(Op::kShiftRight, {bits, IntegerLike(bits, int64_t{32} * half)});
      const Expr marked =
          Or(And(piece, IntegerLike(bits, kPublished - 1)), IntegerLike(bits, kPublished));
      builder_.Store(buffer_, OffsetOf(step, word++), marked, guard, Combiner::kSum);
    }
  }
}

// Where `guard` is false, it gives the states of an empty stretch.
States LookBack::Await(const ScanLoop& loop, Expr step, const States& like, Expr guard) {
  int word = 0;
  const auto next = [&] {
    return builder_.Read(Read::Kind::kAwait, buffer_, OffsetOf(step, word++), guard) - kPublished;
  };
  States states;
  for (Expr part : like) {
    Expr bits = next();
    if (WordsOf(part) == 2) bits = bits + (next() * kPublished);
    states.push_back(Bitcast(part->dtype, Cast(BitsType(part->dtype), bits)));
  }
  return loop.Where(guard, states);
}

std::vector<States> LookBack::Before(const ScanLoop& loop, const States& total) {
  ExprPool& pool = builder_.pool();
  const int64_t window = std::min(team_.along, kMostTilesInWindow);
  const Expr step = FloorDiv(number_, strips_);
  const Expr place = Mod(step, window);
  const Expr is_last = Equal(place, window - 1);
  const Expr rank = team_.Rank(builder_);
  Publish(step, total, And(Equal(rank, 0), Not(is_last)));

  const SharedStates totals(builder_, team_, total, window);
  totals.Write(rank, Await(loop, step - place + rank, total, Less(rank, place)),
               Less(rank, window));
  builder_.Barrier();
  builder_.If(Equal(rank, 0), [&] {
    const int64_t per_turn = std::min(kTotalsPerTurn, window);
    const auto join = [&](Expr turn, States states) {
      for (int64_t t = 0; t < per_turn; ++t)
        states = loop.Joined(states, totals.Read((turn * per_turn) + t));
      return states;
    };
    const States near = builder_.For(CeilDiv(place, per_turn), loop.Where(pool.Bool(false), total),
                                     team_.lanes, join);
    const States far = Await(loop, step - place - 1, total, LessEqual(window, step));
    Publish(step, loop.Joined(far, loop.Joined(near, total)), is_last);
    totals.Write(pool.Index(0), near, pool.Bool(true));
    totals.Write(pool.Index(1), far, pool.Bool(true));
  });
  builder_.Barrier();
  return {totals.Read(pool.Index(0)), totals.Read(pool.Index(1))};
}

}  // namespace kiln::scan
