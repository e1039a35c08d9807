/* Compiled programs: their cache in memory, and their launches. */
#include <stdatomic.h>
#include <string.h>

#include "base/timeline.h"
#include "runtime/compiler.h"
#include "runtime/recycler.h"
#include "runtime/tracer.h"

/* On the CPU plugin, each KiB of text costs about 50 KiB of heap and 2 to 4 memory mappings, and a
 * one-op program up to 20 mappings. Linux allows a process 65,530. */
enum { MOST_EXECUTABLES = 1024, MOST_TEXT_BYTES = 4 << 20 };

struct Executable {
  atomic_int references;
  const PJRT_Api *api;
  PJRT_LoadedExecutable *loaded;
};

static Executable *retain(Executable *executable) {
  if (executable) atomic_fetch_add(&executable->references, 1);
  return executable;
}

void executable_release(Executable *executable) {
  if (!executable || atomic_fetch_sub(&executable->references, 1) > 1) return;
  if (executable->loaded)
    PJRT_DESTROY(executable->api, LoadedExecutable, executable, executable->loaded);
  memory_free(executable);
}

/* Linux grants more memory than it has, and kills the process that then uses it. So we refuse a
 * program that cannot fit, as the TPU compiler does, before a launch consumes its donations. */
static TtStatus check_fit(const Device *device, PJRT_LoadedExecutable *loaded) {
  PJRT_ARGS(LoadedExecutable_GetExecutable, unloaded, .loaded_executable = loaded);
  TRY(PJRT_CALL(device->api, LoadedExecutable_GetExecutable, &unloaded));
  PJRT_ARGS(Executable_GetCompiledMemoryStats, stats, .executable = unloaded.executable);
  TtStatus status = PJRT_CALL(device->api, Executable_GetCompiledMemoryStats, &stats);
  PJRT_DESTROY(device->api, Executable, executable, unloaded.executable);
  TRY(status);
  int64_t needed = plugin_peak_bytes(&stats), total = device->info.memory_bytes;
  return needed <= total ? NULL : device_out_of_memory((double)needed, total);
}

/* Makes what is not in memory. No lock is held, so other threads go on launching and compiling. */
static TtStatus create(Device *device, const char *text, Executable **out_executable,
                       Origin *out_origin) {
  Executable *executable = memory_allocate(sizeof *executable);
  if (!executable) return status_no_memory();
  *executable = (Executable){.references = 1, .api = device->api};
  TtStatus status = compiler_load(device, text, &executable->loaded, out_origin);
  if (!status && device->has_raw_pointers) status = check_fit(device, executable->loaded);
  if (status) {
    executable_release(executable);
    return status;
  }
  *out_executable = executable;
  return NULL;
}

static Executable *recall(Device *device, const char *text, size_t size) {
  pthread_mutex_lock(&device->cache_lock);
  void **place = map_find(&device->executables, text, size);
  Executable *executable = retain(place ? *place : NULL);
  pthread_mutex_unlock(&device->cache_lock);
  return executable;
}

/* Does nothing if memory is short, or if another thread compiled the same text meanwhile. */
static void remember(Device *device, const char *text, size_t size, Executable *executable) {
  Map *cache = &device->executables;
  pthread_mutex_lock(&device->cache_lock);
  void **place = map_insert(cache, text, size);
  if (place && !*place) *place = retain(executable);
  while (cache->count > MOST_EXECUTABLES ||
         (cache->count > 1 && cache->key_bytes > MOST_TEXT_BYTES))
    executable_release(map_remove_oldest(cache));
  pthread_mutex_unlock(&device->cache_lock);
}

TtStatus executable_obtain(Device *device, const char *text, Executable **out_executable,
                           Origin *out_origin) {
  size_t size = strlen(text);
  *out_origin = ORIGIN_MEMORY;
  *out_executable = recall(device, text, size);
  if (*out_executable) return NULL;
  TRY(create(device, text, out_executable, out_origin));
  remember(device, text, size, *out_executable);
  return NULL;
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
  recycler_drain();
}

TtStatus executable_launch(Executable *executable, Buffer *const *inputs, int input_count,
                           Buffer **out_outputs, Fence **out_done) {
  PJRT_ExecuteOptions options = {.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE};
  /* The executable knows its device. Naming it here would copy the compile options each time. */
  PJRT_ARGS(LoadedExecutable_Execute, args, .executable = executable->loaded, .options = &options,
            .argument_lists = &inputs, .num_devices = 1, .num_args = (size_t)input_count,
            .output_lists = &out_outputs, .device_complete_events = out_done);
  int64_t start = span_begin();
  TRY(PJRT_CALL(executable->api, LoadedExecutable_Execute, &args));
  if (start && out_done) tracer_watch_launch(executable->api, *out_done, start);
  return NULL;
}
