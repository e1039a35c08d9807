#include "engine/api/cutting.h"

#include "base/log.h"
#include "base/optimizations.h"
#include "base/timeline.h"
#include "engine/launch/recovery.h"
#include "engine/policy/setup.h"

static TtStatus launch_agreed(void *agreement, int count, bool *out_is_final) {
  return agreement_launch(agreement, count, out_is_final);
}

/* Tells how many records of set-up work it has moved to the front. */
static int bring_setup_forward(Engine *engine, TtCut kind, Recovery *cut) {
  History *history = &engine->situation.history;
  bool has_optimizer = kind == TT_CUT_STEP && history->backward_end;
  Setup setup = setup_decide(history, &engine->pending, cut->count,
                             has_optimizer ? history->backward_end : cut->count);
  if (setup.is_chosen || setup.plain_calls) history_note_setup(history, &setup);
  if (!setup.is_chosen) return 0;
  if (setup.count && !recording_bring_forward(&engine->pending, setup.is_chosen)) setup.count = 0;
  for (int i = cut->count - cut->update_count; setup.count && i < cut->count; i++)
    cut->update_count -= setup.is_chosen[i];
  memory_free(setup.is_chosen);
  return setup.count;
}

static TtStatus launch_in_turn(Engine *engine, const Cut *cut, int setup_count,
                               bool *out_is_final) {
  for (int i = 0; i < setup_count; i++) TRY(launch(&engine->launcher, 1, LAUNCH_SETUP));
  int count = cut->count - setup_count;
  if (count == 1 && cut->pace == PACE_QUEUED && !collectives_end(&engine->agreement))
    return launch(&engine->launcher, 1, LAUNCH_LATER);
  return count ? agreement_launch(&engine->agreement, count, out_is_final) : NULL;
}

static TtStatus cut_once(Engine *engine, const Cut *cut) {
  if (!cut->count) return NULL;
  assert(cut->count <= engine->pending.records.count);
  downloads_drop(&engine->downloads, engine_in_flight(engine), true);
  History *history = &engine->situation.history;
  bool ends_step = history->step_has_ended;
  Recovery recovery = {&engine->pending, cut->count,
                       cut->kind == TT_CUT_STEP ? cut->count - history->backward_end : 0,
                       launch_agreed, &engine->agreement};
  int setup_count = bring_setup_forward(engine, cut->kind, &recovery);
  history_note_cut(history, cut->kind, cut->count, &engine->pending);
  engine->launcher.planner.eager_bytes =
      engine->heap.eager_peak_bytes - engine->heap.memory.buffer_bytes.current;
  engine->launcher.planner.update_count = recovery.update_count;
  if (cut->count == engine->pending.records.count) engine->heap.eager_peak_bytes = 0;
  engine->stats.cuts[cut->kind]++;
  engine->launcher.planner.reasons = (Reasons){cut->kind, cut->count, cut->reason};
  log_event(TT_LOG_CUTS, "cut of %d op%s: %s, because %s", cut->count, cut->count == 1 ? "" : "s",
            cut_label(cut->kind), cut->reason);
  int64_t start = span_begin();
  bool is_final = false;
  int later_count = engine->pending.records.count - cut->count;
  TtStatus status = launch_in_turn(engine, cut, setup_count, &is_final);
  if (start) timeline_report((TtSpan){TT_SPAN_CUT, start, 0, cut->count, cut_label(cut->kind)});
  downloads_start(&engine->downloads, engine_in_flight(engine));
  if (!status) return NULL;
  history->backward_end = 0;
  if (is_interruption(count_if_out_of_memory(engine, status))) return status;
  if (is_final) {
    recovery_spread_losses(&engine->pending);
    return status;
  }
  engine->launcher.planner.reasons.split = "the whole failed, or did not fit in memory";
  /* Some records may have run, and others may have been replaced by their members. */
  if (engine->pending.records.count > later_count)
    recovery.count = engine->pending.records.count - later_count;
  status = recovery_salvage(&recovery, status);
  this_thread()->was_step_undone |= ends_step && recovery.has_undone_updates;
  return status;
}

TtStatus wait_for_all(Engine *engine) {
  Queue *queue = &engine->launcher.queue;
  TtStatus status = queue_take_failure(queue);
  status = status_first(status, in_flight_wait(&queue->in_flight, 0));
  if (!in_flight_is_empty(&queue->in_flight)) return status; /* it timed out */
  return status_first(
      count_if_out_of_memory(engine, status),
      checks_report(&queue->checks, &queue->in_flight, checks_exchange(&queue->checks, NULL),
                    waits_for_each_op(&engine->situation)));
}

TtStatus make_cut(Engine *engine, Cut cut) {
  TtStatus status = NULL;
  if (engine->situation.history.step_has_ended) {
    Cut step = cut_for_step(&engine->pending);
    TRY(cut_once(engine, &step));
    TRY(in_flight_wait(engine_in_flight(engine), MAX_STEPS_IN_FLIGHT));
    cut.count = cut.again = 0;
  }
  do {
    status = cut_once(engine, &cut);
    if (!status && cut.count && cut.pace == PACE_STEPS)
      status = in_flight_wait(engine_in_flight(engine), MAX_STEPS_IN_FLIGHT);
    cut.count = cut.again;
  } while (!status && cut.count && cut.count + cut.to_keep <= engine->pending.records.count);
  if (!status && cut.pace == PACE_WAIT) return wait_for_all(engine);
  if (!cut.is_optional || !is_interruption(status)) return status;
  tt_status_free(status);
  return NULL;
}

TtStatus cut_all(Engine *engine, TtCut kind, const char *reason) {
  TRY(make_cut(engine, (Cut){reason, kind, engine->pending.records.count}));
  return queue_run(&engine->launcher.queue);
}

static TtStatus cut_if_too_large(Engine *engine, TtCut kind) {
  const Heap *heap = &engine->heap;
  /* Ranks must cut a step with collectives alike, however much memory each has left. */
  if (heap->drops_data || collectives_end(&engine->agreement)) return NULL;
  bool fits = true;
  TRY(in_flight_make_room(engine_in_flight(engine),
                          heap->eager_peak_bytes - heap->memory.buffer_bytes.current, 1, &fits));
  if (fits) return NULL;
  return make_cut(engine, (Cut){"op by op, it would have run out of memory by now", kind,
                                engine->pending.records.count});
}

TtStatus tt_end_backward(void) {
  Engine *engine = tt_is_tracing() ? NULL : engine_lock_if_usable();
  return engine ? engine_leave(engine, cut_if_too_large(engine, TT_CUT_BACKWARD)) : NULL;
}

TtStatus tt_pass_graph_edge(const TtGraph *graph) {
  Engine *engine = tt_is_tracing() ? NULL : engine_lock_if_usable();
  if (!engine) return NULL;
  return engine_leave(engine, cut_if_due(engine, (CutQuestion){AT_GRAPH_EDGE, .graph = graph}));
}

bool tt_step_was_undone(void) { return this_thread()->was_step_undone; }

static void note_step_end(Engine *engine) {
  this_thread()->was_step_undone = false;
  engine->situation.history.step_has_ended = engine->pending.records.count > 0;
}

static TtStatus launch_step(Engine *engine) {
  TRY(make_cut(engine, cut_for_step(&engine->pending)));
  return queue_run(&engine->launcher.queue);
}

TtStatus tt_end_step(void) {
  Engine *engine = tt_is_tracing() ? NULL : engine_lock_if_usable();
  if (!engine) return NULL;
  note_step_end(engine);
  return engine_leave(engine, launch_step(engine));
}

/* A step that may run out of memory should say so itself, and peers should not be kept waiting. */
static bool may_put_off_step(const Engine *engine) {
  const Heap *heap = &engine->heap;
  int64_t held = heap->memory.buffer_bytes.current, bytes = heap->eager_peak_bytes - held;
  return is_enabled(TT_OPTIMIZE_LATE_STEP_CUTS) && engine->situation.history.backward_end &&
         !collectives_end(&engine->agreement) &&
         (heap->drops_data || bytes <= 0 || device_has_room(heap->device, held, bytes));
}

bool tt_put_off_step(void) {
  Engine *engine = tt_is_tracing() ? NULL : engine_lock_if_usable();
  if (!engine) return false;
  bool may = may_put_off_step(engine);
  if (may) note_step_end(engine);
  engine_unlock(engine);
  return may;
}

TtStatus tt_resume_step(void) {
  Engine *engine = tt_is_tracing() ? NULL : engine_lock_if_usable();
  if (!engine) return NULL;
  bool is_due = engine->situation.history.step_has_ended;
  return engine_leave(engine, is_due ? launch_step(engine) : NULL);
}

static TtStatus report_failures(Engine *engine, bool may_launch) {
  if (may_launch) TRY(cut_if_too_large(engine, TT_CUT_SYNC));
  for (int i = 0; may_launch && i < engine->pending.records.count; i++)
    if (engine->pending.records.items[i].fragment->checks.count)
      TRY(cut_all(engine, TT_CUT_SYNC, "an op that may fail must run before a save or the exit"));
  TRY(queue_run(&engine->launcher.queue));
  return wait_for_all(engine);
}

TtStatus tt_report_failures(bool may_launch) {
  Engine *engine = engine_lock_if_usable();
  return engine ? engine_leave(engine, report_failures(engine, may_launch)) : NULL;
}
