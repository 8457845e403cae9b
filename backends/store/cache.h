// The disk cache of images, and of what a front end keeps beside them.
// Whatever goes wrong with it is a miss, never an error.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "backends/link/image.h"
#include "backends/store/encoding.h"

namespace kiln {

// Its payload is the key, and then the contents.
inline constexpr FileFormat kEntryFormat = {"KILNHOLD", 1, "a cache entry"};

// Covers the inputs and the builds of Kiln, LLVM and the RTC library. There is none if the inputs
// need a library that cannot be found.
std::optional<std::string> CacheKeyOf(const LinkInputs& inputs);

// For an entry of a front end. It covers the description and the build of Kiln.
std::string CacheKeyOf(const std::string& description);

struct CacheUsage {
  int64_t entries = 0;
  int64_t bytes = 0;
};

// Any number of threads and processes may share a directory. None takes a lock.
struct DiskCache {
  static DiskCache FromSettings();

  std::optional<Image> Find(const std::string& key) const;
  // May evict the entries that were used longest ago.
  void Store(const std::string& key, const Image& image) const;

  // The same for the contents of any entry.
  std::optional<std::string> FindBytes(const std::string& key) const;
  void StoreBytes(const std::string& key, const std::string& contents) const;

  std::string PathOf(const std::string& key) const;
  CacheUsage Usage() const;
  // Removes the entries, and nothing else that the directory may hold.
  absl::Status Clear() const;

  bool enabled = false;
  std::string directory;  // empty if the user has no home
  int64_t max_bytes = 0;
};

}  // namespace kiln
