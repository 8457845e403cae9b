// Turns the name of a target into what the compiler knows of it.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "ir/lowered/target.h"
#include "kiln/abi.h"
#include "runtime/support/error.h"

namespace kiln {

// "cpu" (this machine's), "cpu:x86-64-v3", "cpu:znver3", "cuda" (the current GPU), "cuda:1" (a
// device), or "cuda:sm_90" and "cuda:sm_80,sm_90", which need no driver; and "hip" likewise. A list
// gives one target with what all its architectures have, whose `arch` is the list in rising order.
absl::StatusOr<Target> ParseTarget(std::string_view name);

// "cpu:x86-64" to "cpu:x86-64-v4"
bool IsCpuLevel(std::string_view name);

// The target of this machine's CPU, or of one of its GPUs.
absl::StatusOr<Target> TargetOf(KilnDevice device);

const Target& HostTarget();

// What HostTarget keeps of LLVM's list of features, such as "+avx2,-egpr". `usable` is from
// runtime::ProcessorFeatures.
std::string UsableFeatures(std::string_view reported, uint64_t usable);

// Fails, naming the features that are missing, if this machine cannot run a CPU target's code.
absl::Status CheckHostCanRun(const Target& target);

// "cpu:znver3", "cuda:sm_90"
std::string TargetName(const Target& target);

// KILN_CPU, KILN_CUDA or KILN_ROCM
int32_t DeviceTypeOf(DeviceKind kind);

absl::Status ToStatus(const runtime::Error& error);

}  // namespace kiln
