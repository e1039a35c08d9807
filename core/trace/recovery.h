/* What becomes of pending work when a launch fails.
 *
 * The work is halved until the faulty op is found. The rest is computed, and what depends on that
 * op is lost. If the device ran out of memory, and that would lose a tensor that is being updated
 * in place, all later updates are undone: PyTorch would have raised at that op, and never run them.
 */
#ifndef TT_TRACE_RECOVERY_H
#define TT_TRACE_RECOVERY_H

#include "base/status.h"

/* The first `count` pending records failed together, with `original`, which this consumes. The last
 * `update_count` are an optimizer's, and lack of memory undoes all of them or none. Returns the
 * first failure that it traced to one op, or else the original. Work that only had to be split to
 * fit in memory has not failed. */
TtStatus recovery_salvage(int count, int update_count, TtStatus original);

/* Drops the pending records that need a lost value. */
void recovery_spread_losses(void);

/* Counts the times that updates were undone. */
int64_t recovery_undo_count(void);

#endif
