#include "passes/host/side_by_side.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "ir/expr/build.h"
#include "ir/expr/traverse.h"
#include "passes/graph/graph.h"
#include "passes/lower/gpu_threads.h"
#include "passes/lower/statements.h"

namespace kiln {
namespace {

constexpr Facts kBlockNumber = {.min = 0, .max = INT32_MAX};

// For each function, the new numbers of its buffers.
std::vector<std::vector<int>> AddBuffers(std::span<const LoopFunction* const> functions,
                                         LoopFunction& joint) {
  std::vector<std::vector<int>> numbers(functions.size());
  for (const Space space : {Space::kParameter, Space::kLocal}) {
    for (size_t f = 0; f < functions.size(); ++f) {
      for (const Buffer& buffer : functions[f]->buffers) {
        if (buffer.space != space) continue;
        numbers[f].push_back(static_cast<int>(joint.buffers.size()));
        joint.buffers.push_back(buffer);
      }
    }
  }
  return numbers;
}

void AddProperties(const LoopFunction& function, LoopFunction& joint) {
  if (!absl::StrContains(joint.schedule, function.schedule))
    absl::StrAppend(&joint.schedule, joint.schedule.empty() ? "" : ", beside ", function.schedule);
  if (const int wanted = function.min_resident_blocks;
      wanted > 0 && (joint.min_resident_blocks == 0 || wanted < joint.min_resident_blocks))
    joint.min_resident_blocks = wanted;
  joint.checks_indices |= function.checks_indices;
  joint.failures.insert(joint.failures.end(), function.failures.begin(), function.failures.end());
}

}  // namespace

bool FitSideBySide(std::span<const LoopFunction* const> functions) {
  int64_t shared_bytes = 0;
  size_t words = 0;
  for (const LoopFunction* function : functions) {
    if (function->cluster > 1 || function->members > 1 ||
        function->dependent != functions[0]->dependent ||
        function->max_threads != functions[0]->max_threads ||
        function->narrow_indices != functions[0]->narrow_indices)
      return false;
    for (const Buffer& buffer : function->buffers)
      shared_bytes += buffer.elements * ByteSize(buffer.dtype);
    words += function->buffers.size() + function->scalars.size() + 1;
  }
  return functions.size() <= kMostSideBySide && shared_bytes <= kSharedBytes &&
         words <= kMaxParameterWords;
}

LoopFunction SideBySide(std::span<const LoopFunction* const> functions) {
  const LoopFunction& first = *functions[0];
  LoopFunction joint = {.name = absl::StrCat(first.name, "_and_", functions.size() - 1, "_more"),
                        .max_threads = first.max_threads,
                        .narrow_indices = first.narrow_indices,
                        .dependent = first.dependent};
  ExprPool& pool = *joint.pool;
  joint.block = pool.NewVariable(DType::kIndex, 1, kBlockNumber);
  joint.thread = pool.NewVariable(DType::kIndex, 1, {.min = 0, .max = first.max_threads - 1});
  const std::vector<std::vector<int>> buffers = AddBuffers(functions, joint);
  std::vector<Expr> ends = {pool.Index(0)};
  for (size_t f = 0; f < functions.size(); ++f) {
    const LoopFunction& function = *functions[f];
    ExprMap moved = {{function.thread, joint.thread}};
    for (Expr scalar : function.scalars) joint.scalars.push_back(Import(pool, scalar, moved));
    for (const auto& [divisor, reciprocal] : function.reciprocals)
      joint.reciprocals.emplace_back(moved.at(divisor), moved.at(reciprocal));

    // A loop of one turn gives the function's block its number, and keeps what is known of that.
    const Expr begin = ends.back();
    ends.push_back(pool.NewSymbol(DType::kIndex, {}, kBlockNumber));
    const Expr own = joint.block - begin;
    For turn = {
        Import(pool, function.block, moved), own, own + 1, pool.Index(1), {}, function.body};
    MoveBody(turn.body, pool, moved, buffers[f], static_cast<int>(joint.failures.size()));
    joint.body.emplace_back(
        If{And(LessEqual(begin, joint.block), Less(joint.block, ends.back())), {std::move(turn)}});
    AddProperties(function, joint);
  }
  joint.scalars.insert(joint.scalars.end(), ends.begin() + 1, ends.end());
  return joint;
}

}  // namespace kiln
