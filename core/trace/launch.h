/* Running pending work on the device. */
#ifndef TT_TRACE_LAUNCH_H
#define TT_TRACE_LAUNCH_H

#include "runtime/runtime.h"

/* Launches the first `count` pending records and removes them. After a failure those that did not
 * run are still pending, though an input that the device had already taken is lost. */
TtStatus launch(int count);

typedef enum LaunchFlags {
  LAUNCH_NOW = 0,
  LAUNCH_LATER = 1, /* it may join the backlog, rather than wait for a compile */
  LAUNCH_ONE_OFF = 2,
} LaunchFlags;

/* The same for one record. The flags are any of those above. */
TtStatus launch_one(unsigned flags);

/* Takes over the fence of a launch that has just been made. */
void launches_track(Fence *fence);

/* Waits until at most this many launches, 0 to 2, are unfinished. */
TtStatus launches_wait(int most_in_flight);
bool launches_are_done(void);

#endif
