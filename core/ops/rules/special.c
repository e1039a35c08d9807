/* The error function and its relatives, and other special functions that need no family of their
 * own. */
#include "ops/lib/approximation.h"
#include "ops/lib/elementwise.h"

/* The primitive loses digits towards the ends, which one step of Newton's method brings back. */
static Value erfinv(Builder *b, Value x) {
  Value size = ir_abs(b, x);
  Value y = ir_erfinv(b, size);
  Value miss = ir_sub(b, ir_erfc(b, y), one_minus(b, size));
  Value step = ir_mul(b, miss, times(b, ir_exp(b, square_of(b, y)), 1 / M_2_SQRTPI));
  Value is_near_end = ir_and(b, is_above(b, size, 0.5), is_below(b, size, 1));
  return copy_sign(b, ir_add(b, y, keep_where(b, is_near_end, step)), x);
}

/* erfcx(x) / t, where t = 2 / (2 + x) maps all x >= 0 into (0, 1]. */
static long double erfcx_reference(long double t, long double order) {
  (void)order;
  long double x = 2 / t - 2;
  if (x < 10) return expl(x * x) * erfcl(x) / t;
  /* The asymptotic series, whose terms shrink until the hundredth. */
  long double sum = 0;
  long double term = 1;
  for (int k = 1; k < 30; k++) {
    sum += term;
    term *= (0.5L - k) / (x * x);
  }
  return sum / (x * sqrtl(acosl(-1)) * t);
}

static Value erfcx_of_positive(Builder *b, Value x) {
  Value t = ir_div(b, ir_like(b, x, 2), plus(b, x, 2));
  return ir_mul(b, t, interpolate(b, t, 0, 1, erfcx_reference, 0));
}

static Value erfcx(Builder *b, Value x) {
  Value tail = erfcx_of_positive(b, ir_abs(b, x));
  Value reflected = ir_sub(b, times(b, ir_exp(b, square_of(b, x)), 2), tail);
  return ir_select(b, is_below(b, x, 0), reflected, tail);
}

static Value log_ndtr(Builder *b, Value x) {
  Value t = times(b, x, M_SQRT1_2);
  Value tail = times(b, erfcx_of_positive(b, ir_neg(b, t)), 0.5);
  Value far_below = ir_sub(b, ir_log(b, tail), square_of(b, t));
  return ir_select(b, is_below(b, x, -1), far_below, ir_log1p(b, times(b, ir_erfc(b, t), -0.5)));
}

/* x / r, where the normal distribution has exp(-r^2 / 2) beyond x. Found by Newton's method. */
static long double normal_tail_reference(long double log_r, long double order) {
  (void)order;
  long double r = expl(log_r);
  long double x = r;
  for (int step = 0; step < 8; step++) {
    long double tail = erfcl(x / sqrtl(2)) / 2;
    long double density = expl(-x * x / 2) / sqrtl(2 * acosl(-1));
    x += (logl(tail) + r * r / 2) * tail / density;
  }
  return x / r;
}

/* The tails have a form of their own, since 2p - 1 would erase a small p. */
static Value ndtri(Builder *b, Value p) {
  Value tail = ir_min(b, p, one_minus(b, p));
  Value r = ir_sqrt(b, times(b, ir_log(b, tail), -2));
  /* log(r) runs from 0.76 for a tail of 0.1 to 3.66 for the smallest float64. */
  Value far = ir_mul(b, r, interpolate(b, ir_log(b, r), 0.75, 3.75, normal_tail_reference, 0));
  far = replace_where(b, is_equal_to(b, tail, 0), INFINITY, far);
  far = ir_select(b, is_below(b, p, 0.5), ir_neg(b, far), far);
  return ir_select(b, is_below(b, tail, 0.1), far, normal_quantile(b, p));
}

static Value entropy_term(Builder *b, Value x) {
  Value term = replace_where(b, is_equal_to(b, x, 0), 0, ir_neg(b, ir_mul(b, x, ir_log(b, x))));
  return replace_where(b, is_below(b, x, 0), -INFINITY, term);
}

static Value sine_ratio(Builder *b, Value x) {
  return replace_where(b, is_equal_to(b, x, 0), 1, ir_div(b, ir_sin(b, x), x));
}

static Value sinc(Builder *b, Value x) { return sine_ratio(b, times(b, x, M_PI)); }

static Value spherical_bessel_j0(Builder *b, Value x) {
  return replace_where(b, is_infinite(b, x), 0, sine_ratio(b, x));
}

const Rule special_rules[] = {
    UNARY_RULE("erf", REAL_FUNCTION, ir_erf),
    UNARY_RULE("erfc", REAL_FUNCTION, ir_erfc),
    UNARY_RULE("erfinv", REAL_FUNCTION, erfinv),
    UNARY_RULE("special_erfcx", REAL_FUNCTION, erfcx),
    UNARY_RULE("special_log_ndtr", REAL_FUNCTION, log_ndtr),
    UNARY_RULE("special_ndtri", REAL_FUNCTION, ndtri),
    UNARY_RULE("special_entr", REAL_FUNCTION, entropy_term),
    UNARY_RULE("sinc", ANALYTIC_FUNCTION, sinc),
    FORMULA_RULE("special_spherical_bessel_j0", REAL_FUNCTION, {"x"}, .unary = spherical_bessel_j0),
    {0},
};
