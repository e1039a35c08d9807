/* Taking set-up work out of a fused program.
 *
 * Weights that are drawn on the device, and the state that an optimizer makes in its first step,
 * would give the first step a big program of its own. Run one op at a time they need a few small
 * ones, and what remains is the program of every later step. */
#ifndef TT_ENGINE_POLICY_SETUP_H
#define TT_ENGINE_POLICY_SETUP_H

#include "engine/policy/history.h"

#define SETUP_REASON "set-up work runs apart from the step, op by op"

typedef struct Setup {
  int count;
  bool *is_chosen;      /* for each pending record, or NULL. The caller frees it */
  uint64_t model;       /* a hash of the work that looked like making a model, or zero */
  uint64_t plain_calls; /* a hash of the calls, if they are a step that has none, or zero */
} Setup;

/* Looks among the first `count` records. Those from `optimizer_start` on are an optimizer's. */
Setup setup_decide(const History *history, const Recording *pending, int count,
                   int optimizer_start);
void history_note_setup(History *history, const Setup *setup);

/* Whether the first record, which is set-up work, is better done by uploading zeros. */
bool setup_uploads_zeros(const Recording *pending);

#endif
