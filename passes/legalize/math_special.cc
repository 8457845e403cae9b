// The special functions. The vendors' libraries lack some, and the C library most, so every target
// uses these.
#include <numbers>
#include <span>

#include "passes/legalize/bits.h"
#include "passes/legalize/math_coefficients.h"
#include "passes/legalize/math_inline.h"

namespace kiln {

Expr InlineMath::ErfcxOfMagnitude(Expr x) const {
  const Expr half = Real(0.5);
  // By then the share is 1, and infinity would make it NaN.
  const Expr finite = Min(Abs(x), Real(0x1p60));
  const Expr share = finite / (finite + Real(4));
  const Expr slope = Polynomial(MulAdd(share, Real(2), Real(-1)),
                                Table(coefficients::kErfcx, coefficients::kErfcxDouble), 0.5);
  return MulAdd(slope, share, half) / (Abs(x) + half);
}

// exp(sign * x^2). Without what the square loses to rounding, it would be x^2 / 2 ulp off.
Expr InlineMath::ExpOfSquare(Expr x, double sign) const {
  const Expr magnitude = Min(Abs(x), Real(30));
  const Sum<Expr> square = Product(magnitude, magnitude);
  if (sign > 0) return Exp(square.high) * (Real(1) + square.low);
  const Expr power = ExpOfNonPositive(-square.high);
  return MulAdd(power, -square.low, power);
}

Expr InlineMath::Erfc(Expr x) const {
  const Expr tail = ErfcxOfMagnitude(x) * ExpOfSquare(x, -1);
  return Select(Less(x, Real(0)), Real(2) - tail, tail);
}

Expr InlineMath::Erfcx(Expr x) const {
  const Expr scaled = ErfcxOfMagnitude(x);
  if (x->op == Op::kAbs) return scaled;
  return Select(Less(x, Real(0)), MulAdd(ExpOfSquare(x, 1), Real(2), -scaled), scaled);
}

// erfinv(x) / x, given 1 - x^2. Giles found that it is smooth in the logarithm of that. The far
// piece is for an x nearer to 1 than any float is.
Expr InlineMath::ErfinvSlope(Expr complement, bool reaches_far) const {
  const Expr w = -Log(complement);
  const Expr root = Sqrt(w);
  const Expr near = Polynomial(w - Real(3.125),
                               Table(coefficients::kErfinvNear, coefficients::kErfinvNearDouble));
  Expr beyond = Polynomial(root - Real(4.25),
                           Table(coefficients::kErfinvMiddle, coefficients::kErfinvMiddleDouble));
  if (reaches_far) {
    const Expr far = Polynomial(Real(1) / root - Real(0.125),
                                Table(coefficients::kErfinvFar, coefficients::kErfinvFarDouble));
    beyond = Select(Less(root, Real(6.125)), beyond, far * root);
  }
  return Select(Equal(complement, Real(0)), Real(kInfinity),
                Select(Less(w, Real(6.25)), near, beyond));
}

Expr InlineMath::Erfinv(Expr x) const {
  const Expr one = Real(1);
  return x * ErfinvSlope(has_fma_ ? MulAdd(-x, x, one) : (one - x) * (one + x), false);
}

Expr InlineMath::NormalQuantile(Expr p) const {
  const Expr slope = ErfinvSlope(p * Real(4) * (Real(1) - p), true);
  return (p - Real(0.5)) * slope * Real(2 * std::numbers::sqrt2);
}

// For |x| <= 1/2.
Expr InlineMath::SinPiOverPi(Expr x) const {
  return OddSeries(x, Table(coefficients::kSinPi, coefficients::kSinPiDouble));
}

// Below 1/2 by the recurrence, above 4 by Stirling's series, and below 0 by reflection.
Expr InlineMath::Lgamma(Expr x) const {
  const Expr one = Real(1);
  const Expr a = Abs(x);
  const Expr is_small = Less(a, Real(0.5));
  const Expr is_large = Less(Real(4), a);
  const Expr shifted = Select(is_small, a + one, a);
  const Expr ratio =
      Select(is_large, one, shifted - Real(1.5)) / Select(is_large, a, shifted + Real(1.5));
  const Expr zeros = (a - one) * Select(is_small, a, a - Real(2));
  // Adding 0 gives the zeros their sign.
  const Expr middle = MulAdd(
      zeros, Polynomial(ratio, Table(coefficients::kLgammaSmall, coefficients::kLgammaSmallDouble)),
      Real(0));

  // log(a) - 1 would cancel, where log(a / 4) + (log(4) - 1) does not.
  constexpr double kLog4LessOne = 0.38629436111989061883;
  constexpr double kStirlingConstant = 0.41893853320467274178;  // (log(2 pi) - 1) / 2
  const Expr log = Log(Select(is_large, a * Real(0.25), a));
  const Expr series = Polynomial(
      ratio * ratio, Table(coefficients::kLgammaLarge, coefficients::kLgammaLargeDouble));
  const Expr large = MulAdd(a - Real(0.5), log + Real(kLog4LessOne),
                            MulAdd(series, ratio, Real(kStirlingConstant)));
  const Expr of_shifted = Select(is_large, large, middle);

  const Expr sine = SinPiOverPi(Abs(a - Apply(Op::kRound, {a})));
  const Expr reflected = -Log(Select(is_small, sine, sine * a)) - of_shifted;
  const Expr is_pole = Equal(Apply(Op::kRound, {a}), a);
  return Select(Less(x, Real(0)), Select(is_pole, Real(kInfinity), reflected),
                Select(is_small, middle - log, of_shifted));
}

// In pieces as Lgamma is.
Expr InlineMath::Digamma(Expr x) const {
  const Expr one = Real(1);
  const Expr a = Abs(x);
  const Expr is_small = Less(a, one);
  const Expr inverse = one / a;
  const Expr shifted = Select(is_small, a + one, a);
  constexpr Sum<double> kRoot = {0x1.762d86356be3fp0, 0x1.b86a722197829p-54};
  const auto root = ByType<double>(static_cast<float>(kRoot.high), kRoot.high);
  const double root_low = kRoot.high - root + kRoot.low;
  const Expr from_root = a - Select(is_small, Real(root - 1), Real(root)) - Real(root_low);
  const Expr middle =
      from_root * Polynomial((shifted - Real(2)) / (shifted + Real(2)),
                             Table(coefficients::kDigammaSmall, coefficients::kDigammaSmallDouble));
  const Expr series = Polynomial(
      inverse * inverse, Table(coefficients::kDigammaLarge, coefficients::kDigammaLargeDouble));
  const Expr large = MulAdd(MulAdd(series, inverse, Real(0.5)), -inverse, Log(a));
  const Expr of_shifted = Select(Less(Real(4), a), large, middle);

  // digamma(-a) = digamma(a + 1) + pi cot(pi a)
  const Expr rest = a - Apply(Op::kRound, {a});
  const Expr cosine = SinPiOverPi(Real(0.5) - Abs(rest)) * Real(std::numbers::pi);
  const Expr reflected =
      Select(is_small, middle, of_shifted + inverse) + cosine / SinPiOverPi(rest);
  return Select(Less(x, Real(0)), Select(Equal(rest, Real(0)), Real(kNaN), reflected),
                Select(is_small, middle - CopySign(inverse, x), of_shifted));
}

// exp(-|x|) times a modified Bessel function. Up to 8 that is `factor` times a power series.
Expr InlineMath::ScaledBessel(Expr x, Expr factor, std::span<const double> small,
                              std::span<const double> large) const {
  const Expr a = Abs(x);
  const Expr square = a * a;
  const Expr near = MulAdd(Polynomial(square, small), square, Real(1)) * ExpOfNonPositive(-a);
  const Expr far = Polynomial(Real(1) / a - Real(0.0625), large) / Sqrt(a);
  return Select(Less(a, Real(8)), factor ? near * factor : near, far);
}

Expr InlineMath::I0e(Expr x) const {
  return ScaledBessel(x, {}, Table(coefficients::kI0Small, coefficients::kI0SmallDouble),
                      Table(coefficients::kI0Large, coefficients::kI0LargeDouble));
}

Expr InlineMath::I1e(Expr x) const {
  const Expr size = ScaledBessel(x, Abs(x) * Real(0.5),
                                 Table(coefficients::kI1Small, coefficients::kI1SmallDouble),
                                 Table(coefficients::kI1Large, coefficients::kI1LargeDouble));
  // As in PyTorch and SciPy, -0.0 gives 0.0.
  return Select(Less(x, Real(0)), -size, size);
}

}  // namespace kiln
