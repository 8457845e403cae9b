// Linked code, ready to call.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backends/support/signature.h"
#include "kiln/abi.h"

namespace kiln {

// `address` may be called from any number of threads while its Program lives.
struct EntryPoint {
  Signature signature;
  KilnFunction address = nullptr;
};

// A function of the host's, and what keeps it valid.
struct Registered {
  KilnFunction function = nullptr;
  std::shared_ptr<const void> owner;
  const Signature* signature = nullptr;  // if it is known, calls are checked against it
};
using Registry = std::map<std::string, Registered>;

struct ProgramStats {
  int64_t modules = 0;
  int64_t kernels = 0;  // distinct ones
  int64_t device_compiles = 0;
  bool cache_hit = false;
  std::vector<std::pair<std::string, double>> seconds;  // for each phase, in order
  std::string cache_key;  // of its entry in the disk cache, if it has one
};

// Totals of this process.
struct ProcessStats {
  int64_t links = 0;
  int64_t device_compiles = 0;
  int64_t kernels = 0;
  int64_t cache_hits = 0;
};

ProcessStats GetProcessStats();

// A shared handle to immutable code: the last copy frees the host code and the device module.
//
// Files are written whole or not at all; one that cannot be written is a kPermissionDenied.
class Program {
 public:
  struct State;
  explicit Program(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  // With its architecture: "cpu:znver3", "cuda:sm_90".
  const std::string& target() const;
  const ProgramStats& stats() const;

  // In the order of adding.
  std::span<const EntryPoint> functions() const;

  // Valid while the Program lives. An unknown name is a kNotFound.
  absl::StatusOr<const EntryPoint*> Find(std::string_view name) const;

  // Writes every stage of compilation into `directory`, which is made if need be.
  absl::Status Dump(const std::string& directory) const;

  // Writes one relocatable ELF file whose functions are named `<prefix>_<name>`, and a C header
  // beside it with the extension ".h". An empty prefix stands for the stem of the file's name.
  absl::Status ExportObject(const std::string& path, std::string_view prefix = {}) const;

  // Writes one file with the modules' text and the binaries.
  absl::Status Save(const std::string& path) const;

  // Compiles the text again if the binaries are from another build of Kiln, or do not fit this
  // machine. `registry` holds the functions of the host's that the program calls.
  static absl::StatusOr<Program> Load(const std::string& path, const Registry& registry = {});

 private:
  std::shared_ptr<const State> state_;
};

// The target and the signatures, for people.
std::string ToString(const Program& program);

}  // namespace kiln
