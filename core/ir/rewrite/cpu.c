/* Forms that XLA's CPU compiler gets wrong, or runs slowly. */
#include "ir/rewrite/rewrite.h"

/* The array whose buffer x may share. */
static Value buffer_owner(const Builder *b, Value x) {
  while (node_at(b, x).prim == PRIM_RESHAPE || node_at(b, x).prim == PRIM_TRANSPOSE ||
         node_at(b, x).prim == PRIM_BITCAST)
    x = node_at(b, x).operands[0];
  return x;
}

/* True also when memory is too short to tell. */
static bool depends_on(const Builder *b, Value x, Value source) {
  if (x < source) return false;
  bool *is_needed = memory_zeroed(x - source + 1);
  if (!is_needed) return true;
  is_needed[x - source] = true;
  for (Value at = x; at > source && !is_needed[0]; at--) {
    Node node = node_at(b, at);
    for (int i = 0; is_needed[at - source] && i < node.operand_count; i++)
      if (node.operands[i] >= source) is_needed[node.operands[i] - source] = true;
  }
  bool depends = is_needed[0];
  memory_free(is_needed);
  return depends;
}

/* A barrier is gone before fusion, but a branch that it hides stays. */
static Value hidden_index(Builder *b) {
  Value index = ir_int(b, TT_I32, 0);
  ir_barrier(b, &index, 1, &index);
  return index;
}

static Value through_branch(Builder *b, Value x, Dims shape) {
  Value index = hidden_index(b), branches[2], result = 0;
  for (int i = 0; i < 2; i++) {
    Value block = ir_block(b, NULL, 0, NULL), reshaped = ir_reshape(b, x, shape);
    branches[i] = ir_block_end(b, block, &reshaped, 1);
  }
  ir_case(b, index, branches, 2, &result);
  return result;
}

static void all_through_branch(Builder *b, Value *xs, int count) {
  Value index = hidden_index(b), branches[2];
  for (int i = 0; i < 2; i++) branches[i] = ir_block_end(b, ir_block(b, NULL, 0, NULL), xs, count);
  ir_case(b, index, branches, 2, xs);
}

Value materialized(Builder *b, Value x) { return through_branch(b, x, shape_of(b, x)); }

static bool is_stored(const Builder *b, Value x) {
  Node node = node_at(b, x);
  if (node.prim == PRIM_RESHAPE) return is_stored(b, node.operands[0]);
  return node.prim == PRIM_PARAMETER || (node.prim == PRIM_RESULT && node.rank == 1 &&
                                         node_at(b, node.operands[0]).prim == PRIM_CASE);
}

Value stored_in_order(Builder *b, Value x) {
  if (numel_of(b, x) < MIN_ELEMENTS_TO_TUNE || is_stored(b, x)) return x;
  return ir_reshape(b, through_branch(b, x, DIMS(numel_of(b, x))), shape_of(b, x));
}

/* It fuses the making of an update into the loop that stores it in place. Behind a reshape, even
 * one of its own, it misses that the loop then reads what it has already overwritten. A scatter
 * of one window becomes such a loop too. */
static Value update_safely(Builder *b, Node node) {
  Value *operands = join_values(b, node.operands, node.operand_count, NULL, 0);
  if (!operands) return 0;
  Value *update = &operands[node.prim == PRIM_SCATTER ? 2 : 1];
  if (numel_of(b, *update) > 1 && depends_on(b, *update, buffer_owner(b, operands[0])))
    *update = materialized(b, *update);
  return emit_on(b, node, operands);
}

/* Otherwise a large array is fused across the barrier, and made again for each of its uses. And
 * with one branch for all the operands each waits for the others, as a recomputation must for its
 * gradient: the barrier is also gone before the work is put in order. */
static Value place_barrier(Builder *b, Node node) {
  Value *operands = join_values(b, node.operands, node.operand_count, NULL, 0);
  if (!operands) return 0;
  bool has_large = false;
  for (int i = 0; i < node.operand_count; i++)
    has_large |= numel_of(b, operands[i]) >= MIN_ELEMENTS_TO_TUNE;
  if (has_large) all_through_branch(b, operands, node.operand_count);
  node.operands = operands;
  return emit_node(b, node);
}

/* Maps floats' bits to integers of the same order, and back. */
static Value flip_negatives(Builder *b, Value bits) {
  DType dtype = dtype_of(b, bits);
  Value sign = ir_sar(b, bits, ir_int(b, dtype, 8 * dtype_bytes(dtype) - 1));
  return ir_xor(b, bits, ir_shr(b, sign, ir_int(b, dtype, 1)));
}

/* A maximum that keeps NaN is not vectorised, and is 18 times slower than a sum. One of integers
 * is, and the most extreme integer maps back to a NaN. */
static Value extreme_by_bits(Builder *b, Prim combiner, Value x, Dims axes) {
  DType dtype = dtype_signed(dtype_bytes(dtype_of(b, x)));
  Value winner = ir_identity(b, combiner == PRIM_MAX ? PRIM_MIN : PRIM_MAX, dtype);
  Value keys = ir_select(b, ir_ne(b, x, x), winner, flip_negatives(b, ir_bitcast(b, x, dtype)));
  return ir_bitcast(b, flip_negatives(b, ir_reduce(b, combiner, keys, axes)), dtype_of(b, x));
}

enum { MAX_FUSED_TERMS = 32 };

int64_t fused_sum_length(int64_t size) {
  int64_t length = MAX_FUSED_TERMS;
  while (size % length) length--;
  return length;
}

/* Below this, a loop without vectors costs less than a further loop does to compile. */
enum { MIN_ELEMENTS_TO_SPLIT = 1 << 16 };

/* Sums short pieces of each row first. Zero where that form does not suit. */
static Value sum_in_pieces(Builder *b, Value x, Dims axes) {
  enum { MIN_PIECE = 7 };
  Dims shape = shape_of(b, x);
  int last = shape.count - 1;
  int64_t piece = fused_sum_length(shape.at[last]);
  bool is_long = false;
  for (int i = 0; i < axes.count; i++) is_long |= shape.at[axes.at[i]] > MAX_FUSED_TERMS;
  if (!is_long || !dims_contain(axes, last) || piece < MIN_PIECE ||
      numel_of(b, x) < MIN_ELEMENTS_TO_SPLIT || shape.count + 1 >= TT_MAX_RANK)
    return 0;
  Value pieces =
      ir_reshape(b, x, dims_append(dims_replace(shape, last, shape.at[last] / piece), piece));
  return ir_reduce(b, PRIM_ADD, materialized(b, ir_reduce(b, PRIM_ADD, pieces, DIMS(last + 1))),
                   axes);
}

static Value place_result(Builder *b, Node node) {
  Node op = node_at(b, node.operands[0]);
  bool is_wide = node.dtype == TT_F32 || node.dtype == TT_F64;
  Prim combiner = is_wide ? plain_combiner(b, &node) : PRIM_POISON;
  if (!combiner || !rewrites_for_speed() || numel_of(b, op.operands[0]) < MIN_ELEMENTS_TO_TUNE)
    return place_anywhere(b, node);
  Dims axes = node_list(&op, 0);
  Value x = op.operands[0];
  if (combiner == PRIM_MAX || combiner == PRIM_MIN) return extreme_by_bits(b, combiner, x, axes);
  Value sum = combiner == PRIM_ADD ? leading_sum_by_product(b, x, axes) : 0;
  if (!sum && combiner == PRIM_ADD) sum = sum_in_pieces(b, x, axes);
  return sum ? ir_reshape(b, sum, node_shape(&node)) : place_anywhere(b, node);
}

/* Arithmetic that is fused into a pad is not vectorised, and takes ten times as long. */
static Value place_pad(Builder *b, Node node) {
  Value x = node.operands[0];
  if (numel_of(b, x) >= MIN_ELEMENTS_TO_SPLIT) x = stored_in_order(b, x);
  return emit_on(b, node, (Value[]){x, node.operands[1]});
}

/* It takes sines and cosines for cheap, and computes them again wherever they are broadcast. Each
 * is a call of the C library, which also keeps the loop around it from being vectorised. */
static Value place_wave(Builder *b, Node node) {
  enum { MIN_ELEMENTS = 1 << 12 };
  Value y = emit_node(b, node);
  return rewrites_for_speed() && node_numel(&node) >= MIN_ELEMENTS ? materialized(b, y) : y;
}

enum { MAX_PARTS = 64 };

/* The time to compile one kernel grows as the cube of its operands. The barrier keeps the groups
 * from being joined again. */
static Value concat_by_groups(Builder *b, Node node) {
  enum { GROUP = 8 }; /* few, since the ops that make the parts are fused into it */
  int count = (node.operand_count + GROUP - 1) / GROUP, axis = (int)node_number(&node, 0);
  Value *groups = builder_scratch(b, count * sizeof *groups);
  if (!groups) return 0;
  for (int i = 0, first = 0; i < count; i++, first += GROUP) {
    int left = node.operand_count - first;
    groups[i] = ir_concat(b, node.operands + first, left < GROUP ? left : GROUP, axis);
    ir_barrier(b, &groups[i], 1, &groups[i]);
  }
  node.operands = groups;
  node.operand_count = count;
  return place_on_cpu(b, node);
}

/* Its own log1p rounds in one way or another, as the ops around it vary, and loses two digits of a
 * float64. This adds back what rounding 1 + x lost, times the logarithm's slope. */
static Value corrected_log(Builder *b, Value x) {
  Value one = ir_like(b, x, 1), sum = ir_add(b, x, one), plain = ir_log(b, sum);
  Value correction = ir_div(b, ir_sub(b, x, ir_sub(b, sum, one)), sum);
  Value y = ir_select(b, ir_is_finite(b, plain), ir_add(b, plain, correction), plain);
  return ir_select(b, ir_eq(b, sum, one), x, y);
}

static bool only_moves_elements(const Builder *b, const Node *node) {
  switch (node->prim) {
    case PRIM_RESHAPE:
    case PRIM_TRANSPOSE: /* these keep bits anyway, and a dot may take them over */
    case PRIM_BROADCAST: return node_at(b, node->operands[0]).prim == PRIM_BITCAST;
    case PRIM_SCATTER: {
      Node body = node_at(b, node->operands[3]);
      return body.prim == PRIM_COMBINER && node_number(&body, COMBINER_PRIM) == SCATTER_REPLACE;
    }
    case PRIM_SLICE:
    case PRIM_CONCAT:
    case PRIM_REVERSE:
    case PRIM_PAD:
    case PRIM_DYNAMIC_SLICE:
    case PRIM_DYNAMIC_UPDATE:
    case PRIM_GATHER:
    case PRIM_SELECT: return true;
    default: return false;
  }
}

/* It moves bfloat16 and 8-bit floats by way of a wider type, which loses subnormals and the
 * payloads of NaNs. */
static bool is_widened(DType dtype) {
  return dtype == TT_BF16 || (dtype_is(dtype, KIND_FLOAT) && dtype_bytes(dtype) == 1);
}

static Value move_as_bits(Builder *b, Node node) {
  DType dtype = node.dtype, bits = dtype_unsigned(dtype_bytes(dtype));
  Value *operands = join_values(b, node.operands, node.operand_count, NULL, 0);
  if (!operands) return 0;
  for (int i = 0; i < node.operand_count; i++)
    if (dtype_of(b, operands[i]) == dtype) operands[i] = ir_bitcast(b, operands[i], bits);
  if (node.prim == PRIM_SCATTER) operands[3] = ir_combiner(b, SCATTER_REPLACE, bits);
  node.operands = operands;
  node.dtype = bits;
  return ir_bitcast(b, place_on_cpu(b, node), dtype);
}

/* XLA refines the processor's estimate, whose last digit depends on the width of the vectors that a
 * loop happens to get. So two copies of a fused op could differ. */
static Value exact_rsqrt(Builder *b, Value x) {
  Value wide = dtype_of(b, x) == TT_F64 ? x : ir_convert(b, x, TT_F32);
  return ir_convert(b, ir_div(b, ir_like(b, wide, 1), ir_sqrt(b, wide)), dtype_of(b, x));
}

Value place_on_cpu(Builder *b, Node node) {
  if (is_widened(node.dtype) && only_moves_elements(b, &node)) return move_as_bits(b, node);
  Value rounded = bfloat16_in_wide_loop(b, node);
  if (rounded) return rounded;
  if (node.prim == PRIM_RESULT) return place_result(b, node);
  if (node.prim == PRIM_DYNAMIC_UPDATE || node.prim == PRIM_SCATTER) return update_safely(b, node);
  if (node.prim == PRIM_LOG1P && (node.dtype == TT_F32 || node.dtype == TT_F64))
    return corrected_log(b, node.operands[0]);
  if (node.prim == PRIM_RSQRT && dtype_is(node.dtype, KIND_FLOAT))
    return exact_rsqrt(b, node.operands[0]);
  if (node.prim == PRIM_CONCAT && node.operand_count > MAX_PARTS && rewrites_for_speed())
    return concat_by_groups(b, node);
  if (node.prim == PRIM_SIN || node.prim == PRIM_COS) return place_wave(b, node);
  if (node.prim == PRIM_PAD && rewrites_for_speed()) return place_pad(b, node);
  if (node.prim == PRIM_BARRIER) return place_barrier(b, node);
  if (node.prim == PRIM_CONVOLUTION && node.dtype != TT_BOOL)
    return place_convolution_on_cpu(b, node);
  if (node.prim == PRIM_DOT && node.dtype != TT_BOOL) return place_dot_on_cpu(b, node);
  return place_anywhere(b, node);
}
