#include "engine/launch/compiles.h"

#include <string.h>

#include "base/log.h"

/* Each interruption may leave one behind that is never waited for again. */
enum { MAX_INTERRUPTED = 16 };

typedef struct Request {
  Executable *executable;
  TtStatus activity, reason; /* text, for the notice and the log; the second may be NULL */
  int ops;
  bool is_padded, is_interrupted, is_logged;
} Request;

static void remove_request(Compiles *compiles, Request *request) {
  executable_release(request->executable);
  tt_status_free(request->activity);
  tt_status_free(request->reason);
  const Request *last = &compiles->requests.items[--compiles->requests.count];
  memmove(request, request + 1, (size_t)(last - request) * sizeof *request);
}

static Request *find_request(const Compiles *compiles, const Executable *executable) {
  for (int i = 0; i < compiles->requests.count; i++)
    if (compiles->requests.items[i].executable == executable) return &compiles->requests.items[i];
  return NULL;
}

TtStatus compiles_add(Compiles *compiles, Executable *executable, const Batch *batch,
                      TtStatus reason) {
  if (!VECTOR_RESERVE(&compiles->requests, compiles->requests.count + 1)) {
    tt_status_free(reason);
    return status_no_memory();
  }
  int ops = records_op_count(batch->recording->records.items, batch->end.record);
  TtStatus activity =
      status_create(TT_OK, "XLA is compiling a program of %d op%s that ends in %s; %s", ops,
                    ops == 1 ? "" : "s", batch_fragment(batch, batch->end.record - 1)->description,
                    device_has_disk_cache(batch->recording->heap->device)
                        ? "later runs will load it from the cache"
                        : "with the cache off, every run does");
  compiles->requests.items[compiles->requests.count++] = (Request){
      executable_retain(executable), activity, reason, batch->end.record, batch->bounds != NULL};
  return NULL;
}

bool compiles_is_settled(const Compiles *compiles, const Executable *executable) {
  return !find_request(compiles, executable);
}

TtStatus compiles_watch(Compiles *compiles, Executable *executable) {
  Request *request = find_request(compiles, executable);
  TtStatus status = executable_await(
      executable, request ? tt_status_message(request->activity) : "XLA is compiling");
  double seconds = 0;
  if (status || !request || request->is_logged) return status;
  request->is_logged = true;
  if (executable_origin(executable, &seconds) == ORIGIN_COMPILER)
    log_event(TT_LOG_COMPILES, "compiled %d op%s%s in %.2f s: %s", request->ops,
              request->ops == 1 ? "" : "s", request->is_padded ? " with bounds" : "", seconds,
              tt_status_message(request->reason));
  return NULL;
}

TtStatus compiles_settle(Compiles *compiles, Executable *executable) {
  TtStatus status = compiles_watch(compiles, executable);
  Request *request = find_request(compiles, executable);
  if (!request) return status;
  if (is_interruption(status)) {
    request->is_interrupted = true;
    for (int i = compiles->requests.count - 1, count = 0; i >= 0; i--)
      if (compiles->requests.items[i].is_interrupted && ++count > MAX_INTERRUPTED)
        remove_request(compiles, &compiles->requests.items[i]);
    return status;
  }
  double seconds = 0;
  Origin origin = status ? ORIGIN_MEMORY : executable_origin(executable, &seconds);
  compiles->stats->disk_hits += origin == ORIGIN_DISK;
  compiles->stats->compiles += origin == ORIGIN_COMPILER;
  if (origin == ORIGIN_COMPILER) compiles->stats->compile_seconds += seconds;
  remove_request(compiles, request);
  return status;
}

void compiles_settle_all(Compiles *compiles) {
  for (int i = 0; i < compiles->requests.count;) {
    if (compiles->requests.items[i].is_interrupted) {
      i++;
      continue;
    }
    TtStatus status = compiles_settle(compiles, compiles->requests.items[i].executable);
    bool is_interrupted = is_interruption(status);
    tt_status_free(status);
    if (is_interrupted) return;
  }
}
