/* Launching pending work that holds collectives.
 *
 * Devices can run a program together only if it is the same on all of them, and ranks may record
 * and cut differently. So before such a launch the ranks compare what they have. They run the
 * whole of it if that is equal; else the stretch from the first collective to the last that all
 * have reached, if that is equal; and else each collective as a program of its own. */
#ifndef TT_TRACE_COLLECTIVES_H
#define TT_TRACE_COLLECTIVES_H

#include "base/status.h"

/* As `launch`, but some of the records may have run before a failure. A collective that fails is
 * never tried again: its output is lost, and `out_is_final` is set. */
TtStatus collectives_launch(int count, bool *out_is_final);

/* How many pending records there are up to and with the last collective. */
int collectives_end(void);

/* Whether the newest record is a collective that does not wait for a cut. */
bool collectives_are_urgent(void);

/* Drops what the ranks have agreed on. */
void collectives_forget(void);

#endif
