#include "runtime/settings.h"

#include <strings.h>

#include <charconv>
#include <cstdlib>

namespace kiln::runtime {

const char* SettingName(Setting setting) {
  switch (setting) {
    case Setting::kThreads:
      return "KILN_NUM_THREADS";
    case Setting::kLog:
      return "KILN_LOG";
    case Setting::kNvrtcLibrary:
      return "KILN_NVRTC_LIBRARY";
    case Setting::kCudaLibrary:
      return "KILN_CUDA_LIBRARY";
    case Setting::kHiprtcLibrary:
      return "KILN_HIPRTC_LIBRARY";
    case Setting::kHipLibrary:
      return "KILN_HIP_LIBRARY";
    case Setting::kNcclLibrary:
      return "KILN_NCCL_LIBRARY";
    case Setting::kRcclLibrary:
      return "KILN_RCCL_LIBRARY";
    case Setting::kCublasLtLibrary:
      return "KILN_CUBLASLT_LIBRARY";
    case Setting::kBlasLibrary:
      return "KILN_BLAS_LIBRARY";
    case Setting::kNvtxLibrary:
      return "KILN_NVTX_LIBRARY";
    case Setting::kRoctxLibrary:
      return "KILN_ROCTX_LIBRARY";
    case Setting::kRanges:
      return "KILN_RANGES";
    case Setting::kCache:
      return "KILN_CACHE";
    case Setting::kCacheDirectory:
      return "KILN_CACHE_DIR";
    case Setting::kCacheSize:
      return "KILN_CACHE_SIZE";
    case Setting::kPerf:
      return "KILN_PERF";
    case Setting::kGdb:
      return "KILN_GDB";
  }
  return "";
}

std::string ReadSetting(Setting setting) {
  // Settings name libraries to load, so a set-user-ID host must ignore them.
  const char* value = secure_getenv(SettingName(setting));
  return value == nullptr ? "" : value;
}

std::optional<int> ReadCountSetting(Setting setting) {
  const std::string text = ReadSetting(setting);
  const char* end = text.data() + text.size();
  int count = 0;
  const auto [stop, error] = std::from_chars(text.data(), end, count);
  if (error != std::errc() || stop != end || count < 0) return std::nullopt;
  return count;
}

std::optional<bool> ReadSwitch(Setting setting) {
  const std::string text = ReadSetting(setting);
  for (const char* word : {"1", "true", "on", "yes"}) {
    if (strcasecmp(text.c_str(), word) == 0) return true;
  }
  for (const char* word : {"0", "false", "off", "no"}) {
    if (strcasecmp(text.c_str(), word) == 0) return false;
  }
  return std::nullopt;
}

}  // namespace kiln::runtime
