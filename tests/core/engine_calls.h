/* Tensors and a few ops over torchtpu.h, as small a stand-in for the bridge as the tests need. */
#ifndef TT_TESTS_ENGINE_CALLS_H
#define TT_TESTS_ENGINE_CALLS_H

#include "check.h"

#define LENGTH_OF(array) ((int)(sizeof(array) / sizeof *(array)))

enum { MAX_ELEMENTS = 64 };

/* Of rank 0 to 2. A view borrows its storage. */
typedef struct Tensor {
  TtStorage *storage;
  TtDType dtype;
  int rank;
  int64_t sizes[2], strides[2], offset;
} Tensor;

typedef enum OpName {
  ADD,
  ADD_IN_PLACE,
  ADD_OUT,
  SUM,
  INDEX_SELECT,
  NONZERO,
  UNIFORM_IN_PLACE,
  ADD_TO_EACH,
  NO_RULE,
  OP_COUNT
} OpName;

static const TtMode modes[] = {TT_MODE_DEBUG, TT_MODE_STRICT, TT_MODE_FUSED};
static TtOp *ops[OP_COUNT];
static TtRandom generator;

static inline void create_ops(void) {
  static const TtParameter plain[] = {{"self"}, {"other"}, {"alpha"}, {"out", true, true}};
  static const TtParameter in_place[] = {{"self", true}, {"other"}, {"alpha"}};
  static const TtParameter indexed[] = {{"self"}, {"dim"}, {"index"}};
  static const TtParameter ranged[] = {{"self", true}, {"from"}, {"to"}};
  static const TtParameter listed[] = {{"self", true}, {"scalar"}};
  static const TtSchema schemas[OP_COUNT] = {
      {"add", "Tensor", plain, 3, 1},      {"add_", "Tensor", in_place, 3, 1},
      {"add", "out", plain, 4, 1},         {"sum", "", plain, 1, 1},
      {"index_select", "", indexed, 3, 1}, {"nonzero", "", plain, 1, 1},
      {"uniform_", "", ranged, 3, 1},      {"_foreach_add_", "Scalar", listed, 2, 0},
      {"test::no_rule", "", plain, 1, 1},
  };
  for (int i = 0; i < OP_COUNT; i++) CHECK_OK(tt_op_create(&schemas[i], &ops[i]));
}

static inline void release_ops(void) {
  for (int i = 0; i < OP_COUNT; i++) tt_op_release(ops[i]);
}

static inline TtArg tensor(const Tensor *x) {
  return (TtArg){TT_ARG_TENSOR,
                 .tensor = {x->storage, x->sizes, x->strides, x->offset, x->rank, x->dtype}};
}

static inline TtArg number(double value) {
  return (TtArg){TT_ARG_SCALAR, .scalar = {TT_F64, true, .real = value}};
}

static inline TtPrecision highest_precision(void) { return TT_PRECISION_HIGHEST; }

static inline TtCall call_of(OpName op, const TtArg *args) {
  return (TtCall){ops[op], args, TT_F32, highest_precision,
                  op == UNIFORM_IN_PLACE ? &generator : NULL};
}

static inline Tensor tensor_from(const TtTensor *given) {
  Tensor x = {given->storage, given->dtype, given->rank, .offset = given->offset};
  for (int i = 0; i < x.rank; i++) {
    x.sizes[i] = given->sizes[i];
    x.strides[i] = given->strides[i];
  }
  return x;
}

/* Gives the first result, if it is wanted. That has a storage only if it is new. */
static inline TtStatus call(OpName op, const TtArg *args, Tensor *out_result) {
  TtCall request = call_of(op, args);
  TtResults results;
  TtStatus status = tt_call(&request, &results);
  if (out_result) *out_result = status ? (Tensor){0} : tensor_from(&results.items[0].tensor);
  tt_deliver_log();
  return status;
}

static inline TtStatus add(const Tensor *x, TtArg other, Tensor *out_sum) {
  return call(ADD, (TtArg[]){tensor(x), other, number(1)}, out_sum);
}

static inline TtStatus add_in_place(const Tensor *x, TtArg other) {
  return call(ADD_IN_PLACE, (TtArg[]){tensor(x), other, number(1)}, NULL);
}

static inline TtStatus pick(const Tensor *x, const Tensor *index, Tensor *out_picked) {
  return call(INDEX_SELECT, (TtArg[]){tensor(x), {TT_ARG_INT}, tensor(index)}, out_picked);
}

static inline Tensor unwritten(TtDType dtype, int64_t length) {
  return (Tensor){tt_storage_create(length * (dtype == TT_I64 ? 8 : 4)), dtype, 1, {length}, {1}};
}

static inline Tensor view(const Tensor *x, int64_t offset, int64_t length, int64_t step) {
  return (Tensor){x->storage, x->dtype, 1, {length}, {step}, offset};
}

static inline TtStatus upload(const Tensor *x, const void *data) {
  return tt_storage_write(x->storage, x->dtype, x->rank, x->sizes, data);
}

/* Writes 0, 1, 2 and so on. */
static inline TtStatus upload_ramp(const Tensor *x) {
  float data[MAX_ELEMENTS];
  for (int i = 0; i < MAX_ELEMENTS; i++) data[i] = (float)i;
  return upload(x, data);
}

static inline Tensor ramp(int64_t length) {
  Tensor x = unwritten(TT_F32, length);
  CHECK_OK(upload_ramp(&x));
  return x;
}

static inline void release(Tensor *x) {
  tt_storage_release(x->storage);
  x->storage = NULL;
}

/* Whether the whole storage is these bytes. */
static inline bool holds(const Tensor *x, const void *expected, size_t bytes) {
  int64_t data[MAX_ELEMENTS];
  return tt_storage_bytes(x->storage) == (int64_t)bytes &&
         CHECK_OK(tt_storage_read(x->storage, data)) && memcmp(data, expected, bytes) == 0;
}

#define HOLDS(x, Item, ...) holds(x, (Item[]){__VA_ARGS__}, sizeof((Item[]){__VA_ARGS__}))

static inline TtStats stats(void) {
  TtStats now;
  tt_stats(&now);
  return now;
}

static inline bool no_tensor_is_alive(void) {
  TtMemory memory;
  tt_memory(&memory);
  return !memory.storages.current && !memory.storage_bytes.current && !memory.buffer_bytes.current;
}

#endif
