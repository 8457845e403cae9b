#include "ops/sort.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/status.h"
#include "ir/expr/traverse.h"
#include "ir/text/print.h"

namespace kiln {
namespace {

// A search along a symbolic size has this many more steps than the likely size needs. Each costs a
// load, and doubles the sizes that the code serves.
constexpr int kSpareSearchSteps = 5;
// Up to this length, comparing with all of a set takes less time than to sort and search it.
constexpr int64_t kLongestComparedSet = 32;
// From so many values, a table of a set of integers repays the kernels that make it.
constexpr int64_t kLeastLookedUp = 1 << 14;
// Its bytes for each value and each element of the set. A larger table serves sparser sets, but
// takes longer to clear.
constexpr int64_t kTableBytesEach = 4;

// Maps the elements of a type to unsigned integers in the same order, and back.
class SortKeys {
 public:
  SortKeys(ExprPool& pool, DType type, bool descending, bool joins_zeros)
      : pool_(pool),
        type_(type),
        key_type_(ByteSize(type) == 8 ? DType::kUInt64 : DType::kUInt32),
        descending_(descending),
        below_zero_(joins_zeros ? 0 : 1) {}

  int bits() const { return type_ == DType::kBool ? 1 : 8 * ByteSize(type_); }

  Expr Encode(Expr element) const {
    Expr key = Cast(key_type_, type_ == DType::kBool ? element : Bitcast(BitsType(), element));
    if (IsSigned(type_)) key = Apply(Op::kXor, {key, Sign()});
    if (IsFloat(type_)) {
      const Expr magnitude = And(key, Sign() - 1);
      key = Select(Less(key, Sign()), Sign() + magnitude, Sign() - below_zero_ - magnitude);
      key = Select(Less(Infinity(), magnitude), Greatest(), key);
    }
    return Directed(key);
  }

  Expr Decode(Expr key) const {
    key = Directed(key);
    if (type_ == DType::kBool) return Cast(type_, key);
    if (IsSigned(type_)) key = Apply(Op::kXor, {key, Sign()});
    if (IsFloat(type_))
      key = Select(Less(key, Sign()), Or(Sign(), Sign() - below_zero_ - key), key - Sign());
    return Bitcast(type_, Cast(BitsType(), key));
  }

  Expr IsZero(Expr key) const { return Equal(key, Directed(Sign())); }

 private:
  DType BitsType() const {
    if (ByteSize(type_) > 2) return key_type_;
    return ByteSize(type_) == 1 ? DType::kUInt8 : DType::kUInt16;
  }

  Expr Constant(uint64_t value) const {
    return pool_.Integer(key_type_, static_cast<int64_t>(value));
  }
  Expr Sign() const { return Constant(uint64_t{1} << (bits() - 1)); }
  Expr Greatest() const { return Constant(~uint64_t{0} >> (64 - bits())); }
  Expr Directed(Expr key) const { return descending_ ? Apply(Op::kXor, {key, Greatest()}) : key; }

  Expr Infinity() const { return Constant(Info(type_).overflow_bits()); }

  ExprPool& pool_;
  DType type_;
  DType key_type_;
  bool descending_;
  int64_t below_zero_;  // how far the key of -0.0 is below that of 0.0
};

// How many halvings leave nothing of `length`.
int SearchSteps(FunctionBuilder& builder, Expr length) {
  const auto steps = [](int64_t size) { return static_cast<int>(std::bit_width<uint64_t>(size)); };
  const int most = steps(std::clamp<int64_t>(length->facts.max, 0, Facts::kMaxSize));
  const std::optional<int64_t> likely = EvaluateHints(length);
  const int enough = likely ? steps(*likely) + kSpareSearchSteps : most;
  if (enough >= most) return most;
  builder.assumptions().Decide(Less(length, int64_t{1} << enough));
  return enough;
}

Expr GoesAfter(Expr value, Expr element, const SearchOptions& options) {
  if (!options.orders_nan || !IsFloat(value->dtype))
    return Not(options.right ? Less(value, element) : LessEqual(value, element));
  const Expr is_nan = NotEqual(value, value);
  return options.right ? Or(LessEqual(element, value), is_nan)
                       : Or(Less(element, value), And(is_nan, Equal(element, element)));
}

// Where `value` belongs in the row of `sorted` that `indices` begin with. It probes the elements
// that PyTorch does, so that the two agree even on a row that is out of order.
Expr Bisect(FunctionBuilder& builder, TensorId sorted, Indices indices, Expr value,
            const SearchOptions& options) {
  const Expr length = builder.ShapeOf(sorted).back();
  indices.resize(builder.ShapeOf(sorted).size());
  Expr low = builder.pool().Index(0);
  Expr high = length;
  for (int step = SearchSteps(builder, length); step > 0; --step) {
    const Expr middle = FloorDiv(low + high, 2);
    indices.back() = Min(middle, length - 1);
    const Expr after = GoesAfter(value, builder.Read(sorted, indices, Less(0, length)), options);
    low = Select(after, Min(middle + 1, high), low);
    high = Select(after, high, middle);
  }
  return low;
}

// Looks an integer up in a table that starts at the least of `sorted`, if all of those fit into
// one. If they do not, the answer is `searched`.
absl::StatusOr<Expr> LookUp(FunctionBuilder& builder, TensorId sorted, Expr value, Expr count,
                            Expr searched) {
  ExprPool& pool = builder.pool();
  const Expr length = builder.ShapeOf(sorted)[0];
  const int bits = 8 * ByteSize(value->dtype);
  const bool always_fits = bits <= 16;
  const Expr size = always_fits
                        ? pool.Index(int64_t{1} << bits)
                        : Min(count + length, INT32_MAX / kTableBytesEach) * kTableBytesEach + 1;
  const Expr last = Cast(DType::kUInt64, size - 1);
  const Expr exists = Less(0, length);
  const auto element = [&](Expr index) { return builder.Read(sorted, {&index, 1}, exists); };
  // It wraps around, so what lies before the table is far beyond it.
  const auto distance = [&](Expr x) {
    return Cast(DType::kUInt64, x) - Cast(DType::kUInt64, element(pool.Index(0)));
  };
  const auto slot = [&](Expr x) { return Cast(DType::kInt64, Min(distance(x), last)); };

  KILN_ASSIGN_OR_RETURN(const TensorId table, builder.AddStage({size}, pool.Bool(false)));
  KILN_ASSIGN_OR_RETURN(const TensorId marks, builder.AddStage({length}, pool.Bool(true)));
  const Expr marked = CheckIndex(pool.Bool(true), slot(element(Axis(0, length))), size);
  builder.AddWrite(table, {marked}, marks, Scatter{.guard = pool.Bool(true), .repeatable = false});

  const Expr fits =
      always_fits ? pool.Bool(true) : LessEqual(distance(element(Max(length - 1, 0))), last);
  const Expr place = CheckIndex(fits, slot(value), size);
  const Expr found = And(LessEqual(distance(value), last), builder.Read(table, {&place, 1}));
  return Select(fits, found, searched);
}

absl::Status CheckComparable(const FunctionBuilder& builder, const char* operation, TensorId among,
                             TensorId values) {
  if (builder.TypeOf(among) == builder.TypeOf(values))
    return CheckArithmetic(operation, builder.TypeOf(values));
  return TypeError(operation, ": ", TypeName(builder.TypeOf(values)), " is sought among ",
                   TypeName(builder.TypeOf(among)));
}

}  // namespace

absl::StatusOr<Sorted> Sort(FunctionBuilder& builder, TensorId x, int64_t axis,
                            const SortOptions& options) {
  KILN_RETURN_IF_ERROR(CheckArithmetic("sort", builder.TypeOf(x)));
  Indices shape = builder.ShapeOf(x);
  KILN_ASSIGN_OR_RETURN(const int along, CheckAxis("sort", axis, shape.size()));
  const Expr length = shape[along];
  if (options.count) {
    const Expr count = options.count;
    for (Expr fits : {LessEqual(0, count), LessEqual(count, length)}) {
      KILN_RETURN_IF_ERROR(builder.assumptions().Require(fits, [&] {
        return absl::StrCat("top_k: k = ", ToString(count), " is out of range for axis ", along,
                            " of shape ", ShapeToString(builder.ShapeOf(x)));
      }));
    }
    shape[along] = Max(count, 0);
  }
  Indices indices = AxesOf(shape);
  const Expr rank = indices[along];
  indices[along] = Axis(static_cast<int>(shape.size()), length);
  const Expr element = builder.Read(x, indices);
  const auto sorted = [&](const SortKeys& keys, SortPart part) {
    return SortedAt(rank, keys.Encode(element), keys.bits(), part);
  };

  const SortKeys stable(builder.pool(), element->dtype, options.descending, /*joins_zeros=*/true);
  const SortKeys keys(builder.pool(), element->dtype, options.descending, options.stable);
  const Expr position = sorted(stable, SortPart::kPosition);
  const Expr key = sorted(keys, SortPart::kKey);
  Expr value = keys.Decode(key);
  if (options.stable && IsFloat(element->dtype)) {
    // Only a zero has to be read again, for its sign.
    indices[along] = position;
    value = Select(keys.IsZero(key), builder.Read(x, indices, keys.IsZero(key)), value);
  }
  Sorted result = {};
  KILN_ASSIGN_OR_RETURN(result.values, builder.AddStage(shape, value, {length}));
  KILN_ASSIGN_OR_RETURN(result.positions,
                        builder.AddStage(shape, Cast(DType::kInt64, position), {length}));
  return result;
}

absl::StatusOr<TensorId> AtRanks(FunctionBuilder& builder, TensorId x, int64_t axis,
                                 TensorId ranks) {
  KILN_RETURN_IF_ERROR(CheckArithmetic("sort", builder.TypeOf(x)));
  Indices shape = builder.ShapeOf(x);
  KILN_ASSIGN_OR_RETURN(const int along, CheckAxis("sort", axis, shape.size()));
  if (builder.TypeOf(ranks) != DType::kInt64 || builder.ShapeOf(ranks).size() != 1)
    return TypeError("sort: the ranks must be a vector of int64");
  const Expr length = std::exchange(shape[along], builder.ShapeOf(ranks)[0]);
  KILN_RETURN_IF_ERROR(builder.assumptions().Require(
      Less(0, length), [] { return "sort: an empty axis has no ranks"; }));
  Indices indices = AxesOf(shape);
  const Expr rank =
      CheckIndex(builder.pool().Bool(true), builder.Read(ranks, {&indices[along], 1}), length);
  indices[along] = Axis(static_cast<int>(shape.size()), length);
  const SortKeys keys(builder.pool(), builder.TypeOf(x), /*descending=*/false,
                      /*joins_zeros=*/false);
  const Expr key =
      SortedAt(rank, keys.Encode(builder.Read(x, indices)), keys.bits(), SortPart::kKey);
  return builder.AddStage(shape, keys.Decode(key), {length});
}

absl::StatusOr<TensorId> SearchSorted(FunctionBuilder& builder, TensorId sorted, TensorId values,
                                      const SearchOptions& options) {
  KILN_RETURN_IF_ERROR(CheckComparable(builder, "searchsorted", sorted, values));
  const Indices rows = builder.ShapeOf(sorted);
  const Indices sought = builder.ShapeOf(values);
  const auto mismatch = [&] {
    return absl::StrCat("searchsorted: shape ", ShapeToString(sought),
                        " cannot be sought in shape ", ShapeToString(rows));
  };
  if (rows.size() != 1 && (rows.empty() || rows.size() != sought.size()))
    return ValueError(mismatch());
  for (size_t d = 0; d + 1 < rows.size(); ++d)
    KILN_RETURN_IF_ERROR(builder.assumptions().RequireEqual(rows[d], sought[d], mismatch));

  const Indices shape = builder.ShapeOf(values);
  const Expr place =
      Bisect(builder, sorted, AxesOf(shape), builder.Read(values, AxesOf(shape)), options);
  return builder.AddStage(shape, Cast(DType::kInt64, place));
}

absl::StatusOr<TensorId> IsIn(FunctionBuilder& builder, TensorId values, TensorId set) {
  KILN_RETURN_IF_ERROR(CheckComparable(builder, "isin", set, values));
  const Indices lengths = builder.ShapeOf(set);
  if (lengths.size() != 1) return ValueError("isin: the set has shape ", ShapeToString(lengths));
  const Expr length = lengths[0];
  const Indices shape = builder.ShapeOf(values);
  const Expr value = builder.Read(values, AxesOf(shape));
  if (length->facts.max <= kLongestComparedSet) {
    const Expr is_equal =
        Equal(value, builder.Read(set, AxesOf(lengths, static_cast<int>(shape.size()))));
    return builder.AddStage(shape, Reduce(Reducer::kMax, {&is_equal, 1}), lengths);
  }
  KILN_ASSIGN_OR_RETURN(const Sorted sorted, Sort(builder, set, 0, {.stable = false}));
  const Expr place = Min(Bisect(builder, sorted.values, {}, value, {}), length - 1);
  const Expr exists = Less(0, length);
  Expr found = And(exists, Equal(value, builder.Read(sorted.values, {&place, 1}, exists)));
  const Expr count = Product(builder.pool(), shape);
  if (IsInteger(value->dtype) && EvaluateHints(count).value_or(0) >= kLeastLookedUp) {
    KILN_ASSIGN_OR_RETURN(found, LookUp(builder, sorted.values, value, count, found));
  }
  return builder.AddStage(shape, found);
}

}  // namespace kiln
