#include "ops/lib/pixels.h"

static Value join_places(Builder *b, const Value *places, int count) {
  Dims shape = NO_DIMS;
  for (int i = 0; i < count; i++)
    if (!dims_broadcast(shape, shape_of(b, places[i]), &shape))
      return builder_fail(b, TT_INTERNAL, "the places of pixels do not broadcast");
  Value parts[TT_MAX_RANK];
  for (int i = 0; i < count; i++) parts[i] = for_each_channel(b, ir_expand(b, places[i], shape));
  return ir_concat(b, parts, count, shape.count);
}

static Indexing pixel_indexing(Builder *b, Value images, Value indices, int count) {
  int rank = rank_of(b, indices) - 1;
  return (Indexing){.window_axes = dims_range(rank, rank + rank_of(b, images) - count),
                    .collapsed_axes = dims_range(0, count),
                    .indexed_axes = dims_range(0, count),
                    .index_vector_axis = rank};
}

Value take_pixels(Builder *b, Value images, const Value *places, int count) {
  Value indices = join_places(b, places, count);
  Dims shape = shape_of(b, images), whole = dims_slice(shape, count, shape.count);
  if (!dims_product(shape)) {
    Dims taken = dims_slice(shape_of(b, indices), 0, rank_of(b, indices) - 1);
    return ir_full(b, dtype_of(b, images), dims_concat(taken, whole), 0);
  }
  Indexing indexing = pixel_indexing(b, images, indices, count);
  return ir_gather(b, images, indices, &indexing, dims_concat(dims_filled(count, 1), whole));
}

Value add_to_pixels(Builder *b, Value images, const Value *places, int count, Value terms) {
  if (!numel_of(b, images)) return images;
  Value indices = join_places(b, places, count);
  Indexing indexing = pixel_indexing(b, images, indices, count);
  return ir_scatter(b, PRIM_ADD, images, indices, terms, &indexing);
}
