#include "passes/lower/statements.h"

#include <variant>

#include "ir/expr/build.h"

namespace kiln {

void ForEachStatement(Body& body, absl::FunctionRef<void(LoopStatement&)> visit) {
  for (LoopStatement& statement : body) {
    visit(statement);
    if (auto* loop = std::get_if<For>(&statement)) ForEachStatement(loop->body, visit);
    if (auto* branch = std::get_if<If>(&statement)) ForEachStatement(branch->body, visit);
  }
}

void MoveBody(Body& body, ExprPool& pool, ExprMap& moved, std::span<const int> buffers,
              int first_failure) {
  // Variables go first and in their order, which keeps outer loops ahead of inner ones in sums.
  const auto move_variable = [&](Expr& variable) { variable = Import(pool, variable, moved); };
  ForEachStatement(body, [&](LoopStatement& statement) {
    if (auto* loop = std::get_if<For>(&statement)) {
      move_variable(loop->counter);
      for (Carried& carried : loop->carried) move_variable(carried.variable);
    } else if (auto* read = std::get_if<Read>(&statement)) {
      move_variable(read->variable);
      read->buffer = buffers[read->buffer];
    } else if (auto* store = std::get_if<Store>(&statement)) {
      store->buffer = buffers[store->buffer];
    } else if (auto* prefetch = std::get_if<Prefetch>(&statement)) {
      prefetch->buffer = buffers[prefetch->buffer];
    } else if (auto* product = std::get_if<GroupProduct>(&statement)) {
      for (Expr& result : product->results) move_variable(result);
      if (product->rows.empty()) product->left.buffer = buffers[product->left.buffer];
      product->right.buffer = buffers[product->right.buffer];
    }
  });
  ForEachExpr(body, [&](Expr& root) {
    root = Rewrite(root, moved, [&](Expr node, std::span<const Expr> operands) {
      if (operands.empty()) return pool.Intern(node->op, node->dtype, {}, node->payload);
      if (node->op == Op::kCheck)
        return CheckThat(operands[0], operands[1], static_cast<int>(node->payload) + first_failure);
      if (node->op != Op::kLoad) return Expr();
      return Load(node->dtype, buffers[node->payload], operands[0], operands.subspan(1));
    });
  });
}

}  // namespace kiln
