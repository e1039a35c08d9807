#include "runtime/offline/trips.h"

enum { WHOLE = -1, DEEPEST = 64 };

/* Where a computation's parameters come from: a loop's state, or the operands of a fusion. */
typedef struct Frame {
  const Knowns *state;
  const HloInstruction *fusion;
  const struct Frame *caller;
  int *steps_left;
} Frame;

typedef struct Integer {
  bool is_known;
  int64_t value;
} Integer;

static const Integer unknown = {0};

static Integer typed(HloType type, uint64_t bits) {
  switch (type) {
    case HLO_PRED: return (Integer){true, bits != 0};
    case HLO_S32: return (Integer){true, (int32_t)bits};
    case HLO_U32: return (Integer){true, (uint32_t)bits};
    case HLO_S64:
    case HLO_U64: return (Integer){true, (int64_t)bits};
  }
  return unknown;
}

static Integer find(const Knowns *knowns, int64_t element) {
  for (int i = 0; i < knowns->count; i++)
    if (knowns->at[i].element == element) return (Integer){true, knowns->at[i].value};
  return unknown;
}

static void add_known(Knowns *knowns, int64_t element, Integer integer) {
  if (integer.is_known && knowns->count < MAX_KNOWNS)
    knowns->at[knowns->count++] = (struct Known){element, integer.value};
}

static bool compare(Bytes direction, int64_t left, int64_t right) {
  if (bytes_equal(direction, "LT")) return left < right;
  if (bytes_equal(direction, "LE")) return left <= right;
  if (bytes_equal(direction, "GT")) return left > right;
  if (bytes_equal(direction, "GE")) return left >= right;
  return (left == right) == bytes_equal(direction, "EQ");
}

static Integer evaluate(const Frame *frame, const HloInstruction *instruction, int64_t element,
                        int depth);

static Integer operand(const Frame *frame, const HloInstruction *instruction, int64_t index,
                       int64_t element, int depth) {
  if (index < 0 || index >= instruction->operand_count) return unknown;
  return evaluate(frame, instruction->operands[index], element, depth + 1);
}

static Integer arithmetic(const Frame *frame, const HloInstruction *instruction, int depth) {
  if (instruction->elements != 1) return unknown;
  HloType type = instruction->type;
  if (instruction->opcode == HLO_CONSTANT) return typed(type, (uint64_t)instruction->number);
  Integer first = operand(frame, instruction, 0, WHOLE, depth);
  if (!first.is_known) return unknown;
  uint64_t left = (uint64_t)first.value;
  switch (instruction->opcode) {
    case HLO_BITCAST:
    case HLO_BITCAST_CONVERT:
    case HLO_CONVERT:
    case HLO_COPY:
    case HLO_RESHAPE: return typed(type, left);
    case HLO_SELECT: return operand(frame, instruction, left ? 1 : 2, WHOLE, depth);
    default: break;
  }
  Integer second = operand(frame, instruction, 1, WHOLE, depth);
  if (!second.is_known) return unknown;
  uint64_t right = (uint64_t)second.value;
  switch (instruction->opcode) {
    case HLO_ADD: return typed(type, left + right);
    case HLO_SUBTRACT: return typed(type, left - right);
    case HLO_AND: return typed(type, left & right);
    case HLO_OR: return typed(type, left | right);
    case HLO_COMPARE: return typed(type, compare(instruction->label, first.value, second.value));
    default: return unknown;
  }
}

/* The instruction's result, or one element of it if it is a tuple. */
static Integer evaluate(const Frame *frame, const HloInstruction *instruction, int64_t element,
                        int depth) {
  if (depth > DEEPEST || *frame->steps_left <= 0) return unknown;
  --*frame->steps_left;
  switch (instruction->opcode) {
    case HLO_PARAMETER:
      if (!frame->fusion) return find(frame->state, element);
      return operand(frame->caller, frame->fusion, instruction->number, element, depth);
    case HLO_TUPLE: return operand(frame, instruction, element, WHOLE, depth);
    case HLO_GET_TUPLE_ELEMENT:
      return element == WHOLE ? operand(frame, instruction, 0, instruction->number, depth)
                              : unknown;
    case HLO_FUSION: {
      if (!instruction->callee_count) return unknown;
      Frame inner = {.fusion = instruction, .caller = frame, .steps_left = frame->steps_left};
      return evaluate(&inner, instruction->callees[0]->root, element, depth + 1);
    }
    default: return arithmetic(frame, instruction, depth);
  }
}

static Knowns first_state(const Frame *frame, const HloInstruction *start) {
  Knowns state = {0};
  for (int element = WHOLE; element < start->operand_count; element++)
    add_known(&state, element, evaluate(frame, start, element, 0));
  return state;
}

static Knowns next_state(const Frame *frame, const HloComputation *body) {
  Knowns state = {0};
  for (int i = 0; i < frame->state->count; i++) {
    int64_t element = frame->state->at[i].element;
    add_known(&state, element, evaluate(frame, body->root, element, 0));
  }
  return state;
}

static Knowns unchanged(const Knowns *before, const Knowns *after) {
  Knowns same = {0};
  for (int i = 0; i < before->count; i++) {
    Integer now = find(after, before->at[i].element);
    if (now.value == before->at[i].value) add_known(&same, before->at[i].element, now);
  }
  return same;
}

double count_trips(const HloInstruction *loop, const Knowns *outer, int *steps_left,
                   Knowns *out_invariants) {
  if (loop->operand_count != 1 || loop->callee_count != 2) return -1;
  Knowns state = first_state(&(Frame){.state = outer, .steps_left = steps_left}, loop->operands[0]);
  Frame frame = {.state = &state, .steps_left = steps_left};
  *out_invariants = state;
  for (int trips = 0;; trips++) {
    Integer goes_on = evaluate(&frame, loop->callees[1]->root, WHOLE, 0);
    if (!goes_on.is_known) return -1;
    if (!goes_on.value) return trips;
    Knowns next = next_state(&frame, loop->callees[0]);
    if (unchanged(&state, &next).count == state.count) return -1; /* it never ends */
    state = next;
    *out_invariants = unchanged(out_invariants, &state);
  }
}
