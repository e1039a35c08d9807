/* Running pending work on the device. */
#ifndef TT_TRACE_LAUNCH_H
#define TT_TRACE_LAUNCH_H

#include "base/status.h"

/* Launches the first `count` pending records and removes them. After a failure those that did not
 * run are still pending, though an input that the device had already taken is lost. */
TtStatus launch(int count);

/* Waits until at most this many launches, 0 to 2, are unfinished. */
TtStatus launches_wait(int most_in_flight);
bool launches_are_done(void);

#endif
