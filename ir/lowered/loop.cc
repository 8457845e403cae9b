#include "ir/lowered/loop.h"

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
    }
  }
}

}  // namespace

Expr ContiguousBase(Expr offset) {
  if (offset->op == Op::kLane) return offset->pool->Index(0);
  const bool contiguous =
      offset->op == Op::kAdd && offset[1]->op == Op::kLane && offset[0]->lanes == 1;
  return contiguous ? offset[0] : Expr();
}

void ForEachExpr(Body& body, absl::FunctionRef<void(Expr&)> visit) { VisitExprs(body, visit); }

void ForEachExpr(const Body& body, absl::FunctionRef<void(Expr)> visit) { VisitExprs(body, visit); }

}  // namespace kiln
