/* Splitting a batch round its obstacles: the few ops that need a program for each size, because
 * they cannot be padded or because their very structure follows the size, as an FFT's does. The
 * pieces between them are then bounded like any other batch. */
#ifndef TT_TRACE_PIECES_H
#define TT_TRACE_PIECES_H

#include "trace/batch.h"

/* For a batch that failed to build at its bounds. */
TtStatus pieces_find_obstacles(const Batch *batch);

/* For a surveyed batch that would otherwise be compiled exactly. Fills in batch->pieces if it is
 * better launched in parts. */
TtStatus pieces_choose(Batch *batch);

void pieces_clear(void);

#endif
