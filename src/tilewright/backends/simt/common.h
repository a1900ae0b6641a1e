// Helpers that are the same in CUDA and in Metal, so none has a pointer or a lambda. Blank lines separate them,
// and a kernel's source takes only those that it names.

typedef signed char i8;

typedef short i16;

typedef unsigned char u8;

typedef unsigned short u16;

typedef unsigned u32;

struct e4m3 { u8 bits; };

struct e5m2 { u8 bits; };

// The unsigned integer that is as wide as a type.
template <int BYTES> struct Bits { typedef u64 type; };
template <> struct Bits<1> { typedef u8 type; };
template <> struct Bits<2> { typedef u16 type; };
template <> struct Bits<4> { typedef u32 type; };

template <class T> DEVICE typename Bits<sizeof(T)>::type bits_of(T x) { return bit_cast<typename Bits<sizeof(T)>::type>(x); }

template <class T> DEVICE T from_bits(u64 bits) { return bit_cast<T>((typename Bits<sizeof(T)>::type)bits); }

template <int N, class T> struct alignas(N * sizeof(T)) Vector { T at[N]; };

template <class T> DEVICE T lesser(T a, T b) { return a < b || a != a ? a : b; }

template <class T> DEVICE T greater(T a, T b) { return a > b || a != a ? a : b; }

template <class T> DEVICE T magnitude(T x) { return x < 0 ? (T)(0 - (u64)x) : x; }

template <class T> DEVICE int extent(T length, int capacity) { return length < 0 ? 0 : length < capacity ? (int)length : capacity; }

template <class T> DEVICE T floor_mod(T a, T b) {
  if (b == 0 || (b < 0 && b == (T)-1)) return 0;
  const T r = a % b;
  return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}

template <class T> DEVICE T floor_div(T a, T b) {
  if (b == 0 || (b < 0 && b == (T)-1)) return b == 0 ? 0 : (T)(0 - (u64)a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <class T> DEVICE T float_mod(T a, T b) {
  const T r = fmod(a, b);
  return r == 0 ? copysign((T)0, b) : (r < 0) != (b < 0) ? r + b : r;
}

// The quotient that goes with float_mod; floor(a / b) can be one too high.
template <class T> DEVICE T float_div(T a, T b) {
  if (b == 0) return a / b;
  const T r = fmod(a, b), q = (a - r) / b - (r != 0 && (r < 0) != (b < 0));
  return q == 0 ? copysign((T)0, a / b) : floor(q) + (q - floor(q) > (T)0.5);
}

template <class T> DEVICE T integer_power(T base, T exponent) {
  if (exponent < 0) return base == 1 || (base == (T)-1 && exponent % 2 == 0) ? 1 : base == (T)-1 ? base : 0;
  u64 result = 1, square = base;
  for (u64 left = exponent; left; left >>= 1, square *= square) result *= left & 1 ? square : 1;
  return (T)result;
}

template <class T> DEVICE T shift_left(T x, T by) { return (u64)by < 8 * sizeof(T) ? (T)((u64)x << by) : 0; }

template <class T> DEVICE T shift_right(T x, T by) { return (u64)by < 8 * sizeof(T) ? x >> by : x < 0 ? (T)-1 : 0; }

// Both values are computed first. A compiler may turn `?:` into branches, which cost more than they skip.
template <class T> DEVICE T choose(bool condition, T x, T y) { return condition ? x : y; }

// What the lane whose number differs in `lane_mask` holds.
template <class T> DEVICE T shuffle(T x, int lane_mask) {
  const u64 bits = bits_of(x), low = shuffle_word((u32)bits, lane_mask);
  return from_bits<T>(sizeof(T) == 8 ? low | (u64)shuffle_word((u32)(bits >> 32), lane_mask) << 32 : low);
}

// What the lane of this number, modulo 32, holds.
template <class T> DEVICE T shuffle_from(T x, int lane) {
  const u64 bits = bits_of(x), low = word_from((u32)bits, lane);
  return from_bits<T>(sizeof(T) == 8 ? low | (u64)word_from((u32)(bits >> 32), lane) << 32 : low);
}

template <class To, class From> DEVICE To bit_cast(From x) { union { From from; To to; } both = {x}; return both.to; }

// A byte offset in a swizzled array: bits 7 and up are folded into the number of the 16-byte chunk.
template <int BYTES> DEVICE int swizzle(int offset) { return offset ^ (offset >> 3 & (BYTES - 16)); }

// What rounding took from `sum`, which is a + b.
DEVICE float sum_error(float a, float b, float sum) { return (a - (sum - (sum - a))) + (b - (sum - a)); }

// x * y + z, rounded to odd. Sums and products whose errors are kept tell on which side the exact result lies.
DEVICE float fma_odd_f32(float x, float y, float z) {
  const float nearest = fmaf(x, y, z), product = x * y, rest = fmaf(x, y, -product);
  const float low = z + rest, high = product + low;
  const float error = high - nearest + sum_error(product, low, high) + sum_error(z, rest, low);
  const u32 is_inexact = fabsf(error) > 0, is_too_far = is_inexact & ((error < 0) != (nearest < 0));
  return from_bits<float>((bits_of(nearest) - is_too_far) | is_inexact);
}
