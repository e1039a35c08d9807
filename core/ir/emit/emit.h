/* The one way by which nodes enter a builder. Private to ir/. */
#ifndef TT_IR_EMIT_EMIT_H
#define TT_IR_EMIT_EMIT_H

#include "ir/builder.h"
#include "ir/node.h"

typedef struct Slot {
  uint32_t hash;
  Value value;
} Slot;

struct Builder {
  VECTOR(Node) nodes; /* moves as it grows, unlike what its nodes point to */
  Arena arena;
  Slot *slots; /* the nodes that may be reused, by open addressing */
  uint32_t slot_count, used_slot_count;
  Value scope;
  uint32_t origin, member;
  int parameter_count;
  TtPrecision precision;
  TtStatus error;
};

/* A copy, so that it outlives the next emit. Poison for a value that does not exist. */
static inline Node node_at(const Builder *b, Value x) {
  return b->nodes.items[x < (Value)b->nodes.count ? x : 0];
}

/* Checks the node, infers its type, folds it, and reuses an equal node or else appends it. */
Value emit_node(Builder *b, Node node);
Value emit_distinct(Builder *b, Node node); /* with no folding, and no reuse of an equal node */

/* Appends a node that is known to be right, and copies what it points to. */
Value append_node(Builder *b, Node node);

/* An equal and simpler value for a node that has its type, or zero. */
Value fold_node(Builder *b, const Node *node);

/* A node as emitters write it: emit(b, (NodeSpec){PRIM_REVERSE, OPERANDS(x), LISTS(axes)}). */
typedef struct NodeSpec {
  Prim prim;
  const Value *operands;
  int operand_count;
  const Dims *lists;
  int list_count;
  DType dtype;
  const Dims *shape;
} NodeSpec;

#define OPERANDS(...)                       \
  .operands = (const Value[]){__VA_ARGS__}, \
  .operand_count = (int)(sizeof((const Value[]){__VA_ARGS__}) / sizeof(Value))
#define LISTS(...)                      \
  .lists = (const Dims[]){__VA_ARGS__}, \
  .list_count = (int)(sizeof((const Dims[]){__VA_ARGS__}) / sizeof(Dims))

Value emit(Builder *b, NodeSpec spec);

/* Emits an op that has several results, and a node for each. */
void emit_results(Builder *b, NodeSpec spec, int count, Value *out_results);

/* Two lists of values as one, in scratch memory. NULL if the builder has failed. */
Value *join_values(Builder *b, const Value *first, int first_count, const Value *second,
                   int second_count);

/* The list, or the neutral setting in place of NO_DIMS. */
static inline Dims or_filled(Dims list, int count, int64_t neutral) {
  return list.count ? list : dims_filled(count, neutral);
}

/* Gives each node of the graph to `place`, with its operands replaced by their copies. */
typedef Value Place(Builder *b, Node node);
void copy_graph(Builder *b, const Graph *graph, const Value *arguments, Place *place,
                Value *out_outputs);

/* For a pass that copies a graph in an order of its own. `copies` has an entry for each node. */
Value emit_copy(Builder *b, Node node, const Value *copies);
TtStatus finish_copy(Builder *b, const Graph *graph, const Value *copies, Graph **out_graph);

/* The graph in forms that the back end compiles, and computes rightly. `donations` are as for
 * graph_print. */
TtStatus rewrite_graph(const Graph *graph, Backend backend, const int *donations,
                       Graph **out_graph);

/* A scalar constant in another dtype, or zero if that has to wait until the program runs. */
Value convert_constant(Builder *b, const Node *constant, DType dtype);

/* The bits of a real scalar constant. */
uint64_t constant_bits(const Node *constant);

#endif
