/* Changing how a computed value is padded. It passes through the host, so that a new length never
 * costs a compile. That is for uploads and for the few times that a bound grows: in between, values
 * go from program to program as they are. */
#ifndef TT_ENGINE_LAUNCH_REPADDING_H
#define TT_ENGINE_LAUNCH_REPADDING_H

#include "engine/launch/in_flight.h"

/* Gives a cell that is only on the host a buffer of this shape. Does nothing for any other. */
TtStatus repad_upload(InFlight *work, Cell *cell, Dims shape);

/* A new buffer of this shape. Its padding is NaN or all ones, so that a leak cannot go unseen. */
TtStatus repad_copy(InFlight *work, const Cell *cell, Dims shape, Buffer **out_buffer);

/* Takes the padding out of the host's copy of a buffer of this shape, in place. */
void repad_strip(const Cell *cell, Dims shape, void *data);

/* Leaves the cell with a buffer of its exact shape. */
TtStatus repad_to_exact(InFlight *work, Cell *cell);

#endif
