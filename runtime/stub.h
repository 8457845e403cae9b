// What the host stub of a function calls, and the constant table that it describes itself with.
//
// A stub computes sizes and conditions, branches among kernel variants, and makes one call here for
// each step. Steps find their operands in the frame's words, through a record of the table: data
// costs LLVM far less than instructions do.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kiln/abi.h"

struct KilnDeviceModule;
struct KilnKernelSlot;

namespace kiln::stub {

// Exported objects hold tables, so any change to this file needs a new version.
inline constexpr int32_t kVersion = 2;

// Larger frames come from the heap. Trades a malloc against the stack that nested calls use.
inline constexpr int kMaxStackWords = 256;

// The room for a message in a fault record, with its closing zero. Records are in pinned memory.
inline constexpr size_t kFaultMessageBytes = 464;

// A place among the frame's 64-bit words. Constants lie at the negative ones.
using Word = int32_t;

// These are byte offsets in the table.
using Record = int32_t;
using Text = int32_t;
template <typename T>
struct List {
  int32_t offset = 0;
  int32_t count = 0;
};

// The words of a tensor or an object. Its dimensions follow: the extents, then the strides.
struct Slot {
  void* data;  // the first element
  // The list of what the call must release. `link` points at the pointer to this slot, if any.
  Slot** link;
  Slot* next;
  KilnValue value;
};
inline constexpr int kSlotWords = sizeof(Slot) / sizeof(int64_t);

enum class Kind : uint8_t { kTensor, kInt, kBool, kFloat, kObject };

inline constexpr int32_t kNoResult = -1;

// A parameter, a result, or an operand of a step.
struct Value {
  Word word;  // its slot, or the scalar
  Text label;
  int32_t result;  // its place among the function's results, or kNoResult
  KilnDataType dtype;
  uint8_t rank;
  uint8_t exact;  // as Header::exact_layouts, for this parameter
  Kind kind;
  uint8_t written;
};

// Names a scalar, or one of a tensor's dimensions, in a list of values.
struct Place {
  int32_t value;
  int32_t dimension;  // a stride if it is the rank or more
};

// Gives a symbol the number at `place`, if that is what the symbol was declared to be.
struct Binding {
  int64_t min;
  int64_t max;
  int64_t divisor;
  Place place;
  Word symbol;
  Text name;
};

struct Expectation {
  Place place;
  Word expected;
  Text origin;  // where the expected number comes from; may be empty
};

// A tensor whose dimensions the stub computes.
struct Layout {
  Value tensor;
  List<Word> dimensions;
};

// Values that come from outside: arguments, or the results of a callee.
struct Incoming {
  List<Value> values;
  List<Binding> bindings;
};

struct CheckRecord {
  List<Value> values;
  List<Expectation> expectations;
  List<Layout> results;  // those that can be checked now if the caller supplied them
  KilnStatus status;     // of a failure
};

struct RequireRecord {
  struct Shown {
    Word word;
    Text name;
  };
  Text message;
  List<Shown> symbols;
  KilnStatus status;
};

struct AllocateRecord {
  Layout layout;
  int32_t purpose;
};

struct ViewRecord {
  Layout layout;
  Word base;
  Word offset;
};

// One operation of a formula, whose last gives its value.
struct Term {
  enum class Op : int32_t { kNumber, kWord, kAdd, kSub, kMul, kFloorDiv, kMin, kMax };
  int64_t number;  // or word
  Op op;
  int16_t left;  // places in the formula
  int16_t right;
};
inline constexpr size_t kMaxTerms = 128;

// What a profiler is told of a step. The bytes are a formula, so other calls do not compute them.
struct StepNote {
  Text name;
  int32_t tensor;
  List<Term> bytes;
};

struct LaunchRecord {
  Record note;
  List<Word> arguments;
  Word blocks;
  Word threads;
  int32_t shared_bytes;  // dynamic ones
  int16_t checks_indices;
  int16_t dependent;
};

struct CallRecord {
  Record note;  // 0 unless it is a product
  Text callee;
  List<Value> arguments;
  Incoming results;
};

// The start of the table.
struct Header {
  int32_t version;
  Text name;
  uint64_t processor_features;  // as in runtime/cpu/processor.h
  int32_t device_type;
  int32_t exact_layouts;
  List<int64_t> constants;
  int32_t word_count;  // from word 0 on
  Word scratch;        // the last words: what any one step needs for itself
  Incoming parameters;
  List<Value> results;
};

// The scratch words that one value needs as a callee's operand, and in a test for overlap.
inline constexpr int kValueWords = sizeof(KilnValue) / sizeof(int64_t);
inline constexpr int kRangeWords = 3;

// On the stub's stack, followed by the constants and the words if there are few enough.
struct Frame {
  int64_t* words;  // the only field that generated code reads
  const Header* header;
  KilnContext* context;
  KilnValue* results;
  Slot* held;
  void* heap;
  KilnStatus status;
  bool has_supplied_results;
  bool is_observed;
  bool has_launched;  // since the stub was entered, or last made a call
};

}  // namespace kiln::stub

// Those that return a status have reported a failure, after which the stub only leaves.
extern "C" {

// Sets up the frame, checks what needs no arithmetic, and binds the parameters' symbols.
KilnStatus kiln_stub_enter(kiln::stub::Frame* frame, const kiln::stub::Header* header,
                           KilnContext* context, const KilnValue* arguments, int32_t argument_count,
                           KilnValue* results, int32_t result_count);

// Hands over the results unless a step failed, and releases everything else.
KilnStatus kiln_stub_leave(kiln::stub::Frame* frame);

KilnStatus kiln_stub_check(kiln::stub::Frame* frame, kiln::stub::Record check);
KilnStatus kiln_stub_require(kiln::stub::Frame* frame, kiln::stub::Record require,
                             kiln::stub::Word condition);
void kiln_stub_overflow(kiln::stub::Frame* frame);
KilnStatus kiln_stub_check_fault(kiln::stub::Frame* frame, KilnKernelSlot* any_kernel);

// Whether a written argument may share memory with another argument, and the same as a failure.
int32_t kiln_stub_overlaps(kiln::stub::Frame* frame);
KilnStatus kiln_stub_refuse_overlap(kiln::stub::Frame* frame);

KilnStatus kiln_stub_allocate(kiln::stub::Frame* frame, kiln::stub::Record allocate);
void kiln_stub_reuse(kiln::stub::Frame* frame, kiln::stub::Word to, kiln::stub::Word from);
void kiln_stub_free(kiln::stub::Frame* frame, kiln::stub::Word slot);
void kiln_stub_view(kiln::stub::Frame* frame, kiln::stub::Record view);
// On a GPU, `module` keeps the copy of `data` that the first call on each device makes.
KilnStatus kiln_stub_constant(kiln::stub::Frame* frame, kiln::stub::Record layout, const void* data,
                              KilnDeviceModule* module);
KilnStatus kiln_stub_run(kiln::stub::Frame* frame, kiln::stub::Record launch, KilnTasks kernel);
KilnStatus kiln_stub_launch(kiln::stub::Frame* frame, kiln::stub::Record launch,
                            KilnKernelSlot* kernel);
KilnStatus kiln_stub_call(kiln::stub::Frame* frame, kiln::stub::Record call, KilnFunction callee);

}  // extern "C"

// X(name) for each function above: all of Kiln that generated code can see.
#define KILN_STUB_FUNCTIONS(X) \
  X(kiln_stub_enter)           \
  X(kiln_stub_leave)           \
  X(kiln_stub_check)           \
  X(kiln_stub_require)         \
  X(kiln_stub_overflow)        \
  X(kiln_stub_check_fault)     \
  X(kiln_stub_overlaps)        \
  X(kiln_stub_refuse_overlap)  \
  X(kiln_stub_allocate)        \
  X(kiln_stub_reuse)           \
  X(kiln_stub_free)            \
  X(kiln_stub_view)            \
  X(kiln_stub_constant)        \
  X(kiln_stub_run)             \
  X(kiln_stub_launch)          \
  X(kiln_stub_call)
