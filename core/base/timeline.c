#include "base/timeline.h"

#include <pthread.h>
#include <time.h>

_Atomic(TtSpanSink) timeline_sink;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t run_ended = PTHREAD_COND_INITIALIZER;
static int64_t launches, runs_in_flight, last_run_end;

void timeline_set_sink(TtSpanSink sink) {
  pthread_mutex_lock(&mutex);
  while (runs_in_flight) pthread_cond_wait(&run_ended, &mutex);
  timeline_sink = sink;
  pthread_mutex_unlock(&mutex);
}

int64_t timeline_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static int64_t deliver(TtSpan span) {
  TtSpanSink sink = timeline_sink;
  span.end = timeline_now();
  if (sink) sink(&span);
  return span.end;
}

void timeline_report(TtSpan span) {
  pthread_mutex_lock(&mutex);
  deliver(span);
  pthread_mutex_unlock(&mutex);
}

TtSpan timeline_begin_run(int64_t launch_start) {
  pthread_mutex_lock(&mutex);
  TtSpan span = {TT_SPAN_LAUNCH, launch_start, .amount = ++launches};
  deliver(span);
  runs_in_flight++;
  pthread_mutex_unlock(&mutex);
  span.kind = TT_SPAN_RUN;
  return span;
}

/* PJRT tells only when a launch ends. They run in order, so one starts when the last has ended. */
void timeline_end_run(TtSpan run, bool has_run) {
  pthread_mutex_lock(&mutex);
  if (run.start < last_run_end) run.start = last_run_end;
  if (has_run) last_run_end = deliver(run);
  runs_in_flight--;
  pthread_cond_broadcast(&run_ended);
  pthread_mutex_unlock(&mutex);
}
