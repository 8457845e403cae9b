// Decides which panels a kernel's operands get.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ir/expr/expr.h"
#include "passes/templates/tiled/form.h"
#include "passes/templates/tiled/gpu.h"
#include "passes/templates/tiled/gpu_panel.h"

namespace kiln::tiled {

struct Operands {
  Operands(const Form& form, const Gpu& schedule);

  int64_t SharedBytes(const Gpu& schedule) const;

  // All of their sides start at 0, and they have no buffers yet.
  std::vector<SharedPanel> panels;

  // The rest are places among those. For each dot:
  std::vector<size_t> queries;
  std::vector<size_t> keys;
  // For each sum. A gradient's values are the keys of a dot, whose panel they then use.
  std::vector<size_t> values;
  std::vector<size_t> weights;  // none if tensor cores take them from registers
  // Loads in the weights or the mask that run through memory along the keys or the rows.
  std::vector<size_t> loads;
};

// Whether a load in `value` reads consecutive elements along `axis`.
bool RunsAlong(Expr value, Expr axis);

Expr BlocksOf(const Form& form, const Gpu& schedule);

// If not, it is stored once for each row.
bool HasChannels(const Kernel& kernel, const Form& form, const Output& output);

// The 16-bit float that `value` widens, or else `value`.
Expr Unwidened(Expr value);

// Tensor cores take so many terms at a time, and a step's keys are a multiple of it.
inline constexpr int kTensorTerms = 32;

}  // namespace kiln::tiled
