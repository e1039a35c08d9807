#include "ir/rewrite/variants.h"

#include <string.h>

#include "ir/rewrite/kernels.h"
#include "ir/rewrite/rewrite.h"

TtStatus graph_known_part(const Graph *graph, bool (*is_wanted)(DType, int64_t elements),
                          bool *flags, Graph **out_graph) {
  Builder *b = builder_create(TT_PRECISION_HIGHEST);
  if (!b) return status_no_memory();
  int parameters = graph->parameter_count, count = 0;
  bool *is_known = builder_scratch(b, (size_t)graph->node_count);
  Value *values = builder_scratch(b, ((size_t)parameters + graph->output_count) * sizeof *values);
  Value *outputs = values ? values + parameters : NULL;
  for (int value = 1; is_known && value < graph->node_count; value++) {
    const Node *node = &graph->nodes[value];
    is_known[value] = value <= parameters ? flags[value - 1] : is_wanted(TT_I32, node_numel(node));
    for (int i = 0; i < node->operand_count; i++) is_known[value] &= is_known[node->operands[i]];
  }
  if (is_known && values) {
    for (int i = 0; i < parameters; i++) values[i] = emit_node(b, graph->nodes[1 + i]);
    copy_graph(b, graph, values, append_node, outputs);
    for (int i = 0; i < graph->output_count; i++) {
      const Node *output = &graph->nodes[graph->outputs[i]];
      flags[parameters + i] =
          is_known[graph->outputs[i]] && is_wanted(output->dtype, node_numel(output));
      if (flags[parameters + i]) outputs[count++] = outputs[i];
    }
  }
  TtStatus status = builder_finish(b, outputs, count, flags, out_graph);
  builder_release(b);
  return status;
}

Value emit_at_precision(Builder *b, Node product, TtPrecision precision) {
  int64_t *words = builder_scratch(b, (size_t)product.word_count * sizeof *words);
  if (!words) return 0;
  memcpy(words, product.words, (size_t)product.word_count * sizeof *words);
  words[1] = precision; /* the first item of the first list */
  product.words = words;
  return emit_node(b, product);
}

static Value place_at_builders_precision(Builder *b, Node node) {
  bool is_governed =
      (is_product(&node) || node.prim == PRIM_KERNEL) && node_list(&node, PRECISION_LIST).at[1];
  return is_governed ? emit_at_precision(b, node, b->precision) : emit_node(b, node);
}

TtStatus graph_at_precision(const Graph *graph, TtPrecision precision, Graph **out_graph) {
  return rewrite_under(precision, graph, place_at_builders_precision, out_graph);
}

static Value place_for_pricing(Builder *b, Node node) {
  return node.prim == PRIM_KERNEL ? emit_node(b, node) : place_on_tpu(b, node);
}

TtStatus graph_as_on_tpu(const Graph *graph, bool has_tuned_kernels, Graph **out_graph) {
  Graph *chosen = NULL;
  TRY(graph_choose_kernels(graph, has_tuned_kernels ? &(KernelSource){0} : NULL, &chosen));
  TtStatus status = rewrite_with(chosen ? chosen : graph, place_for_pricing, out_graph);
  graph_release(chosen);
  return status;
}
