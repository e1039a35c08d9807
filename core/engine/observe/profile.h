/* A running profile: the plugin's tracer, and the names that programs carry meanwhile. */
#ifndef TT_ENGINE_OBSERVE_PROFILE_H
#define TT_ENGINE_OBSERVE_PROFILE_H

#include "base/map.h"
#include "engine/program/program.h"
#include "runtime/pjrt/tracer.h"
#include "torchtpu_profile.h"

/* Zero is none. */
typedef struct Profile {
  uint32_t number, last_number; /* the first is zero unless one is running */
  Arena arena;
  Map scopes_by_path;
  VECTOR(const struct Scope *) scopes; /* by id, from 1 */
  const char *options;
  size_t options_size;
  Tracer *tracer;
  TtStatus tracer_failure;
} Profile;

TtStatus profile_begin(Profile *profile, const void *options, size_t options_size);
TtStatus profile_end(Profile *profile, Device *device, char **out_trace, size_t *out_size);

/* Starts it if it has not been. The device may be NULL, or be opened only while a profile runs. */
void profile_start_tracer(Profile *profile, Device *device);

/* For a record. Zero is no scope, which is also given once the ids or memory have run out. */
uint16_t profile_scope_id(Profile *profile, const char *path);

/* Gives the program a name for each of the batch's records, if a profile or the log wants them. */
TtStatus profile_name_program(const Profile *profile, TtProgram *program, const Batch *batch);

#endif
