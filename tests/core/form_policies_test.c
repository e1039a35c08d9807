#include "engine/policy/marks.h"
#include "engine/policy/obstacles.h"
#include "policy_scene.h"

static int piece_count;

/* Asks twice, since deciding must change nothing, and then has the form noted. */
static Form decide(const Batch *batch) {
  Form first, form;
  CHECK_OK(forms_decide(&scene.situation, batch, &first));
  CHECK_OK(forms_decide(&scene.situation, batch, &form));
  CHECK(form.reason && first.kind == form.kind && first.reason == form.reason);
  bounds_release(first.new_bounds);
  CHECK_OK(history_note_form(&scene.situation, batch, &form));
  piece_count = form.pieces.count;
  VECTOR_FREE(&first.pieces);
  VECTOR_FREE(&form.pieces);
  return form;
}

static Batch *step_of(int64_t length, int count) {
  next_step();
  record_updates(vector(length, true), count);
  return gather();
}

/* Zero unless it is padded. */
static int64_t bound_for(int64_t length) {
  Form form = decide(step_of(length, 1));
  return form.kind == FORM_PADDED ? bounds_padded_shape(form.sizing->bounds, 0, 1).at[0] : 0;
}

static void test_the_second_size_is_padded(void) {
  CHECK(bound_for(9) == 0 && bound_for(10) == 16 && bound_for(11) == 16 && bound_for(25) == 32);
  CHECK(bound_for(9) == 0); /* it has its exact program */
  scene.situation.bounding = TT_BOUNDING_OFF;
  CHECK(bound_for(12) == 0);
}

static void test_one_op_at_a_time_padding_starts_later(void) {
  scene.situation.mode = TT_MODE_STRICT;
  for (int i = 0; i < MIN_EXACT_PROGRAMS_PER_OP; i++) CHECK(bound_for(40 + i + i / 2) == 0);
  CHECK(bound_for(39) == 64);
}

static void test_sizes_that_grow_evenly_are_padded_sooner(void) {
  scene.situation.mode = TT_MODE_STRICT;
  for (int i = 0; i < MIN_EXACT_PROGRAMS_IN_A_SERIES; i++) CHECK(bound_for(40 + 3 * i) == 0);
  CHECK(bound_for(40 + 3 * MIN_EXACT_PROGRAMS_IN_A_SERIES) == 64);
}

static int padded_steps_of_one_size(void) {
  bound_for(70000);
  int steps = 0;
  while (steps < 10000 && bound_for(70001)) steps++;
  return steps;
}

static void test_a_steady_size_earns_an_exact_program_by_the_platforms_costs(void) {
  int on_cpu = padded_steps_of_one_size();
  CHECK(on_cpu > 10 && on_cpu < 10000);
  new_scene();
  scene.situation.costs = costs_for("tpu", "TPU v6e");
  CHECK(padded_steps_of_one_size() > on_cpu);
}

static void test_bounds_that_failed_are_not_used_again(void) {
  bound_for(9);
  decide(step_of(10, 1)).sizing->has_failed = true;
  CHECK(bound_for(11) == 0 && bound_for(25) == 32);
  Batch *batch = step_of(26, 1);
  batch->padding_has_failed = true;
  CHECK(decide(batch).kind == FORM_EXACT);
}

static void test_a_mark_sets_the_bound(void) {
  bound_for(9);
  history_note_mark(&scene.situation.history, 10, 100);
  CHECK(bound_for(10) == 100);
}

static void test_a_small_op_starts_on_a_stock_kernel(void) {
  scene.situation.bounding = TT_BOUNDING_STOCK;
  CHECK(bound_for(9) == 0);
  scene.situation.mode = TT_MODE_STRICT;
  CHECK(bound_for(10) == 128 && bound_for(200) == 512 && bound_for(2000) == 0);
}

static void test_setup_work_is_exact_and_teaches_nothing(void) {
  for (int length = 9; length < 12; length++) {
    Batch *batch = step_of(length, 1);
    batch->role = ROLE_SETUP;
    CHECK(decide(batch).kind == FORM_EXACT);
  }
  CHECK(bound_for(12) == 0);
}

static FormKind form_of_block(int64_t length, Role role, uint64_t step) {
  Batch *batch = step_of(length, 8);
  scene.situation.history.step = step;
  batch->role = role;
  return decide(batch).kind;
}

static void test_a_block_is_padded_at_once_only_if_its_sizes_vary(void) {
  for (int i = 0; i < 4; i++) CHECK(form_of_block(40 + i * i, ROLE_BLOCK, 1) == FORM_EXACT);
  CHECK(form_of_block(39, ROLE_VARYING_BLOCK, 1) == FORM_PADDED);
  CHECK(form_of_block(100, ROLE_BLOCK, 2) == FORM_EXACT);
  CHECK(form_of_block(101, ROLE_BLOCK, 3) == FORM_PADDED);
}

/* The op in the middle has a structure that follows the size, as an FFT has. */
static FormKind form_with_obstacle(int64_t length) {
  next_step();
  Tensor x = vector(length, true);
  record_updates(x, MIN_OPS_SPARED);
  record(SUM, (TtArg[]){tensor(&x)});
  Fragment *obstacle = last_fragment();
  record_updates(x, 1);
  gather();
  obstacle->outline.structure = (uint64_t)length << 1 | 1;
  return decide(gather()).kind;
}

static void test_a_batch_is_split_round_its_obstacles(void) {
  for (int i = 0; i < MAX_STRUCTURES_PER_OP; i++) CHECK(form_with_obstacle(100 + i) == FORM_EXACT);
  CHECK(form_with_obstacle(110) == FORM_PIECES && piece_count == 3);
  int steps = 0;
  while (steps < 10000 && form_with_obstacle(110) == FORM_PIECES) steps++;
  CHECK(steps > 10 && steps < 10000);
  tt_disable(1U << TT_OPTIMIZE_OBSTACLE_SPLITS);
  CHECK(form_with_obstacle(111) == FORM_EXACT);
}

static void test_the_history_is_bounded(void) {
  History *history = &scene.situation.history;
  for (uint64_t occasion = 1; occasion <= RECENT_OCCASIONS + 1; occasion++)
    CHECK_OK(ledger_add(history, (Charge){"test", 0, occasion, 2}));
  CHECK(ledger_waste(history, (Charge){"test", 0, 1}) == 0);
  CHECK(ledger_waste(history, (Charge){"test", 0, 2}) == 2);
  for (uint64_t hash = 0; hash < 4; hash++)
    history_write(history, "test", hash, MAX_NOTE_BYTES / 3);
  history_trim(history);
  CHECK(history->note_bytes <= MAX_NOTE_BYTES &&
        history_read(history, "test", 3, MAX_NOTE_BYTES / 3));
}

int main(void) {
  void (*const tests[])(void) = {
      test_the_second_size_is_padded,
      test_one_op_at_a_time_padding_starts_later,
      test_sizes_that_grow_evenly_are_padded_sooner,
      test_a_steady_size_earns_an_exact_program_by_the_platforms_costs,
      test_bounds_that_failed_are_not_used_again,
      test_a_mark_sets_the_bound,
      test_a_small_op_starts_on_a_stock_kernel,
      test_setup_work_is_exact_and_teaches_nothing,
      test_a_block_is_padded_at_once_only_if_its_sizes_vary,
      test_a_batch_is_split_round_its_obstacles,
      test_the_history_is_bounded,
  };
  return run_scenes(tests, LENGTH_OF(tests));
}
