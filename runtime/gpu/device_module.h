// Device code and its launch. The structs are plain, so an exported object can hold them as
// writable static data, and generated code calls the extern "C" functions.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kiln/abi.h"
#include "runtime/stub.h"
#include "runtime/support/error.h"

extern "C" {

struct KilnKernelSlot;

// One binary. It is loaded on a device by the first launch there.
struct KilnDeviceModule {
  const void* binary;
  const char* arch;  // "sm_90"; or "sm_80,sm_90", for a binary from runtime/support/bundle.h
  KilnKernelSlot* slots;
  int32_t slot_count;
  int32_t device_type;  // KILN_CUDA or KILN_ROCM
  void* state;          // the runtime's; starts null
};

// The symbol `<kernel>_ptr` is the address of one of these.
struct KilnKernelSlot {
  KilnDeviceModule* module;
  const char* name;  // of the kernel in the binary
  void** handles;    // the runtime's, one for each device; starts null
};

// Where a kernel leaves the check that failed. Generated code addresses it as 64-bit words, and
// stored programs know the first three, so fields can only be added.
struct KilnFault {
  int64_t failed;  // stored last
  int64_t value;   // for an index out of range
  int64_t extent;
  int64_t status;   // KILN_OK for an index out of range, else that of `message`
  int64_t claimed;  // by the thread that fills in the rest
  int64_t traps;    // set by the host: a kernel on a GPU must not go on
  std::array<char, kiln::stub::kFaultMessageBytes> message;
};

// Each of these reports its own failure through the context.

// The fault record of the slot's module for contexts with these flags, to pass to a kernel. The
// first request makes it.
KilnStatus kiln_gpu_fault_record(KilnContext* context, KilnKernelSlot* slot, KilnFault** record);

// Fails, once, if a kernel of the slot's module has left a fault. It never waits and
// makes no driver call: a function calls it on entry.
KilnStatus kiln_gpu_check_fault(KilnContext* context, KilnKernelSlot* slot);

// After this the module's memory may be freed. It makes no driver call: the code stays on the
// device until launched work has finished and no captured graph refers to it.
void kiln_gpu_release_module(KilnDeviceModule* module);

}  // extern "C"

namespace kiln::runtime {

struct LaunchConfig {
  std::array<int64_t, 3> grid = {1, 1, 1};
  std::array<int64_t, 3> block = {1, 1, 1};
  int64_t shared_bytes = 0;
  bool dependent = false;  // the kernel itself waits for those ahead of it
  // It may take more shared memory than a block usually gets, but the same at every launch.
  bool raises_limit = false;
};

// Launches on the context's device and stream. Kernel parameter i is read from the low bytes of
// `arguments[i]`. No blocks is no launch.
Error Launch(const KilnContext& context, KilnKernelSlot& slot, const LaunchConfig& config,
             std::span<const uint64_t> arguments);

// The copy of `data` on the context's device. The first request makes it, and it lasts as long as
// the module's code does there.
Error ConstantOnGpu(const KilnContext& context, KilnDeviceModule& module, const void* data,
                    size_t bytes, void** copy);

// Waits for every GPU that Kiln has used, then fails if a kernel left a
// fault, and clears it. Does nothing if no GPU was used.
Error Synchronize();

}  // namespace kiln::runtime
