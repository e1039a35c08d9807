#include "base/optimizations.h"

#include <stdatomic.h>

static atomic_uint disabled;

const char *tt_optimization_label(TtOptimization optimization) {
#define OPTIMIZATION_LABEL(name, label) label,
  static const char *const labels[] = {TT_OPTIMIZATIONS(OPTIMIZATION_LABEL)};
  return optimization < TT_OPTIMIZATION_COUNT ? labels[optimization] : NULL;
}

void tt_disable(unsigned optimizations) { disabled = optimizations; }

bool is_enabled(TtOptimization optimization) { return !(disabled >> optimization & 1); }
