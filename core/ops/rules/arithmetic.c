/* Sums, products, quotients and powers. */
#include "ops/lib/elementwise.h"

/* ---- Sums and products ---- */

typedef enum Sum { SUM_ADD, SUM_SUBTRACT, SUM_SUBTRACT_FROM, SUM_ADD_RELU } Sum;

static void check_subtraction(Op *op, const Arg *self, const Arg *other) {
  REQUIRE(op, self->dtype != TT_BOOL || other->dtype != TT_BOOL,
          "Subtraction, the `-` operator, with two bool tensors is not supported. Use the `^` or "
          "`logical_xor()` operator instead.");
  REQUIRE(op, self->dtype != TT_BOOL && other->dtype != TT_BOOL,
          "Subtraction, the `-` operator, with a bool tensor is not supported. If you are trying "
          "to invert a mask, use the `~` or `logical_not()` operator instead.");
}

static void check_alpha(Op *op, const Arg *alpha, DType dtype) {
  if (!is_given(alpha)) return;
  REQUIRE(op, alpha->dtype != TT_BOOL || dtype == TT_BOOL,
          "Boolean alpha only supported for Boolean results.");
  REQUIRE(op, dtype_is(dtype, KIND_INEXACT) || dtype_is(alpha->dtype, KIND_EXACT),
          "For integral input tensors, argument alpha must not be a floating point number.");
  REQUIRE(op, dtype_is(dtype, KIND_COMPLEX) || !dtype_is(alpha->dtype, KIND_COMPLEX),
          "For non-complex input tensors, argument alpha must not be a complex number.");
}

static void lower_sum(Op *op) {
  Builder *b = op->b;
  Sum sum = op->rule->variant;
  Arg *left = arg(op, sum == SUM_SUBTRACT_FROM ? "other" : "self");
  Arg *right = arg(op, sum == SUM_SUBTRACT_FROM ? "self" : "other");
  Arg *alpha = arg(op, "alpha");
  bool subtracts = sum == SUM_SUBTRACT || sum == SUM_SUBTRACT_FROM;
  if (subtracts) check_subtraction(op, left, right);
  bool is_scaled = is_given(alpha) && !scalar_equals(op, alpha, 1);
  unsigned kinds = sum == SUM_ADD_RELU ? KIND_REAL : KIND_ANY;
  Operands x = LOAD_OPERANDS(op, kinds | (is_scaled ? 0 : TRAIT_NARROW), left, right);
  check_alpha(op, alpha, x.dtype);

  Value term = x.at[1];
  if (is_scaled) term = ir_mul(b, term, ir_convert(b, load_checked(op, alpha, x.dtype), x.compute));
  Value total = ir_binary(b, subtracts ? PRIM_SUB : PRIM_ADD, x.at[0], term);
  result_of_operands(op, &x, sum == SUM_ADD_RELU ? at_least(b, total, 0) : total);
}

/* self + value * tensor1 (times or over) tensor2 */
static void lower_add_scaled(Op *op) {
  Builder *b = op->b;
  Prim combiner = op->rule->variant;
  Arg *first = arg(op, "tensor1");
  Arg *second = arg(op, "tensor2");
  REQUIRE(op,
          combiner == PRIM_MUL || dtype_is(first->dtype, KIND_INEXACT) ||
              dtype_is(second->dtype, KIND_INEXACT),
          "Integer division with addcdiv is no longer supported, and in a future release addcdiv "
          "will perform a true division of tensor1 and tensor2.");
  Operands x = LOAD_OPERANDS(op, KIND_NUMERIC, arg(op, "self"), first, second);
  Value scaled = ir_mul(b, load_checked(op, arg(op, "value"), x.compute), x.at[1]);
  result_of_operands(op, &x, ir_add(b, x.at[0], ir_binary(b, combiner, scaled, x.at[2])));
}

static void lower_lerp(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Arg *end = arg(op, "end");
  Arg *weight = arg(op, "weight");
  REQUIRE(op, self->dtype == end->dtype, "expected dtype %s for `end` but got dtype %s",
          dtype_name(self->dtype), dtype_name(end->dtype));
  REQUIRE(op, weight->shape.count == 0 || self->dtype == weight->dtype,
          "expected dtype %s for `weight` but got dtype %s", dtype_name(self->dtype),
          dtype_name(weight->dtype));
  Operands x;
  if (is_python_number(weight)) {
    x = LOAD_OPERANDS(op, KIND_INEXACT, self, end);
    x.at[2] = load_checked(op, weight, x.compute);
  } else {
    x = LOAD_OPERANDS(op, KIND_INEXACT, self, end, weight);
  }
  /* Starting from the nearer end makes weights of zero and one exact. */
  Value is_near_start = is_below(b, ir_abs(b, x.at[2]), 0.5);
  Value share = ir_select(b, is_near_start, x.at[2], plus(b, x.at[2], -1));
  Value origin = ir_select(b, is_near_start, x.at[0], x.at[1]);
  result_of_operands(op, &x, ir_add(b, origin, ir_mul(b, share, ir_sub(b, x.at[1], x.at[0]))));
}

/* ---- Quotients and remainders ---- */

/* Whether C's remainder lies on the other side of zero from the divisor. */
static Value has_opposite_sign(Builder *b, Value remainder, Value divisor) {
  Value signs_differ = ir_ne(b, is_below(b, remainder, 0), is_below(b, divisor, 0));
  return ir_and(b, differs_from(b, remainder, 0), signs_differ);
}

static Value floored_remainder(Builder *b, Value x, Value y) {
  Value remainder = ir_rem(b, x, y);
  return ir_select(b, has_opposite_sign(b, remainder, y), ir_add(b, remainder, y), remainder);
}

static Value truncated_quotient(Builder *b, Value x, Value y) {
  return round_toward_zero(b, ir_div(b, x, y));
}

/* As in Python, this agrees with the remainder where floor(x / y) would not: 1 // 0.1 is 9. */
static Value floored_quotient(Builder *b, Value x, Value y) {
  Value remainder = ir_rem(b, x, y);
  Value excess = ir_convert(b, has_opposite_sign(b, remainder, y), dtype_of(b, x));
  Value plain = ir_div(b, x, y);
  if (has_kind(b, x, KIND_INTEGER)) return ir_sub(b, plain, excess);
  Value whole = ir_round(b, ir_sub(b, ir_div(b, ir_sub(b, x, remainder), y), excess));
  whole = ir_select(b, is_equal_to(b, whole, 0), copy_sign(b, whole, plain), whole);
  return ir_select(b, is_equal_to(b, y, 0), plain, whole);
}

static void check_divisor(Op *op, const Operands *x) {
  Arg *divisor = arg(op, "other");
  if (!dtype_is(x->dtype, KIND_INTEGER) || dims_product(x->shape) == 0) return;
  REQUIRE(op, !scalar_equals(op, divisor, 0), "ZeroDivisionError");
  double highest = (double)dtype_highest_int(x->dtype);
  if (scalar_within(op, divisor, -highest, highest)) return;
  require_on_device(op, differs_from(op->b, x->at[1], 0), TT_RUNTIME_ERROR, "ZeroDivisionError");
}

static void divide_with(Op *op, unsigned traits, Value (*divide)(Builder *, Value, Value)) {
  Operands x = LOAD_OPERANDS(op, traits, arg(op, "self"), arg(op, "other"));
  check_divisor(op, &x);
  result_of_operands(op, &x, divide(op->b, x.at[0], x.at[1]));
}

/* PyTorch rounds a half type's quotient before it truncates, unless the divisor is a scalar. */
static void divide_and_truncate(Op *op) {
  bool is_by_scalar = arg(op, "other")->shape.count == 0;
  divide_with(op, KIND_REAL | (is_by_scalar ? TRAIT_WIDE_LAST : TRAIT_NARROW), truncated_quotient);
}

static void lower_floor_divide(Op *op) {
  divide_with(op, KIND_REAL | TRAIT_WIDE_LAST, floored_quotient);
}

static void lower_div(Op *op) {
  const char *mode = string_arg(op, "rounding_mode", NULL);
  if (!mode) {
    divide_with(op, ANALYTIC_FUNCTION | TRAIT_WIDE_LAST, ir_div);
  } else if (string_arg_is(op, "rounding_mode", "floor")) {
    lower_floor_divide(op);
  } else {
    REQUIRE(op, string_arg_is(op, "rounding_mode", "trunc"),
            "div expected rounding_mode to be one of None, 'trunc', or 'floor' but found '%s'",
            mode);
    divide_and_truncate(op);
  }
}

static void lower_remainder(Op *op) { divide_with(op, KIND_REAL, floored_remainder); }
static void lower_fmod(Op *op) { divide_with(op, KIND_REAL, ir_rem); }

/* Euclid's algorithm, until every element has finished. */
static Value greatest_common_divisor(Builder *b, Value x, Value y) {
  Dims shape = shape_of(b, ir_add(b, x, y));
  Value pair[] = {ir_expand(b, absolute(b, x), shape), ir_expand(b, absolute(b, y), shape)};
  Value now[2];

  Value condition = ir_block(b, pair, 2, now);
  Value goes_on = ir_reduce(b, PRIM_OR, differs_from(b, now[1], 0), dims_range(0, shape.count));
  condition = ir_block_end(b, condition, &goes_on, 1);

  Value body = ir_block(b, pair, 2, now);
  Value is_open = differs_from(b, now[1], 0);
  Value next[] = {ir_select(b, is_open, now[1], now[0]),
                  keep_where(b, is_open, ir_rem(b, now[0], now[1]))};
  body = ir_block_end(b, body, next, 2);

  ir_while(b, pair, 2, condition, body, now);
  return now[0];
}

static Value least_common_multiple(Builder *b, Value x, Value y) {
  Value divisor = greatest_common_divisor(b, x, y);
  Value multiple = absolute(b, ir_mul(b, ir_div(b, x, divisor), y));
  return replace_where(b, is_equal_to(b, divisor, 0), 0, multiple);
}

/* ---- Powers ---- */

static Value whole_power(Builder *b, Value x, uint64_t exponent) {
  Value product = 0;
  for (; exponent > 0; exponent >>= 1) {
    if (exponent & 1) product = product ? ir_mul(b, product, x) : x;
    if (exponent > 1) x = square_of(b, x);
  }
  return product ? product : ir_like(b, x, 1);
}

/* XLA's own integer power reads only the exponent's lowest bits. */
static Value integer_power(Builder *b, Value base, Value exponent, Dims shape) {
  DType dtype = dtype_of(b, base);
  Value one = ir_int(b, dtype, 1);
  Value carried[] = {ir_expand(b, one, shape), base, exponent};
  Loop loop = ir_for(b, 8 * (int64_t)dtype_bytes(dtype), carried, COUNT_OF(carried));
  Value is_odd = ir_eq(b, ir_and(b, carried[2], one), one);
  carried[0] = ir_mul(b, carried[0], ir_select(b, is_odd, carried[1], one));
  carried[1] = square_of(b, carried[1]);
  carried[2] = ir_shr(b, carried[2], one);
  ir_end_for(b, &loop);
  Value is_fraction = ir_and(b, is_below(b, exponent, 0), ir_ne(b, absolute(b, base), one));
  return replace_where(b, is_fraction, 0, carried[0]);
}

static Value inexact_power(Builder *b, Value base, Value exponent) {
  Value power = ir_pow(b, base, exponent);
  if (has_kind(b, base, KIND_FLOAT)) return power;
  Value vanishes = ir_and(b, is_equal_to(b, base, 0), is_above(b, ir_real(b, exponent), 0));
  return replace_where(b, vanishes, 0, power);
}

/* Cheap exponents shape the program. Any other is a run-time value, and this gives zero. */
static Value cheap_power(Op *op, Value x, Arg *exponent) {
  enum { HIGHEST_UNROLLED = 4 };
  Builder *b = op->b;
  for (int whole = 0; whole <= HIGHEST_UNROLLED; whole++) {
    if (scalar_equals(op, exponent, whole)) return whole_power(b, x, (uint64_t)whole);
  }
  if (scalar_equals(op, exponent, 0.5)) return ir_sqrt(b, x);
  if (scalar_equals(op, exponent, -0.5)) return ir_rsqrt(b, x);
  if (scalar_equals(op, exponent, -1)) return reciprocal_of(b, x);
  if (scalar_equals(op, exponent, -2)) return reciprocal_of(b, square_of(b, x));
  return 0;
}

static void lower_pow(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Arg *exponent = arg(op, "exponent");
  bool is_number = is_python_number(exponent);
  Operands x = LOAD_OPERANDS(op, is_number ? KIND_ANY : KIND_NUMERIC, self, exponent);
  Value power = 0;
  if (dtype_is(x.dtype, KIND_INEXACT)) {
    if (is_number) power = cheap_power(op, x.at[0], exponent);
    if (!power) power = inexact_power(b, x.at[0], x.at[1]);
  } else if (is_number) {
    int64_t whole = fixed_int(op, exponent);
    REQUIRE(op, whole >= 0, "Integers to negative integer powers are not allowed.");
    power = whole_power(b, x.at[0], (uint64_t)whole);
  } else {
    power = integer_power(b, x.at[0], x.at[1], x.shape);
  }
  result_of_operands(op, &x, power);
}

const Rule arithmetic_rules[] = {
    {"add", lower_sum, SUM_ADD},
    {"sub", lower_sum, SUM_SUBTRACT},
    {"rsub", lower_sum, SUM_SUBTRACT_FROM},
    {"_add_relu", lower_sum, SUM_ADD_RELU},
    BINARY_RULE("mul", KIND_ANY | TRAIT_WIDE_LAST, ir_mul),
    {"addcmul", lower_add_scaled, PRIM_MUL},
    {"addcdiv", lower_add_scaled, PRIM_DIV},
    {"lerp", lower_lerp},
    {"div", lower_div},
    {"floor_divide", lower_floor_divide},
    {"remainder", lower_remainder},
    {"fmod", lower_fmod},
    BINARY_RULE("gcd", KIND_INTEGER, greatest_common_divisor),
    BINARY_RULE("lcm", KIND_INTEGER, least_common_multiple),
    {"pow", lower_pow},
    {0},
};
