/* Elementary functions of two tensors, other than arithmetic. */
#include "ops/lib/elementwise.h"

static Value hypotenuse(Builder *b, Value x, Value y) {
  Value larger = ir_max(b, ir_abs(b, x), ir_abs(b, y));
  Value smaller = ir_min(b, ir_abs(b, x), ir_abs(b, y));
  /* Scaling by a power of two is exact, and keeps the squares in range. */
  double limit = dtype_of(b, x) == TT_F64 ? 0x1p400 : 0x1p50;
  double factor = dtype_of(b, x) == TT_F64 ? 0x1p600 : 0x1p80;
  Value scale = replace_where(b, is_below(b, larger, 1 / limit), factor, ir_like(b, x, 1));
  scale = replace_where(b, is_above(b, larger, limit), 1 / factor, scale);
  Value squares =
      ir_add(b, square_of(b, ir_mul(b, larger, scale)), square_of(b, ir_mul(b, smaller, scale)));
  Value length = ir_div(b, ir_sqrt(b, squares), scale);
  return replace_where(b, ir_or(b, is_infinite(b, x), is_infinite(b, y)), INFINITY, length);
}

static Value log_sum_of_powers_of_two(Builder *b, Value x, Value y) {
  Value larger = ir_max(b, x, y);
  Value ratio = ir_exp(b, times(b, ir_abs(b, ir_sub(b, x, y)), -M_LN2));
  Value sum = ir_add(b, larger, times(b, ir_log1p(b, ratio), M_LOG2E));
  return ir_select(b, is_infinite(b, larger), larger, sum);
}

/* Zero times any logarithm is zero, unless y is NaN. */
static Value times_logarithm(Builder *b, Value x, Value y, Value logarithm) {
  Value vanishes = ir_and(b, is_equal_to(b, x, 0), ir_not(b, is_nan(b, y)));
  return replace_where(b, vanishes, 0, ir_mul(b, x, logarithm));
}

static Value xlogy(Builder *b, Value x, Value y) { return times_logarithm(b, x, y, ir_log(b, y)); }

static Value xlog1py(Builder *b, Value x, Value y) {
  return times_logarithm(b, x, y, ir_log1p(b, y));
}

static Value heaviside(Op *op, const Value *x) {
  Builder *b = op->b;
  if (arg(op, "self")->dtype != arg(op, "values")->dtype) {
    return builder_fail(b, TT_RUNTIME_ERROR,
                        "heaviside is not yet implemented for tensors with different dtypes.");
  }
  Value step = ir_convert(b, is_above(b, x[0], 0), dtype_of(b, x[0]));
  return ir_select(b, is_equal_to(b, x[0], 0), x[1], step);
}

enum { CARTESIAN, POLAR };

static void lower_complex(Op *op) {
  Builder *b = op->b;
  bool is_polar = op->rule->variant == POLAR;
  Arg *first = arg(op, is_polar ? "abs" : "real");
  Arg *second = arg(op, is_polar ? "angle" : "imag");
  DECLINE_UNLESS(op, first->dtype != TT_F16 || second->dtype != TT_F16,
                 "the device has no complex32");
  REQUIRE(op,
          (first->dtype == TT_F32 || first->dtype == TT_F64) &&
              (second->dtype == TT_F32 || second->dtype == TT_F64),
          "Expected both inputs to be Half, Float or Double tensors but got %s and %s",
          dtype_name(first->dtype), dtype_name(second->dtype));
  REQUIRE(op, first->dtype == second->dtype,
          "Expected object of scalar type %s but got scalar type %s for second argument",
          dtype_name(first->dtype), dtype_name(second->dtype));
  const Arg *out = destination(op, 0);
  REQUIRE(op, !is_given(out) || out->dtype == dtype_complex(first->dtype),
          "Expected object of scalar type %s but got scalar type %s for argument 'out'",
          dtype_name(dtype_complex(first->dtype)), dtype_name(out->dtype));
  Operands x = LOAD_OPERANDS(op, KIND_FLOAT, first, second);
  Value real = is_polar ? ir_mul(b, x.at[0], ir_cos(b, x.at[1])) : x.at[0];
  Value imag = is_polar ? ir_mul(b, x.at[0], ir_sin(b, x.at[1])) : x.at[1];
  result_of_operands(op, &x, ir_complex(b, real, imag));
}

const Rule binary_rules[] = {
    BINARY_RULE("atan2", REAL_FUNCTION, ir_atan2),
    BINARY_RULE("hypot", KIND_FLOAT, hypotenuse),
    BINARY_RULE("copysign", REAL_FUNCTION | TRAIT_NARROW, copy_sign),
    BINARY_RULE("nextafter", KIND_FLOAT | TRAIT_NARROW, ir_next_after),
    BINARY_RULE("logaddexp", KIND_INEXACT, log_sum_of_exps),
    BINARY_RULE("logaddexp2", KIND_FLOAT, log_sum_of_powers_of_two),
    BINARY_RULE("xlogy", REAL_FUNCTION, xlogy),
    BINARY_RULE("special_xlog1py", REAL_FUNCTION, xlog1py),
    GENERAL_RULE("heaviside", KIND_ORDERED | TRAIT_NARROW | TRAIT_SAME_OUT, heaviside, "self",
                 "values"),
    {"complex", lower_complex, CARTESIAN},
    {"polar", lower_complex, POLAR},
    {0},
};
