#include "engine/policy/op_by_op.h"

#include "base/optimizations.h"

static const char op_sets[] = "op sets", compiled_wirings[] = "compiled wirings";

/* Of the batches that use one set of ops. */
typedef struct OpSet {
  int unused_compiles, streak;
  uint64_t last_wiring;
} OpSet;

static bool concerns(const Batch *batch) {
  return is_enabled(TT_OPTIMIZE_OP_BY_OP) && !batch->peers &&
         batch->end.record >= MIN_OP_BY_OP_RECORDS;
}

static int streak_with(const OpSet *set, const Batch *batch) {
  return set->last_wiring == batch->outline.wiring ? set->streak + 1 : 1;
}

TtStatus op_by_op_decide(const Situation *situation, const Batch *batch, Form *form) {
  if (!concerns(batch)) return NULL;
  const History *history = &situation->history;
  const BatchOutline *outline = &batch->outline;
  const OpSet *set = history_read(history, op_sets, outline->op_set, sizeof *set);
  form->op_set = outline->op_set;
  /* Unfused, the work itself is taken to double. */
  Charge charge = {
      "op by op", outline->wiring, 0,
      batch->end.record * situation->costs->launch + outline->work * situation->costs->work};
  if (!set || set->unused_compiles < MAX_UNUSED_COMPILES ||
      streak_with(set, batch) >= STEADY_STREAK ||
      history_read(history, compiled_wirings, outline->wiring, 0) ||
      waste_exceeds_compile(situation, charge, batch))
    return NULL;
  form_charge(form, charge);
  form_choose(form, FORM_OP_BY_OP, "steps keep differing in their ops, so they run op by op");
  return NULL;
}

TtStatus op_by_op_note(Situation *situation, const Batch *batch, Form *form) {
  if (!concerns(batch)) return NULL;
  History *history = &situation->history;
  OpSet *set = history_write(history, op_sets, batch->outline.op_set, sizeof *set);
  if (!set) return status_no_memory();
  set->streak = streak_with(set, batch);
  set->last_wiring = batch->outline.wiring;
  if (form->kind == FORM_OP_BY_OP) return NULL;
  set->unused_compiles += !history_read(history, compiled_wirings, batch->outline.wiring, 0);
  return history_write(history, compiled_wirings, batch->outline.wiring, 0) ? NULL
                                                                            : status_no_memory();
}

void history_note_reuse(History *history, uint64_t op_set) {
  OpSet *set = history_write(history, op_sets, op_set, sizeof *set);
  if (!set) return;
  set->unused_compiles -= COMPILES_EXCUSED_BY_REUSE;
  if (set->unused_compiles < 0) set->unused_compiles = 0;
}
