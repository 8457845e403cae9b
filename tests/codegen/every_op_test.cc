// Every operation of the table, on every type that it takes, compiles for every target.

#include <gmock/gmock.h>

#include <cstdlib>
#include <set>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "backends/rtc/rtc.h"
#include "codegen/support/libm.h"
#include "tests/codegen/harness.h"

namespace kiln {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

constexpr int kTensorTypes = kElementTypeCount;

TestKernel EveryOperation(DType type, int lanes) {
  TestKernel kernel;
  const Expr offset = kernel.block * lanes + kernel.pool->Lane(lanes);
  std::vector<Expr> operands;
  for (int i = 0; i < 5; ++i)
    operands.push_back(kernel.LoadAt(kernel.AddBuffer(type, false), offset));
  auto store = [&](Expr value) {
    kernel.body.push_back(kernel.StoreAt(kernel.AddBuffer(value->dtype, true), offset, value));
  };
  for (Op op = Op::kAdd; AllowedInStages(op); op = static_cast<Op>(static_cast<int>(op) + 1)) {
    const std::span<const Expr> used(operands.data(), Info(op).arity);
    if (ResultType(op, used)) store(Apply(op, used));
  }
  for (int to = 0; to < kTensorTypes; ++to) store(Cast(static_cast<DType>(to), operands[0]));
  store(Select(Cast(DType::kBool, operands[1]), operands[2], operands[0]));
  return kernel;
}

class EveryOp : public testing::TestWithParam<int> {
 protected:
  static DType type() { return static_cast<DType>(GetParam()); }
};

TEST_P(EveryOp, CpuCodeCallsOnlyWhatTheEngineOffers) {
  std::set<std::string> offered;
  for (const LibmFunction& function : LibmFunctions()) offered.emplace(function.name);
  for (const int level : {2, 3, 4}) {
    const std::string code = CpuAssembly(EveryOperation(type(), 1 << level), X86Level(level));
    for (absl::string_view word : absl::StrSplit(code, absl::ByAnyChar(" \t\n*"))) {
      if (absl::ConsumeSuffix(&word, "@PLT") || absl::ConsumeSuffix(&word, "@GOTPCREL(%rip)")) {
        EXPECT_THAT(offered, testing::Contains(std::string(word))) << "x86-64-v" << level;
      }
    }
  }
}

class RealNvrtc : public testing::Test {
 protected:
  void SetUp() override {
    const absl::StatusOr<Rtc> rtc = Rtc::Open(DeviceKind::kCuda);
    if (!rtc.ok() && std::getenv("CI") == nullptr) GTEST_SKIP() << rtc.status();
    ASSERT_EQ(rtc.status(), absl::OkStatus());
  }

  static DeviceBinary Compile(const LoopFunction& kernel, int generation) {
    const absl::StatusOr<DeviceBinary> binary =
        Rtc::Open(DeviceKind::kCuda)
            ->Compile(GpuSource(kernel, Cuda(generation)), Cuda(generation));
    EXPECT_EQ(binary.status(), absl::OkStatus());
    return binary.value_or(DeviceBinary());
  }
};

TEST_F(RealNvrtc, CompilesEveryOperationWithoutSpills) {
  for (int number = 0; number < kTensorTypes; ++number) {
    const auto type = static_cast<DType>(number);
    // Two lanes reach every form of code, and more would only take longer.
    EXPECT_THAT(Compile(EveryOperation(type, 2), 90).log,
                AllOf(HasSubstr(" 0 bytes spill stores"), Not(HasSubstr("warning"))))
        << Name(type);
  }
}

TEST_F(RealNvrtc, MovesSixteenBytesOfEveryTypeWithNoLocalMemory) {
  TestKernel kernel;
  for (int number = 0; number < kTensorTypes; ++number) {
    const auto type = static_cast<DType>(number);
    const Expr offset = kernel.block * 16 + kernel.pool->Lane(16 / ByteSize(type));
    const Expr x = kernel.LoadAt(kernel.AddBuffer(type, false), offset);
    Expr value = SwapLanes(x, 1);
    if (!IsFloat8(type)) value = Max(value, type == DType::kBool ? x : x * x);
    kernel.body.push_back(kernel.StoreAt(kernel.AddBuffer(type, true), offset, value));
  }
  // Each generation takes another path through the prelude.
  for (const int generation : {75, 80, 90}) {
    const DeviceBinary binary = Compile(kernel, generation);
    EXPECT_THAT(binary.log, HasSubstr(" 0 bytes stack frame"));
    EXPECT_EQ(Count(binary.assembly, "ld.global.nc.v4.u32"), kTensorTypes);
    EXPECT_EQ(Count(binary.assembly, "st.global.v4.u32"), kTensorTypes);
    EXPECT_EQ(Count(binary.assembly, ".global."), 2 * kTensorTypes);
  }
}

INSTANTIATE_TEST_SUITE_P(Types, EveryOp, testing::Range(0, kTensorTypes));

}  // namespace
}  // namespace kiln
