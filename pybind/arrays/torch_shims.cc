#include "pybind/arrays/torch_shims.h"

#include <dlfcn.h>

#include <atomic>
#include <memory>

#include "absl/strings/str_cat.h"
#include "codegen/support/abi_types.h"
#include "pybind/support/errors.h"
#include "pybind/support/hooks.h"

namespace kiln::python {
namespace {

// Making them runs Python, so the lock of a static initialiser could deadlock with the GIL.
std::atomic<const TorchShims*> loaded_shims = nullptr;

[[noreturn]] void RaiseMissing(const std::string& name) {
  Raise(absl::UnavailableError(
      absl::StrCat("Kiln needs PyTorch 2.11 or later, and this one lacks ", name)));
}

bool PayloadIsInPlace(nb::handle torch) {
  const nb::object probe = torch.attr("Tensor")();
  return *static_cast<uintptr_t*>(PayloadOf(probe)) ==
         nb::cast<uintptr_t>(PythonHooks().torch_compat.attr("tensor_address")(probe));
}

void FindFunctions(TorchShims& shims, nb::handle torch) {
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(shims.Find(name));
  };
  const auto need = [&](auto& function, const char* name) {
    find(function, name);
    if (function == nullptr) RaiseMissing(name);
  };
  need(shims.grad_enabled, "aoti_torch_grad_mode_is_enabled");
  need(shims.share, "aoti_torch_new_tensor_handle");
  need(shims.new_undefined, "aoti_torch_new_uninitialized_tensor");
  need(shims.release, "aoti_torch_delete_tensor_object");
  need(shims.reinterpret, "aoti_torch__reinterpret_tensor");
  need(shims.empty_strided, "aoti_torch_empty_strided");
  need(shims.is_defined, "aoti_torch_is_defined");
  need(shims.data_of, "aoti_torch_get_data_ptr");
  need(shims.rank_of, "aoti_torch_get_dim");
  need(shims.shape_of, "aoti_torch_get_sizes");
  need(shims.strides_of, "aoti_torch_get_strides");
  need(shims.dtype_of, "aoti_torch_get_dtype");
  need(shims.device_type_of, "aoti_torch_get_device_type");
  need(shims.device_index_of, "aoti_torch_get_device_index");
  need(shims.dispatch, "torch_call_dispatcher");
  need(shims.new_list, "torch_new_list_reserve_size");
  need(shims.append, "torch_list_push_back");
  need(shims.size_of_list, "torch_list_size");
  need(shims.item_of_list, "torch_list_get_item");
  need(shims.delete_list, "torch_delete_list");
  need(shims.new_text, "torch_new_string_handle");
  find(shims.new_boxed, "torch_new_stable_ivalue");
  find(shims.print_failures, "torch_exception_set_exception_printing");
  find(shims.current_stream, "aoti_torch_get_current_cuda_stream");
  find(shims.parallel_for, "torch_parallel_for");
  find(shims.thread_count, "torch_get_num_threads");
  find(shims.begin_range, "aoti_record_function_start");
  find(shims.end_range, "aoti_record_function_end");
  if (shims.begin_range != nullptr && shims.end_range != nullptr) {
    find(shims.is_profiling, "_ZN5torch8profiler4impl15profilerEnabledEv");
  }
  // The names say what the parameters are, so a release that changes those no longer has them.
  find(shims.empty_on_cpu,
       "_ZN2at6detail17empty_strided_cpuEN3c108ArrayRefIlEES3_NS1_10ScalarTypeEb");
  find(shims.empty_on_gpu,
       "_ZN2at6detail18empty_strided_cudaEN3c108ArrayRefIlEES3_NS1_10ScalarTypeESt8optionalINS1_"
       "6DeviceEE");
  if (!PayloadIsInPlace(torch)) need(shims.from_object, "torch_tensor_from_pyobject");
  find(shims.to_object, "torch_tensor_to_pyobject");
  if (shims.to_object == nullptr) need(shims.wrap, "_Z16THPVariable_WrapRKN2at10TensorBaseE");

  uint64_t (*version)() = nullptr;
  need(version, "aoti_torch_abi_version");
  shims.version = version();
}

void FindCodes(TorchShims& shims) {
  const auto code = [&](const std::string& name) {
    const std::optional<int32_t> found = shims.CodeOf(name);
    if (!found) RaiseMissing(name);
    return *found;
  };
  shims.cpu = code("device_type_cpu");
  shims.cuda = code("device_type_cuda");
  for (size_t number = 0; number < kElementTypeCount; ++number) {
    const auto type = static_cast<DType>(number);
    shims.dtype_codes[number] = code("dtype_" + std::string(Name(type)));
    const size_t place = shims.dtype_codes[number];
    if (place >= shims.dtypes.size()) shims.dtypes.resize(place + 1);
    shims.dtypes[place] = ToAbi(type);
  }
}

std::unique_ptr<TorchShims> Load() {
  const nb::object torch = PythonHooks().torch();
  auto shims = std::make_unique<TorchShims>();
  // Looking in the extension also looks in the libraries that it loaded.
  const nb::bytes path(PythonHooks().torch_compat.attr("library_path")());
  shims->library = dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD);
  FindFunctions(*shims, torch);
  FindCodes(*shims);
  shims->gpu_type = nb::object(torch.attr("version").attr("hip")).is_none() ? KILN_CUDA : KILN_ROCM;
  return shims;
}

}  // namespace

const TorchShims& TorchShims::Get() {
  if (loaded_shims == nullptr) {
    std::unique_ptr<TorchShims> made = Load();
    if (loaded_shims == nullptr) loaded_shims = made.release();
  }
  return *loaded_shims;
}

const TorchShims* TorchShims::IfLoaded() { return loaded_shims; }

void* TorchShims::Find(const std::string& name) const {
  return library != nullptr ? dlsym(library, name.c_str()) : nullptr;
}

std::optional<int32_t> TorchShims::CodeOf(const std::string& name) const {
  for (const char* prefix : {"aoti_torch_", "torch_"}) {
    if (void* function = Find(prefix + name)) return reinterpret_cast<int32_t (*)()>(function)();
  }
  return std::nullopt;
}

}  // namespace kiln::python
