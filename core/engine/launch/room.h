/* Has a training step that would not fit save memory: see cost/savings.h. The planner has chosen a
 * level by the cost model. Here the compiler's own figure is held against what is free. */
#ifndef TT_ENGINE_LAUNCH_ROOM_H
#define TT_ENGINE_LAUNCH_ROOM_H

#include "engine/launch/in_flight.h"
#include "engine/launch/planner.h"

/* Raises the level of the plan in hand until it fits, or nothing more can be saved. */
TtStatus room_fit_plan(Planner *planner, InFlight *work);

/* Counts a launch of that plan, and tells the user of the first that recomputes. */
void room_note_launch(Planner *planner, TtStats *stats);

#endif
