#include "passes/legalize/legalize.h"

#include <cmath>
#include <span>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "ir/expr/build.h"
#include "ir/expr/status.h"
#include "ir/expr/traverse.h"
#include "passes/legalize/arithmetic.h"
#include "passes/legalize/half.h"
#include "passes/legalize/math.h"
#include "passes/legalize/philox.h"
#include "passes/legalize/small_integers.h"

namespace kiln {
namespace {

// Whether the result is a value of the operands' type, even when computed in a wider one.
bool NeverRounds(Op op) {
  return op == Op::kMin || op == Op::kMax || op == Op::kNeg || op == Op::kAbs ||
         op == Op::kCopySign || op == Op::kFloor || op == Op::kCeil || op == Op::kTrunc ||
         op == Op::kRound;
}

// Whether an exact result must be correctly rounded, unlike that of a math function.
bool IsArithmetic(Op op) { return op <= Op::kSqrt && op != Op::kPow; }

// A quotient of two bfloat16s is at least 2^-17 of itself away from a tie, unless it is a subnormal
// tie, where float32 too has fewer digits. So one that is within 2 ulp rounds to the same.
bool RoundsFromApproximation(Op op, DType type) {
  return op == Op::kDiv && type == DType::kBFloat16;
}

bool IsAlwaysExpanded(Op op) {
  return op == Op::kFloorDiv || op == Op::kMod || op == Op::kNextAfter || op == Op::kReciprocal ||
         op == Op::kPhilox || op == Op::kSigmoid || op == Op::kNormalCdf ||
         (IsSpecialFunction(op) && op != Op::kErfc);
}

class Legalizer {
 public:
  explicit Legalizer(const Target& target) : target_(target), halves_(target) {}

  Expr Run(Expr root) {
    return Rewrite(root, done_, [this](Expr node, std::span<const Expr> operands) {
      return Replacement(node, operands);
    });
  }

 private:
  Expr Replacement(Expr node, std::span<const Expr> operands) {
    if (const Expr whole = target_.is_gpu() ? Expr() : small_integers_.Visit(node, operands)) {
      if (!IsHalf(node->dtype)) return Cast(node->dtype, whole);
      return halves_.Narrow(node->dtype, Cast(DType::kFloat32, whole));
    }
    if (node->op == Op::kCast) {
      const Expr paired = IsHalf(node->dtype) ? WithoutWidening(node->dtype, node[0]) : Expr();
      return paired ? paired : LowerCast(node->dtype, operands[0]);
    }
    if (node->op == Op::kSelect && IsHalf(node->dtype)) {
      return halves_.Choose(operands[0], operands[1], operands[2]);
    }
    if (Info(node->op).typing == OpTyping::kSpecial) return {};
    const DType type = operands[0]->dtype;
    if (type == DType::kIndex) return {};
    if (IsHalf(type)) return LowerHalf(node->op, operands);
    if (IsFloat(type)) return LowerFloat(node->op, operands, node->accuracy);
    if (node->op == Op::kPhilox) return LowerPhilox(operands);
    return LowerInteger(node->op, operands);
  }

  // Widening a byte ends in a subtraction, which can take in a zero point.
  static Expr InHalves(Op op, std::span<const Expr> operands) {
    const Expr bytes = operands[0];
    if (op == Op::kSub && bytes->op == Op::kWidenBytes &&
        bytes->payload < (bytes->dtype == DType::kFloat16 ? 9 : 8)) {
      const double zero = FloatOf(operands[1]).value_or(0);
      if (zero >= 1 && zero <= INT8_MAX && zero == std::trunc(zero)) {
        return bytes->pool->Intern(Op::kWidenBytes, bytes->dtype, bytes->operands,
                                   bytes->payload + (static_cast<int64_t>(zero) << 8));
      }
    }
    return Apply(op, operands);
  }

  // The float32 operation `wide` in the half `type`, if its operands are values of that type.
  Expr WithoutWidening(DType type, Expr wide) const {
    if (wide->dtype != DType::kFloat32 || !halves_.HasInstruction(wide->op, type)) return {};
    absl::InlinedVector<Expr, 2> narrow;
    for (Expr operand : wide->operands) {
      if (operand->op == Op::kCast && operand[0]->dtype == type) {
        narrow.push_back(done_.at(operand[0]));
      } else if (FloatOf(operand) && FloatOf(Cast(type, operand)) == FloatOf(operand)) {
        narrow.push_back(Cast(type, operand));
      } else {
        return {};
      }
    }
    return InHalves(wide->op, narrow);
  }

  Expr LowerCast(DType type, Expr value) {
    if (IsFloat8(value->dtype)) {
      if (IsHalf(type)) return halves_.FromFloat8(type, value);
      value = halves_.FromFloat8(DType::kFloat32, value);
    }
    if (IsHalf(value->dtype)) value = halves_.Widen(value);
    if (IsShortFloat(type)) return halves_.Round(type, value);
    if (IsFloat(value->dtype) && IsInteger(type)) return FloatToInteger(type, value);
    return Cast(type, value);
  }

  // float32 has over twice the digits of either half type, so rounding twice is as good as once.
  Expr LowerHalf(Op op, std::span<const Expr> operands) {
    const DType type = operands[0]->dtype;
    if (halves_.HasInstruction(op, type)) return InHalves(op, operands);
    absl::InlinedVector<Expr, 3> wide;
    for (Expr operand : operands) wide.push_back(halves_.Widen(operand));
    if (op == Op::kNextAfter) return NextAfter(operands, wide);
    const bool exact = IsArithmetic(op) && !RoundsFromApproximation(op, type);
    const Expr result = LowerFloat(op, wide, exact ? Accuracy::kExact : Accuracy::kCoarse);
    if (result->dtype == DType::kBool) return result;
    return NeverRounds(op) ? halves_.Narrow(type, result) : halves_.Round(type, result);
  }

  Expr LowerFloat(Op op, std::span<const Expr> operands, Accuracy accuracy) const {
    switch (op) {
      case Op::kFloorDiv:
        return FloatFloorDiv(operands[0], operands[1]);
      case Op::kMod:
        return FloatMod(operands[0], operands[1]);
      case Op::kNextAfter:
        return NextAfter(operands, operands);
      case Op::kFastLog:
        return LowerIntrinsic(op, Op::kLog, operands);
      case Op::kFastSin:
        return LowerIntrinsic(op, Op::kSin, operands);
      case Op::kFastCos:
        return LowerIntrinsic(op, Op::kCos, operands);
      default:
        return LowerMath(op, operands, accuracy, target_);
    }
  }

  // Only CUDA has it, and only for float32.
  Expr LowerIntrinsic(Op op, Op plain, std::span<const Expr> operands) const {
    const bool exists = target_.kind == DeviceKind::kCuda && operands[0]->dtype == DType::kFloat32;
    return exists ? Apply(op, operands) : LowerMath(plain, operands, Accuracy::kExact, target_);
  }

  const Target& target_;
  Halves halves_;
  SmallIntegers small_integers_;
  ExprMap done_;
};

}  // namespace

void Legalize(LoopFunction& function, const Target& target) {
  Legalizer legalizer(target);
  ForEachExpr(function.body, [&](Expr& expr) { expr = legalizer.Run(expr); });
}

Expr LegalizeForHost(Expr expr) {
  const Target any_cpu{.has_fma = false};
  const Expr legal = Legalizer(any_cpu).Run(expr);
  // A stub computes a value once, so it can always call the C library and needs no rare path.
  ExprMap done;
  return Rewrite(legal, done, [](Expr node, std::span<const Expr> operands) {
    if (node->op != Op::kFallback) return Expr();
    const Expr exact =
        node->pool->Intern(static_cast<Op>(node->payload), node->dtype, {&operands[1], 1});
    return Select(operands[0], exact, operands[2]);
  });
}

absl::Status VerifyLegal(const LoopFunction& function) {
  std::vector<Expr> roots;
  ForEachExpr(function.body, [&](Expr root) { roots.push_back(root); });
  for (Expr node : PostOrder(roots)) {
    if (node->dtype == DType::kIndex || !IsAlwaysExpanded(node->op)) continue;
    return ValueError(std::string(Info(node->op).name), " is left in ", function.name);
  }
  return absl::OkStatus();
}

}  // namespace kiln
