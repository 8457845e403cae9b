// A stack of its own for a function, and switches to and from it that make no system call.
#pragma once

#include <cstddef>

namespace kiln::simulator {

// Not thread-safe.
class Fiber {
 public:
  // One that will run `entry`, which must never return, on a stack with guard pages below it.
  static Fiber* Make(void (*entry)());

  // Runs it until it suspends itself.
  void Resume();
  void Suspend();

  // Keeps the stack for another Make. Nothing on it is destroyed.
  void Discard();

 private:
  Fiber();
  static void Main();
  void Arrive();

  char* bottom_;
  char* top_;
  void (*entry_)() = nullptr;
  void* suspended_at_ = nullptr;
  void* resumer_ = nullptr;

  // AddressSanitizer must be told of each switch.
  [[maybe_unused]] void* fake_stack_ = nullptr;
  [[maybe_unused]] const void* resumer_bottom_ = nullptr;
  [[maybe_unused]] size_t resumer_bytes_ = 0;
};

}  // namespace kiln::simulator
