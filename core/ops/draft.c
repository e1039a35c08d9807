#include "ops/draft.h"

#include <string.h>

#include "base/text.h"
#include "ops/scalar.h"
#include "ops/schema.h"

#define PUSH_OR_FAIL(draft, vector, ...)                             \
  (void)((draft)->is_finished || VECTOR_PUSH(vector, __VA_ARGS__) || \
         builder_fail_with((draft)->b, status_no_memory()))

static void *keep(Draft *draft, const void *bytes, size_t size) {
  void *copy = arena_copy(&draft->fragment->arena, bytes, size);
  if (!copy) builder_fail_with(draft->b, status_no_memory());
  return copy;
}

static const char *keep_string(Draft *draft, const char *string) {
  return keep(draft, string, strlen(string) + 1);
}

TtStatus draft_initialize(Draft *draft, const Operands *operands) {
  *draft = (Draft){.operands = operands, .precision = operands->call->matmul_precision()};
  draft->b = builder_create(draft->precision);
  draft->fragment = memory_zeroed(sizeof *draft->fragment);
  if (draft->fragment) draft->fragment->references = 1;
  if (!draft->b || !draft->fragment) {
    draft_deinitialize(draft);
    return status_no_memory();
  }
  draft->fragment->name = keep_string(draft, operands->call->op->qualified_name);
  return NULL;
}

void draft_deinitialize(Draft *draft) {
  builder_release(draft->b);
  fragment_release(draft->fragment);
  VECTOR_FREE(&draft->values);
  VECTOR_FREE(&draft->conditions);
  map_clear(&draft->parameters, NULL);
  map_clear(&draft->guards, NULL);
}

/* Sources and guards are their own keys, so they must have no padding. */
_Static_assert(sizeof(Source) == 48 && sizeof(Guard) == 56, "keys have padding");

Value draft_parameter(Draft *draft, Source source) {
  void **place = map_insert(&draft->parameters, &source, sizeof source);
  if (place && !*place) *place = builder_scratch(draft->b, sizeof(Value));
  Value *parameter = place ? *place : NULL;
  if (!parameter) return builder_fail_with(draft->b, status_no_memory());
  if (*parameter) return *parameter;
  ValueType type = {.dtype = source.dtype};
  if (source.kind == SOURCE_STORAGE) type = draft->operands->tensors.items[source.index].stored;
  PUSH_OR_FAIL(draft, &draft->fragment->sources, source);
  *parameter = ir_parameter(draft->b, type.dtype, dims_from(type.sizes, type.rank));
  return *parameter;
}

bool draft_ask(Draft *draft, Guard question) {
  question.answer = guard_answer(&question, draft->operands);
  if (!map_find(&draft->guards, &question, sizeof question)) {
    (void)map_insert(&draft->guards, &question, sizeof question); /* only saves a repeat */
    PUSH_OR_FAIL(draft, &draft->fragment->guards, question);
  }
  return question.answer;
}

void draft_fix_scalar(Draft *draft, int index) {
  const TtScalar *scalar = draft->operands->scalars.items[index];
  draft_ask(draft, (Guard){GUARD_SCALAR_IS, index, scalar_integer(scalar),
                           .low = scalar_real(scalar), .high = scalar_imag(scalar)});
}

void draft_fix_offset(Draft *draft, int index) {
  int64_t offset = draft->operands->tensors.items[index].tensor->offset;
  draft_ask(draft, (Guard){GUARD_OFFSET_IS, index, offset});
}

int draft_output(Draft *draft, Value value, int tensor) {
  Dims shape = shape_of(draft->b, value);
  const int64_t *sizes = keep(draft, shape.at, (size_t)shape.count * sizeof *sizes);
  Output output = {{dtype_of(draft->b, value), shape.count, sizes}, tensor, -1};
  PUSH_OR_FAIL(draft, &draft->fragment->outputs, output);
  PUSH_OR_FAIL(draft, &draft->values, value);
  return draft->values.count - 1;
}

void draft_check(Draft *draft, Value condition, TtCode code, const char *message) {
  uint32_t id = (uint32_t)hash_combine(hash_bytes(message, strlen(message)), code) | 1;
  PUSH_OR_FAIL(draft, &draft->fragment->checks, (Check){id, code, keep_string(draft, message)});
  PUSH_OR_FAIL(draft, &draft->conditions, condition);
}

void draft_warn(Draft *draft, const char *message) {
  draft->fragment->warning = keep_string(draft, message);
}

void draft_result(Draft *draft, Result result) {
  TtTensor *tensor = &result.result.tensor;
  size_t bytes = (size_t)tensor->rank * sizeof *tensor->sizes;
  tensor->storage = NULL;
  tensor->sizes = keep(draft, tensor->sizes, bytes);
  tensor->strides = keep(draft, tensor->strides, bytes);
  PUSH_OR_FAIL(draft, &draft->fragment->results, result);
}

/* What tells this fragment from others of its op, for the log. */
static void describe(Draft *draft) {
  enum { MAX_ITEMS = 8 };
  const Operands *operands = draft->operands;
  Text text = {0};
  text_format(&text, "%s(", draft->fragment->name);
  for (int i = 0; i < operands->tensors.count && i < MAX_ITEMS; i++) {
    const TtTensor *tensor = operands->tensors.items[i].tensor;
    text_format(&text, "%s%s%s", i ? ", " : "", dtype_name(tensor->dtype),
                dims_text(dims_from(tensor->sizes, tensor->rank)).text);
  }
  text_append(&text, operands->tensors.count > MAX_ITEMS ? ", ...)" : ")");
  for (int i = 0; i < draft->fragment->guards.count && i < MAX_ITEMS; i++) {
    const Guard *guard = &draft->fragment->guards.items[i];
    if (guard->kind == GUARD_SCALAR_IS) text_format(&text, " with %g", guard->low);
    if (guard->kind == GUARD_OFFSET_IS && guard->number)
      text_format(&text, " at offset %lld", (long long)guard->number);
  }
  char *description = NULL;
  builder_fail_with(draft->b, text_finish(&text, &description));
  if (description) draft->fragment->description = keep_string(draft, description);
  memory_free(description);
}

/* Drops the sources that the graph does not need, and tells each write what it replaces. */
static void settle_sources(Fragment *fragment, const bool *kept, int *input_of_tensor) {
  int count = 0;
  for (int i = 0; i < fragment->sources.count; i++) {
    if (!kept[i]) continue;
    Source source = fragment->sources.items[i];
    fragment->sources.items[count++] = source;
    if (source.kind == SOURCE_STORAGE) input_of_tensor[source.index] = ++fragment->input_count;
  }
  fragment->sources.count = count;
  for (int i = 0; i < fragment->outputs.count; i++) {
    Output *output = &fragment->outputs.items[i];
    if (output->tensor >= 0) output->replaces = input_of_tensor[output->tensor] - 1;
  }
}

static TtStatus finish_graph(Draft *draft) {
  Builder *b = draft->b;
  Fragment *fragment = draft->fragment;
  for (int i = 0; i < draft->conditions.count; i++)
    PUSH_OR_FAIL(draft, &draft->values, draft->conditions.items[i]);
  bool *kept = builder_scratch(b, (size_t)fragment->sources.count);
  int *input_of_tensor = builder_scratch(b, (size_t)draft->operands->tensors.count * sizeof(int));
  TRY(builder_finish(b, draft->values.items, draft->values.count, kept, &fragment->graph));
  settle_sources(fragment, kept, input_of_tensor);
  Guard precision = {GUARD_PRECISION_IS, .number = draft->precision, .answer = true};
  if (graph_uses_precision(fragment->graph) && !VECTOR_PUSH(&fragment->guards, precision))
    return status_no_memory();
  return NULL;
}

TtStatus draft_finish(Draft *draft, FragmentKind kind, Fragment **out_fragment) {
  Fragment *fragment = draft->fragment;
  describe(draft);
  TtStatus status = finish_graph(draft);
  if (tt_status_code(status) == TT_DECLINED) {
    kind = FRAGMENT_DECLINED;
    fragment->reason = arena_copy_string(&fragment->arena, tt_status_message(status));
    tt_status_free(status);
    status = fragment->reason ? NULL : status_no_memory();
  }
  if (status) return status;
  fragment->kind = kind;
  fragment->references++;
  *out_fragment = fragment;
  draft->is_finished = true;
  return NULL;
}
