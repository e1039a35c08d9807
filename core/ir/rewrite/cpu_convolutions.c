/* Convolutions for XLA's CPU compiler. Its library is near the peak only on a dense one over two
 * axes. It runs a depthwise one as a tiny convolution for each channel, expands batch groups into a
 * masked product of all pairs of groups, takes ten times too long over three axes, and where the
 * image is smaller than the window swaps the two, at 50 times the cost. */
#include "ir/rewrite/cpu_convolutions.h"

/* Below this, the extra convolutions cost more to compile than they save. */
enum { MIN_PRODUCTS_TO_DIVIDE = 1 << 22 };

static Value fastest_form(Builder *b, const Plain *plain);

static bool is_worth_dividing(const Builder *b, const Plain *plain) {
  double terms = (double)dims_product(dims_remove(shape_of(b, plain->kernel), 0));
  return terms * (double)dims_product(plain->output_shape) >= MIN_PRODUCTS_TO_DIVIDE;
}

static Value stored_as(Builder *b, Value x, Dims order) {
  return ir_transpose(b, stored_in_order(b, ir_transpose(b, x, order)), dims_inverse(order));
}

/* The library wants features last. Left to itself, the compiler would fuse each transposition with
 * the ops around it, and none of those loops would be vectorised. */
static Value by_library(Builder *b, const Plain *plain) {
  Dims spatial = dims_range(2, rank_of(b, plain->input));
  Value input = stored_as(b, plain->input, dims_append(dims_insert(spatial, 0, 0), 1));
  Value kernel = stored_as(b, plain->kernel, dims_concat(spatial, DIMS(1, 0)));
  return stored_in_order(b, ir_convolution(b, input, kernel, &plain->settings, dtype_of(b, input)));
}

static Value by_feature_groups(Builder *b, const Plain *plain) {
  Dims shape = shape_of(b, plain->input), spatial = spatial_sizes(shape);
  int64_t groups = plain->settings.batch_groups, batch = shape.at[0] / groups;
  if (groups == 1) return 0;
  Plain grouped = *plain;
  Value split = ir_reshape(b, plain->input, dims_concat(DIMS(groups, batch, shape.at[1]), spatial));
  grouped.input = ir_reshape(b, ir_swap_axes(b, split, 0, 1),
                             dims_concat(DIMS(batch, groups * shape.at[1]), spatial));
  grouped.settings.feature_groups = groups;
  grouped.settings.batch_groups = 1;
  return by_library(b, &grouped);
}

static Value one_group(Builder *b, Value x, int axis, int64_t group, int64_t groups) {
  int64_t size = size_of(b, x, axis) / groups;
  return ir_narrow(b, x, axis, group * size, size);
}

/* The library takes twice as long over groups as over each by itself. */
static Value by_single_groups(Builder *b, const Plain *plain) {
  enum { MAX_GROUPS = 8 };
  int64_t groups = plain->settings.feature_groups * plain->settings.batch_groups;
  if (groups == 1 || groups > MAX_GROUPS || !is_worth_dividing(b, plain)) return 0;
  Plain single = *plain;
  single.settings.feature_groups = single.settings.batch_groups = 1;
  single.output_shape.at[1] /= groups;
  Value parts[MAX_GROUPS];
  for (int i = 0; i < groups; i++) {
    single.input = one_group(b, plain->input, plain->settings.feature_groups > 1, i, groups);
    single.kernel = one_group(b, plain->kernel, 0, i, groups);
    parts[i] = fastest_form(b, &single);
  }
  return stored_in_order(b, ir_concat(b, parts, (int)groups, 1));
}

/* ---- Three axes, as convolutions over two ---- */

/* Makes the first spatial axis the minor part of another axis. */
static Value with_depth_in(Builder *b, Value x, int axis) {
  Dims shape = shape_of(b, x);
  shape.at[axis] *= shape.at[2];
  return ir_reshape(b, ir_move_axis(b, x, 2, axis + 1), dims_remove(shape, 2));
}

static Value planes(Builder *b, Value x, int64_t first, int64_t count, int64_t step) {
  Dims shape = shape_of(b, x);
  return ir_slice(b, x, dims_replace(dims_filled(shape.count, 0), 2, first),
                  dims_replace(shape, 2, first + (count - 1) * step + 1),
                  dims_replace(dims_filled(shape.count, 1), 2, step));
}

/* One convolution for each plane of the window, with the outputs' planes in the batch. For a
 * kernel's gradient, one for each plane of the outputs, with the window's planes in the features.
 */
static Value by_planes(Builder *b, const Plain *plain) {
  enum { MAX_PLANES = 16 };
  const Convolution *settings = &plain->settings;
  Dims shape = plain->output_shape;
  int64_t taps = size_of(b, plain->kernel, 2), depth = shape.at[2];
  if (shape.count != 5 || (taps > MAX_PLANES && depth > MAX_PLANES) || !is_worth_dividing(b, plain))
    return 0;
  Plain flat = {.settings = *settings, .output_shape = dims_remove(shape, 2)};
  Dims *lists[] = {&flat.settings.strides, &flat.settings.pad_low, &flat.settings.pad_high,
                   &flat.settings.input_dilation, &flat.settings.kernel_dilation};
  for (int i = 0; i < COUNT_OF(lists); i++) *lists[i] = dims_remove(*lists[i], 0);
  Value x =
      ir_pad(b, stored_in_order(b, plain->input), ir_like(b, plain->input, 0),
             DIMS(0, 0, settings->pad_low.at[0], 0, 0), DIMS(0, 0, settings->pad_high.at[0], 0, 0),
             DIMS(0, 0, settings->input_dilation.at[0] - 1, 0, 0));
  int64_t stride = settings->strides.at[0], dilation = settings->kernel_dilation.at[0];
  if (depth < taps) {
    Value parts[MAX_PLANES];
    flat.kernel = with_depth_in(b, plain->kernel, 1);
    for (int i = 0; i < depth; i++) {
      flat.input = with_depth_in(b, planes(b, x, i * stride, taps, dilation), 1);
      parts[i] = ir_unsqueeze(b, fastest_form(b, &flat), 2);
    }
    return ir_concat(b, parts, (int)depth, 2);
  }
  Value total = 0;
  flat.output_shape.at[0] *= depth;
  for (int64_t tap = 0; tap < taps; tap++) {
    flat.input = with_depth_in(b, planes(b, x, tap * dilation, depth, stride), 0);
    flat.kernel = ir_squeeze(b, ir_narrow(b, plain->kernel, 2, tap, 1), 2);
    Value term = fastest_form(b, &flat);
    total = tap ? ir_add(b, total, term) : term;
  }
  Dims depth_second = dims_pick(shape, DIMS(0, 2, 1, 3, 4));
  return ir_swap_axes(b, ir_reshape(b, total, depth_second), 1, 2);
}

/* ---- An input with zeros between its elements ---- */

static int64_t floor_divide(int64_t x, int64_t y) { return x / y - (x % y < 0); }

/* `count` phases from `first` on, which have equally many taps. Each is a convolution of the input
 * as it is with every `period`-th tap. They are [N, features, phases, spatial axes...]. */
static Value some_phases(Builder *b, Plain plain, int i, int64_t period, int64_t first,
                         int64_t count) {
  int axis = 2 + i;
  Dims kernel = shape_of(b, plain.kernel), shape = dims_insert(plain.output_shape, 2, count);
  int64_t taps = (kernel.at[axis] - first + period - 1) / period;
  if (!taps) return ir_full(b, dtype_of(b, plain.input), shape, 0);
  Value weights = ir_pad_axis(b, plain.kernel, ir_like(b, plain.kernel, 0), axis, 0,
                              taps * period - kernel.at[axis]);
  weights = ir_reshape(b, weights, dims_insert(dims_replace(kernel, axis, period), axis, taps));
  weights = ir_move_axis(b, ir_narrow(b, weights, axis + 1, first, count), axis + 1, 1);
  plain.kernel = ir_reshape(
      b, weights, dims_replace(dims_replace(kernel, axis, taps), 0, kernel.at[0] * count));
  plain.settings.pad_high.at[i] = plain.output_shape.at[axis] + taps - 1 -
                                  size_of(b, plain.input, axis) - plain.settings.pad_low.at[i];
  plain.output_shape.at[1] *= count;
  return ir_reshape(b, fastest_form(b, &plain), shape);
}

/* A transposed convolution, or a strided one's gradient, has zeros between the input's elements.
 * The compiler would store and multiply them all. An output meets real elements only with the taps
 * of one phase: those whose positions leave the same remainder by the period. */
static Value by_phases_on_axis(Builder *b, const Plain *plain, int i) {
  int axis = 2 + i, part_count = 0;
  int64_t period = plain->settings.input_dilation.at[i], length = plain->output_shape.at[axis];
  int64_t lead = period - 1 - plain->settings.pad_low.at[i], skipped = floor_divide(lead, period);
  int64_t start = lead - skipped * period, longer = size_of(b, plain->kernel, axis) % period;
  Plain dense = *plain;
  dense.settings.input_dilation.at[i] = 1;
  dense.settings.pad_low.at[i] = -skipped;
  dense.output_shape.at[axis] = (start + length - 1) / period + 1;
  Value parts[2];
  if (longer) parts[part_count++] = some_phases(b, dense, i, period, 0, longer);
  parts[part_count++] = some_phases(b, dense, i, period, longer, period - longer);
  /* Successive outputs take the phases from the last to the first. */
  Value phases = ir_reverse(b, ir_concat(b, parts, part_count, 2), DIMS(2));
  dense.output_shape.at[axis] *= period;
  Value joined = ir_reshape(b, ir_move_axis(b, phases, 2, axis + 1), dense.output_shape);
  return ir_narrow(b, joined, axis, start, length);
}

static Value by_phases(Builder *b, const Plain *plain) {
  const Convolution *settings = &plain->settings;
  if (plain->output_shape.count >= TT_MAX_RANK || !is_worth_dividing(b, plain)) return 0;
  for (int i = 0; i < settings->input_dilation.count; i++)
    if (settings->input_dilation.at[i] > 1 && settings->strides.at[i] == 1 &&
        settings->kernel_dilation.at[i] == 1)
      return by_phases_on_axis(b, plain, i);
  return 0;
}

/* ---- The choice ---- */

static Value fastest_form(Builder *b, const Plain *plain) {
  static Value (*const forms[])(Builder *, const Plain *) = {
      depthwise_by_taps,  depthwise_by_outputs,  by_overlapping_products,
      by_patches,         by_patches_of_outputs, by_planes,
      by_single_groups,   by_feature_groups,     by_phases,
      by_shifted_products};
  Value y = 0;
  for (int i = 0; i < COUNT_OF(forms) && !y && !builder_failed(b); i++) y = forms[i](b, plain);
  return y ? y : by_library(b, plain);
}

static Value in_plain_layout(Builder *b, const Node *node, int index, int layout) {
  return ir_transpose(b, ir_convert(b, node->operands[index], dtype_opmath(node->dtype)),
                      node_list(node, layout));
}

Value place_convolution_on_cpu(Builder *b, Node node) {
  Convolution settings = {.strides = node_list(&node, WINDOW_STRIDES),
                          .pad_low = node_list(&node, WINDOW_LOW),
                          .pad_high = node_list(&node, WINDOW_HIGH),
                          .input_dilation = node_list(&node, WINDOW_BASE_DILATION),
                          .kernel_dilation = node_list(&node, WINDOW_DILATION),
                          .feature_groups = node_number(&node, CONVOLUTION_FEATURE_GROUPS),
                          .batch_groups = node_number(&node, CONVOLUTION_BATCH_GROUPS)};
  Dims layout = node_list(&node, CONVOLUTION_OUTPUT_LAYOUT);
  if (!rewrites_for_speed() || !dims_product(node_shape(&node)) || !numel_of(b, node.operands[1]))
    return compute_in(b, node, dtype_opmath(node.dtype));
  Plain plain = {in_plain_layout(b, &node, 0, CONVOLUTION_INPUT_LAYOUT),
                 in_plain_layout(b, &node, 1, CONVOLUTION_KERNEL_LAYOUT), settings,
                 dims_pick(node_shape(&node), layout)};
  return ir_convert(b, ir_transpose(b, fastest_form(b, &plain), dims_inverse(layout)), node.dtype);
}
