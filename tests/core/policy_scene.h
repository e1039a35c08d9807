/* Pending work for the policies' tests. It is lowered and recorded as the engine does, but no
 * device is opened and nothing is launched. */
#ifndef TT_TESTS_CORE_POLICY_SCENE_H
#define TT_TESTS_CORE_POLICY_SCENE_H

#include <stdlib.h>

#include "engine/policy/forms.h"
#include "engine/record/signature.h"
#include "engine_calls.h"

static struct {
  Heap heap;
  Fragments fragments;
  Signature signature;
  Recording pending;
  Situation situation;
  Batch batch;
} scene;

/* Drops all tensors and pending work, as a launch does, and keeps the history. */
static inline void next_step(void) {
  recording_remove_first(&scene.pending, scene.pending.records.count);
  while (scene.heap.newest_storage) storage_release(&scene.heap, scene.heap.newest_storage);
  scene.situation.history.step++;
}

static inline void new_scene(void) {
  next_step();
  history_forget_programs(&scene.situation.history);
  scene.pending.heap = &scene.heap;
  scene.situation = (Situation){TT_MODE_FUSED, .costs = costs_for("cpu", "cpu"), .history.step = 1};
  tt_disable(0);
}

static inline void drop(Tensor x) { storage_release(&scene.heap, x.storage); }

/* A float tensor that an earlier step has computed, or one of this step that is not written. */
static inline Tensor vector(int64_t length, bool has_value) {
  uint64_t step = scene.situation.history.step - has_value;
  Tensor x = {storage_create(&scene.heap, 4 * length, step, 0), TT_F32, 1, {length}, {1}};
  if (has_value) x.storage->cell = cell_create(&scene.heap, (ValueType){TT_F32, 1, x.sizes});
  return x;
}

static inline Fragment *last_fragment(void) {
  return scene.pending.records.items[scene.pending.records.count - 1].fragment;
}

/* For an op of one output. Gives the result, which is the first argument if that is written. */
static inline Tensor record(OpName op, const TtArg *args) {
  TtCall request = call_of(op, args);
  uint64_t step = scene.situation.history.step;
  Fragment *fragment = NULL;
  CHECK_OK(signature_describe(&scene.signature, &scene.heap, &request, false));
  if (!CHECK_OK(fragments_obtain(&scene.fragments, &scene.signature, step, &fragment))) abort();
  CHECK_OK(recording_append(&scene.pending, fragment, &scene.signature.operands, &generator, step));
  const Result *result = &fragment->results.items[0];
  bool is_new = result->result.kind == TT_RESULT_NEW;
  Tensor x = tensor_from(is_new ? &result->result.tensor : &args[0].tensor);
  if (is_new) x.storage = storage_create(&scene.heap, result->bytes, step, 0);
  storage_assign(x.storage,
                 cell_retain(scene.pending.outputs.items[scene.pending.outputs.count - 1]));
  return x;
}

static inline Tensor record_add(Tensor x) {
  return record(ADD, (TtArg[]){tensor(&x), number(1), number(1)});
}

static inline void record_updates(Tensor x, int count) {
  while (count--) record(ADD_IN_PLACE, (TtArg[]){tensor(&x), number(1), number(1)});
}

static inline Batch *gather(void) {
  CHECK_OK(batch_gather(&scene.batch, &scene.pending, scene.pending.records.count));
  CHECK_OK(batch_take_outline(&scene.batch, scene.situation.costs));
  return &scene.batch;
}

static inline bool says(const char *reason, const char *words) {
  return reason && strstr(reason, words);
}

static inline int run_scenes(void (*const *tests)(void), int count) {
  create_ops();
  for (int i = 0; i < count; i++) {
    new_scene();
    tests[i]();
  }
  new_scene();
  release_ops();
  CHECK(!tt_is_open());
  return check_summary();
}

#endif
