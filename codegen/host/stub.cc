#include "codegen/host/stub.h"

#include <initializer_list>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "codegen/host/records.h"
#include "codegen/host/words.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/Module.h"
#include "runtime/stub.h"

namespace kiln {
namespace {

// What the steps compute with, as often as they do.
std::vector<Expr> OperandsOfSteps(const HostFunction& function) {
  std::vector<Expr> operands;
  const auto add = [&](const Indices& more) {
    operands.insert(operands.end(), more.begin(), more.end());
  };
  const auto add_dimensions = [&](TensorId id) { add(DimensionsOf(function.interface, id)); };
  ForEachStep(function, [&](const Step& step) {
    if (const auto* allocate = std::get_if<Allocate>(&step)) {
      add_dimensions(allocate->tensor);
    } else if (const auto* view = std::get_if<View>(&step)) {
      add_dimensions(view->tensor);
      add({view->offset});
    } else if (const auto* launch = std::get_if<Launch>(&step)) {
      add(launch->scalars);
      add({launch->blocks, launch->threads});
    } else if (const auto* choose = std::get_if<Choose>(&step)) {
      for (const Choose::Case& option : choose->cases) add({option.condition});
    } else if (const auto* require = std::get_if<Require>(&step)) {
      add({require->condition});
    } else if (const auto* call = std::get_if<Call>(&step)) {
      for (const Operand& argument : call->arguments) {
        if (const auto* scalar = std::get_if<Expr>(&argument)) add({*scalar});
      }
    }
  });
  return operands;
}

const Launch* FirstLaunchIn(const Steps& steps) {
  for (const Step& step : steps) {
    if (const auto* launch = std::get_if<Launch>(&step)) return launch;
    if (const auto* choose = std::get_if<Choose>(&step))
      return FirstLaunchIn(choose->cases[0].steps);
  }
  return nullptr;
}

// A call that offers a product to a library is followed by a choice: nothing, or the kernel.
const Launch* LaunchUnlessServed(const Call& call, const Step& next) {
  const auto* choose = std::get_if<Choose>(&next);
  const bool is_offer = choose != nullptr && choose->cases[0].steps.empty() &&
                        call.results == std::vector<Operand>{choose->cases[0].condition};
  return is_offer ? FirstLaunchIn(choose->cases.back().steps) : nullptr;
}

class StubEmitter {
 public:
  StubEmitter(const HostFunction& function, const StubEnvironment& environment,
              llvm::Function& stub)
      : function_(function),
        environment_(environment),
        stub_(stub),
        builder_(llvm::BasicBlock::Create(stub.getContext(), "entry", &stub)),
        words_(function.interface, builder_),
        records_(function, words_),
        leave_(llvm::BasicBlock::Create(stub.getContext(), "leave", &stub)) {}

  absl::Status Emit() {
    // The frame's size and the table are known only at the end.
    frame_ = builder_.CreateAlloca(builder_.getInt64Ty(), nullptr, "frame");
    llvm::CallInst* enter =
        CallRuntime("kiln_stub_enter", builder_.getInt32Ty(),
                    {llvm::PoisonValue::get(builder_.getPtrTy()), stub_.getArg(0), stub_.getArg(1),
                     stub_.getArg(2), stub_.getArg(3), stub_.getArg(4)});
    LeaveIf(builder_.CreateIsNotNull(enter), leave_);
    words_.set_base(builder_.CreateLoad(builder_.getPtrTy(), frame_, "words"));

    stub::Header header = {.processor_features = environment_.processor_features,
                           .device_type = environment_.device_type};
    header.parameters = EmitChecks();
    EmitBody();
    header.results = records_.Results();
    CheckOverflow();
    builder_.CreateBr(leave_);
    EmitExits();

    enter->setArgOperand(1, AddTable(records_.Finish(header)));
    const size_t words = words_.constants().size() + words_.word_count();
    const size_t on_stack = words <= stub::kMaxStackWords ? words : 0;
    frame_->setOperand(0, builder_.getInt32((sizeof(stub::Frame) / sizeof(int64_t)) + on_stack));
    return words_.status();
  }

 private:
  stub::Incoming EmitChecks() {
    const StubRecords::Arrived parameters = records_.Parameters();
    Try("kiln_stub_check", {Number(records_.ParameterCheck(parameters))});
    for (const Require& require : function_.requirements) EmitRequire(require, KILN_MISMATCH);
    return parameters.incoming;
  }

  void EmitBody() {
    const bool may_overlap = !function_.written.empty();
    if (may_overlap && !function_.overlapping_steps) Try("kiln_stub_refuse_overlap", {});
    if (environment_.fault_slot != nullptr) Try("kiln_stub_check_fault", {environment_.fault_slot});
    for (const ConstantTensor& constant : function_.interface.constants) EmitConstant(constant);
    words_.PrepareFor(OperandsOfSteps(function_));
    if (!may_overlap || !function_.overlapping_steps) {
      EmitSteps(function_.steps);
      return;
    }
    EmitBranches({&*function_.overlapping_steps, &function_.steps}, [this](size_t) {
      return builder_.CreateIsNotNull(CallRuntime("kiln_stub_overlaps", builder_.getInt32Ty(), {}));
    });
  }

  void EmitConstant(const ConstantTensor& constant) {
    llvm::Constant* module = environment_.device_module;
    Try("kiln_stub_constant",
        {Number(records_.For(constant)), environment_.constant(*constant.bytes),
         module != nullptr ? module : llvm::ConstantPointerNull::get(builder_.getPtrTy())});
  }

  void EmitExits() {
    if (overflow_ != nullptr) {
      overflow_->moveAfter(&stub_.back());
      builder_.SetInsertPoint(overflow_);
      Do("kiln_stub_overflow", {});
      builder_.CreateBr(leave_);
    }
    leave_->moveAfter(&stub_.back());
    builder_.SetInsertPoint(leave_);
    builder_.CreateRet(CallRuntime("kiln_stub_leave", builder_.getInt32Ty(), {}));
  }

  void EmitSteps(const Steps& steps) {
    for (const Step& step : steps) {
      next_ = &step == &steps.back() ? nullptr : &step + 1;
      std::visit([this](const auto& one) { this->EmitStep(one); },
                 static_cast<const Step::variant&>(step));
    }
  }

  void EmitStep(const Allocate& step) { Try("kiln_stub_allocate", {Number(records_.For(step))}); }
  void EmitStep(const View& step) { Do("kiln_stub_view", {Number(records_.For(step))}); }
  void EmitStep(const Free& step) { Do("kiln_stub_free", {Slot(step.tensor)}); }
  void EmitStep(const Reuse& step) { Do("kiln_stub_reuse", {Slot(step.tensor), Slot(step.from)}); }
  void EmitStep(const Require& step) { EmitRequire(step, KILN_VALUE_ERROR); }

  void EmitStep(const Launch& step) {
    const stub::Record note = records_.NoteOf(environment_.kernel_name(*step.kernel), step);
    Try(environment_.device_type == KILN_CPU ? "kiln_stub_run" : "kiln_stub_launch",
        {Number(records_.For(step, note)), environment_.kernel(*step.kernel)});
  }

  void EmitStep(const Call& step) {
    const Launch* instead = next_ != nullptr ? LaunchUnlessServed(step, *next_) : nullptr;
    const stub::Record note =
        instead != nullptr ? records_.NoteOf("kiln_library_product", *instead) : 0;
    const StubRecords::Arrived results = records_.ResultsOf(step);
    Try("kiln_stub_call",
        {Number(records_.For(step, results, note)), environment_.callee(step.callee)});
    if (!step.results.empty()) Try("kiln_stub_check", {Number(records_.ResultCheck(results))});
  }

  void EmitStep(const Choose& step) {
    std::vector<const Steps*> branches;
    branches.reserve(step.cases.size());
    for (const Choose::Case& option : step.cases) branches.push_back(&option.steps);
    EmitBranches(branches, [&](size_t i) { return words_.ValueOf(step.cases[i].condition); });
  }

  void EmitRequire(const Require& require, KilnStatus status) {
    Try("kiln_stub_require",
        {Number(records_.For(require, status)), Number(words_.WordOf(require.condition))});
  }

  // Runs the first branch whose condition holds. The last one has none.
  void EmitBranches(const std::vector<const Steps*>& branches,
                    absl::FunctionRef<llvm::Value*(size_t)> condition) {
    llvm::BasicBlock* chosen = llvm::BasicBlock::Create(stub_.getContext(), "chosen", &stub_);
    size_t on_every_path = words_.Mark();
    std::vector<Expr> bound;
    for (size_t i = 0; i < branches.size(); ++i) {
      llvm::BasicBlock* otherwise = nullptr;
      if (i + 1 < branches.size()) {
        llvm::Value* holds = condition(i);
        CheckOverflow();
        if (i == 0) on_every_path = words_.Mark();
        otherwise = llvm::BasicBlock::Create(stub_.getContext(), "otherwise", &stub_);
        llvm::BasicBlock* taken = llvm::BasicBlock::Create(stub_.getContext(), "case", &stub_);
        builder_.CreateCondBr(holds, taken, otherwise);
        builder_.SetInsertPoint(taken);
      }
      const size_t before = words_.Mark();
      EmitSteps(*branches[i]);
      bound = words_.Rewind(before);
      builder_.CreateBr(chosen);
      if (otherwise != nullptr) {
        otherwise->moveAfter(&stub_.back());
        builder_.SetInsertPoint(otherwise);
      }
    }
    words_.Rewind(on_every_path);
    // Later steps may use only symbols that every branch binds, the last one among them.
    for (const Expr symbol : bound) words_.Bind(symbol);
    chosen->moveAfter(&stub_.back());
    builder_.SetInsertPoint(chosen);
  }

  llvm::Value* Number(int32_t number) { return llvm::ConstantInt::getSigned(Int32(), number); }
  llvm::Value* Slot(TensorId tensor) { return Number(words_.SlotOf(tensor)); }
  llvm::IntegerType* Int32() { return builder_.getInt32Ty(); }

  // A step that cannot fail, and one that can.
  void Do(const char* name, std::initializer_list<llvm::Value*> operands) {
    CallRuntime(name, builder_.getVoidTy(), operands);
  }
  void Try(const char* name, std::initializer_list<llvm::Value*> operands) {
    LeaveIf(builder_.CreateIsNotNull(CallRuntime(name, Int32(), operands)), leave_);
  }

  llvm::CallInst* CallRuntime(const char* name, llvm::Type* result,
                              std::initializer_list<llvm::Value*> operands) {
    CheckOverflow();
    std::vector<llvm::Value*> arguments = {frame_};
    arguments.insert(arguments.end(), operands);
    std::vector<llvm::Type*> types;
    types.reserve(arguments.size());
    for (const llvm::Value* argument : arguments) types.push_back(argument->getType());
    auto* type = llvm::FunctionType::get(result, types, /*isVarArg=*/false);
    return builder_.CreateCall(stub_.getParent()->getOrInsertFunction(name, type), arguments);
  }

  void CheckOverflow() {
    llvm::Value* overflowed = words_.TakeOverflow();
    if (overflowed == nullptr) return;
    if (overflow_ == nullptr)
      overflow_ = llvm::BasicBlock::Create(stub_.getContext(), "overflow", &stub_);
    LeaveIf(overflowed, overflow_);
  }

  void LeaveIf(llvm::Value* failed, llvm::BasicBlock* exit) {
    llvm::BasicBlock* next = llvm::BasicBlock::Create(stub_.getContext(), "", &stub_);
    builder_.CreateCondBr(failed, exit, next);
    builder_.SetInsertPoint(next);
  }

  llvm::Constant* AddTable(const std::string& bytes) {
    llvm::Constant* data =
        llvm::ConstantDataArray::getString(stub_.getContext(), bytes, /*AddNull=*/false);
    auto* table = new llvm::GlobalVariable(*stub_.getParent(), data->getType(), /*isConstant=*/true,
                                           llvm::GlobalValue::PrivateLinkage, data,
                                           stub_.getName() + ".table");
    table->setAlignment(llvm::Align(alignof(stub::Header)));
    return table;
  }

  const HostFunction& function_;
  const StubEnvironment& environment_;
  llvm::Function& stub_;
  llvm::IRBuilder<> builder_;
  StubWords words_;
  StubRecords records_;
  llvm::AllocaInst* frame_ = nullptr;
  const Step* next_ = nullptr;  // after the one that is being emitted
  llvm::BasicBlock* leave_;
  llvm::BasicBlock* overflow_ = nullptr;
};

}  // namespace

llvm::FunctionType* StubType(llvm::LLVMContext& context) {
  llvm::Type* pointer = llvm::PointerType::getUnqual(context);
  llvm::Type* int32 = llvm::Type::getInt32Ty(context);
  return llvm::FunctionType::get(int32, {pointer, pointer, int32, pointer, int32},
                                 /*isVarArg=*/false);
}

absl::Status EmitHostStub(const HostFunction& function, const StubEnvironment& environment,
                          llvm::Function& stub) {
  stub.addFnAttr(llvm::Attribute::NoUnwind);
  stub.addFnAttr(llvm::Attribute::NoInline);
  stub.addFnAttr(llvm::Attribute::OptimizeNone);
  stub.addFnAttr("frame-pointer", "all");
  return StubEmitter(function, environment, stub).Emit();
}

}  // namespace kiln
