// MSL's standard library as declarations in C++ for OpenCL, in which clang checks address spaces much as Metal does.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define device __global
#define threadgroup __local
#define thread __private

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned uint;
typedef unsigned long ulong;
typedef uint uint4 __attribute__((ext_vector_type(4)));

struct bfloat {
  ushort bits;
  bfloat() = default;
  explicit bfloat(float);
  explicit operator float() const;
};

namespace metal {
namespace precise {
float exp(float), exp2(float), log(float), log2(float), sqrt(float), rsqrt(float), sin(float), cos(float), tanh(float);
float pow(float, float), fmod(float, float);
}  // namespace precise
float floor(float), ceil(float), rint(float), fabs(float), copysign(float, float), fma(float, float, float);
uint popcount(uint), simd_shuffle(uint, ushort), simd_shuffle_xor(uint, ushort);

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
mem_flags operator|(mem_flags, mem_flags);
void threadgroup_barrier(mem_flags), simdgroup_barrier(mem_flags);

struct simdgroup_float8x8 { thread float *thread_elements(); };
void simdgroup_multiply_accumulate(thread simdgroup_float8x8 &, thread simdgroup_float8x8 &, thread simdgroup_float8x8 &, thread simdgroup_float8x8 &);

enum memory_order { memory_order_relaxed };
template <class T> struct atomic { T held; };
#define ATOMIC(name) template <class T> T atomic_##name##_explicit(device atomic<T> *, T, memory_order);
ATOMIC(exchange) ATOMIC(fetch_add) ATOMIC(fetch_min) ATOMIC(fetch_max) ATOMIC(fetch_and) ATOMIC(fetch_or) ATOMIC(fetch_xor)
bool atomic_compare_exchange_weak_explicit(device atomic<uint> *, thread uint *, uint, memory_order, memory_order);
}  // namespace metal
