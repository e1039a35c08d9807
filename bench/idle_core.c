/* Stands in front of the core, under LD_PRELOAD, so that its calls can be made to do nothing.
 *
 * While it listens, it passes each call on and keeps the answer. While it is idle, it gives those
 * answers back in order. That serves a step that makes the same calls as the one that it heard. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "torchtpu.h"

enum { PASS, LISTEN, IDLE };
enum { MAX_ANSWERS = 1 << 16 };

#define REAL(name) ((__typeof__(name) *)real_##name)
#define CALLS(X)        \
  X(tt_call)            \
  X(tt_storage_create)  \
  X(tt_storage_release) \
  X(tt_storage_share)   \
  X(tt_storage_read)    \
  X(tt_storage_bytes)
#define DECLARE(name) static void (*real_##name)(void);
CALLS(DECLARE)

static int state, heard, given;
static struct Answer {
  const TtOp *op;
  TtResults results;
  void *pointer; /* a storage, or the bytes of one */
} answers[MAX_ANSWERS];

TT_API void idle_core_open(const char *path);
TT_API void idle_core_set_state(int wanted);

void idle_core_open(const char *path) {
  void *library = dlopen(path, RTLD_NOW);
#define FIND(name) *(void **)&real_##name = dlsym(library, #name);
  CALLS(FIND)
}

void idle_core_set_state(int wanted) {
  if (state == IDLE && given != heard) abort();
  state = wanted;
  given = 0;
}

static void *copy_of(const void *bytes, size_t size) {
  void *copy = malloc(size + 1);
  if (!copy) abort();
  return size ? memcpy(copy, bytes, size) : copy;
}

static void keep(struct Answer answer) {
  if (heard == MAX_ANSWERS) abort();
  answers[heard++] = answer;
}

static const struct Answer *next_answer(const TtOp *op) {
  if (given == heard || answers[given].op != op) abort();
  return &answers[given++];
}

/* Each new tensor gets an empty storage of the right size, which is never released. */
static TtResults lasting(TtResults results) {
  TtResult *items = copy_of(results.items, (size_t)results.count * sizeof *items);
  for (TtResult *item = items; item < items + results.count; item++) {
    TtTensor *tensor = &item->tensor;
    tensor->sizes = copy_of(tensor->sizes, (size_t)tensor->rank * sizeof *tensor->sizes);
    tensor->strides = copy_of(tensor->strides, (size_t)tensor->rank * sizeof *tensor->strides);
    if (item->kind == TT_RESULT_NEW)
      tensor->storage = REAL(tt_storage_create)(REAL(tt_storage_bytes)(tensor->storage));
  }
  results.items = items;
  return results;
}

TtStatus tt_call(const TtCall *call, TtResults *out_results) {
  if (state == IDLE) {
    *out_results = next_answer(call->op)->results;
    return NULL;
  }
  TtStatus status = REAL(tt_call)(call, out_results);
  if (state == LISTEN && status) abort();
  if (state == LISTEN) keep((struct Answer){call->op, lasting(*out_results), NULL});
  return status;
}

TtStorage *tt_storage_create(int64_t bytes) {
  if (state == IDLE) return next_answer(NULL)->pointer;
  if (state == LISTEN) keep((struct Answer){.pointer = REAL(tt_storage_create)(bytes)});
  return REAL(tt_storage_create)(bytes);
}

void tt_storage_release(TtStorage *storage) {
  if (state != IDLE) REAL(tt_storage_release)(storage);
}

void tt_storage_share(TtStorage *target, const TtStorage *source) {
  if (state != IDLE) REAL(tt_storage_share)(target, source);
}

TtStatus tt_storage_read(TtStorage *storage, void *out_data) {
  size_t bytes = (size_t)REAL(tt_storage_bytes)(storage);
  if (state == IDLE) {
    memcpy(out_data, next_answer(NULL)->pointer, bytes);
    return NULL;
  }
  TtStatus status = REAL(tt_storage_read)(storage, out_data);
  if (state == LISTEN) keep((struct Answer){.pointer = copy_of(out_data, bytes)});
  return status;
}
