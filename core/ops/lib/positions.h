#ifndef TT_OPS_LIB_POSITIONS_H
#define TT_OPS_LIB_POSITIONS_H

#include "ir/builder.h"

/* The dtype for numbers from 0 to count: int32 where it will do, as a TPU emulates int64. */
static inline DType position_dtype(int64_t count) { return count < INT32_MAX ? TT_I32 : TT_I64; }

/* Each element's position along the axis. */
static inline Value axis_positions(Builder *b, Dims shape, int axis) {
  return ir_iota(b, position_dtype(shape.at[axis]), shape, axis);
}

#endif
