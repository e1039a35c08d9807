#include "ir/rewrite/kernels.h"

#include <string.h>

#include "ir/emit/emit.h"

typedef enum Fate { KEPT, INLINED, DROPPED } Fate;

/* What is known of a node of the graph that is being copied. */
typedef struct Copy {
  Value value;
  Fate fate;     /* of a block's beginning and end, and of a case */
  Value end;     /* of a block that is dropped; for a case, of the branch that stands for it */
  Value kernel;  /* that a block offers */
  Callee callee; /* of a kernel */
} Copy;

typedef struct Pass {
  Builder *b;
  const Node *nodes;
  Copy *copies;
  const KernelSource *source;
} Pass;

bool graph_offers_kernels(const Graph *graph) {
  for (const Node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
    if (node->prim == PRIM_KERNEL) return true;
  return false;
}

static const char *kept_text(Builder *b, const char *text) {
  size_t bytes = strlen(text) + 1;
  char *copy = builder_scratch(b, bytes);
  return copy ? memcpy(copy, text, bytes) : NULL;
}

static bool find_callee(const Pass *pass, Value at) {
#define TUNED_NAME(NAME, name) name,
  static const char *const names[] = {TUNED_KERNELS(TUNED_NAME)};
#undef TUNED_NAME
  Builder *b = pass->b;
  const Node *node = &pass->nodes[at];
  if (!pass->source || node_number(node, PRECISION_LIST) != TT_PRECISION_MEDIUM) return false;
  if (!pass->source->find) return true;
  Value *values = join_values(b, node->operands, node->operand_count, NULL, 0);
  for (int i = 0; values && i < node->operand_count; i++) {
    const Node *operand = &pass->nodes[values[i]];
    values[i] = ir_full(b, operand->dtype, node_shape(operand), 0);
  }
  if (!values || b->error) return false;
  int results = result_count(pass->nodes, node), inputs = node->operand_count - results;
  KernelOffer offer = {.name = names[node_number(node, KERNEL_NAME)],
                       .options = node_list(node, KERNEL_OPTIONS),
                       .is_padded = node_number(node, KERNEL_IS_PADDED),
                       .b = b,
                       .values = values,
                       .input_count = inputs,
                       .result_count = results};
  Callee found = {0};
  builder_fail_with(b, pass->source->find(pass->source->context, &offer, &found));
  if (b->error || !found.definitions) return false;
  pass->copies[at].callee = (Callee){kept_text(b, found.symbol), kept_text(b, found.definitions),
                                     values + inputs, results};
  return !b->error;
}

/* A choice stays one only if the kernel was found, and the data decides whether it serves. */
static void settle_choice(const Pass *pass, Value at) {
  const Node *nodes = pass->nodes, *choice = &nodes[at], *index = &nodes[choice->operands[0]];
  Value kernel = pass->copies[nodes[choice->operands[1]].operands[0]].kernel;
  if (!kernel || choice->operand_count != 3) return;
  bool is_found = find_callee(pass, kernel);
  if (is_found && (index->prim != PRIM_CONSTANT || constant_bits(index))) return;
  Value taken = choice->operands[is_found ? 1 : 2], other = choice->operands[is_found ? 2 : 1];
  pass->copies[at] = (Copy){.fate = INLINED, .end = taken};
  pass->copies[taken].fate = pass->copies[nodes[taken].operands[0]].fate = INLINED;
  pass->copies[nodes[other].operands[0]] = (Copy){.fate = DROPPED, .end = other};
}

static Value copy_node(const Pass *pass, Value at) {
  Builder *b = pass->b;
  Node node = pass->nodes[at];
  if (node.prim == PRIM_RESULT && pass->copies[node.operands[0]].fate == INLINED) {
    const Node *branch = &pass->nodes[pass->copies[node.operands[0]].end];
    return pass->copies[branch->operands[1 + node_number(&node, 0)]].value;
  }
  Value *operands = join_values(b, node.operands, node.operand_count, NULL, 0);
  if (!operands) return 0;
  for (int i = 0; i < node.operand_count; i++) operands[i] = pass->copies[operands[i]].value;
  node.operands = operands;
  if (node.origin) b->origin = node.origin;
  const Callee *callee = &pass->copies[at].callee;
  if (!callee->definitions) return emit_node(b, node);
  int inputs = node.operand_count - callee->result_count;
  ir_call(b, callee, operands, inputs, operands + inputs);
  return b->error ? 0 : node_at(b, operands[inputs]).operands[0];
}

static void copy_settled(const Pass *pass, Value count) {
  for (Value at = 1; at < count; at++) {
    const Node *node = &pass->nodes[at];
    if (node->prim == PRIM_KERNEL) pass->copies[node->scope].kernel = at;
    if (node->prim == PRIM_CASE) settle_choice(pass, at);
  }
  for (Value at = 1; at < count && !pass->b->error; at++) {
    Copy *copy = &pass->copies[at];
    if (copy->fate == KEPT) copy->value = copy_node(pass, at);
    if (copy->fate == DROPPED) at = copy->end;
  }
}

TtStatus graph_choose_kernels(const Graph *graph, const KernelSource *source, Graph **out_graph) {
  *out_graph = NULL;
  if (!graph_offers_kernels(graph)) return NULL;
  Builder *b = builder_create(TT_PRECISION_HIGHEST);
  if (!b) return status_no_memory();
  Copy *copies = builder_scratch(b, (size_t)graph->node_count * sizeof *copies);
  Value *outputs = builder_scratch(b, (size_t)graph->output_count * sizeof *outputs);
  if (copies && outputs) {
    copy_settled(&(Pass){b, graph->nodes, copies, source}, (Value)graph->node_count);
    for (int i = 0; i < graph->output_count; i++) outputs[i] = copies[graph->outputs[i]].value;
  }
  TtStatus status = builder_finish(b, outputs, graph->output_count, NULL, out_graph);
  builder_release(b);
  return status;
}
