// Reads .kir text, which docs/kir.md describes.
#pragma once

#include <cstddef>
#include <string_view>

#include "absl/status/statusor.h"
#include "ir/module.h"

namespace kiln {

inline constexpr size_t kMaxTextBytes = size_t{256} << 20;
inline constexpr int kMaxTextNesting = 100;

// The verified module, with its accesses guarded. An error starts with "line L, column C: ".
absl::StatusOr<Module> ParseModule(std::string_view text);

}  // namespace kiln
