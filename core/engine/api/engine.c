/* Opening the device, the lock, and the figures that the engine keeps. */
#include "engine/api/engine.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"

static Engine the_engine = {
    .lock = PTHREAD_MUTEX_INITIALIZER,
    .kernels = {.lock = PTHREAD_MUTEX_INITIALIZER},
    .heap = {.kernels = &the_engine.kernels},
    .pending = {&the_engine.heap},
    .situation = {.mode = TT_MODE_FUSED, .history.step = 1},
    .launcher = {&the_engine.pending,
                 &the_engine.stats,
                 {&the_engine.situation, &the_engine.fragments, &the_engine.launcher.queue.compiles,
                  &the_engine.launcher.queue.checks},
                 .queue = {.compiles = {&the_engine.stats}, .in_flight = {&the_engine.heap}}},
    .agreement = {&the_engine.launcher, {&the_engine.world}},
};

Thread *this_thread(void) {
  static _Thread_local Thread thread;
  return &thread;
}

static void release_thread(void *pointer) {
  Thread *thread = pointer;
  signature_deinitialize(&thread->signature);
  VECTOR_FREE(&thread->results);
  VECTOR_FREE(&thread->geometry);
  VECTOR_FREE(&thread->overwritten);
  thread->has_destructor = false;
}

Engine *engine_lock(void) {
  pthread_mutex_lock(&the_engine.lock);
  return &the_engine;
}

Engine *engine_lock_if_usable(void) {
  return the_engine.is_open && !the_engine.is_forked ? engine_lock() : NULL;
}

static TtStatus forked_error(void) {
  return status_create(TT_RUNTIME_ERROR,
                       "Cannot use the tpu device in a forked subprocess, because its parent had "
                       "already opened it. Use the 'spawn' start method.");
}

TtStatus engine_enter(Engine **out_engine) {
  *out_engine = &the_engine;
  if (engine_lock_if_usable()) return NULL;
  return tt_is_forked() ? forked_error()
                        : status_create(TT_RUNTIME_ERROR, "the tpu device is not open");
}

TtStatus engine_leave(Engine *engine, TtStatus status) {
  pthread_mutex_unlock(&engine->lock);
  if (log_wants(~0)) tt_deliver_log();
  return status;
}

/* The plugin's threads did not come along, and the lock's owner may not have. */
static void after_fork_in_child(void) {
  the_engine.is_forked = true;
  pthread_mutex_init(&the_engine.lock, NULL);
  kernels_after_fork(&the_engine.kernels);
}

/* A launch or a compile that is still running would crash in the plugin's static destructors. */
static void before_exit(void) {
  if (the_engine.is_forked || pthread_mutex_trylock(&the_engine.lock) != 0) return;
  compiles_settle_all(&the_engine.launcher.queue.compiles);
  executables_await_all();
  downloads_drop(&the_engine.downloads, engine_in_flight(&the_engine), false);
  tt_status_free(in_flight_wait(engine_in_flight(&the_engine), 0));
  pthread_mutex_unlock(&the_engine.lock);
}

/* glibc lets a handler call exit: the other handlers still run, and the later status counts. */
static void fail_unless_failing(int status, void *unused) {
  (void)unused;
  if (status == 0) exit(EXIT_FAILURE);
}

void tt_fail_at_exit(void) { (void)on_exit(fail_unless_failing, NULL); }

static TtStatus open_device(Engine *engine, const TtOptions *options) {
  TRY(device_create(options, &engine->heap.device));
  const TtDeviceInfo *info = device_info(engine->heap.device);
  if (!engine->situation.costs) engine->situation.costs = costs_for(info->platform, info->kind);
  pthread_key_create(&engine->thread_key, release_thread);
  pthread_atfork(NULL, NULL, after_fork_in_child);
  (void)atexit(before_exit);
  engine->is_open = true;
  return NULL;
}

TtStatus tt_open(const TtOptions *options) {
  if (tt_is_forked()) return forked_error();
  Engine *engine = engine_lock();
  return engine_leave(engine, engine->is_open ? NULL : open_device(engine, options));
}

bool tt_is_open(void) { return the_engine.is_open; }
bool tt_is_forked(void) { return the_engine.is_forked; }
void tt_promise_agreement(int change) { the_engine.promises += change; }

TtStatus tt_device_info(TtDeviceInfo *out_info) {
  Engine *engine;
  TRY(engine_enter(&engine));
  *out_info = *device_info(engine->heap.device);
  return engine_leave(engine, NULL);
}

static void settle_compiles(void) {
  Engine *engine = engine_lock_if_usable();
  if (!engine) return;
  compiles_settle_all(&engine->launcher.queue.compiles);
  engine_unlock(engine);
}

TtStatus tt_finish_compiles(void) {
  settle_compiles();
  if (tt_is_open() && !tt_is_forked()) executables_await_all();
  return NULL;
}

void tt_clear_programs(void) {
  Engine *engine = engine_lock_if_usable();
  if (!engine) return;
  plans_clear(&engine->launcher.planner.plans, engine->heap.device);
  history_forget_programs(&engine->situation.history);
  device_clear_executables(engine->heap.device);
  engine_unlock(engine);
}

TtStatus tt_set_kernel_writer(const char *python, const char *script,
                              const char *interpreted_chip) {
  return kernels_configure(&the_engine.kernels, python, script, interpreted_chip);
}

void tt_stats(TtStats *out_stats) {
  settle_compiles();
  Engine *engine = engine_lock();
  *out_stats = engine->stats;
  out_stats->tuned_kernels = engine->kernels.tuned_count;
  out_stats->refused_kernels = engine->kernels.refused_count;
  engine_unlock(engine);
}

void tt_reset_stats(void) {
  settle_compiles();
  Engine *engine = engine_lock();
  engine->stats = (TtStats){0};
  engine->kernels.tuned_count = engine->kernels.refused_count = 0;
  engine_unlock(engine);
}

void tt_memory(TtMemory *out_memory) {
  Engine *engine = engine_lock();
  *out_memory = engine->heap.memory;
  if (engine->is_open && !engine->is_forked)
    out_memory->pooled_bytes = device_pooled_bytes(engine->heap.device);
  engine_unlock(engine);
}

int64_t tt_device_bytes_in_use(void) {
  return tt_is_open() && !tt_is_forked() ? device_bytes_in_use(the_engine.heap.device) : 0;
}

/* Finished launches are what gives memory back to the pool, and glibc keeps smaller blocks. */
void tt_empty_cache(void) {
  Engine *engine = engine_lock_if_usable();
  if (!engine) return;
  downloads_drop(&engine->downloads, engine_in_flight(engine), true);
  tt_status_free(in_flight_finish(engine_in_flight(engine))); /* the next wait times out too */
  device_empty_cache(engine->heap.device);
  engine_unlock(engine);
  if (!strcmp(device_info(engine->heap.device)->platform, "cpu")) malloc_trim(0);
}

static void reset_gauges(bool only_peaks) {
  Engine *engine = engine_lock();
  TtMemory *memory = &engine->heap.memory;
  TtGauge *gauges[] = {&memory->storages, &memory->storage_bytes, &memory->buffer_bytes};
  for (int i = 0; i < COUNT_OF(gauges); i++)
    if (only_peaks)
      gauges[i]->peak = gauges[i]->current;
    else
      gauges[i]->added = gauges[i]->removed = memory->out_of_memory_errors = 0;
  engine_unlock(engine);
}

void tt_reset_memory_peaks(void) { reset_gauges(true); }
void tt_reset_memory_totals(void) { reset_gauges(false); }
