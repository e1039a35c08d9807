/* Comparisons, logical and bitwise ops, and choices between values. */
#include "ops/lib/elementwise.h"
#include "ops/lib/indices.h"

/* ---- Predicates ---- */

static Value is_positive_infinity(Builder *b, Value x) {
  return ir_and(b, is_infinite(b, x), is_above(b, x, 0));
}

static Value is_negative_infinity(Builder *b, Value x) {
  return ir_and(b, is_infinite(b, x), is_below(b, x, 0));
}

static void lower_logical(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Arg *other = arg(op, "other");
  Prim prim = op->rule->variant;
  Dims shape = BROADCAST_SHAPE(op, self, other);
  Value x = load_as(op, self, TT_BOOL);
  Value truth =
      prim == PRIM_NOT ? ir_not(b, x) : ir_binary(b, prim, x, load_as(op, other, TT_BOOL));
  result_elementwise(op, ir_expand(b, truth, shape));
}

/* ---- Shifts. Like PyTorch's, the primitives shift everything out when the count is negative or
 * too large. ---- */

static Value shift_right(Builder *b, Value x, Value count) {
  return has_kind(b, x, KIND_SIGNED) ? ir_sar(b, x, count) : ir_shr(b, x, count);
}

/* ---- Extremes and clamps ---- */

static Value ignoring_nan(Builder *b, Prim extreme, Value x, Value y) {
  Value both = ir_binary(b, extreme, x, y);
  if (has_kind(b, x, KIND_EXACT)) return both;
  return ir_select(b, is_nan(b, x), y, ir_select(b, is_nan(b, y), x, both));
}

static Value max_of_numbers(Builder *b, Value x, Value y) {
  return ignoring_nan(b, PRIM_MAX, x, y);
}

static Value min_of_numbers(Builder *b, Value x, Value y) {
  return ignoring_nan(b, PRIM_MIN, x, y);
}

static void lower_clamp(Op *op) {
  Builder *b = op->b;
  Arg *low = arg(op, "min");
  Arg *high = arg(op, "max");
  REQUIRE(op, is_given(low) || is_given(high),
          "torch.clamp: At least one of 'min' or 'max' must not be None");
  bool has_number = is_python_number(low) || is_python_number(high);
  unsigned traits = KIND_ORDERED | TRAIT_NARROW | TRAIT_FITS | (has_number ? TRAIT_SAME_OUT : 0);
  Operands x = LOAD_OPERANDS(op, traits, arg(op, "self"), low, high);
  Value value = x.at[0];
  if (is_given(low)) value = ir_max(b, value, x.at[1]);
  if (is_given(high)) value = ir_min(b, value, x.at[2]);
  result_of_operands(op, &x, value);
}

/* ---- Choices ---- */

static void lower_where(Op *op) {
  Arg *condition = arg(op, "condition");
  Arg *self = arg(op, "self");
  Arg *other = arg(op, "other");
  REQUIRE(op, condition->dtype == TT_BOOL || condition->dtype == TT_U8,
          "where expected condition to be a boolean tensor, but got a tensor with dtype %s",
          dtype_name(condition->dtype));
  Dims shape = BROADCAST_SHAPE(op, condition, self, other);
  Operands x = LOAD_OPERANDS(op, KIND_ANY | TRAIT_NARROW | TRAIT_SAME_OUT, self, other);
  x.shape = shape;
  /* An 8-bit float has been widened for arithmetic, but is only moved here. */
  for (int i = 0; i < 2 && x.compute != x.dtype; i++)
    x.at[i] = load_as(op, i ? other : self, x.dtype);
  result_of_operands(op, &x, ir_select(op->b, load_as(op, condition, TT_BOOL), x.at[0], x.at[1]));
}

/* What load_checked does for a number, for a value that is on the device. */
static void require_fit(Op *op, Value x, DType dtype) {
  Builder *b = op->b;
  if (dtype_can_cast(dtype_of(b, x), dtype) || dtype == TT_BOOL) return;
  Value fits = is_equal_to(b, ir_imag(b, x), 0);
  if (dtype_is(dtype, KIND_INTEGER)) {
    Value real = ir_real(b, x);
    fits = ir_and(b, fits, is_at_least(b, real, (double)dtype_lowest_int(dtype)));
    fits = ir_and(b, fits, is_at_most(b, real, (double)dtype_highest_int(dtype)));
  }
  require_on_device(op, fits, TT_RUNTIME_ERROR,
                    "value cannot be converted to type %s without overflow", dtype_name(dtype));
}

static void lower_masked_fill(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  Arg *mask = arg(op, "mask");
  Arg *filler = arg(op, "value");
  REQUIRE(op, filler->shape.count == 0,
          "masked_fill_ only supports a 0-dimensional value tensor, but got tensor with %d "
          "dimension(s).",
          filler->shape.count);
  REQUIRE(op, mask->dtype == TT_BOOL,
          "masked_fill_ only supports boolean masks, but got mask with dtype %s",
          dtype_name(mask->dtype));
  Dims shape = BROADCAST_SHAPE(op, self, mask);
  Value chosen = load(op, mask);
  if (op->is_in_place) {
    REQUIRE(op, dims_equal(shape, self->shape),
            "output with shape %s doesn't match the broadcast shape %s",
            dims_text(self->shape).text, dims_text(shape).text);
    allow_self_overlap(op);
    chosen = mask_of_memory(b, chosen, self);
  }
  if (filler->kind == TT_ARG_TENSOR) require_fit(op, load(op, filler), self->dtype);
  Value filled = ir_select(b, chosen, load_checked(op, filler, self->dtype), load(op, self));
  result(op, ir_expand(b, filled, shape));
}

enum {
  ANY_AS_IT_IS = KIND_ANY | TRAIT_NARROW,
  ORDERED_AS_IT_IS = KIND_ORDERED | TRAIT_NARROW,
};

const Rule logic_rules[] = {
    BINARY_RULE("eq", ANY_AS_IT_IS, ir_eq),
    BINARY_RULE("ne", ANY_AS_IT_IS, ir_ne),
    BINARY_RULE("lt", ORDERED_AS_IT_IS, ir_lt),
    BINARY_RULE("le", ORDERED_AS_IT_IS, ir_le),
    BINARY_RULE("gt", ORDERED_AS_IT_IS, ir_gt),
    BINARY_RULE("ge", ORDERED_AS_IT_IS, ir_ge),
    UNARY_RULE("isnan", ANY_AS_IT_IS, is_nan),
    UNARY_RULE("isinf", ANY_AS_IT_IS, is_infinite),
    UNARY_RULE("isposinf", KIND_ORDERED | TRAIT_SAME_OUT, is_positive_infinity),
    UNARY_RULE("isneginf", KIND_ORDERED | TRAIT_SAME_OUT, is_negative_infinity),
    UNARY_RULE("signbit", KIND_ORDERED | TRAIT_SAME_OUT, has_sign_bit),
    {"logical_not", lower_logical, PRIM_NOT},
    {"logical_and", lower_logical, PRIM_AND},
    {"logical_or", lower_logical, PRIM_OR},
    {"logical_xor", lower_logical, PRIM_XOR},
    UNARY_RULE("bitwise_not", KIND_EXACT | TRAIT_SAME_OUT, ir_not),
    BINARY_RULE("bitwise_and", KIND_EXACT, ir_and),
    BINARY_RULE("bitwise_or", KIND_EXACT, ir_or),
    BINARY_RULE("bitwise_xor", KIND_EXACT, ir_xor),
    BINARY_RULE("bitwise_left_shift", KIND_INTEGER, ir_shl),
    BINARY_RULE("bitwise_right_shift", KIND_INTEGER, shift_right),
    BINARY_RULE("__lshift__", KIND_INTEGER, ir_shl),
    BINARY_RULE("__rshift__", KIND_INTEGER, shift_right),
    BINARY_RULE("maximum", ORDERED_AS_IT_IS, ir_max),
    BINARY_RULE("minimum", ORDERED_AS_IT_IS, ir_min),
    BINARY_RULE("fmax", ORDERED_AS_IT_IS, max_of_numbers),
    BINARY_RULE("fmin", ORDERED_AS_IT_IS, min_of_numbers),
    {"clamp", lower_clamp},
    {"clamp_min", lower_clamp},
    {"clamp_max", lower_clamp},
    {"where", lower_where},
    {"masked_fill", lower_masked_fill},
    {0},
};
