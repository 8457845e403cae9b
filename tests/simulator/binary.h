// What the simulated NVRTC hands to the simulated driver: this header, then a shared library.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>

namespace kiln::simulator {

// Of both the driver and NVRTC.
inline int CudaRelease() { return std::getenv("SIMULATE_CUDA_12") != nullptr ? 12 : 13; }

// A trait of the machine, which a child process may set with the variable SIMULATE_<name>.
inline int Simulated(const std::string& name, int usual) {
  const char* value = std::getenv(("SIMULATE_" + name).c_str());
  return value != nullptr ? std::stoi(value) : usual;
}

inline int DriverRelease() { return Simulated("DRIVER", CudaRelease()); }

struct BinaryHeader {
  static constexpr uint32_t kMagic = 0x4d49534b;

  uint32_t magic = kMagic;
  int16_t generation = 0;
  int16_t release = static_cast<int16_t>(CudaRelease());
  uint64_t library_bytes = 0;
};

}  // namespace kiln::simulator
