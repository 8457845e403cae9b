// For C++ tests that link the simulator: device modules from hand-written source, and their memory.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <cstdlib>
#include <string>
#include <vector>

#include "kiln/abi.h"
#include "runtime/gpu/device_module.h"
#include "runtime/gpu/gpu.h"
#include "tests/simulator/control.h"

extern "C" {
int nvrtcCreateProgram(void**, const char*, const char*, int, const char**, const char**);
int nvrtcCompileProgram(void*, int, const char* const*);
int nvrtcGetCUBINSize(void*, size_t*);
int nvrtcGetCUBIN(void*, char*);
int nvrtcDestroyProgram(void**);
}

namespace kiln::simulator {

inline constexpr KilnDevice kGpu = {KILN_CUDA, 0};
inline constexpr KilnDevice kWideGpu = {KILN_CUDA, 1};  // 64 lanes
inline constexpr KilnDevice kOldGpu = {KILN_CUDA, 2};   // sm_80, with no memory pools

// A default context on a simulated GPU.
inline KilnContext ContextOn(KilnDevice device) {
  setenv("KILN_CUDA_LIBRARY", "libkiln_simulator.so", /*replace=*/1);
  KilnContext context;
  kiln_context_init(&context, device);
  return context;
}

// A module for sm_90 with one slot, for the kernel `name`.
class Kernel {
 public:
  explicit Kernel(const std::string& source, const char* name = "k") {
    void* program = nullptr;
    const char* options[] = {"--gpu-architecture=sm_90", "--fmad=false"};
    nvrtcCreateProgram(&program, source.c_str(), "test.cu", 0, nullptr, nullptr);
    EXPECT_EQ(nvrtcCompileProgram(program, 2, options), 0) << source;
    size_t size = 0;
    nvrtcGetCUBINSize(program, &size);
    binary_.resize(size);
    nvrtcGetCUBIN(program, binary_.data());
    nvrtcDestroyProgram(&program);
    module_ = {binary_.data(), "sm_90", &slot_, 1, KILN_CUDA, nullptr};
    slot_ = {&module_, name, nullptr};
  }
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  ~Kernel() { kiln_gpu_release_module(&module_); }

  KilnKernelSlot* slot() { return &slot_; }

  // The message of the failure, or "".
  std::string Launch(KilnContext context, int64_t blocks, int64_t threads,
                     const std::vector<uint64_t>& arguments = {}) {
    const runtime::LaunchConfig config = {.grid = {blocks, 1, 1}, .block = {threads, 1, 1}};
    const KilnStatus status = Report(&context, runtime::Launch(context, slot_, config, arguments));
    return status == KILN_OK ? "" : kiln_last_error();
  }

 private:
  std::string binary_;
  KilnDeviceModule module_ = {};
  KilnKernelSlot slot_ = {};
};

// 32-bit words of device memory.
class Words {
 public:
  Words(const KilnContext& context, size_t count) : device_(context.device), count_(count) {
    EXPECT_EQ(runtime::GpuAllocate(device_, nullptr, count * 4, &data_).message, "");
  }
  Words(const Words&) = delete;
  Words& operator=(const Words&) = delete;
  ~Words() { EXPECT_EQ(runtime::GpuFree(device_, nullptr, data_).message, ""); }

  void* data() const { return data_; }
  uint64_t address() const { return reinterpret_cast<uint64_t>(data_); }

  std::vector<uint32_t> Read() const {
    std::vector<uint32_t> words(count_);
    EXPECT_EQ(runtime::CopyFromGpu(device_, nullptr, words.data(), data_, count_ * 4).message, "");
    return words;
  }

 private:
  KilnDevice device_;
  size_t count_;
  void* data_ = nullptr;
};

}  // namespace kiln::simulator
