// Gathers modules and links them into one Program.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backends/program.h"
#include "ir/module/module.h"
#include "kiln/abi.h"

namespace kiln {

// A call that fails, or is interrupted, changes nothing. Any thread may call; calls on one Compiler
// take turns, while different Compilers work at the same time.
class Compiler {
 public:
  // "cpu", "cpu:x86-64-v3", "cpu:znver3", "cuda", "cuda:sm_90", "hip", "hip:gfx942".
  static absl::StatusOr<Compiler> Create(std::string_view target);

  Compiler(Compiler&&) noexcept;
  Compiler& operator=(Compiler&&) noexcept;
  ~Compiler();

  // With its architecture: "cpu:znver3", "cuda:sm_90".
  const std::string& target() const;

  // Verifies the module and splits it into host and device parts; with the disk cache on, the split
  // waits for a miss. It keeps no reference to the module.
  // `target`, if not empty, is the Compiler's own or, in a GPU program, a CPU.
  absl::Status Add(const Module& module, std::string_view target = {});

  // Lets modules call the function as `name`. The Program keeps its owner for as long as it lives.
  absl::Status Register(std::string_view name, Registered registered);
  absl::Status Register(std::string_view name, KilnFunction function) {
    return Register(name, Registered{.function = function});
  }

  // Compiles all device code at once and links it with the host code. After a success the Compiler
  // is spent.
  absl::StatusOr<Program> Link();

 private:
  struct State;
  explicit Compiler(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace kiln
