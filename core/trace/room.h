/* Whether the device has the memory for a launch. A launch that runs out of it later has already
 * consumed its donations, and those are a model's weights. */
#ifndef TT_TRACE_ROOM_H
#define TT_TRACE_ROOM_H

#include "runtime/runtime.h"

/* Where memory is short, it first waits for earlier launches to give theirs back. */
TtStatus room_check(const Executable *executable);

#endif
