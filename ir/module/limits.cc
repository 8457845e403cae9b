#include "ir/module/limits.h"

#include "ir/expr/status.h"

namespace kiln {

void ModuleSize::Add(const Statement& statement) {
  ++operations;
  if (const auto* call = std::get_if<Call>(&statement)) {
    operations += std::ssize(call->arguments) + std::ssize(call->results);
  }
}

void ModuleSize::Add(const Function& function) {
  operations += 1 + std::ssize(function.parameters) + std::ssize(function.constants) +
                std::ssize(function.results);
  for (const Statement& statement : function.body) Add(statement);
  if (function.pool != nullptr) expressions += static_cast<int64_t>(function.pool->size());
}

absl::Status ModuleSize::Check() const {
  const auto refusal = [](int64_t limit, const char* what) {
    return ValueError("the module is above the limit of ", limit, " ", what,
                      "; compile what repeats once, and call it many times");
  };
  if (operations > kMaxOperations) return refusal(kMaxOperations, "operations");
  if (expressions > kMaxExpressions) return refusal(kMaxExpressions, "scalar expressions");
  return absl::OkStatus();
}

}  // namespace kiln
