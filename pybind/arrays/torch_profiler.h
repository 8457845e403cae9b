// Shows Kiln's work to torch.profiler. While that is off, a call only asks whether it is.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <string>

#include "kiln/abi.h"
#include "runtime/support/step_observer.h"

namespace kiln::python {

// For this thread. False until Kiln has met PyTorch.
bool TorchProfilerIsOn();

// An event of the profiler's, which must be on, for as long as this lives.
class ProfilerRange {
 public:
  explicit ProfilerRange(const std::string& name);
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange();

 private:
  void* handle_ = nullptr;
};

// Makes an event of each kernel that `function` runs while this lives, if the profiler is on.
//
// For `kiln.profile` the steps are also listed, and an event is named by its step's number.
class ProfiledCall final : runtime::StepObserver {
 public:
  explicit ProfiledCall(KilnFunction function);
  ProfiledCall(const ProfiledCall&) = delete;
  ProfiledCall& operator=(const ProfiledCall&) = delete;
  ~ProfiledCall();

  bool is_listed() const { return is_listed_; }
  // Lists a call to PyTorch, by its place among the graph's. Returns the name for its event.
  std::string ListCall(int64_t place) const;

 private:
  void Begin(const runtime::ObservedStep& step) override;
  void End() noexcept override;

  KilnFunction function_;
  bool is_on_;
  bool is_listed_ = false;
  StepObserver* outer_ = nullptr;
  std::optional<ProfilerRange> range_;
};

void BindTorchProfiler(nanobind::module_& module);

}  // namespace kiln::python
