/* All ranks, and the groups that they form.
 *
 * A program is the same on all devices, so it names every group that runs a collective, while a
 * rank knows only its own. Here we find the others. */
#ifndef TT_ENGINE_RANKS_WORLD_H
#define TT_ENGINE_RANKS_WORLD_H

#include "base/map.h"
#include "ops/collective.h"
#include "runtime/runtime.h"

typedef struct World {
  int rank, size; /* the size is zero until it is joined */
  TtCarrier carrier;
  TtExchange exchange;
  void *context;
  VECTOR(int64_t) device_ids;
  uint64_t number; /* counts the worlds that were left, whose programs must not be used again */
  int64_t timeout_milliseconds; /* the longest of the pending collectives; zero is no limit */

  Device *replicas; /* kept for good, since executables outlive a world */
  int replica_count;

  /* Both by the ranks of this rank's group in them. Once a group has run, its entry in the second
   * never changes. */
  Map told_groups, found_groups;
} World;

TtStatus world_join(World *world, Device *device, const TtWorld *wanted);
void world_leave(World *world);

/* All ranks of the world, in groups of one size. The groups are ordered by their lowest rank. */
typedef struct Groups {
  uint64_t hash;
  int size;
  bool is_made_up; /* only this rank's group is known to exist */
  int64_t ranks[];
} Groups;

/* Groups that hold the collective's own. They last until the world is left. NULL if its size does
 * not divide the world's, or memory is short. */
const Groups *world_groups_around(World *world, const Collective *collective);

TtStatus world_add_groups(World *world, const int64_t *ranks, int size);

#endif
