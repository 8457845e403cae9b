#include "runtime/gpu/vendor.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <string>
#include <utility>

namespace kiln::runtime {
namespace {

template <bool kHip>
const char* Bind(const Library& library, GpuApi* api) {
  const char* missing = nullptr;
  LibraryCall<> take_last_error;
  if (kHip) take_last_error.Bind(library, "hipGetLastError");
  const auto bind = [&](auto& call, const char* symbol) {
    if (*symbol != '\0' && !call.Bind(library, symbol) && missing == nullptr) missing = symbol;
    call.take_last_error = take_last_error.function;
  };
#define KILN_BIND_CALL(member, cuda, hip, ...) bind(api->member, kHip ? (hip) : (cuda));
  KILN_GPU_CALLS(KILN_BIND_CALL)
#undef KILN_BIND_CALL
  return missing;
}

int IdentifyCuda(const GpuApi& api, int device, GpuProperties* properties) {
  constexpr int kMajorAttribute = 75;
  constexpr int kMinorAttribute = 76;
  int major = 0;
  int minor = 0;
  if (const int code = api.device_attribute(&major, kMajorAttribute, device)) return code;
  if (const int code = api.device_attribute(&minor, kMinorAttribute, device)) return code;
  int version = 0;
  if (const int code = api.driver_version(&version)) return code;
  properties->driver_release = CudaReleaseOf(version);
  properties->generation = major * 10 + minor;
  properties->launches_dependents = major >= 9 && version >= 12030;
  properties->arch = "sm_" + std::to_string(properties->generation);
  return 0;
}

const GpuVendor& Cuda() {
  static const auto* const vendor = new GpuVendor{
      .name = "cuda",
      // The driver comes with the kernel module: what pip, conda and toolkits have is a stub.
      .library = {.title = "the CUDA driver",
                  .setting = Setting::kCudaLibrary,
                  .names = {"libcuda.so.1"},
                  .usual_folders = {"/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib/wsl/lib",
                                    "/usr/local/nvidia/lib64"},
                  .advice = "Running on a GPU needs NVIDIA's driver; a target such as "
                            "\"cuda:sm_90\" compiles without it."},
      .bind = Bind<false>,
      .identify = IdentifyCuda,
      .has_contexts = true,
      .events_spoil_captures = false,
      .attributes = {.warp_lanes = 10,
                     .processors = 16,
                     .max_threads = 1,
                     .shared_bytes = 8,
                     .l2_bytes = 38,
                     .has_memory_pools = 115},
      .codes = {.out_of_memory = 2, .no_device = 100, .wrong_binary = 209},
      .max_threads_along_x = INT64_MAX,
      .max_argument_bytes = 4096};
  return *vendor;
}

int IdentifyHip(const GpuApi& api, int device, GpuProperties* properties) {
  // hipDeviceProp_t, whose gcnArchName is such as "gfx942:sramecc+:xnack-".
  constexpr size_t kPropertiesBytes = 1472;
  constexpr size_t kArchNameOffset = 1160;
  alignas(8) std::array<char, kPropertiesBytes + 1> bytes = {};
  if (const int code = api.device_properties(bytes.data(), device)) return code;
  const char* name = bytes.data() + kArchNameOffset;
  properties->arch.assign(name, std::strcspn(name, ":"));
  return 0;
}

const GpuVendor& Hip() {
  static const auto* const vendor =
      new GpuVendor{.name = "hip",
                    .library = RocmLibrary("the HIP runtime", Setting::kHipLibrary,
                                           {"libamdhip64.so.7", "libamdhip64.so.6"}),
                    .bind = Bind<true>,
                    .identify = IdentifyHip,
                    .explain_absence = [] { return DescribeAmdDeviceNodes("/dev"); },
                    .has_contexts = false,
                    .events_spoil_captures = true,
                    .attributes = {.warp_lanes = 87,
                                   .processors = 63,
                                   .max_threads = 56,
                                   .shared_bytes = 74,
                                   .l2_bytes = 19,
                                   .has_memory_pools = 88},
                    .codes = {.out_of_memory = 2, .no_device = 100, .wrong_binary = 209},
                    .max_threads_along_x = UINT32_MAX,
                    .max_argument_bytes = 4096};
  return *vendor;
}

bool MayUse(const std::string& node) {
  return faccessat(AT_FDCWD, node.c_str(), R_OK | W_OK, AT_EACCESS) == 0;
}

}  // namespace

std::string DescribeAmdDeviceNodes(const std::string& dev) {
  namespace fs = std::filesystem;
  const std::string kfd = dev + "/kfd";
  const std::string render = dev + "/dri/render*";
  const std::string join_group = "; join the group that owns it, usually render or video";
  const std::string not_given =
      "; the amdgpu kernel driver is not loaded, or this container was not given the node";
  std::error_code error;
  if (!fs::exists(kfd, error)) return "there is no " + kfd + not_given;
  if (!MayUse(kfd)) return "no permission to read and write " + kfd + join_group;
  bool any = false;
  for (fs::directory_iterator node(dev + "/dri", error); !error && node != fs::directory_iterator();
       node.increment(error)) {
    if (!node->path().filename().native().starts_with("render")) continue;
    if (MayUse(node->path())) {
      return kfd + " and " + render +
             " can be used; check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES, and that this "
             "ROCm supports the GPU";
    }
    any = true;
  }
  return any ? "no permission to read and write " + render + join_group
             : "there is no " + render + not_given;
}

std::vector<std::string> CudaLibraryNames(const std::string& name, std::optional<int> newest) {
  if (newest.value_or(13) < 13) return {name + ".12"};
  return {name + ".13", name + ".12"};
}

LibrarySpec InCudaToolkit(LibrarySpec spec) {
  spec.root_variables = {"CUDA_PATH", "CUDA_HOME"};
  spec.usual_folders = {"/usr/local/cuda/lib64", "/opt/cuda/lib64"};
  return spec;
}

LibrarySpec RocmLibrary(const char* title, Setting setting, std::vector<std::string> names) {
  // PyTorch's ROCm wheels name their copies without a version.
  names.push_back(names.back().substr(0, names.back().rfind('.')));
  return {
      .title = title,
      .setting = setting,
      .names = std::move(names),
      .package_folders = {"torch/lib", "_rocm_sdk_core/lib"},
      .root_variables = {"ROCM_PATH", "HIP_PATH"},
      .usual_folders = {"/opt/rocm/lib"},
      .advice = "It is part of ROCm 6 or later: install that, or set ROCM_PATH to where it is."};
}

const GpuVendor* FindVendor(int32_t device_type) {
  if (device_type == KILN_ROCM) return &Hip();
  return device_type == KILN_CUDA ? &Cuda() : nullptr;
}

}  // namespace kiln::runtime
