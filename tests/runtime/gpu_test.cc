// The GPU runtime, on the simulator.

#include <gmock/gmock.h>

#include <thread>

#include "tests/simulator/kernels.h"

extern "C" {
int cuCtxGetCurrent(void** context);
int cuCtxSetCurrent(void* context);
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuStreamBeginCapture_v2(void* stream, int mode);
int cuStreamEndCapture(void* stream, void** graph);
int cuGraphLaunch(void* graph, void* stream);
int cuGraphDestroy(void* graph);
}

namespace kiln::runtime {
namespace {

using simulator::ContextOn;
using simulator::Kernel;
using simulator::kGpu;
using simulator::kOldGpu;
using simulator::kWideGpu;
using simulator::Words;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kNothing = "KILN_KERNEL(k, 1024, 1) {}";
constexpr const char* kStore = R"(
  KILN_KERNEL(k, 32, 1, unsigned* out, unsigned x) { kiln_store4(out + kiln_thread(), true, x); })";
constexpr const char* kFault = R"(
  KILN_KERNEL(k, 32, 1, long long* fault) { fault[1] = -9; fault[2] = 4; fault[0] = 1; })";

std::string Number(void* stream) { return std::to_string(reinterpret_cast<uintptr_t>(stream)); }

class GpuRuntime : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(CreateStream(kGpu, &stream_).message, "");
    ASSERT_EQ(Synchronize().message, "");
    kiln_simulator_take_launches();
  }

  KilnContext OnStream() const {
    KilnContext context = context_;
    context.stream = stream_;
    return context;
  }

  void LeaveFault(Kernel& kernel) {
    KilnFault* record = nullptr;
    ASSERT_EQ(kiln_gpu_fault_record(&context_, kernel.slot(), &record), KILN_OK);
    ASSERT_EQ(kernel.Launch(context_, 1, 1, {reinterpret_cast<uint64_t>(record)}), "");
  }

  KilnContext context_ = ContextOn(kGpu);
  void* stream_ = nullptr;
};

TEST_F(GpuRuntime, DescribesDevices) {
  int count = 0;
  ASSERT_FALSE(GpuCount(KILN_CUDA, &count));
  EXPECT_EQ(count, 3);
  GpuProperties properties;
  ASSERT_FALSE(GetGpuProperties(kWideGpu, &properties));
  EXPECT_EQ(properties.arch, "sm_90");
  EXPECT_EQ(properties.warp_lanes, 64);
  EXPECT_THAT(GetGpuProperties({KILN_CUDA, 3}, &properties).message, HasSubstr("no device cuda:3"));
  EXPECT_THAT(GetGpuProperties({KILN_CUDA, -1}, &properties).message, HasSubstr("cuda:-1"));
  EXPECT_THAT(GpuCount(99, &count).message, HasSubstr("type 99"));
}

TEST_F(GpuRuntime, CopiesWithAndWithoutMemoryPools) {
  for (const KilnDevice device : {kGpu, kOldGpu}) {
    const Words first(ContextOn(device), 2);
    const uint32_t words[] = {3, 4};
    EXPECT_FALSE(CopyToGpu(device, nullptr, first.data(), words, 8));
    EXPECT_THAT(first.Read(), ElementsAre(3, 4));
    const Words empty(ContextOn(device), 0);
    void* data = nullptr;
    EXPECT_EQ(GpuAllocate(device, nullptr, size_t{1} << 50, &data).status, KILN_OUT_OF_MEMORY);
  }
  EXPECT_EQ(kiln_simulator_live_allocations(), 0);
}

TEST_F(GpuRuntime, OrdersStreams) {
  EXPECT_FALSE(OrderStreams(kGpu, stream_, nullptr));
  EXPECT_FALSE(OrderStreams(kGpu, stream_, stream_));
  EXPECT_EQ(kiln_simulator_take_waits(), Number(stream_) + " 0\n");
}

TEST_F(GpuRuntime, LoadsOnEachDeviceAtItsFirstLaunch) {
  Kernel kernel(kNothing);
  EXPECT_EQ(kernel.Launch(context_, 0, 32), "");
  EXPECT_EQ(kiln_simulator_live_modules(), 0);
  EXPECT_EQ(kernel.Launch(OnStream(), 2, 32), "");
  EXPECT_EQ(kernel.Launch(ContextOn(kWideGpu), 1, 64), "");
  EXPECT_EQ(kiln_simulator_live_modules(), 2);
  EXPECT_EQ(kiln_simulator_take_launches(), "k 2 32 0 " + Number(stream_) + "\nk 1 64 1 0\n");

  const int64_t calls = kiln_simulator_driver_calls();
  EXPECT_EQ(kernel.Launch(context_, 1, 32), "");
  EXPECT_EQ(kiln_simulator_driver_calls() - calls, 2);  // the current context, and the launch
}

TEST_F(GpuRuntime, RacingFirstLaunchesLoadOnce) {
  Kernel kernel(kNothing);
  {
    std::vector<std::jthread> threads(8);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] { EXPECT_EQ(kernel.Launch(context_, 1, 32), ""); });
    }
  }
  EXPECT_EQ(kiln_simulator_live_modules(), 1);
}

TEST_F(GpuRuntime, LeavesTheCallersContextCurrent) {
  Kernel kernel(kNothing);
  void* other = nullptr;
  cuDevicePrimaryCtxRetain(&other, kOldGpu.id);
  for (void* own : {other, static_cast<void*>(nullptr)}) {
    cuCtxSetCurrent(own);
    EXPECT_EQ(kernel.Launch(context_, 1, 32), "");
    void* after = nullptr;
    cuCtxGetCurrent(&after);
    EXPECT_EQ(after, own);
    int32_t id = -1;
    EXPECT_FALSE(CurrentGpu(KILN_CUDA, &id));
    EXPECT_EQ(id, own == other ? kOldGpu.id : 0);
  }
}

TEST_F(GpuRuntime, RefusesWhatTheDeviceCannotRun) {
  Kernel kernel(kNothing);
  EXPECT_THAT(kernel.Launch(context_, int64_t{1} << 32, 32), HasSubstr("4294967296 blocks"));
  EXPECT_THAT(kernel.Launch(context_, -1, 32), HasSubstr("-1 blocks"));
  EXPECT_THAT(kernel.Launch(context_, 1, 1025), HasSubstr("1025 threads"));
  EXPECT_THAT(kernel.Launch(context_, 1, 32, std::vector<uint64_t>(4096)),
              HasSubstr("4096 arguments"));
  EXPECT_THAT(kernel.Launch(ContextOn({KILN_CPU, 0}), 1, 32), HasSubstr("cannot run on"));
  EXPECT_THAT(
      kernel.Launch(ContextOn(kOldGpu), 1, 32),
      AllOf(HasSubstr("compiled for sm_90, does not fit cuda:2"), HasSubstr("\"cuda:sm_80\"")));
  EXPECT_THAT(Kernel(kNothing, "absent").Launch(context_, 1, 32), HasSubstr("kernel absent"));
  EXPECT_EQ(kernel.Launch(context_, 1, 32), "");
}

TEST_F(GpuRuntime, PassesAsManyArgumentsAsEveryCompilerAllows) {
  const Words out(context_, 1);
  std::string parameters = "unsigned* out";
  std::vector<uint64_t> arguments = {out.address()};
  for (int i = 1; i < 512; ++i) {
    parameters += ", int a" + std::to_string(i);
    arguments.push_back(i);
  }
  Kernel kernel("KILN_KERNEL(k, 32, 1, " + parameters + ") { kiln_store4(out, true, a511 - a2); }");
  EXPECT_EQ(kernel.Launch(context_, 1, 1, arguments), "");
  EXPECT_THAT(out.Read(), ElementsAre(509));
  arguments.push_back(0);
  EXPECT_THAT(kernel.Launch(context_, 1, 1, arguments), HasSubstr("513 arguments"));
}

TEST_F(GpuRuntime, AFaultIsReportedOnceToItsOwnModule) {
  Kernel kernel(kFault);
  Kernel other(kFault);
  EXPECT_EQ(kiln_gpu_check_fault(&context_, kernel.slot()), KILN_OK);
  KilnFault* record = nullptr;
  ASSERT_EQ(kiln_gpu_fault_record(&context_, other.slot(), &record), KILN_OK);
  LeaveFault(kernel);
  EXPECT_EQ(kiln_gpu_check_fault(&context_, other.slot()), KILN_OK);
  EXPECT_EQ(kiln_gpu_check_fault(&context_, kernel.slot()), KILN_INDEX_ERROR);
  EXPECT_THAT(kiln_last_error(), HasSubstr("index -9 is out of range for an axis of size 4"));
  EXPECT_EQ(kiln_gpu_check_fault(&context_, kernel.slot()), KILN_OK);
}

TEST_F(GpuRuntime, AFaultTrapsUnlessTheHostDefersIt) {
  Kernel kernel(kFault);
  KilnFault* record = nullptr;
  ASSERT_EQ(kiln_gpu_fault_record(&context_, kernel.slot(), &record), KILN_OK);
  EXPECT_EQ(record->traps, 1);
  EXPECT_EQ(context_.flags, 0);
  context_.flags = KILN_DEFER_FAULTS;
  ASSERT_EQ(kiln_gpu_fault_record(&context_, kernel.slot(), &record), KILN_OK);
  EXPECT_EQ(record->traps, 0);
  EXPECT_EQ(context_.flags, KILN_DEFER_FAULTS | KILN_MAY_FAULT);
}

TEST_F(GpuRuntime, SynchronizeReportsTheFaultOfADroppedModule) {
  {
    Kernel kernel(kFault);
    LeaveFault(kernel);
  }
  EXPECT_EQ(Synchronize().status, KILN_INDEX_ERROR);
  EXPECT_FALSE(Synchronize());
}

TEST_F(GpuRuntime, DroppedModulesDoNotPileUp) {
  for (int i = 0; i < 100; ++i) {
    ASSERT_EQ(Kernel(kNothing).Launch(context_, 1, 32), "");
    ASSERT_LE(kiln_simulator_live_modules(), 32);
  }
  EXPECT_EQ(Synchronize().message, "");
  EXPECT_EQ(kiln_simulator_live_modules(), 0);
}

TEST_F(GpuRuntime, ACapturedGraphKeepsItsModules) {
  const Words out(context_, 1);
  for (int i = 0; i < 32; ++i) ASSERT_EQ(Kernel(kNothing).Launch(context_, 1, 32), "");
  ASSERT_EQ(cuStreamBeginCapture_v2(stream_, 0), 0);
  {
    Kernel kernel(kStore);
    EXPECT_EQ(kernel.Launch(OnStream(), 1, 1, {out.address(), 5}), "");
    EXPECT_EQ(kernel.Launch(OnStream(), 1, 1, {out.address(), 6}), "");
  }
  void* graph = nullptr;
  ASSERT_EQ(cuStreamEndCapture(stream_, &graph), 0);
  EXPECT_EQ(kiln_simulator_live_modules(), 33);

  EXPECT_FALSE(Synchronize());
  EXPECT_EQ(kiln_simulator_live_modules(), 1);
  EXPECT_EQ(cuGraphLaunch(graph, stream_), 0);
  EXPECT_THAT(out.Read(), ElementsAre(6));
  cuGraphDestroy(graph);
  EXPECT_FALSE(Synchronize());
  EXPECT_EQ(kiln_simulator_live_modules(), 0);
}

// As a C host that captures a call, with Kiln's own allocator.
TEST_F(GpuRuntime, ACapturedGraphKeepsItsScratchAndItsResultsOutliveIt) {
  for (const KilnDevice device : {kGpu, kOldGpu}) {
    void* stream = nullptr;
    void* earlier = nullptr;
    ASSERT_FALSE(CreateStream(device, &stream));
    ASSERT_FALSE(GpuAllocate(device, stream, 4, &earlier));
    ASSERT_EQ(cuStreamBeginCapture_v2(stream, 0), 0);
    void* scratch = nullptr;
    void* result = nullptr;
    EXPECT_EQ(GpuAllocate(device, stream, 4, &scratch, KILN_FOR_SCRATCH).message, "");
    EXPECT_EQ(GpuAllocate(device, stream, 4, &result, KILN_FOR_TENSOR).message, "");
    for (void* data : {scratch, earlier}) EXPECT_EQ(GpuFree(device, stream, data).message, "");
    void* graph = nullptr;
    ASSERT_EQ(cuStreamEndCapture(stream, &graph), 0);
    for (int i = 0; i < 2; ++i) EXPECT_EQ(cuGraphLaunch(graph, stream), 0);
    EXPECT_FALSE(Synchronize());
    EXPECT_EQ(kiln_simulator_live_allocations(), 3);
    cuGraphDestroy(graph);
    EXPECT_FALSE(Synchronize());
    EXPECT_EQ(kiln_simulator_live_allocations(), 1);
    EXPECT_FALSE(GpuFree(device, stream, result));
  }
}

TEST_F(GpuRuntime, UnloadingSpoilsNoCaptureOfAnotherThread) {
  ASSERT_EQ(cuStreamBeginCapture_v2(stream_, 0), 0);
  std::jthread([&] {
    for (int i = 0; i < 40; ++i) EXPECT_EQ(Kernel(kNothing).Launch(context_, 1, 32), "");
  }).join();
  EXPECT_LT(kiln_simulator_live_modules(), 32);
  void* graph = nullptr;
  ASSERT_EQ(cuStreamEndCapture(stream_, &graph), 0);
  cuGraphDestroy(graph);
}

TEST_F(GpuRuntime, TheSimulatorSpoilsACaptureAsTheDriverDoes) {
  ASSERT_EQ(cuStreamBeginCapture_v2(stream_, 0), 0);
  std::jthread([&] { EXPECT_THAT(Synchronize().message, HasSubstr("being captured")); }).join();
  EXPECT_THAT(Kernel(kNothing).Launch(OnStream(), 1, 32), HasSubstr("spoilt"));
  void* graph = nullptr;
  EXPECT_NE(cuStreamEndCapture(stream_, &graph), 0);
}

TEST_F(GpuRuntime, AnyDriverCallMayFailAndTheNextTryWorks) {
  const Words out(context_, 1);
  for (uint32_t n = 1;; ++n) {
    std::string failure;
    {
      Kernel kernel(kStore);
      kiln_simulator_fail_driver_call(n);
      failure = kernel.Launch(OnStream(), 1, 1, {out.address(), n});
      if (!failure.empty()) {
        EXPECT_EQ(kernel.Launch(OnStream(), 1, 1, {out.address(), n}), "");
      }
    }
    failure += Synchronize().message;
    kiln_simulator_fail_driver_call(0);
    EXPECT_FALSE(Synchronize());
    EXPECT_EQ(kiln_simulator_live_modules(), 0);
    EXPECT_THAT(out.Read(), ElementsAre(n));
    if (failure.empty()) {
      EXPECT_GT(n, 8);
      break;
    }
    EXPECT_THAT(failure, HasSubstr("injected failure"));
  }
}

TEST_F(GpuRuntime, AForkedChildGetsAClearError) {
  Kernel kernel(kNothing);
  const auto child = [&] {
    std::fputs(kernel.Launch(context_, 1, 32).c_str(), stderr);
    std::_Exit(Synchronize().status);
  };
  EXPECT_EXIT(child(), testing::ExitedWithCode(0), "a forked process cannot use the GPU");
}

}  // namespace
}  // namespace kiln::runtime
