#include "runtime/cpu/host.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "base/status.h"

bool host_read_number(const char *path, int64_t *out_number) {
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return false;
  char text[64] = {0}, *end;
  ssize_t size = read(file, text, sizeof text - 1);
  close(file);
  *out_number = strtoll(text, &end, 0);
  if (size <= 0 || end == text) return false;
  while (isspace((unsigned char)*end)) end++;
  return *end == '\0';
}

int64_t host_memory_bytes(void) {
  static const char *const limit_files[] = {"/sys/fs/cgroup/memory.max",
                                            "/sys/fs/cgroup/memory/memory.limit_in_bytes"};
  int64_t bytes = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), limit;
  for (int i = 0; i < COUNT_OF(limit_files); i++)
    if (host_read_number(limit_files[i], &limit) && limit > 0 && limit < bytes) bytes = limit;
  return bytes;
}

bool host_can_map(int64_t bytes) {
  void *trial =
      mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return trial != MAP_FAILED && munmap(trial, (size_t)bytes) == 0;
}

int64_t host_nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}
