// Devices, memory, streams and events of any vendor's GPU. The first call opens the driver. Each
// call leaves the thread's current GPU context as it was. A null stream is the default stream.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "kiln/abi.h"
#include "runtime/support/error.h"

namespace kiln::runtime {

struct GpuProperties {
  std::string name;    // "NVIDIA H100 80GB HBM3"
  std::string arch;    // "sm_90"
  int generation = 0;  // 90
  int warp_lanes = 0;
  int processors = 0;
  int max_threads = 0;   // of a block
  int shared_bytes = 0;  // of a block
  int l2_bytes = 0;
  int driver_release = 0;            // the newest CUDA that the driver knows, such as 13; 0 for HIP
  bool launches_dependents = false;  // it can start a kernel early, also in a graph
};

// Fails, saying why, if there is no driver or no device. `device_type` is KILN_CUDA or KILN_ROCM.
Error GpuCount(int32_t device_type, int* count);

Error GetGpuProperties(KilnDevice device, GpuProperties* properties);

// The device of the thread's current context, or 0 if it has none.
Error CurrentGpu(int32_t device_type, int32_t* id);

// Stream-ordered, from a pool that keeps freed memory while later calls need it. What is freed in a
// stream that is being captured lasts as long as the graph.
Error GpuAllocate(KilnDevice device, void* stream, size_t bytes, void** data,
                  int32_t purpose = KILN_FOR_TENSOR);
Error GpuFree(KilnDevice device, void* stream, void* data);

// Says that streams which Kiln cannot name have used this allocation. Once it is freed, it is used
// again only after a wait for all of them.
void NoteExport(KilnDevice device, void* data);

// After a wait for the devices: finishes what the pools would otherwise do in a moment.
Error SettlePools();

// Memory that belongs to no stream and no pool. Nothing may still use it when it is given back.
Error GpuReserve(KilnDevice device, size_t bytes, void** data);
Error GpuUnreserve(KilnDevice device, void* data);

// These run in the order of `stream`. The first two return when the host memory is done with.
Error CopyToGpu(KilnDevice device, void* stream, void* to, const void* from, size_t bytes);
Error CopyFromGpu(KilnDevice device, void* stream, void* to, const void* from, size_t bytes);

// The stream does not wait for the default stream.
Error CreateStream(KilnDevice device, void** stream);
Error SynchronizeStream(KilnDevice device, void* stream);
// Waits for every stream that is not being captured.
Error SynchronizeStreams(KilnDevice device);

// Makes later work in `waiting` wait for the work now in `working`. The host does not wait.
Error OrderStreams(KilnDevice device, void* working, void* waiting);

Error CreateEvent(KilnDevice device, void** event);
Error DestroyEvent(KilnDevice device, void* event);
Error RecordEvent(KilnDevice device, void* event, void* stream);
// The first makes later work in `waiting` wait for the event, and the second the host.
Error WaitForEvent(KilnDevice device, void* event, void* waiting);
Error SynchronizeEvent(KilnDevice device, void* event);

}  // namespace kiln::runtime
