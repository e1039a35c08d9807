#include "trace/world.h"

#include <stdatomic.h>
#include <string.h>

#include "base/map.h"
#include "base/text.h"
#include "ir/collectives.h"
#include "ops/geometry.h"
#include "runtime/compile/options.h"
#include "runtime/pjrt/replicas.h"
#include "trace/collectives.h"
#include "trace/cut.h"
#include "trace/engine.h"
#include "trace/groups.h"
#include "trace/plans.h"
#include "trace/storage.h"
#include "trace/tracing.h"

TtWorld world;

static VECTOR(int64_t) device_ids;
static Device *replicas; /* kept for good, since executables outlive a world */
static int replica_count;
static atomic_int promises;
static int64_t timeout_milliseconds;
static _Thread_local TtTransfer *current_transfer;

/* ---- Joining ---- */

static TtOp *stage_op, *collective_op;

/* `stage` has the first three. */
static const TtParameter parameters[] = {{"input"},     {"shape"},      {"dtype"}, {"kind"},
                                         {"reduction"}, {"ranks"},      {"root"},  {"is_root"},
                                         {"call"},      {"is_promised"}};

static TtStatus create_ops(void) {
  if (!stage_op) TRY(tt_op_create(&(TtSchema){"torchtpu::stage", "", parameters, 3, 1}, &stage_op));
  if (collective_op) return NULL;
  return tt_op_create(&(TtSchema){"torchtpu::collective", "", parameters, COUNT_OF(parameters), 1},
                      &collective_op);
}

TtStatus tt_device_place(TtPlace *out_place) {
  TRY(engine_enter());
  TtStatus status = device_place(engine.device, out_place);
  engine_unlock();
  return status;
}

static TtStatus join(const TtWorld *wanted) {
  if (world.size) return status_create(TT_RUNTIME_ERROR, "this process has already joined a world");
  if (wanted->rank < 0 || wanted->rank >= wanted->size)
    return status_create(TT_VALUE_ERROR, "a world of %d has no rank %d", wanted->size,
                         wanted->rank);
  TRY(create_ops());
  if (!VECTOR_RESERVE(&device_ids, wanted->size)) return status_no_memory();
  for (int i = 0; i < wanted->size; i++)
    device_ids.items[i] = wanted->carrier == TT_CARRIER_DEVICE ? wanted->device_ids[i] : i;
  if (wanted->carrier == TT_CARRIER_REPLICAS && replica_count < wanted->size) {
    TRY(device_create_replicas(engine.device, wanted->size, &replicas));
    replica_count = wanted->size;
  }
  world = *wanted;
  world.device_ids = device_ids.items;
  return NULL;
}

TtStatus tt_world_join(const TtWorld *wanted) {
  TRY(engine_enter());
  TtStatus status = join(wanted);
  engine_unlock();
  return status;
}

TtStatus tt_world_add_groups(const int64_t *ranks, int group_size) {
  TRY(engine_enter());
  TtStatus status = groups_add(ranks, group_size);
  engine_unlock();
  return status;
}

static TtStatus flush(void) { return cut_first(collectives_end(), TT_CUT_COLLECTIVE); }

TtStatus tt_world_leave(void) {
  TRY(engine_enter());
  TtStatus status = NULL;
  while (collectives_end()) status = status_first(status, flush());
  world = (TtWorld){0};
  collectives_forget();
  groups_forget();
  plans_forget_teams();
  engine_unlock();
  return status;
}

TtStatus tt_collectives_flush(void) {
  TRY(engine_enter());
  TtStatus status = flush();
  engine_unlock();
  return status;
}

int64_t tt_collectives_mark(void) {
  engine_lock();
  int64_t mark = collectives_end() ? engine.stats.ops + 1 : 0;
  engine_unlock();
  return mark;
}

void tt_promise_agreement(int change) { promises += change; }

/* ---- Recording ---- */

TtTransfer *world_transfer(void) { return current_transfer; }

static TtArg int_argument(int64_t number) { return (TtArg){TT_ARG_INT, .integer = number}; }

/* Whether the input is a whole value that the collective can take as it is. */
static bool is_staged(const TtCollective *collective) {
  const TtTensor *input = collective->input;
  bool is_on_host = world.carrier == TT_CARRIER_HOST;
  if (!input) return is_on_host;
  const Cell *cell = input->storage->cell;
  Geometry geometry = geometry_of(input);
  return cell && cell->type.dtype == input->dtype && !input->offset && !input->is_negative &&
         cell->bytes == dims_product(geometry.shape) * dtype_bytes(input->dtype) &&
         cell->bytes == input->storage->bytes && geometry_has_format(&geometry, TT_CONTIGUOUS) &&
         (is_on_host || dims_equal(dims_from(cell->sizes, cell->type.rank),
                                   dims_from(collective->sizes, collective->axis_count)));
}

static TtPrecision any_precision(void) { return TT_PRECISION_HIGHEST; }

static TtStatus call_op(TtOp *op, const TtArg *args, bool in_backward, TtStorage **out_storage) {
  TtResults results;
  TRY(tt_call(&(TtCall){op, args, TT_F32, any_precision, .in_backward = in_backward}, &results));
  *out_storage = results.items[0].tensor.storage;
  return NULL;
}

static TtStatus check_collective(const TtCollective *collective) {
  if (trace_current()) return trace_refuse(trace_current(), "it holds a collective");
  if (!world.size) return status_create(TT_RUNTIME_ERROR, "the process group has been destroyed");
  if (collective->axis_count < TT_MAX_RANK - 1) return NULL;
  return status_create(TT_RUNTIME_ERROR, "%s has too many dimensions", collective->call.text);
}

TtStatus tt_collective(const TtCollective *collective, TtStorage **out_storage) {
  TRY(engine_enter());
  TtStatus status = check_collective(collective);
  bool must_stage = !status && !is_staged(collective);
  if (!collectives_end() || collective->timeout_milliseconds > timeout_milliseconds)
    timeout_milliseconds = collective->timeout_milliseconds;
  bool is_root =
      collective->ranks[collective->root] == world.rank || world.carrier == TT_CARRIER_NONE;
  engine_unlock();
  TRY(status);

  const TtCallText *call = &collective->call;
  TtArg args[COUNT_OF(parameters)] = {
      collective->input ? (TtArg){TT_ARG_TENSOR, .tensor = *collective->input} : (TtArg){0},
      {TT_ARG_INTS, collective->axis_count, .ints = collective->sizes},
      int_argument(collective->dtype),
      int_argument(collective->kind),
      int_argument(collective->reduction),
      {TT_ARG_INTS, collective->rank_count, .ints = collective->ranks},
      int_argument(collective->root),
      {TT_ARG_SCALAR, .scalar = {TT_BOOL, true, is_root}},
      {TT_ARG_STRING, (int)strnlen(call->text, sizeof call->text - 1), .string = call->text},
      int_argument(promises > 0)};
  TtStorage *staged = NULL;
  if (must_stage) TRY(call_op(stage_op, args, collective->in_backward, &staged));

  Dims strides =
      strides_for_format(dims_from(collective->sizes, collective->axis_count), TT_CONTIGUOUS);
  if (staged || collective->input)
    args[0] = (TtArg){TT_ARG_TENSOR,
                      .tensor = {staged ? staged : collective->input->storage, collective->sizes,
                                 strides.at, 0, collective->axis_count, collective->dtype}};
  current_transfer = collective->transfer;
  status = call_op(collective_op, args, collective->in_backward, out_storage);
  current_transfer = NULL;
  tt_storage_release(staged);
  return status;
}

/* ---- Running ---- */

TtStatus world_exchange(const Team *team, const void *mine, size_t bytes, void *out_all,
                        const char *purpose) {
  if (world.carrier == TT_CARRIER_NONE) {
    for (int i = 0; i < team->ranks.count; i++) memcpy((char *)out_all + i * bytes, mine, bytes);
    return NULL;
  }
  const char *failure = world.exchange(world.context, team->ranks.items, team->ranks.count, mine,
                                       bytes, out_all, purpose);
  return failure ? status_create(TT_RUNTIME_ERROR, "%s", failure) : NULL;
}

static TtStatus print_alone(const TtProgram *program, char **out_text) {
  TtProgram alone = {.donations = program->donations};
  TRY(graph_without_peers(program->graph, &alone.graph));
  TtStatus status = program_print(&alone, out_text);
  graph_release(alone.graph);
  return status;
}

TtStatus world_fingerprint(const TtProgram *program, uint64_t *out_fingerprint) {
  char *module = NULL;
  TRY(program_print(program, &module));
  *out_fingerprint = hash_bytes(module, strlen(module)) | 2;
  memory_free(module);
  return NULL;
}

TtStatus world_print(const TtProgram *program, const Team *team, char **out_text) {
  bool is_alone = world.carrier == TT_CARRIER_NONE || graph_replica_count(program->graph) == 1;
  char *module = NULL;
  TRY(is_alone ? print_alone(program, &module) : program_print(program, &module));
  Text text = {0};
  for (int i = 0; !is_alone && i < graph_replica_count(program->graph); i++) {
    text_append(&text, i ? " " : DEVICES_COMMENT);
    text_append_int(&text, world.device_ids[team->spans_world ? i : team->ranks.items[i]]);
  }
  if (!is_alone) text_append(&text, "\n");
  text_append(&text, module);
  memory_free(module);
  return text_finish(&text, out_text);
}

static bool runs_on_replicas(const TtProgram *program) {
  return world.carrier == TT_CARRIER_REPLICAS && graph_replica_count(program->graph) > 1;
}

Device *world_device(const TtProgram *program) {
  return runs_on_replicas(program) ? replicas : engine.device;
}

static TtStatus gather_inputs(const void *team, const void *mine, size_t bytes, void *out_all) {
  return world_exchange(team, mine, bytes, out_all, "the inputs of a program");
}

int64_t world_timeout_milliseconds(void) {
  return world.carrier == TT_CARRIER_DEVICE ? timeout_milliseconds : 0;
}

/* From the calls alone, which the ranks have compared. A count of launches would differ between the
 * groups that share a program. */
static int launch_id(const Batch *batch) {
  uint64_t hash = 0;
  for (int i = 0; i < batch->end.record; i++) {
    const Collective *collective = batch->recording->records.items[i].fragment->collective;
    if (collective)
      hash = hash_combine(hash, hash_bytes(&collective->call, sizeof collective->call));
  }
  return (int)(hash % INT32_MAX) + 1;
}

TtStatus world_launch(const TtProgram *program, const Batch *batch, Executable *executable,
                      Buffer *const *inputs, Buffer **out_outputs, Fence **out_done) {
  const Team *team = batch->team;
  if (!runs_on_replicas(program))
    return executable_launch_with_peers(executable, launch_id(batch), inputs,
                                        program->parameter_count, out_outputs, out_done);
  Replicated launch = {.home = engine.device,
                       .replicas = replicas,
                       .executable = executable,
                       .count = team->ranks.count,
                       .own = team_place(team, world.rank),
                       .input_count = program->parameter_count,
                       .output_count = program->output_count,
                       .gather = gather_inputs,
                       .context = team};
  *out_done = NULL;
  return replicas_run(&launch, inputs, out_outputs);
}
