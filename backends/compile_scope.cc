#include "backends/compile_scope.h"

#include <pthread.h>

namespace kiln {
namespace {

// Scopes share it, and a fork or the exit has it alone. A writer goes first, or threads that
// compile in turn would keep it waiting for ever.
constexpr pthread_rwlock_t kUnlocked = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
pthread_rwlock_t lock = kUnlocked;

thread_local int depth = 0;

// A fork from inside a scope is a vendor's library about to run a program. It cannot wait.
[[maybe_unused]] const int kForkHandlers = pthread_atfork(
    [] {
      if (depth == 0) pthread_rwlock_wrlock(&lock);
    },
    [] {
      if (depth == 0) pthread_rwlock_unlock(&lock);
    },
    [] {
      if (depth == 0) lock = kUnlocked;
    });

// Made beforehand, since making a status takes memory. Copies share it.
const absl::Status* const kOutOfMemory =
    new absl::Status(absl::ResourceExhaustedError("out of memory while compiling"));

}  // namespace

CompileScope::CompileScope(Helper) {
  ++depth;
  std::fegetenv(&host_environment_);
  std::fesetenv(FE_DFL_ENV);
}

CompileScope::CompileScope() : CompileScope(Helper()) {
  locked_ = depth == 1;
  if (locked_) pthread_rwlock_rdlock(&lock);
}

CompileScope::~CompileScope() {
  std::fesetenv(&host_environment_);
  --depth;
  if (locked_) pthread_rwlock_unlock(&lock);
}

void EndCompilesForExit() {
  if (depth++ == 0) pthread_rwlock_wrlock(&lock);
}

absl::Status OutOfMemoryWhileCompiling() { return *kOutOfMemory; }

}  // namespace kiln
