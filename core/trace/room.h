/* Whether the device has the memory for a launch. A launch that runs out of it later has already
 * consumed its donations, and those are a model's weights. */
#ifndef TT_TRACE_ROOM_H
#define TT_TRACE_ROOM_H

#include "runtime/runtime.h"

/* Where memory is short, it first waits for earlier launches to give theirs back. */
TtStatus room_check(const Executable *executable);

/* Whether the pending work would have fitted if each op had run at its call. */
TtStatus room_for_eager_peak(bool *out_fits);

/* Whether the failure is the device's lack of memory, and not the host's. */
static inline bool room_is_lacking(TtStatus failure) {
  return tt_status_code(failure) == TT_OUT_OF_MEMORY && !status_is_no_memory(failure);
}

#endif
