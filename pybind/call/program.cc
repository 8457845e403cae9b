// Compiler, Program and their functions. python/kiln/_base/program.py checks what users pass.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <span>
#include <utility>

#include "backends/compiler.h"
#include "backends/store/dump_folder.h"
#include "backends/support/log.h"
#include "backends/support/targets.h"
#include "ir/expr/status.h"
#include "pybind/call/call.h"
#include "pybind/call/function.h"
#include "pybind/support/bindings.h"
#include "pybind/support/gil.h"
#include "pybind/support/hooks.h"
#include "pybind/support/interruptible.h"
#include "runtime/gpu/device_module.h"

namespace kiln::python {
namespace {

absl::Status AddScalar(Call& call, ValueType::Kind kind, nb::handle object) {
  const Framework* framework = FrameworkOf(object);
  const bool is_float = kind == ValueType::Kind::kFloat;
  const auto refuse = [&] {
    const char* wanted = kind == ValueType::Kind::kBool ? "a bool" : "an int";
    return TypeError("must be ", is_float ? "a float" : wanted, ", not ", TypeName(object));
  };
  // An array of one element converts to a number, but on a GPU only by waiting for it.
  if (framework != nullptr && !IsNumPyScalar(object, framework)) return refuse();
  const std::optional<DType> type = framework != nullptr ? NumPyScalarType(object) : std::nullopt;
  if (framework != nullptr && !type) return refuse();
  if (is_float) {
    call.AddFloat(object, PyFloat_AsDouble(object.ptr()));
  } else if (PyBool_Check(object.ptr()) || type == DType::kBool) {
    call.AddInteger(object, PyObject_IsTrue(object.ptr()));
  } else if (kind == ValueType::Kind::kInt) {
    call.AddInteger(object, PyLong_AsLongLong(object.ptr()));
  } else {
    return refuse();
  }
  if (PyErr_Occurred() == nullptr) return absl::OkStatus();
  nb::python_error error;
  if (error.matches(PyExc_TypeError)) return refuse();
  return ValueError("does not fit 64 bits: ", Complaint(error));
}

absl::Status AddArgument(Call& call, const ValueType& parameter, nb::handle object) {
  if (parameter.kind == ValueType::Kind::kObject) {
    return TypeError("is an object that only native code can pass");
  }
  if (parameter.kind != ValueType::Kind::kTensor) return AddScalar(call, parameter.kind, object);
  Framework* framework = FrameworkOf(object);
  if (framework == nullptr) {
    return TypeError("must be an array, ", ToString(parameter), ", not ", TypeName(object));
  }
  return call.AddArray(object, *framework);
}

// An array for the only result, or a tuple with an array or None for each.
void SupplyResults(Call& call, const Signature& signature, nb::handle out) {
  if (out.is_none()) return;
  const nb::tuple arrays =
      nb::isinstance<nb::tuple>(out) ? nb::borrow<nb::tuple>(out) : nb::make_tuple(out);
  if (arrays.size() != signature.results.size()) {
    Raise(TypeError(ToString(signature), ": out needs one item for each result, but has ",
                    arrays.size()));
  }
  for (size_t i = 0; i < arrays.size(); ++i) {
    const nb::handle array = PyTuple_GET_ITEM(arrays.ptr(), i);
    if (array.is_none()) continue;
    Framework* framework = FrameworkOf(array);
    absl::Status refusal;
    if (signature.results[i].kind != ValueType::Kind::kTensor) {
      refusal = TypeError("must be None, since that result is no array");
    } else if (framework == nullptr || IsNumPyScalar(array, framework)) {
      refusal = TypeError("must be an array or None, not ", TypeName(array));
    } else {
      refusal = call.SupplyResult(i, array, *framework);
    }
    if (!refusal.ok()) Raise(Blame(signature.name, absl::StrCat("out[", i, "]"), refusal));
  }
}

// The keyword `out`, unless it gives a parameter of that name.
nb::handle OutOf(const Signature& signature, size_t positional, nb::handle kwargs) {
  if (!kwargs.is_valid()) return {};
  const auto rest =
      std::span(signature.parameters).subspan(std::min(positional, signature.parameters.size()));
  if (std::ranges::count(rest, "out", &ValueType::name) > 0) return {};
  return PyDict_GetItemString(kwargs.ptr(), "out");
}

nb::object CallFunction(nb::handle self, nb::handle args, nb::handle kwargs) {
  const EntryPoint& function = *nb::inst_ptr<BoundFunction>(self)->entry;
  const Signature& signature = function.signature;
  const size_t positional = PyTuple_GET_SIZE(args.ptr());
  const nb::handle out = OutOf(signature, positional, kwargs);
  const size_t keywords = kwargs.is_valid() ? PyDict_GET_SIZE(kwargs.ptr()) : 0;
  const size_t given = positional + keywords - (out.is_valid() ? 1 : 0);
  const size_t wanted = signature.parameters.size();
  if (given != wanted) {
    Raise(TypeError(ToString(signature), " takes ", wanted,
                    wanted == 1 ? " argument" : " arguments", ", but got ", given));
  }
  Call call;
  for (size_t i = 0; i < wanted; ++i) {
    const ValueType& parameter = signature.parameters[i];
    const nb::handle object = i < positional
                                  ? PyTuple_GET_ITEM(args.ptr(), i)
                                  : PyDict_GetItemString(kwargs.ptr(), parameter.name.c_str());
    if (!object.is_valid()) {
      Raise(TypeError(ToString(signature), " misses ", ArgumentLabel(signature, i),
                      "; the keywords given are ", nb::repr(nb::list(kwargs)).c_str()));
    }
    if (const absl::Status refusal = AddArgument(call, parameter, object); !refusal.ok()) {
      Raise(Blame(signature.name, ArgumentLabel(signature, i), refusal));
    }
  }
  if (out.is_valid()) SupplyResults(call, signature, out);
  if (!call.Run(function)) call.RaiseFailure();

  const size_t count = signature.results.size();
  if (count == 0) return nb::none();
  if (count == 1) return nb::borrow(call.result(0));
  nb::object results = nb::steal(PyTuple_New(static_cast<Py_ssize_t>(count)));
  if (!results.is_valid()) throw nb::python_error();
  for (size_t i = 0; i < count; ++i) {
    PyTuple_SET_ITEM(results.ptr(), i, call.result(i).inc_ref().ptr());
  }
  return results;
}

// A name in .kir text may hold any bytes.
nb::object Decoded(const std::string& text) {
  return nb::bytes(text.data(), text.size()).attr("decode")("utf-8", "backslashreplace");
}

// For each: its name, whether it is written, its type's name, and for a tensor its shape.
nb::list Described(const std::vector<ValueType>& types) {
  nb::list described;
  for (const ValueType& type : types) {
    nb::list shape;
    size_t symbolic = 0;
    for (const int64_t extent : type.shape) {
      shape.append(extent >= 0 ? nb::int_(extent) : Decoded(type.sizes.at(symbolic++)));
    }
    const bool is_tensor = type.kind == ValueType::Kind::kTensor;
    described.append(nb::make_tuple(Decoded(type.name), type.written,
                                    is_tensor ? std::string(Name(type.dtype)) : ToString(type),
                                    is_tensor ? nb::object(shape) : nb::none()));
  }
  return described;
}

nb::object SignatureInPython(const BoundFunction& self) {
  const Signature& signature = self.entry->signature;
  const std::string target = TargetName({.kind = signature.device});
  return PythonHooks().signature(Decoded(signature.name), target.substr(0, target.find(':')),
                                 Described(signature.parameters), Described(signature.results));
}

// From a function of a Program, or an address.
Registered RegisteredOf(nb::handle function) {
  if (!nb::isinstance<BoundFunction>(function)) {
    return {.function = std::bit_cast<KilnFunction>(nb::cast<uintptr_t>(function))};
  }
  const auto& [program, entry] = nb::cast<const BoundFunction&>(function);
  return {entry->address, std::make_shared<Program>(program), &entry->signature};
}

void BindFunction(nb::module_& module) {
  static const std::array<PyType_Slot, 2> kSlots = {
      {{Py_tp_call, reinterpret_cast<void*>(CallSlot<CallFunction>)}, {0, nullptr}}};
  nb::class_<BoundFunction>(module, "Function", nb::type_slots(kSlots.data()),
                            "A compiled function. It keeps its program alive.")
      .def_prop_ro(
          "address",
          [](const BoundFunction& self) {
            return reinterpret_cast<uintptr_t>(self.entry->address);
          },
          "The C entry point, a KilnFunction of kiln/abi.h. It is valid while this object lives.")
      .def_prop_ro("signature", SignatureInPython, "What the function takes, writes and returns.")
      .def("__repr__", [](const BoundFunction& self) {
        return absl::StrCat("<kiln function ", ToString(self.entry->signature), ">");
      });
}

struct BoundProgram {
  Program program;
  nb::dict functions;  // those that were asked for, by name
};

nb::object FindFunction(BoundProgram& self, nb::handle name) {
  if (!nb::isinstance<nb::str>(name)) {
    Raise(TypeError("a function's name is a str, not ", TypeName(name)));
  }
  if (PyObject* known = PyDict_GetItem(self.functions.ptr(), name.ptr())) return nb::borrow(known);
  const auto text =
      nb::steal<nb::bytes>(PyUnicode_AsEncodedString(name.ptr(), "utf-8", "backslashreplace"));
  if (!text.is_valid()) throw nb::python_error();
  const EntryPoint* entry = ValueOrRaise(self.program.Find({text.c_str(), text.size()}));
  nb::object function = nb::cast(BoundFunction{.program = self.program, .entry = entry});
  self.functions[name] = function;
  return function;
}

nb::dict StatsOf(const BoundProgram& self) {
  const ProgramStats& stats = self.program.stats();
  nb::dict seconds;
  for (const auto& [phase, spent] : stats.seconds) seconds[phase.c_str()] = spent;
  nb::dict result;
  result["modules"] = stats.modules;
  result["kernels"] = stats.kernels;
  result["device_compiles"] = stats.device_compiles;
  result["cache_hit"] = stats.cache_hit;
  result["seconds"] = seconds;
  return result;
}

nb::dict StatsOfProcess() {
  const ProcessStats stats = GetProcessStats();
  nb::dict result;
  result["links"] = stats.links;
  result["device_compiles"] = stats.device_compiles;
  result["kernels"] = stats.kernels;
  result["cache_hits"] = stats.cache_hits;
  return result;
}

std::string PathOf(const nb::bytes& path) { return {path.c_str(), path.size()}; }

void BindCompiler(nb::module_& module) {
  nb::class_<Compiler>(module, "Compiler")
      .def("__init__",
           [](Compiler* self, std::string_view target) {
             new (self)
                 Compiler(ValueOrRaise(WithoutGil([&] { return Compiler::Create(target); })));
           })
      .def_prop_ro("target", &Compiler::target)
      .def("register",
           [](Compiler& self, std::string_view name, nb::handle function) {
             const Registered registered = RegisteredOf(function);
             RaiseIfError(Interruptibly([&] { return self.Register(name, registered); }));
           })
      .def("add", [](Compiler& self, const Module& added, std::string_view target) {
        RaiseIfError(Interruptibly([&] { return self.Add(added, target); }));
      });
}

}  // namespace

void BindProgram(nb::module_& module) {
  BindFunction(module);
  BindCompiler(module);
  nb::class_<BoundProgram>(module, "Program")
      .def("__init__",
           [](BoundProgram* self, Compiler& compiler) {
             Program program = ValueOrRaise(Interruptibly([&] { return compiler.Link(); }));
             new (self) BoundProgram{.program = std::move(program)};
           })
      .def("__init__",
           [](BoundProgram* self, const nb::bytes& file, const nb::dict& functions) {
             const std::string path = PathOf(file);
             Registry registry;
             for (const auto& [name, function] : functions) {
               registry[nb::cast<std::string>(name)] = RegisteredOf(function);
             }
             Program program =
                 ValueOrRaise(Interruptibly([&] { return Program::Load(path, registry); }));
             new (self) BoundProgram{.program = std::move(program)};
           })
      .def("__getitem__", FindFunction, nb::arg("name").none())
      .def("__repr__", [](const BoundProgram& self) { return ToString(self.program); })
      .def_prop_ro("stats", StatsOf, "What was compiled, and the seconds that each phase took.")
      .def("_cache_key", [](const BoundProgram& self) { return self.program.stats().cache_key; })
      .def("_names",
           [](const BoundProgram& self) {
             nb::list names;
             for (const EntryPoint& entry : self.program.functions()) {
               names.append(entry.signature.name);
             }
             return names;
           })
      .def("_dump",
           [](const BoundProgram& self, const nb::bytes& directory) {
             const std::string path = PathOf(directory);
             RaiseIfError(Interruptibly([&] { return self.program.Dump(path); }));
           })
      .def("_save",
           [](const BoundProgram& self, const nb::bytes& file) {
             const std::string path = PathOf(file);
             RaiseIfError(WithoutGil([&] { return self.program.Save(path); }));
           })
      .def("_export_object",
           [](const BoundProgram& self, const nb::bytes& file, std::string_view prefix) {
             const std::string path = PathOf(file);
             RaiseIfError(Interruptibly([&] { return self.program.ExportObject(path, prefix); }));
           });
  module.def("add_to_dump",
             [](const nb::bytes& directory, const std::string& name, const std::string& text) {
               const std::string path = PathOf(directory);
               RaiseIfError(WithoutGil([&] { return WriteDumpFolder(path, {{name, text}}); }));
             });
  module.def("log", [](const nb::str& note) {
    // A user's name may hold a lone surrogate, which has no UTF-8.
    const auto text = nb::cast<nb::bytes>(note.attr("encode")("utf-8", "backslashreplace"));
    WithoutGil([&] { LogNote({text.c_str(), text.size()}); });
  });
  module.def("stats", StatsOfProcess);
  module.def("synchronize", [] { RaiseIfError(ToStatus(WithoutGil(runtime::Synchronize))); });
}

}  // namespace kiln::python
