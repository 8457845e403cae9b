#include "ops/random.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <variant>

#include "ir/expr/build.h"
#include "ir/expr/status.h"
#include "ops/view.h"

namespace kiln {
namespace {

constexpr double kFullTurn = 2 * std::numbers::pi;

Expr ShiftedRight(Expr bits, int count) {
  return Apply(Op::kShiftRight, {bits, IntegerLike(bits, count)});
}

// As a uint64: the word at `position`, and above it the other one of its pair.
Expr PhiloxWords(Expr seed, Expr offset, Expr position, int64_t streams, int64_t run) {
  return Cast(DType::kUInt64,
              Apply(Op::kPhilox, {seed, offset, Cast(DType::kInt64, position),
                                  IntegerLike(seed, streams), IntegerLike(seed, run)}));
}

Expr OwnWords(Expr seed, Expr position) {
  return PhiloxWords(seed, IntegerLike(seed, 0), position, 1, 4);
}

Expr Scaled(DType type, Expr bits, double step) {
  return Cast(type, bits) * bits->pool->Float(type, step);
}

// The middle of the interval that `bits` stands for. It is never 0, but may round to 1.
Expr UnitOf(DType type, Expr bits) {
  const double step = std::ldexp(1.0, -8 * ByteSize(bits->dtype));
  return Apply(Op::kFma,
               {Cast(type, bits), bits->pool->Float(type, step), bits->pool->Float(type, step / 2)},
               Accuracy::kRelaxed);  // the product is exact
}

// Box and Muller's transform makes two normal numbers of two words, which are these.
struct PolarWords {
  Expr radius;
  Expr angle;
};

PolarWords PolarWordsOf(Expr words, Expr is_odd) {
  const Expr own = Cast(DType::kUInt32, words);
  const Expr other = Cast(DType::kUInt32, ShiftedRight(words, 32));
  return {Select(is_odd, other, own), Select(is_odd, own, other)};
}

Expr NormalRadius(DType type, Expr bits) {
  return Apply(Op::kSqrt, {Apply(Op::kLog, {UnitOf(type, bits)}) * bits->pool->Float(type, -2)});
}

// Checks all arguments, and gives the seed as an int64.
absl::StatusOr<Expr> CheckedSeed(FunctionBuilder& builder, const char* operation,
                                 const Operand& seed, const Indices& shape, DType type) {
  if (!IsFloat(type)) return TypeError(operation, " makes floats, not ", TypeName(type));
  KILN_RETURN_IF_ERROR(CheckArithmetic(operation, type));
  if (!IsInteger(builder.TypeOf(seed))) {
    return TypeError(operation, ": the seed must be an integer, not ",
                     TypeName(builder.TypeOf(seed)));
  }
  const Indices extents = builder.ShapeOf(seed);
  if (!std::ranges::all_of(extents, [](Expr extent) { return IntegerOf(extent) == 1; })) {
    return ValueError(operation, ": a tensor that is the seed must have one element");
  }
  KILN_RETURN_IF_ERROR(CheckExtents(builder, operation, shape));
  const auto* tensor = std::get_if<TensorId>(&seed);
  return Cast(DType::kInt64,
              tensor != nullptr ? builder.Read(*tensor, AxesOf(extents)) : std::get<Expr>(seed));
}

Expr RowMajorPosition(ExprPool& pool, const Indices& shape) {
  return Offset(pool, AxesOf(shape), RowMajorStrides(pool, shape));
}

Expr PositionIn(FunctionBuilder& builder, const CudaDraw& draw) {
  return Offset(builder.pool(), AxesOf(draw.shape), draw.strides);
}

// PyTorch keeps its offset at a multiple of 4 words.
Expr CudaWords(FunctionBuilder& builder, const CudaDraw& draw) {
  const auto state = [&](int at) {
    return builder.Read(draw.state, Indices{builder.pool().Index(at)});
  };
  const Expr blocks = ShiftedRight(Cast(DType::kUInt64, state(1)), 2);
  return PhiloxWords(state(0), Cast(DType::kInt64, blocks), PositionIn(builder, draw), draw.threads,
                     draw.run);
}

Expr CudaUnitValue(FunctionBuilder& builder, const CudaDraw& draw) {
  return UnitOf(DType::kFloat32, Cast(DType::kUInt32, CudaWords(builder, draw)));
}

// With one rounding, since nvcc contracts PyTorch's products and sums.
Expr Affine(Expr x, double factor, double term) {
  return Apply(Op::kFma, {x, ConstantLike(x, factor), ConstantLike(x, term)});
}

}  // namespace

absl::StatusOr<TensorId> RandomUniform(FunctionBuilder& builder, const Operand& seed,
                                       const Indices& shape, DType type) {
  KILN_ASSIGN_OR_RETURN(const Expr key, CheckedSeed(builder, "uniform", seed, shape, type));
  const Expr position = RowMajorPosition(builder.pool(), shape);
  if (type == DType::kFloat64) {
    const Expr bits = Cast(DType::kInt64, ShiftedRight(OwnWords(key, position * 2), 11));
    return builder.AddStage(shape, Scaled(type, bits, 0x1p-53));
  }
  const int digits = Info(type).fraction_bits + 1;
  const Expr word = Cast(DType::kUInt32, OwnWords(key, position));
  const Expr bits = Cast(DType::kInt32, ShiftedRight(word, 32 - digits));
  return builder.AddStage(shape,
                          Cast(type, Scaled(DType::kFloat32, bits, std::ldexp(1.0, -digits))));
}

absl::StatusOr<TensorId> RandomNormal(FunctionBuilder& builder, const Operand& seed,
                                      const Indices& shape, DType type) {
  KILN_ASSIGN_OR_RETURN(const Expr key, CheckedSeed(builder, "normal", seed, shape, type));
  const Expr position = RowMajorPosition(builder.pool(), shape);
  if (type == DType::kFloat64) {
    const Expr turns = Cast(DType::kInt64, OwnWords(key, (position * 4) + 2));
    const Expr sine = Apply(Op::kSin, {Scaled(type, turns, kFullTurn * 0x1p-64)});
    return builder.AddStage(shape, sine * NormalRadius(type, OwnWords(key, position * 4)));
  }
  // Not as an index, whose remainder would make the kernel split its axis into pairs.
  const Expr low_bits = Cast(DType::kUInt32, position);
  const Expr parity = And(low_bits, IntegerLike(low_bits, 1));
  const PolarWords words = PolarWordsOf(OwnWords(key, position), Equal(parity, 1));
  // A quarter of a turn more gives the odd element the cosine.
  const Expr turns = Cast(DType::kInt32, words.angle + (parity * (int64_t{1} << 30)));
  const Expr sine = Apply(Op::kSin, {Scaled(DType::kFloat32, turns, kFullTurn * 0x1p-32)});
  return builder.AddStage(shape, Cast(type, sine * NormalRadius(DType::kFloat32, words.radius)));
}

absl::StatusOr<TensorId> CudaUnit(FunctionBuilder& builder, const CudaDraw& draw) {
  return builder.AddStage(draw.shape, CudaUnitValue(builder, draw));
}

absl::StatusOr<TensorId> CudaUniform(FunctionBuilder& builder, const CudaDraw& draw, DType type,
                                     double low, double high) {
  // PyTorch reaches a 16-bit type by way of float32.
  const auto rounded = [&](double x) { return RoundTo(type, RoundTo(DType::kFloat32, x)); };
  const double first = rounded(low);
  const double end = rounded(high);
  const Expr value = Cast(type, Affine(CudaUnitValue(builder, draw), rounded(end - first), first));
  return builder.AddStage(draw.shape, Select(Equal(value, ConstantLike(value, end)),
                                             ConstantLike(value, first), value));
}

absl::StatusOr<TensorId> CudaNormal(FunctionBuilder& builder, const CudaDraw& draw, double mean,
                                    double deviation) {
  const Expr is_odd = Equal(Mod(FloorDiv(PositionIn(builder, draw), draw.threads), 2), 1);
  const PolarWords words = PolarWordsOf(CudaWords(builder, draw), is_odd);
  const double step = RoundTo(DType::kFloat32, kFullTurn) * 0x1p-32;
  const Expr angle = Affine(Cast(DType::kFloat32, words.angle), step, step / 2);
  const Expr side = Select(is_odd, Apply(Op::kFastCos, {angle}), Apply(Op::kFastSin, {angle}));
  return builder.AddStage(
      draw.shape, Affine(side * NormalRadius(DType::kFloat32, words.radius), deviation, mean));
}

absl::StatusOr<TensorId> CudaExponential(FunctionBuilder& builder, const CudaDraw& draw,
                                         double rate) {
  constexpr double kGapBelowOne = 0x1p-24;  // the result is never 0
  const Expr unit = CudaUnitValue(builder, draw);
  const Expr logarithm = Select(LessEqual(ConstantLike(unit, 1 - kGapBelowOne), unit),
                                ConstantLike(unit, -kGapBelowOne), Apply(Op::kFastLog, {unit}));
  return builder.AddStage(draw.shape,
                          logarithm * (ConstantLike(unit, -1) / ConstantLike(unit, rate)));
}

}  // namespace kiln
