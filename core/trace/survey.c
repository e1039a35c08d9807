#include "trace/survey.h"

#include <string.h>

#include "base/map.h"
#include "trace/batch.h"

static bool add_sizes(Survey *survey, const Cell *cell) {
  if (!VECTOR_RESERVE(&survey->numbers, survey->numbers.count + cell->type.rank)) return false;
  for (int i = 0; i < cell->type.rank; i++)
    survey->numbers.items[survey->numbers.count++] = (Number){cell->sizes[i], NUMBER_SIZE};
  return true;
}

/* The graph's structure, and what else of the fragment shapes a program. */
static TtStatus outline_fragment(Fragment *fragment) {
  if (fragment->outline.structure) return NULL;
  TRY(graph_outline(fragment->graph, &fragment->arena, &fragment->outline));
  uint64_t hash = hash_combine(fragment->outline.structure, (uint64_t)fragment->checks.count);
  for (int i = 0; i < fragment->sources.count; i++)
    hash = hash_combine(hash, fragment->sources.items[i].kind == SOURCE_STORAGE);
  for (int i = 0; i < fragment->outputs.count; i++)
    hash = hash_combine(hash, (uint64_t)fragment->outputs.items[i].replaces);
  fragment->outline.structure = hash | 1;
  return NULL;
}

static TtStatus add_record(Batch *batch, Cursor at) {
  Survey *survey = &batch->survey;
  Fragment *fragment = batch->recording->records.items[at.record].fragment;
  TRY(outline_fragment(fragment));
  const Outline *outline = &fragment->outline;
  if (!VECTOR_RESERVE(&survey->numbers, survey->numbers.count + outline->count + 1))
    return status_no_memory();
  survey->key.items[survey->key.count++] =
      outline->structure ^ batch->recording->records.items[at.record].is_recomputed;
  for (int i = 0; i < fragment->input_count; i++, survey->key.count++)
    survey->key.items[survey->key.count] = batch->key.items[survey->key.count];
  survey->work += outline->work;
  survey->records.items[at.record] = survey->numbers.count;
  memcpy(survey->numbers.items + survey->numbers.count, outline->numbers,
         (size_t)outline->count * sizeof(Number));
  survey->numbers.count += outline->count;
  for (int i = at.output; i < at.output + fragment->outputs.count; i++) {
    survey->outputs.items[i] = survey->numbers.count;
    if (!add_sizes(survey, batch->recording->outputs.items[i])) return status_no_memory();
  }
  return NULL;
}

TtStatus survey_take(Batch *batch) {
  Survey *survey = &batch->survey;
  if (!VECTOR_RESERVE(&survey->key, batch->key.count) ||
      !VECTOR_RESERVE(&survey->inputs, batch->inputs.count) ||
      !VECTOR_RESERVE(&survey->records, batch->end.record) ||
      !VECTOR_RESERVE(&survey->outputs, batch->end.output))
    return status_no_memory();
  survey->key.count = survey->numbers.count = 0;
  survey->work = 0;
  for (int i = 0; i < batch->inputs.count; i++) {
    survey->inputs.items[i] = survey->numbers.count;
    if (!add_sizes(survey, batch->inputs.items[i])) return status_no_memory();
  }
  for (Cursor at = {0}; at.record < batch->end.record; at = cursor_next(batch->recording, at))
    TRY(add_record(batch, at));
  return NULL;
}
