/* What the runtime's own files know of a device. */
#ifndef TT_RUNTIME_PJRT_DEVICE_H
#define TT_RUNTIME_PJRT_DEVICE_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/map.h"
#include "base/memory.h"
#include "base/sha256.h"
#include "runtime/pjrt/plugin.h"
#include "runtime/runtime.h"

struct Device {
  const PJRT_Api *api;
  PJRT_Client *client;
  PJRT_Device *handle;
  int id;
  bool is_cpu;           /* XLA's CPU compiler makes the programs */
  bool has_raw_pointers; /* buffers are row-major host memory that we may read in place */
  atomic_bool drops_data;
  _Atomic int64_t most_temporary_bytes; /* of the programs that were launched */
  TtDeviceInfo info;
  const char *flags; /* XLA_FLAGS or LIBTPU_INIT_ARGS, as the plugin read it; may be NULL */
  Arena strings;

  TtCache *disk;   /* borrowed; may be NULL */
  Digest identity; /* of the compiler, for the disk cache's keys */

  pthread_mutex_t cache_lock;
  Map executables; /* by their text */
};

/* Sets has_raw_pointers by trying one. */
TtStatus device_probe_raw_pointers(Device *device);

PJRT_LoadedExecutable *executable_loaded(const Executable *executable);

#endif
