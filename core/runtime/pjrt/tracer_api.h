/* PJRT's profiler extension, version 1, for which no wheel has a header. */
#ifndef TT_RUNTIME_PJRT_TRACER_API_H
#define TT_RUNTIME_PJRT_TRACER_API_H

#include <pjrt_c_api.h>

typedef struct Tracer Tracer;
typedef struct TracerError TracerError;

/* Each call's arguments begin with their size, and it reads no further than that. */
typedef struct TracerErrorArgs {
  size_t struct_size;
  void *priv;
  TracerError *error;
  const char *message;
  size_t message_size;
} TracerErrorArgs;

typedef struct TracerCreateArgs {
  size_t struct_size;
  const char *options;
  size_t options_size;
  Tracer *tracer;
} TracerCreateArgs;

typedef struct TracerArgs {
  size_t struct_size;
  Tracer *tracer;
} TracerArgs;

/* Given no buffer, the plugin lends one of its own. */
typedef struct TracerCollectArgs {
  size_t struct_size;
  Tracer *tracer;
  const char *buffer;
  size_t buffer_size;
} TracerCollectArgs;

typedef struct TracerApi {
  size_t struct_size;
  void *priv;
  void (*error_destroy)(TracerErrorArgs *args);
  void (*error_message)(TracerErrorArgs *args);
  void *error_get_code;
  TracerError *(*create)(TracerCreateArgs *args);
  TracerError *(*destroy)(TracerArgs *args);
  TracerError *(*start)(TracerArgs *args);
  TracerError *(*stop)(TracerArgs *args);
  TracerError *(*collect)(TracerCollectArgs *args);
} TracerApi;

typedef struct TracerExtension {
  PJRT_Extension_Base base;
  const TracerApi *api;
} TracerExtension;

#endif
