#include "backends/link/calls.h"

#include <algorithm>
#include <vector>

#include "backends/support/signature.h"
#include "ir/expr/status.h"
#include "ir/text/print.h"

namespace kiln {
namespace {

using Kind = ValueType::Kind;

// For each function, those that it calls.
using CallGraph = std::vector<std::vector<int>>;

bool IsScalar(Kind kind) { return kind != Kind::kTensor && kind != Kind::kObject; }

// `what` names a value, which is `given` where `wanted` is needed.
absl::Status CheckFits(const ValueType& given, const ValueType& wanted, const std::string& what) {
  const auto message = [&] {
    return absl::StrCat(what, " is ", ToString(given), " where ", ToString(wanted), " is needed");
  };
  // Any scalar but a float travels as an int, which every scalar parameter accepts.
  if (IsScalar(given.kind) && IsScalar(wanted.kind) && given.kind != Kind::kFloat) {
    return absl::OkStatus();
  }
  if (given.kind != wanted.kind || given.dtype != wanted.dtype) return TypeError(message());
  const auto may_be_equal = [](int64_t a, int64_t b) { return a == b || a < 0 || b < 0; };
  if (!std::ranges::equal(given.shape, wanted.shape, may_be_equal)) return ValueError(message());
  return absl::OkStatus();
}

struct Visit {
  int function;
  size_t next_callee = 0;
};

absl::Status CycleError(const std::vector<Signature>& functions, const std::vector<Visit>& path,
                        int start) {
  std::string cycle;
  for (auto visit = std::ranges::find(path, start, &Visit::function); visit != path.end();
       ++visit) {
    absl::StrAppend(&cycle, Quoted(functions[visit->function].name), " -> ");
  }
  return ValueError("the calls ", cycle, Quoted(functions[start].name),
                    " form a cycle, which would never end");
}

absl::Status CheckDepths(const std::vector<Signature>& functions, const CallGraph& graph) {
  constexpr int kUnseen = -1;
  constexpr int kOnPath = -2;
  std::vector<int> depths(graph.size(), kUnseen);
  std::vector<Visit> path;
  const auto enter = [&](int function) {
    if (depths[function] != kUnseen) return;
    depths[function] = kOnPath;
    path.push_back({function});
  };
  for (size_t root = 0; root < graph.size(); ++root) {
    enter(static_cast<int>(root));
    while (!path.empty()) {
      const int function = path.back().function;
      if (path.back().next_callee < graph[function].size()) {
        const int callee = graph[function][path.back().next_callee++];
        if (depths[callee] == kOnPath) return CycleError(functions, path, callee);
        enter(callee);
        continue;
      }
      int depth = 0;
      for (const int callee : graph[function]) depth = std::max(depth, depths[callee] + 1);
      if (depth > kMaxCallDepth) {
        return ValueError("calls from ", Quoted(functions[function].name), " nest more than ",
                          kMaxCallDepth, " deep");
      }
      depths[function] = depth;
      path.pop_back();
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckCall(const Function& caller, DeviceKind device, const Call& call,
                       const Signature& callee) {
  const std::string site = absl::StrCat(Quoted(caller.name), " calls ", Quoted(call.callee));
  if (callee.device != device) {
    return ValueError(
        site, ", which is compiled for ", callee.device == DeviceKind::kCpu ? "the CPU" : "a GPU",
        ", from ", device == DeviceKind::kCpu ? "the CPU" : "a GPU",
        callee.device != DeviceKind::kCpu && device != DeviceKind::kCpu ? " of another vendor" : "",
        ": a call cannot change devices");
  }
  if (call.arguments.size() != callee.parameters.size()) {
    return TypeError(site, " with ", call.arguments.size(), " arguments, but it takes ",
                     callee.parameters.size(), ": ", ToString(callee));
  }
  if (call.results.size() != callee.results.size()) {
    return TypeError(site, " for ", call.results.size(), " results, but it gives ",
                     callee.results.size(), ": ", ToString(callee));
  }
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    KILN_RETURN_IF_ERROR(CheckFits(TypeOf(caller, call.arguments[i]), callee.parameters[i],
                                   absl::StrCat(site, ", but argument ", i + 1)));
    if (callee.parameters[i].written &&
        std::ranges::count(call.writes, std::get<TensorId>(call.arguments[i])) == 0) {
      return ValueError(site, ", which writes into argument ", i + 1,
                        ", but the call does not declare that write");
    }
  }
  for (size_t i = 0; i < call.results.size(); ++i) {
    KILN_RETURN_IF_ERROR(CheckFits(callee.results[i], TypeOf(caller, call.results[i]),
                                   absl::StrCat(site, ", but its result ", i + 1)));
  }
  return absl::OkStatus();
}

absl::Status CheckCalls(const LoweredProgram& lowered,
                        absl::FunctionRef<bool(const std::string&)> is_registered) {
  std::vector<Signature> signatures;
  for (const LoweredProgram::Stub& stub : lowered.stubs()) {
    signatures.push_back(SignatureOf(stub.function, stub.device));
  }
  CallGraph graph;
  absl::Status status;
  for (const LoweredProgram::Stub& stub : lowered.stubs()) {
    std::vector<int>& callees = graph.emplace_back();
    ForEachStep(stub.function, [&](const Step& step) {
      const auto* call = std::get_if<Call>(&step);
      if (call == nullptr || IsProvided(call->callee) || !status.ok()) return;
      if (const int callee = lowered.Find(call->callee); callee >= 0) {
        callees.push_back(callee);
        status = CheckCall(stub.function.interface, stub.device, *call, signatures[callee]);
      } else if (!is_registered(call->callee)) {
        status = ValueError("unresolved function: ", Quoted(stub.function.interface.name),
                            " calls ", Quoted(call->callee),
                            ", which no module defines and which is not registered");
      }
    });
    KILN_RETURN_IF_ERROR(status);
  }
  return CheckDepths(signatures, graph);
}

}  // namespace kiln
