// For C++ tests that reach the simulator as users reach the real libraries: through the settings.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>

namespace kiln::simulator {

// Sets an environment variable, or with null removes it, until the end of the scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* previous = std::getenv(name)) previous_ = previous;
    Set(value);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { Set(previous_ ? previous_->c_str() : nullptr); }

 private:
  void Set(const char* value) const {
    if (value == nullptr) {
      unsetenv(name_);
    } else {
      setenv(name_, value, /*replace=*/1);
    }
  }

  const char* name_;
  std::optional<std::string> previous_;
};

inline std::string LibraryPath() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() /
         "simulator/libkiln_simulator.so";
}

// Within its scope the simulator compiles device code. It stays the driver once it has been opened.
struct UseSimulator {
  ScopedVariable driver{"KILN_CUDA_LIBRARY", LibraryPath().c_str()};
  ScopedVariable products{"KILN_CUBLASLT_LIBRARY", LibraryPath().c_str()};
  ScopedVariable compiler{"KILN_NVRTC_LIBRARY", LibraryPath().c_str()};
};

}  // namespace kiln::simulator
