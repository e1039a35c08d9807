/* A rule's view of what changes from call to call: tensors' values, scalars and the generator. */
#include "ops/lowering.h"
#include "ops/scalar.h"
#include "ops/view.h"

Value stored_value(Op *op, const Arg *tensor) {
  Lowering *lowering = op->lowering;
  const Operand *operand = &lowering->draft.operands->tensors.items[tensor->index];
  if (builder_failed(op->b)) return 0;
  if (lowering->written[operand->owner]) return lowering->written[operand->owner];
  if (!operand->stored.dtype) return 0;
  return draft_parameter(&lowering->draft, (Source){SOURCE_STORAGE, operand->owner});
}

static Value source_part(Op *op, Source source, DType dtype, int part) {
  source.dtype = dtype;
  source.part = part;
  return draft_parameter(&op->lowering->draft, source);
}

static Value load_scalar(Op *op, const Arg *scalar, double (*map)(double), DType dtype) {
  Builder *b = op->b;
  Source source = {SOURCE_SCALAR, scalar->index, .target = dtype, .map = map};
  if (dtype_is(dtype, KIND_INEXACT)) {
    DType carrier = dtype_opmath(dtype_real(dtype));
    Value real = source_part(op, source, carrier, 0);
    if (dtype_is(dtype, KIND_FLOAT)) return ir_convert(b, real, dtype);
    return ir_complex(b, real, source_part(op, source, carrier, 1));
  }
  if (dtype_bytes(dtype) < 8) return ir_convert(b, source_part(op, source, TT_I32, 0), dtype);
  Value low = ir_convert(b, source_part(op, source, TT_U32, 0), dtype);
  Value high = ir_convert(b, source_part(op, source, TT_U32, 1), dtype);
  return ir_or(b, low, ir_shl(b, high, ir_int(b, dtype, 32)));
}

static bool expect_scalar(Op *op, const Arg *argument) {
  if (argument->kind == TT_ARG_SCALAR) return true;
  builder_fail(op->b, TT_DECLINED, "the rule for %s does not cover this kind of '%s'",
               op->rule->name, argument->name);
  return false;
}

Value load_as(Op *op, Arg *argument, DType dtype) {
  argument->was_asked_for = true;
  if (argument->kind == TT_ARG_INT) return ir_int(op->b, dtype, argument->source->integer);
  if (argument->kind != TT_ARG_TENSOR)
    return expect_scalar(op, argument) ? load_scalar(op, argument, NULL, dtype) : 0;
  Value x = view_read(&op->lowering->draft, argument->index, stored_value(op, argument));
  return ir_convert(op->b, x, dtype);
}

Value load(Op *op, Arg *argument) {
  return load_as(op, argument, argument->kind == TT_ARG_INT ? TT_I64 : argument->dtype);
}

Value load_checked(Op *op, Arg *argument, DType dtype) {
  if (argument->kind == TT_ARG_SCALAR &&
      !draft_ask(&op->lowering->draft, (Guard){GUARD_SCALAR_FITS, argument->index, dtype}))
    return builder_fail(op->b, TT_RUNTIME_ERROR,
                        "value cannot be converted to type %s without overflow", dtype_name(dtype));
  return load_as(op, argument, dtype);
}

Value load_mapped(Op *op, Arg *scalar, double (*map)(double), DType dtype) {
  return expect_scalar(op, scalar) ? load_scalar(op, scalar, map, dtype) : 0;
}

static TtScalar fixed(Op *op, const Arg *scalar) {
  if (scalar->kind == TT_ARG_INT)
    return (TtScalar){.dtype = TT_I64, .integer = scalar->source->integer};
  if (!expect_scalar(op, scalar)) return (TtScalar){.dtype = TT_I64, .integer = 1};
  draft_fix_scalar(&op->lowering->draft, scalar->index);
  return scalar->source->scalar;
}

double fixed_real(Op *op, Arg *scalar) {
  TtScalar value = fixed(op, scalar);
  return scalar_real(&value);
}

int64_t fixed_int(Op *op, Arg *scalar) {
  TtScalar value = fixed(op, scalar);
  return scalar_integer(&value);
}

double fixed_arg(Op *op, const char *name, double otherwise) {
  Arg *scalar = arg(op, name);
  return is_given(scalar) ? fixed_real(op, scalar) : otherwise;
}

int64_t fixed_difference(Op *op, Arg *first, Arg *second) {
  if (!expect_scalar(op, first) || !expect_scalar(op, second)) return 0;
  int64_t difference = scalar_difference(&first->source->scalar, &second->source->scalar);
  draft_ask(&op->lowering->draft,
            (Guard){GUARD_DIFFERENCE_IS, first->index, second->index, .highest = difference});
  return difference;
}

bool scalar_within(Op *op, Arg *scalar, double low, double high) {
  Guard within = {GUARD_SCALAR_WITHIN, scalar->index, .low = low, .high = high};
  return scalar->kind == TT_ARG_SCALAR && draft_ask(&op->lowering->draft, within);
}

bool scalar_equals(Op *op, Arg *scalar, double number) {
  return scalar_within(op, scalar, number, number);
}

RandomKey random_key(Op *op) {
  enum { STEP = 4 }; /* DTensor expects offsets in multiples of this, as CUDA's are */
  Fragment *fragment = op->lowering->draft.fragment;
  Source seed = {SOURCE_SEED},
         position = {SOURCE_POSITION, .number = (int64_t)fragment->random_advance};
  fragment->random_advance += STEP;
  RandomKey key;
  for (int part = 0; part < 2; part++) {
    key.seed[part] = source_part(op, seed, TT_U32, part);
    key.offset[part] = source_part(op, position, TT_U32, part);
  }
  return key;
}
