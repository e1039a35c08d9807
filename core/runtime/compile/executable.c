/* Compiled programs: their cache in memory, and their launches. */
#include <stdatomic.h>
#include <string.h>

#include "base/timeline.h"
#include "runtime/compile/compiler.h"
#include "runtime/compile/waiting.h"
#include "runtime/cpu/host.h"
#include "runtime/cpu/memory_pool.h"
#include "runtime/pjrt/tracer.h"

/* On the CPU plugin, each KiB of text costs about 50 KiB of heap and 2 to 4 memory mappings, and a
 * one-op program up to 20 mappings. Linux allows a process 65,530. */
enum { MAX_EXECUTABLES = 1024, MAX_TEXT_BYTES = 4 << 20 };

struct Executable {
  Task task; /* loads or compiles it */
  atomic_int references;
  const PJRT_Api *api;
  Device *device;

  /* The task's, until it has ended. */
  Module module;
  char *module_bytes;
  PJRT_LoadedExecutable *loaded;
  TtStatus failure;
  Origin origin;
  double seconds;
  int64_t working_bytes;
  int64_t temporary_bytes; /* zero on the CPU plugin */
};

Executable *executable_retain(Executable *executable) {
  if (executable) atomic_fetch_add(&executable->references, 1);
  return executable;
}

PJRT_LoadedExecutable *executable_loaded(const Executable *executable) {
  return executable->loaded;
}

static void destroy(Task *task) {
  Executable *executable = (Executable *)task;
  if (executable->loaded)
    PJRT_DESTROY(executable->api, LoadedExecutable, executable, executable->loaded);
  tt_status_free(executable->failure);
  memory_free(executable->module_bytes);
  memory_free(executable);
}

void executable_release(Executable *executable) {
  if (executable && atomic_fetch_sub(&executable->references, 1) == 1)
    task_abandon(&executable->task);
}

static TtStatus read_memory(const Executable *executable,
                            PJRT_Executable_GetCompiledMemoryStats_Args *stats) {
  const PJRT_Api *api = executable->api;
  PJRT_ARGS(LoadedExecutable_GetExecutable, unloaded, .loaded_executable = executable->loaded);
  TRY(PJRT_CALL(api, LoadedExecutable_GetExecutable, &unloaded));
  stats->executable = unloaded.executable;
  TtStatus status = PJRT_CALL(api, Executable_GetCompiledMemoryStats, stats);
  PJRT_DESTROY(api, Executable, executable, unloaded.executable);
  return status;
}

/* Linux grants more memory than it has, and kills the process that then uses it. So there we refuse
 * a program that cannot fit, as the TPU compiler does. Other plugins need not give the figures. */
static TtStatus measure(Executable *executable) {
  const Device *device = executable->device;
  PJRT_ARGS(Executable_GetCompiledMemoryStats, stats, .executable = NULL);
  TtStatus status = read_memory(executable, &stats);
  executable->working_bytes =
      stats.output_size_in_bytes - stats.alias_size_in_bytes + stats.temp_size_in_bytes;
  if (!device->has_raw_pointers) {
    executable->temporary_bytes = stats.temp_size_in_bytes;
    tt_status_free(status);
    return NULL;
  }
  int64_t needed = plugin_peak_bytes(&stats), total = device->info.memory_bytes;
  return status || needed <= total ? status : device_out_of_memory((double)needed, total);
}

int64_t executable_working_bytes(const Executable *executable) { return executable->working_bytes; }

static void make(Task *task) {
  Executable *executable = (Executable *)task;
  Device *device = executable->device;
  int64_t start = host_nanoseconds();
  TtStatus status =
      compiler_load(device, &executable->module, &executable->loaded, &executable->origin);
  if (!status) status = measure(executable);
  executable->failure = status;
  executable->seconds = 1e-9 * (double)(host_nanoseconds() - start);
  memory_free(executable->module_bytes);
  executable->module_bytes = NULL;
}

/* All that a module says, in one block: its text, its two flags, and its devices. */
typedef struct Packed {
  char *bytes;
  size_t size;
  Module module; /* points into the bytes */
} Packed;

static Packed pack(const Module *module) {
  size_t list_bytes = (size_t)module->device_count * sizeof *module->devices;
  size_t text_bytes = strlen(module->text) + 1, size = list_bytes + text_bytes + 2;
  char *bytes = memory_allocate(size);
  if (!bytes) return (Packed){0};
  if (list_bytes) memcpy(bytes, module->devices, list_bytes);
  memcpy(bytes + list_bytes, module->text, text_bytes);
  bytes[size - 2] = (char)(module->is_small | module->is_quick << 1);
  bytes[size - 1] = (char)module->device_count;
  return (Packed){bytes,
                  size,
                  {bytes + list_bytes, module->is_small, module->is_quick, (void *)bytes,
                   module->device_count}};
}

/* Takes over the bytes, unless it gives NULL. */
static Executable *create(Device *device, Packed packed) {
  Executable *executable = memory_allocate(sizeof *executable);
  if (!executable) return NULL;
  *executable = (Executable){.task = {.run = make, .release = destroy},
                             .references = 1,
                             .api = device->api,
                             .device = device,
                             .module = packed.module,
                             .module_bytes = packed.bytes};
  task_submit(&executable->task);
  return executable;
}

bool executable_has_failed(Executable *executable) {
  return task_await(&executable->task, 0) && executable->failure;
}

TtStatus executable_request(Device *device, const Module *module, Executable **out_executable,
                            bool *out_is_new) {
  Module wanted = *module;
  /* Or a promotion would compile the same program again. */
  wanted.is_quick &= options_vary_with_effort(compiler_of(device));
  Packed packed = pack(&wanted);
  if (!packed.bytes) return status_no_memory();
  Map *cache = &device->executables;
  pthread_mutex_lock(&device->cache_lock);
  void **place = map_insert(cache, packed.bytes, packed.size);
  *out_is_new = place && (!*place || executable_has_failed(*place));
  if (*out_is_new) {
    executable_release(*place);
    *place = create(device, packed);
  }
  if (!*out_is_new || !*place) memory_free(packed.bytes);
  *out_executable = executable_retain(place ? *place : NULL);
  while (cache->count > MAX_EXECUTABLES || (cache->count > 1 && cache->key_bytes > MAX_TEXT_BYTES))
    executable_release(map_remove_oldest(cache));
  pthread_mutex_unlock(&device->cache_lock);
  return *out_executable ? NULL : status_no_memory();
}

TtStatus executable_await(Executable *executable, const char *activity) {
  TRY(wait_for_task(&executable->task, activity));
  return executable->failure ? status_copy(executable->failure) : NULL;
}

Origin executable_origin(const Executable *executable, double *out_seconds) {
  *out_seconds = executable->seconds;
  return executable->origin;
}

TtStatus executable_obtain(Device *device, Module module, Executable **out_executable,
                           Origin *out_origin) {
  Executable *executable = NULL;
  bool is_new = false;
  TRY(executable_request(device, &module, &executable, &is_new));
  TtStatus status = executable_await(executable, "XLA is compiling a program");
  *out_origin = is_new && !status ? executable->origin : ORIGIN_MEMORY;
  if (status)
    executable_release(executable);
  else
    *out_executable = executable;
  return status;
}

TtStatus executable_count_outputs(const Executable *executable, int64_t *out_count) {
  const PJRT_Api *api = executable->api;
  PJRT_ARGS(LoadedExecutable_GetExecutable, unloaded, .loaded_executable = executable->loaded);
  TRY(PJRT_CALL(api, LoadedExecutable_GetExecutable, &unloaded));
  PJRT_ARGS(Executable_NumOutputs, args, .executable = unloaded.executable);
  TtStatus status = PJRT_CALL(api, Executable_NumOutputs, &args);
  PJRT_DESTROY(api, Executable, executable, unloaded.executable);
  *out_count = (int64_t)args.num_outputs;
  return status;
}

static void release_value(void *executable) { executable_release(executable); }

void device_clear_executables(Device *device) {
  pthread_mutex_lock(&device->cache_lock);
  map_clear(&device->executables, release_value);
  pthread_mutex_unlock(&device->cache_lock);
  memory_pool_drain();
}

TtStatus executable_launch(Executable *executable, Buffer *const *inputs, int input_count,
                           Buffer **out_outputs, Fence **out_done) {
  return executable_launch_with_peers(executable, 0, inputs, input_count, out_outputs, out_done);
}

TtStatus executable_launch_with_peers(Executable *executable, int id, Buffer *const *inputs,
                                      int input_count, Buffer **out_outputs, Fence **out_done) {
  PJRT_ExecuteOptions options = {.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE, .launch_id = id};
  /* The executable knows its device. Naming it here would copy the compile options each time. */
  PJRT_ARGS(LoadedExecutable_Execute, args, .executable = executable->loaded, .options = &options,
            .argument_lists = &inputs, .num_devices = 1, .num_args = (size_t)input_count,
            .output_lists = &out_outputs, .device_complete_events = out_done);
  int64_t start = span_begin();
  TRY(PJRT_CALL(executable->api, LoadedExecutable_Execute, &args));
  if (executable->temporary_bytes > executable->device->most_temporary_bytes)
    executable->device->most_temporary_bytes = executable->temporary_bytes;
  if (start && out_done) tracer_watch_launch(executable->api, *out_done, start);
  return NULL;
}
