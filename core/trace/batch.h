/* The pending records that are about to become one launch, and what ties them to the rest. */
#ifndef TT_TRACE_BATCH_H
#define TT_TRACE_BATCH_H

#include "ir/padding/bounds.h"
#include "trace/survey.h"

/* Zero is empty, and one may be used for launch after launch. */
typedef struct Batch {
  const Recording *recording;
  Cursor end;
  VECTOR(uint32_t) key;  /* each record's fragment, and where each of its inputs comes from */
  VECTOR(Cell *) inputs; /* computed cells, in order of first use; a cell's `number` is its index */

  /* One flag for each output, whether anything else holds it, and then one for each input, whether
   * nothing else does. */
  VECTOR(bool) wishes;

  /* Run-time scalars travel together, since each transfer to a TPU costs tens of microseconds.
   * Doubles go apart, because a TPU cannot make them from words. */
  VECTOR(uint32_t) words;
  VECTOR(uint64_t) doubles;

  bool has_checks, has_live_output;
  bool is_one_off;         /* it gets no bounds, and is no sign of a loop that keeps compiling */
  const struct Team *team; /* if it holds collectives */

  Survey survey; /* taken only if no exact plan serves */
  const Bounds
      *bounds; /* if it runs padded; its variables and its checks' ids are then scalars too */
  struct Member *member;      /* whose bounds those are */
  int own_words, own_doubles; /* how many are the records' */

  VECTOR(int) pieces;  /* how many records each has, if it is to be launched in parts */
  uint64_t repertoire; /* see storms.h; zero if it has none */
  bool goes_op_by_op;
} Batch;

TtStatus batch_gather(Batch *batch, const Recording *recording, int count);

/* Of its ops' names and where their inputs come from. A collision must do no harm. */
uint64_t batch_hash_wiring(const Batch *batch);

/* NULL makes it exact again. */
TtStatus batch_bound(Batch *batch, const Bounds *bounds);

/* The shapes of the buffers that the launch takes and gives. */
Dims batch_input_shape(const Batch *batch, int input);
Dims batch_output_shape(const Batch *batch, int output);

#endif
