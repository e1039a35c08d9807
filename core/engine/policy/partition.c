#include "engine/policy/partition.h"

#include "engine/policy/limits.h"
#include "engine/policy/losses.h"

typedef struct Place {
  const Fragment *fragment;
  int record;
  uint64_t token, rank;
} Place;

typedef VECTOR(Place) Places;

static bool list_places(const Batch *batch, Places *places) {
  for (int i = 0; i < batch->end.record; i++) {
    const Fragment *whole = batch_fragment(batch, i);
    if (!whole->members.count && !VECTOR_PUSH(places, (Place){whole, i, whole->outline.structure}))
      return false;
    for (int j = 0; j < whole->members.count; j++) {
      const Fragment *member = whole->members.items[j];
      /* One op over a list of weights shows the model's layers only in their sizes. */
      uint64_t token = whole->inner_ops ? member->outline.structure : member->size_hash;
      if (!VECTOR_PUSH(places, (Place){member, i, token})) return false;
    }
  }
  return true;
}

static bool has_lowest_rank(const Places *places, int at) {
  for (int i = at - BLOCK_REACH; i <= at + BLOCK_REACH; i++)
    if (i >= 0 && i < places->count && places->items[i].rank < places->items[at].rank) return false;
  return true;
}

TtStatus partition(const Batch *batch, Blocks *out_blocks) {
  Places places = {0};
  bool ok = list_places(batch, &places);
  for (int i = 0; ok && i < places.count; i++)
    places.items[i].rank =
        hash_combine(hash_combine(0, i ? places.items[i - 1].token : 0), places.items[i].token);
  Span loss = ok ? loss_span(batch) : (Span){0};
  Block block = {0};
  for (int i = 0; ok && i < places.count; i++) {
    const Fragment *fragment = places.items[i].fragment;
    block = (Block){block.count + 1,
                    block.weight + fragment_weight(fragment),
                    hash_combine(block.kind, fragment->outline.structure),
                    hash_combine(block.sizes, fragment->exact_hash),
                    block.bytes + fragment->outline.bytes,
                    places.items[i].record};
    if (block.last_record >= loss.first && block.last_record < loss.last) continue;
    if (i + 1 < places.count && block.weight < MAX_BLOCK_WEIGHT &&
        (block.count <= BLOCK_REACH || !has_lowest_rank(&places, i + 1)))
      continue;
    ok = VECTOR_PUSH(out_blocks, block);
    block = (Block){0};
  }
  VECTOR_FREE(&places);
  return ok ? NULL : status_no_memory();
}
