#include "trace/groups.h"

#include <string.h>

#include "base/map.h"
#include "trace/world.h"

static Map told;  /* by the ranks of this rank's group in them */
static Map found; /* likewise; once a group has run, its programs never change */

static Groups *create(int size) {
  Groups *groups = memory_zeroed(sizeof *groups + (size_t)world.size * sizeof(int64_t));
  if (groups) groups->size = size;
  return groups;
}

static size_t bytes_of(int ranks) { return (size_t)ranks * sizeof(int64_t); }

/* Orders the groups, so that equal splits of the world are equal lists. NULL unless they hold each
 * rank once. */
static Groups *in_order(const int64_t *ranks, int size) {
  Groups *groups = create(size);
  int *starts =
      memory_zeroed((size_t)world.size * sizeof *starts); /* of each rank's group, plus 1 */
  bool is_valid = groups && starts;
  for (int i = 0; is_valid && i < world.size; i++) {
    is_valid = ranks[i] >= 0 && ranks[i] < world.size && !starts[ranks[i]];
    if (is_valid) starts[ranks[i]] = i - i % size + 1;
  }
  for (int rank = 0, filled = 0; is_valid && rank < world.size; rank++) {
    if (!starts[rank]) continue;
    const int64_t *group = ranks + starts[rank] - 1;
    for (int i = 0; i < size; i++) starts[groups->ranks[filled++] = group[i]] = 0;
  }
  memory_free(starts);
  if (!is_valid) memory_free(groups);
  if (is_valid) groups->hash = hash_combine(hash_bytes(groups->ranks, bytes_of(world.size)), size);
  return is_valid ? groups : NULL;
}

static const int64_t *own_group(const Groups *groups) {
  int at = 0;
  while (groups->ranks[at] != world.rank) at++;
  return groups->ranks + at - at % groups->size;
}

/* The groups along an axis of a regular mesh are shifted copies of each other. */
static Groups *by_shifting(const Collective *own, int64_t *ranks, bool *is_taken) {
  int64_t lowest = own->ranks[0];
  for (int i = 1; i < own->rank_count; i++)
    if (own->ranks[i] < lowest) lowest = own->ranks[i];
  bool holds_own = false;
  for (int rank = 0, filled = 0; rank < world.size; rank++) {
    if (is_taken[rank]) continue;
    holds_own |= rank == lowest;
    for (int i = 0; i < own->rank_count; i++) {
      int64_t member = rank + own->ranks[i] - lowest;
      if (member >= world.size || is_taken[member]) return NULL;
      is_taken[ranks[filled++] = member] = true;
    }
  }
  return holds_own ? in_order(ranks, own->rank_count) : NULL;
}

static Groups *made_up(const Collective *own, int64_t *ranks, bool *is_taken) {
  memset(is_taken, 0, (size_t)world.size);
  int filled = 0;
  for (; filled < own->rank_count; filled++) is_taken[ranks[filled] = own->ranks[filled]] = true;
  for (int rank = 0; rank < world.size; rank++)
    if (!is_taken[rank]) ranks[filled++] = rank;
  Groups *groups = in_order(ranks, own->rank_count);
  if (groups) groups->is_made_up = true;
  return groups;
}

static Groups *search(const Collective *own) {
  void **known = map_find(&told, own->ranks, bytes_of(own->rank_count));
  if (known) return in_order(((const Groups *)*known)->ranks, own->rank_count);
  int64_t *ranks = memory_zeroed(bytes_of(world.size));
  bool *is_taken = memory_zeroed((size_t)world.size);
  Groups *groups = ranks && is_taken ? by_shifting(own, ranks, is_taken) : NULL;
  if (ranks && is_taken && !groups) groups = made_up(own, ranks, is_taken);
  memory_free(ranks);
  memory_free(is_taken);
  return groups;
}

const Groups *groups_around(const Collective *collective) {
  if (world.size % collective->rank_count) return NULL;
  void **place = map_insert(&found, collective->ranks, bytes_of(collective->rank_count));
  if (place && !*place) *place = search(collective);
  return place ? *place : NULL;
}

TtStatus groups_add(const int64_t *ranks, int size) {
  Groups *groups = world.size && size > 0 && world.size % size == 0 ? in_order(ranks, size) : NULL;
  if (!groups)
    return status_create(TT_VALUE_ERROR, "groups of %d must hold each of the %d ranks once", size,
                         world.size);
  void **place = map_insert(&told, own_group(groups), bytes_of(size));
  memory_free(place ? *place : groups);
  if (!place) return status_no_memory();
  *place = groups;
  return NULL;
}

void groups_forget(void) {
  map_clear(&told, memory_free);
  map_clear(&found, memory_free);
}
