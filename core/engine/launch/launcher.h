/* Taking pending records to the queue: asks the policies for their form, and finds their plan. */
#ifndef TT_ENGINE_LAUNCH_LAUNCHER_H
#define TT_ENGINE_LAUNCH_LAUNCHER_H

#include "engine/launch/queue.h"
#include "engine/observe/capture.h"
#include "engine/observe/dump.h"
#include "engine/observe/explain.h"
#include "engine/observe/profile.h"
#include "engine/policy/history.h"

typedef struct Launcher {
  Recording *pending;
  Situation *situation;
  TtStats *stats;
  Plans plans;
  Queue queue;

  /* The launch in hand. It has no plan if it has nothing to compute. */
  Batch batch;
  Plan *plan;
  Reasons reasons;

  /* These only look on. */
  TtCapture *open_captures;
  Profile profile;
  RecentPrograms recent;
} Launcher;

typedef enum LaunchKind {
  LAUNCH_NOW,
  LAUNCH_LATER, /* of one record, which may wait in the queue rather than for its compile */
  LAUNCH_SETUP, /* the same, for set-up work */
} LaunchKind;

/* Launches the first `count` pending records and removes them. After a failure those that did not
 * run are still pending, though an input that the device had already taken is lost. */
TtStatus launch(Launcher *launcher, int count, LaunchKind kind);

/* The same in two steps, for records that peers run together. The first gives the program's
 * fingerprint, or zero if there is none, and the second may follow if nothing has changed since. */
uint64_t launch_propose(Launcher *launcher, int count, const struct Peers *peers);
TtStatus launch_proposed(Launcher *launcher);

/* Launches the first record, a collective, as a program that is the same on all ranks. */
TtStatus launch_alone(Launcher *launcher, const struct Peers *peers);

/* Gives that program to any open capture, and launches nothing. */
void launch_show_alone(Launcher *launcher, const struct Peers *peers);

#endif
