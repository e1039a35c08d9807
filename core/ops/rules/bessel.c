/* Bessel functions of order zero and one, and Airy's.
 *
 * Each is a smooth part, interpolated when the op is lowered, combined with the logarithm, pole,
 * exponential or wave that no polynomial could follow. Near zero the smooth parts are functions of
 * x^2, and far out of 1 / x. */
#include "ops/lib/approximation.h"
#include "ops/lib/elementwise.h"

/* Where the near forms end. */
static const double wave_start = 8;
static const double growth_start = 8;
static const double decay_start = 2;

/* ---- The smooth parts, on the host ---- */

static long double pi(void) { return acosl(-1); }

/* J(x) / x^order for square = -x^2, or I(x) / x^order for square = x^2, by the power series. */
static long double power_series(long double square, long double order) {
  long double term = 1 / (powl(2, order) * tgammal(order + 1));
  long double sum = 0;
  for (int k = 1; k < 80; k++) {
    sum += term;
    term *= square / (4 * k * (k + order));
  }
  return sum;
}

typedef enum HankelPart { HANKEL_DECAY, HANKEL_COSINE, HANKEL_SINE } HankelPart;

/* Hankel's integral: the mean of (1 + z t / 2x)^(order - 1/2) under the gamma distribution of shape
 * order + 1/2. With z = 1 it is K's factor, and with z = i its parts are the factors P and Q of J's
 * and Y's waves. The trapezoid rule runs over u, where t = exp(u - exp(-u)). */
static long double hankel_integral(long double x, long double order, HankelPart part) {
  enum { POINTS_PER_UNIT = 8, FIRST = -5, LAST = 4 };
  long double power = order - 0.5L;
  long double sum = 0;
  for (int i = FIRST * POINTS_PER_UNIT; i <= LAST * POINTS_PER_UNIT; i++) {
    long double u = (long double)i / POINTS_PER_UNIT;
    long double squeeze = expl(-u);
    long double t = expl(u - squeeze);
    long double y = t / (2 * x);
    long double log_size = part == HANKEL_DECAY ? log1pl(y) : log1pl(y * y) / 2;
    long double term = (1 + squeeze) * expl((power + 1) * (u - squeeze) - t + power * log_size);
    if (part != HANKEL_DECAY) term *= (part == HANKEL_COSINE ? cosl : sinl)(power * atanl(y));
    sum += term;
  }
  return sum / (POINTS_PER_UNIT * tgammal(power + 1));
}

static long double far_cosine(long double inverse_square, long double order) {
  return hankel_integral(1 / sqrtl(inverse_square), order, HANKEL_COSINE);
}

/* x Q(x) */
static long double far_sine(long double inverse_square, long double order) {
  long double x = 1 / sqrtl(inverse_square);
  return x * hankel_integral(x, order, HANKEL_SINE);
}

/* sqrt(x) exp(x) K(x) */
static long double far_k(long double inverse, long double order) {
  return sqrtl(pi() / 2) * hankel_integral(1 / inverse, order, HANKEL_DECAY);
}

/* exp(-x) I(x) / x^order */
static long double near_i(long double x, long double order) {
  return expl(-x) * power_series(x * x, order);
}

/* sqrt(x) exp(-x) I(x); beyond 30, by the asymptotic series. */
static long double far_i(long double inverse, long double order) {
  long double x = 1 / inverse;
  if (x < 30) return powl(x, order + 0.5L) * near_i(x, order);
  long double term = 1;
  long double sum = 0;
  for (int k = 1; k < 40; k++) {
    sum += term;
    term *= ((2 * k - 1) * (2 * k - 1) - 4 * order * order) / (8 * k * x);
  }
  return sum / sqrtl(2 * pi());
}

/* What Y and K share with the logarithm and the pole taken out: the power series with each term
 * weighted by the mean of digamma(k + 1) and digamma(k + 1 + order), plus log 2. */
static long double weighted_series(long double square, long double order) {
  const long double euler = 0.577215664901532860607L;
  long double term = 1 / powl(2, order);
  long double weight = logl(2) - euler + order / 2;
  long double sum = 0;
  for (int k = 1; k < 80; k++) {
    sum += weight * term;
    term *= square / (4 * k * (k + order));
    weight += (1.0L / k + 1 / (k + order)) / 2;
  }
  return sum;
}

/* Maclaurin's series, from Ai'' = x Ai. */
static long double near_airy(long double x, long double order) {
  (void)order;
  long double even = 1 / (cbrtl(9) * tgammal(2.0L / 3));
  long double odd = -x / (cbrtl(3) * tgammal(1.0L / 3));
  long double sum = 0;
  for (int k = 3; k < 120; k += 3) {
    sum += even + odd;
    even *= x * x * x / (k * (k - 1));
    odd *= x * x * x / (k * (k + 1));
  }
  return sum;
}

/* ---- On the device ---- */

static Value times_power(Builder *b, Value y, Value x, int order) {
  return order == 0 ? y : ir_mul(b, y, x);
}

/* One of the two series, times x^order. A negative limit on the square means J or Y. */
static Value near_series(Builder *b, Value x, int order, Reference series, double limit) {
  Value square = limit < 0 ? ir_neg(b, square_of(b, x)) : square_of(b, x);
  Value sum = interpolate(b, square, fmin(limit, 0), fmax(limit, 0), series, order);
  return times_power(b, sum, x, order);
}

/* log(x) times the power series, less the weighted one. */
static Value near_logarithmic(Builder *b, Value x, int order, double limit) {
  Value plain = near_series(b, x, order, power_series, limit);
  return ir_sub(b, ir_mul(b, ir_log(b, x), plain),
                near_series(b, x, order, weighted_series, limit));
}

/* (P cos(x - lag) - Q sin(x - lag)) / sqrt(x) */
static Value wave(Builder *b, Value x, double order, double lag) {
  Value inverse = reciprocal_of(b, x);
  Value square = square_of(b, inverse);
  double limit = 1 / (wave_start * wave_start);
  Value p = interpolate(b, square, 0, limit, far_cosine, order);
  Value q = ir_mul(b, inverse, interpolate(b, square, 0, limit, far_sine, order));
  Value phase = plus(b, x, -lag);
  Value height = ir_sub(b, ir_mul(b, p, ir_cos(b, phase)), ir_mul(b, q, ir_sin(b, phase)));
  return ir_mul(b, height, ir_rsqrt(b, x));
}

static Value odd_if(Builder *b, int order, Value x, Value of_magnitude) {
  if (order == 0) return of_magnitude;
  return ir_select(b, is_below(b, x, 0), ir_neg(b, of_magnitude), of_magnitude);
}

static Value bessel_j(Builder *b, Value x, int order) {
  Value size = ir_abs(b, x);
  Value near = near_series(b, size, order, power_series, -wave_start * wave_start);
  Value far = times(b, wave(b, size, order, (2 * order + 1) * M_PI_4), sqrt(M_2_PI));
  return odd_if(b, order, x, ir_select(b, is_below(b, size, wave_start), near, far));
}

static Value bessel_y(Builder *b, Value x, int order) {
  Value near = near_logarithmic(b, x, order, -wave_start * wave_start);
  if (order == 1) near = ir_sub(b, near, reciprocal_of(b, x));
  Value far = times(b, wave(b, x, order, (2 * order + 3) * M_PI_4), sqrt(M_2_PI));
  Value y = ir_select(b, is_below(b, x, wave_start), times(b, near, M_2_PI), far);
  return replace_where(b, is_equal_to(b, x, 0), -INFINITY, y);
}

static Value scaled_bessel_i(Builder *b, Value x, int order) {
  Value size = ir_abs(b, x);
  /* Two near pieces, since over one the function would fall too far to keep its precision. */
  double middle = growth_start / 4;
  Value near =
      ir_select(b, is_below(b, size, middle), interpolate(b, size, 0, middle, near_i, order),
                interpolate(b, size, middle, growth_start, near_i, order));
  Value far = interpolate(b, reciprocal_of(b, size), 0, 1 / growth_start, far_i, order);
  return odd_if(b, order, x,
                ir_select(b, is_below(b, size, growth_start), times_power(b, near, size, order),
                          ir_mul(b, far, ir_rsqrt(b, size))));
}

static Value bessel_i(Builder *b, Value x, int order) {
  return ir_mul(b, scaled_bessel_i(b, x, order), ir_exp(b, ir_abs(b, x)));
}

static Value near_bessel_k(Builder *b, Value x, int order) {
  Value part = near_logarithmic(b, x, order, decay_start * decay_start);
  Value k = order == 0 ? ir_neg(b, part) : ir_add(b, part, reciprocal_of(b, x));
  return replace_where(b, is_equal_to(b, x, 0), INFINITY, k);
}

static Value far_scaled_bessel_k(Builder *b, Value x, double order) {
  Value factor = interpolate(b, reciprocal_of(b, x), 0, 1 / decay_start, far_k, order);
  return ir_mul(b, factor, ir_rsqrt(b, x));
}

static Value bessel_k(Builder *b, Value x, int order) {
  Value far = ir_mul(b, far_scaled_bessel_k(b, x, order), ir_exp(b, ir_neg(b, x)));
  return ir_select(b, is_below(b, x, decay_start), near_bessel_k(b, x, order), far);
}

static Value scaled_bessel_k(Builder *b, Value x, int order) {
  Value near = ir_mul(b, near_bessel_k(b, x, order), ir_exp(b, x));
  return ir_select(b, is_below(b, x, decay_start), near, far_scaled_bessel_k(b, x, order));
}

/* Far from zero, Ai is made of Bessel functions of order 1/3 of zeta = 2/3 |x|^(3/2). */
static Value airy(Builder *b, Value x) {
  double low = -pow(1.5 * wave_start, 2.0 / 3);
  double high = pow(1.5 * decay_start, 2.0 / 3);
  Value size = ir_abs(b, x);
  Value root = ir_sqrt(b, size);
  Value zeta = times(b, ir_mul(b, size, root), 2.0 / 3);
  Value waving = times(b, wave(b, zeta, 1.0 / 3, M_PI_4), sqrt(M_2_PI / 3));
  Value k = ir_mul(b, far_scaled_bessel_k(b, zeta, 1.0 / 3), ir_exp(b, ir_neg(b, zeta)));
  Value decaying = times(b, k, M_1_PI / sqrt(3));
  Value far = ir_mul(b, root, ir_select(b, is_below(b, x, 0), waving, decaying));
  Value is_near = ir_and(b, is_above(b, x, low), is_below(b, x, high));
  return ir_select(b, is_near, interpolate(b, x, low, high, near_airy, 0), far);
}

typedef struct Bessel {
  Value (*evaluate)(Builder *b, Value x, int order);
} Bessel;

/* The rule's variant is the order. */
static void lower_bessel(Op *op) {
  const Bessel *bessel = op->rule->data;
  Operands x = LOAD_OPERANDS(op, REAL_FUNCTION, arg(op, has_parameter(op, "x") ? "x" : "self"));
  result_of_operands(op, &x, bessel->evaluate(op->b, x.at[0], op->rule->variant));
}

const Rule bessel_rules[] = {
    {"special_bessel_j0", lower_bessel, 0, &(const Bessel){bessel_j}},
    {"special_bessel_j1", lower_bessel, 1, &(const Bessel){bessel_j}},
    {"special_bessel_y0", lower_bessel, 0, &(const Bessel){bessel_y}},
    {"special_bessel_y1", lower_bessel, 1, &(const Bessel){bessel_y}},
    {"i0", lower_bessel, 0, &(const Bessel){bessel_i}},
    {"special_i1", lower_bessel, 1, &(const Bessel){bessel_i}},
    {"special_modified_bessel_i0", lower_bessel, 0, &(const Bessel){bessel_i}},
    {"special_modified_bessel_i1", lower_bessel, 1, &(const Bessel){bessel_i}},
    {"special_i0e", lower_bessel, 0, &(const Bessel){scaled_bessel_i}},
    {"special_i1e", lower_bessel, 1, &(const Bessel){scaled_bessel_i}},
    {"special_modified_bessel_k0", lower_bessel, 0, &(const Bessel){bessel_k}},
    {"special_modified_bessel_k1", lower_bessel, 1, &(const Bessel){bessel_k}},
    {"special_scaled_modified_bessel_k0", lower_bessel, 0, &(const Bessel){scaled_bessel_k}},
    {"special_scaled_modified_bessel_k1", lower_bessel, 1, &(const Bessel){scaled_bessel_k}},
    FORMULA_RULE("special_airy_ai", REAL_FUNCTION, {"x"}, .unary = airy),
    {0},
};
