#include "backends/link/inline_calls.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "ir/expr/build.h"
#include "ir/expr/overloaded.h"
#include "ir/expr/traverse.h"
#include "ir/text/print.h"
#include "ir/verify/verify.h"
#include "passes/graph/graph.h"

namespace kiln {
namespace {

// Only the first and last kernels of a callee can fuse with its caller's. In a longer one they are
// too small a part to pay for planning it again at each call.
constexpr size_t kMaxCalleeStatements = 128;
// A link may grow by its own size and this much, which keeps compile time linear.
constexpr size_t kFreeStatements = 4096;

// Copies the parts of one function into another.
class FunctionCopier {
 public:
  FunctionCopier(const Function& from, Function& to) : from_(from), to_(to) {}

  bool Knows(Expr symbol) const { return exprs_.contains(symbol); }
  void Bind(Expr symbol, Expr value) { exprs_[symbol] = value; }
  void Bind(TensorId tensor, TensorId copy) { tensors_[tensor] = copy; }

  Expr Copy(Expr root) {
    return Rewrite(root, exprs_, [&](Expr node, std::span<const Expr> operands) {
      if (node->op == Op::kLoad) {
        const TensorId source = Copy(static_cast<TensorId>(node->payload));
        return Load(node->dtype, source, operands[0], operands.subspan(1));
      }
      return operands.empty() ? Import(*to_.pool, node, leaves_) : Expr();
    });
  }

  TensorId Copy(TensorId id) {
    if (const auto known = tensors_.find(id); known != tensors_.end()) return known->second;
    Tensor tensor = from_.tensors[id];
    CopyAll(tensor.shape);
    CopyAll(tensor.strides);
    to_.tensors.push_back(std::move(tensor));
    return tensors_[id] = static_cast<TensorId>(to_.tensors.size() - 1);
  }

  Operand Copy(const Operand& operand) {
    return std::visit([&](auto each) { return Operand(Copy(each)); }, operand);
  }

  template <typename T>
  void CopyAll(std::vector<T>& list) {
    for (T& each : list) each = Copy(each);
  }

  void CopyConstants() {
    for (const auto& [tensor, bytes] : from_.constants) {
      to_.constants.push_back({Copy(tensor), bytes});
    }
  }

  void Append(Statement statement) {
    std::visit(Overloaded{[&](Stage& stage) {
                            stage.result = Copy(stage.result);
                            stage.value = Copy(stage.value);
                            if (!stage.value->has_reduce) stage.reduced.clear();
                            CopyAll(stage.reduced);
                          },
                          [&](Write& write) {
                            write.target = Copy(write.target);
                            write.source = Copy(write.source);
                            CopyAll(write.indices);
                            if (write.scatter) write.scatter->guard = Copy(write.scatter->guard);
                          },
                          [&](Call& call) {
                            CopyAll(call.arguments);
                            CopyAll(call.results);
                            CopyAll(call.writes);
                          },
                          [&](Require& require) { require.condition = Copy(require.condition); },
                          [&](Assertion& check) { check.condition = Copy(check.condition); }},
               statement);
    to_.body.push_back(std::move(statement));
  }

 private:
  const Function& from_;
  Function& to_;
  ExprMap exprs_;
  ExprMap leaves_;
  absl::flat_hash_map<TensorId, TensorId> tensors_;
};

std::vector<TensorId> TargetsOf(const Statement& statement) {
  if (const auto* write = std::get_if<Write>(&statement)) return {write->target};
  const auto* call = std::get_if<Call>(&statement);
  return call != nullptr ? call->writes : std::vector<TensorId>();
}

// The function that a call may be replaced by, or null.
using CalleeOf = absl::FunctionRef<const Function*(const Call&)>;

// The tensors that pass from one statement to another where both can become kernels of the caller.
absl::flat_hash_set<TensorId> FusableTensors(const Function& caller, CalleeOf callee_of) {
  absl::flat_hash_set<TensorId> made;
  absl::flat_hash_set<TensorId> fusable;
  const auto use = [&](TensorId tensor) {
    if (made.contains(tensor)) fusable.insert(tensor);
  };
  for (const Statement& statement : caller.body) {
    if (const auto* stage = std::get_if<Stage>(&statement)) {
      for (const Expr node : PostOrder({&stage->value, 1}, [](Expr e) { return e->uniform; })) {
        if (node->op == Op::kLoad) use(static_cast<TensorId>(node->payload));
      }
      made.insert(stage->result);
    } else if (const auto* write = std::get_if<Write>(&statement)) {
      use(write->source);
    } else if (const auto* call = std::get_if<Call>(&statement); call && callee_of(*call)) {
      for (const TensorId argument : TensorsOf(call->arguments)) use(argument);
      for (const TensorId result : TensorsOf(call->results)) made.insert(result);
    }
  }
  return fusable;
}

class CallInliner {
 public:
  CallInliner(const Function& caller, size_t& room)
      : caller_(caller), room_(room), outer_(caller, result_) {}

  std::optional<Function> Run(CalleeOf callee_of) {
    result_.name = caller_.name;
    result_.exact_layouts = caller_.exact_layouts;
    result_.parameters = caller_.parameters;
    outer_.CopyAll(result_.parameters);
    outer_.CopyConstants();
    const absl::flat_hash_set<TensorId> fusable = FusableTensors(caller_, callee_of);
    const auto is_fusable = [&](const Operand& operand) {
      const auto* tensor = std::get_if<TensorId>(&operand);
      return tensor != nullptr && fusable.contains(*tensor);
    };
    bool changed = false;
    for (const Statement& statement : caller_.body) {
      const auto* call = std::get_if<Call>(&statement);
      const Function* callee = call != nullptr ? callee_of(*call) : nullptr;
      const bool pays = callee != nullptr && (std::ranges::any_of(call->arguments, is_fusable) ||
                                              std::ranges::any_of(call->results, is_fusable));
      if (pays && callee->body.size() <= room_ && TryToInline(*call, *callee)) {
        room_ -= callee->body.size();
        changed = true;
      } else {
        outer_.Append(statement);
      }
      NoteCallResults();
    }
    result_.results = caller_.results;
    outer_.CopyAll(result_.results);
    // A rule of form may rest on what the callee declared of a size, which is now only required.
    if (!changed || !Verify(result_).ok()) return std::nullopt;
    return std::move(result_);
  }

 private:
  void NoteCallResults() {
    for (; noted_ < result_.body.size(); ++noted_) {
      if (const auto* call = std::get_if<Call>(&result_.body[noted_])) {
        for (const TensorId tensor : TensorsOf(call->results)) call_results_.insert(tensor);
      }
    }
  }

  bool TryToInline(const Call& call, const Function& callee) {
    const size_t statements = result_.body.size();
    const size_t constants = result_.constants.size();
    if (Inline(call, callee)) return true;
    result_.body.resize(statements);
    result_.constants.resize(constants);
    return false;
  }

  bool Inline(const Call& call, const Function& callee) {
    if (call.results.size() != callee.results.size()) return false;
    std::vector<Operand> arguments = call.arguments;
    outer_.CopyAll(arguments);
    FunctionCopier inner(callee, result_);
    if (!Receive(callee, callee.parameters, arguments, inner, callee.name) ||
        !MayWrite(call, callee, arguments)) {
      return false;
    }
    inner.CopyConstants();
    for (const Statement& statement : callee.body) {
      inner.Append(statement);
      if (auto* require = std::get_if<Require>(&result_.body.back())) {
        if (IsFalse(require->condition)) return false;
        require->message = absl::StrCat(callee.name, ": ", require->message);
      }
    }
    std::vector<Operand> results = callee.results;
    inner.CopyAll(results);
    return Receive(caller_, call.results, results, outer_, callee.name);
  }

  bool MayWrite(const Call& call, const Function& callee,
                const std::vector<Operand>& arguments) const {
    for (const Statement& statement : callee.body) {
      for (const TensorId target : TargetsOf(statement)) {
        const auto found = std::ranges::find(callee.parameters, Operand(target));
        if (found == callee.parameters.end()) continue;
        const auto at = found - callee.parameters.begin();
        // An exact callee refuses arguments that overlap, which only the call can find out.
        if (callee.exact_layouts || callee.tensors[target].exact ||
            call_results_.contains(std::get<TensorId>(arguments[at])) ||
            std::ranges::count(call.writes, std::get<TensorId>(call.arguments[at])) == 0) {
          return false;
        }
      }
    }
    return true;
  }

  // Makes `given` stand for the operands that `function` has `declared`, if it provably fits them.
  // Otherwise it binds nothing.
  bool Receive(const Function& function, const std::vector<Operand>& declared,
               const std::vector<Operand>& given, FunctionCopier& copier,
               const std::string& callee) {
    std::optional<std::vector<std::pair<Expr, Expr>>> numbers =
        NumbersOf(function, declared, given);
    if (!numbers) return false;
    ExprMap bound;
    for (const auto& [number, value] : *numbers) {
      if (number->op != Op::kSymbol || copier.Knows(number)) continue;
      if (!bound.try_emplace(number, value).second) continue;
      if (!RequireFacts(number, value, callee)) return false;
    }
    FunctionCopier trial(function, result_);
    const auto can_tell = [&](Expr root) {
      return std::ranges::all_of(PostOrder(root), [&](Expr node) {
        if (node->op != Op::kSymbol) return true;
        if (!bound.contains(node) && !copier.Knows(node)) return false;
        trial.Bind(node, bound.contains(node) ? bound.at(node) : copier.Copy(node));
        return true;
      });
    };
    for (const auto& [number, value] : *numbers) {
      if (!can_tell(number) || trial.Copy(number) != value) return false;
    }
    // A stride that binds a symbol is one of memory, which an inlined tensor may never get.
    for (const Operand& operand : declared) {
      const auto* id = std::get_if<TensorId>(&operand);
      if (id != nullptr && !std::ranges::all_of(function.tensors[*id].strides, can_tell)) {
        return false;
      }
    }
    for (const auto& [symbol, value] : bound) copier.Bind(symbol, value);
    for (size_t i = 0; i < declared.size(); ++i) {
      if (const auto* id = std::get_if<TensorId>(&declared[i])) {
        copier.Bind(*id, std::get<TensorId>(given[i]));
      }
    }
    return true;
  }

  // Each declared scalar and extent with the given one. Nothing if a kind, type or rank differs.
  std::optional<std::vector<std::pair<Expr, Expr>>> NumbersOf(
      const Function& function, const std::vector<Operand>& declared,
      const std::vector<Operand>& given) const {
    if (declared.size() != given.size()) return std::nullopt;
    std::vector<std::pair<Expr, Expr>> numbers;
    for (size_t i = 0; i < declared.size(); ++i) {
      if (declared[i].index() != given[i].index()) return std::nullopt;
      if (const auto* symbol = std::get_if<Expr>(&declared[i])) {
        const Expr value = std::get<Expr>(given[i]);
        const bool widens = value->dtype == DType::kIndex && IsFloat((*symbol)->dtype);
        if (value->dtype != (*symbol)->dtype && !widens) return std::nullopt;
        numbers.emplace_back(*symbol, Cast((*symbol)->dtype, value));
        continue;
      }
      const Tensor& wanted = function.tensors[std::get<TensorId>(declared[i])];
      const Tensor& tensor = result_.tensors[std::get<TensorId>(given[i])];
      if (wanted.opaque != tensor.opaque || wanted.dtype != tensor.dtype ||
          wanted.shape.size() != tensor.shape.size()) {
        return std::nullopt;
      }
      for (size_t axis = 0; axis < wanted.shape.size(); ++axis) {
        numbers.emplace_back(wanted.shape[axis], tensor.shape[axis]);
      }
    }
    return numbers;
  }

  // What binding the symbol would have checked. False if it can never hold.
  bool RequireFacts(Expr symbol, Expr value, const std::string& callee) {
    if (symbol->dtype != DType::kIndex) return true;
    const Facts& facts = symbol->facts;
    Expr holds = Equal(Mod(value, std::max<int64_t>(facts.divisor, 1)), 0);
    if (facts.min > -Facts::kUnbounded) holds = And(holds, LessEqual(facts.min, value));
    if (facts.max < Facts::kUnbounded) holds = And(holds, LessEqual(value, facts.max));
    if (!IsTrue(holds)) {
      result_.body.emplace_back(Require{
          holds, absl::StrCat(callee, ": ", ToString(symbol), " must be ", TypeToString(symbol))});
    }
    return !IsFalse(holds);
  }

  const Function& caller_;
  size_t& room_;
  Function result_;
  FunctionCopier outer_;
  absl::flat_hash_set<TensorId> call_results_;  // which no write may target
  size_t noted_ = 0;
};

struct LinkedFunction {
  const Function* function;
  bool on_cpu;
  std::optional<Function> inlined;
  std::vector<LinkedFunction*> callers;  // once for each call
  size_t waiting = 0;                    // calls whose callees are not yet final
  bool is_leaf = false;                  // it is final, and calls no function of the link

  const Function& current() const { return inlined ? *inlined : *function; }
};

}  // namespace

std::optional<std::vector<LinkedModule>> InlineCalls(const std::vector<LinkedModule>& modules) {
  std::vector<LinkedFunction> functions;
  size_t room = kFreeStatements;
  for (const auto& [module, on_cpu] : modules) {
    for (const Function& function : module.functions) {
      functions.push_back({function.guarded ? function.guarded.get() : &function, on_cpu});
      room += function.body.size();
    }
  }
  absl::flat_hash_map<std::string, LinkedFunction*> by_name;
  for (LinkedFunction& each : functions) by_name[each.function->name] = &each;
  const auto called_by = [&](const Statement& statement) -> LinkedFunction* {
    const auto* call = std::get_if<Call>(&statement);
    const auto found = call != nullptr ? by_name.find(call->callee) : by_name.end();
    return found == by_name.end() ? nullptr : found->second;
  };

  // Callees come first. Those in a cycle never get their turn.
  std::vector<LinkedFunction*> ready;
  for (LinkedFunction& each : functions) {
    for (const Statement& statement : each.function->body) {
      if (LinkedFunction* callee = called_by(statement)) {
        callee->callers.push_back(&each);
        ++each.waiting;
      }
    }
    if (each.waiting == 0) ready.push_back(&each);
  }
  bool changed = false;
  for (size_t i = 0; i < ready.size(); ++i) {
    LinkedFunction& next = *ready[i];
    const auto callee_of = [&](const Call& call) -> const Function* {
      const auto found = by_name.find(call.callee);
      if (found == by_name.end()) return nullptr;
      const LinkedFunction& callee = *found->second;
      const bool fits = callee.is_leaf && callee.on_cpu == next.on_cpu &&
                        callee.current().body.size() <= kMaxCalleeStatements;
      return fits ? &callee.current() : nullptr;
    };
    if (std::ranges::any_of(next.function->body, called_by)) {
      next.inlined = CallInliner(*next.function, room).Run(callee_of);
    }
    changed |= next.inlined.has_value();
    next.is_leaf = std::ranges::none_of(next.current().body, called_by);
    for (LinkedFunction* caller : next.callers) {
      if (--caller->waiting == 0) ready.push_back(caller);
    }
  }
  if (!changed) return std::nullopt;
  std::vector<LinkedModule> result = modules;
  for (LinkedModule& linked : result) {
    for (Function& function : linked.module.functions) {
      function = by_name.at(function.name)->current();
    }
  }
  return result;
}

}  // namespace kiln
