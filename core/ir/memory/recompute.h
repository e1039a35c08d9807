/* Makes a step's backward pass compute again what it needs of the forward pass, so that this need
 * not be kept. Random numbers follow from the program's parameters, so they come out the same. */
#ifndef TT_IR_MEMORY_RECOMPUTE_H
#define TT_IR_MEMORY_RECOMPUTE_H

#include "ir/graph.h"

/* What becomes of a value of the forward pass. */
typedef enum Keeping {
  KEEPING_NONE, /* it has no buffer of its own, and is made wherever it is read */
  KEEPING_ON_DEVICE,
  KEEPING_ON_HOST,
  KEEPING_DROPPED,
} Keeping;

typedef struct Saved {
  Keeping keeping;
  int segment; /* a stretch of the forward pass that is computed again as one */
} Saved;

/* `turn` is the first node of the backward pass, and `saved` has an entry for each one before it.
 */
TtStatus graph_recompute(const Graph *graph, Value turn, const Saved *saved, Graph **out_graph);

#endif
