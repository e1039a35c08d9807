#include "base/optimizations.h"

#include <stdatomic.h>

static atomic_uint disabled;

void tt_disable(unsigned optimizations) { disabled = optimizations; }

bool is_enabled(TtOptimization optimization) { return !(disabled >> optimization & 1); }
