// The readers of Kiln's three formats, each with what must hold for any bytes at all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace kiln::fuzz {

struct FuzzTarget {
  std::string_view name;
  // Says whether the reader took the input, or else fails with the promise that was broken.
  absl::Status (*check)(std::string_view input, bool& accepted);
  // An input that the reader takes, made from a module's text; empty if that does not link.
  std::string (*seed)(std::string_view kir);
};

// "kir", "saved" and "cache".
std::span<const FuzzTarget> FuzzTargets();

// Changes .kir text by whole tokens and lines, so that much of it still verifies.
std::string MutateText(std::string_view text, uint32_t seed);

}  // namespace kiln::fuzz
