// Conversions of 8-bit floats in plain C++, for Metal and for CUDA chips that have no instructions for them.

// Rounds to nearest even, and saturates at LARGEST.
template <int MANTISSA, int BIAS, int LARGEST> DEVICE u8 float8_bits(float x) {
  if (x != x) return 0x7F;
  const u32 sign = bit_cast<u32>(x) >> 24 & 0x80, dropped = 23 - MANTISSA;
  const float size = lesser<float>(fabsf(x), LARGEST);
  if (size * (1 << (BIAS - 1)) < 1) return sign | (int)rintf(size * (1 << (BIAS - 1 + MANTISSA)));
  const u32 bits = bit_cast<u32>(size), rounded = bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1);
  return sign | ((rounded >> dropped) - ((127 - BIAS) << MANTISSA));
}

DEVICE e4m3 to_e4m3(float x) { return e4m3{float8_bits<3, 7, 448>(x)}; }

DEVICE e5m2 to_e5m2(float x) { return e5m2{float8_bits<2, 15, 57344>(x)}; }

// The same bits in a float16 have a bias that is 8 greater.
DEVICE float widen_e4m3(e4m3 x) {
  const int size = x.bits & 0x7F;
  return 256 * widen_f16(from_bits<f16>((x.bits & 0x80) << 8 | (size == 0x7F ? 0x7E00 : size << 7)));
}
