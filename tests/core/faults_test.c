/* The fault sweep: fails the Nth allocation, PJRT call or file operation, for N = 1, 2 and so on,
 * until a run meets no fault. After each, the error names its cause, every tensor is whole or says
 * that it is lost, and nothing has leaked. `make sanitize` adds LeakSanitizer's word on the heap.
 */
#include "base/status.h"
#include "engine_calls.h"
#include "failing_calls.h"
#include "runtime/runtime.h"
#include "scratch.h"
#include "strict_plugin.h"
#include "torchtpu_check.h"

typedef struct Fault {
  const char *name; /* of a kind of PJRT call, if there is no trigger */
  Trigger *trigger;
  bool persists; /* all later calls fail too */
} Fault;

static const Fault out_of_memory[] = {{"allocation", &allocations},
                                      {"allocations", &allocations, true}};
static const Fault bad_disks[] = {{"file operation", &file_operations},
                                  {"file operations", &file_operations, true}};
static const Fault failed_calls[] = {{"upload"}, {"execute"}, {"completion"}, {"wait"}, {"read"}};

static const Fault *fault;
static TtCache *cache;
static const char *folder;
static int length;     /* of the tensors */
static int stride = 1; /* between the calls that are failed */

static void arm(int n) {
  if (!fault->trigger) {
    strict_plugin_fail_call(n, fault->name);
    return;
  }
  fault->trigger->has_fired = false;
  fault->trigger->persists = fault->persists;
  fault->trigger->calls_left = n;
}

static bool fault_has_fired(void) {
  return fault->trigger ? fault->trigger->has_fired : strict_plugin_failure_fired();
}

/* Tells whether the fault happened. */
static bool disarm(void) {
  bool has_fired = fault_has_fired();
  arm(0);
  return has_fired;
}

static void check_blames_the_fault(TtStatus status) {
  if (!status) return;
  if (fault->trigger == &allocations)
    CHECK_FAILS(status, TT_OUT_OF_MEMORY, fault->persists ? "out of memory" : "tried to allocate");
  else
    CHECK_FAILS(status, TT_RUNTIME_ERROR, fault->trigger ? "" : "injected failure");
}

/* ---- Tensors ---- */

enum { LIST_LENGTH = 140 }; /* enough to be split into members, and run as blocks */

/* A tensor holds first + slope * i. A write that failed may or may not have been made. */
typedef struct Expectation {
  Tensor tensor;
  float slope, first, or_first;
  bool may_be_undone;
} Expectation;

static struct {
  Expectation x, y, reversed, list[LIST_LENGTH];
  Tensor index, found, noise;
} scene;

static TtStatus shift(Expectation *expected, float amount) {
  expected->or_first = expected->first + amount;
  TRY(add_in_place(&expected->tensor, number(amount)));
  expected->first = expected->or_first;
  return NULL;
}

static TtStatus inspect(const Expectation *expected) {
  float data[MAX_ELEMENTS];
  if (!expected->tensor.storage) return NULL;
  TRY(tt_storage_read(expected->tensor.storage, data));
  CHECK(data[0] == expected->first || data[0] == expected->or_first ||
        (expected->may_be_undone && data[0] < expected->first));
  for (int i = 0; i < expected->tensor.sizes[0]; i++)
    CHECK(data[i] == data[0] + expected->slope * (float)i);
  return NULL;
}

static void set_scene(void) {
  float last = (float)length + 1;
  scene.x = (Expectation){unwritten(TT_F32, length)};
  scene.y = (Expectation){.slope = 1, 2, 2};
  scene.reversed = (Expectation){.slope = -1, last, last};
  scene.index = unwritten(TT_I64, length);
  scene.noise = unwritten(TT_F32, 2);
}

/* Has uploads, scalars, donations and a device check. Stops at the first failure. */
static TtStatus compute(void) {
  int64_t backwards[MAX_ELEMENTS];
  for (int i = 0; i < length; i++) backwards[i] = length - 1 - i;
  TRY(upload_ramp(&scene.x.tensor));
  scene.x.slope = 1;
  TRY(upload(&scene.index, backwards));
  TRY(add(&scene.x.tensor, number(2), &scene.y.tensor));
  TRY(shift(&scene.x, 10));
  TRY(pick(&scene.y.tensor, &scene.index, &scene.reversed.tensor));
  TRY(tt_end_step());
  TRY(shift(&scene.y, 20));
  TRY(inspect(&scene.reversed));
  TRY(inspect(&scene.y));
  TRY(inspect(&scene.x));
  return tt_synchronize();
}

/* Has random numbers, a size that is read back, and a capture. */
static TtStatus compute_more(void) {
  TtCapture *capture = NULL;
  TRY(upload_ramp(&scene.x.tensor));
  scene.x.slope = 1;
  TRY(tt_capture_begin(&capture));
  TtStatus status =
      call(UNIFORM_IN_PLACE, (TtArg[]){tensor(&scene.noise), number(0), number(1)}, NULL);
  if (!status) status = call(NONZERO, (TtArg[]){tensor(&scene.x.tensor)}, &scene.found);
  if (!status) CHECK(scene.found.sizes[0] == length - 1);
  status = status_first(status, tt_capture_end(capture));
  TtProgram *program = status ? NULL : tt_capture_program(capture, 0);
  char *text = NULL;
  if (program) status = tt_program_text(program, "v6e-1", &text);
  tt_text_free(text);
  TtCosts costs = {0};
  if (!status) status = tt_program_costs(program, "v6e-1", true, &costs);
  tt_costs_release(&costs);
  tt_program_release(program);
  tt_capture_release(capture);
  return status_first(status, tt_synchronize());
}

static int loans;
static void end_loan(void *context) { loans -= context != NULL; }
static bool is_wanted(void *context) { return context != NULL; }

/* Has copies to the host that nothing waits for, of a computed value and of a pending one. */
static TtStatus offload(void) {
  static float copies[2][MAX_ELEMENTS];
  TRY(upload_ramp(&scene.x.tensor));
  scene.x.slope = 1;
  TRY(add(&scene.x.tensor, number(2), &scene.y.tensor));
  const Expectation *sources[] = {&scene.x, &scene.y};
  for (int i = 0; i < LENGTH_OF(sources); i++) {
    loans++;
    TtLoan loan = {end_loan, copies[i]};
    TRY(tt_storage_read_later(sources[i]->tensor.storage, copies[i], loan, is_wanted));
  }
  TRY(tt_synchronize());
  CHECK(!loans && copies[0][1] == 1 && copies[1][1] == 3);
  return NULL;
}

static TtStatus compute_in_blocks(void) {
  TtArg items[LIST_LENGTH];
  for (int i = 0; i < LIST_LENGTH; i++) items[i] = tensor(&scene.list[i].tensor);
  for (int pass = 0; pass < 3; pass++) {
    TRY(call(ADD_TO_EACH, (TtArg[]){{TT_ARG_LIST, LIST_LENGTH, .items = items}, number(1)}, NULL));
    for (int i = 0; i < LIST_LENGTH; i++) scene.list[i].or_first = ++scene.list[i].first;
  }
  int64_t launches = stats().launches;
  TtStatus status = tt_synchronize();
  /* After a lack of memory, updates are undone. */
  for (int i = 0; status && i < LIST_LENGTH; i++) scene.list[i].may_be_undone = true;
  if (!status && !fault_has_fired()) CHECK(stats().launches > launches + 8);
  return status;
}

static void clear_scene(void) {
  for (int i = 0; i < LIST_LENGTH; i++) {
    check_blames_the_fault(inspect(&scene.list[i]));
    release(&scene.list[i].tensor);
  }
  Expectation *all[] = {&scene.x, &scene.y, &scene.reversed};
  for (int i = 0; i < LENGTH_OF(all); i++) {
    check_blames_the_fault(inspect(all[i]));
    release(&all[i]->tensor);
  }
  release(&scene.index);
  release(&scene.found);
  release(&scene.noise);
  check_blames_the_fault(tt_synchronize());
  CHECK_OK(tt_synchronize());
  CHECK(no_tensor_is_alive() && !loans && !strict_plugin_live_events());
}

static void compute_without_fault(int new_length) {
  length = new_length;
  set_scene();
  CHECK_OK(compute());
  clear_scene();
}

/* ---- Other work ---- */

static TtStatus run_a_model(void) {
  TtModel *model = NULL;
  TRY(tt_model_load(MODEL_PATH, &model));
  float y[2] = {0};
  const void *inputs[] = {(float[]){0.5F, 0.25F}, (int64_t[]){2, 0}};
  TtStatus status = tt_model_run(model, inputs, (void *[]){y});
  if (!status) CHECK(y[0] == 6.5F && y[1] == 2.25F);
  tt_model_release(model);
  return status;
}

static TtStatus open_a_device(void) {
  Device *device = NULL;
  TRY(device_create(&(TtOptions){.plugin_path = STRICT_PLUGIN_PATH, .cache = cache}, &device));
  device_release(device);
  return NULL;
}

static TtStatus tend_the_cache(void) {
  TtCache *second = NULL;
  TRY(tt_cache_open(&(TtCacheOptions){folder, 1 << 20}, &second));
  TtStatus status = tt_cache_usage(second, &(TtCacheUsage){0});
  tt_cache_release(second);
  return status;
}

/* ---- What a run finds ---- */

static void keep_all(void) {}

/* New ops have no fragments, so their calls are lowered again. */
static void forget_programs(void) {
  tt_clear_programs();
  release_ops();
  create_ops();
}

static void empty_the_caches(void) {
  tt_clear_programs();
  CHECK_OK(tt_cache_clear(cache));
}

/* The next length is the second, and so gets bounds. */
static void see_one_length(void) {
  forget_programs();
  compute_without_fault(14);
  length = 13;
}

/* ---- The sweep ---- */

static int count_open_files(void) {
  int count = 0;
  for (int file = 0; file < 256; file++) count += fstat(file, &(struct stat){0}) == 0;
  return count;
}

/* Gives how many runs succeeded in spite of their fault. */
static int sweep(const Fault *swept, void (*prepare)(void), TtStatus (*work)(void)) {
  int n = 0, survived = 0, open_files = count_open_files();
  fault = swept;
  for (bool has_fired = true; has_fired;) {
    int failed_before = checks_failed;
    prepare();
    set_scene();
    arm(1 + stride * n++);
    TtStatus status = work();
    CHECK_OK(tt_finish_compiles());
    has_fired = disarm();
    CHECK(has_fired || !status);
    survived += has_fired && !status;
    check_blames_the_fault(status);
    clear_scene();
    if (checks_failed != failed_before) (void)fprintf(stderr, "at %s %d\n", fault->name, n);
  }
  CHECK(n > 1 && count_open_files() == open_files);
  printf("%s: %d faults, of which %d did no harm\n", fault->name, n - 1, survived);
  return survived;
}

/* Only the word that stands for no failed check is kept for good. */
static void check_no_handle_leaked(void) {
  tt_clear_programs();
  CHECK(strict_plugin_live_buffers() <= 1 && !strict_plugin_live_executables());
}

static TtStatus compute_despite_the_cache(void) {
  CHECK_OK(compute());
  return NULL;
}

static void sweep_a_mode(void) {
  length = 5;
  CHECK(!sweep(&(Fault){"compile"}, empty_the_caches, compute));
  for (int i = 0; i < LENGTH_OF(failed_calls); i++)
    CHECK(!sweep(&failed_calls[i], keep_all, compute));
  for (int i = 0; i < LENGTH_OF(out_of_memory); i++) {
    sweep(&out_of_memory[i], forget_programs, compute);
    sweep(&out_of_memory[i], forget_programs, compute_more);
  }
  check_no_handle_leaked();
}

static void sweep_bounded_programs(void) {
  tt_set_bounding(TT_BOUNDING_EAGER);
  for (int i = 0; i < LENGTH_OF(out_of_memory); i++)
    sweep(&out_of_memory[i], see_one_length, compute);
  length = 11;
  for (int i = 0; i < LENGTH_OF(failed_calls); i++)
    CHECK(!sweep(&failed_calls[i], keep_all, compute));

  /* Exact programs stand in for a bounded one that does not compile. */
  empty_the_caches();
  compute_without_fault(14);
  strict_plugin_fail_call(1, "compile");
  compute_without_fault(13);
  CHECK(strict_plugin_failure_fired());
  check_no_handle_leaked();
  tt_set_bounding(TT_BOUNDING_OFF);
}

static void list_with_nothing_lowered(void) {
  forget_programs();
  for (int i = 0; i < LIST_LENGTH; i++) scene.list[i] = (Expectation){ramp(length), .slope = 1};
}

static void list_with_nothing_compiled(void) {
  empty_the_caches();
  list_with_nothing_lowered();
}

static void sweep_blocks(void) {
  sweep(&(Fault){"compile"}, list_with_nothing_compiled, compute_in_blocks);
  stride = 7;
  sweep(&(Fault){"execute"}, list_with_nothing_lowered, compute_in_blocks);
  stride = 53;
  sweep(&out_of_memory[0], list_with_nothing_lowered, compute_in_blocks);
  stride = 1;
  check_no_handle_leaked();
}

static void sweep_offloading(void) {
  for (int i = 0; i < LENGTH_OF(failed_calls); i++) sweep(&failed_calls[i], keep_all, offload);
  sweep(&out_of_memory[0], forget_programs, offload);
  check_no_handle_leaked();
}

static void sweep_the_cache(void) {
  sweep(&(Fault){"save"}, empty_the_caches, compute_despite_the_cache);
  compute_without_fault(length);
  sweep(&(Fault){"load"}, tt_clear_programs, compute_despite_the_cache);
  for (int i = 0; i < LENGTH_OF(bad_disks); i++) {
    sweep(&bad_disks[i], empty_the_caches, compute_despite_the_cache);
    sweep(&bad_disks[i], tt_clear_programs, compute_despite_the_cache);
    sweep(&bad_disks[i], keep_all, tend_the_cache);
  }
  sweep(&out_of_memory[0], empty_the_caches, run_a_model);
  check_no_handle_leaked();
}

static void sweep_other_work(void) {
  CHECK(!sweep(&(Fault){"open"}, keep_all, open_a_device));
  CHECK(!sweep(&(Fault){"upload"}, keep_all, run_a_model));
  CHECK(!sweep(&(Fault){"read"}, keep_all, run_a_model));
  for (int i = 0; i < LENGTH_OF(out_of_memory); i++) {
    sweep(&out_of_memory[i], keep_all, open_a_device);
    sweep(&out_of_memory[i], keep_all, tend_the_cache);
    sweep(&out_of_memory[i], tt_clear_programs, run_a_model);
  }
  check_no_handle_leaked();
}

int main(void) {
  Scratch scratch;
  folder = scratch_create(&scratch);
  scratch_path(&scratch, folder, "torchtpu.ledger");
  if (!CHECK_OK(tt_cache_open(&(TtCacheOptions){folder, 1 << 30}, &cache)) ||
      !CHECK_OK(tt_open(&(TtOptions){.plugin_path = STRICT_PLUGIN_PATH, .cache = cache})))
    return check_summary();
  create_ops();
  tt_set_bounding(TT_BOUNDING_OFF);
  for (int i = 0; i < LENGTH_OF(modes); i++) {
    CHECK_OK(tt_set_mode(modes[i]));
    sweep_a_mode();
  }
  sweep_bounded_programs();
  sweep_blocks();
  sweep_offloading();
  sweep_the_cache();
  sweep_other_work();
  release_ops();
  CHECK_OK(tt_cache_clear(cache));
  scratch_remove(&scratch);
  return check_summary();
}
