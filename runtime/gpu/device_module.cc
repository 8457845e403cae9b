#include "runtime/gpu/device_module.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "runtime/cpu/background_task.h"
#include "runtime/gpu/capture.h"
#include "runtime/gpu/deferred_faults.h"
#include "runtime/gpu/driver.h"
#include "runtime/gpu/fault_records.h"
#include "runtime/gpu/gpu_graph.h"
#include "runtime/support/bundle.h"

namespace kiln::runtime {
namespace {

// Unloading makes the host wait for the device, so it is done for this many modules at a time.
constexpr size_t kUnloadBatch = 32;

// What the devices hold of a KilnDeviceModule. It can outlive that struct.
struct LoadedModule {
  GpuDriver* driver = nullptr;
  std::atomic<int> references = 1;  // the KilnDeviceModule, and each graph that captured a launch
  std::atomic<uint64_t> last_capture = 0;
  std::array<std::atomic<KilnFault*>, 2> faults = {};  // by whether a fault traps
  LoadedModule* next_retired = nullptr;

  std::mutex mutex;
  std::vector<void*> binaries;                          // by device
  std::vector<void*> handles;                           // by slot, then device
  std::vector<std::map<const void*, void*>> constants;  // by device, then by address on the host
};

// Modules with no reference left. The driver's callbacks add to the list, so it has no lock.
std::atomic<LoadedModule*> retired = nullptr;
std::atomic<size_t> retired_count = 0;

void Retire(LoadedModule* module) {
  ++retired_count;
  module->next_retired = retired.load();
  while (!retired.compare_exchange_weak(module->next_retired, module)) {
  }
}

Error Unload(LoadedModule& module) {
  for (Gpu& gpu : module.driver->gpus) {
    void*& binary = module.binaries[gpu.id];
    auto& constants = module.constants[gpu.id];
    if (binary == nullptr && constants.empty()) continue;
    const auto unload = [&](Gpu& /*gpu*/, const GpuDriver& driver) {
      for (; !constants.empty(); constants.erase(constants.begin())) {
        if (Error error = driver.Check(driver.api.free, constants.begin()->second)) return error;
      }
      return binary == nullptr ? Error() : driver.Check(driver.api.unload_module, binary);
    };
    if (Error error = OnGpu(gpu, unload)) return error;
    binary = nullptr;
  }
  for (KilnFault* record : module.faults) {
    if (record != nullptr) ReturnFaultRecord(record);
  }
  return {};
}

// The two ways to wait for a device whose context is current.
using Wait = Error (*)(const GpuDriver& driver);

Error WaitForAll(const GpuDriver& driver) { return driver.Check(driver.api.synchronize); }

Error WaitForGpus(Wait wait) try {
  for (Gpu* gpu : GpusInUse()) {
    GpuScope scope;
    if (Error error = scope.Enter(*gpu)) return error;
    if (Error error = wait(*gpu->driver)) return error;
  }
  return {};
} catch (const std::bad_alloc&) {  // the caller holds the list of retired modules
  return {KILN_OUT_OF_MEMORY, "out of memory"};
}

// Modules that a failure leaves loaded go back on the list.
Error WaitAndUnload(Wait wait) {
  if (ForkedAfterOpening()) return {};
  static auto* const mutex = new std::mutex;  // so that Synchronize returns after a round underway
  const std::scoped_lock lock(*mutex);
  // The list is taken first: a module retired during the wait may have launched after it began.
  LoadedModule* module = retired.exchange(nullptr);
  Error error = WaitForGpus(wait);
  while (module != nullptr) {
    LoadedModule* next = module->next_retired;
    --retired_count;
    if (!error) error = Unload(*module);
    if (error) {
      Retire(module);
    } else {
      delete module;
    }
    module = next;
  }
  return error;
}

// Not at once: a program that drops many may be about to load another, or to synchronize.
bool UnloadBatch(void* /*data*/, bool first) {
  if (!first && retired_count >= kUnloadBatch) std::ignore = WaitAndUnload(AwaitDevice);
  return first;
}

constinit BackgroundTask unloading(UnloadBatch);

void Release(void* loaded) {
  auto* module = static_cast<LoadedModule*>(loaded);
  if (--module->references == 0) Retire(module);
  if (retired_count >= kUnloadBatch) unloading.Start();
}

LoadedModule& StateOf(KilnDeviceModule& module, const Gpu& gpu) {
  const std::atomic_ref state(module.state);
  void* existing = state.load(std::memory_order_acquire);
  if (existing != nullptr) return *static_cast<LoadedModule*>(existing);
  auto made = std::make_unique<LoadedModule>();
  made->driver = gpu.driver;
  made->binaries.resize(made->driver->gpus.size());
  made->constants.resize(made->driver->gpus.size());
  made->handles.resize(made->driver->gpus.size() * module.slot_count);
  if (state.compare_exchange_strong(existing, made.get())) return *made.release();
  return *static_cast<LoadedModule*>(existing);
}

Error LoadBinary(const Gpu& gpu, const KilnDeviceModule& module, void** binary) {
  const GpuDriver& driver = *gpu.driver;
  void* loaded = nullptr;
  const void* image = ChooseBinary(module.binary, module.arch, gpu.properties.arch);
  const int code =
      image != nullptr ? driver.api.load_module(&loaded, image) : driver.vendor->codes.wrong_binary;
  if (code == 0) {
    *binary = loaded;
    return {};
  }
  Error error = driver.Failure(driver.api.load_module.name, code);
  std::string cause =
      "the program, compiled for " + std::string(module.arch) + ", " +
      (code == driver.vendor->codes.wrong_binary ? "does not fit " : "cannot be loaded on ") +
      gpu.Name() + " (" + gpu.properties.name + ", " + gpu.properties.arch + ")";
  if (code == driver.vendor->codes.wrong_binary) {
    cause += std::ranges::count(SplitArchitectures(module.arch), gpu.properties.arch) > 0
                 ? "; its driver may be older than the compiler library"
                 : std::string("; compile it for \"") + driver.vendor->name + ":" +
                       gpu.properties.arch + "\"";
  }
  error.message = image != nullptr ? cause + ": " + error.message : cause;
  return error;
}

Error FillSlot(const Gpu& gpu, LoadedModule& loaded, KilnKernelSlot& slot,
               const LaunchConfig& config, void** handle) {
  const GpuDriver& driver = *gpu.driver;
  const std::scoped_lock lock(loaded.mutex);
  const OutsideCapture outside(driver.api);
  void*& binary = loaded.binaries[gpu.id];
  if (binary == nullptr) {
    if (Error error = LoadBinary(gpu, *slot.module, &binary)) return error;
  }
  Error error = driver.Check(driver.api.get_function, handle, binary, slot.name);
  if (!error && config.raises_limit && driver.api.set_function_attribute.function != nullptr) {
    constexpr int kMostDynamicSharedBytes = 8;
    error = driver.Check(driver.api.set_function_attribute, *handle, kMostDynamicSharedBytes,
                         static_cast<int>(config.shared_bytes));
  }
  if (error) {
    error.message = std::string("kernel ") + slot.name + ": " + error.message;
    return error;
  }
  void** handles = &loaded.handles[(&slot - slot.module->slots) * driver.gpus.size()];
  std::atomic_ref(handles[gpu.id]).store(*handle, std::memory_order_release);
  std::atomic_ref(slot.handles).store(handles, std::memory_order_release);
  return {};
}

// A graph may be replayed long after its Program is gone.
Error GiveReference(const Capture& capture, LoadedModule& module) {
  if (module.last_capture == capture.id + 1) return {};
  ++module.references;
  if (Error error = GiveToGpuGraph(*module.driver, capture, &module, Release)) return error;
  module.last_capture = capture.id + 1;
  return {};
}

Error GpuOfCall(const KilnContext& context, const KilnDeviceModule& module, Gpu** gpu) {
  if (context.device.type == module.device_type) return GetGpu(context.device, gpu);
  return {KILN_DEVICE_ERROR, std::string("kernels for ") + module.arch +
                                 " cannot run on a device of DLPack type " +
                                 std::to_string(context.device.type)};
}

Error CheckLimits(const Gpu& gpu, const char* kernel, const LaunchConfig& config,
                  int64_t argument_count) {
  struct Limit {
    const char* what;
    int64_t value, least, most;
  };
  constexpr int64_t kMaxBlocksAlongYOrZ = 65535;
  const GpuVendor& vendor = *gpu.driver->vendor;
  const auto& [grid, block, shared_bytes, dependent, raises_limit] = config;
  const int64_t max_threads = gpu.properties.max_threads;
  // Extents out of range fail before anything that is computed from them.
  const auto extent = [&](int axis) { return std::clamp<int64_t>(block[axis], 1, max_threads); };
  for (const Limit& limit :
       {Limit{"threads in a block", block[0], 1, max_threads},
        Limit{"threads along y", block[1], 1, max_threads},
        Limit{"threads along z", block[2], 1, max_threads},
        Limit{"threads in a block", extent(0) * extent(1) * extent(2), 1, max_threads},
        Limit{"blocks", grid[0], 1,
              std::min<int64_t>(INT32_MAX, vendor.max_threads_along_x / extent(0))},
        Limit{"blocks along y", grid[1], 1, kMaxBlocksAlongYOrZ},
        Limit{"blocks along z", grid[2], 1, kMaxBlocksAlongYOrZ},
        Limit{"bytes of shared memory", raises_limit ? 0 : shared_bytes, 0,
              gpu.properties.shared_bytes},
        Limit{"arguments", argument_count, 0, vendor.max_argument_bytes / 8}}) {
    if (limit.value >= limit.least && limit.value <= limit.most) continue;
    return {KILN_VALUE_ERROR, std::string("kernel ") + kernel + " needs " +
                                  std::to_string(limit.value) + " " + limit.what + ", and " +
                                  gpu.Name() + " allows " + std::to_string(limit.least) + " to " +
                                  std::to_string(limit.most)};
  }
  return {};
}

// Returns the driver's code.
int Enqueue(const Gpu& gpu, void* function, const LaunchConfig& config, void* stream,
            void** arguments) {
  const GpuApi& api = gpu.driver->api;
  const auto& [grid, block, shared_bytes, dependent, raises_limit] = config;
  if (!dependent || !gpu.properties.launches_dependents) {
    return api.launch(function, grid[0], grid[1], grid[2], block[0], block[1], block[2],
                      shared_bytes, stream, arguments, nullptr);
  }
  const DependentLaunch attribute;
  CudaLaunch launch = {.stream = stream, .attributes = &attribute, .attribute_count = 1};
  std::ranges::copy(grid, launch.grid);
  std::ranges::copy(block, launch.block);
  launch.shared_bytes = shared_bytes;
  return api.launch_with_attributes(&launch, function, arguments, nullptr);
}

// Returns whether a call is being recorded.
bool WatchInReplays(KilnFault* record) {
  Recorder* recorder = Recorder::Current();
  if (recorder == nullptr) return false;
  if (std::ranges::count(recorder->fault_records, record) == 0) {
    recorder->fault_records.push_back(record);
  }
  return true;
}

bool Traps(const KilnContext& context) { return (context.flags & KILN_DEFER_FAULTS) == 0; }

KilnFault* ExistingFaultRecord(KilnDeviceModule& module, bool traps) {
  void* state = std::atomic_ref(module.state).load(std::memory_order_acquire);
  return state == nullptr ? nullptr : static_cast<LoadedModule*>(state)->faults[traps].load();
}

Error MakeFaultRecord(const KilnContext& context, KilnDeviceModule& module, KilnFault** record) {
  Gpu* gpu = nullptr;
  if (Error error = GpuOfCall(context, module, &gpu)) return error;
  GpuScope scope;
  if (Error error = scope.Enter(*gpu)) return error;
  LoadedModule& loaded = StateOf(module, *gpu);
  const std::scoped_lock lock(loaded.mutex);
  const bool traps = Traps(context);
  *record = loaded.faults[traps];
  if (*record != nullptr) return {};
  if (Error error = TakeFaultRecord(*gpu->driver, record)) return error;
  (*record)->traps = traps ? 1 : 0;
  loaded.faults[traps] = *record;
  return {};
}

}  // namespace

Error Launch(const KilnContext& context, KilnKernelSlot& slot, const LaunchConfig& config,
             std::span<const uint64_t> arguments) {
  if (std::ranges::count(config.grid, 0) > 0) return {};
  Gpu* gpu = nullptr;
  if (Error error = GpuOfCall(context, *slot.module, &gpu)) return error;
  if (Error error = CheckLimits(*gpu, slot.name, config, std::ssize(arguments))) return error;
  const GpuDriver& driver = *gpu->driver;
  GpuScope scope;
  if (Error error = scope.Enter(*gpu)) return error;
  Capture capture;
  if (Error error = GetCapture(driver, context.stream, &capture)) return error;

  void** handles = std::atomic_ref(slot.handles).load(std::memory_order_acquire);
  void* handle = handles == nullptr
                     ? nullptr
                     : std::atomic_ref(handles[gpu->id]).load(std::memory_order_acquire);
  if (handle == nullptr) {
    // Only loading makes the devices hold more, so this is where they are tidied.
    if (!capture.underway() && retired_count >= kUnloadBatch) {
      if (Error error = WaitAndUnload(AwaitDevice)) return error;
    }
    LoadedModule& loaded = StateOf(*slot.module, *gpu);
    if (Error error = FillSlot(*gpu, loaded, slot, config, &handle)) return error;
  }
  if (capture.active()) {
    if (Error error = GiveReference(capture, StateOf(*slot.module, *gpu))) {
      return error;
    }
  }

  std::array<void*, 128> few;
  std::vector<void*> many(arguments.size() > few.size() ? arguments.size() : 0);
  void** addresses = many.empty() ? few.data() : many.data();
  for (size_t i = 0; i < arguments.size(); ++i) addresses[i] = const_cast<uint64_t*>(&arguments[i]);
  const int code = Enqueue(*gpu, handle, config, context.stream, addresses);
  if (code == 0) return {};
  // After a trap every launch fails, and only the record has the cause.
  if (Error fault = ConsumeAllFaults()) return fault;
  Error error = driver.Failure(driver.api.launch.name, code);
  error.message = std::string("kernel ") + slot.name + " on " + gpu->Name() + ": " + error.message;
  return error;
}

Error ConstantOnGpu(const KilnContext& context, KilnDeviceModule& module, const void* data,
                    size_t bytes, void** copy) {
  Gpu* gpu = nullptr;
  if (Error error = GpuOfCall(context, module, &gpu)) return error;
  const GpuDriver& driver = *gpu->driver;
  GpuScope scope;
  if (Error error = scope.Enter(*gpu)) return error;
  LoadedModule& loaded = StateOf(module, *gpu);
  // Another program's kernel may be all that a graph captures of this call.
  Capture capture;
  if (Error error = GetCapture(driver, context.stream, &capture)) return error;
  if (capture.active()) {
    if (Error error = GiveReference(capture, loaded)) return error;
  }

  const std::scoped_lock lock(loaded.mutex);
  auto& constants = loaded.constants[gpu->id];
  const auto [entry, is_new] = constants.try_emplace(data);
  void*& memory = entry->second;
  if (is_new) {
    const OutsideCapture outside(driver.api);
    Error error = driver.Check(driver.api.allocate, &memory, bytes);
    if (!error) {
      error = OnSideStream(*gpu, [&](void* stream) {
        return driver.Check(driver.api.copy_to_device, memory, data, bytes, stream);
      });
      if (error) driver.api.free(memory);
    }
    if (error) {
      constants.erase(entry);
      return error;
    }
  }
  *copy = memory;
  return {};
}

Error Synchronize() {
  if (GpusInUse().empty()) return {};
  RunPostponed();
  const auto no_recording = Recorder::KeepOut();
  return CheckAllFaults([] {
    const Error error = WaitAndUnload(WaitForAll);
    return error ? error : SettlePools();
  });
}

}  // namespace kiln::runtime

namespace runtime = kiln::runtime;

KilnStatus kiln_gpu_fault_record(KilnContext* context, KilnKernelSlot* slot, KilnFault** record) {
  runtime::NoteCheck(*context);
  *record = runtime::ExistingFaultRecord(*slot->module, runtime::Traps(*context));
  if (*record == nullptr) {
    const runtime::Error error = runtime::MakeFaultRecord(*context, *slot->module, record);
    if (error) return Report(context, error);
  }
  runtime::WatchInReplays(*record);
  return KILN_OK;
}

KilnStatus kiln_gpu_check_fault(KilnContext* context, KilnKernelSlot* slot) {
  for (const bool traps : {true, false}) {
    KilnFault* record = runtime::ExistingFaultRecord(*slot->module, traps);
    if (record == nullptr || runtime::ForkedAfterOpening()) continue;
    if (runtime::WatchInReplays(record)) continue;
    if (const runtime::Error fault = runtime::ConsumeFault(*record)) return Report(context, fault);
  }
  return KILN_OK;
}

void kiln_gpu_release_module(KilnDeviceModule* module) {
  if (module->state == nullptr) return;
  for (int32_t i = 0; i < module->slot_count; ++i) module->slots[i].handles = nullptr;
  runtime::Release(std::exchange(module->state, nullptr));
}
