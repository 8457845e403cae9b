#include "runtime/gpu.h"

#include <algorithm>
#include <mutex>
#include <new>
#include <set>
#include <tuple>

#include "runtime/capture.h"
#include "runtime/gpu_driver.h"

namespace kiln::runtime {
namespace {

// The vendors agree on these.
constexpr unsigned kNonBlockingStream = 1;
constexpr unsigned kUntimedEvent = 2;
constexpr int kPoolReleaseThreshold = 4;

// A pool of Kiln's own: the device's default one gives its memory back at each synchronisation,
// and its settings belong to the host.
Error MakePool(Gpu& gpu) {
  const std::scoped_lock lock(gpu.mutex);
  if (gpu.pool != nullptr) return {};
  const GpuDriver& driver = *gpu.driver;
  const MemoryPoolProperties properties = {.device = gpu.id};
  void* pool = nullptr;
  if (Error error = driver.Check(driver.api.create_pool, &pool, &properties)) return error;
  uint64_t keep = UINT64_MAX;
  if (Error error =
          driver.Check(driver.api.set_pool_attribute, pool, kPoolReleaseThreshold, &keep)) {
    driver.api.destroy_pool(pool);
    return error;
  }
  gpu.pool = pool;
  return {};
}

// Runs `work(stream)` in a stream that no capture touches, and waits for it.
template <typename Work>
Error OnSideStream(Gpu& gpu, Work work) {
  const GpuDriver& driver = *gpu.driver;
  if (gpu.side_stream == nullptr) {
    void* made = nullptr;
    if (Error error = driver.Check(driver.api.create_stream, &made, kNonBlockingStream)) {
      return error;
    }
    if (void* none = nullptr; !gpu.side_stream.compare_exchange_strong(none, made)) {
      driver.api.destroy_stream(made);
    }
  }
  if (Error error = work(gpu.side_stream.load())) return error;
  return driver.Check(driver.api.synchronize_stream, gpu.side_stream.load());
}

// Scratch memory that a graph allocates at each of its launches, and must also free.
class GraphScratch {
 public:
  static GraphScratch& Get() {
    static auto* const scratch = new GraphScratch;
    return *scratch;
  }

  void Add(void* data) {
    const std::scoped_lock lock(mutex_);
    live_.insert(data);
  }

  bool Remove(void* data) {
    const std::scoped_lock lock(mutex_);
    return live_.erase(data) != 0;
  }

 private:
  std::mutex mutex_;
  std::set<void*> live_;
};

Error AllocateOn(Gpu& gpu, void* stream, size_t size, int32_t purpose, void** data) {
  const GpuDriver& driver = *gpu.driver;
  if (!gpu.has_memory_pools) return driver.Check(driver.api.allocate, data, size);
  if (gpu.pool == nullptr) {
    if (Error error = MakePool(gpu)) return error;
  }
  const auto allocate = [&](void* in) {
    return driver.Check(driver.api.allocate_async, data, size, gpu.pool.load(), in);
  };
  Capture capture;
  if (Error error = GetCapture(driver, stream, &capture)) return error;
  // A graph that allocated a result could not be launched again until the result was freed.
  if (capture.underway() ? purpose != KILN_FOR_SCRATCH
                         : stream == nullptr && DefaultStreamIsBarred(driver)) {
    *data = nullptr;
    Error error = OnSideStream(gpu, allocate);
    if (error && *data != nullptr) driver.api.free_async(*data, gpu.side_stream);
    return error;
  }
  if (Error error = allocate(stream)) return error;
  try {
    if (capture.underway()) GraphScratch::Get().Add(*data);
  } catch (const std::bad_alloc&) {
    driver.api.free_async(*data, stream);
    throw;
  }
  return {};
}

}  // namespace

Error GpuCount(int32_t device_type, int* count) {
  GpuDriver* driver = nullptr;
  if (Error error = GetDriver(device_type, &driver)) return error;
  *count = static_cast<int>(driver->gpus.size());
  return {};
}

Error GetGpuProperties(KilnDevice device, GpuProperties* properties) {
  Gpu* gpu = nullptr;
  if (Error error = GetGpu(device, &gpu)) return error;
  *properties = gpu->properties;
  return {};
}

Error CurrentGpu(int32_t device_type, int32_t* id) {
  GpuDriver* driver = nullptr;
  if (Error error = GetDriver(device_type, &driver)) return error;
  if (!driver->vendor->has_contexts) return driver->Check(driver->api.current_device, id);
  void* context = nullptr;
  if (Error error = driver->Check(driver->api.get_context, &context)) return error;
  *id = 0;
  return context == nullptr ? Error() : driver->Check(driver->api.current_device, id);
}

Error GpuAllocate(KilnDevice device, void* stream, size_t bytes, void** data, int32_t purpose) {
  RunPostponed();
  Error error = OnGpu(device, [&](Gpu& gpu, const GpuDriver& /*driver*/) {
    return AllocateOn(gpu, stream, std::max<size_t>(bytes, 1), purpose, data);
  });
  if (error.status == KILN_OUT_OF_MEMORY) {
    error.message = "out of memory: cannot allocate " + std::to_string(bytes) + " bytes on GPU " +
                    std::to_string(device.id) + ": " + error.message;
  }
  return error;
}

Error GpuFree(KilnDevice device, void* stream, void* data) {
  bool in_capture = false;
  const auto free = [&](Gpu& gpu, const GpuDriver& driver) {
    const auto later = [=] { std::ignore = GpuFree(device, nullptr, data); };
    Capture capture;
    if (Error error = GetCapture(driver, stream, &capture)) return error;
    in_capture = capture.underway();
    if (in_capture && !GraphScratch::Get().Remove(data)) {
      return ReleaseAfterGraph(device, stream, later);
    }
    if (stream == nullptr && DefaultStreamIsBarred(driver)) {
      Postpone(later);
      return Error();
    }
    if (gpu.has_memory_pools) return driver.Check(driver.api.free_async, data, stream);
    if (Error error = driver.Check(driver.api.synchronize_stream, stream)) return error;
    return driver.Check(driver.api.free, data);
  };
  // No caller can do anything about a failure, so there is a second try. In a capture the first has
  // already handed the memory on.
  Error error = OnGpu(device, free);
  return error && !in_capture ? OnGpu(device, free) : error;
}

Error GpuReserve(KilnDevice device, size_t bytes, void** data) {
  return CallOnGpu(device, &GpuApi::allocate, data, std::max<size_t>(bytes, 1));
}

Error GpuUnreserve(KilnDevice device, void* data) {
  return CallOnGpu(device, &GpuApi::free, data) ? CallOnGpu(device, &GpuApi::free, data) : Error();
}

Error CopyToGpu(KilnDevice device, void* stream, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return {};
  return OnGpu(device, [&](Gpu& gpu, const GpuDriver& driver) {
    const auto copy = [&](void* in) {
      return driver.Check(driver.api.copy_to_device, to, from, bytes, in);
    };
    if (stream == nullptr && DefaultStreamIsBarred(driver)) return OnSideStream(gpu, copy);
    if (Error error = copy(stream)) return error;
    return driver.Check(driver.api.synchronize_stream, stream);
  });
}

Error CopyFromGpu(KilnDevice device, void* stream, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return {};
  if (Error error = CallOnGpu(device, &GpuApi::copy_to_host, to, from, bytes, stream)) return error;
  return SynchronizeStream(device, stream);
}

Error CreateStream(KilnDevice device, void** stream) {
  return CallOnGpu(device, &GpuApi::create_stream, stream, kNonBlockingStream);
}

Error SynchronizeStream(KilnDevice device, void* stream) {
  return CallOnGpu(device, &GpuApi::synchronize_stream, stream);
}

Error OrderStreams(KilnDevice device, void* working, void* waiting) {
  if (working == waiting) return {};
  return OnGpu(device, [&](Gpu& /*gpu*/, const GpuDriver& driver) {
    void* event = nullptr;
    if (Error error = driver.Check(driver.api.create_event, &event, kUntimedEvent)) return error;
    Error error = driver.Check(driver.api.record_event, event, working);
    if (!error) error = driver.Check(driver.api.wait_for_event, waiting, event, 0U);
    driver.api.destroy_event(event);
    return error;
  });
}

Error CreateEvent(KilnDevice device, void** event) {
  return CallOnGpu(device, &GpuApi::create_event, event, kUntimedEvent);
}

Error DestroyEvent(KilnDevice device, void* event) {
  return CallOnGpu(device, &GpuApi::destroy_event, event);
}

Error RecordEvent(KilnDevice device, void* event, void* stream) {
  return CallOnGpu(device, &GpuApi::record_event, event, stream);
}

Error WaitForEvent(KilnDevice device, void* event, void* waiting) {
  return CallOnGpu(device, &GpuApi::wait_for_event, waiting, event, 0U);
}

Error SynchronizeEvent(KilnDevice device, void* event) {
  return CallOnGpu(device, &GpuApi::synchronize_event, event);
}

}  // namespace kiln::runtime
