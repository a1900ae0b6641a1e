// Bytes times packed numbers, as a template. A lane takes a column: a shift and a mask leave four of its
// numbers in the lane's four bytes, and those meet four bytes of A, the same in every lane.

typedef int ${name}_ints __attribute__((vector_size($vector_bytes)));
typedef u32 ${name}_words __attribute__((vector_size($vector_bytes)));
typedef i16 ${name}_shorts __attribute__((vector_size($vector_bytes)));

INLINE ${name}_ints ${name}_step(${name}_ints sums, ${name}_words a, ${name}_words b) {
  typedef ${name}_ints ints;
  typedef ${name}_shorts shorts;
  $step;
  return sums;
}

// `rows` rows and `columns` columns of C, over `words` words. Each row has several chains of sums, to hide the
// instruction's latency. The first $unshifted fields are masked where they lie, and their chains shifted once.
INLINE void ${name}_block(int rows, int columns, int words, bool adds, int *c, const i8 *a, i64 a_stride, const int *b, i64 b_stride) {
  ${name}_ints sums[$height][$chains];
  UNROLL for (int i = 0; i < rows; i++)
    UNROLL for (int chain = 0; chain < $chains; chain++) sums[i][chain] = (${name}_ints){0};
  UNROLL for (int w = 0; w < words; w++) {
    ${name}_words word = {0};
    memcpy(&word, b + w * b_stride, 4 * columns);
    UNROLL for (int field = 0; field < 8 / $bits; field++) {
      const int k = w * (8 / $bits) + field, left = field % $unshifted * $bits;
      const ${name}_words numbers = word >> (field * $bits - left) & ((1 << $bits) - 1) * 0x01010101u << left;
      UNROLL for (int i = 0; i < rows; i++) {
        u32 four;
        memcpy(&four, a + i * a_stride + 4 * k, 4);
        sums[i][k % $chains] = ${name}_step(sums[i][k % $chains], four - (${name}_words){0}, numbers);
      }
    }
  }
  UNROLL for (int i = 0; i < rows; i++) {
    ${name}_ints total = {0};
    if (adds) memcpy(&total, c + i * $columns, 4 * columns);
    UNROLL for (int chain = 0; chain < $chains; chain++) {
      const ${name}_ints x = sums[i][chain];
      total += $has_short_sums ? ((${name}_ints)((${name}_words)x << 16) >> 16) + (x >> 16) : x >> chain % $unshifted * $bits;
    }
    memcpy(c + i * $columns, &total, 4 * columns);
  }
}

// Sums of 16 bits hold the products of four words, and no more.
INLINE void ${name}_along(int rows, int columns, int *c, const i8 *a, i64 a_stride, const int *b, i64 b_stride) {
  const int first = ($words - 1) % 4 + 1;
  ${name}_block(rows, columns, first, false, c, a, a_stride, b, b_stride);
  for (i64 w = first; w < $words; w += 4)
    ${name}_block(rows, columns, 4, true, c, a + w * (32 / $bits), a_stride, b + w * b_stride, b_stride);
}

INLINE void ${name}_across(int rows, int *c, const i8 *a, i64 a_stride, const int *b, i64 b_stride) {
  const int whole = $columns - $columns % $lanes;
  for (int j = 0; j < whole; j += $lanes) ${name}_along(rows, $lanes, c + j, a, a_stride, b + j, b_stride);
  if ($columns % $lanes) ${name}_along(rows, $columns % $lanes, c + whole, a, a_stride, b + whole, b_stride);
}

// c = a @ b, where `c` is dense and the operands' rows are.
INLINE void $name(int *c, const i8 *a, i64 a_stride, const int *b, i64 b_stride) {
  i64 i = 0;
  for (; i + $height <= $rows; i += $height) ${name}_across($height, c + i * $columns, a + i * a_stride, a_stride, b, b_stride);
  if ($rows % $height) ${name}_across($rows % $height, c + i * $columns, a + i * a_stride, a_stride, b, b_stride);
}
