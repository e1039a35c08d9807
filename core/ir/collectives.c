#include "ir/collectives.h"

#include "ir/rewrite.h"

Value ir_collective(Builder *b, Prim prim, Prim combiner, Value x, Group group) {
  int blocks = prim_facts[prim].blocks;
  Value operands[] = {x, blocks ? ir_combiner(b, combiner, dtype_of(b, x)) : 0};
  return emit(b, (Draft){prim, operands, 1 + blocks,
                         LISTS(DIMS(group.size), DIMS((int64_t)group.identity), DIMS(group.size),
                               DIMS(1), DIMS(0), DIMS(0))});
}

/* Each list of a collective is its length and one number, in words that the builder owns. */
static void set_number(const Node *node, int list, int64_t number) {
  ((int64_t *)node->words)[2 * list + 1] = number;
}

void ir_place_collective(Builder *b, Placement placement) {
  for (int at = b->nodes.count - 1; at > 0 && !b->error; at--) {
    const Node *node = &b->nodes.items[at];
    if (!is_collective(node->prim)) continue;
    set_number(node, COLLECTIVE_REPLICAS, placement.replicas);
    set_number(node, COLLECTIVE_STRIDE, placement.stride);
    set_number(node, COLLECTIVE_ORDINAL, placement.ordinal);
    set_number(node, COLLECTIVE_SOURCE, placement.source);
    return;
  }
}

int graph_replica_count(const Graph *graph) {
  for (const Node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
    if (is_collective(node->prim)) return (int)node_number(node, COLLECTIVE_REPLICAS);
  return 1;
}

static Value place_without_peers(Builder *b, Node node) {
  if (!is_collective(node.prim)) return emit_node(b, node);
  Value x = node.operands[0];
  if (node.prim == PRIM_ALL_TO_ALL || node.prim == PRIM_PERMUTE) return x;
  if (node.prim == PRIM_REDUCE_SCATTER) x = ir_narrow(b, x, 0, 0, node.sizes[0]);
  Value all = ir_expand(b, x, dims_insert(shape_of(b, x), 0, node_number(&node, COLLECTIVE_SIZE)));
  if (node.prim == PRIM_ALL_GATHER) return ir_reshape(b, all, node_shape(&node));
  Node combiner = node_at(b, node.operands[1]);
  return ir_reduce(b, (Prim)node_number(&combiner, COMBINER_PRIM), all, DIMS(0));
}

TtStatus graph_without_peers(const Graph *graph, Graph **out_graph) {
  return rewrite_with(graph, place_without_peers, out_graph);
}
