# What KILN_PRECOMPILE does. Most files take longer to read the libraries' headers than to compile,
# but a precompiled header hides a missing #include, and ccache cannot share what is built with one.

# Those that many files include. Each costs every target that precompiles it the time to parse it.
set(KILN_STANDARD_HEADERS
  <algorithm> <array> <atomic> <chrono> <cmath> <filesystem> <functional> <map> <memory> <mutex>
  <numeric> <optional> <span> <string> <thread> <variant> <vector>)
set(KILN_ABSEIL_HEADERS
  <absl/container/flat_hash_map.h> <absl/container/flat_hash_set.h> <absl/functional/function_ref.h>
  <absl/status/statusor.h> <absl/strings/str_cat.h> <absl/strings/str_join.h>)

# Precompiles the standard headers for `target`, and any others given.
function(kiln_precompile target)
  if(KILN_PRECOMPILE)
    target_precompile_headers(${target} PRIVATE ${KILN_STANDARD_HEADERS} ${ARGN})
  endif()
endfunction()

# `target` must have the flags of `owner`, but for more definitions and include folders.
function(kiln_share_precompiled target owner)
  if(KILN_PRECOMPILE)
    target_precompile_headers(${target} REUSE_FROM ${owner})
  endif()
endfunction()
