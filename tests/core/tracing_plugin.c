/* The CPU plugin at TRACING_PLUGIN_INNER, with a profiler extension as libtpu has. Its trace is one
 * field, number 1, that holds the options it was given. With TRACING_PLUGIN_FAILS it cannot start.
 */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/pjrt/tracer_api.h"

enum { MAX_OPTION_BYTES = 127 };

struct Tracer {
  bool has_started, has_stopped;
  char trace[2 + MAX_OPTION_BYTES + 1];
};

static TracerError *refuse(const char *message) { return (TracerError *)strdup(message); }
static void error_destroy(TracerErrorArgs *args) { free(args->error); }

static void error_message(TracerErrorArgs *args) {
  args->message = (const char *)args->error;
  args->message_size = strlen(args->message);
}

static TracerError *create(TracerCreateArgs *args) {
  args->tracer = args->options_size <= MAX_OPTION_BYTES ? calloc(1, sizeof(Tracer)) : NULL;
  if (!args->tracer) return refuse("no room for the options");
  args->tracer->trace[0] = 1 << 3 | 2;
  args->tracer->trace[1] = (char)args->options_size;
  memcpy(args->tracer->trace + 2, args->options, args->options_size);
  return NULL;
}

static TracerError *destroy(TracerArgs *args) {
  free(args->tracer);
  return NULL;
}

static TracerError *start(TracerArgs *args) {
  args->tracer->has_started = true;
  return getenv("TRACING_PLUGIN_FAILS") ? refuse("another tracer is running") : NULL;
}

static TracerError *stop(TracerArgs *args) {
  args->tracer->has_stopped = args->tracer->has_started;
  return NULL;
}

/* Like XLA's, it counts a zero byte after the message. */
static TracerError *collect(TracerCollectArgs *args) {
  if (!args->tracer->has_stopped) return refuse("it has not started and stopped");
  args->buffer = args->tracer->trace;
  args->buffer_size = 2 + (size_t)args->tracer->trace[1] + 1;
  return NULL;
}

__attribute__((visibility("default"))) const PJRT_Api *GetPjrtApi(void) {
  static const TracerApi tracer = {sizeof tracer, NULL,    error_destroy, error_message, NULL,
                                   create,        destroy, start,         stop,          collect};
  static TracerExtension extension = {{sizeof extension, PJRT_Extension_Type_Profiler}, &tracer};
  static PJRT_Api api;
  const char *path = getenv("TRACING_PLUGIN_INNER");
  void *library = path ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
  void *get_api = library ? dlsym(library, "GetPjrtApi") : NULL;
  if (!get_api) return NULL;
  api = *((const PJRT_Api *(*)(void))get_api)();
  extension.base.next = api.extension_start;
  api.extension_start = &extension.base;
  return &api;
}
