// The host part of a function: what its native stub does between binding arguments and returning.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "ir/lowered/loop.h"
#include "ir/module/module.h"

namespace kiln {

// Expressions in steps are uniform: constants, symbols, StrideOf() and AddressOf(), under
// arithmetic on indices, bools, 32- and 64-bit integers and float64, and casts of those to float32.
struct Step;
using Steps = std::vector<Step>;

// Gives a tensor memory for its shape and strides. A result of the function that the caller
// supplied is checked and used instead.
struct Allocate {
  TensorId tensor;
  bool scratch;  // KILN_FOR_SCRATCH
};

// Hands the memory of the scratch tensor `from`, which is dead, to a scratch tensor of the same
// size.
struct Reuse {
  TensorId tensor;
  TensorId from;
};

// Releases an allocated tensor, a call's result or a KILN_DISPOSABLE argument after its last use.
struct Free {
  TensorId tensor;
};

// Runs a kernel, unless `blocks` is 0. Equal kernels of a program are one pointer.
// If the kernel has several members, `buffers` and `scalars` list those of each in turn, and each
// member's scalars end with the number of the block after its last.
struct Launch {
  std::shared_ptr<const LoopFunction> kernel;
  std::vector<TensorId> buffers;
  std::vector<Expr> scalars;
  Expr blocks;
  Expr threads;  // 1 on a CPU, where a single block runs on the calling thread
  Expr bytes;    // read and written, for people
  // The kernel may start while the function's earlier launches run, back to its last call: none of
  // them writes a buffer that it reads early.
  bool dependent = false;
};

// Defines `tensor`, with its declared shape and strides, as a KILN_VIEW of the memory of `base`
// that starts `offset` elements in. Only calls use it, and it is never freed.
struct View {
  TensorId tensor;
  TensorId base;
  Expr offset;
};

// Runs the steps of the first case whose condition holds. The last condition is true.
struct Choose {
  struct Case {
    Expr condition;
    Steps steps;
  };
  std::vector<Case> cases;
};

// A Call checks its results against their declarations and binds their symbols. A Require here
// fails with KILN_VALUE_ERROR.
struct Step : std::variant<Allocate, Reuse, Free, Launch, View, Choose, Call, Require> {
  using variant::variant;
};

struct HostFunction {
  // The name, pool, parameters, results and tensors, scratch ones included. It has no body.
  Function interface;
  std::vector<TensorId> written;  // the parameters that it writes into
  // Checked once the arguments are bound; a failure is KILN_MISMATCH.
  std::vector<Require> requirements;
  Steps steps;
  // If set, runs in place of `steps` when a written argument may share memory with another
  // argument. If not, such a call is KILN_MISMATCH.
  std::optional<Steps> overlapping_steps;
};

// Calls `visit` on every step, those inside a Choose too.
void ForEachStep(const HostFunction& function, absl::FunctionRef<void(const Step&)> visit);

}  // namespace kiln
