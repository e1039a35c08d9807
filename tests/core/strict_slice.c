/* The links between posed devices. Each process writes its inputs to files for the processes that
 * it shares a collective with, runs all replicas on the CPU, and keeps the outputs of its own. The
 * replicas that it has no link with get its own inputs. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "strict_parts.h"

typedef struct Array {
  PJRT_Buffer_Type type;
  const int64_t *sizes;
  size_t rank, bytes;
} Array;

/* The launch's id, and then the bytes of each input. */
typedef struct Message {
  char *data;
  size_t size;
} Message;

static char *folder;
static int64_t patience_milliseconds;
static int launches_with[MAX_DEVICES]; /* by the other device's place */

void slice_read_settings(void) {
  const char *path = getenv("STRICT_PLUGIN_LINKS");
  if (path) folder = strdup(path);
  patience_milliseconds = number_setting("STRICT_PLUGIN_PEER_MILLISECONDS", 200000);
}

static void must(PJRT_Error *error) {
  if (error) abort();
}

static void await_and_destroy(PJRT_Event *event) {
  PJRT_ARGS(Event_Await, awaited, .event = event);
  PJRT_ARGS(Event_Destroy, destroyed, .event = event);
  must(INNER(Event_Await, &awaited));
  must(INNER(Event_Destroy, &destroyed));
}

static Array describe(PJRT_Buffer *buffer) {
  PJRT_ARGS(Buffer_ElementType, element, .buffer = buffer);
  PJRT_ARGS(Buffer_Dimensions, shape, .buffer = buffer);
  PJRT_ARGS(Buffer_OnDeviceSizeInBytes, size, .buffer = buffer);
  must(INNER(Buffer_ElementType, &element));
  must(INNER(Buffer_Dimensions, &shape));
  must(INNER(Buffer_OnDeviceSizeInBytes, &size));
  return (Array){element.type, shape.dims, shape.num_dims, size.on_device_size_in_bytes};
}

static size_t copy_out(PJRT_Buffer *buffer, void *out_data) {
  PJRT_ARGS(Buffer_ToHostBuffer, args, .src = buffer, .dst = out_data,
            .dst_size = describe(buffer).bytes);
  must(INNER(Buffer_ToHostBuffer, &args));
  await_and_destroy(args.event);
  return args.dst_size;
}

static PJRT_Buffer *copy_in(Array array, const void *data, int replica) {
  PJRT_ARGS(Client_BufferFromHostBuffer, args, .client = chip_inner_client(), .data = data,
            .type = array.type, .dims = array.sizes, .num_dims = array.rank,
            .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall,
            .device = chip_inner_device(replica));
  must(INNER(Client_BufferFromHostBuffer, &args));
  await_and_destroy(args.done_with_host_buffer);
  return args.buffer;
}

static void destroy_all(PJRT_Buffer **buffers, size_t count) {
  for (size_t i = 0; i < count; i++) {
    PJRT_ARGS(Buffer_Destroy, args, .buffer = buffers[i]);
    if (buffers[i]) must(INNER(Buffer_Destroy, &args));
  }
  free((void *)buffers);
}

/* ---- Messages ---- */

static Message pack(const PJRT_LoadedExecutable_Execute_Args *args) {
  PJRT_Buffer *const *inputs = args->argument_lists[0];
  Message message = {NULL, sizeof(int)};
  for (size_t i = 0; i < args->num_args; i++) message.size += describe(inputs[i]).bytes;
  message.data = memcpy(allocate(message.size), &args->options->launch_id, sizeof(int));
  char *next = message.data + sizeof(int);
  for (size_t i = 0; i < args->num_args; i++) next += copy_out(inputs[i], next);
  return message;
}

static void send_to(int peer, Message message) {
  char draft[PATH_MAX], path[PATH_MAX];
  (void)snprintf(draft, sizeof draft, "%s/draft-%d", folder, chip_own_id());
  (void)snprintf(path, sizeof path, "%s/%d-%d-%d", folder, chip_own_id(), peer,
                 launches_with[chip_place_of(peer)]);
  FILE *file = fopen(draft, "wb");
  if (!file || fwrite(message.data, 1, message.size, file) != message.size || fclose(file) ||
      rename(draft, path))
    abort();
}

/* Overwrites the message, unless none comes. */
static bool receive_from(int peer, Message message) {
  char path[PATH_MAX];
  (void)snprintf(path, sizeof path, "%s/%d-%d-%d", folder, peer, chip_own_id(),
                 launches_with[chip_place_of(peer)]++);
  FILE *file = NULL;
  for (int64_t waited = 0; !(file = fopen(path, "rb")); waited++, usleep(1000))
    if (waited >= patience_milliseconds) return false;
  if (fread(message.data, 1, message.size, file) != message.size || fclose(file) || unlink(path))
    abort();
  return true;
}

/* ---- Launching ---- */

static PJRT_Buffer **unpack(const PJRT_LoadedExecutable_Execute_Args *args, Message message,
                            int replica) {
  PJRT_Buffer **buffers = (PJRT_Buffer **)allocate(args->num_args * sizeof(void *));
  const char *next = message.data + sizeof(int);
  for (size_t i = 0; i < args->num_args; i++) {
    Array array = describe(args->argument_lists[0][i]);
    buffers[i] = copy_in(array, next, replica);
    next += array.bytes;
  }
  return buffers;
}

/* Gives false if a peer's launch has another id. */
static bool gather(const PJRT_LoadedExecutable_Execute_Args *args, const Assignment *assignment,
                   int own, PJRT_Buffer ***out_inputs, bool *out_is_stuck) {
  Message mine = pack(args), theirs = {allocate(mine.size), mine.size};
  const int *circles = assignment->circles;
  bool is_in_order = true;
  for (int i = 0; i < assignment->replica_count; i++)
    if (i != own && circles[i] == circles[own]) send_to(assignment->device_ids[i], mine);
  for (int i = 0; i < assignment->replica_count; i++) {
    memcpy(theirs.data, mine.data, mine.size);
    if (i != own && circles[i] == circles[own])
      *out_is_stuck |= !receive_from(assignment->device_ids[i], theirs);
    is_in_order &= !memcmp(theirs.data, mine.data, sizeof(int));
    out_inputs[i] = unpack(args, theirs, i);
  }
  free(mine.data);
  free(theirs.data);
  return is_in_order;
}

static PJRT_Buffer *bring_home(PJRT_Buffer *output) {
  Array array = describe(output);
  void *data = allocate(array.bytes);
  copy_out(output, data);
  PJRT_Buffer *buffer = copy_in(array, data, 0);
  free(data);
  return buffer;
}

PJRT_Error *slice_execute(PJRT_LoadedExecutable_Execute_Args *args, const Assignment *assignment,
                          size_t output_count, bool *out_is_stuck) {
  int count = assignment->replica_count, own = 0;
  while (own < count && assignment->device_ids[own] != chip_own_id()) own++;
  if (!folder || own == count || !args->options->launch_id)
    return refuse(PJRT_Error_Code_FAILED_PRECONDITION,
                  "strict plugin: a collective needs STRICT_PLUGIN_LINKS, this device and an id");
  PJRT_Buffer **inputs[MAX_DEVICES] = {0}, **outputs[MAX_DEVICES] = {0};
  PJRT_Event *events[MAX_DEVICES] = {0};
  bool is_in_order = gather(args, assignment, own, inputs, out_is_stuck);
  for (int i = 0; i < count; i++)
    outputs[i] = (PJRT_Buffer **)allocate(output_count * sizeof(void *));
  PJRT_ExecuteOptions options = {.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE};
  PJRT_ARGS(LoadedExecutable_Execute, all, .executable = args->executable, .options = &options,
            .argument_lists = (PJRT_Buffer *const *const *)inputs, .num_devices = (size_t)count,
            .num_args = args->num_args, .output_lists = outputs, .device_complete_events = events);
  PJRT_Error *error = is_in_order
                          ? INNER(LoadedExecutable_Execute, &all)
                          : refuse(PJRT_Error_Code_INTERNAL, "strict plugin: launch ids differ");
  for (size_t i = 0; i < output_count && !error; i++)
    args->output_lists[0][i] = bring_home(outputs[own][i]);
  if (!error) *args->device_complete_events = events[own];
  for (int i = 0; i < count; i++) {
    if (!error && i != own) await_and_destroy(events[i]);
    destroy_all(inputs[i], args->num_args);
    destroy_all(outputs[i], output_count);
  }
  return error;
}
