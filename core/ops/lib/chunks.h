/* A loop over an axis, one chunk at a time, for work that would otherwise hold an array far larger
 * than its result. Small work is one chunk, and has no loop. The last chunk of an axis that does
 * not divide evenly steps back to end with the axis, so nothing is padded. */
#ifndef TT_OPS_LIB_CHUNKS_H
#define TT_OPS_LIB_CHUNKS_H

#include "ir/builder.h"

typedef struct Chunks {
  Builder *b;
  int64_t length, size; /* of the axis, and of a chunk */
  Loop loop;
} Chunks;

/* `width` is how many elements the work holds for each position of the axis. What is emitted
 * between begin and end runs once for each chunk, and overwrites the running totals. */
Chunks chunks_begin(Builder *b, int64_t length, int64_t width, Value *totals, int count);
void chunks_end(Chunks *chunks);

/* The chunk's part of x, and x with that part replaced. */
Value chunk_take(const Chunks *chunks, Value x, int axis);
Value chunk_put(const Chunks *chunks, Value x, int axis, Value part);

/* The chunk's positions on the axis, as an int32 vector. */
Value chunk_positions(const Chunks *chunks);

/* A chunk's part with the filler wherever the chunk before has been, so that sums count it once. */
Value chunk_without_overlap(const Chunks *chunks, Value part, int axis, double filler);

#endif
