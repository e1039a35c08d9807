/* The compiler splits a collective that it overlaps into a start and an end, in one of three ways:
 * as ops of its own, as an asynchronous call, or as a chain of fusions that each do a part of it.
 */
#include "runtime/offline/overlap.h"

typedef bool Test(const HloInstruction *instruction);

static bool holds(const HloInstruction *instruction, Test *test) {
  if (test(instruction)) return true;
  for (int i = 0; i < instruction->callee_count; i++)
    for (int j = 0; j < instruction->callees[i]->count; j++)
      if (holds(&instruction->callees[i]->instructions[j], test)) return true;
  return false;
}

static bool is_collective(const HloInstruction *instruction) {
  return instruction->opcode >= HLO_ALL_GATHER && instruction->opcode <= HLO_PERMUTE_START;
}

static bool is_chain_start(const HloInstruction *instruction) {
  return bytes_equal(instruction->label, "AsyncCollectiveStart");
}

static bool is_chain_end(const HloInstruction *instruction) {
  return bytes_equal(instruction->label, "AsyncCollectiveDone");
}

static bool is_start(const HloInstruction *instruction) {
  return instruction->opcode == HLO_ASYNC_START || holds(instruction, is_chain_start) ||
         (instruction->opcode >= HLO_ALL_GATHER_START && instruction->opcode <= HLO_PERMUTE_START);
}

static bool is_product(const HloInstruction *instruction) {
  return instruction->opcode == HLO_CONVOLUTION;
}

static bool computes(const HloInstruction *instruction) {
  return holds(instruction, is_product) ||
         (instruction->opcode == HLO_FUSION && !holds(instruction, is_collective));
}

/* Whether it takes what the other gives, directly or as an element. */
static bool takes(const HloInstruction *user, const HloInstruction *source) {
  for (int i = 0; i < user->operand_count; i++) {
    const HloInstruction *operand = user->operands[i];
    if (operand->opcode == HLO_GET_TUPLE_ELEMENT) operand = operand->operands[0];
    if (operand == source) return true;
  }
  return false;
}

/* The end of a collective, or the next link of its chain. */
static const HloInstruction *successor(const HloComputation *entry, const HloInstruction *start) {
  for (const HloInstruction *next = start + 1; next < entry->instructions + entry->count; next++)
    if (next->opcode != HLO_GET_TUPLE_ELEMENT && takes(next, start)) return next;
  return NULL;
}

static bool is_overlapped(const HloComputation *entry, const HloInstruction *start) {
  const HloInstruction *end = successor(entry, start);
  if (!end) return false;
  if (holds(start, is_chain_start) && !holds(end, is_chain_end)) return true;
  for (const HloInstruction *other = entry->instructions;
       other < entry->instructions + entry->count; other++)
    if (other->turn > start->turn && other->turn < end->turn && computes(other)) return true;
  return false;
}

/* A later link holds the collective again, and takes the state that the link before it gave. */
static bool continues_chain(const HloInstruction *instruction) {
  if (instruction->opcode == HLO_ASYNC_DONE || holds(instruction, is_chain_end)) return true;
  return instruction->opcode == HLO_FUSION &&
         bytes_after(instruction->callees[0]->name, "async_collective_fusion").data;
}

void count_collectives(const HloComputation *entry, TtEstimate *estimate) {
  estimate->collectives = estimate->overlapped_collectives = 0;
  for (int i = 0; i < entry->count; i++) {
    const HloInstruction *instruction = &entry->instructions[i];
    if (!holds(instruction, is_collective) || continues_chain(instruction)) continue;
    estimate->collectives++;
    estimate->overlapped_collectives += is_start(instruction) && is_overlapped(entry, instruction);
  }
}
