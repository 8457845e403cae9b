// Verify() of host functions.
#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/expr/status.h"
#include "ir/verify/invariants.h"
#include "ir/verify/verify_lowered.h"

namespace kiln {
namespace {

class PlanVerifier {
 public:
  explicit PlanVerifier(const HostFunction& function)
      : function_(function), interface_(function.interface), definitions_(interface_) {}

  absl::Status Run(const Steps& steps) {
    KILN_RETURN_IF_ERROR(definitions_.Bind(interface_.parameters));
    for (const Operand& parameter : interface_.parameters) {
      if (const auto* tensor = std::get_if<TensorId>(&parameter)) read_only_.insert(*tensor);
    }
    for (const ConstantTensor& constant : interface_.constants) {
      KILN_RETURN_IF_ERROR(definitions_.Define(constant.tensor));
      read_only_.insert(constant.tensor);
    }
    for (TensorId tensor : function_.written) read_only_.erase(tensor);
    for (const Require& require : function_.requirements) KILN_RETURN_IF_ERROR(Check(require));
    KILN_RETURN_IF_ERROR(Check(steps));
    KILN_RETURN_IF_ERROR(definitions_.Use(interface_.results));
    for (const Operand& result : interface_.results) {
      if (const auto* tensor = std::get_if<TensorId>(&result)) owned_.back().erase(*tensor);
    }
    return CheckAllFreed();
  }

 private:
  absl::Status CheckAllFreed() const {
    if (owned_.back().empty()) return absl::OkStatus();
    return ValueError("@", std::ranges::min(owned_.back()), " is never freed");
  }

  absl::Status Acquire(TensorId tensor) {
    owned_.back().insert(tensor);
    return definitions_.Define(tensor);
  }

  // A case of a Choose frees only its own, so that all cases leave the same tensors behind.
  absl::Status Release(TensorId tensor) {
    KILN_RETURN_IF_ERROR(definitions_.Release(tensor));
    const bool is_argument =
        read_only_.contains(tensor) || std::ranges::count(function_.written, tensor) > 0;
    if (owned_.back().erase(tensor) > 0 || (is_argument && owned_.size() == 1)) {
      return absl::OkStatus();
    }
    return ValueError("@", tensor, " is freed by steps that do not own it");
  }

  absl::Status CheckWritable(TensorId tensor) const {
    if (!read_only_.contains(tensor)) return definitions_.Use(tensor);
    return ValueError("@", tensor, " is written, but is not among the written parameters");
  }

  absl::Status CheckCondition(Expr condition) {
    KILN_RETURN_IF_ERROR(VerifyType(condition, DType::kBool, "a condition"));
    return definitions_.Use(condition);
  }

  absl::Status Check(const Steps& steps) {
    for (const Step& step : steps) {
      KILN_RETURN_IF_ERROR(std::visit([&](const auto& kind) { return Check(kind); }, step));
    }
    return absl::OkStatus();
  }

  absl::Status Check(const Allocate& step) { return Acquire(step.tensor); }
  absl::Status Check(const Free& step) { return Release(step.tensor); }
  absl::Status Check(const Require& step) { return CheckCondition(step.condition); }

  absl::Status Check(const Reuse& step) {
    KILN_RETURN_IF_ERROR(Release(step.from));
    return Acquire(step.tensor);
  }

  absl::Status Check(const View& step) {
    KILN_RETURN_IF_ERROR(definitions_.Use(step.base));
    KILN_RETURN_IF_ERROR(definitions_.Use(step.offset));
    bases_[step.tensor] = step.base;
    return definitions_.Define(step.tensor);
  }

  absl::Status Check(const Call& step) {
    KILN_RETURN_IF_ERROR(definitions_.Use(step.arguments));
    for (const Operand& argument : step.arguments) {
      const auto* tensor = std::get_if<TensorId>(&argument);
      const auto base = tensor != nullptr ? bases_.find(*tensor) : bases_.end();
      if (base != bases_.end()) KILN_RETURN_IF_ERROR(definitions_.Use(base->second));
    }
    for (TensorId tensor : step.writes) KILN_RETURN_IF_ERROR(CheckWritable(tensor));
    for (const Operand& result : step.results) {
      if (const auto* tensor = std::get_if<TensorId>(&result)) owned_.back().insert(*tensor);
    }
    return definitions_.Bind(step.results);
  }

  absl::Status Check(const Launch& step) {
    const LoopFunction& kernel = *step.kernel;
    const size_t buffers = std::ranges::count(kernel.buffers, Space::kParameter, &Buffer::space);
    std::vector<DType> types;
    for (const Expr scalar : kernel.scalars) types.push_back(scalar->dtype);
    if (kernel.members > 1) types.push_back(DType::kIndex);
    if (step.buffers.size() != buffers * kernel.members ||
        step.scalars.size() != types.size() * kernel.members) {
      return ValueError(kernel.name, " is launched with the wrong number of arguments");
    }
    for (size_t b = 0; b < step.buffers.size(); ++b) {
      const TensorId tensor = step.buffers[b];
      const Buffer& buffer = kernel.buffers[b % buffers];
      KILN_RETURN_IF_ERROR(buffer.written ? CheckWritable(tensor) : definitions_.Use(tensor));
      if (interface_.tensors[tensor].dtype != buffer.dtype) {
        return ValueError("@", tensor, " does not have the type of b", b, " of ", kernel.name);
      }
    }
    for (size_t s = 0; s < step.scalars.size(); ++s) {
      KILN_RETURN_IF_ERROR(definitions_.Use(step.scalars[s]));
      KILN_RETURN_IF_ERROR(VerifyType(step.scalars[s], types[s % types.size()], "an argument"));
    }
    for (Expr count : {step.blocks, step.threads, step.bytes}) {
      KILN_RETURN_IF_ERROR(definitions_.Use(count));
    }
    return absl::OkStatus();
  }

  absl::Status Check(const Choose& step) {
    for (const Choose::Case& option : step.cases) {
      KILN_RETURN_IF_ERROR(CheckCondition(option.condition));
      owned_.emplace_back();
      KILN_RETURN_IF_ERROR(Check(option.steps));
      KILN_RETURN_IF_ERROR(CheckAllFreed());
      owned_.pop_back();
    }
    if (!step.cases.empty() && IsTrue(step.cases.back().condition)) return absl::OkStatus();
    return ValueError("the last case of a choice has a condition");
  }

  const HostFunction& function_;
  const Function& interface_;
  Definitions definitions_;
  absl::flat_hash_set<TensorId> read_only_;
  absl::flat_hash_map<TensorId, TensorId> bases_;  // of views
  // What must yet be freed: by the function, then by each case that the present step is in.
  std::vector<absl::flat_hash_set<TensorId>> owned_{1};
};

}  // namespace

absl::Status Verify(const HostFunction& function) {
  KILN_RETURN_IF_ERROR(PlanVerifier(function).Run(function.steps));
  if (!function.overlapping_steps) return absl::OkStatus();
  return PlanVerifier(function).Run(*function.overlapping_steps);
}

}  // namespace kiln
