// Sets up and tears down a stub's frame, and runs its steps: allocations, launches and calls.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <utility>

#include "runtime/cpu/processor.h"
#include "runtime/gpu/device_module.h"
#include "runtime/gpu/fault_records.h"
#include "runtime/gpu/ranges.h"
#include "runtime/stub/frame.h"
#include "runtime/support/step_observer.h"

namespace kiln::stub {
namespace {

void Hold(Frame& frame, Slot& slot) {
  slot.link = &frame.held;
  slot.next = frame.held;
  if (slot.next != nullptr) slot.next->link = &slot.next;
  frame.held = &slot;
}

// Returns whether the slot was held.
bool LetGo(Slot& slot) {
  if (slot.link == nullptr) return false;
  *slot.link = slot.next;
  if (slot.next != nullptr) slot.next->link = slot.link;
  slot.link = nullptr;
  return true;
}

void Release(const Frame& frame, Slot& slot) try {
  if (LetGo(slot) || (slot.value.flags & KILN_DISPOSABLE) != 0) {
    frame.context->free(frame.context, &slot.value);
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): `free` has no way to fail
}

void Gather(const Frame& frame, List<Word> words, int64_t* to) {
  for (const Word word : Read(frame, words)) *to++ = frame.words[word];
}

// Fills all of a slot's value but its data and owner.
Slot& DescribeSlot(const Frame& frame, const Layout& layout) {
  const Value& tensor = layout.tensor;
  int64_t* dimensions = DimensionsOf(frame, tensor);
  Gather(frame, layout.dimensions, dimensions);
  Slot& slot = SlotAt(frame, tensor.word);
  slot.link = nullptr;
  slot.value = {.kind = KILN_VALUE_TENSOR,
                .as = {.tensor = {.device = frame.context->device,
                                  .ndim = tensor.rank,
                                  .dtype = tensor.dtype,
                                  .shape = dimensions,
                                  .strides = dimensions + tensor.rank}}};
  return slot;
}

KilnValue ValueOf(const Frame& frame, const Value& value) {
  switch (value.kind) {
    case Kind::kInt:
    case Kind::kBool:
      return {.kind = KILN_VALUE_INT, .as = {.integer = frame.words[value.word]}};
    case Kind::kFloat:
      return {.kind = KILN_VALUE_FLOAT,
              .as = {.real = std::bit_cast<double>(frame.words[value.word])}};
    default:
      break;
  }
  KilnValue copy = SlotAt(frame, value.word).value;
  copy.flags &= ~uint32_t{KILN_DISPOSABLE};
  return copy;
}

double Evaluate(const Frame& frame, List<Term> formula) {
  std::array<double, kMaxTerms> values = {};
  double value = 0;
  size_t count = 0;
  for (const Term& term : Read(frame, formula)) {
    const double a = values[term.left];
    const double b = values[term.right];
    const int64_t leaf = term.op == Term::Op::kWord ? frame.words[term.number] : term.number;
    const auto number = static_cast<double>(leaf);
    const double quotient = b == 0 ? 0 : std::floor(a / b);
    const std::array by_op = {number, number,   a + b,          a - b,
                              a * b,  quotient, std::min(a, b), std::max(a, b)};
    values[count++] = value = by_op[static_cast<size_t>(term.op)];
  }
  return value;
}

// Tells the thread's observer, if any, of a step that lasts as long as this does.
class Observed {
 public:
  Observed(const Frame& frame, Record note) {
    if (frame.is_observed && note != 0) Begin(frame, Read<StepNote>(frame, note));
  }
  Observed(const Observed&) = delete;
  Observed& operator=(const Observed&) = delete;
  ~Observed() {
    if (observer_ != nullptr) observer_->End();
  }

 private:
  [[gnu::cold, gnu::noinline]] void Begin(const Frame& frame, const StepNote& note) {
    observer_ = runtime::StepObserver::current;
    observer_->Begin({TextAt(frame, note.name), note.tensor, Evaluate(frame, note.bytes)});
  }

  runtime::StepObserver* observer_ = nullptr;
};

KilnStatus CheckEnvironment(Frame& frame) {
  const Header& header = *frame.header;
  if (header.version != kVersion) {
    return Fail(frame, KILN_VALUE_ERROR,
                "it was compiled for version %d of Kiln's runtime library, but this is version %d",
                header.version, kVersion);
  }
  if (frame.context->device.type != header.device_type) {
    return Fail(frame, KILN_MISMATCH, "it was compiled for %s, but is called on device %s",
                header.device_type == KILN_CPU    ? "cpu"
                : header.device_type == KILN_CUDA ? "cuda"
                                                  : "hip",
                Describe(frame.context->device).c_str());
  }
  const uint64_t missing = header.processor_features & ~runtime::ProcessorFeatures();
  if (missing == 0) return KILN_OK;
  return Fail(frame, KILN_DEVICE_ERROR,
              "it was compiled for a processor with %s, which this one lacks; compile it for the "
              "target \"cpu\"",
              runtime::FeatureNames(missing).c_str());
}

KilnStatus CheckCount(Frame& frame, const char* verb, const char* noun, int32_t expected,
                      int32_t actual, const KilnValue* values) {
  if (actual != expected) {
    return Fail(frame, KILN_TYPE_ERROR, "it %s %d %s%s, but the call has %d", verb, expected, noun,
                expected == 1 ? "" : "s", actual);
  }
  if (values != nullptr || actual == 0) return KILN_OK;
  return Fail(frame, KILN_VALUE_ERROR, "the array of %ss is null", noun);
}

KilnStatus MakeWords(Frame& frame) {
  const std::span<const int64_t> constants = Read(frame, frame.header->constants);
  const size_t count = constants.size() + frame.header->word_count;
  auto* start = reinterpret_cast<int64_t*>(&frame + 1);
  if (count > kMaxStackWords) {
    frame.heap = std::malloc(count * sizeof(int64_t));
    if (frame.heap == nullptr) {
      return Fail(frame, KILN_OUT_OF_MEMORY, "no memory for a frame of %zu words", count);
    }
    start = static_cast<int64_t*>(frame.heap);
  }
  frame.words = std::copy(constants.begin(), constants.end(), start);
  return KILN_OK;
}

KilnStatus ReceiveArguments(Frame& frame, const KilnValue* argument) {
  for (const Value& parameter : Read(frame, frame.header->parameters.values)) {
    if (Receive(frame, parameter, *argument, KILN_MISMATCH) != KILN_OK) return frame.status;
    if (parameter.written != 0 && CheckWritable(frame, parameter, *argument) != KILN_OK) {
      return frame.status;
    }
    ++argument;
  }
  return Bind(frame, frame.header->parameters, KILN_MISMATCH);
}

KilnStatus ReceiveSuppliedResults(Frame& frame) {
  for (const Value& result : Read(frame, frame.header->results)) {
    if (result.kind != Kind::kTensor) continue;
    const KilnValue& supplied = frame.results[result.result];
    if (supplied.kind == KILN_VALUE_NONE) continue;
    frame.has_supplied_results = true;
    if (Receive(frame, result, supplied, KILN_MISMATCH) != KILN_OK ||
        CheckWritable(frame, result, supplied) != KILN_OK) {
      return frame.status;
    }
  }
  return frame.has_supplied_results ? CheckSuppliedAreApart(frame) : KILN_OK;
}

// The status of a function whose callee failed, and has reported why.
KilnStatus PassOn(Frame& frame, const CallRecord& call, KilnStatus status) {
  if (status < KILN_OK || status > KILN_RUNTIME_ERROR) {
    return Fail(frame, KILN_CALLEE_ERROR, "%s failed with status %d", TextAt(frame, call.callee),
                status);
  }
  // A mismatch promises that nothing has run, which is no longer true of the caller.
  return frame.status = status == KILN_MISMATCH ? KILN_VALUE_ERROR : status;
}

// Takes over what a callee returned, even after a failure, so that nothing leaks.
void TakeResult(Frame& frame, const Value& declared, KilnValue& actual) {
  const KilnValue* supplied = SuppliedFor(frame, declared);
  const bool filled = supplied != nullptr && actual.kind == KILN_VALUE_TENSOR &&
                      FirstElement(actual.as.tensor) == FirstElement(supplied->as.tensor) &&
                      actual.owner == supplied->owner;
  if (frame.status == KILN_OK && supplied != nullptr && !filled) {
    Fail(frame, KILN_VALUE_ERROR, "%s is not in the tensor that the caller supplied for it",
         TextAt(frame, declared.label));
  }
  try {
    if (frame.status == KILN_OK) Receive(frame, declared, actual, KILN_VALUE_ERROR);
  } catch (const std::exception& exception) {
    Fail(frame, exception);
  }
  if (filled || (actual.kind != KILN_VALUE_TENSOR && actual.kind != KILN_VALUE_OBJECT)) return;
  if (frame.status == KILN_OK) {
    Hold(frame, SlotAt(frame, declared.word));
  } else {
    frame.context->free(frame.context, &actual);
  }
}

}  // namespace

extern "C" KilnStatus kiln_stub_enter(Frame* frame, const Header* header, KilnContext* context,
                                      const KilnValue* arguments, int32_t argument_count,
                                      KilnValue* results, int32_t result_count) try {
  *frame = {.header = header,
            .context = context,
            .results = results,
            .is_observed = runtime::StepObserver::current != nullptr};
  if (runtime::RangesAreOn()) {
    runtime::PushRange(header->version == kVersion ? TextAt(*frame, header->name) : "kiln");
  }
  // Without a whole context there is nowhere to report.
  if (context == nullptr || context->size < sizeof(KilnContext) || context->report == nullptr) {
    return frame->status = KILN_VALUE_ERROR;
  }
  if (CheckEnvironment(*frame) != KILN_OK ||
      CheckCount(*frame, "takes", "argument", header->parameters.values.count, argument_count,
                 arguments) != KILN_OK ||
      CheckCount(*frame, "gives", "result", header->results.count, result_count, results) !=
          KILN_OK ||
      MakeWords(*frame) != KILN_OK || ReceiveArguments(*frame, arguments) != KILN_OK) {
    return frame->status;
  }
  return ReceiveSuppliedResults(*frame);
} catch (const std::exception& exception) {
  return Fail(*frame, exception);
}

extern "C" KilnStatus kiln_stub_leave(Frame* frame) {
  if (frame->status == KILN_OK) {
    for (const Value& result : Read(*frame, frame->header->results)) {
      const bool is_scalar = result.kind != Kind::kTensor && result.kind != Kind::kObject;
      if (is_scalar || LetGo(SlotAt(*frame, result.word))) {
        frame->results[result.result] = ValueOf(*frame, result);
      }
    }
  }
  while (frame->held != nullptr) Release(*frame, *frame->held);
  std::free(frame->heap);
  if (runtime::RangesAreOn()) runtime::PopRange();
  return frame->status;
}

extern "C" KilnStatus kiln_stub_check_fault(Frame* frame, KilnKernelSlot* any_kernel) try {
  return frame->status = kiln_gpu_check_fault(frame->context, any_kernel);
} catch (const std::exception& exception) {
  return Fail(*frame, exception);
}

extern "C" KilnStatus kiln_stub_allocate(Frame* frame, Record allocate) try {
  const auto& record = Read<AllocateRecord>(*frame, allocate);
  if (SuppliedFor(*frame, record.layout.tensor) != nullptr) {
    return CheckSupplied(*frame, record.layout, KILN_VALUE_ERROR);
  }
  Slot& slot = DescribeSlot(*frame, record.layout);
  if (CheckSize(*frame, record.layout.tensor) != KILN_OK) return frame->status;
  frame->status = frame->context->allocate(frame->context, &slot.value, record.purpose);
  if (frame->status != KILN_OK) return frame->status;
  slot.data = FirstElement(slot.value.as.tensor);
  Hold(*frame, slot);
  return KILN_OK;
} catch (const std::exception& exception) {
  return Fail(*frame, exception);
}

extern "C" void kiln_stub_reuse(Frame* frame, Word to, Word from) {
  Slot& heir = SlotAt(*frame, to);
  Slot& dead = SlotAt(*frame, from);
  LetGo(dead);
  heir = dead;
  Hold(*frame, heir);
}

extern "C" void kiln_stub_free(Frame* frame, Word slot) { Release(*frame, SlotAt(*frame, slot)); }

extern "C" void kiln_stub_view(Frame* frame, Record view) {
  const auto& record = Read<ViewRecord>(*frame, view);
  const Slot& base = SlotAt(*frame, record.base);
  Slot& slot = DescribeSlot(*frame, record.layout);
  const int bytes = record.layout.tensor.dtype.bits / 8;
  slot.data = static_cast<char*>(base.data) + (frame->words[record.offset] * bytes);
  slot.value.flags = base.value.flags | KILN_VIEW;
  slot.value.owner = base.value.owner;
  slot.value.as.tensor.data = slot.data;
}

extern "C" KilnStatus kiln_stub_constant(Frame* frame, Record layout, const void* data,
                                         KilnDeviceModule* module) try {
  const auto& record = Read<Layout>(*frame, layout);
  Slot& slot = DescribeSlot(*frame, record);
  size_t bytes = record.tensor.dtype.bits / 8;
  for (const int64_t extent : ShapeOf(*frame, record.tensor)) bytes *= extent;
  slot.data = const_cast<void*>(data);
  if (module != nullptr && bytes > 0) {
    frame->status = Report(
        frame->context, runtime::ConstantOnGpu(*frame->context, *module, data, bytes, &slot.data));
  }
  slot.value.flags = KILN_READ_ONLY;
  slot.value.as.tensor.data = slot.data;
  return frame->status;
} catch (const std::exception& exception) {
  return Fail(*frame, exception);
}

extern "C" KilnStatus kiln_stub_run(Frame* frame, Record launch, KilnTasks kernel) try {
  const auto& record = Read<LaunchRecord>(*frame, launch);
  const int64_t blocks = frame->words[record.blocks];
  if (blocks <= 0) return KILN_OK;
  const Observed observed(*frame, record.note);
  auto* arguments = ScratchOf<int64_t>(*frame);
  Gather(*frame, record.arguments, arguments);
  KilnFault fault;  // NOLINT(*-member-init): a kernel that fails fills in the rest
  fault.failed = 0;
  arguments[record.arguments.count] = reinterpret_cast<intptr_t>(&fault);
  if (blocks == 1) {
    kernel(arguments, 0, 1);
  } else {
    frame->context->parallel_for(frame->context, blocks, kernel, arguments);
  }
  if (fault.failed == 0) return KILN_OK;
  const runtime::Error error = runtime::DescribeFault(fault);
  return Fail(*frame, error.status, "%s", error.message.c_str());
} catch (const std::exception& exception) {
  return Fail(*frame, exception);
}

extern "C" KilnStatus kiln_stub_launch(Frame* frame, Record launch, KilnKernelSlot* kernel) try {
  const auto& record = Read<LaunchRecord>(*frame, launch);
  const int64_t blocks = frame->words[record.blocks];
  if (blocks <= 0) return KILN_OK;
  const Observed observed(*frame, record.note);
  auto* arguments = ScratchOf<int64_t>(*frame);
  Gather(*frame, record.arguments, arguments);
  int32_t count = record.arguments.count;
  if (record.checks_indices != 0) {
    KilnFault* fault = nullptr;
    frame->status = kiln_gpu_fault_record(frame->context, kernel, &fault);
    if (frame->status != KILN_OK) return frame->status;
    arguments[count++] = reinterpret_cast<intptr_t>(fault);
  }
  // Other code's kernels may write anything, so nothing may start before they have ended.
  const bool follows_own = std::exchange(frame->has_launched, true);
  const kiln::runtime::LaunchConfig config = {.grid = {blocks, 1, 1},
                                              .block = {frame->words[record.threads], 1, 1},
                                              .shared_bytes = record.shared_bytes,
                                              .dependent = record.dependent != 0 && follows_own,
                                              .raises_limit = record.shared_bytes > 0};
  const std::span values(reinterpret_cast<const uint64_t*>(arguments), count);
  return frame->status = Report(frame->context, Launch(*frame->context, *kernel, config, values));
} catch (const std::exception& exception) {
  return Fail(*frame, exception);
}

extern "C" KilnStatus kiln_stub_call(Frame* frame, Record call, KilnFunction callee) try {
  frame->has_launched = false;
  const auto& record = Read<CallRecord>(*frame, call);
  const Observed observed(*frame, record.note);
  const std::span<const Value> declared = Read(*frame, record.results.values);
  auto* const arguments = ScratchOf<KilnValue>(*frame);
  KilnValue* results = arguments;
  for (const Value& argument : Read(*frame, record.arguments)) {
    *results++ = ValueOf(*frame, argument);
  }
  for (size_t i = 0; i < declared.size(); ++i) {
    const KilnValue* supplied = SuppliedFor(*frame, declared[i]);
    results[i] = supplied != nullptr ? *supplied : KilnValue{};
  }
  const KilnStatus status = callee(frame->context, arguments, record.arguments.count, results,
                                   record.results.values.count);
  if (status != KILN_OK) return PassOn(*frame, record, status);
  for (size_t i = 0; i < declared.size(); ++i) TakeResult(*frame, declared[i], results[i]);
  return frame->status == KILN_OK ? Bind(*frame, record.results, KILN_VALUE_ERROR) : frame->status;
} catch (const std::exception& exception) {
  return Fail(*frame, exception);
}

}  // namespace kiln::stub
