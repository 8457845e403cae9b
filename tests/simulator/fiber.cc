#include "tests/simulator/fiber.h"

#include <sys/mman.h>

#include <cstddef>
#include <new>
#include <vector>

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#include <sanitizer/asan_interface.h>
#define KILN_IF_ASAN(statement) statement
#endif
#endif
#ifndef KILN_IF_ASAN
#define KILN_IF_ASAN(statement)
#endif

// Suspends the running code into `from` and goes on with `to`. It saves and restores the registers
// that the x86-64 calling convention has a callee preserve.
extern "C" void KilnSwitchFiber(void** from, void* to);
asm(R"(
  .pushsection .text
  .globl KilnSwitchFiber
  .type KilnSwitchFiber, @function
KilnSwitchFiber:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  ret
  .popsection
)");

namespace kiln::simulator {
namespace {

constexpr int kSavedRegisters = 6;

// Unoptimised kernels have large frames. Only the pages that are touched cost memory.
constexpr size_t kStackBytes = size_t{2} << 20;
constexpr size_t kGuardBytes = size_t{1} << 20;

std::vector<Fiber*>& Discarded() {
  static auto* const fibers = new std::vector<Fiber*>;
  return *fibers;
}

Fiber* resumed = nullptr;

}  // namespace

Fiber::Fiber() {
  void* start = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  mprotect(start, kGuardBytes, PROT_NONE);
  madvise(start, kGuardBytes + kStackBytes, MADV_NOHUGEPAGE);
  bottom_ = static_cast<char*>(start) + kGuardBytes;
  // Staggered, so that the stacks of a block do not compete for one set of the cache.
  static size_t count = 0;
  top_ = bottom_ + kStackBytes - count++ % 251 * 320;
}

Fiber* Fiber::Make(void (*entry)()) {
  if (Discarded().empty()) Discarded().push_back(new Fiber);
  Fiber* fiber = Discarded().back();
  Discarded().pop_back();
  fiber->entry_ = entry;
  void** stack = reinterpret_cast<void**>(fiber->top_);
  *--stack = nullptr;  // where Main would return to
  *--stack = reinterpret_cast<void*>(Main);
  for (int i = 0; i < kSavedRegisters; ++i) *--stack = nullptr;
  fiber->suspended_at_ = stack;
  return fiber;
}

void Fiber::Main() {
  resumed->Arrive();
  resumed->entry_();
}

void Fiber::Arrive() {
  KILN_IF_ASAN(__sanitizer_finish_switch_fiber(fake_stack_, &resumer_bottom_, &resumer_bytes_));
}

void Fiber::Resume() {
  resumed = this;
  KILN_IF_ASAN(void* fake_stack = nullptr);
  KILN_IF_ASAN(__sanitizer_start_switch_fiber(&fake_stack, bottom_, top_ - bottom_));
  KilnSwitchFiber(&resumer_, suspended_at_);
  KILN_IF_ASAN(__sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr));
}

void Fiber::Suspend() {
  KILN_IF_ASAN(__sanitizer_start_switch_fiber(&fake_stack_, resumer_bottom_, resumer_bytes_));
  KilnSwitchFiber(&suspended_at_, resumer_);
  Arrive();
}

void Fiber::Discard() {
  // Frames that never returned have left their red zones behind.
  KILN_IF_ASAN(
      __asan_unpoison_memory_region(suspended_at_, top_ - static_cast<char*>(suspended_at_)));
  Discarded().push_back(this);
}

}  // namespace kiln::simulator
