#include "engine/record/recording.h"

#include "base/map.h"

static const TtStorage *storage_of(const Operands *operands, const Source *source) {
  return operands->tensors.items[source->index].tensor->storage;
}

TtStatus stand_in_error(void) {
  return status_create(TT_RUNTIME_ERROR,
                       "this tensor only stood in for another while a function "
                       "was traced, and has no value");
}

static TtStatus check_inputs(const Recording *recording, const Fragment *fragment,
                             const Operands *operands) {
  for (int i = 0; i < fragment->sources.count; i++) {
    const Source *source = &fragment->sources.items[i];
    if (source->kind != SOURCE_STORAGE) continue;
    const Cell *cell = storage_of(operands, source)->cell;
    if (cell->loss) return cell_loss(cell);
    if (cell->recording && cell->recording != recording) return stand_in_error();
  }
  return NULL;
}

static bool add_outputs(Recording *recording, const Fragment *fragment) {
  int first = recording->outputs.count;
  for (int i = 0; i < fragment->outputs.count; i++) {
    Cell *cell = cell_create(recording->heap, fragment->outputs.items[i].type);
    if (!cell) {
      while (i--) cell_release(recording->outputs.items[first + i]);
      return false;
    }
    cell->recording = recording;
    cell->position = first + i;
    recording->outputs.items[first + i] = cell;
  }
  recording->outputs.count += fragment->outputs.count;
  return true;
}

TtStatus recording_append(Recording *recording, Fragment *fragment, const Operands *operands,
                          const TtRandom *random, uint64_t step) {
  TRY(check_inputs(recording, fragment, operands));
  if (!VECTOR_RESERVE(&recording->records, recording->records.count + 1) ||
      !VECTOR_RESERVE(&recording->inputs, recording->inputs.count + fragment->input_count) ||
      !VECTOR_RESERVE(&recording->scalars, recording->scalars.count + fragment->sources.count) ||
      !VECTOR_RESERVE(&recording->outputs, recording->outputs.count + fragment->outputs.count) ||
      !add_outputs(recording, fragment))
    return status_no_memory();
  uint64_t pattern = fragment->id;
  for (int i = 0; i < fragment->sources.count; i++) {
    const Source *source = &fragment->sources.items[i];
    if (source->kind == SOURCE_STORAGE) {
      const TtStorage *storage = storage_of(operands, source);
      recording->inputs.items[recording->inputs.count++] = cell_retain(storage->cell);
      if (storage->step < step) pattern = hash_combine(pattern, storage->address);
    } else {
      recording->scalars.items[recording->scalars.count++] =
          source_evaluate(source, operands, random);
    }
  }
  fragment->references++;
  VECTOR_PREFETCH_END(&recording->records);
  VECTOR_PREFETCH_END(&recording->inputs);
  VECTOR_PREFETCH_END(&recording->outputs);
  recording->records.items[recording->records.count++] = (Record){
      fragment, (uint32_t)pattern, operands->call->is_recomputing, operands->call->in_backward};
  recording->op_count += record_op_count(&recording->records.items[recording->records.count - 1]);
  return NULL;
}

int records_op_count(const Record *records, int count) {
  int total = 0;
  for (int i = 0; i < count; i++) total += record_op_count(&records[i]);
  return total;
}

static void release_record(Recording *recording, Cursor from, Cursor to) {
  for (int i = from.input; i < to.input; i++) cell_release(recording->inputs.items[i]);
  for (int i = from.output; i < to.output; i++) cell_release(recording->outputs.items[i]);
  recording->op_count -= record_op_count(&recording->records.items[from.record]);
  fragment_release(recording->records.items[from.record].fragment);
}

static void move_record(const Recording *source, Cursor from, Cursor to, Recording *target,
                        Cursor *end) {
  target->records.items[end->record++] = source->records.items[from.record];
  for (int i = from.input; i < to.input; i++)
    target->inputs.items[end->input++] = source->inputs.items[i];
  for (int i = from.scalar; i < to.scalar; i++)
    target->scalars.items[end->scalar++] = source->scalars.items[i];
  for (int i = from.output; i < to.output; i++) {
    source->outputs.items[i]->position = end->output;
    target->outputs.items[end->output++] = source->outputs.items[i];
  }
}

void recording_free_vectors(Recording *recording) {
  VECTOR_FREE(&recording->records);
  VECTOR_FREE(&recording->inputs);
  VECTOR_FREE(&recording->scalars);
  VECTOR_FREE(&recording->outputs);
}

static void set_end(Recording *recording, Cursor end) {
  recording->records.count = end.record;
  recording->inputs.count = end.input;
  recording->scalars.count = end.scalar;
  recording->outputs.count = end.output;
}

bool recording_bring_forward(Recording *recording, const bool *chosen) {
  Recording sorted = {recording->heap};
  if (!VECTOR_RESERVE(&sorted.records, recording->records.count) ||
      !VECTOR_RESERVE(&sorted.inputs, recording->inputs.count) ||
      !VECTOR_RESERVE(&sorted.scalars, recording->scalars.count) ||
      !VECTOR_RESERVE(&sorted.outputs, recording->outputs.count)) {
    recording_free_vectors(&sorted);
    return false;
  }
  Cursor end = {0};
  for (int wanted = 1; wanted >= 0; wanted--)
    for (Cursor from = {0}, to; from.record < recording->records.count; from = to) {
      to = cursor_next(recording, from);
      if (chosen[from.record] == wanted) move_record(recording, from, to, &sorted, &end);
    }
  set_end(&sorted, end);
  recording_replace(recording, &sorted);
  return true;
}

static void adopt_outputs(Recording *recording) {
  for (int i = 0; i < recording->outputs.count; i++) {
    recording->outputs.items[i]->recording = recording;
    recording->outputs.items[i]->position = i;
  }
}

Cursor recording_open_window(const Recording *recording, Cursor from, int count,
                             Recording *out_window) {
  Cursor to = from;
  while (to.record < from.record + count) to = cursor_next(recording, to);
  *out_window = (Recording){recording->heap,
                            {recording->records.items + from.record, count},
                            {recording->inputs.items + from.input, to.input - from.input},
                            {recording->scalars.items + from.scalar, to.scalar - from.scalar},
                            {recording->outputs.items + from.output, to.output - from.output},
                            records_op_count(recording->records.items + from.record, count)};
  adopt_outputs(out_window);
  return to;
}

void recording_close_window(Recording *recording, const Recording *window, Cursor rest) {
  Cursor end = {0};
  for (Cursor from = {0}, to; from.record < window->records.count; from = to) {
    to = cursor_next(window, from);
    move_record(window, from, to, recording, &end);
  }
  for (Cursor from = rest, to; from.record < recording->records.count; from = to) {
    to = cursor_next(recording, from);
    move_record(recording, from, to, recording, &end);
  }
  set_end(recording, end);
  recording->op_count = records_op_count(recording->records.items, end.record);
  adopt_outputs(recording);
}

/* Weak references do not count as holding a cell. */
static void add_weak_references(const Recording *recording, Cursor end, int change) {
  for (int i = 0; i < end.input; i++) recording->inputs.items[i]->weak_references += change;
  for (int i = 0; i < end.output; i++) recording->outputs.items[i]->weak_references += change;
}

void recording_pretend_launched(const Recording *window) {
  add_weak_references(window, (Cursor){0, window->inputs.count, 0, window->outputs.count}, 1);
  for (int i = 0; i < window->outputs.count; i++) window->outputs.items[i]->recording = NULL;
}

void recording_stop_pretending(Recording *recording, Cursor end) {
  add_weak_references(recording, end, -1);
  adopt_outputs(recording);
}

void recording_replace(Recording *recording, Recording *replacement) {
  recording_free_vectors(recording);
  *recording = *replacement;
  recording->op_count = records_op_count(recording->records.items, recording->records.count);
  adopt_outputs(recording);
}

void recording_retract(Recording *recording) {
  recording->records.items[recording->records.count - 1].is_finished = true;
  recording_compact(recording);
}

void recording_compact(Recording *recording) {
  Cursor end = {0};
  for (Cursor from = {0}, to; from.record < recording->records.count; from = to) {
    to = cursor_next(recording, from);
    if (recording->records.items[from.record].is_finished)
      release_record(recording, from, to);
    else
      move_record(recording, from, to, recording, &end);
  }
  set_end(recording, end);
  assert(recording->op_count >= end.record);
}

void recording_remove_first(Recording *recording, int count) {
  for (int i = 0; i < count; i++) recording->records.items[i].is_finished = true;
  recording_compact(recording);
}

void recording_lose(Recording *recording, Cursor cursor, TtStatus cause) {
  int end = cursor_next(recording, cursor).output;
  for (int i = cursor.output; i < end; i++) cell_lose(recording->outputs.items[i], cause);
  recording->records.items[cursor.record].is_finished = true;
}

void recording_deinitialize(Recording *recording, TtStatus cause) {
  for (Cursor at = {0}; at.record < recording->records.count; at = cursor_next(recording, at))
    recording_lose(recording, at, cause);
  recording_compact(recording);
  recording_free_vectors(recording);
}

const Value *recording_emit(const Recording *recording, Cursor cursor, Builder *b, Value *values,
                            Supply supply, Inline place, void *context) {
  const Fragment *fragment = cursor_fragment(recording, cursor);
  int count = fragment->sources.count + graph_output_count(fragment->graph);
  Value *arguments = builder_scratch(b, (size_t)count * sizeof *arguments);
  if (!arguments) return NULL;
  Value *results = arguments + fragment->sources.count;
  for (int i = 0; i < fragment->sources.count; i++) {
    const Source *source = &fragment->sources.items[i];
    const Cell *cell =
        source->kind == SOURCE_STORAGE ? recording->inputs.items[cursor.input++] : NULL;
    if (cell && cell->recording == recording && cell->position >= 0)
      arguments[i] = values[cell->position];
    else
      arguments[i] = supply(context, source, cell, cell ? -1 : cursor.scalar++);
  }
  if (place)
    place(context, cursor.record, arguments, results);
  else
    ir_inline(b, fragment->graph, arguments, results);
  for (int i = 0; i < fragment->outputs.count; i++) values[cursor.output + i] = results[i];
  return builder_failed(b) ? NULL : results + fragment->outputs.count;
}
