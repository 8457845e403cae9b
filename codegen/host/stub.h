// The native stub of a function: its host part as LLVM IR, of the type KilnFunction.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "ir/lowered/host.h"

namespace llvm {
class Constant;
class Function;
class FunctionType;
class LLVMContext;
}  // namespace llvm

namespace kiln {

// What a stub needs of the program around it.
struct StubEnvironment {
  int32_t device_type = 0;          // KILN_CPU, KILN_CUDA or KILN_ROCM
  uint64_t processor_features = 0;  // that its kernels need, as in runtime/cpu/processor.h
  // A CPU kernel's function, or a GPU kernel's slot.
  std::function<llvm::Constant*(const LoopFunction& kernel)> kernel;
  std::function<std::string(const LoopFunction& kernel)> kernel_name;
  std::function<llvm::Constant*(const std::string& name)> callee;
  std::function<llvm::Constant*(const std::string& bytes)> constant;
  llvm::Constant* device_module = nullptr;  // on a GPU, if the program has constants
  // The slot of any kernel, if a GPU kernel of the program checks indices.
  llvm::Constant* fault_slot = nullptr;
};

llvm::FunctionType* StubType(llvm::LLVMContext& context);

// Gives `stub` its body, which needs no optimisation and calls only runtime/stub.h.
absl::Status EmitHostStub(const HostFunction& function, const StubEnvironment& environment,
                          llvm::Function& stub);

}  // namespace kiln
