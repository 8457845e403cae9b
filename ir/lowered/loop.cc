#include "ir/lowered/loop.h"

#include <algorithm>
#include <cstdint>
#include <vector>

namespace kiln {
namespace {

// Serves constant and changeable bodies alike.
template <typename AnyBody, typename Visit>
void VisitExprs(AnyBody& body, Visit visit) {
  for (auto& statement : body) {
    if (auto* evaluate = std::get_if<Evaluate>(&statement)) {
      visit(evaluate->value);
    } else if (auto* read = std::get_if<Read>(&statement)) {
      visit(read->offset);
      visit(read->guard);
      if (read->peer) visit(read->peer);
    } else if (auto* store = std::get_if<Store>(&statement)) {
      visit(store->offset);
      visit(store->value);
      visit(store->guard);
    } else if (auto* prefetch = std::get_if<Prefetch>(&statement)) {
      visit(prefetch->offset);
      visit(prefetch->guard);
    } else if (auto* loop = std::get_if<For>(&statement)) {
      visit(loop->begin);
      visit(loop->end);
      visit(loop->step);
      for (auto& carried : loop->carried) visit(carried.initial);
      VisitExprs(loop->body, visit);
      for (auto& carried : loop->carried) visit(carried.next);
    } else if (auto* branch = std::get_if<If>(&statement)) {
      visit(branch->condition);
      VisitExprs(branch->body, visit);
    } else if (auto* product = std::get_if<GroupProduct>(&statement)) {
      for (auto& sum : product->sums) visit(sum);
      for (auto& row : product->rows) visit(row);
      if (product->rows.empty()) visit(product->left.offset);
      visit(product->right.offset);
    }
  }
}

}  // namespace

std::vector<int64_t> LocalOffsets(const LoopFunction& function) {
  std::vector<int64_t> offsets;
  int64_t end = 0;
  for (const Buffer& buffer : function.buffers) {
    const int64_t alignment = buffer.space == Space::kLocal ? std::max(buffer.alignment, 16) : 1;
    offsets.push_back((end + alignment - 1) / alignment * alignment);
    end = offsets.back() + (buffer.elements * ByteSize(buffer.dtype));
  }
  offsets.push_back(end);
  return offsets;
}

int64_t DynamicSharedBytes(const LoopFunction& function) {
  constexpr int64_t kMostDeclared = 48 << 10;
  const int64_t bytes = LocalOffsets(function).back();
  return function.thread && bytes > kMostDeclared ? bytes : 0;
}

Expr ContiguousBase(Expr offset) {
  if (offset->op == Op::kLane) return offset->pool->Index(0);
  const bool contiguous =
      offset->op == Op::kAdd && offset[1]->op == Op::kLane && offset[0]->lanes == 1;
  return contiguous ? offset[0] : Expr();
}

void ForEachExpr(Body& body, absl::FunctionRef<void(Expr&)> visit) { VisitExprs(body, visit); }

void ForEachExpr(const Body& body, absl::FunctionRef<void(Expr)> visit) { VisitExprs(body, visit); }

}  // namespace kiln
