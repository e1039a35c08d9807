/* Compiling for TPUs with libtpu, and the estimates. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "programs.h"
#include "runtime/pjrt/plugin.h"

#define MATRIX "tensor<512x512xbf16>"
#define PRODUCT(left, right)                                                                       \
  "stablehlo.dot_general " left ", " right ", contracting_dims = [1] x [0] : (" MATRIX ", " MATRIX \
  ") -> " MATRIX "\n"

/* %NAME#1 is `start`, after `body` has made %NAME_y from %NAME_x `limit` times. */
#define LOOP(name, counter, limit, start, body)                                            \
  "%" name ":2 = stablehlo.while(%" name "_i = %zero, %" name "_x = " start ") : " counter \
  ", " MATRIX                                                                              \
  " cond {\n"                                                                              \
  "%go = stablehlo.compare LT, %" name "_i, " limit " : (" counter ", " counter            \
  ") -> tensor<i1>\n"                                                                      \
  "stablehlo.return %go : tensor<i1> } do {\n" body "%" name "_j = stablehlo.add %" name   \
  "_i, %one : " counter                                                                    \
  "\n"                                                                                     \
  "stablehlo.return %" name "_j, %" name "_y : " counter ", " MATRIX " }\n"

#define WITH_MATRICES(counter, body, result)                                        \
  "func.func @main(%a: " MATRIX ", %b: " MATRIX ", %given: " counter ") -> " MATRIX \
  " {\n"                                                                            \
  "%zero = stablehlo.constant dense<0> : " counter                                  \
  "\n"                                                                              \
  "%one = stablehlo.constant dense<1> : " counter                                   \
  "\n"                                                                              \
  "%fifty = stablehlo.constant dense<50> : " counter "\n" body "return " result " : " MATRIX "\n}"

#define I32 "tensor<i32>"
#define POWER(counter, limit, start) \
  LOOP("p", counter, limit, start, "%p_y = " PRODUCT("%p_x", "%b"))

static const double product_flops = 2.0 * 512 * 512 * 512;

static TtEstimate estimate_of(const char *text, const char *target) {
  TtEstimate estimate = {0};
  CHECK_OK(tt_compile_for(text, target, LIBTPU_PATH, &estimate));
  return estimate;
}

static bool is_about(double value, double wanted) {
  return value > 0.99 * wanted && value < 1.01 * wanted;
}

static void test_each_generation(void) {
  static const struct {
    const char *name;
    int64_t gibibytes;
  } targets[] = {{"v4-8", 32}, {"v5litepod-4", 16}, {"v5p-8", 95}, {"v6e-8", 32}, {"tpu7x-8", 96}};
  for (int i = 0; i < COUNT_OF(targets); i++) {
    TtEstimate estimate = estimate_of(ADD, targets[i].name);
    CHECK(estimate.memory_bytes == targets[i].gibibytes << 30);
    CHECK(estimate.flops == 4 && estimate.cycles > 0 && estimate.seconds > 0);
  }
}

static void test_a_product(void) {
  TtEstimate estimate = estimate_of(WITH_MATRICES(I32, "%c = " PRODUCT("%a", "%b"), "%c"), "v5e-1");
  int64_t matrix_bytes = (int64_t)512 * 512 * 2;
  CHECK(is_about(estimate.flops, product_flops));
  CHECK(estimate.output_bytes == matrix_bytes && estimate.argument_bytes >= 2 * matrix_bytes);
  CHECK(estimate.peak_bytes >= 3 * matrix_bytes);
  CHECK(estimate.seconds >= product_flops / 197e12);
  CHECK(estimate.seconds >= 3 * (double)matrix_bytes / 819e9);
}

static void check_trips(const char *text, double trips) {
  TtEstimate estimate = estimate_of(text, "v6e-1");
  CHECK(is_about(estimate.flops, trips * product_flops));
  CHECK(estimate.seconds >= trips * product_flops / 918e12);
  CHECK(estimate.bytes_accessed >= trips * 512 * 512 * 2);
}

static void test_loops_count_every_trip(void) {
  check_trips(WITH_MATRICES(I32, POWER(I32, "%fifty", "%a"), "%p#1"), 50);
  check_trips(WITH_MATRICES("tensor<i64>", POWER("tensor<i64>", "%fifty", "%a"), "%p#1"), 50);
  check_trips(
      WITH_MATRICES(I32,
                    LOOP("o", I32, "%fifty", "%a",
                         POWER(I32, "%fifty", "%o_x") "%o_y = stablehlo.abs %p#1 : " MATRIX "\n"),
                    "%o#1"),
      2500);
  TtEstimate open = estimate_of(WITH_MATRICES(I32, POWER(I32, "%given", "%a"), "%p#1"), "v6e-1");
  CHECK(open.flops < 0 && open.cycles < 0 && open.seconds < 0 && open.peak_bytes > 0);
}

/* The compiler gives no cycles for either. */
static void test_a_copy_has_a_price_and_a_sort_has_none(void) {
  TtEstimate copy = estimate_of(
      "func.func @main(%a: tensor<4096x1024xf32>) -> tensor<4096x1024xf32> {\n"
      "  return %a : tensor<4096x1024xf32>\n}",
      "v5e-1");
  CHECK(copy.flops == 0 && copy.seconds >= 2 * 4096 * 1024 * 4 / 819e9);
  TtEstimate sort = estimate_of(
      "func.func @main(%a: tensor<8x128xi32>) -> tensor<8x128xi32> {\n"
      "  %0 = \"stablehlo.sort\"(%a) ({ ^bb0(%x: tensor<i32>, %y: tensor<i32>):\n"
      "    %c = stablehlo.compare LT, %x, %y : (tensor<i32>, tensor<i32>) -> tensor<i1>\n"
      "    stablehlo.return %c : tensor<i1> }) {dimension = 1 : i64}\n"
      "    : (tensor<8x128xi32>) -> tensor<8x128xi32>\n"
      "  return %0 : tensor<8x128xi32>\n}",
      "v5e-1");
  CHECK(sort.cycles < 0 && sort.seconds < 0);
}

static void test_failures(void) {
  TtEstimate estimate;
  CHECK_FAILS(tt_compile_for("nonsense", "v6e-1", LIBTPU_PATH, &estimate), TT_RUNTIME_ERROR,
              "does not compile for v6e-1");
  CHECK_FAILS(tt_compile_for(IOTA("80000x80000xf32"), "v5e-1", LIBTPU_PATH, &estimate),
              TT_OUT_OF_MEMORY, "does not fit on v5e-1");
  pid_t child = fork();
  if (!child) {
    TtStatus status = tt_compile_for(ADD, "v6e-1", LIBTPU_PATH, &estimate);
    _exit(strstr(tt_status_message(status), "forked") == NULL);
  }
  int outcome;
  CHECK(waitpid(child, &outcome, 0) == child && outcome == 0);
}

/* A plugin refuses arguments that are smaller than its own header's, and names the size that it
 * needs before it looks at anything else. So this shows, with no TPU, that it would take ours. */
static void check_takes(TtStatus refusal, size_t our_size) {
  const char *needed = strstr(tt_status_message(refusal), "size: expected ");
  if (!CHECK(needed && strtoul(needed + strlen("size: expected "), NULL, 10) <= our_size))
    (void)fprintf(stderr, "%s\n", tt_status_message(refusal));
  tt_status_free(refusal);
}

#define CHECK_TAKES(function)                                         \
  check_takes(PJRT_CALL(api, function, &(PJRT_##function##_Args){0}), \
              PJRT_##function##_Args_STRUCT_SIZE)

static void test_libtpu_takes_the_arguments_of_our_header(void) {
  const PJRT_Api *api = NULL;
  if (!CHECK_OK(plugin_load(LIBTPU_PATH, &api))) return;
  CHECK_TAKES(Client_Create);
  CHECK_TAKES(Client_Destroy);
  CHECK_TAKES(Client_PlatformName);
  CHECK_TAKES(Client_PlatformVersion);
  CHECK_TAKES(Client_AddressableDevices);
  CHECK_TAKES(Client_Compile);
  CHECK_TAKES(Client_BufferFromHostBuffer);
  CHECK_TAKES(Device_GetDescription);
  CHECK_TAKES(Device_MemoryStats);
  CHECK_TAKES(DeviceDescription_Id);
  CHECK_TAKES(DeviceDescription_Attributes);
  CHECK_TAKES(Buffer_Destroy);
  CHECK_TAKES(Buffer_Dimensions);
  CHECK_TAKES(Buffer_IsDeleted);
  CHECK_TAKES(Buffer_ReadyEvent);
  CHECK_TAKES(Buffer_ToHostBuffer);
  CHECK_TAKES(Event_Await);
  CHECK_TAKES(Event_Destroy);
  CHECK_TAKES(Event_IsReady);
  CHECK_TAKES(Event_OnReady);
  CHECK_TAKES(Executable_DeserializeAndLoad);
  CHECK_TAKES(Executable_NumOutputs);
  CHECK_TAKES(LoadedExecutable_Destroy);
  CHECK_TAKES(LoadedExecutable_Execute);
  CHECK_TAKES(LoadedExecutable_GetExecutable);
  PJRT_ARGS(LoadedExecutable_Execute, launch, .options = &(PJRT_ExecuteOptions){0});
  check_takes(PJRT_CALL(api, LoadedExecutable_Execute, &launch), PJRT_ExecuteOptions_STRUCT_SIZE);
}

int main(void) {
  enum { SKIPPED = 77 };
  if (access(LIBTPU_PATH, R_OK) != 0 || tt_find_chips(NULL, NULL).count) return SKIPPED;
  CHECK(signal(SIGINT, SIG_IGN) != SIG_ERR);
  setenv("XLA_FLAGS", "--a_flag_for_another_plugin", 1);
  test_each_generation();
  CHECK(getenv("XLA_FLAGS"));
  CHECK(signal(SIGTERM, SIG_DFL) == SIG_DFL && signal(SIGINT, SIG_DFL) == SIG_IGN);
  CHECK(getenv("TPU_SKIP_MDS_QUERY") && getenv("ALLOW_MULTIPLE_LIBTPU_LOAD"));
  test_libtpu_takes_the_arguments_of_our_header();
  test_a_product();
  test_loops_count_every_trip();
  test_a_copy_has_a_price_and_a_sort_has_none();
  test_failures();
  return check_summary();
}
