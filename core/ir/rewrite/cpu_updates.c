/* XLA's CPU compiler copies a weight before updating it in place, unless the update depends on
 * everything that reads the weight. The gradient of the layer's input reads it, and the update does
 * not need that. So updates are made to depend on the last product of the backward pass. */
#include "ir/rewrite/rewrite.h"

static Value last_product(const Builder *b) {
  Value at = (Value)b->nodes.count - 1;
  while (at && (node_at(b, at).scope || !is_product(&b->nodes.items[at]))) at--;
  return at && dtype_is(dtype_of(b, at), KIND_FLOAT) && numel_of(b, at) ? at : 0;
}

/* A float32 zero that is known only once x is. */
static Value zero_after(Builder *b, Value x) {
  Dims ones = dims_filled(rank_of(b, x), 1);
  Value first = ir_reshape(b, ir_slice(b, x, dims_filled(ones.count, 0), ones, ones), NO_DIMS);
  Value bits = ir_bitcast(b, ir_convert(b, first, TT_F32), TT_I32);
  Value none = ir_and(b, bits, materialized(b, ir_int(b, TT_I32, 0)));
  return materialized(b, ir_bitcast(b, none, TT_F32));
}

/* Subtracting zero from such a result changes none of its bits. */
static bool is_sum(const Builder *b, Value x) {
  Node node = node_at(b, x);
  return node.dtype == TT_F32 && (node.prim == PRIM_ADD || node.prim == PRIM_SUB);
}

static void delay_updates(Builder *b, const Graph *graph, const int *donations, Value *outputs) {
  bool *is_weight = builder_scratch(b, (size_t)graph->parameter_count + 1);
  Value product = last_product(b), zero = 0;
  if (!is_weight || !product) return;
  for (const Node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
    for (int i = 0; !prim_facts[node->prim].kinds && i < node->operand_count; i++)
      if (node->operands[i] <= (Value)graph->parameter_count) is_weight[node->operands[i]] = true;
  for (int i = 0; i < graph->parameter_count; i++) {
    if (donations[i] < 0 || !is_weight[1 + i]) continue;
    Value *update = &outputs[donations[i]];
    if (*update < product || numel_of(b, *update) < MIN_ELEMENTS_TO_TUNE || !is_sum(b, *update))
      continue;
    if (!zero) zero = zero_after(b, product);
    *update = ir_sub(b, *update, zero);
  }
}

TtStatus order_updates_on_cpu(const Graph *graph, const int *donations, Graph **out_graph) {
  Builder *b = builder_create(TT_PRECISION_HIGHEST);
  if (!b) return status_no_memory();
  Value *outputs = copy_into(b, graph, emit_node);
  if (outputs && !builder_failed(b)) delay_updates(b, graph, donations, outputs);
  TtStatus status = builder_finish(b, outputs, graph->output_count, NULL, out_graph);
  builder_release(b);
  return status;
}
