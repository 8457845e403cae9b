#include "codegen/gpu/atomics.h"

#include "absl/strings/str_cat.h"

namespace kiln {
namespace {

// kiln_compare_swap() stores `desired` if memory holds `expected`, and returns what it held.
constexpr const char* kCudaAtomics = R"cuda(
KILN_DEVICE u32 kiln_compare_swap(u32* at, u32 expected, u32 desired) { return atomicCAS(at, expected, desired); }
KILN_DEVICE u64 kiln_compare_swap(u64* at, u64 expected, u64 desired) { return atomicCAS(at, expected, desired); }
template <class Part>
KILN_DEVICE Part kiln_compare_swap(Part* at, Part expected, Part desired) {
  u32* const word = (u32*)((u64)at & ~3ull);
  const u32 shift = 8 * ((u32)(u64)at & 3);
  u32 seen = *(volatile u32*)word;
  while ((Part)(seen >> shift) == expected) {
    const u32 before = seen;
    seen = atomicCAS(word, before, before ^ (u32)(expected ^ desired) << shift);
    if (seen == before) break;
  }
  return (Part)(seen >> shift);
}
template <class T> KILN_DEVICE T kiln_peek(T* at) { return *(volatile T*)at; }
KILN_DEVICE u64 kiln_ticket(u64* at) { return atomicAdd(at, 1ull); }
KILN_DEVICE void kiln_pause() {}
template <class T> KILN_DEVICE void kiln_atomic_add(T* at, T x) { atomicAdd(at, x); }
KILN_DEVICE void kiln_atomic_add(i64* at, i64 x) { atomicAdd((u64*)at, (u64)x); }
#define kiln_shared_add kiln_atomic_add
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
#define KILN_HAS_WIDE_ATOMICS
KILN_DEVICE void kiln_atomic_add_x4(float* at, float x, float y, float z, float w) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" :: "l"(at), "f"(x), "f"(y), "f"(z), "f"(w));
}
KILN_DEVICE void kiln_atomic_add_f16_x2(u16* at, u32 pair) {
  asm volatile("red.global.add.noftz.f16x2 [%0], %1;" :: "l"(at), "r"(pair));
}
KILN_DEVICE void kiln_atomic_add_bf16_x2(u16* at, u32 pair) {
  asm volatile("red.global.add.noftz.bf16x2 [%0], %1;" :: "l"(at), "r"(pair));
}
#endif
)cuda";

constexpr const char* kHipAtomics = R"hip(
template <class T>
KILN_DEVICE T kiln_compare_swap(T* at, T expected, T desired) {
  __hip_atomic_compare_exchange_strong(at, &expected, desired, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                       __HIP_MEMORY_SCOPE_AGENT);
  return expected;
}
template <class T>
KILN_DEVICE T kiln_peek(T* at) { return __hip_atomic_load(at, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
KILN_DEVICE u64 kiln_ticket(u64* at) {
  return __hip_atomic_fetch_add(at, 1ull, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
KILN_DEVICE void kiln_pause() { __builtin_amdgcn_s_sleep(1); }
template <class T>
KILN_DEVICE void kiln_atomic_add(T* at, T x) {
  __hip_atomic_fetch_add(at, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
#define kiln_shared_add kiln_atomic_add
)hip";

constexpr const char* kPortableAtomics = R"(
#define KILN_COMBINER(name, value) \
  struct name { template <class T> static KILN_DEVICE T of(T a, T b) { return (T)(value); } };
KILN_COMBINER(kiln_sum_of, a + b)
KILN_COMBINER(kiln_product_of, a * b)
KILN_COMBINER(kiln_min_of, a <= b || a != a ? a : b)
KILN_COMBINER(kiln_max_of, a >= b || a != a ? a : b)

// Most new values leave a minimum or a maximum as it is, and then cost only a load.
template <class Bits, class Next>
KILN_DEVICE void kiln_update(Bits* at, Next next) {
  for (Bits held = kiln_peek(at);;) {
    const Bits expected = held, desired = (Bits)next(held);
    if (desired == expected || (held = kiln_compare_swap(at, expected, desired)) == expected) return;
  }
}
#define KILN_ATOMIC(name, T, Value, Bits, next) \
  template <class C> KILN_DEVICE void name(T* at, Value x) { \
    kiln_update((Bits*)at, [x](Bits held) { return next; }); \
  }
#define KILN_INTEGER_ATOMICS(bits) \
  KILN_ATOMIC(kiln_atomic, i##bits, i##bits, u##bits, C::of((i##bits)held, x)) \
  KILN_ATOMIC(kiln_atomic, u##bits, u##bits, u##bits, C::of(held, x))
KILN_INTEGER_ATOMICS(8)
KILN_INTEGER_ATOMICS(16)
KILN_INTEGER_ATOMICS(32)
KILN_INTEGER_ATOMICS(64)
KILN_ATOMIC(kiln_atomic, float, float, u32, kiln_f32_bits(C::of(kiln_f32(held), x)))
KILN_ATOMIC(kiln_atomic, double, double, u64, kiln_f64_bits(C::of(kiln_f64(held), x)))
KILN_ATOMIC(kiln_atomic_f16, u16, u32, u16, kiln_pack_f16(C::of(kiln_f16_low(held), kiln_f16_low(x)), 0))
KILN_ATOMIC(kiln_atomic_bf16, u16, u32, u16,
            kiln_pack_bf16(C::of(kiln_f32((u32)held << 16), kiln_f32(x << 16)), 0))

#ifndef KILN_HAS_WIDE_ATOMICS
KILN_DEVICE void kiln_atomic_add_x4(float* at, float x, float y, float z, float w) {
  kiln_atomic_add(at, x), kiln_atomic_add(at + 1, y), kiln_atomic_add(at + 2, z), kiln_atomic_add(at + 3, w);
}
KILN_DEVICE void kiln_atomic_add_f16_x2(u16* at, u32 pair) {
  kiln_atomic_f16<kiln_sum_of>(at, pair), kiln_atomic_f16<kiln_sum_of>(at + 1, pair >> 16);
}
KILN_DEVICE void kiln_atomic_add_bf16_x2(u16* at, u32 pair) {
  kiln_atomic_bf16<kiln_sum_of>(at, pair), kiln_atomic_bf16<kiln_sum_of>(at + 1, pair >> 16);
}
#endif
)";

}  // namespace

std::string GpuAtomics(const Target& target) {
  return absl::StrCat("\n#ifndef KILN_SIMULATOR",
                      target.kind == DeviceKind::kHip ? kHipAtomics : kCudaAtomics, "#endif\n",
                      kPortableAtomics);
}

}  // namespace kiln
