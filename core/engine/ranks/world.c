#include "engine/ranks/world.h"

#include <string.h>

TtStatus world_join(World *world, Device *device, const TtWorld *wanted) {
  if (world->size)
    return status_create(TT_RUNTIME_ERROR, "this process has already joined a world");
  if (wanted->rank < 0 || wanted->rank >= wanted->size)
    return status_create(TT_VALUE_ERROR, "a world of %d has no rank %d", wanted->size,
                         wanted->rank);
  if (!VECTOR_RESERVE(&world->device_ids, wanted->size)) return status_no_memory();
  for (int i = 0; i < wanted->size; i++)
    world->device_ids.items[i] = wanted->carrier == TT_CARRIER_DEVICE ? wanted->device_ids[i] : i;
  if (wanted->carrier == TT_CARRIER_REPLICAS && world->replica_count < wanted->size) {
    TRY(device_create_replicas(device, wanted->size, &world->replicas));
    world->replica_count = wanted->size;
  }
  world->rank = wanted->rank;
  world->size = wanted->size;
  world->carrier = wanted->carrier;
  world->exchange = wanted->exchange;
  world->context = wanted->context;
  return NULL;
}

void world_leave(World *world) {
  world->size = 0;
  world->number++;
  map_clear(&world->told_groups, memory_free);
  map_clear(&world->found_groups, memory_free);
}

static Groups *create(const World *world, int size) {
  Groups *groups = memory_zeroed(sizeof *groups + (size_t)world->size * sizeof(int64_t));
  if (groups) groups->size = size;
  return groups;
}

static size_t bytes_of(int ranks) { return (size_t)ranks * sizeof(int64_t); }

/* Orders the groups, so that equal splits of the world are equal lists. NULL unless they hold each
 * rank once. */
static Groups *in_order(const World *world, const int64_t *ranks, int size) {
  Groups *groups = create(world, size);
  int *starts =
      memory_zeroed((size_t)world->size * sizeof *starts); /* of each rank's group, plus 1 */
  bool is_valid = groups && starts;
  for (int i = 0; is_valid && i < world->size; i++) {
    is_valid = ranks[i] >= 0 && ranks[i] < world->size && !starts[ranks[i]];
    if (is_valid) starts[ranks[i]] = i - i % size + 1;
  }
  for (int rank = 0, filled = 0; is_valid && rank < world->size; rank++) {
    if (!starts[rank]) continue;
    const int64_t *group = ranks + starts[rank] - 1;
    for (int i = 0; i < size; i++) starts[groups->ranks[filled++] = group[i]] = 0;
  }
  memory_free(starts);
  if (!is_valid) memory_free(groups);
  if (is_valid) groups->hash = hash_combine(hash_bytes(groups->ranks, bytes_of(world->size)), size);
  return is_valid ? groups : NULL;
}

static const int64_t *own_group(const World *world, const Groups *groups) {
  int at = 0;
  while (groups->ranks[at] != world->rank) at++;
  return groups->ranks + at - at % groups->size;
}

/* The groups along an axis of a regular mesh are shifted copies of each other. */
static Groups *by_shifting(const World *world, const Collective *own, int64_t *ranks,
                           bool *is_taken) {
  int64_t lowest = own->ranks[0];
  for (int i = 1; i < own->rank_count; i++)
    if (own->ranks[i] < lowest) lowest = own->ranks[i];
  bool holds_own = false;
  for (int rank = 0, filled = 0; rank < world->size; rank++) {
    if (is_taken[rank]) continue;
    holds_own |= rank == lowest;
    for (int i = 0; i < own->rank_count; i++) {
      int64_t member = rank + own->ranks[i] - lowest;
      if (member >= world->size || is_taken[member]) return NULL;
      is_taken[ranks[filled++] = member] = true;
    }
  }
  return holds_own ? in_order(world, ranks, own->rank_count) : NULL;
}

static Groups *made_up(const World *world, const Collective *own, int64_t *ranks, bool *is_taken) {
  memset(is_taken, 0, (size_t)world->size);
  int filled = 0;
  for (; filled < own->rank_count; filled++) is_taken[ranks[filled] = own->ranks[filled]] = true;
  for (int rank = 0; rank < world->size; rank++)
    if (!is_taken[rank]) ranks[filled++] = rank;
  Groups *groups = in_order(world, ranks, own->rank_count);
  if (groups) groups->is_made_up = true;
  return groups;
}

static Groups *search(const World *world, const Collective *own) {
  const Groups *known = map_peek(&world->told_groups, own->ranks, bytes_of(own->rank_count));
  if (known) return in_order(world, known->ranks, own->rank_count);
  int64_t *ranks = memory_zeroed(bytes_of(world->size));
  bool *is_taken = memory_zeroed((size_t)world->size);
  Groups *groups = ranks && is_taken ? by_shifting(world, own, ranks, is_taken) : NULL;
  if (ranks && is_taken && !groups) groups = made_up(world, own, ranks, is_taken);
  memory_free(ranks);
  memory_free(is_taken);
  return groups;
}

const Groups *world_groups_around(World *world, const Collective *collective) {
  if (world->size % collective->rank_count) return NULL;
  void **place =
      map_insert(&world->found_groups, collective->ranks, bytes_of(collective->rank_count));
  if (place && !*place) *place = search(world, collective);
  return place ? *place : NULL;
}

TtStatus world_add_groups(World *world, const int64_t *ranks, int size) {
  Groups *groups =
      world->size && size > 0 && world->size % size == 0 ? in_order(world, ranks, size) : NULL;
  if (!groups)
    return status_create(TT_VALUE_ERROR, "groups of %d must hold each of the %d ranks once", size,
                         world->size);
  void **place = map_insert(&world->told_groups, own_group(world, groups), bytes_of(size));
  memory_free(place ? *place : groups);
  if (!place) return status_no_memory();
  *place = groups;
  return NULL;
}
