// NumPy's arrays, through its C API.
#include <array>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "ir/expr/status.h"
#include "ir/module/module.h"
#include "numpy/arrayobject.h"
#include "pybind/arrays/framework.h"
#include "pybind/arrays/views.h"
#include "pybind/support/errors.h"
#include "pybind/support/hooks.h"

namespace kiln::python {
namespace {

// The table has NumPy's own types before any others of the same kind and size.
std::optional<DType> BuiltInType(const PyArray_Descr& descriptor) {
  for (size_t i = 0; i < kElementTypeCount; ++i) {
    if (static_cast<char>(kDTypes[i].kind) == descriptor.kind &&
        kDTypes[i].bits == 8 * PyDataType_ELSIZE(&descriptor)) {
      return static_cast<DType>(i);
    }
  }
  return std::nullopt;
}

PyArrayObject* AsArray(nb::handle array) { return reinterpret_cast<PyArrayObject*>(array.ptr()); }
PyArray_Descr* AsDescriptor(nb::handle dtype) {
  return reinterpret_cast<PyArray_Descr*>(dtype.ptr());
}
nb::handle DTypeOf(nb::handle array) {
  return reinterpret_cast<PyObject*>(PyArray_DESCR(AsArray(array)));
}
bool IsByteSwapped(nb::handle dtype) { return !PyArray_ISNBO(AsDescriptor(dtype)->byteorder); }

absl::Status RefuseType(nb::handle dtype) {
  const std::string name = nb::str(dtype).c_str();
  if (IsByteSwapped(dtype)) {
    return TypeError("has the byte-swapped type ", name,
                     "; convert it with x.astype(x.dtype.newbyteorder('='))");
  }
  return RefuseElementType(name);
}

// Scratch needs no array object. Its owner is told from one by the lowest bit.
uintptr_t Bits(const KilnValue& value) { return reinterpret_cast<uintptr_t>(value.owner); }
void FlipScratchMark(KilnValue& value) {
  value.owner = reinterpret_cast<void*>(Bits(value) ^ 1);  // NOLINT(performance-no-int-to-ptr)
}

// Null, with an error pending, if there is no memory.
nb::object NewArray(const KilnTensor& tensor, nb::handle dtype, int64_t span_bytes) {
  const auto make = [&](int rank, const int64_t* shape, const int64_t* strides, void* data) {
    return nb::steal(PyArray_NewFromDescr(&PyArray_Type, AsDescriptor(dtype.inc_ref()), rank, shape,
                                          strides, data, data != nullptr ? NPY_ARRAY_WRITEABLE : 0,
                                          nullptr));
  };
  if (tensor.strides == nullptr || span_bytes == 0) {
    return make(tensor.ndim, tensor.shape, nullptr, nullptr);
  }
  const int64_t item_bytes = tensor.dtype.bits / 8;
  std::array<int64_t, kMaxRank> strides;
  int64_t bytes = item_bytes;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    strides[axis] = tensor.strides[axis] * item_bytes;
    bytes *= tensor.shape[axis];
  }
  if (bytes == span_bytes) return make(tensor.ndim, tensor.shape, strides.data(), nullptr);

  // NumPy allocates by the shape alone, so a layout with gaps is a view of a flat array.
  const int64_t count = span_bytes / item_bytes;
  nb::object flat = make(1, &count, nullptr, nullptr);
  if (!flat.is_valid()) return {};
  nb::object view = make(tensor.ndim, tensor.shape, strides.data(), PyArray_DATA(AsArray(flat)));
  if (!view.is_valid() || PyArray_SetBaseObject(AsArray(view), flat.release().ptr()) != 0)
    return {};
  return view;
}

// An owner is the array object.
class NumPy : public Framework {
 public:
  absl::Status Borrow(nb::handle array, Arena& arena, KilnValue& value,
                      BorrowInfo& borrow) override {
    if (!PyArray_CheckExact(array.ptr())) {
      if (DerivesFrom(array.type(), "numpy.ma", "MaskedArray")) {
        return TypeError("is a masked array, and Kiln would ignore its mask; pass x.filled(value)");
      }
      if (DerivesFrom(array.type(), "numpy", "matrix")) {
        return TypeError("is a np.matrix, whose operators Kiln does not follow; pass x.A");
      }
      if (PyArray_IsScalar(array.ptr(), Generic) != 0) {
        borrow.keep = nb::steal(PyArray_FromScalar(array.ptr(), nullptr));
        if (!borrow.keep.is_valid()) throw nb::python_error();
        borrow.read_only = "is a scalar";
        array = borrow.keep;
      }
    }
    PyArrayObject* const object = AsArray(array);
    const nb::handle dtype = DTypeOf(array);
    const std::optional<DType> type = FromNumPyType(dtype);
    if (!type) return RefuseType(dtype);
    if (!PyArray_ISWRITEABLE(object)) borrow.read_only = "is read-only";
    value.owner = array.ptr();
    value.as.tensor = {.data = PyArray_DATA(object),
                       .device = {KILN_CPU, 0},
                       .ndim = PyArray_NDIM(object),
                       .dtype = ToAbi(*type),
                       .shape = PyArray_SHAPE(object),
                       .strides = PyArray_STRIDES(object)};
    return KeepLayout(value.as.tensor, /*in_bytes=*/true, arena);
  }

  KilnStatus Allocate(KilnContext* context, KilnValue* value, int32_t purpose) override {
    if (purpose == KILN_FOR_SCRATCH) {
      const KilnStatus status = Framework::Allocate(context, value, purpose);
      if (status == KILN_OK) FlipScratchMark(*value);
      return status;
    }
    KilnTensor& tensor = value->as.tensor;
    const DType type = FromAbi(tensor.dtype).value_or(DType::kUInt8);
    const nb::handle dtype = ToNumPyType(type);
    if (!dtype.is_valid()) {
      const std::string message = "NumPy has no " + std::string(Name(type)) +
                                  " for a result; install ml_dtypes, cast the result to "
                                  "float32, or pass arguments made by kiln.asarray";
      context->report(context, KILN_TYPE_ERROR, message.c_str());
      return KILN_TYPE_ERROR;
    }
    const std::optional<int64_t> bytes = SpanBytes(tensor);
    nb::object array = bytes ? NewArray(tensor, dtype, *bytes) : nb::object();
    if (!array.is_valid()) {
      PyErr_Clear();
      return ReportOutOfMemory(context, *value);
    }
    tensor.data = PyArray_DATA(AsArray(array));
    value->owner = array.release().ptr();
    return KILN_OK;
  }

  void Free(KilnContext* context, KilnValue* value) override {
    if ((Bits(*value) & 1) == 0) {
      Py_XDECREF(static_cast<PyObject*>(value->owner));
      return;
    }
    FlipScratchMark(*value);
    Framework::Free(context, value);
  }

  nb::object Adopt(KilnValue& result, nb::handle /*like*/) override {
    return nb::steal(static_cast<PyObject*>(result.owner));
  }
};

NumPy numpy;

}  // namespace

Framework& NumPyFramework() {
  if (PyArray_ImportNumPyAPI() != 0) throw nb::python_error();
  return numpy;
}

Framework* MatchNumPy(nb::handle type) {
  const bool matches =
      DerivesFrom(type, "numpy", "ndarray") || DerivesFrom(type, "numpy", "generic");
  return matches ? &NumPyFramework() : nullptr;
}

nb::object NumPyView(nb::handle base, const Strided& view) {
  const int flags = view.read_only ? 0 : PyArray_FLAGS(AsArray(base)) & NPY_ARRAY_WRITEABLE;
  std::array<int64_t, kMaxRank> strides = {};
  for (size_t k = 0; k < view.strides.size(); ++k) strides[k] = view.strides[k] * view.item_bytes;
  nb::object array = nb::steal(PyArray_NewFromDescr(
      Py_TYPE(base.ptr()), AsDescriptor(DTypeOf(base).inc_ref()),
      static_cast<int>(view.shape.size()), view.shape.data(), strides.data(),
      PyArray_BYTES(AsArray(base)) + (view.offset * view.item_bytes), flags, base.ptr()));
  if (!array.is_valid() || PyArray_SetBaseObject(AsArray(array), base.inc_ref().ptr()) != 0) {
    throw nb::python_error();
  }
  return array;
}

bool IsNumPy(const Framework* framework) { return framework == &numpy; }

bool IsNumPyScalar(nb::handle object, const Framework* framework) {
  return framework == &numpy && !PyArray_CheckExact(object.ptr()) &&
         PyArray_IsScalar(object.ptr(), Generic) != 0;
}

std::optional<DType> NumPyScalarType(nb::handle scalar) {
  const nb::object dtype =
      nb::steal(reinterpret_cast<PyObject*>(PyArray_DescrFromScalar(scalar.ptr())));
  if (!dtype.is_valid()) throw nb::python_error();
  return FromNumPyType(dtype);
}

std::optional<DType> FromNumPyType(nb::handle dtype) {
  if (IsByteSwapped(dtype)) return std::nullopt;
  const PyArray_Descr& descriptor = *AsDescriptor(dtype);
  if (descriptor.type_num < NPY_USERDEF) return BuiltInType(descriptor);
  // Those of ml_dtypes have no fixed numbers.
  const std::string_view name = descriptor.typeobj->tp_name;
  const std::optional<DType> type = DTypeNamed(name.substr(name.rfind('.') + 1));
  return type && IsShortFloat(*type) ? type : std::nullopt;
}

nb::handle ToNumPyType(DType type) {
  static std::array<PyObject*, kElementTypeCount> known = {};
  PyObject*& dtype = known[static_cast<size_t>(type)];
  if (dtype != nullptr) return dtype;
  try {
    const nb::str name(Name(type).data(), Name(type).size());
    dtype = PythonHooks().numpy_dtype(name).release().ptr();
  } catch (const nb::python_error&) {
    return {};
  }
  return dtype;
}

}  // namespace kiln::python
