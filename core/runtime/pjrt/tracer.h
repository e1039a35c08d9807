/* What a profile learns from the plugin: when launches end, and the plugin's own trace. */
#ifndef TT_RUNTIME_PJRT_TRACER_H
#define TT_RUNTIME_PJRT_TRACER_H

#include "runtime/pjrt/tracer_api.h"
#include "runtime/runtime.h"

/* Puts a launch that was just made on the timeline, and its run once that ends. */
void tracer_watch_launch(const PJRT_Api *api, Fence *done, int64_t start);

bool device_has_tracer(const Device *device);

TtStatus tracer_start(Device *device, const char *options, size_t size, Tracer **out_tracer);

/* Destroys the tracer even on failure. The trace is for memory_free. */
TtStatus tracer_finish(Device *device, Tracer *tracer, char **out_trace, size_t *out_size);

#endif
