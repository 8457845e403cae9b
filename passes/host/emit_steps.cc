#include "passes/host/emit_steps.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "ir/expr/build.h"
#include "ir/expr/overloaded.h"
#include "ir/expr/status.h"
#include "ir/expr/traverse.h"
#include "passes/graph/products.h"
#include "passes/host/dependent_launch.h"
#include "passes/host/product_steps.h"

namespace kiln {
namespace {

constexpr size_t kMaxParameterBytes = 4096;

// Puts a variant in terms of the function's tensors and symbols.
Choose::Case Instantiate(const Graph& graph, const FlatGroup& flat, const Variant& variant) {
  ExprMap done;
  auto convert = [&](Expr root) {
    return Rewrite(root, done, [&](Expr node, std::span<const Expr> operands) {
      if (node->op == Op::kSymbol) return flat.scalars[node->payload];
      return operands.empty() ? graph.pool().Intern(node->op, node->dtype, {}, node->payload)
                              : Expr();
    });
  };
  Choose::Case option{convert(variant.when), {}};
  std::vector<TensorId> tensors = flat.tensors;
  for (const Scratch& scratch : variant.scratch) {
    Tensor tensor;
    tensor.dtype = scratch.dtype;
    tensor.shape = {convert(scratch.elements)};
    tensors.push_back(graph.AddTensor(std::move(tensor)));
    option.steps.emplace_back(Allocate{tensors.back(), true});
  }
  for (const Variant::Part& part : variant.parts) {
    Launch launch = part.launch.value();
    for (TensorId& buffer : launch.buffers) buffer = tensors[buffer];
    launch.dependent = MayStartEarly(graph, launch);
    for (Expr& scalar : launch.scalars) scalar = convert(scalar);
    for (Expr* expr : {&launch.blocks, &launch.threads, &launch.bytes}) *expr = convert(*expr);
    option.steps.emplace_back(std::move(launch));
  }
  for (size_t t = flat.tensors.size(); t < tensors.size(); ++t)
    option.steps.emplace_back(Free{tensors[t]});
  return option;
}

Expr IsLaidOutAsExpected(const Graph& graph, TensorId id, const Target& target) {
  ExprPool& pool = graph.pool();
  const Tensor& tensor = graph.tensor(id);
  Expr expected =
      target.is_gpu() ? Equal(Mod(AddressOf(pool, id), kAlignment), 0) : pool.Bool(true);
  const Indices strides = StridesOf(pool, tensor);
  for (size_t d = 0; d < strides.size(); ++d) {
    if (IntegerOf(tensor.shape[d]) == 1) continue;
    expected = And(expected, Equal(StrideOf(pool, id, static_cast<int>(d)), strides[d]));
  }
  return expected;
}

absl::Status CheckParameters(const Choose& choose) {
  for (const Choose::Case& option : choose.cases) {
    for (const Step& step : option.steps) {
      const auto* launch = std::get_if<Launch>(&step);
      const size_t bytes = launch ? 8 * (launch->buffers.size() + launch->scalars.size() + 1) : 0;
      if (bytes > kMaxParameterBytes) {
        return ValueError("one stage needs ", bytes,
                          " bytes of pointers, sizes and strides; a kernel takes at most ",
                          kMaxParameterBytes);
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Steps> LaunchSteps(const Graph& graph, const Group& group, const Target& target,
                                  GroupCompiler compile) {
  if (group.fallback.empty() && IntegerOf(Product(graph.pool(), group.kept)) == 0) return Steps();
  Choose choose;
  auto is_complete = [&] { return !choose.cases.empty() && IsTrue(choose.cases.back().condition); };
  if (!graph.arguments_overlap) {
    const auto [flat, variants] = compile(group, Tier::kFast);
    Expr as_expected = graph.pool().Bool(true);
    for (TensorId tensor : flat.tensors) {
      const bool is_exact = graph.function->exact_layouts || graph.tensor(tensor).exact;
      if (is_exact || !graph.external.contains(tensor)) continue;
      as_expected = And(as_expected, IsLaidOutAsExpected(graph, tensor, target));
    }
    for (const Variant& variant : variants) {
      if (is_complete()) break;
      choose.cases.push_back(Instantiate(graph, flat, variant));
      choose.cases.back().condition = And(as_expected, choose.cases.back().condition);
      if (IsFalse(choose.cases.back().condition)) choose.cases.pop_back();
    }
  }
  if (!is_complete() && !group.fallback.empty()) {
    Choose::Case in_turn{graph.pool().Bool(true), {}};
    for (const Group& part : group.fallback) {
      KILN_ASSIGN_OR_RETURN(Steps steps, LaunchSteps(graph, part, target, compile));
      std::ranges::move(steps, std::back_inserter(in_turn.steps));
    }
    choose.cases.push_back(std::move(in_turn));
  } else if (!is_complete()) {
    const auto [flat, variants] = compile(group, Tier::kGeneral);
    for (const Variant& variant : variants)
      choose.cases.push_back(Instantiate(graph, flat, variant));
  }
  KILN_RETURN_IF_ERROR(CheckParameters(choose));
  if (choose.cases.size() == 1) return std::move(choose.cases[0].steps);
  return Steps{std::move(choose)};
}

std::vector<TensorId> WrittenParameters(const Function& function) {
  absl::flat_hash_set<TensorId> written;
  for (const Statement& statement : function.body) {
    if (const auto* write = std::get_if<Write>(&statement)) written.insert(write->target);
    if (const auto* call = std::get_if<Call>(&statement)) {
      written.insert(call->writes.begin(), call->writes.end());
    }
  }
  std::vector<TensorId> parameters = TensorsOf(function.parameters);
  std::erase_if(parameters, [&](TensorId tensor) { return !written.contains(tensor); });
  return parameters;
}

}  // namespace

Layouts LayoutsOf(Tier tier, const Graph& graph) {
  return tier == Tier::kFast || graph.function->exact_layouts ? Layouts::kExpected : Layouts::kAny;
}

absl::StatusOr<HostFunction> EmitSteps(const FusedGraph& fused, const Target& target,
                                       GroupCompiler compile) {
  const Graph& graph = fused.graph;
  HostFunction plan = {.written = WrittenParameters(*graph.function),
                       .requirements = graph.requirements};
  const auto emit_group = [&](const Group& group) -> absl::Status {
    KILN_ASSIGN_OR_RETURN(Steps steps, LaunchSteps(graph, group, target, compile));
    if (IsProduct(graph, group)) steps = ProductSteps(graph, group, target, std::move(steps));
    std::ranges::move(steps, std::back_inserter(plan.steps));
    return absl::OkStatus();
  };
  const auto emit_step = [&](const auto& step) {
    plan.steps.emplace_back(step);
    return absl::OkStatus();
  };
  for (const FusedNode& node : fused.nodes) {
    KILN_RETURN_IF_ERROR(std::visit(Overloaded{emit_group, emit_step}, node));
  }
  // Only now does the function have the scratch tensors of the launches.
  plan.interface = *graph.function;
  plan.interface.body = std::vector<Statement>();
  return plan;
}

bool MustAllowForOverlap(const HostFunction& plan) {
  const auto is_exact = [&](TensorId tensor) { return plan.interface.tensors[tensor].exact; };
  return !std::ranges::all_of(plan.written, is_exact) && !plan.interface.exact_layouts &&
         TensorsOf(plan.interface.parameters).size() > 1;
}

void AddOverlappingSteps(HostFunction& plan, HostFunction overlapping) {
  plan.interface.tensors = std::move(overlapping.interface.tensors);
  plan.overlapping_steps = std::move(overlapping.steps);
}

}  // namespace kiln
