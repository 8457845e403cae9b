#include "pybind/arrays/torch_profiler.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <mutex>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "pybind/arrays/torch_shims.h"

namespace kiln::python {
namespace {

// The function's address, the kernel's name or none for a call, its tensor or place, and its bytes.
using ListedStep = std::tuple<uintptr_t, std::string, int64_t, double>;

struct StepListing {
  std::atomic<bool> is_open = false;
  std::mutex mutex;  // a backward pass has threads of its own
  std::vector<ListedStep> steps;
};

StepListing& TheListing() {
  static StepListing& listing = *new StepListing;
  return listing;
}

std::string AddToListing(ListedStep step) {
  StepListing& listing = TheListing();
  const std::scoped_lock lock(listing.mutex);
  listing.steps.push_back(std::move(step));
  return absl::StrCat("kiln step ", listing.steps.size() - 1);
}

}  // namespace

bool TorchProfilerIsOn() {
  const TorchShims* shims = TorchShims::IfLoaded();
  return shims != nullptr && shims->is_profiling != nullptr && shims->is_profiling();
}

ProfilerRange::ProfilerRange(const std::string& name) {
  TorchShims::IfLoaded()->begin_range(name.c_str(), nullptr, nullptr, 0, &handle_);
}

ProfilerRange::~ProfilerRange() {
  if (handle_ != nullptr) TorchShims::IfLoaded()->end_range(handle_);
}

ProfiledCall::ProfiledCall(KilnFunction function)
    : function_(function), is_on_(TorchProfilerIsOn()) {
  if (!is_on_) return;
  is_listed_ = TheListing().is_open;
  outer_ = current;
  current = this;
}

ProfiledCall::~ProfiledCall() {
  if (is_on_) current = outer_;
}

std::string ProfiledCall::ListCall(int64_t place) const {
  return AddToListing({reinterpret_cast<uintptr_t>(function_), "", place, 0});
}

void ProfiledCall::Begin(const runtime::ObservedStep& step) {
  const auto address = reinterpret_cast<uintptr_t>(function_);
  range_.emplace(is_listed_ ? AddToListing({address, step.name, step.tensor, step.bytes})
                            : step.name);
}

void ProfiledCall::End() noexcept { range_.reset(); }

void BindTorchProfiler(nanobind::module_& module) {
  module.def("open_listing", [] {
    TorchShims::Get();
    return !TheListing().is_open.exchange(true);
  });
  module.def("close_listing", [] {
    StepListing& listing = TheListing();
    const std::scoped_lock lock(listing.mutex);
    listing.is_open = false;
    return std::exchange(listing.steps, {});
  });
}

}  // namespace kiln::python
