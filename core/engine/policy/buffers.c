#include "engine/policy/buffers.h"

#include "base/optimizations.h"

/* For each output, one more than the number of the input that it is an update of, or zero. */
static void find_ancestors(const Batch *batch, int *ancestors) {
  const Recording *recording = batch->recording;
  for (Cursor at = {0}; at.record < batch->end.record; at = cursor_next(recording, at)) {
    const Fragment *fragment = cursor_fragment(recording, at);
    for (int i = 0; i < fragment->outputs.count; i++) {
      int replaces = fragment->outputs.items[i].replaces;
      if (replaces < 0) continue;
      const Cell *old = recording->inputs.items[at.input + replaces];
      ancestors[at.output + i] = old->recording ? ancestors[old->position] : old->number + 1;
    }
  }
}

/* A buffer's shape and then its dtype. */
static Dims input_type(const Batch *batch, int input) {
  return dims_append(batch_input_shape(batch, input), batch->inputs.items[input]->type.dtype);
}

static Dims output_type(const Batch *batch, int output) {
  return dims_append(batch_output_shape(batch, output), batch_output(batch, output)->type.dtype);
}

/* How many outputs of the type still have no donor. NULL if memory is short. */
static int *wanted_count(Map *wanted, Dims type) {
  void **place = map_insert(wanted, type.at, (size_t)type.count * sizeof *type.at);
  if (place && !*place) *place = memory_zeroed(sizeof(int));
  return place ? *place : NULL;
}

TtStatus donations_decide(const Batch *batch, const bool *liveness, const bool *is_used,
                          int *out_donations) {
  for (int i = 0; i < batch->inputs.count; i++) out_donations[i] = NOT_DONATED;
  if (!is_enabled(TT_OPTIMIZE_DONATION)) return NULL;
  const bool *dies = liveness + batch->end.output;
  int *ancestors = memory_zeroed(((size_t)batch->end.output + 1) * sizeof *ancestors);
  if (!ancestors) return status_no_memory();
  find_ancestors(batch, ancestors);
  Map wanted = {0};
  for (int i = 0, output = 0; i < batch->end.output; output += liveness[i++]) {
    int input = ancestors[i] - 1;
    if (!liveness[i]) continue;
    if (input >= 0 && dies[input] && is_used[input] && out_donations[input] == NOT_DONATED &&
        dims_equal(output_type(batch, i), input_type(batch, input))) {
      out_donations[input] = output;
    } else if (batch->bounds || batch_output(batch, i)->bytes >= MIN_RECYCLED_BYTES) {
      int *count = wanted_count(&wanted, output_type(batch, i));
      if (count) ++*count;
    }
  }
  for (int i = 0; i < batch->inputs.count; i++) {
    if (!dies[i] || !is_used[i] || out_donations[i] != NOT_DONATED) continue;
    int *count = wanted_count(&wanted, input_type(batch, i));
    if (count && (*count)-- > 0) out_donations[i] = DONATED_TO_ANY;
  }
  map_clear(&wanted, memory_free);
  memory_free(ancestors);
  return NULL;
}

static int64_t waste_of(const Cell *cell) {
  return cell->bytes > MIN_WASTE_PER_BUFFER ? cell->bytes : MIN_WASTE_PER_BUFFER;
}

const char *reuse_objection(const Batch *batch, KnownProgram program) {
  int outputs = batch->end.output;
  const bool *dies = batch->liveness.items + outputs;
  int64_t waste = 0;
  for (int i = 0; i < outputs; i++) {
    if (program.liveness[i] == batch->liveness.items[i]) continue;
    if (!program.liveness[i]) return "it does not return a tensor that is alive";
    waste += waste_of(batch_output(batch, i));
  }
  for (int i = 0; i < program.parameter_count; i++) {
    int input = program.parameters[i];
    if (input < 0) continue;
    if (program.donations[i] != NOT_DONATED && !dies[input])
      return "it overwrites a tensor that is alive";
    if (dies[input] && !program.liveness[outputs + input])
      waste += waste_of(batch->inputs.items[input]);
  }
  return waste > MAX_WASTED_BYTES ? "it would waste too much memory" : NULL;
}

const char *queueing_objection(const Batch *batch, QueueState queue) {
  if (!is_enabled(TT_OPTIMIZE_PARALLEL_COMPILES)) return "parallel compiles are switched off";
  if (queue.launch_count >= MAX_QUEUED_LAUNCHES) return "the queue is full";
  int64_t bytes = queue.promised_bytes;
  for (int i = 0; i < batch->end.output; i++) bytes += batch_output(batch, i)->bytes;
  if (bytes >
      (queue.memory_bytes ? queue.memory_bytes : ASSUMED_MEMORY_BYTES) / QUEUE_MEMORY_DIVISOR)
    return "it might not fit, and should then fail at its call";
  for (int i = 0; i < batch->inputs.count; i++) {
    const Cell *cell = batch->inputs.items[i];
    if (cell->transfer) return "an input is still to come from another rank";
    if (batch_must_repad(batch, i) &&
        (!cell_is_computed(cell) || (!batch->bounds && cell->weak_references)))
      return "it must change the padding of a value that an earlier launch is yet to make or read";
  }
  return NULL;
}

const char *host_copy_objection(const History *history, const Cell *upload) {
  if (upload->heap->drops_data) return "the device keeps no data";
  if (!(history->repadded_ranks[upload->type.dtype] >> upload->type.rank & 1))
    return "no upload of its dtype and rank has needed padding";
  if (upload->bytes > MAX_HOST_COPY_BYTES - upload->heap->host_copy_bytes)
    return "the host holds too many copies";
  return NULL;
}

int64_t offload_allowance(const Heap *heap) {
  int64_t share =
      heap->device ? device_info(heap->device)->memory_bytes / OFFLOAD_MEMORY_DIVISOR : 0;
  return share && share < MAX_OFFLOAD_ALLOWANCE ? share : MAX_OFFLOAD_ALLOWANCE;
}

int64_t offload_charge(const Heap *heap, int64_t bytes) {
  int64_t least = offload_allowance(heap) / MAX_COPIES_PER_ALLOWANCE;
  return bytes > least ? bytes : least;
}

void history_note_repadding(History *history, const Batch *batch) {
  for (int i = 0; batch->bounds && i < batch->inputs.count; i++) {
    const Cell *cell = batch->inputs.items[i];
    if (cell->is_upload && !cell->host_copy && batch_must_repad(batch, i))
      history->repadded_ranks[cell->type.dtype] |= (uint64_t)1 << cell->type.rank;
  }
}
