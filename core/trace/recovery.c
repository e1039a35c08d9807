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

int tt_lost_storages(void **out_addresses, int most) {
  int count = 0;
  engine_lock();
  for (const TtStorage *each = engine.lost_cells ? storage_newest() : NULL; each;
       each = each->older) {
    if (!each->cell || !each->cell->loss) continue;
    if (count < most) out_addresses[count] = tt_storage_address(each);
    count++;
  }
  engine_unlock();
  return count;
}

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

/* Of a pending output. */
typedef struct History {
  Cell *earlier;  /* what its storage held before the pending updates of it */
  bool is_doomed; /* it needs the first record */
} History;

static void find_histories(const Recording *pending, History *histories) {
  for (Cursor at = {0}; at.record < pending->records.count; at = cursor_next(pending, at)) {
    const Fragment *fragment = cursor_fragment(pending, at);
    Cell *const *inputs = pending->inputs.items + at.input;
    bool is_doomed = !at.record;
    for (int i = 0; i < fragment->input_count; i++)
      is_doomed |= inputs[i]->recording && histories[inputs[i]->position].is_doomed;
    for (int i = 0; i < fragment->outputs.count; i++) {
      History *history = &histories[at.output + i];
      history->is_doomed = is_doomed;
      int replaces = fragment->outputs.items[i].replaces;
      if (replaces < 0) continue;
      Cell *old = inputs[replaces];
      /* A clone shares its source's cell, and must not go back along the source's updates. */
      bool is_own = old->written_to == pending->outputs.items[at.output + i]->written_to;
      history->earlier = !old->recording ? old : is_own ? histories[old->position].earlier : NULL;
    }
  }
}

/* NULL unless the storage has pending updates that can be undone. */
static const History *history_of(const TtStorage *storage, const History *histories) {
  const Cell *cell = storage->cell;
  if (!cell || cell->recording != &engine.pending || cell->written_to != storage->address)
    return NULL;
  return histories[cell->position].earlier ? &histories[cell->position] : NULL;
}

/* For a first record that does not fit. Unless it `must`, it does so only to save a storage. */
static void undo_updates(bool must) {
  History *histories = memory_zeroed((size_t)engine.pending.outputs.count * sizeof *histories);
  if (!histories) return;
  find_histories(&engine.pending, histories);
  for (const TtStorage *each = storage_newest(); each && !must; each = each->older)
    must = history_of(each, histories) && history_of(each, histories)->is_doomed;
  for (TtStorage *each = storage_newest(); each && must; each = each->older)
    if (history_of(each, histories))
      storage_assign(each, cell_retain(history_of(each, histories)->earlier));
  memory_free(histories);
  undo_count += must;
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
  if (room_is_lacking(failure)) undo_updates(is_whole_update || search->update_count);
  recording_lose(pending, (Cursor){0}, failure);
  *search = (Search){INT_MAX, 0, status_first(search->traced, failure)};
}

TtStatus recovery_salvage(int count, int update_count, TtStatus original) {
  Recording *pending = &engine.pending;
  engine.last_cut.split_reason = "the whole failed, or did not fit in memory";
  /* Some of the records may have run before the failure. */
  if (update_count > pending->records.count || !room_is_lacking(original)) update_count = 0;
  Search search = {count, update_count};
  TtStatus failure = status_copy(original);
  for (int failures = 1; pending->records.count; failures += failure != NULL) {
    if (failures > MOST_FAILURES) {
      if (room_is_lacking(original) && !search.traced) undo_updates(true);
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
