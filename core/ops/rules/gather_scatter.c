/* Reading and writing through one index tensor: along an axis, or in the flattened tensor. */
#include <string.h>

#include "ops/lib/indices.h"

/* Where the elements of a block go along one axis of a tensor of the same rank. On the block's
 * other axes they stay in place. */
typedef struct Placement {
  Dims block;
  Value positions;
  Indexing indexing;
} Placement;

/* `positions` has the block's axes but the shared ones, along which the same position holds. Those
 * become whole slices, which move much faster than single elements. */
static Placement place(Dims block, int axis, Dims shared_axes, Value positions) {
  Dims own_axes = dims_complement(shared_axes, block.count);
  Indexing indexing = {.window_axes = shared_axes,
                       .collapsed_axes = DIMS(axis),
                       .indexed_axes = DIMS(axis),
                       .index_vector_axis = own_axes.count};
  for (int i = 0; i < own_axes.count; i++) {
    if (own_axes.at[i] == axis) continue;
    indexing.operand_batch_axes = dims_append(indexing.operand_batch_axes, own_axes.at[i]);
    indexing.index_batch_axes = dims_append(indexing.index_batch_axes, i);
  }
  return (Placement){block, positions, indexing};
}

static Value leading_corner(Builder *b, Value x, Dims shape) {
  return ir_slice(b, x, dims_filled(shape.count, 0), shape, dims_filled(shape.count, 1));
}

/* The part of x that a placement can reach. */
static Value reachable(Builder *b, Value x, const Placement *placement) {
  int axis = (int)placement->indexing.indexed_axes.at[0];
  return leading_corner(b, x, dims_replace(placement->block, axis, size_of(b, x, axis)));
}

/* For gather and scatter, whose index has a position for each element, though often by expand. */
static Placement place_elements(Op *op, const Arg *self, int axis, Arg *index) {
  Builder *b = op->b;
  Dims block = shape_at_least_1d(index->shape), distinct = block, shared_axes = NO_DIMS;
  for (int i = 0; i < index->shape.count; i++) {
    if (i == axis || (block.at[i] > 1 && index->strides.at[i] != 0)) continue;
    shared_axes = dims_append(shared_axes, i);
    distinct.at[i] = 1;
  }
  Value positions = leading_corner(b, at_least_1d(b, load(op, index)), distinct);
  positions = ir_reshape(b, positions, dims_pick(block, dims_complement(shared_axes, block.count)));
  int64_t size = shape_at_least_1d(self->shape).at[axis];
  return place(block, axis, shared_axes,
               checked_index(op, positions, axis, size, TT_RUNTIME_ERROR));
}

/* For index_add and its kin, which have a position for each slice. */
static Placement place_slices(Builder *b, const Arg *self, int axis, Value positions) {
  Dims block = dims_replace(shape_at_least_1d(self->shape), axis, numel_of(b, positions));
  return place(block, axis, dims_complement(DIMS(axis), block.count), ir_flatten(b, positions));
}

static Value load_positions(Op *op, const Arg *self, int axis, Arg *index, TtCode code) {
  return checked_index(op, load(op, index), axis, shape_at_least_1d(self->shape).at[axis], code);
}

/* ---- Reading ---- */

static void require_element_index(Op *op, const Arg *self, int axis, const Arg *index) {
  Dims shape = shape_at_least_1d(self->shape), block = shape_at_least_1d(index->shape);
  bool is_gather = strcmp(op->name, "gather") == 0;
  REQUIRE(op, is_index_dtype(index->dtype), "%s(): Expected dtype int32/int64 for index", op->name);
  REQUIRE(op, shape.count == block.count,
          "Index tensor must have the same number of dimensions as %s tensor",
          is_gather ? "input" : "self");
  for (int i = 0; i < shape.count; i++)
    REQUIRE(op, i == axis || block.at[i] <= shape.at[i],
            "Size does not match at dimension %d expected index %s to be no larger than self %s "
            "apart from dimension %d",
            i, dims_text(index->shape).text, dims_text(self->shape).text, axis);
}

static void lower_gather(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *index = arg(op, "index");
  int axis = axis_arg(op, "dim", self->shape.count);
  ignore_args(op, "sparse_grad");
  forbid_overlap(op);
  if (dims_product(index->shape) == 0) {
    result(op, ir_full(b, self->dtype, index->shape, 0));
    return;
  }
  require_element_index(op, self, axis, index);
  if (builder_failed(b)) return;
  Placement from = place_elements(op, self, axis, index);
  Dims slice = dims_filled(from.block.count, 1), shared_axes = from.indexing.window_axes;
  for (int i = 0; i < shared_axes.count; i++)
    slice.at[shared_axes.at[i]] = from.block.at[shared_axes.at[i]];
  Value x = reachable(b, at_least_1d(b, load(op, self)), &from);
  result(op, ir_reshape(b, ir_gather(b, x, from.positions, &from.indexing, slice), index->shape));
}

static void require_slice_index(Op *op, const Arg *index) {
  REQUIRE_AS(op, TT_INDEX_ERROR, index->shape.count <= 1,
             "%s(): Index is supposed to be a vector, but got shape %s", op->name,
             dims_text(index->shape).text);
  REQUIRE(op, is_index_dtype(index->dtype),
          "%s(): Expected dtype int32/int64 for index but got: %s", op->name,
          dtype_name(index->dtype));
}

static void lower_index_select(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *index = arg(op, "index");
  int axis = axis_arg(op, "dim", self->shape.count);
  int64_t count = dims_product(index->shape);
  require_slice_index(op, index);
  REQUIRE(op, self->shape.count > 0 || count == 1,
          "index_select(): Index to scalar can have only 1 value, got %" PRId64 " value(s)", count);
  REQUIRE(op, count == 0 || shape_at_least_1d(self->shape).at[axis] > 0,
          "index_select(): self indexing axis dim should be positive");
  TtCode code = axis == 1 ? TT_RUNTIME_ERROR : TT_INDEX_ERROR; /* the CPU's two kernels differ */
  Value positions = ir_flatten(b, load_positions(op, self, axis, index, code));
  Value picked = ir_take(b, at_least_1d(b, load(op, self)), axis, positions);
  forbid_overlap(op);
  result(op, ir_reshape(b, picked, dims_replace(self->shape, axis, count)));
}

static Value load_flat_positions(Op *op, const Arg *self, Arg *index) {
  if (index->dtype != TT_I64)
    return builder_fail(op->b, TT_RUNTIME_ERROR,
                        "%s(): Expected a long tensor for index, but got %s", op->name,
                        dtype_name(index->dtype));
  return wrapped_index(op, load(op, index), 0, dims_product(self->shape), TT_INDEX_ERROR);
}

static void lower_take(Op *op) {
  Arg *self = arg(op, "self");
  Value positions = load_flat_positions(op, self, arg(op, "index"));
  forbid_overlap(op);
  result(op, ir_take(op->b, ir_flatten(op->b, load(op, self)), 0, positions));
}

/* ---- Writing ---- */

typedef struct Merge {
  Prim combiner;
  bool is_mean, leaves_out_self;
} Merge;

/* Scatter's own `reduce` has only the two older names. */
static Merge merge_arg(Op *op) {
  static const struct {
    const char *name;
    Prim combiner;
    bool is_older;
  } merges[] = {{"add", PRIM_ADD, true}, {"multiply", PRIM_MUL, true}, {"sum", PRIM_ADD},
                {"mean", PRIM_ADD},      {"prod", PRIM_MUL},           {"amax", PRIM_MAX},
                {"max", PRIM_MAX},       {"amin", PRIM_MIN},           {"min", PRIM_MIN}};
  if (!has_parameter(op, "reduce")) return (Merge){(Prim)op->rule->variant};
  bool is_older = !has_parameter(op, "include_self");
  for (int i = 0; i < COUNT_OF(merges); i++)
    if (merges[i].is_older == is_older && string_arg_is(op, "reduce", merges[i].name))
      return (Merge){merges[i].combiner, string_arg_is(op, "reduce", "mean"),
                     !bool_arg(op, "include_self", true)};
  builder_fail(op->b, TT_RUNTIME_ERROR, "reduce argument must be either %s, got %s",
               is_older ? "add or multiply" : "sum, prod, mean, amax or amin",
               string_arg(op, "reduce", ""));
  return (Merge){PRIM_ADD};
}

static Value scatter_block(Builder *b, Prim combiner, Value x, const Placement *to, Value updates) {
  return ir_scatter(b, combiner, x, to->positions, ir_expand(b, updates, to->block), &to->indexing);
}

static Value divide_by_hits(Builder *b, Value totals, const Placement *to, bool counts_self) {
  DType dtype = dtype_of(b, totals);
  Value one = ir_int(b, TT_I32, 1), hits = ir_full(b, TT_I32, shape_of(b, totals), counts_self);
  hits = ir_convert(b, ir_max(b, scatter_block(b, PRIM_ADD, hits, to, one), one), dtype);
  Value quotient = ir_div(b, totals, hits);
  if (!dtype_is(dtype, KIND_SIGNED)) return quotient;
  Value was_rounded_up = ir_lt(b, ir_rem(b, totals, hits), ir_like(b, totals, 0));
  return ir_sub(b, quotient, ir_convert(b, was_rounded_up, dtype));
}

static void result_merged(Op *op, Arg *self, const Placement *to, Value updates, Merge merge) {
  Builder *b = op->b;
  if (merge.is_mean) REQUIRE_KIND(op, self->dtype, KIND_NUMERIC);
  if (merge.combiner == PRIM_MAX || merge.combiner == PRIM_MIN)
    REQUIRE_KIND(op, self->dtype, KIND_ORDERED);
  Value whole = at_least_1d(b, load(op, self)), x = reachable(b, whole, to);
  if (merge.leaves_out_self)
    x = scatter_block(b, SCATTER_REPLACE, x, to, ir_identity(b, merge.combiner, self->dtype));
  x = scatter_block(b, merge.combiner, x, to, updates);
  if (merge.is_mean) x = divide_by_hits(b, x, to, !merge.leaves_out_self);
  if (!dims_equal(shape_of(b, x), shape_of(b, whole))) {
    Value origin[TT_MAX_RANK];
    for (int i = 0; i < to->block.count; i++) origin[i] = ir_int(b, TT_I32, 0);
    x = ir_dynamic_update(b, whole, x, origin);
  }
  if (op->is_in_place) forbid_overlap(op);
  result(op, ir_reshape(b, x, self->shape));
}

static void lower_scatter(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *index = arg(op, "index");
  bool has_source = has_parameter(op, "src");
  Arg *source = arg(op, has_source ? "src" : "value");
  int axis = axis_arg(op, "dim", self->shape.count);
  Merge merge = merge_arg(op);
  REQUIRE(op, !has_source || source->dtype == self->dtype,
          "scatter(): Expected self.dtype to be equal to src.dtype");
  if (dims_product(index->shape) == 0) {
    result(op, load(op, self));
    return;
  }
  require_element_index(op, self, axis, index);
  Dims block = shape_at_least_1d(index->shape), available = shape_at_least_1d(source->shape);
  REQUIRE(op, !has_source || available.count == block.count,
          "Index tensor must have the same number of dimensions as src tensor");
  for (int i = 0; has_source && i < block.count; i++)
    REQUIRE(op, block.at[i] <= available.at[i], "Expected index %s to be no larger than src %s",
            dims_text(index->shape).text, dims_text(source->shape).text);
  Placement to = place_elements(op, self, axis, index);
  Value updates = has_source ? leading_corner(b, at_least_1d(b, load(op, source)), block)
                             : load_checked(op, source, self->dtype);
  result_merged(op, self, &to, updates, merge);
}

static void require_slice_source(Op *op, const Arg *self, int axis, int64_t count,
                                 const Arg *source) {
  Dims shape = shape_at_least_1d(self->shape), block = shape_at_least_1d(source->shape);
  bool is_copy = op->rule->variant == SCATTER_REPLACE && !has_parameter(op, "reduce");
  REQUIRE(op, source->dtype == self->dtype,
          "%s(): self (%s) and source (%s) must have the same scalar type", op->name,
          dtype_name(self->dtype), dtype_name(source->dtype));
  REQUIRE_AS(op, is_copy ? TT_INDEX_ERROR : TT_RUNTIME_ERROR,
             axis < block.count && block.at[axis] == count,
             "%s(): Number of indices (%" PRId64
             ") should be equal to the size of dimension %d of "
             "source %s",
             op->name, count, axis, dims_text(source->shape).text);
  REQUIRE_AS(op, is_copy && shape.count != block.count ? TT_INDEX_ERROR : TT_RUNTIME_ERROR,
             dims_equal(dims_remove(shape, axis), dims_remove(block, axis)),
             "source tensor shape must match self tensor shape, excluding the specified dimension. "
             "Got self.shape = %s source.shape = %s",
             dims_text(self->shape).text, dims_text(source->shape).text);
}

/* index_add, index_copy and index_reduce. */
static void lower_index_merge(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *index = arg(op, "index"), *source = arg(op, "source");
  int axis = axis_arg(op, "dim", self->shape.count);
  Merge merge = merge_arg(op);
  REQUIRE(op, !string_arg_is(op, "reduce", "sum"),
          "index_reduce(): Expected reduce to be one of prod, mean, amax or amin but got sum.");
  require_slice_index(op, index);
  require_slice_source(op, self, axis, dims_product(index->shape), source);
  if (builder_failed(b)) return;
  Value updates = at_least_1d(b, load(op, source));
  Arg *alpha = arg(op, "alpha");
  if (is_given(alpha) && !scalar_equals(op, alpha, 1))
    updates = ir_mul(b, updates, load_checked(op, alpha, self->dtype));
  /* The CPU hands an index_add along an outer axis to scatter_add, whose error differs. */
  int last = self->shape.count - 1;
  bool is_scatter = is_given(alpha) && last > 0 && (axis == 0 || axis == last);
  Value positions =
      load_positions(op, self, axis, index, is_scatter ? TT_RUNTIME_ERROR : TT_INDEX_ERROR);
  Placement to = place_slices(b, self, axis, positions);
  result_merged(op, self, &to, updates, merge);
}

/* Marks the slices first, so that the tensor itself needs only a select. */
static void lower_index_fill(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *index = arg(op, "index"), *value = arg(op, "value");
  int axis = axis_arg(op, "dim", self->shape.count);
  REQUIRE(op, value->shape.count == 0,
          "index_fill_ only supports a 0-dimensional value tensor, but got tensor with %d "
          "dimension(s).",
          value->shape.count);
  REQUIRE_AS(op, TT_INDEX_ERROR, index->dtype == TT_I64,
             "index_fill_(): Expected dtype int64 for index.");
  REQUIRE(op, index->shape.count <= 1, "Index has to be a vector/scalar");
  REQUIRE(op, dtype_is(self->dtype, KIND_COMPLEX) || !dtype_is(value->dtype, KIND_COMPLEX),
          "index_fill_(): Converting complex Scalar to non-complex type is not supported");
  Dims shape = shape_at_least_1d(self->shape);
  Value positions = wrapped_index(op, load(op, index), axis, shape.at[axis], TT_INDEX_ERROR);
  Value is_hit = ir_put(b, SCATTER_REPLACE, ir_full(b, TT_BOOL, DIMS(shape.at[axis]), 0), 0,
                        positions, ir_full(b, TT_BOOL, index->shape, 1));
  is_hit = ir_reshape(b, ir_broadcast(b, is_hit, shape, DIMS(axis)), self->shape);
  if (op->is_in_place) {
    allow_self_overlap(op);
    is_hit = mask_of_memory(b, is_hit, self);
  }
  result_like(op, ir_select(b, is_hit, load_checked(op, value, self->dtype), load(op, self)), self);
}

static void lower_put(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *index = arg(op, "index"), *source = arg(op, "source");
  REQUIRE(op, source->dtype == self->dtype,
          "put_(): self and source expected to have the same dtype, but got self.dtype = %s and "
          "source.dtype = %s",
          dtype_name(self->dtype), dtype_name(source->dtype));
  REQUIRE_AS(op, TT_INDEX_ERROR, dims_product(source->shape) == dims_product(index->shape),
             "put_(): Expected source and index to have the same number of elements, but got "
             "source.numel() = %" PRId64 ", index.numel() = %" PRId64,
             dims_product(source->shape), dims_product(index->shape));
  forbid_overlap(op);
  Value positions = ir_flatten(b, load_flat_positions(op, self, index));
  Value flat = ir_put(b, bool_arg(op, "accumulate", false) ? PRIM_ADD : SCATTER_REPLACE,
                      ir_flatten(b, load(op, self)), 0, positions, ir_flatten(b, load(op, source)));
  result_like(op, ir_reshape(b, flat, self->shape), self);
}

const Rule gather_scatter_rules[] = {
    {"gather", lower_gather},
    {"index_select", lower_index_select},
    {"take", lower_take},
    {"scatter", lower_scatter, SCATTER_REPLACE},
    {"scatter_add", lower_scatter, PRIM_ADD},
    {"scatter_reduce", lower_scatter},
    {"index_add", lower_index_merge, PRIM_ADD},
    {"index_copy", lower_index_merge, SCATTER_REPLACE},
    {"index_reduce", lower_index_merge},
    {"index_fill", lower_index_fill},
    {"put", lower_put},
    {0},
};
