#include "engine/observe/profile.h"

#include <string.h>

#include "base/log.h"
#include "base/text.h"

typedef struct Scope {
  uint16_t id;
  char path[];
} Scope;

void profile_start_tracer(Profile *profile, Device *device) {
  if (device && !profile->tracer && !profile->tracer_failure && device_has_tracer(device))
    profile->tracer_failure =
        tracer_start(device, profile->options, profile->options_size, &profile->tracer);
}

TtStatus profile_begin(Profile *profile, const void *options, size_t options_size) {
  if (profile->number) return status_create(TT_RUNTIME_ERROR, "a profile is already running");
  profile->options = arena_copy(&profile->arena, options, options_size);
  if (!profile->options) return status_no_memory();
  profile->options_size = options_size;
  profile->number = ++profile->last_number;
  return NULL;
}

TtStatus profile_end(Profile *profile, Device *device, char **out_trace, size_t *out_size) {
  TtStatus status = profile->tracer_failure;
  if (profile->tracer) status = tracer_finish(device, profile->tracer, out_trace, out_size);
  map_clear(&profile->scopes_by_path, NULL);
  VECTOR_FREE(&profile->scopes);
  arena_deinitialize(&profile->arena);
  *profile = (Profile){.last_number = profile->last_number};
  return status;
}

uint16_t profile_scope_id(Profile *profile, const char *path) {
  size_t size = strlen(path);
  const Scope *known = map_peek(&profile->scopes_by_path, path, size);
  if (known) return known->id;
  if (!profile->number || !size || profile->scopes.count == UINT16_MAX) return 0;
  Scope *scope = arena_allocate(&profile->arena, sizeof *scope + size + 1);
  if (!scope || !VECTOR_PUSH(&profile->scopes, scope)) return 0;
  scope->id = (uint16_t)profile->scopes.count;
  memcpy(scope->path, path, size + 1);
  void **place = map_insert(&profile->scopes_by_path, path, size);
  if (place) *place = scope;
  return scope->id;
}

static void append_name(const Profile *profile, Text *text, const Record *record) {
  if (log_wants(TT_LOG_WORK)) {
    text_append_int(text, record->scope);
    return;
  }
  if (record->scope && record->scope <= profile->scopes.count)
    text_format(text, "%s/", profile->scopes.items[record->scope - 1]->path);
  text_append(text, record->fragment->name);
}

TtStatus profile_name_program(const Profile *profile, TtProgram *program, const Batch *batch) {
  if (!profile->number && !log_wants(TT_LOG_WORK)) return NULL;
  program->profile_number = profile->number;
  program->names = (const char **)arena_allocate(
      &program->arena, (size_t)batch->end.record * sizeof *program->names);
  if (!program->names) return status_no_memory();
  for (int i = 0; i < batch->end.record; i++) {
    Text text = {0};
    append_name(profile, &text, &batch->recording->records.items[i]);
    char *name = NULL;
    TRY(text_finish(&text, &name));
    program->names[i] = arena_copy_string(&program->arena, name);
    memory_free(name);
    if (!program->names[i]) return status_no_memory();
  }
  return NULL;
}
