#include "trace/recovery.h"

#include <limits.h>

#include "trace/collectives.h"
#include "trace/engine.h"
#include "trace/room.h"
#include "trace/storage.h"

/* A failed program is halved until its faulty op is found, but not without end. */
enum { MOST_FAILURES = 24 };

static int64_t undo_count;

int64_t recovery_undo_count(void) { return undo_count; }

void recovery_spread_losses(void) {
  Recording *pending = &engine.pending;
  for (Cursor at = {0}, next; at.record < pending->records.count; at = next) {
    next = cursor_next(pending, at);
    for (int i = at.input; i < next.input; i++)
      if (pending->inputs.items[i]->loss)
        recording_lose(pending, at, pending->inputs.items[i]->loss);
  }
  recording_compact(pending);
}

/* For each pending output, the value that its storage held before the pending updates of it. */
static void find_earlier_values(const Recording *pending, Cell **earlier) {
  for (Cursor at = {0}; at.record < pending->records.count; at = cursor_next(pending, at)) {
    const Fragment *fragment = cursor_fragment(pending, at);
    for (int i = 0; i < fragment->outputs.count; i++) {
      int replaces = fragment->outputs.items[i].replaces;
      if (replaces < 0) continue;
      Cell *old = pending->inputs.items[at.input + replaces];
      /* A clone shares its source's cell, and must not go back along the source's updates. */
      bool is_own = old->written_to == pending->outputs.items[at.output + i]->written_to;
      earlier[at.output + i] = !old->recording ? old : is_own ? earlier[old->position] : NULL;
    }
  }
}

static void undo_updates(void) {
  const Recording *pending = &engine.pending;
  Cell **earlier = (Cell **)memory_zeroed((size_t)pending->outputs.count * sizeof(Cell *));
  if (!earlier) return;
  find_earlier_values(pending, earlier);
  for (TtStorage *storage = storage_newest(); storage; storage = storage->older) {
    const Cell *cell = storage->cell;
    if (cell && cell->recording == pending && cell->written_to == storage->address &&
        earlier[cell->position])
      storage_assign(storage, cell_retain(earlier[cell->position]));
  }
  memory_free((void *)earlier);
  undo_count++;
}

typedef struct Search {
  int count, update_count; /* as for recovery_salvage */
  TtStatus traced;
} Search;

/* Consumes the failure of the first `count` records, and chooses how many to try next. */
static void narrow_down(Search *search, TtStatus failure) {
  Recording *pending = &engine.pending;
  bool is_whole_update = search->update_count == pending->records.count && room_is_lacking(failure);
  if (search->update_count == pending->records.count) search->update_count = 0;
  if (search->count > 1 && !is_whole_update) {
    tt_status_free(failure);
    search->count -= search->count / 2;
    return;
  }
  if (!is_whole_update)
    failure = status_prefix(failure, "%s", pending->records.items[0].fragment->description);
  if (room_is_lacking(failure)) undo_updates();
  recording_lose(pending, (Cursor){0}, failure);
  *search = (Search){INT_MAX, 0, status_first(search->traced, failure)};
}

TtStatus recovery_salvage(int count, int update_count, TtStatus original) {
  Recording *pending = &engine.pending;
  /* Some of the records may have run before the failure. */
  if (update_count > pending->records.count || !room_is_lacking(original)) update_count = 0;
  Search search = {count, update_count};
  TtStatus failure = status_copy(original);
  for (int failures = 1; pending->records.count; failures += failure != NULL) {
    if (failures > MOST_FAILURES) {
      if (room_is_lacking(original) && !search.traced) undo_updates();
      recording_deinitialize(pending, original);
      break;
    }
    if (failure) narrow_down(&search, failure);
    recovery_spread_losses();
    int others = pending->records.count - search.update_count;
    if (others <= 0)
      search.count = search.update_count = pending->records.count;
    else if (search.count > others)
      search.count = others;
    bool is_final = false;
    failure = search.count ? collectives_launch(search.count, &is_final) : NULL;
    if (tt_status_code(failure) == TT_INTERRUPTED) break;
    if (!is_final) continue;
    search.traced = status_first(search.traced, failure);
    failure = NULL;
  }
  bool has_fitted = !failure && !search.traced && room_is_lacking(original);
  tt_status_free(failure);
  if (!has_fitted) return status_first(search.traced, original);
  log_event(TT_LOG_CUTS, "ran in parts, because the whole did not fit in memory");
  tt_status_free(original);
  return NULL;
}
