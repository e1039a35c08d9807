#include "ops/lib/matrices.h"

int64_t diagonal_length(const Builder *b, Value x) {
  return row_count(b, x) < column_count(b, x) ? row_count(b, x) : column_count(b, x);
}

Value zero_stack(Builder *b, Value like, DType dtype, int64_t rows, int64_t columns) {
  return ir_full(b, dtype, DIMS(size_of(b, like, BATCH_AXIS), rows, columns), 0);
}

Value identity_stack(Builder *b, Value like, int64_t rows, int64_t columns) {
  Value zeros = zero_stack(b, like, dtype_of(b, like), rows, columns);
  return replace_where(b, ir_eq(b, row_numbers(b, zeros), column_numbers(b, zeros)), 1, zeros);
}

/* ---- Positions ---- */

Value row_numbers(Builder *b, Value x) {
  return ir_iota(b, TT_I32, DIMS(1, row_count(b, x), 1), ROW_AXIS);
}

Value column_numbers(Builder *b, Value x) {
  return ir_iota(b, TT_I32, DIMS(1, 1, column_count(b, x)), COLUMN_AXIS);
}

Value step_from_end(Builder *b, const Loop *loop, int64_t steps) {
  return ir_sub(b, ir_int(b, TT_I32, steps - 1), loop->step);
}

Value first_marked(Builder *b, Value mask) {
  Value none = ir_int(b, TT_I32, INT32_MAX);
  Value marked = ir_select(b, mask, plus(b, row_numbers(b, mask), 1), none);
  Value first = ir_reduce_keepdim(b, PRIM_MIN, marked, DIMS(ROW_AXIS));
  return keep_where(b, ir_ne(b, first, none), first);
}

/* ---- Parts ---- */

static Value lines_at(Builder *b, Value x, int axis, Value position, int64_t count) {
  Value zero = ir_int(b, TT_I32, 0), starts[] = {zero, zero, zero};
  starts[axis] = position;
  return ir_dynamic_slice(b, x, starts, dims_replace(shape_of(b, x), axis, count));
}

Value rows_at(Builder *b, Value x, Value position, int64_t count) {
  return lines_at(b, x, ROW_AXIS, position, count);
}

Value columns_at(Builder *b, Value x, Value position, int64_t count) {
  return lines_at(b, x, COLUMN_AXIS, position, count);
}

Value row_at(Builder *b, Value x, Value position) { return rows_at(b, x, position, 1); }
Value column_at(Builder *b, Value x, Value position) { return columns_at(b, x, position, 1); }

Value with_rows(Builder *b, Value x, Value position, Value rows) {
  Value zero = ir_int(b, TT_I32, 0);
  return ir_dynamic_update(b, x, rows, (Value[]){zero, position, zero});
}

Value with_columns(Builder *b, Value x, Value position, Value columns) {
  Value zero = ir_int(b, TT_I32, 0);
  return ir_dynamic_update(b, x, columns, (Value[]){zero, zero, position});
}

Value row_picked(Builder *b, Value x, Value positions) {
  return column_sums(b, keep_where(b, ir_eq(b, row_numbers(b, x), positions), x));
}

Value column_picked(Builder *b, Value x, Value positions) {
  return row_sums(b, keep_where(b, ir_eq(b, column_numbers(b, x), positions), x));
}

Value swap_rows(Builder *b, Value x, Value first, Value second) {
  Value rows = row_numbers(b, x);
  Value first_row = rank_of(b, first) ? row_picked(b, x, first) : row_at(b, x, first);
  return ir_select(b, ir_eq(b, rows, first), row_picked(b, x, second),
                   ir_select(b, ir_eq(b, rows, second), first_row, x));
}

Value lines_taken(Builder *b, Value x, int axis, Value positions) {
  Indexing whole_lines = {.window_axes = DIMS(axis == ROW_AXIS ? COLUMN_AXIS : ROW_AXIS),
                          .collapsed_axes = DIMS(axis),
                          .operand_batch_axes = DIMS(BATCH_AXIS),
                          .index_batch_axes = DIMS(BATCH_AXIS),
                          .indexed_axes = DIMS(axis),
                          .index_vector_axis = COLUMN_AXIS};
  Dims line = dims_replace(dims_replace(shape_of(b, x), BATCH_AXIS, 1), axis, 1);
  return ir_gather(b, x, positions, &whole_lines, line);
}

Value reorder_rows(Builder *b, Value x, Value order) {
  return numel_of(b, x) ? lines_taken(b, x, ROW_AXIS, order) : x;
}

static Value resized_along(Builder *b, Value x, int axis, int64_t size) {
  int64_t missing = size - size_of(b, x, axis);
  if (missing <= 0) return ir_narrow(b, x, axis, 0, size);
  return ir_pad_axis(b, x, ir_like(b, x, 0), axis, 0, missing);
}

Value resized(Builder *b, Value x, int64_t rows, int64_t columns) {
  return resized_along(b, resized_along(b, x, ROW_AXIS, rows), COLUMN_AXIS, columns);
}

Value shifted_down(Builder *b, Value x, int64_t distance) {
  return ir_pad_axis(b, x, ir_like(b, x, 0), ROW_AXIS, distance, -distance);
}

Value diagonal_of(Builder *b, Value x) {
  int64_t length = diagonal_length(b, x);
  return row_sums(b, triangle_of(b, PRIM_EQ, resized(b, x, length, length)));
}

Value triangle_of(Builder *b, Prim comparison, Value x) {
  return keep_where(b, ir_binary(b, comparison, row_numbers(b, x), column_numbers(b, x)), x);
}

/* ---- Algebra ---- */

Value transpose_of(Builder *b, Value x) {
  return ir_transpose(b, x, DIMS(BATCH_AXIS, COLUMN_AXIS, ROW_AXIS));
}

Value adjoint_of(Builder *b, Value x) { return conjugate_of(b, transpose_of(b, x)); }

Value hermitian_from_lower(Builder *b, Value x) {
  Value rows = row_numbers(b, x), columns = column_numbers(b, x);
  Value mirrored = ir_select(b, ir_ge(b, rows, columns), x, adjoint_of(b, x));
  Value real_part = ir_convert(b, ir_real(b, x), dtype_of(b, x));
  return ir_select(b, ir_eq(b, rows, columns), real_part, mirrored);
}

Value column_sums(Builder *b, Value x) { return ir_reduce_keepdim(b, PRIM_ADD, x, DIMS(ROW_AXIS)); }
Value row_sums(Builder *b, Value x) { return ir_reduce_keepdim(b, PRIM_ADD, x, DIMS(COLUMN_AXIS)); }

static Value on_each_part(Builder *b, Prim prim, Value x, Value real) {
  if (!has_kind(b, x, KIND_COMPLEX)) return ir_binary(b, prim, x, real);
  return ir_complex(b, ir_binary(b, prim, ir_real(b, x), real),
                    ir_binary(b, prim, ir_imag(b, x), real));
}

Value scaled_by(Builder *b, Value x, Value factor) { return on_each_part(b, PRIM_MUL, x, factor); }

Value divided_by(Builder *b, Value x, Value divisor) {
  return on_each_part(b, PRIM_DIV, x, divisor);
}

Value nonzero_or_one(Builder *b, Value x) { return replace_where(b, is_equal_to(b, x, 0), 1, x); }

Value squared_modulus(Builder *b, Value x) {
  if (!has_kind(b, x, KIND_COMPLEX)) return square_of(b, x);
  return ir_add(b, square_of(b, ir_real(b, x)), square_of(b, ir_imag(b, x)));
}

Value phase_of(Builder *b, Value x) { return nonzero_or_one(b, ir_sign(b, x)); }

Value pivot_size(Builder *b, Value x) {
  if (!has_kind(b, x, KIND_COMPLEX)) return ir_abs(b, x);
  return ir_add(b, ir_abs(b, ir_real(b, x)), ir_abs(b, ir_imag(b, x)));
}

Value binary_scale(Builder *b, Value x, Dims axes) {
  Value largest = at_least(b, ir_reduce_keepdim(b, PRIM_MAX, pivot_size(b, x), axes), 0);
  Value exponent = plus(b, ir_floor(b, times(b, ir_log(b, largest), M_LOG2E)), -1);
  /* A subnormal scale would be flushed to zero. */
  Value scale =
      at_least(b, ir_pow(b, ir_like(b, largest, 2), exponent), dtype_tiny(dtype_of(b, largest)));
  return replace_where(b, is_equal_to(b, largest, 0), 1, scale);
}

Value column_norms(Builder *b, Value x) {
  Value scale = binary_scale(b, x, DIMS(ROW_AXIS));
  return ir_mul(b, ir_sqrt(b, column_sums(b, squared_modulus(b, divided_by(b, x, scale)))), scale);
}

Value any_of(Builder *b, Value mask) {
  return ir_reduce(b, PRIM_OR, mask, dims_range(0, rank_of(b, mask)));
}
