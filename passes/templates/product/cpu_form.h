// What scheduling and lowering a product on a CPU both know of it.
#pragma once

#include <optional>
#include <vector>

#include "passes/kernel/kernel.h"
#include "passes/templates/product/contraction.h"

namespace kiln::product {

struct CpuForm : Contraction {
  // If set, there is one axis of columns, and the weights are contiguous along it. Otherwise they
  // are along the last reduced axis.
  bool along_columns = false;
  Expr lanes;   // that axis
  Expr across;  // the other of the two

  // The loads that bring the bulk of a sum's weights.
  std::vector<Expr> Streams(const std::vector<Pair>& sum) const;
};

// Nothing unless the weights are contiguous in one of those ways.
std::optional<CpuForm> CpuFormOf(const Kernel& kernel);

}  // namespace kiln::product
