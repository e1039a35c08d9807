/* What one node asks of a chip, apart from reading its operands and writing its results. */
#ifndef TT_COST_OPERATIONS_H
#define TT_COST_OPERATIONS_H

#include "cost/chips.h"
#include "ir/node.h"

typedef struct Work {
  double flops;          /* of products, without padding */
  double matrix_seconds; /* of the matrix units */
  double vector_seconds; /* of the vector units, which work at the same time */
  double scratch_bytes;  /* that it holds in HBM while it runs */
  double paged_bytes;    /* that it reads of a paged cache */
} Work;

Work node_work(const Chip *chip, const Node *nodes, const Node *node);

/* What its value takes in memory, where two of its axes are padded to whole tiles. */
double stored_bytes(const Node *node);

static inline bool is_attention_kernel(const Node *node) {
  return node->prim == PRIM_KERNEL && node_number(node, KERNEL_NAME) <= TUNED_ATTENTION_BACKWARD;
}

static inline bool is_paged_kernel(const Node *node) {
  return node->prim == PRIM_KERNEL && node_number(node, KERNEL_NAME) == TUNED_PAGED_ATTENTION;
}

#endif
