/* How graphs are stored. Private to ir/, cost/ and their tests.
 *
 * An op with several results is a node without a type, and a RESULT node for each one. A block lies
 * flat in the array: BLOCK_BEGIN, its ARGUMENT nodes, its body, and a BLOCK_END whose operands are
 * the beginning and then the results. The end stands for the block. So does a COMBINER, which is a
 * block of one primitive written as one node, so that equal reductions are equal nodes. */
#ifndef TT_IR_NODE_H
#define TT_IR_NODE_H

#include "base/memory.h"
#include "ir/graph.h"
#include "ir/prims.h"

typedef struct Node {
  const Value *operands;
  const int64_t *sizes;
  const int64_t *words; /* lists of attributes, each after its length; a constant's raw data */
  int operand_count, word_count;
  Value scope;     /* the beginning of the innermost block around it; zero at the top level */
  uint32_t origin; /* see builder_set_origin */
  uint32_t member; /* see builder_next_member */
  uint8_t prim, dtype, rank;
} Node;

/* Node zero is poison, and the parameters follow it. */
struct Graph {
  Node *nodes;
  const Value *outputs;
  int node_count, parameter_count, output_count;
  Arena arena;
};

/* ---- Attributes: the place of each list, for the primitives that have several ---- */

enum { BEGIN_ARITY, BEGIN_IS_ISOLATED };
enum { COMBINER_PRIM, COMBINER_DTYPE };
enum { SLICE_STARTS, SLICE_LIMITS, SLICE_STEPS };
enum { PAD_LOW, PAD_HIGH, PAD_INTERIOR };
enum { FFT_KIND, FFT_LENGTHS };
enum {
  COLLECTIVE_SIZE,
  COLLECTIVE_GROUP,
  COLLECTIVE_REPLICAS,
  COLLECTIVE_ORDINAL,
  COLLECTIVE_MEMBERS /* too long for Dims */
};
enum { SOLVE_IS_LEFT, SOLVE_IS_LOWER, SOLVE_HAS_UNIT_DIAGONAL };

/* A call has a dtype and a shape for each result. Its last list is text, and too long for Dims. */
enum { CALL_RESULT_COUNT, CALL_FIRST_TYPE };

/* Dots, convolutions and kernels start with a TtPrecision and whether the setting chose it. */
enum { PRECISION_LIST };
enum {
  DOT_LEFT_BATCH = PRECISION_LIST + 1,
  DOT_RIGHT_BATCH,
  DOT_LEFT_CONTRACTED,
  DOT_RIGHT_CONTRACTED,
  DOT_LIST_COUNT
};

/* A kernel's last operands have the types of its results. */
enum {
  KERNEL_NAME = PRECISION_LIST + 1,
  KERNEL_OPTIONS,
  KERNEL_RESULT_COUNT,
  KERNEL_IS_PADDED,
  KERNEL_LIST_COUNT
};

/* Windows and convolutions. The latter have their precision where the former have their sizes. */
enum {
  WINDOW_SIZES,
  WINDOW_STRIDES,
  WINDOW_LOW,
  WINDOW_HIGH,
  WINDOW_BASE_DILATION,
  WINDOW_DILATION,
  WINDOW_LIST_COUNT,
  CONVOLUTION_FEATURE_GROUPS = WINDOW_LIST_COUNT,
  CONVOLUTION_BATCH_GROUPS,
  CONVOLUTION_INPUT_LAYOUT,
  CONVOLUTION_KERNEL_LAYOUT,
  CONVOLUTION_OUTPUT_LAYOUT,
  CONVOLUTION_LIST_COUNT,
  MAX_LISTS = CONVOLUTION_LIST_COUNT
};

enum {
  INDEXING_WINDOW,
  INDEXING_COLLAPSED,
  INDEXING_OPERAND_BATCH,
  INDEXING_INDEX_BATCH,
  INDEXING_INDEXED,
  INDEXING_VECTOR_AXIS,
  INDEXING_IS_UNIQUE,
  INDEXING_IS_SORTED,
  GATHER_SLICE_SIZES
};

Dims node_list(const Node *node, int position);      /* empty if there is none */
int64_t node_number(const Node *node, int position); /* that list's first item, or zero */

/* ---- Primitives ---- */

typedef enum Yield { YIELD_SAME, YIELD_REAL, YIELD_COMPLEX, YIELD_BOOL } Yield;

typedef struct PrimFacts {
  const char *name, *mlir_name;
  int fewest_tensors, blocks;
  unsigned kinds; /* of the operands; zero unless the primitive is elementwise */
  Yield yield;
} PrimFacts;

extern const PrimFacts prim_facts[PRIM_COUNT];

DType elementwise_dtype(Prim prim, DType operand);

static inline bool is_collective(Prim prim) {
  return prim >= PRIM_ALL_REDUCE && prim <= PRIM_PERMUTE;
}

/* ---- Nodes ---- */

Dims node_shape(const Node *node); /* the unused entries are 1 */
int64_t node_numel(const Node *node);
bool same_shape(const Node *first, const Node *second);
bool same_type(const Node *first, const Node *second);
int tensor_operand_count(const Node *node);
int result_count(const Node *nodes, const Node *node); /* zero unless it has RESULT nodes */

bool is_product(const Node *node);                          /* a dot or a convolution */
int64_t term_count(const Node *nodes, const Node *product); /* summed into each element */

/* Whether its words hold more than short lists. */
static inline bool holds_data(const Node *node) {
  return node->prim == PRIM_CONSTANT || node->prim == PRIM_CALL || is_collective(node->prim);
}

const int64_t *collective_members(const Node *collective, int64_t *out_count);
const char *call_symbol(const Node *call);
const char *call_definitions(const Node *call);

int node_number_count(const Node *node); /* in an Outline */

/* Whether each window on this axis reaches from the start to its own element, as in a scan. */
bool is_prefix_window(const Node *node, int axis, int64_t length);

/* Whether what is made in the scope `home` may be used in `scope`. */
bool scope_sees(const Node *nodes, Value scope, Value home);

/* The signature of a BLOCK_END or a COMBINER. Only the types of the nodes given back count. */
int block_arity(const Node *nodes, const Node *block);
int block_result_count(const Node *block);
Node block_argument(const Node *nodes, const Node *block, int position);
Node block_result(const Node *nodes, const Node *block, int position);

/* ---- Type inference ---- */

typedef struct Type {
  DType dtype;
  Dims shape;
} Type;

/* Checks a node that comes after `count` others, and finds its type. Where the operands leave the
 * dtype or the shape open, the node's own is the request. */
TtStatus infer_type(const Node *nodes, int count, const Node *node, Type *out_type);

/* Of a node that has passed infer_type. */
Type node_result_type(const Node *nodes, const Node *node, int position);

#endif
