// The running softmax of a row of attention, and how such states become results.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "passes/lower/binding.h"
#include "passes/lower/loop_builder.h"
#include "passes/templates/attention/attention.h"

namespace kiln::attention {

// Over some of the keys. The weights are SoftmaxTerm(score, max). Linear attention has only a sum.
struct Partial {
  Expr max;
  Expr total;  // of the weights
  Expr sum;    // of the weighted values, for one channel or a vector of them
};

inline Expr MultiplyAdd(Expr a, Expr b, Expr c) {
  return Apply(Op::kFma, {a, b, c}, Accuracy::kRelaxed);
}

Partial Merged(const std::vector<Partial>& partials, const Form& form);

// Stores the kernel's outputs for a row, which counts along the heads and then the shared axes.
void StoreResults(LoopBuilder& builder, const Kernel& kernel, const Form& form, Expr head,
                  Expr shared_row, Expr channel, const Partial& whole);

// Leaves a part's state in scratch memory, for the kernel that LowerMerge() makes.
void StorePart(LoopBuilder& builder, const Kernel& kernel, const Form& form, int parts, Expr row,
               Expr part, Expr channel, const Partial& partial);
Lowered LowerMerge(const Kernel& kernel, int parts);

// The `count` consecutive values from `first` on, which `read` fetches in the widest vectors that
// divide them.
std::vector<Expr> ReadRun(Expr first, int count, absl::FunctionRef<Expr(Expr offset)> read);

}  // namespace kiln::attention
