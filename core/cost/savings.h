/* How far a training step has to go to fit in memory.
 *
 * A level says so in one number. At level N the first N segments of the forward pass are computed
 * again, since theirs are the values that would be held longest. Once all are, each further level
 * keeps what one more of them passes on in the host's memory. */
#ifndef TT_COST_SAVINGS_H
#define TT_COST_SAVINGS_H

#include "cost/chips.h"
#include "ir/graph.h"
#include "torchtpu_check.h"

typedef struct Step {
  const Graph *graph;
  uint32_t backward_origin; /* see segments_find */
  const int *donations;
  const Chip *chip; /* that its memory is estimated for */
  bool can_offload;
} Step;

/* For a level above zero. The graph has the same parameters and outputs. */
TtStatus step_at_level(const Step *step, int level, Graph **out_graph, TtSavings *out_savings);

typedef struct Level {
  int number;
  int64_t bytes; /* that the step then needs besides its arguments, by the cost model */
} Level;

/* The compiler's figure may be a little below the cost model's. */
static inline bool level_may_fit(Level level, int64_t room) { return level.bytes / 5 * 4 <= room; }

/* The lowest from `lowest` up that needs no more than `room`. Failing that, the highest, unless it
 * saves nothing. */
TtStatus step_choose_level(const Step *step, int lowest, int64_t room, Level *out_level);

#endif
