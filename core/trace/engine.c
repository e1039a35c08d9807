/* Opening the device, the lock, the modes, statistics and the log. */
#include "trace/engine.h"

#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "trace/compiles.h"
#include "trace/cut.h"
#include "trace/in_flight.h"
#include "trace/kin.h"
#include "trace/spent.h"

Engine engine = {.mode = TT_MODE_FUSED, .epoch = 1};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_open, is_forked;

typedef struct Event {
  int topic;
  TtStatus message;
} Event;

typedef VECTOR(Event) Events;

static _Thread_local Events events;
static _Thread_local bool is_log_held_back;
static _Atomic(TtLogger) logger;
static int logged_topics;

void engine_lock(void) { pthread_mutex_lock(&mutex); }

void engine_unlock(void) {
  pthread_mutex_unlock(&mutex);
  if (logger && !is_log_held_back) tt_deliver_log();
}

void log_hold_back(bool holds) { is_log_held_back = holds; }

void tt_deliver_log(void) {
  if (!events.count) return;
  Events taken = events;
  TtLogger deliver = logger;
  events = (Events){0};
  for (int i = 0; i < taken.count; i++) {
    if (deliver) deliver(taken.items[i].topic, tt_status_message(taken.items[i].message));
    tt_status_free(taken.items[i].message);
  }
  VECTOR_FREE(&taken);
}

TtStatus engine_enter(void) {
  if (is_forked)
    return status_create(TT_RUNTIME_ERROR,
                         "Cannot use the tpu device in a forked subprocess, because its parent had "
                         "already opened it. Use the 'spawn' start method.");
  if (!is_open) return status_create(TT_RUNTIME_ERROR, "the tpu device is not open");
  engine_lock();
  return NULL;
}

bool engine_is_on_cpu(void) { return strcmp(device_info(engine.device)->platform, "cpu") == 0; }

bool log_wants(int topic) { return (logged_topics & topic) != 0; }

void log_event(int topic, const char *format, ...) {
  if (!log_wants(topic)) return;
  va_list arguments;
  va_start(arguments, format);
  TtStatus message = status_create_v(TT_OK, format, arguments);
  va_end(arguments);
  if (!VECTOR_PUSH(&events, (Event){topic, message})) tt_status_free(message);
}

void tt_set_logger(int topics, TtLogger new_logger) {
  engine_lock();
  logged_topics = new_logger ? topics : 0;
  logger = new_logger;
  engine_unlock();
}

/* The plugin's threads did not come along, and the lock's owner may not have. */
static void after_fork_in_child(void) {
  is_forked = true;
  pthread_mutex_init(&mutex, NULL);
}

/* A launch or a compile that is still running would crash in the plugin's static destructors. */
static void before_exit(void) {
  if (is_forked || pthread_mutex_trylock(&mutex) != 0) return;
  compiles_settle_all();
  tt_status_free(in_flight_wait(0));
  pthread_mutex_unlock(&mutex);
}

/* glibc lets a handler call exit: the other handlers still run, and the later status counts. */
static void fail_unless_failing(int status, void *unused) {
  (void)unused;
  if (status == 0) exit(EXIT_FAILURE);
}

void tt_fail_at_exit(void) { (void)on_exit(fail_unless_failing, NULL); }

TtStatus tt_open(const TtOptions *options) {
  if (is_forked) return engine_enter();
  engine_lock();
  TtStatus status = is_open ? NULL : device_create(options, &engine.device);
  if (!is_open && !status) {
    pthread_atfork(NULL, NULL, after_fork_in_child);
    (void)atexit(before_exit);
    is_open = true;
  }
  engine_unlock();
  return status;
}

bool tt_is_open(void) { return is_open; }

bool tt_is_forked(void) { return is_forked; }

TtStatus tt_device_info(TtDeviceInfo *out_info) {
  TRY(engine_enter());
  *out_info = *device_info(engine.device);
  engine_unlock();
  return NULL;
}

/* Changes the setting even if the pending work fails, so that a `with` block always restores it. */
static TtStatus cut_for_setting(bool changes) {
  return changes && !is_forked ? cut_all(TT_CUT_MODE) : NULL;
}

TtStatus tt_set_mode(TtMode mode) {
  if (mode > TT_MODE_FUSED) return status_create(TT_VALUE_ERROR, "there is no mode %d", (int)mode);
  engine_lock();
  TtStatus status = cut_for_setting(mode != engine.mode);
  engine.mode = mode;
  engine_unlock();
  return status;
}

TtStatus tt_set_check_nans(bool enabled) {
  engine_lock();
  TtStatus status = cut_for_setting(enabled != engine.check_nans);
  engine.check_nans = enabled;
  engine_unlock();
  return status;
}

void tt_set_bounding(TtBounding bounding) {
  engine_lock();
  engine.bounding = bounding;
  kin_clear();
  engine_unlock();
}

TtMode tt_mode(void) {
  engine_lock();
  TtMode mode = engine.mode;
  engine_unlock();
  return mode;
}

bool tt_uses_stock_kernels(void) {
  engine_lock();
  bool uses = engine.bounding == TT_BOUNDING_STOCK && engine_cuts_each_op();
  engine_unlock();
  return uses;
}

void tt_assume_accelerator(void) {
  engine_lock();
  engine.assumes_accelerator = true;
  engine_unlock();
}

bool tt_check_nans(void) {
  engine_lock();
  bool enabled = engine.check_nans;
  engine_unlock();
  return enabled;
}

void tt_stats(TtStats *out_stats) {
  engine_lock();
  if (!is_forked) compiles_settle_all();
  *out_stats = engine.stats;
  engine_unlock();
}

void tt_reset_stats(void) {
  engine_lock();
  if (!is_forked) compiles_settle_all();
  engine.stats = (TtStats){0};
  engine_unlock();
}

void tt_memory(TtMemory *out_memory) {
  engine_lock();
  *out_memory = engine.memory;
  if (is_open && !is_forked) out_memory->pooled_bytes = device_pooled_bytes(engine.device);
  engine_unlock();
}

int64_t tt_device_bytes_in_use(void) {
  return is_open && !is_forked ? device_bytes_in_use(engine.device) : 0;
}

/* Finished launches are what gives memory back to the pool, and glibc keeps smaller blocks. */
void tt_empty_cache(void) {
  if (!is_open || is_forked) return;
  engine_lock();
  tt_status_free(in_flight_finish()); /* the next wait times out too */
  if (in_flight_is_empty()) spent_release();
  device_empty_cache(engine.device);
  engine_unlock();
  if (engine_is_on_cpu()) malloc_trim(0);
}

static TtGauge *const gauges[] = {&engine.memory.storages, &engine.memory.storage_bytes,
                                  &engine.memory.buffer_bytes};

void tt_reset_memory_peaks(void) {
  engine_lock();
  for (int i = 0; i < COUNT_OF(gauges); i++) gauges[i]->peak = gauges[i]->current;
  engine_unlock();
}

void tt_reset_memory_totals(void) {
  engine_lock();
  for (int i = 0; i < COUNT_OF(gauges); i++) gauges[i]->added = gauges[i]->removed = 0;
  engine.memory.out_of_memory_errors = 0;
  engine_unlock();
}
