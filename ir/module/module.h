// Modules: functions over tensors, which know no target. Statements take effect in order.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/expr/expr.h"
#include "ir/expr/shape.h"
#include "ir/module/failure.h"

namespace kiln {

inline constexpr int kMaxRank = 16;

// A place in Function::tensors.
using TensorId = int;

// A parameter, a constant, the result of a stage, or the result of a call.
//
// In parameters and in results of calls, an extent or stride that is a symbol not yet bound binds
// it. Any other extent must be equal to the real one.
struct Tensor {
  DType dtype = DType::kFloat32;
  Indices shape;
  // In elements; empty means row-major. For a stage: the layout that it has if it is stored, where
  // no two elements overlap and no stride is negative. For the others: the layout that the fast
  // kernels expect.
  Indices strides;
  // A KILN_VALUE_OBJECT of the host's, which has no type or shape and which only calls can use.
  bool opaque = false;
  // Of a parameter: Function::exact_layouts, for this one alone. Arguments may overlap a written
  // one unless all that are written are exact.
  bool exact = false;
  std::string name;  // of a parameter, for messages
};

// A table of numbers that the function holds. Its shape is fixed, and nothing writes into it.
struct ConstantTensor {
  TensorId tensor;
  std::shared_ptr<const std::string> bytes;  // row-major
};

// A tensor, or a uniform scalar: kIndex or kBool (KILN_VALUE_INT), or kFloat64 (KILN_VALUE_FLOAT).
// Scalar parameters and scalar results of calls are symbols, bound there.
using Operand = std::variant<TensorId, Expr>;

// Defines every element of `result` as `value`, in terms of AxesOf(shape) and, inside reductions,
// of AxesOf(reduced, rank). Reductions do not nest in a stage, and only a stage with one has
// `reduced`. Loads stay in range wherever their guards hold.
struct Stage {
  TensorId result;
  Indices reduced;
  Expr value;
};

// What makes a write a scatter. Its indices may then come from memory, through CheckIndex(), and
// may repeat. Its cost follows the size of the source, and not that of the target.
struct Scatter {
  Combiner combiner = Combiner::kReplace;
  Expr guard;  // where it is false, or an index fails its check, nothing is written
  // Whether the result is the same in each run: of equal indices the last in row-major order
  // replaces the others, and floats are summed in a fixed order. If not, a GPU may use atomics.
  bool repeatable = true;
};

// Overwrites part of a parameter or of a stage's result: for each position p of `source`, the
// element of `target` at `indices`, which are in terms of AxesOf(source's shape), becomes
// source[p]. The indices stay in range. Except in a scatter, they read no memory and name no
// element twice.
struct Write {
  TensorId target;
  Indices indices;
  TensorId source;
  std::optional<Scatter> scatter;
};

// Calls a function of any module of the program, or one that the host registered, by KilnFunction.
// Results of a registered function may share memory with its arguments.
struct Call {
  std::string callee;
  std::vector<Operand> arguments;
  std::vector<Operand> results;
  std::vector<TensorId> writes;  // the arguments that the callee may write into
};

// Fails the call unless the uniform `condition` holds: with KILN_MISMATCH before any work if it
// mentions only the symbols of parameters, else with KILN_VALUE_ERROR where it stands.
struct Require {
  Expr condition;
  std::string message;
};

// Fails the call unless every element of the bool tensor `condition` is true. It guards no access:
// on a GPU, later statements may still run.
struct Assertion {
  TensorId condition;
  Failure failure;
};

using Statement = std::variant<Stage, Write, Call, Require, Assertion>;

struct Function {
  std::string name;
  // Shared by copies of the function. Passes work on an Import()ed copy and leave it alone.
  std::shared_ptr<ExprPool> pool = std::make_shared<ExprPool>();
  std::vector<Tensor> tensors;
  std::vector<Operand> parameters;
  std::vector<ConstantTensor> constants;
  std::vector<Statement> body;
  // Distinct results of stages or calls, or scalars.
  std::vector<Operand> results;
  // Compile only for the expected strides, aligned data and arguments that overlap no written one,
  // and answer anything else with KILN_MISMATCH. Results of calls must then arrive as declared.
  bool exact_layouts = false;
  // What is compiled in place of this function, if its text needs checks: see
  // ir/verify/guard_accesses.h.
  std::shared_ptr<const Function> guarded;
};

struct Module {
  std::vector<Function> functions;
};

// `tensor.strides`, or the row-major ones.
Indices StridesOf(ExprPool& pool, const Tensor& tensor);

// The same function in a pool of its own.
Function Clone(const Function& function);

}  // namespace kiln
