// ATen finds the k-th value by its bits. It collects what beats that value and then what equals it,
// each in the order of the row, and sorts them with a bitonic network that is not stable.
#include "ops/aten_top_k.h"

#include <bit>
#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "ir/expr/build.h"
#include "ir/expr/status.h"

namespace kiln {
namespace {

constexpr int kNetworkSlots = 32;

// An element is packed into one integer: whether it equals the k-th, its position, and its class,
// which is the rank of the first element that it ties with.
constexpr int64_t kClasses = kMostAtenTopK;
constexpr int64_t kPositions = 1 << 20;

// Passes `slots` through the network, padded with empty ones that go behind all others. `order`
// gives two elements as a rising comparator leaves them; a falling one gives them the other way.
void RunNetwork(std::vector<Expr>& elements,
                absl::FunctionRef<std::pair<Expr, Expr>(Expr, Expr)> order) {
  std::vector<Expr> slots = elements;
  slots.resize(kNetworkSlots);
  for (int run = 2; run <= kNetworkSlots; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      for (int low = 0; low < kNetworkSlots; ++low) {
        if ((low & distance) != 0) continue;
        Expr& a = slots[low];
        Expr& b = slots[low + distance];
        std::pair pair = a && b ? order(a, b) : a ? std::pair(a, b) : std::pair(b, a);
        if ((low & run) != 0) std::swap(pair.first, pair.second);
        std::tie(a, b) = pair;
      }
    }
  }
  slots.resize(elements.size());
  elements = slots;
}

// In the order of the values, with -0.0 as -1, and NaN last.
Expr OrderedBits(Expr value) {
  value = Cast(DType::kFloat32, value);
  const Expr bits = Bitcast(DType::kInt32, value);
  const Expr greatest = IntegerLike(bits, INT32_MAX);
  return Select(NotEqual(value, value), greatest,
                Select(Less(bits, 0), Apply(Op::kXor, {bits, greatest}), bits));
}

Indices WithLast(Indices indices, Expr last) {
  indices.back() = last;
  return indices;
}

std::vector<Expr> PackedElements(FunctionBuilder& builder, const Sorted& top, const Indices& row,
                                 int k) {
  ExprPool& pool = builder.pool();
  const auto at = [&](TensorId tensor, int rank) {
    return Cast(DType::kInt32, builder.Read(tensor, WithLast(row, pool.Index(rank))));
  };
  const auto as_number = [&](int rank) {
    const Expr bits = at(top.values, rank);
    return Select(Equal(bits, -1), IntegerLike(bits, 0), bits);
  };
  std::vector<Expr> elements;
  Expr tied_with = pool.Integer(DType::kInt32, 0);
  for (int rank = 0; rank < k; ++rank) {
    if (rank > 0) {
      tied_with = Select(Equal(as_number(rank), as_number(rank - 1)), tied_with,
                         IntegerLike(tied_with, rank));
    }
    const Expr is_last = Cast(DType::kInt32, Equal(at(top.values, rank), at(top.values, k - 1)));
    elements.push_back((((is_last * kPositions) + at(top.positions, rank)) * kClasses) + tied_with);
  }
  return elements;
}

}  // namespace

absl::StatusOr<Sorted> AtenTopK(FunctionBuilder& builder, TensorId x, int k, bool largest,
                                bool sorted) {
  ExprPool& pool = builder.pool();
  const Indices shape = builder.ShapeOf(x);
  const int64_t length = shape.empty() ? 0 : IntegerOf(shape.back()).value_or(0);
  if (!IsFloat(builder.TypeOf(x)) || ByteSize(builder.TypeOf(x)) > 4)
    return TypeError("top_k: the type must be a float of at most 32 bits");
  if (k < 1 || k > kMostAtenTopK || k > length || length > kPositions)
    return ValueError("top_k: k = ", k, " does not suit this length");
  KILN_ASSIGN_OR_RETURN(const TensorId keys,
                        builder.AddStage(shape, OrderedBits(builder.Read(x, AxesOf(shape)))));
  KILN_ASSIGN_OR_RETURN(const Sorted top,
                        Sort(builder, keys, -1, {.descending = largest, .count = pool.Index(k)}));

  const Indices few = WithLast(shape, pool.Index(k));
  const Indices axes = AxesOf(few);
  std::vector<Expr> elements = PackedElements(builder, top, axes, k);
  RunNetwork(elements, [](Expr a, Expr b) { return std::pair(Min(a, b), Max(a, b)); });
  const auto class_of = [](Expr element) {
    return And(element, IntegerLike(element, kClasses - 1));
  };
  if (sorted) {
    RunNetwork(elements, [&](Expr a, Expr b) {
      const Expr stays = Less(class_of(a), class_of(b));
      return std::pair(Select(stays, a, b), Select(stays, b, a));
    });
  }
  Expr own = elements[0];
  for (int rank = 1; rank < k; ++rank) own = Select(Equal(axes.back(), rank), elements[rank], own);
  own = Apply(Op::kShiftRight, {own, IntegerLike(own, std::countr_zero<uint64_t>(kClasses))});
  KILN_ASSIGN_OR_RETURN(
      const TensorId positions,
      builder.AddStage(few, Cast(DType::kInt64, And(own, IntegerLike(own, kPositions - 1)))));
  const Expr position = CheckIndex(pool.Bool(true), builder.Read(positions, axes), shape.back());
  KILN_ASSIGN_OR_RETURN(const TensorId values,
                        builder.AddStage(few, builder.Read(x, WithLast(axes, position))));
  return Sorted{values, positions};
}

}  // namespace kiln
