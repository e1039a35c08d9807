#include "runtime/notice.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { SILENT_SECONDS = 3 };

static atomic_bool was_given;

static void *watch(void *argument) {
  Notice *notice = argument;
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec += SILENT_SECONDS;
  while (sem_timedwait(&notice->ended, &deadline) != 0) {
    if (errno == EINTR) continue;
    if (!atomic_exchange(&was_given, true)) (void)fputs(notice->line, stderr);
    break;
  }
  return NULL;
}

void notice_begin(Notice *notice, const char *line) {
  notice->line = line;
  sem_init(&notice->ended, 0, 0);
  notice->is_armed = !was_given && isatty(STDERR_FILENO) &&
                     pthread_create(&notice->thread, NULL, watch, notice) == 0;
}

void notice_end(Notice *notice) {
  sem_post(&notice->ended);
  if (notice->is_armed) pthread_join(notice->thread, NULL);
  sem_destroy(&notice->ended);
}
