#include "ops/lib/indices.h"

#include "ops/lib/reducing.h"

Value evenly_spaced(Builder *b, Value start, Value end, int64_t steps) {
  if (steps <= 1) return ir_expand(b, start, DIMS(steps));
  DType dtype = dtype_of(b, start);
  Value step = divide_by_count(b, ir_sub(b, end, start), (double)(steps - 1));
  Value index = axis_positions(b, DIMS(steps), 0);
  Value remaining = ir_sub(b, ir_int(b, dtype_of(b, index), steps - 1), index);
  Value rising = ir_add(b, start, ir_mul(b, step, ir_convert(b, index, dtype)));
  Value falling = ir_sub(b, end, ir_mul(b, step, ir_convert(b, remaining, dtype)));
  return ir_select(b, ir_lt(b, index, ir_int(b, dtype_of(b, index), steps / 2)), rising, falling);
}

int64_t clamp_diagonal(int64_t diagonal, int64_t rows, int64_t columns) {
  if (diagonal < -rows) return -rows;
  return diagonal > columns ? columns : diagonal;
}

Value diagonal_mask(Builder *b, Prim comparison, int64_t rows, int64_t columns, int64_t diagonal) {
  Dims shape = DIMS(rows, columns);
  DType dtype = position_dtype(rows > columns ? rows : columns);
  Value diagonals = ir_sub(b, ir_iota(b, dtype, shape, 1), ir_iota(b, dtype, shape, 0));
  Value limit = ir_int(b, dtype, clamp_diagonal(diagonal, rows, columns));
  return ir_binary(b, comparison, diagonals, limit);
}

Dims shape_at_least_1d(Dims shape) { return shape.count ? shape : DIMS(1); }

Value at_least_1d(Builder *b, Value x) {
  return ir_reshape(b, x, shape_at_least_1d(shape_of(b, x)));
}

static Value index_from(Op *op, Value index, int64_t lowest, int axis, int64_t size, TtCode code) {
  Builder *b = op->b;
  DType dtype = position_dtype(size);
  if (numel_of(b, index) == 0) return ir_convert(b, index, dtype);
  if (size == 0)
    return builder_fail(b, code, "index is out of bounds for dimension %d with size 0", axis);
  DType wide = dtype_of(b, index) == TT_I64 ? TT_I64 : dtype;
  index = ir_convert(b, index, wide);
  Value is_valid =
      ir_and(b, ir_ge(b, index, ir_int(b, wide, lowest)), ir_lt(b, index, ir_int(b, wide, size)));
  require_on_device(op, is_valid, code,
                    "index is out of bounds for dimension %d with size %" PRId64, axis, size);
  return ir_convert(b, index, dtype);
}

Value checked_index(Op *op, Value index, int axis, int64_t size, TtCode code) {
  return index_from(op, index, 0, axis, size, code);
}

Value wrapped_index(Op *op, Value index, int axis, int64_t size, TtCode code) {
  Builder *b = op->b;
  index = index_from(op, index, -size, axis, size, code);
  Value from_end = ir_add(b, index, ir_int(b, dtype_of(b, index), size));
  return ir_select(b, ir_lt(b, index, ir_like(b, index, 0)), from_end, index);
}

Value true_ranks(Builder *b, Value mask) {
  Value counts = running_count(b, ir_flatten(b, mask), 0);
  return ir_reshape(b, ir_sub(b, counts, ir_like(b, counts, 1)), shape_of(b, mask));
}

Value count_hits(Builder *b, Value positions, int64_t count) {
  DType dtype = position_dtype(numel_of(b, positions));
  return ir_put(b, PRIM_ADD, ir_full(b, dtype, DIMS(count), 0), 0, positions,
                ir_full(b, dtype, shape_of(b, positions), 1));
}

Value marks_passed(Builder *b, Value marks, int64_t length) {
  return scan(b, PRIM_ADD, count_hits(b, marks, length), 0);
}

Value mask_of_memory(Builder *b, Value mask, const Arg *tensor) {
  Dims shared = NO_DIMS;
  for (int axis = 0; axis < tensor->shape.count; axis++) {
    if (tensor->strides.at[axis] == 0 && tensor->shape.at[axis] > 1) {
      shared = dims_append(shared, axis);
    }
  }
  if (shared.count == 0) return mask;
  return ir_reduce_keepdim(b, PRIM_OR, ir_expand(b, mask, tensor->shape), shared);
}

Value true_positions(Builder *b, Value mask, int64_t count) {
  mask = ir_flatten(b, mask);
  Value positions = axis_positions(b, shape_of(b, mask), 0);
  Value slots = ir_select(b, mask, true_ranks(b, mask), ir_like(b, positions, -1));
  Value none = ir_expand(b, ir_int(b, dtype_of(b, positions), numel_of(b, mask)), DIMS(count));
  return ir_put(b, SCATTER_REPLACE, none, 0, slots, positions);
}

int64_t read_true_count(Op *op, Value mask) {
  if (numel_of(op->b, mask) == 0) return 0;
  return read_back(op, count_true(op->b, mask, dims_range(0, rank_of(op->b, mask))));
}

Value unravel(Builder *b, Value flat_positions, Dims shape, int axis) {
  if (dims_product(shape) == 0) return flat_positions;
  DType dtype = dtype_of(b, flat_positions);
  int64_t stride = dims_product(dims_slice(shape, axis + 1, shape.count));
  Value rows = stride == 1 ? flat_positions : ir_div(b, flat_positions, ir_int(b, dtype, stride));
  return axis == 0 ? rows : ir_rem(b, rows, ir_int(b, dtype, shape.at[axis]));
}
