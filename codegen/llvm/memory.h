// The loads and stores of a CPU kernel. None assumes any alignment, touches an element that its
// guard excludes, or branches.
#pragma once

#include "codegen/llvm/arithmetic.h"
#include "codegen/support/lane_access.h"
#include "codegen/support/scoped_values.h"
#include "ir/lowered/loop.h"
#include "ir/lowered/target.h"

namespace llvm {
class Instruction;
class MDNode;
}  // namespace llvm

namespace kiln {

// An array on the stack of the function that `builder` is in.
llvm::Value* AllocateOnStack(llvm::IRBuilderBase& builder, int64_t bytes);

class LlvmMemory {
 public:
  // `values` holds the inputs of an access by the time that it is emitted.
  LlvmMemory(llvm::IRBuilderBase& builder, const LlvmArithmetic& arithmetic,
             const ScopedValues<llvm::Value*>& values, const Target& target);

  llvm::Value* Load(const Buffer& buffer, llvm::Value* data, const LaneAccess& access);

  // `value` has as many lanes as the access.
  void Store(const Buffer& buffer, llvm::Value* data, const LaneAccess& access, llvm::Value* value);

 private:
  // An access in terms of instructions. With neither `step` nor `offsets`, it is dense.
  struct Place {
    llvm::Type* type;
    llvm::Value* address;
    llvm::Value* mask = nullptr;     // a vector
    llvm::Value* step = nullptr;     // elements between lanes; only without a mask
    llvm::Value* offsets = nullptr;  // of each lane, in elements
  };

  Place Locate(DType type, llvm::Value* data, const LaneAccess& access, bool stores);
  llvm::Value* LaneAddress(const Place& place, int lane);
  llvm::Value* Gather(const Place& place);
  llvm::Value* LookUp(const Buffer& buffer, llvm::Value* data, const LaneAccess& access);
  llvm::Value* LoadFrom(const Place& place, const Buffer& buffer);
  void StoreTo(const Place& place, const Buffer& buffer, llvm::Value* value);
  llvm::Value* Decoy(bool stores);
  llvm::Value* MaskOf(const Place& place, bool stores);
  bool HasMaskedInstruction(const Place& place) const;
  llvm::Value* WithAliasScope(llvm::Instruction* access, const Buffer& buffer) const;

  llvm::IRBuilderBase& builder_;
  const LlvmArithmetic& arithmetic_;
  const ScopedValues<llvm::Value*>& values_;
  const Target& target_;
  llvm::MDNode* read_only_;
  llvm::Value* sink_ = nullptr;
};

}  // namespace kiln
