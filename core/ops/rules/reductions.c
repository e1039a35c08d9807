/* Reductions and scans. */
#include "ops/lib/indices.h"
#include "ops/lib/maths.h"
#include "ops/lib/reducing.h"

static Dims reduced_axes(Op *op, const Arg *self) { return axes_arg(op, "dim", self->shape.count); }

static bool names_axes(Op *op) {
  const Arg *dim = arg(op, "dim");
  return dim->kind == TT_ARG_INT || dim->count > 0;
}

static void result_reduced(Op *op, Value reduced, Dims axes, DType dtype) {
  if (bool_arg(op, "keepdim", false)) reduced = restore_axes(op->b, reduced, axes);
  result(op, ir_convert(op->b, reduced, dtype));
}

/* ---- Sums and products ---- */

static DType total_dtype(Op *op, const Arg *self) {
  return dtype_arg(op, dtype_is(self->dtype, KIND_EXACT) ? TT_I64 : self->dtype);
}

/* Rounds to the result's dtype, then widens for the arithmetic. */
static Value load_widened(Op *op, Arg *self, DType dtype) {
  return ir_convert(op->b, load_as(op, self, dtype), dtype_opmath(dtype));
}

static bool counts_trues(Prim combiner, const Arg *self, DType dtype) {
  return combiner == PRIM_ADD && self->dtype == TT_BOOL && dtype == TT_I64;
}

static void lower_total(Op *op) {
  Arg *self = arg(op, "self");
  Prim combiner = (Prim)op->rule->variant;
  DType dtype = total_dtype(op, self);
  Dims axes = reduced_axes(op, self);
  Value total = counts_trues(combiner, self, dtype)
                    ? count_true(op->b, load(op, self), axes)
                    : ir_reduce(op->b, combiner, load_widened(op, self, dtype), axes);
  result_reduced(op, total, axes, dtype);
}

static void lower_nansum(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  DType dtype = total_dtype(op, self);
  Dims axes = reduced_axes(op, self);
  Value x = load(op, self);
  x = ir_convert(b, replace_where(b, is_nan(b, x), 0, x), dtype);
  result_reduced(op, ir_reduce(b, PRIM_ADD, ir_convert(b, x, dtype_opmath(dtype)), axes), axes,
                 dtype);
}

static void lower_mean(Op *op) {
  Arg *self = arg(op, "self");
  DType named = (DType)int_arg(op, "dtype", self->dtype), dtype = dtype_arg(op, self->dtype);
  REQUIRE(op, dtype_is(named, KIND_INEXACT) && dtype_is(dtype, KIND_INEXACT),
          "mean(): could not infer output dtype. %s dtype must be either a floating point or "
          "complex dtype. Got: %s",
          is_given(arg(op, "dtype")) ? "Optional" : "Input", dtype_name(named));
  Dims axes = reduced_axes(op, self);
  result_reduced(op, reduce_mean(op->b, load_as(op, self, dtype_opmath(dtype)), axes), axes, dtype);
}

static void lower_logsumexp(Op *op) {
  Arg *self = arg(op, "self");
  DType own = dtype_is(self->dtype, KIND_EXACT) ? op->default_dtype : self->dtype;
  DType dtype = dtype_arg(op, own);
  REQUIRE(op, dtype_is(dtype, KIND_INEXACT),
          "logsumexp(): Expected floating point type for result tensor, but got: %s",
          dtype_name(dtype));
  Dims axes = reduced_axes(op, self);
  result_reduced(op, reduce_logsumexp(op->b, load_widened(op, self, own), axes), axes, dtype);
}

static void lower_count_nonzero(Op *op) {
  Arg *self = arg(op, "self");
  Dims axes = reduced_axes(op, self);
  result_reduced(op, count_true(op->b, load_as(op, self, TT_BOOL), axes), axes, TT_I64);
}

/* The bits of x as a double. A TPU has no real doubles to cast, so narrower floats are widened by
 * hand. */
static Value double_bits(Builder *b, Value x) {
  if (dtype_of(b, x) == TT_F64) return ir_bitcast(b, x, TT_U64);
  Value bits = ir_convert(b, ir_bitcast(b, ir_convert(b, x, TT_F32), TT_U32), TT_U64);
  Value sign = ir_shl(b, ir_shr(b, bits, ir_like(b, bits, 31)), ir_like(b, bits, 63));
  Value magnitude = ir_and(b, bits, ir_like(b, bits, INT32_MAX));
  /* Subnormal numbers move up until their leading bit is the implicit one. */
  Value normal_zeros = ir_like(b, bits, 64 - 24);
  Value shift = ir_sub(b, ir_max(b, ir_clz(b, magnitude), normal_zeros), normal_zeros);
  Value is_finite = ir_lt(b, magnitude, ir_like(b, bits, 0x7f800000));
  Value bias = ir_select(b, is_finite, ir_sub(b, ir_like(b, bits, 1023 - 127), shift),
                         ir_like(b, bits, 2047 - 255));
  Value widened = ir_add(b, ir_shl(b, magnitude, ir_add(b, shift, ir_like(b, bits, 52 - 23))),
                         ir_shl(b, bias, ir_like(b, bits, 52)));
  return ir_or(b, sign, ir_select(b, ir_convert(b, magnitude, TT_BOOL), widened, magnitude));
}

static void require_elements(Op *op, const Arg *self, Dims axes, TtCode code_without_dim) {
  REQUIRE_AS(op, code_without_dim, names_axes(op) || dims_product(self->shape) > 0,
             "%s(): Expected reduction dim to be specified for input.numel() == 0. Specify the "
             "reduction dim with the 'dim' argument.",
             op->name);
  for (int i = 0; i < axes.count; i++)
    REQUIRE_AS(op, TT_INDEX_ERROR, self->shape.at[axes.at[i]] > 0,
               "%s(): Expected reduction dim %" PRId64 " to have non-zero size.", op->name,
               axes.at[i]);
}

static void lower_hash_tensor(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  int64_t mode = int_arg(op, "mode", 0);
  REQUIRE(op, mode == 0, "Unknown hash_tensor mode: %" PRId64, mode);
  REQUIRE_KIND(op, self->dtype, KIND_ORDERED);
  Dims axes = reduced_axes(op, self);
  require_elements(op, self, axes, TT_RUNTIME_ERROR);
  Value bits = dtype_is(self->dtype, KIND_FLOAT) ? double_bits(b, load(op, self))
                                                 : ir_convert(b, load_as(op, self, TT_I64), TT_U64);
  result_reduced(op, ir_reduce(b, PRIM_XOR, bits, axes), axes, TT_U64);
}

/* ---- Extremes ---- */

static void result_extreme(Op *op, Prim combiner) {
  Arg *self = arg(op, "self");
  Dims axes = reduced_axes(op, self);
  require_elements(op, self, axes, TT_RUNTIME_ERROR);
  REQUIRE_KIND(op, self->dtype, KIND_ORDERED);
  result_reduced(op, ir_reduce(op->b, combiner, load(op, self), axes), axes, self->dtype);
}

static void lower_amax_amin(Op *op) {
  DType dtype = arg(op, "self")->dtype, out = dtype_arg(op, dtype);
  REQUIRE(op, out == dtype,
          "Expected the dtype for input and out to match, but got %s for input's dtype and %s for "
          "out's dtype.",
          dtype_name(dtype), dtype_name(out));
  result_extreme(op, (Prim)op->rule->variant);
}

static void lower_aminmax(Op *op) {
  REQUIRE(op, names_axes(op) || dims_product(arg(op, "self")->shape) > 0,
          "aminmax(): cannot compute aminmax over an empty dimension as the operation has no "
          "identity.");
  result_extreme(op, PRIM_MIN);
  result_extreme(op, PRIM_MAX);
}

/* Without a dim, positions are those in the flattened tensor. */
static void result_located(Op *op, bool wants_values, unsigned kinds) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Dims axes = reduced_axes(op, self);
  require_elements(op, self, axes, TT_INDEX_ERROR);
  REQUIRE(op, dtype_is(self->dtype, kinds), "%s(): does not support %s input", op->name,
          self->dtype == TT_BOOL ? "bool" : "complex");
  Prim combiner = (Prim)op->rule->variant;
  Value x = load(op, self);
  Located found = axes.count == 1 ? reduce_extreme(b, combiner, x, (int)axes.at[0])
                                  : reduce_extreme(b, combiner, ir_flatten(b, x), 0);
  if (wants_values) result_reduced(op, found.values, axes, self->dtype);
  result_reduced(op, found.positions, axes, TT_I64);
}

static void lower_max_min(Op *op) {
  if (has_parameter(op, "dim"))
    result_located(op, true, KIND_ORDERED);
  else
    result_extreme(op, (Prim)op->rule->variant);
}

static void lower_argmax_argmin(Op *op) { result_located(op, false, KIND_REAL); }

/* ---- Truth ---- */

static void lower_all_any(Op *op) {
  Arg *self = arg(op, "self");
  DType dtype = dtype_arg(op, self->dtype == TT_U8 ? TT_U8 : TT_BOOL);
  REQUIRE(op, dtype == TT_BOOL || dtype == TT_U8,
          "%s only supports bool tensor for result, got: %s", op->name, dtype_name(dtype));
  /* Unlike other reductions, these take an empty list to mean no axes. */
  Dims axes = is_given(arg(op, "dim")) && !names_axes(op) ? NO_DIMS : reduced_axes(op, self);
  Value truth = ir_reduce(op->b, (Prim)op->rule->variant, load_as(op, self, TT_BOOL), axes);
  result_reduced(op, truth, axes, dtype);
}

static void lower_equal(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *other = arg(op, "other");
  bool is_equal = dims_equal(self->shape, other->shape);
  if (is_equal) {
    DType dtype = RESULT_TYPE(op, self, other);
    Value differs = ir_ne(b, load_as(op, self, dtype), load_as(op, other, dtype));
    is_equal = read_true_count(op, differs) == 0;
  }
  result_int(op, is_equal);
}

static void lower_assert_async(Op *op) {
  Arg *self = arg(op, "self");
  int64_t count = dims_product(self->shape);
  REQUIRE(op, count == 1, "Boolean value of Tensor with %s is ambiguous",
          count ? "more than one value" : "no values");
  require_on_device(
      op, load_as(op, self, TT_BOOL), TT_RUNTIME_ERROR, "%s",
      string_arg(op, "assert_msg", "Expected Tensor with single nonzero value, but got zero"));
}

/* ---- Spread ---- */

/* The second term removes the rounding error of the mean, so that equal numbers give just zero. */
static Value squared_deviations(Builder *b, Value x, Dims axes) {
  if (has_kind(b, x, KIND_COMPLEX))
    return ir_add(b, squared_deviations(b, ir_real(b, x), axes),
                  squared_deviations(b, ir_imag(b, x), axes));
  Value deviations = ir_sub(b, x, restore_axes(b, reduce_mean(b, x, axes), axes));
  Value squares = reduce_power_sum(b, deviations, 2, axes);
  Value excess =
      ir_mul(b, reduce_mean(b, deviations, axes), ir_reduce(b, PRIM_ADD, deviations, axes));
  return at_least(b, ir_sub(b, squares, excess), 0);
}

enum { TAKES_ROOT = 1, GIVES_MEAN = 2 };

static void lower_variance(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  REQUIRE(op, dtype_is(self->dtype, KIND_INEXACT),
          "%s only support floating point and complex dtypes",
          op->rule->variant & GIVES_MEAN ? op->name : "std and var");
  DType dtype = dtype_arg(op, dtype_real(self->dtype));
  REQUIRE(op, dtype_is(dtype, KIND_INEXACT),
          "result type %s can't be cast to the desired output type %s", dtype_name(self->dtype),
          dtype_name(dtype));
  Dims axes = reduced_axes(op, self);
  Value x = load_widened(op, self, self->dtype);
  double freedom = (double)reduced_count(self->shape, axes) - fixed_arg(op, "correction", 1);
  if (freedom <= 0)
    warn_user(op,
              "%s(): degrees of freedom is <= 0. Correction should be strictly less than the "
              "reduction factor (input numel divided by output numel).",
              op->name);
  Value spread = divide_by_count(b, squared_deviations(b, x, axes), fmax(freedom, 0));
  result_reduced(op, op->rule->variant & TAKES_ROOT ? ir_sqrt(b, spread) : spread, axes, dtype);
  if (op->rule->variant & GIVES_MEAN)
    result_reduced(op, reduce_mean(b, x, axes), axes, self->dtype);
}

/* ---- Norms ---- */

static void require_norm_dtypes(Op *op, DType input, DType dtype) {
  REQUIRE(op, dtype_is(input, KIND_INEXACT),
          "linalg.vector_norm: Expected a floating point or complex tensor as input. Got %s",
          dtype_name(input));
  bool is_complex = dtype_is(input, KIND_COMPLEX);
  REQUIRE(op, dtype_is(dtype, is_complex ? KIND_COMPLEX : KIND_FLOAT),
          "linalg.vector_norm: dtype should be %s for %s inputs, but got %s",
          is_complex ? "complex" : "real", is_complex ? "complex" : "real", dtype_name(dtype));
  REQUIRE(op, dtype_promote(input, dtype) == dtype,
          "linalg.vector_norm: the dtype of the input (%s) should be convertible without narrowing "
          "to the specified dtype (%s)",
          dtype_name(input), dtype_name(dtype));
}

enum { NORM, POWER_SUM };

static void lower_vector_norm(Op *op) {
  Arg *self = arg(op, "self");
  DType dtype = (DType)int_arg(op, "dtype", self->dtype);
  require_norm_dtypes(op, self->dtype, dtype);
  const char *order_name = has_parameter(op, "p") ? "p" : "ord";
  REQUIRE(op, !dtype_is(arg(op, order_name)->dtype, KIND_COMPLEX),
          "linalg.vector_norm: Expected a non-complex scalar as the order of norm.");
  double order = fixed_arg(op, order_name, 2);
  Dims axes = reduced_axes(op, self);
  bool needs_elements = op->rule->variant == NORM && (order < 0 || order == INFINITY);
  REQUIRE(op, !needs_elements || reduced_count(self->shape, axes) > 0,
          "linalg.vector_norm cannot compute the %g norm on an empty dimension because the "
          "operation does not have an identity",
          order);
  Value x = load_widened(op, self, dtype);
  Value norm = op->rule->variant == POWER_SUM ? reduce_power_sum(op->b, x, order, axes)
                                              : reduce_norm(op->b, x, order, axes);
  result_reduced(op, norm, axes, dtype_real(dtype));
}

static void lower_renorm(Op *op) {
  Arg *self = arg(op, "self"), *limit = arg(op, "maxnorm");
  REQUIRE(op, !dtype_is(arg(op, "p")->dtype, KIND_COMPLEX), "renorm: p must be real-valued");
  double order = fixed_arg(op, "p", 2);
  REQUIRE(op, order > 0, "renorm: non-positive-norm not supported");
  REQUIRE(op, !dtype_is(limit->dtype, KIND_COMPLEX), "renorm: maxnorm must be real-valued");
  REQUIRE(op, scalar_within(op, limit, 0, INFINITY), "renorm: expected maxnorm to be >= 0");
  REQUIRE(op, self->shape.count > 1, "renorm: input needs at least 2 dimensions, got %d dimensions",
          self->shape.count);
  require_norm_dtypes(op, self->dtype, self->dtype);
  Dims axes = dims_complement(DIMS(axis_arg(op, "dim", self->shape.count)), self->shape.count);
  Value most = load_as(op, limit, dtype_real(dtype_opmath(self->dtype)));
  result(op, limit_norm(op->b, load(op, self), order, axes, most));
}

/* ---- Scans ---- */

static void lower_cumulative(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Prim combiner = (Prim)op->rule->variant;
  DType dtype = op->is_in_place ? dtype_arg(op, self->dtype) : total_dtype(op, self);
  int axis = axis_arg(op, "dim", self->shape.count);
  REQUIRE_KIND(op, dtype, KIND_NUMERIC);
  Value totals = counts_trues(combiner, self, dtype)
                     ? running_count(b, at_least_1d(b, load(op, self)), axis)
                     : scan(b, combiner, at_least_1d(b, load_widened(op, self, dtype)), axis);
  result(op, ir_reshape(b, ir_convert(b, totals, dtype), self->shape));
}

static void lower_logcumsumexp(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  int axis = axis_arg(op, "dim", self->shape.count);
  REQUIRE_KIND(op, self->dtype, KIND_INEXACT);
  Value totals = scan_logsumexp(b, at_least_1d(b, load_widened(op, self, self->dtype)), axis);
  result(op, ir_reshape(b, ir_convert(b, totals, self->dtype), self->shape));
}

/* The _helper forms write to tensors that their caller made, and return nothing. */
static void lower_cumulative_extreme(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  int axis = axis_arg(op, "dim", self->shape.count);
  REQUIRE_KIND(op, self->dtype, KIND_ORDERED);
  Located found = scan_extreme(b, (Prim)op->rule->variant, at_least_1d(b, load(op, self)), axis);
  store(op, arg(op, "values"), ir_reshape(b, found.values, self->shape));
  store(op, arg(op, "indices"), ir_reshape(b, found.positions, self->shape));
}

const Rule reductions_rules[] = {
    {"sum", lower_total, PRIM_ADD},
    {"prod", lower_total, PRIM_MUL},
    {"nansum", lower_nansum},
    {"mean", lower_mean},
    {"logsumexp", lower_logsumexp},
    {"count_nonzero", lower_count_nonzero},
    {"hash_tensor", lower_hash_tensor},
    {"amax", lower_amax_amin, PRIM_MAX},
    {"amin", lower_amax_amin, PRIM_MIN},
    {"aminmax", lower_aminmax},
    {"_aminmax", lower_aminmax},
    {"max", lower_max_min, PRIM_MAX},
    {"min", lower_max_min, PRIM_MIN},
    {"argmax", lower_argmax_argmin, PRIM_MAX},
    {"argmin", lower_argmax_argmin, PRIM_MIN},
    {"all", lower_all_any, PRIM_AND},
    {"any", lower_all_any, PRIM_OR},
    {"equal", lower_equal},
    {"_assert_async", lower_assert_async},
    {"var", lower_variance},
    {"std", lower_variance, TAKES_ROOT},
    {"var_mean", lower_variance, GIVES_MEAN},
    {"std_mean", lower_variance, TAKES_ROOT | GIVES_MEAN},
    {"linalg_vector_norm", lower_vector_norm, NORM},
    {"linalg__powsum", lower_vector_norm, POWER_SUM},
    {"norm", lower_vector_norm, NORM},
    {"renorm", lower_renorm},
    {"cumsum", lower_cumulative, PRIM_ADD},
    {"cumprod", lower_cumulative, PRIM_MUL},
    {"_logcumsumexp", lower_logcumsumexp},
    {"_cummax_helper", lower_cumulative_extreme, PRIM_MAX},
    {"_cummin_helper", lower_cumulative_extreme, PRIM_MIN},
    {0},
};
