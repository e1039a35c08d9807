/* Gathering a thread's calls into one fragment. See "Traces" in torchtpu.h. */
#ifndef TT_TRACE_TRACING_H
#define TT_TRACE_TRACING_H

#include "ops/draft.h"
#include "trace/recording.h"

/* This thread's innermost trace, or NULL. Needs no lock. */
TtTrace *trace_current(void);

uint64_t trace_id(const TtTrace *trace); /* zero for NULL */
Recording *trace_recording(TtTrace *trace);

/* Counts from wherever the generator will stand. NULL in an export, which has no generator. */
TtRandom *trace_random(TtTrace *trace);
void trace_set_export(TtTrace *trace);

/* Emits all that was recorded, unless the trace was refused. An export's inputs become the draft's
 * parameters, and its outputs the draft's. */
TtStatus trace_emit(TtTrace *trace, Draft *draft);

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
