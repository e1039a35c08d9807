/* A loss can run in chunks only if one program has all the work on its logits, so no block may end
 * in the middle of that. See ir/memory/loss_chunks.h. */
#ifndef TT_ENGINE_POLICY_LOSSES_H
#define TT_ENGINE_POLICY_LOSSES_H

#include "engine/record/batch.h"

typedef struct Span {
  int first, last; /* records */
} Span;

/* From the first wide projection that feeds a softmax to the last use of such logits, or zero. */
Span loss_span(const Batch *batch);

#endif
