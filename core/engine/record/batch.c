#include "engine/record/batch.h"

#include <string.h>

static uint32_t gather_input(Batch *batch, Cell *cell) {
  if (cell->stamp != cell->heap->stamp) {
    cell->stamp = cell->heap->stamp;
    cell->uses = 0;
    cell->number = batch->inputs.count;
    batch->inputs.items[batch->inputs.count++] = cell;
  }
  cell->uses++;
  return cell->recording ? (uint32_t)cell->position : ~(uint32_t)cell->number;
}

static void prefetch_after(Cell *const *cells, int count, int at) {
  if (at + PREFETCH_DISTANCE < count) memory_prefetch(cells[at + PREFETCH_DISTANCE], sizeof(Cell));
}

static void gather_record(Batch *batch) {
  const Recording *recording = batch->recording;
  const Fragment *fragment = cursor_fragment(recording, batch->end);
  Cursor *at = &batch->end;
  batch->key.items[batch->key.count++] =
      fragment->id << 1 | recording->records.items[at->record].is_recomputed;
  batch->has_checks |= fragment->checks.count > 0;
  for (int i = 0; i < fragment->sources.count; i++) {
    const Source *source = &fragment->sources.items[i];
    if (source->kind == SOURCE_STORAGE) {
      prefetch_after(recording->inputs.items, recording->inputs.count, at->input);
      batch->key.items[batch->key.count++] =
          gather_input(batch, recording->inputs.items[at->input++]);
      continue;
    }
    uint64_t bits = source_bits(source, recording->scalars.items[at->scalar++]);
    if (source->dtype == TT_F64)
      batch->doubles.items[batch->doubles.count++] = bits;
    else
      batch->words.items[batch->words.count++] = (uint32_t)bits;
  }
  for (int i = 0; i < fragment->outputs.count; i++) {
    prefetch_after(recording->outputs.items, recording->outputs.count, at->output);
    Cell *cell = recording->outputs.items[at->output++];
    cell->stamp = cell->heap->stamp;
    cell->uses = 1;
  }
  at->record++;
}

static bool is_held_elsewhere(const Cell *cell) {
  return cell->references - cell->weak_references > cell->uses;
}

TtStatus batch_gather(Batch *batch, const Recording *recording, int count) {
  int inputs = recording->inputs.count, scalars = recording->scalars.count;
  if (!VECTOR_RESERVE(&batch->key, count + inputs) || !VECTOR_RESERVE(&batch->inputs, inputs) ||
      !VECTOR_RESERVE(&batch->liveness, recording->outputs.count + inputs + 1) ||
      !VECTOR_RESERVE(&batch->words, scalars) || !VECTOR_RESERVE(&batch->doubles, scalars))
    return status_no_memory();
  batch->key.count = batch->inputs.count = batch->liveness.count = 0;
  batch->words.count = batch->doubles.count = 0;
  batch->has_checks = batch->has_live_output = batch->padding_has_failed = false;
  batch->role = ROLE_WHOLE;
  batch->repeats = 0;
  batch->recording = recording;
  batch->peers = NULL;
  batch->end = (Cursor){0};
  recording->heap->stamp++;
  while (batch->end.record < count) gather_record(batch);
  batch->bounds = NULL;
  batch->own_words = batch->words.count;
  batch->own_doubles = batch->doubles.count;
  for (int i = 0; i < batch->end.output; i++) {
    bool is_live = is_held_elsewhere(recording->outputs.items[i]);
    batch->has_live_output |= is_live;
    batch->liveness.items[batch->liveness.count++] = is_live;
  }
  for (int i = 0; i < batch->inputs.count; i++)
    batch->liveness.items[batch->liveness.count++] = !is_held_elsewhere(batch->inputs.items[i]);
  return NULL;
}

/* ---- Its outline ---- */

static bool add_sizes(BatchOutline *outline, const Cell *cell, int *out_start) {
  *out_start = outline->numbers.count;
  for (int i = 0; i < cell->type.rank; i++)
    if (!VECTOR_PUSH(&outline->numbers, (Number){cell->sizes[i], NUMBER_SIZE})) return false;
  return true;
}

static TtStatus outline_record(Batch *batch, const Costs *costs, Cursor at) {
  BatchOutline *outline = &batch->outline;
  Fragment *fragment = batch_fragment(batch, at.record);
  TRY(fragment_take_outline(fragment));
  const Outline *own = &fragment->outline;
  if (!VECTOR_RESERVE(&outline->numbers, outline->numbers.count + own->count + 1))
    return status_no_memory();
  outline->wiring =
      hash_combine(outline->wiring, hash_bytes(fragment->name, strlen(fragment->name)));
  outline->structure.items[outline->structure.count++] =
      own->structure ^ batch->recording->records.items[at.record].is_recomputed;
  for (int i = 0; i < fragment->input_count; i++) {
    uint32_t origin = batch->key.items[outline->structure.count];
    outline->structure.items[outline->structure.count++] = origin;
    outline->wiring = hash_combine(outline->wiring, origin);
  }
  if (fragment->priced_by != costs)
    TRY(running_cost(costs, fragment->graph, own, &fragment->running_cost));
  fragment->priced_by = costs;
  outline->running_cost += fragment->running_cost;
  outline->weight += fragment_weight(fragment);
  outline->records.items[at.record] = outline->numbers.count;
  memcpy(outline->numbers.items + outline->numbers.count, own->numbers,
         (size_t)own->count * sizeof(Number));
  outline->numbers.count += own->count;
  for (int i = at.output; i < at.output + fragment->outputs.count; i++)
    if (!add_sizes(outline, batch_output(batch, i), &outline->outputs.items[i]))
      return status_no_memory();
  return NULL;
}

TtStatus batch_take_outline(Batch *batch, const Costs *costs) {
  BatchOutline *outline = &batch->outline;
  if (!VECTOR_RESERVE(&outline->structure, batch->key.count) ||
      !VECTOR_RESERVE(&outline->inputs, batch->inputs.count) ||
      !VECTOR_RESERVE(&outline->records, batch->end.record) ||
      !VECTOR_RESERVE(&outline->outputs, batch->end.output))
    return status_no_memory();
  outline->structure.count = outline->numbers.count = 0;
  outline->running_cost = 0;
  outline->wiring = outline->weight = 0;
  for (int i = 0; i < batch->inputs.count; i++)
    if (!add_sizes(outline, batch->inputs.items[i], &outline->inputs.items[i]))
      return status_no_memory();
  for (Cursor at = {0}; at.record < batch->end.record; at = cursor_next(batch->recording, at))
    TRY(outline_record(batch, costs, at));
  return NULL;
}

/* ---- Padding it ---- */

static void copy_table(const Batch *batch, const Variable *table) {
  const Number *number = &batch->outline.numbers.items[table->position];
  int record = batch->end.record - 1;
  while (batch->outline.records.items[record] > table->position) record--;
  const void *data = graph_table(batch_fragment(batch, record)->graph, *number);
  size_t length = (size_t)number[-1].value;
  if (number->kind == NUMBER_TABLE)
    memcpy(batch->words.items + batch->words.count + table->table_start, data, 4 * length);
  else
    memcpy(batch->doubles.items + batch->doubles.count + table->table_start, data, 8 * length);
}

static bool add_tables(Batch *batch) {
  const Bounds *bounds = batch->bounds;
  int words = bounds->table_words, doubles = bounds->table_doubles;
  if (!VECTOR_RESERVE(&batch->words, batch->words.count + words) ||
      !VECTOR_RESERVE(&batch->doubles, batch->doubles.count + doubles))
    return false;
  memset(batch->words.items + batch->words.count, 0, 4 * (size_t)words);
  memset(batch->doubles.items + batch->doubles.count, 0, 8 * (size_t)doubles);
  for (int i = 1; i < bounds->variables.count; i++)
    if (is_table(bounds->numbers[bounds->variables.items[i].position].kind))
      copy_table(batch, &bounds->variables.items[i]);
  batch->words.count += words;
  batch->doubles.count += doubles;
  return true;
}

TtStatus batch_pad(Batch *batch, const Bounds *bounds) {
  batch->bounds = bounds;
  batch->words.count = batch->own_words;
  batch->doubles.count = batch->own_doubles;
  if (!bounds) return NULL;
  for (int i = 0; i < bounds->variables.count; i++) {
    uint64_t bits =
        i ? (uint64_t)batch->outline.numbers.items[bounds->variables.items[i].position].value : 0;
    if (!VECTOR_PUSH(&batch->words, (uint32_t)bits) ||
        !VECTOR_PUSH(&batch->words, (uint32_t)(bits >> 32)) || !VECTOR_PUSH(&batch->doubles, bits))
      return status_no_memory();
  }
  if (!add_tables(batch)) return status_no_memory();
  for (int i = 0; batch->has_checks && i < batch->end.record; i++) {
    const Fragment *fragment = batch_fragment(batch, i);
    for (int j = 0; j < fragment->checks.count; j++)
      if (!VECTOR_PUSH(&batch->words, fragment->checks.items[j].id)) return status_no_memory();
  }
  return NULL;
}

Dims batch_input_shape(const Batch *batch, int input) {
  const ValueType *type = &batch->inputs.items[input]->type;
  if (!batch->bounds) return dims_from(type->sizes, type->rank);
  return bounds_padded_shape(batch->bounds, batch->outline.inputs.items[input], type->rank);
}

Dims batch_output_shape(const Batch *batch, int output) {
  const ValueType *type = &batch_output(batch, output)->type;
  if (!batch->bounds) return dims_from(type->sizes, type->rank);
  return bounds_padded_shape(batch->bounds, batch->outline.outputs.items[output], type->rank);
}
