#include "engine/launch/plans.h"

#include <string.h>

#include "engine/policy/buffers.h"
#include "engine/ranks/peers.h"

enum {
  MAX_PLANS = 2048,
  /* Far above all the programs of one step, which would otherwise evict each other in turn. */
  MAX_NODES = 1 << 22,
  MAX_CPU_NODES = 1 << 17, /* such executables hold memory mappings; Linux allows 65,530 */
  MAX_PER_KEY = 16,
  MAX_UPCOMING = 16,
};

uint64_t peers_key(const Batch *batch) {
  return batch->peers ? hash_combine(batch->peers->hash, batch->peers->world->number) : 0;
}

TtStatus plan_create(const Batch *batch, const bool *liveness, Plan **out_plan) {
  Plan *plan = *out_plan = memory_zeroed(sizeof *plan + (size_t)batch->liveness.count);
  if (!plan) return status_no_memory();
  memcpy(plan->liveness, liveness, (size_t)batch->liveness.count);
  plan->peers = peers_key(batch);
  return program_create(batch, plan->liveness, &plan->program);
}

void plan_release(Plan *plan, Device *device) {
  if (!plan) return;
  plan_release(plan->successor, device);
  buffer_release(device, plan->words.buffer);
  buffer_release(device, plan->doubles.buffer);
  memory_free(plan->words.bytes);
  memory_free(plan->doubles.bytes);
  tt_program_release(plan->program);
  executable_release(plan->executable);
  memory_free(plan);
}

static void drop_list(Plans *plans, Plan *plan, Device *device) {
  for (Plan *next; plan; plan = next) {
    next = plan->next;
    plans->count--;
    plans->node_count -= graph_node_count(plan->program->graph);
    plan_release(plan, device);
  }
}

void plans_add_upcoming(Plans *plans, uint64_t hash, Plan *plan, Device *device) {
  void **place = map_insert(&plans->upcoming, &hash, sizeof hash);
  plan_release(place ? *place : plan, device);
  if (place) *place = plan;
  if (plans->upcoming.count > MAX_UPCOMING)
    plan_release(map_remove_oldest(&plans->upcoming), device);
}

Plan *plans_take_upcoming(Plans *plans, uint64_t hash) {
  Plan *plan = map_peek(&plans->upcoming, &hash, sizeof hash);
  if (plan) *map_find(&plans->upcoming, &hash, sizeof hash) = NULL;
  return plan;
}

void plans_clear(Plans *plans, Device *device) {
  while (plans->upcoming.count) plan_release(map_remove_oldest(&plans->upcoming), device);
  map_clear(&plans->upcoming, NULL);
  while (plans->lists.count) drop_list(plans, map_remove_oldest(&plans->lists), device);
  map_clear(&plans->lists, NULL);
  assert(!plans->count && !plans->node_count);
}

Plan *plans_find(Plans *plans, PlanKey key, const Batch *batch) {
  void **place = map_find(&plans->lists, key.words, (size_t)key.count * sizeof *key.words);
  Plan *list = place ? *place : NULL;
  for (Plan *plan = list; plan; plan = plan->next)
    if (plan->peers == peers_key(batch) &&
        memcmp(plan->liveness, batch->liveness.items, (size_t)batch->liveness.count) == 0)
      return plan;
  for (Plan *plan = list; plan; plan = plan->next) {
    const TtProgram *program = plan->program;
    KnownProgram known = {plan->liveness, program->parameters, program->donations,
                          program->parameter_count};
    if (plan->peers == peers_key(batch) && !reuse_objection(batch, known)) return plan;
  }
  return NULL;
}

bool plans_add(Plans *plans, PlanKey key, Plan *plan, Device *device) {
  void **place = map_insert(&plans->lists, key.words, (size_t)key.count * sizeof *key.words);
  if (!place) return false;
  Plan *oldest = *place, **end = &oldest;
  int length = 1;
  for (; *end; end = &(*end)->next) length++;
  *end = plan;
  plans->count++;
  plans->node_count += graph_node_count(plan->program->graph);
  *place = length > MAX_PER_KEY ? oldest->next : oldest;
  if (length > MAX_PER_KEY) {
    oldest->next = NULL;
    drop_list(plans, oldest, device);
  }
  int max_nodes = plan->program->backend == BACKEND_CPU ? MAX_CPU_NODES : MAX_NODES;
  while (plans->lists.count > 1 && (plans->count > MAX_PLANS || plans->node_count > max_nodes))
    drop_list(plans, map_remove_oldest(&plans->lists), device);
  return true;
}
