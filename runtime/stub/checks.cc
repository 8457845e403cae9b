// Checks arguments and the results of callees against their declarations.
#include <algorithm>
#include <bit>
#include <cinttypes>
#include <cstdint>
#include <string>

#include "runtime/stub/frame.h"
#include "runtime/stub/memory.h"

namespace kiln::stub {
namespace {

using runtime::kGpuAlignment;

bool OnGpu(const Frame& frame) { return frame.header->device_type != KILN_CPU; }

// Whether the stride of this dimension takes part in the address of any element.
bool StrideMatters(std::span<const int64_t> shape, int dimension) {
  return shape[dimension] != 1 && !IsEmpty(shape);
}

bool IsIdleStride(const Frame& frame, const Value& value, int dimension) {
  return value.kind == Kind::kTensor && dimension >= value.rank &&
         !StrideMatters(ShapeOf(frame, value), dimension - value.rank);
}

int64_t& NumberAt(const Frame& frame, const Value& value, int dimension) {
  return value.kind == Kind::kTensor ? DimensionsOf(frame, value)[dimension]
                                     : frame.words[value.word];
}

// "argument 1 ('x') has shape (2, 3), but dimension 1 must be <demand>"
KilnStatus FailAt(Frame& frame, KilnStatus status, const Value& value, int dimension,
                  const std::string& demand) {
  const char* label = TextAt(frame, value.label);
  if (value.kind != Kind::kTensor) {
    return Fail(frame, status, "%s is %" PRId64 ", but must be %s", label, frame.words[value.word],
                demand.c_str());
  }
  if (dimension < value.rank) {
    return Fail(frame, status, "%s has shape %s, but the size of dimension %d must be %s", label,
                Describe(ShapeOf(frame, value)).c_str(), dimension, demand.c_str());
  }
  return Fail(frame, status, "%s has strides %s, but the stride of dimension %d must be %s", label,
              Describe(StridesOf(frame, value)).c_str(), dimension - value.rank, demand.c_str());
}

KilnStatus CheckAlignment(Frame& frame, const Value& tensor, int bytes, KilnStatus status) {
  const void* data = SlotAt(frame, tensor.word).data;
  if ((reinterpret_cast<uintptr_t>(data) & (bytes - 1)) == 0 || IsEmpty(ShapeOf(frame, tensor))) {
    return KILN_OK;
  }
  return Fail(frame, status, "%s is at address %p, but must be aligned to %d bytes",
              TextAt(frame, tensor.label), data, bytes);
}

KilnStatus CheckTensorType(Frame& frame, const Value& declared, const KilnTensor& tensor,
                           KilnStatus misfit) {
  const char* label = TextAt(frame, declared.label);
  if (std::bit_cast<uint32_t>(tensor.dtype) != std::bit_cast<uint32_t>(declared.dtype)) {
    return Fail(frame, KILN_TYPE_ERROR, "%s has dtype %s, but must have dtype %s", label,
                Describe(tensor.dtype).c_str(), Describe(declared.dtype).c_str());
  }
  const KilnDevice device = frame.context->device;
  if (tensor.device.type != device.type || (OnGpu(frame) && tensor.device.id != device.id)) {
    return Fail(frame, misfit, "%s is on device %s, but must be on %s", label,
                Describe(tensor.device).c_str(), Describe(device).c_str());
  }
  if (tensor.ndim != declared.rank) {
    return Fail(frame, misfit, "%s has rank %d, but must have rank %d", label, tensor.ndim,
                declared.rank);
  }
  if (tensor.shape == nullptr && declared.rank > 0) {
    return Fail(frame, KILN_VALUE_ERROR, "%s has a null shape", label);
  }
  return KILN_OK;
}

KilnStatus ReceiveTensor(Frame& frame, const Value& declared, const KilnTensor& tensor,
                         KilnStatus misfit) {
  if (CheckTensorType(frame, declared, tensor, misfit) != KILN_OK) return frame.status;
  int64_t* shape = DimensionsOf(frame, declared);
  int64_t* strides = shape + declared.rank;
  uint64_t row_major = 1;
  for (int i = declared.rank - 1; i >= 0; --i) {
    shape[i] = tensor.shape[i];
    strides[i] = tensor.strides != nullptr ? tensor.strides[i] : static_cast<int64_t>(row_major);
    row_major *= static_cast<uint64_t>(shape[i]);
  }
  if (CheckSize(frame, declared) != KILN_OK) return frame.status;
  if (tensor.data == nullptr && row_major != 0) {
    return Fail(frame, KILN_VALUE_ERROR, "%s has shape %s, but its data is null",
                TextAt(frame, declared.label), Describe(ShapeOf(frame, declared)).c_str());
  }
  SlotAt(frame, declared.word).data = FirstElement(tensor);
  // A CPU reads an element at any address. On a GPU that is a fault that ruins the context.
  return OnGpu(frame) ? CheckAlignment(frame, declared, declared.dtype.bits / 8, KILN_VALUE_ERROR)
                      : KILN_OK;
}

bool Allows(const Binding& binding, int64_t number) {
  return number >= binding.min && number <= binding.max &&
         (binding.divisor <= 1 || number % binding.divisor == 0);
}

std::string DescribeDemand(const Frame& frame, const Binding& binding, int64_t number) {
  std::string demand = "a multiple of " + std::to_string(binding.divisor);
  if (number < binding.min) demand = "at least " + std::to_string(binding.min);
  if (number > binding.max) demand = "at most " + std::to_string(binding.max);
  const std::string name = TextAt(frame, binding.name);
  return name.empty() ? demand : demand + " (" + name + ")";
}

// The number nearest to zero that the symbol may be.
int64_t SmallestAllowed(const Binding& binding) {
  const int64_t bound = std::min(std::max<int64_t>(0, binding.min), binding.max);
  const int64_t step = std::max<int64_t>(binding.divisor, 1);
  if (bound % step == 0) return bound;
  return (bound / step + (bound > 0 ? 1 : -1)) * step;
}

bool IsExact(const Frame& frame, const Value& value) {
  return frame.header->exact_layouts != 0 || value.exact != 0;
}

KilnStatus Meet(Frame& frame, const Value& value, const Expectation& expectation,
                KilnStatus misfit) {
  const int dimension = expectation.place.dimension;
  const int64_t expected = frame.words[expectation.expected];
  int64_t& actual = NumberAt(frame, value, dimension);
  if (actual == expected) return KILN_OK;
  if (IsIdleStride(frame, value, dimension)) {
    actual = expected;  // so that it never keeps a call from the fast kernels
    return KILN_OK;
  }
  const bool is_stride = value.kind == Kind::kTensor && dimension >= value.rank;
  if (is_stride && !IsExact(frame, value)) return KILN_OK;
  return FailAt(frame, misfit, value, dimension,
                std::to_string(expected) + TextAt(frame, expectation.origin));
}

bool HasKind(const KilnValue& value, Kind kind) {
  switch (kind) {
    case Kind::kTensor:
      return value.kind == KILN_VALUE_TENSOR;
    case Kind::kObject:
      return value.kind == KILN_VALUE_OBJECT;
    case Kind::kFloat:
      return value.kind == KILN_VALUE_FLOAT || value.kind == KILN_VALUE_INT;
    default:
      return value.kind == KILN_VALUE_INT;
  }
}

}  // namespace

KilnStatus CheckSize(Frame& frame, const Value& tensor) {
  const std::span<const int64_t> shape = ShapeOf(frame, tensor);
  int64_t bytes = tensor.dtype.bits / 8;
  bool negative = false;
  bool overflows = false;
  for (const int64_t extent : shape) {
    negative |= extent < 0;
    // Even an empty tensor has strides, which are products of its other extents.
    overflows |= __builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes);
  }
  if (!negative && !overflows) return KILN_OK;
  return Fail(frame, KILN_VALUE_ERROR, "%s has shape %s, %s", TextAt(frame, tensor.label),
              Describe(shape).c_str(),
              negative ? "with a negative size" : "whose size in bytes overflows 64 bits");
}

KilnStatus Receive(Frame& frame, const Value& declared, const KilnValue& actual,
                   KilnStatus misfit) {
  if (!HasKind(actual, declared.kind)) {
    return Fail(frame, KILN_TYPE_ERROR, "%s is %s, but must be %s", TextAt(frame, declared.label),
                DescribeKindOf(actual), Describe(declared.kind));
  }
  int64_t& word = frame.words[declared.word];
  switch (declared.kind) {
    case Kind::kInt:
      word = actual.as.integer;
      return KILN_OK;
    case Kind::kBool:
      word = actual.as.integer != 0 ? 1 : 0;
      return KILN_OK;
    case Kind::kFloat:
      word = std::bit_cast<int64_t>(
          actual.kind == KILN_VALUE_INT ? static_cast<double>(actual.as.integer) : actual.as.real);
      return KILN_OK;
    default:
      break;
  }
  Slot& slot = SlotAt(frame, declared.word);
  slot.link = nullptr;
  slot.value = actual;
  if (declared.kind == Kind::kObject) return KILN_OK;
  return ReceiveTensor(frame, declared, actual.as.tensor, misfit);
}

KilnStatus Bind(Frame& frame, const Incoming& incoming, KilnStatus misfit) {
  const std::span<const Value> values = Read(frame, incoming.values);
  for (const Binding& binding : Read(frame, incoming.bindings)) {
    const Value& value = values[binding.place.value];
    const int dimension = binding.place.dimension;
    int64_t& number = NumberAt(frame, value, dimension);
    if (!Allows(binding, number)) {
      if (!IsIdleStride(frame, value, dimension)) {
        return FailAt(frame, misfit, value, dimension, DescribeDemand(frame, binding, number));
      }
      number = SmallestAllowed(binding);
    }
    frame.words[binding.symbol] = number;
  }
  return KILN_OK;
}

KilnStatus CheckSupplied(Frame& frame, const Layout& layout, KilnStatus misfit) {
  const Value& tensor = layout.tensor;
  int dimension = 0;
  for (const Word word : Read(frame, layout.dimensions)) {
    const int64_t expected = frame.words[word];
    int64_t& actual = NumberAt(frame, tensor, dimension);
    if (actual != expected && !IsIdleStride(frame, tensor, dimension)) {
      return FailAt(frame, misfit, tensor, dimension, std::to_string(expected));
    }
    actual = expected;
    ++dimension;
  }
  return OnGpu(frame) ? CheckAlignment(frame, tensor, kGpuAlignment, misfit) : KILN_OK;
}

extern "C" KilnStatus kiln_stub_check(Frame* frame, Record check) try {
  const auto& record = Read<CheckRecord>(*frame, check);
  const std::span<const Value> values = Read(*frame, record.values);
  for (const Expectation& expectation : Read(*frame, record.expectations)) {
    if (Meet(*frame, values[expectation.place.value], expectation, record.status) != KILN_OK) {
      return frame->status;
    }
  }
  if (OnGpu(*frame)) {
    for (const Value& value : values) {
      if (value.kind != Kind::kTensor || !IsExact(*frame, value)) continue;
      if (CheckAlignment(*frame, value, kGpuAlignment, record.status) != KILN_OK) break;
    }
  }
  for (const Layout& result : Read(*frame, record.results)) {
    if (frame->status == KILN_OK && SuppliedFor(*frame, result.tensor) != nullptr) {
      CheckSupplied(*frame, result, record.status);
    }
  }
  return frame->status;
} catch (const std::exception& exception) {
  return Fail(*frame, exception);
}

extern "C" KilnStatus kiln_stub_require(Frame* frame, Record require, Word condition) try {
  if (frame->words[condition] != 0) return KILN_OK;
  const auto& record = Read<RequireRecord>(*frame, require);
  std::string values;
  for (const RequireRecord::Shown& symbol : Read(*frame, record.symbols)) {
    values += values.empty() ? " (" : ", ";
    values += TextAt(*frame, symbol.name);
    values += " = " + std::to_string(frame->words[symbol.word]);
  }
  return Fail(*frame, record.status, "%s%s%s", TextAt(*frame, record.message), values.c_str(),
              values.empty() ? "" : ")");
} catch (const std::exception& exception) {
  return Fail(*frame, exception);
}

extern "C" void kiln_stub_overflow(Frame* frame) {
  Fail(*frame, KILN_VALUE_ERROR,
       "arithmetic on the sizes, strides and integers of this call overflows 64 bits");
}

}  // namespace kiln::stub
