/* A window that slides over the last axes of a tensor, as in pooling and convolution. */
#ifndef TT_OPS_LIB_SLIDING_H
#define TT_OPS_LIB_SLIDING_H

#include "ops/rule.h"

/* One item for each spatial axis. */
typedef struct Sliding {
  Dims kernel, stride, padding, dilation;
  Dims input, output;
} Sliding;

/* Checks the first four, which must have as many items as `input`. They then fit 32 bits, so
 * that arithmetic on them cannot overflow. */
void check_sliding(Op *op, const Sliding *sliding);

/* How many input elements one window spans. */
int64_t sliding_extent(const Sliding *sliding, int axis);

/* How many windows fit; less than one if none does. With `rounds_up` the last may overhang. */
int64_t sliding_count(const Sliding *sliding, int axis, bool rounds_up);

/* The padding after the input at which the last window ends. It may be negative. */
int64_t sliding_overhang(const Sliding *sliding, int axis);

/* The same windows over a tensor of this rank. */
Window sliding_window(const Sliding *sliding, int rank);

#endif
