/* Graphs that answer "what if" about another. */
#ifndef TT_IR_REWRITE_VARIANTS_H
#define TT_IR_REWRITE_VARIANTS_H

#include "ir/graph.h"

/* The outputs that `is_wanted` takes, and that follow from the known parameters by way of no more
 * elements than it would take of integers. `flags` has one for each parameter, and room for one
 * for each output. Afterwards they tell which of both the new graph has. */
TtStatus graph_known_part(const Graph *graph, bool (*is_wanted)(DType, int64_t elements),
                          bool *flags, Graph **out_graph);

/* Every product that the matmul precision setting governs gets this one. */
TtStatus graph_at_precision(const Graph *graph, TtPrecision precision, Graph **out_graph);

/* In the forms that a TPU gets, for pricing. Tuned kernels are still nodes, so it cannot be
 * printed.
 */
TtStatus graph_as_on_tpu(const Graph *graph, bool has_tuned_kernels, Graph **out_graph);

#endif
