/* XLA's CPU compiler copies a weight before updating it in place, unless the update depends on
 * everything that reads the weight. The gradient of the layer's input reads it, and the update does
 * not need that. So updates are made to depend on the last product of the backward pass. */
#include "ir/rewrite/rewrite.h"

static Value last_product(const Node *nodes, int count) {
  Value at = (Value)count - 1;
  while (at && (nodes[at].scope || !is_product(&nodes[at]))) at--;
  const Node *product = &nodes[at];
  return at && dtype_is(product->dtype, KIND_FLOAT) && node_numel(product) ? at : 0;
}

/* An int32 zero that is known only once x is. */
static Value zero_after(Builder *b, Value x) {
  Dims ones = dims_filled(rank_of(b, x), 1);
  Value first = ir_reshape(b, ir_slice(b, x, dims_filled(ones.count, 0), ones, ones), NO_DIMS);
  Value bits = ir_bitcast(b, ir_convert(b, first, TT_F32), TT_I32);
  return materialized(b, ir_and(b, bits, materialized(b, ir_int(b, TT_I32, 0))));
}

/* A float32 sum, from which subtracting zero changes no bit, or a bfloat16 made of bits. */
static bool can_wait(const Graph *graph, Value update) {
  const Node *node = &graph->nodes[update];
  if (node_numel(node) < MIN_ELEMENTS_TO_TUNE) return false;
  if (node->dtype == TT_BF16)
    return node->prim == PRIM_BITCAST && graph->nodes[node->operands[0]].prim == PRIM_CONVERT;
  return node->dtype == TT_F32 && (node->prim == PRIM_ADD || node->prim == PRIM_SUB);
}

static Value after_zero(Builder *b, Value update, Value zero) {
  if (dtype_of(b, update) == TT_F32) return ir_sub(b, update, ir_bitcast(b, zero, TT_F32));
  Value bits = ir_xor(b, ir_bitcast(b, update, TT_U16), ir_convert(b, zero, TT_U16));
  return ir_bitcast(b, bits, TT_BF16);
}

/* Marks the donated parameters whose updates are to wait, and tells whether there are any. */
static bool choose_weights(const Graph *graph, const int *donations, Value product,
                           bool *out_is_chosen) {
  for (const Node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
    for (int i = 0; !prim_facts[node->prim].kinds && i < node->operand_count; i++)
      if (node->operands[i] <= (Value)graph->parameter_count && node->prim != PRIM_CONVERT)
        out_is_chosen[node->operands[i]] = true;
  bool any = false;
  for (int i = 0; i < graph->parameter_count; i++) {
    Value update = donations[i] < 0 ? 0 : graph->outputs[donations[i]];
    out_is_chosen[1 + i] &= update > product && can_wait(graph, update);
    any |= out_is_chosen[1 + i];
  }
  return any;
}

static void delay_updates(Builder *b, const Graph *graph, const int *donations,
                          const bool *is_chosen, Value *outputs) {
  Value zero = zero_after(b, last_product(b->nodes.items, b->nodes.count));
  for (int i = 0; i < graph->parameter_count; i++)
    if (is_chosen[1 + i]) outputs[donations[i]] = after_zero(b, outputs[donations[i]], zero);
}

TtStatus order_updates_on_cpu(const Graph *graph, const int *donations, Graph **out_graph) {
  Value product = last_product(graph->nodes, graph->node_count);
  if (!product) return NULL;
  bool *is_chosen = memory_zeroed((size_t)graph->parameter_count + 1);
  if (!is_chosen) return status_no_memory();
  TtStatus status = NULL;
  if (choose_weights(graph, donations, product, is_chosen)) {
    Builder *b = builder_create(TT_PRECISION_HIGHEST);
    Value *outputs = b ? copy_into(b, graph, emit_node) : NULL;
    if (outputs && !builder_failed(b)) delay_updates(b, graph, donations, is_chosen, outputs);
    status =
        b ? builder_finish(b, outputs, graph->output_count, NULL, out_graph) : status_no_memory();
    if (b) builder_release(b);
  }
  memory_free(is_chosen);
  return status;
}
