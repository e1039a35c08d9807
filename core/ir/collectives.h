/* Primitives that join the values of a group of ranks. */
#ifndef TT_IR_COLLECTIVES_H
#define TT_IR_COLLECTIVES_H

#include "ir/builder.h"

/* The identity only keeps graphs for different groups apart, and is never printed. */
typedef struct Group {
  int size;
  uint64_t identity;
} Group;

/* The combiner is that of ALL_REDUCE and REDUCE_SCATTER. Parts lie along the first axis. PERMUTE
 * gives the first rank's value to the second. Equal collectives are never merged. */
Value ir_collective(Builder *b, Prim prim, Prim combiner, Value x, Group group);

/* A program runs on `replicas` devices, and `members` lists those of one group after another. The
 * ordinal is printed, so that programs which drop different collectives never read alike. */
typedef struct Placement {
  int replicas, ordinal;
  const int64_t *members; /* for a PERMUTE, its source and its target */
  int member_count;
} Placement;

/* Applies to the collective that was emitted last. Until then it spans just its group. */
void ir_place_collective(Builder *b, Placement placement);

/* How many devices run the graph together. */
int graph_replica_count(const Graph *graph);

/* The graph with each collective computed as if all ranks had this one's value. */
TtStatus graph_without_peers(const Graph *graph, Graph **out_graph);

#endif
