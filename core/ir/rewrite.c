/* Replaces what a back end refuses or gets wrong by forms that it computes rightly. */
#include "ir/emit.h"

static Value emit_product(Builder *b, Node node, DType operand_dtype, DType dtype) {
  Value operands[2];
  for (int i = 0; i < 2; i++) operands[i] = ir_convert(b, node.operands[i], operand_dtype);
  node.operands = operands;
  node.dtype = dtype;
  return emit_node(b, node);
}

static Value place_anywhere(Builder *b, Node node) {
  bool is_product = node.prim == PRIM_DOT || node.prim == PRIM_CONVOLUTION;
  if (is_product && node.dtype == TT_BOOL)
    return ir_convert(b, emit_product(b, node, TT_I32, TT_I32), TT_BOOL);
  return emit_node(b, node);
}

static Value place_on_cpu(Builder *b, Node node) {
  bool is_product = node.prim == PRIM_DOT || node.prim == PRIM_CONVOLUTION;
  if (is_product && node.dtype != TT_BOOL) {
    DType wide = dtype_opmath(node.dtype);
    return ir_convert(b, emit_product(b, node, wide, wide), node.dtype);
  }
  return place_anywhere(b, node);
}

TtStatus rewrite_graph(const Graph *graph, Backend backend, Graph **out_graph) {
  Builder *b = builder_create(TT_PRECISION_HIGHEST);
  if (!b) return status_no_memory();
  Value *arguments = builder_scratch(b, graph->parameter_count * sizeof *arguments);
  Value *outputs = builder_scratch(b, graph->output_count * sizeof *outputs);
  if (arguments && outputs) {
    for (int i = 0; i < graph->parameter_count; i++)
      arguments[i] = emit_node(b, graph->nodes[1 + i]);
    copy_graph(b, graph, arguments, backend == BACKEND_CPU ? place_on_cpu : place_anywhere,
               outputs);
  }
  TtStatus status = builder_finish(b, outputs, graph->output_count, NULL, out_graph);
  builder_release(b);
  return status;
}
