// The rules of thumb that the templates share on a GPU.
#pragma once

#include <cstdint>

#include "passes/kernel/problem.h"
#include "passes/kernel/vectorize.h"

namespace kiln {

// Threads that keep one processor's share of the memory system busy.
inline constexpr int kBusyThreads = 1024;
// Loads that a thread should have in flight to cover the latency of memory.
inline constexpr int kBytesInFlight = 32;
// Unrolling past this many nodes costs compile time and buys nothing: such code waits for
// arithmetic.
inline constexpr int kMaxUnrolledNodes = 400;
// So many elements are read from the cache, where short runs cost no more.
inline constexpr double kCachedElements = 1 << 21;

int64_t PowerOfTwoAbove(int64_t value);

// What a thread's vectors bring from memory, and what follows from that.
struct GpuHeuristics {
  explicit GpuHeuristics(const Problem& problem);

  // The vectors that a thread loads before it uses any, to have about these bytes in flight.
  int UnrollFor(int bytes_in_flight, int at_most) const;

  // The threads of a block in which each loads `unroll` vectors.
  int64_t BlockFor(int unroll) const;

  // A block that waits for others keeps no loads in flight, so it prefetches for a later one. This
  // is how much later, if each takes so many elements.
  int64_t BlocksAhead(int64_t elements) const;

  const Problem& problem;
  Vectorization vectors;
  int64_t busy_threads;  // that keep the whole device's memory busy
  int main_loads = 0;    // those that touch much memory
  int load_bytes = 0;    // that one vector of each brings from memory
};

}  // namespace kiln
