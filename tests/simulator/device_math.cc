// The arithmetic of device.h, with the GPU's treatment of NaN, zero and subnormals.

#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>

#include "tests/simulator/device.h"

namespace {

constexpr unsigned kNan16 = 0x7fff;

float Flush(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x; }

unsigned RoundToF16(float x) {
  return std::isnan(x) ? kNan16 : std::bit_cast<uint16_t>(static_cast<_Float16>(x));
}

unsigned RoundToBf16(float x) {
  const auto bits = std::bit_cast<unsigned>(x);
  return std::isnan(x) ? kNan16 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float FromE4m3(unsigned byte) {
  const int exponent = static_cast<int>(byte >> 3 & 15);
  const auto fraction = static_cast<float>(byte & 7);
  if (exponent == 15 && fraction == 7) return NAN;
  const float size =
      exponent == 0 ? std::ldexp(fraction, -9) : std::ldexp(8 + fraction, exponent - 10);
  return (byte & 0x80) != 0 ? -size : size;
}

// float32 has more than twice the bits of either type, so rounding twice is harmless.
template <typename Operation>
unsigned OnF16Pairs(unsigned a, unsigned b, Operation operation) {
  return kiln_pack_f16(operation(kiln_f16_low(a), kiln_f16_low(b)),
                       operation(kiln_f16_high(a), kiln_f16_high(b)));
}

template <typename Operation>
unsigned OnBf16Pairs(unsigned a, unsigned b, Operation operation) {
  return kiln_pack_bf16(
      operation(std::bit_cast<float>(a << 16), std::bit_cast<float>(b << 16)),
      operation(std::bit_cast<float>(a & 0xffff0000), std::bit_cast<float>(b & 0xffff0000)));
}

}  // namespace

float kiln_approx_exp2(float x) { return Flush(std::exp2(Flush(x))); }
float kiln_approx_reciprocal(float x) { return Flush(1 / Flush(x)); }
float kiln_approx_divide(float a, float b) { return a / b; }
float kiln_fast_log(float x) { return std::log(x); }
float kiln_fast_sin(float x) { return std::sin(x); }
float kiln_fast_cos(float x) { return std::cos(x); }
float kiln_rsqrt(float x) { return static_cast<float>(1 / std::sqrt(double{x})); }

float kiln_min(float a, float b) {
  if (std::isunordered(a, b)) return NAN;
  return a < b || (a == b && std::signbit(a)) ? a : b;
}

float kiln_max(float a, float b) {
  if (std::isunordered(a, b)) return NAN;
  return a > b || (a == b && !std::signbit(a)) ? a : b;
}

float kiln_f16_low(unsigned pair) { return std::bit_cast<_Float16>(static_cast<uint16_t>(pair)); }
float kiln_f16_high(unsigned pair) { return kiln_f16_low(pair >> 16); }
unsigned kiln_pack_f16(float low, float high) { return RoundToF16(low) | RoundToF16(high) << 16; }
unsigned kiln_pack_bf16(float low, float high) {
  return RoundToBf16(low) | RoundToBf16(high) << 16;
}

unsigned kiln_convert_e4m3(unsigned word, bool high) {
  const unsigned pair = high ? word >> 16 : word;
  return kiln_pack_f16(FromE4m3(pair), FromE4m3(pair >> 8));
}

unsigned kiln_widen_e5m2(unsigned word, bool high) {
  const unsigned pair = high ? word >> 16 : word;
  return (pair & 0xff) << 8 | (pair & 0xff00) << 16;
}

unsigned kiln_add_f16x2(unsigned a, unsigned b) { return OnF16Pairs(a, b, std::plus()); }
unsigned kiln_sub_f16x2(unsigned a, unsigned b) { return OnF16Pairs(a, b, std::minus()); }
unsigned kiln_mul_f16x2(unsigned a, unsigned b) { return OnF16Pairs(a, b, std::multiplies()); }
unsigned kiln_min_f16x2(unsigned a, unsigned b) { return OnF16Pairs(a, b, kiln_min); }
unsigned kiln_max_f16x2(unsigned a, unsigned b) { return OnF16Pairs(a, b, kiln_max); }
unsigned kiln_min_bf16x2(unsigned a, unsigned b) { return OnBf16Pairs(a, b, kiln_min); }
unsigned kiln_max_bf16x2(unsigned a, unsigned b) { return OnBf16Pairs(a, b, kiln_max); }
unsigned kiln_add_bf16x2(unsigned a, unsigned b) { return OnBf16Pairs(a, b, std::plus()); }
unsigned kiln_sub_bf16x2(unsigned a, unsigned b) { return OnBf16Pairs(a, b, std::minus()); }
unsigned kiln_mul_bf16x2(unsigned a, unsigned b) { return OnBf16Pairs(a, b, std::multiplies()); }
