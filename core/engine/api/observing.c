/* Captures and profiles. */
#include "base/timeline.h"
#include "engine/api/cutting.h"
#include "torchtpu_check.h"

TtStatus tt_capture_begin(TtCapture **out_capture) {
  Engine *engine;
  TRY(engine_enter(&engine));
  TtStatus status = cut_all(engine, TT_CUT_CAPTURE, "a capture begins");
  TtCapture *capture = status ? NULL : memory_zeroed(sizeof *capture);
  if (capture) {
    capture->next_open = engine->launcher.open_captures;
    engine->launcher.open_captures = *out_capture = capture;
  }
  return engine_leave(engine, status || capture ? status : status_no_memory());
}

static void close_capture(Engine *engine, const TtCapture *capture) {
  TtCapture **link = &engine->launcher.open_captures;
  while (*link && *link != capture) link = &(*link)->next_open;
  if (*link) *link = capture->next_open;
}

TtStatus tt_capture_end(TtCapture *capture) {
  Engine *engine;
  TRY(engine_enter(&engine));
  TtStatus status = cut_all(engine, TT_CUT_CAPTURE, "a capture ends");
  if (!is_interruption(status)) close_capture(engine, capture);
  if (capture->is_incomplete) status = status_first(status, status_no_memory());
  return engine_leave(engine, status);
}

int tt_capture_count(const TtCapture *capture) {
  Engine *engine = engine_lock();
  int count = capture->programs.count;
  engine_unlock(engine);
  return count;
}

static Captured captured_at(const TtCapture *capture, int index) {
  Engine *engine = engine_lock();
  bool exists = index >= 0 && index < capture->programs.count;
  Captured captured = exists ? capture->programs.items[index] : (Captured){0};
  engine_unlock(engine);
  return captured;
}

TtProgram *tt_capture_program(const TtCapture *capture, int index) {
  TtProgram *program = captured_at(capture, index).program;
  if (program) program->references++;
  return program;
}

int64_t tt_capture_other_bytes(const TtCapture *capture, int index) {
  return captured_at(capture, index).other_bytes;
}

void tt_capture_release(TtCapture *capture) {
  if (!capture) return;
  Engine *engine = engine_lock();
  close_capture(engine, capture);
  engine_unlock(engine);
  for (int i = 0; i < capture->programs.count; i++)
    tt_program_release(capture->programs.items[i].program);
  VECTOR_FREE(&capture->programs);
  memory_free(capture);
}

TtStatus tt_profile_begin(TtSpanSink sink, const void *options, size_t options_size) {
  Engine *engine;
  if (tt_is_forked()) return engine_enter(&engine);
  engine = engine_lock();
  TtStatus status = profile_begin(&engine->launcher.planner.profile, options, options_size);
  if (!status) {
    profile_start_tracer(&engine->launcher.planner.profile, engine->heap.device);
    timeline_set_sink(sink);
  }
  return engine_leave(engine, status);
}

TtStatus tt_profile_end(char **out_trace, size_t *out_size) {
  *out_trace = NULL;
  *out_size = 0;
  Engine *engine;
  if (tt_is_forked()) return engine_enter(&engine);
  engine = engine_lock();
  timeline_set_sink(NULL);
  for (int i = 0; i < engine->pending.records.count; i++)
    engine->pending.records.items[i].scope = 0;
  return engine_leave(engine, profile_end(&engine->launcher.planner.profile, engine->heap.device,
                                          out_trace, out_size));
}

void tt_profile_set_scope(const char *scope) {
  if (tt_is_forked()) return;
  Engine *engine = engine_lock();
  this_thread()->profile_number = engine->launcher.planner.profile.number;
  this_thread()->scope = profile_scope_id(&engine->launcher.planner.profile, scope);
  engine_unlock(engine);
}
