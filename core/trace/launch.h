/* Running pending work on the device. */
#ifndef TT_TRACE_LAUNCH_H
#define TT_TRACE_LAUNCH_H

#include "runtime/runtime.h"
#include "trace/team.h"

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

/* The same in two steps, for records that a team runs together. The first gives the program's
 * fingerprint, or zero if there is none, and the second may follow if nothing has changed since. */
uint64_t launch_propose(int count, const Team *team);
TtStatus launch_proposed(void);

/* Launches the first record, a collective, as a program that is the same on all ranks. */
TtStatus launch_alone(const Team *team);

/* Gives that program to any open capture, and launches nothing. */
void launch_show_alone(const Team *team);

#endif
