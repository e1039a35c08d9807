/* Reading and writing a view of a storage's value.
 *
 * A view is a box in some reshaping of the storage wherever it can be, because slices and
 * transposes fuse and a gather does not. */
#ifndef TT_OPS_VIEW_H
#define TT_OPS_VIEW_H

#include "ops/draft.h"

/* `stored` is the value of the storage of operand `index`, or zero if it was never written. */
Value view_read(Draft *draft, int index, Value stored);

/* Returns the storage's new value. `update` has the view's dtype and shape; along an expanded axis
 * its first element is written. */
Value view_write(Draft *draft, int index, Value stored, Value update);

/* The value of a new storage that holds x with these dense strides. */
Value view_lay_out(Builder *b, Value x, Dims strides);

#endif
