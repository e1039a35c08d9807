#include "engine/api/calls.h"

#include "base/log.h"
#include "base/timeline.h"
#include "engine/api/cutting.h"
#include "engine/api/storages.h"

static Recording *recording_of(Engine *engine, TtTrace *trace) {
  return trace ? &trace->recording : &engine->pending;
}

static TtRandom *generator_of(const TtCall *call, TtTrace *trace) {
  if (!trace) return call->random;
  return trace->is_export ? NULL : &trace->random;
}

static uint32_t scope_for(Engine *engine, const Thread *thread, const Fragment *fragment) {
  if (log_wants(TT_LOG_WORK)) {
    uint32_t number = thread->trace ? 0 : ++engine->logged_ops;
    log_event(TT_LOG_WORK, "op %u %s", number, fragment->description);
    return number;
  }
  /* Where each op is a program, the layers of a model share it, and no one's name would be right.
   */
  bool is_current = thread->profile_number == engine->launcher.planner.profile.number;
  return is_current && !cuts_each_op(&engine->situation) ? thread->scope : 0;
}

static TtStatus record(Engine *engine, Thread *thread, Fragment *fragment) {
  const Operands *operands = &thread->signature.operands;
  const TtRandom *random = generator_of(operands->call, thread->trace);
  if (fragment->random_advance && !random && thread->trace)
    return status_create(TT_NOT_IMPLEMENTED,
                         "it draws random numbers, and an exported model has no generator");
  if (fragment->random_advance && !random)
    return status_create(TT_DECLINED, "it draws random numbers, and was given no generator");
  if (!fragment->outputs.count && !fragment->checks.count) return NULL;
  Recording *recording = recording_of(engine, thread->trace);
  TRY(recording_append(recording, fragment, operands, random, engine->situation.history.step));
  uint32_t scope = scope_for(engine, thread, fragment);
  if (scope) recording->records.items[recording->records.count - 1].scope = scope;
  return NULL;
}

static TtStatus describe(Engine *engine, Thread *thread, const TtCall *call) {
  return signature_describe(&thread->signature, &engine->heap, call, engine->situation.check_nans);
}

/* Runs a probe, and adds what it read to the signature. */
static TtStatus read_probe(Engine *engine, Thread *thread, Fragment *probe) {
  Signature *signature = &thread->signature;
  Operands *operands = &signature->operands;
  TRY(record(engine, thread, probe));
  Cell *cell = cell_retain(engine->pending.outputs.items[engine->pending.outputs.count - 1]);
  int64_t value = 0;
  TtStatus status = read_cell(engine, cell, &value, sizeof value);
  cell_release(cell);
  TRY(status);
  /* Another thread may have replaced the arguments' values during the read. */
  int count = operands->read_back_count;
  TRY(describe(engine, thread, operands->call));
  operands->read_backs[count] = value;
  operands->read_back_count = count + 1;
  for (int i = 0; i <= count; i++)
    if (!VECTOR_PUSH(&signature->words, operands->read_backs[i])) return status_no_memory();
  return NULL;
}

static TtStatus find_fragment(Engine *engine, Thread *thread, Fragment **out_fragment) {
  Signature *signature = &thread->signature;
  for (int i = 0; thread->trace && i < signature->operands.tensors.count; i++)
    TRY(trace_admit(thread->trace, signature->operands.tensors.items[i].tensor->storage));
  for (;;) {
    uint32_t last_id = engine->fragments.last_id;
    TRY(fragments_obtain(&engine->fragments, signature, engine->situation.history.step,
                         out_fragment));
    if (engine->fragments.last_id != last_id)
      explain_fragment(&engine->launcher.planner.recent, *out_fragment);
    if ((*out_fragment)->kind == FRAGMENT_DECLINED)
      return status_create(TT_DECLINED, "%s", (*out_fragment)->reason);
    if ((*out_fragment)->kind != FRAGMENT_PROBE) return NULL;
    if (thread->trace) return trace_refuse(thread->trace, "a shape depends on data");
    TRY(read_probe(engine, thread, *out_fragment));
  }
}

static void release_results(Engine *engine, Thread *thread) {
  for (int i = 0; i < thread->results.count; i++)
    storage_release(&engine->heap, thread->results.items[i].tensor.storage);
  thread->results.count = 0;
}

static const int64_t *copy_ints(Thread *thread, const int64_t *ints, int count) {
  int64_t *copy = thread->geometry.items + thread->geometry.count;
  for (int i = 0; i < count; i++) copy[i] = ints[i];
  thread->geometry.count += count;
  return copy;
}

/* Everything that may fail for want of memory happens here, before the call is recorded. */
static TtStatus prepare_results(Engine *engine, Thread *thread, const Fragment *fragment) {
  int ints = 1;
  for (int i = 0; i < fragment->results.count; i++)
    ints += 2 * fragment->results.items[i].result.tensor.rank;
  if (!VECTOR_RESERVE(&thread->results, fragment->results.count) ||
      !VECTOR_RESERVE(&thread->geometry, ints) ||
      !VECTOR_RESERVE(&thread->overwritten, fragment->outputs.count))
    return status_no_memory();
  for (int i = 0; i < fragment->results.count; i++) {
    const Result *planned = &fragment->results.items[i];
    TtResult *result = &thread->results.items[thread->results.count++];
    *result = planned->result;
    result->tensor.sizes = copy_ints(thread, result->tensor.sizes, result->tensor.rank);
    result->tensor.strides = copy_ints(thread, result->tensor.strides, result->tensor.rank);
    if (result->kind != TT_RESULT_NEW) continue;
    if (fragment->kind == FRAGMENT_RESIZE) {
      result->kind = TT_RESULT_NONE;
      continue;
    }
    result->tensor.storage = new_storage(engine, thread->trace, planned->bytes);
    if (!result->tensor.storage) return status_no_memory();
  }
  return NULL;
}

static TtStorage *written_storage(const Thread *thread, const Output *output) {
  if (output->tensor < 0) return NULL;
  return thread->signature.operands.tensors.items[output->tensor].tensor->storage;
}

static TtStatus allow_writes(const Thread *thread, const Fragment *fragment) {
  for (int i = 0; i < fragment->outputs.count; i++) {
    TtStorage *storage = written_storage(thread, &fragment->outputs.items[i]);
    if (storage && storage->holders != NO_HOLDERS) TRY(holders_allow_write(&storage->holders));
  }
  return NULL;
}

/* Moves the values that the call overwrites to thread->overwritten. */
static void assign_outputs(Thread *thread, const Fragment *fragment, const Recording *recording) {
  if (!fragment->outputs.count) return;
  Cell *const *cells =
      recording->outputs.items + recording->outputs.count - fragment->outputs.count;
  for (int i = 0; i < fragment->results.count; i++) {
    int output = fragment->results.items[i].output;
    if (output >= 0) thread->results.items[i].tensor.storage->cell = cell_retain(cells[output]);
  }
  for (int i = 0; i < fragment->outputs.count; i++) {
    TtStorage *storage = written_storage(thread, &fragment->outputs.items[i]);
    Cell *old = storage ? storage->cell : NULL;
    if (old) old->weak_references++;
    thread->overwritten.items[i] = old;
    if (!storage) continue;
    storage->cell = cell_retain(cells[i]);
    storage->cell->written_to = storage->address;
  }
}

/* If the call itself failed, its arguments get back the values that they had, where those live. */
static void settle_overwritten(Thread *thread, const Fragment *fragment) {
  for (int i = 0; i < fragment->outputs.count; i++) {
    Cell *old = thread->overwritten.items[i];
    if (!old) continue;
    old->weak_references--;
    TtStorage *storage = written_storage(thread, &fragment->outputs.items[i]);
    if (storage->cell->loss && cell_is_computed(old))
      storage_assign(storage, old);
    else
      cell_release(old);
  }
}

static bool overwrites_computed(const Thread *thread, const Fragment *fragment) {
  for (int i = 0; i < fragment->outputs.count; i++)
    if (thread->overwritten.items[i] && cell_is_computed(thread->overwritten.items[i])) return true;
  return false;
}

/* Undoes a call that is the last pending record, if it needed one, so that it can be made again. */
static void retract(Engine *engine, Thread *thread, const TtCall *call, const Fragment *fragment) {
  for (int i = 0; i < fragment->outputs.count; i++) {
    TtStorage *storage = written_storage(thread, &fragment->outputs.items[i]);
    Cell *old = thread->overwritten.items[i];
    if (old) old->weak_references--;
    if (storage) storage_assign(storage, old);
  }
  release_results(engine, thread);
  if (call->random) call->random->offset -= fragment->random_advance;
  engine->stats.ops--;
  if (fragment->outputs.count || fragment->checks.count) recording_retract(&engine->pending);
}

static TtStatus run(Engine *engine, Thread *thread, const TtCall *call, bool *out_must_resize) {
  TtTrace *trace = thread->trace;
  if (!trace) {
    TtStatus status = cut_if_due(engine, (CutQuestion){BEFORE_CALL, .call = call});
    history_note_call(&engine->situation.history, call, &engine->pending);
    TRY(status);
  }
  int64_t start = span_begin();
  Fragment *fragment = NULL;
  TRY(describe(engine, thread, call));
  TRY(find_fragment(engine, thread, &fragment));
  TRY(prepare_results(engine, thread, fragment));
  *out_must_resize = fragment->kind == FRAGMENT_RESIZE;
  if (*out_must_resize) return NULL;
  TRY(allow_writes(thread, fragment));
  TRY(record(engine, thread, fragment));
  TtRandom *random = generator_of(call, trace);
  if (random) random->offset += fragment->random_advance;
  assign_outputs(thread, fragment, recording_of(engine, trace));
  engine->stats.ops += !trace;
  span_end(TT_SPAN_RECORD, start, 0);
  CutQuestion question = {AFTER_CALL, NULL, call, fragment, overwrites_computed(thread, fragment)};
  TtStatus status = trace ? NULL : cut_if_due(engine, question);
  if (is_interruption(status))
    retract(engine, thread, call, fragment);
  else
    settle_overwritten(thread, fragment);
  return status;
}

TtStatus call_op(Engine *engine, const TtCall *call, TtResults *out_results) {
  Thread *thread = this_thread();
  if (!thread->has_destructor)
    thread->has_destructor = pthread_setspecific(engine->thread_key, thread) == 0;
  thread->results.count = thread->geometry.count = 0;
  bool must_resize = false;
  TtStatus status = run(engine, thread, call, &must_resize);
  if (status) release_results(engine, thread);
  *out_results = (TtResults){thread->results.items, thread->results.count, must_resize};
  return status;
}

TtStatus tt_call(const TtCall *call, TtResults *out_results) {
  Engine *engine;
  TRY(engine_enter(&engine));
  TtStatus status = call_op(engine, call, out_results);
  pthread_mutex_unlock(&engine->lock); /* the caller delivers the log */
  return status;
}
