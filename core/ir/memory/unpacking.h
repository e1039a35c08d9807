/* Keeps quantised weights packed between a step's two passes.
 *
 * Both passes multiply by the same unpacked weight. Whether autograd saved it or the compiler
 * merged two equal unpackings, every layer's would be held at once, and quantising would save
 * nothing. So a product unpacks its own, once its other operand is there. */
#ifndef TT_IR_MEMORY_UNPACKING_H
#define TT_IR_MEMORY_UNPACKING_H

#include "ir/graph.h"

/* Gives a graph with the same parameters and outputs, in which the products of this origin and
 * later do so, or NULL if there are none. */
TtStatus graph_unpack_late(const Graph *graph, uint32_t first_origin, Graph **out_graph);

#endif
