// The driver's stream captures, graphs and user objects.

#include <utility>

#include "tests/simulator/control.h"
#include "tests/simulator/driver.h"

namespace kiln::simulator {
namespace {

enum CaptureMode : uint8_t { kGlobal, kThreadLocal, kRelaxed };

thread_local int thread_mode = kGlobal;
int64_t live_graphs = 0;
bool spoil_next_capture = false;

// Spoils the captures of the streams that `affected` picks, and fails if there is one.
Result Spoil(const std::function<bool(const Stream&)>& affected, Result result, const char* why) {
  bool any = false;
  for (const auto& [handle, stream] : GetDriver().streams) {
    if (stream->capture == nullptr || !affected(*stream)) continue;
    any = stream->capture->spoilt = true;
  }
  return any ? Fail(result, why) : kSuccess;
}

bool BarsDefaultStream(const Stream& stream) {
  return stream.capture != nullptr && stream.blocking && stream.device == CurrentDevice();
}

Result Destroy(Graph* graph) {
  delete graph;
  --live_graphs;
  return RefuseInCapture(/*allowed_when_relaxed=*/true);
}

}  // namespace

Result RefuseInCapture(bool allowed_when_relaxed) {
  if (allowed_when_relaxed && thread_mode == kRelaxed) return kSuccess;
  const auto forbids = [&](const Stream& stream) {
    if (!allowed_when_relaxed) return stream.device == CurrentDevice();
    const Graph& capture = *stream.capture;
    return capture.thread == std::this_thread::get_id()
               ? capture.mode != kRelaxed
               : capture.mode == kGlobal && thread_mode == kGlobal;
  };
  return Spoil(forbids, kUnsupportedInCapture, "a stream is being captured");
}

Result RefuseDefaultStream() {
  return Spoil(BarsDefaultStream, kImplicitCapture,
               "the default stream would wait for a stream that is being captured");
}

Result SpoilCapture(Graph& graph, Result result, const std::string& why) {
  graph.spoilt = true;
  return Fail(result, why);
}

extern "C" {

int64_t kiln_simulator_live_graphs() { return live_graphs; }
void kiln_simulator_spoil_next_capture() { spoil_next_capture = true; }

// It restores state, which a caller could do nothing about if it failed. It never does.
int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, thread_mode);
  return kSuccess;
}

int cuStreamBeginCapture_v2(void* handle, int mode) {
  return EnterOwnStream(handle, [&](Stream& stream) {
    if (stream.capture != nullptr) return Fail(kIllegalState, "the stream is captured already");
    stream.left_invalid = false;
    stream.capture = std::make_unique<Graph>();
    stream.capture->id = GetDriver().calls;
    stream.capture->mode = mode;
    stream.capture->spoilt = std::exchange(spoil_next_capture, false);
    stream.capture->thread = std::this_thread::get_id();
    return kSuccess;
  });
}

int cuStreamEndCapture(void* handle, void** graph) {
  *graph = nullptr;
  return EnterOwnStream(handle, [&](Stream& stream) {
    if (stream.capture == nullptr) return Fail(kIllegalState, "the stream is not captured");
    if (stream.capture->mode != kRelaxed && stream.capture->thread != std::this_thread::get_id()) {
      return Fail(kIllegalState, "another thread began the capture");
    }
    std::unique_ptr<Graph> captured = std::move(stream.capture);
    stream.left_invalid = captured->spoilt && stream.device->is_amd();
    if (captured->spoilt) return Fail(kCaptureSpoilt, "an earlier call spoilt the capture");
    *graph = captured.release();
    ++live_graphs;
    return kSuccess;
  });
}

int cuStreamGetCaptureInfo_v2(void* handle, int* status, uint64_t* id, Graph** graph,
                              void** /*dependencies*/, size_t* /*dependency_count*/) {
  return EnterContext([&](Device& /*device*/) {
    const auto found = GetDriver().streams.find(handle);
    *graph = found != GetDriver().streams.end() ? found->second->capture.get() : nullptr;
    *status = *graph == nullptr ? 0 : (*graph)->spoilt ? 2 : 1;
    if (found != GetDriver().streams.end() && found->second->left_invalid) *status = 2;
    *id = *graph != nullptr ? (*graph)->id : 0;
    return kSuccess;
  });
}

// Only of the default stream. Its failure is an answer, so none is injected.
int cuStreamIsCapturing(void* handle, int* status) {
  const std::scoped_lock lock(GetDriver().mutex);
  if (handle != nullptr) return Fail(kInvalidValue, "only the default stream is simulated");
  *status = 0;
  for (const auto& [other, stream] : GetDriver().streams) {
    if (BarsDefaultStream(*stream)) return Fail(kImplicitCapture, "a stream is being captured");
  }
  return kSuccess;
}

int cuGraphGetNodes(Graph* graph, void** /*nodes*/, size_t* count) {
  return Enter([&] {
    *count = graph->work.size();
    return kSuccess;
  });
}

// An executable graph is a copy, with its own references to the user objects.
int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long /*flags*/) {
  return EnterContext([&](Device& /*device*/) {
    if (const Result refused = RefuseInCapture(/*allowed_when_relaxed=*/true)) return refused;
    *executable = new Graph(*graph);
    ++live_graphs;
    return kSuccess;
  });
}

int cuGraphLaunch(Graph* graph, void* stream) {
  return Enter([&] {
    const auto found = GetDriver().streams.find(stream);
    if (found != GetDriver().streams.end() && found->second->capture != nullptr) {
      return SpoilCapture(*found->second->capture, kUnsupportedInCapture,
                          "a graph is launched in a capture");
    }
    if (std::exchange(graph->launched, true) && !graph->unfreed.empty()) {
      return Fail(kInvalidValue, "the graph's last launch left memory allocated");
    }
    Record(GetDriver().launches, "graph " + std::to_string(graph->work.size()) + " 0 0 " +
                                     std::to_string(reinterpret_cast<uintptr_t>(stream)));
    for (const auto& work : graph->work) {
      if (const Result failure = work()) return failure;
    }
    return kSuccess;
  });
}

// A caller could do nothing about a failure of these two, so none is injected.
int cuGraphDestroy(Graph* graph) {
  const std::scoped_lock lock(GetDriver().mutex);
  return Destroy(graph);
}

int cuGraphExecDestroy(Graph* executable) { return cuGraphDestroy(executable); }

// A user object has one reference, which moves to a graph or is released. Its destructor runs
// under the driver's lock, so one that calls the driver hangs, as it may with a real one.
int cuUserObjectCreate(UserObject** object, void* data, void (*destroy)(void*), unsigned references,
                       unsigned flags) {
  return Enter([&] {
    if (references != 1 || flags != 1) return Fail(kInvalidValue, "unsupported user object");
    *object = new UserObject(data, destroy);
    return kSuccess;
  });
}

int cuUserObjectRelease(UserObject* object, unsigned /*count*/) {
  delete object;
  return kSuccess;
}

int cuGraphRetainUserObject(Graph* graph, UserObject* object, unsigned /*count*/,
                            unsigned /*flags*/) {
  return Enter([&] {
    graph->objects.push_back(*object);
    delete object;
    return kSuccess;
  });
}

}  // extern "C"

}  // namespace kiln::simulator
