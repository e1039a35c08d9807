#include "engine/api/storages.h"

#include <string.h>

#include "base/log.h"
#include "engine/api/cutting.h"
#include "engine/api/offloading.h"
#include "engine/launch/repadding.h"
#include "engine/policy/buffers.h"

TtStorage *tt_storage_create(int64_t bytes) {
  Engine *engine = engine_lock();
  TtStorage *storage = new_storage(engine, this_thread()->trace, bytes);
  engine_unlock(engine);
  return storage;
}

void tt_storage_release(TtStorage *storage) {
  if (tt_is_forked()) return;
  Engine *engine = engine_lock();
  storage_release(&engine->heap, storage);
  engine_unlock(engine);
}

void *tt_storage_address(const TtStorage *storage) {
  return (void *)(uintptr_t)storage->address;  // NOLINT(performance-no-int-to-ptr)
}

int64_t tt_storage_bytes(const TtStorage *storage) { return storage->bytes; }

TtStorage *tt_storage_find(const void *address, int64_t bytes) {
  if (tt_is_forked()) return NULL;
  Engine *engine = engine_lock();
  TtStorage *storage = engine->heap.newest_storage;
  while (storage && !storage_contains(storage, (uintptr_t)address, bytes)) storage = storage->older;
  engine_unlock(engine);
  return storage;
}

int tt_lost_storages(void **out_addresses, int most) {
  int count = 0;
  Engine *engine = engine_lock();
  for (const TtStorage *each = engine->heap.lost_cells ? engine->heap.newest_storage : NULL; each;
       each = each->older) {
    if (!each->cell || !each->cell->loss) continue;
    if (count < most) out_addresses[count] = tt_storage_address(each);
    count++;
  }
  engine_unlock(engine);
  return count;
}

TtStatus tt_storage_resize(TtStorage *storage, int64_t bytes) {
  Engine *engine;
  TRY(engine_enter(&engine));
  TtTrace *trace = this_thread()->trace;
  TtStatus status = trace && storage->is_lent ? trace_refuse(trace, "it resizes an argument")
                                              : trace_admit(trace, storage);
  if (!status) status = holders_allow_write(&storage->holders);
  if (!status) storage_resize(&engine->heap, storage, bytes);
  return engine_leave(engine, status);
}

void tt_storage_share(TtStorage *target, const TtStorage *source) {
  if (tt_is_forked()) return;
  Engine *engine = engine_lock();
  TtTrace *trace = this_thread()->trace;
  /* A trace remembers a refusal, and is declined at its end. */
  TtStatus refusal = status_first(trace_admit(trace, target), trace_admit(trace, source));
  if (!refusal) storage_assign(target, cell_retain(source->cell));
  tt_status_free(engine_leave(engine, refusal));
}

/* ---- Other processes ---- */

TtStatus tt_storage_send(TtStorage *storage, int *out_descriptor) {
  Engine *engine;
  TRY(engine_enter(&engine));
  return engine_leave(engine, holders_add(&storage->holders, out_descriptor));
}

void tt_storage_receive(TtStorage *storage, int descriptor) {
  Engine *engine = engine_lock();
  holders_leave(&storage->holders);
  storage->holders = descriptor;
  engine_unlock(engine);
}

bool tt_storage_is_held_elsewhere(const TtStorage *storage) {
  if (tt_is_forked()) return false;
  Engine *engine = engine_lock();
  bool is_held = holders_are_others(storage->holders);
  engine_unlock(engine);
  return is_held;
}

/* ---- Writing ---- */

/* Both unlock while they copy, so that a large upload holds up no other thread. */
static TtStatus copy_on_host(Engine *engine, Cell *cell, const void *data) {
  pthread_mutex_unlock(&engine->lock);
  void *copy = memory_allocate((size_t)cell->bytes);
  if (copy) memcpy(copy, data, (size_t)cell->bytes);
  pthread_mutex_lock(&engine->lock);
  if (!copy) return status_no_memory();
  cell_keep_on_host(cell, copy);
  return NULL;
}

/* Takes over the loan, unless it fails. */
static TtStatus copy_to_device(Engine *engine, Cell *cell, const void *data, TtLoan *loan) {
  Device *device = engine->heap.device;
  ValueType type = cell->type;
  Buffer *buffer = NULL;
  Fence *copied = NULL;
  pthread_mutex_unlock(&engine->lock);
  TtStatus status =
      loan->release
          ? buffer_create_later(device, type.dtype, type.rank, type.sizes, data, &buffer, &copied)
          : buffer_create(device, type.dtype, type.rank, type.sizes, data, &buffer);
  pthread_mutex_lock(&engine->lock);
  TRY(status);
  cell_fill(cell, buffer, NULL);
  in_flight_add_upload(engine_in_flight(engine), buffer, copied, *loan);
  loan->release = NULL;
  return NULL;
}

static TtStatus upload(Engine *engine, TtStorage *storage, ValueType type, const void *data,
                       TtLoan *loan) {
  History *history = &engine->situation.history;
  /* On CUDA a plain copy waits for the earlier ones, and programs then reuse their memory. */
  bool is_late = loan->release != NULL;
  if (!is_late) TRY(finish_late_reads(engine));
  if (!is_late) in_flight_return_loans(engine_in_flight(engine));
  Cell *cell = cell_create(&engine->heap, type);
  if (!cell) return status_no_memory();
  cell->is_upload = true;
  TtStatus status = host_copy_objection(history, cell) ? copy_to_device(engine, cell, data, loan)
                                                       : copy_on_host(engine, cell, data);
  if (status) {
    cell_release(cell);
    return count_if_out_of_memory(engine, status);
  }
  if (log_wants(TT_LOG_WORK))
    log_event(TT_LOG_WORK, "upload %s%s", dtype_name(type.dtype), dims_text(cell_shape(cell)).text);
  storage_assign(storage, cell);
  if (!engine->pending.records.count) storage->step = history->step - 1; /* as weights are */
  history_note_upload(history, cell->bytes, &engine->pending);
  if (is_late) history_note_late_upload(history, cell->bytes, &engine->pending);
  return cut_if_due(engine, (CutQuestion){AFTER_UPLOAD});
}

static TtStatus write_bytes(TtStorage *storage, ValueType type, const void *data, TtLoan loan,
                            bool are_new) {
  int64_t count = storage->bytes / dtype_bytes(type.dtype);
  if (type.rank >= TT_MAX_RANK) type = (ValueType){type.dtype, 1, &count};
  TtTrace *trace = this_thread()->trace;
  Engine *engine;
  TtStatus status = engine_enter(&engine);
  if (!status) {
    Cell *leaving = NULL;
    if (are_new) status = holders_allow_write(&storage->holders);
    if (!status) status = settle_late_reads(engine, data, storage->bytes, &leaving);
    if (leaving && loan.release)
      storage_assign(storage, cell_retain(leaving));
    else if (!status && trace)
      status = trace_literal(trace, storage, type, data);
    else if (!status && storage->bytes)
      status = upload(engine, storage, type, data, &loan);
    engine_unlock(engine);
  }
  if (loan.release) loan.release(loan.context);
  return status;
}

TtStatus tt_storage_write_later(TtStorage *storage, TtDType dtype, int rank, const int64_t *sizes,
                                const void *data, TtLoan loan) {
  return write_bytes(storage, (ValueType){dtype, rank, sizes}, data, loan, true);
}

TtStatus tt_storage_write(TtStorage *storage, TtDType dtype, int rank, const int64_t *sizes,
                          const void *data) {
  return tt_storage_write_later(storage, dtype, rank, sizes, data, (TtLoan){0});
}

/* ---- Reading ---- */

static TtStatus compute(Engine *engine, Cell *cell) {
  if (this_thread()->trace) return trace_refuse(this_thread()->trace, "it reads a value");
  log_event(TT_LOG_WORK, "read");
  if (cell && cell->recording == &engine->pending)
    TRY(cut_all(engine, TT_CUT_READ, "the host needs a value"));
  TRY(queue_run(&engine->launcher.queue));
  TRY(queue_take_failure(&engine->launcher.queue));
  if (!cell) return NULL;
  TRY(cell_await(cell));
  if (cell->loss) return cell_loss(cell);
  if (cell->host_copy) return NULL;
  return cell->buffer ? repad_to_exact(engine_in_flight(engine), cell) : stand_in_error();
}

static TtStatus download(Engine *engine, const Cell *cell, void *out_data, size_t bytes) {
  TRY(in_flight_await_peers(engine_in_flight(engine), cell->buffer, &engine->lock));
  size_t held = (size_t)cell->bytes;
  void *whole = held > bytes ? memory_allocate(held) : out_data;
  if (!whole) return status_no_memory();
  pthread_mutex_unlock(&engine->lock);
  TtStatus status = buffer_read(engine->heap.device, cell->buffer, whole, held);
  if (!status && held > bytes) memcpy(out_data, whole, bytes);
  if (held > bytes) memory_free(whole);
  pthread_mutex_lock(&engine->lock);
  if (status) in_flight_forget(engine_in_flight(engine), status);
  return status;
}

TtStatus read_cell(Engine *engine, Cell *cell, void *out_data, int64_t bytes) {
  Queue *queue = &engine->launcher.queue;
  TRY(compute(engine, cell));
  TRY(finish_late_reads(engine));
  in_flight_return_loans(&queue->in_flight);
  size_t held = cell ? (size_t)(cell->bytes < bytes ? cell->bytes : bytes) : 0;
  if (held < (size_t)bytes) memset((char *)out_data + held, 0, (size_t)bytes - held);
  /* The reference keeps another thread from donating the buffer meanwhile. */
  cell_retain(cell);
  Buffer *word = checks_exchange(&queue->checks, NULL);
  TtStatus status = NULL;
  if (held && cell->host_copy)
    memcpy(out_data, cell->host_copy, held);
  else if (held)
    status = download(engine, cell, out_data, held);
  cell_release(cell);
  TtStatus failed_check =
      checks_report(&queue->checks, &queue->in_flight, word, waits_for_each_op(&engine->situation));
  return count_if_out_of_memory(engine, status_first(failed_check, status));
}

TtStatus tt_storage_read(TtStorage *storage, void *out_data) {
  Engine *engine;
  TRY(engine_enter(&engine));
  return engine_leave(engine, read_cell(engine, storage->cell, out_data, storage->bytes));
}

TtStatus tt_storage_retype(TtStorage *storage, TtDType dtype, int rank, const int64_t *sizes) {
  Engine *engine;
  TRY(engine_enter(&engine));
  const Cell *cell = storage->cell;
  int64_t bytes = dims_product(dims_append(dims_from(sizes, rank), dtype_bytes(dtype)));
  bool is_raw = cell && cell_is_computed(cell) && cell->type.dtype == TT_U8 &&
                cell->type.rank == 1 && cell->bytes == bytes && storage->bytes == bytes &&
                !tt_is_tracing();
  engine_unlock(engine);
  if (!is_raw || rank >= TT_MAX_RANK || (dtype == TT_U8 && rank == 1)) return NULL;
  uint8_t *data = memory_allocate((size_t)bytes);
  if (!data) return status_no_memory();
  TtStatus status = tt_storage_read(storage, data);
  bool is_valid = !status;
  for (int64_t i = 0; is_valid && dtype == TT_BOOL && i < bytes; i++) is_valid = data[i] <= 1;
  if (is_valid)
    status = write_bytes(storage, (ValueType){dtype, rank, sizes}, data, (TtLoan){0}, false);
  memory_free(data);
  return status;
}

TtStatus tt_storage_read_later(TtStorage *storage, void *out_data, TtLoan loan,
                               TtIsWanted is_wanted) {
  Engine *engine;
  TtStatus status = engine_enter(&engine);
  bool is_late = false;
  if (!status) {
    if (storage->cell && storage->bytes && !this_thread()->trace) {
      status = add_late_read(engine,
                             (Download){storage->cell, out_data, storage->bytes, loan, is_wanted});
      is_late = !status;
    } else {
      status = read_cell(engine, storage->cell, out_data, storage->bytes);
    }
    status = engine_leave(engine, is_late ? pace_late_reads(engine) : status);
  }
  if (!is_late) loan.release(loan.context);
  return status;
}
