// The loops of a tiled kernel on a CPU.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "ir/expr/build.h"
#include "ir/expr/dtype.h"
#include "ir/expr/expr.h"
#include "ir/expr/op.h"
#include "ir/expr/reducer.h"
#include "ir/expr/shape.h"
#include "ir/expr/traverse.h"
#include "ir/lowered/loop.h"
#include "ir/lowered/target.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/kernel/inner_loops.h"
#include "passes/kernel/kernel.h"
#include "passes/lower/accesses.h"
#include "passes/lower/binding.h"
#include "passes/lower/cpu_tasks.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/tiled/cpu.h"
#include "passes/templates/tiled/cpu_panels.h"
#include "passes/templates/tiled/form.h"
#include "passes/templates/tiled/tile_mask.h"

namespace kiln::tiled {
namespace {

// Fewer keys stay in the second-level cache from one block of rows to the next.
constexpr int64_t kLeastPrefetchedKeys = 512;
// Of attention's results, each lane of which is read on its own.
constexpr int kChannelLanes = 8;

class CpuBlockEmitter {
 public:
  // `place` is in the batch, then among the blocks of channels and of rows.
  CpuBlockEmitter(const Kernel& kernel, const Form& form, const Cpu& schedule, LoopBuilder& builder,
                  const Indices& place)
      : kernel_(kernel),
        form_(form),
        schedule_(schedule),
        builder_(builder),
        pool_(*kernel.pool),
        always_(pool_.Bool(true)),
        zero_(pool_.Index(0)),
        lanes_(schedule.vector),
        lane_(pool_.Lane(lanes_)),
        batch_(AxisBinding(pool_).With(form.batch, place)),
        rows_(BlockOf(form.row, form.rows, place.back(), schedule.block_rows)),
        channels_(
            BlockOf(form.channel, form.channels, place[place.size() - 2], schedule.block_channels)),
        strips_(CeilDiv(rows_.count, lanes_)) {}

  void Emit() {
    Allocate();
    Clear();
    builder_.If(Less(0, form_.keys), [&] {
      for (size_t d = 0; d < form_.dots.size(); ++d) {
        if (HoldsQueries(d)) FillQueries(d, DepthAt(d, zero_));
      }
    });
    builder_.For(CeilDiv(form_.keys, schedule_.block_keys), [&](Expr number) {
      const Stretch keys = BlockOf(form_.key, form_.keys, number, schedule_.block_keys);
      builder_.If(Cover(rows_, keys).any, [&] {
        builder_.If(IsTrue(form_.mask) ? always_ : FindUnmaskedKeys(keys), [&] { EmitKeys(keys); });
      });
    });
    EmitResults();
  }

 private:
  // What one strip has to do in a block of keys.
  struct Strip {
    Expr left;  // its first row in the block
    Stretch rows;
    Stretch keys;
    Expr skipped;  // the block's keys before those
    Expr is_full;  // the mask leaves all of them in
  };

  // An operand whose elements are broadcast. Its panel has the order of its memory.
  struct Scalars {
    Panel panel;
    bool along_keys;
  };

  // The lines of `statistics_`.
  enum Statistic : uint8_t { kMaxSoFar, kTotalSoFar, kMaxOfBlock, kRescaling, kStatistics };

  // What `groups_` holds for each strip: the groups of keys that the mask may leave in, and how
  // many of them it leaves in whole.
  enum GroupField : uint8_t { kFirstGroup, kEndOfGroups, kFullGroups, kGroupFields };

  static Stretch BlockOf(Expr axis, Expr extent, Expr number, int size) {
    if (extent->facts.max <= size) return {axis, IntegerLike(extent, 0), extent};
    const Expr first = number * size;
    const bool is_whole = extent->facts.MultipleOf(size);
    return {axis, first, is_whole ? IntegerLike(extent, size) : Min(extent - first, size)};
  }

  static int64_t RoundedUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

  Stretch DepthAt(size_t dot, Expr number) const {
    return BlockOf(form_.dots[dot].depth, form_.dots[dot].depths, number, schedule_.block_depth);
  }
  bool HoldsQueries(size_t dot) const {
    return form_.dots[dot].depths->facts.max <= schedule_.block_depth;
  }
  Expr MinusInfinity() const {
    return pool_.Float(form_.dtype(), -std::numeric_limits<double>::infinity());
  }

  // A kernel may want only the maximum and the total of a softmax.
  size_t SumCount() const {
    const auto is_mean = [](const auto& reduction) { return reduction.second == 0; };
    return std::ranges::any_of(form_.reductions, is_mean) ? form_.sums.size() : 0;
  }

  // Of the lines of scalars. An odd number of vectors spreads a column over the cache's sets.
  int64_t WidthFor(int64_t columns) const {
    return (RoundedUp(columns, lanes_) / lanes_ | 1) * lanes_;
  }

  Panel AddPanel(DType type, int64_t lines, int64_t columns) {
    return {builder_.AddLocal(type, lines * columns), lines, lanes_};
  }

  void Allocate() {
    const DType type = form_.dtype();
    const int rows = schedule_.block_rows;
    // The last tile may reach past the keys or the channels.
    const int64_t keys = schedule_.block_keys + (form_.attends ? schedule_.tile : 0);
    const int64_t channels =
        std::max(RoundedUp(schedule_.block_channels, schedule_.tile),
                 RoundedUp(schedule_.block_channels, form_.attends ? kChannelLanes : 1));
    const int64_t depth = RoundedUp(schedule_.block_depth, kCpuSquare);
    for (size_t d = 0; d < form_.dots.size(); ++d) queries_.push_back(AddPanel(type, depth, rows));
    for (size_t w = 0; w < std::max(form_.dots.size(), form_.sums.size()); ++w)
      weights_.push_back(AddPanel(type, keys, rows));
    for (size_t s = 0; s < SumCount(); ++s)
      sums_.push_back(AddPanel(schedule_.total_type, channels, rows));
    const int head = std::max(schedule_.block_channels, schedule_.block_depth);
    scalars_ = builder_.AddLocal(
        type, std::max(keys * WidthFor(head),
                       std::max(channels, depth) * WidthFor(schedule_.block_keys)) +
                  schedule_.tile);
    if (form_.has_softmax) statistics_ = AddPanel(type, kStatistics, rows);
  }

  Expr Get(const Panel& panel, Expr line, Expr left) {
    return builder_.Read(panel.buffer, panel.At(line, left) + lane_, always_);
  }
  void Put(const Panel& panel, Expr line, Expr left, Expr value) {
    builder_.Store(panel.buffer, panel.At(line, left) + lane_, value, always_);
  }
  Expr Get(Statistic which, Expr left) { return Get(statistics_, pool_.Index(which), left); }
  void Put(Statistic which, Expr left, Expr value) {
    Put(statistics_, pool_.Index(which), left, value);
  }

  void Clear() {
    builder_.For(strips_, [&](Expr strip) {
      const Expr left = strip * lanes_;
      for (const Panel& sums : sums_) {
        builder_.For(pool_.Index(sums.lines), [&](Expr line) {
          Put(sums, line, left, pool_.Float(schedule_.total_type, 0));
        });
      }
      if (!form_.has_softmax) return;
      Put(kMaxSoFar, left, MinusInfinity());
      Put(kTotalSoFar, left, pool_.Float(form_.dtype(), 0));
    });
  }

  TileCover Cover(const Stretch& rows, const Stretch& keys) {
    const TileSide sides[] = {{rows.axis, rows.first, rows.first + rows.count - 1},
                              {keys.axis, keys.first, keys.first + keys.count - 1}};
    const TileCover cover = CoverOf(form_.mask, sides);
    return {batch_(cover.any), batch_(cover.all)};
  }

  // Part number `number` of `whole`, which starts at a multiple of `size`.
  static Stretch PartOfBlock(const Stretch& whole, Expr number, int size) {
    const Expr count = whole.count->facts.MultipleOf(size)
                           ? IntegerLike(number, size)
                           : Min(whole.count - (number * size), size);
    return {whole.axis, whole.first + (number * size), count};
  }

  // As the cover of a tile, but a mask that reads memory is evaluated where bounds cannot tell.
  TileCover Examine(const Stretch& rows, const Stretch& keys) {
    const TileCover cover = Cover(rows, keys);
    if (!form_.mask->reads_memory) return cover;
    const bool along_rows =
        !DependsOn(form_.mask, keys.axis) || RunsAlong(form_.mask, rows.axis, keys.axis);
    const Stretch& inner = along_rows ? rows : keys;
    const Stretch& outer = along_rows ? keys : rows;
    const int lanes = along_rows ? lanes_ : Cpu::kKeysInGroup;
    const auto bits = [&](int value) { return pool_.Integer(DType::kUInt8, value); };
    const Expr in = bits(1);
    const Expr out = bits(2);
    const Expr lines =
        Select(And(cover.any, Not(cover.all)),
               DependsOn(form_.mask, outer.axis) ? outer.count : pool_.Index(1), zero_);
    const auto scan = [&](const Indices& places, Expr inside, const LoopBuilder::Values& before) {
      const AxisBinding edge = batch_.With({inner.axis}, {inner.first + places[0]}, inside);
      return builder_.For(lines, before, lanes, [&](Expr line, const LoopBuilder::Values& seen) {
        const Expr holds = edge.With({outer.axis}, {outer.first + line})(form_.mask);
        return LoopBuilder::Values{Or(seen[0], Select(inside, Select(holds, in, out), bits(0)))};
      });
    };
    Expr seen = VectorLoop(builder_, inner.count, inner.count, lanes, 1, {bits(0)}, scan)[0];
    for (int bit = 1; bit < lanes; bit *= 2) seen = Or(seen, SwapLanes(seen, bit));
    seen = ExtractLane(seen, 0);
    return {.any = Or(cover.all, Equal(And(seen, in), in)), .all = Or(cover.all, Equal(seen, in))};
  }

  // Fills `groups_`. Returns whether the mask may leave any key in.
  Expr FindUnmaskedKeys(const Stretch& keys) {
    groups_ = builder_.AddLocal(DType::kIndex, kGroupFields * schedule_.block_rows / lanes_);
    const Expr groups = CeilDiv(keys.count, Cpu::kKeysInGroup);
    const auto of_strip = [&](Expr strip, const LoopBuilder::Values& before) {
      const auto of_group = [&](Expr group, const LoopBuilder::Values& so_far) {
        const auto [any, all] =
            Examine(PartOfBlock(rows_, strip, lanes_), PartOfBlock(keys, group, Cpu::kKeysInGroup));
        return LoopBuilder::Values{
            Select(any, Min(so_far[kFirstGroup], group), so_far[kFirstGroup]),
            Select(any, group + 1, so_far[kEndOfGroups]),
            Select(all, so_far[kFullGroups] + 1, so_far[kFullGroups])};
      };
      const LoopBuilder::Values found = builder_.For(groups, {groups, zero_, zero_}, 1, of_group);
      for (int field = 0; field < kGroupFields; ++field)
        builder_.Store(groups_, (strip * kGroupFields) + field, found[field], always_);
      return LoopBuilder::Values{Max(before[0], found[kEndOfGroups])};
    };
    return Less(0, builder_.For(strips_, {zero_}, 1, of_strip)[0]);
  }

  void ForEachStrip(const Stretch& keys, absl::FunctionRef<void(const Strip&)> visit) {
    builder_.For(strips_, [&](Expr number) {
      Strip strip = {number * lanes_, PartOfBlock(rows_, number, lanes_), keys, zero_, always_};
      if (IsTrue(form_.mask)) {
        visit(strip);
        return;
      }
      // The clamps change nothing, but tell the simplifier the range.
      const auto field = [&](GroupField which) {
        const Expr group = builder_.Read(groups_, (number * kGroupFields) + which, always_);
        return Min(Max(group, 0), schedule_.block_keys / Cpu::kKeysInGroup) * Cpu::kKeysInGroup;
      };
      strip.skipped = field(kFirstGroup);
      const Expr end = field(kEndOfGroups);
      strip.is_full = Equal(field(kFullGroups), end - strip.skipped);
      const bool is_whole = keys.count->facts.MultipleOf(Cpu::kKeysInGroup);
      strip.keys.first = keys.first + strip.skipped;
      strip.keys.count = Max((is_whole ? end : Min(end, keys.count)) - strip.skipped, 0);
      builder_.If(Less(0, strip.keys.count), [&] { visit(strip); });
    });
  }

  void EmitKeys(const Stretch& keys) {
    for (size_t d = 0; d < form_.dots.size(); ++d) EmitDots(d, keys);
    if (form_.attends) ForEachStrip(keys, [&](const Strip& strip) { EmitWeights(strip); });
    for (size_t s = 0; s < sums_.size(); ++s) {
      if (!form_.attends)
        FillPanel(builder_, weights_[s], form_.sums[s].weight, batch_, keys, rows_, lanes_);
      EmitSums(s, keys);
    }
  }

  void FillQueries(size_t dot, const Stretch& depth) {
    FillPanel(builder_, queries_[dot], form_.dots[dot].query, batch_, depth, rows_, lanes_);
  }

  Scalars FillScalars(Expr value, const Stretch& keys, const Stretch& other, int most_of_other) {
    const bool along_keys = RunsAlong(value, keys.axis, other.axis);
    const int64_t width = along_keys ? schedule_.block_keys : most_of_other;
    // One strip, of any number of lines.
    const Panel panel = {scalars_, 0, WidthFor(width)};
    FillPanel(builder_, panel, value, batch_, along_keys ? other : keys, along_keys ? keys : other,
              lanes_);
    return {panel, along_keys};
  }

  Expr ScalarAt(const Scalars& scalars, Expr key, Expr other) {
    if (scalars.along_keys) std::swap(key, other);
    return builder_.Read(scalars_, (key * scalars.panel.width) + other, always_);
  }

  // A shorter tile for what is left of `usual` items. A product's many items do without.
  int LastTile(int usual) const { return form_.attends ? usual % schedule_.tile : 0; }

  void EmitDots(size_t dot, const Stretch& keys) {
    builder_.For(CeilDiv(form_.dots[dot].depths, schedule_.block_depth), [&](Expr number) {
      const Stretch depth = DepthAt(dot, number);
      if (!HoldsQueries(dot)) FillQueries(dot, depth);
      const Scalars scalars = FillScalars(form_.dots[dot].key, keys, depth, schedule_.block_depth);
      ForEachStrip(keys, [&](const Strip& strip) {
        const auto scalar = [&](Expr key, Expr d) {
          return ScalarAt(scalars, strip.skipped + key, d);
        };
        const auto vector = [&](Expr d) { return Get(queries_[dot], d, strip.left); };
        const auto finish = [&](Expr key, Expr sum) {
          if (!HoldsQueries(dot))
            sum = Select(Equal(number, 0), sum, sum + Get(weights_[dot], key, strip.left));
          Put(weights_[dot], key, strip.left, sum);
        };
        MultiplyPanels(builder_,
                       {form_.dtype(), lanes_, strip.keys.count, depth.count, scalar, vector,
                        finish, [](Expr) {}},
                       schedule_.tile, LastTile(schedule_.block_keys));
      });
    });
  }

  // Transposes those loads of `roots` that need it and have no panel yet.
  void Transpose(std::span<const Expr> roots, const Strip& strip) {
    for (const Expr load : LoadsAcrossLanes(form_, roots)) {
      if (std::ranges::count(transposed_, load, &std::pair<Expr, Panel>::first) > 0) continue;
      // Narrower lanes are slow to shuffle.
      const DType wide = IsFloat(load->dtype) ? DType::kFloat32 : DType::kInt32;
      const Expr value = ByteSize(load->dtype) < 4 ? Cast(wide, load) : load;
      const Panel panel = AddPanel(value->dtype, schedule_.block_keys, lanes_);
      FillPanel(builder_, panel, value, batch_, strip.keys, strip.rows, lanes_);
      transposed_.emplace_back(load, panel);
    }
  }

  // Sets the first of the strip's weights to what `values` gives at each key, and notes the maximum
  // of a softmax's scores. `roots` are what it evaluates.
  void SetWeights(const Strip& strip, std::span<const Expr> roots,
                  absl::FunctionRef<std::vector<Expr>(AxisBinding&, Expr key)> values) {
    Transpose(roots, strip);
    const bool is_whole = form_.rows->facts.MultipleOf(lanes_);
    AxisBinding rows = batch_.With({form_.row}, {strip.rows.first + lane_},
                                   is_whole ? always_ : Less(lane_, strip.rows.count));
    for (const Expr node : PostOrder(roots, [](Expr e) { return e->op == Op::kDot; })) {
      if (node->op == Op::kLoad && !node->has_reduce && !DependsOn(node, form_.key))
        builder_.Evaluate(rows(node));
    }
    const auto at_key = [&](Expr key, LoopBuilder::Values max) {
      AxisBinding binding = rows.With({form_.key}, {strip.keys.first + key});
      for (const auto& [load, panel] : transposed_)
        binding.Bind(load, Cast(load->dtype, Get(panel, key, zero_)));
      const std::vector<Expr> weights = values(binding, key);
      for (size_t s = 0; s < weights.size(); ++s) Put(weights_[s], key, strip.left, weights[s]);
      // This passes over a NaN, in one instruction. The total keeps it.
      if (form_.has_softmax) max[0] = Select(Less(max[0], weights[0]), weights[0], max[0]);
      return max;
    };
    const LoopBuilder::Values max = builder_.For(
        strip.keys.count, LoopBuilder::Values(form_.has_softmax ? 1 : 0, MinusInfinity()), lanes_,
        at_key);
    if (form_.has_softmax) Put(kMaxOfBlock, strip.left, max[0]);
  }

  void EmitWeights(const Strip& strip) {
    std::vector<Expr> weights;
    for (const WeightedSum& sum : form_.sums) weights.push_back(sum.weight);
    SetWeights(strip, weights, [&](AxisBinding& binding, Expr key) {
      for (size_t d = 0; d < form_.dots.size(); ++d)
        binding.Bind(form_.dots[d].node, Get(weights_[d], key, strip.left));
      std::vector<Expr> bound;
      for (const Expr weight : weights) bound.push_back(binding(weight));
      return bound;
    });
    builder_.If(Not(strip.is_full), [&] {
      SetWeights(strip, {&form_.mask, 1}, [&](AxisBinding& binding, Expr key) {
        std::vector<Expr> masked;
        for (size_t s = 0; s < weights.size(); ++s) {
          masked.push_back(
              Select(binding(form_.mask), Get(weights_[s], key, strip.left), form_.Masked()));
        }
        return masked;
      });
    });
    if (form_.has_softmax) EmitSoftmax(strip);
  }

  // Turns scores into terms under the new maximum, to which all that came before is rescaled.
  void EmitSoftmax(const Strip& strip) {
    const Expr before = Get(kMaxSoFar, strip.left);
    const Expr max = Max(before, Get(kMaxOfBlock, strip.left));
    const Expr rescaling = SoftmaxTerm(before, max, form_.accuracy);
    Put(kMaxSoFar, strip.left, max);
    Put(kRescaling, strip.left, rescaling);
    const LoopBuilder::Values total = builder_.For(
        strip.keys.count, {pool_.Float(form_.dtype(), 0)}, lanes_,
        [&](Expr key, const LoopBuilder::Values& so_far) {
          const Expr term = SoftmaxTerm(Get(weights_[0], key, strip.left), max, form_.accuracy);
          Put(weights_[0], key, strip.left, term);
          return LoopBuilder::Values{so_far[0] + term};
        });
    Put(kTotalSoFar, strip.left,
        Apply(Op::kFma, {Get(kTotalSoFar, strip.left), rescaling, total[0]}, Accuracy::kRelaxed));
  }

  // Each tile asks for its share of the next block's operands, so that memory is busy while they
  // compute.
  void PrefetchAfter(const Stretch& keys, const Strip& strip, Expr tile) {
    if (Likely(form_.keys) < kLeastPrefetchedKeys) return;
    const Stretch next = {keys.axis, keys.first + schedule_.block_keys, keys.count};
    const int64_t tiles = std::max(schedule_.block_channels / schedule_.tile, 1);
    std::vector<int64_t> buffers;
    const auto ask = [&](Expr value, const Stretch& other) {
      for (const Expr load : WorkOf({&value, 1}).loads) {
        if (!DependsOn(load, other.axis) || !DependsOn(load, keys.axis) ||
            std::ranges::count(buffers, load->payload) > 0)
          continue;
        buffers.push_back(load->payload);
        PrefetchPart(builder_, load, batch_, next, other,
                     (FloorDiv(strip.left, lanes_) * tiles) + tile,
                     tiles * schedule_.block_rows / lanes_);
      }
    };
    for (size_t d = 0; d < form_.dots.size(); ++d) ask(form_.dots[d].key, DepthAt(d, zero_));
    for (const WeightedSum& sum : form_.sums) {
      ask(sum.value, channels_);
      ask(sum.weight, rows_);
    }
    ask(form_.mask, rows_);
  }

  void EmitSums(size_t sum, const Stretch& keys) {
    const Scalars scalars =
        FillScalars(form_.sums[sum].value, keys, channels_, schedule_.block_channels);
    ForEachStrip(keys, [&](const Strip& strip) {
      const auto scalar = [&](Expr channel, Expr key) {
        return ScalarAt(scalars, strip.skipped + key, channel);
      };
      const auto vector = [&](Expr key) { return Get(weights_[sum], key, strip.left); };
      const auto finish = [&](Expr channel, Expr added) {
        // Read earlier, it would take registers from the tile.
        const Expr rescaling = form_.has_softmax ? Get(kRescaling, strip.left) : Expr();
        const Expr before = Get(sums_[sum], channel, strip.left);
        Put(sums_[sum], channel, strip.left,
            rescaling ? Apply(Op::kFma, {before, rescaling, added}, Accuracy::kRelaxed)
                      : before + Cast(schedule_.total_type, added));
      };
      const auto prefetch = [&](Expr tile) {
        if (sum == 0) PrefetchAfter(keys, strip, tile);
      };
      MultiplyPanels(builder_,
                     {form_.dtype(), lanes_, channels_.count, strip.keys.count, scalar, vector,
                      finish, prefetch},
                     schedule_.tile, LastTile(schedule_.block_channels));
    });
  }

  // `row` and `channel` are places in the block, and one of them is a vector.
  void EmitResult(const LoopSequence& outputs, AxisBinding binding, Expr row, Expr channel) {
    const auto read = [&](const Panel& panel, Expr line) {
      return Cast(form_.dtype(), builder_.Read(panel.buffer, panel.At(line, row), always_));
    };
    std::vector<Expr> results;
    for (const Panel& sums : sums_) results.push_back(read(sums, channel));
    if (form_.has_softmax) {
      const Expr max = read(statistics_, pool_.Index(kMaxSoFar));
      const Expr total = read(statistics_, pool_.Index(kTotalSoFar));
      results = {results.empty() ? total : results[0] / total,
                 Select(Equal(total, total), max, total), total};
    }
    form_.BindResults(results, binding);
    EmitRowOutputs(builder_, outputs, binding, always_);
  }

  void EmitAlongRows(const LoopSequence& outputs, Expr channels) {
    builder_.For(channels, [&](Expr channel) {
      const AxisBinding line = batch_.With({form_.channel}, {channels_.first + channel});
      VectorLoop(builder_, rows_.count, rows_.count, lanes_, [&](Expr row, Expr mask) {
        EmitResult(outputs, line.With({form_.row}, {rows_.first + row}, mask), row, channel);
      });
    });
  }

  void EmitAlongChannels(const LoopSequence& outputs) {
    builder_.For(rows_.count, [&](Expr row) {
      const AxisBinding line = batch_.With({form_.row}, {rows_.first + row});
      const Expr count = channels_.count;
      VectorLoop(builder_, count, count, kChannelLanes, [&](Expr channel, Expr mask) {
        EmitResult(outputs, line.With({form_.channel}, {channels_.first + channel}, mask), row,
                   channel);
      });
    });
  }

  void EmitResults() {
    LoopSequence of_rows;
    LoopSequence of_channels;
    for (const Output& output : kernel_.outputs) {
      // A check has no offset to go by.
      const bool varies = DependsOn(output.offset, form_.channel) ||
                          kernel_.buffers[output.buffer].space == Space::kNowhere;
      (varies ? of_channels : of_rows).row_outputs.push_back(output);
    }
    if (!of_rows.row_outputs.empty())
      builder_.If(Equal(channels_.first, 0), [&] { EmitAlongRows(of_rows, pool_.Index(1)); });
    if (of_channels.row_outputs.empty()) return;
    if (form_.attends) {
      EmitAlongChannels(of_channels);
    } else {
      EmitAlongRows(of_channels, channels_.count);
    }
  }

  const Kernel& kernel_;
  const Form& form_;
  const Cpu& schedule_;
  LoopBuilder& builder_;
  ExprPool& pool_;
  const Expr always_;
  const Expr zero_;
  const int lanes_;
  const Expr lane_;
  AxisBinding batch_;
  const Stretch rows_;  // of the block
  const Stretch channels_;
  const Expr strips_;

  // In these the columns are the block's rows.
  std::vector<Panel> queries_;
  std::vector<Panel> weights_;  // each holds a dot product first. A strip's keys start at line 0.
  std::vector<Panel> sums_;
  Panel statistics_ = {};
  std::vector<std::pair<Expr, Panel>> transposed_;  // for one strip
  int scalars_ = 0;                                 // keys and values take turns in this buffer
  int groups_ = 0;
};

}  // namespace

Lowered Cpu::Lower(const Kernel& kernel, const Target& /*target*/) const {
  const Form form = CpuFormOf(kernel).value();
  Indices grid = ExtentsOf(form.batch);
  grid.push_back(CeilDiv(form.channels, block_channels));
  grid.push_back(CeilDiv(form.rows, block_rows));
  return LowerAsTasks(kernel, grid, blocks_per_task,
                      [&](LoopBuilder& builder, const Indices& place) {
                        CpuBlockEmitter(kernel, form, *this, builder, place).Emit();
                      });
}

}  // namespace kiln::tiled
