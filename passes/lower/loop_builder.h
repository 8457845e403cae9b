// Writes the statements of a lowered kernel.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "ir/lowered/loop.h"
#include "passes/kernel/kernel.h"

namespace kiln {

// A lowered kernel and how to launch it, in terms of the symbols and buffers of the Kernel.
struct Lowered {
  LoopFunction function;
  std::vector<int> buffers;
  std::vector<Expr> scalars;
  Expr blocks;
  Expr threads;
};

class LoopBuilder {
 public:
  using Values = std::vector<Expr>;

  // `threads` is null on a CPU.
  LoopBuilder(const Kernel& kernel, Expr blocks, Expr threads);

  ExprPool& pool() const { return *kernel_.pool; }
  Expr block() const { return IntegerOf(blocks_) == 1 ? pool().Index(0) : block_; }
  Expr thread() const { return thread_; }

  void Evaluate(Expr value);
  void Store(int buffer, Expr offset, Expr value, Expr guard,
             Combiner combiner = Combiner::kReplace);
  void Prefetch(int buffer, Expr offset, Expr guard = {});
  void Barrier(bool cluster = false);
  void WarpBarrier();
  // Until here the kernel has only loaded. Without this call, it waits at its start.
  void AwaitEarlierKernels();

  // A statement that the others do not write.
  void Add(LoopStatement statement);

  int AddLocal(DType type, int64_t elements, int alignment = 16);
  Expr Read(int buffer, Expr offset, Expr guard, Expr peer = {});
  Expr Read(kiln::Read::Kind kind, int buffer, Expr offset, Expr guard);

  void If(Expr condition, absl::FunctionRef<void()> body);

  // Loops over [0, count). One that is known to run once or never leaves no loop behind.
  void For(Expr count, absl::FunctionRef<void(Expr counter)> body);
  // The same, carrying values of `lanes` lanes from each turn to the next. Returns the last ones.
  Values For(Expr count, const Values& initial, int lanes,
             absl::FunctionRef<Values(Expr counter, const Values& carried)> body);
  // The same, with a number of lanes for each value.
  Values For(Expr count, const Values& initial, const std::vector<int>& lanes,
             absl::FunctionRef<Values(Expr counter, const Values& carried)> body);

  // Moves the statements to a pool of their own. What is uniform becomes a parameter, for the host
  // to compute once, and buffers that nothing accesses are left out.
  Lowered Finish() &&;

 private:
  Expr NewCounter(Expr count) const;

  const Kernel& kernel_;
  Expr blocks_;
  Expr threads_;
  Expr block_;
  Expr thread_;
  std::vector<Buffer> buffers_;
  std::vector<Body> open_;  // the innermost is last
};

}  // namespace kiln
