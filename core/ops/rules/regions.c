/* torchvision's pooling of regions of interest. Each of K regions is divided into bins, as
 * [K, rows, columns]. How many points a bin has depends on the data, so a loop takes one point of
 * every bin in each pass, until the largest bin is done. */
#include <float.h>

#include "ops/lib/indices.h"
#include "ops/lib/layers.h"
#include "ops/lib/pixels.h"
#include "ops/lib/reducing.h"

enum { MAX_POINTS_ALONG = 46340 }; /* its square fits in an int32 */

/* Pairs are for y and then x. */
typedef struct Regions {
  Dims images; /* [N, C, H, W] */
  Dims bins;   /* [K, rows, columns] */
  DType dtype, wide;
  Value image, low[2], high[2]; /* each [K, 1, 1], and the ends in pixels */
  Value sizes[2];               /* H and W */
} Regions;

static Dims pooled_shape(const Regions *regions) {
  return dims_insert(regions->bins, 1, regions->images.at[1]);
}

static void read_regions(Op *op, Regions *regions) {
  Builder *b = op->b;
  bool is_backward = has_parameter(op, "grad");
  Arg *values = arg(op, is_backward ? "grad" : "input"), *rois = arg(op, "rois");
  *regions = (Regions){values->shape, NO_DIMS, values->dtype, dtype_opmath(values->dtype)};
  REQUIRE(op, rois->shape.count == 2 && rois->shape.at[1] == 5,
          "rois must have shape as Tensor[K, 5], got %s", dims_text(rois->shape).text);
  REQUIRE(op, values->shape.count == 4, "%s: `%s` must have 4 dimensions, got %s", op->rule->name,
          values->name, dims_text(values->shape).text);
  require_dtype(op, rois, values->dtype);
  REQUIRE_KIND(op, values->dtype, KIND_FLOAT);
  regions->bins =
      DIMS(rois->shape.at[0], int_arg(op, "pooled_height", 0), int_arg(op, "pooled_width", 0));
  REQUIRE(op, regions->bins.at[1] >= 0 && regions->bins.at[2] >= 0,
          "%s: the output size %s is negative", op->rule->name,
          dims_text(dims_remove(regions->bins, 0)).text);
  if (is_backward) {
    regions->images = DIMS(int_arg(op, "batch_size", 0), int_arg(op, "channels", 0),
                           int_arg(op, "height", 0), int_arg(op, "width", 0));
    require_shape(op, values, pooled_shape(regions));
  }
  Value table = ir_unsqueeze(b, load_wide(op, rois), 2);
  Value scale = load_as(op, arg(op, "spatial_scale"), regions->wide);
  regions->image = checked_index(op, ir_convert(b, ir_narrow(b, table, 1, 0, 1), TT_I32), 0,
                                 regions->images.at[0], TT_INDEX_ERROR);
  /* Two constants would merge whenever they were equal, and so give the op another structure. */
  int32_t plane[] = {(int32_t)regions->images.at[2], (int32_t)regions->images.at[3]};
  Value sizes = ir_literal(b, TT_I32, DIMS(2), plane);
  DECLINE_UNLESS(op, dims_product(dims_slice(regions->images, 2, 4)) < INT32_MAX,
                 "an image is too large");
  for (int i = 0; i < 2; i++) {
    regions->sizes[i] = ir_element(b, sizes, i);
    regions->low[i] = ir_mul(b, ir_narrow(b, table, 1, 2 - i, 1), scale);
    regions->high[i] = ir_mul(b, ir_narrow(b, table, 1, 4 - i, 1), scale);
  }
}

/* 0, 1, ... along the bins' rows or columns. */
static Value bin_numbers(Builder *b, const Regions *regions, int i) {
  return ir_convert(b, positions_along(b, regions->bins.at[1 + i], 1 + i, 3), regions->wide);
}

static Value full_bins(Builder *b, const Regions *regions, DType dtype, double number) {
  return ir_full(b, dtype, dims_append(regions->bins, regions->images.at[1]), number);
}

/* ---- The loop over a bin's points, in row-major order ---- */

enum { GOES_ON, FIRST_TOTAL };

typedef struct Walk {
  Loop loop;
  Value most;
  Value point[2], is_in_bin;
} Walk;

/* The caller fills `carried` from FIRST_TOTAL on. */
static Walk walk_begin(Builder *b, const Value points_along[2], Value *carried, int count) {
  Value points = ir_mul(b, points_along[0], points_along[1]);
  Walk walk = {.most = ir_reduce(b, PRIM_MAX, points, dims_range(0, rank_of(b, points)))};
  carried[GOES_ON] = is_above(b, walk.most, 0);
  walk.loop = ir_for_while(b, INT32_MAX, carried, count);
  Value columns = at_least(b, points_along[1], 1);
  walk.point[0] = ir_div(b, walk.loop.step, columns);
  walk.point[1] = ir_rem(b, walk.loop.step, columns);
  walk.is_in_bin = ir_lt(b, walk.loop.step, points);
  return walk;
}

static void walk_end(Builder *b, Walk *walk) {
  walk->loop.carried[GOES_ON] = ir_lt(b, plus(b, walk->loop.step, 1), walk->most);
  ir_end_for(b, &walk->loop);
}

/* ---- roi_align: the mean of evenly spaced bilinear samples ---- */

typedef struct Grid {
  Value bin_starts[2], bin_sizes[2], points_along[2];
  Value divisor;
} Grid;

/* The four pixels round one point of each bin, as [2, 2, K, rows, columns]. */
typedef struct Corners {
  Value places[3], weights, is_used;
} Corners;

static Grid lay_grid(Op *op, const Regions *regions) {
  Builder *b = op->b;
  bool is_aligned = bool_arg(op, "aligned", false);
  int64_t ratio = int_arg(op, "sampling_ratio", -1);
  if (ratio > MAX_POINTS_ALONG)
    builder_fail(b, TT_RUNTIME_ERROR, "the sampling ratio %" PRId64 " is too large", ratio);
  Grid grid;
  for (int i = 0; i < 2; i++) {
    Value low = is_aligned ? plus(b, regions->low[i], -0.5) : regions->low[i];
    Value length = is_aligned ? ir_sub(b, plus(b, regions->high[i], -0.5), low)
                              : at_least(b, ir_sub(b, regions->high[i], low), 1);
    Value size = grid.bin_sizes[i] = divide_by_count(b, length, (double)regions->bins.at[1 + i]);
    grid.bin_starts[i] = ir_add(b, low, ir_mul(b, bin_numbers(b, regions, i), size));
    Value adaptive = keep_where(b, ir_is_finite(b, size), at_least(b, ir_ceil(b, size), 0));
    grid.points_along[i] = ratio > 0
                               ? ir_int(b, TT_I32, ratio)
                               : ir_convert(b, at_most(b, adaptive, MAX_POINTS_ALONG), TT_I32);
  }
  Value points = at_least(b, ir_mul(b, grid.points_along[0], grid.points_along[1]), 1);
  grid.divisor = for_each_channel(b, ir_convert(b, points, regions->wide));
  return grid;
}

static Corners find_corners(Builder *b, const Regions *regions, const Grid *grid,
                            const Walk *walk) {
  Corners corners = {.places = {regions->image}, .is_used = walk->is_in_bin};
  for (int i = 0; i < 2; i++) {
    Value size = ir_convert(b, regions->sizes[i], regions->wide);
    Value middle = plus(b, ir_convert(b, walk->point[i], regions->wide), 0.5);
    Value x = ir_add(b, grid->bin_starts[i],
                     ir_div(b, ir_mul(b, middle, grid->bin_sizes[i]),
                            ir_convert(b, grid->points_along[i], regions->wide)));
    Value is_outside = ir_or(b, is_below(b, x, -1), ir_gt(b, x, size));
    corners.is_used = ir_and(b, corners.is_used, ir_not(b, is_outside));
    x = ir_min(b, at_least(b, x, 0), plus(b, size, -1));
    Value before = ir_floor(b, x), fraction = ir_sub(b, x, before);
    Value side = positions_along(b, 2, i, 5);
    Value weights = ir_select(b, is_above(b, side, 0), fraction, one_minus(b, fraction));
    corners.weights = i ? ir_mul(b, corners.weights, weights) : weights;
    corners.places[1 + i] =
        ir_min(b, ir_add(b, ir_convert(b, before, TT_I32), side), plus(b, regions->sizes[i], -1));
  }
  corners.weights = for_each_channel(b, corners.weights);
  return corners;
}

static void lower_align(Op *op) {
  Builder *b = op->b;
  Regions regions;
  read_regions(op, &regions);
  if (builder_failed(b)) return;
  Grid grid = lay_grid(op, &regions);
  Value images = channels_to_last(b, load(op, arg(op, "input")));
  Value carried[] = {[FIRST_TOTAL] = full_bins(b, &regions, regions.wide, 0)};
  Walk walk = walk_begin(b, grid.points_along, carried, COUNT_OF(carried));
  Corners corners = find_corners(b, &regions, &grid, &walk);
  Value pixels = ir_convert(b, take_pixels(b, images, corners.places, 3), regions.wide);
  Value samples = ir_reduce(b, PRIM_ADD, ir_mul(b, pixels, corners.weights), DIMS(0, 1));
  carried[FIRST_TOTAL] =
      ir_add(b, carried[FIRST_TOTAL], keep_where(b, for_each_channel(b, corners.is_used), samples));
  walk_end(b, &walk);
  Value means = ir_div(b, carried[FIRST_TOTAL], grid.divisor);
  result(op, ir_convert(b, channels_from_last(b, means), regions.dtype));
}

static void lower_align_backward(Op *op) {
  Builder *b = op->b;
  Regions regions;
  read_regions(op, &regions);
  if (builder_failed(b)) return;
  Grid grid = lay_grid(op, &regions);
  Value grad = ir_div(b, channels_to_last(b, load_wide(op, arg(op, "grad"))), grid.divisor);
  Dims shape = dims_pick(regions.images, DIMS(0, 2, 3, 1));
  Value carried[] = {[FIRST_TOTAL] = ir_full(b, regions.wide, shape, 0)};
  Walk walk = walk_begin(b, grid.points_along, carried, COUNT_OF(carried));
  Corners corners = find_corners(b, &regions, &grid, &walk);
  corners.places[0] = replace_where(b, ir_not(b, corners.is_used), -1, regions.image);
  carried[FIRST_TOTAL] =
      add_to_pixels(b, carried[FIRST_TOTAL], corners.places, 3, ir_mul(b, grad, corners.weights));
  walk_end(b, &walk);
  result(op, ir_convert(b, channels_from_last(b, carried[FIRST_TOTAL]), regions.dtype));
}

/* ---- roi_pool: the largest whole pixel ---- */

/* As C's round, where halves go away from zero. */
static Value nearest_pixel(Builder *b, Value x) {
  Value whole = round_toward_zero(b, x);
  return ir_add(b, whole, round_toward_zero(b, times(b, ir_sub(b, x, whole), 2)));
}

static Value within_image(Builder *b, Value x, Value size) {
  x = ir_min(b, keep_where(b, is_above(b, x, 0), x), ir_convert(b, size, dtype_of(b, x)));
  return ir_convert(b, x, TT_I32);
}

static void lower_pool(Op *op) {
  Builder *b = op->b;
  Regions regions;
  read_regions(op, &regions);
  if (builder_failed(b)) return;
  Value firsts[2], lengths[2];
  for (int i = 0; i < 2; i++) {
    Value low = nearest_pixel(b, regions.low[i]), numbers = bin_numbers(b, &regions, i);
    Value length = at_least(b, plus(b, ir_sub(b, nearest_pixel(b, regions.high[i]), low), 1), 1);
    Value size = divide_by_count(b, length, (double)regions.bins.at[1 + i]);
    Value first = ir_add(b, ir_floor(b, ir_mul(b, numbers, size)), low);
    Value end = ir_add(b, ir_ceil(b, ir_mul(b, plus(b, numbers, 1), size)), low);
    firsts[i] = within_image(b, first, regions.sizes[i]);
    lengths[i] = ir_sub(b, within_image(b, end, regions.sizes[i]), firsts[i]);
  }
  enum { LARGEST = FIRST_TOTAL, ITS_PLACE };
  Value images = channels_to_last(b, load(op, arg(op, "input")));
  Value carried[] = {[LARGEST] = full_bins(b, &regions, regions.wide, -FLT_MAX),
                     [ITS_PLACE] = full_bins(b, &regions, TT_I32, -1)};
  Walk walk = walk_begin(b, lengths, carried, COUNT_OF(carried));
  Value y = ir_add(b, firsts[0], walk.point[0]), x = ir_add(b, firsts[1], walk.point[1]);
  Value pixels = take_pixels(b, images, (Value[]){regions.image, y, x}, 3);
  pixels = ir_convert(b, pixels, regions.wide);
  Value wins = ir_and(b, for_each_channel(b, walk.is_in_bin), ir_gt(b, pixels, carried[LARGEST]));
  Value place = ir_add(b, ir_mul(b, y, regions.sizes[1]), x);
  carried[LARGEST] = ir_select(b, wins, pixels, carried[LARGEST]);
  carried[ITS_PLACE] = ir_select(b, wins, for_each_channel(b, place), carried[ITS_PLACE]);
  walk_end(b, &walk);
  Value has_pixels = is_above(b, ir_min(b, lengths[0], lengths[1]), 0);
  Value largest = keep_where(b, for_each_channel(b, has_pixels), carried[LARGEST]);
  result(op, ir_convert(b, channels_from_last(b, largest), regions.dtype));
  result(op, channels_from_last(b, carried[ITS_PLACE]));
}

static void lower_pool_backward(Op *op) {
  Builder *b = op->b;
  Regions regions;
  read_regions(op, &regions);
  Arg *argmax = arg(op, "argmax");
  require_dtype(op, argmax, TT_I32);
  require_shape(op, argmax, pooled_shape(&regions));
  if (builder_failed(b)) return;
  /* An empty bin has the place -1, which makes its row or its column out of range. */
  Value place = load(op, argmax), width = regions.sizes[1];
  Value places[] = {for_each_channel(b, regions.image),
                    positions_along(b, regions.images.at[1], 1, 4), ir_div(b, place, width),
                    ir_rem(b, place, width)};
  Value sums = add_to_pixels(b, ir_full(b, regions.wide, regions.images, 0), places,
                             COUNT_OF(places), load_wide(op, arg(op, "grad")));
  result(op, ir_convert(b, sums, regions.dtype));
}

const Rule regions_rules[] = {
    {"torchvision::roi_align", lower_align},
    {"torchvision::_roi_align_backward", lower_align_backward},
    {"torchvision::roi_pool", lower_pool},
    {"torchvision::_roi_pool_backward", lower_pool_backward},
    {0},
};
