/* Random ops that search or reject: categories, gamma and Dirichlet, Poisson and binomial. */
#include "ops/lib/approximation.h"
#include "ops/lib/elementwise.h"
#include "ops/lib/ordering.h"
#include "ops/lib/random.h"

static Value open_uniform_like(Op *op, Value x) {
  return random_open_uniform(op->b, random_key(op), dtype_of(op->b, x), shape_of(op->b, x));
}

/* ---- Categories ---- */

/* Each category waits an exponential time at the rate of its weight, and the earliest win. */
static Value draw_distinct(Op *op, Value weights, int64_t count) {
  Builder *b = op->b;
  Value waits = ir_neg(b, ir_log(b, open_uniform_like(op, weights)));
  Value promptness = ir_sub(b, ir_log(b, weights), ir_log(b, waits));
  int last = rank_of(b, weights) - 1;
  if (count > 1) return top_located(b, promptness, last, count, true).positions;
  return ir_unsqueeze(b, reduce_extreme(b, PRIM_MAX, promptness, last).positions, last);
}

static Value draw_with_replacement(Op *op, Value weights, int64_t count) {
  Builder *b = op->b;
  int last = rank_of(b, weights) - 1;
  /* A parallel sum may round upwards at a weight of zero, which must never be drawn. */
  Value sums = keep_where(b, is_above(b, weights, 0), scan(b, PRIM_ADD, weights, last));
  sums = scan(b, PRIM_MAX, sums, last);
  Value total = ir_narrow(b, sums, last, size_of(b, sums, last) - 1, 1);
  Dims shape = dims_replace(shape_of(b, weights), last, count);
  Value shares = random_uniform(b, random_key(op), dtype_of(b, weights), shape);
  return search_sorted(b, sums, ir_mul(b, shares, total), true);
}

static void lower_multinomial(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  int64_t count = int_arg(op, "num_samples", 1);
  bool replaces = bool_arg(op, "replacement", false);
  int last = self->shape.count - 1;
  REQUIRE(op, last == 0 || last == 1, "prob_dist must be 1 or 2 dim");
  REQUIRE(op, dtype_is(self->dtype, KIND_FLOAT),
          "multinomial only supports floating-point dtypes for input, got: %s",
          dtype_name(self->dtype));
  DType out_dtype = dtype_arg(op, TT_I64);
  REQUIRE(op, out_dtype == TT_I64, "multinomial expects Long tensor out, got: %s",
          dtype_name(out_dtype));
  REQUIRE(op, count > 0, "cannot sample n_sample <= 0 samples");
  REQUIRE(op, replaces || count <= self->shape.at[last],
          "cannot sample n_sample > prob_dist.size(-1) samples without replacement");
  REQUIRE(op, self->shape.at[last] <= 1 << 24, "number of categories cannot exceed 2^24");
  REQUIRE(op, self->shape.at[last] > 0,
          "invalid multinomial distribution (sum of probabilities <= 0)");

  Value weights = load_as(op, self, dtype_opmath(self->dtype));
  require_on_device(op, ir_and(b, ir_is_finite(b, weights), is_at_least(b, weights, 0)),
                    TT_RUNTIME_ERROR,
                    "probability tensor contains either `inf`, `nan` or element < 0");
  require_on_device(op, ir_reduce(b, PRIM_OR, is_above(b, weights, 0), DIMS(last)),
                    TT_RUNTIME_ERROR,
                    "invalid multinomial distribution (sum of probabilities <= 0)");
  Value drawn = replaces && count > 1 ? draw_with_replacement(op, weights, count)
                                      : draw_distinct(op, weights, count);
  result(op, ir_convert(b, drawn, TT_I64));
}

/* ---- Rejection ---- */

/* Makes a candidate from two uniform numbers, and says whether it is rejected. A NaN is not. */
typedef Value (*Proposal)(Builder *b, const Value *parameters, Value u, Value v,
                          Value *out_is_rejected);

/* Proposes until every element has a sample. The first parameter has the samples' type. */
static Value sample_by_rejection(Op *op, Proposal propose, const Value *parameters) {
  enum { ATTEMPT, SAMPLE, IS_OPEN, STATE_SIZE };
  enum { MAX_ATTEMPTS = 100 }; /* most candidates pass, so only nonsense gets this far */
  Builder *b = op->b;
  DType dtype = dtype_of(b, parameters[0]);
  Dims shape = shape_of(b, parameters[0]);
  RandomKey first = random_key(op);
  RandomKey second = random_key(op);
  Value initial[] = {ir_int(b, TT_I32, 0), parameters[0], ir_full(b, TT_BOOL, shape, true)};
  Value state[STATE_SIZE];

  Value condition = ir_block(b, initial, STATE_SIZE, state);
  Value goes_on = ir_and(b, is_below(b, state[ATTEMPT], MAX_ATTEMPTS),
                         ir_reduce(b, PRIM_OR, state[IS_OPEN], dims_range(0, shape.count)));
  condition = ir_block_end(b, condition, &goes_on, 1);

  Value body = ir_block(b, initial, STATE_SIZE, state);
  Value u = random_open_uniform(b, random_key_for_step(b, first, state[ATTEMPT]), dtype, shape);
  Value v = random_open_uniform(b, random_key_for_step(b, second, state[ATTEMPT]), dtype, shape);
  Value is_rejected = 0;
  Value candidate = propose(b, parameters, u, v, &is_rejected);
  Value next[] = {plus(b, state[ATTEMPT], 1),
                  ir_select(b, state[IS_OPEN], candidate, state[SAMPLE]),
                  ir_and(b, state[IS_OPEN], is_rejected)};
  body = ir_block_end(b, body, next, STATE_SIZE);

  ir_while(b, initial, STATE_SIZE, condition, body, state);
  return state[SAMPLE];
}

/* ---- Gamma and Dirichlet ---- */

/* Marsaglia and Tsang's method, for a shape of at least one. */
static Value propose_gamma(Builder *b, const Value *shape, Value u, Value v,
                           Value *out_is_rejected) {
  static const double cube_minus_one[] = {0, 3, 3, 1};
  Value d = plus(b, *shape, -1.0 / 3);
  Value normal = normal_quantile(b, u);
  Value offset = ir_mul(b, normal, ir_rsqrt(b, times(b, d, 9)));
  Value excess = polynomial(b, offset, cube_minus_one, COUNT_OF(cube_minus_one));
  Value log_chance =
      ir_sub(b, times(b, square_of(b, normal), 0.5), ir_mul(b, d, log_below_tangent(b, excess)));
  *out_is_rejected = ir_or(b, is_at_most(b, excess, -1), ir_ge(b, ir_log(b, v), log_chance));
  return ir_mul(b, d, plus(b, excess, 1));
}

/* A sample is base * exp(exponent), which for a small shape may be far below any float. */
typedef struct GammaSample {
  Value base, exponent;
} GammaSample;

static GammaSample sample_gamma(Op *op, Value shape) {
  Builder *b = op->b;
  Value is_small = is_below(b, shape, 1);
  Value raised = ir_select(b, is_small, plus(b, shape, 1), shape);
  Value base = sample_by_rejection(op, propose_gamma, &raised);
  Value exponent = ir_div(b, ir_log(b, open_uniform_like(op, shape)), shape);
  return (GammaSample){base, keep_where(b, is_small, exponent)};
}

static void lower_gamma(Op *op) {
  Builder *b = op->b;
  Operands shape = LOAD_OPERANDS(op, KIND_FLOAT, arg(op, "self"));
  GammaSample sample = sample_gamma(op, shape.at[0]);
  Value x =
      at_least(b, ir_mul(b, sample.base, ir_exp(b, sample.exponent)), dtype_tiny(shape.dtype));
  result(op, ir_convert(b, x, shape.dtype));
}

static void lower_dirichlet(Op *op) {
  Builder *b = op->b;
  Operands shape = LOAD_OPERANDS(op, KIND_FLOAT, arg(op, "self"));
  Dims last = shape.shape.count > 0 ? DIMS(shape.shape.count - 1) : NO_DIMS;
  GammaSample sample = sample_gamma(op, shape.at[0]);
  Value exponent =
      ir_sub(b, sample.exponent, ir_reduce_keepdim(b, PRIM_MAX, sample.exponent, last));
  Value x = ir_mul(b, sample.base, ir_exp(b, exponent));
  x = ir_div(b, x, ir_reduce_keepdim(b, PRIM_ADD, x, last));
  x = at_most(b, at_least(b, x, dtype_tiny(shape.dtype)), 1 - dtype_epsilon(shape.dtype) / 2);
  result(op, ir_convert(b, x, shape.dtype));
}

/* ---- Counts: by inversion below a mean of ten, and by rejection from there on ---- */

enum { LARGE_MEAN = 10 };

/* For counts where mass(k + 1) = mass(k) * (rate - k * fall) / (k + 1). */
static Value invert_count(Op *op, Value mass_of_zero, Value rate, Value fall) {
  enum { COUNT, MASS, REST, STATE_SIZE };
  enum { HIGHEST = 48 }; /* more has a chance below 1e-18 */
  Builder *b = op->b;
  DType dtype = dtype_of(b, rate);
  Value state[] = {ir_full(b, dtype, shape_of(b, mass_of_zero), 0), mass_of_zero,
                   open_uniform_like(op, mass_of_zero)};
  Loop loop = ir_for(b, HIGHEST, state, STATE_SIZE);
  Value k = ir_convert(b, loop.step, dtype);
  state[REST] = ir_sub(b, state[REST], state[MASS]);
  state[MASS] =
      ir_div(b, ir_mul(b, state[MASS], ir_sub(b, rate, ir_mul(b, k, fall))), plus(b, k, 1));
  /* The rounded masses may add up to less than one, so a negligible one ends the search. */
  Value goes_on =
      ir_and(b, is_above(b, state[REST], 0), is_above(b, state[MASS], dtype_epsilon(dtype) / 4));
  state[COUNT] = ir_add(b, state[COUNT], ir_convert(b, goes_on, dtype));
  ir_end_for(b, &loop);
  return state[COUNT];
}

/* The hat function of Hoermann's transformed rejection, whose constants are from his two papers of
 * 1993 on Poisson and on binomial variates. */
typedef struct Hat {
  Value tails, width, centre, height;
} Hat;

/* Gives a candidate, and the logarithm of a uniform height under the hat there. */
static Value throw_under(Builder *b, Hat hat, Value u, Value v, Value *out_log_height) {
  Value centred = plus(b, u, -0.5);
  Value margin = ir_sub(b, ir_like(b, u, 0.5), ir_abs(b, centred));
  Value stretch = ir_div(b, hat.tails, margin);
  Value slope = ir_add(b, ir_div(b, stretch, margin), hat.width);
  *out_log_height = ir_log(b, ir_div(b, ir_mul(b, v, hat.height), slope));
  Value offset = ir_mul(b, ir_add(b, times(b, stretch, 2), hat.width), centred);
  /* The whole part is added last, so that a large mean does not round the offset. */
  Value whole = ir_floor(b, hat.centre);
  return ir_add(b, whole, ir_floor(b, ir_add(b, offset, ir_sub(b, hat.centre, whole))));
}

static Value propose_poisson(Builder *b, const Value *rate, Value u, Value v,
                             Value *out_is_rejected) {
  Hat hat = {.width = plus(b, times(b, ir_sqrt(b, *rate), 2.53), 0.931),
             .centre = plus(b, *rate, 0.43)};
  hat.tails = plus(b, times(b, hat.width, 0.02483), -0.059);
  hat.height = plus(b, times(b, reciprocal_of(b, plus(b, hat.width, -3.4)), 1.1328), 1.1239);
  Value log_height = 0;
  Value k = throw_under(b, hat, u, v, &log_height);
  *out_is_rejected =
      ir_or(b, is_below(b, k, 0), ir_gt(b, log_height, log_poisson_mass(b, k, *rate)));
  return k;
}

static void lower_poisson(Op *op) {
  Builder *b = op->b;
  Operands operands = LOAD_OPERANDS(op, KIND_FLOAT, arg(op, "self"));
  Value rate = operands.at[0];
  require_on_device(op, is_at_least(b, rate, 0), TT_RUNTIME_ERROR,
                    "invalid Poisson rate, expected rate to be non-negative");
  Value small = invert_count(op, ir_exp(b, ir_neg(b, rate)), rate, ir_like(b, rate, 0));
  Value large_rate = at_least(b, rate, LARGE_MEAN);
  Value large = sample_by_rejection(op, propose_poisson, &large_rate);
  Value count = ir_select(b, is_below(b, rate, LARGE_MEAN), small, large);
  result(op, ir_convert(b, count, operands.dtype));
}

/* Up to a constant, that of k successes and n - k failures that arrive independently. */
static Value log_binomial_mass(Builder *b, Value k, Value n, Value mean) {
  return ir_add(b, log_poisson_mass(b, k, mean),
                log_poisson_mass(b, ir_sub(b, n, k), ir_sub(b, n, mean)));
}

enum { TRIALS, CHANCE, LOG_PEAK };

static Value propose_binomial(Builder *b, const Value *parameters, Value u, Value v,
                              Value *out_is_rejected) {
  Value n = parameters[TRIALS];
  Value p = parameters[CHANCE];
  Value mean = ir_mul(b, n, p);
  Value deviation = ir_sqrt(b, ir_mul(b, mean, one_minus(b, p)));
  Hat hat = {.width = plus(b, times(b, deviation, 2.53), 1.15), .centre = plus(b, mean, 0.5)};
  hat.tails = plus(b, ir_add(b, times(b, hat.width, 0.0248), times(b, p, 0.01)), -0.0873);
  hat.height = ir_mul(b, plus(b, times(b, reciprocal_of(b, hat.width), 5.1), 2.83), deviation);
  Value log_height = 0;
  Value k = throw_under(b, hat, u, v, &log_height);
  Value log_mass = ir_sub(b, log_binomial_mass(b, k, n, mean), parameters[LOG_PEAK]);
  Value is_outside = ir_or(b, is_below(b, k, 0), ir_gt(b, k, n));
  *out_is_rejected = ir_or(b, is_outside, ir_gt(b, log_height, log_mass));
  return k;
}

/* For a chance of at most one half. */
static Value sample_binomial(Op *op, Value n, Value p) {
  Builder *b = op->b;
  Value odds = ir_div(b, p, one_minus(b, p));
  Value mass_of_zero = ir_exp(b, ir_mul(b, n, ir_log1p(b, ir_neg(b, p))));
  Value small = ir_min(b, invert_count(op, mass_of_zero, ir_mul(b, n, odds), odds), n);

  Value is_small = is_below(b, ir_mul(b, n, p), LARGE_MEAN);
  n = replace_where(b, is_small, 2 * LARGE_MEAN, n);
  p = replace_where(b, is_small, 0.5, p);
  Value mode = ir_floor(b, ir_mul(b, plus(b, n, 1), p));
  Value parameters[] = {n, p, log_binomial_mass(b, mode, n, ir_mul(b, n, p))};
  return ir_select(b, is_small, small, sample_by_rejection(op, propose_binomial, parameters));
}

static void require_floating(Op *op, const Arg *tensor) {
  REQUIRE_AS(op, TT_VALUE_ERROR, dtype_is(tensor->dtype, KIND_FLOAT),
             "binomial only supports floating-point dtypes for %s, got: %s", tensor->name,
             dtype_name(tensor->dtype));
}

static void lower_binomial(Op *op) {
  Builder *b = op->b;
  Arg *count = arg(op, "count");
  Arg *chance = arg(op, "prob");
  require_floating(op, count);
  require_floating(op, chance);
  REQUIRE(op, count->dtype == chance->dtype, "Found dtype %s but expected %s",
          dtype_name(chance->dtype), dtype_name(count->dtype));
  Operands operands = LOAD_OPERANDS(op, KIND_FLOAT, count, chance);
  Value n = at_least(b, operands.at[0], 0);
  Value p = at_most(b, at_least(b, operands.at[1], 0), 1);
  Value rarer = sample_binomial(op, n, ir_min(b, p, one_minus(b, p)));
  Value successes = ir_select(b, is_above(b, p, 0.5), ir_sub(b, n, rarer), rarer);
  result(op, ir_convert(b, successes, operands.dtype));
}

const Rule sampling_rules[] = {
    {"multinomial", lower_multinomial},     {"_standard_gamma", lower_gamma},
    {"_sample_dirichlet", lower_dirichlet}, {"poisson", lower_poisson},
    {"binomial", lower_binomial},           {0},
};
