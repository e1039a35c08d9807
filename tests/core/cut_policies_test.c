#include "engine/policy/buffers.h"
#include "engine/policy/cuts.h"
#include "engine/policy/setup.h"
#include "ops/collective.h"
#include "policy_scene.h"

static const TtCall training = {0}, backward = {.in_backward = true},
                    inference = {.is_inference = true};

static Cut before(const TtCall *call) {
  Cut cut = cuts_decide(&scene.situation, &(CutQuestion){BEFORE_CALL, &scene.pending, call});
  history_note_call(&scene.situation.history, call, &scene.pending);
  return cut;
}

static Cut after(const TtCall *call, const Fragment *fragment) {
  return cuts_decide(&scene.situation, &(CutQuestion){AFTER_CALL, &scene.pending, call, fragment});
}

static Cut second_backward_after(int count) {
  CHECK(!before(&backward).reason);
  record_updates(vector(4, true), count);
  CHECK(!before(&training).reason);
  record_updates(vector(4, true), 5);
  return before(&backward);
}

static void test_a_second_backward_pass_cuts_at_the_end_of_the_first(void) {
  Cut cut = second_backward_after(MIN_OPS_PER_BACKWARD);
  CHECK(cut.kind == TT_CUT_BACKWARD && cut.count == MIN_OPS_PER_BACKWARD);
  CHECK(says(cut.reason, "second backward") && !before(&backward).reason);
  new_scene();
  CHECK(!second_backward_after(MIN_OPS_PER_BACKWARD - 1).reason);
  new_scene();
  tt_disable(1U << TT_OPTIMIZE_BACKWARD_CUTS);
  CHECK(!second_backward_after(MIN_OPS_PER_BACKWARD).reason);
}

static void test_inference_gets_head_starts_that_double(void) {
  Tensor x = vector(4, true);
  record_updates(x, FIRST_HEAD_START - 1);
  CHECK(!before(&inference).reason);
  record_updates(x, 1);
  Cut cut = before(&inference);
  CHECK(cut.kind == TT_CUT_AHEAD && cut.count == FIRST_HEAD_START);
  history_note_cut(&scene.situation.history, cut.kind, cut.count, &scene.pending);
  CHECK(!before(&inference).reason);
  record_updates(x, FIRST_HEAD_START);
  CHECK(before(&inference).count == 2 * FIRST_HEAD_START);
  CHECK(!before(&training).reason && !before(&inference).reason);
}

static void test_offloading_cuts_once_an_allowance_is_on_its_way(void) {
  record_updates(vector(4, true), 3);
  History *history = &scene.situation.history;
  int64_t allowance = offload_allowance(scene.pending.heap);
  CutQuestion leaving = {AFTER_DOWNLOAD, &scene.pending, .leaving_bytes = allowance - 1};
  CHECK(!cuts_decide(&scene.situation, &leaving).reason);
  leaving.leaving_bytes++;
  CHECK(cuts_decide(&scene.situation, &leaving).kind == TT_CUT_OFFLOAD);

  CutQuestion returning = {AFTER_UPLOAD, &scene.pending};
  history_note_late_upload(history, allowance, &scene.pending);
  CHECK(!cuts_decide(&scene.situation, &returning).reason);
  history_note_late_upload(history, 1, &scene.pending);
  Cut cut = cuts_decide(&scene.situation, &returning);
  uint64_t step = history->step;
  history_note_cut(history, cut.kind, cut.count, &scene.pending);
  CHECK(cut.kind == TT_CUT_OFFLOAD && history->step == step);
  CHECK(!cuts_decide(&scene.situation, &returning).reason);
}

static void test_the_mode_sets_the_pace(void) {
  record_updates(vector(4, true), 1);
  Fragment eager = {.raises_at_call = true};
  CHECK(!after(&training, last_fragment()).reason);
  CHECK(after(&training, &eager).kind == TT_CUT_READ && after(&training, &eager).pace == PACE_WAIT);
  scene.situation.mode = TT_MODE_STRICT;
  Cut cut = after(&training, last_fragment());
  CHECK(cut.reason && cut.kind == TT_CUT_OP && cut.count == 1 && cut.pace == PACE_QUEUED);
  CutQuestion overwrite = {AFTER_CALL, &scene.pending, &training, last_fragment(), true};
  CHECK(cuts_decide(&scene.situation, &overwrite).pace == PACE_FREE);
  scene.situation.mode = TT_MODE_DEBUG;
  CHECK(after(&training, last_fragment()).pace == PACE_WAIT);
}

static void test_only_a_collective_that_a_peer_awaits_cuts(void) {
  record_updates(vector(4, true), 3);
  Fragment sum = {.collective = &(Collective){.kind = TT_ALL_REDUCE}};
  Fragment message = {.collective = &(Collective){.kind = TT_MESSAGE}};
  CHECK(!after(&training, &sum).reason && after(&training, &message).kind == TT_CUT_COLLECTIVE);
  CutQuestion on_host = {AFTER_CALL, &scene.pending, &training, &sum, .carries_on_host = true};
  CHECK(cuts_decide(&scene.situation, &on_host).count == 3);
}

static Cut at_edge_of(TtGraph graph) {
  return cuts_decide(&scene.situation,
                     &(CutQuestion){AT_GRAPH_EDGE, &scene.pending, .graph = &graph});
}

static void test_a_decoding_step_is_cut_on_both_sides(void) {
  record_updates(vector(4, true), 6);
  Cut cut = at_edge_of((TtGraph){MIN_DECODING_STEP_NODES, true, true});
  CHECK(says(cut.reason, "decoding step") && cut.count == 6);
  CHECK(!at_edge_of((TtGraph){MIN_DECODING_STEP_NODES - 1, true, true}).reason);
  CHECK(!at_edge_of((TtGraph){MIN_DECODING_STEP_NODES, .updates_state = true}).reason);
  CHECK(!at_edge_of((TtGraph){MIN_DECODING_STEP_NODES, .gives_results = true}).reason);
}

static void test_a_loop_is_cut_and_layers_are_not(void) {
  Tensor x = vector(4, true);
  record_updates(x, FIRST_LOOP_SEARCH);
  Cut cut = after(&training, last_fragment());
  CHECK(cut.kind == TT_CUT_LOOP && cut.count == MIN_OPS_PER_LOOP_CUT && cut.again == cut.count);
  CHECK(cut.to_keep == 1 && cut.is_optional);
  record_updates(x, 1);
  CHECK(!after(&training, last_fragment()).reason); /* until the count has doubled */
  new_scene();
  for (int i = 0; i < FIRST_LOOP_SEARCH; i++) record_add(vector(4, true));
  CHECK(!after(&training, last_fragment()).reason);
}

static void test_pending_work_is_bounded(void) {
  tt_disable(1U << TT_OPTIMIZE_LOOP_CUTS);
  CutQuestion upload = {AFTER_UPLOAD, &scene.pending};
  history_note_upload(&scene.situation.history, 2LL * MAX_PENDING_UPLOAD_BYTES, &scene.pending);
  CHECK(!cuts_decide(&scene.situation, &upload).reason); /* nothing pending keeps that one */
  Tensor x = vector(4, true);
  record_updates(x, MAX_PENDING_OPS - 1);
  CHECK(!after(&training, last_fragment()).reason);
  record_updates(x, 1);
  CHECK(after(&training, last_fragment()).kind == TT_CUT_CAP);
  history_note_upload(&scene.situation.history, MAX_PENDING_UPLOAD_BYTES + 1LL, &scene.pending);
  CHECK(says(cuts_decide(&scene.situation, &upload).reason, "uploads"));
}

/* Draws weights and uses one. Gives how many records are taken for set-up work. */
static int setup_of_model(int weights) {
  next_step();
  Tensor weight = {0};
  for (int i = 0; i < weights; i++) {
    weight = vector(4, false);
    record(UNIFORM_IN_PLACE, (TtArg[]){tensor(&weight), number(0), number(1)});
  }
  Tensor x = vector(4, true);
  record(ADD, (TtArg[]){tensor(&x), tensor(&weight), number(1)});
  Setup setup = setup_decide(&scene.situation.history, &scene.pending, weights + 1, weights + 1);
  CHECK(!setup_uploads_zeros(&scene.pending) && (!setup.count || !setup.is_chosen[weights]));
  history_note_setup(&scene.situation.history, &setup);
  memory_free(setup.is_chosen);
  return setup.count;
}

static void test_drawing_weights_is_setup_work_unless_it_recurs(void) {
  CHECK(setup_of_model(MIN_SETUP_TENSORS - 1) == 0);
  CHECK(setup_of_model(MIN_SETUP_TENSORS) == MIN_SETUP_TENSORS);
  CHECK(setup_of_model(MIN_SETUP_TENSORS) == 0);
  scene.situation.history.step += RECENT_STEPS;
  CHECK(setup_of_model(MIN_SETUP_TENSORS) == MIN_SETUP_TENSORS);
}

/* Weights that are drawn anew each time, and then an optimizer's one op. */
static Setup setup_of_step(bool makes_state) {
  next_step();
  Tensor weight = {0};
  for (int i = 0; i < MIN_SETUP_TENSORS; i++) {
    weight = vector(4, false);
    record(UNIFORM_IN_PLACE, (TtArg[]){tensor(&weight), number(0), number(1)});
  }
  Tensor x = vector(4, !makes_state);
  if (makes_state)
    record(UNIFORM_IN_PLACE, (TtArg[]){tensor(&x), number(0), number(1)});
  else
    record(ADD, (TtArg[]){tensor(&x), tensor(&weight), number(1)});
  History *history = &scene.situation.history;
  Setup setup = setup_decide(history, &scene.pending, MIN_SETUP_TENSORS + 1, MIN_SETUP_TENSORS);
  history_note_setup(history, &setup);
  memory_free(setup.is_chosen);
  return setup;
}

static void test_a_steady_step_is_searched_for_setup_work_only_once(void) {
  CHECK(setup_of_step(false).count == MIN_SETUP_TENSORS);
  CHECK(setup_of_step(false).is_chosen != NULL);
  for (int i = 0; i < 2 * RECENT_STEPS; i++) CHECK(setup_of_step(false).is_chosen == NULL);
  CHECK(setup_of_step(true).count == 1);
  scene.situation.history.step += RECENT_STEPS;
  CHECK(setup_of_step(false).count == MIN_SETUP_TENSORS);
}

int main(void) {
  void (*const tests[])(void) = {
      test_a_second_backward_pass_cuts_at_the_end_of_the_first,
      test_inference_gets_head_starts_that_double,
      test_offloading_cuts_once_an_allowance_is_on_its_way,
      test_the_mode_sets_the_pace,
      test_only_a_collective_that_a_peer_awaits_cuts,
      test_a_decoding_step_is_cut_on_both_sides,
      test_a_loop_is_cut_and_layers_are_not,
      test_pending_work_is_bounded,
      test_drawing_weights_is_setup_work_unless_it_recurs,
      test_a_steady_step_is_searched_for_setup_work_only_once,
  };
  return run_scenes(tests, LENGTH_OF(tests));
}
