#include "engine/launch/planner.h"

#include <math.h>
#include <string.h>

#include "base/log.h"
#include "engine/policy/blocks.h"
#include "engine/policy/forms.h"
#include "engine/policy/obstacles.h"
#include "engine/policy/stock.h"
#include "engine/policy/variation.h"
#include "engine/program/fitting.h"
#include "engine/ranks/peers.h"
#include "engine/record/members.h"
#include "ir/rewrite/kernels.h"

static const Heap *heap_of(const Planner *planner) { return planner->batch.recording->heap; }
static Device *device_of(const Planner *planner) { return heap_of(planner)->device; }

/* ---- From a plan to its executable ---- */

static TtStatus start_compile(Planner *planner, Plan *plan) {
  const Peers *peers = planner->batch.peers;
  if (heap_of(planner)->drops_data) return NULL;
  Module module = {0};
  TRY(program_print(plan->program, device_of(planner), peers, &module));
  Device *device = peers_are_simulated(peers, plan->program->graph) ? peers->world->replicas
                                                                    : device_of(planner);
  TtStatus status = executable_request(device, &module, &plan->executable, &plan->is_uncounted);
  module_deinitialize(&module);
  planner->compiles->stats->memory_hits += !status && !plan->is_uncounted;
  return status;
}

/* One that runs beside the steps is counted only when its program takes over. Until then nothing
 * waits for it, not even a look at the counts. */
static TtStatus count_compile(Planner *planner, Plan *plan) {
  if (!plan->is_uncounted) return NULL;
  const Batch *batch = &planner->batch;
  plan->is_uncounted = false;
  return compiles_add(
      planner->compiles, plan->executable, batch,
      plan->is_promotion
          ? status_create(TT_OK, "it has recurred, and has earned a faster program")
          : explain_program(&planner->recent, batch, cuts_each_op(planner->situation)));
}

static TtStatus request(Planner *planner, Plan *plan) {
  if (!plan->executable) TRY(start_compile(planner, plan));
  return count_compile(planner, plan);
}

static TtStatus await_plan(Planner *planner, Plan *plan) {
  if (plan->is_ready || heap_of(planner)->drops_data) return NULL;
  TRY(request(planner, plan));
  TtStatus status = compiles_settle(planner->compiles, plan->executable);
  /* The peers have agreed on this launch, and would not agree on it twice. */
  while (planner->batch.peers && is_interruption(status)) {
    tt_status_free(status);
    status = compiles_settle(planner->compiles, plan->executable);
  }
  plan->is_ready = !status;
  return status;
}

TtStatus planner_await(Planner *planner) { return await_plan(planner, planner->plan); }

/* A compile that failed, and that was reported, may succeed another time. */
static TtStatus retry_if_failed(Planner *planner, Plan *plan) {
  if (plan->is_ready || !plan->executable ||
      !compiles_is_settled(planner->compiles, plan->executable) ||
      !executable_has_failed(plan->executable))
    return NULL;
  executable_release(plan->executable);
  plan->executable = NULL;
  return request(planner, plan);
}

/* ---- Making and replacing a plan's program ---- */

static void set_effort(Plan *plan, Effort effort) {
  plan->effort = effort;
  plan->program->is_quick = effort.quick_launches > 0;
  plan->program->effort_reason = effort.reason;
}

/* The caller releases the plan even after a failure. */
static TtStatus draft_plan(Planner *planner, const bool *liveness, Plan **out_plan) {
  TRY(plan_create(&planner->batch, liveness, out_plan));
  return profile_name_program(&planner->profile, (*out_plan)->program, &planner->batch);
}

bool planner_may_save(const Planner *planner, const Plan *plan) {
  return program_can_save(plan->program) && !heap_of(planner)->drops_data;
}

int64_t planner_room(const Planner *planner) {
  return device_memory_limit(device_of(planner)) - heap_of(planner)->memory.buffer_bytes.current;
}

static TtStatus set_level(Planner *planner, Plan *plan, int level) {
  if (level == plan->program->level) return NULL;
  TtProgram *program = NULL;
  TRY(program_at_level(plan->program, level, &program));
  tt_program_release(plan->program);
  executable_release(plan->executable);
  plan_release(plan->successor, device_of(planner));
  plan->program = program;
  plan->executable = NULL;
  plan->successor = NULL;
  plan->is_ready = plan->is_uncounted = false;
  set_effort(plan, (Effort){"it only just fits in memory"});
  return NULL;
}

TtStatus planner_set_level(Planner *planner, int level) {
  return set_level(planner, planner->plan, level);
}

/* Before the first compile, which would be spent on a program that cannot run. */
static TtStatus save_by_estimate(Planner *planner, Plan *plan) {
  if (!planner_may_save(planner, plan)) return NULL;
  int64_t room = planner_room(planner);
  if (program_most_bytes(plan->program) <= room) return NULL;
  Level level;
  TRY(program_choose_level(plan->program, planner->situation->costs, room, &level));
  return level_may_fit(level, room) ? set_level(planner, plan, level.number) : NULL;
}

/* Gives NULL after a failure, since the program that is running will still do. */
static Plan *start_promotion(Planner *planner, const bool *liveness) {
  Plan *plan = NULL;
  TtStatus status = draft_plan(planner, liveness, &plan);
  if (!status) {
    set_effort(plan, (Effort){"it has recurred"});
    plan->is_promotion = true;
    status = start_compile(planner, plan);
  }
  if (status) plan_release(plan, device_of(planner));
  tt_status_free(status);
  return status ? NULL : plan;
}

/* For two plans of one batch and liveness. */
static void exchange_programs(Plan *plan, Plan *other) {
  TtProgram *program = plan->program;
  Executable *executable = plan->executable;
  plan->program = other->program;
  other->program = program;
  if (!other->executable) return;
  plan->executable = other->executable;
  plan->is_ready = other->is_ready;
  other->executable = executable;
}

TtStatus planner_count_launch(Planner *planner) {
  Plan *plan = planner->plan;
  if (!plan->effort.quick_launches) return NULL;
  if (plan->launch_count == plan->effort.launches_to_wait)
    plan->successor = start_promotion(planner, plan->liveness);
  if (plan->launch_count < plan->effort.quick_launches) {
    plan->launch_count++;
    return NULL;
  }
  TtStatus status = plan->successor ? await_plan(planner, plan->successor) : NULL;
  if (is_interruption(status)) return status;
  if (plan->successor && !status) exchange_programs(plan, plan->successor);
  tt_status_free(status);
  plan_release(plan->successor, device_of(planner));
  plan->successor = NULL;
  plan->effort.quick_launches = 0;
  return NULL;
}

/* A plan takes its names from the first batch that it serves in each profile, so that scopes which
 * change from step to step compile nothing. Peers keep the executable that they agreed on. */
TtStatus planner_name_for_profile(Planner *planner) {
  Plan *plan = planner->plan, *named = NULL;
  profile_start_tracer(&planner->profile, device_of(planner));
  if (plan->program->profile_number == planner->profile.number) return NULL;
  TtStatus status = draft_plan(planner, plan->liveness, &named);
  if (!status) status = set_level(planner, named, plan->program->level);
  if (!status) set_effort(named, (Effort){plan->program->effort_reason, plan->program->is_quick});
  if (!status && device_has_tracer(device_of(planner)) && !planner->batch.peers)
    status = await_plan(planner, named);
  if (!status) exchange_programs(plan, named);
  plan_release(named, device_of(planner));
  return status;
}

/* ---- From a batch to its plan ---- */

static PlanKey exact_key(const Batch *batch) {
  return (PlanKey){batch->key.items, batch->key.count};
}

static bool recall_plan(Planner *planner, PlanKey key) {
  planner->plan = plans_find(&planner->plans, key, &planner->batch);
  planner->compiles->stats->memory_hits += planner->plan != NULL;
  return planner->plan != NULL;
}

/* Of the program at level zero. The peers agree on a level apart from that. */
static TtStatus take_fingerprint(const Planner *planner, Plan *plan) {
  Module module = {0};
  TRY(program_print(plan->program, device_of(planner), NULL, &module));
  plan->fingerprint = hash_bytes(module.text, strlen(module.text)) | 2; /* 0 and 1 are taken */
  module_deinitialize(&module);
  return NULL;
}

static TtStatus complete_plan(Planner *planner, const Form *form, Plan **plan) {
  const Batch *batch = &planner->batch;
  if (!*plan) {
    TRY(draft_plan(planner, batch->liveness.items, plan));
    Graph *graph = (*plan)->program->graph, *plain = NULL;
    TRY(graph_choose_kernels(graph, NULL, &plain));
    set_effort(*plan, effort_decide(planner->situation, batch, form, plain ? plain : graph));
    graph_release(plain);
  }
  TRY(checks_remember(planner->checks, batch));
  if (batch->peers) TRY(take_fingerprint(planner, *plan));
  TRY(save_by_estimate(planner, *plan));
  return batch->peers ? NULL : request(planner, *plan);
}

/* Takes over `plan`, which is NULL unless it has been compiling beside the blocks. */
static TtStatus add_plan(Planner *planner, PlanKey key, const Form *form, Plan *plan) {
  /* An exact key is made of the fragments' ids, so it serves only while they stay in their cache.
   */
  for (int i = 0; form->kind == FORM_EXACT && i < planner->batch.end.record; i++)
    batch_fragment(&planner->batch, i)->keys_a_plan = true;
  TtStatus status = complete_plan(planner, form, &plan);
  if (!status && !plans_add(&planner->plans, key, plan, device_of(planner)))
    status = status_no_memory();
  if (status) plan_release(plan, device_of(planner));
  planner->plan = status ? NULL : plan;
  return status;
}

static TtStatus obtain_padded_plan(Planner *planner, const Form *form, Plan *upcoming) {
  const uint32_t words[] = {0, form->sizing->id}; /* no fragment has the id zero */
  PlanKey key = {words, COUNT_OF(words)};
  TtStatus status = batch_pad(&planner->batch, form->sizing->bounds);
  if (status) plan_release(upcoming, device_of(planner));
  TRY(status);
  TRY(!upcoming && recall_plan(planner, key) ? checks_remember(planner->checks, &planner->batch)
                                             : add_plan(planner, key, form, upcoming));
  /* At once, since an exact program stands in for one that fails. */
  return planner->batch.peers ? NULL : planner_await(planner);
}

TtStatus planner_give_up_padding(Planner *planner, Form *form) {
  form->sizing->has_failed = planner->batch.padding_has_failed = true;
  return batch_pad(&planner->batch, NULL);
}

void planner_start_whole(Planner *planner) {
  if (!planner->due_whole) return;
  Plan *plan = start_promotion(planner, planner->batch.liveness.items);
  plans_add_upcoming(&planner->plans, planner->due_whole, plan, device_of(planner));
}

static uint64_t likeness_of(const Batch *batch, const Form *form) {
  uint64_t hash = hash_combine(batch->outline.wiring,
                               hash_bytes(batch->liveness.items, (size_t)batch->liveness.count));
  for (int i = 0; form->kind == FORM_EXACT && i < batch->outline.numbers.count; i++)
    if (batch->outline.numbers.items[i].kind == NUMBER_SIZE)
      hash = hash_combine(hash, (uint64_t)batch->outline.numbers.items[i].value);
  return hash | 1;
}

/* One program needs less memory, and if it does not fit it can be undone as a whole. */
static bool has_room_for_blocks(const Planner *planner, const Tier *tier) {
  if (planner->peer_lacks_room) return false;
  const Heap *heap = heap_of(planner);
  double bytes = fmax((double)planner->eager_bytes, 1) +
                 blocks_extra_bytes(&planner->batch, tier, planner->update_count);
  /* Twice, for the launches that are in flight together, and for copies in another layout. */
  return heap->drops_data || device_has_room(heap->device, heap->memory.buffer_bytes.current,
                                             (int64_t)fmin(2 * bytes, 0x1p62));
}

static TtStatus choose_members(Planner *planner, Form *form) {
  Fragment *fragment = batch_fragment(&planner->batch, 0);
  TRY(members_find(fragment, &planner->fragments->last_id));
  for (int i = 0; i < fragment->members.count; i++)
    if (!VECTOR_PUSH(&form->pieces, (Piece){1})) return status_no_memory();
  if (form->pieces.count) form_choose(form, FORM_BLOCKS, "stock kernels are for one tensor each");
  return NULL;
}

static TtStatus choose_tier(Planner *planner, Form *form, Tier *tier, Plan **out_upcoming) {
  const Batch *batch = &planner->batch;
  planner->has_new_blocks = false;
  if (stock_needs_members(planner->situation, batch)) return choose_members(planner, form);
  /* A rehearsal is there to show the programs that a job ends with. */
  bool is_rehearsal = batch->peers && batch->peers->world->carrier == TT_CARRIER_NONE;
  if (is_rehearsal || !blocks_concern(planner->situation, batch, form)) return NULL;
  bool is_block = batch->role >= ROLE_BLOCK;
  for (int i = 0; !is_block && i < batch->end.record; i++)
    if (fragment_weight(batch_fragment(batch, i)) >= MIN_SPLIT_WEIGHT)
      TRY(members_find(batch_fragment(batch, i), &planner->fragments->last_id));
  TRY(blocks_decide(planner->situation, batch, form, tier));
  if (tier->reason && !has_room_for_blocks(planner, tier)) return NULL;
  TRY(history_note_blocks(&planner->situation->history, batch, form, tier));
  uint64_t whole = hash_combine(tier->whole, peers_key(batch));
  if (!tier->reason) {
    form->is_earned |= tier->is_earned;
    *out_upcoming = plans_take_upcoming(&planner->plans, whole);
    return NULL;
  }
  planner->due_whole = tier->starts_compile ? whole : 0;
  if (tier->starts_compile)
    TRY(batch_pad(&planner->batch, form->kind == FORM_PADDED ? form->sizing->bounds : NULL));
  if (batch->peers)
    planner->likeness = likeness_of(batch, form);
  else
    planner_start_whole(planner);
  planner->has_new_blocks = tier->is_first_sighting;
  form_choose(form, is_block ? FORM_PIECES : FORM_BLOCKS, tier->reason);
  return NULL;
}

TtStatus planner_choose(Planner *planner, Form *form) {
  Batch *batch = &planner->batch;
  form->kind = FORM_EXACT;
  planner->plan = NULL;
  planner->reasons.form = "an exact program was at hand";
  if (!batch->has_live_output && !batch->has_checks) return NULL;
  if (recall_plan(planner, exact_key(batch))) return retry_if_failed(planner, planner->plan);
  TRY(batch_take_outline(batch, planner->situation->costs));
  VECTOR_FREE(&form->pieces);
  TRY(forms_decide(planner->situation, batch, form));
  TRY(history_note_form(planner->situation, batch, form));
  planner->reasons.form = form->reason;
  Tier tier = {0};
  Plan *upcoming = NULL;
  TtStatus status = choose_tier(planner, form, &tier, &upcoming);
  VECTOR_FREE(&tier.blocks);
  TRY(status);
  if (form->kind == FORM_EXACT) return add_plan(planner, exact_key(batch), form, upcoming);
  if (form->kind == FORM_PADDED) status = obtain_padded_plan(planner, form, upcoming);
  if (!status || is_interruption(status)) return status;
  log_event(TT_LOG_COMPILES, "no one program serves these sizes: %s", tt_status_message(status));
  tt_status_free(status);
  status = history_note_obstacles(&planner->situation->history, batch);
  TRY(status_first(status, planner_give_up_padding(planner, form)));
  return planner_choose(planner, form);
}

TtStatus planner_look_ahead(Planner *planner) {
  Batch *batch = &planner->batch;
  if ((!batch->has_live_output && !batch->has_checks) ||
      plans_find(&planner->plans, exact_key(batch), batch))
    return NULL;
  TRY(batch_take_outline(batch, planner->situation->costs));
  if (independent_variations(&planner->situation->history, batch)) return NULL;
  Form form = {0};
  TtStatus status = forms_decide(planner->situation, batch, &form);
  VECTOR_FREE(&form.pieces);
  /* Padding depends on how the inputs are padded, which is not known yet. */
  if (status || form.kind != FORM_EXACT || form.sizing) {
    bounds_release(form.new_bounds);
    return status;
  }
  TRY(history_note_form(planner->situation, batch, &form));
  return add_plan(planner, exact_key(batch), &form, NULL);
}
