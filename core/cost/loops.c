#include "cost/loops.h"

#include <math.h>

#include "ir/emit/emit.h"

static bool is_integer(const Node *node) {
  return node->prim == PRIM_CONSTANT && !node->rank && dtype_is(node->dtype, KIND_INTEGER);
}

static double integer_of(const Node *node) {
  uint64_t bits = constant_bits(node);
  return node->dtype == TT_I32 ? (int32_t)bits : (double)(int64_t)bits;
}

/* Knows a counter that runs up to a constant. One that may stand still gives a lower bound. */
static double count_trips(const Node *nodes, const Node *loop, bool *is_lower_bound) {
  int carried = tensor_operand_count(loop);
  const Node *condition = &nodes[loop->operands[carried]],
             *body = &nodes[loop->operands[carried + 1]];
  const Node *test = &nodes[condition->operands[1]];
  int64_t counter =
      test->prim == PRIM_LT ? (int64_t)test->operands[0] - condition->operands[0] - 1 : -1;
  if (counter < 0 || counter >= carried || !is_integer(&nodes[test->operands[1]]) ||
      !is_integer(&nodes[loop->operands[counter]])) {
    *is_lower_bound = true;
    return 1;
  }
  const Node *next = &nodes[body->operands[1 + counter]];
  bool is_counted =
      next->prim == PRIM_ADD && next->operands[0] == body->operands[0] + 1 + counter &&
      is_integer(&nodes[next->operands[1]]) && integer_of(&nodes[next->operands[1]]) > 0;
  *is_lower_bound |= !is_counted;
  double span = integer_of(&nodes[test->operands[1]]) - integer_of(&nodes[loop->operands[counter]]);
  return fmax(0, ceil(span / (is_counted ? integer_of(&nodes[next->operands[1]]) : 1)));
}

/* A tuned kernel is taken to serve its data. Other branches are taken to be equally likely. */
static double share_of_branch(const Node *nodes, const Scope *scopes, const Node *choice,
                              int branch) {
  bool is_tuned = scopes[nodes[choice->operands[1]].operands[0]].has_tuned_kernel;
  return is_tuned ? branch == 1 : 1.0 / (choice->operand_count - 1);
}

Scope *graph_count_runs(const Graph *graph, Arena *arena, bool *out_is_lower_bound) {
  const Node *nodes = graph->nodes;
  Scope *scopes = arena_allocate(arena, (size_t)graph->node_count * sizeof *scopes);
  if (!scopes) return NULL;
  scopes[0].runs = 1;
  for (int at = 1; at < graph->node_count; at++)
    scopes[nodes[at].scope].has_tuned_kernel |= nodes[at].prim == PRIM_KERNEL;
  for (Value at = (Value)graph->node_count - 1; at > 0; at--) {
    const Node *node = &nodes[at];
    if (node->prim != PRIM_WHILE && node->prim != PRIM_CASE) continue;
    double runs = scopes[node->scope].runs;
    if (node->prim == PRIM_WHILE && runs > 0) runs *= count_trips(nodes, node, out_is_lower_bound);
    for (int i = tensor_operand_count(node); i < node->operand_count; i++) {
      Scope *block = &scopes[nodes[node->operands[i]].operands[0]];
      block->owner = at;
      block->runs +=
          node->prim == PRIM_CASE ? runs * share_of_branch(nodes, scopes, node, i) : runs;
    }
  }
  return scopes;
}
