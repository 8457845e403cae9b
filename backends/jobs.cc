#include "backends/jobs.h"

#include <pthread.h>
#include <sys/mman.h>

#include <exception>
#include <future>
#include <new>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "backends/compile_scope.h"
#include "ir/status.h"
#include "runtime/threads.h"

namespace kiln {
namespace {

// An exception that left a thread would end the process.
absl::Status Run(const Job& job) {
  try {
    return job();
  } catch (const std::bad_alloc&) {
    return OutOfMemoryWhileCompiling();
  } catch (const std::exception& exception) {
    return InternalError(exception.what());
  }
}

// Takes the attributes that `get` fills in. 0 if it fails.
template <typename Get>
size_t StackBytes(const Get& get) {
  pthread_attr_t attributes;
  if (get(&attributes) != 0) return 0;
  size_t bytes = 0;
  pthread_attr_getstacksize(&attributes, &bytes);
  pthread_attr_destroy(&attributes);
  return bytes;
}

bool HasRoomForThread() {
  constexpr size_t kBeyondStack = size_t{4} << 20;
  const size_t bytes = StackBytes(pthread_getattr_default_np) + kBeyondStack;
  void* room = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return room != MAP_FAILED && munmap(room, bytes) == 0;
}

// False if the process may have no more threads.
//
// A thread gets the thread-local data of a loaded library when it first uses it, and the C library
// ends the process if there is no memory then. So it does that at once, while there is room.
bool TryStart(const Job& job, absl::Status& status, std::vector<std::jthread>& threads) {
  if (!HasRoomForThread()) return false;
  const runtime::HostSignalsBlocked blocked;
  try {
    std::promise<int> promise;
    const std::future<int> started = promise.get_future();
    threads.emplace_back([&job, &status, promise = std::move(promise)]() mutable {
      const CompileScope scope{CompileScope::Helper()};
      promise.set_value(std::uncaught_exceptions());  // which uses the C++ library's
      status = Run(job);
    });
    started.wait();
    return true;
  } catch (const std::system_error&) {
    return false;
  }
}

}  // namespace

absl::Status RunJobs(std::span<const Job> jobs) {
  std::vector<absl::Status> statuses(jobs.size());
  std::vector<std::jthread> threads;
  threads.reserve(jobs.size());
  for (size_t i = 0; i < jobs.size(); ++i) {
    const bool wants_thread = i + 1 < jobs.size() && runtime::ThreadCount() > 1;
    if (!wants_thread || !TryStart(jobs[i], statuses[i], threads)) statuses[i] = Run(jobs[i]);
  }
  threads.clear();
  for (const absl::Status& status : statuses) KILN_RETURN_IF_ERROR(status);
  return absl::OkStatus();
}

bool HasUsualStack() {
  // For the main thread, asking reads /proc/self/maps.
  thread_local const size_t kOwnBytes = StackBytes(
      [](pthread_attr_t* attributes) { return pthread_getattr_np(pthread_self(), attributes); });
  return kOwnBytes >= StackBytes(pthread_getattr_default_np) / 4 * 3;
}

}  // namespace kiln
