/* A forecast of how XLA will fuse a graph: which values reach memory, and which kernel makes each.
 * A kernel goes by its last node, and kernels run in the order of those nodes. */
#ifndef TT_COST_FUSION_H
#define TT_COST_FUSION_H

#include "ir/node.h"

typedef struct Fused {
  Value source;  /* itself, unless it only gives another shape to that node's elements */
  Value barrier; /* the last that it has passed on the way from its source */

  /* These are set for a source. One that is not stored is computed by each kernel that needs it. */
  bool is_stored, is_output;
  Value kernel;      /* that makes it. Zero for a parameter, or one that is not stored */
  Value next_result; /* a kernel's node begins the list of all else that it stores */
  Value last_reader; /* a kernel */
} Fused;

/* Gives an entry for each node, or NULL when memory is short. */
Fused *graph_fuse(const Graph *graph, Arena *arena);

/* Whether each element of the result needs only a few of the operands', so that it can be fused. */
bool is_fusible(const Node *node);

/* Whether it reads only as many elements of its first operand as it gives. */
bool reads_a_part(const Node *node);

/* Those that hold data. A tuned kernel's others only give the types of its results. */
int data_operand_count(const Node *nodes, const Node *node);

#endif
