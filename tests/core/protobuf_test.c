/* The protobuf reader, and estimates from a hand-made module, whole and damaged. */
#include "base/protobuf.h"

#include "base/memory.h"
#include "base/text.h"
#include "check.h"
#include "runtime/offline/estimate.h"

#define BYTES(literal) ((Bytes){(literal), sizeof(literal) - 1})

static void test_fields(void) {
  /* 1: 300, 2: "hi", 3: four fixed bytes, 4: packed [1, 128], 4: -1 */
  Bytes message = BYTES(
      "\x08\xac\x02\x12\x02hi\x1d....\x22\x03\x01\x80\x01"
      "\x20\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01");
  CHECK(proto_is_whole(message));
  CHECK(proto_number(message, 1) == 300 && bytes_equal(proto_bytes(message, 2), "hi"));
  CHECK(proto_number(message, 9) == 0 && proto_bytes(message, 9).size == 0);
  ProtoWalk walk = proto_walk(message, 4);
  int64_t numbers[4], count = 0;
  while (count < 4 && proto_next_number(&walk, &numbers[count])) count++;
  CHECK(count == 3 && numbers[0] == 1 && numbers[1] == 128 && numbers[2] == -1);
  CHECK(!proto_is_whole(BYTES("\x12\x03hi")) && !proto_bytes(BYTES("\x12\x03hi"), 2).data);
  CHECK(!proto_is_whole(BYTES("\x08\x80")) && !proto_is_whole(BYTES("\x0b")));
  CHECK(!proto_is_whole(BYTES("\x12\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01")));
}

static void append_field(Text *message, const char *tag, const char *bytes, size_t size) {
  text_append(message, tag);
  if (size > 127) text_format(message, "%c", (int)(size & 127) | 128);
  text_format(message, "%c", (int)(size > 127 ? size >> 7 : size));
  text_append_bytes(message, bytes, size);
}

/* Puts the message inside another, as its only field. */
static void wrap(Text *message, const char *tag) {
  Text outer = {0};
  append_field(&outer, tag, message->characters.items, (size_t)message->characters.count);
  text_deinitialize(message);
  *message = outer;
}

/* One tanh that makes f32[1 << 20], with the compiler's estimate. */
static Text module_with_cycles(const char *cycles) {
  static const char shape[] = "\x10\x0b\x1a\x03\x80\x80\x40";
  char config[64];
  int size = snprintf(config, sizeof config, "{\"estimated_cycles\":\"%s\"}", cycles);
  Text text = {0};
  append_field(&text, "\x12", "tanh", 4);
  append_field(&text, "\x1a", shape, sizeof shape - 1);
  append_field(&text, "\xda\x02", config, (size_t)size);
  wrap(&text, "\x12");
  wrap(&text, "\x1a");
  wrap(&text, "\x0a");
  return text;
}

static double cycles_given(const char *cycles) {
  Text module = module_with_cycles(cycles);
  TtEstimate estimate = {.flops = -1, .bytes_accessed = -1};
  CHECK_OK(estimate_work((Bytes){module.characters.items, (size_t)module.characters.count},
                         chip_of(TPU_V5E), &estimate));
  text_deinitialize(&module);
  return estimate.cycles;
}

static void test_cycles(void) {
  CHECK(cycles_given("50000") == 50000);
  CHECK(cycles_given("5") == 7682); /* 4 MiB at 819 GB/s and 1.5 GHz */
  CHECK(cycles_given("9223372036854775807") < 0);
  CHECK(cycles_given("") < 0);
}

/* A call with no figure and a floor of 7,682 cycles, beside an op of a million. */
static TtEstimate estimate_beside_call(const char *target) {
  static const char shape[] = "\x10\x0b\x1a\x03\x80\x80\x40";
  static const char config[] = "{\"estimated_cycles\":\"1000000\"}";
  Text module = {0}, call = {0};
  append_field(&module, "\x12", "tanh", 4);
  append_field(&module, "\xda\x02", config, sizeof config - 1);
  wrap(&module, "\x12");
  append_field(&call, "\x12", "custom-call", strlen("custom-call"));
  append_field(&call, "\x1a", shape, sizeof shape - 1);
  append_field(&call, "\xe2\x01", target, strlen(target));
  text_append(&call, "\x98\x02\x01"); /* its id */
  append_field(&module, "\x12", call.characters.items, (size_t)call.characters.count);
  wrap(&module, "\x1a");
  wrap(&module, "\x0a");
  TtEstimate estimate = {.flops = -1, .bytes_accessed = -1};
  CHECK_OK(estimate_work((Bytes){module.characters.items, (size_t)module.characters.count},
                         chip_of(TPU_V5E), &estimate));
  text_deinitialize(&call);
  text_deinitialize(&module);
  return estimate;
}

static void test_a_mosaic_kernel_is_never_negligible(void) {
  TtEstimate other = estimate_beside_call("Other");
  TtEstimate mosaic = estimate_beside_call("tpu_custom_call");
  CHECK(other.cycles == 1007682);
  CHECK(mosaic.cycles < 0 && mosaic.seconds < 0 && mosaic.least_seconds == other.least_seconds);
}

/* Each copy is a block of its own size, so the sanitizers see any read past its end. */
static TtStatus estimate_damaged(const Text *module, size_t size, size_t changed) {
  char *copy = memcpy(memory_allocate(size), module->characters.items, size);
  if (changed < size) copy[changed] = (char)~copy[changed];
  TtStatus status = estimate_work((Bytes){copy, size}, chip_of(TPU_V5E), &(TtEstimate){0});
  memory_free(copy);
  return status;
}

static void test_damaged_modules(void) {
  Text module = module_with_cycles("50000");
  size_t size = (size_t)module.characters.count;
  for (size_t i = 0; i < size; i++) {
    CHECK_FAILS(estimate_damaged(&module, i, size), TT_RUNTIME_ERROR, "malformed");
    tt_status_free(estimate_damaged(&module, size, i));
  }
  text_deinitialize(&module);
}

/* Each computation calls the one before it `calls` times. */
static TtStatus estimate_nested(int depth, int calls) {
  Text module = {0};
  for (int id = 0; id <= depth; id++) {
    Text computation = {0};
    append_field(&computation, "\x12", "call", 4);
    for (int i = 0; id && i < calls; i++)
      text_append_bytes(&computation, (char[]){'\xb0', '\x02', (char)(id - 1)}, 3);
    wrap(&computation, "\x12");
    text_append_bytes(&computation, (char[]){'\x28', (char)id}, 2);
    append_field(&module, "\x1a", computation.characters.items,
                 (size_t)computation.characters.count);
    text_deinitialize(&computation);
  }
  text_append_bytes(&module, (char[]){'\x30', (char)depth}, 2);
  wrap(&module, "\x0a");
  size_t size = (size_t)module.characters.count;
  TtStatus status = estimate_damaged(&module, size, size);
  text_deinitialize(&module);
  return status;
}

static void test_limits(void) {
  CHECK_OK(estimate_nested(64, 1));
  CHECK_FAILS(estimate_nested(65, 1), TT_RUNTIME_ERROR, "nest 65 deep");
  CHECK_OK(estimate_nested(8, 2));
  CHECK_FAILS(estimate_nested(60, 2), TT_RUNTIME_ERROR, "too large to price");
}

int main(void) {
  test_fields();
  test_cycles();
  test_a_mosaic_kernel_is_never_negligible();
  test_damaged_modules();
  test_limits();
  return check_summary();
}
