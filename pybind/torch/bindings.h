// The native half of the PyTorch backend, python/kiln/_torch.
#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// The builder, with the operations that only ATen's graphs need. Comes after BindBuilder().
void BindTorchBuilder(nanobind::module_& module);

// What the rules for random operators need.
void BindTorchRandom(nanobind::module_& module);

// The call of a compiled graph.
void BindTorchGraph(nanobind::module_& module);

// The casts of weights that autocast keeps.
void BindTorchAutocast(nanobind::module_& module);

// The check that a graph's written inputs lie apart from the others.
void BindTorchOverlap(nanobind::module_& module);

}  // namespace kiln::python
