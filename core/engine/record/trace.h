/* Gathering a thread's calls into one fragment. See "Traces" in torchtpu.h. */
#ifndef TT_ENGINE_RECORD_TRACE_H
#define TT_ENGINE_RECORD_TRACE_H

#include "engine/record/recording.h"
#include "engine/record/signature.h"
#include "ops/draft.h"

struct TtTrace {
  TtTrace *outer;
  uint64_t id;
  Signature signature;
  Recording recording;
  TtRandom random;           /* counts from wherever the generator will stand */
  struct StandIn *stand_ins; /* for each operand; set for those that own their storage */
  const char *refusal;
  bool is_export; /* it then has no generator */
  Value *values;  /* of the recording's outputs, once it is emitted */
};

/* For a zeroed trace that has its id and its recording's heap. See tt_trace_begin. */
TtStatus trace_initialize(TtTrace *trace, const TtCall *call, bool check_nans, int lent_count,
                          TtStorage **out_stand_ins);
void trace_release(TtTrace *trace);

/* Emits all that was recorded, unless the trace was refused. An export's inputs become the draft's
 * parameters, and its outputs the draft's. */
TtStatus trace_emit(TtTrace *trace, Draft *draft);

/* The same, as a fragment for the trace's signature. */
TtStatus trace_finish(TtTrace *trace, const TtArg *results, int count, Fragment **out_fragment);

/* Marks the trace as impossible, and returns the TT_DECLINED that unwinds it. */
TtStatus trace_refuse(TtTrace *trace, const char *reason);

/* Refuses a storage from outside, whose value would be baked in. A NULL trace admits all. */
TtStatus trace_admit(TtTrace *trace, const TtStorage *storage);

/* In a trace, an upload becomes a constant. */
TtStatus trace_literal(TtTrace *trace, TtStorage *storage, ValueType type, const void *data);

#endif
