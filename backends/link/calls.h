// Checks the calls between the functions of a program.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "backends/link/lowered_program.h"
#include "backends/support/signature.h"

namespace kiln {

// The longest chain of calls. Each takes less than 3 KiB of the calling thread's stack.
inline constexpr int kMaxCallDepth = 1000;

// Fails if the callee is on another kind of device, or disagrees with what the call declares.
absl::Status CheckCall(const Function& caller, DeviceKind device, const Call& call,
                       const Signature& callee);

// Fails if a callee is missing, is on another kind of device, disagrees with what a call declares,
// or leads back to its caller.
absl::Status CheckCalls(const LoweredProgram& lowered,
                        absl::FunctionRef<bool(const std::string&)> is_registered);

}  // namespace kiln
