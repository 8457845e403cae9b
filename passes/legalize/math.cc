#include "passes/legalize/math.h"

#include <numbers>
#include <utility>

#include "ir/expr/build.h"
#include "passes/legalize/bits.h"
#include "passes/legalize/math_coefficients.h"
#include "passes/legalize/math_inline.h"

namespace kiln {
namespace {

using std::numbers::log2e;

// `decay` is exp(-|x|), which cannot overflow and keeps the precision of the lower tail.
Expr Sigmoid(Expr x, Expr decay) {
  const Expr one = ConstantLike(x, 1);
  return Select(Less(x, ConstantLike(x, 0)), decay, one) / (one + decay);
}

Expr Inlined(Op op, std::span<const Expr> operands, const InlineMath& math) {
  using Unary = Expr (InlineMath::*)(Expr) const;
  static constexpr std::pair<Op, Unary> kUnary[] = {
      {Op::kExp, &InlineMath::Exp},
      {Op::kExp2, &InlineMath::Exp2},
      {Op::kExpm1, &InlineMath::Expm1},
      {Op::kLog, &InlineMath::Log},
      {Op::kLog2, &InlineMath::Log2},
      {Op::kLog10, &InlineMath::Log10},
      {Op::kLog1p, &InlineMath::Log1p},
      {Op::kSin, &InlineMath::Sin},
      {Op::kCos, &InlineMath::Cos},
      {Op::kTan, &InlineMath::Tan},
      {Op::kAsin, &InlineMath::Asin},
      {Op::kAcos, &InlineMath::Acos},
      {Op::kAtan, &InlineMath::Atan},
      {Op::kSinh, &InlineMath::Sinh},
      {Op::kCosh, &InlineMath::Cosh},
      {Op::kTanh, &InlineMath::Tanh},
      {Op::kAsinh, &InlineMath::Asinh},
      {Op::kAcosh, &InlineMath::Acosh},
      {Op::kAtanh, &InlineMath::Atanh},
      {Op::kErf, &InlineMath::Erf},
      {Op::kNormalCdf, &InlineMath::NormalCdf},
      {Op::kErfc, &InlineMath::Erfc},
      {Op::kErfcx, &InlineMath::Erfcx},
      {Op::kErfinv, &InlineMath::Erfinv},
      {Op::kNormalQuantile, &InlineMath::NormalQuantile},
      {Op::kLgamma, &InlineMath::Lgamma},
      {Op::kDigamma, &InlineMath::Digamma},
      {Op::kI0e, &InlineMath::I0e},
      {Op::kI1e, &InlineMath::I1e}};
  const Expr x = operands[0];
  for (const auto& [candidate, function] : kUnary) {
    if (candidate == op) return (math.*function)(x);
  }
  switch (op) {
    case Op::kSigmoid:
      return Sigmoid(x, math.ExpOfNonPositive(-Abs(x)));
    case Op::kPow:
      return math.Pow(x, operands[1]);
    case Op::kAtan2:
      return math.Atan2(x, operands[1]);
    case Op::kHypot:
      return math.Hypot(x, operands[1]);
    default:
      return {};
  }
}

Expr ApproxExp2(Expr x) { return Apply(Op::kApproxExp2, {x}); }
Expr ApproxReciprocal(Expr x) { return Apply(Op::kApproxReciprocal, {x}); }

// These use the special-function unit, whose instructions flush subnormals; bfloat16 has those.
Expr CoarseOnGpu(Op op, Expr x, const InlineMath& math) {
  const Expr one = math.Real(1);
  switch (op) {
    case Op::kExp:
    case Op::kExp2: {
      const Expr root = ApproxExp2(x * math.Real(op == Op::kExp ? log2e / 2 : 0.5));
      return root * root;
    }
    case Op::kSigmoid: {
      const Expr scale = math.Real(0x1p-16);
      const Expr growth = ApproxExp2(math.MulAdd(x, math.Real(-log2e), math.Real(-16)));
      return ApproxReciprocal(growth + scale) * scale;
    }
    case Op::kTanh: {
      const Expr share = ApproxReciprocal(ApproxExp2(x * math.Real(2 * log2e)) + one);
      // Near zero that formula cancels, and x itself is nearer.
      return Select(Less(Abs(x), math.Real(0x1p-7)), x, math.MulAdd(share, math.Real(-2), one));
    }
    case Op::kNormalCdf: {
      const Expr slope = math.Polynomial(Abs(x), coefficients::kNormalTailCoarse);
      const Expr tail = ApproxExp2(math.MulAdd(slope, Abs(x), -one));
      return Select(Less(x, math.Real(0)), tail, one - tail);
    }
    default:
      return {};
  }
}

Expr Float32OnGpu(Op op, std::span<const Expr> operands, Accuracy accuracy,
                  const InlineMath& math) {
  const Expr x = operands[0];
  if (accuracy == Accuracy::kCoarse) {
    if (const Expr coarse = CoarseOnGpu(op, x, math)) return coarse;
    if (op == Op::kDiv) return Apply(Op::kApproxDiv, operands);
    if (op == Op::kReciprocal) return Apply(Op::kApproxDiv, {math.Real(1), x});
  }
  if (accuracy == Accuracy::kSummed && op == Op::kExp) return ApproxExp2(x * math.Real(log2e));
  if (op == Op::kRsqrt) return Apply(op, operands);
  // The vendor's exp and erfc leave too little of the 4 ulp for what follows them.
  return op == Op::kSigmoid || op == Op::kNormalCdf ? Inlined(op, operands, math) : Expr();
}

Expr InTermsOfLibm(Op op, std::span<const Expr> operands) {
  const Expr x = operands[0];
  switch (op) {
    case Op::kReciprocal:
      return ConstantLike(x, 1) / x;
    case Op::kRsqrt:
      return ConstantLike(x, 1) / Apply(Op::kSqrt, {x});
    case Op::kSigmoid:
      return Sigmoid(x, Apply(Op::kExp, {-Abs(x)}));
    case Op::kNormalCdf:
      return Apply(Op::kErfc, {x * ConstantLike(x, -std::numbers::sqrt2 / 2)}) *
             ConstantLike(x, 0.5);
    default:
      return Apply(op, operands);
  }
}

}  // namespace

Expr LowerMath(Op op, std::span<const Expr> operands, Accuracy accuracy, const Target& target) {
  const Expr x = operands[0];
  const bool is_single = x->dtype == DType::kFloat32;
  // Only float32 has shorter forms, and the special functions would magnify their errors.
  const InlineMath math(*x->pool, x->dtype, target.has_fma,
                        is_single && !IsSpecialFunction(op) ? accuracy : Accuracy::kExact);
  if (op == Op::kFma && accuracy != Accuracy::kExact) {
    return math.MulAdd(x, operands[1], operands[2]);
  }
  Expr result;
  if (IsSpecialFunction(op) || (!target.is_gpu() && (is_single || target.has_fma))) {
    result = Inlined(op, operands, math);
  } else if (is_single) {
    result = Float32OnGpu(op, operands, accuracy, math);
  }
  return result ? result : InTermsOfLibm(op, operands);
}

}  // namespace kiln
