/* The processes that hold copies of one storage.
 *
 * PyTorch promises that a tensor which is sent to another process shares its memory there, and a
 * device's memory cannot be shared. Copies serve as long as nobody writes, so a write is refused
 * while there is another holder. Each holder has a read lock on one empty file, which the kernel
 * drops when that holder frees the storage or dies. */
#ifndef TT_ENGINE_VALUES_HOLDERS_H
#define TT_ENGINE_VALUES_HOLDERS_H

#include "torchtpu.h"

enum { NO_HOLDERS = -1 }; /* in place of a descriptor of that file */

/* Gives a locked descriptor for another process, and makes this one's if there is none yet. */
TtStatus holders_add(int *holders, int *out_descriptor);
void holders_leave(int *holders);

bool holders_are_others(int holders);
TtStatus holders_allow_write(int *holders);

#endif
