#include "ir/collectives.h"

#include <string.h>

#include "ir/rewrite/rewrite.h"

Value ir_collective(Builder *b, Prim prim, Prim combiner, Value x, Group group) {
  int blocks = prim_facts[prim].blocks;
  Value operands[] = {x, blocks ? ir_combiner(b, combiner, dtype_of(b, x)) : 0};
  return emit(b, (NodeSpec){prim, operands, 1 + blocks,
                            LISTS(DIMS(group.size), DIMS((int64_t)group.identity), DIMS(group.size),
                                  DIMS(0))});
}

void ir_place_collective(Builder *b, Placement placement) {
  int at = b->nodes.count - 1;
  while (at > 0 && !is_collective(b->nodes.items[at].prim)) at--;
  if (b->error || at <= 0) return;
  Node *node = &b->nodes.items[at];
  /* Each list is its length and then its numbers. */
  const int64_t head[] = {1,
                          node_number(node, COLLECTIVE_SIZE),
                          1,
                          node_number(node, COLLECTIVE_GROUP),
                          1,
                          placement.replicas,
                          1,
                          placement.ordinal,
                          placement.member_count};
  size_t member_bytes = (size_t)placement.member_count * sizeof(int64_t);
  int64_t *words = builder_scratch(b, sizeof head + member_bytes);
  if (!words) return;
  memcpy(words, head, sizeof head);
  memcpy(words + COUNT_OF(head), placement.members, member_bytes);
  node->words = words;
  node->word_count = COUNT_OF(head) + placement.member_count;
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
