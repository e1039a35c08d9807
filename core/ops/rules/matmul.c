/* Matrix products. Half types accumulate in float32, take the bias there, and round once. */
#include "ops/lib/layers.h"

/* The names and ranks of a product's two factors. */
typedef struct Factors {
  const char *left, *right;
  int left_rank, right_rank;
} Factors;

enum { KEEPS_BATCH, SUMS_BATCH };

static void check_ranks(Op *op, const Arg *left, const Arg *right) {
  const Factors *factors = op->rule->data;
  static const char *const nouns[] = {"", "vector", "matrix", "3D tensor"};
  REQUIRE(op, left->shape.count == factors->left_rank, "%s must be a %s, got %d-D tensor",
          left->name, nouns[factors->left_rank], left->shape.count);
  REQUIRE(op, right->shape.count == factors->right_rank, "%s must be a %s, got %d-D tensor",
          right->name, nouns[factors->right_rank], right->shape.count);
}

static void check_sizes(Op *op, Dims left, Dims right) {
  if (left.count == 3)
    REQUIRE(op, left.at[0] == right.at[0] && left.at[2] == right.at[1],
            "Expected size for first two dimensions of batch2 tensor to be: %s but got: %s.",
            dims_text(dims_remove(left, 1)).text, dims_text(dims_remove(right, 2)).text);
  else if (right.count == 2)
    REQUIRE(op, left.at[1] == right.at[0],
            "mat1 and mat2 shapes cannot be multiplied (%" PRId64 "x%" PRId64 " and %" PRId64
            "x%" PRId64 ")",
            left.at[0], left.at[1], right.at[0], right.at[1]);
  else if (left.count == 2)
    REQUIRE(op, left.at[1] == right.at[0],
            "size mismatch, got mat (%" PRId64 "x%" PRId64 "), vec (%" PRId64 ")", left.at[0],
            left.at[1], right.at[0]);
  else
    REQUIRE(op, left.at[0] == right.at[0],
            "inconsistent tensor size, expected tensor [%" PRId64 "] and src [%" PRId64
            "] to have the same number of elements",
            left.at[0], right.at[0]);
}

static void check_factors(Op *op, const Arg *left, const Arg *right) {
  check_ranks(op, left, right);
  check_sizes(op, left->shape, right->shape);
  REQUIRE(op, left->dtype == right->dtype,
          "expected %s and %s to have the same dtype, but got: %s != %s", left->name, right->name,
          dtype_name(left->dtype), dtype_name(right->dtype));
  REQUIRE_KIND(op, left->dtype, KIND_NUMERIC);
}

static Value contract(Op *op, Value left, Value right, DType dtype) {
  int last = rank_of(op->b, left) - 1;
  DotAxes axes = {.left_contracted = DIMS(last), .right_contracted = DIMS(0)};
  if (op->rule->variant == SUMS_BATCH)
    axes = (DotAxes){.left_contracted = DIMS(0, 2), .right_contracted = DIMS(0, 1)};
  else if (last == 2)
    axes = (DotAxes){DIMS(0), DIMS(0), DIMS(2), DIMS(1)};
  return ir_dot(op->b, left, right, &axes, dtype);
}

static bool repeats_one_matrix(const Arg *batch) {
  return batch->shape.count == 3 && batch->shape.at[0] > 1 && batch->strides.at[0] == 0;
}

/* A matrix that was expanded to a batch is read once, or the compiler would write out each copy. */
static Value contract_with_shared(Op *op, Arg *left, Arg *right, DType dtype) {
  Builder *b = op->b;
  Value x = load(op, left), y = load(op, right);
  if (repeats_one_matrix(right)) {
    DotAxes axes = {.left_contracted = DIMS(2), .right_contracted = DIMS(0)};
    return ir_dot(b, x, ir_squeeze(b, ir_narrow(b, y, 0, 0, 1), 0), &axes, dtype);
  }
  DotAxes axes = {.left_contracted = DIMS(1), .right_contracted = DIMS(1)};
  x = ir_squeeze(b, ir_narrow(b, x, 0, 0, 1), 0);
  return ir_swap_axes(b, ir_dot(b, x, y, &axes, dtype), 0, 1);
}

static Arg *left_factor(Op *op) { return arg(op, ((const Factors *)op->rule->data)->left); }
static Arg *right_factor(Op *op) { return arg(op, ((const Factors *)op->rule->data)->right); }

static Value wide_product(Op *op) {
  Arg *left = left_factor(op), *right = right_factor(op);
  check_factors(op, left, right);
  if (op->rule->variant == KEEPS_BATCH && (repeats_one_matrix(left) || repeats_one_matrix(right)))
    return contract_with_shared(op, left, right, dtype_opmath(left->dtype));
  return contract(op, load(op, left), load(op, right), dtype_opmath(left->dtype));
}

static void result_product(Op *op, Value product) {
  DType given = left_factor(op)->dtype;
  DType dtype = (DType)int_arg(op, "out_dtype", given);
  REQUIRE(op, dtype == given || dtype == dtype_opmath(given),
          "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs");
  result(op, ir_convert(op->b, product, dtype));
}

static Value scaled_by(Op *op, Value x, Arg *factor) {
  if (scalar_equals(op, factor, 1)) return x;
  return ir_mul(op->b, x, load_checked(op, factor, dtype_of(op->b, x)));
}

/* beta * self + alpha * product, where a zero beta hides any NaN in self. */
static Value add_self(Op *op, Value product) {
  Builder *b = op->b;
  Arg *self = arg(op, "self"), *beta = arg(op, "beta");
  Dims shape = shape_of(b, product), joint;
  if (!dims_broadcast(self->shape, shape, &joint) || !dims_equal(joint, shape))
    return builder_fail(b, TT_RUNTIME_ERROR,
                        "The expanded size of the tensor must match the existing size. Target "
                        "sizes: %s. Tensor sizes: %s",
                        dims_text(shape).text, dims_text(self->shape).text);
  product = scaled_by(op, product, arg(op, "alpha"));
  if (scalar_equals(op, beta, 0)) return product;
  return ir_add(b, product, scaled_by(op, load_as(op, self, dtype_of(b, product)), beta));
}

static Value wide_affine(Op *op) {
  Value product = wide_product(op);
  Arg *self = arg(op, "self");
  if (self->dtype != (DType)int_arg(op, "out_dtype", TT_NO_DTYPE))
    require_dtype(op, self, left_factor(op)->dtype);
  return add_self(op, product);
}

static void lower_product(Op *op) { result_product(op, wide_product(op)); }
static void lower_affine(Op *op) { result_product(op, wide_affine(op)); }

static void lower_affine_activation(Op *op) {
  Builder *b = op->b;
  Value x = wide_affine(op);
  bool uses_gelu = bool_arg(op, "use_gelu", false);
  REQUIRE_KIND(op, dtype_of(b, x), uses_gelu ? KIND_FLOAT : KIND_REAL);
  result_product(op, gelu_or_relu(b, x, uses_gelu));
}

static void lower_vdot(Op *op) {
  Arg *left = left_factor(op), *right = right_factor(op);
  check_factors(op, left, right);
  result_product(op, contract(op, conjugate_of(op->b, load(op, left)), load(op, right),
                              dtype_opmath(left->dtype)));
}

static void check_addr_scalar(Op *op, const Arg *scalar, DType dtype) {
  REQUIRE(op, scalar->dtype != TT_BOOL || dtype == TT_BOOL,
          "Boolean %s only supported for Boolean results.", scalar->name);
  REQUIRE(op, dtype_is(dtype, KIND_INEXACT) || dtype_is(scalar->dtype, KIND_EXACT),
          "For integral input tensors, argument %s must not be a floating point number.",
          scalar->name);
}

static void lower_addr(Op *op) {
  Builder *b = op->b;
  Arg *column = left_factor(op), *row = right_factor(op);
  check_ranks(op, column, row);
  DType dtype = RESULT_TYPE(op, arg(op, "self"), column, row), wide = dtype_opmath(dtype);
  check_addr_scalar(op, arg(op, "beta"), dtype);
  check_addr_scalar(op, arg(op, "alpha"), dtype);
  Value outer = ir_mul(b, ir_unsqueeze(b, load_as(op, column, wide), 1), load_as(op, row, wide));
  Value sum = ir_convert(b, add_self(op, outer), dtype);
  Arg *out = destination(op, 0);
  result(op,
         is_given(out) && dtype_can_cast(dtype, out->dtype) ? ir_convert(b, sum, out->dtype) : sum);
}

static const Factors MM = {"self", "mat2", 2, 2}, BMM = {"self", "mat2", 3, 3};
static const Factors ADDMM = {"mat1", "mat2", 2, 2}, BATCHES = {"batch1", "batch2", 3, 3};

const Rule matmul_rules[] = {
    {"mm", lower_product, .data = &MM},
    {"bmm", lower_product, .data = &BMM},
    {"mv", lower_product, .data = &(const Factors){"self", "vec", 2, 1}},
    {"dot", lower_product, .data = &(const Factors){"self", "tensor", 1, 1}},
    {"vdot", lower_vdot, .data = &(const Factors){"self", "other", 1, 1}},
    {"addmm", lower_affine, .data = &ADDMM},
    {"baddbmm", lower_affine, .data = &BATCHES},
    {"addbmm", lower_affine, SUMS_BATCH, &BATCHES},
    {"addmv", lower_affine, .data = &(const Factors){"mat", "vec", 2, 1}},
    {"addr", lower_addr, .data = &(const Factors){"vec1", "vec2", 1, 1}},
    {"_addmm_activation", lower_affine_activation, .data = &ADDMM},
    {0},
};
