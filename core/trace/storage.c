/* Storages, and their transfers to and from the host. */
#include "trace/storage.h"

#include <string.h>

#include "trace/backlog.h"
#include "trace/cut.h"
#include "trace/engine.h"
#include "trace/faults.h"
#include "trace/in_flight.h"
#include "trace/repad.h"
#include "trace/tracing.h"

/* Addresses come from a range that no process maps, so a stray dereference faults at once. */
static uint64_t take_address(int64_t bytes) {
  enum { ALIGNMENT = 512 };
  static const uint64_t first = 1ULL << 60, end = 1ULL << 62;
  static uint64_t used;
  uint64_t span = ((uint64_t)bytes / ALIGNMENT + 1) * ALIGNMENT;
  if (span > end - first - used) used = 0;
  uint64_t address = first + used;
  if (span <= end - first) used += span;
  return address;
}

static TtStorage *newest;

TtStorage *storage_newest(void) { return newest; }

TtStorage *storage_create(int64_t bytes, uint64_t trace) {
  TtStorage *storage = memory_allocate(sizeof *storage);
  if (!storage) return NULL;
  *storage = (TtStorage){NULL, bytes, take_address(bytes), engine.epoch, trace, newest};
  if (newest) newest->newer = storage;
  newest = storage;
  if (!trace) {
    gauge_add(&engine.memory.storages, 1);
    gauge_add(&engine.memory.storage_bytes, bytes);
    if (engine.memory.storage_bytes.current > engine.eager_peak_bytes)
      engine.eager_peak_bytes = engine.memory.storage_bytes.current;
  }
  return storage;
}

void storage_release(TtStorage *storage) {
  if (!storage) return;
  if (!storage->trace) {
    gauge_remove(&engine.memory.storages, 1);
    gauge_remove(&engine.memory.storage_bytes, storage->bytes);
  }
  if (storage->older) storage->older->newer = storage->newer;
  *(storage->newer ? &storage->newer->older : &newest) = storage->older;
  cell_release(storage->cell);
  memory_free(storage);
}

void storage_assign(TtStorage *storage, Cell *cell) {
  cell_release(storage->cell);
  storage->cell = cell;
}

TtStorage *tt_storage_create(int64_t bytes) {
  engine_lock();
  TtStorage *storage = storage_create(bytes, trace_id(trace_current()));
  engine_unlock();
  return storage;
}

void tt_storage_release(TtStorage *storage) {
  if (tt_is_forked()) return;
  engine_lock();
  storage_release(storage);
  engine_unlock();
}

void *tt_storage_address(const TtStorage *storage) {
  return (void *)(uintptr_t)storage->address;  // NOLINT(performance-no-int-to-ptr)
}

int64_t tt_storage_bytes(const TtStorage *storage) { return storage->bytes; }

TtStorage *tt_storage_find(const void *address, int64_t bytes) {
  if (tt_is_forked()) return NULL;
  engine_lock();
  TtStorage *storage = newest;
  while (storage && (tt_storage_address(storage) != address || storage->bytes != bytes))
    storage = storage->older;
  engine_unlock();
  return storage;
}

TtStatus tt_storage_resize(TtStorage *storage, int64_t bytes) {
  TRY(engine_enter());
  TtStatus status = trace_admit(trace_current(), storage);
  if (!status) {
    if (!storage->trace) {
      gauge_remove(&engine.memory.storage_bytes, storage->bytes);
      gauge_add(&engine.memory.storage_bytes, bytes);
    }
    if (bytes > storage->bytes) storage->address = take_address(bytes);
    if (!bytes) storage_assign(storage, NULL);
    storage->bytes = bytes;
  }
  engine_unlock();
  return status;
}

void tt_storage_share(TtStorage *target, const TtStorage *source) {
  if (tt_is_forked()) return;
  engine_lock();
  TtTrace *trace = trace_current();
  /* A trace remembers a refusal, and is declined at its end. */
  TtStatus refusal = status_first(trace_admit(trace, target), trace_admit(trace, source));
  if (!refusal) storage_assign(target, cell_retain(source->cell));
  tt_status_free(refusal);
  engine_unlock();
}

/* New data for a storage. The loan is empty unless the data may be copied after the call. */
typedef struct Write {
  ValueType type;
  const void *data;
  TtLoan loan;
} Write;

/* Both unlock while they copy, so that a large upload holds up no other thread. */
static TtStatus copy_on_host(Cell *cell, const Write *write) {
  engine_unlock();
  void *copy = memory_allocate((size_t)cell->bytes);
  if (copy) memcpy(copy, write->data, (size_t)cell->bytes);
  engine_lock();
  if (!copy) return status_no_memory();
  cell_keep_on_host(cell, copy);
  return NULL;
}

static TtStatus copy_to_device(Cell *cell, Write *write) {
  ValueType type = write->type;
  Buffer *buffer = NULL;
  Fence *copied = NULL;
  engine_unlock();
  TtStatus status =
      write->loan.release
          ? buffer_create_later(engine.device, type.dtype, type.rank, type.sizes, write->data,
                                &buffer, &copied)
          : buffer_create(engine.device, type.dtype, type.rank, type.sizes, write->data, &buffer);
  engine_lock();
  TRY(status);
  cell_fill(cell, buffer, NULL);
  in_flight_add_upload(buffer, copied, write->loan);
  write->loan.release = NULL;
  return NULL;
}

static TtStatus upload(TtStorage *storage, Write *write) {
  /* On CUDA a plain copy waits for the earlier ones, and programs then reuse their memory. */
  if (!write->loan.release) in_flight_return_loans();
  Cell *cell = cell_create(write->type);
  if (!cell) return status_no_memory();
  cell->is_upload = true;
  TtStatus status = repad_is_likely(cell) ? copy_on_host(cell, write) : copy_to_device(cell, write);
  if (status) {
    engine.memory.out_of_memory_errors += tt_status_code(status) == TT_OUT_OF_MEMORY;
    cell_release(cell);
    return status;
  }
  if (log_wants(TT_LOG_WORK))
    log_event(TT_LOG_WORK, "upload %s%s", dtype_name(cell->type.dtype),
              dims_text(cell_buffer_shape(cell)).text);
  storage_assign(storage, cell);
  if (!engine.pending.records.count) storage->epoch = engine.epoch - 1; /* as weights are */
  return cut_after_upload(cell->bytes);
}

static TtStatus write_storage(TtStorage *storage, Write *write) {
  TtTrace *trace = trace_current();
  TRY(engine_enter());
  TtStatus status = NULL;
  if (trace)
    status = trace_literal(trace, storage, write->type, write->data);
  else if (storage->bytes)
    status = upload(storage, write);
  engine_unlock();
  return status;
}

TtStatus tt_storage_write_later(TtStorage *storage, TtDType dtype, int rank, const int64_t *sizes,
                                const void *data, TtLoan loan) {
  int64_t count = storage->bytes / dtype_bytes(dtype);
  Write write = {{dtype, rank, sizes}, data, loan};
  if (rank >= TT_MAX_RANK) write.type = (ValueType){dtype, 1, &count};
  TtStatus status = write_storage(storage, &write);
  if (write.loan.release) write.loan.release(write.loan.context);
  return status;
}

TtStatus tt_storage_write(TtStorage *storage, TtDType dtype, int rank, const int64_t *sizes,
                          const void *data) {
  return tt_storage_write_later(storage, dtype, rank, sizes, data, (TtLoan){0});
}

static TtStatus download(const Cell *cell, void *out_data, size_t bytes) {
  size_t held = cell ? (size_t)cell->bytes : 0;
  if (held < bytes) memset((char *)out_data + held, 0, bytes - held);
  if (!held || !bytes) return NULL;
  if (held <= bytes) return buffer_read(engine.device, cell->buffer, out_data, held);
  void *whole = memory_allocate(held);
  TtStatus status =
      whole ? buffer_read(engine.device, cell->buffer, whole, held) : status_no_memory();
  if (!status) memcpy(out_data, whole, bytes);
  memory_free(whole);
  return status;
}

static TtStatus compute(Cell *cell) {
  if (trace_current()) return trace_refuse(trace_current(), "it reads a value");
  log_event(TT_LOG_WORK, "read");
  if (cell && cell->recording == &engine.pending) TRY(cut_all(TT_CUT_READ));
  TRY(backlog_run());
  TRY(backlog_take_failure());
  if (!cell) return NULL;
  TRY(cell_await(cell));
  if (cell->loss) return cell_loss(cell);
  if (cell->host_copy) return NULL;
  return cell->buffer ? repad_to_exact(cell) : trace_escape_error();
}

static TtStatus read_from_device(const Cell *cell, void *out_data, size_t bytes) {
  TRY(in_flight_await_peers(cell ? cell->buffer : NULL, true));
  engine_unlock();
  TtStatus status = download(cell, out_data, bytes);
  engine_lock();
  if (status) in_flight_forget(status);
  return status;
}

static void read_from_host(const Cell *cell, void *out_data, size_t bytes) {
  size_t held = (size_t)cell->bytes < bytes ? (size_t)cell->bytes : bytes;
  if (held) memcpy(out_data, cell->host_copy, held);
  if (held < bytes) memset((char *)out_data + held, 0, bytes - held);
}

TtStatus cell_read(Cell *cell, void *out_data, int64_t bytes) {
  TRY(compute(cell));
  in_flight_return_loans();
  /* The reference keeps another thread from donating the buffer meanwhile. */
  cell_retain(cell);
  Buffer *flag = faults_take();
  TtStatus status = NULL;
  if (cell && cell->host_copy)
    read_from_host(cell, out_data, (size_t)bytes);
  else
    status = read_from_device(cell, out_data, (size_t)bytes);
  cell_release(cell);
  status = status_first(faults_report(flag), status);
  engine.memory.out_of_memory_errors += tt_status_code(status) == TT_OUT_OF_MEMORY;
  return status;
}

TtStatus tt_storage_read(TtStorage *storage, void *out_data) {
  TRY(engine_enter());
  TtStatus status = cell_read(storage->cell, out_data, storage->bytes);
  engine_unlock();
  return status;
}

TtStatus tt_storage_retype(TtStorage *storage, TtDType dtype, int rank, const int64_t *sizes) {
  TRY(engine_enter());
  const Cell *cell = storage->cell;
  int64_t bytes = dims_product(dims_append(dims_from(sizes, rank), dtype_bytes(dtype)));
  bool is_raw = cell && cell_is_computed(cell) && cell->type.dtype == TT_U8 &&
                cell->type.rank == 1 && cell->bytes == bytes && storage->bytes == bytes &&
                !trace_current();
  engine_unlock();
  if (!is_raw || rank >= TT_MAX_RANK || (dtype == TT_U8 && rank == 1)) return NULL;
  uint8_t *data = memory_allocate((size_t)bytes);
  if (!data) return status_no_memory();
  TtStatus status = tt_storage_read(storage, data);
  bool is_valid = !status;
  for (int64_t i = 0; is_valid && dtype == TT_BOOL && i < bytes; i++) is_valid = data[i] <= 1;
  if (is_valid) status = tt_storage_write(storage, dtype, rank, sizes, data);
  memory_free(data);
  return status;
}
