/* Taking pending records to the queue, as one launch or in parts, as the planner says. */
#ifndef TT_ENGINE_LAUNCH_LAUNCHER_H
#define TT_ENGINE_LAUNCH_LAUNCHER_H

#include "engine/launch/planner.h"
#include "engine/launch/queue.h"
#include "engine/observe/capture.h"

typedef struct Launcher {
  Recording *pending; /* a window on it, while parts are launched */
  TtStats *stats;
  Planner planner;
  Queue queue;
  TtCapture *open_captures;
} Launcher;

typedef enum LaunchKind {
  LAUNCH_NOW,
  LAUNCH_LATER, /* of one record, which may wait in the queue rather than for its compile */
  LAUNCH_SETUP, /* the same, for set-up work */
} LaunchKind;

/* Launches the first `count` pending records and removes them. After a failure those that did not
 * run are still pending, though an input that the device had already taken is lost. */
TtStatus launch(Launcher *launcher, int count, LaunchKind kind);

typedef struct Proposal {
  uint64_t fingerprint; /* of the program, or zero if there is none */
  uint64_t likeness;    /* not zero if there is none yet, because parts compile sooner */
  int64_t level;        /* that this rank needs: see cost/savings.h */
} Proposal;

/* The same in two steps, for records that peers run together. The second may follow if there is a
 * program, and nothing has changed since. All take the highest level that one of them proposed. */
Proposal launch_propose(Launcher *launcher, int count, const struct Peers *peers);
TtStatus launch_proposed(Launcher *launcher, int level);

/* Follows a proposal that all peers share the likeness of. Starts its compile if that is due. */
void launch_prepare_proposed(Launcher *launcher);

/* As `launch`, for the work between the collectives of an unearned proposal. */
TtStatus launch_part(Launcher *launcher, int count);

/* Launches the first record, a collective, as a program that is the same on all ranks. */
TtStatus launch_alone(Launcher *launcher, const struct Peers *peers);

/* Gives that program to any open capture, and launches nothing. */
void launch_show_alone(Launcher *launcher, const struct Peers *peers);

#endif
