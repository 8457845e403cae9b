// The heap runs out at each allocation of a link and of a call. With SOAK=1 that is every one; else
// every one of a call, and a sample of a link's.

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <optional>
#include <stdexcept>

#include "absl/strings/match.h"
#include "backends/compiler.h"
#include "backends/llvm/engine.h"
#include "backends/replay/replayer.h"
#include "gtest/gtest.h"
#include "ir/expr/status.h"
#include "ir/verify/read.h"
#include "runtime/gpu/device_module.h"
#include "runtime/gpu/gpu.h"
#include "runtime/stub/memory.h"
#include "tests/process/heap.h"
#include "tests/simulator/control.h"
#include "tests/simulator/use.h"

namespace kiln {
namespace {

// One thread makes the allocations come in one order.
[[maybe_unused]] const int kSettings =
    setenv("KILN_CACHE", "0", /*replace=*/1) + setenv("KILN_NUM_THREADS", "1", /*replace=*/1);

// It binds a stride, so calls of it are not inlined.
constexpr const char* kDouble = R"(kir 1
function "double" {
  symbol $s: index
  parameter @x: float32[4] strides [$s]
  @1: float32[4] = @x[i0] + @x[i0]
  return @1
})";

constexpr const char* kCaller = R"(kir 1
function "caller" {
  parameter @x: float32[4]
  call "double"(@x) -> (@1: float32[4])
  call "double"(@1) -> (@2: float32[4])
  call "double"(@2) -> (@3: float32[4])
  call "double"(@3) -> (@4: float32[4])
  return @4
})";

using Floats = std::array<float, 4>;

// The argument of "caller", and its call.
class Operand {
 public:
  explicit Operand(KilnDevice device) {
    kiln_context_init(&context_, device);
    const Floats elements = {1, 2, 3, 4};
    EXPECT_FALSE(runtime::Allocate(device, nullptr, sizeof(Floats), &data_));
    if (device.type == KILN_CPU) {
      std::memcpy(data_, elements.data(), sizeof(Floats));
    } else {
      EXPECT_FALSE(runtime::CopyToGpu(device, nullptr, data_, elements.data(), sizeof(Floats)));
    }
  }
  Operand(const Operand&) = delete;
  Operand& operator=(const Operand&) = delete;
  ~Operand() { runtime::Free(context_.device, nullptr, data_); }

  // Takes nothing from the heap itself. A wrong result is a KILN_CALLEE_ERROR.
  KilnStatus Call(KilnFunction caller, int64_t size = 4, Replayer* replayer = nullptr) {
    int64_t stride = 1;
    const KilnValue argument = {
        .kind = KILN_VALUE_TENSOR,
        .as = {.tensor = {data_, context_.device, 1, {KILN_FLOAT, 32, 1}, &size, &stride}}};
    KilnValue result = {};
    const auto body = [&](KilnContext* context, const KilnValue* arguments, KilnValue* results) {
      return caller(context, arguments, 1, results, 1);
    };
    const KilnStatus status = replayer != nullptr
                                  ? replayer->Call({body, &context_, {&argument, 1}, {&result, 1}})
                                  : body(&context_, &argument, &result);
    if (status != KILN_OK) return status;
    Floats elements = {};
    if (context_.device.type == KILN_CPU) {
      std::memcpy(elements.data(), result.as.tensor.data, sizeof(Floats));
    } else if (runtime::CopyFromGpu(context_.device, nullptr, elements.data(),
                                    result.as.tensor.data, sizeof(Floats))) {
      elements = {};
    }
    context_.free(&context_, &result);
    return elements == Floats{16, 32, 48, 64} ? KILN_OK : KILN_CALLEE_ERROR;
  }

 private:
  KilnContext context_ = {};
  void* data_ = nullptr;
};

// A link in steps, which goes on with the step that failed.
class Linking {
 public:
  Linking(const char* target, std::span<const Module> modules)
      : target_(target), modules_(modules) {}

  absl::Status Finish() {
    if (!compiler_) {
      KILN_ASSIGN_OR_RETURN(compiler_, Compiler::Create(target_));
    }
    for (; !modules_.empty(); modules_ = modules_.subspan(1)) {
      KILN_RETURN_IF_ERROR(compiler_->Add(modules_.front()));
    }
    if (!program_) {
      KILN_ASSIGN_OR_RETURN(program_, compiler_->Link());
    }
    return absl::OkStatus();
  }

  const Signature& signature() const { return program_->functions().back().signature; }
  KilnFunction caller() const { return program_->functions().back().address; }

 private:
  const char* target_;
  std::span<const Module> modules_;
  std::optional<Compiler> compiler_;
  std::optional<Program> program_;
};

class OutOfMemory : public testing::TestWithParam<const char*> {
 protected:
  static bool OnCpu() { return std::string_view(GetParam()) == "cpu"; }
  static KilnDevice Device() { return {OnCpu() ? KILN_CPU : KILN_CUDA, 0}; }

  Linking Start() const { return {GetParam(), modules_}; }

 private:
  simulator::UseSimulator simulator_;
  std::array<Module, 2> modules_ = {ReadModule(kDouble).value(), ReadModule(kCaller).value()};
};

TEST_P(OutOfMemory, ALinkFailsCleanlyAndCanBeFinishedLater) {
  ASSERT_EQ(Start().Finish(), absl::OkStatus());
  bool reached = true;
  absl::Status status;
  const auto leaks_at = [&](int64_t n) {
    const int64_t before = heap::LiveBytes();
    {
      Linking linking = Start();
      heap::RunOutAt(n);
      status = linking.Finish();
      reached = heap::Replenish();
      EXPECT_TRUE(status.ok() || (absl::IsResourceExhausted(status) &&
                                  !absl::StrContains(status.message(), "LLVM")))
          << status;
      EXPECT_EQ(linking.Finish(), absl::OkStatus());
      if (OnCpu()) EXPECT_EQ(Operand(Device()).Call(linking.caller()), KILN_OK);
    }
    return heap::LiveBytes() > before;
  };
  const int64_t stride = std::getenv("SOAK") != nullptr ? 1 : 47;
  int64_t refused = 0;
  int64_t finished = 0;  // on the reserve
  for (int64_t n = 1; reached; n += stride) {
    SCOPED_TRACE(n);
    // A table that grows does so now and then. A leak comes each time.
    ASSERT_FALSE(leaks_at(n) && leaks_at(n) && leaks_at(n) && leaks_at(n));
    ++(status.ok() ? finished : refused);
  }
  EXPECT_GT(refused, 0);
  EXPECT_GT(finished, 1);
  std::printf("%ld links were refused, and %ld finished\n", refused, finished);
}

// Each round has a new program, so that on a GPU the call also loads it.
TEST_P(OutOfMemory, ACallFailsCleanlyAndTheNextWorks) {
  Operand operand(Device());
  EXPECT_FALSE(runtime::Synchronize());
  const int64_t modules = kiln_simulator_live_modules();  // replay's own stays for good
  for (const int64_t size : {4L, 1L << 52}) {  // the refusal of the second has a long message
    const KilnStatus expected = size == 4 ? KILN_OK : KILN_MISMATCH;
    for (int64_t n = 1;; ++n) {
      Linking linking = Start();
      ASSERT_EQ(linking.Finish(), absl::OkStatus());
      const int64_t on_host = heap::LiveBytes();
      const int64_t on_device = kiln_simulator_live_allocations();
      heap::RunOutAt(n);
      const KilnStatus status = operand.Call(linking.caller(), size);
      if (!heap::Replenish()) {
        EXPECT_EQ(status, expected);
        EXPECT_GT(n, 1);
        break;
      }
      // On a GPU the host keeps what it has loaded, and so does the simulator.
      EXPECT_TRUE(!OnCpu() || heap::LiveBytes() == on_host) << n;
      EXPECT_EQ(kiln_simulator_live_allocations(), on_device) << n;
      EXPECT_TRUE(status == KILN_OUT_OF_MEMORY || status == expected) << n << kiln_last_error();
      EXPECT_EQ(operand.Call(linking.caller()), KILN_OK) << n << kiln_last_error();
    }
  }
  EXPECT_FALSE(runtime::Synchronize());
  EXPECT_EQ(kiln_simulator_live_modules(), modules);
}

// The first call runs the ordinary way, and the second records and replays.
TEST(OutOfMemoryInReplay, LeavesNoCaptureUnderwayAndNothingOnTheDevice) {
  const simulator::UseSimulator simulator;
  const std::array modules = {ReadModule(kDouble).value(), ReadModule(kCaller).value()};
  Linking linking("cuda:sm_90", modules);
  ASSERT_EQ(linking.Finish(), absl::OkStatus());
  Operand operand({KILN_CUDA, 0});
  const int64_t on_device = kiln_simulator_live_allocations();
  bool reached = true;
  // Round 0 has no failure, and compiles the kernel that copies.
  for (int64_t n = 0; reached; ++n) {
    SCOPED_TRACE(n);
    {
      Replayer replayer(linking.signature());
      const auto call = [&] { return operand.Call(linking.caller(), 4, &replayer); };
      const int64_t replays = GetReplayStats().replays;
      heap::RunOutAt(n);
      KilnStatus status = KILN_OK;
      try {
        for (int i = 0; i < 2 && status == KILN_OK; ++i) status = call();
      } catch (const std::bad_alloc&) {
        status = KILN_OUT_OF_MEMORY;
      }
      reached = heap::Replenish() || n == 0;
      EXPECT_TRUE(status == KILN_OK || status == KILN_OUT_OF_MEMORY) << kiln_last_error();
      for (int i = 0; i < 3; ++i) EXPECT_EQ(call(), KILN_OK) << kiln_last_error();
      EXPECT_GT(GetReplayStats().replays, replays);
    }
    ASSERT_EQ(runtime::Synchronize().message, "");
    ASSERT_EQ(kiln_simulator_live_allocations(), on_device);
  }
}

TEST(AnExceptionOfTheHosts, IsAnErrorOfTheCall) {
  Compiler compiler = Compiler::Create("cpu").value();
  const KilnFunction fail = [](KilnContext*, const KilnValue*, int32_t, KilnValue*,
                               int32_t) -> KilnStatus { throw std::runtime_error("no luck"); };
  ASSERT_EQ(compiler.Add(ReadModule(kCaller).value()), absl::OkStatus());
  ASSERT_EQ(compiler.Register("double", fail), absl::OkStatus());
  const Program program = compiler.Link().value();
  EXPECT_EQ(Operand({KILN_CPU, 0}).Call(program.functions()[0].address), KILN_CALLEE_ERROR);
  EXPECT_STREQ(kiln_last_error(), "no luck");
}

// The second allocation is the reserve, so here LLVM has none, as when a step outgrows it.
TEST(OutOfMemoryInOrc, LeavesEarlierProgramsAndLaterLinksWorking) {
  const std::array modules = {ReadModule(kDouble).value(), ReadModule(kCaller).value()};
  Linking earlier("cpu", modules);
  ASSERT_EQ(earlier.Finish(), absl::OkStatus());
  const std::vector<std::string> names = {"slot"};
  const std::vector<AbsoluteSymbol> symbols = {{"slot", &earlier}};
  int failures = 0;
  for (int64_t spare = 0; spare < 4096; spare += 16) {
    ASSERT_TRUE(LinkedCode::Link({}, symbols, names).ok());
    heap::RunOutAt(2, spare);
    const absl::Status status = LinkedCode::Link({}, symbols, names).status();
    heap::Replenish();
    failures += status.message() == "out of memory inside LLVM" ? 1 : 0;
  }
  EXPECT_GT(failures, 0);
  EXPECT_EQ(Operand({KILN_CPU, 0}).Call(earlier.caller()), KILN_OK);
}

INSTANTIATE_TEST_SUITE_P(, OutOfMemory, testing::Values("cpu", "cuda:sm_90"));

}  // namespace
}  // namespace kiln
