// Helpers for single elements. Blank lines separate them, and a kernel's source takes only those that it
// names; $T stands for any element type. Selects stand in for branches, so that loops of them vectorise.

INLINE u64 bits_of_$T($T x) { return (union { $T from; $U to; }){x}.to; }

INLINE $T from_bits_$T($U bits) { return (union { $U from; $T to; }){bits}.to; }

INLINE u32 float_bits(float x) { return (union { float from; u32 to; }){x}.to; }

INLINE float widen_bf16(bf16 x) { return from_bits_float((u32)x << 16); }

INLINE bf16 to_bf16(float x) {
  const u32 bits = float_bits(x);
  return (x != x ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// The magnitude of a narrow float with `digits` bits of mantissa, as if every exponent were a finite one.
INLINE float widen_magnitude(u32 bits, int digits, int bias) {
  const float normal = from_bits_float((bits << (23 - digits)) + ((u32)(127 - bias) << 23));
  const float subnormal = (float)(int)bits * from_bits_float((u32)(128 - bias - digits) << 23);
  return bits >> digits ? normal : subnormal;
}

// The reverse, rounding to even. Adding a large number makes the hardware round a subnormal.
INLINE u32 narrow_magnitude(float x, int digits, int bias) {
  const u32 bits = float_bits(x), dropped = 23 - digits, large = (u32)(151 - bias - digits) << 23;
  const u32 normal = (bits - ((u32)(127 - bias) << 23) + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
  const u32 subnormal = float_bits(x + from_bits_float(large)) - large;
  return bits < (u32)(128 - bias) << 23 ? subnormal : normal;
}

INLINE float widen_f16(f16 x) {
  const u32 bits = x, size = bits & 0x7FFF, finite = float_bits(widen_magnitude(size, 10, 15));
  return from_bits_float(finite | (size >= 0x7C00 ? 0x7F800000 : 0) | (bits & 0x8000) << 16);
}

INLINE f16 to_f16(float x) {
  const u32 size = narrow_magnitude(fabsf(x), 10, 15), capped = size < 0x7C00 ? size : 0x7C00;
  return capped | (x != x ? 0x200 : 0) | (float_bits(x) >> 16 & 0x8000);
}

INLINE float widen_e5m2(e5m2 x) { return widen_f16((f16)(x << 8)); }

INLINE e5m2 to_e5m2(float x) {
  const u32 size = narrow_magnitude(fabsf(x), 2, 15), capped = size < 0x7B ? size : 0x7B;
  return (x != x ? 0x7E : capped) | (float_bits(x) >> 24 & 0x80);
}

INLINE float widen_e4m3(e4m3 x) {
  const u32 bits = x, size = bits & 0x7F, finite = float_bits(widen_magnitude(size, 3, 7));
  return from_bits_float((size == 0x7F ? 0x7FC00000 : finite) | (bits & 0x80) << 24);
}

INLINE e4m3 to_e4m3(float x) {
  const u32 size = narrow_magnitude(fabsf(x), 3, 7), capped = size < 0x7E ? size : 0x7E;
  return (x != x ? 0x7F : capped) | (float_bits(x) >> 24 & 0x80);
}

INLINE i64 truncate_i64(double x) { return x != x ? 0 : x >= 0x1p63 ? INT64_MAX : x <= -0x1p63 ? INT64_MIN : (i64)x; }

INLINE u64 truncate_u64(double x) { return x >= 0x1p64 ? UINT64_MAX : x > 0 ? (u64)x : 0; }

INLINE $T lesser_$T($T a, $T b) { const $T least = a < b ? a : b; return a != a ? a : least; }

INLINE $T greater_$T($T a, $T b) { const $T most = a > b ? a : b; return a != a ? a : most; }

INLINE float min_f32(float a, float b) { return lesser_float(a, b); }

INLINE float max_f32(float a, float b) { return greater_float(a, b); }

INLINE $T magnitude_$T($T x) { return x < 0 ? ($T)(0 - ($U)x) : x; }

INLINE int extent(i64 start, i64 limit, int capacity) {
  return limit <= start ? 0 : (u64)limit - (u64)start < (u64)capacity ? (int)(limit - start) : capacity;
}

INLINE $T floor_mod_$T($T a, $T b) {
  if (b == 0 || (b < 0 && b == ($T)-1)) return 0;
  const $T rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

INLINE $T floor_div_$T($T a, $T b) {
  if (b == 0 || (b < 0 && b == ($T)-1)) return b == 0 ? 0 : ($T)(0 - ($U)a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static $T float_mod_$T($T a, $T b) {
  const $T rest = fmod(a, b);
  return rest == 0 ? ($T)copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

// The quotient that goes with the remainder above; floor(a / b) can be one too high.
static $T float_div_$T($T a, $T b) {
  if (b == 0) return a / b;
  const $T rest = fmod(a, b), q = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0)), whole = floor(q);
  return q == 0 ? ($T)copysign(0, a / b) : whole + (q - whole > ($T)0.5);
}

static $T integer_power_$T($T base, $T exponent) {
  if (exponent < 0) return base == 1 || (base == ($T)-1 && exponent % 2 == 0) ? 1 : base == ($T)-1 ? base : 0;
  u64 result = 1, square = base;
  for (u64 left = exponent; left; left >>= 1, square *= square) result *= left & 1 ? square : 1;
  return ($T)result;
}

INLINE $T shift_left_$T($T x, $T by) { return ($U)by < 8 * sizeof x ? ($T)(($U)x << by) : 0; }

INLINE $T shift_right_$T($T x, $T by) { return ($U)by < 8 * sizeof x ? x >> by : x < 0 ? ($T)-1 : 0; }

// NaN is the greatest.
INLINE bool comes_before_$T($T x, $T y, bool descending) {
  const $T a = descending ? y : x, b = descending ? x : y;
  return (a < b) | ((b != b) & (a == a));
}

// Lists the indices of the keys that may be among the first `wanted`, and counts them. Keys are dealt into at
// least `wanted` piles, and none after the worst of the piles' best can be. `keys` has room for twice the count.
INLINE i64 contenders_$T($T *keys, int *order, i64 count, i64 wanted, bool descending) {
  const i64 piles = (wanted + 7) / 8 * 8;
  if (count < 4 * piles) {
    for (int i = 0; i < count; i++) order[i] = i;
    return count;
  }
  $T *restrict best = keys + count;
  for (i64 j = 0; j < piles; j++) best[j] = keys[j];
  for (i64 i = piles; i + piles <= count; i += piles)
    for (i64 j = 0; j < piles; j++) best[j] = comes_before_$T(keys[i + j], best[j], descending) ? keys[i + j] : best[j];
  $T bar = best[0];
  for (i64 j = 1; j < piles; j++) bar = comes_before_$T(bar, best[j], descending) ? best[j] : bar;
  i64 found = 0, kept = 0, ties = 0;
  for (int i = 0; i < count; i++) order[found] = i, found += !comes_before_$T(bar, keys[i], descending);
  for (i64 i = 0; i < found; i++)
    if (comes_before_$T(keys[order[i]], bar, descending) || ties++ < wanted) order[kept++] = order[i];
  return kept;
}

// A stable merge sort of `count` indices of `keys`. `order` holds them, has room for as many again, and has
// the result in one of its halves.
static const int *sorted_order_$T(const $T *keys, int *order, i64 count, bool descending) {
  int *from = order, *to = order + count;
  for (i64 width = 1; width < count; width *= 2) {
    for (i64 start = 0; start < count; start += 2 * width) {
      const i64 middle = lesser_i64(start + width, count), stop = lesser_i64(middle + width, count);
      i64 left = start, right = middle, at = start;
      while (left < middle && right < stop) {
        const bool overtakes = comes_before_$T(keys[from[right]], keys[from[left]], descending);
        to[at++] = from[overtakes ? right : left];
        right += overtakes, left += !overtakes;
      }
      while (left < middle) to[at++] = from[left++];
      while (right < stop) to[at++] = from[right++];
    }
    int *const merged = to;
    to = from, from = merged;
  }
  return from;
}

INLINE u64 multiply_wide(u32 a, u32 b) { return (u64)a * b; }
