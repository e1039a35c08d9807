/* Quantised, grouped and trilinear products. */
#include "ops/lib/indices.h"
#include "ops/lib/layers.h"
#include "ops/lib/ragged_products.h"

static const DotAxes MATRIX_AXES = {.left_contracted = {1, {1}}, .right_contracted = {1, {0}}};

static void check_matrices(Op *op, Dims left, Dims right) {
  REQUIRE(op, left.count == 2 && right.count == 2 && left.at[1] == right.at[0],
          "%s: matrices of shapes %s and %s cannot be multiplied", op->rule->name,
          dims_text(left).text, dims_text(right).text);
}

static void lower_int_mm(Op *op) {
  Arg *left = arg(op, "self"), *right = arg(op, "mat2");
  check_matrices(op, left->shape, right->shape);
  if (left->dtype != TT_U8) require_dtype(op, left, TT_I8);
  require_dtype(op, right, TT_I8);
  Builder *b = op->b;
  Value x = load(op, left), y = load(op, right);
  if (left->dtype == TT_I8) {
    result(op, ir_dot(b, x, y, &MATRIX_AXES, TT_I32));
    return;
  }
  /* So that the product stays in int8, x is lowered by 128, and the columns' sums make up for it.
   */
  enum { MIDDLE = 128 };
  Value centred = ir_bitcast(b, ir_xor(b, x, ir_like(b, x, MIDDLE)), TT_I8);
  Value sums = ir_reduce(b, PRIM_ADD, ir_convert(b, y, TT_I32), DIMS(0));
  result(op, ir_add(b, ir_dot(b, centred, y, &MATRIX_AXES, TT_I32), times(b, sums, MIDDLE)));
}

static void lower_int8_weight_mm(Op *op) {
  Builder *b = op->b;
  Arg *input = arg(op, "self"), *weight = arg(op, "mat2"), *scales = arg(op, "scales");
  REQUIRE(op, weight->shape.count == 2, "_weight_int8pack_mm: expect B to be 2D tensor.");
  check_matrices(op, input->shape, dims_pick(weight->shape, DIMS(1, 0)));
  REQUIRE(op, dtype_is(input->dtype, KIND_FLOAT) && dtype_opmath(input->dtype) == TT_F32,
          "_weight_int8pack_mm: expect A to be either 32-bit or 16-bit float tensor.");
  require_dtype(op, weight, TT_I8);
  require_shape(op, scales, DIMS(weight->shape.at[0]));
  DotAxes axes = {.left_contracted = DIMS(1), .right_contracted = DIMS(1)};
  Value product = ir_dot(b, load(op, input), load_as(op, weight, input->dtype), &axes, TT_F32);
  result(op, ir_convert(b, ir_mul(b, product, load_as(op, scales, TT_F32)), input->dtype));
}

/* ---- Float8. Every such number is a bfloat16, so that the product is exact on any chip. ---- */

static void check_float8(Op *op, const Arg *left, const Arg *right) {
  ignore_args(op, "use_fast_accum recipe_a recipe_b swizzle_a swizzle_b");
  Dims contracted = ints_arg(op, "contraction_dim");
  DECLINE_UNLESS(op, !contracted.count || dims_equal(contracted, DIMS(1, 0)),
                 "only plain products");
  REQUIRE(op, is_float8(left->dtype) && is_float8(right->dtype),
          "Expected mat1 and mat2 to be Float8 matrices, got %s and %s", dtype_name(left->dtype),
          dtype_name(right->dtype));
}

/* One scale for the whole tensor, or one for each row or column. */
static Value load_scale(Op *op, const char *name, Dims line_shape) {
  Arg *scale = arg(op, name);
  if (scale->kind == TT_ARG_LIST && scale->count == 1) scale = scale->items;
  bool is_single = dims_product(scale->shape) == 1;
  if (scale->kind == TT_ARG_LIST || scale->dtype != TT_F32 ||
      !(is_single || dims_equal(scale->shape, line_shape)))
    return builder_fail(op->b, TT_RUNTIME_ERROR,
                        "%s: `%s` must be one float32 tensor, of one element or of size %s",
                        op->rule->name, name, dims_text(line_shape).text);
  return ir_reshape(op->b, load(op, scale), is_single ? NO_DIMS : line_shape);
}

static void lower_scaled_mm(Op *op) {
  Builder *b = op->b;
  Arg *left = arg(op, "self"), *right = arg(op, "mat2"), *bias = arg(op, "bias");
  ignore_args(op, "scale_result");
  check_matrices(op, left->shape, right->shape);
  check_float8(op, left, right);
  int64_t rows = left->shape.at[0], columns = right->shape.at[1];
  REQUIRE(op, !is_given(bias) || dims_product(bias->shape) == columns,
          "Bias must be size %" PRId64 " but got %s", columns, dims_text(bias->shape).text);
  Value y =
      ir_dot(b, load_as(op, left, TT_BF16), load_as(op, right, TT_BF16), &MATRIX_AXES, TT_F32);
  y = ir_mul(b, y,
             ir_mul(b, load_scale(op, "scale_a", DIMS(rows, 1)),
                    load_scale(op, "scale_b", DIMS(1, columns))));
  if (is_given(bias)) y = ir_add(b, y, ir_flatten(b, load_as(op, bias, TT_F32)));
  DType dtype = (DType)int_arg(op, "out_dtype", left->dtype);
  if (is_float8(dtype) && is_given(arg(op, "scale_result")))
    y = ir_div(b, y, load_scale(op, "scale_result", NO_DIMS));
  result(op, ir_convert(b, y, dtype));
}

/* ---- Grouped products ---- */

static void check_grouped(Op *op, const Arg *left, const Arg *right, const Arg *offsets) {
  int left_rank = left->shape.count, right_rank = right->shape.count;
  REQUIRE(op, left_rank == 2 || left_rank == 3, "mat_a has to be 2 or 3d");
  REQUIRE(op, right_rank == 2 || right_rank == 3, "mat_b has to be 2 or 3d");
  REQUIRE(op, left->shape.at[left_rank - 1] == right->shape.at[right_rank - 2],
          "contraction dimension of mat_a and mat_b must match");
  REQUIRE(op, is_given(offsets) == (left_rank == 2 || right_rank == 2),
          "Have to provide offsets if there is a 2d matrix, or no offset if both matrices are 3d");
  REQUIRE(op, !is_given(offsets) || (offsets->shape.count == 1 && offsets->dtype == TT_I32),
          "offs has to be 1D and int32");
  REQUIRE(op, !is_given(arg(op, "bias")), "Bias not supported yet");
  int64_t groups = (is_given(offsets) ? offsets : left)->shape.at[0];
  REQUIRE(op,
          (left_rank == 2 || left->shape.at[0] == groups) &&
              (right_rank == 2 || right->shape.at[0] == groups),
          "matrix batch sizes have to match");
}

static bool is_column_major(const Arg *x) {
  int last = x->shape.count - 1;
  return last > 0 && x->strides.at[last - 1] < x->strides.at[last];
}

static Value grouped_product(Op *op, Value left, Value right, Arg *offsets, DType dtype) {
  Builder *b = op->b;
  if (!is_given(offsets))
    return ir_convert(
        b, ir_dot(b, left, right, &(DotAxes){DIMS(0), DIMS(0), DIMS(2), DIMS(1)}, TT_F32), dtype);
  return ragged_product(b, (Matrices){left, is_column_major(arg(op, "self"))},
                        (Matrices){right, is_column_major(arg(op, "mat2"))}, load(op, offsets),
                        dtype);
}

/* The least rows, and rows for each group, and the narrowest matrices, at which the grouped kernels
 * have been published as the faster. See docs/kernels.md. */
static bool suits_grouped_kernel(const Arg *left, const Arg *right, const Arg *offsets) {
  enum { MIN_ROWS = 4096, MIN_GROUP_ROWS = 256, MIN_WIDTH = 256 };
  if (!is_given(offsets) || !offsets->shape.at[0] || left->dtype == TT_F16) return false;
  int left_rank = left->shape.count, right_rank = right->shape.count;
  int64_t sizes[] = {left->shape.at[left_rank - 2], left->shape.at[left_rank - 1],
                     right->shape.at[right_rank - 1]};
  int64_t rows = sizes[1 + left_rank - right_rank];
  for (int i = 0; i < COUNT_OF(sizes); i++)
    if (sizes[i] < MIN_WIDTH) return false;
  return rows >= MIN_ROWS && rows / offsets->shape.at[0] >= MIN_GROUP_ROWS;
}

/* The kernels cut the rows of the left operand, or the axis that is summed. A stack of matrices
 * goes in as it is stored, so that the weights are not transposed first. */
static Value grouped_product_by_kernel(Op *op, Arg *left, Arg *right, Arg *offsets) {
  Builder *b = op->b;
  Value inputs[] = {load(op, left), load(op, right), load(op, offsets)};
  Dims shape = DIMS(size_of(b, inputs[0], -2), size_of(b, inputs[1], -1));
  if (left->shape.count == right->shape.count) {
    Value sums = ir_full(b, left->dtype, dims_concat(offsets->shape, shape), 0);
    ir_kernel(b, TUNED_GROUPED_SUMS, NO_DIMS, inputs, COUNT_OF(inputs), &sums, 1);
    return sums;
  }
  bool cuts_columns = left->shape.count == 3;
  if (cuts_columns) {
    inputs[0] = ir_swap_axes(b, load(op, right), 0, 1);
    inputs[1] = ir_swap_axes(b, load(op, left), 1, 2);
    shape = DIMS(shape.at[1], shape.at[0]);
  }
  bool is_transposed = cuts_columns ? left->strides.at[2] == 1 : right->strides.at[1] == 1;
  if (is_transposed) inputs[1] = ir_swap_axes(b, inputs[1], 1, 2);
  Value rows = ir_full(b, left->dtype, shape, 0);
  ir_kernel(b, TUNED_GROUPED_ROWS, DIMS(is_transposed), inputs, COUNT_OF(inputs), &rows, 1);
  return cuts_columns ? ir_swap_axes(b, rows, 0, 1) : rows;
}

static void lower_grouped_mm(Op *op) {
  Arg *left = arg(op, "self"), *right = arg(op, "mat2"), *offsets = arg(op, "offs");
  check_grouped(op, left, right, offsets);
  REQUIRE(op, left->dtype == TT_F32 || left->dtype == TT_BF16 || left->dtype == TT_F16,
          "Expected mat_a to be Float32, BFloat16 or Float16 matrix, got %s",
          dtype_name(left->dtype));
  require_dtype(op, right, left->dtype);
  REQUIRE(op, int_arg(op, "out_dtype", left->dtype) == left->dtype,
          "Grouped gemm output dtype must match `mat_a` dtype");
  Value operands[] = {load(op, left), load(op, right)}, product = 0;
  bool is_offered = suits_grouped_kernel(left, right, offsets);
  Choice choice = {0};
  if (is_offered) {
    (void)load(op, offsets); /* both branches read it */
    choice = ir_if(op->b, ir_int(op->b, TT_BOOL, true));
    product = grouped_product_by_kernel(op, left, right, offsets);
    ir_else(op->b, &choice, &product, 1);
  }
  product = grouped_product(op, operands[0], operands[1], offsets, left->dtype);
  if (is_offered) ir_end_if(op->b, &choice, &product, 1);
  result(op, product);
}

/* The scales of the product's rows or columns, ready to broadcast. An operand that is cut along
 * them has one for each, and any other operand has one for each in each group. */
static Value load_group_scales(Op *op, const char *name, const Arg *operand, Dims shape, int axis) {
  Builder *b = op->b;
  Arg *offsets = arg(op, "offs");
  int64_t groups = (is_given(offsets) ? offsets : operand)->shape.at[0];
  int64_t lines = shape.at[shape.count - 2 + axis];
  bool is_stacked = operand->shape.count == 3;
  int64_t sets = is_stacked || shape.count == 3 ? groups : 1;
  Value scales = load_scale(op, name, is_stacked ? DIMS(sets, lines) : DIMS(sets * lines));
  if (!rank_of(b, scales)) return scales;
  scales = ir_reshape(b, scales, DIMS(sets, lines));
  if (shape.count == 3) return ir_unsqueeze(b, scales, 2 - axis);
  if (is_stacked)
    scales = ir_take(b, scales, 0, marks_passed(b, load(op, offsets), shape.at[1 - axis]));
  return axis == 0 ? ir_swap_axes(b, scales, 0, 1) : scales;
}

static void lower_scaled_grouped_mm(Op *op) {
  Builder *b = op->b;
  Arg *left = arg(op, "self"), *right = arg(op, "mat2"), *offsets = arg(op, "offs");
  check_grouped(op, left, right, offsets);
  check_float8(op, left, right);
  if (builder_failed(b)) return;
  Value y =
      grouped_product(op, load_as(op, left, TT_BF16), load_as(op, right, TT_BF16), offsets, TT_F32);
  if (builder_failed(b)) return;
  Dims shape = shape_of(b, y);
  y = ir_mul(b, y, load_group_scales(op, "scale_a", left, shape, 0));
  y = ir_mul(b, y, load_group_scales(op, "scale_b", right, shape, 1));
  result(op, ir_convert(b, y, (DType)int_arg(op, "out_dtype", TT_BF16)));
}

/* ---- Trilinear: three tensors broadcast, multiplied and summed, as two contractions ---- */

/* A value, and which axes of the broadcast shape it has. Those of size one are left out. */
typedef struct Factor {
  Value value;
  Dims labels;
} Factor;

static Dims wrapped_axes(Op *op, const char *name, int rank) {
  return arg(op, name)->count ? axes_arg(op, name, rank) : NO_DIMS;
}

static Factor load_factor(Op *op, const char *name, const char *expand_name, Dims *joint_shape) {
  Arg *tensor = arg(op, name);
  int rank = joint_shape->count;
  Dims own = dims_complement(wrapped_axes(op, expand_name, rank), rank), sizes = NO_DIMS;
  Factor factor = {0};
  if (own.count != tensor->shape.count)
    builder_fail(op->b, TT_RUNTIME_ERROR, "_trilinear: number of dimensions must match");
  for (int i = 0; i < own.count; i++) {
    int64_t size = tensor->shape.at[i], *joint = &joint_shape->at[own.at[i]];
    if (size == 1) continue;
    if (*joint != 1 && *joint != size)
      builder_fail(op->b, TT_RUNTIME_ERROR, "_trilinear: non-broadcast dimensions must match");
    *joint = size;
    sizes = dims_append(sizes, size);
    factor.labels = dims_append(factor.labels, own.at[i]);
  }
  factor.value = ir_reshape(op->b, load_wide(op, tensor), sizes);
  return factor;
}

/* Where those of the wanted labels that the factor has are in it. */
static Dims label_axes(Dims labels, Dims wanted) {
  Dims axes = NO_DIMS;
  for (int i = 0; i < wanted.count; i++)
    for (int axis = 0; axis < labels.count; axis++)
      if (labels.at[axis] == wanted.at[i]) axes = dims_append(axes, axis);
  return axes;
}

static Dims labels_among(Dims labels, Dims others, bool is_among) {
  Dims chosen = NO_DIMS;
  for (int i = 0; i < labels.count; i++)
    if (dims_contain(others, labels.at[i]) == is_among) chosen = dims_append(chosen, labels.at[i]);
  return chosen;
}

/* Sums over the shared labels that are not needed afterwards. */
static Factor multiply_factors(Builder *b, Factor left, Factor right, Dims needed) {
  Dims shared = labels_among(left.labels, right.labels, true);
  Dims batch = labels_among(shared, needed, true), summed = labels_among(shared, needed, false);
  DotAxes axes = {label_axes(left.labels, batch), label_axes(right.labels, batch),
                  label_axes(left.labels, summed), label_axes(right.labels, summed)};
  Dims free = dims_concat(labels_among(left.labels, shared, false),
                          labels_among(right.labels, shared, false));
  return (Factor){ir_dot(b, left.value, right.value, &axes, dtype_of(b, left.value)),
                  dims_concat(batch, free)};
}

static void lower_trilinear(Op *op) {
  Builder *b = op->b;
  DType dtype = arg(op, "i1")->dtype;
  int rank = arg(op, "i1")->shape.count + arg(op, "expand1")->count;
  DECLINE_UNLESS(op, rank < TT_MAX_RANK / 2, "too many dimensions");
  int64_t unrolled = int_arg(op, "unroll_dim", 0);
  REQUIRE(op, unrolled >= 0 && unrolled < rank, "unroll_dim must be in [0,%d]", rank - 1);
  require_dtype(op, arg(op, "i2"), dtype);
  require_dtype(op, arg(op, "i3"), dtype);
  REQUIRE_KIND(op, dtype, KIND_NUMERIC);
  Dims shape = dims_filled(rank, 1), kept = dims_complement(wrapped_axes(op, "sumdim", rank), rank);
  Factor first = load_factor(op, "i1", "expand1", &shape);
  Factor second = load_factor(op, "i2", "expand2", &shape);
  Factor third = load_factor(op, "i3", "expand3", &shape);
  Factor all = multiply_factors(
      b, multiply_factors(b, first, second, dims_concat(kept, third.labels)), third, kept);
  Value sums = ir_reduce(b, PRIM_ADD, all.value,
                         label_axes(all.labels, labels_among(all.labels, kept, false)));
  sums = ir_transpose(b, sums, label_axes(labels_among(all.labels, kept, true), kept));
  result(op, ir_convert(b, ir_reshape(b, sums, dims_pick(shape, kept)), dtype));
}

const Rule matmul_special_rules[] = {
    {"_int_mm", lower_int_mm},
    {"_weight_int8pack_mm", lower_int8_weight_mm},
    {"_scaled_mm", lower_scaled_mm},
    {"_scaled_mm_v2", lower_scaled_mm},
    {"_grouped_mm", lower_grouped_mm},
    {"_scaled_grouped_mm", lower_scaled_grouped_mm},
    {"_scaled_grouped_mm_v2", lower_scaled_grouped_mm},
    {"_trilinear", lower_trilinear},
    {0},
};
