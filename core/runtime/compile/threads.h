/* The threads that compile: at most one for each core, and none while there is nothing to do. */
#ifndef TT_RUNTIME_COMPILE_THREADS_H
#define TT_RUNTIME_COMPILE_THREADS_H

#include <stdbool.h>

typedef struct Task {
  void (*run)(struct Task *task);
  struct Task *next;
  bool is_done; /* read it through task_await */
  bool is_abandoned;
  void (*release)(struct Task *task);
} Task;

/* Tasks start in order. If no thread can be made, this one runs the task. */
void task_submit(Task *task);

/* Tells whether the task ended within the time. NULL stands for all the process's tasks. */
bool task_await(Task *task, int milliseconds);

/* Calls the task's `release` as soon as it no longer runs. One that has not started never will. */
void task_abandon(Task *task);

#endif
