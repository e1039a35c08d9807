/* Which ops of a recurring batch change their structure together.
 *
 * A size of one, or a slice that covers its axis, gives an op another structure. In a loop over
 * examples that happens to each example independently, so whole programs would be needed for ever
 * more combinations. Blocks that each hold one such change need only a few. */
#ifndef TT_ENGINE_POLICY_VARIATION_H
#define TT_ENGINE_POLICY_VARIATION_H

#include "engine/policy/history.h"

/* Of one record's place in the batches that have the same wiring. */
typedef struct Variation {
  uint64_t first_structure;
  uint64_t changes; /* a hash of the times that it had another. Zero if there were none */
} Variation;

/* One for each record, or NULL unless the batch has come in too many combinations. */
const Variation *independent_variations(const History *history, const Batch *batch);

/* For a batch that no known program serves. */
TtStatus history_note_variation(History *history, const Batch *batch);

#endif
