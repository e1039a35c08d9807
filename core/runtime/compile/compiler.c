#include "runtime/compile/compiler.h"

#include <string.h>

#include "base/timeline.h"
#include "runtime/cache/cache.h"
#include "runtime/cpu/tuning.h"

typedef struct Job {
  Device *device;
  const Module *module;
  size_t size;
  CompileOptions options;
  Digest key;
  PJRT_LoadedExecutable *loaded;
  Origin origin;
  bool was_refused; /* an entry was found, and could not be loaded */
} Job;

Compiler compiler_of(const Device *device) {
  if (!device->is_cpu) return options_compiler_for(device->info.kind);
  return device->info.api_minor == MEASURED_API_MINOR ? COMPILER_MEASURED_CPU : COMPILER_CPU;
}

static TtStatus check_device(const Device *device, PJRT_LoadedExecutable *loaded) {
  if (!device->handle) return NULL; /* the client of several replicas */
  PJRT_ARGS(LoadedExecutable_AddressableDevices, args, .executable = loaded);
  TRY(PJRT_CALL(device->api, LoadedExecutable_AddressableDevices, &args));
  if (args.num_addressable_devices == 1 && args.addressable_devices[0] == device->handle)
    return NULL;
  return status_create(TT_RUNTIME_ERROR,
                       "the plugin loaded it on another device than this process's, which is %d",
                       device->id);
}

/* A program on the wrong device would fail at its launch, or leave its peers waiting. */
static TtStatus accept(Job *job, PJRT_LoadedExecutable *loaded) {
  TtStatus status = check_device(job->device, loaded);
  if (status)
    PJRT_DESTROY(job->device->api, LoadedExecutable, executable, loaded);
  else
    job->loaded = loaded;
  return status;
}

static TtStatus compile_with(Job *job, CompileOptions options) {
  PJRT_Program program = program_from_text(job->module->text, job->size);
  PJRT_ARGS(Client_Compile, args, .client = job->device->client, .program = &program,
            .compile_options = options.bytes, .compile_options_size = options.size);
  TtStatus status = PJRT_CALL(job->device->api, Client_Compile, &args);
  if (!status) status = accept(job, args.executable);
  job->origin = ORIGIN_COMPILER;
  return status_prefix(status, "XLA could not compile a program");
}

static TtStatus compile(Job *job) {
  TtStatus status = compile_with(job, job->options);
  if (!options_may_be_at_fault(compiler_of(job->device), job->module, status)) return status;
  tt_status_free(status);
  CompileOptions plain;
  TRY(options_encode(COMPILER_OTHER, NULL, job->device->id, job->module, &plain));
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

/* The devices of a slice are alike, so one rank's own programs serve the others. */
static bool is_shared_by_ranks(const Job *job) {
  return !job->device->is_cpu && options_replica_count(job->module->text) == 1;
}

/* Consumes the entry. One that the plugin refuses is a miss. */
static bool load(Job *job, Entry entry) {
  if (!entry.bytes) return false;
  PJRT_ARGS(Executable_DeserializeAndLoad, args, .client = job->device->client,
            .serialized_executable = entry.bytes + ENTRY_HEADER_BYTES,
            .serialized_executable_size = entry.size - ENTRY_HEADER_BYTES);
  if (is_shared_by_ranks(job)) {
    args.overridden_serialized_compile_options = job->options.bytes;
    args.overridden_serialized_compile_options_size = job->options.size;
  }
  TtStatus status = PJRT_CALL(job->device->api, Executable_DeserializeAndLoad, &args);
  entry_deinitialize(&entry);
  if (!status) status = accept(job, args.loaded_executable);
  job->was_refused |= status != NULL;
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

/* If `may_replace` is false, it does nothing where the key's entry is there and is refused. */
static TtStatus obtain_by_key(Job *job, CompileOptions keyed, bool may_replace) {
  TtCache *disk = job->device->disk;
  job->key = compiler_key(&job->device->identity, keyed, job->module->text);
  if (load(job, cache_read(disk, &job->key))) return NULL;

  /* Many times what a compile takes: half a minute, and a second for each KB of text. */
  cache_claim(disk, &job->key, 30000 + (int64_t)job->size);
  TtStatus status = NULL;
  if (!load(job, cache_fetch(disk, &job->key)) && (may_replace || !job->was_refused)) {
    status = compile(job);
    if (!status) tt_status_free(save(job));
  }
  cache_unclaim(disk, &job->key);
  return status;
}

/* A shared program is kept under the first device's key. Where the plugin cannot move a program to
 * another device, each rank ends up with an entry of its own. */
static TtStatus load_or_compile(Job *job) {
  const Device *device = job->device;
  if (!device->disk) return compile(job);
  if (device->id && is_shared_by_ranks(job)) {
    CompileOptions first;
    TRY(options_encode(compiler_of(device), device->flags, 0, job->module, &first));
    TtStatus status = obtain_by_key(job, first, false);
    memory_free(first.bytes);
    if (status || job->loaded) return status;
  }
  return obtain_by_key(job, job->options, true);
}

TtStatus compiler_load(Device *device, const Module *module, PJRT_LoadedExecutable **out_loaded,
                       Origin *out_origin) {
  Job job = {.device = device, .module = module, .size = strlen(module->text)};
  TRY(options_encode(compiler_of(device), device->flags, device->id, module, &job.options));
  int64_t start = span_begin();
  TtStatus status = load_or_compile(&job);
  span_end(job.origin == ORIGIN_DISK ? TT_SPAN_LOAD : TT_SPAN_COMPILE, start, (int64_t)job.size);
  memory_free(job.options.bytes);
  *out_loaded = job.loaded;
  *out_origin = job.origin;
  return status;
}
