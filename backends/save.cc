// Program::Save and Program::Load.
#include <algorithm>
#include <optional>
#include <utility>

#include "backends/compiler.h"
#include "backends/program_state.h"
#include "backends/store/saved_program.h"
#include "backends/support/build_info.h"
#include "backends/support/compile_scope.h"
#include "backends/support/files.h"
#include "backends/support/log.h"
#include "backends/support/targets.h"
#include "ir/expr/status.h"
#include "ir/text/print.h"
#include "runtime/gpu/gpu.h"
#include "runtime/support/bundle.h"

namespace kiln {
namespace {

// The saved CPU target if it is a level that this machine can run, and else this machine's.
std::string CpuTargetHere(const std::string& saved) {
  const absl::StatusOr<Target> target = ParseTarget(saved);
  return IsCpuLevel(saved) && target.ok() && CheckHostCanRun(*target).ok() ? saved : "cpu";
}

// The saved GPU target, unless this machine has GPUs and none is of it: then the current one's.
absl::StatusOr<std::string> GpuTargetHere(const std::string& saved) {
  KILN_ASSIGN_OR_RETURN(const Target target, ParseTarget(saved));
  const int32_t type = DeviceTypeOf(target.kind);
  int count = 0;
  if (runtime::GpuCount(type, &count)) return saved;
  const std::vector<std::string> architectures = runtime::SplitArchitectures(target.arch);
  for (int32_t id = 0; id < count; ++id) {
    const absl::StatusOr<Target> device = TargetOf({type, id});
    if (device.ok() && std::ranges::count(architectures, device->arch) > 0) return saved;
  }
  return saved.substr(0, saved.find(':'));
}

// A CUDA 12 driver loads nothing that NVRTC 13 made.
bool DriverIsTooOld(const Target& target, const DeviceBinary& code) {
  runtime::GpuProperties gpu;
  return code.least_driver > 0 &&
         !runtime::GetGpuProperties({DeviceTypeOf(target.kind), 0}, &gpu) &&
         gpu.driver_release < code.least_driver;
}

absl::StatusOr<Program> CompileAgain(const SavedProgram& saved, const std::string& target,
                                     const Registry& registry) {
  KILN_ASSIGN_OR_RETURN(Compiler compiler, Compiler::Create(target));
  const std::string cpu_target = CpuTargetHere(saved.cpu_target);
  for (const LinkInputs::Source& source : saved.modules) {
    KILN_ASSIGN_OR_RETURN(const Module module, source.Parse());
    KILN_RETURN_IF_ERROR(compiler.Add(module, source.on_cpu ? cpu_target : ""));
  }
  for (const auto& [name, registered] : registry) {
    KILN_RETURN_IF_ERROR(compiler.Register(name, registered));
  }
  return compiler.Link();
}

absl::StatusOr<Program> LoadBytes(std::string_view file, const Registry& registry) {
  Stopwatch stopwatch;
  KILN_ASSIGN_OR_RETURN(const std::string_view payload, Unseal(kSavedFormat, file));
  SavedProgram saved;
  if (!Decode(payload, saved)) return ValueError("it is damaged: its parts do not add up");

  std::string target = saved.target;
  bool gpu_fits = true;
  if (saved.target.starts_with("cpu")) {
    target = CpuTargetHere(saved.target);
  } else if (!std::ranges::all_of(saved.modules, &LinkInputs::Source::on_cpu)) {
    KILN_ASSIGN_OR_RETURN(target, GpuTargetHere(saved.target));
    gpu_fits = target == saved.target;
  }
  LinkInputs inputs;
  Image image;
  if (!gpu_fits || saved.build_id != kBuildId || !Decode(saved.binaries, inputs.targets, image) ||
      !CheckHostCanRun(inputs.targets.cpu).ok() ||
      DriverIsTooOld(inputs.targets.main, image.device.compiled)) {
    LogNote(absl::StrCat("the saved binaries do not fit; compiling for ", target));
    return CompileAgain(saved, target, registry);
  }
  inputs.modules = std::move(saved.modules);
  ProgramStats stats;
  RecordPhase(stats.seconds, "read", stopwatch.Lap());
  return LoadImage(std::move(inputs), std::move(image), registry, std::move(stats));
}

}  // namespace

absl::Status Program::Save(const std::string& path) const {
  const LinkInputs& inputs = state_->inputs;
  const bool uses_cpu = std::ranges::any_of(inputs.modules, &LinkInputs::Source::on_cpu);
  const SavedProgram saved = {.target = state_->target,
                              .cpu_target = uses_cpu ? TargetName(inputs.targets.cpu) : "",
                              .modules = inputs.modules,
                              .build_id = kBuildId,
                              .binaries = Encode(inputs.targets, state_->image)};
  const std::string file = Seal(kSavedFormat, Encode(saved));
  if (file.size() > kMaxFileBytes) {
    return ValueError("cannot save ", Quoted(path), ": the program is above the limit of ",
                      kMaxFileBytes, " bytes");
  }
  return WriteFile(path, file);
}

absl::StatusOr<Program> Program::Load(const std::string& path, const Registry& registry) {
  KILN_ASSIGN_OR_RETURN(const std::string file,
                        ReadFile(path, kMaxFileBytes, FileKind::kOutput, kSavedFormat.magic));
  absl::StatusOr<Program> program = InCompiler([&] { return LoadBytes(file, registry); });
  if (program.ok()) return program;
  return absl::Status(program.status().code(),
                      absl::StrCat("cannot load ", Quoted(path), ": ", program.status().message()));
}

}  // namespace kiln
