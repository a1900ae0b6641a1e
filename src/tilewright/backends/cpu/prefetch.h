// Prefetches the next operands of a GEMM, a little before each of its blocks. A prefetch cannot fault,
// so it may pass a tensor's end.

typedef struct { uintptr_t at; i64 stride, bytes, runs, runs_a_block; } Ahead;

// The elements that follow `lines` x `depth` along K, as runs of adjacent bytes.
INLINE Ahead ahead_of(const void *from, i64 size, i64 line_stride, i64 k_stride, i64 lines, i64 depth, i64 blocks) {
  const uintptr_t at = (uintptr_t)from + depth * k_stride * size;
  if (!blocks || !lines || (k_stride != 1 && line_stride != 1)) return (Ahead){0};
  if (k_stride == 1) return (Ahead){at, line_stride * size, depth * size, lines, (lines - 1) / blocks + 1};
  return (Ahead){at, k_stride * size, lines * size, depth, (depth - 1) / blocks + 1};
}

INLINE void fetch_some(Ahead *ahead) {
  for (i64 i = 0; i < ahead->runs_a_block && ahead->runs; i++, ahead->runs--, ahead->at += ahead->stride)
    for (i64 byte = 0; byte < ahead->bytes; byte += 64) __builtin_prefetch((const void *)(ahead->at + byte), 0, 2);
}
