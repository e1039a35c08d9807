/* Ops that copy elements to places known in advance: joining, flipping, tiling, padding, and the
 * gradients of views. */
#include "ops/geometry.h"
#include "ops/lib/indices.h"

/* ---- Joining ---- */

/* For old programs' sake, cat ignores a tensor of shape [0] beside any other. */
static bool is_skipped(const Arg *tensor) { return dims_equal(tensor->shape, DIMS(0)); }

static TtMemoryFormat common_format(const Arg *tensors) {
  TtMemoryFormat format = suggested_format(&tensors->items[0]);
  for (int i = 1; i < tensors->count; i++)
    if (suggested_format(&tensors->items[i]) != format) return TT_CONTIGUOUS;
  return format;
}

/* XLA's time to compile one concatenation grows faster than its number of parts. */
enum { MAX_JOINED_AT_ONCE = 64, JOINED_IN_A_GROUP = 32 };

/* Joins the parts from `first` on, and gives how many there then are. */
static int join_last(Builder *b, Value *parts, int first, int count, int axis) {
  parts[first] = ir_concat(b, parts + first, count - first, axis);
  builder_next_member(b);
  return first + 1;
}

static void result_joined(Op *op, Arg *tensors, int axis, bool adds_axis) {
  Builder *b = op->b;
  Arg **items = SCRATCH(op, Arg *, tensors->count);
  Value *parts = SCRATCH(op, Value, tensors->count);
  if (!items || !parts) return;
  for (int i = 0; i < tensors->count; i++) items[i] = &tensors->items[i];
  DType promoted = result_type(op, items, tensors->count), dtype = dtype_arg(op, promoted);
  REQUIRE_AS(op, TT_TYPE_ERROR, dtype_can_cast(promoted, dtype),
             "torch.cat(): input types can't be cast to the desired output type %s",
             dtype_name(dtype));
  int count = 0, groups = 0;
  for (int i = 0; i < tensors->count; i++) {
    if (!adds_axis && is_skipped(items[i])) continue;
    Value part = load_as(op, items[i], dtype);
    parts[count++] = adds_axis ? ir_unsqueeze(b, part, axis) : part;
    if (tensors->count > MAX_JOINED_AT_ONCE && count - groups == JOINED_IN_A_GROUP)
      count = groups = join_last(b, parts, groups, count, axis);
  }
  forbid_overlap(op);
  Value joined = count ? ir_concat(b, parts, count, axis) : ir_full(b, dtype, DIMS(0), 0);
  result_formatted(op, joined, common_format(tensors));
}

static void require_joinable(Op *op, Dims expected, Dims shape, int axis, int position) {
  REQUIRE(op, shape.count == expected.count,
          "Tensors must have same number of dimensions: got %d and %d", expected.count,
          shape.count);
  for (int i = 0; i < shape.count; i++)
    REQUIRE(op, i == axis || shape.at[i] == expected.at[i],
            "Sizes of tensors must match except in dimension %d. Expected size %" PRId64
            " but got size %" PRId64 " for tensor number %d in the list.",
            axis, expected.at[i], shape.at[i], position);
}

static void lower_cat(Op *op) {
  Arg *tensors = arg(op, "tensors"), *model = NULL;
  REQUIRE_AS(op, TT_VALUE_ERROR, tensors->count > 0,
             "torch.cat(): expected a non-empty list of Tensors");
  for (int i = 0; i < tensors->count; i++) {
    REQUIRE(op, tensors->items[i].shape.count > 0,
            "zero-dimensional tensor (at position %d) cannot be concatenated", i);
    if (!model && !is_skipped(&tensors->items[i])) model = &tensors->items[i];
  }
  int64_t dim = int_arg(op, "dim", 0);
  int axis = model ? wrap_axis(op, dim, model->shape.count) : 0;
  for (int i = 0; model && i < tensors->count; i++)
    if (!is_skipped(&tensors->items[i]))
      require_joinable(op, model->shape, tensors->items[i].shape, axis, i);
  result_joined(op, tensors, axis, false);
}

static void lower_stack(Op *op) {
  Arg *tensors = arg(op, "tensors");
  REQUIRE(op, tensors->count > 0, "stack expects a non-empty TensorList");
  Dims shape = tensors->items[0].shape;
  int axis = axis_arg(op, "dim", shape.count + 1);
  for (int i = 1; i < tensors->count; i++)
    REQUIRE(op, dims_equal(tensors->items[i].shape, shape),
            "stack expects each tensor to be equal size, but got %s at entry 0 and %s at entry %d",
            dims_text(shape).text, dims_text(tensors->items[i].shape).text, i);
  DECLINE_UNLESS(op, common_format(tensors) == TT_CONTIGUOUS,
                 "the strides of stacked channels-last tensors come from cat and view");
  result_joined(op, tensors, axis, true);
}

/* ---- Reordering and tiling ---- */

static void lower_flip(Op *op) {
  Arg *self = arg(op, "self");
  Dims axes = arg(op, "dims")->count ? axes_arg(op, "dims", self->shape.count) : NO_DIMS;
  result_like(op, ir_reverse(op->b, load(op, self), axes), self);
}

static Value rolled(Builder *b, Value x, int axis, int64_t shift) {
  int64_t size = size_of(b, x, axis), moved = size ? (shift % size + size) % size : 0;
  if (moved == 0) return x;
  Value parts[] = {ir_narrow(b, x, axis, size - moved, moved),
                   ir_narrow(b, x, axis, 0, size - moved)};
  return ir_concat(b, parts, 2, axis);
}

static void lower_roll(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Dims shifts = ints_arg(op, "shifts"), dims = ints_arg(op, "dims");
  Value x = load(op, self);
  REQUIRE(op, shifts.count > 0, "`shifts` required");
  if (dims.count == 0 && shifts.count == 1) {
    result(op, ir_reshape(b, rolled(b, ir_flatten(b, x), 0, shifts.at[0]), self->shape));
    return;
  }
  REQUIRE(op, shifts.count == dims.count, "shifts and dimensions must align. shifts: %d, dims:%d",
          shifts.count, dims.count);
  REQUIRE_AS(op, TT_INDEX_ERROR, self->shape.count > 0,
             "Dimension specified as %" PRId64 " but tensor has no dimensions", dims.at[0]);
  for (int i = 0; i < dims.count && numel_of(b, x) > 0; i++)
    x = rolled(b, x, wrap_axis(op, dims.at[i], self->shape.count), shifts.at[i]);
  result_formatted(op, x, suggested_format(self));
}

static void lower_repeat(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Dims repeats = ints_arg(op, "repeats");
  REQUIRE(op, repeats.count >= self->shape.count,
          "Number of dimensions of repeat dims can not be smaller than number of dimensions of "
          "tensor");
  Dims shape = dims_concat(dims_filled(repeats.count - self->shape.count, 1), self->shape);
  Value x = ir_reshape(b, load(op, self), shape);
  for (int axis = 0; axis < repeats.count; axis++) {
    Dims copies = dims_insert(shape, axis, repeats.at[axis]);
    shape.at[axis] = dims_product(DIMS(shape.at[axis], repeats.at[axis]));
    REQUIRE(op, repeats.at[axis] >= 0,
            "Trying to create tensor with negative dimension %" PRId64 ": %s", repeats.at[axis],
            dims_text(repeats).text);
    if (repeats.at[axis] == 1) continue;
    x = ir_reshape(b, ir_broadcast(b, x, copies, dims_complement(DIMS(axis), copies.count)), shape);
  }
  result(op, x);
}

/* Splits the last axes of self into `factors`, permutes those, and merges them into `merged`. */
static void result_shuffled(Op *op, Arg *self, int batch_rank, Dims factors, Dims order,
                            Dims merged) {
  Builder *b = op->b;
  Dims batch = dims_slice(self->shape, 0, batch_rank), permutation = dims_range(0, batch_rank);
  for (int i = 0; i < order.count; i++)
    permutation = dims_append(permutation, batch_rank + order.at[i]);
  Value x = ir_reshape(b, load(op, self), dims_concat(batch, factors));
  x = ir_reshape(b, ir_transpose(b, x, permutation), dims_concat(batch, merged));
  result_formatted(op, x, suggested_format(self));
}

static void lower_pixel_shuffle(Op *op) {
  Arg *self = arg(op, "self");
  bool is_upscale = has_parameter(op, "upscale_factor");
  const char *factor_name = is_upscale ? "upscale_factor" : "downscale_factor";
  int64_t factor = int_arg(op, factor_name, 1);
  int batch_rank = self->shape.count - 3;
  REQUIRE(op, batch_rank >= 0,
          "%s expects input to have at least 3 dimensions, but got input with %d dimension(s)",
          op->name, self->shape.count);
  REQUIRE(op, factor > 0, "%s expects a positive %s, but got %" PRId64, op->name, factor_name,
          factor);
  REQUIRE_AS(op, TT_VALUE_ERROR, factor <= INT32_MAX, "%s is too large", factor_name);
  const int64_t *image = self->shape.at + batch_rank;
  int64_t channels = image[0], height = image[1], width = image[2], area = factor * factor;
  if (is_upscale) {
    REQUIRE(op, channels % area == 0,
            "pixel_shuffle expects its input's 'channel' dimension to be divisible by the square "
            "of upscale_factor, but input.size(-3)=%" PRId64 " is not divisible by %" PRId64,
            channels, area);
    result_shuffled(op, self, batch_rank, DIMS(channels / area, factor, factor, height, width),
                    DIMS(0, 3, 1, 4, 2), DIMS(channels / area, height * factor, width * factor));
    return;
  }
  REQUIRE(op, height % factor == 0 && width % factor == 0,
          "pixel_unshuffle expects height and width to be divisible by downscale_factor, but "
          "%" PRId64 " and %" PRId64 " are not both divisible by %" PRId64,
          height, width, factor);
  result_shuffled(op, self, batch_rank,
                  DIMS(channels, height / factor, factor, width / factor, factor),
                  DIMS(0, 2, 4, 1, 3), DIMS(channels * area, height / factor, width / factor));
}

static void lower_channel_shuffle(Op *op) {
  Arg *self = arg(op, "self");
  int64_t groups = int_arg(op, "groups", 1);
  int rank = self->shape.count;
  REQUIRE(op, rank > 2, "channel_shuffle expects input with > 2 dims, but got input with sizes %s",
          dims_text(self->shape).text);
  REQUIRE(op, groups > 0,
          "Number of groups to divide channels in must be positive. Value of groups:%" PRId64,
          groups);
  int64_t channels = self->shape.at[1];
  REQUIRE(op, channels % groups == 0,
          "Number of channels must be divisible by groups. Got %" PRId64 " channels and %" PRId64
          " groups.",
          channels, groups);
  Dims factors = dims_concat(DIMS(groups, channels / groups), dims_slice(self->shape, 2, rank));
  result_shuffled(op, self, 1, factors, dims_concat(DIMS(1, 0), dims_range(2, rank)),
                  dims_slice(self->shape, 1, rank));
}

/* ---- Triangles and diagonals ---- */

static Value keep_diagonals(Builder *b, Prim comparison, Value x, int64_t diagonal) {
  Value is_kept = diagonal_mask(b, comparison, size_of(b, x, -2), size_of(b, x, -1), diagonal);
  return ir_select(b, is_kept, x, ir_like(b, x, 0));
}

static void lower_triangle(Op *op) {
  Arg *self = arg(op, "self");
  REQUIRE(op, self->shape.count >= 2, "%s: input tensor must have at least 2 dimensions",
          op->rule->name);
  int64_t diagonal = int_arg(op, "diagonal", 0);
  result(op, keep_diagonals(op->b, (Prim)op->rule->variant, load(op, self), diagonal));
}

static void lower_trace(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  REQUIRE(op, self->shape.count == 2, "trace: expected a matrix, but got tensor with dim %d",
          self->shape.count);
  REQUIRE_KIND(op, self->dtype, KIND_NUMERIC);
  DType dtype = dtype_is(self->dtype, KIND_EXACT) ? TT_I64 : self->dtype;
  Value diagonal = keep_diagonals(b, PRIM_EQ, load_as(op, self, dtype_opmath(dtype)), 0);
  result(op, ir_convert(b, ir_reduce(b, PRIM_ADD, diagonal, DIMS(0, 1)), dtype));
}

/* Lays the last axis of x along a diagonal of a tensor that is otherwise zero. */
static void result_on_diagonal(Op *op, Value x, Dims shape) {
  Builder *b = op->b;
  int row_axis = axis_arg(op, "dim1", shape.count), column_axis = axis_arg(op, "dim2", shape.count);
  REQUIRE(op, row_axis != column_axis, "diagonal dimensions cannot be identical %d, %d", row_axis,
          column_axis);
  int64_t rows = shape.at[row_axis], columns = shape.at[column_axis];
  int64_t offset = clamp_diagonal(int_arg(op, "offset", 0), rows, columns);
  int last = rank_of(b, x) - 1;
  int64_t before = offset > 0 ? offset : 0, after = columns - before - size_of(b, x, last);
  Dims batch_axes = dims_complement(DIMS(row_axis, column_axis), shape.count);
  Value row = ir_unsqueeze(b, ir_pad_axis(b, x, ir_like(b, x, 0), last, before, after), last);
  Dims order = dims_concat(batch_axes, DIMS(row_axis, column_axis));
  Value matrices = keep_diagonals(b, PRIM_EQ, ir_expand(b, row, dims_pick(shape, order)), offset);
  result(op, ir_transpose(b, matrices, dims_inverse(order)));
}

static void lower_diag_embed(Op *op) {
  Arg *self = arg(op, "self");
  int rank = self->shape.count + 1;
  REQUIRE_AS(op, TT_INDEX_ERROR, rank > 1,
             "Dimension specified as -1 but tensor has no dimensions");
  int first = axis_arg(op, "dim1", rank), second = axis_arg(op, "dim2", rank);
  int64_t offset = int_arg(op, "offset", 0);
  REQUIRE(op, offset > INT32_MIN && offset < INT32_MAX, "diag_embed: the offset is too large");
  int64_t side = self->shape.at[rank - 2] + (offset < 0 ? -offset : offset);
  Dims shape = dims_slice(self->shape, 0, rank - 2);
  shape = dims_insert(shape, first < second ? first : second, side);
  result_on_diagonal(op, load(op, self), dims_insert(shape, first < second ? second : first, side));
}

static void lower_diagonal_backward(Op *op) {
  result_on_diagonal(op, load(op, arg(op, "grad_output")), ints_arg(op, "input_sizes"));
}

/* ---- Padding ---- */

static void lower_constant_pad(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *value = arg(op, "value");
  Dims pad = ints_arg(op, "pad");
  int rank = self->shape.count;
  REQUIRE(op, pad.count % 2 == 0, "Length of pad must be even but instead it equals %d", pad.count);
  REQUIRE(op, pad.count <= 2 * rank,
          "Length of pad should be no more than twice the number of dimensions of the input. Pad "
          "length is %d while the input has %d dimensions.",
          pad.count, rank);
  Dims low = dims_filled(rank, 0), high = low;
  bool grows = false;
  for (int i = 0, axis = rank - 1; i < pad.count; i += 2, axis--) {
    int64_t before = pad.at[i], after = pad.at[i + 1], size = self->shape.at[axis];
    REQUIRE(op, before >= -size && after >= -size - (before < 0 ? before : 0),
            "The input size %" PRId64 ", plus negative padding %" PRId64 " and %" PRId64
            " resulted in a negative output size, which is invalid. Check dimension %d of your "
            "input.",
            size, before, after, axis);
    low.at[axis] = before, high.at[axis] = after;
    grows = grows || before > 0 || after > 0;
  }
  Value filler = scalar_equals(op, value, 0) ? ir_float(b, self->dtype, fixed_real(op, value))
                                             : load_checked(op, value, self->dtype);
  Value padded = ir_pad(b, load(op, self), filler, low, high, NO_DIMS);
  if (grows)
    result_formatted(op, padded, suggested_format(self));
  else
    result_strided(op, padded, strides_preserving(&(Geometry){shape_of(b, padded), self->strides}));
}

/* Spreads x along an axis of zeros of this length, `step` apart from `start` on. */
static Value spread(Builder *b, Value x, int axis, int64_t start, int64_t step, int64_t length) {
  int64_t count = size_of(b, x, axis);
  if (count == 0) return ir_full(b, dtype_of(b, x), dims_replace(shape_of(b, x), axis, length), 0);
  if (count == 1) step = 1;
  Dims none = dims_filled(rank_of(b, x), 0);
  return ir_pad(b, x, ir_like(b, x, 0), dims_replace(none, axis, start),
                dims_replace(none, axis, length - start - (count - 1) * step - 1),
                dims_replace(none, axis, step - 1));
}

static int64_t slice_bound(int64_t bound, int64_t length) {
  if (bound < 0) return bound < -length ? 0 : bound + length;
  return bound > length ? length : bound;
}

static void lower_slice_backward(Op *op) {
  Arg *grad = arg(op, "grad_output");
  Dims shape = ints_arg(op, "input_sizes");
  int axis = axis_arg(op, "dim", shape.count);
  int64_t length = shape.at[axis], step = int_arg(op, "step", 1);
  int64_t start = slice_bound(int_arg(op, "start", 0), length);
  int64_t end = slice_bound(int_arg(op, "end", length), length);
  REQUIRE(op, step > 0, "slice step must be positive");
  int64_t count = end > start ? (end - start - 1) / step + 1 : 0;
  DECLINE_UNLESS(op, shape.count > 0 && dims_equal(grad->shape, dims_replace(shape, axis, count)),
                 "the gradient does not have the slice's shape");
  result(op, spread(op->b, load(op, grad), axis, start, step, length));
}

static void lower_select_backward(Op *op) {
  Arg *grad = arg(op, "grad_output");
  Dims shape = ints_arg(op, "input_sizes");
  int axis = axis_arg(op, "dim", shape.count);
  int64_t length = shape.at[axis], index = int_arg(op, "index", 0);
  DECLINE_UNLESS(
      op, index >= -length && index < length && dims_equal(grad->shape, dims_remove(shape, axis)),
      "the gradient is not that of a selection");
  Value row = ir_unsqueeze(op->b, load(op, grad), axis);
  result(op, spread(op->b, row, axis, slice_bound(index, length), 1, length));
}

static void lower_unfold_backward(Op *op) {
  Builder *b = op->b;
  Arg *grad = arg(op, "grad_in");
  Dims sizes = ints_arg(op, "input_sizes"), shape = shape_at_least_1d(sizes);
  int axis = axis_arg(op, "dim", shape.count);
  int64_t size = int_arg(op, "size", 1), step = int_arg(op, "step", 1), length = shape.at[axis];
  REQUIRE_AS(op, TT_VALUE_ERROR, step > 0, "step is %" PRId64 " but must be > 0", step);
  REQUIRE(op, size >= 0 && size <= length, "size is %" PRId64 " but must be from 0 to %" PRId64,
          size, length);
  int64_t count = sizes.count ? (length - size) / step + 1 : 1;
  Dims unfolded = dims_append(dims_replace(shape, axis, count), size);
  REQUIRE(op, dims_product(grad->shape) == dims_product(unfolded),
          "unfold_backward: expected a gradient of shape %s", dims_text(unfolded).text);
  Value windows = ir_move_axis(b, ir_reshape(b, load(op, grad), unfolded), shape.count, axis + 1);
  Value total, zero = ir_like(b, windows, 0);
  if (count == 1) step = size;
  if (step >= size) {
    total = ir_pad_axis(b, windows, zero, axis + 1, 0, step - size);
    total = ir_reshape(b, total, dims_replace(shape, axis, count * step));
    total = ir_pad_axis(b, total, zero, axis, 0, length - count * step);
  } else {
    DType dtype = position_dtype(length);
    Value starts = ir_mul(b, ir_iota(b, dtype, DIMS(count, size), 0), ir_int(b, dtype, step));
    Value places = ir_add(b, starts, ir_iota(b, dtype, DIMS(count, size), 1));
    total = ir_put(b, PRIM_ADD, ir_expand(b, zero, shape), axis, places, windows);
  }
  result(op, ir_reshape(b, total, sizes));
}

const Rule rearrange_rules[] = {
    {"cat", lower_cat},
    {"stack", lower_stack},
    {"_stack", lower_stack},
    {"flip", lower_flip},
    {"roll", lower_roll},
    {"repeat", lower_repeat},
    {"pixel_shuffle", lower_pixel_shuffle},
    {"pixel_unshuffle", lower_pixel_shuffle},
    {"channel_shuffle", lower_channel_shuffle},
    {"tril", lower_triangle, PRIM_LE},
    {"triu", lower_triangle, PRIM_GE},
    {"trace", lower_trace},
    {"diag_embed", lower_diag_embed},
    {"diagonal_backward", lower_diagonal_backward},
    {"constant_pad_nd", lower_constant_pad},
    {"slice_backward", lower_slice_backward},
    {"select_backward", lower_select_backward},
    {"unfold_backward", lower_unfold_backward},
    {0},
};
