/* Joining other ranks, and recording collectives. */
#include <string.h>

#include "engine/api/calls.h"
#include "engine/api/cutting.h"
#include "ops/geometry.h"

/* `stage` has the first three. */
static const TtParameter parameters[] = {{"input"},     {"shape"},      {"dtype"}, {"kind"},
                                         {"reduction"}, {"ranks"},      {"root"},  {"is_root"},
                                         {"call"},      {"is_promised"}};

static TtStatus join(Engine *engine, const TtWorld *wanted) {
  if (!engine->stage_op)
    TRY(tt_op_create(&(TtSchema){"torchtpu::stage", "", parameters, 3, 1}, &engine->stage_op));
  if (!engine->collective_op)
    TRY(tt_op_create(&(TtSchema){"torchtpu::collective", "", parameters, COUNT_OF(parameters), 1},
                     &engine->collective_op));
  return world_join(&engine->world, engine->heap.device, wanted);
}

TtStatus tt_world_join(const TtWorld *wanted) {
  Engine *engine;
  TRY(engine_enter(&engine));
  return engine_leave(engine, join(engine, wanted));
}

TtStatus tt_device_place(TtPlace *out_place) {
  Engine *engine;
  TRY(engine_enter(&engine));
  return engine_leave(engine, device_place(engine->heap.device, out_place));
}

TtStatus tt_world_add_groups(const int64_t *ranks, int group_size) {
  Engine *engine;
  TRY(engine_enter(&engine));
  return engine_leave(engine, world_add_groups(&engine->world, ranks, group_size));
}

static TtStatus flush(Engine *engine) {
  return make_cut(engine, (Cut){"another rank may be waiting for it", TT_CUT_COLLECTIVE,
                                collectives_end(&engine->agreement)});
}

TtStatus tt_world_leave(void) {
  Engine *engine;
  TRY(engine_enter(&engine));
  TtStatus status = NULL;
  while (collectives_end(&engine->agreement)) status = status_first(status, flush(engine));
  world_leave(&engine->world);
  engine->agreement.isolated_count = 0;
  return engine_leave(engine, status);
}

TtStatus tt_collectives_flush(void) {
  Engine *engine;
  TRY(engine_enter(&engine));
  return engine_leave(engine, flush(engine));
}

int64_t tt_collectives_mark(void) {
  Engine *engine = engine_lock();
  int64_t mark = collectives_end(&engine->agreement) ? engine->stats.ops + 1 : 0;
  engine_unlock(engine);
  return mark;
}

/* Whether the input is a whole value that the collective can take as it is. */
static bool is_staged(const World *world, const TtCollective *collective) {
  const TtTensor *input = collective->input;
  bool is_on_host = world->carrier == TT_CARRIER_HOST;
  if (!input) return is_on_host;
  const Cell *cell = input->storage->cell;
  Geometry geometry = geometry_of(input);
  return cell && cell->type.dtype == input->dtype && !input->offset && !input->is_negative &&
         cell->bytes == dims_product(geometry.shape) * dtype_bytes(input->dtype) &&
         cell->bytes == input->storage->bytes && geometry_has_format(&geometry, TT_CONTIGUOUS) &&
         (is_on_host ||
          dims_equal(cell_shape(cell), dims_from(collective->sizes, collective->axis_count)));
}

static TtPrecision any_precision(void) { return TT_PRECISION_HIGHEST; }
static TtArg int_argument(int64_t number) { return (TtArg){TT_ARG_INT, .integer = number}; }

static TtStatus call_for_storage(Engine *engine, TtOp *op, const TtArg *args, bool in_backward,
                                 TtStorage **out_storage) {
  TtResults results;
  TRY(call_op(engine, &(TtCall){op, args, TT_F32, any_precision, .in_backward = in_backward},
              &results));
  *out_storage = results.items[0].tensor.storage;
  return NULL;
}

static TtStatus record(Engine *engine, const TtCollective *collective, TtStorage **out_storage) {
  World *world = &engine->world;
  const TtCallText *call = &collective->call;
  if (this_thread()->trace) return trace_refuse(this_thread()->trace, "it holds a collective");
  if (!world->size) return status_create(TT_RUNTIME_ERROR, "the process group has been destroyed");
  if (collective->axis_count >= TT_MAX_RANK - 1)
    return status_create(TT_RUNTIME_ERROR, "%s has too many dimensions", call->text);
  if (!collectives_end(&engine->agreement) ||
      collective->timeout_milliseconds > world->timeout_milliseconds)
    world->timeout_milliseconds = collective->timeout_milliseconds;
  bool is_root =
      collective->ranks[collective->root] == world->rank || world->carrier == TT_CARRIER_NONE;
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
      int_argument(engine->promises > 0)};
  TtStorage *staged = NULL;
  if (!is_staged(world, collective))
    TRY(call_for_storage(engine, engine->stage_op, args, collective->in_backward, &staged));

  Dims strides =
      strides_for_format(dims_from(collective->sizes, collective->axis_count), TT_CONTIGUOUS);
  if (staged || collective->input)
    args[0] = (TtArg){TT_ARG_TENSOR,
                      .tensor = {staged ? staged : collective->input->storage, collective->sizes,
                                 strides.at, 0, collective->axis_count, collective->dtype}};
  engine->agreement.transfer = collective->transfer;
  TtStatus status =
      call_for_storage(engine, engine->collective_op, args, collective->in_backward, out_storage);
  engine->agreement.transfer = NULL;
  storage_release(&engine->heap, staged);
  return status;
}

TtStatus tt_collective(const TtCollective *collective, TtStorage **out_storage) {
  Engine *engine;
  TRY(engine_enter(&engine));
  return engine_leave(engine, record(engine, collective, out_storage));
}
