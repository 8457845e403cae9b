#include "tests/process/heap.h"

#include <dlfcn.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <unwind.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "tests/simulator/control.h"

extern "C" {
void* __libc_memalign(size_t alignment, size_t bytes);
void __libc_free(void* block);
}

namespace kiln::heap {
namespace {

constexpr int64_t kUnlimited = INT64_MAX;

std::atomic<int64_t> live = 0;
std::atomic<int64_t> countdown = 0;
std::atomic<int64_t> slack = 0;
std::atomic<int64_t> limit = kUnlimited;

const void* LibraryOf(void* code) {
  dl_find_object found = {};
  return _dl_find_object(code, &found) == 0 ? found.dlfo_link_map : nullptr;
}

bool InSimulator() {
  bool inside = false;
  _Unwind_Backtrace(
      [](_Unwind_Context* frame, void* inside) {
        if (LibraryOf(reinterpret_cast<void*>(_Unwind_GetIP(frame))) !=
            LibraryOf(reinterpret_cast<void*>(kiln_simulator_compiles))) {
          return _URC_NO_REASON;
        }
        *static_cast<bool*>(inside) = true;
        return _URC_END_OF_STACK;
      },
      &inside);
  return inside;
}

bool Refuses(size_t bytes) {
  if (countdown > 1)
    --countdown;
  else if (countdown == 1 && !InSimulator()) {
    countdown = 0;
    limit = live + slack;
  }
  if (limit == kUnlimited || live + static_cast<int64_t>(bytes) <= limit || InSimulator()) {
    return false;
  }
  errno = ENOMEM;
  return true;
}

void* Allocate(size_t alignment, size_t bytes) {
  void* block = Refuses(std::max<size_t>(bytes, 1)) ? nullptr : __libc_memalign(alignment, bytes);
  live += static_cast<int64_t>(malloc_usable_size(block));
  return block;
}

int64_t WholePages(size_t bytes) { return static_cast<int64_t>((bytes + 4095) / 4096 * 4096); }

}  // namespace

void RunOutAt(int64_t n, int64_t spare_bytes) {
  slack = spare_bytes;
  countdown = n;
}

bool Replenish() {
  countdown = 0;
  return limit.exchange(kUnlimited) != kUnlimited;
}

int64_t LiveBytes() { return live; }

}  // namespace kiln::heap

namespace heap = kiln::heap;

#pragma GCC visibility push(default)
extern "C" {

void* malloc(size_t bytes) noexcept { return heap::Allocate(alignof(max_align_t), bytes); }
void* aligned_alloc(size_t alignment, size_t bytes) noexcept {
  return heap::Allocate(alignment, bytes);
}
void* memalign(size_t alignment, size_t bytes) noexcept { return heap::Allocate(alignment, bytes); }

int posix_memalign(void** block, size_t alignment, size_t bytes) noexcept {
  *block = heap::Allocate(alignment, bytes);
  return *block != nullptr ? 0 : ENOMEM;
}

void* calloc(size_t count, size_t bytes) noexcept {
  void* block = malloc(count * bytes);
  return block != nullptr ? std::memset(block, 0, count * bytes) : nullptr;
}

void* realloc(void* old, size_t bytes) noexcept {
  void* block = malloc(bytes);
  if (block == nullptr || old == nullptr) return block;
  std::memcpy(block, old, std::min(bytes, malloc_usable_size(old)));
  free(old);
  return block;
}

void free(void* block) noexcept {
  heap::live -= static_cast<int64_t>(malloc_usable_size(block));
  __libc_free(block);
}

void* mmap(void* place, size_t bytes, int protection, int flags, int file, off_t offset) noexcept {
  if (heap::Refuses(bytes)) return MAP_FAILED;
  auto* start =
      reinterpret_cast<void*>(syscall(SYS_mmap, place, bytes, protection, flags, file, offset));
  if (start != MAP_FAILED) heap::live += heap::WholePages(bytes);
  return start;
}

int munmap(void* start, size_t bytes) noexcept {
  heap::live -= heap::WholePages(bytes);
  return static_cast<int>(syscall(SYS_munmap, start, bytes));
}

}  // extern "C"
#pragma GCC visibility pop
