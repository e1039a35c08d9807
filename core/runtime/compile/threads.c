#define _GNU_SOURCE
#include "runtime/compile/threads.h"

#include <pthread.h>
#include <sched.h>
#include <time.h>

enum {
  MAX_THREADS = 16,       /* each compile may take much memory, and has threads of its own */
  STACK_BYTES = 64 << 20, /* XLA recurses along a program's longest chain */
};

static struct {
  pthread_mutex_t lock;
  pthread_cond_t task_ended;
  Task *first, **end;
  int threads, unfinished;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, .end = &pool.first};

static void *work(void *unused) {
  pthread_mutex_lock(&pool.lock);
  for (Task *task; (task = pool.first);) {
    pool.first = task->next;
    if (!pool.first) pool.end = &pool.first;
    if (!task->is_abandoned) {
      pthread_mutex_unlock(&pool.lock);
      task->run(task);
      pthread_mutex_lock(&pool.lock);
    }
    task->is_done = true;
    if (task->is_abandoned) task->release(task);
    pool.unfinished--;
    pthread_cond_broadcast(&pool.task_ended);
  }
  pool.threads--;
  pthread_mutex_unlock(&pool.lock);
  return unused;
}

static int most_threads(void) {
  cpu_set_t cores;
  int count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
  return count < MAX_THREADS ? count : MAX_THREADS;
}

static bool start_thread(void) {
  pthread_attr_t attributes;
  pthread_t thread;
  if (pthread_attr_init(&attributes) != 0) return false;
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  bool is_started = pthread_create(&thread, &attributes, work, NULL) == 0;
  pthread_attr_destroy(&attributes);
  return is_started;
}

void task_submit(Task *task) {
  pthread_mutex_lock(&pool.lock);
  task->next = NULL;
  *pool.end = task;
  pool.end = &task->next;
  pool.unfinished++;
  if (pool.threads < pool.unfinished && pool.threads < most_threads())
    pool.threads += start_thread();
  bool is_alone = !pool.threads;
  pool.threads += is_alone;
  pthread_mutex_unlock(&pool.lock);
  if (is_alone) work(NULL);
}

static bool has_ended(const Task *task) { return task ? task->is_done : !pool.unfinished; }

bool task_await(Task *task, int milliseconds) {
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  long nanoseconds = deadline.tv_nsec + milliseconds % 1000 * 1000000L;
  deadline.tv_sec += milliseconds / 1000 + nanoseconds / 1000000000;
  deadline.tv_nsec = nanoseconds % 1000000000;
  pthread_mutex_lock(&pool.lock);
  for (int error = 0; !has_ended(task) && !error;)
    error = pthread_cond_timedwait(&pool.task_ended, &pool.lock, &deadline);
  bool is_done = has_ended(task);
  pthread_mutex_unlock(&pool.lock);
  return is_done;
}

void task_abandon(Task *task) {
  pthread_mutex_lock(&pool.lock);
  task->is_abandoned = true;
  bool is_done = task->is_done;
  pthread_mutex_unlock(&pool.lock);
  if (is_done) task->release(task);
}
