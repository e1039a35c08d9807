/* Prints a graph as StableHLO, in MLIR's generic form, which changes least between releases.
 * A value is named by its index, and a finished graph has no gaps. */
#include <string.h>

#include "base/text.h"
#include "ir/collectives.h"
#include "ir/emit/emit.h"

typedef struct Printer {
  Text text;
  const Node *nodes;
  const char *const *names;
} Printer;

static void put(Printer *p, const char *string) { text_append(&p->text, string); }
static void put_int(Printer *p, int64_t number) { text_append_int(&p->text, number); }

static void put_comma(Printer *p, int64_t position) {
  if (position) put(p, ", ");
}

static void put_type(Printer *p, DType dtype, const int64_t *sizes, int rank) {
  put(p, "tensor<");
  for (int i = 0; i < rank; i++) {
    put_int(p, sizes[i]);
    put(p, "x");
  }
  put(p, dtype_mlir_name(dtype));
  put(p, ">");
}

static void put_type_of(Printer *p, const Node *node) {
  put_type(p, node->dtype, node->sizes, node->rank);
}

static void put_value(Printer *p, Value value) {
  const Node *node = &p->nodes[value];
  put(p, "%");
  put_int(p, node->prim == PRIM_RESULT ? node->operands[0] : value);
  if (node->prim != PRIM_RESULT) return;
  put(p, "#");
  put_int(p, node_number(node, 0));
}

static void put_values(Printer *p, const Value *values, int count) {
  put(p, "(");
  for (int i = 0; i < count; i++) {
    put_comma(p, i);
    put_value(p, values[i]);
  }
  put(p, ")");
}

static void put_types(Printer *p, const Value *values, int count) {
  put(p, "(");
  for (int i = 0; i < count; i++) {
    put_comma(p, i);
    put_type_of(p, &p->nodes[values[i]]);
  }
  put(p, ")");
}

static void put_declaration(Printer *p, Value value) {
  put_value(p, value);
  put(p, ": ");
  put_type_of(p, &p->nodes[value]);
}

/* ---- Constants ---- */

static void put_hex_byte(Printer *p, uint8_t byte) {
  static const char digits[] = "0123456789ABCDEF";
  text_append_bytes(&p->text, (char[]){digits[byte >> 4], digits[byte & 15]}, 2);
}

/* Floats go as their bits, so that none is rounded. Booleans go by name, because MLIR's raw form of
 * them differs between releases. */
static void put_elements(Printer *p, const Node *node) {
  const uint8_t *bytes = (const uint8_t *)node->words;
  int64_t size = node_numel(node) * dtype_bytes(node->dtype);
  if (!size) return;
  if (node->dtype == TT_BOOL) {
    if (node->rank) put(p, "[");
    for (int64_t i = 0; i < size; i++) {
      put_comma(p, i);
      put(p, bytes[i] ? "true" : "false");
    }
    if (node->rank) put(p, "]");
  } else if (!node->rank && dtype_is(node->dtype, KIND_REAL)) {
    put(p, "0x");
    while (size) put_hex_byte(p, bytes[--size]);
  } else {
    put(p, "\"0x");
    for (int64_t i = 0; i < size; i++) put_hex_byte(p, bytes[i]);
    put(p, "\"");
  }
}

/* ---- Attributes ---- */

/* A hole is $, a letter for its format (see put_hole), and the place of its list in the node. */
static const char *const attribute_forms[PRIM_COUNT] = {
#define COMPARE_FORM(NAME, ...) \
  [PRIM_##NAME] = "comparison_direction = #stablehlo<comparison_direction $N0>$C0",
    [PRIM_CONSTANT] = "value = $D0",
    [PRIM_IOTA] = "iota_dimension = $I0 : i64",
    [PRIM_TRANSPOSE] = "permutation = $A0",
    [PRIM_BROADCAST] = "broadcast_dimensions = $A0",
    [PRIM_SLICE] = "start_indices = $A0, limit_indices = $A1, strides = $A2",
    [PRIM_CONCAT] = "dimension = $I0 : i64",
    [PRIM_REVERSE] = "dimensions = $A0",
    [PRIM_PAD] = "edge_padding_low = $A0, edge_padding_high = $A1, interior_padding = $A2",
    [PRIM_DYNAMIC_SLICE] = "slice_sizes = $A0",
    [PRIM_DOT] = ("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [$I1], "
                  "rhs_batching_dimensions = [$I2], lhs_contracting_dimensions = [$I3], "
                  "rhs_contracting_dimensions = [$I4]>, precision_config = [$P0, $P0]"),
    [PRIM_CONVOLUTION] = ("dimension_numbers = #stablehlo.conv<$L8>, window_strides = $A1, "
                          "padding = $W2, lhs_dilation = $A4, rhs_dilation = $A5, "
                          "feature_group_count = $I6 : i64, batch_group_count = $I7 : i64, "
                          "precision_config = [$P0, $P0]"),
    [PRIM_REDUCE] = "dimensions = $A0",
    [PRIM_REDUCE_WINDOW] = ("window_dimensions = $A0, window_strides = $A1, padding = $W2, "
                            "base_dilations = $A4, window_dilations = $A5"),
    [PRIM_SORT] = "dimension = $I0 : i64, is_stable = true",
    [PRIM_TOP_K] = "k = $I0 : i64",
    [PRIM_GATHER] = ("dimension_numbers = #stablehlo.gather<offset_dims = [$I0], "
                     "collapsed_slice_dims = [$I1], operand_batching_dims = [$I2], "
                     "start_indices_batching_dims = [$I3], start_index_map = [$I4], "
                     "index_vector_dim = $I5>, indices_are_sorted = $B7, slice_sizes = $A8"),
    [PRIM_SCATTER] =
        ("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [$I0], "
         "inserted_window_dims = [$I1], input_batching_dims = [$I2], "
         "scatter_indices_batching_dims = [$I3], scatter_dims_to_operand_dims = [$I4], "
         "index_vector_dim = $I5>, unique_indices = $B6, indices_are_sorted = $B7"),
    [PRIM_CALL] = "callee = @$S0",
    [PRIM_LAYOUT] = ("call_target_name = \"LayoutConstraint\", operand_layouts = $O0, "
                     "result_layouts = $O0"),
#define PLACED_IN(memory)                                                       \
  ("call_target_name = \"annotate_device_placement\", has_side_effect = true, " \
   "mhlo.frontend_attributes = {_xla_buffer_placement = \"" memory "\"}")
    [PRIM_TO_HOST] = PLACED_IN("pinned_host"),
    [PRIM_TO_DEVICE] = PLACED_IN("device"),
#undef PLACED_IN
    [PRIM_FFT] = "fft_type = #stablehlo<fft_type $F0>, fft_length = $A1",
    [PRIM_ALL_REDUCE] = "replica_groups = $G0",
    [PRIM_REDUCE_SCATTER] = "scatter_dimension = 0 : i64, replica_groups = $G0",
    [PRIM_ALL_GATHER] = "all_gather_dim = 0 : i64, replica_groups = $G0",
    [PRIM_ALL_TO_ALL] = ("split_dimension = 0 : i64, concat_dimension = 0 : i64, "
                         "split_count = $I0 : i64, replica_groups = $G0"),
    [PRIM_PERMUTE] = "source_target_pairs = $G0",
    [PRIM_TRIANGULAR_SOLVE] = ("left_side = $B0, lower = $B1, unit_diagonal = $B2, "
                               "transpose_a = #stablehlo<transpose NO_TRANSPOSE>"),
    COMPARE_PRIMS(COMPARE_FORM)
#undef COMPARE_FORM
};

static void put_items(Printer *p, Dims list) {
  for (int i = 0; i < list.count; i++) {
    put_comma(p, i);
    put_int(p, list.at[i]);
  }
}

static void put_array(Printer *p, Dims list) {
  put(p, list.count ? "array<i64: " : "array<i64");
  put_items(p, list);
  put(p, ">");
}

static void put_padding(Printer *p, Dims low, Dims high) {
  put(p, "dense<");
  for (int i = 0; i < low.count; i++) {
    put(p, i ? ", [" : "[[");
    put_items(p, DIMS(low.at[i], high.at[i]));
    put(p, i + 1 < low.count ? "]" : "]]");
  }
  put(p, "> : ");
  put_type(p, TT_I64, (int64_t[]){low.count, 2}, 2);
}

/* `letters` name the two axes that are not spatial. */
static void put_layout(Printer *p, Dims layout, const char *letters, const char *after) {
  Dims roles = dims_inverse(layout);
  put(p, "[");
  for (int i = 0; i < roles.count; i++) {
    put_comma(p, i);
    if (roles.at[i] < 2)
      text_append_bytes(&p->text, &letters[roles.at[i]], 1);
    else
      put_int(p, roles.at[i] - 2);
  }
  put(p, after);
}

/* It should follow from the operands, but without it MLIR folds constants as if unsigned. */
static void put_comparison_type(Printer *p, const Node *node) {
  if (!node->operand_count) return; /* a combiner, which has no constants to fold */
  if (dtype_is(p->nodes[node->operands[0]].dtype, KIND_SIGNED))
    put(p, ", compare_type = #stablehlo<comparison_type SIGNED>");
}

static void put_replica_groups(Printer *p, const Node *node) {
  int64_t size = node_number(node, COLLECTIVE_SIZE), count = 0;
  const int64_t *members = collective_members(node, &count);
  int64_t groups = count ? count / size : 1;
  for (int64_t group = 0; group < groups; group++) {
    put(p, group ? "], [" : "dense<[[");
    for (int64_t i = 0; i < size; i++) {
      put_comma(p, i);
      put_int(p, count ? members[group * size + i] : i);
    }
  }
  put(p, "]]> : ");
  put_type(p, TT_I64, (int64_t[]){groups, size}, 2);
}

static void put_axis_order(Printer *p, Dims minor_to_major) {
  put(p, "[dense<[");
  put_items(p, minor_to_major);
  text_format(&p->text, "]> : tensor<%dxindex>]", minor_to_major.count);
}

static void put_hole(Printer *p, const Node *node, char format, int list) {
  static const char *const fft_kinds[] = {"FFT", "IFFT", "RFFT", "IRFFT"};
  static const char *const precisions[] = {[TT_PRECISION_HIGHEST] = "#stablehlo<precision HIGHEST>",
                                           [TT_PRECISION_HIGH] = "#stablehlo<precision HIGH>",
                                           [TT_PRECISION_MEDIUM] = "#stablehlo<precision DEFAULT>"};
  switch (format) {
    case 'A': put_array(p, node_list(node, list)); break;
    case 'B': put(p, node_number(node, list) ? "true" : "false"); break;
    case 'C': put_comparison_type(p, node); break;
    case 'F': put(p, fft_kinds[node_number(node, list)]); break;
    case 'G': put_replica_groups(p, node); break;
    case 'I': put_items(p, node_list(node, list)); break;
    case 'N': put(p, prim_facts[node->prim].name); break;
    case 'O': put_axis_order(p, node_list(node, list)); break;
    case 'P': put(p, precisions[node_number(node, list)]); break;
    case 'S': put(p, call_symbol(node)); break;
    case 'W': put_padding(p, node_list(node, list), node_list(node, list + 1)); break;
    case 'L':
      put_layout(p, node_list(node, list), "bf", "]x");
      put_layout(p, node_list(node, list + 1), "oi", "]->");
      put_layout(p, node_list(node, list + 2), "bf", "]");
      break;
    default:
      put(p, "dense<");
      put_elements(p, node);
      put(p, "> : ");
      put_type_of(p, node);
  }
}

static void put_attributes(Printer *p, const Node *node) {
  const char *form = attribute_forms[node->prim];
  if (!form) return;
  put(p, " {");
  for (const char *hole; (hole = strchr(form, '$')); form = hole + 3) {
    text_append_bytes(&p->text, form, hole - form);
    put_hole(p, node, hole[1], hole[2] - '0');
  }
  put(p, form);
  put(p, "}");
}

/* ---- Ops and blocks ---- */

static void put_nodes(Printer *p, Value scope, Value end);

static void put_op_name(Printer *p, const char *name) {
  put(p, "\"");
  put(p, name);
  put(p, "\"");
}

static void put_return(Printer *p, const char *name, const Value *values, int count) {
  put_op_name(p, name);
  put_values(p, values, count);
  put(p, " : ");
  put_types(p, values, count);
  put(p, " -> ()\n");
}

static void put_combiner(Printer *p, const Node *block) {
  Prim prim = (Prim)node_number(block, COMBINER_PRIM);
  const char *taken = dtype_mlir_name(block_argument(p->nodes, block, 0).dtype);
  const char *given = dtype_mlir_name(block_result(p->nodes, block, 0).dtype);
  text_format(&p->text, "^bb0(%%x: tensor<%s>, %%y: tensor<%s>):\n", taken, taken);
  if (prim != SCATTER_REPLACE) {
    text_format(&p->text, "%%z = \"%s\"(%%x, %%y)", prim_facts[prim].mlir_name);
    put_attributes(p, &(Node){.prim = prim});
    text_format(&p->text, " : (tensor<%s>, tensor<%s>) -> tensor<%s>\n", taken, taken, given);
  }
  text_format(&p->text, "\"stablehlo.return\"(%s) : (tensor<%s>) -> ()\n",
              prim == SCATTER_REPLACE ? "%y" : "%z", given);
}

static void put_block(Printer *p, Value end) {
  const Node *block = &p->nodes[end];
  Value begin = block->operands[0];
  put(p, "^bb0(");
  for (int i = 0; i < block_arity(p->nodes, block); i++) {
    put_comma(p, i);
    put_declaration(p, begin + 1 + i);
  }
  put(p, "):\n");
  put_nodes(p, begin, end);
  put_return(p, "stablehlo.return", block->operands + 1, block->operand_count - 1);
}

static void put_blocks(Printer *p, const Value *blocks, int count) {
  for (int i = 0; i < count; i++) {
    put(p, i ? ", {\n" : " ({\n");
    if (p->nodes[blocks[i]].prim == PRIM_COMBINER)
      put_combiner(p, &p->nodes[blocks[i]]);
    else
      put_block(p, blocks[i]);
    put(p, i + 1 < count ? "}" : "})");
  }
}

static void put_result_types(Printer *p, const Node *node, int count) {
  put(p, "(");
  for (int i = 0; i < count; i++) {
    Type type = node_result_type(p->nodes, node, i);
    put_comma(p, i);
    put_type(p, type.dtype, type.shape.at, type.shape.count);
  }
  put(p, ")");
}

static void put_location(Printer *p, const char *name) {
  put(p, " loc(\"");
  for (; *name; name++) {
    bool is_plain = *name >= ' ' && *name <= '~' && *name != '"' && *name != '\\';
    text_append_bytes(&p->text, is_plain ? name : "\\", 1);
    if (!is_plain) put_hex_byte(p, (uint8_t)*name);
  }
  put(p, "\")");
}

static void put_op(Printer *p, Value value) {
  const Node *node = &p->nodes[value];
  int tensors = tensor_operand_count(node), results = result_count(p->nodes, node);
  put_value(p, value);
  if (results) {
    put(p, ":");
    put_int(p, results);
  }
  put(p, " = ");
  put_op_name(p, prim_facts[node->prim].mlir_name);
  put_values(p, node->operands, tensors);
  if (tensors < node->operand_count)
    put_blocks(p, node->operands + tensors, node->operand_count - tensors);
  put_attributes(p, node);
  put(p, " : ");
  put_types(p, node->operands, tensors);
  put(p, " -> ");
  if (results)
    put_result_types(p, node, results);
  else
    put_type_of(p, node);
  if (p->names && node->origin) put_location(p, p->names[node->origin - 1]);
  if (is_collective(node->prim))
    text_format(&p->text, " // collective %d", (int)node_number(node, COLLECTIVE_ORDINAL));
  put(p, "\n");
}

/* The blocks within a scope are printed inside the ops that use them. */
static void put_nodes(Printer *p, Value scope, Value end) {
  for (Value value = scope + 1; value < end; value++)
    if (p->nodes[value].scope == scope && prim_facts[p->nodes[value].prim].mlir_name)
      put_op(p, value);
}

static void put_donation(Printer *p, int donation) {
  if (donation == DONATED_TO_ANY) put(p, " {jax.buffer_donor = true}");
  if (donation >= 0) text_format(&p->text, " {tf.aliasing_output = %d : i32}", donation);
}

static bool is_first_call(const Node *nodes, const Node *call) {
  for (const Node *node = call - 1; node > nodes; node--)
    if (node->prim == PRIM_CALL && !strcmp(call_symbol(node), call_symbol(call))) return false;
  return true;
}

static void put_callees(Printer *p, const Graph *graph) {
  for (const Node *node = p->nodes; node < p->nodes + graph->node_count; node++)
    if (node->prim == PRIM_CALL && is_first_call(p->nodes, node)) put(p, call_definitions(node));
}

static void put_module(Printer *p, const Graph *graph, const int *donations) {
  int replicas = graph_replica_count(graph);
  put(p, "module @torchtpu ");
  if (replicas > 1) text_format(&p->text, "attributes {mhlo.num_replicas = %d : i32} ", replicas);
  put(p, "{\nfunc.func @main(");
  for (int i = 0; i < graph->parameter_count; i++) {
    put_comma(p, i);
    put_declaration(p, 1 + i);
    if (donations) put_donation(p, donations[i]);
  }
  put(p, ") -> ");
  put_types(p, graph->outputs, graph->output_count);
  put(p, " {\n");
  put_nodes(p, 0, graph->node_count);
  put_return(p, "func.return", graph->outputs, graph->output_count);
  put(p, "}\n");
  put_callees(p, graph);
  put(p, "}\n");
}

static bool reduces_several_axes(const Node *node) {
  return node->prim == PRIM_REDUCE && node_list(node, 0).count > 1;
}

/* The CPU's older emitters compile a small program sooner. But they make a scatter a loop with a
 * trip for each index, can take many seconds over a masked reduction of several axes, and do not
 * vectorise a loop that runs in place. */
static bool is_small(const Graph *graph) {
  enum { MAX_NODES = 256, MAX_ELEMENTS = 1 << 16 };
  bool has_iota = false, has_wide_reduction = false;
  for (const Node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
    if (node->prim == PRIM_SCATTER || node->prim == PRIM_CALL) return false;
    if (prim_facts[node->prim].kinds && node_numel(node) > MAX_ELEMENTS) return false;
    has_iota |= node->prim == PRIM_IOTA;
    has_wide_reduction |= reduces_several_axes(node);
  }
  return graph->node_count <= MAX_NODES && !(has_iota && has_wide_reduction);
}

TtStatus graph_print(const Graph *graph, Backend backend, const int *donations, char **out_text) {
  return graph_print_named(graph, backend, donations, NULL, out_text, NULL);
}

TtStatus graph_print_named(const Graph *graph, Backend backend, const int *donations,
                           const char *const *names, char **out_text, bool *out_is_small) {
  Graph *rewritten;
  TRY(rewrite_graph(graph, backend, donations, &rewritten));
  Printer printer = {.nodes = rewritten->nodes, .names = names};
  put_module(&printer, rewritten, donations);
  if (out_is_small) *out_is_small = is_small(rewritten);
  graph_release(rewritten);
  return text_finish(&printer.text, out_text);
}
