#include "base/timeline.h"

#include <pthread.h>
#include <time.h>

_Atomic(TtSpanSink) timeline_sink;

static struct {
  pthread_mutex_t lock;
  pthread_cond_t ended;
  int64_t launched, in_flight, last_end;
} runs = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

void timeline_set_sink(TtSpanSink sink) {
  pthread_mutex_lock(&runs.lock);
  while (runs.in_flight) pthread_cond_wait(&runs.ended, &runs.lock);
  timeline_sink = sink;
  pthread_mutex_unlock(&runs.lock);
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
  pthread_mutex_lock(&runs.lock);
  deliver(span);
  pthread_mutex_unlock(&runs.lock);
}

TtSpan timeline_begin_run(int64_t launch_start) {
  pthread_mutex_lock(&runs.lock);
  TtSpan span = {TT_SPAN_LAUNCH, launch_start, .amount = ++runs.launched};
  deliver(span);
  runs.in_flight++;
  pthread_mutex_unlock(&runs.lock);
  span.kind = TT_SPAN_RUN;
  return span;
}

/* PJRT tells only when a launch ends. They run in order, so one starts when the last has ended. */
void timeline_end_run(TtSpan run, bool has_run) {
  pthread_mutex_lock(&runs.lock);
  if (run.start < runs.last_end) run.start = runs.last_end;
  if (has_run) runs.last_end = deliver(run);
  runs.in_flight--;
  pthread_cond_broadcast(&runs.ended);
  pthread_mutex_unlock(&runs.lock);
}
