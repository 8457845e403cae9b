#include "backends/program.h"

#include <algorithm>
#include <variant>

#include "backends/link/calls.h"
#include "backends/program_state.h"
#include "backends/support/counters.h"
#include "backends/support/symbols.h"
#include "backends/support/targets.h"
#include "ir/expr/status.h"
#include "ir/text/print.h"
#include "runtime/gpu/ranges.h"

namespace kiln {
namespace {

// How many functions a message or a description lists.
constexpr size_t kMaxListed = 12;

// Makes a slot for each GPU kernel, whose address becomes the symbol `<kernel>_ptr`.
void AddKernelSlots(Program::State& state, std::vector<AbsoluteSymbol>& symbols) {
  const DeviceCode& device = state.image.device;
  const Target& target = state.inputs.targets.main;
  if (!target.is_gpu()) return;
  symbols.push_back({kDeviceModuleSymbol, &state.device_module});
  state.slots.reserve(device.kernels.size());
  for (const std::string& kernel : device.kernels) {
    state.slots.push_back({.module = &state.device_module, .name = kernel.c_str()});
    symbols.push_back({SlotSymbol(kernel), &state.slots.back()});
  }
  state.device_module = {.binary = device.compiled.binary.data(),
                         .arch = target.arch.c_str(),
                         .slots = state.slots.data(),
                         .slot_count = static_cast<int32_t>(state.slots.size()),
                         .device_type = DeviceTypeOf(target.kind)};
}

absl::Status AddImports(Program::State& state, std::vector<AbsoluteSymbol>& symbols) {
  const std::vector<std::string>& imports = state.image.imports;
  for (size_t i = 0; i < imports.size(); ++i) {
    const auto registered = state.registry.find(imports[i]);
    if (registered == state.registry.end() || registered->second.function == nullptr) {
      return ValueError("unresolved function: the program calls ", Quoted(imports[i]),
                        ", which is not registered");
    }
    symbols.push_back(
        {ImportSymbol(i, imports[i]), reinterpret_cast<void*>(registered->second.function)});
  }
  return absl::OkStatus();
}

// An image is the same whatever is registered, so this comes after the cache.
absl::Status CheckRegisteredCalls(const Program::State& state) {
  const auto signature_of = [&](const std::string& name) {
    const auto found = state.registry.find(name);
    return found == state.registry.end() ? nullptr : found->second.signature;
  };
  if (std::ranges::none_of(state.image.imports, signature_of)) return absl::OkStatus();
  for (const LinkInputs::Source& source : state.inputs.modules) {
    KILN_ASSIGN_OR_RETURN(const Module module, source.Parse());
    const DeviceKind device = state.inputs.targets.Of(source.on_cpu).kind;
    for (const Function& function : module.functions) {
      for (const Statement& statement : function.body) {
        const auto* call = std::get_if<Call>(&statement);
        const Signature* callee = call != nullptr ? signature_of(call->callee) : nullptr;
        if (callee != nullptr) KILN_RETURN_IF_ERROR(CheckCall(function, device, *call, *callee));
      }
    }
  }
  return absl::OkStatus();
}

std::string Counted(int64_t count, const char* noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

}  // namespace

Program::State::~State() { kiln_gpu_release_module(&device_module); }

absl::StatusOr<Program> LoadImage(LinkInputs inputs, Image image, const Registry& registry,
                                  ProgramStats stats) {
  const runtime::Range range("kiln: link");
  Stopwatch stopwatch;
  auto state = std::make_shared<Program::State>();
  state->inputs = std::move(inputs);
  state->image = std::move(image);
  state->target = TargetName(state->inputs.targets.main);
  state->registry = registry;

  std::vector<AbsoluteSymbol> symbols;
  AddKernelSlots(*state, symbols);
  KILN_RETURN_IF_ERROR(AddImports(*state, symbols));
  KILN_RETURN_IF_ERROR(CheckRegisteredCalls(*state));
  const std::vector<Signature>& signatures = state->image.functions;
  std::vector<std::string> entry_points;
  entry_points.reserve(signatures.size());
  for (const Signature& signature : signatures) {
    entry_points.push_back(FunctionSymbol(entry_points.size(), signature.name));
  }
  KILN_ASSIGN_OR_RETURN(state->code, LinkedCode::Link(state->image.objects, symbols, entry_points));

  state->functions.reserve(signatures.size());
  for (size_t i = 0; i < signatures.size(); ++i) {
    state->functions.push_back(
        {signatures[i], reinterpret_cast<KilnFunction>(state->code->addresses()[i])});
    state->by_name[signatures[i].name] = &state->functions.back();
  }
  stats.modules = static_cast<int64_t>(state->inputs.modules.size());
  stats.kernels = state->image.kernel_count;
  RecordPhase(stats.seconds, "link", stopwatch.Lap());
  state->stats = std::move(stats);
  ++process_counters.links;
  if (state->stats.cache_hit) ++process_counters.cache_hits;
  return Program(std::move(state));
}

ProcessStats GetProcessStats() {
  return {.links = process_counters.links,
          .device_compiles = process_counters.device_compiles,
          .kernels = process_counters.kernels,
          .cache_hits = process_counters.cache_hits};
}

const std::string& Program::target() const { return state_->target; }
const ProgramStats& Program::stats() const { return state_->stats; }
std::span<const EntryPoint> Program::functions() const { return state_->functions; }

absl::StatusOr<const EntryPoint*> Program::Find(std::string_view name) const {
  const auto found = state_->by_name.find(std::string(name));
  if (found != state_->by_name.end()) return found->second;
  std::string names;
  for (const EntryPoint& function : functions().first(std::min(functions().size(), kMaxListed))) {
    absl::StrAppend(&names, names.empty() ? "" : ", ", Quoted(function.signature.name));
  }
  return absl::NotFoundError(absl::StrCat("unknown function ", Quoted(name), ": the program has ",
                                          names.empty() ? "none" : names,
                                          functions().size() > kMaxListed ? ", ..." : ""));
}

std::string ToString(const Program& program) {
  const std::span<const EntryPoint> functions = program.functions();
  std::string text = absl::StrCat("Program for ", program.target(), " with ",
                                  Counted(std::ssize(functions), "function"), " and ",
                                  Counted(program.stats().kernels, "kernel"));
  for (const EntryPoint& function : functions.first(std::min(functions.size(), kMaxListed))) {
    absl::StrAppend(&text, "\n  ", ToString(function.signature));
  }
  return functions.size() > kMaxListed ? text + "\n  ..." : text;
}

}  // namespace kiln
