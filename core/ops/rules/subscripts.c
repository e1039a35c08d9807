/* NumPy's advanced indexing, x[i, :, j], and selection by masks. */
#include "ops/geometry.h"
#include "ops/lib/indices.h"
#include "ops/lib/reducing.h"

/* The tensors of an `indices` list. A mask counts as one tensor for each of its axes. */
typedef struct Subscripts {
  Dims axes; /* those of self that are indexed */
  Value positions[TT_MAX_RANK];
  Dims shape;    /* what the positions broadcast to */
  int first;     /* where that shape starts in the selection's */
  Dims selected; /* the selection's shape */
} Subscripts;

static bool is_mask(const Arg *index) { return index->dtype == TT_BOOL || index->dtype == TT_U8; }

static void require_subscripts(Op *op, const Arg *self, const Arg *indices) {
  int axis = 0, given = 0;
  for (int i = 0; i < indices->count; i++) {
    const Arg *index = &indices->items[i];
    bool is_masking = is_given(index) && is_mask(index);
    int width = is_masking ? index->shape.count : 1;
    REQUIRE_AS(op, TT_INDEX_ERROR, axis + width <= self->shape.count,
               "too many indices for tensor of dimension %d (got %d)", self->shape.count,
               axis + width);
    REQUIRE_AS(op, TT_INDEX_ERROR, !is_given(index) || is_masking || is_index_dtype(index->dtype),
               "tensors used as indices must be long, int, byte or bool tensors");
    DECLINE_UNLESS(op, width > 0, "a mask has no dimensions");
    if (is_masking && index->dtype == TT_U8)
      warn_user(op,
                "indexing with dtype torch.uint8 is now deprecated, please use a dtype torch.bool "
                "instead.");
    for (int j = 0; is_masking && j < width; j++)
      REQUIRE_AS(op, TT_INDEX_ERROR, index->shape.at[j] == self->shape.at[axis + j],
                 "The shape of the mask %s at index %d does not match the shape of the indexed "
                 "tensor %s at index %d",
                 dims_text(index->shape).text, j, dims_text(self->shape).text, axis + j);
    axis += width;
    given += is_given(index);
  }
  REQUIRE_AS(op, indices->count || has_parameter(op, "values") ? TT_RUNTIME_ERROR : TT_INDEX_ERROR,
             given > 0, "at least one index must be provided");
}

static void add_positions(Op *op, Subscripts *subscripts, int axis, Value positions) {
  Dims before = subscripts->shape, shape = shape_of(op->b, positions);
  REQUIRE_AS(op, TT_INDEX_ERROR, dims_broadcast(before, shape, &subscripts->shape),
             "shape mismatch: indexing tensors could not be broadcast together with shapes %s, %s",
             dims_text(before).text, dims_text(shape).text);
  subscripts->positions[subscripts->axes.count] = positions;
  subscripts->axes = dims_append(subscripts->axes, axis);
}

static void add_mask(Op *op, Subscripts *subscripts, int axis, Value mask, int64_t count) {
  Builder *b = op->b;
  Dims shape = shape_of(b, mask);
  Value flat = true_positions(b, mask, count);
  for (int i = 0; i < shape.count; i++)
    add_positions(op, subscripts, axis + i, unravel(b, flat, shape, i));
}

/* Indexed axes that are neighbours keep their place in the selection. Others go to the front. */
static void lay_out_selection(Subscripts *subscripts, Dims shape) {
  Dims axes = subscripts->axes, rest = dims_pick(shape, dims_complement(axes, shape.count));
  bool are_neighbours = axes.count > 0 && axes.at[axes.count - 1] - axes.at[0] == axes.count - 1;
  subscripts->first = are_neighbours ? (int)axes.at[0] : 0;
  Dims head = dims_concat(dims_slice(rest, 0, subscripts->first), subscripts->shape);
  subscripts->selected = dims_concat(head, dims_slice(rest, subscripts->first, rest.count));
}

static Subscripts load_subscripts(Op *op, const Arg *self, Arg *indices) {
  Subscripts subscripts = {0};
  bool needs_check[TT_MAX_RANK] = {false};
  for (int i = 0, axis = 0; i < indices->count && !builder_failed(op->b); i++) {
    Arg *index = &indices->items[i];
    if (is_given(index) && is_mask(index)) {
      Value mask = load_as(op, index, TT_BOOL);
      add_mask(op, &subscripts, axis, mask, read_true_count(op, mask));
      axis += index->shape.count;
      continue;
    }
    if (is_given(index)) add_positions(op, &subscripts, axis, load(op, index));
    needs_check[axis++] = true;
  }
  lay_out_selection(&subscripts, self->shape);
  for (int i = 0; i < subscripts.axes.count && dims_product(subscripts.shape) > 0; i++) {
    int axis = (int)subscripts.axes.at[i];
    /* As on the CPU, an index that selects nothing may be out of range, unless there is no range.
     */
    if (needs_check[axis] && self->shape.at[axis] == 0)
      builder_fail(op->b, TT_INDEX_ERROR, "index is out of bounds for dimension with size 0");
    if (needs_check[axis] && dims_product(subscripts.selected) > 0)
      subscripts.positions[i] =
          wrapped_index(op, subscripts.positions[i], axis, self->shape.at[axis], TT_INDEX_ERROR);
  }
  return subscripts;
}

static Indexing indexing_of(const Subscripts *subscripts) {
  Dims index_axes = dims_range(subscripts->first, subscripts->first + subscripts->shape.count);
  return (Indexing){.window_axes = dims_complement(index_axes, subscripts->selected.count),
                    .collapsed_axes = subscripts->axes,
                    .indexed_axes = subscripts->axes,
                    .index_vector_axis = subscripts->shape.count};
}

/* The positions side by side, on a new last axis. */
static Value coordinates_of(Builder *b, const Subscripts *subscripts, const Arg *self) {
  DType dtype = TT_I32;
  for (int i = 0; i < self->shape.count; i++)
    dtype = dtype_promote(dtype, position_dtype(self->shape.at[i]));
  Value columns[TT_MAX_RANK];
  for (int i = 0; i < subscripts->axes.count; i++) {
    Value column = ir_expand(b, ir_convert(b, subscripts->positions[i], dtype), subscripts->shape);
    columns[i] = ir_unsqueeze(b, column, subscripts->shape.count);
  }
  return ir_concat(b, columns, subscripts->axes.count, subscripts->shape.count);
}

/* As TensorIterator lays it out: the strides of self and of the indices order the axes. */
static Dims selection_strides(const Subscripts *subscripts, const Arg *self, const Arg *indices) {
  Dims rest = dims_pick(self->strides, dims_complement(subscripts->axes, self->shape.count));
  Dims tail = dims_slice(rest, subscripts->first, rest.count),
       zeros = dims_filled(subscripts->shape.count, 0);
  Dims head = dims_concat(dims_slice(rest, 0, subscripts->first), zeros);
  Geometry inputs[TT_MAX_RANK + 1] = {{subscripts->selected, dims_concat(head, tail)}};
  int count = 1;
  for (int i = 0; i < indices->count; i++) {
    const Arg *index = &indices->items[i];
    if (!is_given(index) || is_mask(index)) continue;
    inputs[count++] = (Geometry){dims_concat(index->shape, dims_filled(tail.count, 1)),
                                 dims_concat(index->strides, dims_filled(tail.count, 0))};
  }
  return strides_for_elementwise(subscripts->selected, inputs, count);
}

/* The selection from x, which has the shape of self. */
static Value take_selection(Builder *b, const Arg *self, const Subscripts *subscripts, Value x) {
  Dims slice = self->shape;
  for (int i = 0; i < subscripts->axes.count; i++) slice.at[subscripts->axes.at[i]] = 1;
  Indexing indexing = indexing_of(subscripts);
  return ir_gather(b, x, coordinates_of(b, subscripts, self), &indexing, slice);
}

static void lower_index(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *indices = arg(op, "indices");
  require_subscripts(op, self, indices);
  Subscripts subscripts = load_subscripts(op, self, indices);
  if (builder_failed(b)) return;
  Value selection = dims_product(subscripts.selected) == 0
                        ? ir_full(b, self->dtype, subscripts.selected, 0)
                        : take_selection(b, self, &subscripts, load(op, self));
  forbid_overlap(op);
  result_strided(op, selection, selection_strides(&subscripts, self, indices));
}

/* The axis at which the only index starts, if that is a mask. Otherwise negative. */
static int lone_mask_axis(const Arg *indices) {
  int axis = -1;
  for (int i = 0; i < indices->count; i++) {
    if (!is_given(&indices->items[i])) continue;
    if (axis >= 0 || !is_mask(&indices->items[i])) return -1;
    axis = i;
  }
  return axis;
}

static bool expands_to(Dims shape, Dims target) {
  Dims both;
  return dims_broadcast(shape, target, &both) && dims_equal(both, target);
}

/* The shape of the memory that the op writes to: an expanded axis is one element there. */
static Dims written_shape(const Op *op, const Arg *self) {
  Dims shape = self->shape;
  for (int i = 0; op->is_in_place && i < shape.count; i++)
    if (shape.at[i] > 1 && !self->strides.at[i]) shape.at[i] = 1;
  return shape;
}

static bool writes_through_expansion(const Op *op, const Arg *self) {
  return !dims_equal(written_shape(op, self), self->shape);
}

/* Each value goes to the place in memory that its element stands for. */
static Value put_in_memory(Op *op, Arg *self, const Subscripts *subscripts, Value values,
                           Prim combiner) {
  Builder *b = op->b;
  Dims shape = written_shape(op, self);
  Value memory = load(op, self);
  for (int i = 0; i < shape.count; i++) memory = ir_narrow(b, memory, i, 0, shape.at[i]);
  Value places = ir_reshape(b, ir_iota(b, TT_I64, DIMS(dims_product(shape)), 0), shape);
  places = take_selection(b, self, subscripts, ir_expand(b, places, self->shape));
  memory = ir_put(b, combiner, ir_flatten(b, memory), 0, places, values);
  return ir_expand(b, ir_reshape(b, memory, shape), self->shape);
}

static Value put_selection(Op *op, Arg *self, const Subscripts *subscripts, Value values,
                           Prim combiner) {
  Builder *b = op->b;
  if (!expands_to(shape_of(b, values), subscripts->selected))
    return builder_fail(b, TT_RUNTIME_ERROR,
                        "shape mismatch: value tensor of shape %s cannot be broadcast to indexing "
                        "result of shape %s",
                        dims_text(shape_of(b, values)).text, dims_text(subscripts->selected).text);
  if (builder_failed(b) || dims_product(subscripts->selected) == 0) return load(op, self);
  values = ir_expand(b, values, subscripts->selected);
  if (writes_through_expansion(op, self))
    return put_in_memory(op, self, subscripts, values, combiner);
  Indexing indexing = indexing_of(subscripts);
  return ir_scatter(b, combiner, load(op, self), coordinates_of(b, subscripts, self), values,
                    &indexing);
}

/* Each true element takes its own row of the values, or all take the same one. The values' shape
 * says which, so the mask is never read. Gives zero where that shape cannot be right. */
static Value put_under_mask(Op *op, Arg *self, int axis, Value mask, Value values, Prim combiner) {
  Builder *b = op->b;
  int rank = self->shape.count, end = axis + rank_of(b, mask);
  int64_t count = size_of(b, values, end - rank - 1);
  Dims head = dims_slice(self->shape, 0, axis), tail = dims_slice(self->shape, end, rank);
  Dims selected = dims_concat(dims_append(head, count), tail);
  if (!expands_to(shape_of(b, values), selected)) return 0;
  Value x = load(op, self), rows = ir_expand(b, values, selected);
  if (count == 1) {
    rows = ir_reshape(b, rows, dims_concat(dims_concat(head, dims_filled(end - axis, 1)), tail));
  } else {
    Value found = count_true(b, mask, dims_range(0, end - axis));
    require_on_device(op, ir_eq(b, found, ir_like(b, found, (double)count)), TT_RUNTIME_ERROR,
                      "shape mismatch: value tensor of shape %s cannot be broadcast to the "
                      "elements that the mask selects",
                      dims_text(shape_of(b, values)).text);
    if (count == 0) return x;
    rows = ir_take(b, rows, axis, true_ranks(b, mask));
  }
  return ir_select(b, ir_broadcast(b, mask, self->shape, dims_range(axis, end)),
                   combiner == PRIM_ADD ? ir_add(b, x, rows) : rows, x);
}

static void lower_index_put(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *indices = arg(op, "indices"), *source = arg(op, "values");
  Prim combiner = bool_arg(op, "accumulate", false) ? PRIM_ADD : SCATTER_REPLACE;
  ignore_args(op, "unsafe");
  require_subscripts(op, self, indices);
  REQUIRE(op, source->dtype == self->dtype || source->kind == TT_ARG_SCALAR,
          "Index put requires the source and destination dtypes match, got %s for the destination "
          "and %s for the source.",
          dtype_name(self->dtype), dtype_name(source->dtype));
  Value values = load_as(op, source, self->dtype), updated = 0;
  int axis = lone_mask_axis(indices);
  if (axis >= 0 && !writes_through_expansion(op, self)) {
    Value mask = load_as(op, &indices->items[axis], TT_BOOL);
    updated = put_under_mask(op, self, axis, mask, values, combiner);
  }
  if (!updated && !builder_failed(b)) {
    Subscripts subscripts = load_subscripts(op, self, indices);
    updated = put_selection(op, self, &subscripts, values, combiner);
  }
  if (op->is_in_place) {
    deprecate_self_overlap(op, "index_put_");
    forbid_overlap(op);
  }
  result_like(op, updated, self);
}

/* ---- Masks ---- */

static void lower_masked_select(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *mask = arg(op, "mask");
  REQUIRE(op, mask->dtype == TT_BOOL, "masked_select: expected BoolTensor for mask");
  Dims shape = BROADCAST_SHAPE(op, mask, self);
  Value is_selected = ir_expand(b, load(op, mask), shape);
  Value positions = true_positions(b, is_selected, read_true_count(op, is_selected));
  forbid_overlap(op);
  result(op, ir_take(b, ir_flatten(b, ir_expand(b, load(op, self), shape)), 0, positions));
}

static void lower_masked_scatter(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *mask = arg(op, "mask"), *source = arg(op, "source");
  REQUIRE(op, source->dtype == self->dtype,
          "masked_scatter: expected self and source to have same dtypes but got %s and %s",
          dtype_name(self->dtype), dtype_name(source->dtype));
  REQUIRE(op, mask->dtype == TT_BOOL,
          "masked_scatter_ only supports boolean masks, but got mask with dtype %s",
          dtype_name(mask->dtype));
  Dims shape = BROADCAST_SHAPE(op, mask, self);
  Value is_hit = ir_expand(b, load(op, mask), shape), x = ir_expand(b, load(op, self), shape);
  Value needed = ir_convert(b, count_true(b, is_hit, dims_range(0, shape.count)), TT_I64);
  int64_t available = dims_product(source->shape);
  require_on_device(op, ir_le(b, needed, ir_int(b, TT_I64, available)), TT_RUNTIME_ERROR,
                    "Number of elements of source < number of ones in mask");
  if (available > 0) {
    Value taken = ir_take(b, ir_flatten(b, load(op, source)), 0, true_ranks(b, is_hit));
    x = ir_select(b, is_hit, taken, x);
  }
  result(op, x);
}

/* The source's size is known, so unlike PyTorch's composite this needs no read. */
static void lower_masked_scatter_backward(Op *op) {
  Builder *b = op->b;
  Arg *grad = arg(op, "grad_output"), *mask = arg(op, "mask");
  Dims shape = BROADCAST_SHAPE(op, mask, grad), sizes = ints_arg(op, "sizes");
  Value is_hit = ir_expand(b, load_as(op, mask, TT_BOOL), shape);
  Value flat = ir_flatten(b, ir_expand(b, load(op, grad), shape));
  flat = ir_pad_axis(b, flat, ir_like(b, flat, 0), 0, 0, 1);
  Value positions = true_positions(b, is_hit, dims_product(sizes));
  result(op, ir_reshape(b, ir_take(b, flat, 0, positions), sizes));
}

/* A row of coordinates for each flat position. */
static Value unravel_rows(Builder *b, Value flat, Dims shape) {
  if (shape.count == 0) return ir_full(b, TT_I64, DIMS(numel_of(b, flat), 0), 0);
  Value columns[TT_MAX_RANK];
  for (int axis = 0; axis < shape.count; axis++)
    columns[axis] = ir_unsqueeze(b, unravel(b, flat, shape, axis), 1);
  return ir_convert(b, ir_concat(b, columns, shape.count, 1), TT_I64);
}

static void lower_nonzero(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  const Arg *out = destination(op, 0);
  REQUIRE(op, !is_given(out) || out->dtype == TT_I64,
          "nonzero: Expected out tensor to have scalar type Long but got scalar type %s",
          dtype_name(out->dtype));
  Value mask = load_as(op, self, TT_BOOL);
  int64_t count = read_true_count(op, mask);
  forbid_overlap(op);
  result_strided(op, unravel_rows(b, true_positions(b, mask, count), self->shape), DIMS(1, count));
}

static void lower_nonzero_static(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  int64_t size = int_arg(op, "size", 0);
  REQUIRE(op, size >= 0, "nonzero_static: 'size' must be an non-negative integer");
  Value flat = true_positions(b, load_as(op, self, TT_BOOL), size);
  Value is_found = ir_lt(b, flat, ir_int(b, dtype_of(b, flat), dims_product(self->shape)));
  result(op, ir_select(b, ir_unsqueeze(b, is_found, 1), unravel_rows(b, flat, self->shape),
                       ir_int(b, TT_I64, int_arg(op, "fill_value", -1))));
}

const Rule subscripts_rules[] = {
    {"index", lower_index},
    {"index_put", lower_index_put},
    {"_index_put_impl", lower_index_put},
    {"masked_select", lower_masked_select},
    {"masked_scatter", lower_masked_scatter},
    {"masked_scatter_backward", lower_masked_scatter_backward},
    {"nonzero", lower_nonzero},
    {"nonzero_static", lower_nonzero_static},
    {0},
};
