/* Reductions over runs of an axis whose lengths are on the device. */
#include "ops/lib/indices.h"
#include "ops/lib/maths.h"
#include "ops/lib/ordering.h"

typedef struct Segments {
  Prim combiner;
  bool is_mean;
  int axis;
  Dims reduced;  /* the data's shape, with the number of segments at the axis */
  Value numbers; /* each element's segment; out of range if it is in none */
} Segments;

static void read_reduction(Op *op, Segments *segments) {
  static const struct {
    const char *name;
    Prim combiner;
  } reductions[] = {{"sum", PRIM_ADD},  {"mean", PRIM_ADD}, {"prod", PRIM_MUL}, {"max", PRIM_MAX},
                    {"amax", PRIM_MAX}, {"min", PRIM_MIN},  {"amin", PRIM_MIN}};
  for (int i = 0; i < COUNT_OF(reductions); i++)
    if (string_arg_is(op, "reduce", reductions[i].name))
      segments->combiner = reductions[i].combiner;
  segments->is_mean = string_arg_is(op, "reduce", "mean");
  REQUIRE(op, segments->combiner,
          "reduce argument must be either sum, prod, mean, amax or amin, got %s",
          string_arg(op, "reduce", ""));
}

/* Where each segment starts, and the last one ends. */
static Value offsets_from_lengths(Op *op, Value lengths, int axis, int64_t length) {
  Builder *b = op->b;
  if (!bool_arg(op, "unsafe", true)) {
    require_on_device(op, is_at_least(b, lengths, 0), TT_RUNTIME_ERROR,
                      "lengths contains negative value!");
    Value totals = ir_reduce(b, PRIM_ADD, lengths, DIMS(axis));
    require_on_device(op, is_equal_to(b, totals, (double)length), TT_RUNTIME_ERROR,
                      "Expected all rows of lengths along axis to sum to "
                      "data.size(lengths.dim()-1) when !unsafe.");
  }
  return ir_pad_axis(b, scan(b, PRIM_ADD, lengths, axis), ir_like(b, lengths, 0), axis, 1, 0);
}

static void load_segments(Op *op, const Arg *data, Segments *out_segments) {
  Builder *b = op->b;
  Arg *lengths = arg(op, "lengths"), *offsets = arg(op, "offsets");
  Arg *bounds = is_given(offsets) ? offsets : lengths;
  int axis = axis_arg(op, "axis", data->shape.count);
  ignore_args(op, "unsafe");
  read_reduction(op, out_segments);
  REQUIRE_KIND(op, data->dtype, KIND_FLOAT);
  REQUIRE(op, !is_given(arg(op, "indices")),
          "segment_reduce(): indices based reduction is not supported yet.");
  REQUIRE(op, is_given(bounds), "segment_reduce(): Either lengths or offsets must be defined.");
  REQUIRE(op, axis == bounds->shape.count - 1 && axis < data->shape.count,
          "segment_reduce(): Expected axis to be the last dimension of %s but got %d.",
          bounds->name, axis);
  Dims rows = dims_slice(data->shape, 0, axis + 1);
  REQUIRE(op,
          is_index_dtype(bounds->dtype) && bounds->shape.at[axis] >= is_given(offsets) &&
              dims_equal(dims_remove(bounds->shape, axis), dims_remove(rows, axis)),
          "segment_reduce(): %s must be int32 or int64, with the leading dimensions of data",
          bounds->name);
  Value positions = axis_positions(b, rows, axis);
  Value starts = load_as(op, bounds, dtype_of(b, positions));
  if (!is_given(offsets)) starts = offsets_from_lengths(op, starts, axis, rows.at[axis]);
  Value numbers = plus(b, search_sorted(b, starts, positions, true), -1);
  out_segments->axis = axis;
  out_segments->reduced = dims_replace(data->shape, axis, size_of(b, starts, axis) - 1);
  out_segments->numbers = ir_broadcast(b, numbers, data->shape, dims_range(0, axis + 1));
}

static Value reduce_segments(Builder *b, const Segments *segments, Prim combiner, Value initial,
                             Value x) {
  return ir_put_along(b, combiner, ir_expand(b, initial, segments->reduced), segments->axis,
                      segments->numbers, ir_expand(b, x, shape_of(b, segments->numbers)));
}

static Value count_in_segments(Builder *b, const Segments *segments, Value mask) {
  return reduce_segments(b, segments, PRIM_ADD, ir_int(b, TT_I32, 0), ir_convert(b, mask, TT_I32));
}

static Value segment_lengths(Builder *b, const Segments *segments, DType dtype) {
  return ir_convert(b, count_in_segments(b, segments, ir_int(b, TT_BOOL, true)), dtype);
}

/* Gives each element its segment's value. */
static Value spread_back(Builder *b, const Segments *segments, Value reduced) {
  return ir_take_along(b, reduced, segments->axis, segments->numbers);
}

static Value load_initial(Op *op, const Segments *segments, DType dtype) {
  Arg *initial = arg(op, "initial");
  return is_given(initial) ? load_checked(op, initial, dtype)
                           : ir_identity(op->b, segments->combiner, dtype);
}

static void lower_segment_reduce(Op *op) {
  Builder *b = op->b;
  Arg *data = arg(op, "data");
  Segments segments = {0};
  load_segments(op, data, &segments);
  if (builder_failed(b)) return;
  Value initial = load_initial(op, &segments, data->dtype);
  Value reduced = reduce_segments(b, &segments, segments.combiner, initial, load(op, data));
  if (segments.is_mean) {
    Value lengths = segment_lengths(b, &segments, data->dtype);
    reduced = ir_div(b, reduced, is_given(arg(op, "initial")) ? at_least(b, lengths, 1) : lengths);
  }
  result(op, reduced);
}

/* The product of each element's fellows. Zero and NaN cannot be divided out, so they are counted.
 */
static Value product_of_others(Builder *b, const Segments *segments, Value x, Value initial) {
  Value is_zero = is_equal_to(b, x, 0), is_missing = is_nan(b, x);
  Value factors = replace_where(b, ir_or(b, is_zero, is_missing), 1, x);
  Value product = reduce_segments(b, segments, PRIM_MUL, initial, factors);
  product = ir_div(b, spread_back(b, segments, product), factors);
  const Value marks[] = {is_zero, is_missing};
  const double outcomes[] = {0, NAN};
  for (int i = 0; i < COUNT_OF(marks); i++) {
    Value count = spread_back(b, segments, count_in_segments(b, segments, marks[i]));
    product =
        replace_where(b, ir_gt(b, count, ir_convert(b, marks[i], TT_I32)), outcomes[i], product);
  }
  return product;
}

/* Ties share the gradient, but as on the CPU only where it is positive. */
static Value extreme_gradient(Builder *b, const Segments *segments, Value x, Value extremes,
                              Value grads) {
  Value is_extreme = ir_or(b, is_nan(b, x), ir_eq(b, x, spread_back(b, segments, extremes)));
  Value ties = spread_back(b, segments, count_in_segments(b, segments, is_extreme));
  Value shares = ir_div(b, grads, ir_convert(b, ties, dtype_of(b, x)));
  return keep_where(b, is_extreme, ir_select(b, is_above(b, grads, 0), shares, grads));
}

static void lower_segment_reduce_backward(Op *op) {
  Builder *b = op->b;
  Arg *data = arg(op, "data"), *grad = arg(op, "grad"), *output = arg(op, "output");
  Segments segments = {0};
  load_segments(op, data, &segments);
  REQUIRE(op, dims_equal(grad->shape, segments.reduced) && dims_equal(output->shape, grad->shape),
          "_segment_reduce_backward: grad and output must have the shape %s",
          dims_text(segments.reduced).text);
  Value x = load(op, data), grads = load_as(op, grad, data->dtype);
  Value initial = load_initial(op, &segments, data->dtype);
  if (segments.is_mean) grads = ir_div(b, grads, segment_lengths(b, &segments, data->dtype));
  grads = spread_back(b, &segments, grads);
  if (segments.combiner == PRIM_MUL)
    grads = ir_mul(b, grads, product_of_others(b, &segments, x, initial));
  else if (segments.combiner != PRIM_ADD)
    grads = extreme_gradient(b, &segments, x, load_as(op, output, data->dtype), grads);
  Value is_inside = ir_and(b, is_at_least(b, segments.numbers, 0),
                           is_below(b, segments.numbers, (double)grad->shape.at[segments.axis]));
  result(op, keep_where(b, is_inside, grads));
}

const Rule segments_rules[] = {
    {"segment_reduce", lower_segment_reduce},
    {"_segment_reduce_backward", lower_segment_reduce_backward},
    {0},
};
