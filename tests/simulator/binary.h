// What the simulated NVRTC hands to the simulated driver: this header, then a shared library.
#pragma once

#include <cstdint>
#include <cstdlib>

namespace kiln::simulator {

// Of both the driver and NVRTC.
inline int CudaRelease() { return std::getenv("SIMULATE_CUDA_12") != nullptr ? 12 : 13; }

struct BinaryHeader {
  static constexpr uint32_t kMagic = 0x4d49534b;

  uint32_t magic = kMagic;
  int16_t generation = 0;
  int16_t release = static_cast<int16_t>(CudaRelease());
  uint64_t library_bytes = 0;
};

}  // namespace kiln::simulator
