// Remembers what has been compiled, so that equal kernels, such as those of a model's repeated
// layers, go through the passes once and are one function in the program.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/functional/function_ref.h"
#include "ir/lowered/loop.h"
#include "ir/lowered/target.h"
#include "passes/host/variant.h"

namespace kiln {

// All that goes into one table must be for the same target.
class KernelTable {
 public:
  // What `compile` gave for the first kernel that was equal to this one.
  const Variants& FindOrCompile(const Kernel& kernel, Tier tier,
                                absl::FunctionRef<Variants()> compile);

  // Different kernels often share their loops, such as those that end a split sum.
  std::shared_ptr<const LoopFunction> FindOrLegalize(const LoopFunction& function,
                                                     const Target& target);

  // The same loops, for a launch of so many members.
  std::shared_ptr<const LoopFunction> WithMembers(
      const std::shared_ptr<const LoopFunction>& function, int members);

  // See passes/host/side_by_side.h.
  std::shared_ptr<const LoopFunction> Beside(const std::vector<const LoopFunction*>& functions);

 private:
  // These two are keyed by text.
  absl::node_hash_map<std::pair<std::string, Tier>, Variants> compiled_;
  absl::flat_hash_map<std::string, std::shared_ptr<const LoopFunction>> legalized_;
  absl::flat_hash_map<std::pair<const LoopFunction*, int>, std::shared_ptr<const LoopFunction>>
      batched_;
  absl::flat_hash_map<std::vector<const LoopFunction*>, std::shared_ptr<const LoopFunction>> joint_;
};

}  // namespace kiln
