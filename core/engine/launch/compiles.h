/* The executables that have been asked for, and that nobody has waited for yet.
 *
 * One is "settled" once it has been waited for, and only then counted. So what the rest of the
 * engine sees never depends on how long a compile took. */
#ifndef TT_ENGINE_LAUNCH_COMPILES_H
#define TT_ENGINE_LAUNCH_COMPILES_H

#include "engine/record/batch.h"

typedef struct Compiles {
  TtStats *stats;
  VECTOR(struct Request) requests;
} Compiles;

/* Notes an executable that is new to the device's cache. Takes over `reason`, which may be NULL. */
TtStatus compiles_add(Compiles *compiles, Executable *executable, const Batch *batch,
                      TtStatus reason);

bool compiles_is_settled(const Compiles *compiles, const Executable *executable);

/* Both give the compile's failure, or TT_INTERRUPTED. The first waits and logs, but settles
 * nothing, so a log or a profile can tie a compile to its line without changing any decision. */
TtStatus compiles_watch(Compiles *compiles, Executable *executable);
TtStatus compiles_settle(Compiles *compiles, Executable *executable);

/* Waits for all, but for those that an interruption left behind. Reports no failure. */
void compiles_settle_all(Compiles *compiles);

#endif
