/* Matrix products for XLA's CPU compiler. Its library is near the peak on plain operands, but packs
 * a transposed one an element at a time, down the columns. */
#include "ir/rewrite/rewrite.h"

enum {
  MIN_ELEMENTS = 1 << 16,
  /* Rows that are a multiple of this long put a whole column into a few sets of the cache. */
  ALIASING_ROW = 512,
  CACHE_LINE = 16,
  /* With fewer rows on either side, a product does not repay a copy of its operand. */
  MIN_ROWS_TO_TRANSPOSE = 384,
};

static bool has_aliasing_rows(const Builder *b, Value x) {
  return numel_of(b, x) >= MIN_ELEMENTS && size_of(b, x, 1) % ALIASING_ROW == 0;
}

static Value with_longer_rows(Builder *b, Value x) {
  return ir_pad_axis(b, stored_in_order(b, x), ir_like(b, x, 0), 1, 0, CACHE_LINE);
}

/* Or XLA would fold what follows back into the product. */
static Value kept_apart(Builder *b, Value x) {
  ir_barrier(b, &x, 1, &x);
  return x;
}

/* The library adds into the result in place, so aliasing rows there can double its time. This is
 * for a right operand of [k, n], which gets longer rows. */
static Value with_spread_result(Builder *b, Node node) {
  enum { MIN_ROWS = 128 };
  int64_t columns = size_of(b, node.operands[1], 1);
  int64_t rows = size_of(b, node.operands[0], !node_number(&node, DOT_LEFT_CONTRACTED));
  if (rows < MIN_ROWS || numel_of(b, node.operands[1]) < MIN_ELEMENTS ||
      columns % (2 * ALIASING_ROW))
    return emit_node(b, node);
  Value wider =
      emit_on(b, node, (Value[]){node.operands[0], with_longer_rows(b, node.operands[1])});
  return ir_narrow(b, kept_apart(b, wider), 1, 0, columns);
}

static Value dot_with(Builder *b, Node node, Value left, Value right, Dims left_contracted,
                      Dims right_contracted) {
  Dims lists[DOT_LIST_COUNT];
  for (int i = 0; i < DOT_LIST_COUNT; i++) lists[i] = node_list(&node, i);
  lists[DOT_LEFT_CONTRACTED] = left_contracted;
  lists[DOT_RIGHT_CONTRACTED] = right_contracted;
  return emit(b, (NodeSpec){PRIM_DOT, OPERANDS(left, right), lists, DOT_LIST_COUNT, node.dtype});
}

/* The same product, once its right operand has been copied to [k, n]. */
static Value after_transposing_right(Builder *b, Node node) {
  Value right = stored_in_order(b, ir_swap_axes(b, node.operands[1], 0, 1));
  Value plain = dot_with(b, node, node.operands[0], right, DIMS(1), DIMS(0));
  return plain ? with_spread_result(b, node_at(b, plain)) : 0;
}

/* The compiler would read all of a tall matrix again for each of its columns, so one that outgrows
 * the cache is transposed a piece at a time. */
static Value transposed_in_pieces(Builder *b, Value x) {
  enum { PIECE = 128, MAX_COLUMNS = 32, MIN_ELEMENTS_FOR_PIECES = 1 << 18 };
  int64_t rows = size_of(b, x, 0), columns = size_of(b, x, 1);
  if (rows % PIECE || columns > MAX_COLUMNS || numel_of(b, x) < MIN_ELEMENTS_FOR_PIECES)
    return ir_swap_axes(b, x, 0, 1);
  Value pieces = ir_swap_axes(b, ir_reshape(b, x, DIMS(rows / PIECE, PIECE, columns)), 1, 2);
  return ir_reshape(b, ir_swap_axes(b, stored_in_order(b, pieces), 0, 1), DIMS(columns, rows));
}

/* [m, k] by [n, k], as in a Linear's forward pass. */
static Value by_transposed_right(Builder *b, Node node) {
  Value left = node.operands[0], right = node.operands[1];
  int64_t rows = node.sizes[0], columns = node.sizes[1], depth = size_of(b, left, 1);
  if (numel_of(b, right) >= MIN_ELEMENTS && 4 * rows * (depth + columns) <= columns * depth)
    return transposed_in_pieces(b, kept_apart(b, emit_on(b, node, (Value[]){right, left})));
  if (rows >= MIN_ROWS_TO_TRANSPOSE && columns >= MIN_ROWS_TO_TRANSPOSE &&
      numel_of(b, right) >= MIN_ELEMENTS)
    return after_transposing_right(b, node);
  if (!has_aliasing_rows(b, right)) return emit_node(b, node);
  return emit_on(b, node, (Value[]){with_longer_rows(b, left), with_longer_rows(b, right)});
}

/* [k, m] by [k, n], as for a Linear's weight gradient. */
static Value by_transposed_left(Builder *b, Node node) {
  Value left = node.operands[0];
  if (!has_aliasing_rows(b, left) || node.sizes[0] == ALIASING_ROW)
    return with_spread_result(b, node);
  node.operands = (Value[]){with_longer_rows(b, left), node.operands[1]};
  return ir_narrow(b, kept_apart(b, with_spread_result(b, node)), 0, 0, node.sizes[0]);
}

/* A batch of [m, k] by [n, k] with a few rows and a small matrix, as where some heads of queries
 * share their keys. Packing each matrix takes longer than multiplying it by one row at a time, for
 * which the compiler writes its own loop. Zero for any other product. */
static Value row_by_row(Builder *b, Node node) {
  enum { MAX_ROWS = 4, MIN_MATRIX = 1 << 11, MAX_MATRIX = 1 << 14 };
  Value left = node.operands[0], right = node.operands[1], parts[MAX_ROWS];
  int axis = node.rank - 2;
  if (axis < 1 || rank_of(b, left) != node.rank || rank_of(b, right) != node.rank ||
      !dims_equal(node_list(&node, DOT_LEFT_BATCH), dims_range(0, axis)) ||
      !dims_equal(node_list(&node, DOT_LEFT_CONTRACTED), DIMS(axis + 1)) ||
      !dims_equal(node_list(&node, DOT_RIGHT_CONTRACTED), DIMS(axis + 1)))
    return 0;
  int64_t rows = node.sizes[axis], matrix = node.sizes[axis + 1] * size_of(b, right, axis + 1);
  if (rows < 2 || rows > MAX_ROWS || matrix < MIN_MATRIX || matrix > MAX_MATRIX ||
      numel_of(b, right) <= matrix)
    return 0;
  for (int i = 0; i < rows; i++)
    parts[i] = emit_on(b, node, (Value[]){ir_narrow(b, left, axis, i, 1), right});
  return ir_concat(b, parts, (int)rows, axis);
}

static Value place_float_dot(Builder *b, Node node) {
  Value rows = row_by_row(b, node);
  if (rows) return rows;
  bool is_matrix_product = node.rank == 2 && node.sizes[0] > 1 && node.sizes[1] > 1 &&
                           rank_of(b, node.operands[0]) == 2 && rank_of(b, node.operands[1]) == 2 &&
                           node_list(&node, DOT_LEFT_CONTRACTED).count == 1;
  int64_t left = node_number(&node, DOT_LEFT_CONTRACTED);
  int64_t right = node_number(&node, DOT_RIGHT_CONTRACTED);
  if (!is_matrix_product || (right && !left)) return emit_node(b, node);
  if (right) return by_transposed_right(b, node);
  return (left ? with_spread_result : by_transposed_left)(b, node);
}

static bool processor_multiplies_bfloat16(void) {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

static bool is_large(const Builder *b, const Node *node) {
  return numel_of(b, node->operands[0]) >= MIN_ELEMENTS ||
         numel_of(b, node->operands[1]) >= MIN_ELEMENTS;
}

/* The library's bfloat16 kernels take half the time, but only a left operand of [..., m, k]. Zero
 * where they do not suit. */
static Value by_bfloat16_kernels(Builder *b, Node node) {
  enum { MIN_COLUMNS_TO_TRANSPOSE = 128 };
  Value left = node.operands[0], right = node.operands[1];
  if (dtype_of(b, left) != TT_BF16 || dtype_of(b, right) != TT_BF16 || !is_large(b, &node) ||
      !processor_multiplies_bfloat16())
    return 0;
  int last = rank_of(b, left) - 1;
  Dims contracted = node_list(&node, DOT_LEFT_CONTRACTED);
  if (dims_equal(contracted, DIMS(last))) return emit_node(b, node);
  if (last < 1 || !dims_equal(contracted, DIMS(last - 1)) || node.rank != last + 1 ||
      !dims_equal(node_list(&node, DOT_LEFT_BATCH), dims_range(0, last - 1)) ||
      node.sizes[last] < MIN_COLUMNS_TO_TRANSPOSE)
    return 0;
  Value bits = stored_in_order(b, ir_bitcast(b, left, TT_U16));
  left = ir_bitcast(b, stored_in_order(b, ir_swap_axes(b, bits, last - 1, last)), TT_BF16);
  return dot_with(b, node, left, right, DIMS(last), node_list(&node, DOT_RIGHT_CONTRACTED));
}

static Value summed_in_float32(Builder *b, Node node) {
  Value sums = by_bfloat16_kernels(b, node);
  if (sums) return sums;
  Value operands[] = {ir_convert(b, node.operands[0], TT_F32),
                      ir_convert(b, node.operands[1], TT_F32)};
  node.operands = operands;
  return place_float_dot(b, node);
}

/* A product of a vector with a matrix that must first be widened is fused into one loop, together
 * with whatever makes the vector, which is then made again for each result. So the vector is
 * stored. That loop is fast only along the matrix's rows. Across them the vector gets a second row,
 * of zeros, which sends the product to a library. Zero for any other product. */
static Value by_narrow_matrix(Builder *b, Node node) {
  Dims axes[] = {node_list(&node, DOT_LEFT_CONTRACTED), node_list(&node, DOT_RIGHT_CONTRACTED)};
  int side = numel_of(b, node.operands[1]) < numel_of(b, node.operands[0]);
  Value vector = node.operands[side], matrix = node.operands[!side];
  if (axes[0].count != 1 || dtype_of(b, matrix) == TT_F32 ||
      numel_of(b, matrix) < MIN_ELEMENTS_TO_TUNE)
    return 0;
  int axis = (int)axes[!side].at[0];
  int64_t depth = size_of(b, matrix, axis), results = node_numel(&node);
  bool is_last = dims_product(dims_slice(shape_of(b, matrix), axis, rank_of(b, matrix))) == depth;
  bool is_first = dims_product(dims_slice(shape_of(b, matrix), 0, axis)) == 1;
  if (numel_of(b, vector) != depth || depth == 1 || results == 1 || (!is_last && !is_first))
    return 0;
  if (is_last) {
    Value operands[2];
    operands[side] = materialized(b, ir_convert(b, vector, TT_F32));
    operands[!side] = ir_convert(b, matrix, TT_F32);
    return emit_on(b, node, operands);
  }
  Value row = ir_reshape(b, vector, DIMS(1, depth));
  Value rows = kept_apart(b, ir_pad_axis(b, row, ir_like(b, row, 0), 0, 0, 1));
  DotAxes plain = {.left_contracted = DIMS(1), .right_contracted = DIMS(0)};
  Node both =
      node_at(b, ir_dot(b, rows, ir_reshape(b, matrix, DIMS(depth, results)), &plain, TT_F32));
  if (both.prim != PRIM_DOT) return 0;
  Value first = ir_narrow(b, kept_apart(b, summed_in_float32(b, both)), 0, 0, 1);
  return ir_reshape(b, first, node_shape(&node));
}

/* The compiler's own loop for a float32 matrix and a vector runs on one core, which cannot read
 * memory as fast as several. An op on the matrix is fused with the product, and that loop is shared
 * out. So both operands are negated. Zero for any other product. */
static Value on_several_cores(Builder *b, Node node) {
  enum { MIN_ELEMENTS_TO_SHARE = 1 << 18, MIN_SHARED_DEPTH = 128, MAX_FUSED_DEPTH = 4095 };
  int side = numel_of(b, node.operands[1]) < numel_of(b, node.operands[0]);
  Value vector = node.operands[side], matrix = node.operands[!side], operands[2];
  int64_t depth = numel_of(b, vector);
  if (node_at(b, matrix).prim != PRIM_PARAMETER || dtype_of(b, matrix) != TT_F32 ||
      rank_of(b, matrix) != 2 || numel_of(b, matrix) < MIN_ELEMENTS_TO_SHARE ||
      !dims_equal(node_list(&node, DOT_LEFT_CONTRACTED + !side), DIMS(1)) ||
      node_list(&node, DOT_LEFT_BATCH).count || size_of(b, matrix, 1) != depth ||
      depth < MIN_SHARED_DEPTH || depth > MAX_FUSED_DEPTH)
    return 0;
  operands[side] = materialized(b, ir_neg(b, vector));
  operands[!side] = ir_neg(b, matrix);
  return emit_on(b, node, operands);
}

enum { BLOCK_TERMS = 512 };

/* A dot with few results gets a plain loop, whose one running total stops growing at last. */
static bool adds_long_sequence(const Builder *b, const Node *node) {
  enum { MAX_RESULTS = 64, MAX_TERMS = 1 << 13 };
  Dims left = shape_of(b, node->operands[0]), contracted = node_list(node, DOT_LEFT_CONTRACTED);
  int64_t batch = dims_product(dims_pick(left, node_list(node, DOT_LEFT_BATCH)));
  return dtype_is(node->dtype, KIND_INEXACT) && contracted.count &&
         left.at[contracted.at[contracted.count - 1]] > MAX_TERMS &&
         node_numel(node) <= MAX_RESULTS * batch && left.count < TT_MAX_RANK &&
         rank_of(b, node->operands[1]) < TT_MAX_RANK && node->rank < TT_MAX_RANK;
}

/* Splits the last contracted axis of one side into blocks, which become the first batch axis. */
static Value split_into_blocks(Builder *b, Value x, Dims *batch, Dims *contracted) {
  int axis = (int)contracted->at[contracted->count - 1];
  int64_t length = size_of(b, x, axis), blocks = (length + BLOCK_TERMS - 1) / BLOCK_TERMS;
  for (int i = 0; i < batch->count; i++) batch->at[i] += batch->at[i] > axis;
  for (int i = 0; i < contracted->count; i++) contracted->at[i] += contracted->at[i] >= axis;
  *batch = dims_insert(*batch, 0, axis);
  Dims shape = dims_insert(dims_replace(shape_of(b, x), axis, BLOCK_TERMS), axis, blocks);
  x = ir_pad_axis(b, x, ir_like(b, x, 0), axis, 0, blocks * BLOCK_TERMS - length);
  return ir_reshape(b, x, shape);
}

static Value dot_by_blocks(Builder *b, Node node) {
  DType wide = dtype_opmath(node.dtype);
  Dims lists[DOT_LIST_COUNT];
  Value operands[2];
  for (int i = 0; i < DOT_LIST_COUNT; i++) lists[i] = node_list(&node, i);
  for (int side = 0; side < 2; side++)
    operands[side] =
        split_into_blocks(b, ir_convert(b, node.operands[side], wide),
                          &lists[DOT_LEFT_BATCH + side], &lists[DOT_LEFT_CONTRACTED + side]);
  Value sums = emit(b, (NodeSpec){PRIM_DOT, operands, 2, lists, DOT_LIST_COUNT, wide});
  return ir_convert(b, ir_reduce(b, PRIM_ADD, kept_apart(b, sums), DIMS(0)), node.dtype);
}

/* A batch of one matrix and one vector is fused into a plain loop, several times slower than the
 * library that a longer batch gets. So it goes as a batch of the matrix's two halves. */
static Value in_halves(Builder *b, Node node) {
  enum { MIN_ELEMENTS_TO_HALVE = 1 << 11 };
  int side = numel_of(b, node.operands[1]) > numel_of(b, node.operands[0]);
  Value matrix = node.operands[side], vector = node.operands[!side], halves[2];
  Dims shape = shape_of(b, matrix), contracted = node_list(&node, DOT_LEFT_CONTRACTED + side);
  if (node.rank != 3 || shape.count != 3 || contracted.count != 1 || shape.at[0] != 1 ||
      !dims_equal(node_list(&node, DOT_LEFT_BATCH), DIMS(0)) ||
      !dims_equal(node_list(&node, DOT_RIGHT_BATCH), DIMS(0)) || shape.at[1] % 2 ||
      numel_of(b, vector) != shape.at[contracted.at[0]] || dtype_of(b, matrix) != node.dtype ||
      numel_of(b, matrix) < MIN_ELEMENTS_TO_HALVE)
    return 0;
  bool splits_sums = contracted.at[0] == 1;
  Dims both = dims_replace(shape_of(b, vector), 0, 2);
  if (splits_sums) both.at[node_number(&node, DOT_LEFT_CONTRACTED + !side)] /= 2;
  halves[side] = ir_reshape(b, matrix, DIMS(2, shape.at[1] / 2, shape.at[2]));
  halves[!side] = splits_sums ? ir_reshape(b, vector, both) : ir_expand(b, vector, both);
  Value parts = emit_on(b, node, halves);
  if (!splits_sums) return ir_reshape(b, parts, node_shape(&node));
  return ir_add(b, ir_narrow(b, parts, 0, 0, 1), ir_narrow(b, parts, 0, 1, 1));
}

Value place_dot_on_cpu(Builder *b, Node node) {
  if (adds_long_sequence(b, &node)) return dot_by_blocks(b, node);
  DType dtype = node.dtype, wide = dtype_opmath(dtype); /* its kernels accumulate in this */
  bool may_halve = dtype == wide && dtype_is(dtype, KIND_INEXACT) && rewrites_for_speed();
  Value halved = may_halve ? in_halves(b, node) : 0;
  if (halved) return halved;
  if (wide != TT_F32 || !rewrites_for_speed()) return compute_in(b, node, wide);
  node.dtype = wide;
  Value sums = by_narrow_matrix(b, node);
  if (!sums) sums = on_several_cores(b, node);
  return narrowed_on_cpu(b, sums ? sums : summed_in_float32(b, node), dtype);
}

/* The library adds in sequence, so a long sum goes in blocks, to keep its accuracy. */
static int64_t block_count(int64_t terms) {
  enum { MAX_TERMS = 4096, MAX_BLOCKS = 256 };
  for (int64_t blocks = (terms + MAX_TERMS - 1) / MAX_TERMS; blocks <= MAX_BLOCKS; blocks++)
    if (terms % blocks == 0) return blocks;
  return 0;
}

Value leading_sum_by_product(Builder *b, Value x, Dims axes) {
  enum { ROWS = 4 }; /* a single row would be fused with the making of x, and walk its columns */
  Dims shape = shape_of(b, x);
  int64_t terms = dims_product(dims_pick(shape, axes)), blocks = block_count(terms);
  if (!blocks || axes.count == shape.count || !dims_equal(axes, dims_range(0, axes.count)))
    return 0;
  int64_t length = terms / blocks, width = numel_of(b, x) / terms;
  if (length < CACHE_LINE || width < CACHE_LINE) return 0;
  Value ones = ir_full(b, dtype_of(b, x), DIMS(ROWS, length), 1);
  Value sums = ir_matmul_exact(b, ones, ir_reshape(b, x, DIMS(length, blocks * width)));
  sums = ir_reshape(b, ir_narrow(b, kept_apart(b, sums), 0, 0, 1), DIMS(blocks, width));
  return ir_reduce(b, PRIM_ADD, sums, DIMS(0));
}
