/* All that a policy may know besides the work in hand.
 *
 * A policy is a pure function. It reads a const Situation and returns a decision with its reason.
 * Whoever acts on the decision has it noted here. The history holds only what this process
 * recorded: no time, and nothing of the caches, the log or a profile. So seeded runs repeat. */
#ifndef TT_ENGINE_POLICY_HISTORY_H
#define TT_ENGINE_POLICY_HISTORY_H

#include "base/map.h"
#include "cost/costs.h"
#include "engine/policy/limits.h"
#include "engine/record/batch.h"

/* One choice of bounds for the batches that differ only in their numbers. */
typedef struct Sizing {
  struct Sizing *next;
  Bounds *bounds; /* with no variables, it only remembers an exact batch */
  uint32_t id;    /* never reused */
  bool has_failed;
} Sizing;

typedef struct Structure {
  Sizing *sizings;                  /* newest first */
  int64_t exact_count, exact_steps; /* the latter counts the steps in which it got such a program */
  uint64_t last_exact_step;
} Structure;

/* From tt_mark_dynamic. Sizes are told apart by value, and a wrong guess only costs padding. */
typedef struct Marks {
  struct Mark {
    int64_t size, bound;
    uint64_t step;
  } items[MAX_MARKS];
  int next;
} Marks;

/* Zero is empty. */
typedef struct History {
  uint64_t step; /* counts the cuts that end one */
  TtCut last_cut;

  /* Of the pending work. */
  int backward_end; /* how many records precede the end of the last backward pass */
  int head_starts;  /* cuts of that kind in this step */
  bool is_in_backward, is_training;
  bool step_has_ended; /* with the last record, so the next cut is that step's */
  int64_t uploaded_bytes;
  int64_t returned_bytes, last_returned_bytes; /* of uploads from pinned memory; the last apart */

  /* For each dtype, a bit for each rank of which an upload had to be read back for padding. */
  uint64_t repadded_ranks[TT_DTYPE_COUNT];

  bool has_independent_variations; /* in any batch so far: see variation.h */

  Marks marks;
  Map structures, notes;
  int64_t number_count, note_bytes; /* what those two hold */
  uint32_t last_sizing_id;
} History;

typedef struct Situation {
  TtMode mode;
  bool check_nans;
  TtBounding bounding;
  const Costs *costs;
  History history;
} Situation;

static inline bool cuts_each_op(const Situation *situation) {
  return situation->mode != TT_MODE_FUSED || situation->check_nans;
}

static inline bool uses_stock_kernels(const Situation *situation) {
  return situation->bounding == TT_BOUNDING_STOCK && cuts_each_op(situation);
}

static inline bool waits_for_each_op(const Situation *situation) {
  return situation->mode == TT_MODE_DEBUG || situation->check_nans;
}

/* A policy's own memory: plain data under a topic, which is a string literal, and a hash. A
 * collision must do no harm. Reading gives NULL if there is no note. Writing makes a zeroed one,
 * and gives NULL if memory is short. */
const void *history_read(const History *history, const char *topic, uint64_t hash, size_t bytes);
void *history_write(History *history, const char *topic, uint64_t hash, size_t bytes);

/* Likewise, for a batch with an outline. */
const Structure *history_read_structure(const History *history, const Batch *batch);
Structure *history_write_structure(History *history, const Batch *batch);
TtStatus history_add_sizing(History *history, Structure *structure, Bounds *bounds); /* takes it */

/* Drops what was written longest ago, if there is too much. Until then pointers stay valid. */
void history_trim(History *history);
void history_forget_programs(History *history);

/* ---- The ledger ----
 *
 * Padding, splitting and blocks each waste some time to spare a compile. The waste is
 * tolerated until, for one occasion of one subject, it has come to the cost of that compile. */
typedef struct Charge {
  const char *topic; /* the kind of waste */
  uint64_t subject;  /* a hash of what causes it, such as one choice of bounds */
  uint64_t occasion; /* a hash of the sizes at hand. A subject keeps its RECENT_OCCASIONS apart */
  double waste;
} Charge;

double ledger_waste(const History *history, Charge account); /* so far */
TtStatus ledger_add(History *history, Charge charge);

static inline bool waste_exceeds_compile(const Situation *situation, Charge account,
                                         const Batch *batch) {
  return ledger_waste(&situation->history, account) >
         compile_cost(situation->costs, batch->end.record);
}

#endif
