/* Launches on a device that has dropped its data: see tt_drop_data. */
#ifndef TT_TRACE_HOLLOW_H
#define TT_TRACE_HOLLOW_H

#include "trace/program.h"

/* Takes no donation. Scripts branch on masks, counts and indices, so those that need no dropped
 * input are really computed. */
TtStatus hollow_launch(const TtProgram *program, Buffer *const *inputs, Buffer **out_outputs);

#endif
