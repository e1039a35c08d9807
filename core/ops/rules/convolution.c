/* Convolutions. A transposed one is the input gradient of a plain one, so three forms serve all:
 * from the image to the features, from the features to the image, and from both to the kernel. */
#include "ops/lib/layers.h"
#include "ops/lib/sliding.h"

/* A rule's variant. The ops of the CPU's own kernels imply what `convolution` has arguments for. */
enum { GENERAL, KERNEL_PLAIN, KERNEL_TRANSPOSED, KERNEL_GROUPED };

typedef struct Layer {
  Arg *input, *weight;
  Sliding sliding; /* of the plain convolution, whichever way the layer runs */
  int64_t groups;
  bool is_transposed;
  Dims output_shape;
} Layer;

static Dims spatial_sizes(Dims shape) { return dims_slice(shape, 2, shape.count); }
static Dims swapped_layout(int rank) { return dims_concat(DIMS(1, 0), dims_range(2, rank)); }

static void check_channels(Op *op, const Layer *layer) {
  Dims input = layer->input->shape, weight = layer->weight->shape;
  REQUIRE(op, weight.at[0] >= layer->groups && weight.at[0] % layer->groups == 0,
          "Given groups=%" PRId64 ", expected weight to be at least and divisible by %" PRId64
          " at dimension 0, but got weight of size %s instead",
          layer->groups, layer->groups, dims_text(weight).text);
  int64_t channels = layer->is_transposed ? weight.at[0] : weight.at[1] * layer->groups;
  REQUIRE(op, input.at[1] == channels,
          "Given %s=%" PRId64 ", weight of size %s, expected input%s to have %" PRId64
          " channels, but got %" PRId64 " channels instead",
          layer->is_transposed ? "transposed" : "groups", layer->is_transposed ? 1 : layer->groups,
          dims_text(weight).text, dims_text(input).text, channels, input.at[1]);
}

static void size_plain(Op *op, Sliding *sliding) {
  sliding->output = sliding->input;
  for (int i = 0; i < sliding->input.count; i++) {
    sliding->output.at[i] = sliding_count(sliding, i, false);
    REQUIRE(op, sliding->output.at[i] > 0,
            "Input size per channel: %s, padding: %s. Kernel size: %s, dilation: %s. Kernel size "
            "can't be greater than actual input size",
            dims_text(sliding->input).text, dims_text(sliding->padding).text,
            dims_text(sliding->kernel).text, dims_text(sliding->dilation).text);
  }
}

static void size_transposed(Op *op, Sliding *sliding) {
  int count = sliding->input.count;
  Dims extra = expanded_ints_arg(op, "output_padding", count, dims_filled(count, 0));
  sliding->output = sliding->input;
  for (int i = 0; i < count; i++) {
    REQUIRE(op, extra.at[i] >= 0, "negative output_padding is not supported");
    REQUIRE(
        op, extra.at[i] < sliding->stride.at[i] || extra.at[i] < sliding->dilation.at[i],
        "output padding must be smaller than either stride or dilation, but got output_padding=%s",
        dims_text(extra).text);
    sliding->input.at[i] = (sliding->output.at[i] - 1) * sliding->stride.at[i] +
                           sliding_extent(sliding, i) - 2 * sliding->padding.at[i] + extra.at[i];
    REQUIRE(op, sliding->input.at[i] > 0,
            "Given input size per channel: %s. Output size is too small",
            dims_text(sliding->output).text);
  }
}

static void size_layer(Op *op, Layer *layer) {
  Dims input = layer->input->shape, weight = layer->weight->shape;
  Sliding *sliding = &layer->sliding;
  check_sliding(op, sliding);
  check_channels(op, layer);
  REQUIRE(op, dims_product(input) || !input.at[0] || !input.at[1],
          "Only zero batch or zero channel inputs are supported, but got input shape: %s",
          dims_text(input).text);
  (layer->is_transposed ? size_transposed : size_plain)(op, sliding);
  int64_t channels = layer->is_transposed ? weight.at[1] * layer->groups : weight.at[0];
  layer->output_shape = dims_concat(DIMS(input.at[0], input.at[1] ? channels : 0),
                                    layer->is_transposed ? sliding->input : sliding->output);
}

static void read_implied(Op *op, Layer *layer) {
  Dims input = layer->input->shape, weight = layer->weight->shape;
  DECLINE_UNLESS(op,
                 input.count == weight.count && weight.count > 2 && weight.at[1] > 0 &&
                     dims_equal(ints_arg(op, "kernel_size"), spatial_sizes(weight)),
                 "the input has no batch, or the weight has not the kernel's shape");
  if (op->rule->variant == KERNEL_GROUPED) layer->groups = input.at[1] / weight.at[1];
}

static void read_layer(Op *op, Layer *layer) {
  int variant = op->rule->variant;
  Arg *input = arg(op, variant == GENERAL ? "input" : "self"), *weight = arg(op, "weight");
  *layer = (Layer){input, weight, .groups = int_arg(op, "groups", 1),
                   .is_transposed = bool_arg(op, "transposed", variant == KERNEL_TRANSPOSED)};
  if (variant != GENERAL) read_implied(op, layer);
  ignore_args(op, "output_padding bias_sizes benchmark deterministic cudnn_enabled allow_tf32");
  int rank = weight->shape.count, count = rank - 2;
  REQUIRE(op, rank >= 3, "weight should have at least three dimensions");
  REQUIRE(op, layer->groups > 0, "non-positive groups is not supported");
  REQUIRE(op, input->shape.count == rank,
          "Expected %d-dimensional input for %d-dimensional weight %s, but got %d-dimensional "
          "input of size %s instead",
          rank, rank, dims_text(weight->shape).text, input->shape.count,
          dims_text(input->shape).text);
  REQUIRE(op, input->dtype == weight->dtype,
          "Input type (%s) and weight type (%s) should be the same", dtype_name(input->dtype),
          dtype_name(weight->dtype));
  Dims dilation = has_parameter(op, "dilation") ? NO_DIMS : dims_filled(count, 1);
  layer->sliding = (Sliding){.kernel = spatial_sizes(weight->shape),
                             .stride = expanded_ints_arg(op, "stride", count, NO_DIMS),
                             .padding = expanded_ints_arg(op, "padding", count, NO_DIMS),
                             .dilation = expanded_ints_arg(op, "dilation", count, dilation),
                             .input = spatial_sizes(input->shape)};
  size_layer(op, layer);
  REQUIRE_KIND(op, input->dtype, KIND_REAL);
}

static Value convolve(Builder *b, Value left, Value right, const Convolution *convolution) {
  return ir_convolution(b, left, right, convolution, dtype_opmath(dtype_of(b, left)));
}

static Dims overhangs(const Sliding *sliding) {
  Dims high = NO_DIMS;
  for (int i = 0; i < sliding->input.count; i++)
    high = dims_append(high, sliding_overhang(sliding, i));
  return high;
}

static Value to_features(Builder *b, const Layer *layer, Value image, Value kernel) {
  const Sliding *sliding = &layer->sliding;
  Convolution convolution = {.strides = sliding->stride,
                             .pad_low = sliding->padding,
                             .pad_high = sliding->padding,
                             .kernel_dilation = sliding->dilation,
                             .feature_groups = layer->groups};
  /* A transposed layer's output_padding may leave room for a window that it does not have. */
  if (layer->is_transposed) convolution.pad_high = overhangs(sliding);
  return convolve(b, image, kernel, &convolution);
}

/* From [groups * features, channels, ...] to [features, groups * channels, ...]. */
static Value regroup_kernel(Builder *b, Value kernel, int64_t groups) {
  if (groups == 1) return kernel;
  Dims shape = shape_of(b, kernel), spatial = spatial_sizes(shape);
  int64_t features = shape.at[0] / groups, channels = shape.at[1];
  Value split = ir_reshape(b, kernel, dims_concat(DIMS(groups, features, channels), spatial));
  return ir_reshape(b, ir_swap_axes(b, split, 0, 1),
                    dims_concat(DIMS(features, groups * channels), spatial));
}

static Value to_image(Builder *b, const Layer *layer, Value features, Value kernel) {
  const Sliding *sliding = &layer->sliding;
  int rank = rank_of(b, kernel);
  Convolution convolution = {.kernel_layout = swapped_layout(rank),
                             .input_dilation = sliding->stride,
                             .kernel_dilation = sliding->dilation,
                             .feature_groups = layer->groups};
  for (int i = 0; i < sliding->input.count; i++) {
    int64_t reach = sliding_extent(sliding, i) - 1;
    convolution.pad_low = dims_append(convolution.pad_low, reach - sliding->padding.at[i]);
    convolution.pad_high = dims_append(convolution.pad_high, reach - sliding_overhang(sliding, i));
  }
  Value flipped = ir_reverse(b, regroup_kernel(b, kernel, layer->groups), dims_range(2, rank));
  return convolve(b, features, flipped, &convolution);
}

/* The batch is what gets summed, so it takes the place of the channels. */
static Value to_kernel(Builder *b, const Layer *layer, Value image, Value features) {
  const Sliding *sliding = &layer->sliding;
  Dims layout = swapped_layout(rank_of(b, image));
  Convolution convolution = {layout,
                             layout,
                             layout,
                             .strides = sliding->dilation,
                             .pad_low = sliding->padding,
                             .pad_high = overhangs(sliding),
                             .kernel_dilation = sliding->stride,
                             .batch_groups = layer->groups};
  return convolve(b, image, features, &convolution);
}

static bool is_empty(const Layer *layer) { return dims_product(layer->output_shape) == 0; }

static void result_of_layer(Op *op, const Layer *layer, Value value) {
  TtMemoryFormat format = suggested_format(layer->input);
  if (format == TT_CONTIGUOUS) format = suggested_format(layer->weight);
  result_formatted(op, ir_convert(op->b, value, layer->input->dtype),
                   is_empty(layer) ? TT_CONTIGUOUS : format);
}

static void lower_convolution(Op *op) {
  Builder *b = op->b;
  Layer layer;
  read_layer(op, &layer);
  Arg *bias = arg(op, "bias");
  Dims shape = layer.output_shape;
  REQUIRE(op, !is_given(bias) || bias->dtype == layer.input->dtype,
          "Input type (%s) and bias type (%s) should be the same", dtype_name(layer.input->dtype),
          dtype_name(bias->dtype));
  REQUIRE(op, !is_given(bias) || !shape.at[1] || dims_equal(bias->shape, DIMS(shape.at[1])),
          "Given weight of size %s, expected bias to be 1-dimensional with %" PRId64
          " elements, but got bias of size %s instead",
          dims_text(layer.weight->shape).text, shape.at[1], dims_text(bias->shape).text);
  if (is_empty(&layer)) {
    result(op, ir_full(b, layer.input->dtype, shape, 0));
    return;
  }
  Value y = (layer.is_transposed ? to_image : to_features)(b, &layer, load(op, layer.input),
                                                           load(op, layer.weight));
  if (is_given(bias)) y = ir_add(b, y, vector_along(b, load_wide(op, bias), 1, shape.count));
  result_of_layer(op, &layer, y);
}

static Value input_grad(Op *op, const Layer *layer, Value grad) {
  if (is_empty(layer)) return ir_full(op->b, layer->input->dtype, layer->input->shape, 0);
  return (layer->is_transposed ? to_features : to_image)(op->b, layer, grad,
                                                         load(op, layer->weight));
}

static Value weight_grad(Op *op, const Layer *layer, Value grad) {
  if (is_empty(layer)) return ir_full(op->b, layer->weight->dtype, layer->weight->shape, 0);
  Value x = load(op, layer->input);
  return layer->is_transposed ? to_kernel(op->b, layer, grad, x) : to_kernel(op->b, layer, x, grad);
}

static Value bias_grad(Op *op, const Layer *layer, Value grad) {
  Builder *b = op->b;
  DType dtype = dtype_of(b, grad);
  if (!layer->input->shape.at[1]) return ir_full(b, dtype, DIMS(layer->weight->shape.at[0]), 0);
  Dims axes = dims_complement(DIMS(1), rank_of(b, grad));
  return ir_convert(b, ir_reduce(b, PRIM_ADD, ir_convert(b, grad, dtype_opmath(dtype)), axes),
                    dtype);
}

static void lower_convolution_backward(Op *op) {
  Layer layer;
  read_layer(op, &layer);
  Arg *grad_output = arg(op, "grad_output");
  require_shape(op, grad_output, layer.output_shape);
  require_dtype(op, grad_output, layer.input->dtype);
  if (builder_failed(op->b)) return;
  Value grad = load(op, grad_output);
  for (int i = 0; i < 3; i++)
    if (has_parameter(op, "output_mask") && !is_wanted(op, i))
      result_none(op);
    else if (i == 2)
      result(op, bias_grad(op, &layer, grad));
    else
      result_of_layer(op, &layer, (i ? weight_grad : input_grad)(op, &layer, grad));
}

/* The input is [time, batch, channels], and the kernel [width, channels, features]. */
static void lower_conv_tbc(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *weight = arg(op, "weight"), *bias = arg(op, "bias");
  REQUIRE(op, self->shape.count == 3, "Input must have 3 dims: time, batch, in_channel");
  REQUIRE(op, weight->shape.count == 3,
          "Weight tensor must have 3 dims: kernel_width, in_channels, out_channels.");
  REQUIRE(op, self->shape.at[2] == weight->shape.at[1],
          "Input dim 2 (input channels) is not == dim 1 in the weight tensor");
  require_shape(op, bias, DIMS(weight->shape.at[2]));
  require_dtype(op, weight, self->dtype);
  require_dtype(op, bias, self->dtype);
  Sliding sliding = {DIMS(weight->shape.at[0]), DIMS(1), DIMS(int_arg(op, "pad", 0)), DIMS(1),
                     DIMS(self->shape.at[0])};
  check_sliding(op, &sliding);
  REQUIRE_KIND(op, self->dtype, KIND_NUMERIC);
  size_plain(op, &sliding);
  Convolution convolution = {DIMS(1, 2, 0), DIMS(2, 1, 0), DIMS(1, 2, 0),
                             .pad_low = sliding.padding, .pad_high = sliding.padding};
  Value y = convolve(b, load(op, self), load(op, weight), &convolution);
  result(op, ir_convert(b, ir_add(b, y, load_wide(op, bias)), self->dtype));
}

const Rule convolution_rules[] = {
    {"convolution", lower_convolution},
    {"_convolution", lower_convolution},
    {"convolution_backward", lower_convolution_backward},
    {"_slow_conv2d_forward", lower_convolution, KERNEL_PLAIN},
    {"_slow_conv2d_backward", lower_convolution_backward, KERNEL_PLAIN},
    {"slow_conv3d_forward", lower_convolution, KERNEL_GROUPED},
    {"slow_conv_dilated2d", lower_convolution, KERNEL_PLAIN},
    {"slow_conv_dilated3d", lower_convolution, KERNEL_PLAIN},
    {"slow_conv_transpose2d", lower_convolution, KERNEL_TRANSPOSED},
    {"slow_conv_transpose3d", lower_convolution, KERNEL_TRANSPOSED},
    {"conv_tbc", lower_conv_tbc},
    {0},
};
