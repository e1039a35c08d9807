#include "engine/policy/blocks.h"
#include "engine/policy/effort.h"
#include "policy_scene.h"

/* The op at each place has a structure of its own, which repeats with the period. */
static Batch *repeating_step(int first, int period, int count, bool sizes_grow) {
  next_step();
  for (int i = first; i < first + count; i++) {
    Tensor x = vector(2 + i % period + (sizes_grow ? period * (i / period) : 0), true);
    record_updates(x, 1);
    CHECK_OK(fragment_take_outline(last_fragment()));
    last_fragment()->outline.structure = hash_combine(1, (uint64_t)(i % period)) | 1;
  }
  return gather();
}

static int count_kinds(const Blocks *blocks, const Blocks *known) {
  int count = 0;
  for (int i = 0; i < blocks->count; i++) {
    bool is_new = true;
    for (int j = 0; j < i; j++) is_new &= blocks->items[j].kind != blocks->items[i].kind;
    for (int j = 0; known && j < known->count; j++)
      is_new &= known->items[j].kind != blocks->items[i].kind;
    count += is_new;
  }
  return count;
}

static void test_any_period_gives_the_same_blocks_at_any_length_and_start(void) {
  const History *history = &scene.situation.history;
  for (int period = 1; period < 200; period += 1 + period / 4) {
    Blocks short_run = {0}, long_run = {0};
    CHECK_OK(partition(history, repeating_step(0, period, 4 * period + 100, false), &short_run));
    CHECK_OK(partition(history, repeating_step(5, period, 40 * period + 1000, false), &long_run));
    CHECK(count_kinds(&long_run, &short_run) <= 4); /* at its two ends */
    int total = 0;
    for (int i = 0; i < long_run.count; i++) {
      total += long_run.items[i].count;
      CHECK(long_run.items[i].weight <= MAX_BLOCK_WEIGHT);
    }
    CHECK(total == 40 * period + 1000 && long_run.count <= total / BLOCK_REACH);
    VECTOR_FREE(&short_run);
    VECTOR_FREE(&long_run);
  }
}

static Role middle_role;

static Tier decide(const Batch *batch) {
  Form form = {FORM_EXACT};
  Tier tier = {0};
  if (!blocks_concern(&scene.situation, batch, &form)) return tier;
  CHECK_OK(blocks_decide(&scene.situation, batch, &form, &tier));
  CHECK_OK(history_note_blocks(&scene.situation.history, batch, &form, &tier));
  if (tier.reason) middle_role = form.pieces.items[form.pieces.count / 2].role;
  VECTOR_FREE(&form.pieces);
  VECTOR_FREE(&tier.blocks);
  return tier;
}

static void test_blocks_run_only_where_they_save_compiling(void) {
  CHECK(!decide(repeating_step(0, 300, 300, false)).reason);
  CHECK(!decide(repeating_step(0, 10, 40, false)).reason);
  CHECK(says(decide(repeating_step(0, 30, 600, false)).reason, "repeats"));
  CHECK(middle_role == ROLE_BLOCK);
  CHECK(decide(repeating_step(0, 10, 600, true)).reason && middle_role == ROLE_VARYING_BLOCK);
  CHECK(says(decide(repeating_step(0, 2000, 2000, false)).reason, "too large"));
  tt_disable(1U << TT_OPTIMIZE_BLOCKS);
  CHECK(!decide(repeating_step(0, 30, 900, false)).reason);
}

static void test_steps_that_keep_differing_share_their_blocks(void) {
  for (int i = 0; i < WIRINGS_OF_A_COMMON_BLOCK; i++)
    CHECK(!decide(repeating_step(0, 200, 100 + i, false)).reason);
  CHECK(says(decide(repeating_step(0, 200, 110, false)).reason, "in common"));
}

static void test_the_whole_compiles_once_and_takes_over_later(void) {
  const Batch *batch = repeating_step(0, 30, 600, false);
  int steps = 0, start = 0, starts = 0;
  Tier tier;
  while ((tier = decide(batch)).reason && steps++ < 100000)
    if (tier.starts_compile) start = steps, starts++;
  CHECK(tier.is_earned && starts == 1 && start > 100 && steps > start && steps <= 2 * start + 1);
  CHECK(!decide(batch).reason);
}

static void test_without_promotions_only_heavy_work_runs_as_blocks_and_for_good(void) {
  tt_disable(1U << TT_OPTIMIZE_PROMOTIONS);
  CHECK(!decide(repeating_step(0, 30, 600, false)).reason);
  Batch *heavy = repeating_step(0, 30, 900, false);
  heavy->outline.running_cost = 30;
  for (int step = 0; step < 3000; step++) {
    Tier tier = decide(heavy);
    CHECK(tier.reason && !tier.starts_compile);
  }
}

static Effort effort_for(int64_t length, bool is_earned) {
  next_step();
  record_updates(vector(length, true), 1);
  const Batch *batch = gather();
  return effort_decide(&scene.situation, batch, &(Form){.is_earned = is_earned},
                       last_fragment()->graph);
}

static void test_more_work_earns_a_full_compile_sooner(void) {
  Effort tiny = effort_for(4, false), middling = effort_for(100000, false);
  CHECK(tiny.launches_to_wait == MAX_QUICK_LAUNCHES && tiny.quick_launches > MAX_QUICK_LAUNCHES);
  CHECK(middling.launches_to_wait >= MIN_QUICK_LAUNCHES &&
        middling.launches_to_wait < middling.quick_launches &&
        middling.quick_launches < MAX_QUICK_LAUNCHES);
  CHECK(!effort_for(100000000, false).quick_launches && !effort_for(4, true).quick_launches);
  tt_disable(1U << TT_OPTIMIZE_QUICK_COMPILES);
  CHECK(says(effort_for(4, false).reason, "switched off"));
}

static Effort effort_in_a_step(int64_t length, Role role, int repeats) {
  next_step();
  record_updates(vector(length, true), 1);
  Batch *batch = gather();
  batch->role = role;
  batch->repeats = repeats;
  scene.situation.history.last_cut = TT_CUT_STEP;
  return effort_decide(&scene.situation, batch, &(Form){0}, last_fragment()->graph);
}

static void test_a_steps_blocks_stay_quick_for_one_step_at_least(void) {
  enum { LENGTH = 1 << 19, REPEATS = 5 };
  CHECK(!effort_in_a_step(LENGTH, ROLE_WHOLE, REPEATS).quick_launches);
  CHECK(effort_in_a_step(LENGTH, ROLE_BLOCK, REPEATS).launches_to_wait == 1 + REPEATS);
  CHECK(effort_in_a_step(LENGTH, ROLE_SETUP, 0).launches_to_wait >= STEP_RECURRENCE * REPEATS);
}

int main(void) {
  void (*const tests[])(void) = {
      test_any_period_gives_the_same_blocks_at_any_length_and_start,
      test_blocks_run_only_where_they_save_compiling,
      test_steps_that_keep_differing_share_their_blocks,
      test_the_whole_compiles_once_and_takes_over_later,
      test_without_promotions_only_heavy_work_runs_as_blocks_and_for_good,
      test_more_work_earns_a_full_compile_sooner,
      test_a_steps_blocks_stay_quick_for_one_step_at_least,
  };
  return run_scenes(tests, LENGTH_OF(tests));
}
