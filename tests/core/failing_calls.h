/* Makes the core's Nth allocation or file operation fail. The linker sends the core's calls of the
 * C library here, and not those of a plugin: CMakeLists.txt finds their names in this file. */
#ifndef TT_TESTS_FAILING_CALLS_H
#define TT_TESTS_FAILING_CALLS_H

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct Trigger {
  atomic_int calls_left; /* zero disarms it */
  atomic_bool persists, has_fired;
} Trigger;

static Trigger allocations, file_operations;

static bool fires(Trigger *trigger) {
  int left = trigger->calls_left;
  while (left && !(left == 1 && trigger->persists) &&
         !atomic_compare_exchange_weak(&trigger->calls_left, &left, left - 1)) {
  }
  if (left != 1) return false;
  trigger->has_fired = true;
  errno = trigger == &allocations ? ENOMEM : EIO;
  return true;
}

#define FAILING(name, trigger, Result, failure, parameters, arguments)     \
  Result __real_##name parameters;                                         \
  __attribute__((visibility("default"))) Result __wrap_##name parameters { \
    return fires(&trigger) ? failure : __real_##name arguments;            \
  }

FAILING(malloc, allocations, void *, NULL, (size_t bytes), (bytes))
FAILING(calloc, allocations, void *, NULL, (size_t count, size_t bytes), (count, bytes))
FAILING(realloc, allocations, void *, NULL, (void *memory, size_t bytes), (memory, bytes))

#define FAILING_FILE(name, Result, parameters, arguments) \
  FAILING(name, file_operations, Result, (Result) - 1, parameters, arguments)

FAILING(fdopendir, file_operations, DIR *, NULL, (int file), (file))
FAILING_FILE(mkdir, int, (const char *path, mode_t mode), (path, mode))
FAILING_FILE(fchmod, int, (int file, mode_t mode), (file, mode))
FAILING_FILE(fstat, int, (int file, struct stat *facts), (file, facts))
FAILING_FILE(fstatat, int, (int folder, const char *name, struct stat *facts, int flags),
             (folder, name, facts, flags))
FAILING_FILE(futimens, int, (int file, const struct timespec *times), (file, times))
FAILING_FILE(read, ssize_t, (int file, void *bytes, size_t size), (file, bytes, size))
FAILING_FILE(write, ssize_t, (int file, const void *bytes, size_t size), (file, bytes, size))
FAILING_FILE(pread, ssize_t, (int file, void *bytes, size_t size, off_t at),
             (file, bytes, size, at))
FAILING_FILE(pwrite, ssize_t, (int file, const void *bytes, size_t size, off_t at),
             (file, bytes, size, at))
FAILING_FILE(renameat, int, (int from, const char *old, int to, const char *name),
             (from, old, to, name))
FAILING_FILE(unlinkat, int, (int folder, const char *name, int flags), (folder, name, flags))

/* The C library declares these with `...`, but the core always passes the last argument, or else
 * flags under which it is not read. */
FAILING_FILE(open, int, (const char *path, int flags, mode_t mode), (path, flags, mode))
FAILING_FILE(openat, int, (int folder, const char *name, int flags, mode_t mode),
             (folder, name, flags, mode))
FAILING_FILE(fcntl, int, (int file, int command, struct flock *range), (file, command, range))

#endif
