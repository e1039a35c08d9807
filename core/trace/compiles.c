#include "trace/compiles.h"

#include <string.h>

#include "trace/engine.h"
#include "trace/explain.h"

/* Each interruption may leave one behind that is never waited for again. */
enum { MOST_INTERRUPTED = 16 };

typedef struct Request {
  Executable *executable;
  TtStatus subject, reason; /* text, for the notice and the log; the second may be NULL */
  int ops;
  bool is_bounded, is_interrupted;
} Request;

static VECTOR(Request) requests;

static void remove_request(int at) {
  Request *request = &requests.items[at];
  executable_release(request->executable);
  tt_status_free(request->subject);
  tt_status_free(request->reason);
  memmove(request, request + 1, (size_t)(--requests.count - at) * sizeof *request);
}

static int find_request(const Executable *executable) {
  for (int i = 0; i < requests.count; i++)
    if (requests.items[i].executable == executable) return i;
  return -1;
}

static TtStatus describe_activity(const Batch *batch) {
  const Record *records = batch->recording->records.items;
  const char *last = records[batch->end.record - 1].fragment->description;
  const char *outlook = device_has_disk_cache(engine.device)
                            ? "later runs will load it from the cache"
                            : "with the cache off, every run does";
  int ops = records_op_count(records, batch->end.record);
  return status_create(TT_OK, "XLA is compiling a program of %d op%s that ends in %s; %s", ops,
                       ops == 1 ? "" : "s", last, outlook);
}

TtStatus compiles_request(const Batch *batch, Device *device, const char *text,
                          Executable **out_executable) {
  if (!VECTOR_RESERVE(&requests, requests.count + 1)) return status_no_memory();
  bool is_new = false;
  TRY(executable_request(device, text, out_executable, &is_new));
  engine.stats.memory_hits += !is_new;
  if (!is_new) return NULL;
  requests.items[requests.count++] =
      (Request){executable_retain(*out_executable), describe_activity(batch),
                explain_program(batch), batch->end.record, batch->bounds != NULL};
  return NULL;
}

bool compiles_is_settled(const Executable *executable) { return find_request(executable) < 0; }

static void count_and_log(const Request *request) {
  double seconds = 0;
  Origin origin = executable_origin(request->executable, &seconds);
  engine.stats.disk_hits += origin == ORIGIN_DISK;
  if (origin != ORIGIN_COMPILER) return;
  engine.stats.compiles++;
  engine.stats.compile_seconds += seconds;
  log_event(TT_LOG_COMPILES, "compiled %d op%s%s in %.2f s: %s", request->ops,
            request->ops == 1 ? "" : "s", request->is_bounded ? " with bounds" : "", seconds,
            tt_status_message(request->reason));
}

static void note_interruption(int at) {
  requests.items[at].is_interrupted = true;
  for (int i = requests.count - 1, count = 0; i >= 0; i--)
    if (requests.items[i].is_interrupted && ++count > MOST_INTERRUPTED) remove_request(i);
}

TtStatus compiles_settle(Executable *executable) {
  int at = find_request(executable);
  TtStatus status = executable_await(
      executable, at < 0 ? "XLA is compiling" : tt_status_message(requests.items[at].subject));
  if (at < 0) return status;
  if (tt_status_code(status) == TT_INTERRUPTED) {
    note_interruption(at);
    return status;
  }
  if (!status) count_and_log(&requests.items[at]);
  remove_request(at);
  return status;
}

void compiles_settle_all(void) {
  for (int i = 0; i < requests.count;) {
    if (requests.items[i].is_interrupted) {
      i++;
      continue;
    }
    TtStatus status = compiles_settle(requests.items[i].executable);
    bool is_interrupted = tt_status_code(status) == TT_INTERRUPTED;
    tt_status_free(status);
    if (is_interrupted) return;
  }
}

TtStatus tt_finish_compiles(void) {
  if (!tt_is_open() || tt_is_forked()) return NULL;
  engine_lock();
  compiles_settle_all();
  engine_unlock();
  return NULL;
}
