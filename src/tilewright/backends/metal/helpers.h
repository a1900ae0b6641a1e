// Metal's helpers, in MSL 3.1. Blank lines separate them, and a kernel's source takes only those that it names.
// The standard library's names are always qualified, since some of ours are the same.

#define DEVICE inline __attribute__((always_inline))

typedef long i64;

typedef ulong u64;

typedef half f16;

typedef bfloat bf16;

DEVICE float widen_f16(f16 x) { return (float)x; }

DEVICE f16 to_f16(float x) { return (f16)x; }

DEVICE float widen_bf16(bf16 x) { return bit_cast<float>((u32)bits_of(x) << 16); }

DEVICE bf16 to_bf16(float x) { return (bf16)x; }

DEVICE u32 pair_f16(float low, float high) { return bits_of(to_f16(low)) | (u32)bits_of(to_f16(high)) << 16; }

DEVICE u32 pair_bf16(float low, float high) { return bits_of(to_bf16(low)) | (u32)bits_of(to_bf16(high)) << 16; }

DEVICE float widen_e5m2(e5m2 x) { return widen_f16(from_bits<f16>(x.bits << 8)); }

// To i64 or u64, saturating, and with 0 for NaN.
template <class To> DEVICE To truncate(float x) {
  const bool is_signed = (To)-1 < 0;
  const float end = is_signed ? 9223372036854775808.0f : 18446744073709551616.0f;
  const To greatest = ~(u64)0 >> is_signed;
  return x != x ? 0 : x >= end ? greatest : x <= (is_signed ? -end : 0) ? ~greatest : (To)x;
}

// The standard library's max and min drop NaN.
DEVICE float max_f32(float a, float b) { return greater(a, b); }

DEVICE float min_f32(float a, float b) { return lesser(a, b); }

DEVICE float powf(float x, float y) { return metal::precise::pow(x, y); }

DEVICE float fmaf(float x, float y, float z) { return metal::fma(x, y, z); }

DEVICE float flushed(float x) { return fabsf(x) < 1.17549435e-38f ? x * 0 : x; }

DEVICE float exp2_ftz_f32(float x) { return flushed(exp2f(x)); }

DEVICE float reciprocal_f32(float x) { return 1 / x; }

DEVICE float reciprocal_ftz_f32(float x) { return flushed(1 / flushed(x)); }

DEVICE float fmod(float x, float y) { return metal::precise::fmod(x, y); }

DEVICE float copysign(float x, float y) { return metal::copysign(x, y); }

DEVICE float floor(float x) { return metal::floor(x); }

// Metal has no log1p. The quotient undoes the rounding of the sum.
DEVICE float log1pf(float x) {
  const float sum = 1 + x;
  return sum == 1 ? x : sum - 1 == x ? logf(sum) : logf(sum) * (x / (sum - 1));
}

// Metal has no expm1. Near 0, where exp(x) - 1 cancels, this is the Taylor series.
DEVICE float expm1f(float x) {
  float sum = 1;
  for (int n = 9; n > 1; n--) sum = fmaf(sum, x * (1.0f / n), 1);
  return fabsf(x) < 0.625f ? x * sum : expf(x) - 1;
}

// Metal has no erf. These are least-squares fits of erf(x) / x below 1, and of log(erfc(x)) from 1 to 4.
DEVICE float erff(float x) {
  const float size = lesser(fabsf(x), 4.0f), s = x * x, t = size - 1;
  if (size < 1)
    return x * (1.1283791f + s * (-0.37612626f + s * (0.11283597f + s * (-0.026854329f + s * (0.005189312f
        + s * (-0.0008018855f + s * 7.8824974e-05f))))));
  const float tail = -1.8496056f + t * (-2.6389675f + t * (-0.843107f + t * (-0.041563988f + t * (0.01004751f
      + t * (-0.002013065f + t * (0.00029007543f + t * -2.1790322e-05f))))));
  return copysign(1 - expf(tail), x);
}

DEVICE u64 multiply_wide(u32 a, u32 b) { return (u64)a * b; }

DEVICE int count_bits(u64 x) { return metal::popcount((u32)x) + metal::popcount((u32)(x >> 32)); }

DEVICE u32 shuffle_word(u32 word, int lane_mask) { return metal::simd_shuffle_xor(word, (u16)lane_mask); }

DEVICE u32 word_from(u32 word, int lane) { return metal::simd_shuffle(word, (u16)(lane & 31)); }

DEVICE void sync_threadgroup() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device); }

DEVICE void sync_simdgroup() { metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device); }

// Narrow elements stay packed in 32-bit registers from the load until their use.
template <class T> DEVICE T unpack(thread const u32 *words, int i) { return from_bits<T>(words[i * (int)sizeof(T) / 4] >> i * (int)sizeof(T) % 4 * 8); }

template <class T> DEVICE void pack(thread u32 *words, int i, T x) { words[i * (int)sizeof(T) / 4] |= (u32)bits_of(x) << i * (int)sizeof(T) % 4 * 8; }

template <int N, class T> DEVICE void scatter(thread T *to, Vector<N, T> v) {
#pragma unroll
  for (int j = 0; j < N; j++) to[j] = v.at[j];
}

template <int N, class T, class M> DEVICE void load_vector(thread T *to, device const M *from) { scatter<N, T>(to, *(device const Vector<N, T> *)from); }
template <int N, class T, class M> DEVICE void load_vector(thread T *to, threadgroup const M *from) { scatter<N, T>(to, *(threadgroup const Vector<N, T> *)from); }

template <class M, class V> DEVICE void store_vector(device M *to, V v) { *(device V *)to = v; }
template <class M, class V> DEVICE void store_vector(threadgroup M *to, V v) { *(threadgroup V *)to = v; }

// d += a @ b on 8 x 8 matrices, of each of which a lane gives its two elements.
DEVICE void multiply_matrices(thread float *d, thread const float *a, thread const float *b) {
  metal::simdgroup_float8x8 left, right, before, after;
  left.thread_elements()[0] = a[0], left.thread_elements()[1] = a[1];
  right.thread_elements()[0] = b[0], right.thread_elements()[1] = b[1];
  before.thread_elements()[0] = d[0], before.thread_elements()[1] = d[1];
  metal::simdgroup_multiply_accumulate(after, left, right, before);
  d[0] = after.thread_elements()[0], d[1] = after.thread_elements()[1];
}

// Gives what the word held. Metal's own may fail without reason, and is then tried again.
DEVICE u32 compare_and_swap(device u32 *at, u32 expected, u32 value) {
  u32 seen = expected;
  while (!metal::atomic_compare_exchange_weak_explicit((device metal::atomic<u32> *)at, &seen, value, metal::memory_order_relaxed, metal::memory_order_relaxed))
    if (seen != expected) break;
  return seen;
}

template <bool GREATEST> DEVICE float atomic_extreme(device float *at, float value) {
  for (u32 seen = 0;;) {
    const float held = bit_cast<float>(seen);
    const u32 found = compare_and_swap((device u32 *)at, seen, bits_of(GREATEST ? greater(held, value) : lesser(held, value)));
    if (found == seen) return held;
    seen = found;
  }
}

// Swaps the whole word that the element is half of. KIND 0 adds, 1 keeps the lesser and 2 the greater.
template <int KIND, class T> DEVICE T atomic_on_half(device T *at, T value) {
  const u32 upper = (u64)at / 2 % 2, shift = 16 * upper;
  for (u32 seen = 0;;) {
    const T held = from_bits<T>(seen >> shift);
    const float a = (float)held, b = (float)value;
    const T updated = (T)(KIND == 0 ? a + b : KIND == 1 ? lesser(a, b) : greater(a, b));
    const u32 found = compare_and_swap((device u32 *)(at - upper), seen, (seen & ~(0xFFFFu << shift)) | (u32)bits_of(updated) << shift);
    if (found == seen) return held;
    seen = found;
  }
}
