/* The engine through its public header, on the strict plugin, so that sanitizers see all of it. */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "engine_calls.h"

/* ---- In every mode ---- */

static void test_storages(void) {
  Tensor zeros = unwritten(TT_F32, 2), x = ramp(4), copy = unwritten(TT_F32, 4);
  CHECK(HOLDS(&zeros, float, 0, 0));
  CHECK(tt_storage_find(tt_storage_address(x.storage), 16) == x.storage);
  CHECK(tt_storage_find((char *)tt_storage_address(x.storage) + 4, 12) == x.storage);
  CHECK(!tt_storage_find((char *)tt_storage_address(x.storage) + 4, 16));
  tt_storage_share(copy.storage, x.storage);
  CHECK_OK(add_in_place(&x, number(1)));
  CHECK(HOLDS(&x, float, 1, 2, 3, 4));
  CHECK(HOLDS(&copy, float, 0, 1, 2, 3));
  CHECK_OK(tt_storage_resize(x.storage, 20));
  CHECK(HOLDS(&x, float, 1, 2, 3, 4, 0));
  CHECK_OK(tt_storage_resize(x.storage, 8));
  CHECK(HOLDS(&x, float, 1, 2));
  CHECK_FAILS(add_in_place(&x, number(1)), TT_RUNTIME_ERROR, "out of bounds for its storage");
  CHECK_OK(tt_storage_write(zeros.storage, TT_U8, 1, (int64_t[]){8}, (float[]){5, 6}));
  CHECK_OK(tt_storage_retype(zeros.storage, TT_F32, 1, zeros.sizes));
  CHECK(HOLDS(&zeros, float, 5, 6));
  release(&zeros);
  release(&x);
  release(&copy);
}

static void test_storages_that_others_hold(void) {
  Tensor x = ramp(2), copy = ramp(2);
  int descriptor = -1;
  CHECK_OK(tt_storage_send(x.storage, &descriptor));
  tt_storage_receive(copy.storage, descriptor);
  CHECK_FAILS(add_in_place(&x, number(1)), TT_RUNTIME_ERROR, "another process");
  CHECK_FAILS(tt_storage_resize(copy.storage, 0), TT_RUNTIME_ERROR, "another process");
  release(&copy);
  CHECK(!tt_storage_is_held_elsewhere(x.storage));
  CHECK_OK(add_in_place(&x, number(1)));
  CHECK(HOLDS(&x, float, 1, 2));
  release(&x);
}

static void test_writes_through_views(void) {
  Tensor x = ramp(6), odd = view(&x, 1, 3, 2), head = view(&x, 0, 3, 1), next = view(&x, 1, 3, 1);
  Tensor transposed = {x.storage, TT_F32, 2, {3, 2}, {1, 3}}, expanded = view(&x, 0, 3, 0), sum;
  CHECK_OK(add_in_place(&odd, number(10)));
  CHECK_OK(add(&transposed, number(1), &sum));
  CHECK_FAILS(add_in_place(&head, tensor(&next)), TT_RUNTIME_ERROR, "single memory location");
  CHECK_FAILS(add_in_place(&expanded, number(1)), TT_RUNTIME_ERROR, "single memory location");
  CHECK_FAILS(add_in_place(&x, tensor(&head)), TT_RUNTIME_ERROR, "must match");
  CHECK(sum.strides[0] == 1 && sum.strides[1] == 3 && HOLDS(&sum, float, 1, 12, 3, 14, 5, 16));
  CHECK(HOLDS(&x, float, 0, 11, 2, 13, 4, 15));
  release(&x);
  release(&sum);
}

static void test_out_is_resized_first(void) {
  Tensor x = ramp(4), out = unwritten(TT_F32, 0);
  TtArg args[] = {tensor(&x), number(2), number(1), tensor(&out)};
  TtCall request = call_of(ADD_OUT, args);
  TtResults results;
  CHECK_OK(tt_call(&request, &results));
  CHECK(results.must_resize && results.items[0].kind == TT_RESULT_RESIZE);
  CHECK(results.items[0].index == 1);
  out.sizes[0] = results.items[0].tensor.sizes[0];
  CHECK_OK(tt_storage_resize(out.storage, 4 * out.sizes[0]));
  CHECK_OK(tt_call(&request, &results));
  CHECK(!results.must_resize && results.items[0].kind == TT_RESULT_ARG);
  CHECK(HOLDS(&out, float, 2, 3, 4, 5));
  release(&x);
  release(&out);
}

static void test_sizes_are_read_back(void) {
  Tensor x = ramp(4), found;
  CHECK_OK(call(NONZERO, (TtArg[]){tensor(&x)}, &found));
  CHECK(found.sizes[0] == 3 && HOLDS(&found, int64_t, 1, 2, 3));
  release(&found);
  CHECK_OK(add_in_place(&x, number(1)));
  CHECK_OK(call(NONZERO, (TtArg[]){tensor(&x)}, &found));
  CHECK(found.sizes[0] == 4 && HOLDS(&found, int64_t, 0, 1, 2, 3));
  release(&x);
  release(&found);
}

static void test_a_device_check_is_reported_once(void) {
  Tensor x = ramp(4), index = unwritten(TT_I64, 2), picked = {0};
  CHECK_OK(upload(&index, (int64_t[]){1, 4}));
  TtStatus status = pick(&x, &index, &picked);
  CHECK((status != NULL) == (tt_mode() == TT_MODE_DEBUG));
  release(&picked);
  CHECK_FAILS(status ? status : tt_synchronize(), TT_INDEX_ERROR, "index_select");
  CHECK_OK(upload(&index, (int64_t[]){3, 1}));
  CHECK_OK(pick(&x, &index, &picked));
  CHECK(HOLDS(&picked, float, 3, 1));
  release(&x);
  release(&index);
  release(&picked);
}

static void test_a_seed_repeats(void) {
  Tensor x = unwritten(TT_F32, 4);
  float draws[3][4];
  for (int i = 0; i < 3; i++) {
    if (i != 1) generator = (TtRandom){.seed = 7};
    CHECK_OK(call(UNIFORM_IN_PLACE, (TtArg[]){tensor(&x), number(0), number(1)}, NULL));
    CHECK_OK(tt_storage_read(x.storage, draws[i]));
  }
  for (int i = 0; i < 4; i++) CHECK(draws[0][i] != draws[1][i] && draws[0][i] == draws[2][i]);
  release(&x);
}

static void test_launches_follow_the_mode(void) {
  Tensor x = ramp(4);
  for (int step = 0; step < 3; step++) {
    tt_reset_stats();
    for (int i = 0; i < 3; i++) CHECK_OK(add_in_place(&x, number(step + i)));
    CHECK_OK(tt_end_step());
    CHECK(stats().launches == (tt_mode() == TT_MODE_FUSED ? 1 : 3));
    CHECK(!step || !stats().compiles);
  }
  for (bool is_idle = false; !is_idle && CHECK_OK(tt_poll(&is_idle));) usleep(100);
  CHECK(HOLDS(&x, float, 18, 19, 20, 21));
  release(&x);
}

/* ---- In Fused ---- */

/* Teaches the op with no rule to add 1 to its argument, and to return twice the outcome. */
static void trace_the_op(const Tensor *x, Tensor *out_escaped) {
  TtArg args[] = {tensor(x)};
  TtCall request = call_of(NO_RULE, args);
  Tensor stand_in = *x;
  TtTrace *trace = NULL;
  CHECK_OK(tt_trace_begin(&request, 0, &stand_in.storage, &trace));
  CHECK_FAILS(tt_storage_read(stand_in.storage, (float[4]){0}), TT_DECLINED, "reads a value");
  CHECK(tt_is_tracing() && tt_trace_abandon(trace));
  release(&stand_in);

  CHECK_OK(tt_trace_begin(&request, 0, &stand_in.storage, &trace));
  CHECK_FAILS(add_in_place(x, number(1)), TT_DECLINED, "not among its arguments");
  CHECK_FAILS(tt_trace_end(trace, NULL, 0), TT_DECLINED, "not among its arguments");
  release(&stand_in);

  CHECK_OK(tt_trace_begin(&request, 0, &stand_in.storage, &trace));
  Tensor ones = unwritten(TT_F32, 4);
  CHECK_OK(upload(&ones, (float[]){1, 1, 1, 1}));
  CHECK_OK(add_in_place(&stand_in, tensor(&ones)));
  CHECK_OK(add(&stand_in, tensor(&stand_in), out_escaped));
  CHECK_OK(tt_trace_end(trace, (TtArg[]){tensor(out_escaped)}, 1));
  release(&stand_in);
  release(&ones);
}

static void test_traces(void) {
  Tensor x = ramp(4), escaped, result;
  CHECK_FAILS(call(NO_RULE, (TtArg[]){tensor(&x)}, &result), TT_DECLINED, "no rule");
  trace_the_op(&x, &escaped);
  CHECK(!tt_is_tracing() && HOLDS(&x, float, 0, 1, 2, 3));
  CHECK_FAILS(add_in_place(&escaped, number(1)), TT_RUNTIME_ERROR, "only stood in");
  CHECK_OK(call(NO_RULE, (TtArg[]){tensor(&x)}, &result));
  CHECK(HOLDS(&result, float, 2, 4, 6, 8) && HOLDS(&x, float, 1, 2, 3, 4));
  release(&x);
  release(&escaped);
  release(&result);
}

static void test_a_lent_tensor_stands_in_for_itself(void) {
  Tensor x = ramp(5), other = ramp(5);
  TtArg args[] = {tensor(&x)};
  TtCall request = call_of(NO_RULE, args);
  TtStorage *stand_in = x.storage;
  TtTrace *trace = NULL;
  CHECK_OK(tt_trace_begin(&request, 1, &stand_in, &trace));
  CHECK(!stand_in);
  CHECK_OK(add_in_place(&x, number(10)));
  CHECK_OK(tt_trace_end(trace, NULL, 0));
  CHECK_OK(call(NO_RULE, (TtArg[]){tensor(&other)}, NULL));
  CHECK(HOLDS(&x, float, 0, 1, 2, 3, 4) && HOLDS(&other, float, 10, 11, 12, 13, 14));
  release(&x);
  release(&other);
}

static void test_a_loop_is_cut_into_one_program(void) {
  Tensor x = ramp(2);
  tt_reset_stats();
  for (int i = 0; i < 1024; i++) CHECK_OK(add_in_place(&x, number(1)));
  CHECK(stats().cuts[TT_CUT_LOOP] >= 6 && stats().compiles == 1);
  CHECK(HOLDS(&x, float, 1024, 1025));
  release(&x);
}

static void test_moving_offsets_stop_compiling(void) {
  Tensor x = ramp(6);
  for (int i = 0; i < 6; i++) {
    Tensor element = view(&x, i, 1, 1);
    if (i == 2) tt_reset_stats();
    CHECK_OK(add_in_place(&element, number(i)));
    CHECK_OK(tt_end_step());
  }
  CHECK(!stats().compiles && HOLDS(&x, float, 0, 2, 4, 6, 8, 10));
  release(&x);
}

static void test_many_lengths_share_a_bounded_program(void) {
  tt_set_bounding(TT_BOUNDING_AUTO);
  for (int length = 30; length > 20; length--) {
    if (length == 28) tt_reset_stats();
    Tensor x = ramp(length), tail = view(&x, length - 3, 3, 1), total;
    CHECK_OK(add_in_place(&tail, number(100)));
    CHECK_OK(call(SUM, (TtArg[]){tensor(&x)}, &total));
    CHECK(HOLDS(&total, float, (float)(length * (length - 1)) / 2 + 300));
    float data[MAX_ELEMENTS];
    CHECK_OK(tt_storage_read(x.storage, data));
    for (int i = 0; i < length; i++) CHECK(data[i] == (float)(i < length - 3 ? i : i + 100));
    release(&x);
    release(&total);
  }
  CHECK(!stats().compiles);
  tt_set_bounding(TT_BOUNDING_OFF);
}

static void test_a_captured_program_outlives_the_caches(void) {
  Tensor x = ramp(4);
  TtCapture *capture = NULL;
  CHECK_OK(tt_capture_begin(&capture));
  CHECK_OK(add_in_place(&x, number(1)));
  CHECK_OK(tt_capture_end(capture));
  CHECK(tt_capture_count(capture) == 1 && !tt_capture_program(capture, 1));
  TtProgram *program = tt_capture_program(capture, 0);
  tt_capture_release(capture);
  tt_clear_programs();
  char *text = NULL;
  CHECK_FAILS(tt_program_text(program, "v0-0", &text), TT_VALUE_ERROR, "v0-0");
  if (CHECK_OK(tt_program_text(program, "v6e-1", &text))) CHECK(strstr(text, "stablehlo.add"));
  tt_text_free(text);
  tt_program_release(program);
  release(&x);
}

static int logged_events;

static void count_event(int topic, const char *message) {
  logged_events += topic == TT_LOG_CUTS && strstr(message, "cut of");
}

/* Reading a size back gives up the lock in the middle of the call. */
static void test_no_logger_runs_inside_a_call(void) {
  Tensor x = ramp(4);
  TtArg args[] = {tensor(&x)};
  TtCall request = call_of(NONZERO, args);
  TtResults results;
  tt_set_logger(TT_LOG_CUTS | TT_LOG_COMPILES, count_event);
  CHECK_OK(tt_call(&request, &results));
  Tensor found = tensor_from(&results.items[0].tensor);
  CHECK(logged_events == 0);
  tt_deliver_log();
  CHECK(logged_events == 1);
  CHECK_OK(tt_synchronize());
  CHECK(logged_events == 2);
  tt_set_logger(0, NULL);
  release(&x);
  release(&found);
}

static void test_a_forked_child_is_refused(void) {
  Tensor x = ramp(4);
  pid_t child = fork();
  if (!child) {
    bool is_refused = CHECK_FAILS(add_in_place(&x, number(1)), TT_RUNTIME_ERROR, "forked");
    release(&x);
    _exit(!is_refused);
  }
  int outcome = -1;
  CHECK(waitpid(child, &outcome, 0) == child && outcome == 0);
  release(&x);
}

static void test_running_out_of_memory_spares_other_tensors(void) {
  Tensor x = ramp(4), wide = view(&x, 0, 1 << 20, 0), huge;
  CHECK_OK(add(&wide, number(1), &huge));
  CHECK_OK(add_in_place(&x, number(1)));
  CHECK_FAILS(tt_synchronize(), TT_OUT_OF_MEMORY, "add.Tensor(Float[1048576])");
  CHECK_FAILS(add_in_place(&huge, number(1)), TT_OUT_OF_MEMORY, "lost to an earlier error");
  CHECK(HOLDS(&x, float, 1, 2, 3, 4));
  release(&x);
  release(&huge);
}

static void run(void (*test)(void)) {
  test();
  CHECK_OK(tt_synchronize());
  CHECK(no_tensor_is_alive());
}

int main(void) {
  setenv("STRICT_PLUGIN_MEMORY_BYTES", "1048576", 1);
  CHECK_FAILS(tt_device_info(&(TtDeviceInfo){0}), TT_RUNTIME_ERROR, "not open");
  if (!CHECK_OK(tt_open(&(TtOptions){.plugin_path = STRICT_PLUGIN_PATH}))) return check_summary();
  create_ops();
  tt_set_bounding(TT_BOUNDING_OFF);
  for (int i = 0; i < LENGTH_OF(modes); i++) {
    CHECK_OK(tt_set_mode(modes[i]));
    run(test_storages);
    run(test_storages_that_others_hold);
    run(test_writes_through_views);
    run(test_out_is_resized_first);
    run(test_sizes_are_read_back);
    run(test_a_device_check_is_reported_once);
    run(test_a_seed_repeats);
    run(test_launches_follow_the_mode);
  }
  run(test_traces);
  run(test_a_lent_tensor_stands_in_for_itself);
  run(test_a_loop_is_cut_into_one_program);
  run(test_moving_offsets_stop_compiling);
  run(test_many_lengths_share_a_bounded_program);
  run(test_no_logger_runs_inside_a_call);
  run(test_a_captured_program_outlives_the_caches);
  run(test_a_forked_child_is_refused);
  run(test_running_out_of_memory_spares_other_tensors);
  release_ops();
  return check_summary();
}
