/* Convolutions for XLA's CPU compiler, written out as slices, sums and matrix products. */
#include "ir/rewrite/cpu_convolutions.h"

/* The largest windows that are written out element by element. */
enum { MAX_TAPS = 64, MAX_OUTPUTS = 9 };

/* A smaller kernel is not worth the compile time of its patches. */
enum { MIN_KERNEL_ELEMENTS = 1 << 14 };

static int64_t area_of(Dims shape) { return dims_product(spatial_sizes(shape)); }

static Value padded(Builder *b, Value input, const Convolution *settings) {
  Dims none = DIMS(0, 0), interior = none;
  for (int i = 0; i < settings->input_dilation.count; i++)
    interior = dims_append(interior, settings->input_dilation.at[i] - 1);
  Value stored = stored_in_order(b, input);
  Value x = ir_pad(b, stored, ir_like(b, input, 0), dims_concat(none, settings->pad_low),
                   dims_concat(none, settings->pad_high), interior);
  return x == stored ? x : stored_in_order(b, x);
}

/* A lattice of `sizes` points, `steps` apart. It begins at the tap-th point, in row-major order,
 * of another lattice, whose points are `tap_steps` apart. */
static Value lattice(Builder *b, Value x, Dims sizes, Dims steps, Dims tap_sizes, Dims tap_steps,
                     int64_t tap) {
  Dims limits = shape_of(b, x), starts = dims_filled(limits.count, 0);
  for (int i = sizes.count - 1; i >= 0; i--) {
    starts.at[2 + i] = tap % tap_sizes.at[i] * tap_steps.at[i];
    limits.at[2 + i] = starts.at[2 + i] + (sizes.at[i] - 1) * steps.at[i] + 1;
    tap /= tap_sizes.at[i];
  }
  return ir_slice(b, x, starts, limits, dims_concat(DIMS(1, 1), steps));
}

/* What one tap meets of a padded input, for each output. */
static Value seen_by_tap(Builder *b, const Plain *plain, Value x, int64_t tap) {
  return lattice(b, x, spatial_sizes(plain->output_shape), plain->settings.strides,
                 spatial_sizes(shape_of(b, plain->kernel)), plain->settings.kernel_dilation, tap);
}

Value depthwise_by_taps(Builder *b, const Plain *plain) {
  Dims shape = plain->output_shape, kernel = shape_of(b, plain->kernel);
  int64_t taps = area_of(kernel), groups = plain->settings.feature_groups;
  if (groups == 1 || kernel.at[1] != 1 || kernel.at[0] != groups || taps > MAX_TAPS) return 0;
  Value x = padded(b, plain->input, &plain->settings), total = 0;
  Value weights = ir_reshape(b, plain->kernel, DIMS(groups, taps));
  for (int64_t tap = 0; tap < taps; tap++) {
    Value weight = ir_squeeze(b, ir_narrow(b, weights, 1, tap, 1), 1);
    Value term = ir_mul(b, seen_by_tap(b, plain, x, tap), ir_broadcast(b, weight, shape, DIMS(1)));
    total = tap ? ir_add(b, total, term) : term;
  }
  return stored_in_order(b, total);
}

/* The int32 coordinates, [points, axes], of a lattice that starts at zero. */
static Value coordinates(Builder *b, Dims sizes, Dims steps) {
  int64_t points = dims_product(sizes);
  int32_t *table = builder_scratch(b, (size_t)(points * sizes.count) * sizeof *table);
  if (!table) return 0;
  for (int64_t point = 0; point < points; point++)
    for (int64_t i = sizes.count - 1, rest = point; i >= 0; rest /= sizes.at[i--])
      table[point * sizes.count + i] = (int32_t)(rest % sizes.at[i] * steps.at[i]);
  return ir_literal(b, TT_I32, DIMS(points, sizes.count), table);
}

/* The gradient of a depthwise kernel, with one sum for each of its elements. The windows are a
 * gather, which is fused into the sums, so one loop serves a kernel of any size. */
Value depthwise_by_outputs(Builder *b, const Plain *plain) {
  const Convolution *settings = &plain->settings;
  Dims kernel = shape_of(b, plain->kernel), outputs = spatial_sizes(plain->output_shape);
  int64_t groups = settings->batch_groups, count = dims_product(outputs);
  if (groups == 1 || size_of(b, plain->input, 0) != groups || kernel.at[0] != groups) return 0;
  Dims extents = DIMS(kernel.at[1], groups), steps = DIMS(1, 1, 1), pieces = NO_DIMS;
  Dims split = DIMS(kernel.at[1], groups, count);
  int64_t summed = 1;
  for (int i = 0; i < outputs.count; i++) {
    int64_t size = kernel.at[2 + i], piece = fused_sum_length(size);
    extents = dims_append(extents, (size - 1) * settings->kernel_dilation.at[i] + 1);
    steps = dims_append(steps, settings->kernel_dilation.at[i]);
    split = dims_concat(split, DIMS(size / piece, piece));
    pieces = dims_append(pieces, split.count - 1);
    summed *= piece;
  }
  /* Or the partial sums would need far more memory than the image. */
  if (count > 4 * summed || count > 4 * MAX_TAPS || 3 + 2 * outputs.count >= TT_MAX_RANK) return 0;
  Indexing indexing = {.window_axes = dims_remove(dims_range(0, kernel.count + 1), 2),
                       .indexed_axes = dims_range(2, kernel.count),
                       .index_vector_axis = 1};
  Value x = padded(b, ir_swap_axes(b, plain->input, 0, 1), settings);
  Value seen = ir_gather(b, x, coordinates(b, outputs, settings->strides), &indexing, extents);
  seen = ir_slice(b, seen, dims_filled(steps.count, 0), shape_of(b, seen), steps);
  Value grad = stored_in_order(b, ir_swap_axes(b, plain->kernel, 0, 1));
  Value terms = ir_mul(b, seen, ir_unsqueeze(b, grad, 2));
  Value sums = materialized(b, ir_reduce(b, PRIM_ADD, ir_reshape(b, terms, split), pieces));
  sums = ir_reduce(b, PRIM_ADD, sums, dims_complement(DIMS(1, 2), rank_of(b, sums)));
  return ir_reshape(b, sums, plain->output_shape);
}

/* [groups, m, k] by [groups, k, n], or by [groups, n, k]. */
static Value product(Builder *b, Value left, Value right, bool is_right_transposed) {
  Value operands[] = {left, right};
  bool has_groups = size_of(b, left, 0) > 1;
  for (int i = 0; !has_groups && i < 2; i++) operands[i] = ir_squeeze(b, operands[i], 0);
  DotAxes axes = {dims_range(0, has_groups), dims_range(0, has_groups), DIMS(has_groups + 1),
                  DIMS(has_groups + is_right_transposed)};
  Value plain = ir_dot(b, operands[0], operands[1], &axes, dtype_of(b, left));
  return node_at(b, plain).prim == PRIM_DOT ? place_dot_on_cpu(b, node_at(b, plain)) : plain;
}

static Value from_features_first(Builder *b, Value sums, Dims shape) {
  Dims features_first = dims_concat(DIMS(shape.at[1], shape.at[0]), spatial_sizes(shape));
  return ir_swap_axes(b, ir_reshape(b, sums, features_first), 0, 1);
}

/* For groups of a few channels. Each tap's weights multiply the whole image, and the products are
 * shifted and added. */
Value by_shifted_products(Builder *b, const Plain *plain) {
  enum { MAX_CHANNELS = 8, MAX_GROUP_TAPS = 9, MAX_STORED_PRODUCTS = 1 << 24 };
  Dims kernel = shape_of(b, plain->kernel);
  int64_t groups = plain->settings.feature_groups, taps = area_of(kernel);
  if (groups == 1 || kernel.at[1] > MAX_CHANNELS || taps > MAX_GROUP_TAPS ||
      numel_of(b, plain->input) / kernel.at[1] / groups * kernel.at[0] * taps > MAX_STORED_PRODUCTS)
    return 0;
  Value x = padded(b, ir_swap_axes(b, plain->input, 0, 1), &plain->settings), total = 0;
  Dims image = dims_remove(shape_of(b, x), 0);
  Value weights =
      ir_swap_axes(b, ir_reshape(b, plain->kernel, DIMS(kernel.at[0], kernel.at[1], taps)), 1, 2);
  Value products =
      product(b, ir_reshape(b, weights, DIMS(groups, kernel.at[0] / groups * taps, kernel.at[1])),
              ir_reshape(b, x, DIMS(groups, kernel.at[1], dims_product(image))), false);
  products = ir_reshape(b, products, dims_concat(DIMS(kernel.at[0], taps), image));
  for (int64_t tap = 0; tap < taps; tap++) {
    Value term = seen_by_tap(b, plain, ir_squeeze(b, ir_narrow(b, products, 1, tap, 1), 1), tap);
    total = tap ? ir_add(b, total, term) : term;
  }
  return stored_in_order(b, ir_swap_axes(b, total, 0, 1));
}

/* Moves one tap's products, [N, spatial axes..., features], to the outputs that they belong to. */
static Value shifted_by_tap(Builder *b, const Plain *plain, Value products, int64_t tap) {
  const Convolution *settings = &plain->settings;
  Dims low = dims_filled(rank_of(b, products), 0), high = low, interior = low;
  for (int i = low.count - 3; i >= 0; i--) {
    int64_t size = size_of(b, plain->kernel, 2 + i), period = settings->input_dilation.at[i];
    interior.at[1 + i] = period - 1;
    low.at[1 + i] = settings->pad_low.at[i] - tap % size * settings->kernel_dilation.at[i];
    high.at[1 + i] = plain->output_shape.at[2 + i] - low.at[1 + i] -
                     ((size_of(b, products, 1 + i) - 1) * period + 1);
    /* The tap may miss every output. */
    if (low.at[1 + i] >= plain->output_shape.at[2 + i] ||
        high.at[1 + i] >= plain->output_shape.at[2 + i])
      return ir_like(b, products, 0);
    tap /= size;
  }
  return ir_pad(b, products, ir_like(b, products, 0), low, high, interior);
}

/* An input's gradient takes the kernel transposed and flipped, and for a small image that copy
 * costs more than the products. Here the image multiplies the kernel as it is stored. */
Value by_overlapping_products(Builder *b, const Plain *plain) {
  enum { MAX_SHIFTS = 9, KERNEL_TO_PRODUCTS = 2 };
  const Convolution *settings = &plain->settings;
  Dims kernel = shape_of(b, plain->kernel), image = dims_remove(shape_of(b, plain->input), 1);
  int64_t taps = area_of(kernel), places = dims_product(image);
  if (node_at(b, plain->kernel).prim != PRIM_TRANSPOSE || taps == 1 || taps > MAX_SHIFTS ||
      settings->feature_groups * settings->batch_groups * dims_product(settings->strides) > 1 ||
      dims_product(kernel) < MIN_KERNEL_ELEMENTS || KERNEL_TO_PRODUCTS * places > kernel.at[1] ||
      !places || kernel.count >= TT_MAX_RANK)
    return 0;
  Value flipped = ir_swap_axes(b, plain->kernel, 0, 1), total = 0;
  if (node_at(b, flipped).prim != PRIM_REVERSE) return 0;
  Value weights = ir_reverse(b, flipped, dims_range(2, kernel.count));
  Value rows = stored_in_order(b, ir_move_axis(b, plain->input, 1, kernel.count - 1));
  Value products =
      product(b, ir_reshape(b, rows, DIMS(1, places, kernel.at[1])),
              ir_reshape(b, weights, DIMS(1, kernel.at[1], kernel.at[0] * taps)), false);
  products = ir_reshape(b, products, dims_concat(image, DIMS(kernel.at[0], taps)));
  for (int64_t tap = 0; tap < taps; tap++) {
    Value own =
        ir_squeeze(b, ir_narrow(b, products, kernel.count, taps - 1 - tap, 1), kernel.count);
    Value term = shifted_by_tap(b, plain, own, tap);
    total = tap ? ir_add(b, total, term) : term;
  }
  total = ir_expand(b, total, dims_append(dims_remove(plain->output_shape, 1), kernel.at[0]));
  return stored_in_order(b, ir_move_axis(b, stored_in_order(b, total), kernel.count - 1, 1));
}

/* One product of the kernel, as it is stored, with every window's elements. It suits a window of
 * one element, and patches that are smaller than the kernel, which the compiler would transpose. */
Value by_patches(Builder *b, const Plain *plain) {
  Dims shape = plain->output_shape, kernel = shape_of(b, plain->kernel);
  int64_t taps = area_of(kernel), places = dims_product(shape) / shape.at[1];
  int64_t groups = plain->settings.feature_groups;
  bool is_small = area_of(shape_of(b, plain->input)) < taps || places <= shape.at[1];
  bool suits = taps == 1 ? dims_product(plain->settings.input_dilation) == 1
                         : is_small && dims_product(kernel) >= MIN_KERNEL_ELEMENTS;
  if (!suits || taps > MAX_TAPS || plain->settings.batch_groups > 1) return 0;
  Value x = padded(b, ir_swap_axes(b, plain->input, 0, 1), &plain->settings), seen[MAX_TAPS];
  for (int tap = 0; tap < taps; tap++)
    seen[tap] = ir_unsqueeze(b, seen_by_tap(b, plain, x, tap), 1);
  Value patches = stored_in_order(b, ir_concat(b, seen, (int)taps, 1));
  int64_t depth = kernel.at[1] * taps;
  Value sums = product(b, ir_reshape(b, plain->kernel, DIMS(groups, kernel.at[0] / groups, depth)),
                       ir_reshape(b, patches, DIMS(groups, depth, places)), false);
  return stored_in_order(b, from_features_first(b, sums, shape));
}

/* A kernel's gradient in the same way, which leaves it in the order in which a kernel is stored. */
Value by_patches_of_outputs(Builder *b, const Plain *plain) {
  Dims shape = plain->output_shape, kernel = shape_of(b, plain->kernel);
  int64_t count = area_of(shape), depth = dims_product(kernel) / kernel.at[0];
  int64_t groups = plain->settings.batch_groups;
  bool suits = count == 1 || (dims_product(shape) >= MIN_KERNEL_ELEMENTS && depth <= kernel.at[0]);
  if (!suits || count > MAX_OUTPUTS || plain->settings.feature_groups > 1) return 0;
  Value x = padded(b, plain->input, &plain->settings), seen[MAX_OUTPUTS];
  for (int i = 0; i < count; i++)
    seen[i] = ir_unsqueeze(b,
                           lattice(b, x, spatial_sizes(kernel), plain->settings.kernel_dilation,
                                   spatial_sizes(shape), plain->settings.strides, i),
                           1);
  Value patches = stored_in_order(b, ir_concat(b, seen, (int)count, 1));
  Value grad = stored_in_order(b, plain->kernel);
  Value sums = product(b, ir_reshape(b, grad, DIMS(groups, kernel.at[0] / groups, depth)),
                       ir_reshape(b, patches, DIMS(groups, shape.at[0] * count, depth)), true);
  return from_features_first(b, sums, shape);
}
