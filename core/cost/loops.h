/* How often each block of a graph runs. */
#ifndef TT_COST_LOOPS_H
#define TT_COST_LOOPS_H

#include "ir/node.h"

typedef struct Scope {
  Value owner; /* the loop or choice whose block this is */
  double runs; /* in one launch */
  bool has_tuned_kernel;
} Scope;

/* Gives an entry for each node, which is set for a block's beginning and for zero, the top level.
 * NULL when memory is short. If data decides a loop's length, it gets its least, and that is told.
 */
Scope *graph_count_runs(const Graph *graph, Arena *arena, bool *out_is_lower_bound);

#endif
