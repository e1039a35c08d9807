#include "ops/lib/chunks.h"

#include "ops/lib/layers.h"

enum { MAX_CHUNK_ELEMENTS = 1 << 22 };

static bool are_many(const Chunks *chunks) {
  return chunks->size < chunks->length && !builder_failed(chunks->b);
}

Chunks chunks_begin(Builder *b, int64_t length, int64_t width, Value *totals, int count) {
  Chunks chunks = {b, length, length};
  int64_t size = width < MAX_CHUNK_ELEMENTS ? MAX_CHUNK_ELEMENTS / (width ? width : 1) : 1;
  if (!width || length <= size || length > INT32_MAX) return chunks;
  chunks.size = size;
  chunks.loop = ir_for(b, (length - 1) / size + 1, totals, count);
  return chunks;
}

void chunks_end(Chunks *chunks) {
  if (chunks->size < chunks->length) ir_end_for(chunks->b, &chunks->loop);
}

/* The first position that no earlier chunk has had. */
static Value own_start(const Chunks *chunks) {
  return ir_mul(chunks->b, chunks->loop.step, ir_int(chunks->b, TT_I32, chunks->size));
}

/* A slice clamps its starts, which is how the last chunk steps back. */
static void find_starts(const Chunks *chunks, Value x, int axis, Value *out_starts) {
  for (int i = 0; i < rank_of(chunks->b, x); i++)
    out_starts[i] = i == axis ? own_start(chunks) : ir_int(chunks->b, TT_I32, 0);
}

Value chunk_take(const Chunks *chunks, Value x, int axis) {
  if (!are_many(chunks)) return x;
  Value starts[TT_MAX_RANK];
  find_starts(chunks, x, axis, starts);
  return ir_dynamic_slice(chunks->b, x, starts,
                          dims_replace(shape_of(chunks->b, x), axis, chunks->size));
}

Value chunk_put(const Chunks *chunks, Value x, int axis, Value part) {
  if (!are_many(chunks)) return part;
  Value starts[TT_MAX_RANK];
  find_starts(chunks, x, axis, starts);
  return ir_dynamic_update(chunks->b, x, part, starts);
}

Value chunk_positions(const Chunks *chunks) {
  Builder *b = chunks->b;
  Value within = ir_iota(b, TT_I32, DIMS(chunks->size), 0);
  if (!are_many(chunks)) return within;
  Value last_start = ir_int(b, TT_I32, chunks->length - chunks->size);
  return ir_add(b, within, ir_min(b, own_start(chunks), last_start));
}

Value chunk_without_overlap(const Chunks *chunks, Value part, int axis, double filler) {
  if (!are_many(chunks)) return part;
  Builder *b = chunks->b;
  Value positions = chunk_positions(chunks);
  Value is_repeat = ir_lt(b, positions, own_start(chunks));
  return replace_where(b, vector_along(b, is_repeat, axis, rank_of(b, part)), filler, part);
}
