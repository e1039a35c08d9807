#include "engine/launch/launcher.h"

#include "base/log.h"
#include "base/optimizations.h"
#include "base/timeline.h"
#include "engine/launch/room.h"
#include "engine/policy/buffers.h"
#include "engine/policy/setup.h"
#include "engine/ranks/peers.h"
#include "engine/record/members.h"

static Device *device_of(const Launcher *launcher) { return launcher->pending->heap->device; }

/* ---- From a plan to the queue ---- */

static bool may_queue(const Launcher *launcher) {
  const Queue *queue = &launcher->queue;
  const Plan *plan = launcher->planner.plan;
  if (!queue->first && (plan->is_ready || compiles_is_settled(&queue->compiles, plan->executable)))
    return false;
  QueueState state = {queue->launch_count, queue->promised_bytes,
                      device_info(device_of(launcher))->memory_bytes};
  return plan->executable && !queueing_objection(&launcher->planner.batch, state);
}

/* The plan's compile is under way by now, so it runs beside those of the queue. */
static TtStatus wait_for_turn(Launcher *launcher) {
  const Batch *batch = &launcher->planner.batch;
  if (launcher->queue.first) {
    TRY(queue_run(&launcher->queue));
    for (int i = 0; i < batch->inputs.count; i++)
      if (batch->inputs.items[i]->loss) return cell_loss(batch->inputs.items[i]);
  }
  return planner_await(&launcher->planner);
}

static TtStatus submit(Launcher *launcher, LaunchKind kind) {
  const Batch *batch = &launcher->planner.batch;
  Plan *plan = launcher->planner.plan;
  TRY(planner_count_launch(&launcher->planner));
  /* Before the compile, which may fail, and again in case the program has been replaced. */
  dump_program(plan->program, batch, &launcher->planner.reasons);
  if (!batch->peers) TRY(room_fit_plan(&launcher->planner, &launcher->queue.in_flight));
  dump_program(plan->program, batch, &launcher->planner.reasons);
  bool is_queued = kind != LAUNCH_NOW && may_queue(launcher);
  if (!is_queued) TRY(wait_for_turn(launcher));
  if (is_queued && (log_wants(TT_LOG_COMPILES) || timeline_is_on())) {
    TtStatus status = compiles_watch(&launcher->queue.compiles, plan->executable);
    if (is_interruption(status)) return status;
    tt_status_free(status); /* the queue meets it again */
  }
  if (timeline_is_on()) TRY(planner_name_for_profile(&launcher->planner));
  history_note_repadding(&launcher->planner.situation->history, batch);
  Captured captured =
      launcher->open_captures ? capture_measure(plan->program, batch) : (Captured){0};
  TRY((is_queued ? queue_launch_later : queue_launch_now)(&launcher->queue, batch, plan));
  launcher->stats->launches++;
  room_note_launch(&launcher->planner, launcher->stats);
  launcher->stats->provisional_launches +=
      plan->program->is_quick || (batch->role >= ROLE_PART && is_enabled(TT_OPTIMIZE_PROMOTIONS));
  capture_add(launcher->open_captures, captured);
  return NULL;
}

static TtStatus launch_plan(Launcher *launcher, LaunchKind kind) {
  if (launcher->planner.plan) TRY(submit(launcher, kind));
  recording_remove_first(launcher->pending, launcher->planner.batch.end.record);
  return NULL;
}

static TtStatus launch_as(Launcher *launcher, Piece piece, LaunchKind kind);

static TtStatus gather(Launcher *launcher, const Recording *recording, Piece piece) {
  Batch *batch = &launcher->planner.batch;
  TRY(batch_gather(batch, recording, piece.count));
  batch->role = piece.role;
  batch->repeats = piece.repeats;
  return NULL;
}

/* So that the blocks compile beside each other. A failure comes again when its block is launched.
 */
static void look_ahead(Launcher *launcher, const Form *form) {
  Recording window;
  Cursor at = {0};
  for (const Piece *block = form->pieces.items; block < form->pieces.items + form->pieces.count;
       block++) {
    at = recording_open_window(launcher->pending, at, block->count, &window);
    if (block->role == ROLE_BLOCK) {
      TtStatus status = gather(launcher, &window, *block);
      tt_status_free(status ? status : planner_look_ahead(&launcher->planner));
    }
    recording_pretend_launched(&window);
  }
  recording_stop_pretending(launcher->pending, at);
}

static TtStatus launch_blocks(Launcher *launcher, const Form *form) {
  Recording *pending = launcher->pending, window = {0};
  TRY(members_replace_records(pending, launcher->planner.batch.end.record));
  if (launcher->planner.has_new_blocks && is_enabled(TT_OPTIMIZE_PARALLEL_COMPILES))
    look_ahead(launcher, form);
  Cursor at = {0};
  TtStatus status = NULL;
  launcher->pending = &window;
  for (int i = 0; i < form->pieces.count && !status; i++) {
    at = recording_open_window(pending, at, form->pieces.items[i].count, &window);
    /* Where each call is cut, an interrupted one is taken back, which half of one cannot be. */
    do {
      tt_status_free(status);
      Piece rest = form->pieces.items[i];
      rest.count = window.records.count;
      status = launch_as(launcher, rest, LAUNCH_NOW);
    } while (is_interruption(status) && cuts_each_op(launcher->planner.situation));
  }
  launcher->pending = pending;
  launcher->planner.batch.recording = pending;
  recording_close_window(pending, &window, at);
  return status;
}

static TtStatus launch_batch(Launcher *launcher, Form *form, LaunchKind kind) {
  const Batch *batch = &launcher->planner.batch;
  TRY(planner_choose(&launcher->planner, form));
  if (form->kind == FORM_BLOCKS || form->kind == FORM_PIECES) {
    launcher->planner.reasons.split = form->reason;
    log_event(TT_LOG_CUTS, "%d ops are launched in %d parts: %s", batch->end.record,
              form->pieces.count, form->reason);
    if (form->kind == FORM_BLOCKS) return launch_blocks(launcher, form);
    Piece piece = {0, batch->role, batch->repeats};
    for (int i = 0; i < form->pieces.count; i++) {
      piece.count = form->pieces.items[i].count;
      TRY(launch_as(launcher, piece, LAUNCH_NOW));
    }
    return NULL;
  }
  TtStatus status = launch_plan(launcher, kind);
  if (form->kind != FORM_PADDED || !is_lack_of_room(status)) return status;
  /* The exact sizes may fit, as a batch-size finder expects of a smaller batch. */
  for (int i = 0; i < batch->inputs.count; i++)
    if (batch->inputs.items[i]->loss) return status;
  tt_status_free(status);
  TRY(planner_give_up_padding(&launcher->planner, form));
  return launch_batch(launcher, form, kind);
}

static TtStatus launch_as(Launcher *launcher, Piece piece, LaunchKind kind) {
  TRY(gather(launcher, launcher->pending, piece));
  Form form = {0};
  TtStatus status = launch_batch(launcher, &form, kind);
  VECTOR_FREE(&form.pieces);
  return status;
}

static TtStatus upload_zeros(Launcher *launcher) {
  Cell *cell = launcher->pending->outputs.items[0];
  if (cell->references > 1) {
    void *zeros = memory_zeroed((size_t)cell->bytes);
    Buffer *buffer = NULL;
    TtStatus status = zeros ? buffer_create(device_of(launcher), cell->type.dtype, cell->type.rank,
                                            cell->sizes, zeros, &buffer)
                            : status_no_memory();
    memory_free(zeros);
    TRY(status);
    cell_fill(cell, buffer, NULL);
  }
  recording_remove_first(launcher->pending, 1);
  return NULL;
}

TtStatus launch(Launcher *launcher, int count, LaunchKind kind) {
  if (kind == LAUNCH_SETUP && setup_uploads_zeros(launcher->pending)) return upload_zeros(launcher);
  return launch_as(launcher, (Piece){count, kind == LAUNCH_SETUP ? ROLE_SETUP : ROLE_WHOLE}, kind);
}

/* ---- With peers ---- */

static TtStatus choose_with_peers(Launcher *launcher, FormKind *out_kind) {
  Form form = {0};
  TtStatus status = planner_choose(&launcher->planner, &form);
  if (!status) *out_kind = form.kind;
  VECTOR_FREE(&form.pieces);
  return status;
}

Proposal launch_propose(Launcher *launcher, int count, const Peers *peers) {
  FormKind kind = FORM_UNDECIDED;
  TtStatus status = batch_gather(&launcher->planner.batch, launcher->pending, count);
  launcher->planner.batch.peers = peers;
  tt_status_free(status ? status : choose_with_peers(launcher, &kind));
  if (kind == FORM_BLOCKS) return (Proposal){0, launcher->planner.likeness};
  if (kind != FORM_EXACT && kind != FORM_PADDED) return (Proposal){0};
  const Plan *plan = launcher->planner.plan;
  if (!plan) return (Proposal){1};
  /* A failure comes again at the launch. */
  tt_status_free(room_fit_plan(&launcher->planner, &launcher->queue.in_flight));
  return (Proposal){plan->fingerprint, .level = plan->program->level};
}

void launch_prepare_proposed(Launcher *launcher) { planner_start_whole(&launcher->planner); }

TtStatus launch_part(Launcher *launcher, int count) {
  return launch_as(launcher, (Piece){count, ROLE_PART}, LAUNCH_NOW);
}

TtStatus launch_proposed(Launcher *launcher, int level) {
  if (launcher->planner.plan) TRY(planner_set_level(&launcher->planner, level));
  return launch_plan(launcher, LAUNCH_NOW);
}

/* Whatever this rank still holds, the output is returned and the input is kept. */
static TtStatus gather_alone(Launcher *launcher, const Peers *peers) {
  Batch *batch = &launcher->planner.batch;
  TRY(batch_gather(batch, launcher->pending, 1));
  batch->peers = peers;
  batch->has_live_output = true;
  for (int i = 0; i < batch->liveness.count; i++) batch->liveness.items[i] = i == 0;
  return NULL;
}

TtStatus launch_alone(Launcher *launcher, const Peers *peers) {
  FormKind kind = FORM_UNDECIDED;
  TRY(gather_alone(launcher, peers));
  TRY(choose_with_peers(launcher, &kind));
  return launch_proposed(launcher, 0);
}

void launch_show_alone(Launcher *launcher, const Peers *peers) {
  if (!launcher->open_captures) return;
  const Batch *batch = &launcher->planner.batch;
  TtProgram *program = NULL;
  TtStatus status = gather_alone(launcher, peers);
  if (!status) status = program_create(batch, batch->liveness.items, &program);
  if (!status) status = profile_name_program(&launcher->planner.profile, program, batch);
  if (!status) capture_add(launcher->open_captures, capture_measure(program, batch));
  tt_status_free(status);
  tt_program_release(program);
}
