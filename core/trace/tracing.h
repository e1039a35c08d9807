/* Gathering a thread's calls into one fragment. See "Traces" in torchtpu.h. */
#ifndef TT_TRACE_TRACING_H
#define TT_TRACE_TRACING_H

#include "trace/recording.h"

/* This thread's innermost trace, or NULL. Needs no lock. */
TtTrace *trace_current(void);

uint64_t trace_id(const TtTrace *trace); /* zero for NULL */
Recording *trace_recording(TtTrace *trace);
TtRandom *trace_random(TtTrace *trace); /* counts from wherever the generator will stand */

/* Marks the trace as impossible, and returns the TT_DECLINED that unwinds it. */
TtStatus trace_refuse(TtTrace *trace, const char *reason);

/* Refuses a storage from outside the trace, whose value would be baked in. A NULL trace admits all.
 */
TtStatus trace_admit(TtTrace *trace, const TtStorage *storage);

/* In a trace, an upload becomes a constant. */
TtStatus trace_literal(TtTrace *trace, TtStorage *storage, ValueType type, const void *data);

/* The error for using a traced tensor anywhere else. */
TtStatus trace_escape_error(void);

#endif
