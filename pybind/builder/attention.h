// Attention and its gradient, as methods of the builder.
#pragma once

#include "pybind/builder/builder.h"

namespace kiln {

void BindAttention(nb::class_<PyBuilder>& builder);

}  // namespace kiln
