/* Products in which run-time offsets cut one axis into groups, as for a mixture of experts. */
#ifndef TT_OPS_LIB_RAGGED_PRODUCTS_H
#define TT_OPS_LIB_RAGGED_PRODUCTS_H

#include "ops/rule.h"

/* A matrix, which is cut, or a stack with one matrix for each group. */
typedef struct Matrices {
  Value value;
  bool is_column_major; /* where it is stored. This changes only the speed */
} Matrices;

/* `ends` has the end of each group, and what lies past the last gives zeros. Two matrices are cut
 * along the axis that is summed, and give a stack. An empty group's matrix is never read. */
Value ragged_product(Builder *b, Matrices left, Matrices right, Value ends, DType dtype);

#endif
