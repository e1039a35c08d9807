#include "trace/plans.h"

#include <string.h>

#include "base/map.h"
#include "runtime/pjrt/tracer.h"
#include "trace/compiles.h"
#include "trace/engine.h"
#include "trace/kin.h"
#include "trace/pieces.h"
#include "trace/storms.h"
#include "trace/world.h"

enum {
  MOST_PLANS = 2048,
  /* Far above all the programs of one step, which would otherwise evict each other in turn. */
  MOST_NODES = 1 << 22,
  MOST_CPU_NODES = 1 << 17, /* such executables hold memory mappings; Linux allows 65,530 */
  MOST_PER_KEY = 16,
  /* A plan may waste this much, in outputs that nobody holds and in donations that it misses,
   * rather than have a stray tensor cost a compile. Each such buffer counts as at least the second.
   */
  MOST_WASTED_BYTES = 1 << 20,
  LEAST_WASTE_PER_BUFFER = 1 << 16,
};

/* From a batch's key to a list of plans, oldest first. */
static Map plans;
static int64_t plan_count, node_count;
static uint64_t past_worlds;

static void release_upload(Upload *upload) {
  if (upload->buffer) buffer_release(engine.device, upload->buffer);
  memory_free(upload->bytes);
}

static void release_plan(Plan *plan) {
  release_upload(&plan->words);
  release_upload(&plan->doubles);
  tt_program_release(plan->program);
  executable_release(plan->executable);
  memory_free(plan);
}

static void drop_list(void *first) {
  for (Plan *plan = first, *next; plan; plan = next) {
    next = plan->next;
    plan_count--;
    node_count -= graph_node_count(plan->program->graph);
    release_plan(plan);
  }
}

void tt_clear_programs(void) {
  if (!tt_is_open() || tt_is_forked()) return;
  engine_lock();
  map_clear(&plans, drop_list);
  kin_clear();
  storms_clear();
  device_clear_executables(engine.device);
  engine_unlock();
}

void plans_forget_teams(void) { past_worlds++; }

static uint64_t team_key(const Batch *batch) {
  return batch->team ? hash_combine(batch->team->hash, past_worlds) : 0;
}

static int64_t waste_of(const Cell *cell) {
  return cell->bytes > LEAST_WASTE_PER_BUFFER ? cell->bytes : LEAST_WASTE_PER_BUFFER;
}

/* Whether the plan returns all that is live, takes only what dies, and wastes little. */
static bool serves(const Plan *plan, const Batch *batch) {
  if (plan->team != team_key(batch)) return false;
  int outputs = batch->end.output;
  const bool *dies = batch->wishes.items + outputs;
  int64_t waste = 0;
  for (int i = 0; i < outputs; i++) {
    if (plan->wishes[i] == batch->wishes.items[i]) continue;
    if (!plan->wishes[i]) return false;
    waste += waste_of(batch->recording->outputs.items[i]);
  }
  for (int i = 0; i < plan->program->parameter_count; i++) {
    int input = plan->program->parameters[i];
    if (input < 0) continue;
    if (plan->program->donations[i] != NOT_DONATED && !dies[input]) return false;
    if (dies[input] && !plan->wishes[outputs + input])
      waste += waste_of(batch->inputs.items[input]);
  }
  return waste <= MOST_WASTED_BYTES;
}

static Plan *find(Plan *list, const Batch *batch) {
  for (Plan *plan = list; plan; plan = plan->next)
    if (plan->team == team_key(batch) &&
        memcmp(plan->wishes, batch->wishes.items, (size_t)batch->wishes.count) == 0)
      return plan;
  while (list && !serves(list, batch)) list = list->next;
  return list;
}

static TtStatus request(const TtProgram *program, const Batch *batch, Executable **out_executable) {
  if (engine.is_hollow) return NULL;
  char *text = NULL;
  TRY(batch->team ? world_print(program, batch->team, &text) : program_print(program, &text));
  TtStatus status = compiles_request(batch, world_device(program), text, out_executable);
  memory_free(text);
  return status;
}

TtStatus plan_await(Plan *plan, const Batch *batch) {
  if (plan->is_ready || engine.is_hollow) return NULL;
  if (!plan->executable) TRY(request(plan->program, batch, &plan->executable));
  TtStatus status = compiles_settle(plan->executable);
  /* The team has agreed on this launch, and would not agree on it twice. */
  while (batch->team && tt_status_code(status) == TT_INTERRUPTED) {
    tt_status_free(status);
    status = compiles_settle(plan->executable);
  }
  plan->is_ready = !status;
  return status;
}

/* A compile that failed, and that was reported, may succeed another time. */
static TtStatus retry_if_failed(Plan *plan, const Batch *batch) {
  if (plan->is_ready || !plan->executable || !compiles_is_settled(plan->executable) ||
      !executable_has_failed(plan->executable))
    return NULL;
  Executable *fresh = NULL;
  TRY(request(plan->program, batch, &fresh));
  executable_release(plan->executable);
  plan->executable = fresh;
  return NULL;
}

TtStatus plan_rebuild(Plan *plan, const Batch *batch) {
  Plan fresh = {0};
  TRY(program_create(batch, plan->wishes, &fresh.program));
  /* A team keeps the executable that it agreed on. */
  TtStatus status =
      device_has_tracer(engine.device) && !batch->team ? plan_await(&fresh, batch) : NULL;
  if (status) {
    tt_program_release(fresh.program);
    executable_release(fresh.executable);
    return status;
  }
  tt_program_release(plan->program);
  plan->program = fresh.program;
  if (!fresh.executable) return NULL;
  executable_release(plan->executable);
  plan->executable = fresh.executable;
  return NULL;
}

static TtStatus build(Plan *plan, const Batch *batch) {
  TRY(program_create(batch, plan->wishes, &plan->program));
  plan->team = team_key(batch);
  return batch->team ? world_fingerprint(plan->program, &plan->fingerprint)
                     : request(plan->program, batch, &plan->executable);
}

static void append(void **place, Plan *plan) {
  int length = 1;
  Plan *last = *place;
  for (; last && last->next; last = last->next) length++;
  if (last)
    last->next = plan;
  else
    *place = plan;
  plan_count++;
  node_count += graph_node_count(plan->program->graph);
  if (length < MOST_PER_KEY) return;
  Plan *oldest = *place;
  *place = oldest->next;
  oldest->next = NULL;
  drop_list(oldest);
}

static bool recall(const Batch *batch, const uint32_t *key, int count, Plan **out_plan) {
  void **place = map_find(&plans, key, (size_t)count * sizeof *key);
  *out_plan = place ? find(*place, batch) : NULL;
  if (!*out_plan) return false;
  engine.stats.memory_hits++;
  if ((*out_plan)->repertoire) storms_note_reuse((*out_plan)->repertoire);
  (*out_plan)->repertoire = 0;
  return true;
}

static TtStatus create(const Batch *batch, const uint32_t *key, int count, Plan **out_plan) {
  Plan *plan = memory_zeroed(sizeof *plan + (size_t)batch->wishes.count);
  if (!plan) return status_no_memory();
  memcpy(plan->wishes, batch->wishes.items, (size_t)batch->wishes.count);
  plan->repertoire = batch->repertoire;
  TtStatus status = build(plan, batch);
  void **place = status ? NULL : map_insert(&plans, key, (size_t)count * sizeof *key);
  if (!place) {
    release_plan(plan);
    return status ? status : status_no_memory();
  }
  append(place, plan);
  int most_nodes = engine_is_on_cpu() ? MOST_CPU_NODES : MOST_NODES;
  while (plans.count > 1 && (plan_count > MOST_PLANS || node_count > most_nodes))
    drop_list(map_remove_oldest(&plans));
  *out_plan = plan;
  return NULL;
}

/* Its key is made of the fragments' ids, so it is of use only while they stay in their cache. */
static TtStatus create_exact(const Batch *batch, Plan **out_plan) {
  for (int i = 0; i < batch->end.record; i++)
    batch->recording->records.items[i].fragment->keys_a_plan = true;
  return create(batch, batch->key.items, batch->key.count, out_plan);
}

static TtStatus obtain_bounded(Batch *batch, Member *member, Plan **out_plan) {
  const uint32_t key[] = {0, member_id(member)}; /* no fragment has the id zero */
  TRY(batch_bound(batch, member_bounds(member)));
  batch->member = member;
  if (!recall(batch, key, COUNT_OF(key), out_plan))
    TRY(create(batch, key, COUNT_OF(key), out_plan));
  /* At once, since exact programs stand in for one that fails. */
  return batch->team ? NULL : plan_await(*out_plan, batch);
}

TtStatus plans_obtain(Batch *batch, Plan **out_plan) {
  if (recall(batch, batch->key.items, batch->key.count, out_plan))
    return retry_if_failed(*out_plan, batch);
  Member *member = NULL;
  bool is_lone_collective = batch->team && batch->end.record == 1;
  if (batch->is_one_off || is_lone_collective) return create_exact(batch, out_plan);
  TRY(storms_judge(batch));
  if (batch->goes_op_by_op) return NULL;
  TRY(kin_choose(batch, &member));
  if (member) {
    TtStatus status = obtain_bounded(batch, member, out_plan);
    if (!status || tt_status_code(status) == TT_INTERRUPTED) return status;
    log_event(TT_LOG_COMPILES, "no one program serves these sizes: %s", tt_status_message(status));
    tt_status_free(status);
    member_give_up(member);
    TRY(pieces_find_obstacles(batch));
    TRY(batch_bound(batch, NULL));
  }
  TRY(pieces_choose(batch));
  return batch->pieces.count ? NULL : create_exact(batch, out_plan);
}
