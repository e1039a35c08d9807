/* Blocked factorisations go down the diagonal a panel of columns at a time, in a loop. A loop's
 * shapes are fixed, so it works on finished rows and columns too, under a mask. To waste less, a
 * large matrix gets a few such loops, the stages, each on the corner that the last has left. */
#ifndef TT_OPS_LIB_PANELS_H
#define TT_OPS_LIB_PANELS_H

#include "ops/lib/matrices.h"

typedef struct Stages {
  int64_t steps, padded; /* columns to work on, and that many rounded up to whole panels */
  int64_t width;         /* of a panel */
  int count;
} Stages;

/* Whether panels repay their longer compile, for this many steps that would each rewrite x. */
bool suits_panels(const Builder *b, Value x, int64_t steps);

/* For this many steps, each of which would pass over this many elements. */
Stages plan_stages(int64_t steps, int64_t elements);

/* The first step of a stage. That of stage `count` is the end. */
int64_t stage_start(Stages stages, int stage);
int64_t stage_panels(Stages stages, int stage);

/* x with zeros added, as far as the last panel needs them. */
Value padded_for(Builder *b, Value x, Stages stages);

/* The part of x from this row and column on, and x with that part replaced. */
Value corner_of(Builder *b, Value x, int64_t row, int64_t column);
Value with_corner(Builder *b, Value x, Value corner);

#endif
