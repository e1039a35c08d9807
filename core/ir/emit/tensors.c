/* Emitters of the primitives that map or move elements. */
#include <float.h>

#include "ir/emit/emit.h"

Value ir_parameter(Builder *b, DType dtype, Dims shape) {
  return emit(b, (NodeSpec){PRIM_PARAMETER, .dtype = dtype, .shape = &shape});
}

Value ir_iota(Builder *b, DType dtype, Dims shape, int axis) {
  /* Counting in a narrow float would round on the way, and XLA cannot count in booleans. */
  bool counts_itself = dtype_is(dtype, KIND_REAL) && dtype_bytes(dtype) >= 4;
  DType counter = counts_itself ? dtype : TT_I32;
  return ir_convert(b, emit(b, (NodeSpec){PRIM_IOTA, LISTS(DIMS(axis)), counter, &shape}), dtype);
}

/* ---- Elementwise ---- */

static void broadcast_together(Builder *b, Value *xs, int count) {
  Node first = node_at(b, xs[0]);
  bool are_alike = true;
  for (int i = 1; i < count; i++) {
    Node other = node_at(b, xs[i]);
    are_alike &= same_shape(&first, &other);
  }
  if (are_alike) return;
  Dims shape = node_shape(&first);
  for (int i = 1; i < count; i++) {
    Dims joined;
    if (!dims_broadcast(shape, shape_of(b, xs[i]), &joined))
      builder_fail(b, TT_INTERNAL, "the shapes %s and %s do not broadcast", dims_text(shape).text,
                   dims_text(shape_of(b, xs[i])).text);
    shape = joined;
  }
  for (int i = 0; i < count; i++) xs[i] = ir_expand(b, xs[i], shape);
}

static Value emit_elementwise(Builder *b, Prim prim, Value *xs, int count) {
  if (prim >= PRIM_COUNT || !prim_facts[prim].kinds)
    return builder_fail(b, TT_INTERNAL, "primitive %d is not elementwise", prim);
  broadcast_together(b, xs, count);
  return emit(b, (NodeSpec){prim, xs, count});
}

Value ir_unary(Builder *b, Prim prim, Value x) {
  if (prim == PRIM_ABS && dtype_is(dtype_of(b, x), KIND_BOOLEAN | KIND_UNSIGNED))
    return b->error ? 0 : x;
  return emit_elementwise(b, prim, &x, 1);
}

Value ir_binary(Builder *b, Prim prim, Value x, Value y) {
  return emit_elementwise(b, prim, (Value[]){x, y}, 2);
}

Value ir_select(Builder *b, Value condition, Value if_true, Value if_false) {
  Value xs[] = {condition, if_true, if_false};
  broadcast_together(b, xs, 3);
  return emit(b, (NodeSpec){PRIM_SELECT, xs, 3});
}

static Value emit_convert(Builder *b, Value x, DType dtype) {
  return emit(b, (NodeSpec){PRIM_CONVERT, OPERANDS(x), .dtype = dtype});
}

/* XLA saturates, where a CPU converts to a signed register and keeps the low bits. */
static Value float_to_integer(Builder *b, Value x, DType dtype) {
  Value wrapped = emit_convert(b, x, dtype_bytes(dtype) < 4 || dtype == TT_I32 ? TT_I32 : TT_I64);
  wrapped = emit_convert(b, wrapped, dtype);
  if (dtype != TT_U64) return wrapped;
  Value is_negative = ir_lt(b, x, ir_like(b, x, 0));
  return ir_select(b, is_negative, wrapped, emit_convert(b, x, dtype));
}

/* To nearest, ties to even, for a float32 that is not NaN. A carry goes on into the exponent. */
static Value round_mantissa(Builder *b, Value x, int kept_bits) {
  int dropped = FLT_MANT_DIG - 1 - kept_bits;
  Value bits = ir_bitcast(b, x, TT_U32), unit = ir_int(b, TT_U32, 1);
  Value is_odd = ir_and(b, ir_shr(b, bits, ir_int(b, TT_U32, dropped)), unit);
  bits = ir_add(b, ir_add(b, bits, is_odd), ir_int(b, TT_U32, (1 << (dropped - 1)) - 1));
  return ir_bitcast(b, ir_and(b, bits, ir_int(b, TT_U32, -(1 << dropped))), TT_F32);
}

/* XLA may reach an 8-bit float by way of float16, and round twice, so it is given a number that
 * needs no rounding. In the types with no negative zero, that zero's bits mean NaN. */
static Value round_to_float8(Builder *b, Value x, DType dtype) {
  int kept_bits = dtype == TT_F8E4M3FN || dtype == TT_F8E4M3FNUZ ? 3 : 2;
  double tiny = dtype_tiny(dtype), step = tiny / (1 << kept_bits);
  Value steps = ir_round(b, ir_mul(b, x, ir_like(b, x, 1 / step))), zero = ir_like(b, x, 0);
  Value subnormal = ir_mul(b, steps, ir_like(b, x, step));
  if (dtype == TT_F8E4M3FNUZ || dtype == TT_F8E5M2FNUZ)
    subnormal = ir_select(b, ir_eq(b, steps, zero), zero, subnormal);
  Value is_normal = ir_ge(b, ir_abs(b, x), ir_like(b, x, tiny));
  return ir_select(b, is_normal, round_mantissa(b, x, kept_bits), subnormal);
}

/* PyTorch rounds to float32 first. Two of its 8-bit floats saturate where XLA's give NaN. */
static Value to_narrow_float(Builder *b, Value x, DType dtype) {
  if (dtype_bytes(dtype_of(b, x)) >= 4 || dtype_bytes(dtype) == 1) x = emit_convert(b, x, TT_F32);
  if (dtype == TT_F8E4M3FN) {
    double highest = dtype_highest_real(dtype);
    x = ir_min(b, ir_max(b, x, ir_like(b, x, -highest)), ir_like(b, x, highest));
  }
  if (dtype_bytes(dtype) == 1 && dtype != TT_F8E8M0FNU) x = round_to_float8(b, x, dtype);
  if (dtype != TT_F8E8M0FNU) return emit_convert(b, x, dtype);
  Value is_zero = ir_eq(b, x, ir_like(b, x, 0)), least = ir_identity(b, PRIM_MAX, dtype);
  return ir_select(b, is_zero, least, emit_convert(b, ir_abs(b, x), dtype));
}

static Value to_boolean(Builder *b, Value x) {
  Node node = node_at(b, x);
  if (node.prim == PRIM_CONVERT && dtype_of(b, node.operands[0]) == TT_BOOL)
    return node.operands[0];
  if (dtype_is(node.dtype, KIND_COMPLEX)) return ir_ne(b, x, ir_like(b, x, 0));
  return emit_convert(b, x, TT_BOOL);
}

Value ir_convert(Builder *b, Value x, DType dtype) {
  if (b->error) return 0;
  DType from = dtype_of(b, x);
  if (from == dtype && x) return x;
  if (dtype == TT_BOOL) return to_boolean(b, x);
  bool was_complex = dtype_is(from, KIND_COMPLEX), is_complex = dtype_is(dtype, KIND_COMPLEX);
  if (was_complex && !is_complex) return ir_convert(b, ir_real(b, x), dtype);
  if (is_complex && !was_complex) {
    Value real = ir_convert(b, x, dtype_real(dtype));
    return ir_complex(b, real, ir_like(b, real, 0));
  }
  if (dtype_is(from, KIND_FLOAT) && dtype_is(dtype, KIND_INTEGER))
    return float_to_integer(b, x, dtype);
  if (dtype_opmath(dtype) != dtype) return to_narrow_float(b, x, dtype);
  return emit_convert(b, x, dtype);
}

Value ir_bitcast(Builder *b, Value x, DType dtype) {
  return emit(b, (NodeSpec){PRIM_BITCAST, OPERANDS(x), .dtype = dtype});
}

/* ---- Shapes ---- */

Value ir_reshape(Builder *b, Value x, Dims shape) {
  return emit(b, (NodeSpec){PRIM_RESHAPE, OPERANDS(x), .shape = &shape});
}

Value ir_transpose(Builder *b, Value x, Dims permutation) {
  return emit(b, (NodeSpec){PRIM_TRANSPOSE, OPERANDS(x), LISTS(permutation)});
}

Value ir_broadcast(Builder *b, Value x, Dims shape, Dims axes) {
  return emit(b, (NodeSpec){PRIM_BROADCAST, OPERANDS(x), LISTS(axes), .shape = &shape});
}

Value ir_expand(Builder *b, Value x, Dims shape) {
  if (x && !b->error && dims_equal(shape_of(b, x), shape)) return x;
  return ir_broadcast(b, x, shape, dims_range(shape.count - rank_of(b, x), shape.count));
}

Value ir_slice(Builder *b, Value x, Dims starts, Dims limits, Dims steps) {
  int rank = rank_of(b, x);
  return emit(b,
              (NodeSpec){PRIM_SLICE, OPERANDS(x),
                         LISTS(or_filled(starts, rank, 0), limits.count ? limits : shape_of(b, x),
                               or_filled(steps, rank, 1))});
}

Value ir_concat(Builder *b, const Value *parts, int count, int axis) {
  return emit(b, (NodeSpec){PRIM_CONCAT, parts, count, LISTS(DIMS(axis))});
}

Value ir_reverse(Builder *b, Value x, Dims axes) {
  return emit(b, (NodeSpec){PRIM_REVERSE, OPERANDS(x), LISTS(axes)});
}

Value ir_pad(Builder *b, Value x, Value filler, Dims low, Dims high, Dims interior) {
  int rank = rank_of(b, x);
  return emit(b, (NodeSpec){PRIM_PAD, OPERANDS(x, filler),
                            LISTS(or_filled(low, rank, 0), or_filled(high, rank, 0),
                                  or_filled(interior, rank, 0))});
}

Value ir_dynamic_slice(Builder *b, Value x, const Value *starts, Dims sizes) {
  int rank = rank_of(b, x);
  const Value *operands = join_values(b, &x, 1, starts, rank);
  return emit(b, (NodeSpec){PRIM_DYNAMIC_SLICE, operands, 1 + rank, LISTS(sizes)});
}

Value ir_dynamic_update(Builder *b, Value x, Value update, const Value *starts) {
  int rank = rank_of(b, x);
  const Value *operands = join_values(b, (Value[]){x, update}, 2, starts, rank);
  return emit(b, (NodeSpec){PRIM_DYNAMIC_UPDATE, operands, 2 + rank});
}

/* ---- Shorthands ---- */

static bool check_axis(Builder *b, int axis, int rank) {
  if (axis < 0 || axis >= rank)
    builder_fail(b, TT_INTERNAL, "axis %d is out of range for rank %d", axis, rank);
  return !b->error;
}

/* Zeros, but for one axis. */
static Dims on_axis(const Builder *b, Value x, int axis, int64_t item) {
  return dims_replace(dims_filled(rank_of(b, x), 0), axis, item);
}

Value ir_narrow(Builder *b, Value x, int axis, int64_t start, int64_t length) {
  if (!check_axis(b, axis, rank_of(b, x))) return 0;
  int64_t limit;
  if (__builtin_add_overflow(start, length, &limit)) limit = -1;
  return ir_slice(b, x, on_axis(b, x, axis, start), dims_replace(shape_of(b, x), axis, limit),
                  NO_DIMS);
}

Value ir_squeeze(Builder *b, Value x, int axis) {
  if (!check_axis(b, axis, rank_of(b, x))) return 0;
  return ir_reshape(b, x, dims_remove(shape_of(b, x), axis));
}

Value ir_unsqueeze(Builder *b, Value x, int axis) {
  if (!check_axis(b, axis, rank_of(b, x) + 1)) return 0;
  return ir_reshape(b, x, dims_insert(shape_of(b, x), axis, 1));
}

Value ir_element(Builder *b, Value vector, int64_t position) {
  return ir_reshape(b, ir_narrow(b, vector, 0, position, 1), NO_DIMS);
}

Value ir_flatten(Builder *b, Value x) { return ir_reshape(b, x, DIMS(numel_of(b, x))); }

Value ir_move_axis(Builder *b, Value x, int from, int to) {
  int rank = rank_of(b, x);
  if (!check_axis(b, from, rank) || !check_axis(b, to, rank)) return 0;
  return ir_transpose(b, x, dims_insert(dims_remove(dims_range(0, rank), from), to, from));
}

Value ir_swap_axes(Builder *b, Value x, int first, int second) {
  int rank = rank_of(b, x);
  if (!check_axis(b, first, rank) || !check_axis(b, second, rank)) return 0;
  return ir_transpose(
      b, x, dims_replace(dims_replace(dims_range(0, rank), first, second), second, first));
}

Value ir_pad_axis(Builder *b, Value x, Value filler, int axis, int64_t low, int64_t high) {
  if (!check_axis(b, axis, rank_of(b, x))) return 0;
  return ir_pad(b, x, filler, on_axis(b, x, axis, low), on_axis(b, x, axis, high), NO_DIMS);
}

/* ---- Indexing ---- */

#define INDEXING_LISTS(indexing)                                                                   \
  (indexing)->window_axes, (indexing)->collapsed_axes, (indexing)->operand_batch_axes,             \
      (indexing)->index_batch_axes, (indexing)->indexed_axes, DIMS((indexing)->index_vector_axis), \
      DIMS((indexing)->is_unique), DIMS((indexing)->is_sorted)

Value ir_gather(Builder *b, Value x, Value indices, const Indexing *indexing, Dims slice_sizes) {
  return emit(b, (NodeSpec){PRIM_GATHER, OPERANDS(x, indices),
                            LISTS(INDEXING_LISTS(indexing), slice_sizes)});
}

Value ir_scatter(Builder *b, Prim combiner, Value x, Value indices, Value updates,
                 const Indexing *indexing) {
  Value body = ir_combiner(b, combiner, dtype_of(b, x));
  return emit(b, (NodeSpec){PRIM_SCATTER, OPERANDS(x, indices, updates, body),
                            LISTS(INDEXING_LISTS(indexing))});
}

static Indexing whole_slices(const Builder *b, Value x, int axis, Value indices) {
  int index_rank = rank_of(b, indices);
  Dims after = dims_range(axis + index_rank, rank_of(b, x) - 1 + index_rank);
  return (Indexing){.window_axes = dims_concat(dims_range(0, axis), after),
                    .collapsed_axes = DIMS(axis),
                    .indexed_axes = DIMS(axis),
                    .index_vector_axis = index_rank};
}

Value ir_take(Builder *b, Value x, int axis, Value indices) {
  if (!check_axis(b, axis, rank_of(b, x))) return 0;
  Indexing indexing = whole_slices(b, x, axis, indices);
  return ir_gather(b, x, indices, &indexing, dims_replace(shape_of(b, x), axis, 1));
}

Value ir_put(Builder *b, Prim combiner, Value x, int axis, Value indices, Value updates) {
  if (!check_axis(b, axis, rank_of(b, x))) return 0;
  Indexing indexing = whole_slices(b, x, axis, indices);
  return ir_scatter(b, combiner, x, indices, updates, &indexing);
}

static Indexing single_elements(int rank, int axis) {
  Dims others = dims_complement(DIMS(axis), rank);
  return (Indexing){.collapsed_axes = DIMS(axis),
                    .operand_batch_axes = others,
                    .index_batch_axes = others,
                    .indexed_axes = DIMS(axis),
                    .index_vector_axis = rank};
}

Value ir_take_along(Builder *b, Value x, int axis, Value indices) {
  Indexing indexing = single_elements(rank_of(b, x), axis);
  return ir_gather(b, x, indices, &indexing, dims_filled(rank_of(b, x), 1));
}

Value ir_put_along(Builder *b, Prim combiner, Value x, int axis, Value indices, Value updates) {
  Indexing indexing = single_elements(rank_of(b, x), axis);
  return ir_scatter(b, combiner, x, indices, updates, &indexing);
}
