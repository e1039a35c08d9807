/* Which optimisations the user has switched off. The choice holds for the whole process, since
 * programs are also printed with no device open. Safe on any thread. */
#ifndef TT_BASE_OPTIMIZATIONS_H
#define TT_BASE_OPTIMIZATIONS_H

#include "torchtpu.h"

bool is_enabled(TtOptimization optimization);

#endif
