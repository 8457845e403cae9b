#include "backends/link/image.h"

#include "backends/link/host_code.h"
#include "backends/link/inline_calls.h"
#include "backends/support/counters.h"
#include "backends/support/jobs.h"
#include "codegen/gpu/source.h"
#include "ir/expr/status.h"
#include "ir/verify/read.h"
#include "runtime/gpu/ranges.h"
#include "runtime/support/bundle.h"

namespace kiln {

absl::StatusOr<Module> LinkInputs::Source::Parse() const {
  KILN_ASSIGN_OR_RETURN(Module module, ReadModule(text));
  for (Function& function : module.functions) {
    if (!guarded) function.guarded = nullptr;
  }
  return module;
}

absl::StatusOr<DeviceCode> BuildDeviceCode(const LoweredProgram& lowered, const Target& target,
                                           const DeviceCode& known) {
  DeviceCode code = {.kernels = lowered.DeviceSymbols()};
  if (code.kernels.empty()) return code;
  const runtime::Range range("kiln: device_compile");
  std::vector<NamedKernel> kernels;
  for (const LoweredProgram::Kernel& kernel : lowered.gpu_kernels()) {
    kernels.push_back({kernel.symbol, kernel.function.get()});
  }
  KILN_ASSIGN_OR_RETURN(code.source, EmitGpuSource(kernels, target));
  KILN_ASSIGN_OR_RETURN(const std::string handwritten,
                        EmitHandwritten(lowered.gpu_calls().kernels(), target.kind));
  code.source += handwritten;
  if (code.source == known.source) return known;
  KILN_ASSIGN_OR_RETURN(const Rtc rtc, Rtc::Open(target.kind, target.generation));
  KILN_ASSIGN_OR_RETURN(code.compiled,
                        rtc.Compile(code.source, target, lowered.DeviceSymbols().size()));
  process_counters.device_compiles += std::ssize(runtime::SplitArchitectures(target.arch));
  return code;
}

absl::StatusOr<Image> BuildImage(const LoweredProgram& lowered, const Targets& targets,
                                 PhaseSeconds& phases) {
  Image image;
  image.imports = lowered.Imports();
  const size_t device_kernels = lowered.DeviceSymbols().size();
  image.kernel_count = static_cast<int64_t>(lowered.cpu_kernels().size() + device_kernels);
  for (const LoweredProgram::Stub& stub : lowered.stubs()) {
    image.functions.push_back(SignatureOf(stub.function, stub.device));
  }

  const std::vector<HostUnit> units = DivideHostCode(lowered);
  image.objects.resize(units.size());
  std::vector<Job> host_jobs;
  host_jobs.reserve(units.size());
  for (size_t i = 0; i < units.size(); ++i) {
    host_jobs.emplace_back([&, i]() -> absl::Status {
      KILN_ASSIGN_OR_RETURN(image.objects[i],
                            CompileHostUnit(lowered, targets, units[i], CodeForm::kObject));
      return absl::OkStatus();
    });
  }

  double device_seconds = 0;
  std::vector<Job> jobs;
  if (device_kernels > 0) {
    jobs.emplace_back([&]() -> absl::Status {
      Stopwatch stopwatch;
      KILN_ASSIGN_OR_RETURN(image.device, BuildDeviceCode(lowered, targets.main));
      device_seconds = stopwatch.Lap();
      return absl::OkStatus();
    });
  }
  jobs.emplace_back([&]() -> absl::Status {
    const runtime::Range range("kiln: host_compile");
    Stopwatch stopwatch;
    KILN_RETURN_IF_ERROR(RunJobs(host_jobs));
    RecordPhase(phases, "host_compile", stopwatch.Lap());
    return absl::OkStatus();
  });
  // NVRTC loses some kilobytes with each thread that has used it, so it gets this one if it fits.
  if (device_kernels > 0 && HasUsualStack()) std::swap(jobs[0], jobs[1]);
  KILN_RETURN_IF_ERROR(RunJobs(jobs));
  if (device_kernels > 0) RecordPhase(phases, "device_compile", device_seconds);
  process_counters.kernels += image.kernel_count;
  return image;
}

absl::StatusOr<LoweredProgram> Replan(const LinkInputs& inputs, PassObserver observer) {
  std::vector<LinkedModule> modules;
  for (const LinkInputs::Source& source : inputs.modules) {
    KILN_ASSIGN_OR_RETURN(Module module, source.Parse());
    modules.push_back({std::move(module), source.on_cpu});
  }
  if (auto inlined = InlineCalls(modules)) modules = *std::move(inlined);
  LoweredProgram lowered(std::move(observer));
  for (const auto& [module, on_cpu] : modules) {
    KILN_RETURN_IF_ERROR(lowered.Split(module, inputs.targets.Of(on_cpu)));
  }
  return lowered;
}

}  // namespace kiln
