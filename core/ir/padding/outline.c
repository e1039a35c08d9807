#include "ir/padding/outline.h"

#include <math.h>

#include "base/map.h"
#include "ir/node.h"
#include "ir/rewrite/kernels.h"

enum { LONGEST_TABLE = 1 << 16 }; /* one that varies is uploaded at each launch */

static bool is_number(const Node *node) {
  if (node->prim != PRIM_CONSTANT || dtype_is(node->dtype, KIND_COMPLEX)) return false;
  return !node->rank || (node->rank == 1 && node->sizes[0] && node->sizes[0] <= LONGEST_TABLE &&
                         (dtype_bytes(node->dtype) == 4 || node->dtype == TT_F64));
}

static uint64_t hash_data(const Node *node) {
  return hash_bytes(node->words, (size_t)node->word_count * sizeof(int64_t));
}

int node_number_count(const Node *node) {
  bool has_offsets = node->prim == PRIM_SLICE || node->prim == PRIM_PAD;
  return node->rank * (1 + has_offsets) + is_number(node);
}

bool is_prefix_window(const Node *node, int axis, int64_t length) {
  return node_list(node, WINDOW_SIZES).at[axis] == length &&
         node_list(node, WINDOW_LOW).at[axis] == length - 1 && length > 1 &&
         !node_list(node, WINDOW_HIGH).at[axis] && node_list(node, WINDOW_STRIDES).at[axis] == 1 &&
         node_list(node, WINDOW_DILATION).at[axis] == 1 &&
         node_list(node, WINDOW_BASE_DILATION).at[axis] == 1;
}

/* A list of attributes, less what is among the numbers or follows from them. */
static Dims structural_list(const Node *nodes, const Node *node, int position) {
  Dims list = node_list(node, position);
  switch (node->prim) {
    case PRIM_SLICE: return position == SLICE_STEPS ? list : NO_DIMS;
    case PRIM_PAD: return position == PAD_INTERIOR ? list : NO_DIMS;
    case PRIM_TOP_K:
    case PRIM_DYNAMIC_SLICE: return NO_DIMS;
    case PRIM_GATHER: return position == GATHER_SLICE_SIZES ? NO_DIMS : list;
    case PRIM_REDUCE_WINDOW:
      for (int i = 0; i < list.count; i++)
        if (is_prefix_window(node, i, nodes[node->operands[0]].sizes[i])) list.at[i] = INT64_MIN;
      return list;
    default: return list;
  }
}

static uint64_t hash_structure(uint64_t hash, const Node *nodes, const Node *node) {
  hash = hash_combine(hash, (uint64_t)node->operand_count << 24 | (uint64_t)node->prim << 16 |
                                (uint64_t)node->dtype << 8 | node->rank);
  for (int i = 0; i < node->operand_count; i++) hash = hash_combine(hash, node->operands[i]);
  if (is_number(node)) return hash;
  if (holds_data(node)) return hash_combine(hash, hash_data(node));
  for (int position = 0, word = 0; word < node->word_count; word += (int)node->words[word] + 1) {
    Dims list = structural_list(nodes, node, position++);
    hash = hash_combine(hash, hash_bytes(list.at, (size_t)list.count * sizeof *list.at));
  }
  return hash;
}

static Number *list_numbers(const Node *nodes, const Node *node, Number *next) {
  for (int i = 0; i < node->rank; i++) *next++ = (Number){node->sizes[i], NUMBER_SIZE};
  if (is_number(node) && node->rank) {
    *next++ =
        (Number){(int64_t)hash_combine(hash_data(node), (uint64_t)node->sizes[0]),
                 node->dtype == TT_F64 ? NUMBER_DOUBLE_TABLE : NUMBER_TABLE, (Value)(node - nodes)};
  } else if (is_number(node)) {
    *next++ = (Number){node->words[0], node->dtype == TT_F64 ? NUMBER_DOUBLE : NUMBER_BITS};
  } else if (node_number_count(node) > node->rank) {
    Dims offsets = node_list(node, node->prim == PRIM_SLICE ? SLICE_STARTS : PAD_LOW);
    for (int i = 0; i < node->rank; i++) *next++ = (Number){offsets.at[i], NUMBER_BITS};
  }
  return next;
}

static double computed_bytes(const Graph *graph) {
  double bytes = 0;
  for (const Node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
    if (node->prim != PRIM_PARAMETER && node->dtype != TT_NO_DTYPE)
      bytes += (double)node_numel(node) * dtype_bytes(node->dtype);
  return bytes;
}

TtStatus graph_outline(const Graph *graph, Arena *arena, Outline *out_outline) {
  const Node *nodes = graph->nodes, *end = nodes + graph->node_count;
  int count = 0;
  for (const Node *node = nodes; node < end; node++) count += node_number_count(node);
  Number *numbers = arena_allocate(arena, (size_t)count * sizeof *numbers), *next = numbers;
  if (!numbers) return status_no_memory();
  uint64_t hash = hash_bytes(graph->outputs, (size_t)graph->output_count * sizeof(Value));
  for (const Node *node = nodes; node < end; node++) {
    hash = hash_structure(hash, nodes, node);
    next = list_numbers(nodes, node, next);
  }
  Graph *plain = NULL;
  TRY(graph_choose_kernels(graph, NULL, &plain));
  if (plain) graph = plain; /* only one form of an op runs */
  *out_outline = (Outline){
      hash, numbers, count, graph_node_count(graph), graph_work(graph), computed_bytes(graph)};
  graph_release(plain);
  return NULL;
}

const void *graph_table(const Graph *graph, Number table) { return graph->nodes[table.node].words; }

double graph_work(const Graph *graph) {
  enum { PRODUCTS_PER_UNIT = 16 };
  double work = 0;
  for (const Node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
    double numel = (double)node_numel(node);
    if (prim_facts[node->prim].kinds) work += numel;
    if (is_product(node))
      work += numel * (double)term_count(graph->nodes, node) / PRODUCTS_PER_UNIT;
  }
  return work;
}

double graph_untouched_elements(const Graph *graph) {
  double elements = 0;
  for (int i = 0; i < graph->output_count; i++) {
    const Node *node = &graph->nodes[graph->outputs[i]];
    if (node->prim == PRIM_SCATTER && graph->nodes[node->operands[0]].prim == PRIM_PARAMETER)
      elements += (double)(node_numel(node) - node_numel(&graph->nodes[node->operands[2]]));
  }
  return elements;
}

static double generated_work(const Node *nodes, const Node *node) {
  /* Guesses, on the high side: too low a figure would leave slow code in use. */
  enum { PER_SORTED = 64, PER_SCATTERED = 128, PER_WINDOW = 8, PER_SOLVED = 64 };
  double own = (double)node_numel(node), read = 0;
  for (int i = 0; i < tensor_operand_count(node); i++)
    read += (double)node_numel(&nodes[node->operands[i]]);
  bool has_library = node->dtype == TT_F32 || (node->dtype == TT_F64 && node->prim == PRIM_DOT);
  switch (node->prim) {
    case PRIM_PARAMETER:
    case PRIM_ARGUMENT:
    case PRIM_CONSTANT:
    case PRIM_RESHAPE:
    case PRIM_BROADCAST: return 0;
    case PRIM_DOT:
    case PRIM_CONVOLUTION: return has_library ? read / 2 : own * (double)term_count(nodes, node);
    case PRIM_REDUCE: return read;
    case PRIM_REDUCE_WINDOW: return read * PER_WINDOW;
    case PRIM_SORT:
    case PRIM_TOP_K: return read * PER_SORTED;
    case PRIM_SCATTER: return read + (double)node_numel(&nodes[node->operands[1]]) * PER_SCATTERED;
    case PRIM_TRIANGULAR_SOLVE: return read * PER_SOLVED;
    case PRIM_CALL: return INFINITY; /* others wrote it */
    default: return own;
  }
}

double graph_generated_work(const Graph *graph) {
  enum { ASSUMED_TRIPS = 256 };
  double work = 0;
  for (const Node *node = graph->nodes + 1; node < graph->nodes + graph->node_count; node++) {
    double trips = node->scope && node_numel(node) > 1 ? ASSUMED_TRIPS : 1;
    work += trips * generated_work(graph->nodes, node);
  }
  return work;
}
