#include "strict_plugin.h"

#include <dlfcn.h>
#include <pjrt_c_api.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/plugin.h"

/* The handles that we give out. Clients and devices are the inner plugin's own. */
struct PJRT_Error {
  PJRT_Error_Code code;
  char *message;
};

struct PJRT_Buffer {
  PJRT_Buffer *inner;
  int64_t bytes, turn;
  bool is_donated, is_failed;
};

struct PJRT_Event {
  PJRT_Event *inner;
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
  SAVE,
  LOAD,
  KIND_COUNT
} Kind;
static const char *const kind_names[KIND_COUNT] = {
    "any", "open", "compile", "upload", "read", "execute", "wait", "completion", "save", "load"};

static const PJRT_Api *inner;
static _Atomic int64_t memory_limit = (int64_t)16 << 30, bytes_in_use, last_turn, finished_turn;
static atomic_int live_buffers, live_events, live_executables;
static atomic_int calls_to_failure, failing_kind, failure_fired;

static void *allocate(size_t bytes) {
  void *memory = calloc(1, bytes + 1);
  if (!memory) abort();
  return memory;
}

/* ---- Errors ---- */

#define RETURN_IF(expression)           \
  do {                                  \
    PJRT_Error *failure = (expression); \
    if (failure) return failure;        \
  } while (0)

PRINTF_LIKE(2, 3) static PJRT_Error *refuse(PJRT_Error_Code code, const char *format, ...) {
  enum { LONGEST_MESSAGE = 4096 };
  PJRT_Error *error = allocate(sizeof *error);
  *error = (PJRT_Error){code, allocate(LONGEST_MESSAGE)};
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(error->message, LONGEST_MESSAGE, format, arguments);
  va_end(arguments);
  return error;
}

static PJRT_Error *adopt(PJRT_Error *theirs) {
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

#define INNER(function, args) adopt(inner->PJRT_##function(args))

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
int strict_plugin_live_buffers(void) { return live_buffers; }
int strict_plugin_live_events(void) { return live_events; }
int strict_plugin_live_executables(void) { return live_executables; }

static bool must_fail(Kind kind) {
  bool counts = failing_kind == (int)kind || (failing_kind == ANY && kind != COMPLETION);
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

/* ---- Events ---- */

static PJRT_Event *wrap_event(PJRT_Event *theirs, int64_t turn, bool is_failed) {
  PJRT_Event *event = allocate(sizeof *event);
  *event = (PJRT_Event){.inner = theirs, .turn = turn, .is_failed = is_failed};
  live_events++;
  return event;
}

static PJRT_Error *await_inner(const PJRT_Event *event) {
  PJRT_ARGS(Event_Await, args, .event = event->inner);
  return INNER(Event_Await, &args);
}

static void discard(PJRT_Error *error) {
  error_destroy(&(PJRT_Error_Destroy_Args){.error = error});
}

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
  return complete(args->event);
}

static PJRT_Error *event_is_ready(PJRT_Event_IsReady_Args *args) {
  PJRT_Event *event = args->event;
  args->is_ready = event->turn <= finished_turn;
  if (!args->is_ready && atomic_exchange(&event->was_polled, true)) {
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
  free(event->staged);
  free(event);
  live_events--;
  return INNER(Event_Destroy, &theirs);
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
  PJRT_ARGS(Buffer_Destroy, theirs, .buffer = args->buffer->inner);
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
  PJRT_ARGS(Buffer_Dimensions, theirs, .buffer = args->buffer->inner);
  RETURN_IF(INNER(Buffer_Dimensions, &theirs));
  args->dims = theirs.dims;
  args->num_dims = theirs.num_dims;
  return NULL;
}

static PJRT_Error *buffer_ready_event(PJRT_Buffer_ReadyEvent_Args *args) {
  RETURN_IF(check_alive(args->buffer));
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

static PJRT_Error *upload(PJRT_Client_BufferFromHostBuffer_Args *args) {
  RETURN_IF(count_call(UPLOAD));
  uint64_t bytes = element_bytes(args->type);
  for (size_t axis = 0; axis < args->num_dims; axis++) bytes *= (uint64_t)args->dims[axis];
  RETURN_IF(check_room((int64_t)bytes));
  PJRT_Client_BufferFromHostBuffer_Args theirs = *args;
  theirs.host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall;
  RETURN_IF(INNER(Client_BufferFromHostBuffer, &theirs));
  args->buffer = wrap_buffer(theirs.buffer, 0, false);
  args->done_with_host_buffer = wrap_event(theirs.done_with_host_buffer, 0, false);
  return NULL;
}

static PJRT_Error *read_back(PJRT_Buffer_ToHostBuffer_Args *args) {
  RETURN_IF(count_call(READ));
  RETURN_IF(check_alive(args->src));
  if (!args->dst || !args->host_layout)
    return refuse(PJRT_Error_Code_INVALID_ARGUMENT,
                  "strict plugin: a read needs a destination and a host layout");
  PJRT_ARGS(Buffer_ToHostBuffer, theirs, .src = args->src->inner, .host_layout = args->host_layout,
            .dst = allocate(args->dst_size), .dst_size = args->dst_size);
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

static PJRT_Error *wrap_executable(PJRT_LoadedExecutable **place) {
  PJRT_LoadedExecutable *executable = allocate(sizeof *executable);
  executable->inner = *place;
  *place = executable;
  live_executables++;
  PJRT_Error *error = measure(executable);
  if (error)
    discard(executable_destroy(&(PJRT_LoadedExecutable_Destroy_Args){.executable = executable}));
  return error;
}

static PJRT_Error *compile(PJRT_Client_Compile_Args *args) {
  RETURN_IF(count_call(COMPILE));
  RETURN_IF(INNER(Client_Compile, args));
  return wrap_executable(&args->executable);
}

static PJRT_Error *deserialize(PJRT_Executable_DeserializeAndLoad_Args *args) {
  RETURN_IF(count_call(LOAD));
  RETURN_IF(INNER(Executable_DeserializeAndLoad, args));
  return wrap_executable(&args->loaded_executable);
}

/* An unloaded executable is the inner plugin's own, but we count it. */
static PJRT_Error *get_unloaded(PJRT_LoadedExecutable_GetExecutable_Args *args) {
  PJRT_ARGS(LoadedExecutable_GetExecutable, theirs,
            .loaded_executable = args->loaded_executable->inner);
  RETURN_IF(INNER(LoadedExecutable_GetExecutable, &theirs));
  args->executable = theirs.executable;
  live_executables++;
  return NULL;
}

static PJRT_Error *unloaded_destroy(PJRT_Executable_Destroy_Args *args) {
  live_executables--;
  return INNER(Executable_Destroy, args);
}

static PJRT_Error *count_outputs(PJRT_Executable_NumOutputs_Args *args) {
  return INNER(Executable_NumOutputs, args);
}

static PJRT_Error *serialize(PJRT_Executable_Serialize_Args *args) {
  RETURN_IF(count_call(SAVE));
  return INNER(Executable_Serialize, args);
}

/* The inner plugin knows which inputs are donations: it deletes them, and refuses a clash. */
static void note_donation(PJRT_Buffer *buffer) {
  PJRT_ARGS(Buffer_IsDeleted, theirs, .buffer = buffer->inner);
  discard(INNER(Buffer_IsDeleted, &theirs));
  if (!theirs.is_deleted) return;
  buffer->is_donated = true;
  bytes_in_use -= buffer->bytes;
  buffer->bytes = 0;
}

static PJRT_Error *execute_inner(PJRT_LoadedExecutable_Execute_Args *args) {
  PJRT_Buffer **inputs = (PJRT_Buffer **)allocate(args->num_args * sizeof(void *));
  for (size_t i = 0; i < args->num_args; i++) inputs[i] = args->argument_lists[0][i]->inner;
  PJRT_LoadedExecutable_Execute_Args theirs = *args;
  theirs.executable = args->executable->inner;
  theirs.argument_lists = (PJRT_Buffer *const *const *)&inputs;
  PJRT_Error *error = INNER(LoadedExecutable_Execute, &theirs);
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
  RETURN_IF(execute_inner(args));
  is_failed |= must_fail(COMPLETION);
  int64_t turn = ++last_turn;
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
  X(Client_AddressableDevices) \
  X(Device_GetDescription)     \
  X(DeviceDescription_Id)      \
  X(DeviceDescription_Kind)

#define DEFINE_FORWARDER(function)                                      \
  static PJRT_Error *forward_##function(PJRT_##function##_Args *args) { \
    RETURN_IF(count_call(OPEN));                                        \
    return INNER(function, args);                                       \
  }
OPENING_CALLS(DEFINE_FORWARDER)

static PJRT_Error *client_destroy(PJRT_Client_Destroy_Args *args) {
  return INNER(Client_Destroy, args);
}

static PJRT_Error *memory_stats(PJRT_Device_MemoryStats_Args *args) {
  args->bytes_in_use = bytes_in_use;
  args->bytes_limit = memory_limit;
  args->bytes_limit_is_set = true;
  return NULL;
}

static PJRT_Error *read_settings(void) {
  const char *limit = getenv("STRICT_PLUGIN_MEMORY_BYTES"), *request = getenv("STRICT_PLUGIN_FAIL");
  if (limit) memory_limit = strtoll(limit, NULL, 10);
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
                       .PJRT_Event_Await = event_await,
                       .PJRT_Client_Destroy = client_destroy,
                       .PJRT_Client_Compile = compile,
                       .PJRT_Client_BufferFromHostBuffer = upload,
                       .PJRT_Device_MemoryStats = memory_stats,
                       .PJRT_LoadedExecutable_Destroy = executable_destroy,
                       .PJRT_LoadedExecutable_GetExecutable = get_unloaded,
                       .PJRT_Executable_Destroy = unloaded_destroy,
                       .PJRT_Executable_NumOutputs = count_outputs,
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
