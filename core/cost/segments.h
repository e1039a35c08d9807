/* Divides a step's forward pass into segments that can be computed again one at a time. They end
 * where little is passed on, which in most models is between two layers. */
#ifndef TT_COST_SEGMENTS_H
#define TT_COST_SEGMENTS_H

#include "base/memory.h"
#include "ir/memory/recompute.h"

typedef struct Segments {
  Value turn; /* the first node of the backward pass */
  int count;

  /* For each node before the turn, the least that need be kept of it. What is passed on to a later
   * segment, if it is large, is marked for the host. */
  Saved *least;
} Segments;

/* The backward pass begins at the first node of that origin or a later one. */
TtStatus segments_find(const Graph *graph, uint32_t backward_origin, Arena *arena,
                       Segments *out_segments);

#endif
