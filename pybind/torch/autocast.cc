// Autocast's cache of the casts of weights, which Python cannot reach.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <exception>
#include <optional>
#include <string_view>

#include "pybind/arrays/torch_shims.h"
#include "pybind/builder/builder.h"
#include "pybind/torch/bindings.h"
#include "pybind/torch/values.h"

namespace kiln::python {
namespace {

// What an operation under autocast would get in place of each tensor. Nothing if a cast fails or
// this PyTorch lacks the function: the caller then runs the operations themselves.
std::optional<nb::list> CachedCasts(const nb::list& tensors, std::string_view type_name,
                                    bool on_cpu) {
  const TorchValues& torch = TorchValues::Get();
  const TorchShims& shims = torch.shims();
  static const auto cached_cast =
      reinterpret_cast<aten::TensorBase (*)(int8_t dtype, TensorHandle tensor, int8_t device)>(
          shims.Find("_ZN2at8autocast11cached_castEN3c1010ScalarTypeERKNS_6TensorENS1_"
                     "10DeviceTypeE"));
  if (cached_cast == nullptr) return std::nullopt;
  const DType type = ElementTypeNamed(type_name);
  const auto dtype = static_cast<int8_t>(shims.dtype_codes[static_cast<size_t>(type)]);
  const auto device = static_cast<int8_t>(on_cpu ? shims.cpu : shims.cuda);
  nb::list casts;
  for (const nb::handle tensor : tensors) {
    const OwnedTensor source(torch.NewHandle(tensor));
    KilnValue cast = {.kind = KILN_VALUE_TENSOR};
    try {
      cast.owner = new aten::TensorBase(cached_cast(dtype, source.get(), device));
    } catch (const std::exception&) {
      PyErr_Clear();  // of a dispatch mode
      return std::nullopt;
    }
    casts.append(torch.framework().Adopt(cast, {}));
  }
  return casts;
}

}  // namespace

void BindTorchAutocast(nb::module_& module) { module.def("cached_casts", &CachedCasts); }

}  // namespace kiln::python
