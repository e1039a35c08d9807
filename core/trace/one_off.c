#include "trace/one_off.h"

#include <string.h>

#include "base/map.h"
#include "base/optimizations.h"
#include "trace/engine.h"
#include "trace/launch.h"

enum {
  /* A step may well make a few tensors that outlast it, such as its batch. */
  FEWEST_LASTING = 8,
  LONGEST_CHAIN = 8,
  /* What comes again within this many cuts is a loop's own work. */
  RECENT_CUTS = 8,
  /* Uploading this many zeros takes no longer than a compile. */
  MOST_UPLOADED_ZERO_BYTES = 256 << 20,
};

/* Of a pending value. It is initial if it ends a short chain of one-input ops that starts from
 * nothing, or from converting a tensor that is then dropped. */
typedef struct Facts {
  int depth; /* in its chain; zero unless it is initial */
  int uses;
  bool is_needed;    /* by more than dead initial values */
  bool is_inherited; /* a lasting value is an update of it */
  bool is_lasting;   /* something holds it, or the update of it that ends its chain */
  bool is_chosen;
} Facts;

typedef struct Search {
  const Recording *pending;
  int count, optimizer_start;
  Facts *facts;    /* for each output */
  Cursor *cursors; /* for each record */
} Search;

static bool is_conversion(const Fragment *fragment) {
  return strcmp(fragment->name, "_to_copy") == 0 || strcmp(fragment->name, "copy_") == 0;
}

/* An op from another namespace may have effects, whose order matters. */
static bool may_move(const Record *record) {
  const Fragment *fragment = record->fragment;
  return fragment->outputs.count == 1 && !fragment->checks.count && !record->is_recomputed &&
         !strchr(fragment->name, ':');
}

static bool starts_chain(const Recording *pending, Cursor at) {
  const Fragment *fragment = cursor_fragment(pending, at);
  if (fragment->input_count != 1) return fragment->input_count == 0;
  const Cell *input = pending->inputs.items[at.input];
  return !input->recording && input->references == 1 && is_conversion(fragment);
}

/* The test that every cut pays for. */
static bool is_promising(const Recording *pending, int count, int optimizer_start) {
  int starts = 0;
  for (Cursor at = {0}; at.record < count; at = cursor_next(pending, at))
    if (starts_chain(pending, at) && (at.record >= optimizer_start || ++starts == FEWEST_LASTING))
      return true;
  return false;
}

static Facts *facts_of_input(const Search *search, int input) {
  const Cell *cell = search->pending->inputs.items[input];
  return cell->recording ? &search->facts[cell->position] : NULL;
}

static int depth_of(const Search *search, Cursor at) {
  const Record *record = &search->pending->records.items[at.record];
  if (at.record >= search->count || record->fragment->input_count > 1 || !may_move(record))
    return 0;
  /* An optimizer's first update of its state is also that of every later step. */
  if (at.record >= search->optimizer_start) return !record->fragment->input_count;
  if (starts_chain(search->pending, at)) return 1;
  const Facts *input = facts_of_input(search, at.input);
  return input && input->depth && input->depth < LONGEST_CHAIN ? input->depth + 1 : 0;
}

static void find_chains(const Search *search) {
  const Recording *pending = search->pending;
  for (Cursor at = {0}, next; at.record < pending->records.count; at = next) {
    next = cursor_next(pending, at);
    search->cursors[at.record] = at;
    for (int i = at.input; i < next.input; i++)
      if (facts_of_input(search, i)) facts_of_input(search, i)->uses++;
    if (next.output > at.output) search->facts[at.output].depth = depth_of(search, at);
  }
}

static void find_lasting(const Search *search) {
  const Recording *pending = search->pending;
  for (int record = pending->records.count - 1; record >= 0; record--) {
    Cursor at = search->cursors[record];
    const Fragment *fragment = cursor_fragment(pending, at);
    bool is_needed = !fragment->outputs.count;
    for (int i = 0; i < fragment->outputs.count; i++) {
      Facts *facts = &search->facts[at.output + i];
      bool is_held = pending->outputs.items[at.output + i]->references > facts->uses + 1;
      facts->is_lasting = is_held || facts->is_inherited;
      facts->is_needed |= is_held || !facts->depth;
      is_needed |= facts->is_needed;
      int replaces = fragment->outputs.items[i].replaces;
      Facts *old = replaces < 0 ? NULL : facts_of_input(search, at.input + replaces);
      if (old && !facts->depth) old->is_inherited |= facts->is_lasting;
    }
    for (int i = at.input; is_needed && i < at.input + fragment->input_count; i++)
      if (facts_of_input(search, i)) facts_of_input(search, i)->is_needed = true;
  }
}

static Facts *initial_facts(const Search *search, int record) {
  Cursor at = search->cursors[record];
  if (!cursor_fragment(search->pending, at)->outputs.count) return NULL;
  return search->facts[at.output].depth ? &search->facts[at.output] : NULL;
}

/* Sizes are left out, since a loop's may vary. The cuts of one long loop share an epoch. */
static bool has_recurred(uint64_t habit) {
  static struct {
    uint64_t habit, epoch;
  } recent[RECENT_CUTS];
  bool is_known = false;
  for (int i = 0; i < RECENT_CUTS; i++)
    is_known |= recent[i].habit == habit && recent[i].epoch < engine.epoch &&
                recent[i].epoch + RECENT_CUTS >= engine.epoch;
  recent[engine.epoch % RECENT_CUTS].habit = habit;
  recent[engine.epoch % RECENT_CUTS].epoch = engine.epoch;
  return is_known;
}

static bool initialises_a_model(const Search *search) {
  int lasting = 0;
  uint64_t habit = (uint64_t)search->count;
  for (int i = 0; i < search->optimizer_start; i++) {
    const Facts *facts = initial_facts(search, i);
    if (!facts || !facts->is_lasting) continue;
    const char *name = search->pending->records.items[i].fragment->name;
    habit = hash_combine(habit, hash_bytes(name, strlen(name)));
    lasting++;
  }
  return lasting >= FEWEST_LASTING && !has_recurred(habit);
}

/* Dead initial values go too, as when weights are drawn twice, or they would shape the program. */
static int choose(const Search *search, bool *out_chosen) {
  int chosen_count = 0;
  int earliest = initialises_a_model(search) ? 0 : search->optimizer_start;
  for (int i = search->count - 1; i >= earliest; i--) {
    Facts *facts = initial_facts(search, i);
    bool is_early = i < search->optimizer_start;
    if (!facts || !(facts->is_chosen || facts->is_lasting || (is_early && !facts->is_needed)))
      continue;
    out_chosen[i] = true;
    if (facts->depth > 1) facts_of_input(search, search->cursors[i].input)->is_chosen = true;
    chosen_count++;
  }
  return chosen_count;
}

int one_off_bring_forward(int count, int optimizer_start, int *last_count) {
  Recording *pending = &engine.pending;
  if (count < 2 || !is_enabled(TT_OPTIMIZE_SETUP_SPLITS) ||
      !is_promising(pending, count, optimizer_start))
    return 0;
  int chosen_count = 0;
  size_t records = (size_t)pending->records.count;
  Search search = {pending, count, optimizer_start,
                   memory_zeroed((size_t)pending->outputs.count * sizeof(Facts)),
                   memory_zeroed(records * sizeof(Cursor))};
  bool *chosen = memory_zeroed(records);
  if (search.facts && search.cursors && chosen) {
    find_chains(&search);
    find_lasting(&search);
    chosen_count = choose(&search, chosen);
  }
  if (chosen_count && !recording_bring_forward(pending, chosen)) chosen_count = 0;
  for (int i = count - *last_count; chosen_count && i < count; i++) *last_count -= chosen[i];
  memory_free(search.facts);
  memory_free(search.cursors);
  memory_free(chosen);
  return chosen_count;
}

static TtStatus upload_zeros(Cell *cell) {
  void *zeros = memory_zeroed((size_t)cell->bytes);
  if (!zeros) return status_no_memory();
  Buffer *buffer = NULL;
  TtStatus status =
      buffer_create(engine.device, cell->type.dtype, cell->type.rank, cell->sizes, zeros, &buffer);
  memory_free(zeros);
  if (!status) cell_fill(cell, buffer, NULL);
  return status;
}

TtStatus one_off_launch(void) {
  Recording *pending = &engine.pending;
  Cell *cell = pending->outputs.items[0];
  if (cell->bytes > MOST_UPLOADED_ZERO_BYTES ||
      !graph_gives_zeros(pending->records.items[0].fragment->graph))
    return launch_one(LAUNCH_ONE_OFF | LAUNCH_LATER);
  if (cell->references > 1) TRY(upload_zeros(cell));
  pending->records.items[0].is_finished = true;
  recording_compact(pending);
  return NULL;
}
