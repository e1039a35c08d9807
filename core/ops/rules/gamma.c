/* The gamma function's family, and the gradients of samples from its distributions. */
#include "ops/lib/approximation.h"
#include "ops/lib/elementwise.h"

/* ---- Derivatives of log(gamma) ---- */

static Value digamma(Builder *b, Value x) {
  return ir_select(b, is_equal_to(b, x, 0), ir_neg(b, reciprocal_of(b, x)), ir_digamma(b, x));
}

static Value is_whole(Builder *b, Value x) { return ir_eq(b, x, ir_floor(b, x)); }

/* The primitive overflows on its way where the first term is all that counts. */
static Value zeta_of_positive(Builder *b, Value x, Value q) {
  Value is_one_term = ir_or(b, ir_gt(b, x, times(b, plus(b, q, 1), 40)), is_infinite(b, q));
  return ir_select(b, is_one_term, ir_pow(b, q, ir_neg(b, x)), ir_zeta(b, x, q));
}

/* The primitive is inaccurate for a negative q. There the sum splits into its positive terms and
 * its negative ones, each of which is a difference of sums with positive q. */
static Value hurwitz_zeta(Builder *b, Value x, Value q) {
  Value is_reflected = is_at_most(b, q, 0);
  Value first_positive = ir_select(b, is_reflected, ir_sub(b, q, ir_floor(b, q)), q);
  Value positives = zeta_of_positive(b, x, first_positive);
  Value negatives = ir_sub(b, zeta_of_positive(b, x, ir_sub(b, ir_ceil(b, q), q)),
                           zeta_of_positive(b, x, one_minus(b, q)));
  negatives = ir_select(b, is_whole(b, times(b, x, 0.5)), negatives, ir_neg(b, negatives));
  Value reflected =
      replace_where(b, ir_not(b, is_whole(b, x)), NAN, ir_add(b, positives, negatives));
  reflected = replace_where(b, is_whole(b, q), INFINITY, reflected);
  Value sum = ir_select(b, is_reflected, reflected, positives);
  return replace_where(b, is_below(b, x, 1), NAN,
                       replace_where(b, is_equal_to(b, x, 1), INFINITY, sum));
}

static Value trigamma(Builder *b, Value x) {
  Value is_reflected = is_below(b, x, 0.5);
  Value sum = zeta_of_positive(b, ir_like(b, x, 2), ir_select(b, is_reflected, one_minus(b, x), x));
  Value both = ir_div(b, ir_like(b, x, M_PI * M_PI), square_of(b, ir_sin(b, times(b, x, M_PI))));
  return ir_select(b, is_reflected, ir_sub(b, both, sum), sum);
}

static void lower_polygamma(Op *op) {
  Builder *b = op->b;
  int64_t n = int_arg(op, "n", 0);
  REQUIRE(op, n >= 0, "polygamma(n, x) does not support negative n.");
  Operands operands = LOAD_OPERANDS(op, REAL_FUNCTION, arg(op, "self"));
  Value x = operands.at[0];
  if (n < 2) {
    result_of_operands(op, &operands, n == 0 ? digamma(b, x) : trigamma(b, x));
    return;
  }
  double factor = (n % 2 ? 1 : -1) * tgamma((double)n + 1);
  Value sum = hurwitz_zeta(b, ir_like(b, x, (double)n + 1), x);
  result_of_operands(op, &operands, times(b, sum, factor));
}

static void lower_mvlgamma(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  int64_t p = int_arg(op, "p", 1);
  REQUIRE(op, self->dtype != TT_BOOL, "The input tensor may not be a boolean tensor.");
  REQUIRE(op, p >= 1, "p has to be greater than or equal to 1");
  Operands x = LOAD_OPERANDS(op, REAL_FUNCTION, self);
  Value halves = times(b, ir_iota(b, x.compute, dims_insert(x.shape, 0, p), 0), 0.5);
  Value sum = ir_reduce(b, PRIM_ADD, ir_lgamma(b, ir_sub(b, x.at[0], halves)), DIMS(0));
  result_of_operands(op, &x, plus(b, sum, (double)p * (double)(p - 1) * log(M_PI) / 4));
}

/* ---- Tails of the gamma distribution ----
 *
 * A tail is integrated outwards from x, over t = x exp(direction * s). The smaller tail is chosen,
 * so the density only falls on the way. Below x the shape is raised by one, which keeps the fall
 * quick however small the shape is; P(a, x) = P(a + 1, x) + x^a exp(-x) / a! then undoes that. */

typedef struct GammaTail {
  Value x, shape;
  Value is_upper, direction, scale;
  Value score; /* the derivative of the log density at x by the shape */
} GammaTail;

static Value direction_of(Builder *b, Value is_upper, Value like) {
  return replace_where(b, is_upper, 1, ir_like(b, like, -1));
}

static GammaTail gamma_tail(Builder *b, Value a, Value x) {
  GammaTail tail = {.x = x, .is_upper = ir_gt(b, x, at_least(b, a, 1))};
  tail.shape = ir_select(b, tail.is_upper, a, plus(b, a, 1));
  tail.direction = direction_of(b, tail.is_upper, x);
  tail.scale = reciprocal_of(b, ir_add(b, ir_abs(b, ir_sub(b, tail.shape, x)), ir_sqrt(b, x)));
  return tail;
}

/* The density of log(t), relative to that at x. */
static Value gamma_density(Builder *b, Value s, const void *context) {
  const GammaTail *tail = context;
  Value shift = ir_mul(b, tail->direction, s);
  Value linear = ir_mul(b, ir_sub(b, tail->shape, tail->x), shift);
  return ir_exp(b, ir_sub(b, linear, ir_mul(b, tail->x, exp_above_tangent(b, shift))));
}

static Value incomplete_gamma(Builder *b, Value a, Value x, bool wants_upper) {
  GammaTail tail = gamma_tail(b, a, x);
  Value integral = integrate_to_infinity(b, tail.scale, gamma_density, &tail);
  Value factor =
      ir_select(b, tail.is_upper, ir_mul(b, a, integral), plus(b, ir_mul(b, x, integral), 1));
  Value mass = ir_mul(b, ir_exp(b, log_poisson_mass(b, a, x)), factor);
  Value is_wanted = wants_upper ? tail.is_upper : ir_not(b, tail.is_upper);
  Value share = ir_select(b, is_wanted, mass, one_minus(b, mass));

  Value is_all_below = ir_or(b, is_equal_to(b, a, 0), is_infinite(b, x));
  Value is_all_above = ir_or(b, is_equal_to(b, x, 0), is_infinite(b, a));
  share = replace_where(b, is_all_below, !wants_upper, share);
  share = replace_where(b, is_all_above, wants_upper, share);
  Value is_defined = ir_and(b, is_at_least(b, a, 0), is_at_least(b, x, 0));
  is_defined = ir_and(b, is_defined, ir_not(b, ir_and(b, is_all_below, is_all_above)));
  return replace_where(b, ir_not(b, is_defined), NAN, share);
}

static Value share_below(Builder *b, Value a, Value x) { return incomplete_gamma(b, a, x, false); }
static Value share_above(Builder *b, Value a, Value x) { return incomplete_gamma(b, a, x, true); }

/* ---- Gradients of samples ----
 *
 * A sample moves with a parameter so as to keep its quantile. That rate is the integral of the
 * score over the upper tail, or minus that over the lower one, relative to the density at x. */

/* log(x) - digamma(a), where both may be large and nearly equal. */
static Value log_minus_digamma(Builder *b, Value x, Value a) {
  static const double asymptotic[] = {0, 1.0 / 2, 1.0 / 12, 0, -1.0 / 120, 0, 1.0 / 252};
  Value series = polynomial(b, reciprocal_of(b, a), asymptotic, COUNT_OF(asymptotic));
  return ir_select(b, is_above(b, a, 30), ir_add(b, ir_log(b, ir_div(b, x, a)), series),
                   ir_sub(b, ir_log(b, x), ir_digamma(b, a)));
}

static Value gamma_score(Builder *b, Value s, const void *context) {
  const GammaTail *tail = context;
  return ir_mul(b, ir_add(b, ir_mul(b, tail->direction, tail->score), s),
                gamma_density(b, s, tail));
}

static Value gamma_sample_gradient(Builder *b, Value a, Value x) {
  GammaTail tail = gamma_tail(b, a, x);
  tail.score = log_minus_digamma(b, x, tail.shape);
  Value rate = ir_mul(b, x, integrate_to_infinity(b, tail.scale, gamma_score, &tail));
  Value lowered = ir_mul(b, ir_div(b, x, a), ir_sub(b, rate, tail.score));
  return replace_where(b, is_equal_to(b, x, 0), 0, ir_select(b, tail.is_upper, rate, lowered));
}

/* Here s moves the log odds of t away from those of x. */
typedef struct BetaTail {
  Value x, alpha, total;
  Value direction, score;
} BetaTail;

static Value beta_score(Builder *b, Value s, const void *context) {
  const BetaTail *tail = context;
  Value shift = ir_mul(b, tail->direction, s);
  Value rest = one_minus(b, tail->x);
  /* log((1 - x) / (1 - t)), in forms that neither cancel nor overflow. */
  Value near = ir_log1p(b, ir_mul(b, tail->x, ir_expm1(b, shift)));
  Value far = log_sum_of_exps(b, ir_log(b, rest), ir_add(b, ir_log(b, tail->x), shift));
  Value growth = ir_select(b, is_below(b, s, 1), near, far);
  Value density =
      ir_exp(b, ir_sub(b, ir_mul(b, tail->alpha, shift), ir_mul(b, tail->total, growth)));
  Value score = ir_add(b, tail->score, ir_sub(b, shift, growth));
  return ir_mul(b, ir_mul(b, tail->direction, score), density);
}

/* The beta distribution's rate by alpha, over 1 - x. */
static Value dirichlet_sample_gradient(Op *op, const Value *operands) {
  Builder *b = op->b;
  BetaTail tail = {operands[0], operands[1], operands[2]};
  Value scaled = ir_mul(b, tail.x, tail.total);
  Value is_upper =
      ir_and(b, ir_gt(b, scaled, tail.alpha), is_above(b, ir_max(b, scaled, tail.x), 0.1));
  tail.direction = direction_of(b, is_upper, tail.x);
  tail.score = ir_sub(b, log_minus_digamma(b, scaled, tail.alpha),
                      log_minus_digamma(b, tail.total, tail.total));
  Value spread = ir_sqrt(b, ir_mul(b, scaled, one_minus(b, tail.x)));
  Value scale = reciprocal_of(b, ir_add(b, ir_abs(b, ir_sub(b, scaled, tail.alpha)), spread));
  Value rate = ir_mul(b, tail.x, integrate_to_infinity(b, scale, beta_score, &tail));
  return replace_where(b, is_equal_to(b, tail.x, 0), 0, rate);
}

const Rule gamma_rules[] = {
    UNARY_RULE("lgamma", REAL_FUNCTION, ir_lgamma),
    UNARY_RULE("digamma", REAL_FUNCTION, digamma),
    {"polygamma", lower_polygamma},
    {"mvlgamma", lower_mvlgamma},
    BINARY_RULE("special_zeta", REAL_FUNCTION, hurwitz_zeta),
    BINARY_RULE("igamma", KIND_FLOAT, share_below),
    BINARY_RULE("igammac", KIND_FLOAT, share_above),
    FORMULA_RULE("_standard_gamma_grad", KIND_FLOAT, {"self", "output"},
                 .binary = gamma_sample_gradient),
    GENERAL_RULE("_dirichlet_grad", KIND_FLOAT, dirichlet_sample_gradient, "x", "alpha", "total"),
    {0},
};
