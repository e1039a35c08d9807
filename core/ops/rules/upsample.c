/* Resizing images, one axis at a time. Each method only says which inputs an output reads, and
 * with what weights; the gradient applies the same map transposed. */
#include <math.h>

#include "ops/lib/layers.h"
#include "ops/lib/taps.h"

typedef struct Axis {
  int64_t inputs, outputs;
  double scale; /* inputs for each output */
  bool aligns_corners;
  bool is_double;     /* PyTorch finds the positions in float32 otherwise */
  bool ignores_scale; /* where the size stays or doubles, as some nearest kernels do */
} Axis;

typedef struct Method {
  void (*add_taps)(const struct Method *method, const Axis *axis, Taps *taps, int64_t output);
  int width;
  double (*antialias)(double distance);
} Method;

static double rounded(const Axis *axis, double x) { return axis->is_double ? x : (float)x; }

static void add_nearest(const Method *method, const Axis *axis, Taps *taps, int64_t output) {
  (void)method;
  bool is_simple =
      axis->ignores_scale && (axis->outputs == axis->inputs || axis->outputs == 2 * axis->inputs);
  double scale = is_simple ? (double)axis->inputs / (double)axis->outputs : axis->scale;
  taps_add(taps, output, (int64_t)fminf((float)((double)output * scale), (float)axis->inputs), 1);
}

static void add_nearest_exact(const Method *method, const Axis *axis, Taps *taps, int64_t output) {
  (void)method;
  taps_add(taps, output,
           (int64_t)fminf((float)(((double)output + 0.5) * axis->scale), (float)axis->inputs), 1);
}

/* The input at or before an output's position, and how far past it that position is. */
static int64_t locate(const Axis *axis, int64_t output, double lowest, double *out_fraction) {
  double shift = axis->aligns_corners ? 0 : 0.5;
  double position = fmax(rounded(axis, axis->scale * ((double)output + shift) - shift), lowest);
  double before = fmin(floorf((float)position), (double)(axis->inputs - 1));
  *out_fraction = fmin(fmax(position - before, 0), 1);
  return (int64_t)before;
}

static void add_linear(const Method *method, const Axis *axis, Taps *taps, int64_t output) {
  (void)method;
  double fraction;
  int64_t before = locate(axis, output, 0, &fraction);
  taps_add(taps, output, before, 1 - fraction);
  taps_add(taps, output, before + 1, fraction);
}

/* Keys's cubic convolution kernel. */
static double cubic(double distance, double a) {
  double x = fabs(distance);
  if (x < 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

static void add_cubic(const Method *method, const Axis *axis, Taps *taps, int64_t output) {
  double fraction;
  int64_t before = locate(axis, output, -INFINITY, &fraction);
  for (int i = -1; i < method->width - 1; i++)
    taps_add(taps, output, before + i, cubic(i - fraction, -0.75));
}

static double triangle(double distance) { return fmax(1 - fabs(distance), 0); }
static double catmull_rom(double distance) { return cubic(distance, -0.5); }
static double sinc(double x) { return x == 0 ? 1 : sin(M_PI * x) / (M_PI * x); }
static double lanczos(double distance) {
  return fabs(distance) < 3 ? sinc(distance) * sinc(distance / 3) : 0;
}

static double support(const Method *method, const Axis *axis) {
  return rounded(axis, 0.5 * method->width * fmax(axis->scale, 1));
}

static void add_antialiased(const Method *method, const Axis *axis, Taps *taps, int64_t output) {
  double center = rounded(axis, axis->scale * ((double)output + 0.5)), total = 0;
  double first = fmax(trunc(rounded(axis, center - support(method, axis)) + 0.5), 0);
  double end =
      fmin(trunc(rounded(axis, center + support(method, axis)) + 0.5), (double)axis->inputs);
  for (int64_t source = (int64_t)fmin(first, end); source < (int64_t)end; source++)
    taps_add(taps, output, source,
             method->antialias(((double)source - center + 0.5) / fmax(axis->scale, 1)));
  double *weights = taps->weights + output * taps->width;
  for (int i = 0; i < taps->counts[output]; i++) total += weights[i];
  for (int i = 0; i < taps->counts[output] && total != 0; i++) weights[i] /= total;
}

static Taps axis_taps(Op *op, const Axis *axis) {
  const Method *method = op->rule->data;
  int64_t width = method->antialias
                      ? (int64_t)fmin(2 * ceil(support(method, axis)) + 1, (double)axis->inputs)
                      : method->width;
  Taps taps = taps_create(op, axis->inputs, axis->outputs, width);
  for (int64_t output = 0; output < taps.outputs; output++)
    method->add_taps(method, axis, &taps, output);
  return taps;
}

typedef struct Resize {
  Dims input_shape, output_shape;
  Axis axes[3];
} Resize;

static bool interpolates(const Op *op) { return ((const Method *)op->rule->data)->width > 1; }

static double axis_scale(Op *op, const Axis *axis, int i) {
  static const char *const names[] = {"scales_d", "scales_h", "scales_w"};
  int count = op->rule->variant;
  double factor = fixed_arg(op, count == 1 ? "scales" : names[3 - count + i], 0);
  if (axis->aligns_corners)
    return axis->outputs > 1 ? (double)(axis->inputs - 1) / (double)(axis->outputs - 1) : 0;
  return factor > 0 ? fmin(1 / factor, INT32_MAX) : (double)axis->inputs / (double)axis->outputs;
}

static void read_resize(Op *op, Dims shape, bool is_double, bool ignores_scale, Resize *resize) {
  int count = op->rule->variant;
  Dims sizes = ints_arg(op, "output_size");
  *resize = (Resize){shape, dims_concat(dims_slice(shape, 0, 2), sizes)};
  REQUIRE(op, sizes.count == count, "It is expected output_size equals to %d, but got size %d",
          count, sizes.count);
  REQUIRE(op, shape.count == count + 2, "It is expected input_size equals to %d, but got size %d",
          count + 2, shape.count);
  for (int i = 0; i < count; i++) {
    Axis *axis = &resize->axes[i];
    *axis = (Axis){shape.at[2 + i], sizes.at[i],  0, bool_arg(op, "align_corners", false),
                   is_double,       ignores_scale};
    REQUIRE(op, axis->inputs > 0 && axis->outputs > 0,
            "Input and output sizes should be greater than 0, but got input %s output %s",
            dims_text(shape).text, dims_text(sizes).text);
    axis->scale = rounded(axis, axis_scale(op, axis, i));
  }
}

/* Whether PyTorch copies along this axis, whatever the scale. */
static bool is_copied(const Op *op, const Axis *axis) {
  const Method *method = op->rule->data;
  if (axis->inputs != axis->outputs) return false;
  return axis->scale == 1 || method->add_taps == add_linear;
}

/* Joins the taps that clamping sent to one input. Gives the largest weight seen on the way. */
static double merge_repeats(Taps *taps) {
  double largest = 0;
  for (int64_t slot = 0; slot < taps->outputs * taps->width; slot++) {
    if (slot % taps->width >= taps->counts[slot / taps->width]) continue;
    if (slot % taps->width && taps->sources[slot] == taps->sources[slot - 1]) {
      taps->weights[slot] += taps->weights[slot - 1];
      taps->weights[slot - 1] = 0;
    }
    largest = fmax(largest, taps->weights[slot]);
  }
  return largest;
}

/* Bytes are resized as Pillow does it: 16-bit weights, and a rounding after each axis. */
static Value apply_fixed_point(Op *op, Taps *taps, Value x, int axis) {
  enum { MAX_BITS = 22 };
  Builder *b = op->b;
  double largest = merge_repeats(taps);
  int bits = 0;
  while (bits < MAX_BITS && round(ldexp(largest, bits + 1)) <= INT16_MAX) bits++;
  for (int64_t i = 0; i < taps->outputs * taps->width; i++)
    taps->weights[i] = round(ldexp(taps->weights[i], bits));
  Value sums = plus(b, taps_apply(op, taps, x, axis), ldexp(0.5, bits));
  return at_most(b, at_least(b, ir_sar(b, sums, ir_like(b, sums, bits)), 0), UINT8_MAX);
}

/* The CPU picks among its nearest kernels by layout and size. */
static bool uses_vector_kernel(Op *op, const Arg *self) {
  Dims sizes = ints_arg(op, "output_size");
  return (sizes.count == 2 && sizes.at[0] <= 128 && sizes.at[1] <= 128 &&
          sizes.at[0] + sizes.at[1] <= 128) ||
         (suggested_format(self) != TT_CONTIGUOUS && self->shape.at[1] > 3);
}

static void lower_upsample(Op *op) {
  Arg *self = arg(op, "self");
  bool is_fixed_point = interpolates(op) && self->dtype == TT_U8 && op->rule->variant == 2;
  bool is_vectorised = uses_vector_kernel(op, self);
  bool is_double =
      is_fixed_point || (self->dtype == TT_F64 && (interpolates(op) || !is_vectorised));
  Resize resize;
  read_resize(op, self->shape, is_double, is_vectorised, &resize);
  REQUIRE(op, self->shape.at[1] > 0,
          "Non-empty %dD data tensor expected but got a tensor with sizes %s", self->shape.count,
          dims_text(self->shape).text);
  if (!is_fixed_point && (interpolates(op) || self->dtype != TT_U8))
    REQUIRE_KIND(op, self->dtype, KIND_FLOAT);
  Value x = is_fixed_point     ? load_as(op, self, TT_I32)
            : interpolates(op) ? load_wide(op, self)
                               : load(op, self);
  bool skips_equal_sizes = is_fixed_point || ((const Method *)op->rule->data)->antialias;
  for (int i = op->rule->variant - 1; i >= 0; i--) {
    const Axis *axis = &resize.axes[i];
    if (is_copied(op, axis) || (skips_equal_sizes && axis->inputs == axis->outputs)) continue;
    Taps taps = axis_taps(op, axis);
    x = is_fixed_point ? apply_fixed_point(op, &taps, x, 2 + i) : taps_apply(op, &taps, x, 2 + i);
  }
  result_as(op, x, self);
}

static void lower_upsample_backward(Op *op) {
  Arg *grad_output = arg(op, "grad_output");
  Resize resize;
  read_resize(op, ints_arg(op, "input_size"), interpolates(op) && grad_output->dtype == TT_F64,
              true, &resize);
  require_shape(op, grad_output, resize.output_shape);
  REQUIRE_KIND(op, grad_output->dtype, KIND_FLOAT);
  Value grad = load_wide(op, grad_output);
  /* PyTorch passes the gradient through an equal size, even where the forward op resampled. */
  bool is_cubic = ((const Method *)op->rule->data)->add_taps == add_cubic;
  bool keeps_size = is_cubic && dims_equal(resize.input_shape, resize.output_shape);
  for (int i = 0; i < op->rule->variant; i++) {
    if (keeps_size || is_copied(op, &resize.axes[i])) continue;
    Taps forward = axis_taps(op, &resize.axes[i]), taps = taps_transposed(op, &forward);
    grad = taps_apply(op, &taps, grad, 2 + i);
  }
  result_as(op, grad, grad_output);
}

static const Method NEAREST = {add_nearest, 1}, NEAREST_EXACT = {add_nearest_exact, 1};
static const Method LINEAR = {add_linear, 2}, CUBIC = {add_cubic, 4};
static const Method SMOOTH_LINEAR = {add_antialiased, 2, triangle};
static const Method SMOOTH_CUBIC = {add_antialiased, 4, catmull_rom};
static const Method LANCZOS = {add_antialiased, 6, lanczos};

#define WITH_BACKWARD(name, axes, method)                      \
  {name, lower_upsample, axes, &(method)}, {                   \
    name "_backward", lower_upsample_backward, axes, &(method) \
  }

const Rule upsample_rules[] = {
    WITH_BACKWARD("upsample_nearest1d", 1, NEAREST),
    WITH_BACKWARD("upsample_nearest2d", 2, NEAREST),
    WITH_BACKWARD("upsample_nearest3d", 3, NEAREST),
    WITH_BACKWARD("_upsample_nearest_exact1d", 1, NEAREST_EXACT),
    WITH_BACKWARD("_upsample_nearest_exact2d", 2, NEAREST_EXACT),
    WITH_BACKWARD("_upsample_nearest_exact3d", 3, NEAREST_EXACT),
    WITH_BACKWARD("upsample_linear1d", 1, LINEAR),
    WITH_BACKWARD("upsample_bilinear2d", 2, LINEAR),
    WITH_BACKWARD("upsample_trilinear3d", 3, LINEAR),
    WITH_BACKWARD("upsample_bicubic2d", 2, CUBIC),
    WITH_BACKWARD("_upsample_bilinear2d_aa", 2, SMOOTH_LINEAR),
    WITH_BACKWARD("_upsample_bicubic2d_aa", 2, SMOOTH_CUBIC),
    WITH_BACKWARD("_upsample_lanczos2d_aa", 2, LANCZOS),
    {0},
};
