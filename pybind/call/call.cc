#include "pybind/call/call.h"

#include <algorithm>
#include <functional>
#include <tuple>

#include "backends/replay/replayer.h"
#include "backends/support/targets.h"
#include "ir/expr/status.h"
#include "pybind/arrays/torch_profiler.h"
#include "pybind/call/other_threads.h"
#include "pybind/support/errors.h"
#include "pybind/support/gil.h"
#include "runtime/gpu/capture.h"
#include "runtime/gpu/fault_records.h"
#include "runtime/gpu/gpu.h"
#include "runtime/stub/memory.h"

namespace kiln::python {
namespace {

// Arguments and results for which there is room from the start.
constexpr size_t kUsualCount = 8;

Call& CallOf(KilnContext* context) { return *static_cast<Call*>(context->user); }

void CopyLayout(KilnTensor& tensor, Arena& arena) {
  for (int64_t** field : {&tensor.shape, &tensor.strides}) {
    if (*field == nullptr) continue;
    auto* copy = static_cast<int64_t*>(arena.allocate((tensor.ndim + 1) * sizeof(int64_t)));
    std::copy_n(*field, tensor.ndim, copy);
    *field = copy;
  }
}

}  // namespace

// NOLINTNEXTLINE(*-member-init): clearing the buffer would cost as much as the rest of a call.
Call::Call()
    : arena_(buffer_.data(), buffer_.size()),
      values_(&arena_),
      sources_(&arena_),
      results_(&arena_),
      own_scratch_(&arena_),
      message_(&arena_) {
  values_.reserve(kUsualCount);
  sources_.reserve(kUsualCount);
}

Call::~Call() = default;

void Call::AddInteger(nb::handle object, int64_t value) {
  values_.push_back({.kind = KILN_VALUE_INT, .as = {.integer = value}});
  sources_.push_back({.object = nb::borrow(object)});
}

void Call::AddFloat(nb::handle object, double value) {
  values_.push_back({.kind = KILN_VALUE_FLOAT, .as = {.real = value}});
  sources_.push_back({.object = nb::borrow(object)});
}

absl::Status Call::AddArray(nb::handle array, Framework& framework, bool captured) {
  KilnValue value;
  Source source = {.object = nb::borrow(array), .framework = &framework, .captured = captured};
  KILN_RETURN_IF_ERROR(BorrowArray(array, framework, arena_, value, source.borrow));
  const KilnTensor& tensor = value.as.tensor;
  if (const KilnDevice* first = device(); first != nullptr && !SameDevice(*first, tensor.device)) {
    return ValueError("is on the device ", DeviceName(tensor.device),
                      ", but an earlier array is on ", DeviceName(*first),
                      "; move one of them, for example with kiln.asarray(x, device=...)");
  }
  values_.push_back(value);
  sources_.push_back(std::move(source));
  return absl::OkStatus();
}

absl::Status Call::SupplyResult(size_t result, nb::handle array, Framework& framework) {
  KILN_RETURN_IF_ERROR(AddArray(array, framework));
  sources_.back().result = result;
  ++supplied_count_;
  return absl::OkStatus();
}

bool Call::IsWritten(const Signature& signature, size_t source) const {
  return sources_[source].result ||
         (source < signature.parameters.size() && signature.parameters[source].written);
}

std::string Call::LabelOf(const Signature& signature, size_t source) const {
  const std::optional<size_t> result = sources_[source].result;
  return result ? absl::StrCat("the array for result ", *result + 1)
                : ArgumentLabel(signature, source);
}

const Call::Source* Call::SuppliedFor(size_t result) const {
  const auto supplied = std::span(sources_).last(supplied_count_);
  const auto found = std::ranges::find(supplied, std::optional(result), &Source::result);
  return found == supplied.end() ? nullptr : &*found;
}

void Call::Truncate(size_t count) {
  values_.resize(count);
  sources_.resize(count);
}

const KilnDevice* Call::device() const {
  for (const KilnValue& value : values_) {
    if (value.kind == KILN_VALUE_TENSOR) return &value.as.tensor.device;
  }
  return nullptr;
}

KilnDevice Call::ChooseDevice(const Signature& signature) const {
  KilnDevice wanted = {DeviceTypeOf(signature.device), 0};
  const auto array = std::ranges::find(values_, KILN_VALUE_TENSOR, &KilnValue::kind);
  if (array == values_.end()) {
    if (wanted.type != KILN_CPU) {
      RaiseIfError(ToStatus(runtime::CurrentGpu(wanted.type, &wanted.id)));
    }
    return wanted;
  }
  const KilnDevice given = array->as.tensor.device;
  if (given.type != wanted.type) {
    const std::string name = DeviceName(wanted);
    Raise(Blame(signature.name, LabelOf(signature, array - values_.begin()),
                ValueError("is on the device ", DeviceName(given), ", but the function runs on ",
                           name.substr(0, name.find(':')))));
  }
  return given;
}

// The first array that is not NumPy's decides, since NumPy's often stand for constants.
void Call::ChooseFramework(KilnDevice device) {
  const Source* chosen = nullptr;
  for (const Source& source : sources_) {
    if (source.framework == nullptr) continue;
    if (chosen == nullptr || (source.framework != chosen->framework &&
                              source.captured == chosen->captured && IsNumPy(chosen->framework))) {
      chosen = &source;
    }
  }
  if (chosen == nullptr) {
    lender_ = device.type == KILN_CPU ? &NumPyFramework() : &KilnFramework();
    return;
  }
  lender_ = chosen->framework;
  like_ = chosen->object;
  // A callee of the lender's could make nothing of another library's handle.
  for (size_t i = 0; i < values_.size(); ++i) {
    if (sources_[i].framework != lender_) values_[i].owner = nullptr;
  }
}

KilnStatus Call::AllocateFromLender(KilnContext* context, KilnValue* value, int32_t purpose) {
  Call& call = CallOf(context);
  const KilnStatus status = call.lender_->Allocate(context, value, purpose);
  try {
    if (status == KILN_OK && purpose == KILN_FOR_TENSOR) CopyLayout(value->as.tensor, call.arena_);
  } catch (const std::bad_alloc&) {
    call.lender_->Free(context, value);
    throw;
  }
  return status;
}

KilnContext Call::MakeContext(KilnDevice device) {
  KilnContext context;
  kiln_context_init(&context, device);
  context.user = this;
  context.allocate = AllocateFromLender;
  context.free = [](KilnContext* context, KilnValue* value) {
    CallOf(context).lender_->Free(context, value);
  };
  // Work of a single task never comes here, and so never pays for handing the GIL over.
  context.parallel_for = [](KilnContext* context, int64_t count, KilnTasks tasks,
                            const void* closure) {
    std::optional<GilReleased> released;
    if (context->device.type == KILN_CPU) released.emplace();
    CallOf(context).lender_->ParallelFor(count, tasks, closure);
  };
  context.report = [](KilnContext* context, KilnStatus /*status*/, const char* message) {
    CallOf(context).message_ = message;
  };
  return context;
}

// The caller's graph runs long after the call, so it must own what only Kiln would keep alive.
runtime::Error Call::PrepareForCapture(KilnContext& context, bool on_lenders_stream) {
  for (const Source& source : sources_) {
    if (!source.captured) continue;
    if (auto error = source.framework->PrepareForGpuGraph(source.object, context)) return error;
    const auto release = [array = source.object.inc_ref()] {
      if (nb::is_alive()) WithGil([&] { array.dec_ref(); });
    };
    if (auto error = runtime::ReleaseAfterGpuGraph(context.device, context.stream, release)) {
      return error;
    }
  }
  if (on_lenders_stream && lender_->KeepsMemoryForGpuGraphs()) return {};
  context.allocate = [](KilnContext* context, KilnValue* value, int32_t purpose) {
    if (purpose != KILN_FOR_SCRATCH) return AllocateFromLender(context, value, purpose);
    const KilnStatus status = runtime::AllocateValue(context, value, purpose);
    if (status == KILN_OK) CallOf(context).own_scratch_.push_back(value->owner);
    return status;
  };
  context.free = [](KilnContext* context, KilnValue* value) {
    Call& call = CallOf(context);
    if (std::erase(call.own_scratch_, value->owner) != 0) {
      runtime::FreeValue(context, value);
      return;
    }
    const auto release = [lender = call.lender_, device = context->device,
                          kept = *value]() mutable {
      KilnContext later;
      kiln_context_init(&later, device);
      if (nb::is_alive()) lender->Free(&later, &kept);
    };
    std::ignore = runtime::ReleaseAfterGpuGraph(context->device, context->stream, release);
  };
  return {};
}

// Whether no library can read what the call computes before Kiln has looked for a fault.
bool Call::CanDeferFaults(const Signature& signature) const {
  if (lender_ != &KilnFramework()) return false;
  for (size_t i = 0; i < sources_.size(); ++i) {
    const Source& source = sources_[i];
    if (!IsWritten(signature, i) || source.framework == nullptr) continue;
    const runtime::MemoryOwner owner = source.framework->OwnerOf(source.object);
    if (owner == nullptr || runtime::StateOf(owner).shared) return false;
  }
  return true;
}

// A result inherits its arguments' pending checks for faults. If Kiln could not hold such results
// back, it waits for the array.
runtime::Error Call::ScreenArguments(KilnContext& context, bool defers, bool captures) {
  for (const Source& source : sources_) {
    const runtime::MemoryOwner owner =
        source.framework != nullptr ? source.framework->OwnerOf(source.object) : nullptr;
    if (owner == nullptr) continue;
    if (captures) runtime::MarkShared(owner);
    if (!runtime::StateOf(owner).check_pending) continue;
    // A capture cannot wait, so its caller has already waited for what the graph reads.
    runtime::Error error = captures ? runtime::ConsumeAllFaults() : runtime::Error();
    if (!error)
      error = defers || captures ? runtime::RefusePoisoned(owner) : runtime::CheckFaults(owner);
    if (error) return error;
    runtime::NoteCheck(context);
  }
  return {};
}

void Call::MarkCheckPending(const Signature& signature, KilnDevice device) {
  const auto mark = [&](const Framework* framework, nb::handle array) {
    const runtime::MemoryOwner owner = framework != nullptr ? framework->OwnerOf(array) : nullptr;
    if (owner != nullptr) runtime::MarkCheckPending(owner, device, faults_before_);
  };
  for (size_t i = 0; i < sources_.size(); ++i) {
    if (IsWritten(signature, i)) mark(sources_[i].framework, sources_[i].object);
  }
  for (const nb::object& result : results_) mark(FrameworkOf(result), result);
}

KilnStatus Call::RunOnGpu(const EntryPoint& function, Replayer* replayer, KilnContext& context,
                          std::span<KilnValue> results) {
  context.stream = lender_->Stream(context.device);
  std::pmr::vector<void*> other_streams(&arena_);
  bool must_wait = false;
  bool in_unknown_streams = false;
  for (const Source& source : sources_) {
    in_unknown_streams |= source.borrow.in_unknown_streams;
    for (Framework* user : {source.framework, source.borrow.sharer}) {
      if (user == nullptr) continue;
      must_wait |= user->IgnoresStreamOrder();
      if (user == lender_) continue;
      void* stream = user->Stream(context.device);
      if (stream != context.stream && std::ranges::count(other_streams, stream) == 0) {
        other_streams.push_back(stream);
      }
    }
  }

  // If any stream is being captured, the work belongs in its graph, which can wait for nothing
  // outside it.
  const auto is_captured = [&](void* stream) {
    return runtime::IsCapturing(context.device, stream);
  };
  const bool lender_captures = is_captured(context.stream);
  const bool captures = lender_captures || std::ranges::any_of(other_streams, is_captured);
  if (captures) {
    std::erase_if(other_streams, std::not_fn(is_captured));
    if (!lender_captures) context.stream = other_streams.front();
    must_wait = false;
    if (const runtime::Error error = PrepareForCapture(context, lender_captures)) {
      return runtime::Report(&context, error);
    }
  }

  // A launch blocks when the queue is full, and the work ahead of it may be waiting for the GIL.
  const GilReleased released;
  if (!captures) runtime::RunPostponed();
  if (in_unknown_streams && !captures) {
    if (const runtime::Error error = runtime::SynchronizeStreams(context.device)) {
      return runtime::Report(&context, error);
    }
    must_wait = true;
  }
  // A graph of the caller's runs without Kiln, which then has no say in who reads the results.
  const bool defers = !captures && CanDeferFaults(function.signature);
  if (defers || must_wait) context.flags = KILN_DEFER_FAULTS;
  if (const runtime::Error error = ScreenArguments(context, defers, captures)) {
    return runtime::Report(&context, error);
  }
  for (void* stream : other_streams) {
    if (const runtime::Error error =
            runtime::OrderStreams(context.device, stream, context.stream)) {
      return runtime::Report(&context, error);
    }
  }
  const auto body = [&](KilnContext* in, const KilnValue* arguments, KilnValue* to) {
    return function.address(in, arguments, ArgumentCount(), to,
                            static_cast<int32_t>(results.size()));
  };
  const KilnStatus status =
      replayer != nullptr
          ? replayer->Call({body, &context, values_, results, WithOtherThreadsAtRest})
          : body(&context, values_.data(), results.data());
  if (status == KILN_MISMATCH) return status;
  runtime::Error error;
  for (void* stream : other_streams) {
    if (!error) error = runtime::OrderStreams(context.device, context.stream, stream);
  }
  if (!error && must_wait) error = runtime::SynchronizeStream(context.device, context.stream);
  if (!error && must_wait && status == KILN_OK && (context.flags & KILN_MAY_FAULT) != 0) {
    error = runtime::ConsumeAllFaults();
    // Another thread may have been told first.
    if (!error && runtime::FaultsReported() != faults_before_) error = runtime::LastFault();
  }
  if (status != KILN_OK || !error) return status;
  FreeResults(context, results, 0);
  return runtime::Report(&context, error);
}

bool Call::Run(const EntryPoint& function, Replayer* replayer) {
  const Signature& signature = function.signature;
  const KilnDevice device = ChooseDevice(signature);
  ChooseFramework(device);
  KilnContext context = MakeContext(device);
  ProfiledCall profiled(function.address);
  if (profiled.is_listed()) replayer = nullptr;
  faults_before_ = runtime::FaultsReported();
  std::pmr::vector<KilnValue> results(signature.results.size(), &arena_);
  for (size_t i = ArgumentCount(); i < sources_.size(); ++i) {
    if (const std::optional<size_t> result = sources_[i].result) results[*result] = values_[i];
  }
  status_ = device.type == KILN_CPU
                ? function.address(&context, values_.data(), ArgumentCount(), results.data(),
                                   static_cast<int32_t>(results.size()))
                : RunOnGpu(function, replayer, context, results);
  if (status_ == KILN_MISMATCH) return false;
  if (status_ == KILN_OK) AdoptResults(signature, context, results);
  if ((context.flags & KILN_MAY_FAULT) != 0) MarkCheckPending(signature, device);
  if (status_ == KILN_VALUE_ERROR || status_ == KILN_TYPE_ERROR) ExplainReadOnly(signature);
  // Also after a failure, which may have come after a write.
  for (size_t i = 0; i < sources_.size(); ++i) {
    const Source& source = sources_[i];
    if (IsWritten(signature, i) && source.borrow.read_only == nullptr) {
      source.framework->NoteWrite(source.object);
    }
  }
  if (status_ != KILN_OK) RaiseFailure();
  return true;
}

// The function knows that it may not write into an argument, but not why.
void Call::ExplainReadOnly(const Signature& signature) {
  for (size_t i = 0; i < sources_.size(); ++i) {
    const char* reason = sources_[i].borrow.read_only;
    if (reason != nullptr && IsWritten(signature, i)) {
      Raise(ValueError(signature.name, ": cannot write into ", LabelOf(signature, i), ", which ",
                       reason));
    }
  }
}

void Call::AdoptResults(const Signature& signature, KilnContext& context,
                        std::span<KilnValue> results) {
  size_t next = 0;
  try {
    results_.reserve(results.size());
    while (next < results.size()) {
      const bool is_bool = signature.results[next].kind == ValueType::Kind::kBool;
      const Source* supplied = SuppliedFor(next);
      KilnValue& result = results[next++];
      if (supplied != nullptr) {
        results_.push_back(supplied->object);
      } else if (result.kind == KILN_VALUE_TENSOR) {
        results_.push_back(lender_->Adopt(result, like_));
      } else if (result.kind == KILN_VALUE_FLOAT) {
        results_.push_back(nb::float_(result.as.real));
      } else if (result.kind != KILN_VALUE_INT) {
        Raise(TypeError(signature.name, ": returns an object that only native code can use"));
      } else if (is_bool) {
        results_.push_back(nb::bool_(result.as.integer != 0));
      } else {
        results_.push_back(nb::int_(result.as.integer));
      }
    }
  } catch (...) {
    FreeResults(context, results, next);
    throw;
  }
}

void Call::FreeResults(KilnContext& context, std::span<KilnValue> results, size_t first) const {
  for (size_t i = first; i < results.size(); ++i) {
    if (results[i].kind == KILN_VALUE_TENSOR && SuppliedFor(i) == nullptr) {
      context.free(&context, &results[i]);
    }
  }
}

void Call::RaiseFailure() const {
  Raise(ToStatus({.status = status_, .message = std::string(message_)}));
}

std::string ArgumentLabel(const Signature& signature, size_t index) {
  const std::string& name = signature.parameters[index].name;
  return name.empty() ? absl::StrCat("argument ", index + 1)
                      : absl::StrCat("argument '", name, "'");
}

}  // namespace kiln::python
