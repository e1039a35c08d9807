/* A fragment is one op, lowered for one signature: a small IR function, where its parameters come
 * from, where its outputs go, and the conditions under which a later call may reuse it. */
#ifndef TT_OPS_FRAGMENT_H
#define TT_OPS_FRAGMENT_H

#include "base/memory.h"
#include "ir/padding/outline.h"

/* The type of a storage's value. TT_NO_DTYPE if it was never written. */
typedef struct ValueType {
  DType dtype;
  int rank;
  const int64_t *sizes;
} ValueType;

/* A tensor argument, with what the lowering may know about its storage. */
typedef struct Operand {
  const TtTensor *tensor;
  ValueType stored;
  int64_t storage_bytes;
  int owner;         /* the first operand that has the same storage */
  bool offset_moves; /* lower the offset as a run-time value */
} Operand;

enum { MAX_READ_BACKS = 8 };

/* A call with its tensors and scalars numbered in order. */
typedef struct Operands {
  const TtCall *call;
  VECTOR(Operand) tensors;
  VECTOR(const TtScalar *) scalars;
  int64_t read_backs[MAX_READ_BACKS];
  int read_back_count;
  bool check_nans;
} Operands;

typedef enum SourceKind {
  SOURCE_STORAGE, /* the value of tensor `index` */
  SOURCE_SCALAR,  /* scalar `index`, converted to `target` */
  SOURCE_START,   /* tensor `index`'s offset / `number` % `modulus` */
  SOURCE_SEED,
  SOURCE_POSITION, /* the generator's offset + `number` */
} SourceKind;

/* Where a parameter comes from. All but a storage are scalars of U32, I32, F32 or F64: a 64-bit
 * integer or a complex number is two of them, since a TPU has neither natively. */
typedef struct Source {
  SourceKind kind;
  int index;
  DType dtype;
  DType target;
  int64_t part; /* 1 for the high word or the imaginary part */
  int64_t number, modulus;
  double (*map)(double);
} Source;

/* A scalar's value for this call, and from that the bits of its parameter. */
uint64_t source_evaluate(const Source *source, const Operands *operands, const TtRandom *random);
uint64_t source_bits(const Source *source, uint64_t evaluated);

typedef enum GuardKind {
  GUARD_SCALAR_IS,
  GUARD_SCALAR_WITHIN,
  GUARD_SCALAR_FITS,   /* the dtype `number` */
  GUARD_DIFFERENCE_IS, /* scalar `index` less scalar `number` is `highest` */
  GUARD_PRECISION_IS,
  GUARD_OVERLAPS, /* tensors `index` and `number` overlap at least as much as `highest` */
  GUARD_OFFSET_IS,
  GUARD_START_AT_MOST, /* as SOURCE_START, against `highest` */
} GuardKind;

/* A question about what the signature leaves out, and the answer that the lowering got. */
typedef struct Guard {
  GuardKind kind;
  int index;
  int64_t number, modulus, highest;
  double low, high; /* for SCALAR_IS, the real and imaginary parts */
  int64_t answer;
} Guard;

bool guard_answer(const Guard *guard, const Operands *operands);

typedef struct Output {
  ValueType type;
  int tensor;   /* the operand whose storage takes it, or -1 for a new storage */
  int replaces; /* which of the storage parameters was that operand's old value, or -1 */
} Output;

/* A check on the device. Its id comes from its words, so programs print alike in all processes. */
typedef struct Check {
  uint32_t id;
  TtCode code;
  const char *message;
} Check;

typedef struct Result {
  TtResult result;
  int output;    /* a new storage's value, or -1 */
  int64_t bytes; /* a new storage's size */
} Result;

typedef enum FragmentKind {
  FRAGMENT_COMPLETE,
  FRAGMENT_PROBE,    /* its one output is an int64 that the rule wants to read back */
  FRAGMENT_RESIZE,   /* only results, which say how to resize the out= tensors */
  FRAGMENT_DECLINED, /* only guards and a reason */
} FragmentKind;

/* A marker is a copy of its tensors that gives structure to the trace that it is recorded in. See
 * rules/control.c. */
typedef enum Marker {
  MARKER_NONE,
  MARKER_IF,
  MARKER_ELSE,
  MARKER_END_IF,
  MARKER_WHILE,
  MARKER_FOR,
  MARKER_END_LOOP,
  MARKER_INPUTS,
  MARKER_OUTPUTS,
} Marker;

typedef struct Fragment {
  FragmentKind kind;
  Marker marker;
  const struct Collective *collective; /* NULL for any other op */
  Graph *graph;                        /* returns the outputs, then a boolean for each check */
  VECTOR(Source) sources;
  VECTOR(Guard) guards;
  VECTOR(Output) outputs;
  VECTOR(Check) checks;
  VECTOR(Result) results;
  int input_count; /* sources that are storages */
  int inner_ops;   /* how many ops a traced fragment stands for, beyond the first */
  uint64_t random_advance;
  bool raises_at_call; /* its checks are waited for, in every mode */
  const char *name, *description, *reason;
  const char *warning; /* for each call, or NULL */
  Arena arena;

  /* The cache's, under its lock. */
  int references;
  uint32_t id;
  uint64_t step; /* in which it was made */
  bool keys_a_plan, has_own_room;

  /* These are made on first need. */
  Outline outline;
  const struct Costs *priced_by;
  double running_cost;
  uint64_t size_hash, exact_hash;    /* of the outline's structure, with its sizes or all numbers */
  VECTOR(struct Fragment *) members; /* see record/members.h */
  VECTOR(int) member_slots;
  double passed_bytes; /* the most that is on its way between members at one time */
  int slot_count;      /* negative if it cannot be split */

  struct Fragment *next;
} Fragment;

void fragment_release(Fragment *fragment);

/* Fills in its outline: the graph's structure, and what else of the fragment shapes a program. */
TtStatus fragment_take_outline(Fragment *fragment);

/* As how many plain ops it counts when it is compiled. Its outline must have been taken. */
static inline int fragment_weight(const Fragment *fragment) {
  enum { NODES_PER_OP = 16 };
  return 1 + fragment->outline.node_count / NODES_PER_OP;
}

/* Whether every guard gets its old answer. */
bool fragment_fits(const Fragment *fragment, const Operands *operands);

/* If the fragment would fit but for offsets, marks those that differ or already move. */
bool fragment_mark_moving_offsets(const Fragment *fragment, Operands *operands);

#endif
