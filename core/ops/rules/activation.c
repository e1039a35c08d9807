/* Activations and their gradients. A backward formula takes the gradient as x[0]. */
#include "ops/lib/elementwise.h"

/* ---- Piecewise linear ---- */

static Value relu(Builder *b, Value x) { return at_least(b, x, 0); }

static Value threshold(Op *op, const Value *x) {
  if (op->is_in_place) allow_self_overlap(op); /* doing it twice changes nothing */
  Value is_cut = ir_le(op->b, x[0], scalar_like(op, "threshold", x[0]));
  return ir_select(op->b, is_cut, scalar_like(op, "value", x[0]), x[0]);
}

/* Its operands come in the order that decides PyTorch's strides: self, then the gradient. */
static Value threshold_backward(Op *op, const Value *x) {
  bool is_relu = scalar_equals(op, arg(op, "threshold"), 0);
  Value limit = is_relu ? ir_like(op->b, x[0], 0) : scalar_like(op, "threshold", x[0]);
  return replace_where(op->b, ir_le(op->b, x[0], limit), 0, x[1]);
}

static Value hardtanh(Op *op, const Value *x) {
  Builder *b = op->b;
  if (has_kind(b, x[0], KIND_UNSIGNED) && !(scalar_within(op, arg(op, "min_val"), 0, INFINITY) &&
                                            scalar_within(op, arg(op, "max_val"), 0, INFINITY))) {
    return builder_fail(b, TT_RUNTIME_ERROR,
                        "cannot do hardtanh on an unsigned type with negative limits");
  }
  Value raised = ir_max(b, x[0], scalar_like(op, "min_val", x[0]));
  return ir_min(b, raised, scalar_like(op, "max_val", x[0]));
}

static Value hardtanh_backward(Op *op, const Value *x) {
  Builder *b = op->b;
  Value is_low = ir_le(b, x[1], scalar_like(op, "min_val", x[1]));
  Value is_high = ir_ge(b, x[1], scalar_like(op, "max_val", x[1]));
  return replace_where(b, ir_or(b, is_low, is_high), 0, x[0]);
}

/* y where x is positive, and y * slope elsewhere. */
static Value leak(Builder *b, Value x, Value y, Value slope) {
  return ir_select(b, is_above(b, x, 0), y, ir_mul(b, y, slope));
}

static Value leaky_relu(Op *op, const Value *x) {
  return leak(op->b, x[0], x[0], scalar_like(op, "negative_slope", x[0]));
}

static Value leaky_relu_backward(Op *op, const Value *x) {
  if (bool_arg(op, "self_is_result", false) &&
      !scalar_within(op, arg(op, "negative_slope"), 0, INFINITY)) {
    return builder_fail(op->b, TT_RUNTIME_ERROR,
                        "In-place leakyReLu backward calculation is triggered with a negative "
                        "slope which is not supported. Please call out-of-place version instead.");
  }
  return leak(op->b, x[1], x[0], scalar_like(op, "negative_slope", x[0]));
}

static Value prelu(Builder *b, Value x, Value weight) { return leak(b, x, x, weight); }

static void lower_prelu_backward(Op *op) {
  Builder *b = op->b;
  Operands x =
      LOAD_OPERANDS(op, KIND_FLOAT, arg(op, "grad_output"), arg(op, "self"), arg(op, "weight"));
  result_of_operands(op, &x, leak(b, x.at[1], x.at[0], x.at[2]));
  result_of_operands(op, &x,
                     replace_where(b, is_above(b, x.at[1], 0), 0, ir_mul(b, x.at[1], x.at[0])));
}

/* Zero where |x| is at most lambd, and y elsewhere. */
static Value shrink(Op *op, Value x, Value y) {
  Value is_small = ir_le(op->b, ir_abs(op->b, x), scalar_like(op, "lambd", x));
  return replace_where(op->b, is_small, 0, y);
}

static Value hardshrink(Op *op, const Value *x) { return shrink(op, x[0], x[0]); }
static Value shrink_backward(Op *op, const Value *x) { return shrink(op, x[1], x[0]); }

static Value softshrink(Op *op, const Value *x) {
  Builder *b = op->b;
  Arg *lambda = arg(op, "lambd");
  DType dtype = arg(op, "self")->dtype;
  if (!scalar_within(op, lambda, 0, dtype_highest_real(dtype))) {
    return builder_fail(b, TT_RUNTIME_ERROR,
                        "lambda must be in range [0, %g] for input dtype %s, but found %g",
                        dtype_highest_real(dtype), dtype_name(dtype), fixed_real(op, lambda));
  }
  Value margin = scalar_like(op, "lambd", x[0]);
  Value step = ir_select(b, is_above(b, x[0], 0), margin, ir_neg(b, margin));
  return shrink(op, x[0], ir_sub(b, x[0], step));
}

static Value ramp_to_six(Builder *b, Value x) {
  return at_most(b, at_least(b, plus(b, x, 3), 0), 6);
}

static Value hardsigmoid(Builder *b, Value x) { return over(b, ramp_to_six(b, x), 6); }

static Value hardsigmoid_backward(Builder *b, Value gradient, Value x) {
  return keep_where(b, is_below(b, ir_abs(b, x), 3), over(b, gradient, 6));
}

static Value hardswish(Builder *b, Value x) { return over(b, ir_mul(b, x, ramp_to_six(b, x)), 6); }

static Value hardswish_backward(Builder *b, Value gradient, Value x) {
  Value curved = ir_mul(b, gradient, plus(b, over(b, x, 3), 0.5));
  return replace_where(b, is_at_most(b, x, -3), 0,
                       ir_select(b, is_below(b, x, 3), curved, gradient));
}

/* ---- Exponential ---- */

static Value elu(Op *op, const Value *x) {
  Builder *b = op->b;
  Value scale = scalar_like(op, "scale", x[0]);
  Value depth = ir_mul(b, scalar_like(op, "alpha", x[0]), scale);
  Value curve = ir_expm1(b, ir_mul(b, x[0], scalar_like(op, "input_scale", x[0])));
  return ir_select(b, is_below(b, x[0], 0), ir_mul(b, curve, depth), ir_mul(b, x[0], scale));
}

static Value elu_backward(Op *op, const Value *x) {
  Builder *b = op->b;
  bool is_result = bool_arg(op, "is_result", false);
  if (is_result && !scalar_within(op, arg(op, "alpha"), 0, INFINITY)) {
    return builder_fail(b, TT_RUNTIME_ERROR,
                        "In-place elu backward calculation is triggered with a negative slope "
                        "which is not supported. Please call out-of-place version instead.");
  }
  Value scale = scalar_like(op, "scale", x[0]);
  Value rate = scalar_like(op, "input_scale", x[0]);
  Value depth = ir_mul(b, scalar_like(op, "alpha", x[0]), scale);
  Value height =
      is_result ? ir_add(b, x[1], depth) : ir_mul(b, depth, ir_exp(b, ir_mul(b, x[1], rate)));
  return ir_mul(b, x[0], ir_select(b, is_at_most(b, x[1], 0), ir_mul(b, rate, height), scale));
}

static Value softplus(Op *op, const Value *x) {
  Builder *b = op->b;
  Value beta = scalar_like(op, "beta", x[0]);
  Value scaled = ir_mul(b, x[0], beta);
  Value is_linear = ir_gt(b, scaled, scalar_like(op, "threshold", x[0]));
  return ir_select(b, is_linear, x[0], ir_div(b, ir_log1p(b, ir_exp(b, scaled)), beta));
}

static Value softplus_backward(Op *op, const Value *x) {
  Builder *b = op->b;
  Value scaled = ir_mul(b, x[1], scalar_like(op, "beta", x[0]));
  Value is_linear = ir_gt(b, scaled, scalar_like(op, "threshold", x[0]));
  return ir_select(b, is_linear, x[0], ir_mul(b, x[0], ir_logistic(b, scaled)));
}

/* The second result is scratch space, which our backward op does without. */
static void lower_log_sigmoid(Op *op) {
  Builder *b = op->b;
  Operands x = LOAD_OPERANDS(op, KIND_FLOAT, arg(op, "self"));
  Value tail = ir_log1p(b, ir_exp(b, ir_neg(b, ir_abs(b, x.at[0]))));
  result(op, ir_convert(b, ir_sub(b, at_most(b, x.at[0], 0), tail), x.dtype));
  result(op, ir_full(b, x.dtype, x.shape, 0));
}

static Value log_sigmoid_backward(Op *op, const Value *x) {
  ignore_args(op, "buffer");
  return ir_mul(op->b, x[0], ir_logistic(op->b, ir_neg(op->b, x[1])));
}

static Value sigmoid_backward(Builder *b, Value gradient, Value y) {
  return ir_mul(b, gradient, conjugate_of(b, ir_mul(b, one_minus(b, y), y)));
}

static Value tanh_backward(Builder *b, Value gradient, Value y) {
  return ir_mul(b, gradient, conjugate_of(b, one_minus(b, square_of(b, y))));
}

/* A negative eps means none. */
static bool has_logit_margin(Op *op) {
  Arg *eps = arg(op, "eps");
  return is_given(eps) && scalar_within(op, eps, 0, INFINITY);
}

static Value logit(Op *op, const Value *x) {
  Builder *b = op->b;
  Value p = x[0];
  if (has_logit_margin(op)) {
    /* PyTorch's limits are numbers of the input's dtype, even of a half type. */
    DType dtype = arg(op, "self")->dtype;
    Value eps = load_as(op, arg(op, "eps"), dtype_is(dtype, KIND_FLOAT) ? dtype : dtype_of(b, p));
    Value low = ir_convert(b, eps, dtype_of(b, p));
    Value high = ir_convert(b, one_minus(b, eps), dtype_of(b, p));
    p = ir_select(b, ir_lt(b, p, low), low, ir_min(b, p, high));
  }
  return ir_log(b, ir_div(b, p, one_minus(b, p)));
}

static Value logit_backward(Op *op, const Value *x) {
  Builder *b = op->b;
  bool has_margin = has_logit_margin(op);
  Value low = has_margin ? scalar_like(op, "eps", x[1]) : ir_like(b, x[1], 0);
  Value is_outside = ir_or(b, ir_lt(b, x[1], low), ir_gt(b, x[1], one_minus(b, low)));
  Value slope = ir_div(b, x[0], ir_mul(b, x[1], one_minus(b, x[1])));
  return replace_where(b, is_outside, has_margin ? 0 : NAN, slope);
}

/* ---- Gated by a smooth step ---- */

static Value silu(Builder *b, Value x) { return ir_div(b, x, plus(b, ir_exp(b, ir_neg(b, x)), 1)); }

static Value silu_backward(Builder *b, Value gradient, Value x) {
  Value gate = ir_logistic(b, x);
  Value slope = ir_mul(b, gate, plus(b, ir_mul(b, x, one_minus(b, gate)), 1));
  return ir_mul(b, gradient, conjugate_of(b, slope));
}

static Value mish_gate(Builder *b, Value x) { return ir_tanh(b, ir_log1p(b, ir_exp(b, x))); }
static Value mish(Builder *b, Value x) { return ir_mul(b, x, mish_gate(b, x)); }

static Value mish_backward(Builder *b, Value gradient, Value x) {
  Value gate = mish_gate(b, x);
  Value gate_slope = ir_mul(b, ir_logistic(b, x), one_minus(b, square_of(b, gate)));
  return ir_mul(b, gradient, ir_add(b, gate, ir_mul(b, x, gate_slope)));
}

static const double gelu_linear = M_2_SQRTPI * M_SQRT1_2; /* sqrt(2 / pi) */
static const double gelu_cubic = 0.044715;

static bool is_tanh_gelu(Op *op) {
  if (string_arg_is(op, "approximate", "tanh")) return true;
  if (!string_arg_is(op, "approximate", "none")) {
    builder_fail(op->b, TT_RUNTIME_ERROR, "approximate argument must be either none or tanh.");
  }
  return false;
}

/* Runs from -1 to 1. */
static Value gelu_step(Builder *b, Value x, bool uses_tanh) {
  if (!uses_tanh) return ir_erf(b, times(b, x, M_SQRT1_2));
  Value rate = plus(b, times(b, square_of(b, x), gelu_linear * gelu_cubic), gelu_linear);
  return ir_tanh(b, ir_mul(b, x, rate));
}

static Value gelu(Op *op, const Value *x) {
  Builder *b = op->b;
  return ir_mul(b, times(b, x[0], 0.5), plus(b, gelu_step(b, x[0], is_tanh_gelu(op)), 1));
}

static Value gelu_backward(Op *op, const Value *x) {
  Builder *b = op->b;
  bool uses_tanh = is_tanh_gelu(op);
  Value step = gelu_step(b, x[1], uses_tanh);
  Value square = square_of(b, x[1]);
  Value step_slope =
      uses_tanh ? ir_mul(b, one_minus(b, square_of(b, step)),
                         plus(b, times(b, square, 3 * gelu_linear * gelu_cubic), gelu_linear))
                : times(b, ir_exp(b, times(b, square, -0.5)), gelu_linear);
  Value slope = times(b, ir_add(b, plus(b, step, 1), ir_mul(b, x[1], step_slope)), 0.5);
  return ir_mul(b, x[0], slope);
}

/* ---- Gated linear units ---- */

typedef struct Halves {
  Value linear, gate;
  int axis;
} Halves;

static void check_halving(Op *op, const Arg *tensor, int axis) {
  REQUIRE(op, tensor->shape.count > 0, "glu does not support 0-dimensional tensors");
  REQUIRE(op, tensor->shape.at[axis] % 2 == 0,
          "Halving dimension must be even, but dimension %d is size %" PRId64, axis,
          tensor->shape.at[axis]);
  REQUIRE_KIND(op, tensor->dtype, KIND_FLOAT);
}

static Halves load_halves(Op *op, Arg *tensor) {
  Builder *b = op->b;
  int axis = axis_arg(op, "dim", tensor->shape.count);
  check_halving(op, tensor, axis);
  Value x = load_as(op, tensor, dtype_opmath(tensor->dtype));
  int64_t half = size_of(b, x, axis) / 2;
  return (Halves){ir_narrow(b, x, axis, 0, half), ir_narrow(b, x, axis, half, half), axis};
}

static void lower_glu(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Halves x = load_halves(op, self);
  result_like(op, ir_convert(b, ir_mul(b, x.linear, ir_logistic(b, x.gate)), self->dtype), self);
}

static void lower_glu_backward(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Arg *grad_output = arg(op, "grad_output");
  Halves x = load_halves(op, self);
  REQUIRE(op, dims_equal(grad_output->shape, shape_of(b, x.gate)),
          "glu_backward: expected a gradient of shape %s, but got %s",
          dims_text(shape_of(b, x.gate)).text, dims_text(grad_output->shape).text);
  Value gradient = load_as(op, grad_output, dtype_of(b, x.gate));
  Value gate = ir_logistic(b, x.gate);
  Value parts[] = {ir_mul(b, gradient, gate),
                   sigmoid_backward(b, ir_mul(b, gradient, x.linear), gate)};
  result(op, ir_convert(b, ir_concat(b, parts, 2, x.axis), self->dtype));
}

static void lower_glu_jvp(Op *op) {
  Builder *b = op->b;
  Arg *output = arg(op, "glu");
  Halves x = load_halves(op, arg(op, "x"));
  Halves tangent = load_halves(op, arg(op, "dx"));
  Value gate = ir_logistic(b, x.gate);
  Value y = load_as(op, output, dtype_of(b, gate));
  Value through_gate = ir_mul(b, ir_mul(b, y, tangent.gate), one_minus(b, gate));
  Value total = ir_add(b, ir_mul(b, tangent.linear, gate), through_gate);
  result(op, ir_convert(b, total, output->dtype));
}

static void lower_glu_backward_jvp(Op *op) {
  Builder *b = op->b;
  Arg *input = arg(op, "x");
  ignore_args(op, "grad_x");
  Halves x = load_halves(op, input);
  Halves tangent = load_halves(op, arg(op, "dx"));
  Value gate = ir_logistic(b, x.gate);
  Value gradient = load_as(op, arg(op, "grad_glu"), dtype_of(b, gate));
  Value gradient_tangent = load_as(op, arg(op, "dgrad_glu"), dtype_of(b, gate));
  /* The gradient's halves are first = gradient * gate, and first * linear * (1 - gate). */
  Value gate_tangent = sigmoid_backward(b, tangent.gate, gate);
  Value first = ir_mul(b, gradient, gate);
  Value first_tangent =
      ir_add(b, ir_mul(b, gradient_tangent, gate), ir_mul(b, gradient, gate_tangent));
  Value factor = ir_mul(b, x.linear, one_minus(b, gate));
  Value factor_tangent =
      ir_sub(b, ir_mul(b, tangent.linear, one_minus(b, gate)), ir_mul(b, x.linear, gate_tangent));
  Value parts[] = {first_tangent,
                   ir_add(b, ir_mul(b, first_tangent, factor), ir_mul(b, first, factor_tangent))};
  result(op, ir_convert(b, ir_concat(b, parts, 2, x.axis), input->dtype));
}

enum { ACTIVATION = KIND_FLOAT | TRAIT_SAME_OUT };

#define BACKWARD_RULE(name, kinds, function, saved) \
  FORMULA_RULE(name, kinds, {"grad_output", saved}, .binary = (function))

const Rule activation_rules[] = {
    UNARY_RULE("relu", KIND_REAL | TRAIT_NARROW | TRAIT_SAME_OUT, relu),
    GENERAL_RULE("threshold", KIND_REAL, threshold, "self"),
    GENERAL_RULE("threshold_backward", KIND_REAL, threshold_backward, "self", "grad_output"),
    GENERAL_RULE("hardtanh", KIND_REAL | TRAIT_NARROW | TRAIT_SAME_OUT, hardtanh, "self"),
    GENERAL_RULE("hardtanh_backward", KIND_FLOAT, hardtanh_backward, "grad_output", "self"),
    GENERAL_RULE("leaky_relu", ACTIVATION, leaky_relu, "self"),
    GENERAL_RULE("leaky_relu_backward", KIND_FLOAT, leaky_relu_backward, "grad_output", "self"),
    FORMULA_RULE("_prelu_kernel", KIND_FLOAT, {"self", "weight"}, .binary = prelu),
    {"_prelu_kernel_backward", lower_prelu_backward},
    GENERAL_RULE("hardshrink", ACTIVATION | TRAIT_NARROW, hardshrink, "self"),
    GENERAL_RULE("hardshrink_backward", KIND_FLOAT | TRAIT_NARROW, shrink_backward, "grad_out",
                 "self"),
    GENERAL_RULE("softshrink", ACTIVATION, softshrink, "self"),
    GENERAL_RULE("softshrink_backward", KIND_FLOAT | TRAIT_NARROW, shrink_backward, "grad_output",
                 "self"),
    UNARY_RULE("hardsigmoid", ACTIVATION, hardsigmoid),
    BACKWARD_RULE("hardsigmoid_backward", KIND_FLOAT, hardsigmoid_backward, "self"),
    UNARY_RULE("hardswish", ACTIVATION, hardswish),
    BACKWARD_RULE("hardswish_backward", KIND_FLOAT, hardswish_backward, "self"),
    GENERAL_RULE("elu", ACTIVATION, elu, "self"),
    GENERAL_RULE("elu_backward", KIND_FLOAT, elu_backward, "grad_output", "self_or_result"),
    GENERAL_RULE("softplus", ACTIVATION, softplus, "self"),
    GENERAL_RULE("softplus_backward", KIND_FLOAT, softplus_backward, "grad_output", "self"),
    {"log_sigmoid_forward", lower_log_sigmoid},
    GENERAL_RULE("log_sigmoid_backward", KIND_FLOAT, log_sigmoid_backward, "grad_output", "self"),
    BACKWARD_RULE("sigmoid_backward", KIND_INEXACT, sigmoid_backward, "output"),
    BACKWARD_RULE("tanh_backward", KIND_INEXACT, tanh_backward, "output"),
    GENERAL_RULE("logit", REAL_FUNCTION, logit, "self"),
    GENERAL_RULE("logit_backward", KIND_FLOAT, logit_backward, "grad_output", "self"),
    UNARY_RULE("silu", ACTIVATION | KIND_COMPLEX, silu),
    BACKWARD_RULE("silu_backward", KIND_INEXACT, silu_backward, "self"),
    UNARY_RULE("mish", ACTIVATION, mish),
    BACKWARD_RULE("mish_backward", KIND_FLOAT, mish_backward, "self"),
    GENERAL_RULE("gelu", ACTIVATION, gelu, "self"),
    GENERAL_RULE("gelu_backward", KIND_FLOAT, gelu_backward, "grad_output", "self"),
    {"glu", lower_glu},
    {"glu_backward", lower_glu_backward},
    {"glu_jvp", lower_glu_jvp},
    {"glu_backward_jvp", lower_glu_backward_jvp},
    {0},
};
