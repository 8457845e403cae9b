#include "passes/lower/loop_builder.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "ir/expr/build.h"
#include "ir/expr/reducer.h"
#include "ir/expr/traverse.h"
#include "passes/lower/statements.h"

namespace kiln {
namespace {

// The host has no business with 8- and 16-bit arithmetic.
bool HostComputes(Expr node) {
  return node->uniform && node->op != Op::kConstant &&
         (node->dtype == DType::kBool || ByteSize(node->dtype) >= 4);
}

// Numbers the buffers in use from 0, in their old order. Returns -1 for the others.
std::vector<int> KeepUsedBuffers(std::vector<Buffer> buffers, const std::vector<Expr>& nodes,
                                 Lowered& lowered) {
  std::vector<bool> used(buffers.size());
  for (Expr node : nodes) {
    if (node->op == Op::kLoad) used[node->payload] = true;
  }
  ForEachStatement(lowered.function.body, [&](LoopStatement& statement) {
    if (const auto* store = std::get_if<Store>(&statement)) {
      used[store->buffer] = true;
      buffers[store->buffer].written = true;
    } else if (const auto* prefetch = std::get_if<Prefetch>(&statement)) {
      used[prefetch->buffer] = true;
    } else if (const auto* read = std::get_if<Read>(&statement)) {
      used[read->buffer] = true;
      buffers[read->buffer].written |=
          read->kind == Read::Kind::kTicket || read->kind == Read::Kind::kAwait;
    }
  });
  std::vector<int> numbers(buffers.size(), -1);
  for (size_t b = 0; b < buffers.size(); ++b) {
    if (!used[b] && buffers[b].space != Space::kLocal) continue;
    numbers[b] = static_cast<int>(lowered.function.buffers.size());
    lowered.function.buffers.push_back(buffers[b]);
    if (buffers[b].space == Space::kParameter) lowered.buffers.push_back(static_cast<int>(b));
  }
  return numbers;
}

// A GPU has no instruction for division, and a CPU none for vectors.
void AddReciprocals(Lowered& lowered) {
  LoopFunction& function = lowered.function;
  std::vector<Expr> roots;
  ForEachExpr(std::as_const(function.body), [&](Expr root) { roots.push_back(root); });
  absl::flat_hash_set<Expr> divisors;
  for (Expr node : PostOrder(roots)) {
    const bool divides = node->op == Op::kFloorDiv || node->op == Op::kMod;
    if (divides && node->dtype == DType::kIndex && !node->uniform && node[1]->facts.min >= 0 &&
        (function.thread || node->lanes > 1)) {
      divisors.insert(node[1]);
    }
  }
  for (size_t s = 0, count = function.scalars.size(); s < count; ++s) {
    if (!divisors.contains(function.scalars[s])) continue;
    const Expr divisor = Cast(DType::kUInt64, lowered.scalars[s]);
    lowered.scalars.push_back(Apply(Op::kTruncDiv, {IntegerLike(divisor, INT64_MIN), divisor}) + 1);
    function.scalars.push_back(function.pool->NewSymbol(DType::kUInt64, {}, {}));
    function.reciprocals.emplace_back(function.scalars[s], function.scalars.back());
  }
}

}  // namespace

LoopBuilder::LoopBuilder(const Kernel& kernel, Expr blocks, Expr threads)
    : kernel_(kernel),
      blocks_(blocks),
      threads_(threads),
      block_(NewCounter(blocks)),
      thread_(threads ? NewCounter(threads) : Expr()),
      buffers_(kernel.buffers),
      open_(1) {}

Expr LoopBuilder::NewCounter(Expr count) const {
  const int64_t most = std::clamp<int64_t>(count->facts.max, 2, Facts::kMaxSize);
  return pool().NewVariable(DType::kIndex, 1, {.min = 0, .max = most - 1});
}

void LoopBuilder::Evaluate(Expr value) {
  if (!value->operands.empty() && !HostComputes(value))
    open_.back().emplace_back(kiln::Evaluate{value});
}

void LoopBuilder::Store(int buffer, Expr offset, Expr value, Expr guard, Combiner combiner) {
  if (IsFalse(guard)) return;
  if (buffers_[buffer].space == Space::kNowhere) {
    Evaluate(value);
  } else if (combiner != Combiner::kReplace && !threads_) {
    Store(buffer, offset, Combined(combiner, Read(buffer, offset, guard), value), guard);
  } else {
    open_.back().emplace_back(kiln::Store{buffer, offset, value, guard, combiner});
  }
}

void LoopBuilder::Prefetch(int buffer, Expr offset, Expr guard) {
  open_.back().emplace_back(kiln::Prefetch{buffer, offset, guard ? guard : pool().Bool(true)});
}

void LoopBuilder::Barrier(bool cluster) { open_.back().emplace_back(kiln::Barrier{cluster}); }

void LoopBuilder::WarpBarrier() { open_.back().emplace_back(kiln::Barrier{.warp = true}); }

void LoopBuilder::AwaitEarlierKernels() {
  open_.back().emplace_back(kiln::Barrier{.earlier_kernels = true});
}

void LoopBuilder::Add(LoopStatement statement) { open_.back().push_back(std::move(statement)); }

int LoopBuilder::AddLocal(DType type, int64_t elements, int alignment) {
  buffers_.push_back(
      {.dtype = type, .space = Space::kLocal, .alignment = alignment, .elements = elements});
  return static_cast<int>(buffers_.size()) - 1;
}

Expr LoopBuilder::Read(int buffer, Expr offset, Expr guard, Expr peer) {
  const Expr variable = pool().NewVariable(buffers_[buffer].dtype, offset->lanes);
  open_.back().emplace_back(kiln::Read{variable, buffer, offset, guard, peer});
  return variable;
}

Expr LoopBuilder::Read(kiln::Read::Kind kind, int buffer, Expr offset, Expr guard) {
  const Expr variable = Read(buffer, offset, guard);
  std::get<kiln::Read>(open_.back().back()).kind = kind;
  return variable;
}

void LoopBuilder::If(Expr condition, absl::FunctionRef<void()> body) {
  if (IntegerOf(condition)) {
    if (IsTrue(condition)) body();
    return;
  }
  open_.emplace_back();
  body();
  kiln::If branch{condition, std::move(open_.back())};
  open_.pop_back();
  open_.back().emplace_back(std::move(branch));
}

void LoopBuilder::For(Expr count, absl::FunctionRef<void(Expr)> body) {
  For(count, {}, 1, [&](Expr counter, const Values&) {
    body(counter);
    return Values();
  });
}

LoopBuilder::Values LoopBuilder::For(Expr count, const Values& initial, int lanes,
                                     absl::FunctionRef<Values(Expr, const Values&)> body) {
  return For(count, initial, std::vector(initial.size(), lanes), body);
}

LoopBuilder::Values LoopBuilder::For(Expr count, const Values& initial,
                                     const std::vector<int>& lanes,
                                     absl::FunctionRef<Values(Expr, const Values&)> body) {
  if (count->facts.max <= 0) return initial;
  if (IntegerOf(count) == 1) return body(pool().Index(0), initial);
  Values variables;
  for (size_t v = 0; v < initial.size(); ++v)
    variables.push_back(pool().NewVariable(initial[v]->dtype, lanes[v]));
  kiln::For loop{NewCounter(count), pool().Index(0), count, pool().Index(1), {}, {}};
  open_.emplace_back();
  const Values next = body(loop.counter, variables);
  for (size_t v = 0; v < initial.size(); ++v)
    loop.carried.push_back({variables[v], initial[v], next[v]});
  loop.body = std::move(open_.back());
  open_.pop_back();
  open_.back().emplace_back(std::move(loop));
  return variables;
}

Lowered LoopBuilder::Finish() && {
  Lowered lowered{{}, {}, {}, blocks_, threads_ ? threads_ : pool().Index(1)};
  LoopFunction& function = lowered.function;
  function.body = std::move(open_.front());
  function.max_threads = static_cast<int>(lowered.threads->facts.max);
  function.narrow_indices = kernel_.narrow;

  std::vector<Expr> roots;
  ForEachExpr(std::as_const(function.body), [&](Expr root) { roots.push_back(root); });
  ExprMap moved;
  const std::vector<Expr> nodes = PostOrder(roots, [&](Expr node) {
    if (!HostComputes(node)) return false;
    // A CPU scales a stride on its way out of the loop, for less than a parameter would cost.
    if (!threads_ && node->op == Op::kMul && IntegerOf(node[1])) return false;
    if (!moved.contains(node)) {
      moved[node] = function.pool->NewSymbol(node->dtype, {}, node->facts);
      function.scalars.push_back(moved[node]);
      lowered.scalars.push_back(node);
    }
    return true;
  });
  function.checks_indices = std::ranges::any_of(roots, [](Expr root) { return root->has_check; });
  if (function.checks_indices) function.failures = kernel_.failures;
  const std::vector<int> numbers = KeepUsedBuffers(std::move(buffers_), nodes, lowered);

  function.block = Import(*function.pool, block_, moved);
  if (thread_) function.thread = Import(*function.pool, thread_, moved);
  MoveBody(function.body, *function.pool, moved, numbers, 0);
  if (function.narrow_indices) AddReciprocals(lowered);
  return lowered;
}

}  // namespace kiln
