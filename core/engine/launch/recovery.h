/* What becomes of pending work when a launch fails.
 *
 * The work is halved until the faulty op is found. The rest is computed, and what depends on that
 * op is lost. If the device ran out of memory, and that would lose a tensor that is being updated
 * in place, all later updates are undone: PyTorch would have raised at that op, and never run them.
 */
#ifndef TT_ENGINE_LAUNCH_RECOVERY_H
#define TT_ENGINE_LAUNCH_RECOVERY_H

#include "engine/record/recording.h"

typedef struct Recovery {
  Recording *pending;
  int count;        /* of the first records, which failed together */
  int update_count; /* of the last, an optimizer's. Lack of memory undoes all of them or none */

  /* Launches the first records. A failure that is final must not be tried again. */
  TtStatus (*launch)(void *context, int count, bool *out_is_final);
  void *context;

  bool has_undone_updates; /* a result */
} Recovery;

/* Consumes the failure. Returns the first one that it traced to one op, or else the original. Work
 * that only had to be split to fit in memory has not failed. */
TtStatus recovery_salvage(Recovery *recovery, TtStatus original);

/* Drops the pending records that need a lost value. With a collective go all later ones, which the
 * peers would take for it. */
void recovery_spread_losses(Recording *pending);

#endif
