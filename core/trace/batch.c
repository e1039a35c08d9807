#include "trace/batch.h"

#include <string.h>

#include "base/map.h"
#include "trace/engine.h"
#include "trace/faults.h"

static uint32_t gather_input(Batch *batch, Cell *cell) {
  if (cell->stamp != engine.stamp) {
    cell->stamp = engine.stamp;
    cell->uses = 0;
    cell->number = batch->inputs.count;
    batch->inputs.items[batch->inputs.count++] = cell;
  }
  cell->uses++;
  return cell->recording ? (uint32_t)cell->position : ~(uint32_t)cell->number;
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
    Cell *cell = recording->outputs.items[at->output++];
    cell->stamp = engine.stamp;
    cell->uses = 1;
  }
  at->record++;
}

static bool is_held_elsewhere(const Cell *cell) {
  return cell->references - cell->undo_references > cell->uses;
}

TtStatus batch_gather(Batch *batch, const Recording *recording, int count) {
  int inputs = recording->inputs.count, scalars = recording->scalars.count;
  if (!VECTOR_RESERVE(&batch->key, count + inputs) || !VECTOR_RESERVE(&batch->inputs, inputs) ||
      !VECTOR_RESERVE(&batch->wishes, recording->outputs.count + inputs + 1) ||
      !VECTOR_RESERVE(&batch->words, scalars) || !VECTOR_RESERVE(&batch->doubles, scalars))
    return status_no_memory();
  batch->key.count = batch->inputs.count = batch->wishes.count = 0;
  batch->words.count = batch->doubles.count = batch->pieces.count = 0;
  batch->has_checks = batch->has_live_output = batch->is_one_off = batch->goes_op_by_op = false;
  batch->repertoire = 0;
  batch->recording = recording;
  batch->team = NULL;
  batch->end = (Cursor){0};
  engine.stamp++;
  while (batch->end.record < count) gather_record(batch);
  batch->bounds = NULL;
  batch->own_words = batch->words.count;
  batch->own_doubles = batch->doubles.count;
  for (int i = 0; i < batch->end.output; i++) {
    bool is_live = is_held_elsewhere(recording->outputs.items[i]);
    batch->has_live_output |= is_live;
    batch->wishes.items[batch->wishes.count++] = is_live;
  }
  for (int i = 0; i < batch->inputs.count; i++)
    batch->wishes.items[batch->wishes.count++] = !is_held_elsewhere(batch->inputs.items[i]);
  return NULL;
}

uint64_t batch_hash_wiring(const Batch *batch) {
  uint64_t hash = 0;
  for (int i = 0, at = 0; i < batch->end.record; i++) {
    const Fragment *fragment = batch->recording->records.items[i].fragment;
    hash = hash_combine(hash, hash_bytes(fragment->name, strlen(fragment->name)));
    hash = hash_combine(hash, hash_bytes(batch->key.items + at + 1,
                                         (size_t)fragment->input_count * sizeof(uint32_t)));
    at += 1 + fragment->input_count;
  }
  return hash;
}

static void copy_table(const Batch *batch, const Variable *table) {
  const Number *number = &batch->survey.numbers.items[table->position];
  int record = batch->end.record - 1;
  while (batch->survey.records.items[record] > table->position) record--;
  const void *data = graph_table(batch->recording->records.items[record].fragment->graph, *number);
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

TtStatus batch_bound(Batch *batch, const Bounds *bounds) {
  batch->bounds = bounds;
  batch->words.count = batch->own_words;
  batch->doubles.count = batch->own_doubles;
  if (!bounds) return NULL;
  for (int i = 0; i < bounds->variables.count; i++) {
    uint64_t bits =
        i ? (uint64_t)batch->survey.numbers.items[bounds->variables.items[i].position].value : 0;
    if (!VECTOR_PUSH(&batch->words, (uint32_t)bits) ||
        !VECTOR_PUSH(&batch->words, (uint32_t)(bits >> 32)) || !VECTOR_PUSH(&batch->doubles, bits))
      return status_no_memory();
  }
  if (!add_tables(batch)) return status_no_memory();
  for (int i = 0; batch->has_checks && i < batch->end.record; i++) {
    const Fragment *fragment = batch->recording->records.items[i].fragment;
    for (int j = 0; j < fragment->checks.count; j++) {
      TRY(faults_remember(&fragment->checks.items[j]));
      if (!VECTOR_PUSH(&batch->words, fragment->checks.items[j].id)) return status_no_memory();
    }
  }
  return NULL;
}

Dims batch_input_shape(const Batch *batch, int input) {
  const ValueType *type = &batch->inputs.items[input]->type;
  if (!batch->bounds) return dims_from(type->sizes, type->rank);
  return bounds_padded_shape(batch->bounds, batch->survey.inputs.items[input], type->rank);
}

Dims batch_output_shape(const Batch *batch, int output) {
  const ValueType *type = &batch->recording->outputs.items[output]->type;
  if (!batch->bounds) return dims_from(type->sizes, type->rank);
  return bounds_padded_shape(batch->bounds, batch->survey.outputs.items[output], type->rank);
}
