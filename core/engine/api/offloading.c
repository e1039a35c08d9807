#include "engine/api/offloading.h"

#include "engine/api/cutting.h"
#include "engine/policy/buffers.h"

static bool is_pending(const Engine *engine, int index) {
  return engine->downloads.items[index].cell->recording == &engine->pending;
}

static TtStatus finish(Engine *engine, int index) {
  TRY(queue_run(&engine->launcher.queue));
  downloads_start(&engine->downloads, engine_in_flight(engine));
  TtStatus status = downloads_finish(&engine->downloads, engine_in_flight(engine), index);
  return count_if_out_of_memory(
      engine, status ? status_first(queue_take_failure(&engine->launcher.queue), status) : NULL);
}

/* One failure often spoils many, so it goes on and gives only the first. */
static TtStatus finish_within(Engine *engine, const void *data, int64_t bytes) {
  Downloads *downloads = &engine->downloads;
  downloads_drop(downloads, engine_in_flight(engine), true);
  TtStatus failure = NULL;
  for (int i; (i = downloads_find(downloads, data, bytes)) < downloads->count;) {
    if (this_thread()->trace) return trace_refuse(this_thread()->trace, "it reads a value");
    int count = downloads->count;
    bool must_cut = is_pending(engine, i);
    TtStatus status = must_cut ? cut_all(engine, TT_CUT_READ, "the host needs a copy that it began")
                               : finish(engine, i);
    bool is_stuck = must_cut
                        ? is_interruption(status) || (i < downloads->count && is_pending(engine, i))
                        : downloads->count == count;
    is_stuck &= status != NULL;
    failure = status_first(failure, status);
    if (is_stuck) break;
  }
  return failure;
}

TtStatus finish_late_reads(Engine *engine) {
  return engine->downloads.count ? finish_within(engine, NULL, INT64_MAX) : NULL;
}

TtStatus settle_late_reads(Engine *engine, const void *data, int64_t bytes, Cell **out_cell) {
  *out_cell = NULL;
  int index = downloads_find(&engine->downloads, data, bytes);
  if (index == engine->downloads.count) return NULL;
  const Download *download = &engine->downloads.items[index];
  if (download->data != data || download->bytes != bytes || this_thread()->trace)
    return finish_within(engine, data, bytes);
  *out_cell = download->cell;
  return NULL;
}

TtStatus tt_await_reads(const void *data, int64_t bytes) {
  Engine *engine;
  TRY(engine_enter(&engine));
  return engine_leave(engine, finish_within(engine, data, bytes));
}

static int64_t charge_of(const Engine *engine, int index) {
  return offload_charge(&engine->heap, engine->downloads.items[index].bytes);
}

static int64_t sum_charges(const Engine *engine, bool of_pending) {
  int64_t bytes = 0;
  for (int i = 0; i < engine->downloads.count; i++)
    if (is_pending(engine, i) == of_pending) bytes += charge_of(engine, i);
  return bytes;
}

/* The host waits only for a copy that has a whole allowance of later ones behind it, so the device
 * has work meanwhile. Without that wait it would fill up with values that are yet to leave. */
TtStatus pace_late_reads(Engine *engine) {
  downloads_drop(&engine->downloads, engine_in_flight(engine), true);
  TRY(cut_if_due(engine,
                 (CutQuestion){AFTER_DOWNLOAD, .leaving_bytes = sum_charges(engine, true)}));
  int64_t later = sum_charges(engine, false);
  for (int i = 0; i < engine->downloads.count;) {
    if (is_pending(engine, i)) {
      i++;
      continue;
    }
    later -= charge_of(engine, i);
    if (later < offload_allowance(&engine->heap)) break;
    TRY(finish(engine, i));
  }
  return NULL;
}

TtStatus add_late_read(Engine *engine, Download download) {
  TRY(finish_within(engine, download.data, download.bytes));
  in_flight_return_loans_of(engine_in_flight(engine), download.loan.context);
  if (!VECTOR_PUSH(&engine->downloads, download)) return status_no_memory();
  cell_retain(download.cell);
  downloads_start(&engine->downloads, engine_in_flight(engine));
  return NULL;
}
