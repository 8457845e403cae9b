#include "runtime/gpu/gpu.h"

#include <algorithm>
#include <tuple>

#include "runtime/gpu/capture.h"
#include "runtime/gpu/driver.h"
#include "runtime/gpu/pool.h"

namespace kiln::runtime {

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
  Error error = OnGpu(device, [&](Gpu& gpu, const GpuDriver& driver) {
    // An atomic update of a narrow element takes its whole word.
    const size_t size = std::max<size_t>(bytes, (std::max<size_t>(bytes, 1) + 3) / 4 * 4);
    if (!gpu.has_memory_pools) return driver.Check(driver.api.allocate, data, size);
    GpuPool* pool = nullptr;
    if (Error failure = GpuPool::Of(gpu, &pool)) return failure;
    return pool->Allocate(stream, size, purpose, data);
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
    GpuPool* const pool = gpu.pool;
    if (in_capture && (pool == nullptr || !pool->BelongsToGpuGraph(data))) {
      return ReleaseAfterGpuGraph(device, stream, later);
    }
    if (stream == nullptr && DefaultStreamIsBarred(driver)) {
      Postpone(later);
      return Error();
    }
    if (pool != nullptr) return pool->Free(stream, data);
    if (Error error = driver.Check(driver.api.synchronize_stream, stream)) return error;
    return driver.Check(driver.api.free, data);
  };
  // No caller can do anything about a failure, so there is a second try. In a capture the first has
  // already handed the memory on.
  Error error = OnGpu(device, free);
  return error && !in_capture ? OnGpu(device, free) : error;
}

// Without a pool, freeing waits for the whole device anyway.
void NoteExport(KilnDevice device, void* data) {
  Gpu* gpu = nullptr;
  if (GetGpu(device, &gpu)) return;
  if (GpuPool* pool = gpu->pool) pool->MarkExported(data);
}

Error SettlePools() {
  for (Gpu* gpu : GpusInUse()) {
    GpuPool* const pool = gpu->pool;
    if (pool == nullptr) continue;
    const auto settle = [&](Gpu& /*gpu*/, const GpuDriver& /*driver*/) { return pool->Settle(); };
    if (Error error = OnGpu(*gpu, settle)) return error;
  }
  return {};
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

Error SynchronizeStreams(KilnDevice device) {
  return OnGpu(device, [](Gpu& /*gpu*/, const GpuDriver& driver) { return AwaitDevice(driver); });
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
