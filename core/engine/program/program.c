#include "engine/program/program.h"

#include <string.h>

#include "base/optimizations.h"
#include "base/timeline.h"
#include "cost/estimate.h"
#include "engine/policy/buffers.h"
#include "engine/program/kernels.h"
#include "engine/ranks/peers.h"
#include "ir/memory/loss_chunks.h"
#include "ir/memory/unpacking.h"
#include "ir/padding/padding.h"
#include "ir/rewrite/variants.h"
#include "runtime/pjrt/tracer.h"
#include "torchtpu_check.h"

/* The parameters are the batch's inputs and then these, in the order of program.h. */
enum { EXTRA_PARAMETERS = 3 };

typedef struct Assembly {
  Builder *b;
  const Batch *batch;
  Value *inputs, *values;
  Value words, doubles, failed_check;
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
  assembly->failed_check = ir_parameter(b, TT_U32, NO_DIMS);
  if (!batch->bounds) return;
  assembly->padding = (Padding){
      b, batch->bounds, assembly->words, assembly->doubles, batch->own_words, batch->own_doubles};
  assembly->next_check_word =
      batch->own_words + 2 * batch->bounds->variables.count + batch->bounds->table_words;
  for (int i = 0; i < batch->inputs.count; i++)
    assembly->inputs[i] =
        padding_enter(&assembly->padding, assembly->inputs[i], batch->outline.inputs.items[i]);
}

static void inline_padded(void *context, int record, const Value *arguments, Value *out_outputs) {
  const Assembly *assembly = context;
  const Batch *batch = assembly->batch;
  const Fragment *fragment = batch_fragment(batch, record);
  padding_inline(&assembly->padding, fragment->graph, batch->outline.records.items[record],
                 arguments, out_outputs);
}

static void emit_check(Assembly *assembly, const Check *check, Value passed) {
  Builder *b = assembly->b;
  Value stands = ir_or(b, passed, ir_ne(b, assembly->failed_check, ir_int(b, TT_U32, 0)));
  /* Messages hold sizes, so a bounded program is told their ids. */
  Value id = assembly->batch->bounds ? ir_element(b, assembly->words, assembly->next_check_word++)
                                     : ir_int(b, TT_U32, check->id);
  assembly->failed_check = ir_select(b, stands, assembly->failed_check, id);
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
  uint64_t stamp = ++recording->heap->stamp;
  for (int i = first.input; i < end.input; i++) {
    Cell *cell = recording->inputs.items[i];
    if (cell->stamp == stamp || (cell->recording && cell->position >= first.output - 1)) continue;
    cell->stamp = stamp;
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
      peers_place_collective(assembly->batch->peers, fragment->collective,
                             assembly->collective_count++, assembly->b);
    for (int i = 0; i < fragment->checks.count; i++)
      emit_check(assembly, &fragment->checks.items[i], passed[i]);
  }
}

static TtStatus unpack_again_in_backward(TtProgram *program) {
  Graph *changed = NULL;
  if (program->backward_origin && is_enabled(TT_OPTIMIZE_RECOMPUTE))
    TRY(graph_unpack_late(program->graph, program->backward_origin, &changed));
  if (!changed) return NULL;
  graph_release(program->graph);
  program->graph = changed;
  return NULL;
}

static TtStatus assemble(Builder *b, const Batch *batch, const bool *liveness, TtProgram *program) {
  int inputs = batch->inputs.count, outputs = batch->end.output;
  Assembly assembly = {b, batch, builder_scratch(b, (size_t)inputs * sizeof(Value)),
                       builder_scratch(b, ((size_t)outputs + 1) * sizeof(Value))};
  bool *kept = builder_scratch(b, (size_t)inputs + EXTRA_PARAMETERS);
  if (!assembly.inputs || !assembly.values || !kept) return status_no_memory();
  declare_parameters(&assembly);
  emit_records(&assembly);
  for (int i = 0; i < outputs; i++)
    if (liveness[i])
      assembly.values[program->output_count++] =
          batch->bounds ? padding_leave(&assembly.padding, assembly.values[i],
                                        batch->outline.outputs.items[i])
                        : assembly.values[i];
  if (batch->has_checks) assembly.values[program->output_count++] = assembly.failed_check;
  TRY(builder_finish(b, assembly.values, program->output_count, kept, &program->graph));
  if (is_enabled(TT_OPTIMIZE_CHUNKED_LOSSES)) TRY(graph_chunk_losses(&program->graph));
  TRY(unpack_again_in_backward(program));

  for (int i = 0; i < EXTRA_PARAMETERS; i++) program->donations[inputs + i] = NOT_DONATED;
  TRY(donations_decide(batch, liveness, kept, program->donations));
  for (int i = 0; i < inputs + EXTRA_PARAMETERS; i++) {
    if (!kept[i]) continue;
    program->donations[program->parameter_count] = program->donations[i];
    program->parameters[program->parameter_count++] =
        i < inputs ? i : PARAMETER_WORDS - (i - inputs);
  }
  return graph_verify(program->graph);
}

static Backend backend_of(const Device *device) {
  const char *platform = device_info(device)->platform;
  if (!strcmp(platform, "cpu")) return BACKEND_CPU;
  return strcmp(platform, "tpu") ? BACKEND_OTHER : BACKEND_TPU;
}

static uint32_t backward_origin_of(const Batch *batch) {
  for (int i = 0; i < batch->end.record; i++)
    if (batch->recording->records.items[i].is_backward) return i ? (uint32_t)i + 1 : 0;
  return 0;
}

TtStatus program_create(const Batch *batch, const bool *liveness, TtProgram **out_program) {
  int64_t start = span_begin();
  size_t most = (size_t)batch->inputs.count + EXTRA_PARAMETERS;
  TtProgram *program = memory_zeroed(sizeof *program + 2 * most * sizeof(int));
  if (!program) return status_no_memory();
  program->references = 1;
  program->device = batch->recording->heap->device;
  program->kernels = batch->recording->heap->kernels;
  program->backend = backend_of(program->device);
  program->backward_origin = backward_origin_of(batch);
  program->parameters = (int *)(program + 1);
  program->donations = program->parameters + most;
  /* Each fragment's dots carry the precision that they were recorded with. */
  Builder *b = builder_create(TT_PRECISION_HIGHEST);
  TtStatus status = b ? assemble(b, batch, liveness, program) : status_no_memory();
  builder_release(b);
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
  tt_program_release(program->plain);
  arena_deinitialize(&program->arena);
  memory_free(program);
}

static TtStatus list_devices(const Peers *peers, int count, Module *module) {
  module->devices = memory_allocate((size_t)count * sizeof *module->devices);
  if (!module->devices) return status_no_memory();
  module->device_count = count;
  for (int i = 0; i < count; i++)
    module->devices[i] =
        peers->world->device_ids.items[peers->spans_world ? i : peers->ranks.items[i]];
  return NULL;
}

/* The graph is the program's or a variant of it. A NULL target is the open device. */
static TtStatus print_for(const TtProgram *program, const Graph *graph, const char *target,
                          const char *const *names, char **out_text, bool *out_is_small) {
  TtTarget described = {0};
  if (target) TRY(tt_describe_target(target, &described));
  Backend backend = target ? BACKEND_TPU : program->backend;
  Graph *tuned = NULL;
  TRY(kernels_choose(program->kernels, graph,
                     (KernelTarget){backend, target ? NULL : program->device, described.chip},
                     &tuned));
  TtStatus status = graph_print_named(tuned ? tuned : graph, backend, program->donations, names,
                                      out_text, out_is_small);
  graph_release(tuned);
  return status;
}

TtStatus program_print(const TtProgram *program, Device *device, const Peers *peers,
                       Module *out_module) {
  int64_t start = span_begin();
  *out_module = (Module){0};
  int replicas = peers ? graph_replica_count(program->graph) : 1;
  Graph *alone = NULL;
  if (peers && (peers->world->carrier == TT_CARRIER_NONE || replicas == 1))
    TRY(graph_without_peers(program->graph, &alone));
  else if (peers)
    TRY(list_devices(peers, replicas, out_module));
  bool is_small = false;
  TtStatus status = print_for(program, alone ? alone : program->graph, NULL,
                              device_has_tracer(device) && !alone ? program->names : NULL,
                              &out_module->text, &is_small);
  graph_release(alone);
  out_module->is_small = program->backend == BACKEND_CPU && is_small;
  out_module->is_quick = program->is_quick;
  if (status) memory_free(out_module->devices);
  span_end(TT_SPAN_PRINT, start, start && !status ? (int64_t)strlen(out_module->text) : 0);
  return status;
}

bool tt_program_is_quick(const TtProgram *program) { return program->is_quick; }

TtStatus tt_program_text(const TtProgram *program, const char *target, char **out_text) {
  return print_for(program, program->graph, target, program->names, out_text, NULL);
}

TtStatus tt_program_costs(const TtProgram *program, const char *target, bool is_in_bfloat16,
                          TtCosts *out_costs) {
  Target parsed;
  TRY(target_parse(target, &parsed));
  Graph *lower = NULL;
  if (is_in_bfloat16) TRY(graph_at_precision(program->graph, TT_PRECISION_MEDIUM, &lower));
  TtStatus status = graph_estimate(lower ? lower : program->graph, &parsed, program->donations,
                                   program->names, out_costs);
  graph_release(lower);
  return status;
}
