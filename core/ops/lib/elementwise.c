#include "ops/lib/elementwise.h"

static void require_kind(Op *op, DType dtype, unsigned traits) {
  REQUIRE_KIND(op, dtype, traits & KIND_ANY);
}

static Value load_operand(Op *op, const Operands *operands, Arg *argument, bool is_last) {
  if (is_last && (operands->traits & TRAIT_WIDE_LAST) && argument->shape.count == 0) {
    return load_as(op, argument, operands->compute);
  }
  bool must_fit = (operands->traits & TRAIT_FITS) && is_python_number(argument);
  Value value = must_fit ? load_checked(op, argument, operands->dtype)
                         : load_as(op, argument, operands->dtype);
  return ir_convert(op->b, value, operands->compute);
}

Operands load_operands(Op *op, unsigned traits, Arg *const *arguments, int count) {
  Operands operands = {.dtype = TT_F32, .compute = TT_F32, .traits = traits};
  operands.shape = broadcast_shape(op, arguments, count);
  DType dtype = result_type(op, arguments, count);
  if (builder_failed(op->b)) return operands;
  if ((traits & TRAIT_TO_FLOAT) && dtype_is(dtype, KIND_EXACT)) dtype = op->default_dtype;
  require_kind(op, dtype, traits);

  bool stays_narrow = (traits & TRAIT_NARROW) && dtype_bytes(dtype) > 1;
  operands.dtype = dtype;
  operands.compute = stays_narrow ? dtype : dtype_opmath(dtype);
  for (int i = 0; i < count; i++) {
    if (!is_given(arguments[i])) continue;
    operands.at[i] = load_operand(op, &operands, arguments[i], i == count - 1);
  }
  return operands;
}

void result_of_operands(Op *op, const Operands *operands, Value value) {
  Builder *b = op->b;
  if (dtype_of(b, value) == operands->compute) value = ir_convert(b, value, operands->dtype);
  const Arg *target = destination(op, 0);
  REQUIRE(op,
          !(operands->traits & TRAIT_SAME_OUT) || !is_given(target) ||
              target->dtype == dtype_of(b, value),
          "Found dtype %s but expected %s", dtype_name(target->dtype),
          dtype_name(dtype_of(b, value)));
  result_elementwise(op, ir_expand(b, value, operands->shape));
}

Value scalar_like(Op *op, const char *name, Value like) {
  return load_checked(op, arg(op, name), dtype_of(op->b, like));
}

void lower_formula(Op *op) {
  const Formula *formula = op->rule->data;
  Arg *arguments[MAX_OPERANDS];
  int count = 0;
  for (; count < MAX_OPERANDS && formula->operands[count]; count++) {
    arguments[count] = arg(op, formula->operands[count]);
  }
  Operands x = load_operands(op, (unsigned)op->rule->variant, arguments, count);
  if (builder_failed(op->b)) return;
  Value value = formula->unary    ? formula->unary(op->b, x.at[0])
                : formula->binary ? formula->binary(op->b, x.at[0], x.at[1])
                                  : formula->general(op, x.at);
  result_of_operands(op, &x, value);
}
