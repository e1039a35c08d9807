#include "engine/policy/history.h"

#include <string.h>

enum { BYTES_PER_ENTRY = 128, NUMBERS_PER_STRUCTURE = 256 }; /* what the maps themselves take */

typedef struct Note {
  size_t bytes;
  uint64_t data[];
} Note;

typedef struct NoteKey {
  uint64_t topic, hash, bytes;
} NoteKey;

static NoteKey note_key(const char *topic, uint64_t hash, size_t bytes) {
  return (NoteKey){hash_bytes(topic, strlen(topic)), hash, bytes};
}

const void *history_read(const History *history, const char *topic, uint64_t hash, size_t bytes) {
  NoteKey key = note_key(topic, hash, bytes);
  const Note *note = map_peek(&history->notes, &key, sizeof key);
  return note ? note->data : NULL;
}

void *history_write(History *history, const char *topic, uint64_t hash, size_t bytes) {
  NoteKey key = note_key(topic, hash, bytes);
  void **place = map_insert(&history->notes, &key, sizeof key);
  if (place && !*place) {
    Note *note = *place = memory_zeroed(sizeof *note + bytes);
    if (note) history->note_bytes += (int64_t)(note->bytes = bytes + BYTES_PER_ENTRY);
  }
  return place && *place ? ((Note *)*place)->data : NULL;
}

static size_t structure_bytes(const Batch *batch) {
  return (size_t)batch->outline.structure.count * sizeof(uint64_t);
}

const Structure *history_read_structure(const History *history, const Batch *batch) {
  return map_peek(&history->structures, batch->outline.structure.items, structure_bytes(batch));
}

Structure *history_write_structure(History *history, const Batch *batch) {
  void **place =
      map_insert(&history->structures, batch->outline.structure.items, structure_bytes(batch));
  if (place && !*place) *place = memory_zeroed(sizeof(Structure));
  return place ? *place : NULL;
}

static void drop_sizings(History *history, Sizing *sizing) {
  for (Sizing *next; sizing; sizing = next) {
    next = sizing->next;
    history->number_count -= sizing->bounds->count;
    bounds_release(sizing->bounds);
    memory_free(sizing);
  }
}

TtStatus history_add_sizing(History *history, Structure *structure, Bounds *bounds) {
  Sizing *sizing = structure ? memory_allocate(sizeof *sizing) : NULL;
  if (!sizing) {
    bounds_release(bounds);
    return status_no_memory();
  }
  *sizing = (Sizing){structure->sizings, bounds, ++history->last_sizing_id};
  structure->sizings = sizing;
  history->number_count += bounds->count;
  for (int kept = 1; kept < MAX_SIZINGS_PER_STRUCTURE && sizing->next; kept++)
    sizing = sizing->next;
  drop_sizings(history, sizing->next);
  sizing->next = NULL;
  return NULL;
}

static void drop_oldest_structure(History *history) {
  Structure *structure = map_remove_oldest(&history->structures);
  if (structure) drop_sizings(history, structure->sizings);
  memory_free(structure);
}

void history_trim(History *history) {
  const Map *structures = &history->structures;
  while (structures->count > 1 &&
         history->number_count + (int64_t)structures->count * NUMBERS_PER_STRUCTURE >
             MAX_REMEMBERED_NUMBERS)
    drop_oldest_structure(history);
  while (history->notes.count > 1 && history->note_bytes > MAX_NOTE_BYTES) {
    Note *note = map_remove_oldest(&history->notes);
    if (note) history->note_bytes -= (int64_t)note->bytes;
    memory_free(note);
  }
}

void history_forget_programs(History *history) {
  while (history->structures.count) drop_oldest_structure(history);
  assert(!history->number_count);
  map_clear(&history->structures, NULL);
  map_clear(&history->notes, memory_free);
  history->note_bytes = 0;
  history->marks = (Marks){0};
  history->has_independent_variations = false;
}

/* ---- The ledger ---- */

typedef struct Accounts {
  uint64_t occasions[RECENT_OCCASIONS];
  double wastes[RECENT_OCCASIONS];
  int next;
} Accounts;

static int find_account(const Accounts *accounts, uint64_t occasion) {
  for (int i = 0; accounts && i < RECENT_OCCASIONS; i++)
    if (accounts->occasions[i] == occasion) return i;
  return -1;
}

double ledger_waste(const History *history, Charge account) {
  const Accounts *accounts =
      history_read(history, account.topic, account.subject, sizeof *accounts);
  int at = find_account(accounts, account.occasion);
  return at < 0 ? 0 : accounts->wastes[at];
}

TtStatus ledger_add(History *history, Charge charge) {
  Accounts *accounts = history_write(history, charge.topic, charge.subject, sizeof *accounts);
  if (!accounts) return status_no_memory();
  int at = find_account(accounts, charge.occasion);
  if (at < 0) {
    at = accounts->next;
    accounts->next = (at + 1) % RECENT_OCCASIONS;
    accounts->occasions[at] = charge.occasion;
    accounts->wastes[at] = 0;
  }
  accounts->wastes[at] += charge.waste;
  return NULL;
}
