// Stands in for the vendor's half of codegen/gpu/prelude.cc: it is put before each generated
// source. It includes nothing and defines little, since it is compiled once for every program.
#pragma once

extern "C" {

// What a module exports under each kernel's name.
struct KilnSimulatedKernel {
  void (*run)(void* const* arguments);
  int max_threads;
  int cluster;
  int argument_count;
};

struct alignas(8) kiln_b64 {
  unsigned x, y;
};
struct alignas(16) kiln_b128 {
  unsigned x, y, z, w;
};

unsigned kiln_thread();
unsigned kiln_block();
void kiln_barrier();
void kiln_fence();
bool kiln_claim(unsigned long long* flag);
void kiln_trap(const char* message);
unsigned kiln_shuffle(unsigned x, int mask);
void kiln_warp_barrier();
unsigned kiln_match(unsigned x, int bits);
void kiln_cluster_barrier();
void kiln_await_earlier_kernels();
// Fails in a kernel that may have started before earlier ones ended.
void kiln_require_early_access();
// `words` are this thread's terms of two rows and a column.
void kiln_multiply_tile(float* sums, const unsigned* words, bool is_bf16);
kiln_b128 kiln_squares(const void* row);
kiln_b128 kiln_transposed_squares(const void* row);
void kiln_start_copy(void* to, const void* from, unsigned size, unsigned bytes);
void kiln_await_copies_but(int pending);
// Where `at` lies in the block's shared memory.
unsigned kiln_local(const void* at);
// One instruction of a group product. Unless `words` has this thread's terms of its rows, `left`
// describes the rows.
struct KilnGroupProduct {
  int columns;
  bool is_bf16;
  bool transposes_left;
  bool transposes_right;
};
void kiln_multiply_in_group(KilnGroupProduct form, float* sums, const unsigned* words,
                            unsigned long long left, unsigned long long right, bool adds);
const void* kiln_peer(const void* local, unsigned rank);
// This block's copy of the shared array that `id` stands for.
void* kiln_shared(int id, unsigned long bytes, unsigned long alignment);

// For hand-written kernels, which follow pointers themselves, unchecked.
void* kiln_host_address(void* data);
struct KilnDim3 {
  unsigned x, y, z;
};
KilnDim3 kiln_grid_extents();
KilnDim3 kiln_block_extents();
unsigned kiln_warp_lanes();

void kiln_prefetch(const void* at, bool on);
unsigned kiln_load1(const void* at, bool on);
unsigned kiln_load2(const void* at, bool on);
unsigned kiln_load4(const void* at, bool on);
kiln_b64 kiln_load8(const void* at, bool on);
kiln_b128 kiln_load16(const void* at, bool on);
void kiln_store1(void* at, bool on, unsigned x);
void kiln_store2(void* at, bool on, unsigned x);
void kiln_store4(void* at, bool on, unsigned x);
void kiln_store8(void* at, bool on, unsigned x, unsigned y);
void kiln_store16(void* at, bool on, unsigned x, unsigned y, unsigned z, unsigned w);

float kiln_approx_exp2(float x);
float kiln_approx_reciprocal(float x);
float kiln_approx_divide(float a, float b);
float kiln_fast_log(float x);
float kiln_fast_sin(float x);
float kiln_fast_cos(float x);
float kiln_rsqrt(float x);
float kiln_min(float a, float b);
float kiln_max(float a, float b);

float kiln_f16_low(unsigned pair);
float kiln_f16_high(unsigned pair);
unsigned kiln_pack_f16(float low, float high);
unsigned kiln_pack_bf16(float low, float high);
unsigned kiln_convert_e4m3(unsigned word, bool high);
unsigned kiln_widen_e5m2(unsigned word, bool high);
unsigned kiln_add_f16x2(unsigned a, unsigned b);
unsigned kiln_sub_f16x2(unsigned a, unsigned b);
unsigned kiln_mul_f16x2(unsigned a, unsigned b);
unsigned kiln_add_bf16x2(unsigned a, unsigned b);
unsigned kiln_sub_bf16x2(unsigned a, unsigned b);
unsigned kiln_mul_bf16x2(unsigned a, unsigned b);
unsigned kiln_min_f16x2(unsigned a, unsigned b);
unsigned kiln_max_f16x2(unsigned a, unsigned b);
unsigned kiln_min_bf16x2(unsigned a, unsigned b);
unsigned kiln_max_bf16x2(unsigned a, unsigned b);

}  // extern "C"

#ifdef KILN_SIMULATOR

// HIP's kernels run the form for GPUs that lack this instruction.
#ifndef __HIP__
#define KILN_CONVERTS_E4M3
#endif

// A GPU may move a fetch above the wait for earlier kernels.
#define KILN_LOADS(bytes, Value)                            \
  inline Value kiln_fetch##bytes(const void* at, bool on) { \
    kiln_require_early_access();                            \
    return kiln_load##bytes(at, on);                        \
  }                                                         \
  inline Value kiln_stream##bytes(const void* at, bool on) { return kiln_load##bytes(at, on); }
KILN_LOADS(1, unsigned)
KILN_LOADS(2, unsigned)
KILN_LOADS(4, unsigned)
KILN_LOADS(8, kiln_b64)
KILN_LOADS(16, kiln_b128)
inline void kiln_release_dependents() {}
inline void kiln_publish_matrices() {}

// The C math library. <math.h> would take longer to compile than most kernels.
extern "C" {
#define KILN_MATH1(name) \
  double name(double);   \
  float name##f(float)
#define KILN_MATH2(name)       \
  double name(double, double); \
  float name##f(float, float)
// clang-format off
KILN_MATH1(acos); KILN_MATH1(acosh); KILN_MATH1(asin); KILN_MATH1(asinh); KILN_MATH1(atan);
KILN_MATH1(atanh); KILN_MATH1(cbrt); KILN_MATH1(ceil); KILN_MATH1(cos); KILN_MATH1(cosh);
KILN_MATH1(erf); KILN_MATH1(erfc); KILN_MATH1(exp); KILN_MATH1(exp2); KILN_MATH1(expm1);
KILN_MATH1(fabs); KILN_MATH1(floor); KILN_MATH1(lgamma); KILN_MATH1(log); KILN_MATH1(log10);
KILN_MATH1(log1p); KILN_MATH1(log2); KILN_MATH1(nearbyint); KILN_MATH1(rint); KILN_MATH1(round);
KILN_MATH1(sin); KILN_MATH1(sinh); KILN_MATH1(sqrt); KILN_MATH1(tan); KILN_MATH1(tanh);
KILN_MATH1(trunc); KILN_MATH2(atan2); KILN_MATH2(copysign); KILN_MATH2(fmax); KILN_MATH2(fmin);
KILN_MATH2(fmod); KILN_MATH2(hypot); KILN_MATH2(nextafter); KILN_MATH2(pow); KILN_MATH2(remainder);
// clang-format on
double fma(double, double, double);
float fmaf(float, float, float);
}

// Inlining gives each barrier and shuffle an address of its own, by which divergence is seen.
#define KILN_DEVICE inline __attribute__((always_inline))

KILN_DEVICE unsigned kiln_opaque(unsigned x) { return x; }
KILN_DEVICE float kiln_f32(unsigned bits) { return __builtin_bit_cast(float, bits); }
KILN_DEVICE double kiln_f64(unsigned long long bits) { return __builtin_bit_cast(double, bits); }
KILN_DEVICE unsigned kiln_f32_bits(float x) { return __builtin_bit_cast(unsigned, x); }
KILN_DEVICE unsigned long long kiln_f64_bits(double x) {
  return __builtin_bit_cast(unsigned long long, x);
}

KILN_DEVICE unsigned kiln_permute(unsigned a, unsigned b, unsigned order) {
  const unsigned long long bytes = (unsigned long long)b << 32 | a;
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> 8 * (order >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}
template <bool kIsBf16, typename... Words>
KILN_DEVICE void KilnTileProduct(float& s0, float& s1, float& s2, float& s3, Words... terms) {
  float sums[] = {s0, s1, s2, s3};
  const unsigned words[] = {terms...};
  kiln_multiply_tile(sums, words, kIsBf16);
  s0 = sums[0], s1 = sums[1], s2 = sums[2], s3 = sums[3];
}
#define kiln_tile_product_f16 KilnTileProduct<false>
#define kiln_tile_product_bf16 KilnTileProduct<true>
template <int kSize>
KILN_DEVICE void kiln_copy(void* to, const void* from, unsigned bytes) {
  if (bytes % kSize != 0) kiln_trap("compute-sanitizer would take a partial copy for a whole one");
  kiln_start_copy(to, from, kSize, bytes);
}
template <int kLanes, typename T>
KILN_DEVICE void kiln_copy_part(T* to, const T* from, int count) {
  kiln_start_copy(to, from, kLanes * sizeof(T), count * sizeof(T));
}
template <int kPending>
KILN_DEVICE void kiln_await_copies() {
  kiln_await_copies_but(kPending);
}

// Threads take turns only at barriers and shuffles, so a load and a store are atomic together.
template <typename T>
T kiln_peek(T* at) {
  if constexpr (sizeof(T) == 8) return __builtin_bit_cast(T, kiln_load8(at, true));
  if constexpr (sizeof(T) == 4) return __builtin_bit_cast(T, kiln_load4(at, true));
  if constexpr (sizeof(T) < 4) return sizeof(T) == 2 ? kiln_load2(at, true) : kiln_load1(at, true);
}
template <typename T>
void KilnPoke(T* at, T x) {
  kiln_b64 bits = {};
  __builtin_memcpy(&bits, &x, sizeof(T));
  if (sizeof(T) == 8) return kiln_store8(at, true, bits.x, bits.y);
  (sizeof(T) == 4 ? kiln_store4 : sizeof(T) == 2 ? kiln_store2 : kiln_store1)(at, true, bits.x);
}
template <typename T>
T kiln_compare_swap(T* at, T expected, T desired) {
  const T held = kiln_peek(at);
  if (held == expected) KilnPoke(at, desired);
  return held;
}
template <typename T>
void kiln_atomic_add(T* at, T x) {
  KilnPoke(at, static_cast<T>(kiln_peek(at) + x));
}
inline unsigned long long kiln_ticket(unsigned long long* at) {
  kiln_atomic_add(at, 1ULL);
  return kiln_peek(at) - 1;
}
// Blocks run one at a time, so every block that has started earlier has also finished.
inline void kiln_pause() { kiln_trap("it waits for what no earlier block has stored"); }
template <typename T>
void kiln_shared_add(T* at, T x) {
  *at += x;
}

template <auto Body>
struct KilnEntry;

template <typename... Parameters, void (*Body)(Parameters...)>
struct KilnEntry<Body> {
  // In words. Only a table, which is its kernel's one parameter, takes more than one.
  static constexpr int kArgumentCount = (0 + ... + ((sizeof(Parameters) + 7) / 8));

  explicit KilnEntry(Parameters... values) { Body(values...); }

  // Only braces evaluate their arguments in order.
  static void Run(void* const* arguments) { KilnEntry{*static_cast<Parameters*>(*arguments++)...}; }
};

#define KILN_CLUSTER_KERNEL(name, threads, resident, cluster, ...)                      \
  static void kiln_body_##name(__VA_ARGS__);                                            \
  extern "C" __attribute__((visibility("default")))                                     \
  const KilnSimulatedKernel name = {KilnEntry<kiln_body_##name>::Run, threads, cluster, \
                                    KilnEntry<kiln_body_##name>::kArgumentCount};       \
  static void kiln_body_##name(__VA_ARGS__)
#define KILN_KERNEL(name, threads, resident, ...) \
  KILN_CLUSTER_KERNEL(name, threads, resident, 1, __VA_ARGS__)
#define KILN_ALIGNED_SHARED(type, name, count, bytes) \
  type* const name = static_cast<type*>(kiln_shared(__COUNTER__, sizeof(type) * (count), bytes))
#define KILN_SHARED(type, name, count) KILN_ALIGNED_SHARED(type, name, count, 16)
// Each array keeps its own red zones, and as much alignment as its offset gives it.
#define KILN_DYNAMIC_SHARED(type, name, count, offset) \
  KILN_ALIGNED_SHARED(type, name, count, ((offset) | 1024) & -((offset) | 1024))

// What hand-written kernels use of CUDA or HIP. Blocks run one at a time, so static is shared.
// NOLINTBEGIN(bugprone-reserved-identifier)
#define KILN_ENTRY(name, attributes, ...) KILN_KERNEL(name, 1024, 1, __VA_ARGS__)
#define KILN_ADDRESS(data) kiln_host_address(data)
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __syncthreads kiln_barrier
#define gridDim kiln_grid_extents()
#define blockDim kiln_block_extents()
#define blockIdx KilnPlace(kiln_block(), gridDim)
#define threadIdx KilnPlace(kiln_thread(), blockDim)
inline KilnDim3 KilnPlace(unsigned index, KilnDim3 extents) {
  return {index % extents.x, index / extents.x % extents.y, index / extents.x / extents.y};
}

// From lane `from` of this thread's group of `width` lanes, or its own value if there is none.
template <typename T>
KILN_DEVICE T KilnShuffle(T value, int from, int width) {
  const int mask = from < 0 || from >= width ? 0 : from ^ kiln_thread() % width;
  return __builtin_bit_cast(T, kiln_shuffle(__builtin_bit_cast(unsigned, value), mask));
}
#ifdef __HIP__
#define KILN_SHUFFLE(name, from)                                              \
  template <typename T>                                                       \
  KILN_DEVICE T name(T value, int lane, int width = (int)kiln_warp_lanes()) { \
    const int own = kiln_thread() % width;                                    \
    return KilnShuffle(value, from, width);                                   \
  }
#define warpSize ((int)kiln_warp_lanes())
inline unsigned __lane_id() { return kiln_thread() % kiln_warp_lanes(); }
KILN_DEVICE void kiln_wave_barrier() { kiln_shuffle(0, 0); }
KILN_DEVICE unsigned long long __ballot(int on) {
  unsigned long long lanes = 0;
  for (unsigned i = 0; i < kiln_warp_lanes(); ++i) {
    lanes |= (unsigned long long)kiln_shuffle(on != 0, i ^ __lane_id()) << i;
  }
  return lanes;
}
#else
#define KILN_SHUFFLE(name, from)                                           \
  template <typename T>                                                    \
  KILN_DEVICE T name##_sync(unsigned, T value, int lane, int width = 32) { \
    const int own = kiln_thread() % width;                                 \
    return KilnShuffle(value, from, width);                                \
  }
#define warpSize 32
#endif
KILN_SHUFFLE(__shfl, lane % width)
KILN_SHUFFLE(__shfl_xor, own ^ lane)
KILN_SHUFFLE(__shfl_up, own - lane)
KILN_SHUFFLE(__shfl_down, own + lane)
// NOLINTEND(bugprone-reserved-identifier)

#endif  // KILN_SIMULATOR
