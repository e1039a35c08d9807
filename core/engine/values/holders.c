#define _GNU_SOURCE
#include "engine/values/holders.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/status.h"

/* Takes over the result of opening the file. */
static TtStatus lock_for_reading(int descriptor, int *out_descriptor) {
  if (descriptor >= 0 && fcntl(descriptor, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK}) == 0) {
    *out_descriptor = descriptor;
    return NULL;
  }
  TtStatus status = status_create(TT_RUNTIME_ERROR, "cannot send a tensor to another process: %s",
                                  strerror(errno));
  if (descriptor >= 0) close(descriptor);
  return status;
}

TtStatus holders_add(int *holders, int *out_descriptor) {
  if (*holders == NO_HOLDERS) TRY(lock_for_reading(memfd_create("torchtpu", MFD_CLOEXEC), holders));
  /* A duplicate would share this process's lock, so the file is opened anew. */
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", *holders);
  return lock_for_reading(open(path, O_RDWR | O_CLOEXEC), out_descriptor);
}

void holders_leave(int *holders) {
  if (*holders != NO_HOLDERS) close(*holders);
  *holders = NO_HOLDERS;
}

bool holders_are_others(int holders) {
  struct flock lock = {.l_type = F_WRLCK};
  return holders != NO_HOLDERS && (fcntl(holders, F_OFD_GETLK, &lock) || lock.l_type != F_UNLCK);
}

TtStatus holders_allow_write(int *holders) {
  if (holders_are_others(*holders))
    return status_create(TT_RUNTIME_ERROR,
                         "Cannot write to a TPU tensor that another process also holds: processes "
                         "cannot share TPU memory, so the other would not see the change. Send or "
                         "write to a clone() or a copy.deepcopy(), or share a tensor on the CPU");
  holders_leave(holders);
  return NULL;
}
