/* Peers are the ranks that run one program together, in the order of its replicas. */
#ifndef TT_ENGINE_RANKS_PEERS_H
#define TT_ENGINE_RANKS_PEERS_H

#include "engine/ranks/world.h"
#include "engine/record/recording.h"
#include "ir/collectives.h"

/* Empty if all but the world is zero. */
typedef struct Peers {
  World *world;
  VECTOR(int64_t) ranks;
  uint64_t hash;
  /* A large slice refuses a program that is not assigned to all its devices. So where it can be, a
   * program is written for the whole world, and the other ranks just do not launch it. */
  bool spans_world;
} Peers;

/* Just the collective's group. */
TtStatus peers_of_group(Peers *peers, const Collective *collective);

/* The smallest part of a mesh that holds the groups of all these records. Gives false, and leaves
 * the peers undefined, if they are not axes of one mesh. */
bool peers_of_mesh(Peers *peers, const Record *records, int count);

int peers_place(const Peers *peers, int64_t rank); /* or -1 */

/* Says which replicas of the program run the collective that was emitted last. */
void peers_place_collective(const Peers *peers, const Collective *collective, int ordinal,
                            Builder *b);

/* Equal on ranks whose programs would name the same groups for it. */
uint64_t peers_hash_groups(const Peers *peers, const Collective *collective);

/* See TtExchange. */
TtStatus peers_exchange(const Peers *peers, const void *mine, size_t bytes, void *out_all,
                        const char *purpose);

/* Whether this process runs the program for all of them. The peers may be NULL. */
static inline bool peers_are_simulated(const Peers *peers, const Graph *graph) {
  return peers && peers->world->carrier == TT_CARRIER_REPLICAS && graph_replica_count(graph) > 1;
}

#endif
