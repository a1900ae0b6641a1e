// A packed GEMM, as a template. Operands are packed as words, each of which holds as many consecutive
// elements along K as one lane of the multiplying instruction takes. "Lines" are A's rows and B's columns.

typedef $word ${name}_vector __attribute__((vector_size($vector_bytes), aligned(4)));
typedef $sum ${name}_sums __attribute__((vector_size($vector_bytes), aligned(4)));

INLINE ${name}_sums ${name}_step(${name}_sums sums, ${name}_vector a, ${name}_vector b) {
  $step;
  return sums;
}

// Transposes squares of one vector's width. Interleaving the two halves log2(width) times does it.
static void ${name}_transpose($word *to, i64 to_stride, const $word *from, i64 from_stride, i64 rows, i64 columns) {
  for (i64 row = 0; row < rows; row += $lanes)
    for (i64 column = 0; column < columns; column += $lanes) {
      ${name}_vector v[$lanes], w[$lanes];
      UNROLL for (int i = 0; i < $lanes; i++) v[i] = *(const ${name}_vector *)(from + (row + i) * from_stride + column);
      UNROLL for (int round = 1; round < $lanes; round *= 2) {
        UNROLL for (int i = 0; i < $lanes / 2; i++) {
          w[2 * i] = SHUFFLE($index, v[i], v[i + $lanes / 2], $low_halves);
          w[2 * i + 1] = SHUFFLE($index, v[i], v[i + $lanes / 2], $high_halves);
        }
        UNROLL for (int i = 0; i < $lanes; i++) v[i] = w[i];
      }
      UNROLL for (int i = 0; i < $lanes; i++) *(${name}_vector *)(to + (column + i) * to_stride + row) = v[i];
    }
}

$packers

// Adds `rows` rows of packed A times one panel of B to C, with all the sums in registers.
INLINE void ${name}_block(int rows, $sum *c, i64 c_stride, const $word *a, const $word *b, i64 b_stride, i64 words, const ${name}_sums *excess) {
  ${name}_sums sums[$height][$vectors];
  UNROLL for (int i = 0; i < rows; i++)
    UNROLL for (int j = 0; j < $vectors; j++) {
      sums[i][j] = (${name}_sums){0};
      if (j * $vector_bytes % 64 == 0) __builtin_prefetch(c + i * c_stride + j * $lanes, 1);
    }
  if (words < 1) __builtin_unreachable();
  #pragma GCC unroll $unrolled
  for (i64 w = 0; w < words; w++) {
    ${name}_vector across[$vectors];
    UNROLL for (int j = 0; j < $vectors; j++) across[j] = ((const ${name}_vector *)(b + w * b_stride))[j];
    UNROLL for (int i = 0; i < rows; i++) {
      const ${name}_vector down = a[i * $words + w] - (${name}_vector){0};
      UNROLL for (int j = 0; j < $vectors; j++) sums[i][j] = ${name}_step(sums[i][j], down, across[j]);
    }
  }
  UNROLL for (int i = 0; i < rows; i++)
    UNROLL for (int j = 0; j < $vectors; j++)
      ((${name}_sums *)(c + i * c_stride))[j] += $flip ? sums[i][j] - excess[j] : sums[i][j];
}

static __attribute__((noinline)) void ${name}_panel($sum *c, i64 c_stride, const $word *a, const $word *b, i64 b_stride, i64 rows, i64 words, Ahead *ahead) {
  if (!$reads_b_in_place) b_stride = $width;
  // Where the instruction wants operands of unlike signs, A was packed with 128 added; this is what that adds.
  ${name}_sums excess[$vectors] = {0};
  for (i64 w = 0; $flip && w < words; w++)
    UNROLL for (int j = 0; j < $vectors; j++)
      excess[j] = ${name}_step(excess[j], $flip - (${name}_vector){0}, ((const ${name}_vector *)(b + w * $width))[j]);
  i64 i = 0;
  for (; i + $height <= rows; i += $height) {
    if ($prefetches) fetch_some(&ahead[0]), fetch_some(&ahead[1]);
    ${name}_block($height, c + i * c_stride, c_stride, a + i * $words, b, b_stride, words, excess);
  }
  for (; i + 2 <= rows; i += 2) ${name}_block(2, c + i * c_stride, c_stride, a + i * $words, b, b_stride, words, excess);
  if (i < rows) ${name}_block(1, c + i * c_stride, c_stride, a + i * $words, b, b_stride, words, excess);
}

// c[:m, :n] += a[:m, :k] @ b[:k, :n], where the rows of `c` are dense and have $columns elements.
static void $name($sum *c, const $a_type *a, i64 a_m, i64 a_k, const $b_type *b, i64 b_k, i64 b_n, i64 m, i64 n, i64 k, char *scratch) {
  $word *const packed_a = ($word *)scratch, *const packed_b = packed_a + $max_rows * $words;
  $word *const spare = packed_b + $max_columns * $words;
  for (i64 k0 = 0; k0 < k; k0 += $words * $group) {
    const i64 kc = lesser_i64(k - k0, $words * $group), words = (kc + $group - 1) / $group;
    for (i64 n0 = 0; n0 < n; n0 += $max_columns) {
      const i64 columns = lesser_i64(n - n0, $max_columns);
      const $b_type *const from_b = b + k0 * b_k + n0 * b_n;
      const i64 in_place = $reads_b_in_place ? columns - columns % $width : 0;
      if (b_n == 1) ${name}_b_across(packed_b, from_b + in_place, b_k, columns - in_place, kc);
      else for (i64 j = 0; j < columns; j += $width) {
        const i64 lines = lesser_i64(columns - j, $width);
        ${name}_b_along(spare, from_b + j * b_n, b_n, b_k, lines, kc);
        memset(spare + lines * $words, 0, ($width - lines) * $words * sizeof *spare);
        ${name}_transpose(packed_b + j * $words, $width, spare, $words, $width, words);
      }
      for (i64 m0 = 0; m0 < m; m0 += $max_rows) {
        const i64 rows = lesser_i64(m - m0, $max_rows);
        const $a_type *const from_a = a + m0 * a_m + k0 * a_k;
        if (a_k == 1 || a_m != 1) ${name}_a_along(packed_a, from_a, a_m, a_k, rows, kc);
        else for (i64 i = 0; i < rows; i += $width) {
          const i64 lines = lesser_i64(rows - i, $width);
          ${name}_a_across(spare, from_a + i, a_k, lines, kc);
          ${name}_transpose(packed_a + i * $words, $words, spare, $width, words, lines);
        }
        // What follows along K is most likely wanted next, by this call or the one after it.
        const i64 blocks = rows / $height * ((columns + $width - 1) / $width);
        Ahead ahead[] = {
            ahead_of(from_a, sizeof *a, a_m, a_k, rows, kc, blocks),
            ahead_of(from_b, sizeof *b, b_n, b_k, m0 ? 0 : columns, kc, blocks)};
        for (i64 j = 0; j < columns; j += $width) {
          $sum *const to = c + m0 * $columns + n0 + j, *const edge = ($sum *)spare;
          const bool fits = $columns % $width == 0 || n0 + j + $width <= $columns;
          if (!fits) memset(edge, 0, rows * $width * sizeof *edge);
          const $word *const panel = j < in_place ? (const $word *)from_b + j : packed_b + (j - in_place) * $words;
          ${name}_panel(fits ? to : edge, fits ? $columns : $width, packed_a, panel, j < in_place ? b_k : $width, rows, words, ahead);
          for (i64 i = 0; !fits && i < rows; i++)
            for (i64 l = 0; l < $columns % $width; l++) to[i * $columns + l] += edge[i * $width + l];
        }
      }
    }
  }
}
