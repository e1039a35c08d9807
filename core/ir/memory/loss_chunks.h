/* Runs a wide projection, its loss and their gradients in a loop over chunks of rows, so that the
 * logits are never whole. Both passes share the loop, and so no product is made twice. */
#ifndef TT_IR_MEMORY_LOSS_CHUNKS_H
#define TT_IR_MEMORY_LOSS_CHUNKS_H

#include "ir/graph.h"

/* Replaces the graph, if it has such losses, by one with the same parameters and outputs. */
TtStatus graph_chunk_losses(Graph **graph);

#endif
