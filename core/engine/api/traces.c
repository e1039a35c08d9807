#include "engine/api/engine.h"

bool tt_is_tracing(void) { return this_thread()->trace != NULL; }

TtStatus tt_trace_begin(const TtCall *call, int lent_count, TtStorage **out_stand_ins,
                        TtTrace **out_trace) {
  Engine *engine;
  TRY(engine_enter(&engine));
  TtTrace *trace = memory_allocate(sizeof *trace);
  if (!trace) return engine_leave(engine, status_no_memory());
  *trace = (TtTrace){this_thread()->trace, ++engine->last_trace_id, .recording = {&engine->heap}};
  TtStatus status =
      trace_initialize(trace, call, engine->situation.check_nans, lent_count, out_stand_ins);
  if (status)
    trace_release(trace);
  else
    this_thread()->trace = *out_trace = trace;
  return engine_leave(engine, status);
}

TtStatus tt_trace_end(TtTrace *trace, const TtArg *results, int result_count) {
  Engine *engine = engine_lock();
  Fragment *fragment = NULL;
  TtStatus status = trace_finish(trace, results, result_count, &fragment);
  if (!status) {
    explain_fragment(&engine->launcher.planner.recent, fragment);
    status = fragments_add(&engine->fragments, &trace->signature, engine->situation.history.step,
                           fragment);
  }
  engine_unlock(engine);
  tt_trace_abandon(trace);
  return status;
}

bool tt_trace_abandon(TtTrace *trace) {
  bool was_refused = trace->refusal != NULL;
  this_thread()->trace = trace->outer;
  Engine *engine = engine_lock();
  trace_release(trace);
  engine_unlock(engine);
  return was_refused;
}
