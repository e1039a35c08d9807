/* Changing how a computed value is padded. It passes through the host, so that a new length never
 * costs a compile. That is for uploads and for the few times that a bound grows: in between, values
 * go from program to program as they are. */
#ifndef TT_TRACE_REPAD_H
#define TT_TRACE_REPAD_H

#include "trace/cell.h"

/* A new buffer of this shape. Its padding is NaN or all ones, so that a leak cannot go unseen. */
TtStatus repad_copy(const Cell *cell, Dims shape, Buffer **out_buffer);

/* Leaves the cell with a buffer of its exact shape. */
TtStatus repad_to_exact(Cell *cell);

#endif
