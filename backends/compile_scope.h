// What stands between the compiler and the process that it is a guest in.
#pragma once

#include <cfenv>
#include <new>

#include "absl/status/status.h"
#include "ir/headroom.h"

namespace kiln {

// A thread's stay in the compiler, LLVM or a device compiler. Scopes nest, and any number of
// threads may be in one.
//
// Those libraries have locks and half-made statics that a child must not inherit, so a fork waits
// until no other thread is in a scope. The floating-point mode is the default one meanwhile: the
// host's must not change the code, which the disk cache hands to other processes.
class CompileScope {
 public:
  // For a thread that another one, which is in a scope, starts and joins.
  struct Helper {};

  CompileScope();
  explicit CompileScope(Helper);
  CompileScope(const CompileScope&) = delete;
  CompileScope& operator=(const CompileScope&) = delete;
  ~CompileScope();

 private:
  bool locked_ = false;
  std::fenv_t host_environment_ = {};
};

// Waits until no other thread is in a scope, and keeps all others out for good. After this the
// static destructors of the compilers may run.
void EndCompilesForExit();

absl::Status OutOfMemoryWhileCompiling();

// Runs `work`, which returns a Status or a StatusOr, as every entry into the compiler must.
template <typename Work>
auto InCompiler(const Work& work) -> decltype(work()) {
  const CompileScope scope;
  const Headroom headroom;
  try {
    RequireHeadroom();
    return work();
  } catch (const std::bad_alloc&) {
    return OutOfMemoryWhileCompiling();
  }
}

}  // namespace kiln
