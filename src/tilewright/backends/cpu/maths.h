// float32 functions without calls or branches, so that loops of them vectorise. The format is that of
// scalars.h. Each is within a few units in the last place over its whole range.

INLINE float multiply_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// e^r * 2^n for |r| <= ln(2) / 2, where `shifted` is n + 1.5 * 2^23. Two factors reach the subnormals.
INLINE float scaled_exp(float r, float shifted) {
  float p = multiply_add(r, 1.0f / 5040, 1.0f / 720);
  p = multiply_add(p, r, 1.0f / 120);
  p = multiply_add(p, r, 1.0f / 24);
  p = multiply_add(p, r, 1.0f / 6);
  p = multiply_add(p, r, 0.5f);
  p = multiply_add(p, r, 1.0f);
  p = multiply_add(p, r, 1.0f);
  const u32 twice_biased = float_bits(shifted) - 0x4B400000 + 254, half = twice_biased >> 1;
  return p * from_bits_float(half << 23) * from_bits_float((twice_biased - half) << 23);
}

// `x` within bounds, or NaN. A mask does it, since compilers copy what follows a select of constants.
INLINE float clamped(float x, float low, float high) {
  const u32 below = -(u32)(x < low), above = -(u32)(x > high);
  return from_bits_float((float_bits(x) & ~(below | above)) | (float_bits(low) & below) | (float_bits(high) & above));
}

INLINE float exp_f32(float x) {
  x = clamped(x, -105.0f, 89.0f);
  const float shifted = multiply_add(x, 1.442695041f, 0x1.8p23f), n = shifted - 0x1.8p23f;
  // ln(2) in two parts, the first so short that its product is exact.
  return scaled_exp(multiply_add(n, -1.428606820e-6f, multiply_add(n, -0x1.62e4p-1f, x)), shifted);
}

INLINE float exp2_f32(float x) {
  x = clamped(x, -152.0f, 129.0f);
  const float shifted = x + 0x1.8p23f;
  return scaled_exp((x - (shifted - 0x1.8p23f)) * 0.6931471806f, shifted);
}

// Near 0, where exp(x) - 1 cancels, the Taylor series.
INLINE float expm1_f32(float x) {
  float p = multiply_add(x, 1.0f / 362880, 1.0f / 40320);
  p = multiply_add(multiply_add(p, x, 1.0f / 5040), x, 1.0f / 720);
  p = multiply_add(multiply_add(p, x, 1.0f / 120), x, 1.0f / 24);
  p = multiply_add(multiply_add(p, x, 1.0f / 6), x, 0.5f);
  const float near = x * multiply_add(p, x, 1.0f), far = exp_f32(x) - 1;
  return fabsf(x) < 0.625f ? near : far;
}

// `two * n + e * ln(m)`, where x is m * 2^n with m near 1. ln(m) is 2 atanh(s) for s = (m - 1) / (m + 1).
INLINE float scaled_log(float x, float two, float e) {
  const bool is_tiny = x < 0x1p-126f;
  const int offset = (int)(float_bits(is_tiny ? x * 0x1p24f : x) - 0x3F3504F3);
  const float n = (float)((offset >> 23) - (is_tiny ? 24 : 0)), f = from_bits_float((offset & 0x7FFFFF) + 0x3F3504F3) - 1;
  const float s = f / (f + 2), z = s * s;
  float p = multiply_add(z, 2.0f / 9, 2.0f / 7);
  p = multiply_add(p, z, 2.0f / 5);
  p = multiply_add(p, z, 2.0f / 3);
  const float result = multiply_add(n, two, e * multiply_add(s, multiply_add(p, z, -f), f));
  const float special = x == 0 ? -INFINITY : x < 0 ? NAN : x;
  return (x > 0) & (x < INFINITY) ? result : special;
}

INLINE float log_f32(float x) { return scaled_log(x, 0.6931471806f, 1.0f); }

INLINE float log2_f32(float x) { return scaled_log(x, 1.0f, 1.442695041f); }

// Near 0, where the form with exp cancels, a truncated continued fraction.
INLINE float tanh_f32(float x) {
  const float size = fabsf(x), z = x * x, e = exp_f32(2 * size);
  const bool is_small = size < 0.625f;
  const float above = is_small ? size * z * multiply_add(z, 14.0f, 315.0f) : 2.0f;
  const float below = is_small ? multiply_add(multiply_add(z, 15.0f, 420.0f), z, 945.0f) : e + 1;
  return copysignf((is_small ? size : 1.0f) - above / below, x);
}

// Fitted polynomials: below 1 for erf(x) / x - 1 in x^2, and from 1 to 4 for ln(1 - erf(x)) in x - 1.
INLINE float erf_f32(float x) {
  const float size = clamped(fabsf(x), 0.0f, 4.0f), z = size * size, t = size - 1;
  float p = multiply_add(z, 7.875875044e-5f, -8.016864281e-4f), q = multiply_add(t, 1.715686605e-4f, -1.772824056e-3f);
  p = multiply_add(p, z, 5.189087423e-3f), q = multiply_add(q, t, 9.817683560e-3f);
  p = multiply_add(p, z, -2.685421201e-2f), q = multiply_add(q, t, -4.145598706e-2f);
  p = multiply_add(p, z, 1.128359472e-1f), q = multiply_add(q, t, -8.431304254e-1f);
  p = multiply_add(p, z, -3.761262667e-1f), q = multiply_add(q, t, -2.638965581f);
  p = multiply_add(p, z, 1.283791658e-1f), q = multiply_add(q, t, -1.849605545f);
  const float near = multiply_add(p, size, size), far = 1 - exp_f32(q);
  return copysignf(size < 1 ? near : far, x);
}

INLINE float rsqrt_f32(float x) { return 1 / sqrtf(x); }

INLINE double rsqrt_f64(double x) { return 1 / sqrt(x); }

INLINE float flushed(float x) { return fabsf(x) < 0x1p-126f ? x * 0 : x; }

INLINE float exp2_ftz_f32(float x) { return flushed(exp2_f32(x)); }

INLINE float reciprocal_f32(float x) { return 1 / x; }

INLINE float reciprocal_ftz_f32(float x) { return flushed(1 / flushed(x)); }

// What rounding took from `sum`, which is a + b.
INLINE float sum_error(float a, float b, float sum) { return (a - (sum - (sum - a))) + (b - (sum - a)); }

// x * y + z, rounded to odd. Sums and products whose errors are kept tell on which side the exact result lies.
INLINE float fma_odd_f32(float x, float y, float z) {
  const float nearest = fmaf(x, y, z), product = x * y, rest = fmaf(x, y, -product);
  const float low = z + rest, high = product + low;
  const float error = high - nearest + sum_error(product, low, high) + sum_error(z, rest, low);
  const u32 is_inexact = fabsf(error) > 0, is_too_far = is_inexact & ((error < 0) != (nearest < 0));
  return from_bits_float((float_bits(nearest) - is_too_far) | is_inexact);
}
