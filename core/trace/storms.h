/* Steps whose ops keep coming in a new number or order, as with a Python loop over a sequence or
 * layers dropped at random. No bound joins those, so each would be a long compile. Once a few have
 * been, a new one is launched op by op, until it has recurred enough to pay for a program. */
#ifndef TT_TRACE_STORMS_H
#define TT_TRACE_STORMS_H

#include "trace/batch.h"

/* For a batch that no exact plan serves. Sets its `repertoire` and `goes_op_by_op`. */
TtStatus storms_judge(Batch *batch);

/* A plan of this repertoire has served for a second time, so its compile was not in vain. */
void storms_note_reuse(uint64_t repertoire);

void storms_clear(void);

#endif
