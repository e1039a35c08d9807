/* Compiling for a TPU that is not here, with libtpu and no client. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "cost/targets.h"
#include "runtime/cache/cache.h"
#include "runtime/cache/identity.h"
#include "runtime/compile/compiler.h"
#include "runtime/offline/estimate.h"
#include "runtime/pjrt/plugin.h"

extern char **environ;

typedef struct Topology {
  const PJRT_Api *api;
  Target target;
  const PJRT_TopologyDescription *description;
  char kind[64];
} Topology;

/* Like libtpu itself, topologies last as long as the process. */
static struct {
  pthread_mutex_t lock;
  _Atomic pid_t process; /* the one that started libtpu */
  bool is_isolated, has_read_flags;
  VECTOR(Topology) topologies;
} offline = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void unset_with_prefix(const char *prefix) {
  for (int i = 0; environ[i];) {
    const char *entry = environ[i];
    char *name =
        strncmp(entry, prefix, strlen(prefix)) ? NULL : strndup(entry, strcspn(entry, "="));
    if (name) unsetenv(name);
    free(name);
    if (environ[i] == entry) i++;
  }
}

/* Keeps libtpu off the network, which it would ask for the machine's description, and out of the
 * way of other processes. It may read these at any time, so they stay set. */
static TtStatus isolate_libtpu(const Target *target) {
  const struct {
    const char *name, *value;
    bool overrules_user;
  } settings[] = {
      {"TPU_SKIP_MDS_QUERY", "1", true},
      {"TPU_ACCELERATOR_TYPE", target->name, true},
      {"TPU_WORKER_HOSTNAMES", "localhost", true},
      {"TPU_WORKER_ID", "0", true},
      {"ALLOW_MULTIPLE_LIBTPU_LOAD", "1", true}, /* there is no chip for its lock file to guard */
      /* No log files and nothing on stderr: failures reach us as errors. */
      {"TPU_LOG_DIR", "disabled", false},
      {"TPU_LOG_STARTUP_SUMMARY", "false", false},
      {"TPU_MIN_LOG_LEVEL", "3", false},
      {"TPU_STDERR_LOG_LEVEL", "3", false},
  };
  if (offline.is_isolated) return NULL;
  for (int i = 0; i < COUNT_OF(settings); i++)
    if (setenv(settings[i].name, settings[i].value, settings[i].overrules_user) != 0)
      return status_no_memory();
  unset_with_prefix("ENABLE_RUNTIME_UPTIME_TELEMETRY=");
  unset_with_prefix("MEGASCALE_");
  offline.is_isolated = true;
  return NULL;
}

static TtStatus load_libtpu(const char *path, const Target *target, const PJRT_Api **out_api) {
  bool is_libtpu;
  TRY(plugin_inspect(path, &is_libtpu));
  if (!is_libtpu) return status_create(TT_RUNTIME_ERROR, "'%s' is not libtpu", path);
  /* A real TPU may be opened later, and needs the machine's own settings. */
  if (!tt_find_chips(NULL, NULL).count) TRY(isolate_libtpu(target));
  offline.process = getpid();
  return plugin_load(path, out_api);
}

static TtStatus read_kind(Topology *topology) {
  PJRT_ARGS(TopologyDescription_GetDeviceDescriptions, devices, .topology = topology->description);
  TRY(PJRT_CALL(topology->api, TopologyDescription_GetDeviceDescriptions, &devices));
  PJRT_ARGS(DeviceDescription_Kind, chip, .device_description = devices.descriptions[0]);
  TRY(PJRT_CALL(topology->api, DeviceDescription_Kind, &chip));
  (void)snprintf(topology->kind, sizeof topology->kind, "%.*s", (int)chip.device_kind_size,
                 chip.device_kind);
  return NULL;
}

static TtStatus obtain_topology(const char *path, const Target *target, Topology *out_topology) {
  const PJRT_Api *api = NULL;
  TRY(load_libtpu(path, target, &api));
  for (int i = 0; i < offline.topologies.count; i++) {
    *out_topology = offline.topologies.items[i];
    if (out_topology->api == api && !strcmp(out_topology->target.name, target->name)) return NULL;
  }
  if (!VECTOR_RESERVE(&offline.topologies, offline.topologies.count + 1)) return status_no_memory();
  PJRT_NamedValue options[] = {named_string("chip_config_name", target->chip_config),
                               named_ints("chips_per_host_bounds", target->chips_per_host,
                                          COUNT_OF(target->chips_per_host))};
  PJRT_ARGS(TopologyDescription_Create, args, .topology_name = target->topology,
            .topology_name_size = strlen(target->topology), .create_options = options,
            .num_options = COUNT_OF(options));
  TRY(status_prefix(PJRT_CALL(api, TopologyDescription_Create, &args),
                    "this libtpu cannot describe %s", target->name));
  *out_topology = (Topology){api, *target, args.topology};
  TRY(read_kind(out_topology));
  offline.topologies.items[offline.topologies.count++] = *out_topology;
  return NULL;
}

static TtStatus compile_as(Compiler compiler, const Topology *topology, const Module *module,
                           PJRT_Executable **out_executable) {
  CompileOptions options;
  TRY(options_encode(compiler, getenv("LIBTPU_INIT_ARGS"), 0, module, &options));
  PJRT_Program program = program_from_text(module->text, strlen(module->text));
  PJRT_ARGS(Compile, args, .topology = topology->description, .program = &program,
            .compile_options = options.bytes, .compile_options_size = options.size);
  TtStatus status = PJRT_CALL(topology->api, Compile, &args);
  memory_free(options.bytes);
  *out_executable = args.executable;
  return status;
}

static TtStatus compile(const Topology *topology, const Module *module,
                        PJRT_Executable **out_executable) {
  const Target *target = &topology->target;
  if (options_replica_count(module->text) > target->device_count)
    return status_create(TT_VALUE_ERROR, "the program is for %d ranks, and %s has %d device%s",
                         options_replica_count(module->text), target->name, target->device_count,
                         target->device_count == 1 ? "" : "s");
  Compiler compiler = options_compiler_for(topology->kind);
  TtStatus status = compile_as(compiler, topology, module, out_executable);
  if (options_may_be_at_fault(compiler, module, status)) {
    tt_status_free(status);
    status = compile_as(COMPILER_OTHER, topology, module, out_executable);
  }
  const char *verdict = tt_status_code(status) == TT_OUT_OF_MEMORY ? "fit on" : "compile for";
  return status_prefix(status, "the program does not %s %s", verdict, topology->target.name);
}

/* libtpu ends the process if XLA_FLAGS has a flag that it does not know, such as one meant for the
 * CPU plugin. It reads them once, at its first compile, so we make one with the variable hidden.
 * Flags for libtpu go in LIBTPU_INIT_ARGS. */
static TtStatus skip_xla_flags(const Topology *topology) {
  const char *flags = getenv("XLA_FLAGS");
  if (!flags || offline.has_read_flags) return NULL;
  char *saved = strdup(flags);
  if (!saved) return status_no_memory();
  unsetenv("XLA_FLAGS");
  PJRT_Executable *executable;
  TtStatus status = compile(topology, &(Module){"func.func @main() { return }"}, &executable);
  if (!status) PJRT_DESTROY(topology->api, Executable, executable, executable);
  setenv("XLA_FLAGS", saved, 1);
  free(saved);
  offline.has_read_flags = !status;
  return status;
}

static TtStatus read_memory(const Topology *topology, PJRT_Executable *executable,
                            TtEstimate *estimate) {
  PJRT_ARGS(Executable_GetCompiledMemoryStats, stats, .executable = executable);
  TRY(PJRT_CALL(topology->api, Executable_GetCompiledMemoryStats, &stats));
  const Chip *chip = topology->target.chip;
  estimate->memory_bytes = ((int64_t)chip->memory_gibibytes << 30) / chip->devices;
  estimate->argument_bytes = stats.argument_size_in_bytes;
  estimate->output_bytes = stats.output_size_in_bytes;
  estimate->temporary_bytes = stats.temp_size_in_bytes;
  estimate->peak_bytes = plugin_peak_bytes(&stats);
  if (estimate->peak_bytes <= chip->usable_mebibytes << 20) return NULL;
  return status_create(TT_OUT_OF_MEMORY,
                       "the program does not fit on %s: it needs %.2f GiB of %.2f GiB",
                       topology->target.name, (double)estimate->peak_bytes / 0x1p30,
                       (double)chip->usable_mebibytes / 1024);
}

static double cost_property(const PJRT_Executable_GetCostAnalysis_Args *analysis,
                            const char *name) {
  for (size_t i = 0; i < analysis->num_properties; i++) {
    const PJRT_NamedValue *property = &analysis->properties[i];
    if (property->type == PJRT_NamedValue_kFloat &&
        bytes_equal((Bytes){property->name, property->name_size}, name))
      return property->float_value;
  }
  return -1;
}

static TtStatus read_work(const Topology *topology, PJRT_Executable *executable,
                          TtEstimate *estimate) {
  PJRT_ARGS(Executable_GetCostAnalysis, analysis, .executable = executable);
  TRY(PJRT_CALL(topology->api, Executable_GetCostAnalysis, &analysis));
  estimate->flops = cost_property(&analysis, "flops");
  estimate->bytes_accessed = cost_property(&analysis, "bytes accessed");
  /* The first call gives the size, and the second the bytes. */
  PJRT_Program program = {.struct_size = PJRT_Program_STRUCT_SIZE};
  PJRT_ARGS(Executable_OptimizedProgram, args, .executable = executable, .program = &program);
  TRY(PJRT_CALL(topology->api, Executable_OptimizedProgram, &args));
  char *module = program.code = memory_allocate(program.code_size);
  if (!module) return status_no_memory();
  TtStatus status = PJRT_CALL(topology->api, Executable_OptimizedProgram, &args);
  if (!status)
    status = estimate_work((Bytes){module, program.code_size}, topology->target.chip, estimate);
  memory_free(module);
  return status;
}

static TtStatus prepare(const char *target_name, const char *libtpu_path, Topology *out_topology) {
  Target target;
  TRY(target_parse(target_name, &target));
  if (target.slice_count > 1)
    return status_create(TT_NOT_IMPLEMENTED,
                         "libtpu is asked to compile for one slice only, and %s has %d",
                         target.name, target.slice_count);
  /* A child has none of libtpu's threads, and would wait for them for ever. */
  if (offline.process && offline.process != getpid())
    return status_create(TT_RUNTIME_ERROR,
                         "cannot use libtpu in a process that was forked after it was loaded; use "
                         "the 'spawn' start method");
  pthread_mutex_lock(&offline.lock);
  TtStatus status = obtain_topology(libtpu_path, &target, out_topology);
  if (!status) status = skip_xla_flags(out_topology);
  pthread_mutex_unlock(&offline.lock);
  return status;
}

TtStatus tt_compile_for(const char *text, const char *target_name, const char *libtpu_path,
                        TtEstimate *out_estimate) {
  Topology topology;
  TRY(prepare(target_name, libtpu_path, &topology));
  PJRT_Executable *executable;
  const Module module = plain_module(text);
  TRY(compile(&topology, &module, &executable));
  TtStatus status = read_memory(&topology, executable, out_estimate);
  if (!status) status = read_work(&topology, executable, out_estimate);
  PJRT_DESTROY(topology.api, Executable, executable, executable);
  return status;
}

/* The key that the topology's first device would look for. */
static TtStatus key_on_target(const Topology *topology, const char *libtpu_path,
                              const Module *module, Digest *out_key) {
  PJRT_Api_Version version = topology->api->pjrt_api_version;
  TtDeviceInfo info = {"tpu", topology->kind, "", version.major_version, version.minor_version};
  Digest identity;
  if (!identify_compiler(libtpu_path, &info, NULL, &identity))
    return status_create(TT_RUNTIME_ERROR, "cannot read '%s'", libtpu_path);
  CompileOptions options;
  TRY(options_encode(options_compiler_for(topology->kind), getenv("LIBTPU_INIT_ARGS"), 0, module,
                     &options));
  *out_key = compiler_key(&identity, options, module->text);
  memory_free(options.bytes);
  return NULL;
}

TtStatus tt_precompile_for(const char *text, bool is_quick, const char *target_name,
                           const char *libtpu_path, TtCache *cache) {
  Topology topology;
  TRY(prepare(target_name, libtpu_path, &topology));
  const Module module = {(char *)text, .is_quick = is_quick};
  Digest key;
  TRY(key_on_target(&topology, libtpu_path, &module, &key));
  Entry entry = cache_fetch(cache, &key);
  bool is_there = entry.bytes != NULL;
  entry_deinitialize(&entry);
  if (is_there) return NULL;
  PJRT_Executable *executable;
  TRY(compile(&topology, &module, &executable));
  TtStatus status = compiler_save(topology.api, executable, cache, &key);
  PJRT_DESTROY(topology.api, Executable, executable, executable);
  return status;
}
