/* Sorting, order statistics and searching. */
#include "ops/lib/indices.h"
#include "ops/lib/maths.h"
#include "ops/lib/ordering.h"

static Value load_sortable(Op *op, Arg *self) {
  if (dtype_is(self->dtype, KIND_COMPLEX))
    return builder_fail(op->b, TT_RUNTIME_ERROR, "%s does not support complex dtypes", op->name);
  return at_least_1d(op->b, load(op, self));
}

static void lower_sort(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  int axis = axis_arg(op, "dim", self->shape.count);
  ignore_args(op, "stable");
  Value x = load_sortable(op, self);
  if (builder_failed(b)) return;
  Located sorted = sort_located(b, x, axis, bool_arg(op, "descending", false));
  result_like(op, ir_reshape(b, sorted.values, self->shape), self);
  result_like(op, ir_reshape(b, ir_convert(b, sorted.positions, TT_I64), self->shape), self);
}

static void result_pair(Op *op, Located found, Dims shape) {
  result(op, ir_reshape(op->b, found.values, shape));
  result(op, ir_reshape(op->b, ir_convert(op->b, found.positions, TT_I64), shape));
}

static void lower_topk(Op *op) {
  Arg *self = arg(op, "self");
  int axis = axis_arg(op, "dim", self->shape.count);
  int64_t k = int_arg(op, "k", 1);
  ignore_args(op, "sorted");
  Value x = load_sortable(op, self);
  REQUIRE(op, k >= 0 && k <= size_of(op->b, x, axis), "selected index k out of range");
  REQUIRE(op, self->dtype != TT_BOOL, "topk does not support bool dtypes");
  Located top =
      top_located(op->b, x, axis, self->shape.count ? k : 1, bool_arg(op, "largest", true));
  result_pair(op, top, dims_replace(self->shape, axis, k));
}

/* ---- One element of each sorted row ---- */

static int statistic_axis(Op *op, const Arg *self) {
  int axis = axis_arg(op, "dim", self->shape.count);
  if (shape_at_least_1d(self->shape).at[axis] == 0)
    builder_fail(op->b, TT_INDEX_ERROR, "%s(): Expected reduction dim %d to have non-zero size.",
                 op->name, axis);
  return axis;
}

static void result_statistic(Op *op, const Arg *self, int axis, Located found) {
  bool keeps_axis = bool_arg(op, "keepdim", false);
  result_pair(op, found,
              keeps_axis ? dims_replace(self->shape, axis, 1) : dims_remove(self->shape, axis));
}

/* `ranks` has the shape of the rows without their axis. */
static Located pick_ranked(Builder *b, Located sorted, int axis, Value ranks) {
  ranks = ir_unsqueeze(b, ranks, axis);
  return (Located){ir_take_along(b, sorted.values, axis, ranks),
                   ir_take_along(b, sorted.positions, axis, ranks)};
}

static void lower_kthvalue(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  int axis = statistic_axis(op, self);
  int64_t k = int_arg(op, "k", 1);
  Value x = load_sortable(op, self);
  REQUIRE(op, k >= 1 && k <= size_of(b, x, axis),
          "kthvalue(): selected number k out of range for dimension %d", axis);
  forbid_overlap(op);
  Located sorted = sort_located(b, x, axis, false);
  result_statistic(op, self, axis,
                   (Located){ir_narrow(b, sorted.values, axis, k - 1, 1),
                             ir_narrow(b, sorted.positions, axis, k - 1, 1)});
}

enum { KEEPS_NAN, SKIPS_NAN };

/* NaNs sort last, so the first of them comes just after all the numbers. */
static Located median_along(Builder *b, Value x, int axis, bool skips_nan) {
  int64_t length = size_of(b, x, axis), middle = (length - 1) / 2;
  Value numbers = count_true(b, ir_eq(b, x, x), DIMS(axis));
  Value nan_rank = ir_select(b, is_below(b, numbers, (double)length), numbers,
                             ir_like(b, numbers, (double)middle));
  Value number_rank = replace_where(b, is_equal_to(b, numbers, 0), (double)middle,
                                    over(b, plus(b, numbers, -1), 2));
  return pick_ranked(b, sort_located(b, x, axis, false), axis, skips_nan ? number_rank : nan_rank);
}

static void lower_median(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  bool skips_nan = op->rule->variant == SKIPS_NAN;
  REQUIRE_KIND(op, self->dtype, KIND_REAL);
  Value x = load_sortable(op, self);
  if (has_parameter(op, "dim")) {
    int axis = statistic_axis(op, self);
    if (!builder_failed(b)) result_statistic(op, self, axis, median_along(b, x, axis, skips_nan));
  } else if (numel_of(b, x) == 0) {
    result(op, ir_convert(b, ir_float(b, TT_F32, NAN), self->dtype));
  } else {
    result(op, ir_squeeze(b, median_along(b, ir_flatten(b, x), 0, skips_nan).values, 0));
  }
}

/* The smallest of the commonest values, at its last position. */
static void lower_mode(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  int axis = statistic_axis(op, self);
  for (int i = 0; i < 2; i++) {
    const Arg *out = destination(op, i);
    DType dtype = i ? TT_I64 : self->dtype;
    REQUIRE(op, !is_given(out) || out->dtype == dtype,
            "expected scalar type '%s' but got '%s' for %s output", dtype_name(dtype),
            dtype_name(out->dtype), out->name);
  }
  Value x = load_sortable(op, self);
  if (builder_failed(b)) return;
  Located sorted = sort_located(b, x, axis, false);
  Value ranks = axis_positions(b, shape_of(b, x), axis);
  Value starts = keep_where(b, differs_from_previous(b, sorted.values, axis), ranks);
  Value depths = ir_sub(b, ranks, scan(b, PRIM_MAX, starts, axis));
  Value deepest = reduce_extreme(b, PRIM_MAX, depths, axis).positions;
  result_statistic(op, self, axis, pick_ranked(b, sorted, axis, deepest));
}

/* ---- Searching ---- */

static void require_searchable(Op *op, const Arg *boundaries, const Arg *self, const Arg *sorter) {
  int last = boundaries->shape.count - 1;
  REQUIRE(op, last >= 0,
          "torch.searchsorted(): boundaries tensor should have positive dimension, but got 0 "
          "dimension");
  bool rows_match =
      self->shape.count == last + 1 &&
      dims_equal(dims_remove(boundaries->shape, last), dims_remove(self->shape, last));
  REQUIRE(op, last == 0 || rows_match,
          "torch.searchsorted(): boundaries tensor should be 1 dimension or the first N-1 "
          "dimensions of boundaries tensor and input value tensor must match, but we got "
          "boundaries tensor %s and input value tensor %s",
          dims_text(boundaries->shape).text, dims_text(self->shape).text);
  if (!is_given(sorter)) return;
  REQUIRE(op, dims_equal(sorter->shape, boundaries->shape),
          "torch.searchsorted(): boundary and sorter must have the same size, but got boundary "
          "tensor %s and got sorter tensor %s",
          dims_text(boundaries->shape).text, dims_text(sorter->shape).text);
  REQUIRE(op, sorter->dtype == TT_I64,
          "torch.searchsorted(): sorter must be a tensor of long dtype but got dtype %s",
          dtype_name(sorter->dtype));
}

static void result_searched(Op *op, Arg *boundaries, bool is_right) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *sorter = arg(op, "sorter");
  require_searchable(op, boundaries, self, sorter);
  DType dtype = RESULT_TYPE(op, boundaries, self);
  REQUIRE_KIND(op, dtype, KIND_REAL);
  Value sorted = load_as(op, boundaries, dtype);
  if (is_given(sorter)) {
    int last = boundaries->shape.count - 1;
    Value order =
        checked_index(op, load(op, sorter), last, boundaries->shape.at[last], TT_RUNTIME_ERROR);
    sorted = ir_take_along(b, sorted, last, order);
  }
  Value places = search_sorted(b, sorted, load_as(op, self, dtype), is_right);
  result(op, ir_convert(b, places, bool_arg(op, "out_int32", false) ? TT_I32 : TT_I64));
}

static void lower_searchsorted(Op *op) {
  bool is_right = bool_arg(op, "right", false), says_right = string_arg_is(op, "side", "right");
  bool says_left = string_arg_is(op, "side", "left");
  REQUIRE(op, says_left || says_right || !is_given(arg(op, "side")),
          "torch.searchsorted(): side can only be 'left' or 'right' but got %s",
          string_arg(op, "side", ""));
  REQUIRE(op, !(is_right && says_left),
          "torch.searchsorted(): side and right can't be set to opposites, got side of left while "
          "right was True");
  result_searched(op, arg(op, "sorted_sequence"), is_right || says_right);
}

static void lower_bucketize(Op *op) {
  Arg *boundaries = arg(op, "boundaries");
  REQUIRE(op, boundaries->shape.count == 1,
          "boundaries tensor must be 1 dimension, but got dim(%d)", boundaries->shape.count);
  result_searched(op, boundaries, bool_arg(op, "right", false));
}

static void lower_isin(Op *op) {
  Builder *b = op->b;
  Arg *elements = arg(op, has_parameter(op, "element") ? "element" : "elements");
  Arg *tests = arg(op, has_parameter(op, "test_element") ? "test_element" : "test_elements");
  ignore_args(op, "assume_unique");
  DType unsupported = dtype_is(elements->dtype, KIND_REAL) ? tests->dtype : elements->dtype;
  REQUIRE(op, dtype_is(unsupported, KIND_REAL), "Unsupported input type encountered for isin(): %s",
          dtype_name(unsupported));
  DType dtype = RESULT_TYPE(op, elements, tests);
  Value is_found =
      is_among(b, load_as(op, elements, dtype), ir_flatten(b, load_as(op, tests, dtype)));
  result(op, bool_arg(op, "invert", false) ? ir_not(b, is_found) : is_found);
}

const Rule sorting_rules[] = {
    {"sort", lower_sort},
    {"topk", lower_topk},
    {"kthvalue", lower_kthvalue},
    {"median", lower_median, KEEPS_NAN},
    {"nanmedian", lower_median, SKIPS_NAN},
    {"mode", lower_mode},
    {"searchsorted", lower_searchsorted},
    {"bucketize", lower_bucketize},
    {"isin", lower_isin},
    {0},
};
