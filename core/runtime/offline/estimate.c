/* The compiler's own figures count a loop's body once, and leave out copies, gathers and scatters.
 * We walk the compiled program and put those in. */
#include "runtime/offline/estimate.h"

#include <math.h>

#include "runtime/offline/overlap.h"
#include "runtime/offline/trips.h"

/* Arithmetic that the compiler gives no cycles for, such as a sort, makes the time unknown, unless
 * its floor is below this share of the whole. Most models have a little: pooling, for one. */
#define NEGLIGIBLE_SHARE 0.05

/* One bit each, so that a fusion has the union of its parts'. Zero costs nothing. */
typedef enum Role {
  COMPUTES = 1,
  MOVES = 2,
  READS_PART = 4,
  WRITES_PART = 8,
  MULTIPLIES = 16
} Role;

/* NaN is unknown, and spreads through sums by itself. */
typedef struct Work {
  double cycles;
  double unpriced_cycles;        /* the part that is only a floor under arithmetic */
  double flops, bytes;           /* in all trips */
  double flops_once, bytes_once; /* with each loop's body counted once */
  double product_flops, memory_bound_cycles;
} Work;

/* The chip, and the patience that all of a program's loops share. */
typedef struct Pricing {
  const Chip *chip;
  int steps_left;
} Pricing;

/* Enough for a million trips in the smallest module, and no more than seconds in any. */
static Pricing pricing_for(const Chip *chip, Bytes module) {
  return (Pricing){chip, (int)fmin(1 << 27, 8192.0 * (double)module.size)};
}

static void add_work(Work *total, Work part, double times) {
  total->cycles += times * part.cycles;
  total->unpriced_cycles += times * part.unpriced_cycles;
  total->flops += times * part.flops;
  total->bytes += times * part.bytes;
  total->product_flops += times * part.product_flops;
  total->memory_bound_cycles += times * part.memory_bound_cycles;
  total->flops_once += part.flops_once;
  total->bytes_once += part.bytes_once;
}

static unsigned custom_call_role(Bytes target) {
  if (bytes_equal(target, "AllocateBuffer") || bytes_equal(target, "ConcatBitcast") ||
      bytes_equal(target, "AssumeGatherIndicesInBound"))
    return 0;
  return bytes_after(target, "X64").data ? MOVES : COMPUTES; /* halves of 64-bit numbers */
}

static unsigned role_of(const HloInstruction *instruction) {
  unsigned role = 0;
  switch (instruction->opcode) {
    case HLO_AFTER_ALL:
    case HLO_ASYNC_START:
    case HLO_BARRIER:
    case HLO_BITCAST:
    case HLO_CONSTANT:
    case HLO_COPY_START:
    case HLO_GET_TUPLE_ELEMENT:
    case HLO_PARAMETER:
    case HLO_TUPLE: return 0;
    case HLO_ASYNC_DONE:
    case HLO_BITCAST_CONVERT:
    case HLO_BROADCAST:
    case HLO_CONCATENATE:
    case HLO_COPY:
    case HLO_COPY_DONE:
    case HLO_IOTA:
    case HLO_PAD:
    case HLO_RESHAPE:
    case HLO_REVERSE:
    case HLO_TRANSPOSE: return MOVES;
    case HLO_DYNAMIC_SLICE:
    case HLO_GATHER:
    case HLO_SLICE: return READS_PART;
    case HLO_DYNAMIC_UPDATE_SLICE:
    case HLO_SCATTER: return WRITES_PART;
    case HLO_CONVOLUTION: return COMPUTES | MULTIPLIES;
    case HLO_CUSTOM_CALL: return custom_call_role(instruction->label);
    case HLO_FUSION:
      for (int i = 0; i < instruction->callees[0]->count; i++)
        role |= role_of(&instruction->callees[0]->instructions[i]);
      return role;
    default: return COMPUTES;
  }
}

static double flops_of(const HloInstruction *instruction, bool products_only) {
  if (instruction->opcode == HLO_FUSION) {
    double flops = 0;
    for (int i = 0; i < instruction->callees[0]->count; i++)
      flops += flops_of(&instruction->callees[0]->instructions[i], products_only);
    return flops;
  }
  if (products_only || role_of(instruction) != COMPUTES) return instruction->product_flops;
  bool reduces = instruction->opcode == HLO_REDUCE && instruction->operand_count;
  return reduces ? instruction->operands[0]->elements : instruction->elements;
}

static double bytes_of(const HloInstruction *instruction, bool hbm_only) {
  return hbm_only ? instruction->hbm_bytes : instruction->bytes;
}

/* The least that the instruction reads and writes. */
static double traffic_of(const HloInstruction *instruction, unsigned role, bool hbm_only) {
  if (instruction->opcode == HLO_COPY_DONE || instruction->opcode == HLO_ASYNC_DONE)
    return instruction->bytes;
  double read = 0, update = 0, written = bytes_of(instruction, hbm_only);
  for (int i = 0; i < instruction->operand_count; i++) {
    const HloInstruction *operand = instruction->operands[i];
    if (role & WRITES_PART && operand->bytes >= instruction->bytes) continue;
    read += fmin(bytes_of(operand, hbm_only), role & READS_PART ? instruction->bytes : INFINITY);
    update = fmax(update, operand->bytes);
  }
  return read + (role & WRITES_PART ? fmin(update, written) : written);
}

static double floor_cycles(const Chip *chip, double flops, double bytes) {
  return fmax(flops / chip->flops_per_second, bytes / chip->bytes_per_second) * chip->devices *
         chip->hertz;
}

static Work work_of_kernel(const Chip *chip, const HloInstruction *instruction) {
  unsigned role = role_of(instruction);
  if (!role && instruction->cycles < 0) return (Work){0};
  double flops = flops_of(instruction, false), bytes = traffic_of(instruction, role, false);
  double products = flops_of(instruction, true), hbm_bytes = traffic_of(instruction, role, true);
  double least = fmax(1, floor_cycles(chip, products, hbm_bytes));
  Work work = {fmax(instruction->cycles, least), 0, flops, bytes, flops, bytes, products};
  /* With no figure from the compiler, even what stays in fast memory is priced as a copy. */
  if (instruction->cycles < 0) work.cycles = fmax(least, floor_cycles(chip, 0, bytes));
  double on_memory = floor_cycles(chip, 0, hbm_bytes);
  if (2 * on_memory >= work.cycles && on_memory >= floor_cycles(chip, products, 0))
    work.memory_bound_cycles = work.cycles;
  if (instruction->cycles >= 0) return work;
  bool is_copy = !(role & COMPUTES) || (role & (READS_PART | WRITES_PART) && !(role & MULTIPLIES));
  if (!is_copy && work.cycles > 1) work.unpriced_cycles = work.cycles;
  /* A Mosaic kernel's arithmetic is hidden, so its floor cannot show that it is negligible. */
  if (instruction->opcode == HLO_CUSTOM_CALL && bytes_equal(instruction->label, "tpu_custom_call"))
    work.unpriced_cycles = INFINITY;
  return work;
}

static Work work_of_computation(Pricing *pricing, const HloComputation *computation,
                                const Knowns *knowns);

static Work work_of_loop(Pricing *pricing, const HloInstruction *loop, const Knowns *outer) {
  Knowns invariants = {0};
  double trips = count_trips(loop, outer, &pricing->steps_left, &invariants);
  Work work = {0};
  for (int i = 0; i < loop->callee_count; i++)
    add_work(&work, work_of_computation(pricing, loop->callees[i], &invariants),
             trips < 0 ? NAN : trips);
  return work;
}

/* A call has one branch. Of several, we take the slowest. */
static Work work_of_branches(Pricing *pricing, const HloInstruction *instruction) {
  Work slowest = {0};
  for (int i = 0; i < instruction->callee_count; i++) {
    Work branch = work_of_computation(pricing, instruction->callees[i], &(Knowns){0});
    if (isnan(branch.cycles) || branch.cycles > slowest.cycles) slowest = branch;
  }
  return slowest;
}

static Work work_of(Pricing *pricing, const HloInstruction *instruction, const Knowns *knowns) {
  if (instruction->opcode == HLO_WHILE) return work_of_loop(pricing, instruction, knowns);
  if (instruction->opcode == HLO_CONDITIONAL || instruction->opcode == HLO_CALL)
    return work_of_branches(pricing, instruction);
  return work_of_kernel(pricing->chip, instruction);
}

static Work work_of_computation(Pricing *pricing, const HloComputation *computation,
                                const Knowns *knowns) {
  Work total = {0};
  for (int i = 0; i < computation->count; i++)
    add_work(&total, work_of(pricing, &computation->instructions[i], knowns), 1);
  return total;
}

/* The compiler's count if it has one, else ours, and then what the further trips of loops add. */
static double with_all_trips(double compiler_count, double once, double in_all_trips) {
  if (isnan(in_all_trips)) return -1;
  return compiler_count < 0 ? in_all_trips : compiler_count + fmax(0, in_all_trips - once);
}

TtStatus estimate_work(Bytes module, const Chip *chip, TtEstimate *estimate) {
  Arena arena = {0};
  const HloComputation *entry;
  TtStatus status = hlo_parse(module, &arena, &entry);
  Pricing pricing = pricing_for(chip, module);
  Work work = status ? (Work){0} : work_of_computation(&pricing, entry, &(Knowns){0});
  if (!status) count_collectives(entry, estimate);
  arena_deinitialize(&arena);
  TRY(status);
  estimate->flops = with_all_trips(estimate->flops, work.flops_once, work.flops);
  estimate->bytes_accessed = with_all_trips(estimate->bytes_accessed, work.bytes_once, work.bytes);
  /* The compiler says nothing of the time on the links between chips. */
  bool is_known = !estimate->collectives && work.unpriced_cycles <= NEGLIGIBLE_SHARE * work.cycles;
  double least = fmax(1, floor_cycles(chip, estimate->flops, 0));
  estimate->cycles = is_known ? ceil(fmax(work.cycles, least)) : -1;
  estimate->seconds = is_known ? estimate->cycles / chip->hertz : -1;
  bool is_counted = !isnan(work.cycles);
  estimate->least_seconds = is_counted ? ceil(fmax(work.cycles, least)) / chip->hertz : -1;
  estimate->matrix_seconds =
      is_counted ? floor_cycles(chip, work.product_flops, 0) / chip->hertz : -1;
  estimate->memory_bound_seconds = is_counted ? work.memory_bound_cycles / chip->hertz : -1;
  return NULL;
}
