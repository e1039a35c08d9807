/* Pooling over the last two or three axes; a rule's variant says how many. */
#include "ops/lib/layers.h"
#include "ops/lib/sliding.h"
#include "ops/lib/taps.h"

/* The gradient of a maximum is a scatter only where more windows than this share an element. */
enum { MAX_OVERLAPS = 16 };

/* The largest window whose elements are compared one by one. */
enum { MAX_UNROLLED = 27 };

typedef struct Pool {
  Arg *self;
  Dims leading; /* the batch, if any, and the channels */
  Sliding sliding;
  bool is_regular; /* otherwise only the sizes of `sliding` are set */
} Pool;

static Dims pooled_shape(const Pool *pool) {
  return dims_concat(pool->leading, pool->sliding.output);
}

static void read_input(Op *op, Pool *pool) {
  Arg *self = arg(op, "self");
  int count = op->rule->variant, rank = self->shape.count;
  *pool = (Pool){self};
  REQUIRE(op, rank == count + 1 || rank == count + 2,
          "%s: non-empty %dD or %dD (batch mode) tensor expected for input, but got %s",
          op->rule->name, count + 1, count + 2, dims_text(self->shape).text);
  pool->leading = dims_slice(self->shape, 0, rank - count);
  pool->sliding.input = dims_slice(self->shape, rank - count, rank);
  REQUIRE(op, dims_product(pool->sliding.input) > 0,
          "%s: Expected input to have non-zero size for non-batch dimensions, but got %s",
          op->rule->name, dims_text(self->shape).text);
  DECLINE_UNLESS(op, dims_product(pool->sliding.input) < INT32_MAX, "a plane is too large");
  REQUIRE_KIND(op, self->dtype, KIND_REAL);
}

static void require_channels(Op *op, const Pool *pool) {
  REQUIRE(op, pool->leading.count < 2 || pool->leading.at[1] > 0,
          "%s: Expected input to have non-zero size for non-batch dimensions, but got %s",
          op->rule->name, dims_text(pool->self->shape).text);
}

static void require_outputs(Op *op, const Pool *pool) {
  REQUIRE(op, dims_product(pool->sliding.output) > 0,
          "Expected grad_output to have non-zero size for non-batch dimensions");
}

static void read_windows(Op *op, Pool *pool) {
  read_input(op, pool);
  Sliding *sliding = &pool->sliding;
  int count = op->rule->variant;
  sliding->kernel = expanded_ints_arg(op, "kernel_size", count, NO_DIMS);
  sliding->stride = expanded_ints_arg(op, "stride", count, sliding->kernel);
  sliding->padding = expanded_ints_arg(op, "padding", count, NO_DIMS);
  sliding->dilation = expanded_ints_arg(op, "dilation", count, dims_filled(count, 1));
  REQUIRE(op, !dims_contain(sliding->stride, 0), "stride should not be zero");
  check_sliding(op, sliding);
  REQUIRE(op, pool->leading.at[pool->leading.count - 1] > 0,
          "Expected %dD or %dD input to have non-zero size for non-batch dimensions, but got %s",
          count + 1, count + 2, dims_text(pool->self->shape).text);
  for (int i = 0; i < count; i++) {
    REQUIRE(
        op, sliding->padding.at[i] <= sliding->kernel.at[i] / 2,
        "pad should be at most half of effective kernel size, but got pad=%s and kernel_size=%s",
        dims_text(sliding->padding).text, dims_text(sliding->kernel).text);
    sliding->output =
        dims_append(sliding->output, sliding_count(sliding, i, bool_arg(op, "ceil_mode", false)));
    REQUIRE(op, sliding->output.at[i] > 0,
            "Given input size: %s and kernel size: %s. Output size is too small",
            dims_text(pool->self->shape).text, dims_text(sliding->kernel).text);
    /* A stride past the end changes nothing, but would size the gradient's tiles. */
    int64_t padded = sliding->input.at[i] + 2 * sliding->padding.at[i];
    if (sliding->stride.at[i] > padded) sliding->stride.at[i] = padded;
  }
  pool->is_regular = true;
}

/* Where the output divides the input, adaptive windows are ordinary ones. */
static void read_adaptive(Op *op, Pool *pool) {
  read_input(op, pool);
  REQUIRE_KIND(op, pool->self->dtype, KIND_FLOAT);
  Sliding *sliding = &pool->sliding;
  int count = op->rule->variant;
  Dims grad_shape = arg(op, "grad_output")->shape;
  sliding->output = has_parameter(op, "output_size")
                        ? ints_arg(op, "output_size")
                        : dims_slice(grad_shape, pool->leading.count, grad_shape.count);
  REQUIRE(op, sliding->output.count == count, "%s: output_size must have %d elements",
          op->rule->name, count);
  pool->is_regular = true;
  for (int i = 0; i < count; i++) {
    int64_t output = sliding->output.at[i];
    REQUIRE(op, output >= 0,
            "%s: elements of output_size must be greater than or equal to 0 but received %s",
            op->rule->name, dims_text(sliding->output).text);
    if (output == 0 || sliding->input.at[i] % output)
      pool->is_regular = false;
    else
      sliding->kernel = dims_append(sliding->kernel, sliding->input.at[i] / output);
  }
  sliding->stride = sliding->kernel;
  sliding->padding = dims_filled(count, 0);
  sliding->dilation = dims_filled(count, 1);
}

static void read_pool(Op *op, Pool *pool) {
  (has_parameter(op, "kernel_size") ? read_windows : read_adaptive)(op, pool);
}

/* One window over the whole plane is a plain reduction, whose size may vary in a bounded program.
 */
static bool is_global(const Pool *pool) {
  const Sliding *sliding = &pool->sliding;
  return pool->is_regular && dims_equal(sliding->kernel, sliding->input) &&
         dims_equal(sliding->padding, dims_filled(sliding->input.count, 0)) &&
         dims_product(sliding->dilation) == 1;
}

static Dims plane_axes(const Pool *pool) {
  return dims_range(pool->leading.count, pool->leading.count + pool->sliding.input.count);
}

static Value reduce_windows(Builder *b, const Pool *pool, Prim combiner, Value x) {
  if (is_global(pool)) return ir_reduce_keepdim(b, combiner, x, plane_axes(pool));
  Window window = sliding_window(&pool->sliding, rank_of(b, x));
  return ir_reduce_window(b, combiner, x, &window);
}

static Value load_pooled(Op *op, const Pool *pool, const char *name, DType dtype) {
  require_shape(op, arg(op, name), pooled_shape(pool));
  return load_as(op, arg(op, name), dtype);
}

static Value load_pooled_grad(Op *op, const Pool *pool) {
  require_dtype(op, arg(op, "grad_output"), pool->self->dtype);
  return load_pooled(op, pool, "grad_output", dtype_opmath(pool->self->dtype));
}

static Taps adaptive_taps(Op *op, const Pool *pool, int axis) {
  int64_t inputs = pool->sliding.input.at[axis], outputs = pool->sliding.output.at[axis];
  int64_t width = outputs ? inputs / outputs + (inputs % outputs ? 2 : 0) : 1;
  Taps taps = taps_create(op, inputs, outputs, width);
  for (int64_t output = 0; output < taps.outputs; output++) {
    int64_t start = output * inputs / outputs,
            end = ((output + 1) * inputs + outputs - 1) / outputs;
    for (int64_t source = start; source < end; source++)
      taps_add(&taps, output, source, 1 / (double)(end - start));
  }
  return taps;
}

/* How many windows along this axis may cover one element. */
static int64_t overlaps(const Sliding *sliding, int axis) {
  return (sliding_extent(sliding, axis) - 1) / sliding->stride.at[axis] + 1;
}

static Dims overlap_counts(const Sliding *sliding) {
  Dims counts = NO_DIMS;
  for (int i = 0; i < sliding->input.count; i++) counts = dims_append(counts, overlaps(sliding, i));
  return counts;
}

/* The padded input as tiles of one stride: [leading..., tiles, stride, tiles, stride, ...]. Window
 * n starts at tile n, so that a pooled value reaches its elements by a broadcast, which fuses. */
static Dims tiled_shape(const Pool *pool) {
  const Sliding *sliding = &pool->sliding;
  Dims shape = pool->leading;
  for (int i = 0; i < sliding->input.count; i++) {
    int64_t stride = sliding->stride.at[i];
    shape = dims_concat(
        shape, DIMS((sliding->input.at[i] + sliding->padding.at[i] - 1) / stride + 1, stride));
  }
  return shape;
}

/* Gives each tile the value of one window: of its own for `choice` 0, and of earlier ones for the
 * other choices below the product of the overlaps. */
static Value to_tiles(Builder *b, const Pool *pool, Value pooled, int64_t choice, double filler) {
  const Sliding *sliding = &pool->sliding;
  Dims shape = tiled_shape(pool), axes = dims_range(0, pool->leading.count);
  Dims low = dims_filled(axes.count, 0), high = low;
  for (int i = 0; i < sliding->input.count; i++) {
    int64_t axis = pool->leading.count + 2 * i, shift = choice % overlaps(sliding, i);
    axes = dims_append(axes, axis);
    low = dims_append(low, shift);
    high = dims_append(high, shape.at[axis] - sliding->output.at[i] - shift);
    choice /= overlaps(sliding, i);
  }
  return ir_broadcast(b, ir_pad(b, pooled, ir_like(b, pooled, filler), low, high, NO_DIMS), shape,
                      axes);
}

static Value from_tiles(Builder *b, const Pool *pool, Value tiles) {
  Dims shape = pool->leading;
  for (int axis = pool->leading.count; axis < rank_of(b, tiles); axis += 2)
    shape = dims_append(shape, size_of(b, tiles, axis) * size_of(b, tiles, axis + 1));
  Value x = ir_reshape(b, tiles, shape);
  for (int i = 0; i < pool->sliding.input.count; i++)
    x = ir_narrow(b, x, pool->leading.count + i, pool->sliding.padding.at[i],
                  pool->sliding.input.at[i]);
  return x;
}

static Value tile_positions(Builder *b, const Pool *pool) {
  const Sliding *sliding = &pool->sliding;
  Dims shape = tiled_shape(pool);
  shape = dims_slice(shape, pool->leading.count, shape.count);
  Value positions = ir_int(b, TT_I32, 0);
  for (int i = 0; i < sliding->input.count; i++) {
    Value starts = times(b, ir_iota(b, TT_I32, shape, 2 * i), (double)sliding->stride.at[i]);
    Value coordinates = plus(b, ir_add(b, starts, ir_iota(b, TT_I32, shape, 2 * i + 1)),
                             (double)-sliding->padding.at[i]);
    positions = ir_add(b, times(b, positions, (double)sliding->input.at[i]), coordinates);
  }
  return positions;
}

/* ---- Averages ---- */

static Value window_divisors(Op *op, const Pool *pool, DType dtype) {
  Builder *b = op->b;
  const Sliding *sliding = &pool->sliding;
  bool counts_padding = bool_arg(op, "count_include_pad", true);
  if (is_given(arg(op, "divisor_override"))) {
    int64_t divisor = int_arg(op, "divisor_override", 1);
    return divisor ? ir_int(b, dtype, divisor)
                   : builder_fail(b, TT_RUNTIME_ERROR, "divisor must be not zero");
  }
  Value divisors = ir_int(b, TT_I32, 1);
  int64_t common = 1;
  for (int i = 0; i < sliding->input.count; i++) {
    int64_t padding = sliding->padding.at[i], counted = counts_padding ? padding : 0;
    if (counted == padding && sliding_overhang(sliding, i) <= counted) {
      common *= sliding->kernel.at[i];
      continue;
    }
    Value windows = positions_along(b, sliding->output.at[i], i, sliding->input.count);
    Value start = plus(b, times(b, windows, (double)sliding->stride.at[i]), (double)-padding);
    Value end = ir_min(b, plus(b, start, (double)sliding->kernel.at[i]),
                       ir_int(b, TT_I32, sliding->input.at[i] + counted));
    divisors = ir_mul(b, divisors, ir_sub(b, end, ir_max(b, start, ir_int(b, TT_I32, -counted))));
  }
  return rank_of(b, divisors) ? times(b, ir_convert(b, divisors, dtype), (double)common)
                              : ir_int(b, dtype, common);
}

static void lower_average(Op *op) {
  Builder *b = op->b;
  Pool pool;
  read_pool(op, &pool);
  for (int i = 0; op->rule->variant == 3 && i < pool.sliding.kernel.count && pool.is_regular; i++)
    REQUIRE(op, pool.sliding.kernel.at[i] <= pool.sliding.input.at[i],
            "input image %s smaller than kernel size %s", dims_text(pool.sliding.input).text,
            dims_text(pool.sliding.kernel).text);
  if (builder_failed(b)) return;
  Value x = load_wide(op, pool.self);
  if (pool.is_regular) {
    x = ir_div(b, reduce_windows(b, &pool, PRIM_ADD, x),
               window_divisors(op, &pool, dtype_of(b, x)));
  } else {
    REQUIRE_KIND(op, pool.self->dtype, KIND_FLOAT);
    for (int i = 0; i < pool.sliding.input.count; i++) {
      Taps taps = adaptive_taps(op, &pool, i);
      x = taps_apply(op, &taps, x, pool.leading.count + i);
    }
  }
  result_as(op, x, pool.self);
}

/* For each input element, the sum over the windows that cover it. */
static Value sum_covering_windows(Builder *b, const Pool *pool, Value pooled) {
  const Sliding *sliding = &pool->sliding;
  if (is_global(pool)) return ir_expand(b, pooled, pool->self->shape);
  if (dims_equal(sliding->kernel, sliding->stride))
    return from_tiles(b, pool, to_tiles(b, pool, pooled, 0, 0));
  Dims low = dims_filled(pool->leading.count, 0), high = low, interior = low;
  for (int i = 0; i < sliding->input.count; i++) {
    low = dims_append(low, sliding->kernel.at[i] - 1 - sliding->padding.at[i]);
    high = dims_append(high, sliding->kernel.at[i] - 1 - sliding_overhang(sliding, i));
    interior = dims_append(interior, sliding->stride.at[i] - 1);
  }
  Window window = {.sizes = dims_concat(dims_filled(pool->leading.count, 1), sliding->kernel)};
  return ir_reduce_window(b, PRIM_ADD,
                          ir_pad(b, pooled, ir_like(b, pooled, 0), low, high, interior), &window);
}

static void lower_average_backward(Op *op) {
  Builder *b = op->b;
  Pool pool;
  read_pool(op, &pool);
  Value grad = load_pooled_grad(op, &pool);
  if (builder_failed(b)) return;
  if (pool.is_regular) {
    grad = sum_covering_windows(b, &pool,
                                ir_div(b, grad, window_divisors(op, &pool, dtype_of(b, grad))));
  } else {
    require_outputs(op, &pool);
    for (int i = 0; i < pool.sliding.input.count; i++) {
      Taps forward = adaptive_taps(op, &pool, i), taps = taps_transposed(op, &forward);
      grad = taps_apply(op, &taps, grad, pool.leading.count + i);
    }
  }
  result_as(op, grad, pool.self);
}

/* ---- Maxima. An index is an element's position in its flattened plane. ---- */

static Value plane_positions(Builder *b, Dims plane) {
  Value positions = ir_iota(b, TT_I32, plane, 0);
  for (int i = 1; i < plane.count; i++)
    positions = ir_add(b, times(b, positions, (double)plane.at[i]), ir_iota(b, TT_I32, plane, i));
  return positions;
}

/* Combines (value, index) pairs in any order: the last NaN wins, or else the first maximum. */
static Value argmax_block(Builder *b, DType dtype, Value *out_initial) {
  out_initial[0] = ir_identity(b, PRIM_MAX, dtype);
  out_initial[1] = ir_identity(b, PRIM_MIN, TT_I32);
  Value pairs[4];
  Value block = ir_scalar_block(b, (DType[]){dtype, TT_I32, dtype, TT_I32}, 4, pairs);
  Value best = pairs[0], next = pairs[2], is_later = ir_gt(b, pairs[3], pairs[1]);
  Value wins = ir_select(b, is_later, ir_gt(b, next, best), ir_ge(b, next, best));
  if (dtype_is(dtype, KIND_FLOAT))
    wins = ir_select(b, ir_eq(b, next, next), wins, ir_or(b, is_later, ir_eq(b, best, best)));
  Value winner[] = {ir_select(b, wins, next, best), ir_select(b, wins, pairs[3], pairs[1])};
  return ir_block_end(b, block, winner, 2);
}

static void result_maxima(Op *op, const Pool *pool, Value values, Value indices) {
  result_as(op, values, pool->self);
  result_formatted(op, ir_convert(op->b, indices, TT_I64), suggested_format(pool->self));
}

/* From each window of a padded tensor, the element that is `tap`-th in row-major order. */
static Value window_elements(Builder *b, const Sliding *sliding, Value padded, int64_t tap) {
  int rank = rank_of(b, padded), first = rank - sliding->input.count;
  Dims starts = dims_filled(rank, 0), limits = shape_of(b, padded);
  for (int i = sliding->input.count - 1; i >= 0; i--) {
    starts.at[first + i] = tap % sliding->kernel.at[i] * sliding->dilation.at[i];
    limits.at[first + i] =
        starts.at[first + i] + (sliding->output.at[i] - 1) * sliding->stride.at[i] + 1;
    tap /= sliding->kernel.at[i];
  }
  return ir_slice(b, padded, starts, limits, dims_concat(dims_filled(first, 1), sliding->stride));
}

static Value pad_for_windows(Builder *b, const Sliding *sliding, Value x, Value filler) {
  Window window = sliding_window(sliding, rank_of(b, x));
  return ir_pad(b, x, filler, window.pad_low, window.pad_high, NO_DIMS);
}

/* Slices and selects become one kernel on a TPU, where a reduction of pairs fuses with nothing. */
static Value unrolled_indices(Builder *b, const Sliding *sliding, Value x) {
  Value positions =
      pad_for_windows(b, sliding, plane_positions(b, sliding->input), ir_int(b, TT_I32, -1));
  bool starts_in_padding = !dims_equal(sliding->padding, dims_filled(sliding->padding.count, 0));
  x = pad_for_windows(b, sliding, x, ir_identity(b, PRIM_MAX, dtype_of(b, x)));
  Value best = window_elements(b, sliding, x, 0),
        indices = window_elements(b, sliding, positions, 0);
  for (int64_t tap = 1; tap < dims_product(sliding->kernel); tap++) {
    Value next = window_elements(b, sliding, x, tap);
    Value wins = ir_or(b, ir_gt(b, next, best), is_nan(b, next));
    if (starts_in_padding) wins = ir_or(b, wins, is_below(b, indices, 0));
    best = ir_select(b, wins, next, best);
    indices = ir_select(b, wins, window_elements(b, sliding, positions, tap), indices);
  }
  return ir_expand(b, indices, shape_of(b, best));
}

static Value reduced_indices(Builder *b, const Pool *pool, Value x) {
  const Sliding *sliding = &pool->sliding;
  Window window = sliding_window(sliding, rank_of(b, x));
  Value pairs[] = {x, ir_expand(b, plane_positions(b, sliding->input), shape_of(b, x))}, initial[2],
        best[2];
  Value block = argmax_block(b, dtype_of(b, x), initial);
  if (is_global(pool))
    ir_reduce_many(b, pairs, initial, 2, plane_axes(pool), block, best);
  else
    ir_reduce_window_many(b, pairs, initial, 2, &window, block, best);
  return ir_reshape(b, best[1], pooled_shape(pool));
}

/* The values come from a plain reduction, so that nothing is spent on indices that nobody reads. */
static void regular_maxima(Op *op, const Pool *pool) {
  Builder *b = op->b;
  Value x = load(op, pool->self), values = reduce_windows(b, pool, PRIM_MAX, x);
  bool is_small = dims_product(pool->sliding.kernel) <= MAX_UNROLLED && !is_global(pool);
  result_maxima(op, pool, values,
                is_small ? unrolled_indices(b, &pool->sliding, x) : reduced_indices(b, pool, x));
}

/* Both are [leading..., output, window, output, window, ...]. */
static void listed_maxima(Op *op, const Pool *pool, Value values, Value positions) {
  Builder *b = op->b;
  Dims axes = NO_DIMS;
  for (int i = 0; i < pool->sliding.input.count; i++)
    axes = dims_append(axes, pool->leading.count + 2 * i + 1);
  Value pairs[] = {values, ir_expand(b, positions, shape_of(b, values))}, initial[2], best[2];
  Value block = argmax_block(b, pool->self->dtype, initial);
  ir_reduce_many(b, pairs, initial, 2, axes, block, best);
  result_maxima(op, pool, best[0], best[1]);
}

/* Adds one axis's [..., output, window] coordinates to the positions of the axes before it. */
static Value extend_positions(Builder *b, Value positions, int64_t size, Value coordinates) {
  positions = ir_reshape(b, positions, dims_concat(shape_of(b, positions), DIMS(1, 1)));
  return ir_add(b, times(b, positions, (double)size), coordinates);
}

/* A short window repeats its first element, which changes no maximum. */
static void adaptive_maxima(Op *op, const Pool *pool) {
  Builder *b = op->b;
  Value x = load(op, pool->self), positions = ir_int(b, TT_I32, 0);
  for (int i = 0; i < pool->sliding.input.count; i++) {
    Taps taps = adaptive_taps(op, pool, i);
    if (builder_failed(b)) return;
    for (int64_t output = 0; output < taps.outputs; output++)
      while (taps.counts[output] < taps.width)
        taps_add(&taps, output, taps.sources[output * taps.width], 1);
    Value sources = ir_literal(b, TT_I32, DIMS(taps.outputs, taps.width), taps.sources);
    x = ir_take(b, x, pool->leading.count + 2 * i, sources);
    positions = extend_positions(b, positions, taps.inputs, sources);
  }
  listed_maxima(op, pool, x, positions);
}

static void lower_maximum(Op *op) {
  Pool pool;
  read_pool(op, &pool);
  require_channels(op, &pool);
  if (builder_failed(op->b)) return;
  (pool.is_regular ? regular_maxima : adaptive_maxima)(op, &pool);
}

static Value flatten_planes(Builder *b, const Pool *pool, Value x) {
  Dims shape = shape_of(b, x);
  int64_t size = dims_product(dims_slice(shape, pool->leading.count, shape.count));
  return ir_reshape(b, x, dims_append(pool->leading, size));
}

static Value scatter_to_planes(Builder *b, const Pool *pool, Prim combiner, Value x, Value indices,
                               Dims plane) {
  Value zeros = ir_full(b, dtype_of(b, x), dims_append(pool->leading, dims_product(plane)), 0);
  Value filled = ir_put_along(b, combiner, zeros, pool->leading.count,
                              flatten_planes(b, pool, indices), flatten_planes(b, pool, x));
  return ir_reshape(b, filled, dims_concat(pool->leading, plane));
}

/* Each element collects from those of its windows that chose it. */
static Value collect_from_windows(Builder *b, const Pool *pool, Value grad, Value indices,
                                  int64_t choices) {
  Value positions = tile_positions(b, pool), total = 0;
  /* Fused with their uses, the indices would be found again for each element and each window. */
  if (choices > 1) ir_barrier(b, (Value[]){indices}, 1, &indices);
  for (int64_t choice = 0; choice < choices; choice++) {
    Value is_chosen = ir_eq(b, to_tiles(b, pool, indices, choice, -1), positions);
    Value share = keep_where(b, is_chosen, to_tiles(b, pool, grad, choice, 0));
    total = choice ? ir_add(b, total, share) : share;
  }
  /* XLA would move the reshape up to the broadcasts, and then write each of them out in full. */
  ir_barrier(b, (Value[]){total}, 1, &total);
  return from_tiles(b, pool, total);
}

static void result_maximum_grad(Op *op, const Pool *pool) {
  Builder *b = op->b;
  require_dtype(op, arg(op, "indices"), TT_I64);
  Value grad = load_pooled_grad(op, pool), indices = load_pooled(op, pool, "indices", TT_I32);
  if (builder_failed(b)) return;
  if (is_global(pool)) {
    Value is_chosen = ir_eq(b, indices, plane_positions(b, pool->sliding.input));
    result_as(op, keep_where(b, is_chosen, grad), pool->self);
    return;
  }
  int64_t choices = pool->is_regular ? dims_product(overlap_counts(&pool->sliding)) : INT64_MAX;
  result_as(op,
            choices <= MAX_OVERLAPS
                ? collect_from_windows(b, pool, grad, indices, choices)
                : scatter_to_planes(b, pool, PRIM_ADD, grad, indices, pool->sliding.input),
            pool->self);
}

static void lower_maximum_backward(Op *op) {
  Pool pool;
  read_pool(op, &pool);
  require_outputs(op, &pool);
  result_maximum_grad(op, &pool);
}

static void read_fractional(Op *op, Pool *pool) {
  read_input(op, pool);
  require_channels(op, pool);
  Sliding *sliding = &pool->sliding;
  int count = op->rule->variant;
  sliding->kernel = ints_arg(op, "kernel_size");
  sliding->output = ints_arg(op, "output_size");
  REQUIRE(op, sliding->kernel.count == count && sliding->output.count == count,
          "%s: %s must either be a single int or a tuple of %d ints", op->rule->name,
          sliding->kernel.count == count ? "output_size" : "kernel_size", count);
  static const char *const sides[] = {"time", "height", "width"};
  for (int i = 0; i < count; i++) {
    int64_t kernel = sliding->kernel.at[i], output = sliding->output.at[i];
    REQUIRE(op, kernel > 0 && output >= 0,
            "%s: kernel size must be greater than zero, and output size not negative",
            op->rule->name);
    /* PyTorch leaves one element more to spare in three dimensions than in two. */
    REQUIRE(op, output <= sliding->input.at[i] - kernel + (count == 2),
            "%s: pool size %s too large relative to input %s %" PRId64, op->rule->name,
            dims_text(sliding->kernel).text, sides[3 - count + i], sliding->input.at[i]);
  }
}

/* Where each window starts, as [leading..., output], from one sample for each plane. */
static Value fractional_starts(Builder *b, const Sliding *sliding, int axis, Value samples) {
  int64_t last = sliding->input.at[axis] - sliding->kernel.at[axis],
          outputs = sliding->output.at[axis];
  Value step = ir_like(b, samples, outputs > 1 ? (double)last / (double)(outputs - 1) : 0);
  Value windows = ir_iota(b, TT_I32, DIMS(outputs), 0);
  Value offsets = ir_mul(b, ir_add(b, ir_convert(b, windows, dtype_of(b, samples)), samples), step);
  Value starts =
      ir_sub(b, ir_convert(b, offsets, TT_I32), ir_convert(b, ir_mul(b, samples, step), TT_I32));
  return ir_select(b, ir_eq(b, windows, ir_int(b, TT_I32, outputs - 1)), ir_int(b, TT_I32, last),
                   starts);
}

static Value load_samples(Op *op, const Pool *pool) {
  Arg *samples = arg(op, "random_samples");
  Dims needed = dims_concat(dims_filled(2 - pool->leading.count, 1),
                            dims_append(pool->leading, op->rule->variant));
  require_dtype(op, samples, pool->self->dtype);
  if (samples->shape.at[0] < needed.at[0] ||
      !dims_equal(dims_remove(samples->shape, 0), dims_remove(needed, 0)))
    builder_fail(op->b, TT_RUNTIME_ERROR, "Expect _random_samples to have size %s, but got %s",
                 dims_text(needed).text, dims_text(samples->shape).text);
  Value used = ir_narrow(op->b, load_wide(op, samples), 0, 0, needed.at[0]);
  return ir_reshape(op->b, used, dims_append(pool->leading, op->rule->variant));
}

static void lower_fractional(Op *op) {
  Builder *b = op->b;
  Pool pool;
  read_fractional(op, &pool);
  REQUIRE_KIND(op, pool.self->dtype, KIND_FLOAT);
  int count = op->rule->variant, first = pool.leading.count;
  Value samples = load_samples(op, &pool), positions = ir_full(b, TT_I32, pool.leading, 0);
  for (int i = 0; i < count; i++) {
    /* PyTorch orders a plane's samples (width, height), but a volume's (time, height, width). */
    Value starts = fractional_starts(b, &pool.sliding, i,
                                     ir_narrow(b, samples, first, count == 2 ? 1 - i : i, 1));
    Dims shape = dims_concat(dims_concat(pool.leading, dims_filled(2 * i, 1)),
                             DIMS(pool.sliding.output.at[i], 1));
    Value coordinates = ir_add(b, ir_reshape(b, starts, shape),
                               ir_iota(b, TT_I32, DIMS(pool.sliding.kernel.at[i]), 0));
    positions = extend_positions(b, positions, pool.sliding.input.at[i], coordinates);
  }
  Value values = ir_take_along(b, flatten_planes(b, &pool, load(op, pool.self)), first,
                               flatten_planes(b, &pool, positions));
  listed_maxima(op, &pool, ir_reshape(b, values, shape_of(b, positions)), positions);
}

static void lower_fractional_backward(Op *op) {
  Pool pool;
  read_fractional(op, &pool);
  result_maximum_grad(op, &pool);
}

static void lower_unpool(Op *op) {
  Builder *b = op->b;
  Pool pool;
  read_input(op, &pool);
  Arg *indices = arg(op, "indices");
  Dims plane = ints_arg(op, "output_size"), stride = ints_arg(op, "stride");
  ignore_args(op, "padding");
  REQUIRE(op, indices->dtype == TT_I64, "elements in indices should be type int64 but got: %s",
          dtype_name(indices->dtype));
  REQUIRE(op, plane.count == op->rule->variant,
          "There should be exactly %d elements in output_size, but got %d elements.",
          op->rule->variant, plane.count);
  require_shape(op, indices, pool.self->shape);
  require_channels(op, &pool);
  for (int i = 0; i < plane.count; i++) {
    REQUIRE(op, plane.at[i] >= 0,
            "output_size must contain non-negative spatial dimensions, but got %s",
            dims_text(plane).text);
    REQUIRE(op, i >= stride.count || stride.at[i] > 0,
            "strides should be greater than zero, but got stride: %s", dims_text(stride).text);
  }
  DECLINE_UNLESS(op, dims_product(plane) < INT32_MAX, "a plane is too large");
  Value places = load(op, indices);
  if (dims_product(plane))
    require_on_device(op, is_between(b, places, 0, dims_product(plane)), TT_RUNTIME_ERROR,
                      "Found an invalid max index (output volumes are of size %s)",
                      dims_text(plane).text);
  result_as(op,
            scatter_to_planes(b, &pool, SCATTER_REPLACE, load(op, pool.self),
                              ir_convert(b, places, TT_I32), plane),
            pool.self);
}

#define IN_2D_AND_3D(prefix, suffix, lower) \
  {prefix "2d" suffix, lower, 2}, {prefix "3d" suffix, lower, 3}

const Rule pooling_rules[] = {
    IN_2D_AND_3D("avg_pool", "", lower_average),
    IN_2D_AND_3D("avg_pool", "_backward", lower_average_backward),
    IN_2D_AND_3D("_adaptive_avg_pool", "", lower_average),
    IN_2D_AND_3D("_adaptive_avg_pool", "_backward", lower_average_backward),
    IN_2D_AND_3D("adaptive_avg_pool", "", lower_average),
    {"adaptive_avg_pool3d_backward", lower_average_backward, 3},
    IN_2D_AND_3D("max_pool", "_with_indices", lower_maximum),
    IN_2D_AND_3D("max_pool", "_with_indices_backward", lower_maximum_backward),
    IN_2D_AND_3D("adaptive_max_pool", "", lower_maximum),
    IN_2D_AND_3D("adaptive_max_pool", "_backward", lower_maximum_backward),
    IN_2D_AND_3D("fractional_max_pool", "", lower_fractional),
    IN_2D_AND_3D("fractional_max_pool", "_backward", lower_fractional_backward),
    IN_2D_AND_3D("max_unpool", "", lower_unpool),
    {0},
};
