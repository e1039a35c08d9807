/* Where a rule's results go: new tensors, in-place and out= arguments, and checks on the device. */
#include <string.h>

#include "ops/geometry.h"
#include "ops/lowering.h"
#include "ops/view.h"

void require_on_device(Op *op, Value is_valid, TtCode code, const char *format, ...) {
  Builder *b = op->b;
  if (builder_failed(b) || !numel_of(b, is_valid)) return;
  va_list arguments;
  va_start(arguments, format);
  TtStatus fault = status_create_v(code, format, arguments);
  va_end(arguments);
  fault = status_prefix(fault, "%s", op->name);
  Value all = ir_reduce(b, PRIM_AND, is_valid, dims_range(0, rank_of(b, is_valid)));
  if (tt_status_code(fault) != code) builder_fail_with(b, status_no_memory());
  /* Programs catch these, to try again with a better matrix. CUDA waits for them too. */
  op->lowering->draft.fragment->raises_at_call |= code == TT_LINALG_ERROR;
  draft_check(&op->lowering->draft, all, code, tt_status_message(fault));
  tt_status_free(fault);
}

void warn_user(Op *op, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  TtStatus warning = status_create_v(TT_OK, format, arguments);
  va_end(arguments);
  draft_warn(&op->lowering->draft, tt_status_message(warning));
  tt_status_free(warning);
}

static void check_nans(Op *op, Value value) {
  DType dtype = dtype_of(op->b, value);
  if (!op->lowering->draft.operands->check_nans || !dtype_is(dtype, KIND_INEXACT)) return;
  Value x = ir_convert(op->b, value, dtype_opmath(dtype));
  require_on_device(op, ir_eq(op->b, x, x), TT_RUNTIME_ERROR, "the result contains NaN");
}

void allow_self_overlap(Op *op) { op->lowering->may_overlap_itself = true; }

void deprecate_self_overlap(Op *op, const char *name) {
  const Arg *self = arg(op, "self");
  allow_self_overlap(op);
  if (geometry_is_expanded(&(Geometry){self->shape, self->strides}))
    warn_user(op,
              "Use of %s on expanded tensors is deprecated. Please clone() the tensor before "
              "performing this operation.",
              name);
}

static void refuse_self_overlap(Op *op, const Arg *tensor) {
  REQUIRE(op,
          op->lowering->may_overlap_itself ||
              !geometry_is_expanded(&(Geometry){tensor->shape, tensor->strides}),
          "unsupported operation: more than one element of the written-to tensor refers to a "
          "single memory location. Please clone() the tensor before performing the operation.");
}

void store_unmarked(Op *op, Arg *tensor, Value value) {
  Lowering *lowering = op->lowering;
  REQUIRE(op, tensor->kind == TT_ARG_TENSOR, "%s writes to '%s', which must be on the device",
          op->name, tensor->name);
  refuse_self_overlap(op, tensor);
  if (dims_contain(tensor->shape, 0)) return;
  value = ir_expand(op->b, ir_convert(op->b, value, tensor->dtype), tensor->shape);
  check_nans(op, value);
  int owner = lowering->draft.operands->tensors.items[tensor->index].owner;
  lowering->written[owner] =
      view_write(&lowering->draft, tensor->index, stored_value(op, tensor), value);
}

void store(Op *op, Arg *tensor, Value value) {
  DECLINE_UNLESS(op, tensor->is_written, "the rule for %s writes to '%s'", op->rule->name,
                 tensor->name);
  store_unmarked(op, tensor, value);
}

static void add_result(Op *op, Result result) {
  op->lowering->result_count++;
  draft_result(&op->lowering->draft, result);
}

static Arg *next_destination(Op *op) {
  return destination(op, op->lowering->result_count - op->lowering->first_result);
}

static void add_destination_result(Op *op, const Arg *target) {
  add_result(op, (Result){{TT_RESULT_ARG, target->index}, -1});
}

static void add_new_result(Op *op, Value value, TtTensor tensor, Dims strides) {
  int64_t bytes = numel_of(op->b, value) * dtype_bytes(tensor.dtype);
  check_nans(op, value);
  int output = -1;
  if (bytes) output = draft_output(&op->lowering->draft, view_lay_out(op->b, value, strides), -1);
  add_result(op, (Result){{TT_RESULT_NEW, .tensor = tensor}, output, bytes});
}

static void deliver(Op *op, Value value, Dims strides) {
  if (builder_failed(op->b)) return;
  Arg *target = next_destination(op);
  Dims shape = shape_of(op->b, value);
  TtTensor tensor = {.sizes = shape.at,
                     .strides = strides.at,
                     .rank = shape.count,
                     .dtype = dtype_of(op->b, value)};
  if (!is_given(target)) {
    add_new_result(op, value, tensor, strides);
  } else if (dims_equal(target->shape, shape)) {
    store(op, target, value);
    add_destination_result(op, target);
  } else {
    REQUIRE(op, target->is_out, "output with shape %s doesn't match the broadcast shape %s",
            dims_text(target->shape).text, dims_text(shape).text);
    op->lowering->must_resize = true;
    add_result(op, (Result){{TT_RESULT_RESIZE, target->index, .tensor = tensor}, -1});
  }
}

void result_strided(Op *op, Value value, Dims strides) {
  const Arg *target = next_destination(op);
  DType dtype = dtype_of(op->b, value);
  REQUIRE(op, !is_given(target) || target->dtype == dtype,
          "Expected out tensor to have dtype %s, but got %s instead", dtype_name(dtype),
          dtype_name(target->dtype));
  Geometry geometry = {shape_of(op->b, value), strides};
  REQUIRE_AS(op, TT_INTERNAL, strides.count == geometry.shape.count && geometry_is_dense(&geometry),
             "the strides %s are not dense", dims_text(strides).text);
  deliver(op, value, strides);
}

void result_formatted(Op *op, Value value, TtMemoryFormat format) {
  int rank = rank_of(op->b, value);
  REQUIRE(op, format != TT_CHANNELS_LAST || rank == 4,
          "required rank 4 tensor to use channels_last format");
  REQUIRE(op, format != TT_CHANNELS_LAST_3D || rank == 5,
          "required rank 5 tensor to use channels_last_3d format");
  result_strided(op, value, strides_for_format(shape_of(op->b, value), format));
}

void result(Op *op, Value value) { result_formatted(op, value, TT_CONTIGUOUS); }

void result_like(Op *op, Value value, const Arg *like) {
  TtMemoryFormat format = (TtMemoryFormat)int_arg(op, "memory_format", TT_PRESERVE_FORMAT);
  if (format == TT_PRESERVE_FORMAT && dims_equal(like->shape, shape_of(op->b, value)))
    result_strided(op, value, strides_preserving(&(Geometry){like->shape, like->strides}));
  else
    result_formatted(op, value, format);
}

static void refuse_overlap(Op *op, const Arg *target, const Arg *input, Overlap least) {
  Draft *draft = &op->lowering->draft;
  const Operand *tensors = draft->operands->tensors.items;
  if (target->kind != TT_ARG_TENSOR || input->kind != TT_ARG_TENSOR) return;
  if (target->index == input->index || tensors[target->index].owner != tensors[input->index].owner)
    return;
  REQUIRE(op,
          !draft_ask(draft, (Guard){GUARD_OVERLAPS, target->index, input->index, .highest = least}),
          "unsupported operation: some elements of the input tensor and the written-to tensor "
          "refer to a single memory location. Please clone() the tensor before performing the "
          "operation.");
}

void require_no_overlap(Op *op, const Arg *target, const Arg *input) {
  refuse_overlap(op, target, input, OVERLAP_PLACE_FOR_PLACE);
}

void require_no_partial_overlap(Op *op, const Arg *target, const Arg *input) {
  refuse_overlap(op, target, input, OVERLAP_IN_PART);
}

void forbid_overlap(Op *op) {
  const Arg *target = next_destination(op);
  refuse_self_overlap(op, target);
  for (int i = 0; i < op->arg_count; i++) {
    const Arg *input = &op->args[i];
    require_no_overlap(op, target, input);
    for (int j = 0; input->items && j < input->count; j++)
      require_no_overlap(op, target, &input->items[j]);
  }
}

void result_elementwise(Op *op, Value value) {
  const Arg *target = next_destination(op);
  DType dtype = dtype_of(op->b, value);
  REQUIRE(op, !is_given(target) || dtype_can_cast(dtype, target->dtype),
          "result type %s can't be cast to the desired output type %s", dtype_name(dtype),
          dtype_name(target->dtype));
  Geometry *inputs = SCRATCH(op, Geometry, op->arg_count);
  int count = 0;
  for (int i = 0; inputs && i < op->arg_count; i++) {
    const Arg *input = &op->args[i];
    /* PyTorch makes a tensor of a binary op's number, whose shape then counts too. */
    bool is_operand = input->kind == TT_ARG_SCALAR && !strcmp(input->name, "other");
    if (is_operand) inputs[count++] = (Geometry){NO_DIMS, NO_DIMS};
    if (input->kind != TT_ARG_TENSOR || input->is_out) continue;
    inputs[count++] = (Geometry){input->shape, input->strides};
    require_no_partial_overlap(op, target, input);
  }
  deliver(op, value, strides_for_elementwise(shape_of(op->b, value), inputs, count));
}

void result_none(Op *op) {
  const Arg *target = next_destination(op);
  if (is_given(target))
    add_destination_result(op, target);
  else
    add_result(op, (Result){{TT_RESULT_NONE}, -1});
}

void result_int(Op *op, int64_t number) {
  add_result(op, (Result){{TT_RESULT_INT, .integer = number}, -1});
}

void complete_in_place_result(Op *op) {
  if (op->is_in_place && op->lowering->result_count == op->lowering->first_result) result_none(op);
}
