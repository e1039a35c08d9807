/* Orthogonal polynomials, whose degree may differ from element to element. */
#include "ops/lib/elementwise.h"

/* ---- Three-term recurrences ---- */

/* The polynomial of degree k + 1, from those of degrees k and k - 1. */
typedef Value (*Recurrence)(Builder *b, Value x, Value k, Value current, Value previous);

enum { DEGREE, PREVIOUS, CURRENT, STATE_SIZE };

static Value is_unfinished(Builder *b, const Value *state, Value degrees) {
  return ir_and(b, ir_lt(b, state[DEGREE], degrees), ir_not(b, is_nan(b, state[CURRENT])));
}

/* Starts from 1 and `linear`. The degrees have the result's shape, and are whole. */
static Value climb(Builder *b, Recurrence recurrence, Value x, Value linear, Value degrees) {
  Dims shape = shape_of(b, degrees);
  Value limits = ir_convert(b, at_most(b, degrees, 1 << 30), TT_I32);
  Value initial[] = {ir_int(b, TT_I32, 1), ir_full(b, dtype_of(b, x), shape, 1),
                     ir_expand(b, linear, shape)};
  Value state[STATE_SIZE];

  Value condition = ir_block(b, initial, STATE_SIZE, state);
  Value goes_on =
      ir_reduce(b, PRIM_OR, is_unfinished(b, state, limits), dims_range(0, shape.count));
  condition = ir_block_end(b, condition, &goes_on, 1);

  Value body = ir_block(b, initial, STATE_SIZE, state);
  Value k = ir_convert(b, state[DEGREE], dtype_of(b, x));
  Value higher = recurrence(b, x, k, state[CURRENT], state[PREVIOUS]);
  Value next[] = {plus(b, state[DEGREE], 1), state[CURRENT],
                  ir_select(b, is_unfinished(b, state, limits), higher, state[CURRENT])};
  body = ir_block_end(b, body, next, STATE_SIZE);

  ir_while(b, initial, STATE_SIZE, condition, body, state);
  return state[CURRENT];
}

/* Whole numbers in the operands' full shape. What PyTorch cannot make an int64 of is negative. */
static Value whole_degrees(Builder *b, const Operands *operands) {
  Value n = round_toward_zero(b, operands->at[1]);
  return ir_expand(b, ir_select(b, is_below(b, n, 0x1p63), n, ir_like(b, n, -1)), operands->shape);
}

static void result_of_degrees(Op *op, const Operands *operands, Value degrees, Value y) {
  Builder *b = op->b;
  y = replace_where(b, is_equal_to(b, degrees, 0), 1, y);
  result_of_operands(op, operands, replace_where(b, is_below(b, degrees, 0), 0, y));
}

/* (-1)^n at x = -1, and 1 at x = 1. */
static Value sign_at_end(Builder *b, Value x, Value n) {
  Value is_odd = differs_from(b, ir_rem(b, n, ir_like(b, n, 2)), 0);
  return ir_select(b, is_odd, x, ir_like(b, x, 1));
}

/* ---- Chebyshev's four kinds ---- */

/* At x = cos(a) each is wave((n + offset) a) / wave(offset a). */
typedef struct Chebyshev {
  double slope, intercept; /* of the one of degree one */
  Prim wave;
  double offset;
  double growth_at[2]; /* its size is 1 + growth * n at x = -1 and x = 1 */
} Chebyshev;

static const Chebyshev first_kind = {1, 0, PRIM_COS, 0, {0, 0}};
static const Chebyshev second_kind = {2, 0, PRIM_SIN, 1, {1, 1}};
static const Chebyshev third_kind = {2, -1, PRIM_COS, 0.5, {2, 0}};
static const Chebyshev fourth_kind = {2, 1, PRIM_SIN, 0.5, {0, 2}};

static Value next_chebyshev(Builder *b, Value x, Value k, Value current, Value previous) {
  (void)k;
  return ir_sub(b, ir_mul(b, ir_add(b, x, x), current), previous);
}

static Value chebyshev_in_closed_form(Builder *b, const Chebyshev *kind, Value x, Value n) {
  Value angle = ir_acos(b, x);
  Value inside = ir_div(b, ir_unary(b, kind->wave, ir_mul(b, plus(b, n, kind->offset), angle)),
                        ir_unary(b, kind->wave, times(b, angle, kind->offset)));
  Value growth =
      replace_where(b, is_below(b, x, 0), kind->growth_at[0], ir_like(b, x, kind->growth_at[1]));
  Value at_end = ir_mul(b, sign_at_end(b, x, n), plus(b, ir_mul(b, growth, n), 1));
  return ir_select(b, is_equal_to(b, ir_abs(b, x), 1), at_end, inside);
}

enum { PLAIN, SHIFTED };

static void lower_chebyshev(Op *op) {
  enum { HIGHEST_BY_RECURRENCE = 8 };
  Builder *b = op->b;
  const Chebyshev *kind = op->rule->data;
  Operands operands = LOAD_OPERANDS(op, REAL_FUNCTION, arg(op, "x"), arg(op, "n"));
  Value x = operands.at[0];
  if (op->rule->variant == SHIFTED) x = plus(b, ir_add(b, x, x), -1);
  Value n = whole_degrees(b, &operands);
  Value is_closed =
      ir_and(b, is_above(b, n, HIGHEST_BY_RECURRENCE), is_at_most(b, ir_abs(b, x), 1));
  Value linear = plus(b, times(b, x, kind->slope), kind->intercept);
  Value climbed = climb(b, next_chebyshev, x, linear, replace_where(b, is_closed, 0, n));
  result_of_degrees(op, &operands, n,
                    ir_select(b, is_closed, chebyshev_in_closed_form(b, kind, x, n), climbed));
}

/* ---- Hermite, Laguerre and Legendre ---- */

static Value next_probabilists(Builder *b, Value x, Value k, Value current, Value previous) {
  return ir_sub(b, ir_mul(b, x, current), ir_mul(b, k, previous));
}

static Value next_physicists(Builder *b, Value x, Value k, Value current, Value previous) {
  return times(b, next_probabilists(b, x, k, current, previous), 2);
}

enum { PROBABILISTS, PHYSICISTS };

static void lower_hermite(Op *op) {
  Builder *b = op->b;
  Operands operands = LOAD_OPERANDS(op, REAL_FUNCTION, arg(op, "x"), arg(op, "n"));
  Value x = operands.at[0];
  Value n = whole_degrees(b, &operands);
  /* PyTorch gives NaN beyond these degrees, where nearly everything overflows. */
  Value is_too_high = is_above(b, n, operands.dtype == TT_F64 ? 512 : 128);
  Value degrees = replace_where(b, is_too_high, 0, n);
  Value y = op->rule->variant == PHYSICISTS ? climb(b, next_physicists, x, ir_add(b, x, x), degrees)
                                            : climb(b, next_probabilists, x, x, degrees);
  result_of_degrees(op, &operands, n, replace_where(b, is_too_high, NAN, y));
}

static Value next_weighted(Builder *b, Value weight, Value k, Value current, Value previous) {
  return ir_div(b, next_probabilists(b, weight, k, current, previous), plus(b, k, 1));
}

static Value next_laguerre(Builder *b, Value x, Value k, Value current, Value previous) {
  return next_weighted(b, ir_add(b, ir_add(b, k, k), one_minus(b, x)), k, current, previous);
}

static void lower_laguerre(Op *op) {
  Builder *b = op->b;
  Operands operands = LOAD_OPERANDS(op, REAL_FUNCTION, arg(op, "x"), arg(op, "n"));
  Value x = operands.at[0];
  Value n = whole_degrees(b, &operands);
  Value degrees = replace_where(b, is_equal_to(b, x, 0), 0, n); /* there every one is 1 */
  result_of_degrees(op, &operands, n, climb(b, next_laguerre, x, one_minus(b, x), degrees));
}

static Value next_legendre(Builder *b, Value x, Value k, Value current, Value previous) {
  return next_weighted(b, ir_mul(b, plus(b, ir_add(b, k, k), 1), x), k, current, previous);
}

static void lower_legendre(Op *op) {
  Builder *b = op->b;
  Operands operands = LOAD_OPERANDS(op, REAL_FUNCTION, arg(op, "x"), arg(op, "n"));
  Value x = operands.at[0];
  Value n = whole_degrees(b, &operands);
  Value is_end = is_equal_to(b, ir_abs(b, x), 1);
  Value climbed = climb(b, next_legendre, x, x, replace_where(b, is_end, 0, n));
  result_of_degrees(op, &operands, n, ir_select(b, is_end, sign_at_end(b, x, n), climbed));
}

const Rule polynomials_rules[] = {
    {"special_chebyshev_polynomial_t", lower_chebyshev, PLAIN, &first_kind},
    {"special_chebyshev_polynomial_u", lower_chebyshev, PLAIN, &second_kind},
    {"special_chebyshev_polynomial_v", lower_chebyshev, PLAIN, &third_kind},
    {"special_chebyshev_polynomial_w", lower_chebyshev, PLAIN, &fourth_kind},
    {"special_shifted_chebyshev_polynomial_t", lower_chebyshev, SHIFTED, &first_kind},
    {"special_shifted_chebyshev_polynomial_u", lower_chebyshev, SHIFTED, &second_kind},
    {"special_shifted_chebyshev_polynomial_v", lower_chebyshev, SHIFTED, &third_kind},
    {"special_shifted_chebyshev_polynomial_w", lower_chebyshev, SHIFTED, &fourth_kind},
    {"special_hermite_polynomial_h", lower_hermite, PHYSICISTS},
    {"special_hermite_polynomial_he", lower_hermite, PROBABILISTS},
    {"special_laguerre_polynomial_l", lower_laguerre},
    {"special_legendre_polynomial_p", lower_legendre},
    {0},
};
