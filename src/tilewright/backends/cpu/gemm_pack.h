// Packs one operand of a GEMM, as a template. K is padded with zeros to whole words.

INLINE $word ${name}_word(const $type *from, i64 stride, i64 count) {
  $word word = 0;
  UNROLL for (int g = 0; g < $group; g++)
    if (g < count) { const $type x = from[g * stride]; word $insert; }
  return word$flip;
}

// The processor's own prefetcher starts anew on each row. A prefetch may pass a tensor's end.
INLINE void ${name}_prefetch(const $type *from, i64 ahead, i64 count) {
  for (u64 byte = 0; byte < count * sizeof *from; byte += 64) __builtin_prefetch((void *)((uintptr_t)from + ahead * sizeof *from + byte));
}

// Line after line.
static inline void ${name}_along($word *to, const $type *from, i64 line_stride, i64 k_stride, i64 lines, i64 depth) {
  const i64 whole = depth / $group;
  for (i64 line = 0; line < lines; line++, to += $words, from += line_stride) {
    if (k_stride == 1) {
      ${name}_prefetch(from, 2 * line_stride, depth);
      #pragma omp simd
      for (i64 w = 0; w < whole; w++) to[w] = $adjacent;
    } else
      for (i64 w = 0; w < whole; w++) to[w] = ${name}_word(from + w * $group * k_stride, k_stride, $group);
    if (depth % $group) to[whole] = ${name}_word(from + whole * $group * k_stride, k_stride, depth % $group);
  }
}

// Neighbouring lines side by side, in panels that are padded with zeros.
static inline void ${name}_across($word *to, const $type *from, i64 k_stride, i64 lines, i64 depth) {
  const i64 run = 4 * $group;  // panels share the cache's sets, so each gets a few lines before the next
  for (i64 k0 = 0; k0 < depth; k0 += run)
    for (i64 first = 0; first < lines; first += $width)
      for (i64 k = k0; k < lesser_i64(k0 + run, depth); k += $group) {
        $word *const row = to + first * $words + k / $group * $width;
        const $type *const source = from + k * k_stride + first;
        const i64 count = lesser_i64(lines - first, $width);
        UNROLL for (int g = 0; g < $group; g++) ${name}_prefetch(source, (run + g) * k_stride, $width);
        if (count == $width && k + $group <= depth) {
          #pragma omp simd
          for (i64 l = 0; l < $width; l++) row[l] = ${name}_word(source + l, k_stride, $group);
        } else
          for (i64 l = 0; l < $width; l++) row[l] = l < count ? ${name}_word(source + l, k_stride, depth - k) : 0;
      }
}
