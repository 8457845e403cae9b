// Runs one launch, with each thread as a fiber. The driver's lock must be held.
#pragma once

#include <string>

#include "tests/simulator/device.h"

namespace kiln::simulator {

struct Grid {
  const KilnSimulatedKernel* kernel;
  void* const* arguments;
  unsigned blocks;   // a multiple of the kernel's cluster
  unsigned threads;  // of a block
  unsigned lanes;    // of a warp
  int device;
  KilnDim3 grid_extents;  // whose products are `blocks` and `threads`
  KilnDim3 block_extents;
  unsigned shared_bytes;  // dynamic ones
  bool dependent;         // it may have started early, while earlier kernels still run
};

// Stops at the first thing that a GPU leaves undefined, and describes it. Empty if there is none.
std::string RunGrid(const Grid& grid);

}  // namespace kiln::simulator
