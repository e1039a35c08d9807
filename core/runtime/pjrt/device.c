#include "runtime/pjrt/device.h"

#include <stdlib.h>
#include <string.h>

#include "base/optimizations.h"
#include "base/protobuf.h"
#include "runtime/cache/identity.h"
#include "runtime/cpu/host.h"
#include "runtime/cpu/memory_pool.h"
#include "runtime/cpu/tuning.h"

static TtStatus keep_string(Device *device, const char *bytes, size_t size, const char **out_copy) {
  char *copy = arena_allocate(&device->strings, size + 1);
  if (!copy) return status_no_memory();
  if (size) memcpy(copy, bytes, size);
  *out_copy = copy;
  return NULL;
}

static TtStatus create_client(Device *device, const PJRT_NamedValue *options, size_t count) {
  return plugin_create_client(device->api, options, count, &device->client);
}

static TtStatus create_tpu_client(Device *device) {
  /* By default libtpu lets one launch be in flight, so the host could not run ahead. */
  PJRT_NamedValue options[] = {named_int("max_inflight_computations", MAX_LAUNCHES_IN_FLIGHT),
                               named_string("ml_framework_name", "torchtpu")};
  return create_client(device, options, COUNT_OF(options));
}

/* Gives false if the plugin refuses one of the options by name. */
static bool try_client(Device *device, const PJRT_NamedValue *options, size_t count,
                       TtStatus *out_status) {
  *out_status = create_client(device, options, count);
  for (size_t i = 0; i < count; i++) {
    if (!strstr(tt_status_message(*out_status), options[i].name)) continue;
    tt_status_free(*out_status);
    return false;
  }
  return true;
}

/* The plugin reads XLA_FLAGS as it makes its first client. Ours are taken back afterwards, so that
 * they reach neither JAX nor a child process. */
static bool try_cpu_client(Device *device, TtStatus *out_status) {
  PJRT_NamedValue option = named_int("cpu_device_count", 1);
  char *tuned = NULL;
  bool is_measured = device->api->pjrt_api_version.minor_version == MEASURED_API_MINOR;
  if (is_measured && (*out_status = tuning_add_flags(device->flags, &tuned))) return true;
  if (!tuned) return try_client(device, &option, 1, out_status);
  setenv("XLA_FLAGS", tuned, 1);
  bool is_accepted = try_client(device, &option, 1, out_status);
  if (device->flags)
    setenv("XLA_FLAGS", device->flags, 1);
  else
    unsetenv("XLA_FLAGS");
  if (is_accepted && !*out_status)
    *out_status = keep_string(device, tuned, strlen(tuned), &device->flags);
  memory_free(tuned);
  return is_accepted;
}

/* Nothing tells a plugin's platform before it has a client, but each refuses the others' options by
 * name. Unless told otherwise the CPU plugin makes four devices. The CUDA plugin opens every GPU,
 * takes three quarters of its memory at once, and never uses the rest. */
static TtStatus create_other_client(Device *device, int64_t gpu) {
  PJRT_NamedValue for_gpu[] = {named_ints("visible_devices", &gpu, 1),
                               named_bool("preallocate", false),
                               named_float("memory_fraction", 0.95F)};
  TtStatus status = NULL;
  if (try_cpu_client(device, &status) || try_client(device, for_gpu, COUNT_OF(for_gpu), &status))
    return status;
  return create_client(device, NULL, 0);
}

static TtStatus start_plugin(Device *device, const TtOptions *options, bool drives_tpu) {
  TRY(plugin_load(options->plugin_path, &device->api));
  return status_prefix(
      drives_tpu ? create_tpu_client(device) : create_other_client(device, options->gpu),
      "the PJRT plugin '%s' could not open its device", options->plugin_path);
}

/* XLA reads its log level once, as it starts. We take the variable back afterwards, so that it
 * silences neither other libraries nor child processes. Failures reach us as errors anyway. */
static TtStatus start_plugin_quietly(Device *device, const TtOptions *options, bool drives_tpu) {
  static const char log_level[] = "TF_CPP_MIN_LOG_LEVEL";
  bool is_ours = !getenv(log_level) && setenv(log_level, "3", 0) == 0;
  TtStatus status = start_plugin(device, options, drives_tpu);
  if (is_ours) unsetenv(log_level);
  return status;
}

static TtStatus describe_platform(Device *device) {
  TtDeviceInfo *info = &device->info;
  info->api_major = device->api->pjrt_api_version.major_version;
  info->api_minor = device->api->pjrt_api_version.minor_version;
  PJRT_ARGS(Client_PlatformName, name, .client = device->client);
  TRY(PJRT_CALL(device->api, Client_PlatformName, &name));
  TRY(keep_string(device, name.platform_name, name.platform_name_size, &info->platform));
  device->is_cpu = strcmp(info->platform, "cpu") == 0;
  PJRT_ARGS(Client_PlatformVersion, build, .client = device->client);
  TRY(PJRT_CALL(device->api, Client_PlatformVersion, &build));
  return keep_string(device, build.platform_version, build.platform_version_size, &info->version);
}

static TtStatus take_first_device(Device *device) {
  PJRT_ARGS(Client_AddressableDevices, all, .client = device->client);
  TRY(PJRT_CALL(device->api, Client_AddressableDevices, &all));
  if (!all.num_addressable_devices)
    return status_create(TT_RUNTIME_ERROR, "the PJRT plugin found no device");
  device->handle = all.addressable_devices[0];
  PJRT_ARGS(Device_GetDescription, about, .device = device->handle);
  TRY(PJRT_CALL(device->api, Device_GetDescription, &about));
  PJRT_ARGS(DeviceDescription_Id, id, .device_description = about.device_description);
  TRY(PJRT_CALL(device->api, DeviceDescription_Id, &id));
  device->id = id.id;
  PJRT_ARGS(DeviceDescription_Kind, kind, .device_description = about.device_description);
  TRY(PJRT_CALL(device->api, DeviceDescription_Kind, &kind));
  return keep_string(device, kind.device_kind, kind.device_kind_size, &device->info.kind);
}

/* Memory statistics are optional in PJRT. Zero is unknown. */
static int64_t memory_limit(const Device *device) {
  PJRT_ARGS(Device_MemoryStats, stats, .device = device->handle);
  TtStatus status = PJRT_CALL(device->api, Device_MemoryStats, &stats);
  bool is_known = !status && stats.bytes_limit_is_set;
  tt_status_free(status);
  if (is_known) return stats.bytes_limit;
  return device->is_cpu ? host_memory_bytes() : 0;
}

int64_t device_bytes_in_use(Device *device) {
  PJRT_ARGS(Device_MemoryStats, stats, .device = device->handle);
  tt_status_free(PJRT_CALL(device->api, Device_MemoryStats, &stats));
  return stats.bytes_in_use + device->most_temporary_bytes;
}

void device_empty_cache(Device *device) {
  device->most_temporary_bytes = 0;
  if (device->has_raw_pointers) memory_pool_drain();
}

int64_t device_pooled_bytes(const Device *device) {
  return device->has_raw_pointers ? (int64_t)memory_pool_idle_bytes() : 0;
}

int64_t device_memory_limit(const Device *device) {
  int64_t limit = device->has_raw_pointers ? device->info.memory_bytes : memory_limit(device);
  return limit ? limit : INT64_MAX;
}

int64_t device_free_bytes(const Device *device, int64_t held_bytes) {
  if (device->has_raw_pointers) return device->info.memory_bytes - held_bytes;
  PJRT_ARGS(Device_MemoryStats, stats, .device = device->handle);
  tt_status_free(PJRT_CALL(device->api, Device_MemoryStats, &stats));
  return stats.bytes_limit_is_set ? stats.bytes_limit - stats.bytes_in_use : INT64_MAX;
}

bool device_has_room(const Device *device, int64_t held_bytes, int64_t bytes) {
  return bytes <= device_free_bytes(device, held_bytes) &&
         (!device->has_raw_pointers || host_can_map(bytes));
}

static TtStatus open_device(Device *device, const TtOptions *options) {
  bool is_libtpu;
  TRY(plugin_inspect(options->plugin_path, &is_libtpu));
  /* With no chip, libtpu would look for one on the network, and hang. */
  if (is_libtpu && !tt_find_chips(NULL, NULL).count)
    return status_create(TT_RUNTIME_ERROR,
                         "the PJRT plugin '%s' is libtpu, but this machine has no TPU on its PCI "
                         "bus; without one, libtpu can only compile for an offline target",
                         options->plugin_path);
  bool drives_tpu = is_libtpu || options->is_libtpu;
  const char *flags = getenv(drives_tpu ? "LIBTPU_INIT_ARGS" : "XLA_FLAGS");
  if (flags) TRY(keep_string(device, flags, strlen(flags), &device->flags));
  TRY(start_plugin_quietly(device, options, drives_tpu));
  TRY(describe_platform(device));
  TRY(take_first_device(device));
  device->info.memory_bytes = memory_limit(device);
  const char *xla_flags = drives_tpu ? getenv("XLA_FLAGS") : device->flags;
  if (options->cache &&
      identify_compiler(options->plugin_path, &device->info, xla_flags, &device->identity))
    device->disk = options->cache;
  TRY(device_probe_raw_pointers(device));
  if (device->has_raw_pointers && is_enabled(TT_OPTIMIZE_MEMORY_POOL))
    memory_pool_attach((const void *)device->api->PJRT_Client_Create,
                       (size_t)device->info.memory_bytes / 4);
  return NULL;
}

TtStatus device_create(const TtOptions *options, Device **out_device) {
  Device *device = memory_zeroed(sizeof *device);
  if (!device) return status_no_memory();
  pthread_mutex_init(&device->cache_lock, NULL);
  TtStatus status = open_device(device, options);
  if (status) {
    device_release(device);
    return status;
  }
  *out_device = device;
  return NULL;
}

TtStatus device_place(const Device *device, TtPlace *out_place) {
  enum { CORE = 3 };
  PJRT_ARGS(Device_GetDescription, about, .device = device->handle);
  TRY(PJRT_CALL(device->api, Device_GetDescription, &about));
  PJRT_ARGS(DeviceDescription_Attributes, all, .device_description = about.device_description);
  TRY(PJRT_CALL(device->api, DeviceDescription_Attributes, &all));
  PJRT_ARGS(Client_Devices, slice, .client = device->client);
  TRY(PJRT_CALL(device->api, Client_Devices, &slice));
  *out_place = (TtPlace){device->id, .device_count = (int)slice.num_devices, .slice_index = -1};
  for (const PJRT_NamedValue *each = all.attributes; each != all.attributes + all.num_attributes;
       each++) {
    Bytes name = {each->name, each->name_size};
    if (bytes_equal(name, "core_on_chip") && each->type == PJRT_NamedValue_kInt64)
      out_place->coordinates[CORE] = each->int64_value;
    if (bytes_equal(name, "slice_index") && each->type == PJRT_NamedValue_kInt64)
      out_place->slice_index = (int)each->int64_value;
    if (!bytes_equal(name, "coords") || each->type != PJRT_NamedValue_kInt64List) continue;
    for (size_t i = 0; i < each->value_size && i < CORE; i++)
      out_place->coordinates[i] = each->int64_array_value[i];
    out_place->coordinate_count = CORE + 1;
  }
  return NULL;
}

TtStatus device_create_replicas(const Device *model, int count, Device **out_device) {
  if (!model->has_raw_pointers)
    return status_create(TT_RUNTIME_ERROR,
                         "only XLA's CPU plugin can run all ranks in one process");
  Device *device = memory_allocate(sizeof *device);
  if (!device) return status_no_memory();
  *device = (Device){.api = model->api,
                     .is_cpu = true,
                     .has_raw_pointers = true,
                     .info = model->info,
                     .flags = model->flags,
                     .disk = model->disk,
                     .identity = model->identity};
  pthread_mutex_init(&device->cache_lock, NULL);
  PJRT_NamedValue devices = named_int("cpu_device_count", count);
  TtStatus status = create_client(device, &devices, 1);
  if (status)
    device_release(device);
  else
    *out_device = device;
  return status;
}

void device_release(Device *device) {
  if (!device) return;
  device_clear_executables(device);
  if (device->client) PJRT_DESTROY(device->api, Client, client, device->client);
  pthread_mutex_destroy(&device->cache_lock);
  arena_deinitialize(&device->strings);
  memory_free(device);
}

const TtDeviceInfo *device_info(const Device *device) { return &device->info; }

bool device_has_disk_cache(const Device *device) { return device->disk != NULL; }

TtStatus device_out_of_memory(double wanted_bytes, int64_t total_bytes) {
  return status_create(TT_OUT_OF_MEMORY,
                       DEVICE_IS_FULL " It tried to allocate %.2f GiB, and has %.2f GiB in all",
                       wanted_bytes / 0x1p30, (double)total_bytes / 0x1p30);
}
