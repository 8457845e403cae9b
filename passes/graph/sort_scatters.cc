#include "passes/graph/sort_scatters.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"
#include "passes/analysis/estimate.h"
#include "passes/analysis/strides.h"
#include "passes/graph/order_axes.h"

namespace kiln {
namespace {

// One thread runs through a chunk. Longer ones give fewer threads, and shorter ones more partial
// sums.
constexpr int64_t kShortestChunk = 8;
constexpr int64_t kLongestChunk = 128;
// The chunks of so many columns keep a GPU busy.
constexpr double kWantedColumns = 1 << 20;
// Sorting an index costs as much as adding about a hundred bytes atomically, and it spares that
// only where indices repeat. Its launches cost as much as many megabytes.
constexpr double kRowBytesWorthSorting = 256;
constexpr double kRepeatsWorthSorting = 4;
constexpr double kBytesWorthSorting = 1 << 28;

// How far back a target's definition is sought, which keeps the pass linear.
constexpr size_t kRecentNodes = 16;

struct Sorted {
  TensorId keys;
  TensorId order;
};
// By the count of keys and their expression.
using SortTable = absl::flat_hash_map<std::pair<Expr, Expr>, Sorted>;

// The value of `root` with `axes` set to `indices`.
Expr AtPosition(Expr root, const Indices& axes, const Indices& indices) {
  ExprMap done;
  for (size_t d = 0; d < axes.size(); ++d) done[axes[d]] = indices[d];
  return SubstituteVarying(root, done);
}

DType TypeUpTo(Expr most) { return most->facts.max <= INT32_MAX ? DType::kInt32 : DType::kInt64; }

class ScatterSorter {
 public:
  ScatterSorter(Graph& graph, const ComputeNode& node, SortTable& sorts)
      : graph_(graph),
        pool_(graph.pool()),
        target_(node.target),
        update_(node.value),
        indices_(update_->operands.begin() + 2, update_->operands.end()) {
    // Axes that choose no part of the key, such as those within a row, stay as they are.
    uint32_t inner = DistinctAxesOf(update_) & ~update_[0]->axes;
    for (Expr index : indices_) {
      if (!IsOwnIndex(index)) inner &= ~index->axes;
    }
    for (Expr axis : AxesOf(node.kept)) {
      if (axis->op == Op::kAxis) ((axis->axes & inner) != 0 ? inner_ : sorted_).push_back(axis);
    }
    Indices parts;
    for (size_t d = 0; d < indices_.size(); ++d) {
      if ((indices_[d]->axes & inner) != 0) continue;
      keyed_.push_back(d);
      parts.push_back(indices_[d]);
      key_shape_.push_back(graph.tensor(target_).shape[d]);
    }
    count_ = Product(pool_, ExtentsOf(sorted_));
    const auto even = static_cast<uint64_t>(LikelyProduct(node.kept) / kWantedColumns);
    chunk_ = std::clamp<int64_t>(std::bit_floor(even), kShortestChunk, kLongestChunk);
    none_ = Product(pool_, key_shape_);
    const Expr key =
        Select(update_[0], Offset(pool_, parts, RowMajorStrides(pool_, key_shape_)), none_);
    Sort(AtPosition(key, sorted_, Unflatten(Axis(1, count_), ExtentsOf(sorted_))), sorts);
  }

  void Replace() {
    const Indices kept = Before({count_});
    const Expr place = AxesOf(kept)[0];
    AddScatter(kept, {}, KeyAt(place), EndsRun(place), ValueAt(place, 1), 1);
  }

  void Accumulate() {
    const Expr chunks = CeilDiv(count_, chunk_);
    const Expr length = pool_.Index(chunk_);
    const Indices kept = Before({chunks, length});
    const Indices axes = AxesOf(kept);
    const Expr step = Axis(static_cast<int>(kept.size()), length);
    const Expr earlier = (axes[0] * chunk_) + step;
    const DType type = IsHalf(update_->dtype) ? DType::kFloat32 : update_->dtype;
    const Expr running =
        Running(axes[1], Or(Equal(step, 0), NotEqual(KeyAt(earlier - 1), KeyAt(earlier))),
                Cast(type, ValueAt(earlier, 2)));
    const Expr place = (axes[0] * chunk_) + axes[1];
    if (chunks->facts.max <= 1)
      return AddScatter(kept, {length}, KeyAt(place), EndsRun(place), running, 2);

    const Indices shape = Before({chunks});
    const TensorId tails = graph_.AddTensor({.dtype = type, .shape = shape});
    graph_.alias_sets[tails] = tails;
    graph_.nodes.emplace_back(
        ComputeNode{shape, {}, tails, AxesOf(shape), IntegerLike(running, 0)});
    AddScatter(kept, {length}, KeyAt(place), EndsRun(place), running, 2);
    Indices slot = axes;
    slot.erase(slot.begin() + 1);
    const Expr tail = Update(Combiner::kReplace, Equal(axes[1], chunk_ - 1), running, slot);
    graph_.nodes.emplace_back(ComputeNode{kept, {length}, tails, {}, tail, true});
    AddTails(tails, shape);
  }

 private:
  // Each run that crosses chunks gets the sum of their tails, from the last chunk that it leaves.
  void AddTails(TensorId tails, const Indices& shape) {
    const auto last_key = [&](Expr chunk) { return KeyAt((chunk * chunk_) + (chunk_ - 1)); };
    const auto first_key = [&](Expr chunk) { return KeyAt(chunk * chunk_); };
    Indices slot = AxesOf(shape);
    const Expr earlier = Axis(static_cast<int>(shape.size()), shape[0]);
    const Expr chunk = std::exchange(slot[0], earlier);
    const Expr running =
        Running(chunk, Or(Equal(earlier, 0), NotEqual(last_key(earlier - 1), last_key(earlier))),
                Load(graph_.tensor(tails).dtype, tails, pool_.Bool(true), slot));
    const Expr key = last_key(chunk);
    const Expr is_last = And(Equal(first_key(chunk + 1), key), NotEqual(first_key(chunk + 2), key));
    AddScatter(shape, {shape[0]}, key, is_last, running, 1);
  }

  void Sort(Expr key, SortTable& sorts) {
    const auto [found, is_new] = sorts.try_emplace(std::pair(count_, key));
    if (is_new) {
      const int bits = std::max<int>(std::bit_width(static_cast<uint64_t>(none_->facts.max)), 1);
      const Expr unsigned_key = Cast(bits <= 32 ? DType::kUInt32 : DType::kUInt64, key);
      const auto add = [&](SortPart part, DType type) {
        const TensorId id = graph_.AddTensor({.dtype = type, .shape = {count_}});
        const Expr value = Cast(type, SortedAt(Axis(0, count_), unsigned_key, bits, part));
        graph_.nodes.emplace_back(ComputeNode{{count_}, {count_}, id, {Axis(0, count_)}, value});
        return id;
      };
      found->second.keys = add(SortPart::kKey, TypeUpTo(none_));
      found->second.order = add(SortPart::kPosition, TypeUpTo(count_));
      DelayFill();
    }
    sort_ = found->second;
    const auto may_change = [&](Expr load) {
      return graph_.AliasSetOf(SourceOf(load)).has_value();
    };
    if (std::ranges::any_of(WorkOf({&key, 1}).loads, may_change)) sorts.erase(found);
  }

  // A target that has only just been filled need not take memory beside the sort's.
  void DelayFill() {
    const std::span recent =
        std::span(graph_.nodes).last(std::min(graph_.nodes.size(), kRecentNodes));
    for (auto node = recent.end(); node != recent.begin();) {
      --node;
      const auto* compute = std::get_if<ComputeNode>(&*node);
      if (compute == nullptr || std::ranges::count(TensorsReadBy(*node), target_) > 0) return;
      if (compute->target != target_) continue;
      if (!compute->overwrites && compute->value->uniform)
        std::rotate(node, node + 1, recent.end());
      return;
    }
  }

  // These extents, and then the inner ones.
  Indices Before(Indices extents) const {
    for (Expr axis : inner_) extents.push_back(axis[0]);
    return extents;
  }

  // Beyond either end, the key that names no element.
  Expr KeyAt(Expr place) const {
    const DType type = graph_.tensor(sort_.keys).dtype;
    const Expr inside = And(LessEqual(0, place), Less(place, count_));
    return Select(inside, Load(type, sort_.keys, inside, {&place, 1}), Cast(type, none_));
  }

  Expr EndsRun(Expr place) const { return NotEqual(KeyAt(place), KeyAt(place + 1)); }

  // This changes no index that is used, but says what is known of its range.
  static Expr Below(Expr extent, Expr value) {
    return Min(Max(Cast(DType::kIndex, value), 0), Max(extent - 1, 0));
  }

  // The inner axes begin at the position `first`.
  Expr ValueAt(Expr place, int first) const {
    const Expr order =
        Load(graph_.tensor(sort_.order).dtype, sort_.order, Less(place, count_), {&place, 1});
    Indices axes = sorted_;
    Indices indices = Unflatten(Below(count_, order), ExtentsOf(sorted_));
    axes.insert(axes.end(), inner_.begin(), inner_.end());
    for (Expr axis : AxesOf(ExtentsOf(inner_), first)) indices.push_back(axis);
    return AtPosition(update_[1], axes, indices);
  }

  Expr Running(Expr position, Expr restart, Expr element) const {
    const Reducer reducer =
        CombinerOf(update_) == Combiner::kSum ? Reducer::kSum : Reducer::kProduct;
    return Scan(reducer, position, restart, {&element, 1});
  }

  void AddScatter(const Indices& kept, const Indices& reduced, Expr key, Expr guard, Expr value,
                  int first) {
    Indices indices = indices_;
    for (Expr& index : indices) index = AtPosition(index, inner_, AxesOf(ExtentsOf(inner_), first));
    const Indices parts = Unflatten(Below(none_, key), key_shape_);
    for (size_t k = 0; k < keyed_.size(); ++k) indices[keyed_[k]] = parts[k];
    guard = And(guard, Less(key, Cast(key->dtype, none_)));
    const Expr update = Update(CombinerOf(update_), guard, Cast(update_->dtype, value), indices);
    graph_.nodes.emplace_back(ComputeNode{kept, reduced, target_, {}, update, true});
  }

  Graph& graph_;
  ExprPool& pool_;
  TensorId target_;
  Expr update_;
  Indices indices_;
  Indices sorted_;             // the scatter's axes whose positions are sorted
  Indices inner_;              // and its others
  std::vector<size_t> keyed_;  // the target's axes that make the key
  Indices key_shape_;
  Expr count_;
  int64_t chunk_;
  Expr none_;  // the key of a position that stores nothing
  Sorted sort_;
};

bool MayRepeat(const ComputeNode& scatter) {
  const uint32_t distinct = DistinctAxesOf(scatter.value);
  const auto is_empty = [](Expr extent) { return IntegerOf(extent) == 0; };
  return std::ranges::none_of(scatter.kept, is_empty) &&
         std::ranges::any_of(AxesOf(scatter.kept), [&](Expr axis) {
           return axis->facts.max > 0 && (axis->axes & distinct) == 0;
         });
}

bool DependsOnOrder(Expr update) {
  const Combiner combiner = CombinerOf(update);
  if (combiner == Combiner::kReplace) return !update[1]->uniform;
  return IsFloat(update->dtype) && (combiner == Combiner::kSum || combiner == Combiner::kProduct);
}

// What it stores at each index.
double RowBytes(const ComputeNode& scatter) {
  const uint32_t distinct = DistinctAxesOf(scatter.value);
  double row_bytes = ByteSize(scatter.value->dtype);
  for (Expr axis : AxesOf(scatter.kept)) {
    const auto chooses_row = [&](Expr index) {
      return !IsOwnIndex(index) && DependsOn(index, axis);
    };
    if ((axis->axes & distinct) != 0 &&
        std::ranges::none_of(scatter.value->operands.subspan(2), chooses_row))
      row_bytes *= static_cast<double>(Likely(axis[0]));
  }
  return row_bytes;
}

// Whether a sum that may use atomics is faster without, as those of a graph network's rows are.
bool IsWorthSorting(const Graph& graph, const ComputeNode& scatter) {
  const double terms = LikelyProduct(scatter.kept);
  return RowBytes(scatter) >= kRowBytesWorthSorting &&
         terms >= kRepeatsWorthSorting * LikelyProduct(graph.tensor(scatter.target).shape) &&
         terms * ByteSize(scatter.value->dtype) >= kBytesWorthSorting;
}

}  // namespace

void SortScatters(Graph& graph) {
  SortTable sorts;
  for (GraphNode& node : std::exchange(graph.nodes, {})) {
    auto* scatter = std::get_if<ComputeNode>(&node);
    if (scatter != nullptr && IsScatter(*scatter) && !MayRepeat(*scatter))
      scatter->repeats = Repeats::kNone;
    if (scatter != nullptr && scatter->repeats == Repeats::kInAnyOrder &&
        IsWorthSorting(graph, *scatter))
      scatter->repeats = Repeats::kInOrder;
    if (scatter == nullptr || scatter->repeats != Repeats::kInOrder ||
        !DependsOnOrder(scatter->value)) {
      graph.nodes.push_back(std::move(node));
    } else if (CombinerOf(scatter->value) == Combiner::kReplace) {
      ScatterSorter(graph, *scatter, sorts).Replace();
    } else {
      ScatterSorter(graph, *scatter, sorts).Accumulate();
    }
  }
}

}  // namespace kiln
