/* The life of an op call: find its fragment, record it, hand out its results, and perhaps cut. */
#include <pthread.h>

#include "base/timeline.h"
#include "trace/cut.h"
#include "trace/engine.h"
#include "trace/signature.h"
#include "trace/storage.h"
#include "trace/tracing.h"

/* A thread's own, since results outlive the lock and a read back gives it up. */
typedef struct Caller {
  Signature signature;
  VECTOR(TtResult) results;
  VECTOR(int64_t) geometry;
  VECTOR(Cell *) overwritten;
} Caller;

static pthread_key_t caller_key;
static pthread_once_t caller_key_once = PTHREAD_ONCE_INIT;

static void caller_release(void *pointer) {
  Caller *caller = pointer;
  signature_deinitialize(&caller->signature);
  VECTOR_FREE(&caller->results);
  VECTOR_FREE(&caller->geometry);
  VECTOR_FREE(&caller->overwritten);
  memory_free(caller);
}

static void create_caller_key(void) { pthread_key_create(&caller_key, caller_release); }

static Caller *this_caller(void) {
  pthread_once(&caller_key_once, create_caller_key);
  Caller *caller = pthread_getspecific(caller_key);
  if (caller) return caller;
  caller = memory_zeroed(sizeof *caller);
  if (caller && pthread_setspecific(caller_key, caller) == 0) return caller;
  memory_free(caller);
  return NULL;
}

static TtStatus record(Fragment *fragment, const Operands *operands, TtTrace *trace) {
  const TtRandom *random = trace ? trace_random(trace) : operands->call->random;
  if (fragment->random_advance && !random && trace)
    return status_create(TT_NOT_IMPLEMENTED,
                         "it draws random numbers, and an exported model has no generator");
  if (fragment->random_advance && !random)
    return status_create(TT_DECLINED, "it draws random numbers, and was given no generator");
  if (!fragment->outputs.count && !fragment->checks.count) return NULL;
  return recording_append(trace ? trace_recording(trace) : &engine.pending, fragment, operands,
                          random);
}

/* Runs a probe, and adds what it read to the signature. */
static TtStatus read_probe(Fragment *probe, Signature *signature) {
  Operands *operands = &signature->operands;
  TRY(record(probe, operands, NULL));
  Cell *cell = cell_retain(engine.pending.outputs.items[engine.pending.outputs.count - 1]);
  int64_t value = 0;
  TtStatus status = cell_read(cell, &value, sizeof value);
  cell_release(cell);
  TRY(status);
  /* Another thread may have replaced the arguments' values during the read. */
  int count = operands->read_back_count;
  TRY(signature_describe(signature, operands->call));
  operands->read_backs[count] = value;
  operands->read_back_count = count + 1;
  for (int i = 0; i <= count; i++)
    if (!VECTOR_PUSH(&signature->words, operands->read_backs[i])) return status_no_memory();
  return NULL;
}

static TtStatus find_fragment(Signature *signature, TtTrace *trace, Fragment **out_fragment) {
  for (int i = 0; trace && i < signature->operands.tensors.count; i++)
    TRY(trace_admit(trace, signature->operands.tensors.items[i].tensor->storage));
  TRY(fragments_obtain(signature, out_fragment));
  while ((*out_fragment)->kind == FRAGMENT_PROBE) {
    if (trace) return trace_refuse(trace, "a shape depends on data");
    TRY(read_probe(*out_fragment, signature));
    TRY(fragments_obtain(signature, out_fragment));
  }
  if ((*out_fragment)->kind != FRAGMENT_DECLINED) return NULL;
  return status_create(TT_DECLINED, "%s", (*out_fragment)->reason);
}

static void release_results(Caller *caller) {
  for (int i = 0; i < caller->results.count; i++)
    storage_release(caller->results.items[i].tensor.storage);
  caller->results.count = 0;
}

static const int64_t *copy_ints(Caller *caller, const int64_t *ints, int count) {
  int64_t *copy = caller->geometry.items + caller->geometry.count;
  for (int i = 0; i < count; i++) copy[i] = ints[i];
  caller->geometry.count += count;
  return copy;
}

/* Everything that may fail for want of memory happens here, before the call is recorded. */
static TtStatus prepare_results(Caller *caller, const Fragment *fragment, const TtTrace *trace) {
  int ints = 1;
  for (int i = 0; i < fragment->results.count; i++)
    ints += 2 * fragment->results.items[i].result.tensor.rank;
  if (!VECTOR_RESERVE(&caller->results, fragment->results.count) ||
      !VECTOR_RESERVE(&caller->geometry, ints) ||
      !VECTOR_RESERVE(&caller->overwritten, fragment->outputs.count))
    return status_no_memory();
  for (int i = 0; i < fragment->results.count; i++) {
    const Result *planned = &fragment->results.items[i];
    TtResult *result = &caller->results.items[caller->results.count++];
    *result = planned->result;
    result->tensor.sizes = copy_ints(caller, result->tensor.sizes, result->tensor.rank);
    result->tensor.strides = copy_ints(caller, result->tensor.strides, result->tensor.rank);
    if (result->kind != TT_RESULT_NEW) continue;
    if (fragment->kind == FRAGMENT_RESIZE) {
      result->kind = TT_RESULT_NONE;
      continue;
    }
    result->tensor.storage = storage_create(planned->bytes, trace_id(trace));
    if (!result->tensor.storage) return status_no_memory();
  }
  return NULL;
}

static TtStorage *written_storage(const Caller *caller, const Output *output) {
  if (output->tensor < 0) return NULL;
  return caller->signature.operands.tensors.items[output->tensor].tensor->storage;
}

/* Moves the values that the call overwrites to caller->overwritten. */
static void assign_outputs(Caller *caller, const Fragment *fragment, const Recording *recording) {
  if (!fragment->outputs.count) return;
  Cell *const *cells =
      recording->outputs.items + recording->outputs.count - fragment->outputs.count;
  for (int i = 0; i < fragment->results.count; i++) {
    int output = fragment->results.items[i].output;
    if (output >= 0) caller->results.items[i].tensor.storage->cell = cell_retain(cells[output]);
  }
  for (int i = 0; i < fragment->outputs.count; i++) {
    TtStorage *storage = written_storage(caller, &fragment->outputs.items[i]);
    Cell *old = storage ? storage->cell : NULL;
    if (old) old->undo_references++;
    caller->overwritten.items[i] = old;
    if (!storage) continue;
    storage->cell = cell_retain(cells[i]);
    storage->cell->written_to = storage->address;
  }
}

/* If the call itself failed, its arguments get back the values that they had, where those live. */
static void settle_overwritten(Caller *caller, const Fragment *fragment) {
  for (int i = 0; i < fragment->outputs.count; i++) {
    Cell *old = caller->overwritten.items[i];
    if (!old) continue;
    old->undo_references--;
    TtStorage *storage = written_storage(caller, &fragment->outputs.items[i]);
    if (storage->cell->loss && cell_is_computed(old))
      storage_assign(storage, old);
    else
      cell_release(old);
  }
}

static bool overwrites_computed(const Caller *caller, const Fragment *fragment) {
  for (int i = 0; i < fragment->outputs.count; i++)
    if (caller->overwritten.items[i] && cell_is_computed(caller->overwritten.items[i])) return true;
  return false;
}

/* Undoes a call that is the last pending record, if it needed one, so that it can be made again. */
static void retract(Caller *caller, const TtCall *call, const Fragment *fragment) {
  for (int i = 0; i < fragment->outputs.count; i++) {
    TtStorage *storage = written_storage(caller, &fragment->outputs.items[i]);
    Cell *old = caller->overwritten.items[i];
    if (old) old->undo_references--;
    if (storage) storage_assign(storage, old);
  }
  release_results(caller);
  if (call->random) call->random->offset -= fragment->random_advance;
  engine.stats.ops--;
  if (fragment->outputs.count || fragment->checks.count) recording_retract(&engine.pending);
}

static TtStatus run(Caller *caller, const TtCall *call, bool *out_must_resize) {
  TtTrace *trace = trace_current();
  Fragment *fragment = NULL;
  if (!trace) TRY(cut_before_call(call));
  int64_t start = span_begin();
  TRY(signature_describe(&caller->signature, call));
  TRY(find_fragment(&caller->signature, trace, &fragment));
  TRY(prepare_results(caller, fragment, trace));
  *out_must_resize = fragment->kind == FRAGMENT_RESIZE;
  if (*out_must_resize) return NULL;
  TRY(record(fragment, &caller->signature.operands, trace));
  TtRandom *random = trace ? trace_random(trace) : call->random;
  if (random) random->offset += fragment->random_advance;
  assign_outputs(caller, fragment, trace ? trace_recording(trace) : &engine.pending);
  engine.stats.ops += !trace;
  span_end(TT_SPAN_RECORD, start, 0);
  TtStatus status =
      trace ? NULL
            : cut_after_call(fragment->raises_at_call, overwrites_computed(caller, fragment));
  if (tt_status_code(status) == TT_INTERRUPTED)
    retract(caller, call, fragment);
  else
    settle_overwritten(caller, fragment);
  return status;
}

TtStatus tt_call(const TtCall *call, TtResults *out_results) {
  Caller *caller = this_caller();
  if (!caller) return status_no_memory();
  TRY(engine_enter());
  caller->results.count = caller->geometry.count = 0;
  bool must_resize = false;
  log_hold_back(true);
  TtStatus status = run(caller, call, &must_resize);
  if (status) release_results(caller);
  *out_results = (TtResults){caller->results.items, caller->results.count, must_resize};
  engine_unlock();
  log_hold_back(false);
  return status;
}
