#include "engine/launch/room.h"

#include <math.h>
#include <stdio.h>

#include "engine/program/fitting.h"

/* By what factor the plan must shrink: one if it fits, and a guess if no size is known. */
static TtStatus find_shrinkage(Planner *planner, InFlight *work, double *out_factor) {
  const double guess = 0.8, nearly_all = 0.98;
  *out_factor = guess;
  TtStatus status = planner_await(planner);
  if (is_lack_of_room(status)) {
    tt_status_free(status); /* the launch meets it again */
    return NULL;
  }
  TRY(status);
  int64_t needed = executable_working_bytes(planner->plan->executable);
  bool fits = false;
  TRY(in_flight_make_room(work, needed, 1, &fits));
  int64_t unused =
      fits ? needed
           : device_free_bytes(work->heap->device, work->heap->memory.buffer_bytes.current);
  if (fits || unused < needed)
    *out_factor = fits ? 1 : nearly_all * (double)unused / (double)needed;
  return NULL;
}

/* Peers compile only what they have agreed on, unless that is close to the limit. */
static bool is_worth_a_look(const Planner *planner) {
  const Plan *plan = planner->plan;
  if (!plan || !planner_may_save(planner, plan)) return false;
  return plan->is_ready || !planner->batch.peers ||
         2 * program_most_bytes(plan->program) > planner_room(planner);
}

TtStatus room_fit_plan(Planner *planner, InFlight *work) {
  while (is_worth_a_look(planner)) {
    const TtProgram *program = planner->plan->program;
    const Costs *costs = planner->situation->costs;
    double factor = 1;
    TRY(find_shrinkage(planner, work, &factor));
    if (factor == 1) return NULL;
    Level now, next;
    TRY(program_choose_level(program, costs, INT64_MAX, &now));
    int64_t room = llround(factor * (double)now.bytes);
    TRY(program_choose_level(program, costs, room, &next));
    if (next.number == now.number || !level_may_fit(next, room)) return NULL;
    TRY(planner_set_level(planner, next.number));
  }
  return NULL;
}

void room_note_launch(Planner *planner, TtStats *stats) {
  TtSavings savings = planner->plan->program->savings;
  if (!savings.recomputed) return;
  stats->recomputing_launches++;
  if (planner->has_told_of_savings) return;
  planner->has_told_of_savings = true;
  (void)fprintf(stderr,
                "torchtpu: a training step would not fit in memory, so it computes %d of the %d "
                "parts of its forward pass a second time%s. That takes longer than a step that "
                "fits. This is said once, and TORCH_TPU_DISABLE=recompute turns it off.\n",
                savings.recomputed, savings.segments,
                savings.offloaded ? ", and keeps some of their inputs in the host's memory" : "");
}
