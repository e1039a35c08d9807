#include "runtime/pjrt/replicas.h"

#include "runtime/pjrt/device.h"

typedef struct Layout {
  PJRT_Buffer_Type type;
  const int64_t *sizes; /* the buffer's own */
  size_t rank, bytes;
} Layout;

typedef struct Run {
  const Replicated *launch;
  Arena arena;
  Buffer **buffers; /* for each replica, its inputs and then its outputs */
  Buffer ***inputs, ***outputs;
  Fence **fences;
} Run;

static TtStatus layout_of(const PJRT_Api *api, Buffer *buffer, Layout *out_layout) {
  PJRT_ARGS(Buffer_ElementType, element, .buffer = buffer);
  PJRT_ARGS(Buffer_Dimensions, shape, .buffer = buffer);
  PJRT_ARGS(Buffer_OnDeviceSizeInBytes, size, .buffer = buffer);
  TRY(PJRT_CALL(api, Buffer_ElementType, &element));
  TRY(PJRT_CALL(api, Buffer_Dimensions, &shape));
  TRY(PJRT_CALL(api, Buffer_OnDeviceSizeInBytes, &size));
  *out_layout = (Layout){element.type, shape.dims, shape.num_dims, size.on_device_size_in_bytes};
  return NULL;
}

static TtStatus upload(Device *device, PJRT_Device *handle, Layout layout, const void *data,
                       Buffer **out_buffer) {
  PJRT_ARGS(Client_BufferFromHostBuffer, args, .client = device->client, .data = data,
            .type = layout.type, .dims = layout.sizes, .num_dims = layout.rank,
            .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall,
            .device = handle);
  TRY(PJRT_CALL(device->api, Client_BufferFromHostBuffer, &args));
  fence_release(device, args.done_with_host_buffer);
  *out_buffer = args.buffer;
  return NULL;
}

static TtStatus spread_inputs(Run *run, Buffer *const *inputs) {
  const Replicated *launch = run->launch;
  const PJRT_Api *api = launch->home->api;
  Layout *layouts = arena_allocate(&run->arena, (size_t)launch->input_count * sizeof *layouts);
  if (!layouts) return status_no_memory();
  size_t bytes = 0;
  for (int i = 0; i < launch->input_count; bytes += layouts[i++].bytes)
    TRY(layout_of(api, inputs[i], &layouts[i]));
  char *mine = arena_allocate(&run->arena, bytes * (size_t)(1 + launch->count)), *next = mine;
  if (!mine) return status_no_memory();
  for (int i = 0; i < launch->input_count; next += layouts[i++].bytes)
    TRY(buffer_read(launch->home, inputs[i], next, layouts[i].bytes));
  if (bytes) TRY(launch->gather(launch->context, mine, bytes, next));

  PJRT_ARGS(LoadedExecutable_AddressableDevices, devices,
            .executable = executable_loaded(launch->executable));
  TRY(PJRT_CALL(api, LoadedExecutable_AddressableDevices, &devices));
  if (devices.num_addressable_devices != (size_t)launch->count)
    return status_create(TT_INTERNAL, "a program for %d ranks has %zu devices", launch->count,
                         devices.num_addressable_devices);
  for (int replica = 0; replica < launch->count; replica++)
    for (int i = 0; i < launch->input_count; next += layouts[i++].bytes)
      TRY(upload(launch->replicas, devices.addressable_devices[replica], layouts[i], next,
                 &run->inputs[replica][i]));
  return NULL;
}

static TtStatus execute(const Run *run) {
  const Replicated *launch = run->launch;
  PJRT_ExecuteOptions options = {.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE};
  PJRT_ARGS(LoadedExecutable_Execute, args, .executable = executable_loaded(launch->executable),
            .options = &options, .argument_lists = (Buffer *const *const *)run->inputs,
            .num_devices = (size_t)launch->count, .num_args = (size_t)launch->input_count,
            .output_lists = run->outputs, .device_complete_events = run->fences);
  TRY(PJRT_CALL(launch->replicas->api, LoadedExecutable_Execute, &args));
  TtStatus status = NULL;
  for (int i = 0; i < launch->count; i++) {
    status = status_first(status, fence_wait(launch->replicas, run->fences[i]));
    fence_release(launch->replicas, run->fences[i]);
  }
  return status;
}

static TtStatus bring_home(Run *run, Buffer *output, Buffer **out_buffer) {
  Device *home = run->launch->home;
  Layout layout;
  TRY(layout_of(home->api, output, &layout));
  void *data = arena_allocate(&run->arena, layout.bytes);
  if (!data) return status_no_memory();
  TRY(buffer_read(run->launch->replicas, output, data, layout.bytes));
  return upload(home, home->handle, layout, data, out_buffer);
}

static TtStatus run_all(Run *run, Buffer *const *inputs, Buffer **out_outputs) {
  const Replicated *launch = run->launch;
  TRY(spread_inputs(run, inputs));
  TRY(execute(run));
  for (int i = 0; i < launch->output_count; i++) {
    TtStatus status = bring_home(run, run->outputs[launch->own][i], &out_outputs[i]);
    while (status && i--) buffer_release(launch->home, out_outputs[i]);
    TRY(status);
  }
  return NULL;
}

TtStatus replicas_run(const Replicated *launch, Buffer *const *inputs, Buffer **out_outputs) {
  size_t count = (size_t)launch->count;
  size_t each = (size_t)launch->input_count + (size_t)launch->output_count;
  Run run = {launch};
  run.buffers = (Buffer **)arena_allocate(&run.arena, count * each * sizeof *run.buffers);
  run.inputs = (Buffer ***)arena_allocate(&run.arena, count * sizeof *run.inputs);
  run.outputs = (Buffer ***)arena_allocate(&run.arena, count * sizeof *run.outputs);
  run.fences = (Fence **)arena_allocate(&run.arena, count * sizeof *run.fences);
  TtStatus status =
      run.buffers && run.inputs && run.outputs && run.fences ? NULL : status_no_memory();
  if (!status) {
    for (size_t i = 0; i < count; i++) {
      run.inputs[i] = run.buffers + i * each;
      run.outputs[i] = run.inputs[i] + launch->input_count;
    }
    status = run_all(&run, inputs, out_outputs);
    for (size_t i = 0; i < count * each; i++) buffer_release(launch->replicas, run.buffers[i]);
  }
  arena_deinitialize(&run.arena);
  return status;
}
