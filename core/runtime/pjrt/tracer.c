#include "runtime/pjrt/tracer.h"

#include <string.h>

#include "base/protobuf.h"
#include "base/timeline.h"
#include "runtime/pjrt/device.h"

typedef struct Watch {
  const PJRT_Api *api;
  TtSpan run;
} Watch;

/* A launch's failure is reported by whoever waits for it. */
static void on_run_ended(PJRT_Error *error, void *context) {
  Watch watch = *(Watch *)context;
  memory_free(context);
  tt_status_free(plugin_status(watch.api, error));
  timeline_end_run(watch.run, true);
}

void tracer_watch_launch(const PJRT_Api *api, Fence *done, int64_t start) {
  TtSpan run = timeline_begin_run(start);
  Watch *watch = memory_allocate(sizeof *watch);
  if (watch) *watch = (Watch){api, run};
  PJRT_ARGS(Event_OnReady, args, .event = done, .callback = on_run_ended, .user_arg = watch);
  TtStatus refusal = watch ? PJRT_CALL(api, Event_OnReady, &args) : status_no_memory();
  if (!refusal) return;
  tt_status_free(refusal);
  memory_free(watch);
  timeline_end_run(run, false);
}

static const TracerApi *find_api(const Device *device) {
  for (const PJRT_Extension_Base *base = device->api->extension_start; base; base = base->next) {
    if (base->type != PJRT_Extension_Type_Profiler || base->struct_size < sizeof(TracerExtension))
      continue;
    const TracerApi *api = ((const TracerExtension *)base)->api;
    if (api && api->struct_size >= sizeof *api) return api;
  }
  return NULL;
}

bool device_has_tracer(const Device *device) { return find_api(device) != NULL; }

/* Consumes the error. */
static TtStatus status_of(const TracerApi *api, TracerError *error) {
  if (!error) return NULL;
  TracerErrorArgs args = {sizeof args, .error = error};
  api->error_message(&args);
  TtStatus status = status_create(TT_RUNTIME_ERROR, "the device's tracer failed: %.*s",
                                  (int)args.message_size, args.message);
  args.struct_size = offsetof(TracerErrorArgs, message);
  api->error_destroy(&args);
  return status;
}

TtStatus tracer_start(Device *device, const char *options, size_t size, Tracer **out_tracer) {
  const TracerApi *api = find_api(device);
  TracerCreateArgs created = {sizeof created, options, size};
  TRY(status_of(api, api->create(&created)));
  TracerArgs args = {sizeof args, created.tracer};
  TtStatus status = status_of(api, api->start(&args));
  if (status)
    tt_status_free(status_of(api, api->destroy(&args)));
  else
    *out_tracer = created.tracer;
  return status;
}

static TtStatus collect(const TracerApi *api, Tracer *tracer, char **out_trace, size_t *out_size) {
  TracerCollectArgs args = {sizeof args, tracer};
  TRY(status_of(api, api->collect(&args)));
  if (!args.buffer) return NULL;
  /* XLA's plugins count a zero byte after the message, which a strict parser refuses. */
  size_t size = args.buffer_size;
  if (size && proto_is_whole((Bytes){args.buffer, size - 1})) size--;
  *out_trace = memory_allocate(size + 1);
  if (!*out_trace) return status_no_memory();
  memcpy(*out_trace, args.buffer, size);
  *out_size = size;
  return NULL;
}

TtStatus tracer_finish(Device *device, Tracer *tracer, char **out_trace, size_t *out_size) {
  const TracerApi *api = find_api(device);
  TracerArgs args = {sizeof args, tracer};
  TtStatus status = status_of(api, api->stop(&args));
  if (!status) status = collect(api, tracer, out_trace, out_size);
  tt_status_free(status_of(api, api->destroy(&args)));
  return status;
}
