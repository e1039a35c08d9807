#include "trace/cut.h"

#include "base/optimizations.h"
#include "base/timeline.h"
#include "trace/backlog.h"
#include "trace/collectives.h"
#include "trace/engine.h"
#include "trace/faults.h"
#include "trace/in_flight.h"
#include "trace/launch.h"
#include "trace/loops.h"
#include "trace/one_off.h"
#include "trace/recovery.h"
#include "trace/room.h"
#include "trace/spent.h"
#include "trace/tracing.h"

enum {
  /* Above the step of the largest models, so that they stay one program. */
  MOST_PENDING_OPS = 1 << 15,
  /* Loops are looked for at this many pending ops, and at each doubling. */
  FIRST_LOOP_SEARCH = 256,
  /* A shorter pass is not worth a launch of its own. */
  FEWEST_OPS_PER_BACKWARD = 32,
  /* Python takes milliseconds over this many calls, in which the device could have been busy. */
  FIRST_HEAD_START = 512,
  /* Each step in flight holds its outputs, so running further ahead only costs memory. */
  MOST_STEPS_IN_FLIGHT = 2,
};

/* Pending work keeps its inputs alive, such as the batches of a loop that reads nothing. */
static const int64_t most_pending_upload_bytes = (int64_t)1 << 30;

static int backward_end; /* how many pending records precede the end of the last backward pass */
static bool was_in_backward;
static int64_t uploaded_bytes;
static int head_start = FIRST_HEAD_START; /* in records */
static bool is_training;                  /* some pending op was called with gradients in play */

const char *tt_cut_label(TtCut cut) {
#define CUT_LABEL(name, label) label,
  static const char *const labels[] = {TT_CUTS(CUT_LABEL)};
  return cut < TT_CUT_COUNT ? labels[cut] : NULL;
}

static bool is_interruption(TtStatus status) { return tt_status_code(status) == TT_INTERRUPTED; }

static TtStatus launch_in_turn(int one_off, int count, unsigned flags, bool *out_is_final) {
  for (int i = 0; i < one_off; i++) TRY(one_off_launch());
  count -= one_off;
  if (!count) return NULL;
  if (flags && count == 1 && !collectives_end()) return launch_one(flags);
  return collectives_launch(count, out_is_final);
}

static TtStatus cut_with(int count, TtCut reason, unsigned flags) {
  if (!count) return NULL;
  int optimizer_start = reason == TT_CUT_STEP && backward_end ? backward_end : count;
  int update_count = reason == TT_CUT_STEP ? count - backward_end : 0;
  int one_off = one_off_bring_forward(count, optimizer_start, &update_count);
  engine.stats.cuts[reason]++;
  engine.last_cut.reason = reason;
  engine.last_cut.count = count;
  engine.last_cut.split_reason = NULL;
  /* The habits of a loop must outlast its cuts, and the cuts inside a step do not end it. */
  bool ends_step = reason != TT_CUT_LOOP && reason != TT_CUT_COLLECTIVE && reason != TT_CUT_AHEAD;
  engine.epoch += ends_step;
  if (ends_step) head_start = FIRST_HEAD_START;
  is_training &= count < engine.pending.records.count;
  backward_end = backward_end > count ? backward_end - count : 0;
  uploaded_bytes = engine.eager_peak_bytes = 0;
  log_event(TT_LOG_CUTS, "cut of %d op%s: %s", count, count == 1 ? "" : "s", tt_cut_label(reason));
  int64_t start = span_begin();
  bool is_final = false;
  TtStatus status = launch_in_turn(one_off, count, flags, &is_final);
  if (start) timeline_report((TtSpan){TT_SPAN_CUT, start, 0, count, tt_cut_label(reason)});
  if (!status) return NULL;
  backward_end = 0;
  if (is_interruption(status)) return status;
  engine.memory.out_of_memory_errors += tt_status_code(status) == TT_OUT_OF_MEMORY;
  if (!is_final) return recovery_salvage(count, update_count, status);
  recovery_spread_losses();
  return status;
}

TtStatus cut_first(int count, TtCut reason) { return cut_with(count, reason, LAUNCH_NOW); }

TtStatus cut_all(TtCut reason) {
  TRY(cut_first(engine.pending.records.count, reason));
  return backlog_run();
}

/* For cuts after which the host goes on without waiting for a value. */
static TtStatus cut_and_pace(int count, TtCut reason) {
  if (!count) return NULL;
  TRY(cut_first(count, reason));
  return in_flight_wait(MOST_STEPS_IN_FLIGHT);
}

/* A second backward pass with no cut since the first means gradient accumulation, or an update
 * written by hand. Cutting back at the end of the first makes each pass the same program. */
static TtStatus cut_at_second_backward(bool in_backward) {
  if (in_backward == was_in_backward) return NULL;
  was_in_backward = in_backward;
  if (!in_backward) backward_end = engine.pending.records.count;
  if (!in_backward || !is_enabled(TT_OPTIMIZE_BACKWARD_CUTS) ||
      records_op_count(engine.pending.records.items, backward_end) < FEWEST_OPS_PER_BACKWARD)
    return NULL;
  return cut_and_pace(backward_end, TT_CUT_BACKWARD);
}

/* Inference mostly ends in a read that the next pass needs, so host and device would take turns.
 * Each part is twice the last, which keeps a model of any depth to a few programs. */
static TtStatus give_head_start(void) {
  if (is_training || engine.pending.records.count < head_start ||
      !is_enabled(TT_OPTIMIZE_AHEAD_CUTS))
    return NULL;
  if (head_start < MOST_PENDING_OPS) head_start *= 2;
  return cut_and_pace(engine.pending.records.count, TT_CUT_AHEAD);
}

TtStatus cut_before_call(const TtCall *call) {
  TRY(cut_at_second_backward(call->in_backward));
  is_training |= !call->is_inference;
  return give_head_start();
}

/* The last pass stays pending, so that the variables which hold its values change no program. */
static TtStatus cut_loop(void) {
  const Recording *pending = &engine.pending;
  Repetition loop = loops_find(pending->records.items, pending->records.count);
  for (int count = loop.first_chunk; count && count + loop.period <= pending->records.count;
       count = loop.chunk)
    TRY(cut_and_pace(count, TT_CUT_LOOP));
  return NULL;
}

static TtStatus wait_for_all(void) {
  TtStatus status = backlog_take_failure();
  status = status_first(status, in_flight_wait(0));
  if (!in_flight_is_empty()) return status; /* it timed out */
  spent_release();
  engine.memory.out_of_memory_errors += tt_status_code(status) == TT_OUT_OF_MEMORY;
  return status_first(status, faults_report(faults_take()));
}

/* An interruption only puts these cuts off: the op is recorded, and its call has succeeded. */
static TtStatus cut_if_too_long(void) {
  TtStatus status = is_enabled(TT_OPTIMIZE_LOOP_CUTS) ? cut_loop() : NULL;
  if (!status && engine.pending.op_count >= MOST_PENDING_OPS)
    status = cut_and_pace(engine.pending.records.count, TT_CUT_CAP);
  if (!is_interruption(status)) return status;
  tt_status_free(status);
  return NULL;
}

TtStatus cut_after_call(bool must_wait, bool overwrites) {
  int count = engine.pending.records.count;
  if (collectives_are_urgent()) return cut_first(count, TT_CUT_COLLECTIVE);
  if (engine_cuts_each_op() || must_wait) {
    must_wait |= engine_is_blocking();
    TRY(cut_with(count, engine_cuts_each_op() ? TT_CUT_OP : TT_CUT_READ,
                 must_wait || overwrites ? LAUNCH_NOW : LAUNCH_LATER));
    return must_wait ? wait_for_all() : NULL;
  }
  int ops = engine.pending.op_count;
  if (ops < FIRST_LOOP_SEARCH) return NULL;
  int ops_before = ops - record_op_count(&engine.pending.records.items[count - 1]);
  bool passed_power_of_two = (ops ^ ops_before) > ops_before;
  return passed_power_of_two ? cut_if_too_long() : NULL;
}

TtStatus cut_after_upload(int64_t bytes) {
  if (engine.pending.records.count) uploaded_bytes += bytes;
  if (uploaded_bytes <= most_pending_upload_bytes) return NULL;
  return cut_and_pace(engine.pending.records.count, TT_CUT_CAP);
}

static TtStatus cut_if_too_large(TtCut reason) {
  /* Ranks must cut a step with collectives alike, however much memory each has left. */
  if (engine.is_hollow || collectives_end()) return NULL;
  bool fits = true;
  TRY(room_for_eager_peak(&fits));
  return fits ? NULL : cut_first(engine.pending.records.count, reason);
}

TtStatus tt_end_backward(void) {
  if (!tt_is_open() || tt_is_forked() || trace_current()) return NULL;
  engine_lock();
  TtStatus status = cut_if_too_large(TT_CUT_BACKWARD);
  engine_unlock();
  return status;
}

static _Thread_local bool was_step_undone;

bool tt_step_was_undone(void) { return was_step_undone; }

TtStatus tt_end_step(void) {
  if (!tt_is_open() || tt_is_forked() || trace_current()) return NULL;
  engine_lock();
  int64_t undo_count = recovery_undo_count();
  TtStatus status = cut_and_pace(engine.pending.records.count, TT_CUT_STEP);
  was_step_undone = recovery_undo_count() > undo_count;
  if (!status) status = backlog_run();
  engine_unlock();
  return status;
}

TtStatus tt_synchronize(void) {
  if (!tt_is_open()) return NULL;
  TRY(engine_enter());
  TtStatus status = cut_all(TT_CUT_SYNC);
  if (!status) status = wait_for_all();
  engine_unlock();
  return status;
}

static bool has_pending_checks(void) {
  for (int i = 0; i < engine.pending.records.count; i++)
    if (engine.pending.records.items[i].fragment->checks.count) return true;
  return false;
}

TtStatus tt_report_failures(bool may_launch) {
  if (!tt_is_open() || tt_is_forked()) return NULL;
  engine_lock();
  TtStatus status = may_launch ? cut_if_too_large(TT_CUT_SYNC) : NULL;
  if (!status) status = may_launch && has_pending_checks() ? cut_all(TT_CUT_SYNC) : backlog_run();
  if (!status) status = wait_for_all();
  engine_unlock();
  return status;
}

TtStatus tt_poll(bool *out_idle) {
  *out_idle = true;
  if (!tt_is_open()) return NULL;
  TRY(engine_enter());
  TtStatus status = cut_all(TT_CUT_SYNC);
  *out_idle = in_flight_is_empty();
  engine_unlock();
  return status;
}
