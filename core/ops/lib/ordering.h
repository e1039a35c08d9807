/* PyTorch's order of numbers: NaN is above everything, and the two zeros are equal. */
#ifndef TT_OPS_LIB_ORDERING_H
#define TT_OPS_LIB_ORDERING_H

#include "ops/lib/reducing.h"

/* Whether x goes strictly before y in an ascending sort. */
Value sorts_before(Builder *b, Value x, Value y);

/* Both are stable. */
Value sort_values(Builder *b, Value x, int axis);
Located sort_located(Builder *b, Value x, int axis, bool is_descending);

/* As torch.topk; ties go to the lowest position. */
Located top_located(Builder *b, Value x, int axis, int64_t k, bool wants_largest);

/* As torch.searchsorted. `sorted` is one row for all values, or has a row for each row of them. */
Value search_sorted(Builder *b, Value sorted, Value values, bool is_right);

/* Whether each element of x equals one in the vector. */
Value is_among(Builder *b, Value x, Value vector);

/* True where a run of equal elements starts. */
Value differs_from_previous(Builder *b, Value x, int axis);

#endif
