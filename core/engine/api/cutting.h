/* Acting on a cut.
 *
 * After a failure nothing is pending: what could still be computed has been, and the rest is lost.
 * Only a collective that fails leaves pending what does not need it. After TT_INTERRUPTED nothing
 * is lost, and work is still pending. */
#ifndef TT_ENGINE_API_CUTTING_H
#define TT_ENGINE_API_CUTTING_H

#include "engine/api/engine.h"
#include "engine/policy/cuts.h"

TtStatus make_cut(Engine *engine, Cut cut);

/* Asks the policies, and makes the cut if they want one. */
static inline TtStatus cut_if_due(Engine *engine, CutQuestion question) {
  question.pending = &engine->pending;
  question.carries_on_host = engine->world.carrier == TT_CARRIER_HOST;
  Cut cut = cuts_decide(&engine->situation, &question);
  return cut.reason ? make_cut(engine, cut) : NULL;
}

/* For a cut that the caller needs. It leaves nothing pending, and nothing in the queue. */
TtStatus cut_all(Engine *engine, TtCut kind, const char *reason);

/* Waits for all that has been launched, and gives the first failure. */
TtStatus wait_for_all(Engine *engine);

#endif
