// Lets a profiler see the kernels that functions run on its thread.
#pragma once

#include <cstdint>

namespace kiln::runtime {

// A launch, or a product that is offered to a library.
struct ObservedStep {
  const char* name;
  int32_t tensor;  // one that it stores, by its place in the function; or -1
  double bytes;    // read and written; 0 if unknown
};

class StepObserver {
 public:
  // On a GPU, these enclose only the launch.
  virtual void Begin(const ObservedStep& step) = 0;
  virtual void End() noexcept = 0;

  static inline constinit thread_local StepObserver* current = nullptr;

 protected:
  ~StepObserver() = default;
};

}  // namespace kiln::runtime
