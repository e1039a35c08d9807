#include "cost/targets.h"
#include "engine/api/cutting.h"
#include "engine/policy/marks.h"
#include "torchtpu_check.h"

/* The setting changes even if the pending work fails, so that a `with` block always restores it. */
static TtStatus cut_for_setting(Engine *engine, bool changes) {
  return changes && !engine->is_forked ? cut_all(engine, TT_CUT_MODE, "a setting changes") : NULL;
}

TtStatus tt_set_mode(TtMode mode) {
  if (mode > TT_MODE_FUSED) return status_create(TT_VALUE_ERROR, "there is no mode %d", (int)mode);
  Engine *engine = engine_lock();
  TtStatus status = cut_for_setting(engine, mode != engine->situation.mode);
  engine->situation.mode = mode;
  return engine_leave(engine, status);
}

TtStatus tt_set_check_nans(bool enabled) {
  Engine *engine = engine_lock();
  TtStatus status = cut_for_setting(engine, enabled != engine->situation.check_nans);
  engine->situation.check_nans = enabled;
  return engine_leave(engine, status);
}

TtStatus tt_drop_data(void) {
  Engine *engine;
  TRY(engine_enter(&engine));
  TtStatus status = cut_for_setting(engine, true);
  engine->heap.drops_data = true;
  device_drop_data(engine->heap.device);
  return engine_leave(engine, status);
}

void tt_set_bounding(TtBounding bounding) {
  Engine *engine = engine_lock();
  engine->situation.bounding = bounding;
  if (!engine->is_forked) plans_clear(&engine->launcher.planner.plans, engine->heap.device);
  history_forget_programs(&engine->situation.history);
  engine_unlock(engine);
}

TtStatus tt_assume_target(const char *name) {
  Target target;
  TRY(target_parse(name, &target));
  Engine *engine = engine_lock();
  engine->situation.costs = costs_for("tpu", target.chip->kinds[0]);
  return engine_leave(engine, NULL);
}

void tt_mark_dynamic(int64_t size, int64_t bound) {
  Engine *engine = engine_lock();
  history_note_mark(&engine->situation.history, size, bound);
  engine_unlock(engine);
}

TtMode tt_mode(void) {
  Engine *engine = engine_lock();
  TtMode mode = engine->situation.mode;
  engine_unlock(engine);
  return mode;
}

bool tt_check_nans(void) {
  Engine *engine = engine_lock();
  bool enabled = engine->situation.check_nans;
  engine_unlock(engine);
  return enabled;
}
