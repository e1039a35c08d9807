/* Whether a batch runs as blocks, until it has earned the one program that forms.h chose for it.
 *
 * Blocks compile each kind of work once, but cost launches and fusion. The ledger adds that up.
 * Once it equals the cost of the whole's compile, that starts, beside the running steps. The whole
 * takes over a fixed number of steps later, whether or not its compile has ended.
 *
 * A block is divided again only if its parts change independently: see variation.h.
 *
 * Where peers were to run the batch together, each collective runs alone until then, and the work
 * between them is decided on again. */
#ifndef TT_ENGINE_POLICY_BLOCKS_H
#define TT_ENGINE_POLICY_BLOCKS_H

#include "engine/policy/form.h"
#include "engine/policy/partition.h"

typedef struct Tier {
  const char *reason; /* for blocks. NULL if the whole runs */
  uint64_t whole;     /* a hash of the program that the form asks for */
  bool is_first_sighting, starts_compile, is_earned;
  double waste;
  Blocks blocks; /* the caller frees it */
} Tier;

/* Whether the next two have anything to decide. */
bool blocks_concern(const Situation *situation, const Batch *batch, const Form *form);

/* For a form that has been noted, and records whose members have been found. If blocks run, it
 * lists them as the form's pieces. */
TtStatus blocks_decide(const Situation *situation, const Batch *batch, Form *form, Tier *out_tier);

/* What the blocks may add to the memory in use, beyond what PyTorch's own ops would. It is generous
 * for the last `update_count` records, an optimizer's, since half an update cannot be undone. */
double blocks_extra_bytes(const Batch *batch, const Tier *tier, int update_count);

TtStatus history_note_blocks(History *history, const Batch *batch, const Form *form,
                             const Tier *tier);

#endif
