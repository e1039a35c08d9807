/* Whole graphs: finishing, copying and verifying them. */
#include "ir/emit/emit.h"

void graph_release(Graph *graph) {
  if (!graph) return;
  memory_free(graph->nodes);
  arena_deinitialize(&graph->arena);
  memory_free(graph);
}

int graph_node_count(const Graph *graph) { return graph->node_count - 1; }
int graph_parameter_count(const Graph *graph) { return graph->parameter_count; }
int graph_output_count(const Graph *graph) { return graph->output_count; }

bool graph_gives_zeros(const Graph *graph) {
  const Node *node = &graph->nodes[graph->outputs[0]];
  while (node->prim == PRIM_BROADCAST || node->prim == PRIM_RESHAPE || node->prim == PRIM_TRANSPOSE)
    node = &graph->nodes[node->operands[0]];
  bool is_zero = node->prim == PRIM_CONSTANT;
  for (int i = 0; is_zero && i < node->word_count; i++) is_zero = !node->words[i];
  return is_zero;
}

bool graph_uses_precision(const Graph *graph) {
  for (const Node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
    if ((node->prim == PRIM_DOT || node->prim == PRIM_CONVOLUTION) &&
        node_list(node, PRECISION_LIST).at[1])
      return true;
  return false;
}

/* ---- Copying ---- */

/* `copies` comes with the parameters filled in. Without `is_live`, every node is. */
static void copy_nodes(Builder *b, const Node *nodes, int count, const bool *is_live, Place *place,
                       Value *copies) {
  VECTOR(Value) operands = {0};
  for (int value = 1; value < count && !b->error; value++) {
    Node node = nodes[value];
    if (node.prim == PRIM_PARAMETER || (is_live && !is_live[value])) continue;
    if (!VECTOR_RESERVE(&operands, node.operand_count)) {
      builder_fail_with(b, status_no_memory());
      break;
    }
    for (int i = 0; i < node.operand_count; i++) operands.items[i] = copies[node.operands[i]];
    node.operands = operands.items;
    if (node.origin) b->origin = node.origin;
    if (is_live) b->member = node.member; /* the same graph is being finished */
    copies[value] = place(b, node);
  }
  VECTOR_FREE(&operands);
}

static void bind_arguments(Builder *b, const Graph *graph, const Value *arguments, Value *copies) {
  for (int i = 0; i < graph->parameter_count; i++) {
    Node given = node_at(b, arguments[i]);
    const Node *wanted = &graph->nodes[1 + i];
    copies[1 + i] = arguments[i];
    if (!same_type(&given, wanted))
      builder_fail(b, TT_INTERNAL, "argument %d of a graph is %s%s, and should be %s%s", i,
                   dtype_name(given.dtype), dims_text(node_shape(&given)).text,
                   dtype_name(wanted->dtype), dims_text(node_shape(wanted)).text);
  }
}

void copy_graph(Builder *b, const Graph *graph, const Value *arguments, Place *place,
                Value *out_outputs) {
  Value *copies = memory_zeroed(graph->node_count * sizeof *copies);
  if (copies) {
    bind_arguments(b, graph, arguments, copies);
    copy_nodes(b, graph->nodes, graph->node_count, NULL, place, copies);
  } else {
    builder_fail_with(b, status_no_memory());
  }
  for (int i = 0; i < graph->output_count; i++)
    out_outputs[i] = copies && !b->error ? copies[graph->outputs[i]] : 0;
  memory_free(copies);
}

/* A window that fills an axis can only start at zero there, and a compiler does better when told.
 * This is no fold, since it would give an op a structure for each set of such axes. */
static Value emit_with_known_starts(Builder *b, Node node) {
  bool is_update = node.prim == PRIM_DYNAMIC_UPDATE;
  if (!is_update && node.prim != PRIM_DYNAMIC_SLICE) return emit_node(b, node);
  Value *operands = join_values(b, node.operands, node.operand_count, NULL, 0);
  if (!operands) return 0;
  Dims whole = shape_of(b, operands[0]);
  Dims window = is_update ? shape_of(b, operands[1]) : node_shape(&node);
  Value *starts = operands + 1 + is_update;
  for (int i = 0; i < whole.count; i++)
    if (whole.at[i] == window.at[i]) starts[i] = ir_int(b, dtype_of(b, starts[i]), 0);
  node.operands = operands;
  return emit_node(b, node);
}

void ir_inline(Builder *b, const Graph *graph, const Value *arguments, Value *out_outputs) {
  copy_graph(b, graph, arguments, emit_with_known_starts, out_outputs);
}

Value emit_copy(Builder *b, Node node, const Value *copies) {
  Value *operands = join_values(b, node.operands, node.operand_count, NULL, 0);
  if (!operands) return 0;
  for (int i = 0; i < node.operand_count; i++) operands[i] = copies[operands[i]];
  node.operands = operands;
  if (node.origin) b->origin = node.origin;
  return emit_node(b, node);
}

TtStatus finish_copy(Builder *b, const Graph *graph, const Value *copies, Graph **out_graph) {
  Value *outputs = join_values(b, graph->outputs, graph->output_count, NULL, 0);
  for (int i = 0; outputs && i < graph->output_count; i++) outputs[i] = copies[outputs[i]];
  return builder_finish(b, outputs, graph->output_count, NULL, out_graph);
}

/* ---- Finishing ---- */

static TtStatus check_outputs(const Node *nodes, int node_count, const Value *outputs, int count) {
  for (int i = 0; i < count; i++)
    if (!outputs[i] || outputs[i] >= (Value)node_count || nodes[outputs[i]].scope ||
        nodes[outputs[i]].dtype == TT_NO_DTYPE)
      return status_create(TT_INTERNAL, "output %d is not a tensor at the graph's top level", i);
  return NULL;
}

static void mark_live(const Builder *b, const Value *outputs, int output_count, bool *is_live) {
  for (int i = 0; i < output_count; i++) is_live[outputs[i]] = true;
  for (int value = b->nodes.count - 1; value > 0; value--) {
    const Node *node = &b->nodes.items[value];
    if (node->prim == PRIM_ARGUMENT) is_live[value] = is_live[node->scope];
    if (!is_live[value]) continue;
    for (int i = 0; i < node->operand_count; i++) is_live[node->operands[i]] = true;
  }
}

static void copy_live(Builder *compact, const Builder *b, const bool *is_live, bool *out_kept,
                      Value *copies) {
  for (int value = 1, parameter = 0; value < b->nodes.count; value++) {
    if (b->nodes.items[value].prim != PRIM_PARAMETER) continue;
    if (out_kept) out_kept[parameter++] = is_live[value];
    if (!out_kept || is_live[value]) copies[value] = append_node(compact, b->nodes.items[value]);
  }
  copy_nodes(compact, b->nodes.items, b->nodes.count, is_live, append_node, copies);
}

/* Moves the nodes of a builder that holds no dead ones into a graph. */
static TtStatus take_graph(Builder *compact, const Value *copies, const Value *outputs,
                           int output_count, Graph **out_graph) {
  Value *copied = builder_scratch(compact, output_count * sizeof *copied);
  if (compact->error) return status_copy(compact->error);
  Graph *graph = memory_allocate(sizeof *graph);
  if (!graph) return status_no_memory();
  for (int i = 0; i < output_count; i++) copied[i] = copies[outputs[i]];
  *graph = (Graph){.nodes = compact->nodes.items,
                   .node_count = compact->nodes.count,
                   .parameter_count = compact->parameter_count,
                   .outputs = copied,
                   .output_count = output_count,
                   .arena = compact->arena};
  compact->nodes.items = NULL;
  compact->arena = (Arena){0};
  *out_graph = graph;
  return NULL;
}

TtStatus builder_finish(Builder *b, const Value *outputs, int output_count, bool *out_kept,
                        Graph **out_graph) {
  *out_graph = NULL;
  if (b->scope) builder_fail(b, TT_INTERNAL, "a block was begun and not ended");
  if (b->error) return status_copy(b->error);
  TRY(check_outputs(b->nodes.items, b->nodes.count, outputs, output_count));
  bool *is_live = memory_zeroed(b->nodes.count * sizeof *is_live);
  Value *copies = memory_zeroed(b->nodes.count * sizeof *copies);
  Builder *compact = builder_create(b->precision);
  TtStatus status = is_live && copies && compact ? NULL : status_no_memory();
  if (!status) {
    mark_live(b, outputs, output_count, is_live);
    copy_live(compact, b, is_live, out_kept, copies);
    status = take_graph(compact, copies, outputs, output_count, out_graph);
  }
  builder_release(compact);
  memory_free(copies);
  memory_free(is_live);
  return status;
}

/* ---- Verifying ---- */

/* `scope` is the block that is open at this place in the array. */
static bool is_in_place(const Graph *graph, Value value, Value scope) {
  const Node *nodes = graph->nodes, *node = &nodes[value];
  if ((node->prim == PRIM_PARAMETER) != (value <= (Value)graph->parameter_count)) return false;
  if (node->prim == PRIM_BLOCK_END)
    return scope && node->operand_count && node->operands[0] == scope &&
           node->scope == nodes[scope].scope;
  bool is_argument = scope && value - scope <= node_number(&nodes[scope], BEGIN_ARITY);
  return node->scope == scope && is_argument == (node->prim == PRIM_ARGUMENT);
}

static TtStatus verify_node(const Graph *graph, Value value, Value scope) {
  const Node *node = &graph->nodes[value];
  if (!is_in_place(graph, value, scope)) return status_create(TT_INTERNAL, "it is out of place");
  Type type;
  TtStatus status = infer_type(graph->nodes, (int)value, node, &type);
  if (status) {
    TtStatus internal = status_create(TT_INTERNAL, "%s", tt_status_message(status));
    tt_status_free(status);
    return internal;
  }
  if (type.dtype == node->dtype && dims_equal(type.shape, node_shape(node))) return NULL;
  return status_create(TT_INTERNAL, "its type should be %s%s", dtype_name(type.dtype),
                       dims_text(type.shape).text);
}

TtStatus graph_verify(const Graph *graph) {
  Value scope = 0;
  for (Value value = 1; value < (Value)graph->node_count; value++) {
    TRY(status_prefix(verify_node(graph, value, scope), "node %u of the graph", value));
    const Node *node = &graph->nodes[value];
    scope = node->prim == PRIM_BLOCK_BEGIN ? value : node->scope;
  }
  if (scope) return status_create(TT_INTERNAL, "a block of the graph has no end");
  return check_outputs(graph->nodes, graph->node_count, graph->outputs, graph->output_count);
}
