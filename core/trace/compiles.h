/* The executables that have been asked for, and that nobody has waited for yet.
 *
 * One is "settled" once it has been waited for, and only then counted and logged. So what the rest
 * of the engine sees never depends on how long a compile took. */
#ifndef TT_TRACE_COMPILES_H
#define TT_TRACE_COMPILES_H

#include "trace/program.h"

/* Starts loading or compiling the text of the batch's program, unless it is in memory. */
TtStatus compiles_request(const Batch *batch, Device *device, const char *text,
                          Executable **out_executable);

bool compiles_is_settled(const Executable *executable);

/* Gives the compile's failure, or TT_INTERRUPTED. */
TtStatus compiles_settle(Executable *executable);

/* Waits for all, but for those that an interruption left behind. Reports no failure. */
void compiles_settle_all(void);

#endif
