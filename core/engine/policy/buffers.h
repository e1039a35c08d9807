/* Who gets which buffer: what is donated, which plans serve, and what waits on the host. */
#ifndef TT_ENGINE_POLICY_BUFFERS_H
#define TT_ENGINE_POLICY_BUFFERS_H

#include "engine/policy/history.h"

/* Fills in a donation for each input that `is_used`. An input that dies goes to the output that
 * updates it, and otherwise to any of its type. `liveness` is as in Batch. */
TtStatus donations_decide(const Batch *batch, const bool *liveness, const bool *is_used,
                          int *out_donations);

/* A program that was made for a batch with the same key. A negative parameter is no input. */
typedef struct KnownProgram {
  const bool *liveness;
  const int *parameters, *donations;
  int parameter_count;
} KnownProgram;

/* These three give the reason against, or NULL if there is none. */

/* Launching the batch with a program that was made when other tensors were alive. */
const char *reuse_objection(const Batch *batch, KnownProgram program);

typedef struct QueueState {
  int launch_count;
  int64_t promised_bytes, memory_bytes; /* the latter is zero if unknown */
} QueueState;

/* Letting a launch wait in the queue, so that the next program can compile beside its own. */
const char *queueing_objection(const Batch *batch, QueueState queue);

/* Keeping an upload on the host until a launch says which padding it wants. Reading it back for
 * that would stall the host, so once that has happened, uploads of its kind stay there. */
const char *host_copy_objection(const History *history, const Cell *upload);
void history_note_repadding(History *history, const Batch *batch);

/* How many bytes may wait to leave the device, and how many of them a value of this size counts as.
 */
int64_t offload_allowance(const Heap *heap);
int64_t offload_charge(const Heap *heap, int64_t bytes);

#endif
