#include "ops/lib/layers.h"

#include <math.h>

Value load_wide(Op *op, Arg *tensor) { return load_as(op, tensor, dtype_opmath(tensor->dtype)); }

void require_dtype(Op *op, const Arg *tensor, DType dtype) {
  REQUIRE(op, !is_given(tensor) || tensor->dtype == dtype,
          "%s: expected scalar type %s for `%s` but found %s", op->rule->name, dtype_name(dtype),
          tensor->name, dtype_name(tensor->dtype));
}

void require_shape(Op *op, const Arg *tensor, Dims shape) {
  REQUIRE(op, !is_given(tensor) || dims_equal(tensor->shape, shape),
          "%s: expected `%s` to have size %s, but got %s", op->rule->name, tensor->name,
          dims_text(shape).text, dims_text(tensor->shape).text);
}

bool is_wanted(Op *op, int index) {
  Dims mask = ints_arg(op, "output_mask");
  return index < mask.count && mask.at[index];
}

void result_as(Op *op, Value value, const Arg *like) {
  bool has_same_rank = rank_of(op->b, value) == like->shape.count;
  result_formatted(op, ir_convert(op->b, value, like->dtype),
                   has_same_rank ? suggested_format(like) : TT_CONTIGUOUS);
}

Value sum_keepdim(Builder *b, Value x, Dims axes) {
  return ir_reduce_keepdim(b, PRIM_ADD, x, axes);
}

Value mean_keepdim(Builder *b, Value x, Dims axes) {
  return over(b, sum_keepdim(b, x, axes), (double)dims_product(dims_pick(shape_of(b, x), axes)));
}

Value softmax_of(Builder *b, Value x, Dims axes) {
  Value powers = ir_exp(b, ir_sub(b, x, ir_reduce_keepdim(b, PRIM_MAX, x, axes)));
  return ir_mul(b, powers, reciprocal_of(b, sum_keepdim(b, powers, axes)));
}

Value gelu_or_relu(Builder *b, Value x, bool uses_gelu) {
  if (!uses_gelu) return at_least(b, x, 0);
  return ir_mul(b, times(b, x, 0.5), plus(b, ir_erf(b, times(b, x, M_SQRT1_2)), 1));
}

Value is_between(Builder *b, Value x, int64_t low, int64_t end) {
  DType dtype = dtype_of(b, x);
  return ir_and(b, ir_ge(b, x, ir_int(b, dtype, low)), ir_lt(b, x, ir_int(b, dtype, end)));
}

Value vector_along(Builder *b, Value vector, int axis, int rank) {
  return ir_reshape(b, vector, dims_replace(dims_filled(rank, 1), axis, numel_of(b, vector)));
}

Value positions_along(Builder *b, int64_t size, int axis, int rank) {
  return ir_iota(b, TT_I32, dims_replace(dims_filled(rank, 1), axis, size), axis);
}

Value repeat_along(Builder *b, Value x, int axis, int64_t repeats) {
  if (repeats == 1) return x;
  Dims shape = shape_of(b, x);
  Dims old_axes = dims_complement(DIMS(axis + 1), shape.count + 1);
  Value copies = ir_broadcast(b, x, dims_insert(shape, axis + 1, repeats), old_axes);
  return ir_reshape(b, copies,
                    dims_replace(shape, axis, dims_product(DIMS(size_of(b, x, axis), repeats))));
}
