/* What a fragment that is a collective says about it. */
#ifndef TT_OPS_COLLECTIVE_H
#define TT_OPS_COLLECTIVE_H

#include "torchtpu_distributed.h"

typedef struct Collective {
  TtCollectiveKind kind;
  TtCallText call;
  bool is_promised; /* see tt_promise_agreement */
  uint64_t group;   /* a hash of the ranks */
  int rank_count;
  int64_t ranks[];
} Collective;

#endif
