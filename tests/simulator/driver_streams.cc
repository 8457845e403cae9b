// The driver's streams and events.

#include "tests/simulator/driver.h"

namespace kiln::simulator {
namespace {

struct Event {
  void* stream = nullptr;
  uint64_t capture = 0;  // the id of the one that it was recorded in
};

std::string Number(void* stream) { return std::to_string(reinterpret_cast<uintptr_t>(stream)); }

}  // namespace

extern "C" {

int cuStreamCreate(void** handle, unsigned flags) {
  return EnterContext([&](Device& device) {
    auto stream = std::make_unique<Stream>(Stream{&device, /*blocking=*/flags == 0, nullptr});
    *handle = stream.get();
    GetDriver().streams[*handle] = std::move(stream);
    return kSuccess;
  });
}

int cuStreamDestroy_v2(void* handle) {
  return EnterOwnStream(handle, [&](Stream& /*stream*/) {
    GetDriver().streams.erase(handle);
    return kSuccess;
  });
}

int cuStreamSynchronize(void* stream) {
  return EnterStream(stream, [](Device& device, Graph* graph) {
    device.pool_unobserved = 0;
    return graph == nullptr
               ? RefuseInCapture(/*allowed_when_relaxed=*/true)
               : SpoilCapture(*graph, kUnsupportedInCapture, "the stream is being captured");
  });
}

int cuStreamWaitEvent(void* stream, Event* event, unsigned /*flags*/) {
  return EnterStream(stream, [&](Device& /*device*/, Graph* graph) {
    if (graph != nullptr && event->capture != graph->id) {
      return SpoilCapture(*graph, kCaptureIsolation, "a capture waits for work outside it");
    }
    if (graph == nullptr && event->capture != 0) {
      return Fail(kUnsupportedInCapture, "the simulator captures one stream at a time");
    }
    Record(GetDriver().waits, Number(event->stream) + " " + Number(stream));
    return kSuccess;
  });
}

int cuEventCreate(Event** event, unsigned /*flags*/) {
  return EnterContext([&](Device& /*device*/) {
    *event = new Event;
    return kSuccess;
  });
}

int cuEventDestroy_v2(Event* event) {
  delete event;
  return kSuccess;
}

int cuEventRecord(Event* event, void* stream) {
  return EnterStream(stream, [&](Device& /*device*/, Graph* graph) {
    *event = {stream, graph != nullptr ? graph->id : 0};
    return kSuccess;
  });
}

int cuEventSynchronize(Event* event) {
  return EnterContext([&](Device& device) {
    // As on ROCm 6.2 and 6.3, which look at the event's stream and not at the event.
    const auto found = GetDriver().streams.find(event->stream);
    if (device.is_amd() && found != GetDriver().streams.end() && found->second->capture) {
      return SpoilCapture(*found->second->capture, kUnsupportedInCapture,
                          "the event's stream is being captured");
    }
    device.pool_unobserved = 0;
    return RefuseInCapture(/*allowed_when_relaxed=*/true);
  });
}

int cuLaunchHostFunc(void* stream, void (*function)(void*), void* data) {
  return EnterStream(stream, [&](Device& /*device*/, Graph* graph) {
    const auto run = [=] {
      function(data);
      return kSuccess;
    };
    if (graph == nullptr) return run();
    graph->work.emplace_back(run);
    return kSuccess;
  });
}

}  // extern "C"

}  // namespace kiln::simulator
