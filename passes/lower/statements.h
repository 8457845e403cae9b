// Walks and rewrites of the statements of a lowered kernel.
#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "ir/expr/traverse.h"
#include "ir/lowered/loop.h"

namespace kiln {

// Nested ones too, in order.
void ForEachStatement(Body& body, absl::FunctionRef<void(LoopStatement&)> visit);

// Rebuilds `body` in `pool`. `moved` has what stands there for its scalars, block and thread, and
// `buffers` their new numbers. Those of its failures rise by `first_failure`.
void MoveBody(Body& body, ExprPool& pool, ExprMap& moved, std::span<const int> buffers,
              int first_failure);

}  // namespace kiln
