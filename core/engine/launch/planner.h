/* From a batch to its plan: asks the policies, and has the program made and compiled. */
#ifndef TT_ENGINE_LAUNCH_PLANNER_H
#define TT_ENGINE_LAUNCH_PLANNER_H

#include "engine/launch/checks.h"
#include "engine/launch/compiles.h"
#include "engine/launch/plans.h"
#include "engine/observe/dump.h"
#include "engine/observe/explain.h"
#include "engine/observe/profile.h"
#include "engine/record/signature.h"

typedef struct Planner {
  Situation *situation;
  Fragments *fragments;
  Compiles *compiles;
  Checks *checks;
  Plans plans;
  int64_t eager_bytes; /* what the cut's work would have added to the memory in use, op by op */
  int update_count;    /* of the cut's last records, which are an optimizer's */

  /* The launch in hand. It has no plan if it has nothing to compute, or runs in parts. */
  Batch batch;
  Plan *plan;
  bool has_new_blocks;
  uint64_t due_whole; /* the hash of the one program for those parts, if its compile is to start */
  uint64_t likeness; /* of those parts, equal on peers that can be expected to share that program */
  Reasons reasons;

  bool peer_lacks_room; /* so the batch must be one program, as it is there */

  /* These only look on. */
  Profile profile;
  RecentPrograms recent;
  bool has_told_of_savings;
} Planner;

/* For a batch that has been gathered. */
TtStatus planner_choose(Planner *planner, Form *form);
TtStatus planner_give_up_padding(Planner *planner, Form *form);

/* Starts the compile of the whole that is due, if any. With peers, planner_choose leaves that. */
void planner_start_whole(Planner *planner);

/* Starts the compile of the batch's exact program, if planner_choose will want it. */
TtStatus planner_look_ahead(Planner *planner);

/* These are for the plan in hand. The first comes before each of its launches, and replaces a quick
 * program when that is due. */
TtStatus planner_count_launch(Planner *planner);
TtStatus planner_await(Planner *planner);
TtStatus planner_name_for_profile(Planner *planner);
TtStatus planner_set_level(Planner *planner, int level); /* see cost/savings.h */

bool planner_may_save(const Planner *planner, const Plan *plan);

/* The device's limit less what our tensors hold. Unlike what is free, it never depends on timing.
 */
int64_t planner_room(const Planner *planner);

#endif
