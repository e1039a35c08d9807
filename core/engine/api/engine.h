/* All the state of the core, and its one lock.
 *
 * The functions of torchtpu.h take the engine from here and pass it down. Every function of the
 * layers below, and of this one unless a comment says otherwise, expects the lock to be held. */
#ifndef TT_ENGINE_API_ENGINE_H
#define TT_ENGINE_API_ENGINE_H

#include <pthread.h>
#include <stdatomic.h>

#include "engine/distributed/agreement.h"
#include "engine/launch/downloads.h"
#include "engine/program/kernels.h"
#include "engine/record/trace.h"

typedef struct Engine {
  pthread_mutex_t lock;
  atomic_bool is_open, is_forked;
  Heap heap;
  Kernels kernels; /* it has a lock of its own */
  Fragments fragments;
  Recording pending;
  Situation situation;
  Launcher launcher;
  Downloads downloads;
  World world;
  Agreement agreement;
  TtStats stats;

  uint64_t last_trace_id;
  uint32_t logged_ops;
  atomic_int promises; /* see tt_promise_agreement */
  TtOp *stage_op, *collective_op;
  pthread_key_t thread_key; /* its destructor frees a Thread's vectors */
} Engine;

/* What is a thread's own. Results outlive the lock, and a read gives it up. */
typedef struct Thread {
  TtTrace *trace; /* the innermost */
  bool was_step_undone, has_destructor;
  uint32_t profile_number; /* that its scope belongs to */
  uint16_t scope;

  /* Of its latest call. */
  Signature signature;
  VECTOR(TtResult) results;
  VECTOR(int64_t) geometry;
  VECTOR(Cell *) overwritten;
} Thread;

Thread *this_thread(void);

Engine *engine_lock(void);
Engine *engine_lock_if_usable(void);        /* NULL before tt_open, and in a forked child */
TtStatus engine_enter(Engine **out_engine); /* fails in those two cases */

/* Also delivers the log, which may need the GIL and so must wait until the lock is free. Returns
 * the status that it is given. */
TtStatus engine_leave(Engine *engine, TtStatus status);
static inline void engine_unlock(Engine *engine) { (void)engine_leave(engine, NULL); }

static inline InFlight *engine_in_flight(Engine *engine) {
  return &engine->launcher.queue.in_flight;
}

static inline TtStatus count_if_out_of_memory(Engine *engine, TtStatus status) {
  engine->heap.memory.out_of_memory_errors += tt_status_code(status) == TT_OUT_OF_MEMORY;
  return status;
}

#endif
