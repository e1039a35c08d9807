#include "ir/memory/unpacking.h"

#include <math.h>

#include "ir/emit/emit.h"

enum {
  MIN_PACKED_ELEMENTS = 1 << 10,
  /* From codes of two bits to float32. What grows more, as a one-hot matrix does, is no weight. */
  MAX_GROWTH = 16,
  MAX_SOURCES = 8,
  MAX_DEPTH = 128, /* a longer chain of ops is not cheap, and the walks below recurse along it */
};

typedef struct Notes {
  bool is_from_inputs; /* made of parameters and constants alone, by ops that are cheap to repeat */
  double packed_bytes; /* of the largest packed parameter among those */
  Value seen_for, remade_for; /* the last product for which it was visited, and made again */
  Value remade;
  int depth;
} Notes;

typedef struct Pass {
  Builder *b;
  const Node *nodes;
  Notes *notes;
  Value *copies;
  uint32_t first_origin;
} Pass;

static double bytes_of(const Node *node) {
  return (double)node_numel(node) * dtype_bytes(node->dtype);
}

static bool is_cheap(const Node *node) {
  switch (node->prim) {
    case PRIM_PARAMETER:
    case PRIM_CONSTANT:
    case PRIM_IOTA:
    case PRIM_SELECT:
    case PRIM_CONVERT:
    case PRIM_BITCAST:
    case PRIM_RESHAPE:
    case PRIM_TRANSPOSE:
    case PRIM_BROADCAST:
    case PRIM_SLICE:
    case PRIM_DYNAMIC_SLICE:
    case PRIM_DYNAMIC_UPDATE:
    case PRIM_CONCAT:
    case PRIM_PAD:
    case PRIM_GATHER: return true;
    default: return prim_facts[node->prim].kinds;
  }
}

/* Whether it may hold a weight's codes. */
static bool is_packed_parameter(const Node *node) {
  bool holds_codes = is_float8(node->dtype) ||
                     (dtype_is(node->dtype, KIND_INTEGER) && dtype_bytes(node->dtype) <= 4);
  return node->prim == PRIM_PARAMETER && holds_codes && node_numel(node) >= MIN_PACKED_ELEMENTS;
}

static void take_notes(const Pass *pass, Value at) {
  const Node *node = &pass->nodes[at];
  Notes *notes = &pass->notes[at];
  notes->is_from_inputs = !node->scope && is_cheap(node);
  double bytes = is_packed_parameter(node) ? bytes_of(node) : 0;
  for (int i = 0; i < node->operand_count; i++) {
    notes->is_from_inputs &= pass->notes[node->operands[i]].is_from_inputs;
    bytes = fmax(bytes, pass->notes[node->operands[i]].packed_bytes);
    if (pass->notes[node->operands[i]].depth >= notes->depth)
      notes->depth = pass->notes[node->operands[i]].depth + 1;
  }
  notes->is_from_inputs &= notes->depth <= MAX_DEPTH;
  if (notes->is_from_inputs && node_numel(node) > 1) notes->packed_bytes = bytes;
}

static bool is_unpacked(const Pass *pass, Value at) {
  double packed = pass->notes[at].packed_bytes, bytes = bytes_of(&pass->nodes[at]);
  return bytes > packed && bytes <= MAX_GROWTH * packed;
}

/* Which operand of a product is an unpacked weight, or -1. */
static int weight_side(const Pass *pass, Value at) {
  const Node *node = &pass->nodes[at];
  if (!is_product(node) || node->scope || node->origin < pass->first_origin) return -1;
  for (int side = 0; side < 2; side++)
    if (is_unpacked(pass, node->operands[side]) &&
        !pass->notes[node->operands[!side]].is_from_inputs)
      return side;
  return -1;
}

typedef struct Sources {
  Value at[MAX_SOURCES];
  int count;
} Sources;

static void find_sources(const Pass *pass, Value at, Value product, Sources *sources) {
  Notes *notes = &pass->notes[at];
  if (notes->packed_bytes == 0 || notes->seen_for == product) return;
  notes->seen_for = product;
  const Node *node = &pass->nodes[at];
  if (is_packed_parameter(node) && sources->count < MAX_SOURCES) sources->at[sources->count++] = at;
  for (int i = 0; i < node->operand_count; i++)
    find_sources(pass, node->operands[i], product, sources);
}

static Value remake(const Pass *pass, Value at, Value product) {
  Notes *notes = &pass->notes[at];
  Node node = pass->nodes[at];
  if (notes->remade_for == product) return notes->remade;
  if (notes->packed_bytes == 0 || node.prim == PRIM_PARAMETER) return pass->copies[at];
  Value *operands = join_values(pass->b, node.operands, node.operand_count, NULL, 0);
  if (!operands) return 0;
  for (int i = 0; i < node.operand_count; i++) operands[i] = remake(pass, operands[i], product);
  node.operands = operands;
  notes->remade_for = product;
  return notes->remade = emit_node(pass->b, node);
}

/* The barrier keeps the new unpacking from being merged with the first, or moved up to it. */
static Value with_own_weight(const Pass *pass, Value product, int side) {
  Node node = pass->nodes[product];
  Sources sources = {0};
  find_sources(pass, node.operands[side], product, &sources);
  Value passing[MAX_SOURCES + 1], operands[2];
  for (int i = 0; i < sources.count; i++) passing[i] = pass->copies[sources.at[i]];
  passing[sources.count] = pass->copies[node.operands[!side]];
  builder_set_origin(pass->b, node.origin);
  ir_barrier(pass->b, passing, sources.count + 1, passing);
  for (int i = 0; i < sources.count; i++) {
    pass->notes[sources.at[i]].remade_for = product;
    pass->notes[sources.at[i]].remade = passing[i];
  }
  operands[side] = remake(pass, node.operands[side], product);
  operands[!side] = passing[sources.count];
  node.operands = operands;
  return emit_node(pass->b, node);
}

static TtStatus copy_with_own_weights(Pass *pass, const Graph *graph, Graph **out_graph) {
  Builder *b = pass->b = builder_create(TT_PRECISION_HIGHEST);
  if (!b) return status_no_memory();
  pass->copies = builder_scratch(b, (size_t)graph->node_count * sizeof(Value));
  for (Value at = 1; at < (Value)graph->node_count && !builder_failed(b); at++) {
    int side = weight_side(pass, at);
    pass->copies[at] =
        side < 0 ? emit_copy(b, pass->nodes[at], pass->copies) : with_own_weight(pass, at, side);
  }
  TtStatus status = finish_copy(b, graph, pass->copies, out_graph);
  builder_release(b);
  return status;
}

TtStatus graph_unpack_late(const Graph *graph, uint32_t first_origin, Graph **out_graph) {
  *out_graph = NULL;
  Value count = (Value)graph->node_count;
  Pass pass = {.nodes = graph->nodes,
               .notes = memory_zeroed(count * sizeof(Notes)),
               .first_origin = first_origin};
  if (!pass.notes) return status_no_memory();
  bool has_any = false;
  for (Value at = 1; at < count; at++) {
    take_notes(&pass, at);
    has_any |= weight_side(&pass, at) >= 0;
  }
  TtStatus status = has_any ? copy_with_own_weights(&pass, graph, out_graph) : NULL;
  memory_free(pass.notes);
  return status;
}
