#include "strict_plugin.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "strict_parts.h"

/* The handles that we give out. Clients are the inner plugin's own, and so are devices unless we
 * pose as a chip. */
struct PJRT_Error {
  PJRT_Error_Code code;
  char *message;
};

/* An upload that reads the host's memory as late as it may. */
typedef struct Transfer {
  atomic_int references, polls;
  atomic_bool has_landed;
  PJRT_Client_BufferFromHostBuffer_Args args;
  int64_t sizes[TT_MAX_RANK];
} Transfer;

struct PJRT_Buffer {
  PJRT_Buffer *inner; /* NULL if it has a transfer: see inner_of */
  int64_t bytes, turn;
  bool is_donated, is_failed;
  Transfer *transfer;
};

struct PJRT_Event {
  PJRT_Event *inner; /* NULL if it has a transfer */
  Transfer *transfer;
  int64_t turn; /* the place of its work in the device's queue */
  bool is_failed;
  atomic_bool was_polled;
  void *staged, *destination; /* of a read that has not landed */
  size_t size;
};

struct PJRT_LoadedExecutable {
  PJRT_LoadedExecutable *inner;
  size_t output_count;
  int64_t working_bytes;
  Assignment assignment; /* empty unless we pose */
};

struct PJRT_Executable {
  PJRT_Executable *inner;
  Assignment assignment;
};

typedef enum Kind {
  ANY,
  OPEN,
  COMPILE,
  UPLOAD,
  READ,
  EXECUTE,
  WAIT,
  COMPLETION,
  ARRIVAL,
  SAVE,
  LOAD,
  KIND_COUNT
} Kind;
static const char *const kind_names[KIND_COUNT] = {"any",     "open",    "compile", "upload",
                                                   "read",    "execute", "wait",    "completion",
                                                   "arrival", "save",    "load"};

const PJRT_Api *inner;
static _Atomic int64_t memory_limit = (int64_t)16 << 30, bytes_in_use, last_turn, finished_turn;
static atomic_int live_buffers, live_events, live_executables;
static atomic_int calls_to_failure, failing_kind, failure_fired;
static _Atomic int64_t extra_bytes, stuck_turn = INT64_MAX;
static _Atomic int64_t upload_count, blocking_upload_count, read_count, wait_count;
static bool loads_elsewhere, ignores_load_options;
static atomic_bool ignores_temporaries;

void *allocate(size_t bytes) {
  void *memory = calloc(1, bytes + 1);
  if (!memory) abort();
  return memory;
}

int64_t number_setting(const char *variable, int64_t otherwise) {
  const char *text = getenv(variable);
  return text && *text ? strtoll(text, NULL, 10) : otherwise;
}

/* ---- Errors ---- */

PJRT_Error *refuse(PJRT_Error_Code code, const char *format, ...) {
  enum { LONGEST_MESSAGE = 4096 };
  PJRT_Error *error = allocate(sizeof *error);
  *error = (PJRT_Error){code, allocate(LONGEST_MESSAGE)};
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(error->message, LONGEST_MESSAGE, format, arguments);
  va_end(arguments);
  return error;
}

PJRT_Error *adopt(PJRT_Error *theirs) {
  if (!theirs) return NULL;
  PJRT_ARGS(Error_GetCode, code, .error = theirs);
  PJRT_ARGS(Error_Message, text, .error = theirs);
  PJRT_ARGS(Error_Destroy, destroyed, .error = theirs);
  (void)inner->PJRT_Error_GetCode(&code);
  inner->PJRT_Error_Message(&text);
  PJRT_Error *ours = refuse(code.code, "%.*s", (int)text.message_size, text.message);
  inner->PJRT_Error_Destroy(&destroyed);
  return ours;
}

static void error_destroy(PJRT_Error_Destroy_Args *args) {
  if (args->error) free(args->error->message);
  free(args->error);
}

static void error_message(PJRT_Error_Message_Args *args) {
  args->message = args->error->message;
  args->message_size = strlen(args->message);
}

static PJRT_Error *error_code(PJRT_Error_GetCode_Args *args) {
  args->code = args->error->code;
  return NULL;
}

static PJRT_Error *no_raw_pointer(PJRT_Buffer_OpaqueDeviceMemoryDataPointer_Args *args) {
  (void)args;
  return refuse(PJRT_Error_Code_UNIMPLEMENTED, "strict plugin: device memory has no host address");
}

/* ---- Controls ---- */

int strict_plugin_fail_call(int n, const char *kind) {
  for (int i = 0; i < KIND_COUNT; i++) {
    if (strcmp(kind ? kind : kind_names[ANY], kind_names[i]) != 0) continue;
    failure_fired = false;
    failing_kind = i;
    calls_to_failure = n;
    return 1;
  }
  return 0;
}

int strict_plugin_failure_fired(void) { return failure_fired; }
void strict_plugin_set_memory_limit(int64_t bytes) { memory_limit = bytes; }
int64_t strict_plugin_bytes_in_use(void) { return bytes_in_use; }
void strict_plugin_set_extra_bytes(int64_t bytes) { extra_bytes = bytes; }
void strict_plugin_ignore_temporaries(void) { ignores_temporaries = true; }
int strict_plugin_uploads(void) { return (int)upload_count; }
int strict_plugin_blocking_uploads(void) { return (int)blocking_upload_count; }
int strict_plugin_reads(void) { return (int)read_count; }
int strict_plugin_waits(void) { return (int)wait_count; }
int strict_plugin_live_buffers(void) { return live_buffers; }
int strict_plugin_live_events(void) { return live_events; }
int strict_plugin_live_executables(void) { return live_executables; }

static bool must_fail(Kind kind) {
  bool counts =
      failing_kind == (int)kind || (failing_kind == ANY && kind != COMPLETION && kind != ARRIVAL);
  if (!counts || calls_to_failure <= 0 || --calls_to_failure != 0) return false;
  failure_fired = true;
  return true;
}

static PJRT_Error *injected(Kind kind) {
  return refuse(PJRT_Error_Code_INTERNAL, "strict plugin: injected failure of %s",
                kind_names[kind]);
}

static PJRT_Error *count_call(Kind kind) { return must_fail(kind) ? injected(kind) : NULL; }

static PJRT_Error *check_room(int64_t bytes) {
  if (bytes <= memory_limit - bytes_in_use) return NULL;
  return refuse(PJRT_Error_Code_RESOURCE_EXHAUSTED,
                "strict plugin: tried to allocate %lld bytes, with %lld of %lld in use",
                (long long)bytes, (long long)bytes_in_use, (long long)memory_limit);
}

/* ---- Transfers ---- */

static void land(Transfer *transfer) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  if (!transfer->has_landed) {
    if (INNER(Client_BufferFromHostBuffer, &transfer->args)) abort();
    PJRT_ARGS(Event_Destroy, done, .event = transfer->args.done_with_host_buffer);
    discard(INNER(Event_Destroy, &done));
  }
  transfer->has_landed = true;
  pthread_mutex_unlock(&lock);
}

static void release_transfer(Transfer *transfer) {
  if (transfer && --transfer->references == 0) free(transfer);
}

static PJRT_Buffer *inner_of(const PJRT_Buffer *buffer) {
  if (!buffer->transfer) return buffer->inner;
  land(buffer->transfer);
  return buffer->transfer->args.buffer;
}

/* ---- Events ---- */

static PJRT_Event *wrap_event(PJRT_Event *theirs, int64_t turn, bool is_failed) {
  PJRT_Event *event = allocate(sizeof *event);
  *event = (PJRT_Event){.inner = theirs, .turn = turn, .is_failed = is_failed};
  live_events++;
  return event;
}

static PJRT_Event *transfer_event(Transfer *transfer, bool is_failed) {
  PJRT_Event *event = wrap_event(NULL, 0, is_failed);
  event->transfer = transfer;
  transfer->references++;
  return event;
}

static bool has_finished(const PJRT_Event *event) {
  return event->transfer ? event->transfer->has_landed : event->turn <= finished_turn;
}

static PJRT_Error *await_inner(const PJRT_Event *event) {
  if (event->transfer) {
    land(event->transfer);
    return NULL;
  }
  PJRT_ARGS(Event_Await, args, .event = event->inner);
  return INNER(Event_Await, &args);
}

void discard(PJRT_Error *error) { error_destroy(&(PJRT_Error_Destroy_Args){.error = error}); }

static PJRT_Error *complete(PJRT_Event *event) {
  PJRT_Error *error = await_inner(event);
  int64_t finished = finished_turn;
  while (finished < event->turn)
    if (atomic_compare_exchange_weak(&finished_turn, &finished, event->turn)) break;
  if (!error && event->is_failed) error = injected(COMPLETION);
  if (!error && event->destination) {
    memcpy(event->destination, event->staged, event->size);
    event->destination = NULL;
  }
  return error;
}

static PJRT_Error *event_await(PJRT_Event_Await_Args *args) {
  RETURN_IF(count_call(WAIT));
  wait_count += !has_finished(args->event);
  while (args->event->turn >= stuck_turn) pause();
  return complete(args->event);
}

static PJRT_Error *event_error(PJRT_Event_Error_Args *args) {
  if (!has_finished(args->event)) abort(); /* as XLA does */
  return complete(args->event);
}

static PJRT_Error *event_is_ready(PJRT_Event_IsReady_Args *args) {
  PJRT_Event *event = args->event;
  enum { POLLS_PER_TRANSFER = 16 };
  args->is_ready = has_finished(event);
  if (event->transfer) {
    args->is_ready |= ++event->transfer->polls > POLLS_PER_TRANSFER;
  } else if (!args->is_ready && event->turn < stuck_turn &&
             atomic_exchange(&event->was_polled, true)) {
    PJRT_ARGS(Event_IsReady, theirs, .event = event->inner);
    RETURN_IF(INNER(Event_IsReady, &theirs));
    args->is_ready = theirs.is_ready;
  }
  if (args->is_ready) discard(complete(event));
  return NULL;
}

static PJRT_Error *event_destroy(PJRT_Event_Destroy_Args *args) {
  PJRT_Event *event = args->event;
  if (!event) return NULL;
  if (event->staged) discard(await_inner(event));
  PJRT_ARGS(Event_Destroy, theirs, .event = event->inner);
  release_transfer(event->transfer);
  free(event->staged);
  free(event);
  live_events--;
  return theirs.event ? INNER(Event_Destroy, &theirs) : NULL;
}

/* ---- Buffers ---- */

static PJRT_Buffer *wrap_buffer(PJRT_Buffer *theirs, int64_t turn, bool is_failed) {
  PJRT_ARGS(Buffer_OnDeviceSizeInBytes, size, .buffer = theirs);
  discard(INNER(Buffer_OnDeviceSizeInBytes, &size));
  PJRT_Buffer *buffer = allocate(sizeof *buffer);
  *buffer = (PJRT_Buffer){theirs, (int64_t)size.on_device_size_in_bytes, turn, false, is_failed};
  bytes_in_use += buffer->bytes;
  live_buffers++;
  return buffer;
}

static PJRT_Error *check_alive(const PJRT_Buffer *buffer) {
  if (!buffer->is_donated) return NULL;
  return refuse(PJRT_Error_Code_INVALID_ARGUMENT, "strict plugin: use of a donated buffer");
}

static PJRT_Error *buffer_destroy(PJRT_Buffer_Destroy_Args *args) {
  if (!args->buffer) return NULL;
  PJRT_ARGS(Buffer_Destroy, theirs, .buffer = inner_of(args->buffer));
  release_transfer(args->buffer->transfer);
  bytes_in_use -= args->buffer->bytes;
  live_buffers--;
  free(args->buffer);
  return INNER(Buffer_Destroy, &theirs);
}

static PJRT_Error *buffer_is_deleted(PJRT_Buffer_IsDeleted_Args *args) {
  args->is_deleted = args->buffer->is_donated;
  return NULL;
}

static PJRT_Error *buffer_dimensions(PJRT_Buffer_Dimensions_Args *args) {
  PJRT_ARGS(Buffer_Dimensions, theirs, .buffer = inner_of(args->buffer));
  RETURN_IF(INNER(Buffer_Dimensions, &theirs));
  args->dims = theirs.dims;
  args->num_dims = theirs.num_dims;
  return NULL;
}

static PJRT_Error *buffer_ready_event(PJRT_Buffer_ReadyEvent_Args *args) {
  RETURN_IF(check_alive(args->buffer));
  if (args->buffer->transfer) {
    args->event = transfer_event(args->buffer->transfer, args->buffer->is_failed);
    return NULL;
  }
  PJRT_ARGS(Buffer_ReadyEvent, theirs, .buffer = args->buffer->inner);
  RETURN_IF(INNER(Buffer_ReadyEvent, &theirs));
  args->event = wrap_event(theirs.event, args->buffer->turn, args->buffer->is_failed);
  return NULL;
}

static int64_t element_bytes(PJRT_Buffer_Type type) {
  switch (type) {
    case PJRT_Buffer_Type_S16:
    case PJRT_Buffer_Type_U16:
    case PJRT_Buffer_Type_F16:
    case PJRT_Buffer_Type_BF16: return 2;
    case PJRT_Buffer_Type_S32:
    case PJRT_Buffer_Type_U32:
    case PJRT_Buffer_Type_F32: return 4;
    case PJRT_Buffer_Type_S64:
    case PJRT_Buffer_Type_U64:
    case PJRT_Buffer_Type_F64:
    case PJRT_Buffer_Type_C64: return 8;
    case PJRT_Buffer_Type_C128: return 16;
    default: return 1;
  }
}

static void start_transfer(PJRT_Client_BufferFromHostBuffer_Args *args,
                           const PJRT_Client_BufferFromHostBuffer_Args *theirs, int64_t bytes) {
  Transfer *transfer = allocate(sizeof *transfer);
  *transfer = (Transfer){.references = 1, .args = *theirs};
  for (size_t axis = 0; axis < args->num_dims; axis++) transfer->sizes[axis] = args->dims[axis];
  transfer->args.dims = transfer->sizes;
  args->buffer = allocate(sizeof *args->buffer);
  *args->buffer =
      (PJRT_Buffer){.bytes = bytes, .is_failed = must_fail(ARRIVAL), .transfer = transfer};
  bytes_in_use += bytes;
  live_buffers++;
  args->done_with_host_buffer = transfer_event(transfer, false);
}

static PJRT_Error *upload(PJRT_Client_BufferFromHostBuffer_Args *args) {
  RETURN_IF(count_call(UPLOAD));
  uint64_t bytes = element_bytes(args->type);
  for (size_t axis = 0; axis < args->num_dims; axis++) bytes *= (uint64_t)args->dims[axis];
  RETURN_IF(check_room((int64_t)bytes));
  PJRT_Client_BufferFromHostBuffer_Args theirs = *args;
  theirs.host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall;
  if (chip_is_posing()) theirs.device = chip_inner_device(0);
  upload_count++;
  if (args->host_buffer_semantics != theirs.host_buffer_semantics) {
    start_transfer(args, &theirs, (int64_t)bytes);
    return NULL;
  }
  blocking_upload_count++;
  RETURN_IF(INNER(Client_BufferFromHostBuffer, &theirs));
  args->buffer = wrap_buffer(theirs.buffer, 0, must_fail(ARRIVAL));
  args->done_with_host_buffer = wrap_event(theirs.done_with_host_buffer, 0, false);
  return NULL;
}

static PJRT_Error *read_back(PJRT_Buffer_ToHostBuffer_Args *args) {
  RETURN_IF(count_call(READ));
  read_count++;
  RETURN_IF(check_alive(args->src));
  if (!args->dst || !args->host_layout)
    return refuse(PJRT_Error_Code_INVALID_ARGUMENT,
                  "strict plugin: a read needs a destination and a host layout");
  PJRT_ARGS(Buffer_ToHostBuffer, theirs, .src = inner_of(args->src),
            .host_layout = args->host_layout, .dst = allocate(args->dst_size),
            .dst_size = args->dst_size);
  PJRT_Error *error = INNER(Buffer_ToHostBuffer, &theirs);
  if (error) {
    free(theirs.dst);
    return error;
  }
  args->event = wrap_event(theirs.event, args->src->turn, args->src->is_failed);
  args->event->staged = theirs.dst;
  args->event->size = (size_t)args->src->bytes;
  args->event->destination = memset(args->dst, 0xa5, args->event->size);
  return NULL;
}

/* ---- Executables ---- */

static PJRT_Error *measure(PJRT_LoadedExecutable *executable) {
  PJRT_ARGS(LoadedExecutable_GetExecutable, unloaded, .loaded_executable = executable->inner);
  RETURN_IF(INNER(LoadedExecutable_GetExecutable, &unloaded));
  PJRT_ARGS(Executable_NumOutputs, outputs, .executable = unloaded.executable);
  PJRT_ARGS(Executable_GetCompiledMemoryStats, stats, .executable = unloaded.executable);
  PJRT_ARGS(Executable_Destroy, destroyed, .executable = unloaded.executable);
  PJRT_Error *error = INNER(Executable_NumOutputs, &outputs);
  if (!error) error = INNER(Executable_GetCompiledMemoryStats, &stats);
  discard(INNER(Executable_Destroy, &destroyed));
  executable->output_count = outputs.num_outputs;
  if (ignores_temporaries) stats.temp_size_in_bytes = 0;
  executable->working_bytes =
      stats.output_size_in_bytes - stats.alias_size_in_bytes + stats.temp_size_in_bytes;
  return error;
}

static PJRT_Error *executable_destroy(PJRT_LoadedExecutable_Destroy_Args *args) {
  if (!args->executable) return NULL;
  PJRT_ARGS(LoadedExecutable_Destroy, theirs, .executable = args->executable->inner);
  free(args->executable);
  live_executables--;
  return INNER(LoadedExecutable_Destroy, &theirs);
}

static PJRT_Error *wrap_executable(PJRT_LoadedExecutable **place, const Assignment *assignment) {
  PJRT_LoadedExecutable *executable = allocate(sizeof *executable);
  executable->inner = *place;
  executable->assignment = *assignment;
  *place = executable;
  live_executables++;
  PJRT_Error *error = measure(executable);
  if (error)
    discard(executable_destroy(&(PJRT_LoadedExecutable_Destroy_Args){.executable = executable}));
  return error;
}

static PJRT_Error *compile(PJRT_Client_Compile_Args *args) {
  RETURN_IF(count_call(COMPILE));
  Assignment assignment = {0};
  RETURN_IF(chip_is_posing() ? chip_compile(args, &assignment) : INNER(Client_Compile, args));
  return wrap_executable(&args->executable, &assignment);
}

static PJRT_Error *devices_of(PJRT_LoadedExecutable_AddressableDevices_Args *args) {
  static PJRT_Device *const another_device;
  PJRT_ARGS(LoadedExecutable_AddressableDevices, theirs, .executable = args->executable->inner);
  RETURN_IF(INNER(LoadedExecutable_AddressableDevices, &theirs));
  args->addressable_devices = loads_elsewhere    ? &another_device
                              : chip_is_posing() ? chip_device_of(&args->executable->assignment)
                                                 : theirs.addressable_devices;
  args->num_addressable_devices = args->addressable_devices != NULL;
  return NULL;
}

/* While we pose, the inner plugin's bytes are followed by the assignment. */
static size_t trailer_bytes(void) { return chip_is_posing() ? sizeof(Assignment) : 0; }

static PJRT_Error *deserialize(PJRT_Executable_DeserializeAndLoad_Args *args) {
  RETURN_IF(count_call(LOAD));
  if (args->serialized_executable_size < trailer_bytes())
    return refuse(PJRT_Error_Code_INVALID_ARGUMENT, "strict plugin: not an executable");
  PJRT_ARGS(Executable_DeserializeAndLoad, theirs, .client = args->client,
            .serialized_executable = args->serialized_executable,
            .serialized_executable_size = args->serialized_executable_size - trailer_bytes());
  Assignment assignment = {0};
  memcpy(&assignment, theirs.serialized_executable + theirs.serialized_executable_size,
         trailer_bytes());
  Bytes options = {args->overridden_serialized_compile_options,
                   args->overridden_serialized_compile_options_size};
  if (options.data && !ignores_load_options) chip_reassign(options, &assignment);
  RETURN_IF(INNER(Executable_DeserializeAndLoad, &theirs));
  args->loaded_executable = theirs.loaded_executable;
  return wrap_executable(&args->loaded_executable, &assignment);
}

static void free_serialized(PJRT_SerializedExecutable *bytes) { free(bytes); }

static PJRT_Error *serialize(PJRT_Executable_Serialize_Args *args) {
  RETURN_IF(count_call(SAVE));
  PJRT_ARGS(Executable_Serialize, theirs, .executable = args->executable->inner);
  RETURN_IF(INNER(Executable_Serialize, &theirs));
  size_t size = theirs.serialized_bytes_size;
  char *bytes = memcpy(allocate(size + trailer_bytes()), theirs.serialized_bytes, size);
  memcpy(bytes + size, &args->executable->assignment, trailer_bytes());
  theirs.serialized_executable_deleter(theirs.serialized_executable);
  args->serialized_bytes = bytes;
  args->serialized_bytes_size = size + trailer_bytes();
  args->serialized_executable = (PJRT_SerializedExecutable *)bytes;
  args->serialized_executable_deleter = free_serialized;
  return NULL;
}

static PJRT_Error *get_unloaded(PJRT_LoadedExecutable_GetExecutable_Args *args) {
  PJRT_ARGS(LoadedExecutable_GetExecutable, theirs,
            .loaded_executable = args->loaded_executable->inner);
  RETURN_IF(INNER(LoadedExecutable_GetExecutable, &theirs));
  args->executable = allocate(sizeof *args->executable);
  *args->executable = (PJRT_Executable){theirs.executable, args->loaded_executable->assignment};
  live_executables++;
  return NULL;
}

static PJRT_Error *unloaded_destroy(PJRT_Executable_Destroy_Args *args) {
  PJRT_ARGS(Executable_Destroy, theirs, .executable = args->executable->inner);
  free(args->executable);
  live_executables--;
  return INNER(Executable_Destroy, &theirs);
}

#define DEFINE_QUESTION(name, function)                   \
  static PJRT_Error *name(PJRT_##function##_Args *args) { \
    PJRT_Executable *ours = args->executable;             \
    args->executable = ours->inner;                       \
    PJRT_Error *error = INNER(function, args);            \
    args->executable = ours;                              \
    return error;                                         \
  }
DEFINE_QUESTION(count_outputs, Executable_NumOutputs)
DEFINE_QUESTION(inner_memory, Executable_GetCompiledMemoryStats)

static PJRT_Error *compiled_memory(PJRT_Executable_GetCompiledMemoryStats_Args *args) {
  PJRT_Error *error = inner_memory(args);
  if (ignores_temporaries) args->temp_size_in_bytes = 0;
  return error;
}

/* The inner plugin knows which inputs are donations: it deletes them, and refuses a clash. */
static void note_donation(PJRT_Buffer *buffer) {
  PJRT_ARGS(Buffer_IsDeleted, theirs, .buffer = inner_of(buffer));
  discard(INNER(Buffer_IsDeleted, &theirs));
  if (!theirs.is_deleted) return;
  buffer->is_donated = true;
  bytes_in_use -= buffer->bytes;
  buffer->bytes = 0;
}

static PJRT_Error *execute_inner(PJRT_LoadedExecutable_Execute_Args *args, bool *out_is_stuck) {
  PJRT_Buffer **inputs = (PJRT_Buffer **)allocate(args->num_args * sizeof(void *));
  for (size_t i = 0; i < args->num_args; i++) inputs[i] = inner_of(args->argument_lists[0][i]);
  PJRT_LoadedExecutable_Execute_Args theirs = *args;
  theirs.executable = args->executable->inner;
  theirs.argument_lists = (PJRT_Buffer *const *const *)&inputs;
  const PJRT_LoadedExecutable *ours = args->executable;
  PJRT_Error *error =
      ours->assignment.replica_count > 1
          ? slice_execute(&theirs, &ours->assignment, ours->output_count, out_is_stuck)
          : INNER(LoadedExecutable_Execute, &theirs);
  free((void *)inputs);
  for (size_t i = 0; i < args->num_args; i++) note_donation(args->argument_lists[0][i]);
  return error;
}

static PJRT_Error *execute(PJRT_LoadedExecutable_Execute_Args *args) {
  RETURN_IF(count_call(EXECUTE));
  if (args->num_devices != 1)
    return refuse(PJRT_Error_Code_UNIMPLEMENTED, "strict plugin: a launch is for one device");
  bool is_failed = false;
  for (size_t i = 0; i < args->num_args; i++) {
    RETURN_IF(check_alive(args->argument_lists[0][i]));
    is_failed |= args->argument_lists[0][i]->is_failed;
  }
  RETURN_IF(check_room(args->executable->working_bytes));
  bool is_stuck = false;
  RETURN_IF(execute_inner(args, &is_stuck));
  is_failed |= must_fail(COMPLETION);
  int64_t turn = ++last_turn;
  if (is_stuck && turn < stuck_turn) stuck_turn = turn;
  for (size_t i = 0; i < args->executable->output_count; i++)
    args->output_lists[0][i] = wrap_buffer(args->output_lists[0][i], turn, is_failed);
  if (args->device_complete_events)
    *args->device_complete_events = wrap_event(*args->device_complete_events, turn, is_failed);
  return NULL;
}

/* ---- The client ---- */

#define OPENING_CALLS(X)       \
  X(Client_Create)             \
  X(Client_PlatformName)       \
  X(Client_PlatformVersion)    \
  X(Client_Devices)            \
  X(Client_AddressableDevices) \
  X(Device_GetDescription)     \
  X(DeviceDescription_Id)      \
  X(DeviceDescription_Kind)    \
  X(DeviceDescription_Attributes)

#define DEFINE_FORWARDER(function)                                           \
  static PJRT_Error *forward_##function(PJRT_##function##_Args *args) {      \
    RETURN_IF(count_call(OPEN));                                             \
    return chip_is_posing() ? chip_##function(args) : INNER(function, args); \
  }
OPENING_CALLS(DEFINE_FORWARDER)

static PJRT_Error *client_destroy(PJRT_Client_Destroy_Args *args) {
  return INNER(Client_Destroy, args);
}

static PJRT_Error *memory_stats(PJRT_Device_MemoryStats_Args *args) {
  args->bytes_in_use = bytes_in_use + extra_bytes;
  args->bytes_limit = memory_limit;
  args->bytes_limit_is_set = true;
  return NULL;
}

static PJRT_Error *read_settings(void) {
  int64_t usual_limit = memory_limit;
  RETURN_IF(chip_choose(&usual_limit));
  memory_limit = number_setting("STRICT_PLUGIN_MEMORY_BYTES", usual_limit);
  loads_elsewhere = number_setting("STRICT_PLUGIN_LOADS_ELSEWHERE", 0);
  ignores_load_options = number_setting("STRICT_PLUGIN_IGNORES_LOAD_OPTIONS", 0);
  const char *request = getenv("STRICT_PLUGIN_FAIL");
  if (!request) return NULL;
  const char *colon = strchr(request, ':');
  char *kind = colon ? strndup(request, (size_t)(colon - request)) : NULL;
  int is_known = strict_plugin_fail_call((int)strtol(colon ? colon + 1 : request, NULL, 10), kind);
  free(kind);
  if (is_known) return NULL;
  return refuse(PJRT_Error_Code_INVALID_ARGUMENT, "STRICT_PLUGIN_FAIL names an unknown kind");
}

static PJRT_Error *initialize(PJRT_Plugin_Initialize_Args *args) {
  const char *path = getenv("STRICT_PLUGIN_INNER");
  void *library = path ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
  void *get_api = library ? dlsym(library, "GetPjrtApi") : NULL;
  if (!get_api)
    return refuse(PJRT_Error_Code_INVALID_ARGUMENT, "STRICT_PLUGIN_INNER must name the CPU plugin");
  inner = ((const PJRT_Api *(*)(void))get_api)();
  RETURN_IF(read_settings());
  return INNER(Plugin_Initialize, args);
}

/* What the runtime does not call is left NULL: a new call must first be given strict behaviour. */
#define LIST_FORWARDER(function) .PJRT_##function = forward_##function,
static PJRT_Api api = {.struct_size = PJRT_Api_STRUCT_SIZE,
                       .PJRT_Error_Destroy = error_destroy,
                       .PJRT_Error_Message = error_message,
                       .PJRT_Error_GetCode = error_code,
                       .PJRT_Plugin_Initialize = initialize,
                       .PJRT_Event_Destroy = event_destroy,
                       .PJRT_Event_IsReady = event_is_ready,
                       .PJRT_Event_Error = event_error,
                       .PJRT_Event_Await = event_await,
                       .PJRT_Client_Destroy = client_destroy,
                       .PJRT_Client_Compile = compile,
                       .PJRT_Client_BufferFromHostBuffer = upload,
                       .PJRT_Device_MemoryStats = memory_stats,
                       .PJRT_LoadedExecutable_Destroy = executable_destroy,
                       .PJRT_LoadedExecutable_GetExecutable = get_unloaded,
                       .PJRT_Executable_Destroy = unloaded_destroy,
                       .PJRT_Executable_NumOutputs = count_outputs,
                       .PJRT_Executable_GetCompiledMemoryStats = compiled_memory,
                       .PJRT_LoadedExecutable_AddressableDevices = devices_of,
                       .PJRT_Executable_Serialize = serialize,
                       .PJRT_Executable_DeserializeAndLoad = deserialize,
                       .PJRT_LoadedExecutable_Execute = execute,
                       .PJRT_Buffer_Destroy = buffer_destroy,
                       .PJRT_Buffer_Dimensions = buffer_dimensions,
                       .PJRT_Buffer_IsDeleted = buffer_is_deleted,
                       .PJRT_Buffer_ToHostBuffer = read_back,
                       .PJRT_Buffer_ReadyEvent = buffer_ready_event,
                       .PJRT_Buffer_OpaqueDeviceMemoryDataPointer = no_raw_pointer,
                       OPENING_CALLS(LIST_FORWARDER)};

STRICT_API const PJRT_Api *GetPjrtApi(void) {
  PJRT_Api_Version *version = &api.pjrt_api_version;
  *version = (PJRT_Api_Version){PJRT_Api_Version_STRUCT_SIZE, NULL, PJRT_API_MAJOR, PJRT_API_MINOR};
  char *pretended = getenv("STRICT_PLUGIN_API_VERSION");
  if (pretended) {
    version->major_version = (int)strtol(pretended, &pretended, 10);
    version->minor_version = *pretended ? (int)strtol(pretended + 1, NULL, 10) : 0;
  }
  return &api;
}
