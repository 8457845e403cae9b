#include "backends/support/targets.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "ir/expr/status.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/TargetParser/X86TargetParser.h"
#include "runtime/cpu/processor.h"
#include "runtime/gpu/gpu.h"
#include "runtime/support/bundle.h"

namespace kiln {
namespace {

using Features = llvm::StringMap<bool>;

constexpr std::array<std::string_view, 4> kCpuLevels = {"x86-64", "x86-64-v2", "x86-64-v3",
                                                        "x86-64-v4"};

// The multiprocessors of each NVIDIA generation's usual data-centre chip.
struct Chip {
  int generation;
  int processors;
};
constexpr Chip kNvidiaChips[] = {{70, 80},  {75, 40},   {80, 108}, {86, 84},   {87, 16}, {89, 142},
                                 {90, 132}, {100, 148}, {110, 20}, {120, 188}, {121, 48}};

// The same for AMD's compute units, where the generation is the hexadecimal number after "gfx".
constexpr Chip kAmdChips[] = {{0x900, 60},  {0x908, 120}, {0x90a, 104}, {0x940, 304},
                              {0x950, 256}, {0x1000, 40}, {0x1100, 48}, {0x1200, 32}};
constexpr int kFirstAmdWith32Lanes = 0x1000;

// What LLVM calls the parts of APX, all of which need the system to save its registers.
constexpr std::array<std::string_view, 8> kApxFeatures = {"egpr", "push2pop2", "ppx", "ndd",
                                                          "ccmp", "nf",        "cf",  "zu"};

// Each is a compile, on a thread of its own.
constexpr size_t kMaxArchitectures = 32;

Target CpuTarget(std::string arch, const Features& features) {
  std::vector<std::string> list;
  for (const auto& feature : features) {
    list.push_back((feature.second ? "+" : "-") + feature.first().str());
  }
  // Those that are off come last: enabling a feature enables all that it implies.
  std::ranges::sort(list);
  const bool avx512 = features.lookup("avx512f") && features.lookup("avx512vl") &&
                      features.lookup("avx512bw") && features.lookup("avx512dq");
  return {.kind = DeviceKind::kCpu,
          .arch = std::move(arch),
          .features = absl::StrJoin(list, ","),
          .vector_bytes = avx512 ? 64 : (features.lookup("avx2") ? 32 : 16),
          .has_fma = features.lookup("fma")};
}

// LLVM 19 to 21 report APX without asking the system. The runtime asks, and refuses code with
// features that it does not find.
Features WithoutUnusable(Features features, uint64_t usable) {
  for (auto& feature : features) {
    const bool is_apx = std::ranges::count(kApxFeatures, std::string_view(feature.first())) > 0;
    const uint64_t needed = runtime::FeaturesIn(is_apx ? "+egpr" : "+" + feature.first().str());
    if ((needed & ~usable) != 0) feature.second = false;
  }
  return features;
}

const Features& HostFeatures() {
  static const auto* const features =
      new Features(WithoutUnusable(llvm::sys::getHostCPUFeatures(), runtime::ProcessorFeatures()));
  return *features;
}

bool IsProcessorName(llvm::StringRef name) {
  return llvm::X86::parseArchX86(name, /*Only64Bit=*/true) != llvm::X86::CK_None;
}

Target NamedCpuTarget(const std::string& arch) {
  llvm::SmallVector<llvm::StringRef> names;
  llvm::X86::getFeaturesForCPU(arch, names);
  Features features;
  for (const llvm::StringRef name : names) {
    features[name] = true;
    llvm::X86::updateImpliedFeatures(name, true, features);
  }
  return CpuTarget(arch, features);
}

Target CudaTarget(int generation) {
  Target target = {.kind = DeviceKind::kCuda,
                   .arch = absl::StrCat("sm_", generation),
                   .generation = generation,
                   .max_cluster = generation >= 90 ? 8 : 1};
  for (const Chip& chip : kNvidiaChips) {
    if (chip.generation <= generation) target.processors = chip.processors;
  }
  return target;
}

Target HipTarget(int generation) {
  Target target = {.kind = DeviceKind::kHip,
                   .arch = absl::StrCat("gfx", absl::Hex(generation)),
                   .generation = generation,
                   .warp_lanes = generation >= kFirstAmdWith32Lanes ? 32 : 64};
  for (const Chip& chip : kAmdChips) {
    if (chip.generation <= generation) target.processors = chip.processors;
  }
  return target;
}

absl::Status CheckGeneration(const Target& target) {
  const Target oldest = target.kind == DeviceKind::kCuda ? CudaTarget(kNvidiaChips[0].generation)
                                                         : HipTarget(kAmdChips[0].generation);
  if (target.generation >= oldest.generation) return absl::OkStatus();
  return ValueError(target.arch, " is too old: Kiln needs ", oldest.arch, " or later");
}

// The number after `prefix`, written in the one plain way.
bool ParseNumberAfter(const std::string& text, const std::string& prefix, int* number) {
  return text.starts_with(prefix) && absl::SimpleAtoi(text.substr(prefix.size()), number) &&
         *number >= 0 && text == absl::StrCat(prefix, *number);
}

std::optional<Target> ArchitectureNamed(DeviceKind kind, const std::string& name) {
  int number = 0;
  if (kind == DeviceKind::kCuda) {
    if (ParseNumberAfter(name, "sm_", &number)) return CudaTarget(number);
  } else if (name.starts_with("gfx") && absl::SimpleHexAtoi(name.substr(3), &number) &&
             HipTarget(number).arch == name) {
    return HipTarget(number);
  }
  return std::nullopt;
}

// One plan serves them all. Shuffles among 32 lanes are as right in each half of a wave of 64.
absl::StatusOr<Target> CommonTarget(std::vector<Target> targets) {
  std::ranges::sort(targets, {}, &Target::generation);
  targets.erase(std::ranges::unique(targets).begin(), targets.end());
  if (targets.size() > kMaxArchitectures) {
    return ValueError("a target lists ", targets.size(), " architectures; the limit is ",
                      kMaxArchitectures);
  }
  Target common = targets.front();
  KILN_RETURN_IF_ERROR(CheckGeneration(common));
  for (size_t i = 1; i < targets.size(); ++i) {
    absl::StrAppend(&common.arch, ",", targets[i].arch);
    common.warp_lanes = std::min(common.warp_lanes, targets[i].warp_lanes);
    common.processors = std::max(common.processors, targets[i].processors);
  }
  return common;
}

// Nothing if `text` is not a well-formed target of this vendor.
std::optional<absl::StatusOr<Target>> ParseGpuTarget(const std::string& text, DeviceKind kind) {
  const std::string prefix = TargetName({.kind = kind});
  KilnDevice device = {DeviceTypeOf(kind), 0};
  if (text + ":" == prefix) {
    const absl::Status status = ToStatus(runtime::CurrentGpu(device.type, &device.id));
    return status.ok() ? TargetOf(device) : status;
  }
  if (ParseNumberAfter(text, prefix, &device.id)) return TargetOf(device);
  if (!text.starts_with(prefix)) return std::nullopt;
  std::vector<Target> targets;
  for (const std::string& name : runtime::SplitArchitectures(text.substr(prefix.size()))) {
    std::optional<Target> target = ArchitectureNamed(kind, name);
    if (!target) return std::nullopt;
    targets.push_back(*std::move(target));
  }
  return CommonTarget(std::move(targets));
}

}  // namespace

bool IsCpuLevel(std::string_view name) {
  return name.starts_with("cpu:") && std::ranges::count(kCpuLevels, name.substr(4)) > 0;
}

absl::StatusOr<Target> ParseTarget(std::string_view name) {
  const std::string text(name);
  if (text == "cpu") return HostTarget();
  if (text.starts_with("cpu:")) {
    const std::string arch = text.substr(4);
    // A virtual machine may lack some of its processor's features.
    if (arch == HostTarget().arch && !IsCpuLevel(text)) return HostTarget();
    if (IsProcessorName(arch)) return NamedCpuTarget(arch);
  }
  for (const DeviceKind kind : {DeviceKind::kCuda, DeviceKind::kHip}) {
    if (auto target = ParseGpuTarget(text, kind)) return *std::move(target);
  }
  return ValueError("unknown target \"", absl::Utf8SafeCHexEscape(text),
                    R"(": expected "cpu", "cpu:x86-64", "cpu:x86-64-v2" to "cpu:x86-64-v4", )",
                    R"(a processor such as "cpu:znver3", )",
                    R"("cuda", "hip", a device such as "cuda:0", or architectures such as )",
                    R"("cuda:sm_90" and "hip:gfx90a,gfx942")");
}

absl::StatusOr<Target> TargetOf(KilnDevice device) {
  if (device.type == KILN_CPU) return HostTarget();
  runtime::GpuProperties properties;
  KILN_RETURN_IF_ERROR(ToStatus(runtime::GetGpuProperties(device, &properties)));
  std::optional<Target> target = ArchitectureNamed(
      device.type == KILN_CUDA ? DeviceKind::kCuda : DeviceKind::kHip, properties.arch);
  if (!target) {
    return ValueError(properties.name, " has the unknown architecture \"", properties.arch, "\"");
  }
  KILN_RETURN_IF_ERROR(CheckGeneration(*target));
  target->warp_lanes = properties.warp_lanes;
  target->processors = properties.processors;
  // Each block of a cluster needs a multiprocessor, and a slice of a GPU may have too few.
  if (target->processors < target->max_cluster) target->max_cluster = 1;
  return *std::move(target);
}

const Target& HostTarget() {
  static const auto* const target = [] {
    // A processor newer than this LLVM has no name, yet its features are known.
    const llvm::StringRef name = llvm::sys::getHostCPUName();
    return new Target(CpuTarget(IsProcessorName(name) ? name.str() : "x86-64", HostFeatures()));
  }();
  return *target;
}

std::string UsableFeatures(std::string_view reported, uint64_t usable) {
  Features features;
  for (const absl::string_view feature :
       absl::StrSplit(absl::string_view(reported.data(), reported.size()), ',')) {
    features[std::string(feature.substr(1))] = feature[0] == '+';
  }
  return CpuTarget("", WithoutUnusable(std::move(features), usable)).features;
}

absl::Status CheckHostCanRun(const Target& target) {
  std::vector<std::string> missing;
  for (const absl::string_view feature : absl::StrSplit(target.features, ',', absl::SkipEmpty())) {
    const std::string name(feature.substr(1));
    // LLVM does not report those that every x86-64 processor has.
    const auto known = HostFeatures().find(name);
    if (feature[0] == '+' && known != HostFeatures().end() && !known->second) {
      missing.push_back(name);
    }
  }
  if (missing.empty()) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("this processor cannot run code for ",
                                             TargetName(target), ": it lacks ",
                                             absl::StrJoin(missing, ", ")));
}

std::string TargetName(const Target& target) {
  constexpr std::array kPrefixes = {"cpu:", "cuda:", "hip:"};
  return kPrefixes[static_cast<size_t>(target.kind)] + target.arch;
}

int32_t DeviceTypeOf(DeviceKind kind) {
  constexpr std::array kTypes = {KILN_CPU, KILN_CUDA, KILN_ROCM};
  return kTypes[static_cast<size_t>(kind)];
}

absl::Status ToStatus(const runtime::Error& error) {
  switch (error.status) {
    case KILN_OK:
      return absl::OkStatus();
    case KILN_TYPE_ERROR:
      return TypeError(error.message);
    case KILN_VALUE_ERROR:
    case KILN_MISMATCH:
      return ValueError(error.message);
    case KILN_INDEX_ERROR:
      return IndexError(error.message);
    case KILN_OUT_OF_MEMORY:
      return absl::ResourceExhaustedError(error.message);
    default:
      return absl::UnavailableError(error.message);
  }
}

}  // namespace kiln
