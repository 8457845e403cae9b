// The extension kiln._core.
#include <nanobind/nanobind.h>

#include "pybind/support/bindings.h"
#include "pybind/support/errors.h"
#include "pybind/torch/bindings.h"

NB_MODULE(_core, module) {
  // Functions and programs held by globals outlive the extension, which is no leak.
  nanobind::set_leak_warnings(false);
  kiln::python::BindHooks(module);
  kiln::TranslateExceptions();
  kiln::python::PrepareForExit();
  kiln::BindBuilder(module);
  kiln::python::BindArray(module);
  kiln::python::BindProgram(module);
  kiln::python::BindDispatcher(module);
  kiln::python::BindViews(module);
  kiln::python::BindTools(module);
  kiln::python::BindCommunicators(module);
  kiln::python::BindTorchBuilder(module);
  kiln::python::BindTorchRandom(module);
  kiln::python::BindTorchGraph(module);
  kiln::python::BindTorchAutocast(module);
  kiln::python::BindTorchOverlap(module);
}
