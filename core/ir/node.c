#include "ir/node.h"

#include <string.h>

#define UNARY_FACTS(NAME, name, mlir_name, kinds, yield) \
  [PRIM_##NAME] = {#NAME, mlir_name, 1, 0, kinds, YIELD_##yield},
#define BINARY_FACTS(NAME, name, mlir_name, kinds, yield) \
  [PRIM_##NAME] = {#NAME, mlir_name, 2, 0, kinds, YIELD_##yield},
#define COMPARE_FACTS(NAME, name, kinds) \
  [PRIM_##NAME] = {#NAME, "stablehlo.compare", 2, 0, kinds, YIELD_BOOL},
#define STRUCTURAL_FACTS(NAME, mlir_name, tensors, blocks) \
  [PRIM_##NAME] = {#NAME, mlir_name, tensors, blocks},

const PrimFacts prim_facts[PRIM_COUNT] = {{"POISON"},
                                          UNARY_PRIMS(UNARY_FACTS) BINARY_PRIMS(BINARY_FACTS)
                                              COMPARE_PRIMS(COMPARE_FACTS)
                                                  STRUCTURAL_PRIMS(STRUCTURAL_FACTS)};

DType elementwise_dtype(Prim prim, DType operand) {
  switch (prim_facts[prim].yield) {
    case YIELD_REAL: return dtype_real(operand);
    case YIELD_COMPLEX: return dtype_complex(operand);
    case YIELD_BOOL: return TT_BOOL;
    default: return operand;
  }
}

/* Points at the list's length. */
static const int64_t *find_list(const Node *node, int position) {
  static const int64_t absent[2];
  int64_t word = 0;
  for (int i = 0; i < position && word < node->word_count; i++) word += node->words[word] + 1;
  return word < node->word_count ? node->words + word : absent;
}

Dims node_list(const Node *node, int position) {
  const int64_t *list = find_list(node, position);
  return dims_from(list + 1, (int)*list);
}

int64_t node_number(const Node *node, int position) {
  const int64_t *list = find_list(node, position);
  return *list ? list[1] : 0;
}

const int64_t *collective_members(const Node *collective, int64_t *out_count) {
  const int64_t *list = find_list(collective, COLLECTIVE_MEMBERS);
  *out_count = *list;
  return list + 1;
}

const char *call_symbol(const Node *call) {
  int results = (int)node_number(call, CALL_RESULT_COUNT);
  return (const char *)(find_list(call, CALL_FIRST_TYPE + 2 * results) + 1);
}

const char *call_definitions(const Node *call) { return strchr(call_symbol(call), '\0') + 1; }

Dims node_shape(const Node *node) {
  Dims shape;
  shape.count = node->rank;
  for (int i = 0; i < TT_MAX_RANK; i++) shape.at[i] = 1;
  for (int i = 0; i < node->rank; i++) shape.at[i] = node->sizes[i];
  return shape;
}

int64_t node_numel(const Node *node) {
  uint64_t numel = 1; /* only an empty shape can wrap, on its way to zero */
  for (int i = 0; i < node->rank; i++) numel *= (uint64_t)node->sizes[i];
  return (int64_t)numel;
}

bool same_shape(const Node *first, const Node *second) {
  return first->rank == second->rank &&
         (!first->rank || !memcmp(first->sizes, second->sizes, first->rank * sizeof(int64_t)));
}

bool same_type(const Node *first, const Node *second) {
  return first->dtype == second->dtype && same_shape(first, second);
}

int tensor_operand_count(const Node *node) {
  return node->prim == PRIM_CASE ? 1 : node->operand_count - prim_facts[node->prim].blocks;
}

int result_count(const Node *nodes, const Node *node) {
  switch (node->prim) {
    case PRIM_REDUCE:
    case PRIM_REDUCE_WINDOW: return tensor_operand_count(node) / 2;
    case PRIM_SORT:
    case PRIM_WHILE:
    case PRIM_BARRIER: return tensor_operand_count(node);
    case PRIM_TOP_K: return 2;
    case PRIM_CALL: return (int)node_number(node, CALL_RESULT_COUNT);
    case PRIM_KERNEL: return (int)node_number(node, KERNEL_RESULT_COUNT);
    case PRIM_CASE: return block_result_count(&nodes[node->operands[1]]);
    default: return 0;
  }
}

bool scope_sees(const Node *nodes, Value scope, Value home) {
  for (; scope != home; scope = nodes[scope].scope)
    if (!scope || node_number(&nodes[scope], BEGIN_IS_ISOLATED)) return false;
  return true;
}

int block_arity(const Node *nodes, const Node *block) {
  if (block->prim == PRIM_COMBINER) return 2;
  return (int)node_number(&nodes[block->operands[0]], BEGIN_ARITY);
}

int block_result_count(const Node *block) {
  return block->prim == PRIM_BLOCK_END ? block->operand_count - 1 : block->prim == PRIM_COMBINER;
}

Node block_argument(const Node *nodes, const Node *block, int position) {
  if (block->prim == PRIM_BLOCK_END) return nodes[block->operands[0] + 1 + position];
  return (Node){.dtype = (uint8_t)node_number(block, COMBINER_DTYPE)};
}

Node block_result(const Node *nodes, const Node *block, int position) {
  if (block->prim == PRIM_BLOCK_END) return nodes[block->operands[1 + position]];
  Prim prim = (Prim)node_number(block, COMBINER_PRIM);
  return (Node){.dtype = elementwise_dtype(prim, (DType)node_number(block, COMBINER_DTYPE))};
}

bool is_product(const Node *node) {
  return node->prim == PRIM_DOT || node->prim == PRIM_CONVOLUTION;
}

int64_t term_count(const Node *nodes, const Node *node) {
  Dims right = node_shape(&nodes[node->operands[1]]);
  Dims axes = node->prim == PRIM_DOT ? node_list(node, DOT_RIGHT_CONTRACTED)
                                     : dims_remove(node_list(node, CONVOLUTION_KERNEL_LAYOUT), 0);
  return dims_product(dims_pick(right, axes));
}
