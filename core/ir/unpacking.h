/* Keeps quantised weights packed between a step's two passes.
 *
 * Both passes multiply by the same unpacked weight. Whether autograd saved it or the compiler
 * merged two equal unpackings, every layer's would be held at once, and quantising would save
 * nothing. So each product of the backward pass unpacks its own, once its gradient is there. */
#ifndef TT_IR_UNPACKING_H
#define TT_IR_UNPACKING_H

#include "ir/graph.h"

/* Replaces the graph, if it has such products, by one with the same parameters and outputs. The
 * backward pass is the nodes of this origin and later. */
TtStatus graph_unpack_again(Graph **graph, uint32_t backward_origin);

#endif
