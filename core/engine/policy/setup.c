#include "engine/policy/setup.h"

#include <string.h>

#include "base/optimizations.h"

static const char topic[] = "models", verdicts[] = "steps with no set-up work";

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
    if (starts_chain(pending, at) &&
        (at.record >= optimizer_start || ++starts == MIN_SETUP_TENSORS))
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
  return input && input->depth && input->depth < MAX_SETUP_CHAIN ? input->depth + 1 : 0;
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

/* The last two steps in which some set-up work was seen. The cuts of a long loop share a step. */
typedef struct Sightings {
  uint64_t last, earlier;
} Sightings;

/* Zero unless it makes enough tensors that last. Sizes are left out, since a loop's may vary. */
static uint64_t hash_model(const Search *search) {
  int lasting = 0;
  uint64_t hash = (uint64_t)search->count;
  for (int i = 0; i < search->optimizer_start; i++) {
    const Facts *facts = initial_facts(search, i);
    if (!facts || !facts->is_lasting) continue;
    const char *name = search->pending->records.items[i].fragment->name;
    hash = hash_combine(hash, hash_bytes(name, strlen(name)));
    lasting++;
  }
  return lasting >= MIN_SETUP_TENSORS ? hash | 1 : 0;
}

static bool has_recurred(const History *history, uint64_t model) {
  const Sightings *seen = history_read(history, topic, model, sizeof *seen);
  if (!seen) return false;
  uint64_t step = seen->last < history->step ? seen->last : seen->earlier;
  return step && step + RECENT_STEPS >= history->step;
}

/* Of some calls in which no set-up work was found, so that a steady step is searched only once. */
typedef struct Verdict {
  uint64_t model;
} Verdict;

static uint64_t hash_calls(const Recording *pending, int count, int optimizer_start) {
  uint64_t hash = (uint64_t)optimizer_start;
  for (int i = 0; i < count; i++) hash = hash_combine(hash, pending->records.items[i].fragment->id);
  return hash | 1;
}

void history_note_setup(History *history, const Setup *setup) {
  Verdict *verdict = setup->plain_calls
                         ? history_write(history, verdicts, setup->plain_calls, sizeof *verdict)
                         : NULL;
  if (verdict) verdict->model = setup->model;
  Sightings *seen = setup->model ? history_write(history, topic, setup->model, sizeof *seen) : NULL;
  if (seen && seen->last < history->step) *seen = (Sightings){history->step, seen->last};
  history_trim(history);
}

/* Dead initial values go too, as when weights are drawn twice, or they would shape the program. */
static void choose(const Search *search, int earliest, Setup *setup) {
  for (int i = search->count - 1; i >= earliest; i--) {
    Facts *facts = initial_facts(search, i);
    bool is_early = i < search->optimizer_start;
    if (!facts || !(facts->is_chosen || facts->is_lasting || (is_early && !facts->is_needed)))
      continue;
    setup->is_chosen[i] = true;
    if (facts->depth > 1) facts_of_input(search, search->cursors[i].input)->is_chosen = true;
    setup->count++;
  }
}

Setup setup_decide(const History *history, const Recording *pending, int count,
                   int optimizer_start) {
  if (count < 2 || !is_enabled(TT_OPTIMIZE_SETUP_SPLITS) ||
      !is_promising(pending, count, optimizer_start))
    return (Setup){0};
  uint64_t calls = hash_calls(pending, count, optimizer_start);
  const Verdict *verdict = history_read(history, verdicts, calls, sizeof *verdict);
  if (verdict && (!verdict->model || has_recurred(history, verdict->model)))
    return (Setup){.model = verdict->model, .plain_calls = calls};
  size_t records = (size_t)pending->records.count;
  Search search = {pending, count, optimizer_start,
                   memory_zeroed((size_t)pending->outputs.count * sizeof(Facts)),
                   memory_zeroed(records * sizeof(Cursor))};
  Setup setup = {.is_chosen = memory_zeroed(records)};
  if (search.facts && search.cursors && setup.is_chosen) {
    find_chains(&search);
    find_lasting(&search);
    setup.model = hash_model(&search);
    bool is_new_model = setup.model && !has_recurred(history, setup.model);
    choose(&search, is_new_model ? 0 : optimizer_start, &setup);
    if (!setup.count && optimizer_start < count) setup.plain_calls = calls;
  }
  memory_free(search.facts);
  memory_free(search.cursors);
  return setup;
}

bool setup_uploads_zeros(const Recording *pending) {
  return pending->outputs.items[0]->bytes <= MAX_UPLOADED_ZERO_BYTES &&
         graph_gives_zeros(pending->records.items[0].fragment->graph);
}
