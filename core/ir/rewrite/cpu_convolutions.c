/* Convolutions for XLA's CPU compiler. It runs a depthwise one as a tiny convolution for each
 * channel, expands batch groups into a masked product of all pairs of groups, and where the image
 * is smaller than the window swaps the two, at 50 times the cost. */
#include "ir/rewrite/rewrite.h"

/* The largest window that is written out element by element. */
enum { MAX_TAPS = 9, MAX_PATCH_TAPS = 49 };

/* A smaller kernel is not worth the compile time of its patches. */
enum { MIN_KERNEL_ELEMENTS = 1 << 14 };

/* Below this, the extra convolutions cost more to compile than they save. */
enum { MIN_PRODUCTS_FOR_PHASES = 1 << 22 };

/* A convolution whose operands and result are in the plain layout. */
typedef struct Plain {
  Value input, kernel;
  Convolution settings;
  Dims output_shape;
} Plain;

static Dims spatial_sizes(Dims shape) { return dims_slice(shape, 2, shape.count); }

static Value padded_input(Builder *b, const Plain *plain) {
  Dims none = DIMS(0, 0), interior = none;
  const Convolution *settings = &plain->settings;
  for (int i = 0; i < settings->input_dilation.count; i++)
    interior = dims_append(interior, settings->input_dilation.at[i] - 1);
  return ir_pad(b, plain->input, ir_like(b, plain->input, 0), dims_concat(none, settings->pad_low),
                dims_concat(none, settings->pad_high), interior);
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

static Value depthwise_by_taps(Builder *b, const Plain *plain) {
  Dims shape = plain->output_shape, window = spatial_sizes(shape_of(b, plain->kernel));
  Value padded = padded_input(b, plain), total = 0;
  Value weights = ir_reshape(b, plain->kernel, DIMS(shape.at[1], dims_product(window)));
  for (int64_t tap = 0; tap < dims_product(window); tap++) {
    Value seen = lattice(b, padded, spatial_sizes(shape), plain->settings.strides, window,
                         plain->settings.kernel_dilation, tap);
    Value weight = ir_squeeze(b, ir_narrow(b, weights, 1, tap, 1), 1);
    Value term = ir_mul(b, seen, ir_broadcast(b, weight, shape, DIMS(1)));
    total = tap ? ir_add(b, total, term) : term;
  }
  return total;
}

/* The gradient of a depthwise kernel: one sum for each of its few elements. */
static Value depthwise_by_outputs(Builder *b, const Plain *plain) {
  Dims outputs = spatial_sizes(plain->output_shape),
       window = spatial_sizes(shape_of(b, plain->kernel));
  Value padded = padded_input(b, plain), sums[MAX_TAPS];
  int count = (int)dims_product(outputs);
  for (int i = 0; i < count; i++) {
    Value seen = lattice(b, padded, window, plain->settings.kernel_dilation, outputs,
                         plain->settings.strides, i);
    sums[i] = ir_unsqueeze(
        b, ir_reduce(b, PRIM_ADD, ir_mul(b, seen, plain->kernel), dims_range(1, window.count + 2)),
        1);
  }
  return ir_reshape(b, ir_concat(b, sums, count, 1), plain->output_shape);
}

static Value by_feature_groups(Builder *b, const Plain *plain) {
  Dims shape = shape_of(b, plain->input), spatial = spatial_sizes(shape);
  Convolution settings = plain->settings;
  int64_t groups = settings.batch_groups, batch = shape.at[0] / groups;
  Value split = ir_reshape(b, plain->input, dims_concat(DIMS(groups, batch, shape.at[1]), spatial));
  Value input = ir_reshape(b, ir_swap_axes(b, split, 0, 1),
                           dims_concat(DIMS(batch, groups * shape.at[1]), spatial));
  settings.feature_groups = groups;
  settings.batch_groups = 1;
  return ir_convolution(b, input, plain->kernel, &settings, dtype_of(b, input));
}

/* One product of the kernel, as it is stored, with every window's elements. */
static Value by_patches(Builder *b, const Plain *plain) {
  Dims shape = plain->output_shape, kernel = shape_of(b, plain->kernel);
  Dims window = spatial_sizes(kernel);
  Value padded = ir_swap_axes(b, padded_input(b, plain), 0, 1), seen[MAX_PATCH_TAPS];
  int taps = (int)dims_product(window);
  for (int tap = 0; tap < taps; tap++)
    seen[tap] = ir_unsqueeze(b,
                             lattice(b, padded, spatial_sizes(shape), plain->settings.strides,
                                     window, plain->settings.kernel_dilation, tap),
                             1);
  int64_t depth = kernel.at[1] * taps, places = dims_product(shape) / shape.at[1];
  Value sums = ir_matmul_exact(b, ir_reshape(b, plain->kernel, DIMS(kernel.at[0], depth)),
                               ir_reshape(b, ir_concat(b, seen, taps, 1), DIMS(depth, places)));
  Dims features_first = dims_concat(DIMS(shape.at[1], shape.at[0]), spatial_sizes(shape));
  return ir_swap_axes(b, ir_reshape(b, sums, features_first), 0, 1);
}

/* A kernel's gradient in the same way, which leaves it in the order in which a kernel is stored. */
static Value by_patches_of_outputs(Builder *b, const Plain *plain) {
  Dims shape = plain->output_shape, kernel = shape_of(b, plain->kernel);
  Dims outputs = spatial_sizes(shape);
  Value padded = padded_input(b, plain), seen[MAX_PATCH_TAPS];
  int count = (int)dims_product(outputs);
  for (int i = 0; i < count; i++)
    seen[i] =
        ir_unsqueeze(b,
                     lattice(b, padded, spatial_sizes(kernel), plain->settings.kernel_dilation,
                             outputs, plain->settings.strides, i),
                     1);
  int64_t depth = dims_product(kernel) / kernel.at[0];
  Value patches = ir_reshape(b, ir_concat(b, seen, count, 1), DIMS(shape.at[0] * count, depth));
  Value sums = ir_matmul_exact(b, ir_reshape(b, plain->kernel, DIMS(kernel.at[0], depth)),
                               ir_swap_axes(b, patches, 0, 1));
  Dims features_first = dims_concat(DIMS(shape.at[1], shape.at[0]), outputs);
  return ir_swap_axes(b, ir_reshape(b, sums, features_first), 0, 1);
}

static bool suits_patches_of_outputs(Dims kernel, Dims output) {
  return dims_product(spatial_sizes(output)) <= MAX_TAPS &&
         dims_product(output) >= MIN_KERNEL_ELEMENTS &&
         dims_product(kernel) / kernel.at[0] <= kernel.at[0];
}

/* Also where the patches are smaller than the kernel, which the compiler would transpose. */
static bool suits_patches(Dims input, Dims kernel, Dims output) {
  int64_t taps = dims_product(spatial_sizes(kernel));
  return taps <= MAX_PATCH_TAPS && dims_product(kernel) >= MIN_KERNEL_ELEMENTS &&
         (dims_product(spatial_sizes(input)) < taps ||
          dims_product(output) / output.at[1] <= output.at[1]);
}

static Value by_phases_on_every_axis(Builder *b, const Plain *plain);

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
  return ir_reshape(b, by_phases_on_every_axis(b, &plain), shape);
}

/* A transposed convolution, or a strided one's gradient, has zeros between the input's elements.
 * The compiler would store and multiply them all. An output meets real elements only with the taps
 * of one phase: those whose positions leave the same remainder by the period. */
static Value by_phases(Builder *b, const Plain *plain, int i) {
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

static Value by_phases_on_every_axis(Builder *b, const Plain *plain) {
  const Convolution *settings = &plain->settings;
  for (int i = 0; i < settings->input_dilation.count; i++)
    if (settings->input_dilation.at[i] > 1 && settings->strides.at[i] == 1 &&
        settings->kernel_dilation.at[i] == 1)
      return by_phases(b, plain, i);
  return ir_convolution(b, plain->input, plain->kernel, settings, dtype_of(b, plain->input));
}

static bool suits_phases(const Plain *plain, Dims kernel) {
  double terms = (double)dims_product(dims_remove(kernel, 0));
  return dims_product(plain->settings.input_dilation) > 1 && kernel.count < TT_MAX_RANK &&
         terms * (double)dims_product(plain->output_shape) >= MIN_PRODUCTS_FOR_PHASES;
}

static bool has_few_taps(Dims shape) { return dims_product(spatial_sizes(shape)) <= MAX_TAPS; }

/* Zero where the convolution is best left as it is. */
static Value faster_form(Builder *b, const Plain *plain) {
  Dims input = shape_of(b, plain->input), kernel = shape_of(b, plain->kernel);
  int64_t groups = plain->settings.batch_groups;
  if (groups > 1) {
    bool is_depthwise = input.at[0] == groups && kernel.at[0] == groups;
    return (is_depthwise && has_few_taps(plain->output_shape) ? depthwise_by_outputs
                                                              : by_feature_groups)(b, plain);
  }
  if (plain->settings.feature_groups == 1) {
    if (suits_patches(input, kernel, plain->output_shape)) return by_patches(b, plain);
    if (suits_patches_of_outputs(kernel, plain->output_shape))
      return by_patches_of_outputs(b, plain);
  } else if (kernel.at[1] == 1 && kernel.at[0] == input.at[1] && has_few_taps(kernel)) {
    return depthwise_by_taps(b, plain);
  }
  return suits_phases(plain, kernel) ? by_phases_on_every_axis(b, plain) : 0;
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
  Value faster = 0;
  if (rewrites_for_speed() && dims_product(node_shape(&node)) && numel_of(b, node.operands[1])) {
    Plain plain = {in_plain_layout(b, &node, 0, CONVOLUTION_INPUT_LAYOUT),
                   in_plain_layout(b, &node, 1, CONVOLUTION_KERNEL_LAYOUT), settings,
                   dims_pick(node_shape(&node), layout)};
    faster = faster_form(b, &plain);
  }
  if (!faster) return compute_in(b, node, dtype_opmath(node.dtype));
  return ir_convert(b, ir_transpose(b, faster, dims_inverse(layout)), node.dtype);
}
