// A dot with few rows or few columns, as a template. Its other operand is read once, where it lies, so each
// result is an inner product along K, and the lanes of its sum are added at the end.

typedef $type ${name}_vector __attribute__((vector_size($vector_bytes), aligned(4)));

// c[i, j] += few[i, :k] . many[j, :k], for i < few_lines and j < many_lines. The lines of `many` are dense.
static void $name($type *c, const $type *few, i64 few_stride, i64 few_k, const $type *many, i64 many_stride, i64 few_lines, i64 many_lines, i64 k, char *scratch) {
  $type *const packed = ($type *)scratch;
  for (i64 i = 0; i < $few; i++)
    for (i64 w = 0; w < k; w++) packed[i * $depth + w] = i < few_lines ? few[i * few_stride + w * few_k] : 0;
  for (i64 first = 0; first < many_lines; first += $many) {
    const $type *lines[$many];
    ${name}_vector all_sums[$few][$many] = {0};
    UNROLL for (int j = 0; j < $many; j++) lines[j] = many + lesser_i64(first + j, many_lines - 1) * many_stride;
    for (i64 w = 0; w + $lanes <= k; w += $lanes)
      UNROLL for (int j = 0; j < $many; j++)
        UNROLL for (int i = 0; i < $few; i++) {
          ${name}_vector sums = all_sums[i][j], a = *(${name}_vector *)(packed + i * $depth + w), b = *(const ${name}_vector *)(lines[j] + w);
          $step;
          all_sums[i][j] = sums;
        }
    $type lanes[$few][$many][$lanes];
    UNROLL for (int i = 0; i < $few; i++)
      UNROLL for (int j = 0; j < $many; j++) *(${name}_vector *)lanes[i][j] = all_sums[i][j];
    for (i64 i = 0; i < few_lines; i++)
      for (i64 j = 0; j < lesser_i64(many_lines - first, $many); j++) {
        $type *const sum = lanes[i][j];
        UNROLL for (int half = $lanes / 2; half; half /= 2)
          UNROLL for (int l = 0; l < half; l++) sum[l] += sum[l + half];
        for (i64 w = k - k % $lanes; w < k; w++) *sum += packed[i * $depth + w] * many[(first + j) * many_stride + w];
        c[i * $c_few + (first + j) * $c_many] += *sum;
      }
  }
}
