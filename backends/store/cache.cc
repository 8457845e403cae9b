#include "backends/store/cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "backends/store/encoding.h"
#include "backends/support/build_info.h"
#include "backends/support/files.h"
#include "backends/support/log.h"
#include "ir/expr/status.h"
#include "ir/text/print.h"
#include "runtime/gpu/ranges.h"
#include "runtime/support/settings.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;
using runtime::ReadSetting;
using runtime::Setting;

constexpr const char* kExtension = ".kiln-entry";
constexpr size_t kKeyDigits = 64;
constexpr int64_t kDefaultMaxBytes = int64_t{1} << 30;

// An eviction frees this share of the cap, and a process measures the directory again once it has
// written that much. Trades the time of scans against how closely the cap is kept.
constexpr int64_t kSlackDivisor = 8;
// After this long, a file that is still being written was left by a process that died.
constexpr std::chrono::minutes kAbandonedAfter(10);

std::string DefaultDirectory() {
  for (const auto& [variable, below] :
       {std::pair("XDG_CACHE_HOME", "/kiln"), std::pair("HOME", "/.cache/kiln")}) {
    const char* root = secure_getenv(variable);
    if (root != nullptr && root[0] == '/') return std::string(root) + below;
  }
  return "";
}

std::chrono::nanoseconds ModifiedAt(const struct stat& file) {
  return std::chrono::seconds(file.st_mtim.tv_sec) + std::chrono::nanoseconds(file.st_mtim.tv_nsec);
}

// The kernel's own stamps are too coarse to order two uses.
void MarkUsed(const std::string& path) {
  timespec now = {};
  clock_gettime(CLOCK_REALTIME, &now);
  const std::array times = {now, now};
  utimensat(AT_FDCWD, path.c_str(), times.data(), 0);
}

struct CacheFile {
  std::string path;
  int64_t bytes;
  std::chrono::nanoseconds used;
  bool pending;
};

// The folder may be one that the user keeps other files in, and even copies of entries.
bool IsEntryName(const fs::path& path) {
  const std::string key = path.stem();
  return path.extension() == kExtension && key.size() == kKeyDigits &&
         std::ranges::all_of(key, absl::ascii_isxdigit);
}

// Whether it is as much of an entry as has been written so far.
bool IsPendingEntry(const fs::path& path) {
  if (!path.filename().native().starts_with(kPendingPrefix)) return false;
  std::string start(kEntryFormat.magic.size(), '\0');
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW);
  if (file < 0) return false;
  const ssize_t count = read(file, start.data(), start.size());
  close(file);
  return count >= 0 && kEntryFormat.magic.starts_with(start.substr(0, count));
}

std::vector<CacheFile> FilesIn(const std::string& directory, std::error_code& error) {
  std::vector<CacheFile> files;
  for (fs::directory_iterator item(directory, error); !error && item != fs::directory_iterator();
       item.increment(error)) {
    const fs::path& path = item->path();
    const bool pending = IsPendingEntry(path);
    struct stat file = {};
    if ((pending || IsEntryName(path)) && lstat(path.c_str(), &file) == 0 &&
        S_ISREG(file.st_mode)) {
      files.push_back({path, file.st_size, ModifiedAt(file), pending});
    }
  }
  return files;
}

// Brings the directory within its cap, and returns the bytes that are left.
int64_t Trim(const DiskCache& cache, const std::string& newest) {
  std::error_code ignored;
  std::vector<CacheFile> files = FilesIn(cache.directory, ignored);
  std::ranges::sort(files, {}, &CacheFile::used);
  int64_t bytes = 0;
  for (const CacheFile& file : files) bytes += file.pending ? 0 : file.bytes;
  const int64_t goal =
      bytes > cache.max_bytes ? cache.max_bytes - (cache.max_bytes / kSlackDivisor) : bytes;
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  for (const CacheFile& file : files) {
    if (file.pending) {
      if (now - file.used > kAbandonedAfter) unlink(file.path.c_str());
    } else if (bytes > goal && file.path != newest) {
      unlink(file.path.c_str());
      bytes -= file.bytes;
    }
  }
  return bytes;
}

// Keeps count of this process's writes, so that few of them need to scan the directory.
void TrimIfDue(const DiskCache& cache, const std::string& newest, int64_t written) {
  struct Estimate {
    std::mutex mutex;
    std::string directory;
    int64_t measured = 0;
    int64_t written = 0;
  };
  static auto* const estimate = new Estimate;
  // Whoever holds it is about to measure this write too, or to leave it for the next.
  const std::unique_lock lock(estimate->mutex, std::try_to_lock);
  if (!lock.owns_lock()) return;
  estimate->written += written;
  if (estimate->directory == cache.directory &&
      estimate->written < cache.max_bytes / kSlackDivisor &&
      estimate->measured + estimate->written <= cache.max_bytes) {
    return;
  }
  estimate->directory = cache.directory;
  estimate->measured = Trim(cache, newest);
  estimate->written = 0;
}

absl::StatusOr<std::string> ReadEntry(const std::string& path, const std::string& key) {
  KILN_ASSIGN_OR_RETURN(const std::string file,
                        ReadFile(path, kMaxFileBytes, FileKind::kCacheEntry, kEntryFormat.magic));
  KILN_ASSIGN_OR_RETURN(const std::string_view payload, Unseal(kEntryFormat, file));
  const std::string start = Encode(key);
  if (!payload.starts_with(start)) return ValueError("it is the entry of another program");
  return std::string(payload.substr(start.size()));
}

}  // namespace

std::optional<std::string> CacheKeyOf(const LinkInputs& inputs) {
  std::string rtc_build;
  if (!std::ranges::all_of(inputs.modules, &LinkInputs::Source::on_cpu)) {
    // The file says more than the version does: patch releases share one, as do all of hipRTC's.
    const absl::StatusOr<Rtc> rtc =
        Rtc::Open(inputs.targets.main.kind, inputs.targets.main.generation);
    struct stat file = {};
    if (!rtc.ok() || stat(rtc->library_path().c_str(), &file) != 0) return std::nullopt;
    rtc_build = Encode(rtc->library_path(), file.st_size, ModifiedAt(file).count());
  }
  return absl::BytesToHexString(
      DigestOf(Encode(std::string(kBuildId), rtc_build, inputs.targets, inputs.modules)));
}

std::string CacheKeyOf(const std::string& description) {
  return absl::BytesToHexString(DigestOf(Encode(description, std::string(kBuildId))));
}

DiskCache DiskCache::FromSettings() {
  DiskCache cache = {
      .directory = ReadSetting(Setting::kCacheDirectory),
      .max_bytes = runtime::ReadBytesSetting(Setting::kCacheSize).value_or(kDefaultMaxBytes)};
  if (cache.directory.empty()) cache.directory = DefaultDirectory();
  cache.enabled = !cache.directory.empty() && runtime::ReadSwitch(Setting::kCache).value_or(true);
  return cache;
}

std::optional<Image> DiskCache::Find(const std::string& key) const {
  const std::optional<std::string> contents = FindBytes(key);
  if (!contents) return std::nullopt;
  if (Image image; Decode(*contents, image)) return image;
  LogNote("cache miss: it is the entry of another program");
  return std::nullopt;
}

void DiskCache::Store(const std::string& key, const Image& image) const {
  StoreBytes(key, Encode(image));
}

std::optional<std::string> DiskCache::FindBytes(const std::string& key) const {
  const runtime::Range range("kiln: cache");
  const std::string path = PathOf(key);
  absl::StatusOr<std::string> contents = ReadEntry(path, key);
  if (!contents.ok()) {
    LogNote(absl::StrCat("cache miss: ", contents.status().message()));
    return std::nullopt;
  }
  MarkUsed(path);
  return *std::move(contents);
}

void DiskCache::StoreBytes(const std::string& key, const std::string& contents) const {
  const runtime::Range range("kiln: cache");
  const std::string entry = Seal(kEntryFormat, Encode(key) + contents);
  if (std::cmp_greater(entry.size(), max_bytes) || entry.size() > kMaxFileBytes) return;
  const std::string path = PathOf(key);
  absl::Status status = MakeDirectory(directory, FileKind::kCacheEntry);
  if (status.ok()) status = WriteFile(path, entry, FileKind::kCacheEntry);
  if (!status.ok()) {
    LogNote(absl::StrCat("not cached: ", status.message()));
    return;
  }
  MarkUsed(path);
  TrimIfDue(*this, path, std::ssize(entry));
}

std::string DiskCache::PathOf(const std::string& key) const {
  return absl::StrCat(directory, "/", key, kExtension);
}

CacheUsage DiskCache::Usage() const {
  CacheUsage usage;
  std::error_code ignored;
  for (const CacheFile& file : FilesIn(directory, ignored)) {
    usage.entries += file.pending ? 0 : 1;
    usage.bytes += file.bytes;
  }
  return usage;
}

absl::Status DiskCache::Clear() const {
  std::error_code error;
  for (const CacheFile& file : FilesIn(directory, error)) {
    if (unlink(file.path.c_str()) != 0 && errno != ENOENT) {
      error.assign(errno, std::generic_category());
    }
  }
  if (!error || error == std::errc::no_such_file_or_directory) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat("cannot clear the cache in ", Quoted(directory), ": ", error.message()));
}

}  // namespace kiln
