#include "ir/expr/build.h"

#include <cmath>
#include <random>

#include "gtest/gtest.h"
#include "ir/expr/facts.h"
#include "ir/expr/shape.h"
#include "ir/expr/traverse.h"
#include "ir/lowered/loop.h"

namespace kiln {
namespace {

class BuildTest : public testing::Test {
 protected:
  Expr Size() { return pool_.NewSymbol(DType::kIndex, {}, Facts::Size()); }
  Expr Counter() { return pool_.NewVariable(DType::kIndex, 1, Facts::Size()); }
  Expr C(int64_t value) { return pool_.Index(value); }

  ExprPool pool_;
};

TEST_F(BuildTest, EqualPolynomialsAreOneNode) {
  const Expr n = Size();
  const Expr i = Axis(0, n);
  const Expr j = Axis(1, C(7));
  EXPECT_EQ(((i + 1) * n) + j - n, j + (n * i));
  EXPECT_EQ(i - i, C(0));
}

TEST_F(BuildTest, ReshapeAndItsInverseCancel) {
  for (const bool symbolic : {false, true}) {
    const Indices shape =
        symbolic ? Indices{Size(), Size(), Size(), Size()} : Indices{C(3), C(5), C(7), C(2)};
    const Indices strides = RowMajorStrides(pool_, shape);
    const Expr flat = Axis(0, Product(pool_, shape));
    EXPECT_EQ(Offset(pool_, Unflatten(flat, shape), strides), flat);
    EXPECT_EQ(Unflatten(Offset(pool_, AxesOf(shape), strides), shape), AxesOf(shape));
  }
}

TEST_F(BuildTest, LanesOfAnAlignedVectorShareDivisionsAndMasks) {
  const Expr k = Counter();
  const Expr position = (k * 8) + pool_.Lane(8);
  EXPECT_EQ(FloorDiv(position, 4096), FloorDiv(k, 512));
  EXPECT_EQ(ContiguousBase(Mod(position, 4096)), Mod(k, 512) * 8);
  EXPECT_EQ(Less(position, 64), Less(k, 8));
  EXPECT_EQ(LessEqual(64, position)->lanes, 1);
  EXPECT_EQ(Less(position, 63)->lanes, 8);
  const Expr n = Size();
  EXPECT_EQ(FloorDiv(position, n * 8), FloorDiv(k, n));
}

TEST_F(BuildTest, ProvesSymbolicBounds) {
  const Expr n = Size();
  const Expr half = FloorDiv(n, 2);
  EXPECT_TRUE(IsTrue(Less(Axis(0, half) + half, n)));
  EXPECT_TRUE(IsTrue(LessEqual(0, n - 1 - Axis(0, n))));
  EXPECT_TRUE(IsTrue(Less(Axis(0, Min(n, 5)), n)));
  EXPECT_FALSE(IntegerOf(Less(Axis(0, n) + 1, n)));
}

TEST_F(BuildTest, AClampKeepsItsLimitInTheFacts) {
  const Expr n = Size();
  const Expr last_five = n - Max(n - 5, 0);
  EXPECT_EQ(Min(last_five, 1024)->facts.max, 1024);
}

TEST_F(BuildTest, ArithmeticOnAnArangeNeedsNoCheck) {
  const Expr i = Axis(0, C(10));
  const Expr position = (Cast(DType::kInt64, i) * 2) + 1;
  EXPECT_EQ(CheckIndex(pool_.Bool(true), position, C(20)), (i * 2) + 1);
  EXPECT_EQ(CheckIndex(pool_.Bool(true), position, C(19))->op, Op::kCheckIndex);
}

TEST_F(BuildTest, KeepsFloatsAsWritten) {
  const Expr x = pool_.NewVariable(DType::kFloat32);
  EXPECT_EQ((x * ConstantLike(x, 0))->op, Op::kMul);
  EXPECT_EQ((x - x)->op, Op::kSub);
  EXPECT_NE(Cast(DType::kFloat32, Cast(DType::kBFloat16, x)), x);
  EXPECT_EQ(Cast(DType::kFloat32, Cast(DType::kFloat64, x)), x);
}

TEST_F(BuildTest, RoundsConstantsToTheirType) {
  EXPECT_EQ(FloatOf(pool_.Float(DType::kFloat16, 2049)), 2048);
  EXPECT_EQ(FloatOf(pool_.Float(DType::kFloat16, 2051)), 2052);
  EXPECT_EQ(FloatOf(pool_.Float(DType::kFloat16, 65520)), INFINITY);
  EXPECT_EQ(FloatOf(pool_.Float(DType::kBFloat16, 259)), 260);
  const int64_t just_above_a_tie = (int64_t{1} << 60) + (int64_t{1} << 36) + 1;
  EXPECT_EQ(FloatOf(pool_.Integer(DType::kFloat32, just_above_a_tie)), 0x1p60 + 0x1p37);
  EXPECT_EQ(ShortFloatBits(DType::kFloat16, 0x1p-24), 1);
  EXPECT_EQ(ShortFloatBits(DType::kFloat16, -2), 0xc000);
  EXPECT_EQ(ShortFloatBits(DType::kBFloat16, 1), 0x3f80);
  EXPECT_EQ(ShortFloatBits(DType::kFloat8E4M3FN, RoundTo(DType::kFloat8E4M3FN, -464)), 0xfe);
  EXPECT_EQ(ShortFloatBits(DType::kFloat8E4M3FN, RoundTo(DType::kFloat8E4M3FN, 465)), 0x7f);
  EXPECT_EQ(ShortFloatBits(DType::kFloat8E5M2, RoundTo(DType::kFloat8E5M2, 61440)), 0x7c);
}

TEST_F(BuildTest, LongChainsDoNotRecurse) {
  const Expr x = pool_.NewVariable(DType::kFloat32);
  Expr chain = x;
  for (int i = 0; i < 200000; ++i) chain = chain + chain;
  ExprPool other;
  ExprMap imported;
  EXPECT_EQ(PostOrder(Import(other, chain, imported)).size(), 200001);
}

// Builds random index expressions beside their values at one random point.
class RandomIndices {
 public:
  struct Sample {
    Expr expr;
    int64_t value;
  };

  explicit RandomIndices(unsigned seed) : random_(seed) {
    for (const int64_t value : {1, 2, 3, 4, 8, 12, 16})
      sizes_.push_back({pool_.Index(value), value});
    for (int s = 0; s < 3; ++s) {
      sizes_.push_back(Leaf(pool_.NewSymbol(DType::kIndex, {}, Facts::Size()), 1 + Below(6)));
    }
    for (int s = 0; s < 4; ++s) {
      const Sample a = Any(sizes_);
      const Sample b = Any(sizes_);
      sizes_.push_back(Below(2) == 0 ? Sample{a.expr * b.expr, a.value * b.value}
                                     : Sample{a.expr + b.expr, a.value + b.value});
    }
    for (int position = 0; position < 4; ++position) {
      const Sample extent = Any(sizes_);
      samples_.push_back(Leaf(Axis(position, extent.expr), Below(extent.value)));
    }
    samples_.push_back(Leaf(pool_.Lane(4), Below(4)));
  }

  Sample Next() {
    const Sample a = Any(samples_);
    const Sample b = Below(3) == 0 ? Any(sizes_) : Any(samples_);
    const Sample size = Any(sizes_);
    const Sample next = Combined(a, b, size);
    if (std::abs(next.value) < 100000) samples_.push_back(next);
    return next;
  }

  // With plain arithmetic, apart from the simplifier.
  int64_t Evaluate(Expr root) {
    for (Expr node : PostOrder(root)) {
      if (values_.contains(node)) continue;
      std::vector<int64_t> in;
      for (Expr operand : node->operands) in.push_back(values_.at(operand));
      values_[node] = node->op == Op::kConstant ? node->payload : Applied(node->op, in);
    }
    return values_.at(root);
  }

 private:
  Sample Combined(const Sample& a, const Sample& b, const Sample& size) {
    switch (Below(10)) {
      case 0:
        return {a.expr - b.expr, a.value - b.value};
      case 1:
      case 2:
        return {(a.expr * size.expr) + b.expr, (a.value * size.value) + b.value};
      case 3:
      case 4:
        return {FloorDiv(a.expr, size.expr), FloorQuotient(a.value, size.value)};
      case 5:
      case 6:
        return {Mod(a.expr, size.expr), FloorRemainder(a.value, size.value)};
      case 7:
        return {Min(a.expr, b.expr) + Max(a.expr, size.expr),
                std::min(a.value, b.value) + std::max(a.value, size.value)};
      case 8:
        return {Select(Less(a.expr, b.expr), a.expr, size.expr),
                a.value < b.value ? a.value : size.value};
      default:
        return {Select(Equal(a.expr, b.expr), size.expr, a.expr * b.expr),
                a.value == b.value ? size.value : a.value * b.value};
    }
  }

  static int64_t Applied(Op op, const std::vector<int64_t>& in) {
    switch (op) {
      case Op::kAdd:
        return in[0] + in[1];
      case Op::kMul:
        return in[0] * in[1];
      case Op::kFloorDiv:
        return FloorQuotient(in[0], in[1]);
      case Op::kMod:
        return FloorRemainder(in[0], in[1]);
      case Op::kMin:
        return std::min(in[0], in[1]);
      case Op::kMax:
        return std::max(in[0], in[1]);
      case Op::kLess:
        return in[0] < in[1] ? 1 : 0;
      case Op::kEqual:
        return in[0] == in[1] ? 1 : 0;
      case Op::kSelect:
        return in[0] != 0 ? in[1] : in[2];
      default:
        ADD_FAILURE() << "not in the normal form: " << Info(op).name;
        return 0;
    }
  }

  int64_t Below(int64_t bound) { return static_cast<int64_t>(random_() % bound); }
  Sample Any(const std::vector<Sample>& from) { return from[random_() % from.size()]; }
  Sample Leaf(Expr expr, int64_t value) {
    values_[expr] = value;
    return {expr, value};
  }

  std::mt19937 random_;
  ExprPool pool_;
  std::vector<Sample> sizes_;
  std::vector<Sample> samples_;
  absl::flat_hash_map<Expr, int64_t> values_;
};

TEST(IndexAlgebraTest, SimplifyingKeepsValuesAndFactsHold) {
  for (unsigned seed = 0; seed < 4000; ++seed) {
    RandomIndices indices(seed);
    for (int step = 0; step < 30; ++step) {
      const auto [expr, value] = indices.Next();
      ASSERT_EQ(indices.Evaluate(expr), value) << "seed " << seed << " step " << step;
      const Facts& facts = expr->facts;
      ASSERT_TRUE(facts.min <= value && value <= facts.max) << "seed " << seed << " step " << step;
      ASSERT_EQ(facts.divisor == 0 ? value : value % facts.divisor, 0) << "seed " << seed;
    }
  }
}

}  // namespace
}  // namespace kiln
