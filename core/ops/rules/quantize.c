/* Fake quantization: rounding to an integer grid and back, as quantization-aware training does. */
#include "ops/lib/elementwise.h"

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

const Rule quantize_rules[] = {
    {"fake_quantize_per_tensor_affine_cachemask", lower_with_mask},
    {"_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", lower_with_mask},
    {"fake_quantize_per_channel_affine_cachemask", lower_with_mask},
    {"_fake_quantize_learnable_per_tensor_affine", lower_learnable},
    {"_fake_quantize_learnable_per_channel_affine", lower_learnable},
    {"_fake_quantize_learnable_per_tensor_affine_backward", lower_learnable_backward},
    {"_fake_quantize_learnable_per_channel_affine_backward", lower_learnable_backward},
    {0},
};
