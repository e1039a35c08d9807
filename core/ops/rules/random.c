/* Random ops that turn one draw into one number. Their parameters are run-time values. */
#include "ops/lib/random.h"

#include <float.h>

#include "ops/lib/elementwise.h"

/* ---- Continuous distributions ---- */

/* The real dtype that a tensor's numbers are drawn in. */
static DType draw_dtype(DType dtype) { return dtype_real(dtype) == TT_F64 ? TT_F64 : TT_F32; }

static Value open_uniform_for(Op *op, const Arg *self) {
  return random_open_uniform(op->b, random_key(op), draw_dtype(self->dtype), self->shape);
}

static void result_filling(Op *op, const Arg *self, Value value) {
  result_like(op, ir_convert(op->b, value, self->dtype), self);
}

static bool is_positive(Op *op, Arg *scalar) {
  return scalar_within(op, scalar, DBL_TRUE_MIN, INFINITY);
}

static void check_uniform_bounds(Op *op, Arg *from, Arg *to, DType dtype) {
  double highest = dtype_highest_real(dtype);
  /* Where a round number separates the two, other values on the same sides reuse the lowering. */
  for (int between = -1; between <= 1; between++) {
    if (scalar_within(op, from, fmin(-highest / 2, between), between) &&
        scalar_within(op, to, between, highest / 2)) {
      return;
    }
  }
  double low = fixed_real(op, from);
  double high = fixed_real(op, to);
  REQUIRE(op, fabs(low) <= highest, "from is out of bounds for %s", dtype_name(dtype));
  REQUIRE(op, fabs(high) <= highest, "to is out of bounds for %s", dtype_name(dtype));
  REQUIRE(op, low <= high,
          "uniform_ expects to return a [from, to) range, but found from=%g > to=%g", low, high);
  REQUIRE(op, high - low <= highest,
          "uniform_ expects to-from <= std::numeric_limits<%s>::max(), but found to=%g and from=%g "
          "which result in to-from to exceed the limit",
          dtype_name(dtype), high, low);
}

static Value uniform_between(Op *op, Arg *from, Arg *to, DType dtype, Dims shape) {
  Builder *b = op->b;
  Value unit = random_uniform(b, random_key(op), draw_dtype(dtype), shape);
  Value low = load_as(op, from, draw_dtype(dtype));
  Value high = load_as(op, to, draw_dtype(dtype));
  Value x = ir_convert(b, ir_add(b, low, ir_mul(b, unit, ir_sub(b, high, low))), dtype);
  /* Rounding may reach the excluded end. */
  return ir_select(b, ir_eq(b, x, ir_convert(b, high, dtype)), ir_convert(b, low, dtype), x);
}

static void lower_uniform(Op *op) {
  Arg *self = arg(op, "self");
  Arg *from = arg(op, "from");
  Arg *to = arg(op, "to");
  REQUIRE_KIND(op, self->dtype, KIND_INEXACT);
  DType dtype = dtype_real(self->dtype);
  check_uniform_bounds(op, from, to, dtype);
  Value x = uniform_between(op, from, to, dtype, self->shape);
  if (dtype != self->dtype) {
    x = ir_complex(op->b, x, uniform_between(op, from, to, dtype, self->shape));
  }
  result_filling(op, self, x);
}

static void check_deviation(Op *op, Arg *deviation) {
  if (deviation->kind == TT_ARG_SCALAR) {
    REQUIRE(op, scalar_within(op, deviation, 0, INFINITY),
            "normal expects std >= 0.0, but found std %g", fixed_real(op, deviation));
    return;
  }
  REQUIRE(op, !dtype_is(deviation->dtype, KIND_COMPLEX),
          "normal expects standard deviation to be non-complex");
  require_on_device(op, is_at_least(op->b, load(op, deviation), 0), TT_RUNTIME_ERROR,
                    "normal expects all elements of std >= 0.0");
}

static Value normal_with(Op *op, Arg *mean, Arg *deviation, DType dtype, Dims shape) {
  Builder *b = op->b;
  DType real = draw_dtype(dtype);
  Value scale = load_as(op, deviation, real);
  Value x = ir_mul(b, random_normal(b, random_key(op), real, shape), scale);
  if (!dtype_is(dtype, KIND_COMPLEX)) return ir_add(b, x, load_as(op, mean, real));

  Value y = ir_mul(b, random_normal(b, random_key(op), real, shape), scale);
  Value z = ir_complex(b, times(b, x, M_SQRT1_2), times(b, y, M_SQRT1_2));
  if (!is_python_number(mean)) return ir_add(b, z, load_as(op, mean, dtype));
  Value shift = load_as(op, mean, real); /* PyTorch adds a number to both parts */
  return ir_add(b, z, ir_complex(b, shift, shift));
}

static void check_sizes(Op *op, Dims shape) {
  for (int axis = 0; axis < shape.count; axis++) {
    REQUIRE(op, shape.at[axis] >= 0,
            "Trying to create tensor with negative dimension %" PRId64 ": %s", shape.at[axis],
            dims_text(shape).text);
  }
}

static void lower_normal(Op *op) {
  Arg *self = arg(op, "self");
  Arg *mean = arg(op, "mean");
  Arg *deviation = arg(op, "std");
  check_deviation(op, deviation);
  if (is_given(self)) {
    REQUIRE_KIND(op, self->dtype, KIND_INEXACT);
    result_filling(op, self, normal_with(op, mean, deviation, self->dtype, self->shape));
    return;
  }
  bool has_size = has_parameter(op, "size");
  Dims shape = has_size ? ints_arg(op, "size") : BROADCAST_SHAPE(op, mean, deviation);
  const Arg *model = is_python_number(mean) ? deviation : mean;
  DType dtype = dtype_arg(op, has_size ? op->default_dtype : model->dtype);
  check_sizes(op, shape);
  REQUIRE_KIND(op, dtype, KIND_INEXACT);
  result(op, ir_convert(op->b, normal_with(op, mean, deviation, dtype, shape), dtype));
}

static void lower_log_normal(Op *op) {
  Arg *self = arg(op, "self");
  Arg *deviation = arg(op, "std");
  REQUIRE(op, is_positive(op, deviation), "log_normal_ expects std > 0.0, but found std=%g",
          fixed_real(op, deviation));
  REQUIRE_KIND(op, self->dtype, KIND_FLOAT);
  Value logarithm = normal_with(op, arg(op, "mean"), deviation, self->dtype, self->shape);
  result_filling(op, self, ir_exp(op->b, logarithm));
}

static void lower_exponential(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Arg *rate = arg(op, "lambd");
  REQUIRE(op, is_positive(op, rate), "exponential_ expects lambda > 0.0, but found lambda=%g",
          fixed_real(op, rate));
  REQUIRE(op, dtype_is(self->dtype, KIND_FLOAT),
          "Exponential distribution is a continuous probability distribution. dtype must be a "
          "floating point but you specified %s",
          dtype_name(self->dtype));
  Value x = ir_neg(b, ir_log(b, open_uniform_for(op, self)));
  result_filling(op, self, ir_div(b, x, load_as(op, rate, dtype_of(b, x))));
}

static void lower_cauchy(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Arg *sigma = arg(op, "sigma");
  REQUIRE(op, is_positive(op, sigma), "cauchy_ expects sigma > 0.0, but found sigma=%g",
          fixed_real(op, sigma));
  REQUIRE(op, dtype_is(self->dtype, KIND_FLOAT),
          "Cauchy distribution is a continuous probability distribution. dtype must be a floating "
          "point but you specified %s",
          dtype_name(self->dtype));
  Value x = ir_tan(b, times(b, plus(b, open_uniform_for(op, self), -0.5), M_PI));
  x = ir_mul(b, x, scalar_like(op, "sigma", x));
  result_filling(op, self, ir_add(b, x, scalar_like(op, "median", x)));
}

/* ---- Discrete distributions ---- */

static double log_of_complement(double probability) { return log1p(-probability); }

static void lower_geometric(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Arg *p = arg(op, "p");
  REQUIRE(op, scalar_within(op, p, DBL_TRUE_MIN, nextafter(1, 0)),
          "geometric_ expects p to be in (0, 1), but got p=%g", fixed_real(op, p));
  REQUIRE_KIND(op, self->dtype, KIND_REAL);
  Value x = ir_log(b, open_uniform_for(op, self));
  Value trials = ir_div(b, x, load_mapped(op, p, log_of_complement, dtype_of(b, x)));
  result_filling(op, self, ir_ceil(b, trials));
}

static void draw_bernoulli(Op *op, const Arg *self, Arg *p, Value *out_outcomes) {
  Builder *b = op->b;
  if (p->kind == TT_ARG_SCALAR) {
    REQUIRE(op, scalar_within(op, p, 0, 1), "bernoulli_ expects p to be in [0, 1], but got p=%g",
            fixed_real(op, p));
    *out_outcomes = random_true_with(op, p, self->shape);
    return;
  }
  REQUIRE_KIND(op, p->dtype, KIND_FLOAT);
  Dims shape;
  REQUIRE(op, dims_broadcast(self->shape, p->shape, &shape) && dims_equal(shape, self->shape),
          "bernoulli_: p of shape %s cannot be expanded to the tensor's shape %s",
          dims_text(p->shape).text, dims_text(self->shape).text);
  Value chance = load_as(op, p, draw_dtype(p->dtype));
  require_on_device(op, ir_and(b, is_at_least(b, chance, 0), is_at_most(b, chance, 1)),
                    TT_RUNTIME_ERROR, "Expected p_in >= 0 && p_in <= 1 to be true, but got false.");
  *out_outcomes = ir_lt(b, random_uniform(b, random_key(op), dtype_of(b, chance), shape), chance);
}

static void lower_bernoulli(Op *op) {
  Arg *self = arg(op, "self");
  Arg *p = has_parameter(op, "p") ? arg(op, "p") : self;
  DType dtype = dtype_arg(op, self->dtype);
  REQUIRE_KIND(op, dtype, KIND_ORDERED);
  Value outcomes = 0;
  draw_bernoulli(op, self, p, &outcomes);
  result(op, ir_convert(op->b, outcomes, dtype));
}

/* Both ends are included. */
typedef struct Range {
  int64_t low, high;
} Range;

static int significant_bits_of(DType dtype) { return 1 - ilogb(dtype_epsilon(dtype)); }

/* The nearest integer at or below this one that the float type holds. */
static int64_t representable_below(int64_t number, DType dtype) {
  int dropped = number == 0 ? 0 : ilogb((double)number) + 1 - significant_bits_of(dtype);
  return dropped > 0 ? number & -((int64_t)1 << dropped) : number;
}

static void check_in_dtype(Op *op, const char *what, int64_t number, DType dtype) {
  bool fits = dtype_is(dtype, KIND_FLOAT)
                  ? fabs((double)number) <= dtype_highest_real(dtype)
                  : number >= dtype_lowest_int(dtype) && number <= dtype_highest_int(dtype);
  REQUIRE(op, fits, "%s is out of bounds for %s", what, dtype_name(dtype));
}

static void find_range(Op *op, DType dtype, Range *out_range) {
  bool is_float = dtype_is(dtype, KIND_FLOAT);
  Range range = {int_arg(op, "from", 0),
                 is_float ? (int64_t)1 << significant_bits_of(dtype) : dtype_highest_int(dtype)};
  if (is_given(arg(op, "to"))) {
    int64_t to = int_arg(op, "to", 0);
    REQUIRE(op, range.low < to,
            "random_ expects 'from' to be less than 'to', but got from=%" PRId64 " >= to=%" PRId64,
            range.low, to);
    range.high = to - 1;
  } else if (range.low == INT64_MIN) {
    range.high = INT64_MAX;
  }
  check_in_dtype(op, "from", range.low, dtype);
  check_in_dtype(op, "to - 1", range.high, dtype);
  if (is_float) {
    /* So that rounding cannot leave the range. */
    if (range.low != INT64_MIN) range.low = -representable_below(-range.low, dtype);
    range.high = representable_below(range.high, dtype);
  }
  REQUIRE(op, range.low <= range.high,
          "random_ expects 'from' casted to dtype to be less than 'to' casted to dtype, but got "
          "from=%" PRId64 " >= to=%" PRId64,
          range.low, range.high);
  *out_range = range;
}

/* From 64 bits each, so that no value is favoured noticeably. A count of zero stands for 2^64. */
static Value random_below(Op *op, uint64_t count, Dims shape) {
  Builder *b = op->b;
  RandomBits bits = random_bits(b, random_key(op), shape);
  Value high = ir_convert(b, bits.second, TT_U64);
  Value low = ir_convert(b, bits.first, TT_U64);
  Value half = ir_int(b, TT_U64, 32);
  Value size = ir_int(b, TT_U64, (int64_t)count);
  if (count != 0 && count <= UINT32_MAX) {
    /* The top of a 96-bit product, which spares a division. */
    return ir_shr(b, ir_add(b, ir_mul(b, high, size), ir_shr(b, ir_mul(b, low, size), half)), half);
  }
  Value whole = ir_or(b, ir_shl(b, high, half), low);
  return count == 0 ? whole : ir_rem(b, whole, size);
}

static void lower_random(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  REQUIRE_KIND(op, self->dtype, KIND_ORDERED);
  Range range = {0, 0};
  find_range(op, self->dtype, &range);
  Value x = random_below(op, (uint64_t)range.high - (uint64_t)range.low + 1, self->shape);
  result_filling(op, self, ir_add(b, ir_convert(b, x, TT_I64), ir_int(b, TT_I64, range.low)));
}

/* Sorts by 64 random bits, so that ties are too rare to show. */
static void lower_randperm(Op *op) {
  Builder *b = op->b;
  int64_t n = int_arg(op, "n", 0);
  DType dtype = dtype_arg(op, TT_I64);
  REQUIRE(op, n >= 0, "n must be non-negative, got %" PRId64, n);
  REQUIRE_KIND(op, dtype, KIND_REAL);
  int64_t highest = dtype_is(dtype, KIND_FLOAT) ? (int64_t)1 << significant_bits_of(dtype)
                                                : dtype_highest_int(dtype);
  REQUIRE(op, n - 1 <= highest || dtype == TT_BF16,
          "n cannot be greater than %" PRId64 " for %s type.", highest + 1, dtype_name(dtype));
  DType index = n > INT32_MAX ? TT_I64 : TT_I32;
  RandomBits bits = random_bits(b, random_key(op), DIMS(n));
  Value columns[] = {bits.second, bits.first, ir_iota(b, index, DIMS(n), 0)};

  Value pairs[6];
  Value before = ir_scalar_block(b, (DType[]){TT_U32, TT_U32, TT_U32, TT_U32, index, index},
                                 COUNT_OF(pairs), pairs);
  Value is_before = ir_select(b, ir_eq(b, pairs[0], pairs[1]), ir_lt(b, pairs[2], pairs[3]),
                              ir_lt(b, pairs[0], pairs[1]));
  before = ir_block_end(b, before, &is_before, 1);

  Value sorted[COUNT_OF(columns)] = {0};
  ir_sort(b, columns, COUNT_OF(columns), 0, before, sorted);
  result(op, ir_convert(b, sorted[2], dtype));
}

/* ---- Random layers ---- */

static double dropout_scale(double p) { return p == 1 ? 0 : 1 / (1 - p); }

/* A product rather than a choice, so that a dropped NaN still shows, as it does in PyTorch. */
static Value scale_kept(Builder *b, Value x, Value is_kept, Value scale) {
  return ir_mul(b, x, keep_where(b, is_kept, scale));
}

static void lower_dropout(Op *op) {
  Builder *b = op->b;
  Arg *input = arg(op, "input");
  Arg *p = arg(op, "p");
  if (!bool_arg(op, "train", true)) {
    result_like(op, load(op, input), input);
    result_like(op, ir_full(b, TT_BOOL, input->shape, true), input);
    return;
  }
  REQUIRE(op, scalar_within(op, p, 0, 1),
          "dropout probability has to be between 0 and 1, but got %g", fixed_real(op, p));
  REQUIRE(op, dtype_is(input->dtype, KIND_INEXACT),
          "result type Float can't be cast to the desired output type %s",
          dtype_name(input->dtype));
  DType compute = dtype_opmath(input->dtype);
  Value is_kept = random_false_with(op, p, input->shape);
  Value scale = ir_convert(b, load_mapped(op, p, dropout_scale, dtype_real(compute)), compute);
  result_filling(op, input, scale_kept(b, load_as(op, input, compute), is_kept, scale));
  result_like(op, is_kept, input);
}

static void lower_dropout_backward(Op *op) {
  Builder *b = op->b;
  Arg *mask = arg(op, "mask");
  Operands x = LOAD_OPERANDS(op, ANALYTIC_FUNCTION, arg(op, "grad_output"), mask);
  Value scale = load_as(op, arg(op, "scale"), x.compute);
  result_of_operands(op, &x,
                     mask->dtype == TT_BOOL ? scale_kept(b, x.at[0], load(op, mask), scale)
                                            : ir_mul(b, ir_mul(b, x.at[0], x.at[1]), scale));
}

static void lower_rrelu(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Arg *noise = arg(op, "noise");
  REQUIRE(op, dims_equal(self->shape, noise->shape),
          "noise tensor shape must match self tensor shape. Got self.shape = %s noise.shape = %s",
          dims_text(self->shape).text, dims_text(noise->shape).text);
  REQUIRE_KIND(op, self->dtype, KIND_FLOAT);
  bool is_training = bool_arg(op, "training", false);
  Value x = load_as(op, self, draw_dtype(self->dtype));
  Value lower = scalar_like(op, "lower", x);
  Value share = is_training ? open_uniform_for(op, self) : ir_like(b, x, 0.5);
  Value slope = ir_add(b, lower, ir_mul(b, share, ir_sub(b, scalar_like(op, "upper", x), lower)));
  slope = ir_select(b, is_at_most(b, x, 0), slope, ir_like(b, x, 1));
  if (is_training) store(op, noise, slope);
  result(op, ir_convert(b, ir_mul(b, x, slope), self->dtype));
}

const Rule random_rules[] = {
    {"uniform", lower_uniform},
    {"normal", lower_normal},
    {"log_normal", lower_log_normal},
    {"exponential", lower_exponential},
    {"cauchy", lower_cauchy},
    {"geometric", lower_geometric},
    {"bernoulli", lower_bernoulli},
    {"random", lower_random},
    {"randperm", lower_randperm},
    {"native_dropout", lower_dropout},
    {"native_dropout_backward", lower_dropout_backward},
    {"rrelu_with_noise", lower_rrelu},
    {0},
};
