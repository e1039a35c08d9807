#include "engine/policy/partition.h"

#include <string.h>

#include "engine/policy/limits.h"
#include "engine/policy/losses.h"
#include "engine/policy/variation.h"

typedef struct Place {
  const Fragment *fragment;
  int record;
  uint64_t token, changes, rank;
} Place;

typedef VECTOR(Place) Places;

/* Structures tell more calls apart. But where they keep changing, each change would move the
 * borders of the blocks around it. */
static uint64_t token_of(const History *history, const Fragment *fragment) {
  return history->has_independent_variations ? hash_bytes(fragment->name, strlen(fragment->name))
                                             : fragment->outline.structure;
}

static bool list_places(const History *history, const Batch *batch, Places *places) {
  const Variation *variations = independent_variations(history, batch);
  for (int i = 0; i < batch->end.record; i++) {
    const Fragment *whole = batch_fragment(batch, i);
    uint64_t changes = variations ? variations[i].changes : 0;
    int member_count = batch->role < ROLE_BLOCK ? whole->members.count : 0;
    if (!member_count && !VECTOR_PUSH(places, (Place){whole, i, token_of(history, whole), changes}))
      return false;
    for (int j = 0; j < member_count; j++) {
      const Fragment *member = whole->members.items[j];
      /* One op over a list of weights shows the model's layers only in their sizes. */
      uint64_t token = whole->inner_ops ? member->outline.structure : member->size_hash;
      if (!VECTOR_PUSH(places, (Place){member, i, token, changes})) return false;
    }
  }
  return true;
}

static bool has_lowest_rank(const Places *places, int at) {
  for (int i = at - BLOCK_REACH; i <= at + BLOCK_REACH; i++)
    if (i >= 0 && i < places->count && places->items[i].rank < places->items[at].rank) return false;
  return true;
}

static bool begins_block(const Places *places, int at, const Block *previous, uint64_t changes) {
  if (changes && places->items[at].changes && places->items[at].changes != changes) return true;
  return previous->weight >= MAX_BLOCK_WEIGHT ||
         (previous->count > BLOCK_REACH && has_lowest_rank(places, at));
}

TtStatus partition(const History *history, const Batch *batch, Blocks *out_blocks) {
  Places places = {0};
  bool ok = list_places(history, batch, &places);
  for (int i = 0; ok && i < places.count; i++)
    places.items[i].rank =
        hash_combine(hash_combine(0, i ? places.items[i - 1].token : 0), places.items[i].token);
  Span loss = ok ? loss_span(batch) : (Span){0};
  Block block = {0};
  uint64_t changes = 0; /* of the block */
  for (int i = 0; ok && i < places.count; i++) {
    const Fragment *fragment = places.items[i].fragment;
    block = (Block){block.count + 1,
                    block.weight + fragment_weight(fragment),
                    hash_combine(block.kind, fragment->outline.structure),
                    hash_combine(block.sizes, fragment->exact_hash),
                    block.bytes + fragment->outline.bytes,
                    places.items[i].record};
    if (places.items[i].changes) changes = places.items[i].changes;
    if (block.last_record >= loss.first && block.last_record < loss.last) continue;
    if (i + 1 < places.count && !begins_block(&places, i + 1, &block, changes)) continue;
    ok = VECTOR_PUSH(out_blocks, block);
    block = (Block){0};
    changes = 0;
  }
  VECTOR_FREE(&places);
  return ok ? NULL : status_no_memory();
}
