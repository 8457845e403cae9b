#include "passes/host/kernel_table.h"

#include "ir/text/print_lowered.h"
#include "passes/host/side_by_side.h"
#include "passes/kernel/print_kernel.h"
#include "passes/legalize/legalize.h"

namespace kiln {

const Variants& KernelTable::FindOrCompile(const Kernel& kernel, Tier tier,
                                           absl::FunctionRef<Variants()> compile) {
  std::pair key(ToString(kernel), tier);
  const auto found = compiled_.find(key);
  if (found != compiled_.end()) return found->second;
  return compiled_.emplace(std::move(key), compile()).first->second;
}

std::shared_ptr<const LoopFunction> KernelTable::FindOrLegalize(const LoopFunction& function,
                                                                const Target& target) {
  std::shared_ptr<const LoopFunction>& shared = legalized_[ToString(function)];
  if (!shared) {
    LoopFunction legal = function;
    Legalize(legal, target);
    shared = std::make_shared<const LoopFunction>(std::move(legal));
  }
  return shared;
}

std::shared_ptr<const LoopFunction> KernelTable::WithMembers(
    const std::shared_ptr<const LoopFunction>& function, int members) {
  std::shared_ptr<const LoopFunction>& shared = batched_[{function.get(), members}];
  if (!shared) {
    LoopFunction batched = *function;
    batched.members = members;
    shared = std::make_shared<const LoopFunction>(std::move(batched));
  }
  return shared;
}

std::shared_ptr<const LoopFunction> KernelTable::Beside(
    const std::vector<const LoopFunction*>& functions) {
  std::shared_ptr<const LoopFunction>& shared = joint_[functions];
  if (!shared) shared = std::make_shared<const LoopFunction>(SideBySide(functions));
  return shared;
}

}  // namespace kiln
