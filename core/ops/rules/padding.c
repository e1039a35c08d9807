/* Reflection and replication padding, and im2col with its adjoint. All are slices, pads and
 * concatenations, which a TPU prefers to gathers. */
#include "ops/lib/layers.h"
#include "ops/lib/sliding.h"

/* A variant is the number of padded axes, and this flag. */
enum { AXIS_COUNT_MASK = 3, REFLECTS = 4 };

typedef struct Padding {
  Arg *self;
  bool reflects;
  Dims low, high;         /* what is added to each axis of the tensor */
  Dims cut_low, cut_high; /* what a negative padding then takes away */
  Dims output_shape;
} Padding;

static void read_padding(Op *op, Padding *padding) {
  Arg *self = arg(op, "self");
  int count = op->rule->variant & AXIS_COUNT_MASK, rank = self->shape.count;
  Dims amounts = ints_arg(op, "padding"), zeros = dims_filled(rank, 0);
  *padding = (Padding){self, op->rule->variant & REFLECTS, zeros, zeros, zeros, zeros, self->shape};
  REQUIRE(op, amounts.count == 2 * count, "padding size is expected to be %d, but got: %d",
          2 * count, amounts.count);
  REQUIRE(op,
          (rank == count + 1 || rank == count + 2) &&
              dims_product(dims_slice(self->shape, rank - count - 1, rank)),
          "Expected %dD or %dD (batch mode) tensor with possibly 0 batch size and other non-zero "
          "dimensions for input, but got: %s",
          count + 1, count + 2, dims_text(self->shape).text);
  for (int i = 0; i < amounts.count; i++) {
    int axis = rank - 1 - i / 2;
    int64_t amount = amounts.at[i];
    REQUIRE(op, amount >= INT32_MIN && amount <= INT32_MAX, "padding %s is out of range",
            dims_text(amounts).text);
    REQUIRE(op, !padding->reflects || amount < self->shape.at[axis],
            "Padding size should be less than the corresponding input dimension, but got: padding "
            "%s at dimension %d of input %s",
            dims_text(amounts).text, axis, dims_text(self->shape).text);
    if (amount > 0)
      (i % 2 ? &padding->high : &padding->low)->at[axis] = amount;
    else
      (i % 2 ? &padding->cut_high : &padding->cut_low)->at[axis] = -amount;
    padding->output_shape.at[axis] += amount;
  }
  bool has_any = false, is_negative = false;
  for (int axis = rank - count; axis < rank; axis++) {
    has_any |= padding->output_shape.at[axis] > 0;
    is_negative |= padding->output_shape.at[axis] < 0;
  }
  REQUIRE(op, has_any && !is_negative, "input %s is too small. Calculated output: %s",
          dims_text(self->shape).text, dims_text(padding->output_shape).text);
  REQUIRE_KIND(op, self->dtype, KIND_NUMERIC);
}

/* Where the elements that fill a border of this width begin. */
static int64_t border_source(const Padding *padding, int axis, int64_t width, bool is_high) {
  if (!is_high) return padding->reflects;
  return padding->self->shape.at[axis] - 1 - (padding->reflects ? width : 0);
}

static Value border(Builder *b, const Padding *padding, Value x, int axis, bool is_high) {
  int64_t width = (is_high ? padding->high : padding->low).at[axis];
  int64_t start = border_source(padding, axis, width, is_high);
  if (padding->reflects) return ir_reverse(b, ir_narrow(b, x, axis, start, width), DIMS(axis));
  return ir_expand(b, ir_narrow(b, x, axis, start, 1), dims_replace(shape_of(b, x), axis, width));
}

static void lower_pad(Op *op) {
  Builder *b = op->b;
  Padding padding;
  read_padding(op, &padding);
  Value x = load(op, padding.self);
  for (int axis = 0; axis < rank_of(b, x); axis++) {
    Value parts[3];
    int count = 0;
    if (padding.low.at[axis]) parts[count++] = border(b, &padding, x, axis, false);
    parts[count++] = x;
    if (padding.high.at[axis]) parts[count++] = border(b, &padding, x, axis, true);
    x = ir_narrow(b, ir_concat(b, parts, count, axis), axis, padding.cut_low.at[axis],
                  padding.output_shape.at[axis]);
  }
  result_as(op, x, padding.self);
}

/* What one border's gradient gives to the elements that it was copied from. */
static Value fold_border(Builder *b, const Padding *padding, Value grad, int axis, bool is_high) {
  int64_t width = (is_high ? padding->high : padding->low).at[axis];
  Value part = ir_narrow(b, grad, axis, is_high ? size_of(b, grad, axis) - width : 0, width);
  part = padding->reflects ? ir_reverse(b, part, DIMS(axis)) : sum_keepdim(b, part, DIMS(axis));
  int64_t start = border_source(padding, axis, width, is_high);
  return ir_pad_axis(b, part, ir_like(b, part, 0), axis, start,
                     padding->self->shape.at[axis] - start - size_of(b, part, axis));
}

static void lower_pad_backward(Op *op) {
  Builder *b = op->b;
  Padding padding;
  read_padding(op, &padding);
  Arg *grad_output = arg(op, "grad_output");
  require_shape(op, grad_output, padding.output_shape);
  require_dtype(op, grad_output, padding.self->dtype);
  Value grad = load_wide(op, grad_output);
  grad = ir_pad(b, grad, ir_like(b, grad, 0), padding.cut_low, padding.cut_high, NO_DIMS);
  for (int axis = 0; axis < rank_of(b, grad); axis++) {
    Value inner = ir_narrow(b, grad, axis, padding.low.at[axis], padding.self->shape.at[axis]);
    if (padding.low.at[axis]) inner = ir_add(b, inner, fold_border(b, &padding, grad, axis, false));
    if (padding.high.at[axis]) inner = ir_add(b, inner, fold_border(b, &padding, grad, axis, true));
    grad = inner;
  }
  result_as(op, grad, padding.self);
}

/* ---- Sliding blocks: [..., C, H, W] against [..., C * kh * kw, blocks] ---- */

static void read_blocks(Op *op, Dims image, Sliding *sliding) {
  *sliding = (Sliding){ints_arg(op, "kernel_size"), ints_arg(op, "stride"), ints_arg(op, "padding"),
                       ints_arg(op, "dilation"), image};
  REQUIRE(op, image.count == 2, "It is expected output_size equals to 2, but got size %d",
          image.count);
  check_sliding(op, sliding);
  REQUIRE_KIND(op, arg(op, "self")->dtype, KIND_INEXACT | KIND_BOOLEAN);
  sliding->output = DIMS(sliding_count(sliding, 0, false), sliding_count(sliding, 1, false));
  REQUIRE(op, image.at[0] >= 0 && image.at[1] >= 0 && dims_product(sliding->output) > 0,
          "Given spatial size %s, kernel_size=%s, dilation=%s, padding=%s, calculated shape of the "
          "array of sliding blocks as %s, but its components must be at least one.",
          dims_text(image).text, dims_text(sliding->kernel).text, dims_text(sliding->dilation).text,
          dims_text(sliding->padding).text, dims_text(sliding->output).text);
}

static void check_blocks_input(Op *op, Dims shape, int unbatched_rank) {
  int batch_axes = shape.count - unbatched_rank;
  REQUIRE(op,
          (batch_axes == 0 || batch_axes == 1) &&
              dims_product(dims_slice(shape, batch_axes, shape.count)),
          "Expected %dD or %dD (batch mode) tensor with possibly 0 batch size and other non-zero "
          "dimensions for input, but got: %s",
          unbatched_rank, unbatched_rank + 1, dims_text(shape).text);
}

/* Spatial axis i becomes the blocks' positions, and the kernel's goes before the last two axes. */
static Value unfold_axis(Op *op, const Sliding *sliding, Value x, int i) {
  Builder *b = op->b;
  int rank = rank_of(b, x), axis = rank - 2 + i;
  Value *parts = SCRATCH(op, Value, sliding->kernel.at[i]);
  if (!parts) return 0;
  x = ir_pad_axis(b, x, ir_like(b, x, 0), axis, sliding->padding.at[i], sliding->padding.at[i]);
  Dims steps = dims_replace(dims_filled(rank, 1), axis, sliding->stride.at[i]);
  for (int64_t tap = 0; tap < sliding->kernel.at[i]; tap++) {
    int64_t start = tap * sliding->dilation.at[i];
    int64_t limit = start + (sliding->output.at[i] - 1) * sliding->stride.at[i] + 1;
    Value part = ir_slice(b, x, dims_replace(dims_filled(rank, 0), axis, start),
                          dims_replace(shape_of(b, x), axis, limit), steps);
    parts[tap] = ir_unsqueeze(b, part, rank - 2);
  }
  return ir_concat(b, parts, (int)sliding->kernel.at[i], rank - 2);
}

static Value fold_axis(Builder *b, const Sliding *sliding, Value x, int i) {
  int rank = rank_of(b, x) - 1, axis = rank - 2 + i;
  Dims zeros = dims_filled(rank, 0),
       interior = dims_replace(zeros, axis, sliding->stride.at[i] - 1);
  int64_t spread = (sliding->output.at[i] - 1) * sliding->stride.at[i] + 1;
  Value total = 0;
  for (int64_t tap = 0; tap < sliding->kernel.at[i] && !builder_failed(b); tap++) {
    int64_t low = tap * sliding->dilation.at[i],
            padded = sliding->input.at[i] + 2 * sliding->padding.at[i];
    Value part = ir_squeeze(b, ir_narrow(b, x, rank - 2, tap, 1), rank - 2);
    part = ir_pad(b, part, ir_like(b, x, 0), dims_replace(zeros, axis, low),
                  dims_replace(zeros, axis, padded - spread - low), interior);
    total = tap ? ir_add(b, total, part) : part;
  }
  return ir_narrow(b, total, axis, sliding->padding.at[i], sliding->input.at[i]);
}

static void lower_im2col(Op *op) {
  Arg *self = arg(op, "self");
  int rank = self->shape.count;
  Sliding sliding;
  check_blocks_input(op, self->shape, 3);
  read_blocks(op, dims_slice(self->shape, rank - 2, rank), &sliding);
  if (builder_failed(op->b)) return;
  Value blocks = unfold_axis(op, &sliding, unfold_axis(op, &sliding, load(op, self), 0), 1);
  Dims matrix = DIMS(dims_product(dims_append(sliding.kernel, self->shape.at[rank - 3])),
                     dims_product(sliding.output));
  result(op, ir_reshape(op->b, blocks, dims_concat(dims_slice(self->shape, 0, rank - 3), matrix)));
}

static void lower_col2im(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  int rank = self->shape.count;
  Sliding sliding;
  check_blocks_input(op, self->shape, 2);
  read_blocks(op, ints_arg(op, "output_size"), &sliding);
  REQUIRE(op, self->shape.at[rank - 2] % dims_product(sliding.kernel) == 0,
          "Expected size of input's dimension 1 to be divisible by the product of kernel_size, but "
          "got input of size %s and kernel_size=%s.",
          dims_text(self->shape).text, dims_text(sliding.kernel).text);
  REQUIRE(op, self->shape.at[rank - 1] == dims_product(sliding.output),
          "expected size of input's dimension 2 to match the calculated number of sliding blocks "
          "%s, but got input of size %s.",
          dims_text(sliding.output).text, dims_text(self->shape).text);
  Dims leading = dims_append(dims_slice(self->shape, 0, rank - 2),
                             self->shape.at[rank - 2] / dims_product(sliding.kernel));
  Value blocks = ir_reshape(b, load_wide(op, self),
                            dims_concat(leading, dims_concat(sliding.kernel, sliding.output)));
  result(op,
         ir_convert(b, fold_axis(b, &sliding, fold_axis(b, &sliding, blocks, 1), 0), self->dtype));
}

#define WITH_BACKWARD(name, variant) \
  {name, lower_pad, variant}, { name "_backward", lower_pad_backward, variant }

const Rule padding_rules[] = {
    WITH_BACKWARD("reflection_pad1d", REFLECTS | 1),
    WITH_BACKWARD("reflection_pad2d", REFLECTS | 2),
    WITH_BACKWARD("reflection_pad3d", REFLECTS | 3),
    WITH_BACKWARD("replication_pad1d", 1),
    WITH_BACKWARD("replication_pad2d", 2),
    WITH_BACKWARD("replication_pad3d", 3),
    {"im2col", lower_im2col},
    {"col2im", lower_col2im},
    {0},
};
