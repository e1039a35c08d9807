/* Buffers, launches and the cache, on the CPU plugin and on the strict one. */
#include "runtime/pjrt/device.h"

#include <math.h>

#include "base/text.h"
#include "programs.h"
#include "runtime/cpu/memory_pool.h"

static void test_round_trips(Device *device) {
  for (DType dtype = TT_BOOL; dtype < TT_DTYPE_COUNT; dtype++) {
    unsigned char sent[6 * 16], received[sizeof sent] = {0};
    size_t bytes = 6 * (size_t)dtype_bytes(dtype);
    for (size_t i = 0; i < bytes; i++) sent[i] = dtype == TT_BOOL ? i % 2 : (unsigned char)(i + 1);
    Buffer *buffer;
    if (!CHECK_OK(buffer_create(device, dtype, 2, (int64_t[]){2, 3}, sent, &buffer))) continue;
    CHECK_OK(buffer_read(device, buffer, received, bytes));
    CHECK(memcmp(sent, received, bytes) == 0);
    buffer_release(device, buffer);
  }
}

/* A launch checks its inputs' types, so this shows that each dtype has the right PJRT type. */
static void test_every_dtype_is_an_argument(Device *device) {
  Text text = {0};
  Buffer *inputs[TT_DTYPE_COUNT];
  int count = 0;
  text_append(&text, "func.func @main(");
  for (DType dtype = TT_BOOL; dtype < TT_DTYPE_COUNT; dtype++) {
    text_format(&text, "%s%%a%d: tensor<%s>", count ? ", " : "", count, dtype_mlir_name(dtype));
    CHECK_OK(buffer_create(device, dtype, 0, NULL, (char[16]){0}, &inputs[count++]));
  }
  text_append(&text, ") { return }");
  char *program;
  Fence *done;
  CHECK_OK(text_finish(&text, &program));
  if (CHECK_OK(run(device, program, inputs, count, NULL, &done))) {
    CHECK_OK(fence_wait(device, done));
    fence_release(device, done);
  }
  memory_free(program);
  while (count) buffer_release(device, inputs[--count]);
}

static void test_empty_buffers_and_no_inputs(Device *device) {
  Buffer *empty, *same, *counted;
  CHECK_OK(buffer_create(device, TT_F32, 2, (int64_t[]){3, 0}, NULL, &empty));
  CHECK_OK(run(device,
               "func.func @main(%a: tensor<3x0xf32>) -> tensor<3x0xf32> {"
               " return %a : tensor<3x0xf32> }",
               &empty, 1, &same, NULL));
  CHECK_OK(buffer_read(device, same, NULL, 0));
  int32_t numbers[3];
  CHECK_OK(run(device, IOTA("3xi32"), NULL, 0, &counted, NULL));
  CHECK_OK(buffer_read(device, counted, numbers, sizeof numbers));
  CHECK(numbers[0] == 0 && numbers[2] == 2);
  buffer_release(device, empty);
  buffer_release(device, same);
  buffer_release(device, counted);
}

static void test_results_are_row_major(Device *device) {
  static const char transpose[] =
      "func.func @main(%a: tensor<2x3xi8>) -> tensor<3x2xi8> {\n"
      "  %0 = stablehlo.transpose %a, dims = [1, 0] : (tensor<2x3xi8>) -> tensor<3x2xi8>\n"
      "  return %0 : tensor<3x2xi8>\n}";
  Buffer *input, *output;
  char data[] = "abcdef";
  CHECK_OK(buffer_create(device, TT_I8, 2, (int64_t[]){2, 3}, data, &input));
  data[0] = 'z';
  CHECK_OK(run(device, transpose, &input, 1, &output, NULL));
  buffer_release(device, input);
  CHECK_OK(buffer_read(device, output, data, 6));
  CHECK(strcmp(data, "adbecf") == 0);
  buffer_release(device, output);
}

static void test_options_keep_nan_and_roundings(Device *device) {
  static const char program[] =
      "func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {\n"
      "  %0 = stablehlo.maximum %a, %b : tensor<4xf32>\n"
      "  %1 = stablehlo.convert %b : (tensor<4xf32>) -> tensor<4xbf16>\n"
      "  %2 = stablehlo.convert %1 : (tensor<4xbf16>) -> tensor<4xf32>\n"
      "  %3 = stablehlo.maximum %b, %0 : tensor<4xf32>\n"
      "  return %3, %2 : tensor<4xf32>, tensor<4xf32>\n}";
  Buffer *inputs[] = {four_of(device, NAN), four_of(device, 1.001F)}, *outputs[2];
  float largest[4];
  CHECK_OK(run(device, program, inputs, 2, outputs, NULL));
  CHECK_OK(buffer_read(device, outputs[0], largest, sizeof largest));
  CHECK(isnan(largest[0]));
  CHECK(holds_four_of(device, outputs[1], 1));
  for (int i = 0; i < 2; i++) {
    buffer_release(device, inputs[i]);
    buffer_release(device, outputs[i]);
  }
}

static void test_failures_leave_the_device_working(Device *device) {
  Buffer *inputs[] = {four_of(device, 1), four_of(device, 2)}, *output;
  CHECK_FAILS(run(device, "nonsense", NULL, 0, &output, NULL), TT_RUNTIME_ERROR, "not compile");
  CHECK_FAILS(run(device, ADD, inputs, 1, &output, NULL), TT_RUNTIME_ERROR, "");
  CHECK_FAILS(buffer_create(device, TT_F32, 1, (int64_t[]){1LL << 42}, "", &output),
              TT_OUT_OF_MEMORY, "allocate");
  CHECK_FAILS(buffer_create(device, TT_F32, 2, (int64_t[]){1LL << 62, 1LL << 62}, "", &output),
              TT_OUT_OF_MEMORY, "allocate");
  CHECK_FAILS(run(device, IOTA("4000000000000xf32"), NULL, 0, &output, NULL), TT_OUT_OF_MEMORY,
              "allocate");
  CHECK_OK(run(device, ADD_IN_PLACE, inputs, 2, &output, NULL));
  CHECK(!buffer_is_alive(device, inputs[0]) && buffer_is_alive(device, inputs[1]));
  CHECK(holds_four_of(device, output, 3));
  buffer_release(device, inputs[0]);
  buffer_release(device, inputs[1]);
  buffer_release(device, output);
}

static Origin origin_of(Device *device, const char *text) {
  Executable *executable = NULL;
  Origin origin;
  CHECK_OK(executable_obtain(device, plain_module(text), &executable, &origin));
  executable_release(executable);
  return origin;
}

static bool is_new(Device *device, Module module) {
  Executable *executable = NULL;
  bool was_missing = false;
  CHECK_OK(executable_request(device, &module, &executable, &was_missing));
  CHECK_OK(executable_await(executable, ""));
  executable_release(executable);
  return was_missing;
}

static void test_one_text_with_other_options_is_another_program(Device *device) {
  device_clear_executables(device);
  Module plain = plain_module(ADD), light = {plain.text, .is_quick = true};
  Module placed = {plain.text, .devices = &(int64_t){0}, .device_count = 1};
  CHECK(is_new(device, plain) && is_new(device, light) && is_new(device, placed));
  CHECK(!is_new(device, plain) && !is_new(device, light) && !is_new(device, placed));
}

static void test_cache(Device *device) {
  device_clear_executables(device);
  Executable *held;
  Origin origin;
  CHECK_OK(executable_obtain(device, plain_module(ADD), &held, &origin));
  CHECK(origin == ORIGIN_COMPILER && origin_of(device, ADD) == ORIGIN_MEMORY);
  /* A text that fills the cache pushes all else out, but not from under those who hold it. */
  size_t size = (size_t)8 << 20;
  char *padded = memory_zeroed(size + 1);
  memcpy(memset(padded, ' ', size), ADD, sizeof ADD - 1);
  CHECK(origin_of(device, padded) == ORIGIN_COMPILER);
  CHECK(origin_of(device, padded) == ORIGIN_MEMORY);
  CHECK(origin_of(device, ADD) == ORIGIN_COMPILER);
  memory_free(padded);
  Buffer *one = four_of(device, 1), *sum;
  CHECK_OK(executable_launch(held, (Buffer *[]){one, one}, 2, &sum, NULL));
  executable_release(held);
  CHECK(holds_four_of(device, sum, 2));
  buffer_release(device, one);
  buffer_release(device, sum);
}

static void upload_and_release(Device *device, const char *data, int64_t bytes) {
  Buffer *buffer;
  if (CHECK_OK(buffer_create(device, TT_U8, 1, &bytes, data, &buffer)))
    buffer_release(device, buffer);
}

static void test_large_blocks_are_recycled(Device *device) {
  enum { MIB = 1 << 20 };
  char *data = memory_zeroed((size_t)48 * MIB);
  device_clear_executables(device);
  upload_and_release(device, data, MIB);
  CHECK(memory_pool_idle_bytes() == 0);
  for (int i = 0; i < 3; i++) upload_and_release(device, data, (int64_t)(40 - i) * MIB);
  CHECK(memory_pool_idle_bytes() / MIB == 40);
  upload_and_release(device, data, (int64_t)48 * MIB);
  CHECK(memory_pool_idle_bytes() / MIB == 48);
  device_clear_executables(device);
  CHECK(memory_pool_idle_bytes() == 0);
  memory_free(data);
}

static void *count_up(void *device) {
  Buffer *inputs[] = {four_of(device, 0), four_of(device, 1)};
  bool is_right = true;
  for (int i = 1; i <= 200 && is_right; i++) {
    Buffer *sum;
    if (run(device, ADD_IN_PLACE, inputs, 2, &sum, NULL)) abort();
    buffer_release(device, inputs[0]);
    inputs[0] = sum;
    if (i % 50 == 0) is_right = holds_four_of(device, sum, (float)i);
  }
  CHECK(is_right);
  buffer_release(device, inputs[0]);
  buffer_release(device, inputs[1]);
  return NULL;
}

static void test_threads(Device *device) {
  device_clear_executables(device);
  pthread_t threads[3];
  for (int i = 0; i < COUNT_OF(threads); i++) pthread_create(&threads[i], NULL, count_up, device);
  for (int i = 0; i < COUNT_OF(threads); i++) pthread_join(threads[i], NULL);
}

static void test_plugin(const char *path, bool has_raw_pointers) {
  Device *device = open_plugin(path);
  const TtDeviceInfo *info = device_info(device);
  CHECK(strcmp(info->platform, "cpu") == 0 && info->api_minor > 0 && info->memory_bytes > 0);
  CHECK(device->has_raw_pointers == has_raw_pointers);
  test_round_trips(device);
  test_every_dtype_is_an_argument(device);
  test_empty_buffers_and_no_inputs(device);
  test_results_are_row_major(device);
  test_options_keep_nan_and_roundings(device);
  test_failures_leave_the_device_working(device);
  test_cache(device);
  test_one_text_with_other_options_is_another_program(device);
  if (has_raw_pointers) test_large_blocks_are_recycled(device);
  test_threads(device);
  device_release(device);
}

int main(void) {
  test_plugin(CPU_PLUGIN_PATH, true);
  test_plugin(STRICT_PLUGIN_PATH, false);
  return check_summary();
}
