/* The state that all of trace/ shares, behind one lock. Unless a comment says otherwise, a function
 * of this layer that is not in torchtpu.h expects the lock to be held. */
#ifndef TT_TRACE_ENGINE_H
#define TT_TRACE_ENGINE_H

#include "runtime/runtime.h"
#include "trace/recording.h"

typedef struct Engine {
  Device *device;
  TtMode mode;
  bool check_nans;
  TtBounding bounding;
  bool assumes_accelerator;
  bool is_hollow; /* see tt_drop_data */
  Recording pending;
  uint64_t epoch; /* counts cuts */
  uint64_t stamp; /* a new one marks the objects that a walk has seen */
  struct {
    TtCut reason;
    int count;                /* of records */
    const char *split_reason; /* NULL while they are one launch */
  } last_cut;
  TtStats stats;
  TtMemory memory;
  int64_t host_copy_bytes; /* see Cell */
  int64_t lost_cells;
  int64_t eager_peak_bytes; /* the most that storages have come to since the last cut */
} Engine;

extern Engine engine;

void engine_lock(void);

/* Also delivers the log, which may need the GIL and so must wait until the lock is free. */
void engine_unlock(void);

/* While this thread holds its log back, engine_unlock delivers nothing. Needs no lock. */
void log_hold_back(bool holds);

/* Locks, or fails because the device is not open or this is a forked child. */
TtStatus engine_enter(void);

bool engine_is_on_cpu(void);

static inline bool engine_cuts_each_op(void) {
  return engine.mode != TT_MODE_FUSED || engine.check_nans;
}

/* Whether each op is launched and awaited at its call. */
static inline bool engine_is_blocking(void) {
  return engine.mode == TT_MODE_DEBUG || engine.check_nans;
}

bool log_wants(int topic);
void log_event(int topic, const char *format, ...) PRINTF_LIKE(2, 3);

static inline void gauge_add(TtGauge *gauge, int64_t amount) {
  gauge->current += amount;
  gauge->added += amount;
  if (gauge->current > gauge->peak) gauge->peak = gauge->current;
}

static inline void gauge_remove(TtGauge *gauge, int64_t amount) {
  gauge->current -= amount;
  gauge->removed += amount;
}

#endif
