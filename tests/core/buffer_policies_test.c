#include "engine/policy/buffers.h"
#include "policy_scene.h"

/* For a batch of one input. */
static int donation(void) {
  const Batch *batch = gather();
  int chosen = 0;
  CHECK_OK(donations_decide(batch, batch->liveness.items, &(bool){true}, &chosen));
  return chosen;
}

static void test_an_input_goes_to_its_update_unless_it_is_held(void) {
  Tensor x = vector(4, true);
  Cell *held = cell_retain(x.storage->cell);
  record_updates(x, 3);
  CHECK(donation() == NOT_DONATED);
  cell_release(held);
  CHECK(donation() == 0);
  tt_disable(1U << TT_OPTIMIZE_DONATION);
  CHECK(donation() == NOT_DONATED);
}

static void test_only_a_large_input_goes_to_another_output(void) {
  for (int is_large = 0; is_large < 2; is_large++) {
    next_step();
    Tensor x = vector(MIN_RECYCLED_BYTES / 4 - 1 + is_large, true);
    record_add(x);
    drop(x);
    CHECK(donation() == (is_large ? DONATED_TO_ANY : NOT_DONATED));
  }
}

/* The batch makes two tensors from one that stays, and holds only the second. */
static const char *objection(int64_t length, const bool *liveness, int donated) {
  next_step();
  Tensor first = record_add(vector(length, true));
  record_add(first);
  drop(first);
  return reuse_objection(gather(), (KnownProgram){liveness, &(int){0}, &donated, 1});
}

static void test_a_known_program_may_waste_a_little_but_lose_nothing(void) {
  const bool both[] = {true, true, false}, only_first[] = {true, false, false};
  CHECK(!objection(4, both, NOT_DONATED));
  CHECK(says(objection(MAX_WASTED_BYTES, both, NOT_DONATED), "waste"));
  CHECK(says(objection(4, only_first, NOT_DONATED), "does not return"));
  CHECK(says(objection(4, both, 0), "overwrites"));
}

static void test_only_a_small_launch_waits_in_the_queue(void) {
  Tensor x = vector(256, true);
  record_add(x);
  const Batch *batch = gather();
  const int64_t enough = 1024LL * QUEUE_MEMORY_DIVISOR;
  CHECK(!queueing_objection(batch, (QueueState){1, 0, enough}));
  CHECK(says(queueing_objection(batch, (QueueState){1, 1, enough}), "might not fit"));
  CHECK(says(queueing_objection(batch, (QueueState){MAX_QUEUED_LAUNCHES}), "full"));
  x.storage->cell->padded = memory_allocate(sizeof(Dims));
  *x.storage->cell->padded = DIMS(512);
  CHECK(says(queueing_objection(batch, (QueueState){0}), "padding"));
}

static void test_uploads_stay_on_the_host_once_one_was_repadded(void) {
  History *history = &scene.situation.history;
  for (int length = 9; length <= 10; length++) {
    next_step();
    Tensor x = vector(length, true);
    x.storage->cell->is_upload = true;
    CHECK(says(host_copy_objection(history, x.storage->cell), "no upload"));
    record_add(x);
    Form form;
    CHECK_OK(forms_decide(&scene.situation, gather(), &form));
    CHECK_OK(history_note_form(&scene.situation, &scene.batch, &form));
    if (form.kind == FORM_PADDED) CHECK_OK(batch_pad(&scene.batch, form.sizing->bounds));
    history_note_repadding(history, &scene.batch);
  }
  CHECK(!host_copy_objection(history, vector(5, true).storage->cell));
  CHECK(
      says(host_copy_objection(history, vector(MAX_HOST_COPY_BYTES, true).storage->cell), "many"));
}

int main(void) {
  void (*const tests[])(void) = {
      test_an_input_goes_to_its_update_unless_it_is_held,
      test_only_a_large_input_goes_to_another_output,
      test_a_known_program_may_waste_a_little_but_lose_nothing,
      test_only_a_small_launch_waits_in_the_queue,
      test_uploads_stay_on_the_host_once_one_was_repadded,
  };
  return run_scenes(tests, LENGTH_OF(tests));
}
