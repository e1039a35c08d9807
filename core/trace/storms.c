#include "trace/storms.h"

#include <string.h>

#include "base/map.h"
#include "base/optimizations.h"
#include "trace/engine.h"
#include "trace/kin.h"

enum {
  FEWEST_RECORDS = 64, /* fewer compile quickly */
  /* A steady loop has up to two programs, its first step and the rest, and one of them recurs. */
  MOST_COMPILES_IN_VAIN = 4,
  COMPILES_EXCUSED_BY_REUSE = 2,
  STEADY_STREAK = 3,
  MOST_REMEMBERED = 1 << 12,
};

/* The batches that use one set of ops. */
typedef struct Repertoire {
  int compiles_in_vain, streak;
  uint64_t last_wiring;
} Repertoire;

typedef struct Wiring {
  double waste;
  bool is_compiled;
} Wiring;

static Map repertoires, wirings;

void storms_clear(void) {
  map_clear(&repertoires, memory_free);
  map_clear(&wirings, memory_free);
}

/* Zeroed if it is new. */
static void *remember(Map *map, uint64_t key, size_t bytes) {
  if (map->count > MOST_REMEMBERED) memory_free(map_remove_oldest(map));
  void **place = map_insert(map, &key, sizeof key);
  if (place && !*place) *place = memory_zeroed(bytes);
  return place ? *place : NULL;
}

void storms_note_reuse(uint64_t repertoire) {
  void **place = map_find(&repertoires, &repertoire, sizeof repertoire);
  if (!place || !*place) return;
  int *count = &((Repertoire *)*place)->compiles_in_vain;
  *count = *count > COMPILES_EXCUSED_BY_REUSE ? *count - COMPILES_EXCUSED_BY_REUSE : 0;
}

/* Of the set of its ops' names, and never zero. */
static uint64_t hash_repertoire(const Batch *batch) {
  uint64_t names[16] = {0};
  for (int i = 0; i < batch->end.record; i++) {
    const char *name = batch->recording->records.items[i].fragment->name;
    uint64_t hash = hash_bytes(name, strlen(name));
    names[hash / 64 % COUNT_OF(names)] |= (uint64_t)1 << hash % 64;
  }
  return hash_bytes(names, sizeof names) | 1;
}

TtStatus storms_judge(Batch *batch) {
  if (!is_enabled(TT_OPTIMIZE_OP_BY_OP) || batch->team || batch->end.record < FEWEST_RECORDS)
    return NULL;
  batch->repertoire = hash_repertoire(batch);
  uint64_t hash = batch_hash_wiring(batch);
  Repertoire *repertoire = remember(&repertoires, batch->repertoire, sizeof *repertoire);
  Wiring *wiring = remember(&wirings, hash, sizeof *wiring);
  if (!repertoire || !wiring) return status_no_memory();
  repertoire->streak = hash == repertoire->last_wiring ? repertoire->streak + 1 : 1;
  repertoire->last_wiring = hash;
  if (wiring->is_compiled) return NULL;
  if (repertoire->compiles_in_vain >= MOST_COMPILES_IN_VAIN && repertoire->streak < STEADY_STREAK &&
      wiring->waste <= compile_price(batch)) {
    TRY(survey_take(batch));
    /* Unfused, the work itself is taken to double. */
    wiring->waste += batch->end.record * LAUNCH_PRICE + work_price(batch->survey.work);
    batch->goes_op_by_op = true;
    log_event(TT_LOG_CUTS,
              "%d ops are launched one by one, since steps keep differing in their ops",
              batch->end.record);
    return NULL;
  }
  wiring->is_compiled = true;
  repertoire->compiles_in_vain++;
  return NULL;
}
