#define _GNU_SOURCE
#include "runtime/compile/waiting.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/runtime.h"

enum {
  GLANCE_MILLISECONDS = 50,
  /* A person at a terminal is told sooner than a log is, but only the first time. */
  TERMINAL_PATIENCE_MILLISECONDS = 3000,
  PATIENCE_MILLISECONDS = 15000,
};

/* A signal handler has no other way to reach them. */
static struct {
  struct sigaction owners_action;
  atomic_bool is_interrupted, has_spoken;
  pid_t process; /* that was interrupted, and not a child of it */
} waiting;

/* Python's handler only sets a flag, which nobody would look at until the compile had ended. */
static void on_interrupt(int signal, siginfo_t *facts, void *context) {
  if (waiting.owners_action.sa_flags & SA_SIGINFO)
    waiting.owners_action.sa_sigaction(signal, facts, context);
  else
    waiting.owners_action.sa_handler(signal);
  waiting.is_interrupted = true;
}

/* Python runs and sets handlers on the main thread alone. */
static bool start_listening(void) {
  if (gettid() != getpid() || sigaction(SIGINT, NULL, &waiting.owners_action) != 0 ||
      waiting.owners_action.sa_handler == SIG_DFL || waiting.owners_action.sa_handler == SIG_IGN)
    return false;
  waiting.is_interrupted = false;
  struct sigaction ours = waiting.owners_action;
  ours.sa_flags |= SA_SIGINFO;
  ours.sa_sigaction = on_interrupt;
  return sigaction(SIGINT, &ours, NULL) == 0;
}

static void stop_listening(void) {
  struct sigaction current;
  if (sigaction(SIGINT, NULL, &current) == 0 && current.sa_sigaction == on_interrupt)
    sigaction(SIGINT, &waiting.owners_action, NULL);
}

/* XLA cannot be told to stop, and would crash once the plugin's static objects were gone. */
static void leave_without_destructors(int status, void *process) {
  if (*(pid_t *)process != getpid() || task_await(NULL, 0)) return;
  (void)fflush(NULL);
  _exit(status);
}

/* The later it is registered, the fewer of those destructors run before it. */
static void prepare_for_exit(void) {
  waiting.process = getpid();
  (void)on_exit(leave_without_destructors, &waiting.process);
}

TtStatus wait_until(Glance *glance, void *subject, const char *activity) {
  if (glance(subject, 0)) return NULL;
  int patience = !waiting.has_spoken && isatty(STDERR_FILENO) ? TERMINAL_PATIENCE_MILLISECONDS
                                                              : PATIENCE_MILLISECONDS;
  bool listens = start_listening(), is_done = false;
  for (int64_t waited = 0; !is_done && !(listens && waiting.is_interrupted);
       waited += GLANCE_MILLISECONDS) {
    if (waited == patience) {
      waiting.has_spoken = true;
      (void)fprintf(stderr, "torchtpu: %s\n", activity);
    }
    is_done = glance(subject, GLANCE_MILLISECONDS);
  }
  if (!listens) return NULL;
  stop_listening();
  if (!waiting.is_interrupted) return NULL;
  return status_create(TT_INTERRUPTED, "interrupted while XLA was compiling");
}

static bool glance_at_task(void *task, int milliseconds) { return task_await(task, milliseconds); }

TtStatus wait_for_task(Task *task, const char *activity) {
  TtStatus status = wait_until(glance_at_task, task, activity);
  if (status) prepare_for_exit();
  return status;
}

void executables_await_all(void) {
  if (!waiting.process) /* or else the exit leaves them behind */
    tt_status_free(wait_for_task(NULL, "XLA is finishing a faster program, for the next run"));
}
