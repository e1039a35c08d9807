#include "runtime/options.h"

#include <string.h>

#include "base/text.h"

typedef enum Scope { EVERYWHERE, ON_CPU } Scope;

/* The fields of OptionOverrideProto. */
typedef enum ValueField { AS_STRING = 1, AS_BOOL = 2, AS_INT = 3 } ValueField;

/* Each overrides the field of XLA's DebugOptions with that name. We never send the DebugOptions
 * message itself, because it would replace all of the defaults. */
static const struct Override {
  const char *name;
  Scope scope;
  ValueField field;
  int number;
  const char *string;
} overrides[] = {
    /* Or a fusion would skip the roundings to bfloat16 that PyTorch makes. */
    {"xla_allow_excess_precision", EVERYWHERE, AS_BOOL, false},
    /* Or max and min would lose NaN. */
    {"xla_cpu_enable_fast_min_max", ON_CPU, AS_BOOL, false},
};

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

static Text device_assignment(int device_id) {
  enum { REPLICA_COUNT = 1, COMPUTATION_COUNT = 2, COMPUTATION_DEVICES = 3, DEVICE_IDS = 1 };
  Text assignment = {0}, devices = {0};
  put_number(&devices, DEVICE_IDS, device_id);
  put_number(&assignment, REPLICA_COUNT, 1);
  put_number(&assignment, COMPUTATION_COUNT, 1);
  put_message(&assignment, COMPUTATION_DEVICES, devices);
  return assignment;
}

static Text build_options(int device_id) {
  enum { DEVICE_ORDINAL = 1, NUM_REPLICAS = 4, NUM_PARTITIONS = 5, DEVICE_ASSIGNMENT = 9 };
  Text options = {0};
  put_number(&options, DEVICE_ORDINAL, -1); /* unset: the assignment decides */
  put_number(&options, NUM_REPLICAS, 1);
  put_number(&options, NUM_PARTITIONS, 1);
  put_message(&options, DEVICE_ASSIGNMENT, device_assignment(device_id));
  return options;
}

static Text override_entry(const struct Override *override) {
  enum { KEY = 1, VALUE = 2 };
  Text entry = {0}, value = {0};
  if (override->field == AS_STRING)
    put_bytes(&value, AS_STRING, override->string, strlen(override->string));
  else
    put_number(&value, override->field, override->number);
  put_bytes(&entry, KEY, override->name, strlen(override->name));
  put_message(&entry, VALUE, value);
  return entry;
}

TtStatus options_encode(bool is_cpu, int device_id, const char *text, CompileOptions *out_options) {
  enum { EXECUTABLE_BUILD_OPTIONS = 3, ENV_OPTION_OVERRIDES = 7 };
  (void)text;
  Scope scope = is_cpu ? ON_CPU : EVERYWHERE;
  Text options = {0};
  put_message(&options, EXECUTABLE_BUILD_OPTIONS, build_options(device_id));
  for (int i = 0; i < COUNT_OF(overrides); i++)
    if (overrides[i].scope <= scope)
      put_message(&options, ENV_OPTION_OVERRIDES, override_entry(&overrides[i]));
  out_options->size = (size_t)options.characters.count;
  return text_finish(&options, &out_options->bytes);
}
