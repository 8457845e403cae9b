#include "pybind/torch/operator.h"

#include <algorithm>
#include <array>
#include <bit>
#include <new>
#include <optional>
#include <utility>

#include "pybind/arrays/torch_profiler.h"
#include "pybind/torch/generator.h"

namespace kiln::python {
namespace {

using Form = OperatorArgument::Form;

Boxed BoxPointer(void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
void* PointerIn(Boxed boxed) { return std::bit_cast<void*>(boxed); }

KilnValue TensorResult(TensorHandle tensor) { return {.kind = KILN_VALUE_OBJECT, .owner = tensor}; }

// Those that only allocate.
void Expect(int32_t code) {
  if (code != 0) throw std::bad_alloc();
}

template <typename T>
bool ReadAs(void* shim, TensorHandle tensor, Operator::Results& results) {
  T item = {};
  if (reinterpret_cast<int32_t (*)(TensorHandle, T*)>(shim)(tensor, &item) != 0) return false;
  if constexpr (std::is_floating_point_v<T>) {
    results.push_back({.kind = KILN_VALUE_FLOAT, .as = {.real = item}});
  } else {
    results.push_back({.kind = KILN_VALUE_INT, .as = {.integer = item}});
  }
  return true;
}

}  // namespace

// The values of one call, with a handle for each pick that is a tensor.
struct Operator::Given {
  std::span<const Pick> picks;
  Values values;
  absl::InlinedVector<OwnedTensor, 12> tensors;

  const KilnValue& ValueOf(const OperatorArgument& argument) const {
    return values[picks[argument.number].place];
  }

  double FloatOf(const OperatorArgument& argument) const {
    if (argument.form == Form::kBits) return std::bit_cast<double>(argument.number);
    const KilnValue& value = ValueOf(argument);
    return value.kind == KILN_VALUE_FLOAT ? value.as.real : static_cast<double>(value.as.integer);
  }

  TensorHandle TensorOf(const OperatorArgument& argument) const {
    return tensors[argument.number].get();
  }
};

Operator::Operator(Route route, std::string name, std::string overload,
                   std::vector<OperatorArgument> arguments, std::vector<Return> returns)
    : route_(route),
      name_(std::move(name)),
      overload_(std::move(overload)),
      arguments_(std::move(arguments)),
      returns_(std::move(returns)) {
  if (route_ == Route::kScaledProduct || route_ == Route::kItem || route_ == Route::kAttention) {
    shim_ = torch_->shims().Find(name_);
  }
}

bool Operator::Call(std::span<const Pick> picks, Values values, Results& results) const {
  Given given = {picks, values};
  for (const Pick& pick : picks) {
    const int32_t kind = values[pick.place].kind;
    const bool is_number = kind == KILN_VALUE_INT || kind == KILN_VALUE_FLOAT;
    given.tensors.push_back(is_number ? nullptr : torch_->TensorOf(pick, values));
    if (!is_number && given.tensors.back() == nullptr) return false;
  }
  // These shims go past the dispatcher, which is what tells the profiler.
  std::optional<ProfilerRange> range;
  if ((route_ == Route::kScaledProduct || route_ == Route::kAttention) && TorchProfilerIsOn()) {
    range.emplace(overload_);
  }
  switch (route_) {
    case Route::kScaledProduct:
      return shim_ != nullptr && MultiplyAndScale(given, results);
    case Route::kItem:
      return shim_ != nullptr && ReadItem(given, results);
    case Route::kAttention:
      return shim_ != nullptr && Attend(given, results);
    case Route::kReserve:
      return Reserve(given, results);
    case Route::kSame:
      results.push_back(TensorResult(given.tensors.front().release()));
      return true;
    case Route::kAssert:
      return given.FloatOf(arguments_.front()) != 0;
    default:
      return Dispatch(given, results);
  }
}

bool Operator::Dispatch(Given& given, Results& results) const {
  const TorchShims& shims = torch_->shims();
  absl::InlinedVector<Boxed, 24> stack(std::max(arguments_.size(), returns_.size()));
  for (size_t i = 0; i < arguments_.size(); ++i) stack[i] = Box(arguments_[i], given);
  if (shims.dispatch(name_.c_str(), overload_.c_str(), stack.data(), shims.version) != 0) {
    return false;
  }
  for (size_t i = 0; i < returns_.size(); ++i) Unbox(returns_[i], stack[i], results);
  return true;
}

Boxed Operator::Box(const OperatorArgument& argument, Given& given) const {
  const TorchShims& shims = torch_->shims();
  void* made = nullptr;
  switch (argument.form) {
    case Form::kBits:
      return argument.number;
    case Form::kInt:
      return given.ValueOf(argument).as.integer;
    case Form::kFloat:
      return std::bit_cast<Boxed>(given.FloatOf(argument));
    case Form::kTensor:
      made = given.tensors[argument.number].release();
      break;
    case Form::kUndefined:
      Expect(shims.new_undefined(&made));
      break;
    case Form::kText:
      Expect(shims.new_text(argument.text.data(), argument.text.size(), &made));
      break;
    case Form::kList:
      Expect(shims.new_list(argument.items.size(), &made));
      for (const OperatorArgument& item : argument.items) {
        Expect(shims.append(made, Box(item, given)));
      }
      break;
    case Form::kSome: {
      Boxed* some = nullptr;
      if (shims.new_boxed != nullptr) {
        Expect(shims.new_boxed(&some));
      } else {
        some = new Boxed;  // the dispatcher deletes it
      }
      *some = Box(argument.items.front(), given);
      made = some;
    }
  }
  return BoxPointer(made);
}

void Operator::Unbox(Return type, Boxed boxed, Results& results) const {
  switch (type) {
    case Return::kTensor:
      results.push_back(TensorResult(PointerIn(boxed)));
      break;
    case Return::kInt:
      results.push_back({.kind = KILN_VALUE_INT, .as = {.integer = std::bit_cast<int64_t>(boxed)}});
      break;
    case Return::kFloat:
      results.push_back({.kind = KILN_VALUE_FLOAT, .as = {.real = std::bit_cast<double>(boxed)}});
      break;
    case Return::kTensorList: {
      const TorchShims& shims = torch_->shims();
      void* list = PointerIn(boxed);
      size_t size = 0;
      shims.size_of_list(list, &size);
      for (size_t i = 0; i < size; ++i) {
        shims.item_of_list(list, i, &boxed);
        results.push_back(TensorResult(PointerIn(boxed)));
      }
      shims.delete_list(list);
    }
  }
}

bool Operator::MultiplyAndScale(const Given& given, Results& results) const {
  using Shim = int32_t (*)(TensorHandle result, TensorHandle, TensorHandle, TensorHandle,
                           double beta, double alpha);
  const TorchShims& shims = torch_->shims();
  TensorHandle left = given.TensorOf(arguments_[1]);
  int32_t dtype = 0;
  int32_t device_type = 0;
  int32_t device_index = 0;
  shims.dtype_of(left, &dtype);
  shims.device_type_of(left, &device_type);
  shims.device_index_of(left, &device_index);
  // The shim writes into a tensor, and gives an empty one the size and layout of eager's result.
  constexpr int64_t kNoElements = 0;
  constexpr int64_t kStride = 1;
  TensorHandle made = nullptr;
  shims.empty_strided(1, &kNoElements, &kStride, dtype, device_type, device_index, &made);
  OwnedTensor result(made);
  if (result == nullptr ||
      reinterpret_cast<Shim>(shim_)(made, given.TensorOf(arguments_[0]), left,
                                    given.TensorOf(arguments_[2]), given.FloatOf(arguments_[3]),
                                    given.FloatOf(arguments_[4])) != 0) {
    return false;
  }
  results.push_back(TensorResult(result.release()));
  return true;
}

bool Operator::Attend(Given& given, Results& results) const {
  using Handle = TensorHandle;
  const auto flag = [&](const OperatorArgument& argument) {
    return static_cast<int32_t>(Box(argument, given));
  };
  const auto last = std::span(arguments_).last(4);  // dropout_p, is_causal, a debug flag, scale
  const bool has_scale = last[3].form == Form::kSome;
  double scale = has_scale ? given.FloatOf(last[3].items.front()) : 0;
  std::array<Handle, 7> made = {};
  std::array<int64_t, 2> lengths = {};
  const auto call = [&]<typename... Own>(Own... own) {
    using Shim =
        int32_t (*)(Handle, Handle, Handle, Own..., double, int32_t, int32_t, double*, Handle*,
                    Handle*, Handle*, Handle*, int64_t*, int64_t*, Handle*, Handle*, Handle*);
    return reinterpret_cast<Shim>(shim_)(
        given.TensorOf(arguments_[0]), given.TensorOf(arguments_[1]), given.TensorOf(arguments_[2]),
        own..., given.FloatOf(last[0]), flag(last[1]), flag(last[2]), has_scale ? &scale : nullptr,
        made.data(), &made[1], &made[2], &made[3], lengths.data(), &lengths[1], &made[4], &made[5],
        &made[6]);
  };
  // cuDNN's also takes a bias, and whether to keep what its gradient needs.
  const bool is_cudnn = name_.ends_with("cudnn_attention");
  const bool has_bias = is_cudnn && arguments_[3].form == Form::kSome;
  Handle bias = has_bias ? given.TensorOf(arguments_[3].items.front()) : nullptr;
  if ((is_cudnn ? call(has_bias ? &bias : nullptr, flag(arguments_[4])) : call()) != 0)
    return false;
  for (Handle tensor : std::span(made).first(4)) results.push_back(TensorResult(tensor));
  for (int64_t length : lengths) Unbox(Return::kInt, length, results);
  for (Handle tensor : std::span(made).last(3)) results.push_back(TensorResult(tensor));
  return true;
}

bool Operator::Reserve(Given& given, Results& results) const {
  const TorchShims& shims = torch_->shims();
  const auto device = static_cast<int32_t>(Box(arguments_[0], given));
  const auto words = static_cast<int64_t>(Box(arguments_[1], given));
  constexpr int64_t kSeedAndOffset = 2;
  constexpr int64_t kStride = 1;
  TensorHandle made = nullptr;
  shims.empty_strided(1, &kSeedAndOffset, &kStride,
                      shims.dtype_codes[static_cast<size_t>(DType::kInt64)], shims.cuda, device,
                      &made);
  OwnedTensor state(made);
  void* data = nullptr;
  if (state == nullptr || shims.data_of(made, &data) != 0 ||
      !ReserveRandomWords(nullptr, device, words, static_cast<int64_t*>(data)).ok()) {
    return false;
  }
  results.push_back(TensorResult(state.release()));
  return true;
}

bool Operator::ReadItem(const Given& given, Results& results) const {
  TensorHandle tensor = given.TensorOf(arguments_[0]);
  if (name_.ends_with("float32")) return ReadAs<float>(shim_, tensor, results);
  if (name_.ends_with("float64")) return ReadAs<double>(shim_, tensor, results);
  if (name_.ends_with("int64")) return ReadAs<int64_t>(shim_, tensor, results);
  return ReadAs<bool>(shim_, tensor, results);
}

}  // namespace kiln::python
