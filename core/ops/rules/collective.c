/* The two ops that engine/api/collectives.c records for a collective.
 *
 * Ranks may hold equal tensors as different views, but must run the same program. So `stage` first
 * gives the input a value of the agreed shape, and `collective` maps one whole value to another. */
#include <string.h>

#include "base/map.h"
#include "ir/collectives.h"
#include "ops/collective.h"
#include "ops/lowering.h"

static const Prim combiners[] = {[TT_SUM] = PRIM_ADD, [TT_PRODUCT] = PRIM_MUL, [TT_MIN] = PRIM_MIN,
                                 [TT_MAX] = PRIM_MAX, [TT_AND] = PRIM_AND,     [TT_OR] = PRIM_OR,
                                 [TT_XOR] = PRIM_XOR};

static Value load_input(Op *op) {
  Arg *input = arg(op, "input");
  Dims shape = ints_arg(op, "shape");
  DType dtype = dtype_arg(op, TT_NO_DTYPE);
  return is_given(input) ? ir_reshape(op->b, load(op, input), shape)
                         : ir_full(op->b, dtype, shape, 0);
}

/* A check for NaN would make one rank's program differ from the others'. */
static void give(Op *op, Value value) {
  Draft *draft = &op->lowering->draft;
  result(op, value);
  draft->fragment->checks.count = draft->conditions.count = 0;
}

static void lower_stage(Op *op) { give(op, load_input(op)); }

/* A TPU has 64-bit types as pairs of words, which its collectives can only move. */
static bool is_paired(DType dtype) { return dtype_bytes(dtype) == 8; }

static Value reduce_across(Builder *b, Prim prim, Prim combiner, Value x, Group group) {
  DType dtype = dtype_of(b, x);
  if (is_float8(dtype))
    return ir_convert(b, ir_collective(b, prim, combiner, ir_convert(b, x, TT_F32), group), dtype);
  /* XLA's CPU plugin joins only booleans bitwise. */
  bool is_bitwise = combiner == PRIM_AND || combiner == PRIM_OR || combiner == PRIM_XOR;
  if (!is_paired(dtype) && !is_bitwise) return ir_collective(b, prim, combiner, x, group);
  Prim move = prim == PRIM_ALL_REDUCE ? PRIM_ALL_GATHER : PRIM_ALL_TO_ALL;
  Value all = ir_collective(b, move, PRIM_POISON, x, group);
  Dims part = dims_replace(shape_of(b, all), 0, size_of(b, all, 0) / group.size);
  return ir_reduce(b, combiner, ir_reshape(b, all, dims_insert(part, 0, group.size)), DIMS(0));
}

/* Floats travel as their bits where a compiler might otherwise widen or add them. */
static Value as_bits(Builder *b, Value x) {
  DType dtype = dtype_of(b, x);
  return dtype_is(dtype, KIND_FLOAT | KIND_SIGNED)
             ? ir_bitcast(b, x, dtype_unsigned(dtype_bytes(dtype)))
             : x;
}

static Value from_bits(Builder *b, Value bits, DType dtype) {
  return dtype_of(b, bits) == dtype ? bits : ir_bitcast(b, bits, dtype);
}

/* XLA has no broadcast across devices here, so all ranks but the root give zeros to a maximum. */
static Value broadcast(Builder *b, Value x, Value is_root, int64_t root, Group group) {
  DType dtype = dtype_of(b, x);
  if (is_paired(dtype)) {
    Value all = ir_collective(b, PRIM_ALL_GATHER, PRIM_POISON, x, group);
    return ir_narrow(b, all, 0, root * size_of(b, x, 0), size_of(b, x, 0));
  }
  Value bits = as_bits(b, x);
  bits = ir_select(b, is_root, bits, ir_like(b, bits, 0));
  return from_bits(b, ir_collective(b, PRIM_ALL_REDUCE, PRIM_MAX, bits, group), dtype);
}

static Value move(Builder *b, Prim prim, Value x, Group group) {
  DType dtype = dtype_of(b, x);
  Value sent = dtype_bytes(dtype) == 1 ? as_bits(b, x) : x;
  return from_bits(b, ir_collective(b, prim, PRIM_POISON, sent, group), dtype);
}

static const Collective *describe(Op *op) {
  Fragment *fragment = op->lowering->draft.fragment;
  const Arg *ranks = arg(op, "ranks"), *call = arg(op, "call");
  size_t bytes = (size_t)ranks->count * sizeof(int64_t);
  Collective *collective = arena_allocate(&fragment->arena, sizeof *collective + bytes);
  if (!collective) {
    builder_fail_with(op->b, status_no_memory());
    return NULL;
  }
  collective->kind = (TtCollectiveKind)int_arg(op, "kind", 0);
  collective->is_promised = bool_arg(op, "is_promised", false);
  collective->rank_count = ranks->count;
  memcpy(collective->ranks, long_ints_arg(op, "ranks"), bytes);
  memcpy(collective->call.text, call->source->string, (size_t)call->source->count);
  collective->group = hash_bytes(collective->ranks, bytes);
  fragment->collective = collective;
  return collective;
}

static void lower_collective(Op *op) {
  Builder *b = op->b;
  const Collective *collective = describe(op);
  if (!collective) return;
  Group group = {collective->rank_count, collective->group};
  Prim combiner = combiners[int_arg(op, "reduction", TT_SUM)];
  int64_t root = int_arg(op, "root", 0);
  Arg *is_root = arg(op, "is_root");
  Value x = load_input(op);
  switch (collective->kind) {
    case TT_ALL_REDUCE: x = reduce_across(b, PRIM_ALL_REDUCE, combiner, x, group); break;
    case TT_REDUCE_SCATTER: x = reduce_across(b, PRIM_REDUCE_SCATTER, combiner, x, group); break;
    case TT_ALL_GATHER: x = move(b, PRIM_ALL_GATHER, x, group); break;
    case TT_ALL_TO_ALL: x = move(b, PRIM_ALL_TO_ALL, x, group); break;
    case TT_MESSAGE: x = move(b, PRIM_PERMUTE, x, group); break;
    case TT_BROADCAST: x = broadcast(b, x, load_as(op, is_root, TT_BOOL), root, group); break;
  }
  give(op, x);
}

const Rule collective_rules[] = {
    {"torchtpu::stage", lower_stage},
    {"torchtpu::collective", lower_collective},
    {0},
};
