// All that differs between the vendors' GPU drivers. A vendor is one column of KILN_GPU_CALLS and
// one GpuVendor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/gpu/gpu.h"
#include "runtime/support/library.h"

namespace kiln::runtime {

// CUmemPoolProps and hipMemPoolProps
struct MemoryPoolProperties {
  int allocation_type = 1;  // pinned
  int handle_types = 0;
  int location_type = 1;  // a device
  int device = 0;
  unsigned char reserved[72] = {};
};

// CUlaunchAttribute. This one lets a kernel start before the one ahead of it has ended.
struct DependentLaunch {
  int id = 6;
  alignas(8) int allowed = 1;
  unsigned char reserved[60] = {};
};

// CUlaunchConfig
struct CudaLaunch {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  void* stream;
  const DependentLaunch* attributes;
  unsigned attribute_count;
};

// The vendors agree on these.
inline constexpr unsigned kNonBlockingStream = 1;
inline constexpr unsigned kUntimedEvent = 2;

using UserObjectDestructor = void (*)(void*);
using HostFunction = void (*)(void*);

// X(member, CUDA's symbol, HIP's symbol, parameters...), where an empty symbol is a call that Kiln
// does not make of that vendor. Handles and device addresses are all `void*`.
#define KILN_GPU_CALLS(X)                                                                          \
  X(init, "cuInit", "hipInit", unsigned)                                                           \
  X(driver_version, "cuDriverGetVersion", "", int*)                                                \
  X(error_name, "cuGetErrorName", "hipDrvGetErrorName", int, const char**)                         \
  X(error_string, "cuGetErrorString", "hipDrvGetErrorString", int, const char**)                   \
  X(device_count, "cuDeviceGetCount", "hipGetDeviceCount", int*)                                   \
  X(device_name, "cuDeviceGetName", "hipDeviceGetName", char*, int, int)                           \
  X(device_attribute, "cuDeviceGetAttribute", "hipDeviceGetAttribute", int*, int, int)             \
  X(device_properties, "", "hipGetDevicePropertiesR0600", void*, int)                              \
  X(set_device, "", "hipSetDevice", int)                                                           \
  X(retain_context, "cuDevicePrimaryCtxRetain", "", void**, int)                                   \
  X(get_context, "cuCtxGetCurrent", "", void**)                                                    \
  X(set_context, "cuCtxSetCurrent", "", void*)                                                     \
  X(current_device, "cuCtxGetDevice", "hipGetDevice", int*)                                        \
  X(synchronize, "cuCtxSynchronize", "hipDeviceSynchronize")                                       \
  X(create_pool, "cuMemPoolCreate", "hipMemPoolCreate", void**, const MemoryPoolProperties*)       \
  X(destroy_pool, "cuMemPoolDestroy", "hipMemPoolDestroy", void*)                                  \
  X(set_pool_attribute, "cuMemPoolSetAttribute", "hipMemPoolSetAttribute", void*, int, void*)      \
  X(trim_pool, "cuMemPoolTrimTo", "hipMemPoolTrimTo", void*, size_t)                               \
  X(allocate_async, "cuMemAllocFromPoolAsync", "hipMallocFromPoolAsync", void**, size_t, void*,    \
    void*)                                                                                         \
  X(free_async, "cuMemFreeAsync", "hipFreeAsync", void*, void*)                                    \
  X(allocate, "cuMemAlloc_v2", "hipMalloc", void**, size_t)                                        \
  X(free, "cuMemFree_v2", "hipFree", void*)                                                        \
  X(allocate_host, "cuMemHostAlloc", "hipHostMalloc", void**, size_t, unsigned)                    \
  X(copy_to_device, "cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync", void*, const void*, size_t,      \
    void*)                                                                                         \
  X(copy_to_host, "cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync", void*, const void*, size_t, void*) \
  X(create_stream, "cuStreamCreate", "hipStreamCreateWithFlags", void**, unsigned)                 \
  X(destroy_stream, "cuStreamDestroy_v2", "hipStreamDestroy", void*)                               \
  X(synchronize_stream, "cuStreamSynchronize", "hipStreamSynchronize", void*)                      \
  X(wait_for_event, "cuStreamWaitEvent", "hipStreamWaitEvent", void*, void*, unsigned)             \
  X(create_event, "cuEventCreate", "hipEventCreateWithFlags", void**, unsigned)                    \
  X(destroy_event, "cuEventDestroy_v2", "hipEventDestroy", void*)                                  \
  X(record_event, "cuEventRecord", "hipEventRecord", void*, void*)                                 \
  X(synchronize_event, "cuEventSynchronize", "hipEventSynchronize", void*)                         \
  X(load_module, "cuModuleLoadData", "hipModuleLoadData", void**, const void*)                     \
  X(unload_module, "cuModuleUnload", "hipModuleUnload", void*)                                     \
  X(get_function, "cuModuleGetFunction", "hipModuleGetFunction", void**, void*, const char*)       \
  X(set_function_attribute, "cuFuncSetAttribute", "", void*, int, int)                             \
  X(launch, "cuLaunchKernel", "hipModuleLaunchKernel", void*, unsigned, unsigned, unsigned,        \
    unsigned, unsigned, unsigned, unsigned, void*, void**, void**)                                 \
  X(launch_with_attributes, "cuLaunchKernelEx", "", const CudaLaunch*, void*, void**, void**)      \
  X(launch_on_host, "cuLaunchHostFunc", "hipLaunchHostFunc", void*, HostFunction, void*)           \
  X(capture_info, "cuStreamGetCaptureInfo_v2", "hipStreamGetCaptureInfo_v2", void*, int*,          \
    uint64_t*, void**, void**, size_t*)                                                            \
  X(is_capturing, "cuStreamIsCapturing", "hipStreamIsCapturing", void*, int*)                      \
  X(begin_capture, "cuStreamBeginCapture_v2", "hipStreamBeginCapture", void*, int)                 \
  X(end_capture, "cuStreamEndCapture", "hipStreamEndCapture", void*, void**)                       \
  X(graph_nodes, "cuGraphGetNodes", "hipGraphGetNodes", void*, void**, size_t*)                    \
  X(instantiate_graph, "cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags", void**,      \
    void*, unsigned long long)                                                                     \
  X(launch_graph, "cuGraphLaunch", "hipGraphLaunch", void*, void*)                                 \
  X(destroy_executable, "cuGraphExecDestroy", "hipGraphExecDestroy", void*)                        \
  X(destroy_graph, "cuGraphDestroy", "hipGraphDestroy", void*)                                     \
  X(exchange_capture_mode, "cuThreadExchangeStreamCaptureMode",                                    \
    "hipThreadExchangeStreamCaptureMode", int*)                                                    \
  X(create_user_object, "cuUserObjectCreate", "hipUserObjectCreate", void**, void*,                \
    UserObjectDestructor, unsigned, unsigned)                                                      \
  X(release_user_object, "cuUserObjectRelease", "hipUserObjectRelease", void*, unsigned)           \
  X(retain_user_object, "cuGraphRetainUserObject", "hipGraphRetainUserObject", void*, void*,       \
    unsigned, unsigned)

// HIP keeps a thread's last error until it is read. PyTorch reads it after each of its launches,
// and would raise a failure that Kiln has dealt with.
template <typename... Parameters>
struct DriverCall : LibraryCall<Parameters...> {
  int (*take_last_error)() = nullptr;

  int operator()(Parameters... arguments) const {
    const int code = this->function(arguments...);
    if (code != 0 && take_last_error != nullptr) take_last_error();
    return code;
  }
};

struct GpuApi {
#define KILN_DECLARE_CALL(member, cuda, hip, ...) DriverCall<__VA_ARGS__> member;
  KILN_GPU_CALLS(KILN_DECLARE_CALL)
#undef KILN_DECLARE_CALL
};

struct GpuVendor {
  const char* name;  // as in "cuda:0"
  LibrarySpec library;
  // Returns the first symbol that the library lacks, or null.
  const char* (*bind)(const Library& library, GpuApi* api);
  // Sets `arch` and `generation`. Returns the driver's code.
  int (*identify)(const GpuApi& api, int device, GpuProperties* properties);
  // Says more of why the driver finds no GPU. May be null.
  std::string (*explain_absence)();
  // Whether a thread chooses its GPU by a context, and not by the device's number.
  bool has_contexts;
  // Whether waiting for an event spoils a capture that its stream has begun since, as on ROCm 6.2
  // and 6.3.
  bool events_spoil_captures;

  struct {
    int warp_lanes, processors, max_threads, shared_bytes, l2_bytes, has_memory_pools;
  } attributes;

  struct {
    int out_of_memory, no_device, wrong_binary;
  } codes;

  int64_t max_threads_along_x;  // of a whole grid
  int max_argument_bytes;       // with every compiler and driver that Kiln takes
};

// Whether this user can reach an AMD GPU through the device nodes below `dev`, and if not, why.
std::string DescribeAmdDeviceNodes(const std::string& dev);

// 13 for the driver's 13000.
constexpr int CudaReleaseOf(int version) { return version / 1000; }

// The newest release of CUDA that is known to serve a generation of GPUs.
constexpr int NewestCudaFor(int generation) { return generation < 75 ? 12 : 13; }

// The versioned names of a library such as "libnvrtc.so", from the release `newest` down.
std::vector<std::string> CudaLibraryNames(const std::string& name, std::optional<int> newest);

// Adds the places where a library of the CUDA toolkit may be.
LibrarySpec InCudaToolkit(LibrarySpec spec);

// A library of ROCm, which is found where the user installed it.
LibrarySpec RocmLibrary(const char* title, Setting setting, std::vector<std::string> names);

// Null if Kiln has no driver for this DLPack device type.
const GpuVendor* FindVendor(int32_t device_type);

}  // namespace kiln::runtime
