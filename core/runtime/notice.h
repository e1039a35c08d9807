/* Tells someone at a terminal why nothing seems to happen. */
#ifndef TT_RUNTIME_NOTICE_H
#define TT_RUNTIME_NOTICE_H

#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>

typedef struct Notice {
  const char *line;
  bool is_armed;
  pthread_t thread;
  sem_t ended;
} Notice;

/* If notice_end does not follow within a few seconds, and standard error is a terminal, the line is
 * written there. A process gives only one notice. */
void notice_begin(Notice *notice, const char *line);
void notice_end(Notice *notice);

#endif
