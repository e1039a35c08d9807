#include "engine/record/trace.h"

#include <string.h>

#include "ops/markers.h"

/* An upload above this is data, and does not belong in a program's text. */
enum { MAX_LITERAL_BYTES = 1 << 20 };

typedef struct StandIn {
  TtStorage *storage; /* the caller's to release, unless it is the argument's own */
  Cell *initial;      /* its position is -1 less the operand's number */
  bool is_lent;
  TtStorage before; /* as a lent one was, with its reference to the cell */
} StandIn;

TtStatus trace_refuse(TtTrace *trace, const char *reason) {
  if (!trace->refusal) trace->refusal = reason;
  return status_create(TT_DECLINED, "it cannot be traced, because %s", trace->refusal);
}

TtStatus trace_admit(TtTrace *trace, const TtStorage *storage) {
  if (!trace || storage->trace == trace->id) return NULL;
  return trace_refuse(trace, "it uses a tensor that is not among its arguments");
}

TtStatus trace_literal(TtTrace *trace, TtStorage *storage, ValueType type, const void *data) {
  TRY(trace_admit(trace, storage));
  if (storage->bytes > MAX_LITERAL_BYTES) return trace_refuse(trace, "it uploads a large tensor");
  if (!storage->bytes) return NULL;
  Operands none = {.call = trace->signature.operands.call};
  Draft draft;
  TRY(draft_initialize(&draft, &none));
  draft_output(&draft, ir_literal(draft.b, type.dtype, dims_from(type.sizes, type.rank), data), -1);
  Fragment *fragment = NULL;
  TtStatus status = draft_finish(&draft, FRAGMENT_COMPLETE, &fragment);
  draft_deinitialize(&draft);
  Recording *recording = &trace->recording;
  if (!status) status = recording_append(recording, fragment, &none, NULL, 0);
  fragment_release(fragment);
  if (!status)
    storage_assign(storage, cell_retain(recording->outputs.items[recording->outputs.count - 1]));
  return status;
}

void trace_release(TtTrace *trace) {
  TtStatus escape = stand_in_error();
  recording_deinitialize(&trace->recording, escape);
  for (int i = 0; trace->stand_ins && i < trace->signature.operands.tensors.count; i++) {
    StandIn *stand_in = &trace->stand_ins[i];
    if (stand_in->initial) cell_lose(stand_in->initial, escape);
    cell_release(stand_in->initial);
    if (!stand_in->is_lent) continue;
    storage_assign(stand_in->storage, stand_in->before.cell);
    stand_in->storage->is_lent = stand_in->before.is_lent;
    stand_in->storage->trace = stand_in->before.trace;
  }
  tt_status_free(escape);
  signature_deinitialize(&trace->signature);
  memory_free(trace->stand_ins);
  memory_free(trace);
}

static bool make_stand_in(TtTrace *trace, int index, bool is_lent) {
  Heap *heap = trace->recording.heap;
  Operand *operand = &trace->signature.operands.tensors.items[index];
  StandIn *stand_in = &trace->stand_ins[index];
  TtStorage *storage = is_lent ? operand->tensor->storage
                               : storage_create(heap, operand->storage_bytes, 0, trace->id);
  if (!storage) return false;
  *stand_in = (StandIn){storage, NULL, is_lent, *storage};
  storage->trace = trace->id;
  storage->is_lent = is_lent;
  storage->cell = NULL;
  if (!operand->stored.dtype) return true;
  stand_in->initial = cell_create(heap, operand->stored);
  if (!stand_in->initial) return false;
  stand_in->initial->recording = &trace->recording;
  stand_in->initial->position = -1 - index;
  storage->cell = cell_retain(stand_in->initial);
  operand->stored = stand_in->initial->type; /* the real cell may die before the trace ends */
  return true;
}

TtStatus trace_initialize(TtTrace *trace, const TtCall *call, bool check_nans, int lent_count,
                          TtStorage **out_stand_ins) {
  Heap *heap = trace->recording.heap;
  TRY(signature_describe(&trace->signature, heap, call, check_nans));
  const Operands *operands = &trace->signature.operands;
  trace->stand_ins = memory_zeroed((size_t)operands->tensors.count * sizeof *trace->stand_ins);
  if (!trace->stand_ins) return status_no_memory();
  for (int i = 0; i < operands->tensors.count; i++) {
    int owner = operands->tensors.items[i].owner;
    if (owner == i && !make_stand_in(trace, i, i < lent_count)) {
      for (; i >= lent_count; i--) storage_release(heap, trace->stand_ins[i].storage);
      return status_no_memory();
    }
    out_stand_ins[i] = owner < lent_count ? NULL : trace->stand_ins[owner].storage;
  }
  return NULL;
}

/* Turning the recording into a fragment. */
typedef struct Joining {
  TtTrace *trace;
  Draft *draft;
  uint64_t stamp;
} Joining;

static Value value_of(Joining *joining, const Cell *cell) {
  if (cell->position >= 0) return joining->trace->values[cell->position];
  return draft_parameter(joining->draft, (Source){SOURCE_STORAGE, -1 - cell->position});
}

/* Scalars are baked in, but for the generator's state. */
static Value supply(void *context, const Source *source, const Cell *cell, int scalar) {
  Joining *joining = context;
  if (cell) return value_of(joining, cell);
  uint64_t evaluated = joining->trace->recording.scalars.items[scalar];
  if (source->kind == SOURCE_SEED || source->kind == SOURCE_POSITION) {
    Source shifted = *source;
    shifted.number = (int64_t)evaluated;
    return draft_parameter(joining->draft, shifted);
  }
  uint64_t bits = source_bits(source, evaluated);
  uint32_t word = (uint32_t)bits;
  const void *data = source->dtype == TT_F64 ? (const void *)&bits : (const void *)&word;
  return ir_literal(joining->draft->b, source->dtype, NO_DIMS, data);
}

TtStatus trace_emit(TtTrace *trace, Draft *draft) {
  const Recording *recording = &trace->recording;
  if (trace->refusal) return trace_refuse(trace, trace->refusal);
  trace->values = builder_scratch(draft->b, (size_t)recording->outputs.count * sizeof(Value));
  if (!trace->values) return status_no_memory();
  Joining joining = {trace, draft};
  Markers markers = {draft, trace->is_export};
  for (Cursor at = {0}; at.record < recording->records.count; at = cursor_next(recording, at)) {
    const Fragment *fragment = cursor_fragment(recording, at);
    if (fragment->random_advance && markers.open_loops)
      return trace_refuse(trace, "it draws random numbers in a loop");
    builder_next_member(draft->b);
    const Value *passed =
        recording_emit(recording, at, draft->b, trace->values, supply, NULL, &joining);
    if (!passed) break;
    for (int i = 0; i < fragment->checks.count; i++)
      draft_check(draft, passed[i], fragment->checks.items[i].code,
                  fragment->checks.items[i].message);
    markers_apply(&markers, fragment->marker, trace->values + at.output, fragment->outputs.count);
  }
  return NULL;
}

static TtStatus join_writes(Joining *joining) {
  TtTrace *trace = joining->trace;
  for (int i = 0; i < trace->signature.operands.tensors.count; i++) {
    const StandIn *stand_in = &trace->stand_ins[i];
    if (!stand_in->storage) continue;
    const Cell *cell = stand_in->storage->cell;
    if (stand_in->storage->bytes != trace->signature.operands.tensors.items[i].storage_bytes ||
        (!cell && stand_in->initial))
      return trace_refuse(trace, "it resizes an argument");
    if (cell != stand_in->initial) draft_output(joining->draft, value_of(joining, cell), i);
  }
  return NULL;
}

static bool same_view(const TtTensor *first, const TtTensor *second) {
  size_t bytes = (size_t)first->rank * sizeof *first->sizes;
  return first->rank == second->rank && first->dtype == second->dtype &&
         first->offset == second->offset && first->is_conjugate == second->is_conjugate &&
         first->is_negative == second->is_negative &&
         (!bytes || (memcmp(first->sizes, second->sizes, bytes) == 0 &&
                     memcmp(first->strides, second->strides, bytes) == 0));
}

/* A storage's stamp says that it has been met, and its number where: below zero, as an argument. */
static void join_tensor(Joining *joining, const TtTensor *tensor, int position) {
  TtStorage *storage = tensor->storage;
  Result result = {{TT_RESULT_VIEW, storage->number, .tensor = *tensor}, -1};
  if (storage->stamp != joining->stamp) {
    storage->stamp = joining->stamp;
    storage->number = position;
    result.result.kind = TT_RESULT_NEW;
    result.bytes = storage->bytes;
    if (storage->cell)
      result.output = draft_output(joining->draft, value_of(joining, storage->cell), -1);
  } else if (storage->number < 0) {
    const Operands *operands = &joining->trace->signature.operands;
    int owner = -1 - storage->number;
    result.result = (TtResult){TT_RESULT_ARG_VIEW, owner, .tensor = *tensor};
    /* The last match is the out= tensor, where that is an input too. */
    for (int i = owner; i < operands->tensors.count; i++)
      if (operands->tensors.items[i].owner == owner &&
          same_view(tensor, operands->tensors.items[i].tensor))
        result.result = (TtResult){TT_RESULT_ARG, i};
  }
  draft_result(joining->draft, result);
}

static TtStatus join_results(Joining *joining, const TtArg *results, int count) {
  TtTrace *trace = joining->trace;
  joining->stamp = ++trace->recording.heap->stamp;
  for (int i = 0; i < trace->signature.operands.tensors.count; i++) {
    TtStorage *storage = trace->stand_ins[i].storage;
    if (!storage) continue;
    storage->stamp = joining->stamp;
    storage->number = -1 - i;
  }
  for (int i = 0; i < count; i++) {
    if (results[i].kind == TT_ARG_TENSOR) {
      TRY(trace_admit(trace, results[i].tensor.storage));
      join_tensor(joining, &results[i].tensor, i);
    } else if (results[i].kind == TT_ARG_INT) {
      draft_result(joining->draft, (Result){{TT_RESULT_INT, .integer = results[i].integer}, -1});
    } else if (results[i].kind == TT_ARG_NONE) {
      draft_result(joining->draft, (Result){{TT_RESULT_NONE}, -1});
    } else {
      return trace_refuse(trace, "it returns something other than device tensors and integers");
    }
  }
  return NULL;
}

static TtStatus join(Joining *joining, const TtArg *results, int count, Fragment **out_fragment) {
  TtTrace *trace = joining->trace;
  Draft *draft = joining->draft;
  for (int i = 0; i < trace->signature.operands.scalars.count; i++) draft_fix_scalar(draft, i);
  for (int i = 0; i < trace->signature.operands.tensors.count; i++) draft_fix_offset(draft, i);
  draft->fragment->random_advance = trace->random.offset;
  if (trace->recording.op_count) draft->fragment->inner_ops = trace->recording.op_count - 1;
  TRY(trace_emit(trace, draft));
  TRY(join_writes(joining));
  TRY(join_results(joining, results, count));
  return draft_finish(draft, FRAGMENT_COMPLETE, out_fragment);
}

TtStatus trace_finish(TtTrace *trace, const TtArg *results, int count, Fragment **out_fragment) {
  Draft draft;
  TRY(draft_initialize(&draft, &trace->signature.operands));
  TtStatus status = join(&(Joining){trace, &draft}, results, count, out_fragment);
  draft_deinitialize(&draft);
  return status;
}
