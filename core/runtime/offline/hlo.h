/* As much of a compiled XLA module as an estimate needs. It points into the serialized bytes. */
#ifndef TT_RUNTIME_OFFLINE_HLO_H
#define TT_RUNTIME_OFFLINE_HLO_H

#include "base/memory.h"
#include "base/protobuf.h"
#include "base/status.h"

/* X(name, XLA's name): the opcodes that we tell apart. */
#define HLO_OPCODES(X)                                   \
  X(ADD, "add")                                          \
  X(AFTER_ALL, "after-all")                              \
  X(AND, "and")                                          \
  X(ASYNC_DONE, "async-done")                            \
  X(ASYNC_START, "async-start")                          \
  X(BARRIER, "opt-barrier")                              \
  X(BITCAST, "bitcast")                                  \
  X(BITCAST_CONVERT, "bitcast-convert")                  \
  X(BROADCAST, "broadcast")                              \
  X(CALL, "call")                                        \
  X(COMPARE, "compare")                                  \
  X(CONCATENATE, "concatenate")                          \
  X(CONDITIONAL, "conditional")                          \
  X(CONSTANT, "constant")                                \
  X(CONVERT, "convert")                                  \
  X(CONVOLUTION, "convolution")                          \
  X(COPY, "copy")                                        \
  X(COPY_DONE, "copy-done")                              \
  X(COPY_START, "copy-start")                            \
  X(CUSTOM_CALL, "custom-call")                          \
  X(DYNAMIC_SLICE, "dynamic-slice")                      \
  X(DYNAMIC_UPDATE_SLICE, "dynamic-update-slice")        \
  X(FUSION, "fusion")                                    \
  X(GATHER, "gather")                                    \
  X(GET_TUPLE_ELEMENT, "get-tuple-element")              \
  X(IOTA, "iota")                                        \
  X(OR, "or")                                            \
  X(PAD, "pad")                                          \
  X(PARAMETER, "parameter")                              \
  X(REDUCE, "reduce")                                    \
  X(RESHAPE, "reshape")                                  \
  X(REVERSE, "reverse")                                  \
  X(SCATTER, "scatter")                                  \
  X(SELECT, "select")                                    \
  X(SLICE, "slice")                                      \
  X(SUBTRACT, "subtract")                                \
  X(TRANSPOSE, "transpose")                              \
  X(TUPLE, "tuple")                                      \
  X(WHILE, "while")                                      \
  /* The collectives, and last those that only start. */ \
  X(ALL_GATHER, "all-gather")                            \
  X(ALL_REDUCE, "all-reduce")                            \
  X(ALL_TO_ALL, "all-to-all")                            \
  X(REDUCE_SCATTER, "reduce-scatter")                    \
  X(PERMUTE, "collective-permute")                       \
  X(ALL_GATHER_START, "all-gather-start")                \
  X(ALL_REDUCE_START, "all-reduce-start")                \
  X(PERMUTE_START, "collective-permute-start")

#define HLO_ENUMERATOR(name, text) HLO_##name,
typedef enum HloOpcode { HLO_OTHER, HLO_OPCODES(HLO_ENUMERATOR) HLO_OPCODE_COUNT } HloOpcode;
#undef HLO_ENUMERATOR

/* XLA's numbers for the element types that a loop may count in. */
typedef enum HloType { HLO_PRED = 1, HLO_S32 = 4, HLO_S64 = 5, HLO_U32 = 8, HLO_U64 = 9 } HloType;

typedef struct HloComputation HloComputation;

typedef struct HloInstruction {
  HloOpcode opcode;
  HloType type;
  double elements, bytes; /* of the result, summed over a tuple */
  double hbm_bytes;       /* the part that is not in the chip's fast memory */
  double cycles;          /* the compiler's estimate; negative if it has none */
  double product_flops;   /* of a convolution, which is also how a TPU multiplies matrices */
  int64_t number;         /* a parameter's, a tuple element's, or an integer constant's value */
  Bytes label;            /* a comparison's direction, or a custom call's target */
  int turn;               /* in the entry computation's schedule */
  int operand_count, callee_count;
  const struct HloInstruction **operands;
  const HloComputation **callees; /* for a loop, its body and then its condition */
  Bytes shape;
} HloInstruction;

/* Operands come before their users, and no computation reaches itself. A fusion has a callee, and
 * an element of a tuple has an operand. */
struct HloComputation {
  HloInstruction *instructions;
  int count;
  const HloInstruction *root;
  Bytes name;
  int depth;             /* of the calls within it */
  double expanded_count; /* with the instructions of those calls */
};

/* Parses an HloModuleProtoWithConfig into the arena. */
TtStatus hlo_parse(Bytes module_with_config, Arena *arena, const HloComputation **out_entry);

#endif
