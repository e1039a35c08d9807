/* Launching pending work that holds collectives.
 *
 * Devices can run a program together only if it is the same on all of them, and ranks may record
 * and cut differently. So before such a launch the ranks compare what they have. They run the
 * whole of it if that is equal; else the stretch from the first collective to the last that all
 * have reached, if that is equal; and else each collective as a program of its own. */
#ifndef TT_ENGINE_DISTRIBUTED_AGREEMENT_H
#define TT_ENGINE_DISTRIBUTED_AGREEMENT_H

#include "engine/launch/launcher.h"
#include "engine/ranks/peers.h"

typedef struct Agreement {
  Launcher *launcher;
  Peers peers; /* of the collectives in hand */
  VECTOR(struct Offer) offers;
  TtTransfer *transfer; /* of the collective that is being recorded, if the host carries it */

  /* The next collectives, which the ranks have agreed to run one by one. */
  int isolated_count;
  bool are_calls_checked;

  /* All pending records but this many last ones run in parts, until their program is earned. */
  int count_after_parts;
} Agreement;

/* As `launch`, but some of the records may have run before a failure. A collective that fails is
 * never tried again: its output is lost, and `out_is_final` is set. */
TtStatus agreement_launch(Agreement *agreement, int count, bool *out_is_final);

/* How many pending records there are up to and with the last collective. */
int collectives_end(const Agreement *agreement);

#endif
