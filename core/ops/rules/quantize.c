/* Fake quantization: rounding to an integer grid and back, as quantization-aware training does. */
#include "ops/lib/elementwise.h"
#include "ops/lib/layers.h"
#include "ops/lib/reducing.h"

typedef struct Grid {
  Value x, scale, zero_point; /* float32, or float64 for such an x; they broadcast */
  double lowest, highest;
  int axis; /* along which the scale varies, or -1 */
} Grid;

static void check_channels(Op *op, const Arg *self, const Arg *parameter, int64_t axis) {
  REQUIRE(op, parameter->shape.count == 1, "%s should be a 1-D tensor", parameter->name);
  REQUIRE(op, axis >= 0 && axis < self->shape.count,
          "`axis` must be between 0 and number of dimensions of input");
  REQUIRE(op, parameter->shape.at[0] == self->shape.at[axis],
          "dimensions of scale and zero-point are not consistent with input tensor");
}

static void check_single(Op *op, const Arg *parameter) {
  REQUIRE(op, dims_product(parameter->shape) == 1,
          "a Tensor with %" PRId64 " elements cannot be converted to Scalar",
          dims_product(parameter->shape));
}

static Value load_parameter(Op *op, const char *name, const Arg *self, int axis) {
  Arg *parameter = arg(op, name);
  Dims shape = NO_DIMS;
  if (has_parameter(op, "axis")) {
    check_channels(op, self, parameter, int_arg(op, "axis", 0));
    if (builder_failed(op->b)) return 0;
    shape = dims_replace(dims_filled(self->shape.count, 1), axis, self->shape.at[axis]);
  } else {
    check_single(op, parameter);
  }
  Value value = ir_convert(op->b, load_as(op, parameter, TT_F32), dtype_opmath(self->dtype));
  return ir_reshape(op->b, value, shape);
}

static void load_grid(Op *op, Grid *out_grid) {
  Arg *self = arg(op, "self");
  out_grid->lowest = (double)int_arg(op, "quant_min", 0);
  out_grid->highest = (double)int_arg(op, "quant_max", 0);
  out_grid->axis = (int)int_arg(op, "axis", -1);
  REQUIRE_KIND(op, self->dtype, KIND_FLOAT);
  REQUIRE(op, out_grid->lowest <= out_grid->highest,
          "`quant_min` should be less than or equal to `quant_max`.");
  out_grid->x = load_as(op, self, dtype_opmath(self->dtype));
  out_grid->scale = load_parameter(op, "scale", self, out_grid->axis);
  out_grid->zero_point = load_parameter(op, "zero_point", self, out_grid->axis);
}

static Value is_on(Builder *b, const Grid *grid, Value level) {
  return ir_and(b, is_at_least(b, level, grid->lowest), is_at_most(b, level, grid->highest));
}

/* As with C's fmax, NaN becomes the lowest level. */
static Value clamp_to(Builder *b, const Grid *grid, Value level) {
  return ir_select(b, is_above(b, level, grid->lowest), at_most(b, level, grid->highest),
                   ir_like(b, level, grid->lowest));
}

static Value in_steps(Builder *b, const Grid *grid) {
  Value inverse = reciprocal_of(b, ir_convert(b, grid->scale, TT_F32));
  return ir_mul(b, grid->x, ir_convert(b, inverse, dtype_of(b, grid->x)));
}

static Value nearest_level(Builder *b, const Grid *grid) {
  return ir_add(b, ir_round(b, in_steps(b, grid)), grid->zero_point);
}

static Value steps_from_zero(Builder *b, const Grid *grid, Value level) {
  return ir_sub(b, clamp_to(b, grid, level), grid->zero_point);
}

static Value value_at(Builder *b, const Grid *grid, Value level) {
  return ir_mul(b, steps_from_zero(b, grid, level), grid->scale);
}

static void check_zero_point(Op *op, const Grid *grid) {
  const char *message = "`zero_point` must be between `quant_min` and `quant_max`.";
  if (arg(op, "zero_point")->kind == TT_ARG_INT) {
    double number = (double)int_arg(op, "zero_point", 0);
    REQUIRE(op, number >= grid->lowest && number <= grid->highest, "%s", message);
  } else if (grid->axis >= 0) {
    require_on_device(op, is_on(op->b, grid, grid->zero_point), TT_RUNTIME_ERROR, "%s", message);
  }
}

static void lower_with_mask(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Grid grid = {0};
  load_grid(op, &grid);
  Value level = nearest_level(b, &grid);
  if (grid.axis >= 0 && dtype_is(arg(op, "zero_point")->dtype, KIND_FLOAT)) {
    level = ir_round(b, ir_add(b, in_steps(b, &grid), grid.zero_point));
  } else {
    check_zero_point(op, &grid);
  }
  Value y = value_at(b, &grid, level);
  Value is_inside = is_on(b, &grid, level);
  if (has_parameter(op, "fake_quant_enabled")) {
    Value is_off = is_equal_to(b, load_parameter(op, "fake_quant_enabled", self, -1), 0);
    y = ir_select(b, is_off, grid.x, y);
    is_inside = ir_or(b, is_off, is_inside);
  }
  result_like(op, ir_convert(b, y, self->dtype), self);
  result_like(op, is_inside, self);
}

/* A learnt zero point drifts, and is put back on the grid for use. */
static Grid load_learnt_grid(Op *op) {
  Grid grid = {0};
  load_grid(op, &grid);
  grid.zero_point = clamp_to(op->b, &grid, ir_round(op->b, grid.zero_point));
  return grid;
}

static void lower_learnable(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  ignore_args(op, "grad_factor");
  Grid grid = load_learnt_grid(op);
  result_like(op, ir_convert(b, value_at(b, &grid, nearest_level(b, &grid)), self->dtype), self);
}

static void result_summed_for(Op *op, const Grid *grid, Value terms, const Arg *parameter) {
  Builder *b = op->b;
  Dims axes = dims_complement(grid->axis < 0 ? NO_DIMS : DIMS(grid->axis), rank_of(b, terms));
  Value sum = ir_mul(b, ir_reduce(b, PRIM_ADD, terms, axes), scalar_like(op, "grad_factor", terms));
  result(op, ir_convert(b, ir_reshape(b, sum, parameter->shape), parameter->dtype));
}

/* Rounding passes the gradient straight through. */
static void lower_learnable_backward(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Arg *grad = arg(op, "grad");
  REQUIRE(op, dims_equal(grad->shape, self->shape), "`X` and `dY` are not the same size");
  Grid grid = load_learnt_grid(op);
  Value gradient = load_as(op, grad, dtype_of(b, grid.x));
  Value level = nearest_level(b, &grid);
  Value is_inside = is_on(b, &grid, level);
  Value by_scale =
      ir_sub(b, steps_from_zero(b, &grid, level), keep_where(b, is_inside, in_steps(b, &grid)));
  Value by_zero_point = replace_where(b, is_inside, 0, ir_neg(b, grid.scale));
  result_like(op, ir_convert(b, keep_where(b, is_inside, gradient), self->dtype), self);
  result_summed_for(op, &grid, ir_mul(b, gradient, by_scale), arg(op, "scale"));
  result_summed_for(op, &grid, ir_mul(b, gradient, by_zero_point), arg(op, "zero_point"));
}

/* ---- Observers, which fit the grid to a moving average of the input's range ---- */

typedef struct Range {
  Value low, high; /* float32 vectors, with an element for each channel */
} Range;

static Value load_switch(Op *op, const char *name) {
  check_single(op, arg(op, name));
  return ir_reshape(op->b, differs_from(op->b, load_as(op, arg(op, name), TT_I32), 0), NO_DIMS);
}

/* Stores the vector where the switch is on, and gives what the tensor then holds. */
static Value store_if(Op *op, Value is_enabled, const char *name, Value vector) {
  Builder *b = op->b;
  Arg *state = arg(op, name);
  vector =
      ir_select(b, is_enabled, ir_convert(b, vector, state->dtype), ir_flatten(b, load(op, state)));
  store(op, state, ir_reshape(b, vector, state->shape));
  return ir_convert(b, vector, TT_F32);
}

/* An infinite average has seen nothing yet. */
static Value observe(Op *op, const Grid *grid, Prim combiner, const char *name) {
  Builder *b = op->b;
  Dims axes = dims_complement(grid->axis < 0 ? NO_DIMS : DIMS(grid->axis), rank_of(b, grid->x));
  Value seen = ir_flatten(b, ir_convert(b, ir_reduce(b, combiner, grid->x, axes), TT_F32));
  Value old = ir_flatten(b, load_as(op, arg(op, name), TT_F32));
  Value step = ir_mul(b, scalar_like(op, "averaging_const", old), ir_sub(b, seen, old));
  return store_if(op, load_switch(op, "observer_on"), name,
                  ir_select(b, is_infinite(b, old), seen, ir_add(b, old, step)));
}

static Range balanced(Builder *b, const Grid *grid, Range range) {
  double above = floor((grid->highest - grid->lowest) / 2), below = -above - 1;
  Value step =
      ir_max(b, divide_by_count(b, range.low, below), divide_by_count(b, range.high, above));
  return (Range){times(b, step, below), times(b, step, above)};
}

/* The level of zero, from whichever end rounds less. A symmetric range puts it within a rounding
 * error of a tie, so this is in float64, as on the CPU. */
static Value level_of_zero(Builder *b, const Grid *grid, Range range, Value scale) {
  scale = ir_convert(b, scale, TT_F64);
  Value below = ir_div(b, ir_convert(b, ir_abs(b, range.low), TT_F64), scale);
  Value above = ir_div(b, ir_convert(b, range.high, TT_F64), scale);
  Value prefers_low =
      ir_lt(b, plus(b, below, fabs(grid->lowest)), plus(b, above, fabs(grid->highest)));
  return ir_select(b, prefers_low, plus(b, below, grid->lowest),
                   plus(b, ir_neg(b, above), grid->highest));
}

/* Stretches a range whose steps would be too small for float16. */
static Range widened(Builder *b, Range range, Value scale, Value wider_scale) {
  Value factor = ir_div(b, wider_scale, scale);
  return (Range){ir_mul(b, range.low, factor), ir_mul(b, range.high, factor)};
}

static void fit_grid(Op *op, Range range, Grid *grid) {
  Builder *b = op->b;
  const double smallest_scale = 6.1e-5, scale_of_nothing = 0.1;
  Value is_symmetric = ir_and(b, ir_int(b, TT_BOOL, bool_arg(op, "symmetric_quant", false)),
                              ir_and(b, is_below(b, range.low, 0), is_above(b, range.high, 0)));
  Range even = balanced(b, grid, range);
  range.low = ir_select(b, is_symmetric, even.low, at_most(b, range.low, 0));
  range.high = ir_select(b, is_symmetric, even.high, at_least(b, range.high, 0));
  Value span = ir_sub(b, ir_convert(b, range.high, TT_F64), ir_convert(b, range.low, TT_F64));
  Value scale = ir_convert(b, over(b, span, grid->highest - grid->lowest), TT_F32);
  scale = replace_where(b, is_equal_to(b, scale, 0), scale_of_nothing, scale);
  grid->scale = at_least(b, scale, smallest_scale);
  Value level = level_of_zero(b, grid, widened(b, range, scale, grid->scale), grid->scale);
  level = replace_where(b, is_symmetric, (grid->lowest + grid->highest) / 2, level);
  grid->zero_point = ir_round(b, clamp_to(b, grid, level));
}

static void check_state(Op *op, const Grid *grid, const Arg *self) {
  static const char *const names[] = {"running_min", "running_max", "scale", "zero_point"};
  int64_t channels = grid->axis < 0 ? 1 : self->shape.at[grid->axis];
  DECLINE_UNLESS(op, grid->axis < 0 || dims_product(arg(op, "running_min")->shape),
                 "the observer's state must be resized");
  for (int i = 0; i < COUNT_OF(names); i++)
    REQUIRE(op, dims_product(arg(op, names[i])->shape) == channels,
            "%s: `%s` must have %" PRId64 " elements, but has size %s", op->name, names[i],
            channels, dims_text(arg(op, names[i])->shape).text);
}

static Value store_parameter(Op *op, const Grid *grid, Value is_enabled, const char *name,
                             Value vector) {
  Builder *b = op->b;
  vector = ir_convert(b, store_if(op, is_enabled, name, vector), dtype_of(b, grid->x));
  return grid->axis < 0 ? ir_reshape(b, vector, NO_DIMS)
                        : vector_along(b, vector, grid->axis, rank_of(b, grid->x));
}

/* Both switches stay on the device, where the CPU and CUDA read them. */
static void lower_observed(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  int64_t dim = int_arg(op, "ch_axis", 0);
  REQUIRE(op, dim < self->shape.count, "%s: ch_axis must be < self.dim()", op->name);
  Grid grid = {.lowest = (double)int_arg(op, "quant_min", 0),
               .highest = (double)int_arg(op, "quant_max", 0),
               .axis = -1};
  if (bool_arg(op, "per_row_fake_quant", false)) {
    REQUIRE(op, self->shape.count > 0, "%s: a scalar has no channels", op->name);
    grid.axis = wrap_axis(op, dim, self->shape.count);
  }
  REQUIRE_KIND(op, self->dtype, KIND_FLOAT);
  REQUIRE(op, grid.lowest < grid.highest, "`quant_min` should be less than `quant_max`.");
  REQUIRE(op, dims_product(self->shape), "%s: an empty tensor has no range", op->name);
  check_state(op, &grid, self);
  grid.x = load_wide(op, self);
  Value low = observe(op, &grid, PRIM_MIN, "running_min");
  fit_grid(op, (Range){low, observe(op, &grid, PRIM_MAX, "running_max")}, &grid);
  Value quantizes = load_switch(op, "fake_quant_on");
  grid.scale = store_parameter(op, &grid, quantizes, "scale", grid.scale);
  grid.zero_point = store_parameter(op, &grid, quantizes, "zero_point", grid.zero_point);
  Value level = nearest_level(b, &grid);
  Value y = ir_select(b, quantizes, value_at(b, &grid, level), grid.x);
  result_like(op, ir_convert(b, y, self->dtype), self);
  result_like(op, ir_or(b, ir_not(b, quantizes), is_on(b, &grid, level)), self);
}

const Rule quantize_rules[] = {
    {"_fused_moving_avg_obs_fq_helper", lower_observed},
    {"fake_quantize_per_tensor_affine_cachemask", lower_with_mask},
    {"_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", lower_with_mask},
    {"fake_quantize_per_channel_affine_cachemask", lower_with_mask},
    {"_fake_quantize_learnable_per_tensor_affine", lower_learnable},
    {"_fake_quantize_learnable_per_channel_affine", lower_learnable},
    {"_fake_quantize_learnable_per_tensor_affine_backward", lower_learnable_backward},
    {"_fake_quantize_learnable_per_channel_affine_backward", lower_learnable_backward},
    {0},
};
