/* Splitting a graph into the members that builder_next_member marked, each a graph of its own.
 *
 * Views, constants and arithmetic on scalars are repeated in each member that needs them. So
 * members that were emitted alike come out alike, whatever the builder shared between them. */
#ifndef TT_IR_MEMBERS_H
#define TT_IR_MEMBERS_H

#include "ir/graph.h"

/* One parameter or output of a member. Slots count the whole's parameters, then its outputs, and
 * then the values that only pass from one member to another. */
typedef struct Port {
  int slot;
  DType dtype;
  int rank;
  const int64_t *sizes;
} Port;

typedef struct Member {
  Graph *graph;
  const Port *parameters, *outputs;
} Member;

typedef struct Splitting {
  const bool *is_scalar; /* for each parameter: whether it is a run-time scalar, and no tensor */
  int first_check;       /* outputs from here on feed no member, and come last in their own */
  TtStatus (*take)(void *context, Member member); /* takes over the graph, even if it fails */
  void *context;
} Splitting;

bool graph_has_members(const Graph *graph);

/* Gives the members in an order in which they can run. */
TtStatus graph_split(const Graph *graph, Splitting splitting);

#endif
