#include "backends/jobs.h"

#include <pthread.h>

#include <exception>
#include <new>
#include <system_error>
#include <thread>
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

// False if the process may have no more threads.
template <typename Work>
bool TryStart(const Work& work, std::vector<std::jthread>& threads) {
  const runtime::HostSignalsBlocked blocked;
  try {
    threads.emplace_back(work);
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
    const auto help = [&statuses, jobs, i] {
      const CompileScope scope{CompileScope::Helper()};
      statuses[i] = Run(jobs[i]);
    };
    const bool wants_thread = i + 1 < jobs.size() && runtime::ThreadCount() > 1;
    if (!wants_thread || !TryStart(help, threads)) statuses[i] = Run(jobs[i]);
  }
  threads.clear();
  for (const absl::Status& status : statuses) KILN_RETURN_IF_ERROR(status);
  return absl::OkStatus();
}

bool HasUsualStack() {
  constexpr size_t kUsualBytes = size_t{6} << 20;
  // For the main thread, asking reads /proc/self/maps.
  thread_local const bool kIsUsual = [] {
    pthread_attr_t attributes;
    if (pthread_getattr_np(pthread_self(), &attributes) != 0) return false;
    size_t bytes = 0;
    pthread_attr_getstacksize(&attributes, &bytes);
    pthread_attr_destroy(&attributes);
    return bytes >= kUsualBytes;
  }();
  return kIsUsual;
}

}  // namespace kiln
