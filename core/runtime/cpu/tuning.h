/* Flags for the CPU plugin that no compile option can carry, so that it reads them as it starts. */
#ifndef TT_RUNTIME_CPU_TUNING_H
#define TT_RUNTIME_CPU_TUNING_H

#include "base/status.h"

enum { MEASURED_API_MINOR = 81 }; /* of xla-cpu-pjrt 0.0.1, the build that we tuned for */

/* Takes the user's XLA_FLAGS or NULL. Gives them with ours, for memory_free, or NULL if theirs are
 * to stand alone. */
TtStatus tuning_add_flags(const char *users_flags, char **out_flags);

#endif
