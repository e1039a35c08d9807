/* What the rewrites for each back end share. Private to this folder. */
#ifndef TT_IR_REWRITE_H
#define TT_IR_REWRITE_H

#include "ir/emit.h"

Place place_anywhere, place_on_cpu, place_on_tpu;
Place place_convolution_on_cpu;

/* A graph with the same parameters, and each other node given to `place`. */
TtStatus rewrite_with(const Graph *graph, Place *place, Graph **out_graph);

/* The node again, on other operands, giving their dtype. */
Value emit_on(Builder *b, Node node, const Value *operands);

/* A node of one or two operands, computed in another dtype. */
Value compute_in(Builder *b, Node node, DType dtype);

#endif
