// The schedule is as unfair as a GPU's may be: each warp runs alone until it meets a barrier, and
// each block of a cluster until it meets a cluster barrier. The order flips from block to block and
// from barrier to barrier, so a missing barrier reads poison or stale values.

#include "tests/simulator/grid.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfenv>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "tests/simulator/device_memory.h"
#include "tests/simulator/fiber.h"

namespace kiln::simulator {
namespace {

constexpr size_t kMaxSharedBytes = size_t{48} << 10;
// Poison on both sides of each shared array; a write to it is an error.
constexpr size_t kRedZone = 1024;
// With those, and with the gaps that alignment leaves.
constexpr size_t kArenaPadding = 3 * kMaxSharedBytes;

// In place of a shuffle's mask: the lanes count those that offer the same value.
constexpr unsigned kMatching = ~0U;

enum class State : uint8_t { kReady, kAtShuffle, kAtBarrier, kAtClusterBarrier, kDone };

// Its destination holds poison until the thread waits for it.
struct PendingCopy {
  void* to;
  unsigned size;
  std::array<char, 16> bytes;
  int batch;
};

struct Thread {
  State state = State::kReady;
  const void* site = nullptr;  // the call at which it waits
  Fiber* fiber = nullptr;
  unsigned offered = 0;  // to a shuffle
  unsigned received = 0;
  unsigned mask = 0;
  const unsigned* terms = nullptr;  // offered to a product of tiles
  bool has_awaited = false;         // the earlier kernels
  std::vector<PendingCopy> copies;
  int batches = 0;  // of copies, that have ended
};

struct Block {
  unsigned index = 0;
  bool done = false;
  std::vector<Thread> threads;
  std::vector<unsigned char> shared;
};

struct SharedArray {
  int id;
  size_t offset;
  size_t bytes;
};

bool WaitTogether(std::span<const Thread> threads) {
  return std::ranges::all_of(threads, [&](const Thread& thread) {
    return thread.state == threads[0].state && thread.site == threads[0].site;
  });
}

unsigned CountMatches(std::span<const Thread> warp, size_t lane) {
  const auto among = [&](size_t lanes) {
    return std::ranges::count(warp.first(lanes), warp[lane].offered, &Thread::offered);
  };
  return among(lane) | among(warp.size()) << 8;
}

size_t InOrder(size_t i, size_t count, unsigned turn) { return turn % 2 == 0 ? i : count - 1 - i; }

// What the kernels since the last ordinary launch have stored to. Any of them may still be running.
class UnsettledMemory {
 public:
  void StartKernel(bool dependent) {
    if (!dependent) granules_.clear();
    earlier_ = granules_.size();
    is_sorted_ = false;
  }

  void Store(const void* address) {
    if (granules_.empty() || granules_.back() != Granule(address))
      granules_.push_back(Granule(address));
  }

  bool EarlierKernelStored(const void* address) {
    const std::span earlier = std::span(granules_).first(earlier_);
    if (!std::exchange(is_sorted_, true)) std::ranges::sort(earlier);
    return std::ranges::binary_search(earlier, Granule(address));
  }

 private:
  // No access is wider.
  static uintptr_t Granule(const void* address) {
    return reinterpret_cast<uintptr_t>(address) / 16;
  }

  std::vector<uintptr_t> granules_;
  size_t earlier_ = 0;
  bool is_sorted_ = false;
};

UnsettledMemory unsettled;

class Launch;
Launch* running = nullptr;

class Launch {
 public:
  explicit Launch(const Grid& grid) : grid_(grid), cluster_(grid.kernel->cluster) {
    for (Block& block : cluster_) block.shared.assign(MostSharedBytes() + kArenaPadding, kPoison);
  }

  std::string Run() {
    // Last first, since nothing may depend on the order of blocks either.
    for (unsigned end = grid_.blocks; end > 0 && error_.empty(); end -= cluster_.size()) {
      RunCluster(end - cluster_.size());
    }
    for (Block& block : cluster_) {
      for (const Thread& thread : block.threads) {
        if (thread.fiber != nullptr) thread.fiber->Discard();
      }
    }
    return error_;
  }

  // The rest of the public part is called by the running thread.

  unsigned thread_index() const { return thread_ - block_->threads.data(); }
  const Grid& grid() const { return grid_; }
  unsigned block_index() const { return block_->index; }

  void Wait(State state, const void* site) {
    thread_->state = state;
    thread_->site = site;
    thread_->fiber->Suspend();
  }

  unsigned Shuffle(unsigned value, unsigned mask, const void* site) {
    thread_->offered = value;
    thread_->mask = mask;
    Wait(State::kAtShuffle, site);
    return thread_->received;
  }

  void AwaitEarlierKernels() { thread_->has_awaited = true; }

  void RequireEarlyAccess() {
    if (grid_.dependent) Trap("a dependent kernel fetches");
  }

  // The second wait keeps each thread's terms alive until all have read them.
  void MultiplyTile(float* sums, const unsigned* words, bool is_bf16, const void* site) {
    thread_->terms = words;
    Shuffle(0, 0, site);
    const unsigned lane = thread_index() % 32;
    const Thread* warp = thread_ - lane;
    const auto term = [&](unsigned thread, unsigned first_word, unsigned k) {
      const unsigned bits = warp[thread].terms[first_word + (k / 2)] >> (16 * (k % 2));
      return is_bf16 ? std::bit_cast<float>(bits << 16) : kiln_f16_low(bits);
    };
    for (unsigned s = 0; s < 4; ++s) {
      const unsigned column = (2 * (lane % 4)) + (s % 2);
      for (unsigned k = 0; k < 16; ++k) {
        sums[s] += term((lane / 4 * 4) + (k / 4), s / 2 * 2, k % 4) *
                   term((4 * column) + (k / 4), 4, k % 4);
      }
    }
    Shuffle(0, 0, site);
  }

  kiln_b128 ReadSquares(const void* row, bool transposed, const void* site) {
    if (Local(row) % 16 != 0) Trap("a row of a square is misaligned");
    thread_->terms = static_cast<const unsigned*>(row);
    Shuffle(0, 0, site);
    const unsigned lane = thread_index() % 32;
    const Thread* warp = thread_ - lane;
    std::array<uint16_t, 8> elements = {};
    for (unsigned e = 0; e < elements.size(); ++e) {
      unsigned line = lane / 4;
      unsigned place = (2 * (lane % 4)) + (e % 2);
      if (transposed) std::swap(line, place);
      elements[e] = warp[(e / 2 * 8) + line].terms[place / 2] >> (16 * (place % 2));
    }
    Shuffle(0, 0, site);
    return std::bit_cast<kiln_b128>(elements);
  }

  void StartCopy(void* to, const char* from, unsigned size, unsigned bytes) {
    if (Local(to) % size != 0 || (bytes > 0 && reinterpret_cast<uintptr_t>(from) % size != 0))
      Trap("a copy into shared memory is misaligned");
    PendingCopy copy = {to, size, {}, thread_->batches};
    if (bytes == size) std::memcpy(copy.bytes.data(), Global(from, size, false), size);
    for (unsigned b = 0; b < bytes % size; ++b) copy.bytes[b] = *Global(from + b, 1, false);
    std::memset(to, kPoison, size);
    thread_->copies.push_back(copy);
  }

  void AwaitCopies(int pending) {
    const int done = ++thread_->batches - pending;
    std::erase_if(thread_->copies, [&](const PendingCopy& copy) {
      if (copy.batch < done) std::memcpy(copy.to, copy.bytes.data(), copy.size);
      return copy.batch < done;
    });
  }

  // It takes effect at once, with the descriptors read as the hardware reads them.
  void MultiplyInGroup(KilnGroupProduct form, float* sums, const unsigned* words, uint64_t left,
                       uint64_t right, bool adds, const void* site) {
    if (grid_.threads % 128 != 0) Trap("a group product lacks some of its four warps");
    thread_->terms = words;
    Shuffle(0, 0, site);
    const unsigned lane = thread_index() % 32;
    const Thread* quad = thread_ - (lane % 4);
    const auto widened = [&](unsigned bits) {
      return form.is_bf16 ? std::bit_cast<float>(bits << 16) : kiln_f16_low(bits);
    };
    std::array<std::array<float, 16>, 2> rows = {};
    for (unsigned half = 0; half < 2; ++half) {
      const unsigned row = (thread_index() / 32 % 4 * 16) + (8 * half) + (lane / 4);
      for (unsigned k = 0; k < 16; ++k) {
        rows[half][k] =
            widened(words != nullptr ? quad[k % 8 / 2].terms[half + (k / 8 * 2)] >> (16 * (k % 2))
                                     : Described(left, form.transposes_left, row, k));
      }
    }
    if (!adds) std::fill_n(sums, form.columns / 2, 0.0F);
    for (int own = 0; own < form.columns / 4; ++own) {
      const unsigned column = (own / 2 * 8) + (2 * (lane % 4)) + (own % 2);
      for (unsigned k = 0; k < 16; ++k) {
        const float term = widened(Described(right, form.transposes_right, column, k));
        for (int half = 0; half < 2; ++half)
          sums[(own / 2 * 4) + (2 * half) + (own % 2)] += rows[half][k] * term;
      }
    }
    Shuffle(0, 0, site);
  }

  size_t Local(const void* at) {
    const size_t offset = static_cast<const unsigned char*>(at) - block_->shared.data();
    if (offset >= shared_end_) Trap("an address is outside shared memory");
    return offset;
  }

  void* Shared(int id, size_t bytes, size_t alignment) {
    for (const SharedArray& array : arrays_) {
      if (array.id == id) return &block_->shared[array.offset];
    }
    const size_t offset = (shared_end_ + kRedZone + alignment - 1) / alignment * alignment;
    shared_bytes_ += (bytes + 15) / 16 * 16;
    if (shared_bytes_ > MostSharedBytes() || offset + bytes + kRedZone > block_->shared.size()) {
      FailThread("needs more than " + std::to_string(MostSharedBytes() >> 10) +
                 " KiB of shared memory");
      Abandon();
    }
    arrays_.push_back({id, offset, bytes});
    shared_end_ = offset + bytes;
    return &block_->shared[offset];
  }

  const void* Peer(const void* local, unsigned rank) {
    const size_t offset = static_cast<const unsigned char*>(local) - block_->shared.data();
    if (rank >= cluster_.size() || offset >= shared_end_) {
      FailThread("reads outside the shared memory of its cluster");
    } else if (cluster_[rank].done) {
      FailThread("reads the shared memory of a block that has finished");
    } else {
      return &cluster_[rank].shared[offset];
    }
    Abandon();
  }

  [[noreturn]] void Trap(const char* message) {
    FailThread(std::string("trapped: ") + message);
    Abandon();
  }

  // It reads no value, so it may come before the wait for earlier kernels.
  void Prefetch(const void* address) {
    if (Translate(grid_.device, address, 1) != nullptr) return;
    FailThread(DescribeAccess(grid_.device, address, 1));
    Abandon();
  }

  char* Global(const void* address, size_t bytes, bool stores) {
    char* host = Translate(grid_.device, address, bytes);
    const bool is_early = grid_.dependent && !thread_->has_awaited;
    if (is_early && (stores || unsettled.EarlierKernelStored(address))) {
      FailThread("it races with earlier kernels, for which it has not waited");
    } else if (host == nullptr) {
      FailThread(DescribeAccess(grid_.device, address, bytes));
    } else if (reinterpret_cast<uintptr_t>(address) % bytes != 0) {
      FailThread("an access of " + std::to_string(bytes) + " bytes is misaligned");
    } else {
      if (stores) unsettled.Store(address);
      return host;
    }
    Abandon();
  }

 private:
  size_t MostSharedBytes() const {
    return grid_.shared_bytes > 0 ? (size_t{grid_.shared_bytes} + 15) / 16 * 16 : kMaxSharedBytes;
  }

  // Term `k` of a row or a column of the matrix that `descriptor` describes.
  uint16_t Described(uint64_t descriptor, bool transposed, size_t own, size_t k) {
    const auto field = [&](int first_bit) { return (descriptor >> first_bit & 0x3fff) * 16; };
    const size_t line = size_t{256} >> (descriptor >> 62);  // bytes
    const size_t across = transposed ? k : own;
    const size_t along = 2 * (transposed ? own : k);
    size_t at = field(0) + (across / 8 * field(32)) + (across % 8 * line) +
                (along / line * field(16)) + (along % line);
    at ^= (at >> 3) & (line - 16);
    if (at >= shared_end_) Trap("a group product reads outside shared memory");
    return block_->shared[at] | block_->shared[at + 1] << 8;
  }

  static void ThreadMain() {
    running->grid_.kernel->run(running->grid_.arguments);
    if (!running->thread_->copies.empty()) running->Trap("it ends before its copies do");
    // The next kernel waits only for this one.
    if (running->grid_.dependent && !running->thread_->has_awaited)
      running->Trap("a dependent kernel ends without waiting");
    running->Abandon();
  }

  // Leaves the thread's stack for good: nothing on it is destroyed.
  [[noreturn]] void Abandon() {
    Wait(State::kDone, nullptr);
    __builtin_unreachable();
  }

  void Fail(const std::string& what) {
    if (error_.empty()) error_ = "block " + std::to_string(block_->index) + ": " + what;
  }

  void FailThread(const std::string& what) {
    Fail("thread " + std::to_string(thread_index()) + ": " + what);
  }

  void Resume(Thread& thread) {
    if (thread.fiber == nullptr) thread.fiber = Fiber::Make(ThreadMain);
    thread_ = &thread;
    thread.fiber->Resume();
    if (thread.state == State::kDone) std::exchange(thread.fiber, nullptr)->Discard();
  }

  void RunWarp(std::span<Thread> warp, unsigned turn) {
    for (;;) {
      for (size_t i = 0; i < warp.size() && error_.empty(); ++i) {
        Resume(warp[InOrder(i, warp.size(), turn)]);
      }
      if (!error_.empty()) return;
      if (!WaitTogether(warp)) {
        const bool shuffles = std::ranges::count(warp, State::kAtShuffle, &Thread::state) != 0;
        return Fail(shuffles ? "divergent shuffle" : "divergent barrier");
      }
      if (warp[0].state != State::kAtShuffle) return;
      for (size_t lane = 0; lane < warp.size(); ++lane) {
        if (warp[lane].mask == kMatching) {
          warp[lane].received = CountMatches(warp, lane);
          continue;
        }
        const size_t source = lane ^ warp[lane].mask;
        if (source >= warp.size()) return Fail("shuffle with a lane outside the warp");
        warp[lane].received = warp[source].offered;
      }
    }
  }

  // Until it ends or reaches a cluster barrier.
  void RunBlock(Block& block, unsigned turn) {
    block_ = &block;
    const std::span<Thread> threads = block.threads;
    const size_t warps = (threads.size() + grid_.lanes - 1) / grid_.lanes;
    do {
      for (size_t i = 0; i < warps && error_.empty(); ++i) {
        const size_t first = InOrder(i, warps, turn) * grid_.lanes;
        RunWarp(threads.subspan(first, std::min<size_t>(grid_.lanes, threads.size() - first)),
                turn);
      }
      if (!WaitTogether(threads)) Fail("divergent barrier");
      ++turn;
    } while (error_.empty() && threads[0].state == State::kAtBarrier);
    if (threads[0].state == State::kDone) Finish(block);
  }

  void Finish(Block& block) {
    block.done = true;
    if (arrays_.empty()) return;
    for (const SharedArray& array : arrays_) {
      std::memset(&block.shared[array.offset], kPoison, array.bytes);
    }
    const unsigned char* bytes = block.shared.data();
    if (bytes[0] != kPoison || std::memcmp(bytes, bytes + 1, shared_end_ + kRedZone - 1) != 0) {
      Fail("a write outside a shared array");
    }
  }

  void RunCluster(unsigned first_block) {
    for (Block& block : cluster_) {
      block.index = first_block + (&block - cluster_.data());
      block.done = false;
      block.threads.assign(grid_.threads, {});
    }
    for (unsigned turn = first_block / cluster_.size(); !cluster_[0].done; ++turn) {
      for (size_t i = 0; i < cluster_.size(); ++i) {
        RunBlock(cluster_[InOrder(i, cluster_.size(), turn)], turn + i);
        if (!error_.empty()) return;
      }
      for (const Block& block : cluster_) {
        if (block.threads[0].site != cluster_[0].threads[0].site) {
          return Fail("divergent cluster barrier");
        }
      }
    }
  }

  const Grid grid_;
  std::vector<Block> cluster_;
  std::vector<SharedArray> arrays_;
  size_t shared_end_ = 0;
  size_t shared_bytes_ = 0;
  Block* block_ = nullptr;
  Thread* thread_ = nullptr;
  std::string error_;
};

template <typename Value>
Value Load(const void* at, bool on) {
  Value value = {};
  if (on) std::memcpy(&value, running->Global(at, sizeof(value), false), sizeof(value));
  return value;
}

template <typename Value>
void Store(void* at, bool on, Value value) {
  if (on) std::memcpy(running->Global(at, sizeof(value), true), &value, sizeof(value));
}

}  // namespace

std::string RunGrid(const Grid& grid) {
  // A GPU knows nothing of the host's rounding or flushing modes.
  fenv_t host_mode;
  fegetenv(&host_mode);
  fesetenv(FE_DFL_ENV);
  unsettled.StartKernel(grid.dependent);
  Launch launch(grid);
  running = &launch;
  std::string error = launch.Run();
  running = nullptr;
  fesetenv(&host_mode);
  return error;
}

}  // namespace kiln::simulator

using kiln::simulator::Load;
using kiln::simulator::running;
using kiln::simulator::State;
using kiln::simulator::Store;

unsigned kiln_thread() { return running->thread_index(); }
unsigned kiln_block() { return running->block_index(); }
KilnDim3 kiln_grid_extents() { return running->grid().grid_extents; }
KilnDim3 kiln_block_extents() { return running->grid().block_extents; }
unsigned kiln_warp_lanes() { return running->grid().lanes; }
void* kiln_host_address(void* data) {
  return kiln::simulator::Translate(running->grid().device, data, 0);
}
void kiln_fence() {}
bool kiln_claim(unsigned long long* flag) { return std::exchange(*flag, 1) == 0; }
void kiln_trap(const char* message) { running->Trap(message); }
void kiln_barrier() { running->Wait(State::kAtBarrier, __builtin_return_address(0)); }
void kiln_cluster_barrier() {
  running->Wait(State::kAtClusterBarrier, __builtin_return_address(0));
}
unsigned kiln_shuffle(unsigned x, int mask) {
  return running->Shuffle(x, mask, __builtin_return_address(0));
}
void kiln_await_earlier_kernels() { running->AwaitEarlierKernels(); }
void kiln_require_early_access() { running->RequireEarlyAccess(); }
void kiln_multiply_tile(float* sums, const unsigned* words, bool is_bf16) {
  running->MultiplyTile(sums, words, is_bf16, __builtin_return_address(0));
}
void kiln_warp_barrier() { running->Shuffle(0, 0, __builtin_return_address(0)); }
unsigned kiln_match(unsigned x, int bits) {
  return running->Shuffle(x & ((1U << bits) - 1), kiln::simulator::kMatching,
                          __builtin_return_address(0));
}
const void* kiln_peer(const void* local, unsigned rank) { return running->Peer(local, rank); }
void* kiln_shared(int id, unsigned long bytes, unsigned long alignment) {
  return running->Shared(id, bytes, alignment);
}
unsigned kiln_local(const void* at) { return running->Local(at); }
kiln_b128 kiln_squares(const void* row) {
  return running->ReadSquares(row, /*transposed=*/false, __builtin_return_address(0));
}
kiln_b128 kiln_transposed_squares(const void* row) {
  return running->ReadSquares(row, /*transposed=*/true, __builtin_return_address(0));
}
void kiln_start_copy(void* to, const void* from, unsigned size, unsigned bytes) {
  running->StartCopy(to, static_cast<const char*>(from), size, bytes);
}
void kiln_await_copies_but(int pending) { running->AwaitCopies(pending); }
void kiln_multiply_in_group(KilnGroupProduct form, float* sums, const unsigned* words,
                            unsigned long long left, unsigned long long right, bool adds) {
  running->MultiplyInGroup(form, sums, words, left, right, adds, __builtin_return_address(0));
}

void kiln_prefetch(const void* at, bool on) {
  if (on) running->Prefetch(at);
}
unsigned kiln_load1(const void* at, bool on) { return Load<uint8_t>(at, on); }
unsigned kiln_load2(const void* at, bool on) { return Load<uint16_t>(at, on); }
unsigned kiln_load4(const void* at, bool on) { return Load<uint32_t>(at, on); }
kiln_b64 kiln_load8(const void* at, bool on) { return Load<kiln_b64>(at, on); }
kiln_b128 kiln_load16(const void* at, bool on) { return Load<kiln_b128>(at, on); }
void kiln_store1(void* at, bool on, unsigned x) { Store<uint8_t>(at, on, x); }
void kiln_store2(void* at, bool on, unsigned x) { Store<uint16_t>(at, on, x); }
void kiln_store4(void* at, bool on, unsigned x) { Store<uint32_t>(at, on, x); }
void kiln_store8(void* at, bool on, unsigned x, unsigned y) { Store(at, on, kiln_b64{x, y}); }
void kiln_store16(void* at, bool on, unsigned x, unsigned y, unsigned z, unsigned w) {
  Store(at, on, kiln_b128{x, y, z, w});
}
