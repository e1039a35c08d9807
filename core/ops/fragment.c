/* Reusing a fragment: its guards and its run-time scalars. */
#include "ops/fragment.h"

#include <string.h>

#include "base/map.h"
#include "ops/geometry.h"
#include "ops/scalar.h"

void fragment_release(Fragment *fragment) {
  if (!fragment || --fragment->references) return;
  graph_release(fragment->graph);
  VECTOR_FREE(&fragment->sources);
  VECTOR_FREE(&fragment->guards);
  VECTOR_FREE(&fragment->outputs);
  VECTOR_FREE(&fragment->checks);
  VECTOR_FREE(&fragment->results);
  for (int i = 0; i < fragment->members.count; i++) fragment_release(fragment->members.items[i]);
  VECTOR_FREE(&fragment->members);
  VECTOR_FREE(&fragment->member_slots);
  arena_deinitialize(&fragment->arena);
  memory_free(fragment);
}

TtStatus fragment_take_outline(Fragment *fragment) {
  Outline *outline = &fragment->outline;
  if (outline->structure) return NULL;
  TRY(graph_outline(fragment->graph, &fragment->arena, outline));
  uint64_t hash = hash_combine(outline->structure, (uint64_t)fragment->checks.count);
  for (int i = 0; i < fragment->sources.count; i++)
    hash = hash_combine(hash, fragment->sources.items[i].kind == SOURCE_STORAGE);
  for (int i = 0; i < fragment->outputs.count; i++)
    hash = hash_combine(hash, (uint64_t)fragment->outputs.items[i].replaces);
  outline->structure = hash | 1;
  fragment->size_hash = fragment->exact_hash = hash;
  for (const Number *number = outline->numbers; number < outline->numbers + outline->count;
       number++) {
    fragment->exact_hash = hash_combine(fragment->exact_hash, (uint64_t)number->value);
    if (number->kind == NUMBER_SIZE)
      fragment->size_hash = hash_combine(fragment->size_hash, (uint64_t)number->value);
  }
  return NULL;
}

static uint64_t double_bits(double number) {
  uint64_t bits;
  memcpy(&bits, &number, sizeof bits);
  return bits;
}

static uint64_t float_bits(float number) {
  uint32_t bits;
  memcpy(&bits, &number, sizeof bits);
  return bits;
}

static uint64_t evaluate_scalar(const Source *source, TtScalar scalar) {
  if (source->map) scalar = (TtScalar){.dtype = TT_F64, .real = source->map(scalar_real(&scalar))};
  if (source->target == TT_BOOL) return scalar_real(&scalar) != 0 || scalar_imag(&scalar) != 0;
  if (dtype_is(source->target, KIND_INTEGER)) return (uint64_t)scalar_integer(&scalar);
  double part = source->part ? scalar_imag(&scalar) : scalar_real(&scalar);
  if (source->dtype == TT_F64) return double_bits(part);
  /* By way of a double, a large integer would be rounded twice. */
  bool is_integer = !source->part && dtype_is(scalar.dtype, KIND_SIGNED);
  return float_bits(is_integer ? (float)scalar.integer : (float)part);
}

static int64_t offset_of(const Operands *operands, int index) {
  return operands->tensors.items[index].tensor->offset;
}

uint64_t source_evaluate(const Source *source, const Operands *operands, const TtRandom *random) {
  switch (source->kind) {
    case SOURCE_SCALAR: return evaluate_scalar(source, *operands->scalars.items[source->index]);
    case SOURCE_START:
      return (uint64_t)(offset_of(operands, source->index) / source->number % source->modulus);
    case SOURCE_SEED: return random->seed;
    case SOURCE_POSITION: return random->offset + (uint64_t)source->number;
    case SOURCE_STORAGE: break;
  }
  return 0;
}

uint64_t source_bits(const Source *source, uint64_t evaluated) {
  if (source->dtype == TT_F64) return evaluated;
  return source->dtype == TT_U32 && source->part ? evaluated >> 32 : (uint32_t)evaluated;
}

static bool scalar_answer(const Guard *guard, const TtScalar *scalar) {
  double real = scalar_real(scalar), imag = scalar_imag(scalar);
  if (guard->kind == GUARD_SCALAR_FITS) return scalar_fits(scalar, (DType)guard->number);
  if (guard->kind == GUARD_SCALAR_WITHIN)
    return imag == 0 && guard->low <= real && real <= guard->high;
  return scalar_integer(scalar) == guard->number && double_bits(real) == double_bits(guard->low) &&
         double_bits(imag) == double_bits(guard->high);
}

bool guard_answer(const Guard *guard, const Operands *operands) {
  switch (guard->kind) {
    case GUARD_SCALAR_IS:
    case GUARD_SCALAR_WITHIN:
    case GUARD_SCALAR_FITS: return scalar_answer(guard, operands->scalars.items[guard->index]);
    case GUARD_DIFFERENCE_IS:
      return scalar_difference(operands->scalars.items[guard->index],
                               operands->scalars.items[guard->number]) == guard->highest;
    case GUARD_PRECISION_IS: return operands->call->matmul_precision() == guard->number;
    case GUARD_OVERLAPS:
      return tensors_overlap(operands->tensors.items[guard->index].tensor,
                             operands->tensors.items[guard->number].tensor) >= guard->highest;
    case GUARD_OFFSET_IS: return offset_of(operands, guard->index) == guard->number;
    case GUARD_START_AT_MOST:
      return offset_of(operands, guard->index) / guard->number % guard->modulus <= guard->highest;
  }
  return false;
}

bool fragment_fits(const Fragment *fragment, const Operands *operands) {
  for (int i = 0; i < fragment->guards.count; i++) {
    const Guard *guard = &fragment->guards.items[i];
    if (guard_answer(guard, operands) != guard->answer) return false;
  }
  return true;
}

static bool is_about_an_offset(const Guard *guard) {
  return guard->kind == GUARD_OFFSET_IS || guard->kind == GUARD_START_AT_MOST;
}

bool fragment_mark_moving_offsets(const Fragment *fragment, Operands *operands) {
  for (int i = 0; i < fragment->guards.count; i++) {
    const Guard *guard = &fragment->guards.items[i];
    if (!is_about_an_offset(guard) && guard_answer(guard, operands) != guard->answer) return false;
  }
  for (int i = 0; i < fragment->guards.count; i++) {
    const Guard *guard = &fragment->guards.items[i];
    if (guard->kind == GUARD_START_AT_MOST ||
        (guard->kind == GUARD_OFFSET_IS && !guard_answer(guard, operands)))
      operands->tensors.items[guard->index].offset_moves = true;
  }
  return true;
}
