#include "pybind/support/hooks.h"

#include "pybind/support/bindings.h"

namespace kiln::python {
namespace {

// Never destroyed, since the interpreter is gone by then.
Hooks& MutableHooks() {
  static Hooks& hooks = *new Hooks;
  return hooks;
}

}  // namespace

const Hooks& PythonHooks() { return MutableHooks(); }

void BindHooks(nanobind::module_& module) {
  nanobind::class_<Hooks>(module, "Hooks")
      .def_rw("errors", &Hooks::errors)
      .def_rw("array_type", &Hooks::array_type)
      .def_rw("asarray", &Hooks::asarray)
      .def_rw("hand_over", &Hooks::hand_over)
      .def_rw("torch", &Hooks::torch)
      .def_rw("cupy", &Hooks::cupy)
      .def_rw("numpy_dtype", &Hooks::numpy_dtype)
      .def_rw("torch_compat", &Hooks::torch_compat)
      .def_rw("from_torch", &Hooks::from_torch)
      .def_rw("signature", &Hooks::signature)
      .def_rw("restride", &Hooks::restride)
      .def_rw("replay_pool", &Hooks::replay_pool);
  module.attr("hooks") = nanobind::cast(&MutableHooks(), nanobind::rv_policy::reference);
}

}  // namespace kiln::python
