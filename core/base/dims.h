/* A short list of integers, passed by value: a shape, a set of axes, strides, a permutation. */
#ifndef TT_BASE_DIMS_H
#define TT_BASE_DIMS_H

#include "torchtpu.h"

typedef struct Dims {
  int count;
  int64_t at[TT_MAX_RANK];
} Dims;

#define DIMS(...) ((Dims){(int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), {__VA_ARGS__}})
#define NO_DIMS ((Dims){0, {0}})

/* None of these writes past the array. What does not fit is dropped, and the builder then refuses
 * the shape, because it accepts only ranks below TT_MAX_RANK. */
Dims dims_from(const int64_t *items, int count);
Dims dims_filled(int count, int64_t item);
Dims dims_range(int first, int end);            /* first, first + 1, ..., end - 1 */
Dims dims_slice(Dims dims, int first, int end); /* dims[first:end], clamped */
Dims dims_append(Dims dims, int64_t item);
Dims dims_concat(Dims first, Dims second);
Dims dims_insert(Dims dims, int position, int64_t item);
Dims dims_remove(Dims dims, int position);
Dims dims_replace(Dims dims, int position, int64_t item);
Dims dims_pick(Dims dims, Dims positions); /* dims[p] for each p */
Dims dims_complement(Dims axes, int rank); /* the axes below rank that are not listed */
Dims dims_inverse(Dims permutation);

bool dims_equal(Dims first, Dims second);
bool dims_contain(Dims dims, int64_t item);
int64_t dims_product(Dims dims); /* saturates at INT64_MAX */

int64_t greatest_divisor(int64_t first, int64_t second);

/* NumPy's rule. False if the shapes do not fit together. */
bool dims_broadcast(Dims first, Dims second, Dims *out_shape);

/* For messages, as "[2, 3]": printf("%s", dims_text(shape).text). */
typedef struct DimsText {
  char text[256];
} DimsText;
DimsText dims_text(Dims dims);

#endif
