// Conversions between number formats, as the cvt instructions do them.
#include <cfenv>

#include "machine.h"

// A finite value of a format with that many bits of exponent and fraction.
static float decode_finite(u32 bits, int exponent_bits, int fraction_bits) {
  const int width = exponent_bits + fraction_bits, bias = (1 << (exponent_bits - 1)) - 1;
  const float scale = bits_as<float>((u32)(254 - bias) << 23);
  const float magnitude = bits_as<float>((bits & ((1 << width) - 1)) << (23 - fraction_bits)) * scale;
  return bits >> width & 1 ? -magnitude : magnitude;
}

// Rounds to nearest even. Magnitudes that pass the code `limit` become it.
static u32 encode(float x, int exponent_bits, int fraction_bits, u32 limit) {
  const int width = exponent_bits + fraction_bits, least = 2 - (1 << (exponent_bits - 1));
  if (x != x) return (1 << width) - 1;
  const int exponent = std::max((int)(bits_as<u32>(x) >> 23 & 255) - 127, least);
  const double steps = std::rint(std::fabs(x) * bits_as<double>((u64)(1023 + fraction_bits - exponent) << 52));
  return std::signbit(x) << width | (u32)std::min<double>(((exponent - least) << fraction_bits) + steps, limit);
}

float shim_widen_f16(u16 bits) {
  if ((bits & 0x7C00) != 0x7C00) return decode_finite(bits, 5, 10);
  return bits & 0x3FF ? NAN : bits >> 15 ? -INFINITY : INFINITY;
}

float shim_widen_e4m3(u8 bits) { return (bits & 0x7F) == 0x7F ? NAN : decode_finite(bits, 4, 3); }

u16 shim_to_f16(float x) { return encode(x, 5, 10, 0x7C00); }
u16 shim_to_bf16(float x) { return encode(x, 8, 7, 0x7F80); }
u8 shim_to_e4m3(float x) { return encode(x, 4, 3, 0x7E); }
u8 shim_to_e5m2(float x) { return encode(x, 5, 2, 0x7B); }
unsigned pair_f16(float low, float high) { return shim_to_f16(low) | (u32)shim_to_f16(high) << 16; }
unsigned pair_bf16(float low, float high) { return shim_to_bf16(low) | (u32)shim_to_bf16(high) << 16; }

// Rounded to odd, so that narrowing it rounds once. It is exact if rounding down and up agree.
float shim_fma_odd(float a, float b, float c) {
  const auto rounded = [=](int mode) {
    volatile float x = a, result;
    fesetround(mode), result = std::fma(x, b, c), fesetround(FE_TONEAREST);
    return (float)result;
  };
  const float down = rounded(FE_DOWNWARD);
  return bits_as<u32>(down) % 2 ? down : rounded(FE_UPWARD);
}

float widen(ShimType type, u32 bits) {
  switch (type) {
    case ShimType::f16: return shim_widen_f16(bits);
    case ShimType::bf16: return bits_as<float>(bits << 16);
    case ShimType::tf32: return bits_as<float>(bits & ~0x1FFFu);
    case ShimType::e4m3: return shim_widen_e4m3(bits);
    case ShimType::e5m2: return shim_widen_f16(bits << 8);
    case ShimType::s8: return (int8_t)bits;
    case ShimType::u8: return bits;
    default: fail("an MMA has no such operand type");
  }
}

u64 shim_truncate(double x, int bits, bool is_signed) {
  const u64 greatest = ~0ull >> (64 - bits + is_signed);
  const double end = std::ldexp(1., bits - is_signed);
  if (x != x) return 0;
  if (x >= end) return greatest;
  if (!is_signed) return x > 0 ? (u64)x : 0;
  return x <= -end ? ~greatest : (u64)(long)x;
}

float max_f32(float a, float b) { return a != a || b != b ? NAN : a > b || (a == b && std::signbit(b)) ? a : b; }
float min_f32(float a, float b) { return -max_f32(-a, -b); }
