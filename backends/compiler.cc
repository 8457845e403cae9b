#include "backends/compiler.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "backends/link/calls.h"
#include "backends/link/inline_calls.h"
#include "backends/program_state.h"
#include "backends/store/cache.h"
#include "backends/support/compile_scope.h"
#include "backends/support/interruptible_lock.h"
#include "backends/support/targets.h"
#include "ir/expr/status.h"
#include "ir/text/parse.h"
#include "ir/text/print.h"
#include "ir/verify/read.h"
#include "ir/verify/verify.h"
#include "runtime/gpu/ranges.h"
#include "runtime/support/bundle.h"

namespace kiln {

struct Compiler::State {
  InterruptibleLock::Mutex mutex = 0;
  std::string target_name;
  bool linked = false;

  LinkInputs inputs;
  bool has_cpu_target = false;
  absl::flat_hash_set<std::string> names;  // of all functions, registered ones too
  Registry registry;
  DiskCache cache = DiskCache::FromSettings();
  std::vector<LinkedModule> modules;
  // With a cache, modules are split only once it has missed. These are the first of them.
  LoweredProgram lowered;
  size_t split_count = 0;
  PhaseSeconds phases;
  bool interrupted = false;  // by an exception, which leaves only the inputs and the registry whole

  template <typename Work>
  auto WithLock(const char* action, const Work& work) {
    // Outside the scope: a fork must not wait for a thread that waits for one that has paused.
    const InterruptibleLock lock(mutex);
    return InCompiler([&]() -> decltype(work()) {
      if (!lock.owns_lock()) {
        return ValueError("cannot ", action,
                          " from a signal handler that interrupted this Compiler");
      }
      KILN_RETURN_IF_ERROR(CheckOpen(action));
      if (std::exchange(interrupted, true)) KILN_RETURN_IF_ERROR(Restore());
      auto result = work();
      interrupted = false;
      return result;
    });
  }

  absl::Status Restore() {
    lowered = {};
    modules.clear();
    split_count = 0;
    names.clear();
    for (const auto& [name, registered] : registry) names.insert(name);
    for (const LinkInputs::Source& source : inputs.modules) {
      KILN_ASSIGN_OR_RETURN(const Module module, source.Parse());
      KILN_RETURN_IF_ERROR(SplitNowOrLater(module, inputs.targets.Of(source.on_cpu)));
      for (const Function& function : module.functions) names.insert(function.name);
    }
    return absl::OkStatus();
  }

  absl::Status CheckOpen(const char* action) const {
    if (!linked) return absl::OkStatus();
    return ValueError("cannot ", action, " after link: this Compiler has made its Program; ",
                      "start a new Compiler");
  }

  absl::Status CheckNew(const std::string& name) const {
    if (IsGpuCall(name)) return ValueError("the name ", Quoted(name), " is reserved for kiln.gpu");
    if (IsProvided(name)) return ValueError("the name ", Quoted(name), " is reserved");
    if (!names.contains(name)) return absl::OkStatus();
    return ValueError("duplicate function name ", Quoted(name), ": ",
                      registry.contains(name) ? "it is already registered"
                                              : "a module that was added already defines it");
  }

  // A bare "cpu" or "cuda" means the one that the program already has.
  absl::StatusOr<Target> TargetOfModule(std::string_view name) const {
    const Targets& targets = inputs.targets;
    if (name.empty() || name == target_name ||
        name == std::string_view(target_name).substr(0, target_name.find(':'))) {
      return targets.main;
    }
    if (name == "cpu" && has_cpu_target) return targets.cpu;
    KILN_ASSIGN_OR_RETURN(Target target, ParseTarget(name));
    if (target == targets.main) return target;
    if (target.is_gpu()) {
      return ValueError("cannot add a module for ", TargetName(target), " to a program for ",
                        target_name, ": it needs a Compiler of its own");
    }
    if (has_cpu_target && target != targets.cpu) {
      return ValueError("cannot add a module for ", TargetName(target),
                        " to a program whose CPU functions are for ", TargetName(targets.cpu));
    }
    return target;
  }

  absl::Status Add(const Module& module, std::string_view name) {
    KILN_ASSIGN_OR_RETURN(Target target, TargetOfModule(name));
    Stopwatch stopwatch;
    {
      const runtime::Range range("kiln: verify");
      KILN_RETURN_IF_ERROR(Verify(module));
    }
    for (const Function& function : module.functions) {
      KILN_RETURN_IF_ERROR(CheckNew(function.name));
    }
    const auto is_guarded = [](const Function& function) { return function.guarded != nullptr; };
    LinkInputs::Source source = {.text = ToString(module),
                                 .on_cpu = !target.is_gpu(),
                                 .guarded = std::ranges::any_of(module.functions, is_guarded)};
    // Dumping, exporting and loading read it again.
    if (source.text.size() > kMaxTextBytes) {
      return ValueError("the module's text is above the limit of ", kMaxTextBytes >> 20, " MiB");
    }
    const double verify_seconds = stopwatch.Lap();
    KILN_RETURN_IF_ERROR(SplitNowOrLater(module, target));

    RecordPhase(phases, "verify", verify_seconds);
    RecordPhase(phases, "plan", stopwatch.Lap());
    for (const Function& function : module.functions) names.insert(function.name);
    inputs.modules.push_back(std::move(source));
    if (!target.is_gpu()) {
      inputs.targets.cpu = std::move(target);
      has_cpu_target = true;
    }
    return absl::OkStatus();
  }

  absl::Status Register(std::string_view name, Registered registered) {
    if (name.empty()) return ValueError("cannot register a function with an empty name");
    if (registered.function == nullptr) {
      return ValueError("cannot register ", Quoted(name), ": it is null");
    }
    KILN_RETURN_IF_ERROR(CheckNew(std::string(name)));
    names.emplace(name);
    registry[std::string(name)] = std::move(registered);
    return absl::OkStatus();
  }

  absl::Status SplitNowOrLater(const Module& module, const Target& target) {
    if (!cache.enabled) {
      KILN_RETURN_IF_ERROR(lowered.Split(module, target));
      ++split_count;
    }
    LinkedModule& copy = modules.emplace_back(Module(), !target.is_gpu());
    for (const Function& function : module.functions) {
      copy.module.functions.push_back(Clone(function));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Program> PlanAndCompile(const std::optional<std::string>& cache_key) {
    Stopwatch stopwatch;
    if (const std::optional<std::vector<LinkedModule>> inlined = InlineCalls(modules)) {
      LoweredProgram anew;
      for (const auto& [module, on_cpu] : *inlined) {
        KILN_RETURN_IF_ERROR(anew.Split(module, inputs.targets.Of(on_cpu)));
      }
      RecordPhase(phases, "plan", stopwatch.Lap());
      return Compile(anew, cache_key);
    }
    for (; split_count < modules.size(); ++split_count) {
      const auto& [module, on_cpu] = modules[split_count];
      KILN_RETURN_IF_ERROR(lowered.Split(module, inputs.targets.Of(on_cpu)));
    }
    RecordPhase(phases, "plan", stopwatch.Lap());
    return Compile(lowered, cache_key);
  }

  absl::StatusOr<Program> Link() {
    if (!cache.enabled) return PlanAndCompile(std::nullopt);
    Stopwatch stopwatch;
    const std::optional<std::string> key = CacheKeyOf(inputs);
    std::optional<Image> image = key ? cache.Find(*key) : std::nullopt;
    RecordPhase(phases, "cache", stopwatch.Lap());
    if (key && image) {
      absl::StatusOr<Program> program =
          LoadImage(inputs, *std::move(image), registry,
                    {.cache_hit = true, .seconds = phases, .cache_key = *key});
      // If it failed for want of a registered function, compiling names the call.
      if (program.ok()) return program;
    }
    return PlanAndCompile(key);
  }

  absl::StatusOr<Program> Compile(const LoweredProgram& planned,
                                  const std::optional<std::string>& cache_key) const {
    planned.LogPassTimes();
    KILN_RETURN_IF_ERROR(
        CheckCalls(planned, [this](const std::string& name) { return registry.contains(name); }));
    ProgramStats stats = {.seconds = phases};
    KILN_ASSIGN_OR_RETURN(Image image, BuildImage(planned, inputs.targets, stats.seconds));
    if (!image.device.kernels.empty()) {
      stats.device_compiles = std::ssize(runtime::SplitArchitectures(inputs.targets.main.arch));
    }
    const auto reads_files = [](const HandwrittenKernel& kernel) {
      return IncludesUsersFiles(kernel.source);
    };
    // The key does not cover those files, so an entry would outlive a change to them.
    if (cache_key && std::ranges::none_of(planned.gpu_calls().kernels(), reads_files)) {
      Stopwatch stopwatch;
      cache.Store(*cache_key, image);
      stats.cache_key = *cache_key;
      RecordPhase(stats.seconds, "cache", stopwatch.Lap());
    }
    return LoadImage(inputs, std::move(image), registry, std::move(stats));
  }
};

absl::StatusOr<Compiler> Compiler::Create(std::string_view target) {
  return InCompiler([&]() -> absl::StatusOr<Compiler> {
    auto state = std::make_unique<State>();
    Targets& targets = state->inputs.targets;
    KILN_ASSIGN_OR_RETURN(targets.main, ParseTarget(target));
    state->target_name = TargetName(targets.main);
    state->has_cpu_target = !targets.main.is_gpu();
    if (state->has_cpu_target) targets.cpu = targets.main;
    return Compiler(std::move(state));
  });
}

Compiler::Compiler(std::unique_ptr<State> state) : state_(std::move(state)) {}
Compiler::Compiler(Compiler&&) noexcept = default;
Compiler& Compiler::operator=(Compiler&&) noexcept = default;
Compiler::~Compiler() = default;

const std::string& Compiler::target() const { return state_->target_name; }

absl::Status Compiler::Add(const Module& module, std::string_view target) {
  return state_->WithLock("add a module", [&] { return state_->Add(module, target); });
}

absl::Status Compiler::Register(std::string_view name, Registered registered) {
  return state_->WithLock("register a function",
                          [&] { return state_->Register(name, std::move(registered)); });
}

absl::StatusOr<Program> Compiler::Link() {
  State& state = *state_;
  return state.WithLock("link again", [&]() -> absl::StatusOr<Program> {
    KILN_ASSIGN_OR_RETURN(Program program, state.Link());
    state.lowered = {};
    state.modules.clear();
    state.registry = {};
    state.inputs = {};
    state.linked = true;
    return program;
  });
}

}  // namespace kiln
