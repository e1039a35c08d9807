/* The strict plugin keeps its promises, and the runtime survives each failure that it injects. */
#include "strict_plugin.h"

#include "programs.h"

static bool nothing_is_alive(void) {
  return !strict_plugin_live_buffers() && !strict_plugin_live_events() &&
         !strict_plugin_live_executables() && !strict_plugin_bytes_in_use();
}

static void test_work_completes_late_and_in_order(Device *device) {
  Buffer *one = four_of(device, 1), *sums[3];
  Fence *fences[3];
  for (int i = 0; i < 3; i++)
    CHECK_OK(run(device, ADD, (Buffer *[]){one, one}, 2, &sums[i], &fences[i]));
  CHECK_OK(fence_wait(device, fences[1]));
  CHECK(fence_is_ready(device, fences[0]));
  CHECK(!fence_is_ready(device, fences[2]));
  while (!fence_is_ready(device, fences[2])) continue;
  for (int i = 0; i < 3; i++) {
    CHECK(holds_four_of(device, sums[i], 2));
    fence_release(device, fences[i]);
    buffer_release(device, sums[i]);
  }
  buffer_release(device, one);
}

static void test_donated_buffers_die(Device *device) {
  Buffer *inputs[] = {four_of(device, 1), four_of(device, 2)}, *sum, *unused;
  CHECK_FAILS(run(device, ADD_IN_PLACE, (Buffer *[]){inputs[0], inputs[0]}, 2, &unused, NULL),
              TT_RUNTIME_ERROR, "donat");
  CHECK_OK(run(device, ADD_IN_PLACE, inputs, 2, &sum, NULL));
  CHECK(strict_plugin_bytes_in_use() == 32);
  CHECK_FAILS(run(device, ADD, inputs, 2, &unused, NULL), TT_RUNTIME_ERROR, "donated");
  CHECK_FAILS(buffer_read(device, inputs[0], (float[4]){0}, 16), TT_RUNTIME_ERROR, "donated");
  buffer_release(device, inputs[0]);
  buffer_release(device, inputs[1]);
  buffer_release(device, sum);
}

static void test_memory_limit(Device *device) {
  strict_plugin_set_memory_limit(40);
  Buffer *inputs[] = {four_of(device, 1), four_of(device, 2)}, *sum;
  CHECK_FAILS(upload_four(device, 3, &sum), TT_OUT_OF_MEMORY, "16 bytes, with 32 of 40");
  CHECK_FAILS(run(device, ADD, inputs, 2, &sum, NULL), TT_OUT_OF_MEMORY, "16 bytes");
  CHECK_OK(run(device, ADD_IN_PLACE, inputs, 2, &sum, NULL));
  CHECK(holds_four_of(device, sum, 3));
  buffer_release(device, inputs[0]);
  buffer_release(device, inputs[1]);
  buffer_release(device, sum);
  strict_plugin_set_memory_limit(1 << 20);
}

static void test_failed_launches(Device *device) {
  Buffer *inputs[] = {four_of(device, 1), four_of(device, 2)}, *sum, *next;
  Fence *done;
  CHECK(!strict_plugin_fail_call(1, "nonsense"));
  strict_plugin_fail_call(1, "execute");
  CHECK_FAILS(run(device, ADD_IN_PLACE, inputs, 2, &sum, &done), TT_RUNTIME_ERROR, "injected");
  CHECK(buffer_is_alive(device, inputs[0]));
  strict_plugin_fail_call(1, "completion");
  CHECK_OK(run(device, ADD_IN_PLACE, inputs, 2, &sum, &done));
  CHECK_OK(run(device, ADD, (Buffer *[]){sum, sum}, 2, &next, NULL));
  CHECK_FAILS(fence_wait(device, done), TT_RUNTIME_ERROR, "injected");
  CHECK_FAILS(buffer_read(device, next, (float[4]){0}, 16), TT_RUNTIME_ERROR, "injected");
  CHECK(holds_four_of(device, inputs[1], 2));
  fence_release(device, done);
  Buffer *all[] = {inputs[0], inputs[1], sum, next};
  for (int i = 0; i < COUNT_OF(all); i++) buffer_release(device, all[i]);
}

static TtStatus open_and_add(float *out_sum) {
  Device *device;
  TRY(device_create(&(TtOptions){.plugin_path = STRICT_PLUGIN_PATH}, &device));
  Buffer *one = NULL, *sum = NULL;
  Fence *done = NULL;
  TtStatus status = upload_four(device, 1, &one);
  if (!status) status = run(device, ADD, (Buffer *[]){one, one}, 2, &sum, &done);
  if (!status) status = fence_wait(device, done);
  if (!status) status = buffer_read(device, sum, out_sum, 4 * sizeof *out_sum);
  fence_release(device, done);
  buffer_release(device, one);
  buffer_release(device, sum);
  device_release(device);
  return status;
}

static void test_each_call_failing_in_turn(void) {
  for (int n = 1;; n++) {
    float sum[4] = {0};
    strict_plugin_fail_call(n, NULL);
    TtStatus status = open_and_add(sum);
    CHECK(nothing_is_alive());
    if (!strict_plugin_failure_fired()) {
      CHECK(CHECK_OK(status) && sum[3] == 2 && n > 10);
      return;
    }
    CHECK_FAILS(status, TT_RUNTIME_ERROR, "injected failure");
  }
}

int main(void) {
  setenv("STRICT_PLUGIN_MEMORY_BYTES", "1048576", 1);
  setenv("STRICT_PLUGIN_FAIL", "open:1", 1);
  Device *device;
  CHECK_FAILS(device_create(&(TtOptions){.plugin_path = STRICT_PLUGIN_PATH}, &device),
              TT_RUNTIME_ERROR, "could not open its device: strict plugin: injected failure");
  device = open_plugin(STRICT_PLUGIN_PATH);
  CHECK(device_info(device)->memory_bytes == 1 << 20);
  test_work_completes_late_and_in_order(device);
  test_donated_buffers_die(device);
  test_memory_limit(device);
  test_failed_launches(device);
  device_release(device);
  CHECK(nothing_is_alive());
  test_each_call_failing_in_turn();
  return check_summary();
}
