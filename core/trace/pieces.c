#include "trace/pieces.h"

#include "base/map.h"
#include "base/optimizations.h"
#include "ir/padding/padding.h"
#include "trace/engine.h"
#include "trace/kin.h"

enum {
  /* Sizes of one, and sizes that happen to be equal, give any op a few structures. */
  MOST_STRUCTURES = 3,
  /* Fewer ops than this cost too little to compile again. */
  FEWEST_OPS_SPARED = 16,
  RECENT_OCCASIONS = 8,
  MOST_PLACES = 1 << 18,
};

/* What is known of one record's place in a clan's batches. */
typedef struct Place {
  uint64_t structures[MOST_STRUCTURES];
  bool is_obstacle;
} Place;

/* The batches that have the same ops, wired the same way. */
typedef struct Clan {
  struct {
    uint64_t occasion;
    double waste;
  } accounts[RECENT_OCCASIONS];
  int next_account, count;
  Place places[];
} Clan;

static Map clans;
static int64_t place_count;

static void drop_clan(void *clan) {
  if (clan) place_count -= ((Clan *)clan)->count;
  memory_free(clan);
}

void pieces_clear(void) { map_clear(&clans, drop_clan); }

static const Record *record_of(const Batch *batch, int record) {
  return &batch->recording->records.items[record];
}

static Clan *find_clan(const Batch *batch) {
  const uint64_t key[] = {batch_hash_wiring(batch), (uint64_t)batch->end.record};
  void **place = map_insert(&clans, key, sizeof key);
  if (place && !*place) {
    Clan *clan = *place = memory_zeroed(sizeof(Clan) + key[1] * sizeof(Place));
    if (clan) place_count += clan->count = batch->end.record;
  }
  Clan *clan = place ? *place : NULL;
  while (clans.count > 1 && place_count > MOST_PLACES) drop_clan(map_remove_oldest(&clans));
  return clan;
}

static void mark_obstacle(Place *place, const Fragment *fragment, const char *reason) {
  if (!place->is_obstacle)
    log_event(TT_LOG_COMPILES, "%s %s, so it is compiled for each size", fragment->description,
              reason);
  place->is_obstacle = true;
}

TtStatus pieces_find_obstacles(const Batch *batch) {
  Clan *clan = find_clan(batch);
  if (!clan) return status_no_memory();
  for (int i = 0; i < clan->count; i++) {
    const Fragment *fragment = record_of(batch, i)->fragment;
    if (!padding_accepts(batch->bounds, fragment->graph, batch->survey.records.items[i]))
      mark_obstacle(&clan->places[i], fragment, "cannot be padded");
  }
  return NULL;
}

static void note_structure(Place *place, const Fragment *fragment) {
  for (int i = 0; i < MOST_STRUCTURES; i++) {
    if (!place->structures[i]) place->structures[i] = fragment->outline.structure;
    if (place->structures[i] == fragment->outline.structure) return;
  }
  mark_obstacle(place, fragment, "changes its form with the size");
}

/* Each piece costs a launch, and what an obstacle reads and writes passes through the host. */
static double waste_of(const Batch *batch, const Clan *clan) {
  const Recording *recording = batch->recording;
  int64_t bytes = 0;
  for (Cursor at = {0}, next; at.record < clan->count; at = next) {
    next = cursor_next(recording, at);
    if (!clan->places[at.record].is_obstacle) continue;
    for (int i = at.input; i < next.input; i++) bytes += recording->inputs.items[i]->bytes;
    for (int i = at.output; i < next.output; i++) bytes += recording->outputs.items[i]->bytes;
  }
  return batch->pieces.count * LAUNCH_PRICE + (double)bytes / sizeof(float) * REPAD_PRICE;
}

/* A size that keeps recurring earns one whole program. */
static bool charge(Clan *clan, const Batch *batch) {
  uint64_t occasion = hash_bytes(batch->key.items, (size_t)batch->key.count * sizeof(uint32_t));
  int at = 0;
  while (at < RECENT_OCCASIONS && clan->accounts[at].occasion != occasion) at++;
  if (at == RECENT_OCCASIONS) {
    at = clan->next_account;
    clan->next_account = (at + 1) % RECENT_OCCASIONS;
    clan->accounts[at].occasion = occasion;
    clan->accounts[at].waste = 0;
  }
  clan->accounts[at].waste += waste_of(batch, clan);
  return clan->accounts[at].waste <= compile_price(batch);
}

TtStatus pieces_choose(Batch *batch) {
  if (engine.bounding == TT_BOUNDING_OFF || !is_enabled(TT_OPTIMIZE_OBSTACLE_SPLITS) ||
      batch->end.record < 2)
    return NULL;
  Clan *clan = find_clan(batch);
  if (!clan || !VECTOR_RESERVE(&batch->pieces, clan->count)) return status_no_memory();
  int spared = 0, specialised = 0;
  for (int i = 0; i < clan->count; i++) {
    Place *place = &clan->places[i];
    note_structure(place, record_of(batch, i)->fragment);
    *(place->is_obstacle ? &specialised : &spared) += record_op_count(record_of(batch, i));
    if (!i || place->is_obstacle != place[-1].is_obstacle)
      batch->pieces.items[batch->pieces.count++] = 0;
    batch->pieces.items[batch->pieces.count - 1]++;
  }
  if (!specialised || spared < FEWEST_OPS_SPARED || spared < specialised || !charge(clan, batch))
    batch->pieces.count = 0;
  return NULL;
}
