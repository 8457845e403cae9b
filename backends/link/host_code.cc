#include "backends/link/host_code.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "backends/support/symbols.h"
#include "backends/support/targets.h"
#include "codegen/host/stub.h"
#include "codegen/llvm/kernel.h"
#include "ir/expr/interrupt.h"
#include "ir/expr/status.h"
#include "llvm/IR/Constants.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/Instructions.h"
#include "llvm/IR/Module.h"
#include "passes/graph/products.h"
#include "runtime/cpu/processor.h"
#include "runtime/cpu/threads.h"
#include "runtime/gpu/device_module.h"
#include "runtime/products/gemm.h"

namespace kiln {
namespace {

// A unit costs a thread and the set-up of LLVM's passes: about as much as one small kernel.
constexpr size_t kMinKernelsInUnit = 2;
// Stubs compile a few times slower among kernels than alone. Below this a unit would cost more.
constexpr size_t kMaxStepsAmongKernels = 64;

class UnitBuilder {
 public:
  UnitBuilder(const LoweredProgram& lowered, const Targets& targets, const HostUnit& unit,
              llvm::Module& module)
      : lowered_(lowered), targets_(targets), unit_(unit), module_(module) {}

  absl::Status Build() {
    // First, since LLVM renames whatever comes later under a name that is taken.
    if (unit_.stubs) DeclareFunctions();
    for (const LoweredProgram::Kernel* kernel : unit_.kernels) {
      CheckInterrupt();
      KILN_ASSIGN_OR_RETURN(
          llvm::Function * function,
          EmitCpuKernel(*kernel->function, kernel->symbol, targets_.cpu, module_));
      if (!unit_.stubs) function->setLinkage(llvm::GlobalValue::ExternalLinkage);
      kernels_[kernel->function.get()] = function;
    }
    if (!unit_.stubs) return absl::OkStatus();
    if (unit_.exported && (!lowered_.DeviceSymbols().empty() || HasConstantsOnGpu())) {
      DefineDeviceModule(unit_.exported->device_binary);
    }
    DeclareOtherKernels();
    DeclareProduct();
    for (const GpuCalls::Callee& callee : lowered_.gpu_calls().callees()) DefineGpuCall(callee);
    return EmitStubs();
  }

 private:
  bool HasConstantsOnGpu() const {
    return std::ranges::any_of(lowered_.stubs(), [](const LoweredProgram::Stub& stub) {
      return stub.device != DeviceKind::kCpu && !stub.function.interface.constants.empty();
    });
  }

  // Equal tables are stored once, on a GPU too.
  llvm::Constant* ConstantOf(const std::string& bytes) {
    llvm::Constant*& known = constants_[bytes];
    if (known == nullptr) known = AddBytes("kiln_constant", bytes);
    return known;
  }

  void DeclareFunctions() {
    const auto declare = [this](const std::string& name, const std::string& symbol) {
      functions_[name] = llvm::Function::Create(
          StubType(module_.getContext()), llvm::GlobalValue::ExternalLinkage,
          unit_.exported ? unit_.exported->prefix + "_" + name : symbol, module_);
    };
    for (size_t i = 0; i < lowered_.stubs().size(); ++i) {
      const std::string& name = lowered_.stubs()[i].function.interface.name;
      declare(name, FunctionSymbol(i, name));
    }
    const std::vector<std::string> imports = lowered_.Imports();
    for (size_t i = 0; i < imports.size(); ++i) declare(imports[i], ImportSymbol(i, imports[i]));
  }

  // Stubs only take a kernel's address, so its type does not matter.
  void DeclareOtherKernels() {
    for (const LoweredProgram::Kernel& kernel : lowered_.cpu_kernels()) {
      llvm::Constant*& address = kernels_[kernel.function.get()];
      if (address == nullptr) address = AddressOf(kernel.symbol);
    }
    for (const LoweredProgram::Kernel& kernel : lowered_.gpu_kernels()) {
      kernels_[kernel.function.get()] = SlotOf(kernel.symbol);
    }
  }

  void DeclareProduct() {
    using runtime::ProductType;
    static_assert(static_cast<int>(DType::kFloat16) == static_cast<int>(ProductType::kFloat16) &&
                  static_cast<int>(DType::kBFloat16) == static_cast<int>(ProductType::kBFloat16) &&
                  static_cast<int>(DType::kFloat32) == static_cast<int>(ProductType::kFloat32) &&
                  static_cast<int>(DType::kFloat64) == static_cast<int>(ProductType::kFloat64));
    functions_[std::string(kProductCallee)] =
        llvm::Function::Create(StubType(module_.getContext()), llvm::GlobalValue::ExternalLinkage,
                               "kiln_stub_product", module_);
  }

  llvm::Constant* AddressOf(const std::string& symbol) {
    return module_.getOrInsertGlobal(symbol, llvm::Type::getInt8Ty(module_.getContext()));
  }

  llvm::Constant* SlotOf(const std::string& kernel) {
    return unit_.exported ? slots_.at(kernel) : AddressOf(SlotSymbol(kernel));
  }

  // A KilnFunction that hands its arguments, and what it stands for, to runtime/gpu/calls.h.
  void DefineGpuCall(const GpuCalls::Callee& callee) {
    llvm::LLVMContext& context = module_.getContext();
    llvm::IntegerType* int32 = llvm::Type::getInt32Ty(context);
    llvm::Function* function = functions_[callee.name] = llvm::Function::Create(
        StubType(context), llvm::GlobalValue::InternalLinkage, "kiln_gpu_call", module_);
    function->addFnAttr(llvm::Attribute::NoUnwind);
    std::vector<llvm::Value*> arguments = {function->getArg(0), function->getArg(1),
                                           function->getArg(2)};
    if (callee.kernel.empty()) {
      const auto& [collective, combiner, group] = callee.collective;
      arguments.insert(arguments.end(),
                       {AddBytes("kiln_gpu_group", group),
                        llvm::ConstantInt::get(int32, static_cast<int>(collective)),
                        llvm::ConstantInt::get(int32, static_cast<int>(combiner))});
    } else {
      arguments.push_back(SlotOf(callee.kernel));
    }
    std::vector<llvm::Type*> types;
    types.reserve(arguments.size());
    for (const llvm::Value* argument : arguments) types.push_back(argument->getType());
    const llvm::FunctionCallee target = module_.getOrInsertFunction(
        callee.kernel.empty() ? "kiln_gpu_collective" : "kiln_gpu_launch_values",
        llvm::FunctionType::get(int32, types, /*isVarArg=*/false));
    llvm::IRBuilder<> builder(llvm::BasicBlock::Create(context, "", function));
    if (callee.may_fault) PassFaultRecord(builder, *function, SlotOf(callee.kernel));
    builder.CreateRet(builder.CreateCall(target, arguments));
  }

  // Stores the record's address in the last argument, or returns the failure to get one.
  void PassFaultRecord(llvm::IRBuilder<>& builder, llvm::Function& function, llvm::Constant* slot) {
    llvm::Value* end =
        builder.CreateGEP(llvm::ArrayType::get(builder.getInt8Ty(), sizeof(KilnValue)),
                          function.getArg(1), function.getArg(2));
    constexpr int64_t kBack = sizeof(KilnValue) - offsetof(KilnValue, as);
    llvm::Value* last = builder.CreateGEP(builder.getInt8Ty(), end, builder.getInt64(-kBack));
    llvm::Type* pointer = builder.getPtrTy();
    llvm::Value* status = builder.CreateCall(
        module_.getOrInsertFunction("kiln_gpu_fault_record", builder.getInt32Ty(), pointer, pointer,
                                    pointer),
        {function.getArg(0), slot, last});
    auto* failed = llvm::BasicBlock::Create(module_.getContext(), "", &function);
    auto* launch = llvm::BasicBlock::Create(module_.getContext(), "", &function);
    builder.CreateCondBr(builder.CreateIsNull(status), launch, failed);
    llvm::ReturnInst::Create(module_.getContext(), status, failed);
    builder.SetInsertPoint(launch);
  }

  absl::Status EmitStubs() {
    StubEnvironment on_cpu = {
        .device_type = KILN_CPU,
        .processor_features = runtime::FeaturesIn(targets_.cpu.features),
        .kernel = [this](const LoopFunction& kernel) { return kernels_.at(&kernel); },
        .kernel_name = [this](const LoopFunction& kernel) { return lowered_.SymbolOf(kernel); },
        .callee = [this](const std::string& name) { return functions_.at(name); },
        .constant = [this](const std::string& bytes) { return ConstantOf(bytes); }};
    StubEnvironment on_gpu = {.device_type = DeviceTypeOf(targets_.main.kind),
                              .kernel = on_cpu.kernel,
                              .kernel_name = on_cpu.kernel_name,
                              .callee = on_cpu.callee,
                              .constant = on_cpu.constant};
    if (HasConstantsOnGpu()) on_gpu.device_module = AddressOf(kDeviceModuleSymbol);
    for (const LoweredProgram::Kernel& kernel : lowered_.gpu_kernels()) {
      if (kernel.function->checks_indices) on_gpu.fault_slot = kernels_.at(kernel.function.get());
    }
    for (const GpuCalls::Callee& callee : lowered_.gpu_calls().callees()) {
      if (callee.may_fault) on_gpu.fault_slot = SlotOf(callee.kernel);
    }
    for (const LoweredProgram::Stub& stub : lowered_.stubs()) {
      llvm::Function& function = *functions_.at(stub.function.interface.name);
      // A stub must get far enough on any processor to say that its kernels need a better one.
      function.addFnAttr("target-cpu", kBaselineCpu);
      function.addFnAttr("target-features", "");
      KILN_RETURN_IF_ERROR(
          EmitHostStub(stub.function, stub.device == DeviceKind::kCpu ? on_cpu : on_gpu, function));
    }
    return absl::OkStatus();
  }

  // The structs of runtime/gpu/device_module.h, as static data.
  void DefineDeviceModule(std::string_view binary) {
    llvm::LLVMContext& context = module_.getContext();
    llvm::PointerType* pointer = llvm::PointerType::getUnqual(context);
    llvm::IntegerType* int32 = llvm::Type::getInt32Ty(context);
    llvm::Constant* null = llvm::ConstantPointerNull::get(pointer);
    const std::vector<std::string> kernels = lowered_.DeviceSymbols();

    static_assert(sizeof(KilnKernelSlot) == 3 * sizeof(void*));
    static_assert(sizeof(KilnDeviceModule) == (4 * sizeof(void*)) + (2 * sizeof(int32_t)));
    auto* slot_type = llvm::StructType::get(pointer, pointer, pointer);
    auto* slots_type = llvm::ArrayType::get(slot_type, kernels.size());
    auto* module_type = llvm::StructType::get(pointer, pointer, pointer, int32, int32, pointer);
    llvm::GlobalVariable* slots = AddVariable("kiln_kernel_slots", slots_type);
    llvm::GlobalVariable* device_module = AddVariable(kDeviceModuleSymbol, module_type);

    std::vector<llvm::Constant*> initial;
    for (const std::string& kernel : kernels) {
      llvm::Constant* slot = llvm::ConstantExpr::getInBoundsGetElementPtr(
          slot_type, slots, llvm::ConstantInt::get(int32, initial.size()));
      slots_[kernel] = llvm::GlobalAlias::create(slot_type, /*AddressSpace=*/0,
                                                 llvm::GlobalValue::InternalLinkage,
                                                 SlotSymbol(kernel), slot, &module_);
      initial.push_back(llvm::ConstantStruct::get(slot_type, device_module,
                                                  AddBytes(kernel + "_name", kernel), null));
    }
    slots->setInitializer(llvm::ConstantArray::get(slots_type, initial));
    device_module->setInitializer(llvm::ConstantStruct::get(
        module_type, AddBytes("kiln_device_binary", binary),
        AddBytes("kiln_device_arch", targets_.main.arch), slots,
        llvm::ConstantInt::get(int32, kernels.size()),
        llvm::ConstantInt::get(int32, DeviceTypeOf(targets_.main.kind)), null));
  }

  llvm::GlobalVariable* AddVariable(const std::string& name, llvm::Type* type) {
    return new llvm::GlobalVariable(module_, type, /*isConstant=*/false,
                                    llvm::GlobalValue::InternalLinkage, nullptr, name);
  }

  llvm::Constant* AddBytes(const std::string& name, std::string_view bytes) {
    llvm::Constant* data = llvm::ConstantDataArray::getString(module_.getContext(), bytes);
    llvm::GlobalVariable* variable = AddVariable(name, data->getType());
    variable->setInitializer(data);
    variable->setConstant(true);
    variable->setAlignment(llvm::Align(alignof(std::max_align_t)));
    return variable;
  }

  const LoweredProgram& lowered_;
  const Targets& targets_;
  const HostUnit& unit_;
  llvm::Module& module_;
  absl::flat_hash_map<std::string, llvm::Function*> functions_;
  absl::flat_hash_map<const LoopFunction*, llvm::Constant*> kernels_;
  absl::flat_hash_map<std::string, llvm::Constant*> slots_;  // that an exported object defines
  absl::flat_hash_map<std::string_view, llvm::Constant*> constants_;
};

}  // namespace

HostUnit WholeHostUnit(const LoweredProgram& lowered) {
  HostUnit unit = {.stubs = true};
  for (const LoweredProgram::Kernel& kernel : lowered.cpu_kernels())
    unit.kernels.push_back(&kernel);
  return unit;
}

std::vector<HostUnit> DivideHostCode(const LoweredProgram& lowered) {
  const std::vector<LoweredProgram::Kernel>& kernels = lowered.cpu_kernels();
  const size_t count =
      std::clamp<size_t>(kernels.size() / kMinKernelsInUnit, 1, runtime::ThreadCount());
  if (kernels.empty() || (count == 1 && lowered.step_count() <= kMaxStepsAmongKernels)) {
    return {WholeHostUnit(lowered)};
  }
  // Each kernel goes where there is least so far, by its number of expressions.
  std::vector<HostUnit> units(count);
  std::vector<size_t> loads(count);
  for (const LoweredProgram::Kernel& kernel : kernels) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += kernel.function->pool->size();
    units[lightest - loads.begin()].kernels.push_back(&kernel);
  }
  units.push_back({.stubs = true});
  return units;
}

absl::StatusOr<std::string> CompileHostUnit(const LoweredProgram& lowered, const Targets& targets,
                                            const HostUnit& unit, CodeForm form) {
  return CompileWithLlvm(
      unit.kernels.empty() ? nullptr : &targets.cpu, form,
      [&](llvm::Module& module) { return UnitBuilder(lowered, targets, unit, module).Build(); });
}

}  // namespace kiln
