/* Keeps the CPU plugin's large blocks of memory from one launch to the next.
 *
 * The plugin allocates a program's temporaries afresh at each launch, and glibc gives so large a
 * block back to the kernel at once, so every step would fault all of its pages in again. mallopt
 * cannot prevent that on the plugin's threads, whose heaps end at 64 MiB, short of giving the whole
 * process one arena that never shrinks. So we point the plugin's own imports of posix_memalign and
 * free at a small pool. Its blocks are ordinary ones of malloc, and no other library is affected.
 */
#ifndef TT_RUNTIME_CPU_MEMORY_POOL_H
#define TT_RUNTIME_CPU_MEMORY_POOL_H

#include <stddef.h>

/* For the library that holds this address. Does nothing if it has no such imports. */
void memory_pool_attach(const void *address, size_t most_idle_bytes);

size_t memory_pool_idle_bytes(void);
void memory_pool_drain(void);

#endif
