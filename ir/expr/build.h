// Makes expressions, simplified on the way by rules that never change a value. Index arithmetic is
// kept in one normal form, so indices that are equal as polynomials are the same Expr.
//
// These functions trust their operands' types. Check a user's with ResultType() first.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>

#include "ir/expr/expr.h"

namespace kiln {

// The type of kSelect or of an operation that is not OpTyping::kSpecial; nothing if ill-typed.
// Indices take add, sub, mul, neg, abs, floor_div, mod, min, max, select and comparisons.
std::optional<DType> ResultType(Op op, std::span<const Expr> operands);

// kSelect, or any operation that is not OpTyping::kSpecial.
Expr Apply(Op op, std::span<const Expr> operands, Accuracy accuracy = Accuracy::kExact);
inline Expr Apply(Op op, std::initializer_list<Expr> operands,
                  Accuracy accuracy = Accuracy::kExact) {
  return Apply(op, std::span(operands.begin(), operands.size()), accuracy);
}

// `like` with other operands, which may belong to another pool. `like` must have operands.
Expr Rebuild(Expr like, std::span<const Expr> operands);

// The loop position `position` (below 32), which runs over [0, extent). It is 0 if the extent is 1.
Expr Axis(int position, Expr extent);

// An element of a tensor (one index per axis) or, once lowered, of a buffer (one offset). Where
// `guard` is false it touches no memory and gives zero. Operands: guard, indices.
Expr Load(DType type, int source, Expr guard, std::span<const Expr> indices);

// The int64 `value` as an index if it lies in [0, extent), else 0. Where `guard` holds, a value out
// of range is the call's IndexError. Operands: guard, value, extent.
Expr CheckIndex(Expr guard, Expr value, Expr extent);

// Float to integer truncates toward zero and never traps; to bool is `!= 0`.
Expr Cast(DType type, Expr value);
Expr Bitcast(DType type, Expr value);

// A constant of the type and pool of `like`.
Expr ConstantLike(Expr like, double value);

inline Expr Select(Expr condition, Expr a, Expr b) { return Apply(Op::kSelect, {condition, a, b}); }
inline Expr Min(Expr a, Expr b) { return Apply(Op::kMin, {a, b}); }
inline Expr Max(Expr a, Expr b) { return Apply(Op::kMax, {a, b}); }
inline Expr Abs(Expr a) { return Apply(Op::kAbs, {a}); }
inline Expr FloorDiv(Expr a, Expr b) { return Apply(Op::kFloorDiv, {a, b}); }
inline Expr Mod(Expr a, Expr b) { return Apply(Op::kMod, {a, b}); }
inline Expr And(Expr a, Expr b) { return Apply(Op::kAnd, {a, b}); }
inline Expr Or(Expr a, Expr b) { return Apply(Op::kOr, {a, b}); }
inline Expr Not(Expr a) { return Apply(Op::kNot, {a}); }
inline Expr Equal(Expr a, Expr b) { return Apply(Op::kEqual, {a, b}); }
inline Expr NotEqual(Expr a, Expr b) { return Apply(Op::kNotEqual, {a, b}); }
inline Expr Less(Expr a, Expr b) { return Apply(Op::kLess, {a, b}); }
inline Expr LessEqual(Expr a, Expr b) { return Apply(Op::kLessEqual, {a, b}); }

inline Expr operator+(Expr a, Expr b) { return Apply(Op::kAdd, {a, b}); }
inline Expr operator-(Expr a, Expr b) { return Apply(Op::kSub, {a, b}); }
inline Expr operator*(Expr a, Expr b) { return Apply(Op::kMul, {a, b}); }
inline Expr operator/(Expr a, Expr b) { return Apply(Op::kDiv, {a, b}); }
inline Expr operator-(Expr a) { return Apply(Op::kNeg, {a}); }

// The same with an integer constant of the other operand's type.
inline Expr IntegerLike(Expr like, int64_t value) {
  return like->pool->Integer(like->dtype, value);
}
inline Expr operator+(Expr a, int64_t b) { return a + IntegerLike(a, b); }
inline Expr operator-(Expr a, int64_t b) { return a - IntegerLike(a, b); }
inline Expr operator*(Expr a, int64_t b) { return a * IntegerLike(a, b); }
inline Expr Min(Expr a, int64_t b) { return Min(a, IntegerLike(a, b)); }
inline Expr Max(Expr a, int64_t b) { return Max(a, IntegerLike(a, b)); }
inline Expr FloorDiv(Expr a, int64_t b) { return FloorDiv(a, IntegerLike(a, b)); }
inline Expr Mod(Expr a, int64_t b) { return Mod(a, IntegerLike(a, b)); }
inline Expr Equal(Expr a, int64_t b) { return Equal(a, IntegerLike(a, b)); }
inline Expr Less(Expr a, int64_t b) { return Less(a, IntegerLike(a, b)); }
inline Expr Less(int64_t a, Expr b) { return Less(IntegerLike(b, a), b); }
inline Expr LessEqual(Expr a, int64_t b) { return LessEqual(a, IntegerLike(a, b)); }
inline Expr LessEqual(int64_t a, Expr b) { return LessEqual(IntegerLike(b, a), b); }
inline Expr CeilDiv(Expr a, Expr b) { return FloorDiv(a + b - 1, b); }
inline Expr CeilDiv(Expr a, int64_t b) { return FloorDiv(a + (b - 1), b); }

// An operator with a double would truncate it in silence: use ConstantLike().
Expr operator+(Expr, std::floating_point auto) = delete;
Expr operator-(Expr, std::floating_point auto) = delete;
Expr operator*(Expr, std::floating_point auto) = delete;

// Only in lowered code.

// Gives `condition`. Where `guard` holds and it does not, the call fails. Payload: the number of
// the failure, in the list of the graph or kernel. Operands: guard, condition.
Expr CheckThat(Expr guard, Expr condition, int failure);

// The whole value of a scatter's node in the graph, so that passes see its indices and its guard as
// they see any operand. Payload: the combiner. Operands: guard, value, indices.
Expr Update(Combiner combiner, Expr guard, Expr value, std::span<const Expr> indices);
inline Combiner CombinerOf(Expr update) { return static_cast<Combiner>(update->payload); }

// One lane of a vector, as a scalar. Payload: the lane.
Expr ExtractLane(Expr vector, int lane);
// Lane l takes the value of lane l ^ mask. Payload: the mask.
Expr SwapLanes(Expr vector, int mask);
// Lane l takes the value of lane l + step, or the scalar `fill` if there is none. Payload: the
// step, 1 or -1.
Expr ShiftLanes(Expr vector, Expr fill, int step);
// Lays `vectors` of `lanes` lanes end to end, transposes them as a matrix of `rows` rows, and gives
// vector number `part` of the result. With a row for each vector, that interleaves them.
Expr TransposeLanes(std::span<const Expr> vectors, int lanes, int rows, int part);
// Where a lane of that comes from: a position in the operands, laid end to end. The first operand
// is Lane(), so that scalars too can stand for vectors.
int SourceOfLane(Expr transpose, int lane);
// The value of the GPU thread whose place in the warp differs by xor `mask`. Payload: the mask.
// Every thread of the warp evaluates it together.
Expr Shuffle(Expr value, int mask);
// Counts the threads of the warp whose uint32 `value`, which is below 2^bits, equals this one's.
// The low byte counts those in earlier lanes, and the next byte all of them. Payload: bits. Every
// thread of the warp evaluates it together.
Expr Match(Expr value, int bits);

// Adds a product of 16 rows and 8 columns to `sums`, on tensor cores. Every thread of a warp of 32
// evaluates it together. Thread 4 * g + t gives some terms of the rows g and g + 8, and the same
// terms of column g, as 16-bit floats in 4 or more lanes. The 4 float32 lanes of `sums` are for
// the columns 2 * t and 2 * t + 1, of row g and then of row g + 8. Payload: the terms' lanes.
Expr TileProduct(Expr sums, Expr upper_row, Expr lower_row, Expr column, int lanes);

// Host code only: the stride in elements that a tensor really has, and its first element's address.
Expr StrideOf(ExprPool& pool, int tensor, int dimension);
Expr AddressOf(ExprPool& pool, int tensor);
inline int StrideTensor(Expr stride) { return static_cast<int>(stride->payload >> 8); }
inline int StrideDimension(Expr stride) { return static_cast<int>(stride->payload & 0xff); }

}  // namespace kiln
