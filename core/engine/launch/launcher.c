#include "engine/launch/launcher.h"

#include <string.h>

#include "base/log.h"
#include "base/timeline.h"
#include "engine/policy/buffers.h"
#include "engine/policy/forms.h"
#include "engine/policy/obstacles.h"
#include "engine/policy/op_by_op.h"
#include "engine/policy/setup.h"
#include "engine/ranks/peers.h"

static Device *device_of(const Launcher *launcher) { return launcher->pending->heap->device; }

/* ---- From a plan to its executable ---- */

static TtStatus request(Launcher *launcher, const TtProgram *program, Executable **out_executable) {
  const Batch *batch = &launcher->batch;
  if (launcher->pending->heap->drops_data) return NULL;
  Module module = {0};
  TRY(program_print(program, device_of(launcher), batch->peers, &module));
  Device *device = peers_are_simulated(batch->peers, program->graph) ? batch->peers->world->replicas
                                                                     : device_of(launcher);
  bool is_new = false;
  TtStatus status = executable_request(device, &module, out_executable, &is_new);
  module_deinitialize(&module);
  TRY(status);
  launcher->stats->memory_hits += !is_new;
  if (!is_new) return NULL;
  return compiles_add(&launcher->queue.compiles, *out_executable, batch,
                      explain_program(&launcher->recent, batch, cuts_each_op(launcher->situation)));
}

static TtStatus await_plan(Launcher *launcher, Plan *plan) {
  if (plan->is_ready || launcher->pending->heap->drops_data) return NULL;
  if (!plan->executable) TRY(request(launcher, plan->program, &plan->executable));
  TtStatus status = compiles_settle(&launcher->queue.compiles, plan->executable);
  /* The peers have agreed on this launch, and would not agree on it twice. */
  while (launcher->batch.peers && is_interruption(status)) {
    tt_status_free(status);
    status = compiles_settle(&launcher->queue.compiles, plan->executable);
  }
  plan->is_ready = !status;
  return status;
}

/* A compile that failed, and that was reported, may succeed another time. */
static TtStatus retry_if_failed(Launcher *launcher, Plan *plan) {
  if (plan->is_ready || !plan->executable ||
      !compiles_is_settled(&launcher->queue.compiles, plan->executable) ||
      !executable_has_failed(plan->executable))
    return NULL;
  executable_release(plan->executable);
  plan->executable = NULL;
  return request(launcher, plan->program, &plan->executable);
}

/* A plan takes its names from the first batch that it serves in each profile, so that scopes which
 * change from step to step compile nothing. Peers keep the executable that they agreed on. */
static TtStatus name_for_profile(Launcher *launcher, Plan *plan) {
  profile_start_tracer(&launcher->profile, device_of(launcher));
  if (plan->program->profile_number == launcher->profile.number) return NULL;
  Plan named = {0};
  TRY(program_create(&launcher->batch, plan->liveness, &named.program));
  TtStatus status = profile_name_program(&launcher->profile, named.program, &launcher->batch);
  if (!status && device_has_tracer(device_of(launcher)) && !launcher->batch.peers)
    status = await_plan(launcher, &named);
  tt_program_release(status ? named.program : plan->program);
  if (named.executable) executable_release(status ? named.executable : plan->executable);
  if (!status) plan->program = named.program;
  if (!status && named.executable) plan->executable = named.executable;
  return status;
}

/* ---- From a batch to its plan ---- */

static bool recall_plan(Launcher *launcher, PlanKey key) {
  Plan *plan = launcher->plan = plans_find(&launcher->plans, key, &launcher->batch);
  if (!plan) return false;
  launcher->stats->memory_hits++;
  if (plan->op_set) history_note_reuse(&launcher->situation->history, plan->op_set);
  plan->op_set = 0;
  return true;
}

static TtStatus complete_plan(Launcher *launcher, Plan *plan) {
  TRY(checks_remember(&launcher->queue.checks, &launcher->batch));
  TRY(profile_name_program(&launcher->profile, plan->program, &launcher->batch));
  if (!launcher->batch.peers) return request(launcher, plan->program, &plan->executable);
  Module module = {0};
  TRY(program_print(plan->program, device_of(launcher), NULL, &module));
  plan->fingerprint = hash_bytes(module.text, strlen(module.text)) | 2; /* 0 and 1 are taken */
  module_deinitialize(&module);
  return NULL;
}

static TtStatus create_plan(Launcher *launcher, PlanKey key, const Form *form) {
  Plan *plan = NULL;
  TtStatus status = plan_create(&launcher->batch, &plan);
  if (!status) {
    plan->op_set = form->op_set;
    status = complete_plan(launcher, plan);
  }
  if (!status && !plans_add(&launcher->plans, key, plan, device_of(launcher)))
    status = status_no_memory();
  if (status) plan_release(plan, device_of(launcher));
  launcher->plan = status ? NULL : plan;
  return status;
}

static TtStatus obtain_padded_plan(Launcher *launcher, const Form *form) {
  const uint32_t words[] = {0, form->sizing->id}; /* no fragment has the id zero */
  PlanKey key = {words, COUNT_OF(words)};
  TRY(batch_pad(&launcher->batch, form->sizing->bounds));
  TRY(recall_plan(launcher, key) ? checks_remember(&launcher->queue.checks, &launcher->batch)
                                 : create_plan(launcher, key, form));
  /* At once, since an exact program stands in for one that fails. */
  return launcher->batch.peers ? NULL : await_plan(launcher, launcher->plan);
}

static TtStatus give_up_padding(Launcher *launcher, Form *form) {
  form->sizing->has_failed = launcher->batch.padding_has_failed = true;
  return batch_pad(&launcher->batch, NULL);
}

/* Leaves no plan if the batch has nothing to compute, or is to be launched in parts. */
static TtStatus choose_plan(Launcher *launcher, Form *form) {
  Batch *batch = &launcher->batch;
  PlanKey key = {batch->key.items, batch->key.count};
  form->kind = FORM_EXACT;
  launcher->plan = NULL;
  launcher->reasons.form = "an exact program was at hand";
  if (!batch->has_live_output && !batch->has_checks) return NULL;
  if (recall_plan(launcher, key)) return retry_if_failed(launcher, launcher->plan);
  TRY(batch_take_outline(batch));
  VECTOR_FREE(&form->pieces);
  TRY(forms_decide(launcher->situation, batch, form));
  TRY(history_note_form(launcher->situation, batch, form));
  launcher->reasons.form = form->reason;
  if (form->kind == FORM_EXACT) {
    /* Its key is made of the fragments' ids, so it is of use only while they stay in their cache.
     */
    for (int i = 0; i < batch->end.record; i++) batch_fragment(batch, i)->keys_a_plan = true;
    return create_plan(launcher, key, form);
  }
  TtStatus status = form->kind == FORM_PADDED ? obtain_padded_plan(launcher, form) : NULL;
  if (!status || is_interruption(status)) return status;
  log_event(TT_LOG_COMPILES, "no one program serves these sizes: %s", tt_status_message(status));
  tt_status_free(status);
  status = history_note_obstacles(&launcher->situation->history, batch);
  TRY(status_first(status, give_up_padding(launcher, form)));
  return choose_plan(launcher, form);
}

/* ---- From a plan to the queue ---- */

static bool may_queue(const Launcher *launcher) {
  const Queue *queue = &launcher->queue;
  const Plan *plan = launcher->plan;
  if (!queue->first && (plan->is_ready || compiles_is_settled(&queue->compiles, plan->executable)))
    return false;
  QueueState state = {queue->launch_count, queue->promised_bytes,
                      device_info(device_of(launcher))->memory_bytes};
  return plan->executable && !queueing_objection(&launcher->batch, state);
}

/* The plan's compile is under way by now, so it runs beside those of the queue. */
static TtStatus wait_for_turn(Launcher *launcher) {
  const Batch *batch = &launcher->batch;
  if (launcher->queue.first) {
    TRY(queue_run(&launcher->queue));
    for (int i = 0; i < batch->inputs.count; i++)
      if (batch->inputs.items[i]->loss) return cell_loss(batch->inputs.items[i]);
  }
  return await_plan(launcher, launcher->plan);
}

static TtStatus submit(Launcher *launcher, LaunchKind kind) {
  const Batch *batch = &launcher->batch;
  Plan *plan = launcher->plan;
  dump_program(plan->program, batch, &launcher->reasons); /* first: the compiler may refuse it */
  bool is_queued = kind != LAUNCH_NOW && may_queue(launcher);
  if (!is_queued) TRY(wait_for_turn(launcher));
  if (is_queued && (log_wants(TT_LOG_COMPILES) || timeline_is_on())) {
    TtStatus status = compiles_watch(&launcher->queue.compiles, plan->executable);
    if (is_interruption(status)) return status;
    tt_status_free(status); /* the queue meets it again */
  }
  if (timeline_is_on()) TRY(name_for_profile(launcher, plan));
  history_note_repadding(&launcher->situation->history, batch);
  Captured captured =
      launcher->open_captures ? capture_measure(plan->program, batch) : (Captured){0};
  TRY((is_queued ? queue_launch_later : queue_launch_now)(&launcher->queue, batch, plan));
  launcher->stats->launches++;
  capture_add(launcher->open_captures, captured);
  return NULL;
}

static TtStatus launch_plan(Launcher *launcher, LaunchKind kind) {
  if (launcher->plan) TRY(submit(launcher, kind));
  recording_remove_first(launcher->pending, launcher->batch.end.record);
  return NULL;
}

/* Each launch moves up the records behind it, so only a few are in sight at a time. */
static TtStatus launch_op_by_op(Launcher *launcher, int count) {
  enum { IN_SIGHT = 128 };
  TtStatus status = NULL;
  while (count && !status) {
    int few = count < IN_SIGHT ? count : IN_SIGHT;
    Tail tail = recording_hide_tail(launcher->pending, few);
    for (count -= few; few && !status; few--) status = launch(launcher, 1, LAUNCH_NOW);
    recording_restore_tail(launcher->pending, tail);
  }
  return status;
}

static TtStatus launch_batch(Launcher *launcher, Form *form, LaunchKind kind) {
  const Batch *batch = &launcher->batch;
  TRY(choose_plan(launcher, form));
  if (form->kind == FORM_OP_BY_OP || form->kind == FORM_PIECES) {
    launcher->reasons.split = form->reason;
    log_event(TT_LOG_CUTS, "%d ops are launched in parts: %s", batch->end.record, form->reason);
    if (form->kind == FORM_OP_BY_OP) return launch_op_by_op(launcher, batch->end.record);
    for (int i = 0; i < form->pieces.count; i++)
      TRY(launch(launcher, form->pieces.items[i], LAUNCH_NOW));
    return NULL;
  }
  TtStatus status = launch_plan(launcher, kind);
  if (form->kind != FORM_PADDED || !is_lack_of_room(status)) return status;
  /* The exact sizes may fit, as a batch-size finder expects of a smaller batch. */
  for (int i = 0; i < batch->inputs.count; i++)
    if (batch->inputs.items[i]->loss) return status;
  tt_status_free(status);
  TRY(give_up_padding(launcher, form));
  return launch_batch(launcher, form, kind);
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
  TRY(batch_gather(&launcher->batch, launcher->pending, count));
  launcher->batch.is_setup = kind == LAUNCH_SETUP;
  Form form = {0};
  TtStatus status = launch_batch(launcher, &form, kind);
  VECTOR_FREE(&form.pieces);
  return status;
}

/* ---- With peers ---- */

static TtStatus choose_with_peers(Launcher *launcher, bool *out_is_whole) {
  Form form = {0};
  TtStatus status = choose_plan(launcher, &form);
  *out_is_whole = !status && form.kind != FORM_PIECES;
  VECTOR_FREE(&form.pieces);
  return status;
}

uint64_t launch_propose(Launcher *launcher, int count, const Peers *peers) {
  bool is_whole = false;
  TtStatus status = batch_gather(&launcher->batch, launcher->pending, count);
  launcher->batch.peers = peers;
  tt_status_free(status ? status : choose_with_peers(launcher, &is_whole));
  if (!is_whole) return 0;
  return launcher->plan ? launcher->plan->fingerprint : 1;
}

TtStatus launch_proposed(Launcher *launcher) { return launch_plan(launcher, LAUNCH_NOW); }

/* Whatever this rank still holds, the output is returned and the input is kept. */
static TtStatus gather_alone(Launcher *launcher, const Peers *peers) {
  Batch *batch = &launcher->batch;
  TRY(batch_gather(batch, launcher->pending, 1));
  batch->peers = peers;
  batch->has_live_output = true;
  for (int i = 0; i < batch->liveness.count; i++) batch->liveness.items[i] = i == 0;
  return NULL;
}

TtStatus launch_alone(Launcher *launcher, const Peers *peers) {
  bool is_whole = false;
  TRY(gather_alone(launcher, peers));
  TRY(choose_with_peers(launcher, &is_whole));
  return launch_proposed(launcher);
}

void launch_show_alone(Launcher *launcher, const Peers *peers) {
  if (!launcher->open_captures) return;
  const Batch *batch = &launcher->batch;
  TtProgram *program = NULL;
  TtStatus status = gather_alone(launcher, peers);
  if (!status) status = program_create(batch, batch->liveness.items, &program);
  if (!status) status = profile_name_program(&launcher->profile, program, batch);
  if (!status) capture_add(launcher->open_captures, capture_measure(program, batch));
  tt_status_free(status);
  tt_program_release(program);
}
