/* Op calls that have not run yet, in order. */
#ifndef TT_ENGINE_RECORD_RECORDING_H
#define TT_ENGINE_RECORD_RECORDING_H

#include "engine/values/storage.h"
#include "ir/builder.h"

/* Its inputs, scalars and outputs follow those of the record before; the fragment has the counts.
 */
typedef struct Record {
  Fragment *fragment;
  /* A hash of its fragment and of which long-lived storages it reads. The passes of a loop have the
   * same patterns, while the layers of a model, each with its own weights, do not. */
  uint32_t pattern;
  bool is_recomputed : 1;
  bool is_backward : 1;
  bool is_finished : 1;
  uint32_t scope : 29; /* for a profile or the log */
} Record;

/* Holds a reference to each fragment and cell that it lists. Empty if all but the heap is zero. */
typedef struct Recording {
  Heap *heap;
  VECTOR(Record) records;
  VECTOR(Cell *) inputs;
  VECTOR(uint64_t) scalars;
  VECTOR(Cell *) outputs;
  int op_count; /* of all its records */
} Recording;

/* What a record weighs in the choice of cuts: a compiled model is one record, but many ops. */
static inline int record_op_count(const Record *record) { return 1 + record->fragment->inner_ops; }
int records_op_count(const Record *records, int count);

/* A place between two records. Zero is the start. */
typedef struct Cursor {
  int record, input, scalar, output;
} Cursor;

static inline const Fragment *cursor_fragment(const Recording *recording, Cursor cursor) {
  return recording->records.items[cursor.record].fragment;
}

static inline Cursor cursor_next(const Recording *recording, Cursor cursor) {
  const Fragment *fragment = cursor_fragment(recording, cursor);
  return (Cursor){cursor.record + 1, cursor.input + fragment->input_count,
                  cursor.scalar + fragment->sources.count - fragment->input_count,
                  cursor.output + fragment->outputs.count};
}

/* Appends a call, whose outputs are then the recording's last. A failure changes nothing. */
TtStatus recording_append(Recording *recording, Fragment *fragment, const Operands *operands,
                          const TtRandom *random, uint64_t step);

/* The error for using a tensor of a trace anywhere else. */
TtStatus stand_in_error(void);

/* Removes the records that are marked as finished. */
void recording_compact(Recording *recording);
void recording_remove_first(Recording *recording, int count);

/* Moves the chosen records, which read nothing that the others make, to the front. False, with
 * nothing changed, if memory is short. */
bool recording_bring_forward(Recording *recording, const bool *chosen);

/* Takes over the other's vectors, which by now list all the references that are to be kept. */
void recording_replace(Recording *recording, Recording *replacement);
void recording_free_vectors(Recording *recording); /* and nothing that they list */

/* A window is a recording of `count` of another's records, so that launching them moves no others.
 * All before them must have left through windows. Nothing may be appended to either meanwhile.
 * Opening gives the place after the window. Closing the last one puts back what is left in it. */
Cursor recording_open_window(const Recording *recording, Cursor from, int count,
                             Recording *out_window);
void recording_close_window(Recording *recording, const Recording *window, Cursor rest);

/* Makes the next window look as it will once this one has been launched. The second undoes that for
 * all the windows up to `end`, which need no closing. */
void recording_pretend_launched(const Recording *window);
void recording_stop_pretending(Recording *recording, Cursor end);

/* Removes the last record, whose outputs nothing else holds. */
void recording_retract(Recording *recording);

/* Marks a record as finished, and its outputs as lost. */
void recording_lose(Recording *recording, Cursor cursor, TtStatus cause);
void recording_deinitialize(Recording *recording, TtStatus cause);

/* Emits the record at the cursor. `values` has a place for each of the recording's outputs, and
 * gets this record's. The callback supplies each parameter that is not one of those: a cell from
 * outside, or else the scalar at that position. */
typedef Value (*Supply)(void *context, const Source *source, const Cell *cell, int scalar);

/* Stands in for ir_inline, if given. */
typedef void (*Inline)(void *context, int record, const Value *arguments, Value *out_outputs);

/* Returns a boolean for each of the fragment's checks, or NULL with the builder failed. */
const Value *recording_emit(const Recording *recording, Cursor cursor, Builder *b, Value *values,
                            Supply supply, Inline place, void *context);

#endif
