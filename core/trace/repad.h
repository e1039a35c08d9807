/* Changing how a computed value is padded. It passes through the host, so that a new length never
 * costs a compile. That is for uploads and for the few times that a bound grows: in between, values
 * go from program to program as they are.
 *
 * Reading an upload back would stall the host. So once that has happened, later uploads of the same
 * dtype and rank stay on the host until a launch says which shape it wants. */
#ifndef TT_TRACE_REPAD_H
#define TT_TRACE_REPAD_H

#include "trace/cell.h"

/* Whether an upload of this value should stay on the host for now. */
bool repad_is_likely(const Cell *cell);

/* Gives a cell that is only on the host a buffer of this shape. Does nothing for any other. */
TtStatus repad_upload(Cell *cell, Dims shape);

/* A new buffer of this shape. Its padding is NaN or all ones, so that a leak cannot go unseen. */
TtStatus repad_copy(const Cell *cell, Dims shape, Buffer **out_buffer);

/* Leaves the cell with a buffer of its exact shape. */
TtStatus repad_to_exact(Cell *cell);

#endif
