// CuPy's arrays, through their public attributes. Its __dlpack__ garbles negative strides.
#include <array>

#include "ir/expr/status.h"
#include "ir/module/module.h"
#include "pybind/arrays/framework.h"
#include "pybind/support/hooks.h"

namespace kiln::python {
namespace {

void* AddressIn(nb::handle holder) { return PyLong_AsVoidPtr(nb::int_(holder.attr("ptr")).ptr()); }

nb::tuple TupleOf(const int64_t* values, int count, int64_t scale) {
  nb::list list;
  for (int i = 0; i < count; ++i) list.append(values[i] * scale);
  return nb::tuple(list);
}

// An owner is the array object.
class CuPy : public Framework {
 public:
  explicit CuPy(nb::handle cupy)
      : ndarray_(cupy.attr("ndarray")),
        allocate_(cupy.attr("cuda").attr("alloc")),
        current_stream_(cupy.attr("cuda").attr("get_current_stream")),
        get_device_(cupy.attr("cuda").attr("runtime").attr("getDevice")),
        set_device_(cupy.attr("cuda").attr("runtime").attr("setDevice")),
        device_type_(nb::bool_(cupy.attr("cuda").attr("runtime").attr("is_hip")) ? KILN_ROCM
                                                                                 : KILN_CUDA) {}

  absl::Status Borrow(nb::handle array, Arena& arena, KilnValue& value,
                      BorrowInfo& /*borrow*/) override {
    const nb::object dtype = array.attr("dtype");
    const std::optional<DType> type =
        DerivesFrom(dtype.type(), "numpy", "dtype") ? FromNumPyType(dtype) : std::nullopt;
    if (!type) return RefuseElementType(nb::str(dtype).c_str());
    const nb::tuple shape(array.attr("shape"));
    const nb::tuple strides(array.attr("strides"));
    std::array<int64_t, kMaxRank> extents = {};
    std::array<int64_t, kMaxRank> steps = {};
    for (size_t axis = 0; axis < std::min(shape.size(), extents.size()); ++axis) {
      extents[axis] = nb::cast<int64_t>(shape[axis]);
      steps[axis] = nb::cast<int64_t>(strides[axis]);
    }
    const nb::object memory = array.attr("data");
    value.owner = array.ptr();
    value.as.tensor = {.data = AddressIn(memory),
                       .device = {device_type_, nb::cast<int32_t>(memory.attr("device_id"))},
                       .ndim = static_cast<int32_t>(shape.size()),
                       .dtype = ToAbi(*type),
                       .shape = extents.data(),
                       .strides = steps.data()};
    return KeepLayout(value.as.tensor, /*in_bytes=*/true, arena);
  }

  void* Stream(KilnDevice device) override { return AddressIn(current_stream_(device.id)); }

  bool KeepsMemoryForGpuGraphs() const override { return false; }

  KilnStatus Allocate(KilnContext* context, KilnValue* value, int32_t /*purpose*/) override {
    const nb::gil_scoped_acquire gil;
    KilnTensor& tensor = value->as.tensor;
    const std::optional<int64_t> bytes = SpanBytes(tensor);
    if (!bytes) return ReportOutOfMemory(context, *value);
    const nb::handle dtype = ToNumPyType(FromAbi(tensor.dtype).value_or(DType::kUInt8));
    if (!dtype.is_valid()) {
      context->report(context, KILN_TYPE_ERROR,
                      "CuPy needs ml_dtypes for a bfloat16 or float8 result");
      return KILN_TYPE_ERROR;
    }
    try {
      const nb::object memory = AllocateOn(tensor.device.id, *bytes);
      nb::object strides = nb::none();
      if (tensor.strides != nullptr && *bytes > 0) {
        strides = TupleOf(tensor.strides, tensor.ndim, tensor.dtype.bits / 8);
      }
      nb::object array = ndarray_(TupleOf(tensor.shape, tensor.ndim, 1), dtype, memory, strides);
      tensor.data = AddressIn(memory);
      value->owner = array.release().ptr();
      return KILN_OK;
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_MemoryError)) return ReportOutOfMemory(context, *value);
      context->report(context, KILN_DEVICE_ERROR, error.what());
      return KILN_DEVICE_ERROR;
    }
  }

  void Free(KilnContext* /*context*/, KilnValue* value) override {
    const nb::gil_scoped_acquire gil;
    Py_XDECREF(static_cast<PyObject*>(value->owner));
  }

  nb::object Adopt(KilnValue& result, nb::handle /*like*/) override {
    return nb::steal(static_cast<PyObject*>(result.owner));
  }

 private:
  // CuPy allocates on the current device, for that device's current stream.
  nb::object AllocateOn(int32_t device, int64_t bytes) const {
    const nb::object current = get_device_();
    if (nb::cast<int32_t>(current) == device) return allocate_(bytes);
    set_device_(device);
    try {
      nb::object memory = allocate_(bytes);
      set_device_(current);
      return memory;
    } catch (const nb::python_error&) {
      set_device_(current);
      throw;
    }
  }

  nb::object ndarray_;
  nb::object allocate_;
  nb::object current_stream_;
  nb::object get_device_;
  nb::object set_device_;
  int32_t device_type_;
};

}  // namespace

Framework* MatchCuPy(nb::handle type) {
  if (!DerivesFrom(type, "cupy", "ndarray")) return nullptr;
  static CuPy* cupy = nullptr;
  if (cupy == nullptr) {
    auto made = std::make_unique<CuPy>(PythonHooks().cupy());
    if (cupy == nullptr) cupy = made.release();  // unless another thread was quicker
  }
  return cupy;
}

}  // namespace kiln::python
