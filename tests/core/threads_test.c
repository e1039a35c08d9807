/* Many threads on one device, while the modes change and the caches are emptied under them.
 * `make sanitize` also runs this under ThreadSanitizer. */
#include <pthread.h>
#include <unistd.h>

#include "engine_calls.h"
#include "scratch.h"

enum { COUNTERS = 12, ROUNDS = 40 };

static Tensor shared;
static TtModel *model;
static TtCache *cache;
static atomic_int counters_left = COUNTERS, events;

/* Each read gives up the lock, while the other threads cut and donate. */
static void *count_up(void *unused) {
  int length = 4 + counters_left % 3;
  Tensor own = ramp(length), found;
  for (int i = 1; i <= ROUNDS; i++) {
    float seen[MAX_ELEMENTS], n = (float)i;
    CHECK_OK(add_in_place(&shared, number(1)));
    CHECK_OK(tt_storage_read(shared.storage, seen));
    CHECK(seen[0] >= n && seen[3] == seen[0] + 3);
    CHECK_OK(add_in_place(&own, number(1)));
    CHECK_OK(tt_storage_read(own.storage, seen));
    CHECK(seen[0] == n && seen[3] == n + 3);
    if (i % 8) continue;
    CHECK_OK(call(NONZERO, (TtArg[]){tensor(&own)}, &found));
    CHECK(found.sizes[0] == length);
    release(&found);
  }
  release(&own);
  counters_left--;
  return unused;
}

static void count_event(int topic, const char *message) { events += topic && *message; }

static void *change_settings(void *unused) {
  for (int i = 0; counters_left; i++, usleep(20000)) {
    CHECK_OK(tt_set_mode(modes[i % LENGTH_OF(modes)]));
    tt_set_logger(i % 2 ? TT_LOG_CUTS | TT_LOG_COMPILES : TT_LOG_CUTS, count_event);
    if (i % 8 == 7) tt_clear_programs();
    if (i % 32 == 31) CHECK_OK(tt_cache_clear(cache));
    tt_reset_stats();
    tt_reset_memory_peaks();
  }
  return unused;
}

static void *capture_programs(void *unused) {
  for (bool is_idle; counters_left; usleep(5000)) {
    TtCapture *capture = NULL;
    CHECK_OK(tt_capture_begin(&capture));
    CHECK_OK(tt_poll(&is_idle));
    usleep(1000);
    CHECK_OK(tt_capture_end(capture));
    TtProgram *program = tt_capture_program(capture, 0);
    tt_capture_release(capture);
    char *text = NULL;
    if (program) CHECK_OK(tt_program_text(program, NULL, &text));
    tt_text_free(text);
    tt_program_release(program);
  }
  return unused;
}

static void *run_the_model(void *unused) {
  for (float y[2]; counters_left; usleep(1000)) {
    const void *inputs[] = {(float[]){0.5F, 0.25F}, (int64_t[]){2, 0}};
    if (CHECK_OK(tt_model_run(model, inputs, (void *[]){y}))) CHECK(y[0] == 6.5F);
  }
  return unused;
}

static void run_threads(void) {
  void *(*const others[])(void *) = {change_settings, capture_programs, capture_programs,
                                     run_the_model, run_the_model};
  pthread_t threads[COUNTERS + LENGTH_OF(others)];
  for (int i = 0; i < LENGTH_OF(threads); i++)
    if (pthread_create(&threads[i], NULL, i < COUNTERS ? count_up : others[i - COUNTERS], NULL))
      abort();
  for (int i = 0; i < LENGTH_OF(threads); i++) CHECK(!pthread_join(threads[i], NULL));
}

int main(void) {
  Scratch scratch;
  const char *folder = scratch_create(&scratch);
  scratch_path(&scratch, folder, "torchtpu.ledger");
  if (!CHECK_OK(tt_cache_open(&(TtCacheOptions){folder, 1 << 30}, &cache)) ||
      !CHECK_OK(tt_open(&(TtOptions){.plugin_path = STRICT_PLUGIN_PATH, .cache = cache})) ||
      !CHECK_OK(tt_model_load(MODEL_PATH, &model)))
    return check_summary();
  create_ops();
  shared = ramp(4);
  run_threads();
  float total = COUNTERS * ROUNDS;
  CHECK(HOLDS(&shared, float, total, total + 1, total + 2, total + 3) && events > 0);
  release(&shared);
  tt_model_release(model);
  CHECK_OK(tt_synchronize());
  CHECK(no_tensor_is_alive());
  release_ops();
  CHECK_OK(tt_cache_clear(cache));
  scratch_remove(&scratch);
  return check_summary();
}
