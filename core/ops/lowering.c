#include "ops/lowering.h"

#include <string.h>

#include "ops/geometry.h"
#include "ops/schema.h"

/* Counts tensors and scalars in the order that Operands has them. */
typedef struct Numbering {
  int tensors, scalars;
} Numbering;

static void describe_item(Op *op, Arg *argument, const TtParameter *parameter, const TtArg *source,
                          Numbering *numbering) {
  *argument = (Arg){.name = parameter->name,
                    .kind = source->kind,
                    .source = source,
                    .is_written = parameter->is_written,
                    .is_out = parameter->is_out};
  if (source->kind == TT_ARG_INTS || source->kind == TT_ARG_LIST) argument->count = source->count;
  if (source->kind == TT_ARG_SCALAR) {
    argument->dtype = source->scalar.dtype;
    argument->is_number = source->scalar.is_number;
    argument->index = numbering->scalars++;
  } else if (source->kind == TT_ARG_TENSOR) {
    Geometry geometry = geometry_of(&source->tensor);
    argument->dtype = source->tensor.dtype;
    argument->shape = geometry.shape;
    argument->strides = geometry.strides;
    argument->index = numbering->tensors++;
    DECLINE_UNLESS(op, source->tensor.rank < TT_MAX_RANK, "a tensor has %d dimensions, above %d",
                   source->tensor.rank, TT_MAX_RANK - 1);
  }
}

static void describe_args(Op *op, const TtCall *call) {
  const TtSchema *schema = &call->op->schema;
  op->args = SCRATCH(op, Arg, schema->parameter_count);
  if (!op->args) return;
  op->arg_count = schema->parameter_count;
  Numbering numbering = {0};
  for (int i = 0; i < op->arg_count; i++) {
    Arg *argument = &op->args[i];
    const TtArg *source = &call->args[i];
    describe_item(op, argument, &schema->parameters[i], source, &numbering);
    if (source->kind != TT_ARG_LIST) continue;
    argument->items = SCRATCH(op, Arg, source->count);
    for (int j = 0; argument->items && j < source->count; j++)
      describe_item(op, &argument->items[j], &schema->parameters[i], &source->items[j], &numbering);
  }
}

/* The out= tensors, or else an in-place op's first argument. */
static void find_destinations(Op *op) {
  Lowering *lowering = op->lowering;
  lowering->destinations = SCRATCH(op, Arg *, lowering->draft.operands->tensors.count);
  for (int i = 0; lowering->destinations && i < op->arg_count; i++) {
    Arg *argument = &op->args[i];
    if (!argument->is_out && !(op->is_in_place && i == 0)) continue;
    argument->was_asked_for = true;
    bool is_list = argument->kind == TT_ARG_LIST;
    for (int j = 0; j < (is_list ? argument->count : 1); j++) {
      Arg *item = is_list ? &argument->items[j] : argument;
      if (item->kind == TT_ARG_TENSOR) lowering->destinations[lowering->destination_count++] = item;
    }
  }
}

static void run_rule(Op *op) {
  if (builder_failed(op->b)) return;
  op->rule->lower(op);
  complete_in_place_result(op);
  ignore_args(op, "layout device pin_memory non_blocking generator");
  for (int i = 0; i < op->arg_count; i++) {
    const Arg *argument = &op->args[i];
    DECLINE_UNLESS(op, argument->was_asked_for || !is_given(argument),
                   "the rule for %s does not cover the argument '%s'", op->rule->name,
                   argument->name);
  }
}

void apply_rule(Op *op, const char *name, Arg *arguments, int count) {
  Op inner = *op;
  inner.rule = rule_find(name);
  inner.args = arguments;
  inner.arg_count = count;
  DECLINE_UNLESS(op, inner.rule, "there is no rule for %s", name);
  for (int i = 0; i < count; i++) arguments[i].was_asked_for = op->is_in_place && i == 0;
  int first_result = op->lowering->first_result;
  op->lowering->first_result = op->lowering->result_count;
  run_rule(&inner);
  op->lowering->first_result = first_result;
}

int64_t read_back(Op *op, Value scalar) {
  Lowering *lowering = op->lowering;
  const Operands *operands = lowering->draft.operands;
  int position = lowering->read_back_count++;
  if (builder_failed(op->b)) return 0;
  if (position < operands->read_back_count) return operands->read_backs[position];
  if (position == MAX_READ_BACKS) return builder_fail(op->b, TT_DECLINED, "too many sizes to read");
  Draft *draft = &lowering->draft;
  draft->fragment->outputs.count = draft->values.count = draft->fragment->results.count = 0;
  draft_output(draft, ir_reshape(op->b, ir_convert(op->b, scalar, TT_I64), NO_DIMS), -1);
  TtStatus status = draft_finish(draft, FRAGMENT_PROBE, &lowering->probe);
  builder_fail_with(op->b, status ? status : status_create(TT_INTERNAL, "stopped for a read"));
  return 0;
}

/* Makes outputs of the writes, and holds the results to the schema. */
static void conclude(Op *op, const TtSchema *schema) {
  Lowering *lowering = op->lowering;
  Draft *draft = &lowering->draft;
  if (builder_failed(op->b)) return;
  for (int i = 0; i < draft->operands->tensors.count; i++)
    if (lowering->written[i]) draft_output(draft, lowering->written[i], i);
  if (!schema->return_count && !lowering->must_resize) draft->fragment->results.count = 0;
  DECLINE_UNLESS(op,
                 !schema->return_count || schema->returns_list ||
                     lowering->result_count == schema->return_count,
                 "the rule for %s gives %d results, not %d", op->rule->name, lowering->result_count,
                 schema->return_count);
}

TtStatus lower(const Operands *operands, Fragment **out_fragment) {
  const TtOp *called = operands->call->op;
  Lowering lowering = {.absent = {.name = ""}};
  TRY(draft_initialize(&lowering.draft, operands));
  Op op = {.b = lowering.draft.b,
           .rule = called->rule,
           .name = called->schema.name,
           .overload = called->schema.overload,
           .default_dtype = operands->call->default_dtype,
           .is_in_place = called->is_in_place,
           .lowering = &lowering};
  lowering.written = SCRATCH(&op, Value, operands->tensors.count);
  describe_args(&op, operands->call);
  if (!builder_failed(op.b)) find_destinations(&op);
  run_rule(&op);
  conclude(&op, &called->schema);
  *out_fragment = lowering.probe;
  FragmentKind kind = lowering.must_resize ? FRAGMENT_RESIZE : FRAGMENT_COMPLETE;
  TtStatus status = lowering.probe ? NULL : draft_finish(&lowering.draft, kind, out_fragment);
  draft_deinitialize(&lowering.draft);
  if (tt_status_code(status) != TT_INTERNAL) return status;
  return status_prefix(status, "torchtpu's rule for %s is at fault", called->qualified_name);
}
