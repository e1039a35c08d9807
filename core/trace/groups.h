/* A program is the same on all devices, so it names every group that runs a collective, while a
 * rank knows only its own. Here we find the others. */
#ifndef TT_TRACE_GROUPS_H
#define TT_TRACE_GROUPS_H

#include "base/status.h"
#include "ops/collective.h"

/* All ranks of the world, in groups of one size. The groups are ordered by their lowest rank. */
typedef struct Groups {
  uint64_t hash;
  int size;
  bool is_made_up; /* only this rank's group is known to exist */
  int64_t ranks[];
} Groups;

/* Groups that hold the collective's own. They last until groups_forget. NULL if its size does not
 * divide the world's, or memory is short. */
const Groups *groups_around(const Collective *collective);

/* See tt_world_add_groups. */
TtStatus groups_add(const int64_t *ranks, int size);
void groups_forget(void);

#endif
