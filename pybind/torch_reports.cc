#include "pybind/torch_reports.h"

#include <exception>
#include <utility>

#include "pybind/errors.h"

namespace kiln::python {
namespace {

// The stable interface has nothing for warnings. Without these, ATen prints them.
struct WarningHandler {
  void (*construct)(void* handler);
  void (*destroy)(void* handler);  // issues the warnings, and may throw
  void (*restore_error)(const std::exception_ptr& thrown);
};

const WarningHandler& FindWarningHandler(const TorchShims& shims) {
  static const WarningHandler found = [&] {
    WarningHandler handler = {};
    const auto find = [&]<typename Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(shims.Find(name));
      return function != nullptr;
    };
    const bool complete =
        find(handler.construct, "_ZN5torch16PyWarningHandlerC1Ev") &&
        find(handler.destroy, "_ZN5torch16PyWarningHandlerD1Ev") &&
        find(handler.restore_error,
             "_ZN5torch29translate_exception_to_pythonERKNSt15__exception_ptr13exception_ptrE");
    return complete ? handler : WarningHandler{};
  }();
  return found;
}

}  // namespace

// NOLINTNEXTLINE(*-member-init): PyTorch's constructor fills the handler.
TorchReports::TorchReports() {
  if (shims_.print_failures != nullptr) printed_ = shims_.print_failures(false);
  if (const auto construct = FindWarningHandler(shims_).construct) {
    construct(handler_.data());
    collecting_ = true;
  }
}

TorchReports::~TorchReports() {
  if (shims_.print_failures != nullptr) shims_.print_failures(printed_);
  try {
    Finish();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the call has failed already, for a better reason
  }
}

void TorchReports::Finish() {
  if (!std::exchange(collecting_, false)) return;
  const WarningHandler& handler = FindWarningHandler(shims_);
  try {
    handler.destroy(handler_.data());
  } catch (const std::exception&) {
    if (PyErr_Occurred() == nullptr) handler.restore_error(std::current_exception());
    throw nb::python_error();
  }
}

}  // namespace kiln::python
