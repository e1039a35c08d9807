#include "runtime/compile/options.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"

/* Each of the CPU's lies within the one before it. A slice is for a program of several replicas. */
typedef enum Scope {
  EVERYWHERE,
  ON_CPU,
  ON_MEASURED_CPU,
  SMALL_ON_MEASURED_CPU,
  QUICK_ON_MEASURED_CPU,
  QUICK_ON_TPU,
  ON_V5E_SLICE,
  ON_V6E_SLICE
} Scope;

enum { MAX_REPLICAS = 1 << 16 };

/* The fields of OptionOverrideProto. */
typedef enum ValueField { AS_BOOL = 2, AS_INT = 3 } ValueField;

/* Each overrides the field of XLA's DebugOptions with that name. We never send the DebugOptions
 * message itself, because it would replace all of the defaults. */
static const struct Override {
  const char *name;
  Scope scope;
  ValueField field;
  int value;
} overrides[] = {
    /* Or a fusion would skip the roundings to bfloat16 that PyTorch makes. */
    {"xla_allow_excess_precision", EVERYWHERE, AS_BOOL, false},
    /* Or max and min would lose NaN. */
    {"xla_cpu_enable_fast_min_max", ON_CPU, AS_BOOL, false},
    /* Or a large dot would pack its right operand once for each address, and miss a new value
     * there. Steps are as fast without it. */
    {"xla_cpu_use_xnnpack", ON_MEASURED_CPU, AS_BOOL, false},
    /* Speeds up loops that are bound by arithmetic, where the processor has AVX-512. */
    {"xla_cpu_prefer_vector_width", ON_MEASURED_CPU, AS_INT, 512},
    /* Level 3 takes twice as long over a small program, and its code is no faster. */
    {"xla_backend_optimization_level", ON_MEASURED_CPU, AS_INT, 2},
    /* These two take a third off the time to compile a small program, but slow a large one. */
    {"xla_cpu_use_fusion_emitters", SMALL_ON_MEASURED_CPU, AS_BOOL, false},
    {"xla_cpu_parallel_codegen_split_count", SMALL_ON_MEASURED_CPU, AS_INT, 1},
    /* With those two it compiles in a sixth of the time, and loops take three times as long. */
    {"xla_backend_optimization_level", QUICK_ON_MEASURED_CPU, AS_INT, 0},
    /* Looking up a profile for a program that may run once costs more than it can save. */
    {"xla_tpu_autofdo", QUICK_ON_TPU, AS_BOOL, false},
    /* These run collectives beside computation. Each chip refuses the other's way. */
    {"xla_tpu_enable_async_collective_fusion", ON_V5E_SLICE, AS_BOOL, true},
    {"xla_tpu_enable_async_collective_fusion_fuse_all_gather", ON_V5E_SLICE, AS_BOOL, true},
    {"xla_tpu_enable_async_collective_fusion_fuse_all_reduce", ON_V5E_SLICE, AS_BOOL, true},
    {"xla_tpu_enable_async_collective_fusion_multiple_steps", ON_V5E_SLICE, AS_BOOL, true},
    {"xla_tpu_overlap_compute_collective_tc", ON_V5E_SLICE, AS_BOOL, true},
    {"xla_enable_async_all_gather", ON_V5E_SLICE, AS_BOOL, true},
    {"xla_enable_async_all_reduce", ON_V5E_SLICE, AS_BOOL, true},
    {"xla_tpu_enable_sparse_core_collective_offload_all_gather", ON_V6E_SLICE, AS_BOOL, true},
    {"xla_tpu_enable_sparse_core_collective_offload_all_reduce", ON_V6E_SLICE, AS_BOOL, true},
    {"xla_tpu_enable_sparse_core_collective_offload_reduce_scatter", ON_V6E_SLICE, AS_BOOL, true},
};

Compiler options_compiler_for(const char *kind) {
  if (!strcmp(kind, "TPU v5 lite") || !strcmp(kind, "TPU v5e")) return COMPILER_V5E;
  if (!strcmp(kind, "TPU v6 lite") || !strcmp(kind, "TPU v6e")) return COMPILER_V6E;
  return strncmp(kind, "TPU", strlen("TPU")) ? COMPILER_OTHER : COMPILER_TPU;
}

static bool is_in_scope(const struct Override *override, Scope scope) {
  if (scope < QUICK_ON_TPU || override->scope == EVERYWHERE) return override->scope <= scope;
  return override->scope == scope;
}

/* Of two rows with one name the later wins. Where a flag only tunes, the user's stands. */
static bool applies(const struct Override *override, Scope scope, const char *flags) {
  if (override->scope > ON_CPU && flags && strstr(flags, override->name)) return false;
  for (const struct Override *later = override + 1; later < overrides + COUNT_OF(overrides);
       later++)
    if (is_in_scope(later, scope) && !strcmp(later->name, override->name)) return false;
  return is_in_scope(override, scope);
}

static Scope scope_of(Compiler compiler, const Module *module) {
  if (compiler == COMPILER_V5E && options_replica_count(module->text) > 1) return ON_V5E_SLICE;
  if (compiler == COMPILER_V6E && options_replica_count(module->text) > 1) return ON_V6E_SLICE;
  if (compiler == COMPILER_OTHER) return EVERYWHERE;
  if (compiler == COMPILER_CPU) return ON_CPU;
  if (compiler != COMPILER_MEASURED_CPU) return module->is_quick ? QUICK_ON_TPU : EVERYWHERE;
  if (module->is_quick) return QUICK_ON_MEASURED_CPU;
  return module->is_small ? SMALL_ON_MEASURED_CPU : ON_MEASURED_CPU;
}

bool options_vary_with_effort(Compiler compiler) {
  return compiler != COMPILER_OTHER && compiler != COMPILER_CPU;
}

bool options_may_be_at_fault(Compiler compiler, const Module *module, TtStatus failure) {
  Scope scope = failure ? scope_of(compiler, module) : EVERYWHERE;
  return scope == QUICK_ON_TPU ||
         (scope >= ON_V5E_SLICE && tt_status_code(failure) == TT_OUT_OF_MEMORY);
}

/* ---- Protobuf's wire format ---- */

static void put_varint(Text *message, uint64_t number) {
  do {
    unsigned char byte = (number & 0x7f) | (number > 0x7f ? 0x80 : 0);
    text_append_bytes(message, &byte, 1);
    number >>= 7;
  } while (number);
}

static void put_number(Text *message, unsigned field, int64_t number) {
  put_varint(message, field << 3);
  put_varint(message, (uint64_t)number);
}

static void put_bytes(Text *message, unsigned field, const char *bytes, size_t size) {
  put_varint(message, field << 3 | 2);
  put_varint(message, size);
  text_append_bytes(message, bytes, size);
}

/* Consumes the inner message. */
static void put_message(Text *message, unsigned field, Text inner) {
  put_bytes(message, field, inner.characters.items, (size_t)inner.characters.count);
  message->failed |= inner.failed;
  text_deinitialize(&inner);
}

/* ---- XLA's messages ---- */

int options_replica_count(const char *text) {
  static const char opening[] = "module @torchtpu attributes {mhlo.num_replicas = ";
  if (strncmp(text, opening, strlen(opening)) != 0) return 1;
  long count = strtol(text + strlen(opening), NULL, 10);
  return count < 1 || count > MAX_REPLICAS ? MAX_REPLICAS + 1 : (int)count;
}

static Text device_assignment(int own_device, const Module *module) {
  enum { REPLICA_COUNT = 1, COMPUTATION_COUNT = 2, COMPUTATION_DEVICES = 3, DEVICE_IDS = 1 };
  Text assignment = {0}, devices = {0};
  int replicas = options_replica_count(module->text);
  for (int i = 0; i < replicas; i++)
    put_number(&devices, DEVICE_IDS,
               i < module->device_count ? module->devices[i] : (replicas > 1 ? i : own_device));
  put_number(&assignment, REPLICA_COUNT, replicas);
  put_number(&assignment, COMPUTATION_COUNT, 1);
  put_message(&assignment, COMPUTATION_DEVICES, devices);
  return assignment;
}

static Text build_options(Scope scope, int own_device, const Module *module) {
  enum { OPTIMIZATION_LEVEL = 24, EFFORT_O1 = 19 };
  enum { DEVICE_ORDINAL = 1, NUM_REPLICAS = 4, NUM_PARTITIONS = 5, DEVICE_ASSIGNMENT = 9 };
  Text options = {0};
  put_number(&options, DEVICE_ORDINAL, -1); /* unset: the assignment decides */
  put_number(&options, NUM_REPLICAS, options_replica_count(module->text));
  put_number(&options, NUM_PARTITIONS, 1);
  put_message(&options, DEVICE_ASSIGNMENT, device_assignment(own_device, module));
  if (scope == QUICK_ON_TPU) put_number(&options, OPTIMIZATION_LEVEL, EFFORT_O1);
  return options;
}

static Text override_entry(const struct Override *override) {
  enum { KEY = 1, VALUE = 2 };
  Text entry = {0}, value = {0};
  put_number(&value, override->field, override->value);
  put_bytes(&entry, KEY, override->name, strlen(override->name));
  put_message(&entry, VALUE, value);
  return entry;
}

TtStatus options_encode(Compiler compiler, const char *flags, int own_device, const Module *module,
                        CompileOptions *out_options) {
  enum { EXECUTABLE_BUILD_OPTIONS = 3, ENV_OPTION_OVERRIDES = 7 };
  if (options_replica_count(module->text) > MAX_REPLICAS)
    return status_create(TT_VALUE_ERROR, "a program is for 1 to %d ranks", MAX_REPLICAS);
  Scope scope = scope_of(compiler, module);
  Text options = {0};
  put_message(&options, EXECUTABLE_BUILD_OPTIONS, build_options(scope, own_device, module));
  for (int i = 0; i < COUNT_OF(overrides); i++)
    if (applies(&overrides[i], scope, flags))
      put_message(&options, ENV_OPTION_OVERRIDES, override_entry(&overrides[i]));
  out_options->size = (size_t)options.characters.count;
  return text_finish(&options, &out_options->bytes);
}
