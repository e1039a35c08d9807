#include "runtime/compiler.h"

#include <string.h>

#include "base/timeline.h"
#include "runtime/cache.h"

typedef struct Job {
  Device *device;
  const char *text;
  size_t size;
  CompileOptions options;
  Digest key;
  PJRT_LoadedExecutable *loaded;
  Origin origin;
} Job;

static Compiler compiler_of(const Device *device) {
  enum { MEASURED_API_MINOR = 81 }; /* xla-cpu-pjrt 0.0.1 */
  if (!device->is_cpu) return options_compiler_for(device->info.kind);
  return device->info.api_minor == MEASURED_API_MINOR ? COMPILER_MEASURED_CPU : COMPILER_CPU;
}

static TtStatus compile_with(Job *job, CompileOptions options) {
  PJRT_Program program = program_from_text(job->text, job->size);
  PJRT_ARGS(Client_Compile, args, .client = job->device->client, .program = &program,
            .compile_options = options.bytes, .compile_options_size = options.size);
  TtStatus status = PJRT_CALL(job->device->api, Client_Compile, &args);
  if (!status) job->loaded = args.executable;
  job->origin = ORIGIN_COMPILER;
  return status_prefix(status, "XLA could not compile a program");
}

static TtStatus compile(Job *job) {
  TtStatus status = compile_with(job, job->options);
  if (!options_may_have_overflowed(compiler_of(job->device), job->text, status)) return status;
  tt_status_free(status);
  CompileOptions plain;
  TRY(options_encode(COMPILER_OTHER, NULL, job->device->id, job->text, &plain));
  status = compile_with(job, plain);
  memory_free(plain.bytes);
  return status;
}

Digest compiler_key(const Digest *identity, CompileOptions options, const char *text) {
  Sha256 hash = sha256_begin();
  sha256_add_field(&hash, identity, sizeof *identity);
  sha256_add_field(&hash, options.bytes, options.size);
  sha256_add_field(&hash, text, strlen(text));
  return sha256_end(&hash);
}

/* Consumes the entry. One that the plugin refuses is a miss. */
static bool load(Job *job, Entry entry) {
  if (!entry.bytes) return false;
  PJRT_ARGS(Executable_DeserializeAndLoad, args, .client = job->device->client,
            .serialized_executable = entry.bytes + ENTRY_HEADER_BYTES,
            .serialized_executable_size = entry.size - ENTRY_HEADER_BYTES);
  TtStatus status = PJRT_CALL(job->device->api, Executable_DeserializeAndLoad, &args);
  entry_deinitialize(&entry);
  if (!status) job->loaded = args.loaded_executable;
  tt_status_free(status);
  job->origin = ORIGIN_DISK;
  return job->loaded != NULL;
}

TtStatus compiler_save(const PJRT_Api *api, PJRT_Executable *executable, TtCache *cache,
                       const Digest *key) {
  PJRT_ARGS(Executable_Serialize, args, .executable = executable);
  TRY(PJRT_CALL(api, Executable_Serialize, &args));
  cache_write(cache, key, args.serialized_bytes, args.serialized_bytes_size);
  args.serialized_executable_deleter(args.serialized_executable);
  return NULL;
}

static TtStatus save(const Job *job) {
  const PJRT_Api *api = job->device->api;
  PJRT_ARGS(LoadedExecutable_GetExecutable, unloaded, .loaded_executable = job->loaded);
  TRY(PJRT_CALL(api, LoadedExecutable_GetExecutable, &unloaded));
  TtStatus status = compiler_save(api, unloaded.executable, job->device->disk, &job->key);
  PJRT_DESTROY(api, Executable, executable, unloaded.executable);
  return status;
}

static TtStatus load_or_compile(Job *job) {
  TtCache *disk = job->device->disk;
  if (!disk) return compile(job);
  job->key = compiler_key(&job->device->identity, job->options, job->text);
  if (load(job, cache_read(disk, &job->key))) return NULL;

  /* Many times what a compile takes: half a minute, and a second for each KB of text. */
  cache_claim(disk, &job->key, 30000 + (int64_t)job->size);
  TtStatus status = NULL;
  if (!load(job, cache_fetch(disk, &job->key))) {
    status = compile(job);
    if (!status) tt_status_free(save(job));
  }
  cache_unclaim(disk, &job->key);
  return status;
}

TtStatus compiler_load(Device *device, const char *text, PJRT_LoadedExecutable **out_loaded,
                       Origin *out_origin) {
  Job job = {.device = device, .text = text, .size = strlen(text)};
  TRY(options_encode(compiler_of(device), device->flags, device->id, text, &job.options));
  int64_t start = span_begin();
  TtStatus status = load_or_compile(&job);
  span_end(job.origin == ORIGIN_DISK ? TT_SPAN_LOAD : TT_SPAN_COMPILE, start, (int64_t)job.size);
  memory_free(job.options.bytes);
  *out_loaded = job.loaded;
  *out_origin = job.origin;
  return status;
}
