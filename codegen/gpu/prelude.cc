#include "codegen/gpu/prelude.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "codegen/gpu/atomics.h"

namespace kiln {
namespace {

constexpr const char* kTypes = R"(typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
)";

// Accesses are volatile so that the front end cannot sink a load into the branch that uses it;
// the assembler still schedules them freely.
constexpr const char* kCuda = R"cuda(#pragma nv_diag_suppress 68, 177, 186, 514, 550
#define KILN_DEVICE __device__ __forceinline__
#define KILN_KERNEL(name, threads, resident, ...) \
  extern "C" __global__ void __launch_bounds__(threads, resident) name(__VA_ARGS__)
#define KILN_CLUSTER_KERNEL(name, threads, resident, cluster, ...) \
  extern "C" __global__ void __launch_bounds__(threads, resident) \
  __cluster_dims__(cluster, 1, 1) name(__VA_ARGS__)
#define KILN_SHARED(type, name, count) __shared__ __align__(16) type name[count]
#define KILN_ALIGNED_SHARED(type, name, count, bytes) __shared__ __align__(bytes) type name[count]
#define KILN_DYNAMIC_SHARED(type, name, count, offset) \
  extern __shared__ __align__(1024) u8 kiln_dynamic_shared[]; \
  type* const name = (type*)(kiln_dynamic_shared + offset)
struct __align__(8) kiln_b64 { u32 x, y; };
struct __align__(16) kiln_b128 { u32 x, y, z, w; };

// Hides how a value was made. The optimiser's time is exponential in a chain of divisions.
KILN_DEVICE u32 kiln_opaque(u32 x) { asm("" : "+r"(x)); return x; }

KILN_DEVICE u32 kiln_thread() { return threadIdx.x; }
KILN_DEVICE u32 kiln_block() { return blockIdx.x; }
KILN_DEVICE void kiln_barrier() { __syncthreads(); }
KILN_DEVICE void kiln_fence() { __threadfence_system(); }
KILN_DEVICE bool kiln_claim(u64* flag) { return atomicExch(flag, 1ull) == 0; }
KILN_DEVICE void kiln_trap(const char* message) {
  __assertfail(message, "kiln", 0, "a compiled kernel", 1);
  __builtin_unreachable();
}
KILN_DEVICE u32 kiln_shuffle(u32 x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
KILN_DEVICE void kiln_warp_barrier() { __syncwarp(); }
// A vote for each bit. The match instruction takes a turn for each distinct value.
KILN_DEVICE u32 kiln_match(u32 x, int bits) {
  u32 peers = ~0u;
#pragma unroll
  for (int bit = 0; bit < bits; ++bit) {
    // From C++, each bit is tested twice.
    asm volatile("{ .reg .pred set; .reg .b32 votes; setp.ne.u32 set, %1, 0;"
                 " vote.sync.ballot.b32 votes, set, -1; @!set not.b32 votes, votes;"
                 " and.b32 %0, %0, votes; }" : "+r"(peers) : "r"(x & 1u << bit));
  }
  return __popc(peers & (1u << threadIdx.x % 32) - 1) | __popc(peers) << 8;
}
#if __CUDA_ARCH__ >= 900
KILN_DEVICE void kiln_release_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
KILN_DEVICE void kiln_await_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
// Group products read shared memory by another path than that which wrote it.
KILN_DEVICE void kiln_publish_matrices() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
KILN_DEVICE void kiln_cluster_barrier() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  // Releases only shared memory. A plain arrival also waits for the block's global stores to land.
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#else
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
  asm volatile("barrier.cluster.wait;" ::: "memory");
}
// Where the block of this rank in the cluster keeps what this block keeps at `local`.
KILN_DEVICE const void* kiln_peer(const void* local, u32 rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(local) : "r"(rank));
  return local;
}
#endif

// Aligned accesses of so many bytes of global memory. Where `on` is false they touch nothing, and a
// load gives zero. kiln_fetch* are for memory that does not change while the kernel runs, and
// kiln_stream* for what is read only once.
#define KILN_IF(on, access) "{ .reg .pred p; setp.ne.u32 p, " on ", 0; @p " access "; }"
#define KILN_LOAD_WORD(name, access) \
  KILN_DEVICE u32 name(const void* at, bool on) { \
    u32 v = 0; \
    asm volatile(KILN_IF("%2", access " %0, [%1]") : "+r"(v) : "l"(at), "r"((u32)on)); \
    return v; \
  }
#define KILN_LOADS(name, access) \
  KILN_LOAD_WORD(name##1, access ".u8") \
  KILN_LOAD_WORD(name##2, access ".u16") \
  KILN_LOAD_WORD(name##4, access ".u32") \
  KILN_DEVICE kiln_b64 name##8(const void* at, bool on) { \
    kiln_b64 v = {0, 0}; \
    asm volatile(KILN_IF("%3", access ".v2.u32 {%0, %1}, [%2]") \
                 : "+r"(v.x), "+r"(v.y) : "l"(at), "r"((u32)on)); \
    return v; \
  } \
  KILN_DEVICE kiln_b128 name##16(const void* at, bool on) { \
    kiln_b128 v = {0, 0, 0, 0}; \
    asm volatile(KILN_IF("%5", access ".v4.u32 {%0, %1, %2, %3}, [%4]") \
                 : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(at), "r"((u32)on)); \
    return v; \
  }
KILN_LOADS(kiln_load, "ld.global")
KILN_LOADS(kiln_fetch, "ld.global.nc")
KILN_LOADS(kiln_stream, "ld.global.cs")
KILN_DEVICE void kiln_prefetch(const void* at, bool on) {
  asm volatile(KILN_IF("%1", "prefetch.global.L2 [%0]") :: "l"(at), "r"((u32)on));
}
#define KILN_STORE_WORD(name, access) \
  KILN_DEVICE void name(void* at, bool on, u32 x) { \
    asm volatile(KILN_IF("%1", access " [%0], %2") :: "l"(at), "r"((u32)on), "r"(x)); \
  }
KILN_STORE_WORD(kiln_store1, "st.global.u8")
KILN_STORE_WORD(kiln_store2, "st.global.u16")
KILN_STORE_WORD(kiln_store4, "st.global.u32")
KILN_DEVICE void kiln_store8(void* at, bool on, u32 x, u32 y) {
  asm volatile(KILN_IF("%1", "st.global.v2.u32 [%0], {%2, %3}")
               :: "l"(at), "r"((u32)on), "r"(x), "r"(y));
}
KILN_DEVICE void kiln_store16(void* at, bool on, u32 x, u32 y, u32 z, u32 w) {
  asm volatile(KILN_IF("%1", "st.global.v4.u32 [%0], {%2, %3, %4, %5}")
               :: "l"(at), "r"((u32)on), "r"(x), "r"(y), "r"(z), "r"(w));
}

// NVRTC's time grows with the square of the calls that share a signature. These two are half of all
// calls, so each stretch of the source has its own.
template <int> struct kiln_stretch;
#define KILN_STRETCH (kiln_stretch<__LINE__ / 4096>*)0
template <class Stretch>
KILN_DEVICE float kiln_f32(u32 bits, Stretch*) { return __uint_as_float(bits); }
template <class Stretch>
KILN_DEVICE u32 kiln_f32_bits(float x, Stretch*) { return __float_as_uint(x); }
#define kiln_f32(bits) kiln_f32(bits, KILN_STRETCH)
#define kiln_f32_bits(x) kiln_f32_bits(x, KILN_STRETCH)
KILN_DEVICE double kiln_f64(u64 bits) { return __longlong_as_double((i64)bits); }
KILN_DEVICE u64 kiln_f64_bits(double x) { return (u64)__double_as_longlong(x); }

#define KILN_UNARY(name, result, r, operand, o, code) \
  KILN_DEVICE result name(operand a) { result v; asm(code : "=" r(v) : o(a)); return v; }
#define KILN_BINARY(name, result, r, operand, o, code) \
  KILN_DEVICE result name(operand a, operand b) { \
    result v; asm(code : "=" r(v) : o(a), o(b)); return v; \
  }

// Within 2 ulp. Subnormal operands and results count as zero.
KILN_UNARY(kiln_approx_exp2, float, "f", float, "f", "ex2.approx.ftz.f32 %0, %1;")
KILN_UNARY(kiln_approx_reciprocal, float, "f", float, "f", "rcp.approx.ftz.f32 %0, %1;")
// Within 2 ulp, subnormals included.
KILN_BINARY(kiln_approx_divide, float, "f", float, "f", "div.full.f32 %0, %1, %2;")
KILN_DEVICE float kiln_rsqrt(float x) { return rsqrtf(x); }
KILN_DEVICE float kiln_fast_log(float x) { return __logf(x); }
KILN_DEVICE float kiln_fast_sin(float x) { return __sinf(x); }
KILN_DEVICE float kiln_fast_cos(float x) { return __cosf(x); }

// Each digit of `order` chooses a byte: 0 to 3 of `a`, or 4 to 7 of `b`.
KILN_DEVICE u32 kiln_permute(u32 a, u32 b, u32 order) { return __byte_perm(a, b, order); }

// A word holds two 16-bit floats. kiln_pack_* round to nearest even, the first into the low half.
KILN_UNARY(kiln_f16_low, float, "f", u32, "r",
           "{ .reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l; }")
KILN_UNARY(kiln_f16_high, float, "f", u32, "r",
           "{ .reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, h; }")
KILN_BINARY(kiln_add_f16x2, u32, "r", u32, "r", "add.rn.f16x2 %0, %1, %2;")
KILN_BINARY(kiln_sub_f16x2, u32, "r", u32, "r", "sub.rn.f16x2 %0, %1, %2;")
KILN_BINARY(kiln_mul_f16x2, u32, "r", u32, "r", "mul.rn.f16x2 %0, %1, %2;")
#if __CUDA_ARCH__ >= 900
KILN_BINARY(kiln_add_bf16x2, u32, "r", u32, "r", "add.rn.bf16x2 %0, %1, %2;")
KILN_BINARY(kiln_sub_bf16x2, u32, "r", u32, "r", "sub.rn.bf16x2 %0, %1, %2;")
KILN_BINARY(kiln_mul_bf16x2, u32, "r", u32, "r", "mul.rn.bf16x2 %0, %1, %2;")
#endif
#if __CUDA_ARCH__ >= 900 || __CUDA_ARCH__ == 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ > 1200
#define KILN_CONVERTS_E4M3
KILN_DEVICE u32 kiln_convert_e4m3(u32 word, bool high) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(halves[high]));
  return word;
}
#endif
// The two float8s in one half of a word, as two float16s. An e5m2 is the upper byte of one.
KILN_DEVICE u32 kiln_widen_e5m2(u32 word, bool high) { return __byte_perm(word, 0, high ? 0x3424 : 0x1404); }
#if __CUDA_ARCH__ >= 800
KILN_BINARY(kiln_pack_f16, u32, "r", float, "f", "cvt.rn.f16x2.f32 %0, %2, %1;")
KILN_BINARY(kiln_pack_bf16, u32, "r", float, "f", "cvt.rn.bf16x2.f32 %0, %2, %1;")
// Adds to 4 of the sums of a 16 x 8 tile. The words each hold two terms of a row or a column.
#define KILN_TILE_PRODUCT(type) \
  KILN_DEVICE void kiln_tile_product_##type(float& s0, float& s1, float& s2, float& s3, u32 upper0, \
      u32 upper1, u32 lower0, u32 lower1, u32 column0, u32 column1) { \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32 {%0, %1, %2, %3}," \
                 " {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(s0), "+f"(s1), "+f"(s2), "+f"(s3) \
                 : "r"(upper0), "r"(lower0), "r"(upper1), "r"(lower1), "r"(column0), "r"(column1)); \
  }
KILN_TILE_PRODUCT(f16)
KILN_TILE_PRODUCT(bf16)
KILN_DEVICE u32 kiln_local(const void* at) { return (u32)__cvta_generic_to_shared(at); }
#define KILN_SQUARES(name, order) \
  KILN_DEVICE kiln_b128 name(const void* row) { \
    kiln_b128 v; \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(kiln_local(row)) : "memory"); \
    return v; \
  }
KILN_SQUARES(kiln_squares, "")
KILN_SQUARES(kiln_transposed_squares, ".trans")
// Starts to copy into shared memory. With no `bytes` it stores zeros.
template <int kSize>
KILN_DEVICE void kiln_copy(void* to, const void* from, u32 bytes) {
#define KILN_COPY(cache) asm volatile("cp.async." cache ".shared.global [%0], [%1], %2, %3;" \
    :: "r"(kiln_local(to)), "l"(from), "n"(kSize), "r"(bytes) : "memory")
  if constexpr (kSize == 16) KILN_COPY("cg"); else KILN_COPY("ca");
}
// The same for the first `count` elements. The instruction could take a part too, but
// compute-sanitizer holds it to have read the whole, which may reach past an allocation.
template <int kLanes, typename T>
KILN_DEVICE void kiln_copy_part(T* to, const T* from, int count) {
  if (count % kLanes == 0) return kiln_copy<kLanes * sizeof(T)>(to, from, count * sizeof(T));
  T parts[kLanes];
#pragma unroll
  for (int i = 0; i < kLanes; ++i) parts[i] = i < count ? ((const volatile T*)from)[i] : T();
#pragma unroll
  for (int i = 0; i < kLanes; ++i) to[i] = parts[i];
}
template <int kPending>
KILN_DEVICE void kiln_await_copies() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" :: "n"(kPending) : "memory");
}
// NaN if either operand is.
KILN_BINARY(kiln_min, float, "f", float, "f", "min.NaN.f32 %0, %1, %2;")
KILN_BINARY(kiln_max, float, "f", float, "f", "max.NaN.f32 %0, %1, %2;")
KILN_BINARY(kiln_min_f16x2, u32, "r", u32, "r", "min.NaN.f16x2 %0, %1, %2;")
KILN_BINARY(kiln_max_f16x2, u32, "r", u32, "r", "max.NaN.f16x2 %0, %1, %2;")
KILN_BINARY(kiln_min_bf16x2, u32, "r", u32, "r", "min.NaN.bf16x2 %0, %1, %2;")
KILN_BINARY(kiln_max_bf16x2, u32, "r", u32, "r", "max.NaN.bf16x2 %0, %1, %2;")
#else
KILN_BINARY(kiln_pack_f16, u32, "r", float, "f",
            "{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }")
#endif
)cuda";

constexpr const char* kHip =
    R"hip(#define KILN_DEVICE __device__ inline __attribute__((always_inline))
#define KILN_KERNEL(name, threads, resident, ...) \
  extern "C" __global__ void __launch_bounds__(threads) name(__VA_ARGS__)
#define KILN_SHARED(type, name, count) __shared__ __attribute__((aligned(16))) type name[count]
typedef u32 kiln_b64 __attribute__((ext_vector_type(2)));
typedef u32 kiln_b128 __attribute__((ext_vector_type(4)));

KILN_DEVICE u32 kiln_opaque(u32 x) { return x; }

KILN_DEVICE u32 kiln_thread() { return __builtin_amdgcn_workitem_id_x(); }
KILN_DEVICE u32 kiln_block() { return __builtin_amdgcn_workgroup_id_x(); }
KILN_DEVICE void kiln_barrier() { __syncthreads(); }
KILN_DEVICE void kiln_fence() { __threadfence_system(); }
KILN_DEVICE bool kiln_claim(u64* flag) { return __atomic_exchange_n(flag, 1ull, __ATOMIC_RELAXED) == 0; }
// Printing would need the host's services in every launch of the kernel.
KILN_DEVICE void kiln_trap(const char*) { __builtin_trap(); }
KILN_DEVICE u32 kiln_shuffle(u32 x, int mask) { return __shfl_xor((int)x, mask); }
KILN_DEVICE void kiln_wave_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
KILN_DEVICE void kiln_warp_barrier() { kiln_wave_barrier(); }
KILN_DEVICE u32 kiln_match(u32 x, int bits) {
  u64 peers = __ballot(1);
#pragma unroll
  for (int bit = 0; bit < bits; ++bit) {
    const bool set = (x & 1u << bit) != 0;
    const u64 votes = __ballot(set);
    peers &= set ? votes : ~votes;
  }
  const u64 earlier = (1ull << __lane_id()) - 1;
  return __builtin_popcountll(peers & earlier) | __builtin_popcountll(peers) << 8;
}

// As for CUDA. Source reaches the same bytes through several types, so these may alias.
#define KILN_ACCESSES(bytes, Word, Stored, value, ...) \
  typedef Stored __attribute__((may_alias)) kiln_stored##bytes; \
  KILN_DEVICE Word kiln_load##bytes(const void* at, bool on) { \
    return on ? (Word)*(const kiln_stored##bytes*)at : (Word)0; \
  } \
  KILN_DEVICE Word kiln_fetch##bytes(const void* at, bool on) { return kiln_load##bytes(at, on); } \
  KILN_DEVICE Word kiln_stream##bytes(const void* at, bool on) { return kiln_load##bytes(at, on); } \
  KILN_DEVICE void kiln_store##bytes(void* at, bool on, __VA_ARGS__) { \
    if (on) *(kiln_stored##bytes*)at = value; \
  }
KILN_DEVICE void kiln_prefetch(const void*, bool) {}
KILN_ACCESSES(1, u32, u8, x, u32 x)
KILN_ACCESSES(2, u32, u16, x, u32 x)
KILN_ACCESSES(4, u32, u32, x, u32 x)
KILN_ACCESSES(8, kiln_b64, kiln_b64, (kiln_b64{x, y}), u32 x, u32 y)
KILN_ACCESSES(16, kiln_b128, kiln_b128, (kiln_b128{x, y, z, w}), u32 x, u32 y, u32 z, u32 w)

KILN_DEVICE float kiln_f32(u32 bits) { return __builtin_bit_cast(float, bits); }
KILN_DEVICE double kiln_f64(u64 bits) { return __builtin_bit_cast(double, bits); }
KILN_DEVICE u32 kiln_f32_bits(float x) { return __builtin_bit_cast(u32, x); }
KILN_DEVICE u64 kiln_f64_bits(double x) { return __builtin_bit_cast(u64, x); }

KILN_DEVICE float kiln_approx_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
KILN_DEVICE float kiln_approx_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
KILN_DEVICE float kiln_approx_divide(float a, float b) { return a / b; }
KILN_DEVICE float kiln_rsqrt(float x) { return rsqrtf(x); }

KILN_DEVICE float kiln_f16_low(u32 pair) { return __builtin_bit_cast(_Float16, (u16)pair); }
KILN_DEVICE float kiln_f16_high(u32 pair) { return kiln_f16_low(pair >> 16); }
// The empty asm keeps the compiler from merging the rounding with the operation before it.
KILN_DEVICE u32 kiln_round_f16(float x) {
  asm("" : "+v"(x));
  return __builtin_bit_cast(u16, (_Float16)x);
}
KILN_DEVICE u32 kiln_pack_f16(float a, float b) { return kiln_round_f16(a) | kiln_round_f16(b) << 16; }
KILN_DEVICE u32 kiln_widen_e5m2(u32 word, bool high) {
  return high ? (word >> 8 & 0xff00u) | (word & 0xff000000u) : (word & 0xffu) << 8 | (word & 0xff00u) << 16;
}
KILN_DEVICE u32 kiln_mul_f16x2(u32 a, u32 b) {
  typedef _Float16 Pair __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(u32, __builtin_bit_cast(Pair, a) * __builtin_bit_cast(Pair, b));
}
)hip";

// For processors that have no such instructions.
constexpr const char* kInSoftware = R"(#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ < 800
KILN_DEVICE u32 kiln_round_bf16(float x) {
  const u32 bits = kiln_f32_bits(x);
  return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}
KILN_DEVICE u32 kiln_pack_bf16(float a, float b) {
  return kiln_round_bf16(a) | kiln_round_bf16(b) << 16;
}
KILN_DEVICE float kiln_min(float a, float b) { return a < b || a != a ? a : b; }
KILN_DEVICE float kiln_max(float a, float b) { return a > b || a != a ? a : b; }
#endif
)";

constexpr const char* kPortable = R"(
// Rounds down. Any divisor is safe, though zero gives no meaningful result.
#define KILN_FLOOR_DIV(I, U, bits) \
  KILN_DEVICE I kiln_floor_div##bits(I a, I b) { \
    const U n = b < 0 ? -(U)a : a, d = b < 0 ? -(U)b : b, sign = (I)n >> (bits - 1); \
    return (n ^ sign) / (d ? d : 1) ^ sign; \
  }
KILN_FLOOR_DIV(i32, u32, 32)
KILN_FLOOR_DIV(i64, u64, 64)

// n * reciprocal >> 63. That is n / d for n < 2^31, if the reciprocal is 2^63 / d + 1.
KILN_DEVICE u32 kiln_divide(u32 n, u64 reciprocal) {
  return kiln_opaque((n * (reciprocal >> 32) + (n * (reciprocal & 0xffffffffu) >> 32)) >> 31);
}

KILN_DEVICE u32 kiln_widen_e4m3(u32 word, bool high) {
#ifdef KILN_CONVERTS_E4M3
  return kiln_convert_e4m3(word, high);
#else
  // With a zero bit put before its exponent, it is a float16 that is 256 times too small. Only the
  // NaN carries into that bit.
  const u32 upper = kiln_widen_e5m2(word, high), magnitude = upper >> 1 & 0x3f803f80u;
  const u32 nan = (magnitude + 0x00800080u) & 0x40004000u;
  return kiln_mul_f16x2((upper & 0x80008000u) | nan | magnitude, 0x5c005c00u);
#endif
}

KILN_DEVICE u64 kiln_power(u64 base, u64 exponent) {
  u64 power = 1;
  for (; exponent; exponent >>= 1, base *= base) power *= exponent & 1 ? base : 1;
  return power;
}

// The record is a KilnFault, in the host's memory. One thread describes the fault. The others give
// it time before they trap, but not for ever: they may be in its warp.
KILN_DEVICE void kiln_fault(volatile i64* record, i64 value, i64 extent, int status = 0,
                            const char* message = "index out of range") {
  if (!record[0]) {
    if (kiln_claim((u64*)record + 4)) {
      record[1] = value;
      record[2] = extent;
      record[3] = status;
      volatile char* to = (volatile char*)(record + 6);
#pragma unroll 1
      for (const char* from = message; status && (*to++ = *from, *from); ++from) {}
    } else {
#pragma unroll 1
      for (int tries = 0; tries < 4096 && !record[0]; ++tries) {}
    }
    kiln_fence();
    record[0] = 1;
    kiln_fence();
  }
  if (record[5]) kiln_trap(message);
}
)";

}  // namespace

std::string GpuPrelude(const Target& target) {
  return absl::StrCat(kTypes, "\n#ifndef KILN_SIMULATOR\n",
                      target.kind == DeviceKind::kHip ? kHip : kCuda, kInSoftware, "#endif\n",
                      kPortable, GpuAtomics(target));
}

}  // namespace kiln
