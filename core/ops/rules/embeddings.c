/* Embedding tables, and bags of their rows. */
#include "ops/lib/chunks.h"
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

/* It is summed in the opmath type, since in bfloat16 the sum for a frequent token would stall. */
static Value zero_gradient(Op *op, Value grads) {
  Builder *b = op->b;
  int64_t row_count = int_arg(op, "num_weights", 0);
  if (row_count < 0) return builder_fail(b, TT_RUNTIME_ERROR, "num_weights must not be negative");
  return ir_full(b, dtype_opmath(dtype_of(b, grads)), DIMS(row_count, size_of(b, grads, -1)), 0);
}

/* The table's row that each index adds its gradient to, or -1. */
static Value trained_rows(Op *op, Arg *indices) {
  Value rows = load_as(op, indices, position_dtype(int_arg(op, "num_weights", 0)));
  if (int_arg(op, "padding_idx", -1) < 0) return rows;
  return replace_where(op->b, is_padding(op, rows), -1, rows);
}

static Value scaled_by_frequency(Op *op, Value table, Value rows) {
  Builder *b = op->b;
  if (!bool_arg(op, "scale_grad_by_freq", false)) return table;
  DType dtype = dtype_of(b, table);
  Value uses = ir_convert(b, count_hits(b, rows, size_of(b, table, 0)), dtype_real(dtype));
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
  grads = ir_reshape(b, grads, shape);
  Value rows = trained_rows(op, indices), table = zero_gradient(op, grads);
  table = ir_put(b, PRIM_ADD, table, 0, rows, ir_convert(b, grads, dtype_of(b, table)));
  result(op, ir_convert(b, scaled_by_frequency(op, table, rows), grad->dtype));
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

/* ---- Bags. A row for every index is far more than the bags hold, so they go in chunks. ---- */

/* PyTorch's numbering. */
enum { BAG_SUM, BAG_MEAN, BAG_MAX };

static void require_bags(Op *op, const Arg *indices, const Arg *offsets, const Arg *scales) {
  const Arg *weight = arg(op, "weight");
  require_index(op, offsets);
  REQUIRE(op, dtype_is(weight->dtype, KIND_FLOAT),
          "embedding_bag: weight must be of a floating point type, but got %s",
          dtype_name(weight->dtype));
  REQUIRE(
      op, indices->shape.count == 1,
      "input has to be a 1D or 2D Tensor, and 1D if it has offsets, but got Tensor of dimension %d",
      indices->shape.count);
  REQUIRE(op, offsets->shape.count == 1,
          "offsets has to be a 1D Tensor, but got Tensor of dimension %d", offsets->shape.count);
  REQUIRE(op, weight->shape.count == 2,
          "weight has to be a 2D Tensor, but got Tensor of dimension %d", weight->shape.count);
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

/* The rows of x at these positions, in the dtype that they are summed in. */
static Value wide_rows(Builder *b, Value x, Value positions) {
  return ir_convert(b, ir_take(b, x, 0, positions), dtype_opmath(dtype_of(b, x)));
}

/* Row `from[i]` of x, times `scales[i]` if there are any, goes into row `to[i]` of the total. */
static Value combine_rows(Builder *b, Prim combiner, Value total, Value to, Value x, Value from,
                          Value scales) {
  Chunks chunks = chunks_begin(b, numel_of(b, to), size_of(b, x, 1), &total, 1);
  Value vectors = wide_rows(b, x, chunk_take(&chunks, from, 0));
  if (scales) vectors = ir_mul(b, vectors, ir_unsqueeze(b, chunk_take(&chunks, scales, 0), 1));
  Value places = chunk_without_overlap(&chunks, chunk_take(&chunks, to, 0), 0, -1);
  total = ir_put(b, combiner, total, 0, places, vectors);
  chunks_end(&chunks);
  return total;
}

/* For each bag and column, the first index that has its peak. */
static Value first_peaks(Builder *b, Value table, Value rows, Value bags, Value peaks) {
  Value positions = axis_positions(b, shape_of(b, rows), 0);
  Value nowhere = ir_identity(b, PRIM_MIN, dtype_of(b, positions));
  Value firsts = ir_expand(b, nowhere, shape_of(b, peaks));
  Chunks chunks = chunks_begin(b, numel_of(b, rows), size_of(b, table, 1), &firsts, 1);
  Value vectors = wide_rows(b, table, chunk_take(&chunks, rows, 0));
  bags = chunk_take(&chunks, bags, 0);
  positions = ir_unsqueeze(b, chunk_take(&chunks, positions, 0), 1);
  Value is_peak = ir_eq(b, vectors, ir_take(b, peaks, 0, bags));
  is_peak = ir_or(b, is_peak, is_nan(b, vectors));
  firsts = ir_put(b, PRIM_MIN, firsts, 0, bags, ir_select(b, is_peak, positions, nowhere));
  chunks_end(&chunks);
  return firsts;
}

/* The greatest of each bag and column, and the first table row that has it. Both are zero for an
 * empty bag. */
static Located bag_maxima(Builder *b, Value table, Value rows, Value bags, Value sizes) {
  Dims shape = DIMS(numel_of(b, sizes), size_of(b, table, 1));
  Value peaks = ir_full(b, dtype_opmath(dtype_of(b, table)), shape, -INFINITY);
  peaks = combine_rows(b, PRIM_MAX, peaks, bags, table, rows, 0);
  Value firsts = first_peaks(b, table, rows, bags, peaks);
  Value is_filled = ir_unsqueeze(b, is_above(b, sizes, 0), 1);
  return (Located){keep_where(b, is_filled, peaks),
                   keep_where(b, is_filled, ir_take(b, rows, 0, firsts))};
}

static Value per_bag_mean(Builder *b, Value totals, Value sizes) {
  return ir_div(b, totals,
                ir_unsqueeze(b, ir_convert(b, at_least(b, sizes, 1), dtype_of(b, totals)), 1));
}

/* Zero where there are none. */
static Value load_scales(Op *op, DType dtype) {
  Arg *scales = arg(op, "per_sample_weights");
  return is_given(scales) ? load_as(op, scales, dtype) : 0;
}

/* The last three results serve only the backward ops. */
static void lower_embedding_bag(Op *op) {
  Builder *b = op->b;
  Arg *weight = arg(op, "weight"), *indices = arg(op, "indices"), *offsets = arg(op, "offsets");
  Arg *scales = arg(op, "per_sample_weights");
  int64_t mode = int_arg(op, "mode", BAG_SUM);
  ignore_args(op, "scale_grad_by_freq sparse");
  require_bags(op, indices, offsets, scales);
  Value rows = load_rows(op, weight, indices, TT_RUNTIME_ERROR);
  if (builder_failed(b)) return;
  int64_t count = offsets->shape.at[0] - bool_arg(op, "include_last_offset", false);
  DType dtype = dtype_opmath(weight->dtype), index = dtype_promote(indices->dtype, offsets->dtype);
  Value all_bags = bags_from_offsets(op, offsets, indices->shape.at[0]);
  Value bags = replace_where(b, is_padding(op, rows), -1, all_bags);
  Value sizes = count_hits(b, bags, count);
  Value table = load(op, weight);
  Located reduced = {ir_full(b, dtype, DIMS(count, weight->shape.at[1]), 0), sizes};
  if (mode == BAG_MAX)
    reduced = bag_maxima(b, table, rows, bags, sizes);
  else
    reduced.values =
        combine_rows(b, PRIM_ADD, reduced.values, bags, table, rows, load_scales(op, dtype));
  if (mode == BAG_MEAN) reduced.values = per_bag_mean(b, reduced.values, sizes);
  result(op, ir_convert(b, reduced.values, weight->dtype));
  result(op, ir_convert(b, all_bags, index));
  result(op, ir_convert(b, sizes, index));
  result(op, ir_convert(b, reduced.positions, index));
}

/* For each index, its bag's row in `grads`. That is past the end if it is in no bag. */
static Value load_bags(Op *op, Value grads, const Arg *indices) {
  Builder *b = op->b;
  Arg *known = arg(op, "offset2bag"), *offsets = arg(op, "offsets");
  if (rank_of(b, grads) != 2 || indices->shape.count != 1)
    return builder_fail(b, TT_RUNTIME_ERROR, "%s: grad must be 2-D and indices 1-D", op->name);
  return dims_equal(known->shape, indices->shape)
             ? load_as(op, known, position_dtype(size_of(b, grads, 0)))
             : bags_from_offsets(op, offsets, indices->shape.at[0]);
}

static Value sums_gradient(Op *op, Value grads, Value bags, Value scales) {
  Builder *b = op->b;
  Value rows = trained_rows(op, arg(op, "indices"));
  Value places = replace_where(b, is_at_least(b, bags, (double)size_of(b, grads, 0)), -1, rows);
  Value table = combine_rows(b, PRIM_ADD, zero_gradient(op, grads), places, grads, bags, scales);
  return scaled_by_frequency(op, table, rows);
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
  Value bags = load_bags(op, grads, indices), scales = load_scales(op, dtype_of(b, grads));
  Value table =
      mode == BAG_MAX ? maxima_gradient(op, grads, sizes) : sums_gradient(op, grads, bags, scales);
  result(op, ir_convert(b, table, grad->dtype));
}

static void lower_bag_scales_backward(Op *op) {
  Builder *b = op->b;
  Arg *grad = arg(op, "grad"), *weight = arg(op, "weight"), *indices = arg(op, "indices");
  REQUIRE(op, int_arg(op, "mode", BAG_SUM) == BAG_SUM,
          "embedding_bag_backward: per_sample_weights only supported for mode='sum'");
  DType dtype = dtype_opmath(grad->dtype);
  Value rows = load_rows(op, weight, indices, TT_RUNTIME_ERROR);
  Value table = load(op, weight), grads = load_as(op, grad, dtype);
  Value bags = load_bags(op, grads, indices), sums = ir_full(b, dtype, indices->shape, 0);
  Chunks chunks = chunks_begin(b, numel_of(b, rows), size_of(b, table, 1), &sums, 1);
  Value vectors = ir_convert(b, ir_take(b, table, 0, chunk_take(&chunks, rows, 0)), dtype);
  Value products = ir_mul(b, vectors, ir_take(b, grads, 0, chunk_take(&chunks, bags, 0)));
  sums = chunk_put(&chunks, sums, 0, ir_reduce(b, PRIM_ADD, products, DIMS(1)));
  chunks_end(&chunks);
  sums = keep_where(b, is_below(b, bags, (double)size_of(b, grads, 0)), sums);
  sums = replace_where(b, is_padding(op, rows), 0, sums);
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
