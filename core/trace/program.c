#include "trace/program.h"

#include <string.h>

#include "base/map.h"
#include "base/optimizations.h"
#include "base/text.h"
#include "base/timeline.h"
#include "ir/collectives.h"
#include "ir/padding/padding.h"
#include "ir/rewrite/variants.h"
#include "runtime/compile/options.h"
#include "runtime/pjrt/tracer.h"
#include "torchtpu_check.h"
#include "trace/engine.h"
#include "trace/faults.h"
#include "trace/profile.h"
#include "trace/team.h"

/* Reusing a smaller buffer for an unrelated output saves nothing that matters. */
enum { FEWEST_BYTES_TO_RECYCLE = 1 << 16 };

/* The parameters are the batch's inputs and then these, in the order of program.h. */
enum { EXTRA_PARAMETERS = 3 };

typedef struct Assembly {
  Builder *b;
  const Batch *batch;
  Value *inputs, *values;
  Value words, doubles, fault;
  int words_used, doubles_used;
  Padding padding;
  int next_check_word, collective_count;
} Assembly;

static Value supply(void *context, const Source *source, const Cell *cell, int scalar) {
  Assembly *assembly = context;
  Builder *b = assembly->b;
  (void)scalar;
  if (cell) return assembly->inputs[cell->number];
  if (source->dtype == TT_F64) return ir_element(b, assembly->doubles, assembly->doubles_used++);
  Value word = ir_element(b, assembly->words, assembly->words_used++);
  return source->dtype == TT_U32 ? word : ir_bitcast(b, word, source->dtype);
}

static void declare_parameters(Assembly *assembly) {
  Builder *b = assembly->b;
  const Batch *batch = assembly->batch;
  for (int i = 0; i < batch->inputs.count; i++)
    assembly->inputs[i] =
        ir_parameter(b, batch->inputs.items[i]->type.dtype, batch_input_shape(batch, i));
  assembly->words = ir_parameter(b, TT_U32, DIMS(batch->words.count));
  assembly->doubles = ir_parameter(b, TT_F64, DIMS(batch->doubles.count));
  assembly->fault = ir_parameter(b, TT_U32, NO_DIMS);
  if (!batch->bounds) return;
  assembly->padding = (Padding){
      b, batch->bounds, assembly->words, assembly->doubles, batch->own_words, batch->own_doubles};
  assembly->next_check_word =
      batch->own_words + 2 * batch->bounds->variables.count + batch->bounds->table_words;
  for (int i = 0; i < batch->inputs.count; i++)
    assembly->inputs[i] =
        padding_enter(&assembly->padding, assembly->inputs[i], batch->survey.inputs.items[i]);
}

static void inline_padded(void *context, int record, const Value *arguments, Value *out_outputs) {
  const Assembly *assembly = context;
  const Batch *batch = assembly->batch;
  const Fragment *fragment = batch->recording->records.items[record].fragment;
  padding_inline(&assembly->padding, fragment->graph, batch->survey.records.items[record],
                 arguments, out_outputs);
}

static void emit_check(Assembly *assembly, const Check *check, Value passed) {
  Builder *b = assembly->b;
  builder_fail_with(b, faults_remember(check));
  Value stands = ir_or(b, passed, ir_ne(b, assembly->fault, ir_int(b, TT_U32, 0)));
  /* Messages hold sizes, so a bounded program is told their ids. */
  Value id = assembly->batch->bounds ? ir_element(b, assembly->words, assembly->next_check_word++)
                                     : ir_int(b, TT_U32, check->id);
  assembly->fault = ir_select(b, stands, assembly->fault, id);
}

static Value *place_of(const Assembly *assembly, const Cell *cell) {
  return cell->recording ? &assembly->values[cell->position] : &assembly->inputs[cell->number];
}

/* Checkpointing saves memory only if the ops from `first` on are neither merged with their first
 * run nor moved up to it. So what they read passes a barrier, together with the latest gradient. */
static void protect_recomputation(Assembly *assembly, Cursor first) {
  Builder *b = assembly->b;
  const Recording *recording = assembly->batch->recording;
  Cursor end = first;
  while (end.record < assembly->batch->end.record &&
         recording->records.items[end.record].is_recomputed)
    end = cursor_next(recording, end);
  size_t most = (size_t)(end.input - first.input) + 1;
  Value **places = (Value **)builder_scratch(b, most * sizeof *places);
  Value *values = builder_scratch(b, 2 * most * sizeof *values);
  if (!places || !values) return;
  int count = 0;
  if (first.output) places[count++] = &assembly->values[first.output - 1];
  engine.stamp++;
  for (int i = first.input; i < end.input; i++) {
    Cell *cell = recording->inputs.items[i];
    if (cell->stamp == engine.stamp || (cell->recording && cell->position >= first.output - 1))
      continue;
    cell->stamp = engine.stamp;
    places[count++] = place_of(assembly, cell);
  }
  for (int i = 0; i < count; i++) values[i] = *places[i];
  if (count) ir_barrier(b, values, count, values + count);
  for (int i = 0; i < count; i++) *places[i] = values[count + i];
}

/* FSDP gathers its weights again for backward. XLA would merge the two, and so hold every layer's
 * whole weights at once. So a second gather passes a barrier, with the newest value still in use.
 */
static void protect_second_gather(Assembly *assembly, Cursor gather) {
  const Recording *recording = assembly->batch->recording;
  Value *shard = place_of(assembly, recording->inputs.items[gather.input]);
  bool is_second = false;
  for (Cursor at = {0}; at.record < gather.record; at = cursor_next(recording, at)) {
    const Collective *earlier = cursor_fragment(recording, at)->collective;
    is_second |= earlier && earlier->kind == TT_ALL_GATHER &&
                 *place_of(assembly, recording->inputs.items[at.input]) == *shard;
  }
  int newest = -1;
  for (int i = gather.input + 1; is_second && i < assembly->batch->end.input; i++) {
    const Cell *cell = recording->inputs.items[i];
    if (cell->recording && cell->position < gather.output && cell->position > newest &&
        place_of(assembly, cell) != shard)
      newest = cell->position;
  }
  if (newest < 0) return;
  Value pair[] = {*shard, assembly->values[newest]}, passed[2];
  ir_barrier(assembly->b, pair, 2, passed);
  *shard = passed[0];
  assembly->values[newest] = passed[1];
}

static void emit_records(Assembly *assembly) {
  const Recording *recording = assembly->batch->recording;
  for (Cursor at = {0}; at.record < assembly->batch->end.record; at = cursor_next(recording, at)) {
    const Fragment *fragment = cursor_fragment(recording, at);
    const Record *record = &recording->records.items[at.record];
    builder_set_origin(assembly->b, (uint32_t)at.record + 1);
    if (record->is_recomputed && at.record && !record[-1].is_recomputed)
      protect_recomputation(assembly, at);
    if (fragment->collective && fragment->collective->kind == TT_ALL_GATHER)
      protect_second_gather(assembly, at);
    const Value *passed = recording_emit(recording, at, assembly->b, assembly->values, supply,
                                         assembly->batch->bounds ? inline_padded : NULL, assembly);
    if (!passed) return;
    if (fragment->collective)
      team_place_collective(assembly->batch->team, fragment->collective,
                            assembly->collective_count++, assembly->b);
    for (int i = 0; i < fragment->checks.count; i++)
      emit_check(assembly, &fragment->checks.items[i], passed[i]);
  }
}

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
  return dims_append(batch_output_shape(batch, output),
                     batch->recording->outputs.items[output]->type.dtype);
}

/* How many outputs of the type still have no donor. */
static int *wanted_count(Builder *b, Map *wanted, Dims type) {
  void **place = map_insert(wanted, type.at, (size_t)type.count * sizeof *type.at);
  if (place && !*place) *place = builder_scratch(b, sizeof(int));
  return place ? *place : NULL;
}

/* An input that dies goes to the output that updates it, and otherwise to any of its type. */
static void choose_donations(Builder *b, const Batch *batch, const bool *wishes, const bool *kept,
                             int *donations) {
  const bool *dies = wishes + batch->end.output;
  int *ancestors = builder_scratch(b, (size_t)batch->end.output * sizeof *ancestors);
  if (!ancestors) return;
  find_ancestors(batch, ancestors);
  Map wanted = {0};
  for (int i = 0, output = 0; i < batch->end.output; output += wishes[i++]) {
    const Cell *cell = batch->recording->outputs.items[i];
    int input = ancestors[i] - 1;
    if (!wishes[i]) continue;
    if (input >= 0 && dies[input] && kept[input] && donations[input] == NOT_DONATED &&
        dims_equal(output_type(batch, i), input_type(batch, input))) {
      donations[input] = output;
    } else if (batch->bounds || cell->bytes >= FEWEST_BYTES_TO_RECYCLE) {
      int *count = wanted_count(b, &wanted, output_type(batch, i));
      if (count) ++*count;
    }
  }
  for (int i = 0; i < batch->inputs.count; i++) {
    if (!dies[i] || !kept[i] || donations[i] != NOT_DONATED) continue;
    int *count = wanted_count(b, &wanted, input_type(batch, i));
    if (count && (*count)-- > 0) donations[i] = DONATED_TO_ANY;
  }
  map_clear(&wanted, NULL);
}

static TtStatus assemble(Builder *b, const Batch *batch, const bool *wishes, TtProgram *program) {
  int inputs = batch->inputs.count, outputs = batch->end.output;
  Assembly assembly = {b, batch, builder_scratch(b, (size_t)inputs * sizeof(Value)),
                       builder_scratch(b, ((size_t)outputs + 1) * sizeof(Value))};
  bool *kept = builder_scratch(b, (size_t)inputs + EXTRA_PARAMETERS);
  if (!assembly.inputs || !assembly.values || !kept) return status_no_memory();
  declare_parameters(&assembly);
  emit_records(&assembly);
  for (int i = 0; i < outputs; i++)
    if (wishes[i])
      assembly.values[program->output_count++] =
          batch->bounds
              ? padding_leave(&assembly.padding, assembly.values[i], batch->survey.outputs.items[i])
              : assembly.values[i];
  if (batch->has_checks) assembly.values[program->output_count++] = assembly.fault;
  TRY(builder_finish(b, assembly.values, program->output_count, kept, &program->graph));

  for (int i = 0; i < inputs + EXTRA_PARAMETERS; i++) program->donations[i] = NOT_DONATED;
  if (is_enabled(TT_OPTIMIZE_DONATION))
    choose_donations(b, batch, wishes, kept, program->donations);
  for (int i = 0; i < inputs + EXTRA_PARAMETERS; i++) {
    if (!kept[i]) continue;
    program->donations[program->parameter_count] = program->donations[i];
    program->parameters[program->parameter_count++] =
        i < inputs ? i : PARAMETER_WORDS - (i - inputs);
  }
  return graph_verify(program->graph);
}

TtStatus program_create(const Batch *batch, const bool *wishes, TtProgram **out_program) {
  int64_t start = span_begin();
  size_t most = (size_t)batch->inputs.count + EXTRA_PARAMETERS;
  TtProgram *program = memory_zeroed(sizeof *program + 2 * most * sizeof(int));
  if (!program) return status_no_memory();
  program->references = 1;
  program->runs_once = batch->is_one_off;
  program->parameters = (int *)(program + 1);
  program->donations = program->parameters + most;
  /* Each fragment's dots carry the precision that they were recorded with. */
  Builder *b = builder_create(TT_PRECISION_HIGHEST);
  TtStatus status = b ? assemble(b, batch, wishes, program) : status_no_memory();
  builder_release(b);
  if (!status) status = profile_name_program(program, batch);
  span_end(TT_SPAN_BUILD, start, status ? 0 : graph_node_count(program->graph));
  if (status)
    tt_program_release(program);
  else
    *out_program = program;
  return status;
}

void tt_program_release(TtProgram *program) {
  if (!program || --program->references) return;
  graph_release(program->graph);
  arena_deinitialize(&program->arena);
  memory_free(program);
}

static Backend device_backend(void) {
  if (engine_is_on_cpu()) return BACKEND_CPU;
  return strcmp(device_info(engine.device)->platform, "tpu") == 0 ? BACKEND_TPU : BACKEND_OTHER;
}

static TtStatus print_for(Backend backend, const TtProgram *program, const char *const *names,
                          char **out_text) {
  TRY(graph_print_named(program->graph, backend, program->donations, names, out_text));
  if (backend != BACKEND_TPU || !program->runs_once) return NULL;
  Text text = {0};
  text_format(&text, "%s%s", *out_text, LIGHT_COMMENT);
  memory_free(*out_text);
  return text_finish(&text, out_text);
}

TtStatus program_print(const TtProgram *program, char **out_text) {
  int64_t start = span_begin();
  TRY(print_for(device_backend(), program, device_has_tracer(engine.device) ? program->names : NULL,
                out_text));
  span_end(TT_SPAN_PRINT, start, start ? (int64_t)strlen(*out_text) : 0);
  return NULL;
}

TtStatus tt_program_text(const TtProgram *program, const char *target, char **out_text) {
  if (target) TRY(tt_check_target(target));
  return print_for(target ? BACKEND_TPU : device_backend(), program, program->names, out_text);
}

TtStatus tt_program_text_at(const TtProgram *program, TtPrecision precision, char **out_text) {
  Graph *graph = NULL;
  TRY(graph_at_precision(program->graph, precision, &graph));
  TtStatus status =
      graph_print_named(graph, BACKEND_TPU, program->donations, program->names, out_text);
  graph_release(graph);
  return status;
}
