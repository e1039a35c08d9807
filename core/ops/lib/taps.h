/* A sparse linear map along one axis, known while lowering: each output is a weighted sum of a few
 * inputs. It reads only those inputs, where a dense matrix would spread one NaN over a whole row,
 * and its transpose is of the same form, so that no gradient needs a scatter. */
#ifndef TT_OPS_LIB_TAPS_H
#define TT_OPS_LIB_TAPS_H

#include "ops/rule.h"

typedef struct Taps {
  int64_t inputs, outputs;
  int64_t width;    /* the most that one output may have */
  int32_t *counts;  /* [outputs] */
  int32_t *sources; /* [outputs, width] */
  double *weights;  /* [outputs, width] */
} Taps;

/* With no taps yet. On failure it has no outputs either. */
Taps taps_create(Op *op, int64_t inputs, int64_t outputs, int64_t width);

/* The source is clamped to the input. */
void taps_add(Taps *taps, int64_t output, int64_t source, double weight);

Taps taps_transposed(Op *op, const Taps *taps);
Value taps_apply(Op *op, const Taps *taps, Value x, int axis);

#endif
