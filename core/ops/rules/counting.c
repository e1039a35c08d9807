/* Distinct values, counts and histograms. */
#include "ops/geometry.h"
#include "ops/lib/indices.h"
#include "ops/lib/maths.h"
#include "ops/lib/ordering.h"

/* ---- Distinct values ---- */

/* The order that sorts the rows of a matrix: a stable sort for each column, last to first. */
static Value row_order(Builder *b, Value rows) {
  int64_t count = size_of(b, rows, 0), width = size_of(b, rows, 1);
  Value order = axis_positions(b, DIMS(count), 0);
  Loop loop = ir_for(b, width, &order, 1);
  Value starts[] = {ir_int(b, TT_I32, 0), ir_sub(b, ir_int(b, TT_I32, width - 1), loop.step)};
  Value column = ir_flatten(b, ir_dynamic_slice(b, rows, starts, DIMS(count, 1)));
  order = ir_take(b, order, 0, sort_located(b, ir_take(b, column, 0, order), 0, false).positions);
  ir_end_for(b, &loop);
  return order;
}

/* Items lie along the first axis. */
static Located sort_items(Builder *b, Value items) {
  if (rank_of(b, items) == 1) return sort_located(b, items, 0, false);
  Dims shape = shape_of(b, items);
  Value order =
      row_order(b, ir_reshape(b, items, DIMS(shape.at[0], dims_product(dims_remove(shape, 0)))));
  return (Located){ir_take(b, items, 0, order), order};
}

/* The runs of equal items: the first of each, each item's run, and their lengths. */
typedef struct Runs {
  Value firsts, numbers, lengths;
} Runs;

static Runs find_runs(Op *op, Value items, bool sorts) {
  Builder *b = op->b;
  Located ordered = sorts ? sort_items(b, items) : (Located){items};
  Value is_first = ir_reduce(b, PRIM_OR, differs_from_previous(b, ordered.values, 0),
                             dims_range(1, rank_of(b, items)));
  int64_t count = read_true_count(op, is_first);
  Value bounds = true_positions(b, is_first, count + 1), starts = ir_narrow(b, bounds, 0, 0, count);
  Value numbers = true_ranks(b, is_first);
  if (sorts) numbers = ir_put(b, SCATTER_REPLACE, numbers, 0, ordered.positions, numbers);
  return (Runs){ir_take(b, ordered.values, 0, starts), ir_convert(b, numbers, TT_I64),
                ir_convert(b, ir_sub(b, ir_narrow(b, bounds, 0, 1, count), starts), TT_I64)};
}

/* As on the CPU, the inverse and the counts come whether wanted or not. */
static void result_unique_slices(Op *op, Arg *self, bool sorts) {
  Builder *b = op->b;
  REQUIRE_AS(op, TT_INDEX_ERROR, self->shape.count > 0,
             "Dimension specified as %" PRId64 " but tensor has no dimensions",
             int_arg(op, "dim", 0));
  int axis = axis_arg(op, "dim", self->shape.count);
  REQUIRE(op, !dims_contain(dims_remove(self->shape, axis), 0),
          "There are 0 sized dimensions, and they aren't selected, so unique cannot be applied");
  ignore_args(op, "return_inverse return_counts");
  Runs runs = find_runs(op, ir_move_axis(b, load(op, self), axis, 0), sorts);
  Dims order = dims_insert(dims_range(1, self->shape.count), axis, 0);
  Dims strides = strides_for_format(shape_of(b, runs.firsts), TT_CONTIGUOUS);
  result_strided(op, ir_transpose(b, runs.firsts, order), dims_pick(strides, order));
  result(op, runs.numbers);
  result(op, runs.lengths);
}

enum { CONSECUTIVE, SORTED };

static void lower_unique(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  bool sorts = op->rule->variant == SORTED;
  REQUIRE_KIND(op, self->dtype, KIND_ORDERED);
  ignore_args(op, "sorted");
  if (is_given(arg(op, "dim"))) {
    result_unique_slices(op, self, sorts);
    return;
  }
  Runs runs = find_runs(op, ir_flatten(b, load(op, self)), sorts);
  Value nothing = ir_full(b, TT_I64, DIMS(0), 0);
  result(op, runs.firsts);
  result(op, bool_arg(op, "return_inverse", false) ? ir_reshape(b, runs.numbers, self->shape)
                                                   : nothing);
  if (has_parameter(op, "return_counts"))
    result(op, bool_arg(op, "return_counts", false) ? runs.lengths : nothing);
}

/* ---- Counts ---- */

static void lower_repeat_interleave(Op *op) {
  Builder *b = op->b;
  Arg *repeats = arg(op, "repeats");
  REQUIRE(op, repeats->shape.count == 1, "repeat_interleave only accept 1D vector as repeat");
  REQUIRE_AS(op, TT_NOT_IMPLEMENTED, is_index_dtype(repeats->dtype),
             "repeats has to be Long or Int tensor");
  Value counts = load_as(op, repeats, TT_I64), total = ir_reduce(b, PRIM_ADD, counts, DIMS(0));
  Value is_valid = ir_reduce(b, PRIM_AND, is_at_least(b, counts, 0), DIMS(0));
  int64_t length = int_arg(op, "output_size", 0);
  if (is_given(arg(op, "output_size"))) {
    REQUIRE(op, length >= 0, "repeat_interleave: output_size can not be negative");
    require_on_device(op, ir_and(b, is_valid, is_equal_to(b, total, (double)length)),
                      TT_RUNTIME_ERROR,
                      "repeats can not be negative, and must add up to output_size");
  } else {
    length = read_back(op, ir_select(b, is_valid, total, ir_like(b, total, -1)));
    REQUIRE(op, length >= 0, "repeats can not be negative");
  }
  Value ends = scan(b, PRIM_ADD, ir_convert(b, counts, position_dtype(length)), 0);
  result(op, ir_convert(b, marks_passed(b, ends, length), repeats->dtype));
}

/* Counts, or sums the weights if there are any. Bins out of range are left out. */
static Value fill_bins(Op *op, Value bins, int64_t count, Arg *weights, DType dtype) {
  Builder *b = op->b;
  if (!is_given(weights)) return ir_convert(b, count_hits(b, bins, count), dtype);
  return ir_put(b, PRIM_ADD, ir_full(b, dtype, DIMS(count), 0), 0, bins,
                ir_reshape(b, load_as(op, weights, dtype), shape_of(b, bins)));
}

static void lower_bincount(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *weights = arg(op, "weights");
  int64_t least = int_arg(op, "minlength", 0);
  REQUIRE_KIND(op, self->dtype, KIND_INTEGER);
  REQUIRE(op, least >= 0, "minlength should be >= 0");
  if (dims_equal(self->shape, DIMS(0))) {
    result(op, ir_full(b, TT_I64, DIMS(least), 0));
    return;
  }
  REQUIRE(op, !is_given(weights) || dims_equal(weights->shape, self->shape),
          "weights should be 1-d and have the same length as input");
  Value bins = ir_flatten(b, load_as(op, self, TT_I64));
  Value has_negative = ir_reduce(b, PRIM_OR, is_below(b, bins, 0), DIMS(0));
  /* Every input that fits minlength reads the same number, and so shares one program. */
  Value top = at_least(b, ir_reduce(b, PRIM_MAX, bins, DIMS(0)), (double)(least - 1));
  int64_t highest = read_back(op, replace_where(b, has_negative, -1, top));
  REQUIRE(op, self->shape.count == 1 && highest >= 0,
          "bincount only supports 1-d non-negative integral inputs.");
  REQUIRE(op, highest < INT64_MAX, "maximum value of input overflowed");
  DType dtype = weights->dtype == TT_F32 ? TT_F32 : TT_F64;
  result(op, fill_bins(op, ir_convert(b, bins, position_dtype(highest)), highest + 1, weights,
                       is_given(weights) ? dtype : TT_I64));
}

/* ---- Histograms ---- */

typedef struct Span {
  Value low, high;
} Span;

/* A span with no width grows by `margin` on each side. */
static Span span_of_data(Op *op, Value x, double margin) {
  Builder *b = op->b;
  Value low = ir_reduce(b, PRIM_MIN, x, DIMS(0)), high = ir_reduce(b, PRIM_MAX, x, DIMS(0));
  if (has_kind(b, x, KIND_FLOAT))
    require_on_device(op, ir_and(b, ir_is_finite(b, low), ir_is_finite(b, high)), TT_RUNTIME_ERROR,
                      "the range of the input is not finite");
  Value growth = keep_where(b, ir_eq(b, low, high), ir_like(b, x, margin));
  return (Span){ir_sub(b, low, growth), ir_add(b, high, growth)};
}

/* The ends are hidden from XLA, which would otherwise round the bins' width differently. */
static Span span_of_numbers(Op *op, DType dtype, double low, double high, double margin) {
  Builder *b = op->b;
  if (!isfinite(low) || !isfinite(high))
    builder_fail(b, TT_RUNTIME_ERROR, "torch.%s: range of [%g, %g] is not finite", op->name, low,
                 high);
  if (low > high)
    builder_fail(b, TT_RUNTIME_ERROR, "torch.%s: max must be larger than min", op->name);
  if (low < high) margin = 0;
  Value ends[2];
  ir_barrier(b, (Value[]){ir_float(b, dtype, low - margin), ir_float(b, dtype, high + margin)}, 2,
             ends);
  return (Span){ends[0], ends[1]};
}

static Value is_within(Builder *b, Value x, Span span) {
  return ir_and(b, ir_ge(b, x, span.low), ir_le(b, x, span.high));
}

/* Integers are counted too, as on CUDA. */
static void lower_histc(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  int64_t count = int_arg(op, "bins", 100);
  REQUIRE_KIND(op, self->dtype, KIND_REAL);
  REQUIRE(op, count > 0, "torch.histogram(): bins must be > 0, but got %" PRId64, count);
  DType dtype = dtype_is(self->dtype, KIND_FLOAT) ? self->dtype : TT_I64;
  Value x = ir_flatten(b, load_as(op, self, dtype));
  double low = fixed_arg(op, "min", 0), high = fixed_arg(op, "max", 0);
  Span span = low == high && numel_of(b, x) > 0 ? span_of_data(op, x, 1)
                                                : span_of_numbers(op, dtype, low, high, 1);
  Value bins =
      ir_div(b, times(b, ir_sub(b, x, span.low), (double)count), ir_sub(b, span.high, span.low));
  bins = at_most(b, ir_convert(b, bins, position_dtype(count)), (double)(count - 1));
  bins = ir_select(b, is_within(b, x, span), bins, ir_like(b, bins, -1));
  result(op, ir_convert(b, count_hits(b, bins, count), self->dtype));
}

/* Points in a space of some dimensions, and the edges of the bins along each. */
typedef struct Grid {
  Dims shape; /* in bins */
  Value coordinates[TT_MAX_RANK], edges[TT_MAX_RANK];
} Grid;

static Value edges_for_count(Op *op, Value x, int axis, int64_t count) {
  Builder *b = op->b;
  Arg *range = arg(op, "range");
  double low = is_given(range) ? fixed_real(op, &range->items[2 * axis]) : 0;
  double high = is_given(range) ? fixed_real(op, &range->items[2 * axis + 1]) : 1;
  Span span = !is_given(range) && numel_of(b, x) > 0
                  ? span_of_data(op, x, 0.5)
                  : span_of_numbers(op, dtype_of(b, x), low, high, 0.5);
  return evenly_spaced(b, span.low, span.high, count + 1);
}

static Value load_edges(Op *op, const Arg *self, Arg *edges) {
  if (edges->dtype != self->dtype || edges->shape.count != 1)
    return builder_fail(op->b, TT_RUNTIME_ERROR,
                        "torch.histogramdd: bins tensors should have one dimension and the input's "
                        "dtype %s, but got %s of shape %s",
                        dtype_name(self->dtype), dtype_name(edges->dtype),
                        dims_text(edges->shape).text);
  return load(op, edges);
}

/* `bins` is a count or a tensor of edges, or a list of either with an item for each dimension. */
static void load_grid(Op *op, Grid *out_grid) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *bins = arg(op, "bins"), *range = arg(op, "range");
  bool is_list = bins->kind == TT_ARG_INTS || bins->kind == TT_ARG_LIST;
  bool gives_counts = bins->kind == TT_ARG_INT || bins->kind == TT_ARG_INTS;
  int rank = is_list ? bins->count : 1;
  REQUIRE_KIND(op, self->dtype, KIND_FLOAT);
  REQUIRE(op, !is_list || self->shape.count >= 2,
          "torch.histogramdd: input tensor should have at least 2 dimensions");
  REQUIRE(op, !is_list || self->shape.at[self->shape.count - 1] == rank,
          "histogramdd: The size of bins must be equal to the innermost dimension of the input.");
  REQUIRE(op, !is_given(range) || range->count == 2 * rank,
          "torch.histogramdd: for a %d-dimensional histogram range should have %d elements, but "
          "got %d",
          rank, 2 * rank, range->count);
  DECLINE_UNLESS(op, rank > 0 && rank < TT_MAX_RANK, "the histogram has %d dimensions", rank);
  Value points = ir_reshape(b, load(op, self), DIMS(dims_product(self->shape) / rank, rank));
  for (int axis = 0; axis < rank; axis++) {
    Value x = ir_flatten(b, ir_narrow(b, points, 1, axis, 1));
    Value edges = gives_counts ? 0 : load_edges(op, self, is_list ? &bins->items[axis] : bins);
    int64_t count = gives_counts ? ints_arg(op, "bins").at[axis] : numel_of(b, edges) - 1;
    REQUIRE(op, count > 0 && count < INT32_MAX,
            "torch.histogram(): bins must be > 0, but got %" PRId64 " for dimension %d", count,
            axis);
    out_grid->coordinates[axis] = x;
    out_grid->edges[axis] = gives_counts ? edges_for_count(op, x, axis, count) : edges;
    out_grid->shape = dims_append(out_grid->shape, count);
  }
}

/* Each point's row-major bin, or -1. The last bin along an axis includes its right edge. */
static Value locate_points(Builder *b, const Grid *grid) {
  DType dtype = position_dtype(dims_product(grid->shape));
  Value bins = ir_int(b, dtype, 0), is_inside = ir_int(b, TT_BOOL, true);
  for (int axis = 0; axis < grid->shape.count; axis++) {
    int64_t count = grid->shape.at[axis];
    Value x = grid->coordinates[axis], edges = grid->edges[axis];
    Span span = {ir_narrow(b, edges, 0, 0, 1), ir_narrow(b, edges, 0, count, 1)};
    Value step = search_sorted(b, ir_narrow(b, edges, 0, 1, count - 1), x, true);
    bins = ir_add(b, times(b, bins, (double)count), ir_convert(b, step, dtype));
    is_inside = ir_and(b, is_inside, is_within(b, x, span));
  }
  return ir_select(b, is_inside, bins, ir_like(b, bins, -1));
}

static Value as_density(Builder *b, Value histogram, const Grid *grid) {
  histogram =
      ir_div(b, histogram, ir_reduce(b, PRIM_ADD, histogram, dims_range(0, grid->shape.count)));
  for (int axis = 0; axis < grid->shape.count; axis++) {
    int64_t count = grid->shape.at[axis];
    Value widths = ir_sub(b, ir_narrow(b, grid->edges[axis], 0, 1, count),
                          ir_narrow(b, grid->edges[axis], 0, 0, count));
    histogram = ir_div(b, histogram, ir_broadcast(b, widths, grid->shape, DIMS(axis)));
  }
  return histogram;
}

static void result_histogram(Op *op, const Grid *grid) {
  Builder *b = op->b;
  Arg *weight = arg(op, "weight");
  DType dtype = arg(op, "self")->dtype;
  REQUIRE(op,
          !is_given(weight) || (weight->dtype == dtype &&
                                dims_product(weight->shape) == numel_of(b, grid->coordinates[0])),
          "torch.histogramdd: if weight tensor is provided it should have the input's dtype and "
          "one element for each point");
  Value flat = fill_bins(op, locate_points(b, grid), dims_product(grid->shape), weight, dtype);
  Value histogram = ir_reshape(b, flat, grid->shape);
  result(op, bool_arg(op, "density", false) ? as_density(b, histogram, grid) : histogram);
}

enum { GIVES_HISTOGRAM = 1, GIVES_EDGES = 2 };

static void lower_histogram(Op *op) {
  Grid grid = {0};
  load_grid(op, &grid);
  ignore_args(op, "weight density");
  if (op->rule->variant & GIVES_HISTOGRAM) result_histogram(op, &grid);
  for (int axis = 0; op->rule->variant & GIVES_EDGES && axis < grid.shape.count; axis++)
    result(op, grid.edges[axis]);
}

const Rule counting_rules[] = {
    {"_unique", lower_unique, SORTED},
    {"_unique2", lower_unique, SORTED},
    {"unique_dim", lower_unique, SORTED},
    {"unique_consecutive", lower_unique, CONSECUTIVE},
    {"unique_dim_consecutive", lower_unique, CONSECUTIVE},
    {"repeat_interleave", lower_repeat_interleave},
    {"bincount", lower_bincount},
    {"histc", lower_histc},
    {"histogram", lower_histogram, GIVES_HISTOGRAM | GIVES_EDGES},
    {"_histogramdd_bin_edges", lower_histogram, GIVES_EDGES},
    {"_histogramdd_from_bin_cts", lower_histogram, GIVES_HISTOGRAM},
    {"_histogramdd_from_bin_tensors", lower_histogram, GIVES_HISTOGRAM},
    {0},
};
