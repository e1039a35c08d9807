/* The other ranks, and how programs and transfers reach them. */
#ifndef TT_TRACE_WORLD_H
#define TT_TRACE_WORLD_H

#include "trace/program.h"
#include "trace/team.h"

extern TtWorld world; /* its size is zero until it is joined */

/* That of the collective which this thread is recording. */
TtTransfer *world_transfer(void);

TtStatus world_exchange(const Team *team, const void *mine, size_t bytes, void *out_all,
                        const char *purpose);

/* Equal on ranks whose programs are, and never below 2. */
TtStatus world_fingerprint(const TtProgram *program, uint64_t *out_fingerprint);

/* The three steps of a program that a team runs. */
TtStatus world_print(const TtProgram *program, const Team *team, char **out_text);
Device *world_device(const TtProgram *program); /* the one to compile for */
TtStatus world_launch(const TtProgram *program, const Batch *batch, Executable *executable,
                      Buffer *const *inputs, Buffer **out_outputs, Fence **out_done);

/* The longest that any pending collective may take on the devices. Zero is no limit. */
int64_t world_timeout_milliseconds(void);

#endif
