/* Checks for ops that take lists which run in step. */
#ifndef TT_OPS_LIB_LISTS_H
#define TT_OPS_LIB_LISTS_H

#include "ops/rule.h"

/* The list has `count` items, and at least one. */
static inline void require_list_length(Op *op, const Arg *list, int count) {
  REQUIRE(op, count > 0, "Tensor list must have at least one tensor.");
  REQUIRE(op, list->count == count,
          "Tensor lists must have the same number of tensors, got %d and %d", count, list->count);
}

#endif
