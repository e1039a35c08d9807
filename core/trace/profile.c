#include "trace/profile.h"

#include <string.h>

#include "base/map.h"
#include "base/text.h"
#include "base/timeline.h"
#include "runtime/pjrt/tracer.h"
#include "trace/engine.h"

typedef struct Scope {
  uint16_t id;
  char path[];
} Scope;

static uint32_t profile_count;

static struct Profile {
  uint32_t number; /* zero if none is running */
  Arena arena;
  Map scopes_by_path;
  VECTOR(const Scope *) scopes; /* by id, from 1 */
  const char *options;
  size_t options_size;
  Tracer *tracer;
  TtStatus tracer_failure;
} profile;

static _Thread_local struct {
  uint32_t profile_number;
  uint16_t id;
} current;

/* The device may be opened only while the profile runs. */
static void start_tracer(void) {
  if (!engine.device || profile.tracer || profile.tracer_failure) return;
  if (device_has_tracer(engine.device))
    profile.tracer_failure =
        tracer_start(engine.device, profile.options, profile.options_size, &profile.tracer);
}

static TtStatus begin(TtSpanSink sink, const void *options, size_t options_size) {
  if (profile.number) return status_create(TT_RUNTIME_ERROR, "a profile is already running");
  profile.options = arena_copy(&profile.arena, options, options_size);
  if (!profile.options) return status_no_memory();
  profile.options_size = options_size;
  profile.number = ++profile_count;
  start_tracer();
  timeline_set_sink(sink);
  return NULL;
}

TtStatus tt_profile_begin(TtSpanSink sink, const void *options, size_t options_size) {
  if (tt_is_forked()) return engine_enter();
  engine_lock();
  TtStatus status = begin(sink, options, options_size);
  engine_unlock();
  return status;
}

TtStatus tt_profile_end(char **out_trace, size_t *out_size) {
  *out_trace = NULL;
  *out_size = 0;
  if (tt_is_forked()) return engine_enter();
  engine_lock();
  timeline_set_sink(NULL);
  TtStatus status = profile.tracer_failure;
  if (profile.tracer) status = tracer_finish(engine.device, profile.tracer, out_trace, out_size);
  for (int i = 0; i < engine.pending.records.count; i++) engine.pending.records.items[i].scope = 0;
  map_clear(&profile.scopes_by_path, NULL);
  VECTOR_FREE(&profile.scopes);
  arena_deinitialize(&profile.arena);
  profile = (struct Profile){0};
  engine_unlock();
  return status;
}

/* Zero once the ids, or memory, have run out. */
static uint16_t id_of(const char *path) {
  size_t size = strlen(path);
  void **place = map_find(&profile.scopes_by_path, path, size);
  if (place) return ((const Scope *)*place)->id;
  if (!size || profile.scopes.count == UINT16_MAX) return 0;
  Scope *scope = arena_allocate(&profile.arena, sizeof *scope + size + 1);
  if (!scope || !VECTOR_PUSH(&profile.scopes, scope)) return 0;
  scope->id = (uint16_t)profile.scopes.count;
  memcpy(scope->path, path, size + 1);
  place = map_insert(&profile.scopes_by_path, path, size);
  if (place) *place = scope;
  return scope->id;
}

void tt_profile_set_scope(const char *scope) {
  if (tt_is_forked()) return;
  engine_lock();
  current.profile_number = profile.number;
  current.id = profile.number ? id_of(scope) : 0;
  engine_unlock();
}

/* Where each op is a program, the layers of a model share it, and no one's name would be right. */
uint16_t profile_scope(void) {
  return current.profile_number == profile.number && !engine_cuts_each_op() ? current.id : 0;
}

uint32_t profile_log_op(const Fragment *fragment, bool is_traced) {
  static uint32_t count;
  uint32_t number = is_traced ? 0 : ++count;
  log_event(TT_LOG_WORK, "op %u %s", number, fragment->description);
  return number;
}

static void append_name(Text *text, const Record *record) {
  if (log_wants(TT_LOG_WORK)) {
    text_append_int(text, record->scope);
    return;
  }
  if (record->scope && record->scope <= profile.scopes.count)
    text_format(text, "%s/", profile.scopes.items[record->scope - 1]->path);
  text_append(text, record->fragment->name);
}

TtStatus profile_name_program(TtProgram *program, const Batch *batch) {
  if (!profile.number && !log_wants(TT_LOG_WORK)) return NULL;
  program->profile_number = profile.number;
  program->names = (const char **)arena_allocate(
      &program->arena, (size_t)batch->end.record * sizeof *program->names);
  if (!program->names) return status_no_memory();
  for (int i = 0; i < batch->end.record; i++) {
    Text text = {0};
    append_name(&text, &batch->recording->records.items[i]);
    char *name = NULL;
    TRY(text_finish(&text, &name));
    program->names[i] = arena_copy_string(&program->arena, name);
    memory_free(name);
    if (!program->names[i]) return status_no_memory();
  }
  return NULL;
}

TtStatus profile_prepare_launch(Plan *plan, const Batch *batch) {
  start_tracer();
  if (plan->program->profile_number == profile.number) return NULL;
  return plan_rebuild(plan, batch);
}
