/* torchvision's deformable convolution. A loop takes one of the kernel's taps in each pass: it
 * samples the images where that tap falls, and multiplies by its weights. The samples are
 * [N, rows, columns, offset groups, channels], and their four pixels add two axes in front. */
#include "ops/lib/layers.h"
#include "ops/lib/pixels.h"

typedef struct Deformation {
  Arg *input, *weight, *offset, *mask, *bias;
  Dims strides, padding, dilation;
  int64_t groups, offset_groups, taps;
  bool uses_mask;
  Dims points; /* [N, rows, columns] */
  DType wide;
  Value images;  /* [N, H, W, offset groups, channels] */
  Value shifts;  /* [taps, 2, N, rows, columns, offset groups] */
  Value factors; /* the mask, as [taps, 1, N, rows, columns, offset groups] */
  Value kernels; /* [taps, groups, outputs, inputs] */
} Deformation;

typedef struct Tap {
  Value places[4], is_inside;
  Value weights[2], slopes[2]; /* along y and x */
  Value factor;                /* of the mask, or 1 */
  Value pixels, samples;
  Value kernel;
} Tap;

static void check_tensors(Op *op, const Deformation *d) {
  const Arg *tensors[] = {d->input, d->weight, d->offset, d->mask};
  for (int i = 0; i < COUNT_OF(tensors) - !d->uses_mask; i++) {
    REQUIRE(op, tensors[i]->shape.count == 4, "deform_conv2d: `%s` must have 4 dimensions, got %s",
            tensors[i]->name, dims_text(tensors[i]->shape).text);
    require_dtype(op, tensors[i], d->input->dtype);
  }
  REQUIRE_KIND(op, d->input->dtype, KIND_FLOAT);
  Dims weight = d->weight->shape;
  int64_t channels = d->input->shape.at[1];
  REQUIRE(op, d->groups > 0 && weight.at[1] * d->groups == channels && !(weight.at[0] % d->groups),
          "deform_conv2d: a weight of size %s does not suit %" PRId64 " channels in %" PRId64
          " groups",
          dims_text(weight).text, channels, d->groups);
  REQUIRE(op, d->offset_groups > 0 && !(channels % d->offset_groups),
          "deform_conv2d: %" PRId64 " channels do not divide into %" PRId64 " offset groups",
          channels, d->offset_groups);
  require_shape(op, d->bias, DIMS(weight.at[0]));
}

static void find_points(Op *op, Deformation *d) {
  Dims kernel = dims_slice(d->weight->shape, 2, 4);
  d->points = DIMS(d->input->shape.at[0]);
  for (int i = 0; i < 2; i++) {
    REQUIRE(
        op,
        kernel.at[i] > 0 && d->strides.at[i] > 0 && d->dilation.at[i] > 0 && d->padding.at[i] >= 0,
        "deform_conv2d: the kernel size %s, stride %s and dilation %s must be positive, and "
        "the padding %s not negative",
        dims_text(kernel).text, dims_text(d->strides).text, dims_text(d->dilation).text,
        dims_text(d->padding).text);
    int64_t reach = d->dilation.at[i] * (kernel.at[i] - 1) + 1;
    int64_t size = (d->input->shape.at[2 + i] + 2 * d->padding.at[i] - reach) / d->strides.at[i];
    REQUIRE(op, size >= 0, "Calculated output size too small for an input of size %s",
            dims_text(d->input->shape).text);
    d->points = dims_append(d->points, size + 1);
  }
  d->taps = dims_product(kernel);
  require_shape(op, d->offset, dims_insert(d->points, 1, 2 * d->offset_groups * d->taps));
  if (d->uses_mask)
    require_shape(op, d->mask, dims_insert(d->points, 1, d->offset_groups * d->taps));
}

/* Gives an array whose last axes are channels a new number of groups. */
static Value regroup(Builder *b, Value x, int64_t groups) {
  Dims shape = shape_of(b, x);
  int64_t channels = dims_product(dims_slice(shape, 3, shape.count));
  return ir_reshape(b, x, dims_concat(dims_slice(shape, 0, 3), DIMS(groups, channels / groups)));
}

static Value to_groups(Builder *b, Value x, int64_t groups) {
  return regroup(b, channels_to_last(b, x), groups);
}

static Value from_groups(Builder *b, Value x) {
  return channels_from_last(b, ir_squeeze(b, regroup(b, x, 1), 3));
}

/* From the offsets or the mask as given, which have `count` numbers to a tap, and back. */
#define TAPS_FIRST DIMS(2, 3, 0, 4, 5, 1)

static Value by_tap(Op *op, const Deformation *d, Arg *tensor, int64_t count) {
  Dims shape =
      DIMS(d->points.at[0], d->offset_groups, d->taps, count, d->points.at[1], d->points.at[2]);
  return ir_transpose(op->b, ir_reshape(op->b, load_wide(op, tensor), shape), TAPS_FIRST);
}

static void result_by_tap(Op *op, Value x, const Arg *like) {
  x = ir_reshape(op->b, ir_transpose(op->b, x, dims_inverse(TAPS_FIRST)), like->shape);
  result(op, ir_convert(op->b, x, like->dtype));
}

static void read_deformation(Op *op, Deformation *d) {
  Builder *b = op->b;
  *d = (Deformation){arg(op, "input"),
                     arg(op, "weight"),
                     arg(op, "offset"),
                     arg(op, "mask"),
                     arg(op, "bias"),
                     DIMS(int_arg(op, "stride_h", 1), int_arg(op, "stride_w", 1)),
                     DIMS(int_arg(op, "pad_h", 0), int_arg(op, "pad_w", 0)),
                     DIMS(int_arg(op, "dilation_h", 1), int_arg(op, "dilation_w", 1)),
                     int_arg(op, "groups", 1),
                     int_arg(op, "offset_groups", 1),
                     .uses_mask = bool_arg(op, "use_mask", false)};
  check_tensors(op, d);
  find_points(op, d);
  if (builder_failed(b)) return;
  d->wide = dtype_opmath(d->input->dtype);
  d->images = to_groups(b, load(op, d->input), d->offset_groups);
  d->shifts = by_tap(op, d, d->offset, 2);
  if (d->uses_mask) d->factors = by_tap(op, d, d->mask, 1);
  Dims weight = d->weight->shape;
  Dims grouped = DIMS(d->groups, weight.at[0] / d->groups, weight.at[1], d->taps);
  d->kernels = ir_move_axis(b, ir_reshape(b, load(op, d->weight), grouped), 3, 0);
}

static Value part_of_tap(Builder *b, Value x, Value number, int part) {
  return ir_squeeze(b, ir_narrow(b, ir_take(b, x, 0, number), 0, part, 1), 0);
}

static Value interpolate(Builder *b, Value pixels, Value along_y, Value along_x) {
  Value weights = for_each_channel(b, ir_mul(b, along_y, along_x));
  return ir_reduce(b, PRIM_ADD, ir_mul(b, pixels, weights), DIMS(0, 1));
}

static Tap sample_tap(Builder *b, const Deformation *d, Value number) {
  enum { RANK = 6 };
  Tap tap = {.places = {positions_along(b, d->points.at[0], 2, RANK), 0, 0,
                        positions_along(b, d->offset_groups, RANK - 1, RANK)}};
  Value columns = ir_int(b, TT_I32, d->weight->shape.at[3]);
  Value in_kernel[] = {ir_div(b, number, columns), ir_rem(b, number, columns)};
  for (int i = 0; i < 2; i++) {
    Value outputs = positions_along(b, d->points.at[1 + i], 1 + i, 4);
    Value plain = ir_add(b, times(b, outputs, (double)d->strides.at[i]),
                         times(b, in_kernel[i], (double)d->dilation.at[i]));
    Value x = ir_add(b, ir_convert(b, plus(b, plain, (double)-d->padding.at[i]), d->wide),
                     part_of_tap(b, d->shifts, number, i));
    Value before = ir_floor(b, x), fraction = ir_sub(b, x, before);
    Value side = ir_convert(b, positions_along(b, 2, i, RANK), d->wide);
    Value place = ir_add(b, before, side);
    Value is_inside = is_between(b, place, 0, d->input->shape.at[2 + i]);
    tap.is_inside = i ? ir_and(b, tap.is_inside, is_inside) : is_inside;
    tap.places[1 + i] = ir_convert(b, replace_where(b, ir_not(b, is_inside), -1, place), TT_I32);
    fraction = replace_where(b, is_infinite(b, x), 0, fraction); /* far outside, and not NaN */
    tap.weights[i] = ir_select(b, is_above(b, side, 0), fraction, one_minus(b, fraction));
    tap.slopes[i] = plus(b, times(b, side, 2), -1);
  }
  tap.factor = d->uses_mask ? for_each_channel(b, part_of_tap(b, d->factors, number, 0))
                            : ir_float(b, d->wide, 1);
  Value pixels = ir_convert(b, take_pixels(b, d->images, tap.places, 4), d->wide);
  tap.pixels = keep_where(b, for_each_channel(b, tap.is_inside), pixels);
  tap.samples = interpolate(b, tap.pixels, tap.weights[0], tap.weights[1]);
  tap.kernel = ir_take(b, d->kernels, 0, number);
  return tap;
}

/* What the tap's weights multiply. */
static Value masked_samples(Builder *b, const Deformation *d, const Tap *tap) {
  return regroup(b, ir_convert(b, ir_mul(b, tap->samples, tap->factor), d->input->dtype),
                 d->groups);
}

/* Sums over the kernel's axis 2, its inputs, or over its axis 1, its outputs. */
static Value multiply_groups(Builder *b, const Deformation *d, Value x, Value kernel, int axis) {
  DotAxes axes = {DIMS(3), DIMS(0), DIMS(4), DIMS(axis)};
  return ir_move_axis(b, ir_dot(b, x, kernel, &axes, d->wide), 0, 3);
}

static void lower_deform(Op *op) {
  Builder *b = op->b;
  Deformation d;
  read_deformation(op, &d);
  if (builder_failed(b)) return;
  Dims outputs = DIMS(d.groups, d.weight->shape.at[0] / d.groups);
  Value bias = ir_reshape(b, load_as(op, d.bias, d.wide), outputs);
  Value sums = ir_expand(b, bias, dims_concat(d.points, outputs));
  Loop loop = ir_for(b, d.taps, &sums, 1);
  Tap tap = sample_tap(b, &d, loop.step);
  sums = ir_add(b, sums, multiply_groups(b, &d, masked_samples(b, &d, &tap), tap.kernel, 2));
  ir_end_for(b, &loop);
  result(op, ir_convert(b, from_groups(b, sums), d.input->dtype));
}

/* Sums products over the channels, as one part of a tap. */
static Value channel_products(Builder *b, Value x, Value y) {
  return ir_unsqueeze(b, ir_reduce(b, PRIM_ADD, ir_mul(b, x, y), DIMS(4)), 0);
}

static void lower_deform_backward(Op *op) {
  Builder *b = op->b;
  Deformation d;
  read_deformation(op, &d);
  Arg *grad_output = arg(op, "grad");
  require_shape(op, grad_output, dims_insert(d.points, 1, d.weight->shape.at[0]));
  require_dtype(op, grad_output, d.input->dtype);
  if (builder_failed(b)) return;
  Value grad = to_groups(b, load(op, grad_output), d.groups);

  enum { OF_IMAGES, OF_KERNELS, OF_SHIFTS, OF_FACTORS };
  Value totals[] = {d.images, d.kernels, d.shifts, d.factors};
  int count = COUNT_OF(totals) - !d.uses_mask;
  for (int i = 0; i < count; i++) totals[i] = ir_full(b, d.wide, shape_of(b, totals[i]), 0);
  Loop loop = ir_for(b, d.taps, totals, count);
  Tap tap = sample_tap(b, &d, loop.step);
  Value of_masked = regroup(b, multiply_groups(b, &d, grad, tap.kernel, 1), d.offset_groups);
  Value of_samples = ir_mul(b, of_masked, tap.factor);
  Value weights = for_each_channel(b, ir_mul(b, tap.weights[0], tap.weights[1]));
  totals[OF_IMAGES] =
      add_to_pixels(b, totals[OF_IMAGES], tap.places, 4, ir_mul(b, of_samples, weights));
  DotAxes over_points = {DIMS(3), DIMS(3), DIMS(0, 1, 2), DIMS(0, 1, 2)};
  Value of_shifts[] = {
      channel_products(b, of_samples, interpolate(b, tap.pixels, tap.slopes[0], tap.weights[1])),
      channel_products(b, of_samples, interpolate(b, tap.pixels, tap.weights[0], tap.slopes[1]))};
  Value parts[] = {
      [OF_KERNELS] = ir_dot(b, grad, masked_samples(b, &d, &tap), &over_points, d.wide),
      [OF_SHIFTS] = ir_concat(b, of_shifts, 2, 0),
      [OF_FACTORS] = channel_products(b, of_masked, tap.samples)};
  for (int i = OF_KERNELS; i < count; i++)
    totals[i] = ir_put(b, SCATTER_REPLACE, totals[i], 0, loop.step, parts[i]);
  ir_end_for(b, &loop);

  result(op, ir_convert(b, from_groups(b, totals[OF_IMAGES]), d.input->dtype));
  Value of_weight = ir_reshape(b, ir_move_axis(b, totals[OF_KERNELS], 0, 3), d.weight->shape);
  result(op, ir_convert(b, of_weight, d.weight->dtype));
  result_by_tap(op, totals[OF_SHIFTS], d.offset);
  if (d.uses_mask)
    result_by_tap(op, totals[OF_FACTORS], d.mask);
  else
    result(op, ir_full(b, d.mask->dtype, d.mask->shape, 0));
  Value of_bias = ir_reduce(b, PRIM_ADD, load_wide(op, grad_output), DIMS(0, 2, 3));
  result(op, ir_convert(b, of_bias, d.bias->dtype));
}

const Rule deformable_rules[] = {
    {"torchvision::deform_conv2d", lower_deform},
    {"torchvision::_deform_conv2d_backward", lower_deform_backward},
    {0},
};
