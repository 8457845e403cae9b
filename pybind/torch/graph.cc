// The call of a graph that the PyTorch backend compiled.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backends/compiler.h"
#include "backends/support/targets.h"
#include "ir/expr/status.h"
#include "pybind/arrays/torch_profiler.h"
#include "pybind/call/function.h"
#include "pybind/support/errors.h"
#include "pybind/support/gil.h"
#include "pybind/torch/bindings.h"
#include "pybind/torch/extern_call.h"
#include "pybind/torch/replay.h"
#include "pybind/torch/reports.h"

namespace kiln::python {
namespace {

using Kind = ValueType::Kind;

struct TorchGraph {
  BoundFunction function;
  KilnDevice device;
  std::vector<ExternCall> extern_calls;  // a call's first argument is its place here
  std::vector<Pick> outputs;             // of the arguments followed by the results
  nb::tuple constants;                   // the last arguments
  // Its inputs are then handed over, and have not passed Dynamo's guards.
  bool is_backward;
  std::vector<bool> disposable;         // for each argument, whether it may go before the call ends
  std::shared_ptr<TorchReplay> replay;  // may be null
};

// One call of a graph. The function runs without the GIL: a launch blocks when the GPU's queue is
// full, and the work ahead of it may be waiting for Python.
class Run {
 public:
  Run(const TorchGraph& graph, nb::list& inputs)
      : graph_(graph), inputs_(inputs), profiled_(graph.function.entry->address) {}
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  ~Run() {
    for (const size_t place : owned_) {
      const KilnValue& value = values_[place];
      if ((value.flags & KILN_DISPOSABLE) == 0 || !WasDisposed(value)) torch_.Release(value);
    }
  }

  // None for KILN_MISMATCH, if that is `allowed`; the inputs are then still in their list.
  nb::object Finish(bool allow_mismatch) {
    TakeArguments();
    std::optional<TorchReports> reports;
    if (!graph_.extern_calls.empty()) {
      reports.emplace();
      // A mode would see a failing call twice, and its own exceptions would be printed.
      native_allowed_ = !torch_.InDispatchMode();
    }
    const KilnStatus status = CallFunction();
    if (status == KILN_MISMATCH && allow_mismatch) return nb::none();
    if (failure_) std::rethrow_exception(failure_);
    if (status != KILN_OK) Raise(ToStatus({.status = status, .message = message_}));
    if (reports) reports->Finish();
    nb::list outputs;
    for (const Pick& output : graph_.outputs) outputs.append(torch_.Make(output, values_));
    inputs_.clear();
    return outputs;
  }

  // The KilnFunction behind every callee's name.
  static KilnStatus CallExtern(KilnContext* context, const KilnValue* arguments, int32_t count,
                               KilnValue* results, int32_t result_count) {
    Run& run = Of(context);
    const std::span<KilnValue> to(results, result_count);
    try {
      std::optional<ProfilerRange> range;
      if (run.profiled_.is_listed()) range.emplace(run.profiled_.ListCall(arguments[0].as.integer));
      run.graph_.extern_calls[arguments[0].as.integer].Call(Values(arguments, count), to,
                                                            run.arena_, run.native_allowed_);
      return KILN_OK;
    } catch (const std::exception&) {
      run.failure_ = std::current_exception();
      for (KilnValue& result : to) run.torch_.Release(std::exchange(result, {}));
      return KILN_CALLEE_ERROR;
    }
  }

 private:
  static Run& Of(KilnContext* context) { return *static_cast<Run*>(context->user); }

  void TakeArguments() {
    const Signature& signature = graph_.function.entry->signature;
    const size_t given = inputs_.size();
    const size_t count = signature.parameters.size();
    if (given + graph_.constants.size() != count) {
      Raise(TypeError(signature.name, " takes ", count - graph_.constants.size(),
                      " inputs, but got ", given));
    }
    values_.resize(count + signature.results.size());
    owned_.reserve(values_.size());
    const bool guarded = !graph_.is_backward && !torch_.InForwardMode();
    for (size_t i = 0; i < count; ++i) {
      const nb::handle object = i < given ? PyList_GET_ITEM(inputs_.ptr(), i)
                                          : PyTuple_GET_ITEM(graph_.constants.ptr(), i - given);
      const Kind kind = signature.parameters[i].kind;
      if (guarded && kind == Kind::kTensor && torch_.Borrow(object, arena_, values_[i])) continue;
      values_[i] = torch_.Hold(object, kind, arena_);
      owned_.push_back(i);
      if (graph_.disposable[i]) values_[i].flags |= KILN_DISPOSABLE;
    }
    for (size_t i = count; i < values_.size(); ++i) owned_.push_back(i);
  }

  KilnStatus CallFunction() {
    const EntryPoint& entry = *graph_.function.entry;
    const auto count = static_cast<int32_t>(entry.signature.parameters.size());
    KilnContext context = MakeContext();
    const GilReleased released;
    const std::span<KilnValue> arguments = std::span(values_).first(count);
    const std::span<KilnValue> results = std::span(values_).subspan(count);
    if (graph_.replay == nullptr) {
      return entry.address(&context, arguments.data(), count, results.data(),
                           static_cast<int32_t>(results.size()));
    }
    return (native_allowed_ || graph_.extern_calls.empty()) && !profiled_.is_listed()
               ? graph_.replay->Call(context, arguments, results, arena_, failure_)
               : graph_.replay->Run(&context, arguments.data(), results.data());
  }

  KilnContext MakeContext() {
    KilnContext context;
    kiln_context_init(&context, graph_.device);
    context.user = this;
    if (graph_.device.type != KILN_CPU) context.stream = torch_.framework().Stream(graph_.device);
    // The shape and strides may stay in the function's frame: results are known by their owners.
    context.allocate = [](KilnContext* context, KilnValue* value, int32_t purpose) {
      return Of(context).torch_.framework().Allocate(context, value, purpose);
    };
    context.free = [](KilnContext* context, KilnValue* value) { Of(context).Free(*value); };
    context.parallel_for = [](KilnContext* context, int64_t count, KilnTasks tasks,
                              const void* closure) {
      Of(context).torch_.framework().ParallelFor(count, tasks, closure);
    };
    context.report = [](KilnContext* context, KilnStatus /*status*/, const char* message) {
      Of(context).message_ = message;
    };
    return context;
  }

  void Free(const KilnValue& value) {
    if ((value.flags & KILN_DISPOSABLE) != 0) {
      if (disposed_.empty()) {
        const GilHeld held;
        PyList_SetSlice(inputs_.ptr(), 0, PY_SSIZE_T_MAX, nullptr);
      }
      ++disposed_[value.owner];
    }
    torch_.Release(value);
  }

  // One object may be several arguments, of which it does not matter which have gone.
  bool WasDisposed(const KilnValue& argument) {
    const auto found = disposed_.find(argument.owner);
    return found != disposed_.end() && found->second-- > 0;
  }

  const TorchGraph& graph_;
  nb::list& inputs_;
  ProfiledCall profiled_;
  const TorchValues& torch_ = TorchValues::Get();
  Arena arena_;
  std::vector<KilnValue> values_;  // the arguments, then the results
  std::vector<size_t> owned_;      // the others last as long as the list of inputs holds them
  std::unordered_map<void*, int> disposed_;
  bool native_allowed_ = false;
  std::exception_ptr failure_;  // of a call
  std::string message_;
};

void MakeGraph(TorchGraph* self, const BoundFunction& function, std::pair<int32_t, int32_t> device,
               std::vector<ExternCall> extern_calls, std::vector<Pick> outputs, nb::tuple constants,
               bool is_backward) {
  TorchValues::Get();  // if this PyTorch lacks something, it is compiling that fails
  const std::vector<ValueType>& parameters = function.entry->signature.parameters;
  std::vector<bool> disposable;
  disposable.reserve(parameters.size());
  for (const ValueType& parameter : parameters) {
    disposable.push_back(is_backward &&
                         (parameter.kind == Kind::kTensor || parameter.kind == Kind::kObject));
  }
  for (const Pick& output : outputs) {
    if (output.place >= 0 && output.place < std::ssize(parameters))
      disposable[output.place] = false;
  }
  new (self) TorchGraph{function,
                        {device.first, device.second},
                        std::move(extern_calls),
                        std::move(outputs),
                        std::move(constants),
                        is_backward,
                        std::move(disposable)};
}

void BindOperator(nb::module_& module) {
  using Form = OperatorArgument::Form;
  nb::enum_<Form>(module, "Form")
      .value("BITS", Form::kBits)
      .value("TENSOR", Form::kTensor)
      .value("INT", Form::kInt)
      .value("FLOAT", Form::kFloat)
      .value("UNDEFINED", Form::kUndefined)
      .value("TEXT", Form::kText)
      .value("LIST", Form::kList)
      .value("SOME", Form::kSome);
  nb::enum_<Operator::Route>(module, "Route")
      .value("DISPATCHER", Operator::Route::kDispatcher)
      .value("SCALED_PRODUCT", Operator::Route::kScaledProduct)
      .value("ITEM", Operator::Route::kItem)
      .value("ATTENTION", Operator::Route::kAttention)
      .value("RESERVE", Operator::Route::kReserve)
      .value("SAME", Operator::Route::kSame)
      .value("ASSERT", Operator::Route::kAssert);
  nb::enum_<Operator::Return>(module, "Return")
      .value("TENSOR", Operator::Return::kTensor)
      .value("TENSOR_LIST", Operator::Return::kTensorList)
      .value("INT", Operator::Return::kInt)
      .value("FLOAT", Operator::Return::kFloat);
  nb::class_<OperatorArgument>(module, "OperatorArgument")
      .def(nb::init<Form, int64_t, std::string, std::vector<OperatorArgument>>());
  nb::class_<Operator>(module, "Operator")
      .def(nb::init<Operator::Route, std::string, std::string, std::vector<OperatorArgument>,
                    std::vector<Operator::Return>>())
      .def_static("code_of",
                  [](const std::string& name) { return TorchShims::Get().CodeOf(name); });
}

}  // namespace

void BindTorchGraph(nb::module_& module) {
  BindOperator(module);
  BindTorchProfiler(module);
  nb::enum_<Kind>(module, "Kind")
      .value("TENSOR", Kind::kTensor)
      .value("INT", Kind::kInt)
      .value("FLOAT", Kind::kFloat)
      .value("OBJECT", Kind::kObject);
  nb::class_<Pick>(module, "Pick").def(nb::init<int, bool, std::vector<int>>());
  nb::class_<ExternCall::Result>(module, "ExternResult")
      .def(nb::init<Kind, int, std::vector<int>>());
  nb::class_<ExternCall>(module, "ExternCall")
      .def(nb::init<nb::object, std::vector<Pick>, std::vector<ExternCall::Result>,
                    std::optional<Operator>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  nb::class_<TorchGraph>(module, "TorchGraph")
      .def("__init__", MakeGraph)
      .def_static("register_callee",
                  [](Compiler& compiler, const std::string& name) {
                    RaiseIfError(compiler.Register(name, Run::CallExtern));
                  })
      .def("replay",
           [](TorchGraph& self, bool calls_aten, bool draws_random_numbers,
              std::vector<int32_t> resident, std::vector<int32_t> written) {
             self.replay = std::make_shared<TorchReplay>(
                 *self.function.entry, TorchReplayOptions{calls_aten, draws_random_numbers,
                                                          std::move(resident), std::move(written)});
           })
      .def("run", [](const TorchGraph& self, nb::list inputs, bool allow_mismatch) {
        return Run(self, inputs).Finish(allow_mismatch);
      });
}

}  // namespace kiln::python
