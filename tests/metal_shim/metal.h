// What emitted MSL sees in place of Metal's built-in types and standard library, on the CUDA shim's runtime.
// It has only what the specification lists, and `thread_elements`.
#pragma once

namespace shim {
#include "../shim/runtime/interface.h"
extern "C" int shim_simdgroup_place();
extern "C" void shim_simdgroup_multiply(float *d, const float *a, const float *b, const float *c);
}  // namespace shim

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned uint;
typedef unsigned long ulong;
struct alignas(16) uint4 { uint x, y, z, w; };

template <class To, class From> To as_type(From x) { return __builtin_bit_cast(To, x); }

struct half {
  ushort bits;
  half() = default;
  explicit half(float x) : bits(shim::shim_to_f16(x)) {}
  explicit operator float() const { return shim::shim_widen_f16(bits); }
};

struct bfloat {
  ushort bits;
  bfloat() = default;
  explicit bfloat(float x) : bits(shim::shim_to_bf16(x)) {}
  explicit operator float() const { return as_type<float>((uint)bits << 16); }
};

namespace metal {

#define SHIM_UNARY(name) inline float name(float x) { return __builtin_##name##f(x); }
#define SHIM_BINARY(name) inline float name(float x, float y) { return __builtin_##name##f(x, y); }
#define SHIM_MATHS \
  SHIM_UNARY(exp) SHIM_UNARY(exp2) SHIM_UNARY(log) SHIM_UNARY(log2) SHIM_UNARY(sqrt) SHIM_UNARY(sin) SHIM_UNARY(cos) \
  SHIM_UNARY(tanh) SHIM_BINARY(pow) SHIM_BINARY(fmod) \
  inline float rsqrt(float x) { return 1 / __builtin_sqrt(x); }
SHIM_MATHS
namespace precise { SHIM_MATHS }
SHIM_UNARY(floor) SHIM_UNARY(ceil) SHIM_UNARY(rint) SHIM_UNARY(fabs) SHIM_BINARY(copysign)
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline uint popcount(uint x) { return __builtin_popcount(x); }

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
inline mem_flags operator|(mem_flags a, mem_flags b) { return (mem_flags)((int)a | (int)b); }
inline void threadgroup_barrier(mem_flags) { shim::sync_block(); }
inline void simdgroup_barrier(mem_flags) { shim::sync_warp(); }
inline uint simd_shuffle(uint word, ushort lane) { return shim::word_from(word, lane); }
inline uint simd_shuffle_xor(uint word, ushort mask) { return shim::shuffle_word(word, mask); }

struct simdgroup_float8x8 {
  float held[2];
  float *thread_elements() { return held; }
};
inline void simdgroup_load(simdgroup_float8x8 &d, const float *from) {
  d.held[0] = from[shim::shim_simdgroup_place()], d.held[1] = from[shim::shim_simdgroup_place() + 1];
}
inline void simdgroup_multiply_accumulate(simdgroup_float8x8 &d, simdgroup_float8x8 &a, simdgroup_float8x8 &b, simdgroup_float8x8 &c) {
  shim::shim_simdgroup_multiply(d.held, a.held, b.held, c.held);
}

enum memory_order { memory_order_relaxed };
template <class T> struct atomic { static_assert(sizeof(T) == 4, "Metal's atomics have 32 bits"); T held; };

template <class T> constexpr shim::ShimType atomic_type = (T)0.5f ? shim::ShimType::f32 : shim::ShimType::u32;
template <class T> constexpr shim::ShimType ordered_type = (T)0.5f ? shim::ShimType::f32 : (T)-1 < 0 ? shim::ShimType::s32 : shim::ShimType::u32;
#define SHIM_ATOMIC(name, kind, type) \
  template <class T> T atomic_##name##_explicit(atomic<T> *at, T value, memory_order) { \
    return as_type<T>((uint)shim::shim_atomic(shim::ShimAtomic::op_##kind, type<T>, at, 4, as_type<uint>(value))); \
  }
SHIM_ATOMIC(fetch_add, add_noftz, atomic_type) SHIM_ATOMIC(exchange, exchange, atomic_type)
SHIM_ATOMIC(fetch_and, and, atomic_type) SHIM_ATOMIC(fetch_or, or, atomic_type) SHIM_ATOMIC(fetch_xor, xor, atomic_type)
SHIM_ATOMIC(fetch_min, min, ordered_type) SHIM_ATOMIC(fetch_max, max, ordered_type)

// The weak form may fail without reason, so here every third one does.
__attribute__((no_sanitize("thread"))) inline bool fails_spuriously() {
  static uint count;
  return ++count % 3 == 0;
}

inline bool atomic_compare_exchange_weak_explicit(atomic<uint> *at, uint *expected, uint value, memory_order, memory_order) {
  if (fails_spuriously()) return false;
  const uint wanted = *expected;
  return (*expected = shim::shim_compare_and_swap(at, 4, wanted, value)) == wanted;
}

}  // namespace metal
