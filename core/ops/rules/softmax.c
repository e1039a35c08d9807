/* Softmax and its kin. */
#include <math.h>

#include "ops/lib/layers.h"

enum { PLAIN, LOGARITHMIC };

/* A tensor of rank 0 has no axis to reduce. */
static Dims softmax_axes(Op *op, const Arg *tensor) {
  int axis = axis_arg(op, "dim", tensor->shape.count);
  return tensor->shape.count ? DIMS(axis) : NO_DIMS;
}

static Value log_softmax_of(Builder *b, Value x, Dims axes) {
  Value shifted = ir_sub(b, x, ir_reduce_keepdim(b, PRIM_MAX, x, axes));
  return ir_sub(b, shifted, ir_log(b, sum_keepdim(b, ir_exp(b, shifted), axes)));
}

static void lower_softmax(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Dims axes = softmax_axes(op, self);
  DType dtype = bool_arg(op, "half_to_float", false) ? dtype_opmath(self->dtype) : self->dtype;
  if (dims_product(self->shape) == 0) {
    result(op, load_as(op, self, dtype));
    return;
  }
  REQUIRE_KIND(op, dtype, KIND_FLOAT);
  Value y = (op->rule->variant == LOGARITHMIC ? log_softmax_of : softmax_of)(b, load_wide(op, self),
                                                                             axes);
  result(op, ir_convert(b, y, dtype));
}

/* A row of nothing but -inf gives zeros. Its peak tells, so the guard costs no pass over x. */
static void lower_safe_softmax(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Dims axes = softmax_axes(op, self);
  DType dtype = dtype_arg(op, self->dtype);
  REQUIRE_KIND(op, dtype, KIND_FLOAT);
  Value x = ir_convert(b, load_as(op, self, dtype), dtype_opmath(dtype));
  Value peak = ir_reduce_keepdim(b, PRIM_MAX, x, axes);
  Value is_live = ir_ne(b, peak, ir_like(b, x, -INFINITY));
  Value powers = ir_exp(b, ir_sub(b, x, keep_where(b, is_live, peak)));
  Value scale = keep_where(b, is_live, reciprocal_of(b, sum_keepdim(b, powers, axes)));
  result(op, ir_convert(b, ir_mul(b, powers, scale), dtype));
}

static void lower_softmax_backward(Op *op) {
  Builder *b = op->b;
  Arg *grad_output = arg(op, "grad_output"), *output = arg(op, "output");
  Dims axes = softmax_axes(op, grad_output);
  DType input_dtype = (DType)int_arg(op, "input_dtype", grad_output->dtype);
  require_shape(op, output, grad_output->shape);
  require_dtype(op, output, grad_output->dtype);
  REQUIRE_KIND(op, output->dtype, KIND_FLOAT);
  Value grad = load_wide(op, grad_output), y = load_wide(op, output);
  if (op->rule->variant == LOGARITHMIC)
    grad = ir_sub(b, grad, ir_mul(b, ir_exp(b, y), sum_keepdim(b, grad, axes)));
  else
    grad = ir_mul(b, y, ir_sub(b, grad, sum_keepdim(b, ir_mul(b, grad, y), axes)));
  bool was_widened = output->dtype == TT_F32 && input_dtype == TT_F16;
  result(op, ir_convert(b, grad, was_widened ? input_dtype : output->dtype));
}

const Rule softmax_rules[] = {
    {"_softmax", lower_softmax, PLAIN},
    {"_log_softmax", lower_softmax, LOGARITHMIC},
    {"_safe_softmax", lower_safe_softmax},
    {"_softmax_backward_data", lower_softmax_backward, PLAIN},
    {"_log_softmax_backward_data", lower_softmax_backward, LOGARITHMIC},
    {0},
};
