/* Elementary functions of one tensor. */
#include "ops/lib/elementwise.h"

/* ---- Signs and parts ---- */

static void lower_abs(Op *op) {
  Operands x = LOAD_OPERANDS(op, KIND_NUMERIC | TRAIT_NARROW, arg(op, "self"));
  if (dtype_is(x.dtype, KIND_COMPLEX)) {
    REQUIRE(op, !op->is_in_place, "In-place abs is not supported for complex tensors.");
  } else {
    x.traits |= TRAIT_SAME_OUT;
  }
  result_of_operands(op, &x, absolute(op->b, x.at[0]));
}

static Value negate(Op *op, const Value *x) {
  if (has_kind(op->b, x[0], KIND_BOOLEAN)) {
    return builder_fail(
        op->b, TT_RUNTIME_ERROR,
        "Negation, the `-` operator, on a bool tensor is not supported. If you are "
        "trying to invert a mask, use the `~` or `logical_not()` operator instead.");
  }
  return ir_neg(op->b, x[0]);
}

/* Unlike the primitive, this gives a positive zero for NaN and for both zeros. */
static Value sign(Builder *b, Value x) {
  if (has_kind(b, x, KIND_BOOLEAN)) return x;
  if (has_kind(b, x, KIND_COMPLEX)) {
    Value size = ir_abs(b, x);
    Value unit = ir_complex(b, ir_div(b, ir_real(b, x), size), ir_div(b, ir_imag(b, x), size));
    return replace_where(b, is_equal_to(b, size, 0), 0, unit);
  }
  Value positive = ir_convert(b, is_above(b, x, 0), dtype_of(b, x));
  return replace_where(b, is_below(b, x, 0), has_kind(b, x, KIND_UNSIGNED) ? 0 : -1, positive);
}

static Value angle(Builder *b, Value x) {
  if (has_kind(b, x, KIND_COMPLEX)) return ir_atan2(b, ir_imag(b, x), ir_real(b, x));
  return replace_where(b, is_below(b, x, 0), M_PI, keep_where(b, is_nan(b, x), x));
}

/* ---- Rounding ---- */

static Value round_up(Builder *b, Value x) {
  return has_kind(b, x, KIND_FLOAT) ? ir_ceil(b, x) : x;
}

static Value round_down(Builder *b, Value x) {
  return has_kind(b, x, KIND_FLOAT) ? ir_floor(b, x) : x;
}

static Value fraction(Builder *b, Value x) { return ir_sub(b, x, round_toward_zero(b, x)); }

static void lower_round(Op *op) {
  Builder *b = op->b;
  int64_t decimals = int_arg(op, "decimals", 0);
  unsigned kinds = decimals == 0 ? KIND_REAL : KIND_FLOAT;
  Operands x = LOAD_OPERANDS(op, kinds | TRAIT_SAME_OUT, arg(op, "self"));
  Value value = x.at[0];
  if (decimals == 0) {
    if (dtype_is(x.dtype, KIND_FLOAT)) value = ir_round(b, value);
  } else {
    /* The barrier keeps the compiler from dividing by way of an inexact reciprocal. */
    Value scale = ir_like(b, value, pow(10, fabs((double)decimals)));
    ir_barrier(b, &scale, 1, &scale);
    value = decimals > 0 ? ir_div(b, ir_round(b, ir_mul(b, value, scale)), scale)
                         : ir_mul(b, ir_round(b, ir_div(b, value, scale)), scale);
  }
  result_of_operands(op, &x, value);
}

/* ---- Exponentials and logarithms ---- */

static Value exp_base_2(Builder *b, Value x) {
  if (has_kind(b, x, KIND_COMPLEX)) return ir_exp(b, times(b, x, M_LN2));
  return ir_pow(b, ir_like(b, x, 2), x);
}

/* Scales the parts one by one, since a complex product would turn an infinity into NaN. */
static Value scaled_log(Builder *b, Value x, double scale) {
  Value log = ir_log(b, x);
  if (has_kind(b, x, KIND_FLOAT)) return times(b, log, scale);
  return ir_complex(b, times(b, ir_real(b, log), scale), times(b, ir_imag(b, log), scale));
}

/* Callers take the floor or ceiling of these, so a power of the base must give a whole number. */
static Value log_to_base(Builder *b, Value x, double base) {
  Value estimate = scaled_log(b, x, 1 / log(base));
  if (has_kind(b, x, KIND_COMPLEX)) return estimate;
  Value whole = ir_round(b, estimate);
  return ir_select(b, ir_eq(b, ir_pow(b, ir_like(b, x, base), whole), x), whole, estimate);
}

static Value log_base_2(Builder *b, Value x) { return log_to_base(b, x, 2); }
static Value log_base_10(Builder *b, Value x) { return log_to_base(b, x, 10); }

static Value sigmoid(Builder *b, Value x) {
  if (has_kind(b, x, KIND_FLOAT)) return ir_logistic(b, x);
  return reciprocal_of(b, plus(b, ir_exp(b, ir_neg(b, x)), 1));
}

static Value to_degrees(Builder *b, Value x) { return times(b, x, 180 / M_PI); }
static Value to_radians(Builder *b, Value x) { return times(b, x, M_PI / 180); }

/* ---- Taking floats apart, and putting them together ---- */

/* For a whole exponent. The power may be out of range when the product is not, so it is applied in
 * three parts. */
static Value times_power_of_two(Builder *b, Value x, Value exponent) {
  double limit = 3 * (ilogb(dtype_highest_real(dtype_of(b, x))) - 3);
  exponent = at_most(b, at_least(b, exponent, -limit), limit);
  Value third = round_toward_zero(b, over(b, exponent, 3));
  Value factor = exp_base_2(b, third);
  Value rest = exp_base_2(b, ir_sub(b, exponent, times(b, third, 2)));
  return ir_mul(b, ir_mul(b, ir_mul(b, x, factor), factor), rest);
}

static Value join_exponent(Op *op, const Value *x) {
  Builder *b = op->b;
  Arg *exponent = arg(op, "other");
  if (dtype_is(arg(op, "self")->dtype, KIND_FLOAT) && dtype_is(exponent->dtype, KIND_EXACT)) {
    return times_power_of_two(b, x[0], load_as(op, exponent, dtype_of(b, x[0])));
  }
  return ir_mul(b, x[0], exp_base_2(b, x[1]));
}

static void lower_frexp(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  REQUIRE(op, dtype_is(self->dtype, KIND_FLOAT),
          "torch.frexp() only supports floating-point dtypes");
  Operands operands = LOAD_OPERANDS(op, KIND_FLOAT | TRAIT_SAME_OUT, self);
  const Arg *exponent_out = destination(op, 1);
  REQUIRE(op, !is_given(exponent_out) || exponent_out->dtype == TT_I32,
          "torch.frexp() expects exponent to have int dtype but got %s",
          dtype_name(exponent_out->dtype));
  Value x = operands.at[0];
  Value is_ordinary = ir_and(b, ir_is_finite(b, x), differs_from(b, x, 0));
  /* The nearest whole logarithm is the exponent or one less. */
  Value guess = keep_where(b, is_ordinary, ir_round(b, scaled_log(b, ir_abs(b, x), M_LOG2E)));
  Value mantissa = times_power_of_two(b, x, ir_neg(b, guess));
  Value is_large = ir_and(b, is_ordinary, is_at_least(b, ir_abs(b, mantissa), 1));
  result_of_operands(op, &operands, ir_select(b, is_large, times(b, mantissa, 0.5), mantissa));
  result_elementwise(op, ir_add(b, ir_convert(b, guess, TT_I32), ir_convert(b, is_large, TT_I32)));
}

/* ---- Values that are not finite ---- */

static Value replacement(Op *op, const char *name, DType dtype, double otherwise) {
  Arg *given = arg(op, name);
  return is_given(given) ? load_as(op, given, dtype) : ir_float(op->b, dtype, otherwise);
}

static Value replace_non_finite(Op *op, Value x) {
  Builder *b = op->b;
  DType dtype = dtype_of(b, x);
  double highest = dtype_highest_real(dtype);
  Value wide = ir_convert(b, x, dtype_opmath(dtype));
  x = ir_select(b, is_nan(b, wide), replacement(op, "nan", dtype, 0), x);
  x = ir_select(b, is_equal_to(b, wide, INFINITY), replacement(op, "posinf", dtype, highest), x);
  return ir_select(b, is_equal_to(b, wide, -INFINITY), replacement(op, "neginf", dtype, -highest),
                   x);
}

static Value nan_to_num(Op *op, const Value *x) {
  Builder *b = op->b;
  ignore_args(op, "nan posinf neginf");
  if (has_kind(b, x[0], KIND_EXACT)) return x[0];
  if (has_kind(b, x[0], KIND_FLOAT)) return replace_non_finite(op, x[0]);
  Value real = replace_non_finite(op, ir_real(b, x[0]));
  return ir_complex(b, real, replace_non_finite(op, ir_imag(b, x[0])));
}

enum { KEEPS_DTYPE = TRAIT_NARROW | TRAIT_SAME_OUT };

const Rule unary_rules[] = {
    {"abs", lower_abs},
    GENERAL_RULE("neg", KIND_ANY | KEEPS_DTYPE, negate, "self"),
    UNARY_RULE("sign", KIND_ORDERED | KEEPS_DTYPE, sign),
    UNARY_RULE("sgn", KIND_ANY | KEEPS_DTYPE, sign),
    UNARY_RULE("angle", ANALYTIC_FUNCTION, angle),
    UNARY_RULE("conj_physical", KIND_ANY | KEEPS_DTYPE, conjugate_of),
    UNARY_RULE("_conj_physical", KIND_ANY | KEEPS_DTYPE, conjugate_of),
    UNARY_RULE("ceil", KIND_REAL | KEEPS_DTYPE, round_up),
    UNARY_RULE("floor", KIND_REAL | KEEPS_DTYPE, round_down),
    UNARY_RULE("trunc", KIND_REAL | KEEPS_DTYPE, round_toward_zero),
    UNARY_RULE("frac", KIND_FLOAT | KEEPS_DTYPE, fraction),
    {"round", lower_round},
    UNARY_RULE("reciprocal", ANALYTIC_FUNCTION, reciprocal_of),
    UNARY_RULE("sqrt", ANALYTIC_FUNCTION, ir_sqrt),
    UNARY_RULE("rsqrt", ANALYTIC_FUNCTION, ir_rsqrt),
    UNARY_RULE("exp", ANALYTIC_FUNCTION, ir_exp),
    UNARY_RULE("exp2", ANALYTIC_FUNCTION, exp_base_2),
    UNARY_RULE("expm1", ANALYTIC_FUNCTION, ir_expm1),
    UNARY_RULE("log", ANALYTIC_FUNCTION, ir_log),
    UNARY_RULE("log2", ANALYTIC_FUNCTION, log_base_2),
    UNARY_RULE("log10", ANALYTIC_FUNCTION, log_base_10),
    UNARY_RULE("log1p", ANALYTIC_FUNCTION, ir_log1p),
    UNARY_RULE("sigmoid", ANALYTIC_FUNCTION, sigmoid),
    UNARY_RULE("sin", ANALYTIC_FUNCTION, ir_sin),
    UNARY_RULE("cos", ANALYTIC_FUNCTION, ir_cos),
    UNARY_RULE("tan", ANALYTIC_FUNCTION, ir_tan),
    UNARY_RULE("asin", ANALYTIC_FUNCTION, ir_asin),
    UNARY_RULE("acos", ANALYTIC_FUNCTION, ir_acos),
    UNARY_RULE("atan", ANALYTIC_FUNCTION, ir_atan),
    UNARY_RULE("sinh", ANALYTIC_FUNCTION, ir_sinh),
    UNARY_RULE("cosh", ANALYTIC_FUNCTION, ir_cosh),
    UNARY_RULE("tanh", ANALYTIC_FUNCTION, ir_tanh),
    UNARY_RULE("asinh", ANALYTIC_FUNCTION, ir_asinh),
    UNARY_RULE("acosh", ANALYTIC_FUNCTION, ir_acosh),
    UNARY_RULE("atanh", ANALYTIC_FUNCTION, ir_atanh),
    UNARY_RULE("rad2deg", REAL_FUNCTION, to_degrees),
    UNARY_RULE("deg2rad", REAL_FUNCTION, to_radians),
    {"frexp", lower_frexp},
    GENERAL_RULE("ldexp", ANALYTIC_FUNCTION, join_exponent, "self", "other"),
    GENERAL_RULE("nan_to_num", KIND_ANY | KEEPS_DTYPE, nan_to_num, "self"),
    {0},
};
