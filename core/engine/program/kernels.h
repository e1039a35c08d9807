/* The tuned kernels that have been asked for, and what became of each. Safe on any thread. */
#ifndef TT_ENGINE_PROGRAM_KERNELS_H
#define TT_ENGINE_PROGRAM_KERNELS_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/map.h"
#include "ir/graph.h"
#include "runtime/compile/writer.h"
#include "runtime/runtime.h"

/* All but the lock starts at zero. */
typedef struct Kernels {
  pthread_mutex_t lock; /* may be taken under the engine's, and never the other way round */
  Writer writer;
  const char *interpreted_chip;
  Arena settings; /* holds their strings */
  Map verdicts;   /* by request */
  bool has_spoken;
  atomic_llong tuned_count, refused_count;
} Kernels;

/* The open device, or else a chip that is not here. */
typedef struct KernelTarget {
  Backend backend;
  Device *device;
  const char *chip;
} KernelTarget;

/* See tt_set_kernel_writer. It forgets the kernels that it had. */
TtStatus kernels_configure(Kernels *kernels, const char *python, const char *script,
                           const char *interpreted_chip);
void kernels_after_fork(Kernels *kernels);

/* The graph with the kernels that the target can have. NULL if it is plain that there are none, as
 * when `kernels` is NULL. A device's compiler is first shown each kernel alone, so that one which
 * it refuses costs the program nothing but that kernel. */
TtStatus kernels_choose(Kernels *kernels, const Graph *graph, KernelTarget target,
                        Graph **out_graph);

#endif
