/* Taking initialisation out of a fused program.
 *
 * Weights that are drawn on the device, and the state that an optimizer makes in its first step,
 * would give the first step a big program of its own. Run one op at a time they need a few small
 * ones, and what remains is the program of every later step. */
#ifndef TT_TRACE_ONE_OFF_H
#define TT_TRACE_ONE_OFF_H

#include "base/status.h"

/* Looks among the first `count` pending records, of which those from `optimizer_start` on are an
 * optimizer's. Moves what it finds to the front, and tells how many records that is. It lowers
 * `last_count`, a number of records at the end, by those of them that it moves. */
int one_off_bring_forward(int count, int optimizer_start, int *last_count);

/* Launches the first pending record, which is one of those. */
TtStatus one_off_launch(void);

#endif
