/* Discrete Fourier transforms. Every torch.fft function comes down to one of these three. */
#include "ops/geometry.h"
#include "ops/lib/indices.h"
#include "ops/lib/maths.h"

enum { MAX_AXES_AT_ONCE = 3 };
enum { UNSCALED, BY_ROOT_OF_SIZE, BY_SIZE };

/* The items of `order` that are among `axes`, or else those that are not. */
static Dims filtered(Dims order, Dims axes, bool is_among) {
  Dims kept = NO_DIMS;
  for (int i = 0; i < order.count; i++)
    if (dims_contain(axes, order.at[i]) == is_among) kept = dims_append(kept, order.at[i]);
  return kept;
}

static Dims moved_last(Dims order, Dims axes) {
  return dims_concat(filtered(order, axes, false), axes);
}

static Dims transformed_axes(Op *op, const Arg *self) {
  Dims dims = ints_arg(op, "dim"), axes = NO_DIMS;
  for (int i = 0; i < dims.count; i++) {
    int axis = wrap_axis(op, dims.at[i], self->shape.count);
    if (dims_contain(axes, axis) || axis >= self->shape.count)
      builder_fail(op->b, TT_RUNTIME_ERROR, "FFT dims must be unique dimensions of the input");
    else if (self->shape.at[axis] < 1)
      builder_fail(op->b, TT_RUNTIME_ERROR, "Invalid number of data points (0) specified");
    axes = dims_append(axes, axis);
  }
  return axes;
}

/* `length` is that of the signal along the last of the axes. */
static Value transform(Builder *b, FftKind kind, Value x, Dims axes, int64_t length) {
  Dims order = moved_last(dims_range(0, rank_of(b, x)), axes);
  Dims lengths = dims_replace(dims_pick(shape_of(b, x), axes), axes.count - 1, length);
  return ir_transpose(b, ir_fft(b, kind, ir_transpose(b, x, order), lengths), dims_inverse(order));
}

static Value transform_complex(Builder *b, FftKind kind, Value x, Dims axes) {
  for (int first = 0; first < axes.count; first += MAX_AXES_AT_ONCE) {
    Dims some = dims_slice(axes, first, first + MAX_AXES_AT_ONCE);
    x = transform(b, kind, x, some, size_of(b, x, (int)some.at[some.count - 1]));
  }
  return x;
}

/* The primitive's inverses have divided by the size already. */
static Value normalized(Op *op, Value x, int64_t size, bool is_inverse) {
  Builder *b = op->b;
  int64_t mode = int_arg(op, "normalization", UNSCALED);
  if (mode < UNSCALED || mode > BY_SIZE)
    return builder_fail(b, TT_RUNTIME_ERROR, "Unsupported normalization type %" PRId64, mode);
  double factor = pow((double)size, is_inverse - (double)mode / BY_SIZE);
  if (factor == 1) return x;
  if (has_kind(b, x, KIND_FLOAT)) return times(b, x, factor);
  return ir_complex(b, times(b, ir_real(b, x), factor), times(b, ir_imag(b, x), factor));
}

/* The CPU lays the transformed axes out last, and otherwise keeps the input's order. Where a real
 * signal's axis is set apart from the `others`, it is `innermost`. */
static void result_transformed(Op *op, Value x, const Arg *self, Dims others, Dims innermost) {
  if (builder_failed(op->b)) return;
  Dims order = geometry_order(&(Geometry){self->shape, self->strides});
  order = moved_last(moved_last(order, filtered(order, others, true)), innermost);
  Dims strides = strides_for_format(dims_pick(shape_of(op->b, x), order), TT_CONTIGUOUS);
  result_strided(op, x, dims_pick(strides, dims_inverse(order)));
}

static void lower_complex_to_complex(Op *op) {
  Arg *self = arg(op, "self");
  REQUIRE_KIND(op, self->dtype, KIND_COMPLEX);
  Dims axes = transformed_axes(op, self);
  bool is_inverse = !bool_arg(op, "forward", true);
  if (builder_failed(op->b)) return;
  Value x = transform_complex(op->b, is_inverse ? FFT_INVERSE : FFT_FORWARD, load(op, self), axes);
  x = normalized(op, x, dims_product(dims_pick(self->shape, axes)), is_inverse);
  result_transformed(op, x, self, axes, NO_DIMS);
}

static void lower_real_to_complex(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  REQUIRE(op, self->dtype == TT_F32 || self->dtype == TT_F64, "Unsupported dtype %s",
          dtype_name(self->dtype));
  Dims axes = transformed_axes(op, self);
  REQUIRE(op, axes.count, "rfftn must transform at least one axis");
  int last = (int)axes.at[axes.count - 1];
  Dims others = dims_remove(axes, axes.count - 1);
  Value x = load(op, self);
  if (bool_arg(op, "onesided", true))
    x = transform_complex(b, FFT_FORWARD,
                          transform(b, FFT_REAL, x, DIMS(last), self->shape.at[last]), others);
  else
    x = transform_complex(b, FFT_FORWARD, ir_convert(b, x, dtype_complex(self->dtype)), axes);
  x = normalized(op, x, dims_product(dims_pick(self->shape, axes)), false);
  result_transformed(op, x, self, others, DIMS(last));
}

/* PyTorch ignores the imaginary part of a frequency that is its own mirror image, where StableHLO
 * leaves the outcome open. */
static Value with_real_ends(Builder *b, Value x, int axis, int64_t length) {
  Value frequency = axis_positions(b, shape_of(b, x), axis);
  Value highest = ir_int(b, dtype_of(b, frequency), length % 2 ? 0 : length / 2);
  Value is_end = ir_or(b, is_equal_to(b, frequency, 0), ir_eq(b, frequency, highest));
  return ir_complex(b, ir_real(b, x), replace_where(b, is_end, 0, ir_imag(b, x)));
}

static void lower_complex_to_real(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  REQUIRE_KIND(op, self->dtype, KIND_COMPLEX);
  Dims axes = transformed_axes(op, self);
  REQUIRE(op, axes.count, "irfftn must transform at least one axis");
  int last = (int)axes.at[axes.count - 1];
  Dims others = dims_remove(axes, axes.count - 1);
  int64_t length = int_arg(op, "last_dim_size", 0);
  REQUIRE(op, length >= 1 && length / 2 < self->shape.at[last],
          "Invalid number of data points (%" PRId64 ") specified", length);
  Value x = ir_narrow(b, load(op, self), last, 0, length / 2 + 1);
  x = with_real_ends(b, transform_complex(b, FFT_INVERSE, x, others), last, length);
  x = transform(b, FFT_REAL_INVERSE, x, DIMS(last), length);
  x = normalized(op, x, dims_product(dims_pick(shape_of(b, x), axes)), true);
  result_transformed(op, x, self, others, DIMS(last));
}

const Rule fourier_rules[] = {
    {"_fft_c2c", lower_complex_to_complex},
    {"_fft_r2c", lower_real_to_complex},
    {"_fft_c2r", lower_complex_to_real},
    {0},
};
