/* Profiling the core. The conventions are those of torchtpu.h. */
#ifndef TORCHTPU_PROFILE_H
#define TORCHTPU_PROFILE_H

#include "torchtpu.h"

#ifdef __cplusplus
extern "C" {
#endif

/* X(name, label, what its amount is). All but RUN are time on the host, and nest. */
#define TT_SPANS(X)              \
  X(RECORD, "record", NULL)      \
  X(CUT, "cut", "ops")           \
  X(BUILD, "build", "nodes")     \
  X(PRINT, "print", "bytes")     \
  X(COMPILE, "compile", "bytes") \
  X(LOAD, "load", "bytes")       \
  X(LAUNCH, "launch", "launch")  \
  X(RUN, "program", "launch")    \
  X(WAIT, "wait", NULL)          \
  X(UPLOAD, "upload", "bytes")   \
  X(DOWNLOAD, "download", "bytes")

#define TT_SPAN_ENUMERATOR(name, ...) TT_SPAN_##name,
typedef enum TtSpanKind { TT_SPANS(TT_SPAN_ENUMERATOR) TT_SPAN_COUNT } TtSpanKind;
#undef TT_SPAN_ENUMERATOR

typedef struct TtSpan {
  TtSpanKind kind;
  int64_t start, end; /* nanoseconds since 1970 */
  int64_t amount;     /* launches are numbered, and a RUN comes after the LAUNCH of its number */
  const char *reason; /* of a cut, else NULL; it lives as long as the process */
} TtSpan;

/* Runs as a span ends, one call at a time, on the span's thread or for a RUN on any. It must not
 * call the core, or wait for anything that might. */
typedef void (*TtSpanSink)(const TtSpan *span);

/* Opens no device. If the plugin has a tracer, as libtpu has, that is started too, with these
 * options: a serialized tensorflow.ProfileOptions. Fails if a profile is already running. */
TT_API TtStatus tt_profile_begin(TtSpanSink sink, const void *options, size_t options_size);

/* Names the place in the user's program of this thread's next calls, such as "Net.blocks.0". The
 * programs that a profile launches carry it, with the op's name, as StableHLO locations. */
TT_API void tt_profile_set_scope(const char *scope);

/* Waits for the launches in flight, and ends the profile even on failure. The plugin's trace is a
 * serialized XSpace, for tt_text_free, or NULL if it made none. */
TT_API TtStatus tt_profile_end(char **out_trace, size_t *out_size);

#ifdef __cplusplus
}
#endif

#endif
