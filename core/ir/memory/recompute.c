#include "ir/memory/recompute.h"

#include <stdlib.h>

#include "ir/emit/emit.h"

typedef struct Notes {
  Value on_host;
  Value twin;  /* of a gather of weights: the one that the backward pass makes of the same shard */
  int segment; /* one more than that for which it was last made again */
  bool is_lost, is_gradient;
} Notes;

typedef struct Pass {
  Builder *b;
  const Graph *graph;
  const Node *nodes;
  Value turn;
  const Saved *saved;
  Notes *notes;
  Value *copies;
  Value *remade; /* for an input of recomputation, its copy from behind the barrier */
  Value *needed, *passing;
  Value earlier_anchor, anchor; /* the gradients that the last two segments waited for */
  int segment;
} Pass;

/* ---- What is lost by the turn ---- */

static Value before_barriers(const Node *nodes, Value at) {
  while (nodes[at].prim == PRIM_RESULT && nodes[nodes[at].operands[0]].prim == PRIM_BARRIER)
    at = nodes[nodes[at].operands[0]].operands[node_number(&nodes[at], 0)];
  return at;
}

/* FSDP gathers its weights again anyway, so recomputation adds no collective. */
static Value find_twin(const Pass *pass, const Node *gather) {
  Value shard = before_barriers(pass->nodes, gather->operands[0]);
  for (Value at = pass->turn; at < (Value)pass->graph->node_count; at++) {
    const Node *node = &pass->nodes[at];
    if (node->prim == PRIM_ALL_GATHER && !node->scope && same_type(node, gather) &&
        node_number(node, COLLECTIVE_GROUP) == node_number(gather, COLLECTIVE_GROUP) &&
        before_barriers(pass->nodes, node->operands[0]) == shard)
      return at;
  }
  return 0;
}

static void take_notes(const Pass *pass, Value at) {
  const Node *node = &pass->nodes[at];
  Notes *notes = &pass->notes[at];
  if (at >= pass->turn) {
    notes->is_gradient = is_product(node);
    for (int i = 0; i < node->operand_count && !is_collective(node->prim); i++)
      notes->is_gradient |= pass->notes[node->operands[i]].is_gradient;
    return;
  }
  if (node->prim == PRIM_ALL_GATHER && !node->scope) notes->twin = find_twin(pass, node);
  Keeping keeping = pass->saved[at].keeping;
  notes->is_lost = notes->twin || keeping == KEEPING_DROPPED || keeping == KEEPING_ON_HOST;
  for (int i = 0; keeping == KEEPING_NONE && i < node->operand_count; i++)
    notes->is_lost |= pass->notes[node->operands[i]].is_lost;
}

/* ---- Making it again ---- */

static bool is_input(const Pass *pass, Value at) {
  return pass->saved[at].keeping == KEEPING_ON_DEVICE && !pass->notes[at].twin;
}

static bool is_made_from_operands(const Pass *pass, Value at) {
  if (pass->notes[at].twin) return !pass->copies[pass->notes[at].twin];
  return !is_input(pass, at) && pass->saved[at].keeping != KEEPING_ON_HOST;
}

/* Each segment takes its inputs through a barrier of its own, even those that all segments read. */
static void need(const Pass *pass, Value at, int *count) {
  Notes *notes = &pass->notes[at];
  bool lasts = notes->is_lost && pass->saved[at].keeping != KEEPING_NONE;
  if (notes->segment == pass->segment || (lasts && notes->segment)) return;
  notes->segment = pass->segment;
  pass->needed[(*count)++] = at;
}

static int compare_values(const void *first, const void *second) {
  return (*(const Value *)first > *(const Value *)second) -
         (*(const Value *)first < *(const Value *)second);
}

static int list_needed(const Pass *pass, Value wanted) {
  int count = 0;
  need(pass, wanted, &count);
  for (int done = 0; done < count; done++) {
    Value at = pass->needed[done];
    const Node *node = &pass->nodes[at];
    for (int i = 0; is_made_from_operands(pass, at) && i < node->operand_count; i++)
      need(pass, node->operands[i], &count);
    for (int i = 0; node->prim == PRIM_BLOCK_BEGIN && i < node_number(node, BEGIN_ARITY); i++)
      need(pass, at + 1 + i, &count);
  }
  qsort(pass->needed, (size_t)count, sizeof *pass->needed, compare_values);
  return count;
}

/* The first gradient that is at hand, and that the nodes from `user` on will read. Zero if none. */
static Value next_gradient(const Pass *pass, Value user) {
  for (Value at = user; at < (Value)pass->graph->node_count; at++) {
    const Node *node = &pass->nodes[at];
    for (int i = 0; i < node->operand_count; i++) {
      Value operand = node->operands[i];
      if (operand < user && pass->notes[operand].is_gradient && pass->nodes[operand].rank)
        return operand;
    }
  }
  return 0;
}

/* So the compiler neither merges the new work with its first run, nor moves it up to that. */
static void pass_barrier(Pass *pass, int needed_count, Value user) {
  Value *values = pass->passing;
  int count = 0;
  for (int i = 0; i < needed_count; i++)
    if (is_input(pass, pass->needed[i])) values[count++] = pass->copies[pass->needed[i]];
  if (!count) return;
  Value gradient = next_gradient(pass, user);
  if (gradient) values[count++] = pass->copies[gradient];
  ir_barrier(pass->b, values, count, values);
  for (int i = 0; i < needed_count; i++)
    if (is_input(pass, pass->needed[i])) pass->remade[pass->needed[i]] = *values++;
  if (gradient) pass->anchor = pass->copies[gradient] = *values;
}

/* It sets out a segment early, so that it travels while that one is computed. */
static Value from_host(const Pass *pass, Value at) {
  Value pair[] = {pass->notes[at].on_host, pass->earlier_anchor};
  ir_barrier(pass->b, pair, pair[1] ? 2 : 1, pair);
  return emit(pass->b, (NodeSpec){PRIM_TO_DEVICE, OPERANDS(pair[0])});
}

static Value from_twin(const Pass *pass, Value at) {
  Value twin = pass->notes[at].twin;
  if (!pass->copies[twin]) {
    Node early = pass->nodes[twin];
    early.operands = pass->nodes[at].operands;
    pass->copies[twin] = emit_copy(pass->b, early, pass->remade);
  }
  return pass->copies[twin];
}

static void remake(Pass *pass, Value wanted, Value user) {
  if (pass->segment != pass->saved[wanted].segment + 1) pass->earlier_anchor = pass->anchor;
  pass->segment = pass->saved[wanted].segment + 1;
  int count = list_needed(pass, wanted);
  pass_barrier(pass, count, user);
  for (const Value *at = pass->needed; at < pass->needed + count; at++) {
    if (pass->notes[*at].twin)
      pass->remade[*at] = from_twin(pass, *at);
    else if (pass->saved[*at].keeping == KEEPING_ON_HOST)
      pass->remade[*at] = from_host(pass, *at);
    else if (!is_input(pass, *at))
      pass->remade[*at] = emit_copy(pass->b, pass->nodes[*at], pass->remade);
  }
}

/* ---- The graph ---- */

/* For a node at the top level, or for all of the block that begins there. */
static void supply_operands(Pass *pass, Value user) {
  for (Value at = user;
       at == user || pass->nodes[at].scope || pass->nodes[at].prim == PRIM_BLOCK_END; at++) {
    const Node *node = &pass->nodes[at];
    for (int i = 0; i < node->operand_count; i++) {
      Value operand = node->operands[i];
      if (!pass->notes[operand].is_lost) continue;
      if (!pass->remade[operand]) remake(pass, operand, user);
      pass->copies[operand] = pass->remade[operand];
    }
    if (at + 1 == (Value)pass->graph->node_count) break;
  }
}

static void copy_step(Pass *pass) {
  Builder *b = pass->b;
  for (Value at = 1; at < (Value)pass->graph->node_count; at++) take_notes(pass, at);
  for (Value at = 1; at < (Value)pass->graph->node_count && !builder_failed(b); at++) {
    const Node *node = &pass->nodes[at];
    if (at >= pass->turn && !b->scope && !pass->copies[at]) supply_operands(pass, at);
    if (pass->copies[at]) continue; /* a twin that was needed early */
    pass->copies[at] = emit_copy(b, *node, pass->copies);
    if (at < pass->turn && pass->saved[at].keeping == KEEPING_ON_HOST)
      pass->notes[at].on_host = emit(b, (NodeSpec){PRIM_TO_HOST, OPERANDS(pass->copies[at])});
  }
}

TtStatus graph_recompute(const Graph *graph, Value turn, const Saved *saved, Graph **out_graph) {
  Builder *b = builder_create(TT_PRECISION_HIGHEST);
  if (!b) return status_no_memory();
  size_t count = (size_t)graph->node_count, bytes = count * sizeof(Value);
  Pass pass = {b,
               graph,
               graph->nodes,
               turn,
               saved,
               builder_scratch(b, count * sizeof(Notes)),
               builder_scratch(b, bytes),
               builder_scratch(b, bytes),
               builder_scratch(b, bytes),
               builder_scratch(b, bytes)};
  if (!builder_failed(b)) copy_step(&pass);
  TtStatus status = finish_copy(b, graph, pass.copies, out_graph);
  builder_release(b);
  return status;
}
