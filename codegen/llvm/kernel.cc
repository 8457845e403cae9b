#include "codegen/llvm/kernel.h"

#include <algorithm>
#include <variant>
#include <vector>

#include "codegen/llvm/arithmetic.h"
#include "codegen/llvm/helpers.h"
#include "codegen/llvm/memory.h"
#include "codegen/support/faults.h"
#include "codegen/support/libm.h"
#include "codegen/support/scoped_values.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/MDBuilder.h"
#include "llvm/IR/Module.h"

namespace kiln {
namespace {

using llvm::BasicBlock;
using llvm::Value;

class KernelEmitter {
 public:
  KernelEmitter(const LoopFunction& kernel, const Target& target, llvm::Function& function)
      : kernel_(kernel),
        function_(function),
        builder_(BasicBlock::Create(function.getContext(), "entry", &function)),
        arithmetic_(builder_, kernel.narrow_indices),
        memory_(builder_, arithmetic_, values_, target) {}

  absl::Status Run() {
    BindArguments();
    EmitLoop(kernel_.block, function_.getArg(1), function_.getArg(2), builder_.getInt64(1), {},
             kernel_.body);
    builder_.CreateRetVoid();
    return status_;
  }

 private:
  void BindArguments() {
    int slot = 0;
    auto next = [&](llvm::Type* type) {
      return builder_.CreateLoad(
          type, builder_.CreateConstGEP1_64(builder_.getInt64Ty(), function_.getArg(0), slot++));
    };
    for (const Buffer& buffer : kernel_.buffers) {
      buffers_.push_back(buffer.space == Space::kParameter
                             ? next(builder_.getPtrTy())
                             : AllocateOnStack(builder_, buffer.elements * ByteSize(buffer.dtype)));
    }
    for (Expr scalar : kernel_.scalars) {
      values_.Define(scalar, scalar->dtype == DType::kBool
                                 ? builder_.CreateIsNotNull(next(builder_.getInt8Ty()))
                                 : next(arithmetic_.TypeOf(scalar->dtype, 1)));
    }
    for (const auto& [divisor, reciprocal] : kernel_.reciprocals) {
      arithmetic_.SetReciprocal(divisor, values_[reciprocal]);
    }
    if (kernel_.checks_indices) fault_ = next(builder_.getPtrTy());
  }

  BasicBlock* NewBlock(const char* name) {
    return BasicBlock::Create(builder_.getContext(), name, &function_);
  }

  // Keeps the blocks in the order of the source, for whoever reads a dump.
  void Enter(BasicBlock* block) {
    block->moveAfter(builder_.GetInsertBlock());
    builder_.SetInsertPoint(block);
  }

  void EmitBody(const Body& body) {
    for (const LoopStatement& statement : body) {
      std::visit([this](const auto& kind) { Emit(kind); },
                 static_cast<const LoopStatement::variant&>(statement));
    }
  }

  void Emit(const Evaluate& evaluate) { ValueOf(evaluate.value); }

  // A block is one thread.
  void Emit(const Barrier& /*barrier*/) {}
  // The verifier allows these only on a GPU.
  void Emit(const GroupProduct& /*product*/) {}
  void Emit(const Await& /*await*/) {}

  void Emit(const Read& read) {
    const LaneAccess access = Prepare(read.offset, read.guard);
    Value* value = memory_.Load(kernel_.buffers[read.buffer], buffers_[read.buffer], access);
    values_.Define(read.variable, value);
  }

  void Emit(const Store& store) {
    const LaneAccess access = Prepare(store.offset, store.guard);
    memory_.Store(kernel_.buffers[store.buffer], buffers_[store.buffer], access,
                  ValueOf(store.value, access.lanes));
  }

  void Emit(const Prefetch& prefetch) {
    constexpr int kForReading = 0;
    constexpr int kIntoAllLevels = 3;
    constexpr int kDataCache = 1;
    const int bytes = ByteSize(kernel_.buffers[prefetch.buffer].dtype);
    Value* address = builder_.CreateGEP(builder_.getIntNTy(8 * bytes), buffers_[prefetch.buffer],
                                        ValueOf(prefetch.offset));
    builder_.CreateIntrinsic(llvm::Intrinsic::prefetch, {address->getType()},
                             {address, builder_.getInt32(kForReading),
                              builder_.getInt32(kIntoAllLevels), builder_.getInt32(kDataCache)});
  }

  void Emit(const If& branch) {
    EmitBranch(ValueOf(branch.condition), nullptr, [&] { EmitBody(branch.body); });
  }

  void Emit(const For& loop) {
    Value* begin = ValueOf(loop.begin);
    Value* end = ValueOf(loop.end);
    EmitLoop(loop.counter, begin, end, ValueOf(loop.step), loop.carried, loop.body);
  }

  // Tested at the bottom, the form in which LLVM can hoist from a loop.
  void EmitLoop(Expr counter, Value* begin, Value* end, Value* step,
                std::span<const Carried> carried, const Body& body) {
    std::vector<Value*> initial = {begin};
    for (const Carried& one : carried) initial.push_back(ValueOf(one.initial, one.variable->lanes));
    BasicBlock* before = builder_.GetInsertBlock();
    BasicBlock* turn = NewBlock("loop");
    BasicBlock* after = NewBlock("after_loop");
    builder_.CreateCondBr(builder_.CreateICmpSLT(begin, end), turn, after);

    Enter(turn);
    std::vector<llvm::PHINode*> current;
    for (Value* value : initial) current.push_back(Merge(value, before));
    std::vector<Value*> next = {nullptr};
    values_.InScope([&] {
      if (counter) values_.Define(counter, current[0]);
      for (size_t i = 0; i < carried.size(); ++i)
        values_.Define(carried[i].variable, current[i + 1]);
      EmitBody(body);
      for (const Carried& one : carried) next.push_back(ValueOf(one.next, one.variable->lanes));
    });
    next[0] = builder_.CreateNSWAdd(current[0], step);
    BasicBlock* last = builder_.GetInsertBlock();
    for (size_t i = 0; i < next.size(); ++i) current[i]->addIncoming(next[i], last);
    builder_.CreateCondBr(builder_.CreateICmpSLT(next[0], end), turn, after);

    Enter(after);
    for (size_t i = 0; i < carried.size(); ++i) {
      llvm::PHINode* final_value = Merge(initial[i + 1], before);
      final_value->addIncoming(next[i + 1], last);
      values_.Define(carried[i].variable, final_value);
    }
  }

  // A choice between `value`, on coming from `block`, and one other.
  llvm::PHINode* Merge(Value* value, BasicBlock* block) {
    llvm::PHINode* phi = builder_.CreatePHI(value->getType(), 2);
    phi->addIncoming(value, block);
    return phi;
  }

  void EmitBranch(Value* condition, llvm::MDNode* weights, absl::FunctionRef<void()> body) {
    BasicBlock* taken = NewBlock("then");
    BasicBlock* after = NewBlock("after_if");
    builder_.CreateCondBr(condition, taken, after, weights);
    Enter(taken);
    values_.InScope(body);
    builder_.CreateBr(after);
    Enter(after);
  }

  // Runs `body`, out of the way of the hot code, if `mask` holds in any lane.
  void EmitRarely(Value* mask, absl::FunctionRef<void()> body) {
    EmitBranch(builder_.CreateIsNotNull(MaskBits(builder_, mask)),
               llvm::MDBuilder(builder_.getContext()).createUnlikelyBranchWeights(), body);
  }

  LaneAccess Prepare(Expr offset, Expr guard) {
    const LaneAccess access(offset, guard);
    for (Expr input : access.Inputs()) ValueOf(input);
    return access;
  }

  Value* ValueOf(Expr expr, int lanes = 1) {
    Value* value = values_.Evaluate(expr, [this](Expr node) -> Value* {
      if (Value* emitted = EmitNode(node)) return emitted;
      status_.Update(CannotEmit(node));
      return llvm::PoisonValue::get(arithmetic_.TypeOf(node->dtype, node->lanes));
    });
    return arithmetic_.Broadcast(expr, value, lanes);
  }

  Value* EmitNode(Expr node) {
    switch (node->op) {
      case Op::kLoad:
        return memory_.Load(kernel_.buffers[node->payload], buffers_[node->payload],
                            AccessOf(node));
      case Op::kCheckIndex:
        return fault_ != nullptr ? EmitCheckIndex(node) : nullptr;
      case Op::kCheck:
        return fault_ != nullptr ? EmitCheck(node) : nullptr;
      case Op::kFallback:
        return EmitFallback(node);
      default:
        llvm::SmallVector<Value*, 3> operands;
        for (Expr operand : node->operands) operands.push_back(values_[operand]);
        return arithmetic_.Emit(node, operands);
    }
  }

  Value* FaultAddress(FaultWord word) {
    return builder_.CreateConstGEP1_64(builder_.getInt64Ty(), fault_, static_cast<int>(word));
  }

  // The first thread to fail describes the fault. The stub reads it once all have finished.
  void EmitFault(Value* faulty, KilnStatus status, absl::FunctionRef<void()> describe) {
    EmitRarely(faulty, [&] {
      Value* before = builder_.CreateAtomicRMW(
          llvm::AtomicRMWInst::Xchg, FaultAddress(FaultWord::kFailed), builder_.getInt64(1),
          llvm::Align(8), llvm::AtomicOrdering::Monotonic);
      EmitBranch(builder_.CreateIsNull(before), nullptr, [&] {
        builder_.CreateStore(builder_.getInt64(status), FaultAddress(FaultWord::kStatus));
        describe();
      });
    });
  }

  Value* EmitCheck(Expr node) {
    const Failure& failure = kernel_.failures[node->payload];
    Value* holds = ValueOf(node[1], node->lanes);
    Value* faulty = builder_.CreateAnd(builder_.CreateNot(holds), ValueOf(node[0], node->lanes));
    EmitFault(faulty, StatusOf(failure), [&] {
      const std::string message = MessageOf(failure);
      builder_.CreateMemCpyInline(FaultAddress(FaultWord::kMessage), llvm::Align(8),
                                  builder_.CreateGlobalString(message), llvm::Align(1),
                                  builder_.getInt64(message.size() + 1));
    });
    return holds;
  }

  Value* EmitCheckIndex(Expr node) {
    const int lanes = node->lanes;
    Value* value = ValueOf(node[1], lanes);
    Value* extent = builder_.CreateSExt(ValueOf(node[2], lanes), value->getType());
    Value* in_range = builder_.CreateICmpULT(value, extent);
    Value* faulty = builder_.CreateAnd(builder_.CreateNot(in_range), ValueOf(node[0], lanes));
    EmitFault(faulty, KILN_OK, [&] {
      Value* lane = builder_.CreateBinaryIntrinsic(llvm::Intrinsic::cttz,
                                                   MaskBits(builder_, faulty), builder_.getTrue());
      auto record = [&](FaultWord word, Value* part) {
        if (part->getType()->isVectorTy()) part = builder_.CreateExtractElement(part, lane);
        builder_.CreateStore(part, FaultAddress(word));
      };
      record(FaultWord::kValue, value);
      record(FaultWord::kExtent, extent);
    });
    Value* index =
        builder_.CreateSelect(in_range, value, llvm::Constant::getNullValue(value->getType()));
    return builder_.CreateTrunc(index, arithmetic_.TypeOf(DType::kIndex, lanes));
  }

  Value* EmitFallback(Expr node) {
    Value* condition = values_[node[0]];
    Value* usual = values_[node[2]];
    BasicBlock* before = builder_.GetInsertBlock();
    BasicBlock* rare = nullptr;
    Value* mixed = nullptr;
    EmitRarely(condition, [&] {
      const std::string name = LibmName(static_cast<Op>(node->payload), node->dtype);
      mixed =
          builder_.CreateSelect(condition, CallLibm(builder_, name, {&values_[node[1]], 1}), usual);
      rare = builder_.GetInsertBlock();
    });
    llvm::PHINode* result = Merge(usual, before);
    result->addIncoming(mixed, rare);
    return result;
  }

  const LoopFunction& kernel_;
  llvm::Function& function_;
  llvm::IRBuilder<> builder_;
  ScopedValues<Value*> values_;
  LlvmArithmetic arithmetic_;
  LlvmMemory memory_;
  std::vector<Value*> buffers_;
  Value* fault_ = nullptr;
  absl::Status status_;
};

llvm::Function* DeclareTasks(const llvm::Twine& name, llvm::Module& module) {
  llvm::IRBuilder<> types(module.getContext());
  auto* signature = llvm::FunctionType::get(
      types.getVoidTy(), {types.getPtrTy(), types.getInt64Ty(), types.getInt64Ty()}, false);
  llvm::Function* function =
      llvm::Function::Create(signature, llvm::Function::InternalLinkage, name, module);
  function->setDoesNotThrow();
  function->getArg(0)->setName("slots");
  function->getArg(1)->setName("begin");
  function->getArg(2)->setName("end");
  return function;
}

// Has `all` call `one` for each member, with those of the blocks that are the member's.
void EmitMembers(const LoopFunction& kernel, llvm::Function& one, llvm::Function& all) {
  const auto words = std::ranges::count(kernel.buffers, Space::kParameter, &Buffer::space) +
                     std::ssize(kernel.scalars);
  BasicBlock* entry = BasicBlock::Create(all.getContext(), "entry", &all);
  BasicBlock* member = BasicBlock::Create(all.getContext(), "member", &all);
  BasicBlock* run = BasicBlock::Create(all.getContext(), "run", &all);
  BasicBlock* next = BasicBlock::Create(all.getContext(), "next", &all);
  BasicBlock* done = BasicBlock::Create(all.getContext(), "done", &all);
  llvm::IRBuilder<> builder(entry);
  llvm::Type* word = builder.getInt64Ty();
  builder.CreateBr(member);

  builder.SetInsertPoint(member);
  llvm::PHINode* slots = builder.CreatePHI(builder.getPtrTy(), 2);
  llvm::PHINode* first = builder.CreatePHI(word, 2);
  Value* after = builder.CreateLoad(word, builder.CreateConstGEP1_64(word, slots, words));
  Value* begin = builder.CreateBinaryIntrinsic(llvm::Intrinsic::smax, all.getArg(1), first);
  Value* end = builder.CreateBinaryIntrinsic(llvm::Intrinsic::smin, all.getArg(2), after);
  builder.CreateCondBr(builder.CreateICmpSLT(begin, end), run, next);

  builder.SetInsertPoint(run);
  builder.CreateCall(&one, {slots, builder.CreateSub(begin, first), builder.CreateSub(end, first)});
  builder.CreateBr(next);

  builder.SetInsertPoint(next);
  slots->addIncoming(all.getArg(0), entry);
  slots->addIncoming(builder.CreateConstGEP1_64(word, slots, words + 1), next);
  first->addIncoming(builder.getInt64(0), entry);
  first->addIncoming(after, next);
  builder.CreateCondBr(builder.CreateICmpSLT(after, all.getArg(2)), member, done);

  builder.SetInsertPoint(done);
  builder.CreateRetVoid();
}

}  // namespace

absl::StatusOr<llvm::Function*> EmitCpuKernel(const LoopFunction& kernel, std::string_view name,
                                              const Target& target, llvm::Module& module) {
  llvm::Function* function = DeclareTasks(name, module);
  llvm::Function* loops = function;
  if (kernel.members > 1) {
    loops = DeclareTasks(llvm::Twine(name) + "_member", module);
    EmitMembers(kernel, *loops, *function);
  }
  KILN_RETURN_IF_ERROR(KernelEmitter(kernel, target, *loops).Run());
  return function;
}

}  // namespace kiln
