// What the extension needs of Python code. It imports nothing: the package hands these over, in
// python/kiln/_hooks.py, so every dependency between modules can be seen in Python's imports.
#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

struct Hooks {
  nanobind::object errors;      // the module with Kiln's exceptions
  nanobind::object array_type;  // the class that users see, derived from the native Array
  nanobind::object asarray;
  nanobind::object hand_over;  // (array, like) gives an array of the library of `like`

  // Each takes no argument, and returns that library's module.
  nanobind::object torch;
  nanobind::object cupy;

  nanobind::object numpy_dtype;   // takes a name; throws for bfloat16 without ml_dtypes
  nanobind::object torch_compat;  // the module that knows PyTorch's private interfaces
  nanobind::object from_torch;    // (exported program, name) gives a Module
  nanobind::object signature;     // (name, device, parameters, results) gives a function's

  // The PyTorch backend adds these when it is imported.
  nanobind::object restride;     // (tensor, strides) gives a copy
  nanobind::object replay_pool;  // (device, stream) gives the memory of the graphs captured there
};

// Needs the GIL.
const Hooks& PythonHooks();

}  // namespace kiln::python
