#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef int8_t i8;
typedef int16_t i16;
typedef long long i64;
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef unsigned long long u64;
typedef u16 f16, bf16;  // narrow floats are kept as their bits
typedef u8 e4m3, e5m2;

#define INLINE static inline __attribute__((always_inline))

// What the threads of one run know of each other: how many are not waiting, and how many waits have ended.
typedef struct { int stopped; i64 busy, wakings; } Crew;

// One run of a parallel loop. Its body runs iterations first to last - 1, and returns 1 if a check failed.
typedef struct Job Job;
struct Job {
  int (*body)(const Job *job, i64 first, i64 last, char *scratch, Crew *crew);
  void (*report)(u64 caller, int site, const void *const *items);
  i64 iterations, scratch_bytes, waits, threads;
  u64 caller;
  union { void *pointer; i64 integer; double real; } arguments[];
};
