#include "engine/policy/variation.h"

static const char topic[] = "variations";

typedef struct Sightings {
  uint64_t structures[MAX_STRUCTURES_PER_WIRING];
  uint64_t last_step;
  int count;        /* of the structures, and after those of all sightings */
  int change_count; /* runs of places that change together */
  Variation places[];
} Sightings;

static size_t bytes_for(const Batch *batch) {
  return sizeof(Sightings) + (size_t)batch->end.record * sizeof(Variation);
}

static bool are_independent(const Sightings *seen) {
  return seen->count > MAX_STRUCTURES_PER_WIRING && seen->change_count >= MIN_INDEPENDENT_CHANGES;
}

const Variation *independent_variations(const History *history, const Batch *batch) {
  const Sightings *seen = history_read(history, topic, batch->outline.wiring, bytes_for(batch));
  return seen && are_independent(seen) ? seen->places : NULL;
}

/* At most one in a step, since a fixed model shows all its layers' structures at once. */
static bool count_sighting(Sightings *seen, const Batch *batch, uint64_t step) {
  if (seen->count && seen->last_step == step) return false;
  uint64_t structure = hash_bytes(batch->outline.structure.items,
                                  (size_t)batch->outline.structure.count * sizeof(uint64_t));
  for (int i = 0; i < seen->count && i < MAX_STRUCTURES_PER_WIRING; i++)
    if (seen->structures[i] == structure) return false;
  if (seen->count < MAX_STRUCTURES_PER_WIRING) seen->structures[seen->count] = structure;
  seen->last_step = step;
  seen->count += seen->count < INT32_MAX;
  return true;
}

TtStatus history_note_variation(History *history, const Batch *batch) {
  if (batch->end.record < MIN_INDEPENDENT_CHANGES) return NULL;
  Sightings *seen = history_write(history, topic, batch->outline.wiring, bytes_for(batch));
  if (!seen) return status_no_memory();
  if (!count_sighting(seen, batch, history->step)) return NULL;
  uint64_t last = 0;
  seen->change_count = 0;
  for (int i = 0; i < batch->end.record; i++) {
    Variation *place = &seen->places[i];
    uint64_t structure = batch_fragment(batch, i)->outline.structure;
    if (seen->count == 1) place->first_structure = structure;
    if (structure != place->first_structure)
      place->changes = hash_combine(place->changes, (uint64_t)seen->count) | 1;
    if (!place->changes || place->changes == last) continue;
    last = place->changes;
    seen->change_count++;
  }
  history->has_independent_variations |= are_independent(seen);
  return NULL;
}
