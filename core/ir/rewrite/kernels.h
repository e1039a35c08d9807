/* Settles each choice that offers a tuned kernel. This comes after padding and once the chip is
 * known, since a kernel is written for its shapes and its chip. */
#ifndef TT_IR_REWRITE_KERNELS_H
#define TT_IR_REWRITE_KERNELS_H

#include "ir/builder.h"

typedef struct KernelOffer {
  const char *name;
  Dims options;
  bool is_padded;
  const Builder *b;
  const Value *values; /* they have the types of its inputs, and then of its results */
  int input_count, result_count;
} KernelOffer;

/* `find` sets the symbol and the definitions, which last until it is called again. If it leaves
 * them NULL, the plain form is used. With no `find`, each kernel stays the node that it is. */
typedef struct KernelSource {
  TtStatus (*find)(void *context, const KernelOffer *offer, Callee *out_callee);
  void *context;
} KernelSource;

bool graph_offers_kernels(const Graph *graph);

/* A graph with calls for the kernels that were found, and no trace of the others. With no source,
 * none is found. It is NULL if the graph offers none. */
TtStatus graph_choose_kernels(const Graph *graph, const KernelSource *source, Graph **out_graph);

#endif
