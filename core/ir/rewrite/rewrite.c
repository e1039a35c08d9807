/* Replaces what a back end refuses or gets wrong by forms that it computes rightly, so that rules
 * need not know which back end they serve. */
#include "ir/rewrite/rewrite.h"

#include <string.h>

#include "ir/memory/unpacking.h"
#include "ir/rewrite/kernels.h"

Value emit_on(Builder *b, Node node, const Value *operands) {
  node.operands = operands;
  node.dtype = dtype_of(b, operands[0]);
  return emit_node(b, node);
}

Value compute_in(Builder *b, Node node, DType dtype) {
  Value operands[2] = {0};
  for (int i = 0; i < node.operand_count; i++) operands[i] = ir_convert(b, node.operands[i], dtype);
  return ir_convert(b, emit_on(b, node, operands), node.dtype);
}

/* XLA expands these in the operand's own dtype, rounding at each step, or not at all. */
static bool is_expanded(Prim prim) {
  const PrimFacts *facts = &prim_facts[prim];
  return prim == PRIM_LOGISTIC ||
         (facts->kinds && prim != PRIM_NEXT_AFTER && !strncmp(facts->mlir_name, "chlo.", 5));
}

Prim plain_combiner(Builder *b, const Node *node) {
  if (node->prim != PRIM_RESULT) return PRIM_POISON;
  Node op = node_at(b, node->operands[0]);
  if (op.prim != PRIM_REDUCE) return PRIM_POISON;
  Node body = node_at(b, op.operands[op.operand_count - 1]);
  if (body.prim != PRIM_COMBINER) return PRIM_POISON;
  Prim combiner = (Prim)node_number(&body, COMBINER_PRIM);
  return op.operands[1] == ir_identity(b, combiner, node->dtype) ? combiner : PRIM_POISON;
}

/* One code generator's erf levels off short of 1, and then gelu(-1e4) is -1e-3. */
static Value saturating_erf(Builder *b, Node node) {
  const double levels_off = 3.7439;
  Value x = ir_convert(b, node.operands[0], TT_F32), y = emit_on(b, node, &x);
  y = ir_select(b, ir_ge(b, x, ir_like(b, x, levels_off)), ir_like(b, x, 1), y);
  y = ir_select(b, ir_le(b, x, ir_like(b, x, -levels_off)), ir_like(b, x, -1), y);
  return ir_convert(b, y, node.dtype);
}

/* In real products, which can be pinned. Or z * conj(z) would have an imaginary part. */
static Value complex_product(Builder *b, Value x, Value y) {
  Value xr = ir_real(b, x), xi = ir_imag(b, x), yr = ir_real(b, y), yi = ir_imag(b, y);
  Value real = ir_sub(b, ir_mul(b, xr, yr), ir_mul(b, xi, yi));
  return ir_complex(b, real, ir_add(b, ir_mul(b, xr, yi), ir_mul(b, xi, yr)));
}

Value place_anywhere(Builder *b, Node node) {
  if (node.prim == PRIM_KERNEL) return builder_fail(b, TT_INTERNAL, "a kernel has no plain form");
  if (node.prim == PRIM_ERF && node.dtype != TT_F64) return saturating_erf(b, node);
  if (node.prim == PRIM_MUL && dtype_is(node.dtype, KIND_COMPLEX))
    return complex_product(b, node.operands[0], node.operands[1]);
  if (rewrites_for_speed() && dtype_is(node.dtype, KIND_FLOAT) &&
      plain_combiner(b, &node) == PRIM_ADD) {
    Node sum = node_at(b, node.operands[0]);
    Value pick = sum_as_pick(b, sum.operands[0], node_list(&sum, 0));
    if (pick) return pick;
  }
  if (is_product(&node) && node.dtype == TT_BOOL) return compute_in(b, node, TT_I32);
  if (is_expanded(node.prim)) return compute_in(b, node, dtype_opmath(node.dtype));
  return emit_node(b, node);
}

TtStatus rewrite_with(const Graph *graph, Place *place, Graph **out_graph) {
  return rewrite_under(TT_PRECISION_HIGHEST, graph, place, out_graph);
}

Value *copy_into(Builder *b, const Graph *graph, Place *place) {
  Value *arguments = builder_scratch(b, graph->parameter_count * sizeof *arguments);
  Value *outputs = builder_scratch(b, graph->output_count * sizeof *outputs);
  if (arguments && outputs) {
    for (int i = 0; i < graph->parameter_count; i++)
      arguments[i] = emit_node(b, graph->nodes[1 + i]);
    copy_graph(b, graph, arguments, place, outputs);
  }
  return outputs;
}

TtStatus rewrite_under(TtPrecision precision, const Graph *graph, Place *place, Graph **out_graph) {
  Builder *b = builder_create(precision);
  if (!b) return status_no_memory();
  Value *outputs = copy_into(b, graph, place);
  TtStatus status = builder_finish(b, outputs, graph->output_count, NULL, out_graph);
  builder_release(b);
  return status;
}

TtStatus rewrite_graph(const Graph *graph, Backend backend, const int *donations,
                       Graph **out_graph) {
  static Place *const places[] = {
      [BACKEND_CPU] = place_on_cpu, [BACKEND_TPU] = place_on_tpu, [BACKEND_OTHER] = place_anywhere};
  Graph *plain = NULL, *late = NULL, *placed = NULL, *ordered = NULL;
  TRY(graph_choose_kernels(graph, NULL, &plain));
  if (plain) graph = plain;
  TtStatus status = NULL;
  /* The CPU's compiler starts all that it can at once. So the forward pass waits too. */
  if (backend == BACKEND_CPU && is_enabled(TT_OPTIMIZE_RECOMPUTE))
    status = graph_unpack_late(graph, 0, &late);
  if (!status) status = rewrite_with(late ? late : graph, places[backend], &placed);
  if (!status && backend == BACKEND_CPU && donations && rewrites_for_speed())
    status = order_updates_on_cpu(placed, donations, &ordered);
  if (!status) status = pin_results(ordered ? ordered : placed, backend, out_graph);
  graph_release(ordered);
  graph_release(plain);
  graph_release(late);
  graph_release(placed);
  return status;
}
