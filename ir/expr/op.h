// The one table of scalar operations.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace kiln {

// How an operation's operands and result are typed. The IR never promotes: operands of one
// operation have one type.
enum class OpTyping : uint8_t {
  kSpecial,  // has its own constructor and rule
  kAny,      // bool, integer or float
  kNumber,   // integer or float
  kInteger,
  kBits,  // bool or integer
  kFloat,
  kCompare,  // any operands, bool result
};

// X(enumerator, name in text, operand count or -1, typing, rough cost in vector instructions)
//
// Integers wrap. floor_div and mod follow Python, trunc_div and rem follow C, and for integers all
// four give 0 when the divisor is 0 (for indices: any value, but no trap). A shift by a negative
// count, or by the width or more, shifts everything out. min and max pass NaN through. round ties
// to even. An integer to a negative power is 0 unless the base is 1 or -1.
//
// philox(seed, offset, position, streams, run) gives random bits, as docs/kir.md defines. The fast_
// functions are the intrinsics that CUDA makes its random numbers with, and elsewhere the plain
// ones.
// clang-format off
#define KILN_OPS(X)                                     \
  X(kConstant, "constant", 0, kSpecial, 0)              \
  X(kSymbol, "symbol", 0, kSpecial, 0)                  \
  X(kAxis, "axis", 1, kSpecial, 0)                      \
  X(kLoad, "load", -1, kSpecial, 1)                     \
  X(kCheckIndex, "check_index", 3, kSpecial, 3)         \
  X(kReduce, "reduce", -1, kSpecial, 1)                 \
  X(kScan, "scan", -1, kSpecial, 4)                     \
  X(kSort, "sort", 2, kSpecial, 16)                     \
  X(kAttend, "attend", 3, kSpecial, 16)                 \
  X(kDot, "dot", 2, kSpecial, 1)                        \
  X(kCast, "cast", 1, kSpecial, 1)                      \
  X(kBitcast, "bitcast", 1, kSpecial, 0)                \
  X(kSelect, "select", 3, kSpecial, 1)                  \
  X(kAdd, "add", 2, kNumber, 1)                         \
  X(kSub, "sub", 2, kNumber, 1)                         \
  X(kMul, "mul", 2, kNumber, 1)                         \
  X(kDiv, "div", 2, kFloat, 6)                          \
  X(kFloorDiv, "floor_div", 2, kNumber, 10)             \
  X(kMod, "mod", 2, kNumber, 10)                        \
  X(kTruncDiv, "trunc_div", 2, kInteger, 10)            \
  X(kRem, "rem", 2, kNumber, 10)                        \
  X(kPow, "pow", 2, kNumber, 50)                        \
  X(kMin, "min", 2, kAny, 1)                            \
  X(kMax, "max", 2, kAny, 1)                            \
  X(kNeg, "neg", 1, kNumber, 1)                         \
  X(kAbs, "abs", 1, kNumber, 1)                         \
  X(kFma, "fma", 3, kFloat, 1)                          \
  X(kAnd, "and", 2, kBits, 1)                           \
  X(kOr, "or", 2, kBits, 1)                             \
  X(kXor, "xor", 2, kBits, 1)                           \
  X(kNot, "not", 1, kBits, 1)                           \
  X(kShiftLeft, "shift_left", 2, kInteger, 1)           \
  X(kShiftRight, "shift_right", 2, kInteger, 1)         \
  X(kPhilox, "philox", 5, kInteger, 24)                 \
  X(kEqual, "equal", 2, kCompare, 1)                    \
  X(kNotEqual, "not_equal", 2, kCompare, 1)             \
  X(kLess, "less", 2, kCompare, 1)                      \
  X(kLessEqual, "less_equal", 2, kCompare, 1)           \
  X(kFloor, "floor", 1, kFloat, 1)                      \
  X(kCeil, "ceil", 1, kFloat, 1)                        \
  X(kTrunc, "trunc", 1, kFloat, 1)                      \
  X(kRound, "round", 1, kFloat, 1)                      \
  X(kCopySign, "copysign", 2, kFloat, 1)                \
  X(kNextAfter, "nextafter", 2, kFloat, 10)             \
  X(kReciprocal, "reciprocal", 1, kFloat, 6)            \
  X(kSqrt, "sqrt", 1, kFloat, 6)                        \
  X(kRsqrt, "rsqrt", 1, kFloat, 10)                     \
  X(kHypot, "hypot", 2, kFloat, 20)                     \
  X(kExp, "exp", 1, kFloat, 14)                         \
  X(kExp2, "exp2", 1, kFloat, 12)                       \
  X(kExpm1, "expm1", 1, kFloat, 20)                     \
  X(kLog, "log", 1, kFloat, 20)                         \
  X(kLog2, "log2", 1, kFloat, 20)                       \
  X(kLog10, "log10", 1, kFloat, 20)                     \
  X(kLog1p, "log1p", 1, kFloat, 25)                     \
  X(kSin, "sin", 1, kFloat, 30)                         \
  X(kCos, "cos", 1, kFloat, 30)                         \
  X(kTan, "tan", 1, kFloat, 40)                         \
  X(kAsin, "asin", 1, kFloat, 30)                       \
  X(kAcos, "acos", 1, kFloat, 30)                       \
  X(kAtan, "atan", 1, kFloat, 30)                       \
  X(kAtan2, "atan2", 2, kFloat, 40)                     \
  X(kSinh, "sinh", 1, kFloat, 30)                       \
  X(kCosh, "cosh", 1, kFloat, 30)                       \
  X(kTanh, "tanh", 1, kFloat, 25)                       \
  X(kAsinh, "asinh", 1, kFloat, 40)                     \
  X(kAcosh, "acosh", 1, kFloat, 40)                     \
  X(kAtanh, "atanh", 1, kFloat, 40)                     \
  X(kErf, "erf", 1, kFloat, 25)                         \
  X(kSigmoid, "sigmoid", 1, kFloat, 20)                 \
  X(kNormalCdf, "normal_cdf", 1, kFloat, 25)            \
  X(kErfc, "erfc", 1, kFloat, 45)                       \
  X(kErfcx, "erfcx", 1, kFloat, 45)                     \
  X(kErfinv, "erfinv", 1, kFloat, 70)                   \
  X(kNormalQuantile, "normal_quantile", 1, kFloat, 70)  \
  X(kLgamma, "lgamma", 1, kFloat, 90)                   \
  X(kDigamma, "digamma", 1, kFloat, 90)                 \
  X(kI0e, "i0e", 1, kFloat, 50)                         \
  X(kI1e, "i1e", 1, kFloat, 50)                         \
  X(kFastLog, "fast_log", 1, kFloat, 4)                 \
  X(kFastSin, "fast_sin", 1, kFloat, 4)                 \
  X(kFastCos, "fast_cos", 1, kFloat, 4)                 \
  /* Only in lowered code. */                           \
  X(kVariable, "variable", 0, kSpecial, 0)              \
  X(kCheck, "check", 2, kSpecial, 1)                    \
  X(kUpdate, "update", -1, kSpecial, 2)                 \
  X(kLane, "lane", 0, kSpecial, 0)                      \
  X(kExtractLane, "extract_lane", 1, kSpecial, 1)       \
  X(kSwapLanes, "swap_lanes", 1, kSpecial, 1)           \
  X(kShiftLanes, "shift_lanes", 2, kSpecial, 1)         \
  X(kTranspose, "transpose", -1, kSpecial, 2)           \
  X(kShuffle, "shuffle", 1, kSpecial, 2)                \
  X(kMatch, "match", 1, kSpecial, 8)                    \
  X(kTileProduct, "tile_product", 4, kSpecial, 8)       \
  X(kStride, "stride", 0, kSpecial, 0)                  \
  X(kAddress, "address", 0, kSpecial, 0)                \
  /* Only after passes/legalize/legalize.h, which says more. */  \
  X(kWiden, "widen", 1, kSpecial, 1)                    \
  X(kWidenBytes, "widen_bytes", 1, kSpecial, 2)         \
  X(kNarrow, "narrow", 1, kSpecial, 1)                  \
  X(kFallback, "fallback", 3, kSpecial, 2)              \
  X(kApproxExp2, "approx_exp2", 1, kFloat, 2)           \
  X(kApproxReciprocal, "approx_rcp", 1, kFloat, 2)      \
  X(kApproxDiv, "approx_div", 2, kFloat, 4)
// clang-format on

enum class Op : uint8_t {
#define KILN_ENUMERATOR(enumerator, ...) enumerator,
  KILN_OPS(KILN_ENUMERATOR)
#undef KILN_ENUMERATOR
};

struct OpInfo {
  std::string_view name;
  int arity;
  OpTyping typing;
  int cost;
};

const OpInfo& Info(Op op);
std::optional<Op> OpNamed(std::string_view name);

// False for the operations that only lowering makes.
constexpr bool AllowedInStages(Op op) { return op < Op::kVariable; }

// Whether it runs over reduced axes of its stage.
constexpr bool IsReduction(Op op) {
  return op == Op::kReduce || op == Op::kScan || op == Op::kSort || op == Op::kAttend ||
         op == Op::kDot;
}

// Whether it can fail the call.
constexpr bool IsCheck(Op op) { return op == Op::kCheckIndex || op == Op::kCheck; }

// Whether its first operand is a guard, and it has no effect where that is false.
constexpr bool IsGuarded(Op op) { return op == Op::kLoad || IsCheck(op); }

// What a scatter makes of an element and a new value for it.
enum class Combiner : uint8_t { kReplace, kSum, kProduct, kMin, kMax };

// The accuracy that a floating operation owes.
enum class Accuracy : uint8_t {
  // Arithmetic is correctly rounded; float32 math functions are within 4 ulp.
  kExact,
  // Part of a composite whose result keeps this type. An fma may round twice, a reciprocal need not
  // be correctly rounded, and in its tail normal_cdf is accurate only absolutely. The other math
  // functions are still within 4 ulp.
  kRelaxed,
  // A float32 value on its way to a 16-bit result: a relative error of 2^-14 does no harm.
  kCoarse,
  // As kRelaxed, but the exp of a softmax's term is only summed. The greatest term is 1, so small
  // ones need be accurate only absolutely.
  kSummed,
};

}  // namespace kiln
