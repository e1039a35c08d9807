#include "ops/lib/approximation.h"

#include "ops/lib/maths.h"

enum { POINTS = 64 };

/* Returns how many of the coefficients matter at this precision. */
static int fit(double low, double high, Reference reference, double order, double epsilon,
               double out_coefficients[POINTS]) {
  long double sums[POINTS] = {0};
  for (int point = 0; point < POINTS; point++) {
    long double t = cosl(acosl(-1) * (point + 0.5L) / POINTS);
    long double y = reference(low + (t + 1) * ((long double)high - low) / 2, order);
    long double previous = t;
    long double chebyshev = 1;
    for (int k = 0; k < POINTS; k++) {
      sums[k] += y * chebyshev;
      long double next = 2 * t * chebyshev - previous;
      previous = chebyshev;
      chebyshev = next;
    }
  }
  double largest = 0;
  for (int k = 0; k < POINTS; k++) {
    out_coefficients[k] = (double)(sums[k] * (k == 0 ? 1 : 2) / POINTS);
    largest = fmax(largest, fabs(out_coefficients[k]));
  }
  int count = POINTS;
  while (count > 2 && fabs(out_coefficients[count - 1]) < largest * epsilon / 8) count--;
  return count;
}

Value interpolate(Builder *b, Value x, double low, double high, Reference reference, double order) {
  double coefficients[POINTS];
  int count = fit(low, high, reference, order, dtype_epsilon(dtype_of(b, x)), coefficients);
  Value t = plus(b, times(b, x, 2 / (high - low)), -(high + low) / (high - low));
  Value twice = ir_add(b, t, t);
  /* Clenshaw's recurrence. */
  Value later = ir_like(b, x, 0);
  Value sum = ir_like(b, x, coefficients[count - 1]);
  for (int k = count - 2; k >= 0; k--) {
    Value next = plus(b, ir_sub(b, ir_mul(b, k == 0 ? t : twice, sum), later), coefficients[k]);
    later = sum;
    sum = next;
  }
  return sum;
}

/* The trapezoid rule in u, where s = scale * exp(u - exp(-u)). It converges exponentially. */
Value integrate_to_infinity(Builder *b, Value scale, Integrand integrand, const void *context) {
  enum { FIRST = -4, LAST = 12 };
  DType dtype = dtype_of(b, scale);
  int points_per_unit = dtype == TT_F64 ? 16 : 6;
  Value sum = ir_full(b, dtype, shape_of(b, scale), 0);
  Loop loop = ir_for(b, (LAST - FIRST) * points_per_unit, &sum, 1);
  Value index = ir_convert(b, plus(b, loop.step, FIRST * points_per_unit), dtype);
  Value u = over(b, index, points_per_unit);
  Value squeeze = ir_exp(b, ir_neg(b, u));
  Value distance = ir_exp(b, ir_sub(b, u, squeeze));
  Value weight = ir_mul(b, distance, plus(b, squeeze, 1));
  sum = ir_add(b, sum, ir_mul(b, weight, integrand(b, ir_mul(b, scale, distance), context)));
  ir_end_for(b, &loop);
  return ir_mul(b, over(b, sum, points_per_unit), scale);
}

Value exp_above_tangent(Builder *b, Value x) {
  double coefficients[12] = {0.5};
  for (int k = 1; k < COUNT_OF(coefficients); k++) coefficients[k] = coefficients[k - 1] / (k + 2);
  Value series = ir_mul(b, square_of(b, x), polynomial(b, x, coefficients, COUNT_OF(coefficients)));
  return ir_select(b, is_below(b, ir_abs(b, x), 0.25), series, ir_sub(b, ir_expm1(b, x), x));
}

/* With v = x / (2 + x), log(1 + x) is 2 (v + v^3 / 3 + v^5 / 5 + ...), and x - 2 v is x v. */
Value log_below_tangent(Builder *b, Value x) {
  double coefficients[10];
  for (int k = 0; k < COUNT_OF(coefficients); k++) coefficients[k] = 2.0 / (2 * k + 3);
  Value v = ir_div(b, x, plus(b, x, 2));
  Value square = square_of(b, v);
  Value rest = ir_mul(b, square, polynomial(b, square, coefficients, COUNT_OF(coefficients)));
  return ir_select(b, is_below(b, ir_abs(b, v), 0.2), ir_mul(b, v, ir_sub(b, x, rest)),
                   ir_sub(b, x, ir_log1p(b, x)));
}

Value log_poisson_mass(Builder *b, Value count, Value rate) {
  Value direct = ir_sub(b, ir_sub(b, ir_mul(b, count, ir_log(b, rate)), rate),
                        ir_lgamma(b, plus(b, count, 1)));

  /* Stirling's series, whose coefficients are B(2k) / (2k (2k - 1)) for the Bernoulli numbers B. */
  static const double stirling[] = {1.0 / 12,    -1.0 / 360, 1.0 / 1260,
                                    -1.0 / 1680, 1.0 / 1188, -691.0 / 360360};
  Value inverse = reciprocal_of(b, count);
  Value excess =
      ir_mul(b, inverse, polynomial(b, square_of(b, inverse), stirling, COUNT_OF(stirling)));
  Value ratio = ir_mul(b, rate, inverse);
  Value gap = ir_mul(b, ir_sub(b, rate, count), inverse);
  Value deviance = ir_select(b, is_below(b, ratio, 0.5), ir_sub(b, gap, ir_log(b, ratio)),
                             log_below_tangent(b, gap));
  Value width = times(b, ir_log(b, times(b, count, 2 * M_PI)), 0.5);
  Value expanded = ir_neg(b, ir_add(b, ir_mul(b, count, deviance), ir_add(b, width, excess)));
  /* Six terms are enough from these counts on. */
  double least = dtype_of(b, count) == TT_F64 ? 10 : 2.5;
  return ir_select(b, is_below(b, count, least), direct, expanded);
}
