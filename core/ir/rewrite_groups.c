/* Grouped convolutions for XLA's CPU compiler. It runs a depthwise one as a tiny convolution for
 * each channel, and expands batch groups into a masked product of all pairs of groups. */
#include "ir/rewrite.h"

/* The largest window that is written out element by element. */
enum { MOST_TAPS = 9 };

/* A convolution whose operands and result are in the plain layout. */
typedef struct Grouped {
  Value input, kernel;
  Convolution settings;
  Dims output_shape;
} Grouped;

static Dims spatial_sizes(Dims shape) { return dims_slice(shape, 2, shape.count); }

static Value padded_input(Builder *b, const Grouped *grouped) {
  Dims none = DIMS(0, 0), interior = none;
  const Convolution *settings = &grouped->settings;
  for (int i = 0; i < settings->input_dilation.count; i++)
    interior = dims_append(interior, settings->input_dilation.at[i] - 1);
  return ir_pad(b, grouped->input, ir_like(b, grouped->input, 0),
                dims_concat(none, settings->pad_low), dims_concat(none, settings->pad_high),
                interior);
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

static Value depthwise_by_taps(Builder *b, const Grouped *grouped) {
  Dims shape = grouped->output_shape, window = spatial_sizes(shape_of(b, grouped->kernel));
  Value padded = padded_input(b, grouped), total = 0;
  Value weights = ir_reshape(b, grouped->kernel, DIMS(shape.at[1], dims_product(window)));
  for (int64_t tap = 0; tap < dims_product(window); tap++) {
    Value seen = lattice(b, padded, spatial_sizes(shape), grouped->settings.strides, window,
                         grouped->settings.kernel_dilation, tap);
    Value weight = ir_squeeze(b, ir_narrow(b, weights, 1, tap, 1), 1);
    Value term = ir_mul(b, seen, ir_broadcast(b, weight, shape, DIMS(1)));
    total = tap ? ir_add(b, total, term) : term;
  }
  return total;
}

/* The gradient of a depthwise kernel: one sum for each of its few elements. */
static Value depthwise_by_outputs(Builder *b, const Grouped *grouped) {
  Dims outputs = spatial_sizes(grouped->output_shape),
       window = spatial_sizes(shape_of(b, grouped->kernel));
  Value padded = padded_input(b, grouped), sums[MOST_TAPS];
  int count = (int)dims_product(outputs);
  for (int i = 0; i < count; i++) {
    Value seen = lattice(b, padded, window, grouped->settings.kernel_dilation, outputs,
                         grouped->settings.strides, i);
    sums[i] = ir_unsqueeze(
        b,
        ir_reduce(b, PRIM_ADD, ir_mul(b, seen, grouped->kernel), dims_range(1, window.count + 2)),
        1);
  }
  return ir_reshape(b, ir_concat(b, sums, count, 1), grouped->output_shape);
}

static Value by_feature_groups(Builder *b, const Grouped *grouped) {
  Dims shape = shape_of(b, grouped->input), spatial = spatial_sizes(shape);
  Convolution settings = grouped->settings;
  int64_t groups = settings.batch_groups, batch = shape.at[0] / groups;
  Value split =
      ir_reshape(b, grouped->input, dims_concat(DIMS(groups, batch, shape.at[1]), spatial));
  Value input = ir_reshape(b, ir_swap_axes(b, split, 0, 1),
                           dims_concat(DIMS(batch, groups * shape.at[1]), spatial));
  settings.feature_groups = groups;
  settings.batch_groups = 1;
  return ir_convolution(b, input, grouped->kernel, &settings, dtype_of(b, input));
}

static bool has_few_taps(Dims shape) { return dims_product(spatial_sizes(shape)) <= MOST_TAPS; }

/* Zero where the convolution is best left as it is. */
static Value faster_form(Builder *b, const Grouped *grouped) {
  Dims input = shape_of(b, grouped->input), kernel = shape_of(b, grouped->kernel);
  int64_t groups = grouped->settings.batch_groups;
  if (groups > 1) {
    bool is_depthwise = input.at[0] == groups && kernel.at[0] == groups;
    return (is_depthwise && has_few_taps(grouped->output_shape) ? depthwise_by_outputs
                                                                : by_feature_groups)(b, grouped);
  }
  bool is_depthwise = kernel.at[1] == 1 && kernel.at[0] == input.at[1];
  return is_depthwise && has_few_taps(kernel) ? depthwise_by_taps(b, grouped) : 0;
}

static Value plain_operand(Builder *b, const Node *node, int index, int layout) {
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
  if (settings.feature_groups * settings.batch_groups > 1 && dims_product(node_shape(&node)) &&
      numel_of(b, node.operands[1])) {
    Grouped grouped = {plain_operand(b, &node, 0, CONVOLUTION_INPUT_LAYOUT),
                       plain_operand(b, &node, 1, CONVOLUTION_KERNEL_LAYOUT), settings,
                       dims_pick(node_shape(&node), layout)};
    faster = faster_form(b, &grouped);
  }
  if (!faster) return compute_in(b, node, dtype_opmath(node.dtype));
  return ir_convert(b, ir_transpose(b, faster, dims_inverse(layout)), node.dtype);
}
