/* Small hand-written programs, and helpers to run them on a device. */
#ifndef TT_TESTS_PROGRAMS_H
#define TT_TESTS_PROGRAMS_H

#include <stdlib.h>

#include "check.h"
#include "runtime/runtime.h"

#define ADD_PROGRAM(attributes)                   \
  "func.func @main(%a: tensor<4xf32> " attributes \
  ", %b: tensor<4xf32>) -> tensor<4xf32> {\n"     \
  "  %0 = stablehlo.add %a, %b : tensor<4xf32>\n" \
  "  return %0 : tensor<4xf32>\n}"
#define ADD ADD_PROGRAM("")
#define ADD_IN_PLACE ADD_PROGRAM("{tf.aliasing_output = 0 : i32}")

#define IOTA(type)                               \
  "func.func @main() -> tensor<" type            \
  "> {\n"                                        \
  "  %0 = stablehlo.iota dim = 0 : tensor<" type \
  ">\n"                                          \
  "  return %0 : tensor<" type ">\n}"

static inline Device *open_plugin(const char *path) {
  Device *device = NULL;
  if (!CHECK_OK(device_create(&(TtOptions){.plugin_path = path}, &device))) exit(check_summary());
  return device;
}

static inline TtStatus upload_four(Device *device, float value, Buffer **out_buffer) {
  float data[] = {value, value, value, value};
  return buffer_create(device, TT_F32, 1, (int64_t[]){4}, data, out_buffer);
}

static inline Buffer *four_of(Device *device, float value) {
  Buffer *buffer = NULL;
  CHECK_OK(upload_four(device, value, &buffer));
  return buffer;
}

static inline bool holds_four_of(Device *device, Buffer *buffer, float value) {
  float data[4] = {0};
  return CHECK_OK(buffer_read(device, buffer, data, sizeof data)) && data[0] == value &&
         data[1] == value && data[2] == value && data[3] == value;
}

/* Does not wait. */
static inline TtStatus run(Device *device, const char *text, Buffer *const *inputs, int input_count,
                           Buffer **out_outputs, Fence **out_done) {
  Executable *executable;
  Origin origin;
  TRY(executable_obtain(device, plain_module(text), &executable, &origin));
  TtStatus status = executable_launch(executable, inputs, input_count, out_outputs, out_done);
  executable_release(executable);
  return status;
}

#endif
