/* Embedding tables, and bags of their rows. */
#include "ops/lib/indices.h"
#include "ops/lib/maths.h"
#include "ops/lib/reducing.h"

static void require_index(Op *op, const Arg *index) {
  REQUIRE(op, is_index_dtype(index->dtype),
          "Expected tensor for argument '%s' to have one of the following scalar types: Long, Int; "
          "but got %s instead (while checking arguments for %s)",
          index->name, dtype_name(index->dtype), op->name);
}

static Value load_rows(Op *op, const Arg *table, Arg *indices, TtCode code) {
  if (table->shape.count != 2) builder_fail(op->b, TT_RUNTIME_ERROR, "'weight' must be 2-D");
  require_index(op, indices);
  return checked_index(op, load(op, indices), 0, table->shape.at[0], code);
}

static void lower_embedding(Op *op) {
  Arg *weight = arg(op, "weight");
  ignore_args(op, "padding_idx scale_grad_by_freq sparse");
  Value rows = load_rows(op, weight, arg(op, "indices"), TT_INDEX_ERROR);
  result(op, ir_take(op->b, load(op, weight), 0, rows));
}

static Value is_padding(Op *op, Value rows) {
  return is_equal_to(op->b, rows, (double)int_arg(op, "padding_idx", -1));
}

/* The gradient of a table, from a row of `grads` for each index. It is summed in the opmath type,
 * since in bfloat16 the sum for a frequent token would stall. */
static Value table_gradient(Op *op, Value grads, Arg *indices) {
  Builder *b = op->b;
  int64_t row_count = int_arg(op, "num_weights", 0);
  if (row_count < 0) return builder_fail(b, TT_RUNTIME_ERROR, "num_weights must not be negative");
  DType dtype = dtype_opmath(dtype_of(b, grads));
  Value rows = load_as(op, indices, position_dtype(row_count));
  if (int_arg(op, "padding_idx", -1) >= 0) rows = replace_where(b, is_padding(op, rows), -1, rows);
  Value table = ir_full(b, dtype, DIMS(row_count, size_of(b, grads, -1)), 0);
  table = ir_put(b, PRIM_ADD, table, 0, rows, ir_convert(b, grads, dtype));
  if (!bool_arg(op, "scale_grad_by_freq", false)) return table;
  Value uses = ir_convert(b, count_hits(b, rows, row_count), dtype_real(dtype));
  uses = ir_convert(b, ir_max(b, uses, ir_like(b, uses, 1)), dtype);
  return ir_div(b, table, ir_unsqueeze(b, uses, 1));
}

static void lower_embedding_backward(Op *op) {
  Builder *b = op->b;
  Arg *grad = arg(op, "grad_output"), *indices = arg(op, "indices");
  require_index(op, indices);
  Value grads = load(op, grad);
  Dims shape = dims_append(indices->shape, size_of(b, grads, -1));
  REQUIRE(op, dims_product(shape) == numel_of(b, grads),
          "shape '%s' is invalid for input of size %" PRId64, dims_text(shape).text,
          numel_of(b, grads));
  result(op, ir_convert(b, table_gradient(op, ir_reshape(b, grads, shape), indices), grad->dtype));
}

/* A repeated index writes the same row again, so no row is scaled twice. */
static void lower_embedding_renorm(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *indices = arg(op, "indices");
  REQUIRE(op, self->shape.count == 2, "'weight' must be 2-D");
  require_index(op, indices);
  REQUIRE_KIND(op, self->dtype, KIND_INEXACT);
  Value rows = ir_flatten(b, load(op, indices)), table = load(op, self);
  rows = wrapped_index(op, rows, 0, self->shape.at[0], TT_INDEX_ERROR);
  Value most = load_as(op, arg(op, "max_norm"), dtype_real(dtype_opmath(self->dtype)));
  Value limited =
      limit_norm(b, ir_take(b, table, 0, rows), fixed_arg(op, "norm_type", 2), DIMS(1), most);
  result_like(op, ir_put(b, SCATTER_REPLACE, table, 0, rows, limited), self);
}

/* ---- Bags ---- */

/* PyTorch's numbering. */
enum { BAG_SUM, BAG_MEAN, BAG_MAX };

static void require_bags(Op *op, const Arg *indices, const Arg *offsets, const Arg *scales) {
  const Arg *weight = arg(op, "weight");
  require_index(op, offsets);
  REQUIRE(op, dtype_is(weight->dtype, KIND_FLOAT),
          "embedding_bag: weight must be of a floating point type, but got %s",
          dtype_name(weight->dtype));
  REQUIRE(op, indices->shape.count == 1 && offsets->shape.count == 1,
          "embedding_bag: input and offsets have to be 1D Tensors");
  REQUIRE(op, offsets->shape.at[0] >= bool_arg(op, "include_last_offset", false),
          "include_last_offset: number of offset should be at least 1");
  if (!is_given(scales)) return;
  REQUIRE(op, int_arg(op, "mode", BAG_SUM) == BAG_SUM,
          "embedding_bag: per_sample_weights only supported with mode='sum'");
  REQUIRE(op, scales->dtype == weight->dtype && dims_equal(scales->shape, indices->shape),
          "embedding_bag: per_sample_weights must have the same type as weight and the same shape "
          "as input");
}

/* The bag that each of so many indices is in. */
static Value bags_from_offsets(Op *op, Arg *offsets, int64_t length) {
  Builder *b = op->b;
  Value starts = load_as(op, offsets, TT_I64);
  int64_t count = numel_of(b, starts);
  if (count > 0) {
    Value previous = ir_pad_axis(b, starts, ir_like(b, starts, 0), 0, 1, -1);
    require_on_device(op, is_equal_to(b, ir_narrow(b, starts, 0, 0, 1), 0), TT_RUNTIME_ERROR,
                      "offsets[0] has to be 0");
    require_on_device(
        op, ir_and(b, ir_ge(b, starts, previous), is_at_most(b, starts, (double)length)),
        TT_RUNTIME_ERROR, "offsets can not decrease, or be greater than input's length %" PRId64,
        length);
  }
  return plus(b, marks_passed(b, ir_convert(b, starts, position_dtype(length)), length), -1);
}

/* The greatest of each bag and column, and the first table row that has it. Both are zero for an
 * empty bag. */
static Located bag_maxima(Builder *b, Value vectors, Value rows, Value bags, Value sizes) {
  Dims shape = DIMS(numel_of(b, sizes), size_of(b, vectors, 1));
  Value peaks = ir_full(b, dtype_of(b, vectors), shape, -INFINITY);
  peaks = ir_put(b, PRIM_MAX, peaks, 0, bags, vectors);
  Value positions = axis_positions(b, shape_of(b, vectors), 0);
  Value nowhere = ir_identity(b, PRIM_MIN, dtype_of(b, positions));
  Value is_peak = ir_or(b, ir_eq(b, vectors, ir_take(b, peaks, 0, bags)), is_nan(b, vectors));
  Value firsts = ir_put(b, PRIM_MIN, ir_expand(b, nowhere, shape), 0, bags,
                        ir_select(b, is_peak, positions, nowhere));
  Value is_filled = ir_unsqueeze(b, is_above(b, sizes, 0), 1);
  return (Located){keep_where(b, is_filled, peaks),
                   keep_where(b, is_filled, ir_take(b, rows, 0, firsts))};
}

static Value per_bag_mean(Builder *b, Value totals, Value sizes) {
  return ir_div(b, totals,
                ir_unsqueeze(b, ir_convert(b, at_least(b, sizes, 1), dtype_of(b, totals)), 1));
}

static Value scale_vectors(Op *op, Value vectors, Arg *scales) {
  if (!is_given(scales)) return vectors;
  return ir_mul(op->b, vectors,
                ir_unsqueeze(op->b, load_as(op, scales, dtype_of(op->b, vectors)), 1));
}

/* The last three results serve only the backward ops. */
static void lower_embedding_bag(Op *op) {
  Builder *b = op->b;
  Arg *weight = arg(op, "weight"), *indices = arg(op, "indices"), *offsets = arg(op, "offsets");
  Arg *scales = arg(op, "per_sample_weights");
  int64_t mode = int_arg(op, "mode", BAG_SUM);
  ignore_args(op, "scale_grad_by_freq sparse");
  Value rows = load_rows(op, weight, indices, TT_RUNTIME_ERROR);
  require_bags(op, indices, offsets, scales);
  if (builder_failed(b)) return;
  int64_t count = offsets->shape.at[0] - bool_arg(op, "include_last_offset", false);
  DType dtype = dtype_opmath(weight->dtype), index = dtype_promote(indices->dtype, offsets->dtype);
  Value all_bags = bags_from_offsets(op, offsets, indices->shape.at[0]);
  Value bags = replace_where(b, is_padding(op, rows), -1, all_bags);
  Value sizes = count_hits(b, bags, count);
  Value vectors = ir_convert(b, ir_take(b, load(op, weight), 0, rows), dtype);
  Located reduced = {ir_full(b, dtype, DIMS(count, weight->shape.at[1]), 0), sizes};
  if (mode == BAG_MAX)
    reduced = bag_maxima(b, vectors, rows, bags, sizes);
  else
    reduced.values =
        ir_put(b, PRIM_ADD, reduced.values, 0, bags, scale_vectors(op, vectors, scales));
  if (mode == BAG_MEAN) reduced.values = per_bag_mean(b, reduced.values, sizes);
  result(op, ir_convert(b, reduced.values, weight->dtype));
  result(op, ir_convert(b, all_bags, index));
  result(op, ir_convert(b, sizes, index));
  result(op, ir_convert(b, reduced.positions, index));
}

/* For each index, its bag's row of `grads`, or zeros if it is in no bag. */
static Value bag_gradients(Op *op, Value grads, const Arg *indices) {
  Builder *b = op->b;
  Arg *known = arg(op, "offset2bag"), *offsets = arg(op, "offsets");
  if (rank_of(b, grads) != 2 || indices->shape.count != 1)
    return builder_fail(b, TT_RUNTIME_ERROR, "%s: grad must be 2-D and indices 1-D", op->name);
  int64_t count = size_of(b, grads, 0);
  Value bags = dims_equal(known->shape, indices->shape)
                   ? load_as(op, known, position_dtype(count))
                   : bags_from_offsets(op, offsets, indices->shape.at[0]);
  Value is_in_bag = ir_unsqueeze(b, is_below(b, bags, (double)count), 1);
  return keep_where(b, is_in_bag, ir_take(b, grads, 0, bags));
}

static Value maxima_gradient(Op *op, Value grads, Value sizes) {
  Builder *b = op->b;
  int64_t row_count = int_arg(op, "num_weights", 0);
  Value rows = load_as(op, arg(op, "maximum_indices"), position_dtype(row_count));
  rows = replace_where(b, ir_unsqueeze(b, is_equal_to(b, sizes, 0), 1), -1, rows);
  Value table = ir_full(b, dtype_of(b, grads), DIMS(row_count, size_of(b, grads, 1)), 0);
  return ir_put_along(b, PRIM_ADD, table, 0, rows, grads);
}

static void lower_embedding_bag_backward(Op *op) {
  Builder *b = op->b;
  Arg *grad = arg(op, "grad"), *indices = arg(op, "indices");
  int64_t mode = int_arg(op, "mode", BAG_SUM);
  DECLINE_UNLESS(op, !bool_arg(op, "sparse", false), "the gradient is sparse");
  ignore_args(op, "offsets offset2bag maximum_indices scale_grad_by_freq padding_idx");
  Value grads = load_as(op, grad, dtype_opmath(grad->dtype));
  Value sizes = load_as(op, arg(op, "bag_size"), position_dtype(dims_product(indices->shape)));
  if (mode == BAG_MEAN) grads = per_bag_mean(b, grads, sizes);
  Value vectors =
      scale_vectors(op, bag_gradients(op, grads, indices), arg(op, "per_sample_weights"));
  Value table =
      mode == BAG_MAX ? maxima_gradient(op, grads, sizes) : table_gradient(op, vectors, indices);
  result(op, ir_convert(b, table, grad->dtype));
}

static void lower_bag_scales_backward(Op *op) {
  Builder *b = op->b;
  Arg *grad = arg(op, "grad"), *weight = arg(op, "weight"), *indices = arg(op, "indices");
  REQUIRE(op, int_arg(op, "mode", BAG_SUM) == BAG_SUM,
          "embedding_bag_backward: per_sample_weights only supported for mode='sum'");
  DType dtype = dtype_opmath(grad->dtype);
  Value rows = load_rows(op, weight, indices, TT_RUNTIME_ERROR);
  Value vectors = ir_convert(b, ir_take(b, load(op, weight), 0, rows), dtype);
  Value products = ir_mul(b, vectors, bag_gradients(op, load_as(op, grad, dtype), indices));
  Value sums = replace_where(b, is_padding(op, rows), 0, ir_reduce(b, PRIM_ADD, products, DIMS(1)));
  result(op, ir_convert(b, sums, grad->dtype));
}

const Rule embeddings_rules[] = {
    {"embedding", lower_embedding},
    {"embedding_dense_backward", lower_embedding_backward},
    {"embedding_renorm", lower_embedding_renorm},
    {"_embedding_bag", lower_embedding_bag},
    {"_embedding_bag_forward_only", lower_embedding_bag},
    {"_embedding_bag_backward", lower_embedding_bag_backward},
    {"_embedding_bag_dense_backward", lower_embedding_bag_backward},
    {"_embedding_bag_per_sample_weights_backward", lower_bag_scales_backward},
    {0},
};
