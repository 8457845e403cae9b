#include "backends/link/gpu_calls.h"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "backends/support/symbols.h"
#include "ir/expr/build.h"
#include "ir/expr/status.h"
#include "ir/text/print.h"

namespace kiln {
namespace {

using runtime::Collective;
using runtime::kLaunchConfigArguments;

constexpr std::string_view kLaunch = "kiln.gpu.launch ";

// Of 8 bytes each. With a fault record they fill the 4,096 bytes that every vendor allows.
constexpr size_t kMaxLaunchParameters = 511;

struct LaunchCall {
  std::string name;
  CudaSource source;
  std::vector<size_t> result_places;  // among the kernel's parameters, rising
};

// Lines with the kernel's name, the file's name, the places of the results and each option; an
// empty line; the source.
std::optional<LaunchCall> ParseLaunch(const std::string& callee) {
  std::vector<std::string> lines;
  size_t at = kLaunch.size();
  while (lines.size() <= 3 || !lines.back().empty()) {
    const size_t end = callee.find('\n', at);
    if (end == std::string::npos) return std::nullopt;
    lines.push_back(callee.substr(at, end - at));
    at = end + 1;
  }
  LaunchCall launch = {.name = lines[0],
                       .source = {.file = lines[1],
                                  .options = {lines.begin() + 3, lines.end() - 1},
                                  .text = callee.substr(at)}};
  for (const absl::string_view place : absl::StrSplit(lines[2], ' ', absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(place, &launch.result_places.emplace_back())) return std::nullopt;
  }
  return launch;
}

// "kiln.gpu.all_reduce.sum world"
std::optional<CollectiveCall> ParseCollective(const std::string& callee) {
  constexpr std::array kCollectives = {"all_reduce.", "all_gather", "reduce_scatter.", "broadcast"};
  constexpr std::array kCombiners = {"sum", "prod", "max", "min", "mean"};
  for (size_t i = 0; i < kCollectives.size(); ++i) {
    const std::string name = absl::StrCat("kiln.gpu.", kCollectives[i]);
    for (size_t j = 0; j < kCombiners.size(); ++j) {
      const std::string start = absl::StrCat(name, name.ends_with('.') ? kCombiners[j] : "", " ");
      if (!callee.starts_with(start)) continue;
      return {{static_cast<Collective>(i), static_cast<runtime::Combiner>(j),
               callee.substr(start.size())}};
    }
  }
  return std::nullopt;
}

const Tensor* TensorOf(const Function& function, const Operand& operand) {
  const auto* id = std::get_if<TensorId>(&operand);
  return id == nullptr ? nullptr : &function.tensors[*id];
}

bool IsInt(const Operand& operand) {
  const auto* scalar = std::get_if<Expr>(&operand);
  return scalar != nullptr && !IsFloat((*scalar)->dtype);
}

absl::Status CheckLaunch(const Call& call) {
  const std::optional<LaunchCall> launch = ParseLaunch(call.callee);
  if (!launch) return ValueError("the name of a launch does not have all its lines");
  const auto is_name_part = [](char c) {
    return absl::ascii_isalnum(c) || std::string_view("_:<>, -*").find(c) != std::string_view::npos;
  };
  if (launch->name.empty() || !std::ranges::all_of(launch->name, is_name_part)) {
    return ValueError(Quoted(launch->name), " is not a kernel's name, such as \"scale<float, 4>\"");
  }
  if (call.arguments.size() < kLaunchConfigArguments ||
      !std::all_of(call.arguments.begin(), call.arguments.begin() + kLaunchConfigArguments,
                   IsInt)) {
    return TypeError("the launch of ", launch->name, " must start with ", kLaunchConfigArguments,
                     " ints: the grid, the block and the bytes of shared memory");
  }
  const std::vector<size_t>& places = launch->result_places;
  const size_t parameters = call.arguments.size() - kLaunchConfigArguments + call.results.size();
  if (places.size() != call.results.size() || (!places.empty() && places.back() >= parameters) ||
      std::ranges::adjacent_find(places, std::greater_equal()) != places.end()) {
    return ValueError("the launch of ", launch->name, " must give one place for each result");
  }
  if (parameters > kMaxLaunchParameters) {
    return ValueError("the launch of ", launch->name, " has ", parameters,
                      " arguments and results; the limit is ", kMaxLaunchParameters);
  }
  return absl::OkStatus();
}

absl::Status CheckCollective(const Function& function, const Call& call) {
  const std::optional<CollectiveCall> parsed = ParseCollective(call.callee);
  if (!parsed) return ValueError("there is no function ", Quoted(call.callee));
  const bool has_root = parsed->collective == Collective::kBroadcast;
  const bool fits = call.arguments.size() == (has_root ? 2 : 1) && call.results.size() == 1 &&
                    TensorOf(function, call.arguments[0]) != nullptr && call.writes.empty() &&
                    (!has_root || IsInt(call.arguments[1]));
  if (!fits ||
      TensorOf(function, call.arguments[0])->dtype != TensorOf(function, call.results[0])->dtype) {
    return TypeError(Quoted(call.callee), " takes a tensor", has_root ? " and an int" : "",
                     ", and gives a tensor of the same element type");
  }
  if (has_root || parsed->collective == Collective::kAllGather) return absl::OkStatus();
  const DType type = TensorOf(function, call.results[0])->dtype;
  if (type == DType::kBool || type == DType::kInt16 || type == DType::kUInt16 || IsFloat8(type) ||
      (parsed->combiner == runtime::Combiner::kMean && !IsFloat(type))) {
    return TypeError(Quoted(call.callee), " cannot combine ", std::string(Name(type)),
                     "; cast it first");
  }
  return absl::OkStatus();
}

using Symbols = absl::flat_hash_set<Expr>;

// Adds what these parameters, or results of a call, may bind.
void AddBound(const Function& function, const std::vector<Operand>& operands, Symbols& bound) {
  for (const Operand& operand : operands) {
    if (const Tensor* tensor = TensorOf(function, operand)) {
      bound.insert(tensor->shape.begin(), tensor->shape.end());
      bound.insert(tensor->strides.begin(), tensor->strides.end());
    } else {
      bound.insert(std::get<Expr>(operand));
    }
  }
}

absl::Status Check(const Function& function, const Call& call, const Target& target,
                   const Symbols& bound) {
  const std::string title = Quoted(call.callee.substr(0, call.callee.find('\n')));
  if (!target.is_gpu()) {
    return ValueError(Quoted(function.name), " calls ", title,
                      ", which needs a GPU, but it is compiled for the CPU");
  }
  if (call.callee.find('\0') != std::string::npos) {
    return ValueError("the call of ", title, " holds a null character");
  }
  for (const Operand& argument : call.arguments) {
    const Tensor* tensor = TensorOf(function, argument);
    if (tensor != nullptr && tensor->opaque) return TypeError(title, " takes no opaque values");
  }
  for (const Operand& result : call.results) {
    const Tensor* tensor = TensorOf(function, result);
    if (tensor == nullptr || tensor->opaque ||
        StridesOf(*function.pool, *tensor) != RowMajorStrides(*function.pool, tensor->shape)) {
      return TypeError("the results of ", title, " are row-major tensors");
    }
    for (const Expr extent : tensor->shape) {
      if (extent->op != Op::kSymbol || bound.contains(extent)) continue;
      return ValueError("a result of ", title, " has the size ", ToString(extent),
                        ", which nothing before it gives");
    }
  }
  return call.callee.starts_with(kLaunch) ? CheckLaunch(call) : CheckCollective(function, call);
}

// A row-major stage whose elements are those of `source`, through `f`. The passes make a plain copy
// a view where they can prove that the layout is the same.
TensorId AddRowMajor(Function& function, TensorId source, absl::FunctionRef<Expr(Expr)> f,
                     std::vector<Statement>& body) {
  const Tensor& from = function.tensors[source];
  const Expr value = f(Load(from.dtype, source, function.pool->Bool(true), AxesOf(from.shape)));
  Tensor copy = {.dtype = value->dtype, .shape = from.shape};
  copy.strides = RowMajorStrides(*function.pool, copy.shape);
  const auto id = static_cast<TensorId>(function.tensors.size());
  body.emplace_back(Stage{id, {}, value});
  function.tensors.push_back(std::move(copy));
  return id;
}

// Turns the bits of floats into integers of the same order, and back.
Expr FlipNegatives(Expr bits) {
  const int64_t magnitude = bits->dtype == DType::kInt64 ? INT64_MAX : INT32_MAX;
  return Select(Less(bits, 0), Apply(Op::kXor, {bits, IntegerLike(bits, magnitude)}), bits);
}

// The libraries' max and min may drop a NaN. So floats travel as integers of the same order, with
// NaN as the one that wins. Returns the stage that must follow the call.
Stage CompareAsIntegers(Function& function, Call& call, runtime::Combiner combiner,
                        std::vector<Statement>& body) {
  const TensorId result = std::get<TensorId>(call.results[0]);
  Tensor keys = function.tensors[result];
  const DType type = keys.dtype;
  const bool wide = type == DType::kFloat64;
  const DType real = wide ? DType::kFloat64 : DType::kFloat32;
  keys.dtype = wide ? DType::kInt64 : DType::kInt32;
  const int64_t greatest = wide ? INT64_MAX : INT32_MAX;
  const Expr nan = function.pool->Integer(
      keys.dtype, combiner == runtime::Combiner::kMax ? greatest : -greatest - 1);
  const auto to_key = [&](Expr element) {
    const Expr x = Cast(real, element);
    return Select(NotEqual(x, x), nan, FlipNegatives(Bitcast(keys.dtype, x)));
  };
  call.arguments[0] = AddRowMajor(function, std::get<TensorId>(call.arguments[0]), to_key, body);
  const auto id = static_cast<TensorId>(function.tensors.size());
  const Expr key = Load(keys.dtype, id, function.pool->Bool(true), AxesOf(keys.shape));
  function.tensors.push_back(std::move(keys));
  call.results[0] = id;
  return {result, {}, Cast(type, Bitcast(real, FlipNegatives(key)))};
}

// The combiner of a collective that takes the max or min of floats.
std::optional<runtime::Combiner> FloatComparison(const Function& function, const Call& call) {
  const std::optional<CollectiveCall> parsed = ParseCollective(call.callee);
  const bool compares = parsed && (parsed->combiner == runtime::Combiner::kMax ||
                                   parsed->combiner == runtime::Combiner::kMin);
  if (!compares || !IsFloat(TensorOf(function, call.results[0])->dtype)) return std::nullopt;
  return parsed->combiner;
}

bool Writes(const Call& call, TensorId id) { return std::ranges::count(call.writes, id) > 0; }

}  // namespace

absl::StatusOr<Function> PrepareGpuCalls(const Function& function, const Target& target) {
  const auto is_one = [](const Statement& statement) {
    const auto* call = std::get_if<Call>(&statement);
    return call != nullptr && IsGpuCall(call->callee);
  };
  if (std::ranges::none_of(function.body, is_one)) return function;
  Function prepared = Clone(function);
  Symbols bound;
  AddBound(prepared, prepared.parameters, bound);
  std::vector<Statement> body;
  for (Statement& statement : prepared.body) {
    if (is_one(statement)) {
      Call& call = std::get<Call>(statement);
      KILN_RETURN_IF_ERROR(Check(prepared, call, target, bound));
      if (const std::optional<runtime::Combiner> combiner = FloatComparison(prepared, call)) {
        const Stage after = CompareAsIntegers(prepared, call, *combiner, body);
        body.insert(body.end(), {call, after});
        continue;
      }
      for (Operand& argument : call.arguments) {
        auto* id = std::get_if<TensorId>(&argument);
        if (id != nullptr && !Writes(call, *id))
          *id = AddRowMajor(prepared, *id, std::identity(), body);
      }
    } else if (const auto* other = std::get_if<Call>(&statement)) {
      AddBound(prepared, other->results, bound);
    }
    body.push_back(std::move(statement));
  }
  prepared.body = std::move(body);
  return prepared;
}

void GpuCalls::Lower(HostFunction& function) {
  Lower(function.interface, function.steps);
  if (function.overlapping_steps) Lower(function.interface, *function.overlapping_steps);
}

void GpuCalls::Lower(const Function& function, Steps& steps) {
  Steps lowered;
  for (Step& step : steps) {
    if (auto* call = std::get_if<Call>(&step); call != nullptr && IsGpuCall(call->callee)) {
      for (const Operand& result : call->results) {
        call->writes.push_back(std::get<TensorId>(result));
        lowered.emplace_back(Allocate{call->writes.back(), /*scratch=*/false});
      }
      if (const std::optional<CollectiveCall> collective = ParseCollective(call->callee)) {
        call->arguments.push_back(call->results.front());
        if (names_.try_emplace(call->callee).second) {
          callees_.push_back({.name = call->callee, .collective = *collective});
        }
      } else {
        call->callee = LowerLaunch(function, *call);
      }
      call->results.clear();
    }
    lowered.push_back(std::move(step));
  }
  steps = std::move(lowered);
}

std::string GpuCalls::LowerLaunch(const Function& function, Call& call) {
  LaunchCall launch = ParseLaunch(call.callee).value_or(LaunchCall());
  for (size_t i = 0; i < launch.result_places.size(); ++i) {
    const auto place = static_cast<int>(kLaunchConfigArguments + launch.result_places[i]);
    call.arguments.insert(call.arguments.begin() + place, call.results[i]);
  }
  HandwrittenKernel kernel = {.source = std::move(launch.source), .name = launch.name};
  std::string key;
  for (const Operand& operand : std::span(call.arguments).subspan(kLaunchConfigArguments)) {
    HandwrittenKernel::Argument argument = {IsInt(operand) ? DType::kIndex : DType::kFloat64};
    if (const Tensor* tensor = TensorOf(function, operand)) {
      argument = {tensor->dtype, /*is_tensor=*/true, Writes(call, std::get<TensorId>(operand))};
    }
    kernel.arguments.push_back(argument);
    absl::StrAppend(&key, static_cast<int>(argument.dtype), argument.is_tensor ? "*" : "",
                    argument.written ? "w " : " ");
  }
  if (kernel.MayFault()) call.arguments.emplace_back(function.pool->Index(0));
  const auto [entry, fresh] = names_.try_emplace(key + call.callee);
  if (fresh) {
    kernel.symbol = HandwrittenSymbol(kernels_.size(), kernel.name);
    entry->second = std::string(kLaunch) + kernel.symbol;
    callees_.push_back(
        {.name = entry->second, .kernel = kernel.symbol, .may_fault = kernel.MayFault()});
    kernels_.push_back(std::move(kernel));
  }
  return entry->second;
}

}  // namespace kiln
