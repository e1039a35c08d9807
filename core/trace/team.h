/* A team is the ranks that run one program together, in the order of its replicas. */
#ifndef TT_TRACE_TEAM_H
#define TT_TRACE_TEAM_H

#include "base/memory.h"
#include "ir/collectives.h"
#include "ops/collective.h"
#include "trace/recording.h"

/* Zero is empty. */
typedef struct Team {
  VECTOR(int64_t) ranks;
  uint64_t hash;
  /* A large slice refuses a program that is not assigned to all its devices. So where it can be, a
   * team's is written for the whole world, and the other ranks just do not launch it. */
  bool spans_world;
} Team;

/* Just the collective's group. */
TtStatus team_of_group(Team *team, const Collective *collective);

/* The smallest part of a mesh that holds the groups of all these records. Gives false, and leaves
 * the team undefined, if they are not axes of one mesh. */
bool team_of_mesh(Team *team, const Record *records, int count);

int team_place(const Team *team, int64_t rank); /* or -1 */

/* Says which replicas of the team's program run the collective that was emitted last. */
void team_place_collective(const Team *team, const Collective *collective, int ordinal, Builder *b);

/* Equal on ranks whose programs would name the same groups for it. */
uint64_t team_hash_groups(const Team *team, const Collective *collective);

#endif
