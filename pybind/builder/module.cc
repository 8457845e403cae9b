// kiln.Module.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_join.h"
#include "ir/expr/status.h"
#include "ir/text/print.h"
#include "ir/verify/read.h"
#include "ir/verify/verify.h"
#include "pybind/builder/builder.h"
#include "pybind/support/hooks.h"
#include "pybind/support/interruptible.h"

namespace kiln {
namespace {

Module Parse(nb::handle text) {
  const bool is_str = nb::isinstance<nb::str>(text);
  if (!is_str && !nb::isinstance<nb::bytes>(text)) {
    Raise(TypeError("Module.parse takes .kir text as str or bytes, not ",
                    std::string(TypeName(text)), "; read a file with Path.read_bytes()"));
  }
  const auto bytes = nb::borrow<nb::bytes>(is_str ? text.attr("encode")("utf-8", "surrogatepass")
                                                  : nb::borrow(text));
  const std::string_view view(bytes.c_str(), bytes.size());
  return ValueOrRaise(python::Interruptibly([&] { return ReadModule(view); }));
}

nb::tuple FunctionNames(const Module& module) {
  nb::list names;
  for (const Function& function : module.functions) {
    const nb::bytes name(function.name.data(), function.name.size());
    names.append(name.attr("decode")("utf-8", "backslashreplace"));
  }
  return nb::tuple(names);
}

// Turns the function's last parameters into constants with these elements, row-major.
Module WithConstants(Module module, const std::vector<nb::bytes>& tables) {
  Function& function = module.functions.at(0);
  const size_t kept = function.parameters.size() - tables.size();
  for (size_t i = 0; i < tables.size(); ++i) {
    const TensorId id = std::get<TensorId>(function.parameters.at(kept + i));
    function.tensors[id].strides.clear();
    function.constants.push_back(
        {id, std::make_shared<const std::string>(tables[i].c_str(), tables[i].size())});
  }
  function.parameters.resize(kept);
  RaiseIfError(Verify(module));
  return module;
}

Module WithExactParameters(Module module, const std::vector<size_t>& positions) {
  Function& function = module.functions.at(0);
  for (const size_t position : positions) {
    function.tensors[std::get<TensorId>(function.parameters.at(position))].exact = true;
  }
  return module;
}

std::string Describe(const Module& module) {
  const auto name = [](std::string* out, const Function& f) { *out += " " + Quoted(f.name); };
  return "<kiln.Module" + absl::StrJoin(module.functions, ",", name) + ">";
}

}  // namespace

void BindModule(nb::module_& module) {
  module.attr("MAX_SIZE") = Facts::kMaxSize;
  const auto text = [](const Module& self) { return ToString(self); };
  nb::class_<Module>(module, "Module",
                     "Functions over tensors, for any target. `str(module)` is its .kir text.")
      .def("__init__",
           [](Module* /*self*/, const nb::args& /*args*/, const nb::kwargs& /*kwargs*/) {
             Raise(TypeError("a Module comes from function.module(...) or Module.parse(text)"));
           })
      .def_static("parse", Parse, nb::arg("text").none(), "Reads and verifies .kir text.")
      .def_static(
          "from_torch",
          [](nb::handle exported, nb::handle name) {
            return python::PythonHooks().from_torch(exported, name);
          },
          nb::arg("exported").none(), nb::arg("name").none() = "forward",
          "The function of a torch.export.ExportedProgram. It takes the inputs of the program's "
          "graph_signature, in order.")
      .def("_with_constants", WithConstants)
      .def("_with_exact_parameters", WithExactParameters)
      .def_prop_ro("functions", FunctionNames, "The names of the functions, in order.")
      .def("__str__", text)
      .def("__repr__", Describe)
      .def("__hash__", [=](const Module& self) { return nb::hash(nb::cast(text(self))); })
      .def(
          "__eq__",
          [=](const Module& self, const Module& other) { return text(self) == text(other); },
          nb::is_operator())
      .def("__getstate__", text)
      .def("__setstate__", [](Module& self, nb::handle state) { new (&self) Module(Parse(state)); })
      .attr("__module__") = "kiln";
}

}  // namespace kiln
