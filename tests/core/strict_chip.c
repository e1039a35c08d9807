/* How the strict plugin poses as a chip: its client, its devices and its compiler's options. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/map.h"
#include "base/memory.h"
#include "runtime/compile/options.h"
#include "strict_parts.h"
#include "strict_plugin.h"

typedef struct Model {
  const char *name, *platform, *kind;
  int devices_per_host, cores, gibibytes;
} Model;

static const Model models[] = {
    {"v4", "tpu", "TPU v4", 4, 1, 32},   {"v5e", "tpu", "TPU v5 lite", 8, 1, 16},
    {"v5p", "tpu", "TPU v5", 4, 1, 95},  {"v6e", "tpu", "TPU v6 lite", 8, 1, 32},
    {"tpu7x", "tpu", "TPU7x", 8, 2, 96}, {"h100", "cuda", "NVIDIA H100", 8, 1, 80},
};

/* A device is its own description. */
struct PJRT_Device {
  int id;
  int64_t coordinates[3];
  PJRT_NamedValue attributes[3];
};

static const Model *model;
static PJRT_Device devices[MAX_DEVICES], *handles[MAX_DEVICES];
static int device_count, first_own, own_count, slice_count = 1;
static PJRT_Client *inner_client;
static PJRT_Device *const *inner_devices;
static char client_options[512];
static char *programs_folder;

PJRT_Error *chip_choose(int64_t *out_memory_bytes) {
  const char *name = getenv("STRICT_PLUGIN_CHIP"), *folder = getenv("STRICT_PLUGIN_PROGRAMS");
  if (!name || !*name) return NULL;
  for (int i = 0; i < COUNT_OF(models); i++)
    if (!strcmp(models[i].name, name)) model = &models[i];
  if (!model) return refuse(PJRT_Error_Code_INVALID_ARGUMENT, "STRICT_PLUGIN_CHIP is unknown");
  *out_memory_bytes = (int64_t)model->gibibytes << 30;
  if (folder && *folder) programs_folder = strdup(folder);
  slice_read_settings();
  return NULL;
}

bool chip_is_posing(void) { return model != NULL; }
static bool is_tpu(void) { return !strcmp(model->platform, "tpu"); }
int chip_own_id(void) { return devices[first_own].id; }
PJRT_Client *chip_inner_client(void) { return inner_client; }
PJRT_Device *chip_inner_device(int replica) { return inner_devices[replica]; }
const char *strict_plugin_client_options(void) { return client_options; }

/* ---- The client ---- */

static bool is_client_option(const PJRT_NamedValue *option) {
  Bytes name = {option->name, option->name_size};
  if (bytes_equal(name, "max_inflight_computations")) return option->type == PJRT_NamedValue_kInt64;
  if (is_tpu()) return bytes_equal(name, "ml_framework_name");
  return (bytes_equal(name, "visible_devices") && option->type == PJRT_NamedValue_kInt64List) ||
         (bytes_equal(name, "memory_fraction") && option->type == PJRT_NamedValue_kFloat) ||
         (bytes_equal(name, "preallocate") && option->type == PJRT_NamedValue_kBool);
}

static double number_in(const PJRT_NamedValue *option) {
  switch (option->type) {
    case PJRT_NamedValue_kInt64: return (double)option->int64_value;
    case PJRT_NamedValue_kInt64List: return (double)option->int64_array_value[0];
    case PJRT_NamedValue_kFloat: return option->float_value;
    case PJRT_NamedValue_kBool: return option->bool_value;
    default: return 0;
  }
}

static PJRT_Error *take_options(const PJRT_Client_Create_Args *args) {
  *client_options = 0;
  for (size_t i = 0; i < args->num_options; i++) {
    const PJRT_NamedValue *option = &args->create_options[i];
    if (!is_client_option(option))
      return refuse(PJRT_Error_Code_INVALID_ARGUMENT, "Unexpected option name: %.*s",
                    (int)option->name_size, option->name);
    size_t used = strlen(client_options);
    (void)snprintf(client_options + used, sizeof client_options - used, "%.*s=%g ",
                   (int)option->name_size, option->name, number_in(option));
    if (!bytes_equal((Bytes){option->name, option->name_size}, "visible_devices")) continue;
    first_own = (int)number_in(option);
    own_count = 1;
  }
  return NULL;
}

/* Told of a slice, a process has one of its devices. Otherwise it takes all of the host's. */
static PJRT_Error *read_slice(int64_t *sizes) {
  char *bounds = is_tpu() ? getenv("TPU_PROCESS_BOUNDS") : NULL;
  if (!bounds) return NULL;
  int axes = 0;
  for (device_count = 1; *bounds && axes < 4; bounds += *bounds == ',')
    device_count *= (int)(sizes[axes++] = strtol(bounds, &bounds, 10));
  first_own = (int)number_setting("CLOUD_TPU_TASK_ID", 0);
  own_count = 1;
  const char *visible = getenv("TPU_VISIBLE_DEVICES");
  if (axes == 2 + model->cores && device_count <= MAX_DEVICES && first_own < device_count &&
      visible && !strchr(visible, ','))
    return NULL;
  return refuse(PJRT_Error_Code_INVALID_ARGUMENT, "strict plugin: %s has no such slice",
                model->name);
}

/* As libtpu's MegaScale client does, if it has its variables and is not told to stay away. */
static PJRT_Error *join_slices(void) {
  const char *coordinator = getenv("MEGASCALE_COORDINATOR_ADDRESS");
  const char *flags = getenv("LIBTPU_INIT_ARGS");
  int own = (int)number_setting("MEGASCALE_SLICE_ID", -1);
  slice_count = 1;
  if (!is_tpu() || !coordinator || own < 0 || getenv("SKIP_MEGASCALE_PJRT_CLIENT") ||
      (flags && strstr(flags, "--megascale_port=-1")))
    return NULL;
  slice_count = (int)number_setting("MEGASCALE_NUM_SLICES", 1);
  first_own += own * device_count;
  device_count *= slice_count;
  if (own < slice_count && device_count <= MAX_DEVICES && strchr(coordinator, ':')) return NULL;
  return refuse(PJRT_Error_Code_INVALID_ARGUMENT, "strict plugin: there are no such slices");
}

int chip_place_of(int id) {
  int place = 0;
  while (place < device_count - 1 && devices[place].id != id) place++;
  return place;
}

/* Ids run against the ranks, so that code which takes one for the other fails. */
static void place_devices(const int64_t *sizes) {
  enum { IDS_PER_SLICE = 100000 };
  int slice_size = device_count / slice_count;
  for (int i = 0; i < device_count; i++) {
    PJRT_Device *device = handles[i] = &devices[i];
    device->id = is_tpu() ? slice_size - 1 - i % slice_size : i;
    int64_t rest = device->id / sizes[3];
    for (int axis = 0; axis < 3; rest /= sizes[axis++])
      device->coordinates[axis] = rest % sizes[axis];
    device->attributes[0] = named_ints("coords", device->coordinates, 3);
    device->attributes[1] = named_int("core_on_chip", device->id % sizes[3]);
    device->attributes[2] = named_int("slice_index", i / slice_size);
    if (slice_count > 1) device->id += IDS_PER_SLICE * (i / slice_size + 1);
  }
  devices[first_own].id = (int)number_setting("STRICT_PLUGIN_DEVICE_ID", devices[first_own].id);
}

static void on_termination(int signal) { _exit(128 + signal); }

PJRT_Error *chip_Client_Create(PJRT_Client_Create_Args *args) {
  int64_t sizes[] = {2, model->devices_per_host / 2 / model->cores, 1, model->cores};
  device_count = own_count = model->devices_per_host;
  first_own = 0;
  RETURN_IF(take_options(args));
  RETURN_IF(read_slice(sizes));
  RETURN_IF(join_slices());
  place_devices(sizes);
  if (is_tpu()) (void)signal(SIGTERM, on_termination);
  if (is_tpu()) (void)signal(SIGUSR1, on_termination);
  usleep((useconds_t)number_setting("STRICT_PLUGIN_OPEN_MILLISECONDS", 0) * 1000);

  PJRT_NamedValue replicas = named_int("cpu_device_count", is_tpu() ? device_count : 1);
  PJRT_ARGS(Client_Create, theirs, .create_options = &replicas, .num_options = 1);
  RETURN_IF(INNER(Client_Create, &theirs));
  args->client = inner_client = theirs.client;
  PJRT_ARGS(Client_AddressableDevices, all, .client = inner_client);
  RETURN_IF(INNER(Client_AddressableDevices, &all));
  inner_devices = all.addressable_devices;
  return NULL;
}

PJRT_Error *chip_Client_PlatformName(PJRT_Client_PlatformName_Args *args) {
  args->platform_name_size = strlen(args->platform_name = model->platform);
  return NULL;
}

PJRT_Error *chip_Client_PlatformVersion(PJRT_Client_PlatformVersion_Args *args) {
  args->platform_version_size = strlen(args->platform_version = "the strict test plugin, on a CPU");
  return NULL;
}

PJRT_Error *chip_Client_Devices(PJRT_Client_Devices_Args *args) {
  args->devices = handles;
  args->num_devices = (size_t)device_count;
  return NULL;
}

PJRT_Error *chip_Client_AddressableDevices(PJRT_Client_AddressableDevices_Args *args) {
  args->addressable_devices = handles + first_own;
  args->num_addressable_devices = (size_t)own_count;
  return NULL;
}

PJRT_Error *chip_Device_GetDescription(PJRT_Device_GetDescription_Args *args) {
  args->device_description = (PJRT_DeviceDescription *)args->device;
  return NULL;
}

PJRT_Error *chip_DeviceDescription_Id(PJRT_DeviceDescription_Id_Args *args) {
  args->id = ((const PJRT_Device *)args->device_description)->id;
  return NULL;
}

PJRT_Error *chip_DeviceDescription_Kind(PJRT_DeviceDescription_Kind_Args *args) {
  args->device_kind_size = strlen(args->device_kind = model->kind);
  return NULL;
}

PJRT_Error *chip_DeviceDescription_Attributes(PJRT_DeviceDescription_Attributes_Args *args) {
  args->attributes = ((const PJRT_Device *)args->device_description)->attributes;
  args->num_attributes = is_tpu() ? 2 + (slice_count > 1) : 0;
  return NULL;
}

/* ---- The compiler ---- */

/* Fields of XLA's CompileOptionsProto, and of the messages in it. */
enum { BUILD_OPTIONS = 3, OVERRIDES = 7, DEVICE_ASSIGNMENT = 9, COMPUTATION_DEVICES = 3 };

void chip_reassign(Bytes compile_options, Assignment *assignment) {
  Bytes listed = proto_bytes(proto_bytes(compile_options, BUILD_OPTIONS), DEVICE_ASSIGNMENT);
  ProtoWalk ids = proto_walk(proto_bytes(listed, COMPUTATION_DEVICES), 1);
  assignment->replica_count = 0;
  for (int64_t id; assignment->replica_count < MAX_DEVICES && proto_next_number(&ids, &id);)
    assignment->device_ids[assignment->replica_count++] = (int)id;
}

PJRT_Device *const *chip_device_of(const Assignment *assignment) {
  for (int own = first_own; own < first_own + own_count; own++)
    for (int i = 0; i < assignment->replica_count; i++)
      if (assignment->device_ids[i] == devices[own].id) return &handles[own];
  return NULL;
}

static PJRT_Error *check_overrides(Bytes options) {
  ProtoWalk overrides = proto_walk(options, OVERRIDES);
  for (Bytes entry; proto_next_bytes(&overrides, &entry);) {
    Bytes name = proto_bytes(entry, 1);
    if (bytes_after(name, "xla_cpu_").data || (!is_tpu() && bytes_after(name, "xla_tpu_").data))
      return refuse(PJRT_Error_Code_INVALID_ARGUMENT, "No such compile option: %.*s",
                    (int)name.size, name.data);
  }
  return NULL;
}

static void join_circles(Assignment *assignment, int first, int second) {
  int kept = assignment->circles[first], dropped = assignment->circles[second];
  for (int i = 0; i < assignment->replica_count; i++)
    if (assignment->circles[i] == dropped) assignment->circles[i] = kept;
}

/* Reads lists such as dense<[[0, 1], [2, 3]]>. */
static void find_circles(char *text, const char *attribute, Assignment *assignment) {
  while ((text = strstr(text, attribute))) {
    text = strchr(text, '[');
    for (int first = -1; *text != '>';) {
      if (*text == '[') first = -1;
      if (*text < '0' || *text > '9') {
        text++;
        continue;
      }
      int replica = (int)strtol(text, &text, 10) % MAX_DEVICES;
      if (first < 0) first = replica;
      join_circles(assignment, first, replica);
    }
  }
}

static void keep_file(uint64_t hash, const char *suffix, Bytes bytes) {
  char path[4096];
  (void)snprintf(path, sizeof path, "%s/%016llx.%s", programs_folder, (unsigned long long)hash,
                 suffix);
  FILE *file = fopen(path, "wbx");
  if (!file) return;
  (void)fwrite(bytes.data, 1, bytes.size, file);
  (void)fclose(file);
}

/* Inside, replica i runs on the CPU's device i, with the options that the CPU's compiler needs. Its
 * machine code is not what is tested, so that is made in the quickest way. */
static PJRT_Error *compile_inside(PJRT_Client_Compile_Args *args, const char *text) {
  static const char level_zero[] = "\x3a\x24\x0a\x1exla_backend_optimization_level\x12\x02\x18\x00";
  const Module light = {(char *)text, .is_small = true};
  CompileOptions usual;
  if (options_encode(COMPILER_MEASURED_CPU, level_zero, 0, &light, &usual)) abort();
  char *options = memcpy(allocate(usual.size + sizeof level_zero), usual.bytes, usual.size);
  memcpy(options + usual.size, level_zero, sizeof level_zero);
  PJRT_Program program = program_from_text(text, strlen(text));
  PJRT_ARGS(Client_Compile, theirs, .client = args->client, .program = &program,
            .compile_options = options, .compile_options_size = usual.size + sizeof level_zero - 1);
  PJRT_Error *error = INNER(Client_Compile, &theirs);
  memory_free(usual.bytes);
  free(options);
  args->executable = theirs.executable;
  return error;
}

/* The CPU has one kind of memory, so a move to another becomes an op that does nothing. */
static void remove_placements(char *text) {
  static const char call[] = "custom_call\"", identity[] = "reshape\"    ";
  for (char *start; (start = strstr(text, "{call_target_name = \"annotate_device_placement"));) {
    text = strstr(start, "}}") + 2;
    memset(start, ' ', (size_t)(text - start));
    while (strncmp(start, call, sizeof call - 1)) start--;
    memcpy(start, identity, sizeof identity - 1);
  }
}

PJRT_Error *chip_compile(PJRT_Client_Compile_Args *args, Assignment *out_assignment) {
  Bytes code = {args->program->code, args->program->code_size};
  Bytes options = {args->compile_options, args->compile_options_size};
  if (programs_folder) {
    uint64_t hash =
        hash_combine(hash_bytes(code.data, code.size), hash_bytes(options.data, options.size));
    keep_file(hash, "options", options);
    keep_file(hash, "mlir", code);
  }
  RETURN_IF(check_overrides(options));
  if (bytes_after(code, "tpu_custom_call").data)
    return refuse(PJRT_Error_Code_UNIMPLEMENTED, "strict plugin: only a TPU runs Mosaic kernels");
  chip_reassign(options, out_assignment);
  if (out_assignment->replica_count > device_count)
    return refuse(PJRT_Error_Code_INVALID_ARGUMENT, "strict plugin: more replicas than devices");
  char *text = memcpy(allocate(code.size), code.data, code.size);
  for (int i = 0; i < MAX_DEVICES; i++) out_assignment->circles[i] = i;
  find_circles(text, "replica_groups = ", out_assignment);
  find_circles(text, "source_target_pairs = ", out_assignment);
  remove_placements(text);
  PJRT_Error *error = compile_inside(args, text);
  free(text);
  return error;
}
