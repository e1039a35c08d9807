/* The pending records that are about to become one launch, and what ties them to the rest. */
#ifndef TT_ENGINE_RECORD_BATCH_H
#define TT_ENGINE_RECORD_BATCH_H

#include "base/map.h"
#include "cost/costs.h"
#include "engine/record/recording.h"
#include "ir/padding/bounds.h"

/* A batch taken apart into its structure and its numbers, as outline.h does for one graph. */
typedef struct BatchOutline {
  VECTOR(uint64_t) structure;
  VECTOR(Number) numbers;
  VECTOR(int) inputs, records, outputs; /* where the numbers of each begin */
  double running_cost;
  int weight;      /* see fragment_weight */
  uint64_t wiring; /* a hash of its ops' names in order, and of where their inputs come from */
} BatchOutline;

typedef enum Role {
  ROLE_WHOLE,
  ROLE_SETUP, /* such as drawing weights, which happens once */
  ROLE_PART,  /* between two collectives of a step that has not yet earned one program */
  ROLE_BLOCK,
  ROLE_VARYING_BLOCK, /* whose kind is known to come in many sizes */
} Role;

/* Zero is empty, and one may be used for launch after launch. */
typedef struct Batch {
  const Recording *recording;
  Cursor end;
  VECTOR(uint32_t) key;  /* each record's fragment, and where each of its inputs comes from */
  VECTOR(Cell *) inputs; /* computed cells, in order of first use; a cell's `number` is its index */

  /* One flag for each output, whether anything else holds it, and then one for each input, whether
   * nothing else does. */
  VECTOR(bool) liveness;

  /* Run-time scalars travel together, since each transfer to a TPU costs tens of microseconds.
   * Doubles go apart, because a TPU cannot make them from words. */
  VECTOR(uint32_t) words;
  VECTOR(uint64_t) doubles;
  int own_words, own_doubles; /* how many are the records' */

  bool has_checks, has_live_output;
  Role role;
  int repeats;               /* see Piece */
  bool padding_has_failed;   /* a padded program for it could not be made, or did not fit */
  const struct Peers *peers; /* if it holds collectives */

  BatchOutline outline; /* taken only if no exact plan serves */
  const Bounds *bounds; /* if it runs padded; their variables and its checks' ids are scalars too */
} Batch;

TtStatus batch_gather(Batch *batch, const Recording *recording, int count);
TtStatus batch_take_outline(Batch *batch, const Costs *costs);
TtStatus batch_pad(Batch *batch, const Bounds *bounds); /* NULL makes it exact again */

static inline uint64_t batch_key_hash(const Batch *batch) {
  return hash_bytes(batch->key.items, (size_t)batch->key.count * sizeof *batch->key.items);
}

static inline Fragment *batch_fragment(const Batch *batch, int record) {
  return batch->recording->records.items[record].fragment;
}

static inline Cell *batch_output(const Batch *batch, int output) {
  return batch->recording->outputs.items[output];
}

/* The shapes of the buffers that the launch takes and gives. */
Dims batch_input_shape(const Batch *batch, int input);
Dims batch_output_shape(const Batch *batch, int output);

static inline bool batch_must_repad(const Batch *batch, int input) {
  const Cell *cell = batch->inputs.items[input];
  return (batch->bounds || cell->padded) &&
         !dims_equal(batch_input_shape(batch, input), cell_buffer_shape(cell));
}

#endif
