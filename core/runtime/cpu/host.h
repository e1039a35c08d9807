/* The machine that we run on. */
#ifndef TT_RUNTIME_CPU_HOST_H
#define TT_RUNTIME_CPU_HOST_H

#include <stdbool.h>
#include <stdint.h>

/* Reads a file that holds one decimal or 0x number, as sysfs has them. */
bool host_read_number(const char *path, int64_t *out_number);

/* The memory that this process may use: the machine's, or its container's if that is less. */
int64_t host_memory_bytes(void);

/* Whether the kernel would grant that many more bytes, within the process's limits. */
bool host_can_map(int64_t bytes);

/* From a clock that never jumps. */
int64_t host_nanoseconds(void);

#endif
