#include "runtime/offline/hlo.h"

#include <ctype.h>
#include <math.h>

#include "base/map.h"

/* Field numbers, from XLA's hlo.proto and xla_data.proto. */
enum { WRAPPED_MODULE = 1, MODULE_COMPUTATIONS = 3, MODULE_ENTRY_ID = 6, MODULE_SCHEDULE = 7 };
enum { SCHEDULE_SEQUENCES = 1, SEQUENCE_COMPUTATION = 1, SEQUENCE = 2, SEQUENCE_IDS = 1 };
enum {
  COMPUTATION_NAME = 1,
  COMPUTATION_INSTRUCTIONS = 2,
  COMPUTATION_ID = 5,
  COMPUTATION_ROOT_ID = 6
};
enum {
  OPCODE = 2,
  SHAPE = 3,
  LITERAL = 8,
  PARAMETER_NUMBER = 9,
  TUPLE_INDEX = 13,
  WINDOW = 15,
  CONVOLUTION_AXES = 16,
  CUSTOM_CALL_TARGET = 28,
  ID = 35,
  OPERAND_IDS = 36,
  CALLEE_IDS = 38,
  BACKEND_CONFIG = 43,
  COMPARISON_DIRECTION = 63
};
enum {
  SHAPE_TYPE = 2,
  SHAPE_SIZES = 3,
  SHAPE_TUPLE = 4,
  SHAPE_LAYOUT = 5,
  LAYOUT_MEMORY_SPACE = 8
};
enum { KERNEL_INPUT_FEATURE_AXIS = 3, INPUT_SPATIAL_AXES = 11, OUTPUT_SPATIAL_AXES = 12 };
enum { WINDOW_AXES = 1 };
enum { SIZE = 1, STRIDE = 2, PADDING_LOW = 3, WINDOW_DILATION = 5, BASE_DILATION = 6 };

/* Those who read a module walk into each callee at each of its calls. */
enum { DEEPEST_TUPLE = 8, DEEPEST_CALL = 64, MAX_INSTRUCTIONS = 1 << 24, MAX_EXPANSION = 64 };

typedef struct Parser {
  Arena *arena;
  double most_instructions;       /* with each callee's counted at each call */
  Map computations, instructions; /* by id; the instructions of the computation at hand */
} Parser;

static TtStatus malformed(void) {
  return status_create(TT_RUNTIME_ERROR, "the compiler's description of the program is malformed");
}

/* ---- Shapes ---- */

static int element_bytes(int64_t type) {
  /* By XLA's PrimitiveType. All later types have 8 bits or fewer. */
  static const int bytes[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 0, 0, 8, 2, 0, 16};
  return type >= 0 && type < COUNT_OF(bytes) ? bytes[type] : 1;
}

static void measure(Bytes shape, int depth, HloInstruction *instruction) {
  ProtoWalk parts = proto_walk(shape, SHAPE_TUPLE), sizes = proto_walk(shape, SHAPE_SIZES);
  for (Bytes part; depth < DEEPEST_TUPLE && proto_next_bytes(&parts, &part);)
    measure(part, depth + 1, instruction);
  int width = element_bytes(proto_number(shape, SHAPE_TYPE));
  double elements = width ? 1 : 0;
  for (int64_t size; proto_next_number(&sizes, &size);) elements *= (double)size;
  instruction->elements += elements;
  instruction->bytes += elements * width;
  if (!proto_number(proto_bytes(shape, SHAPE_LAYOUT), LAYOUT_MEMORY_SPACE))
    instruction->hbm_bytes += elements * width;
}

static double size_of_axis(const HloInstruction *instruction, int64_t axis) {
  ProtoWalk sizes = proto_walk(instruction->shape, SHAPE_SIZES);
  for (int64_t size; proto_next_number(&sizes, &size); axis--)
    if (axis <= 0) return (double)size;
  return 1;
}

/* ---- Convolutions ---- */

static double at_least_one(Bytes message, int field) {
  return fmax(1, (double)proto_number(message, field));
}

/* How many pairs of a window cell and an output position meet the input, and not padding or a hole.
 * The compiler writes a batch of matrix products as a window that mostly meets holes. */
static double taps_along(Bytes window, double input_size, double output_size) {
  double stride = at_least_one(window, STRIDE), spacing = at_least_one(window, WINDOW_DILATION);
  double holes = at_least_one(window, BASE_DILATION), taps = 0;
  double padding = (double)proto_number(window, PADDING_LOW);
  enum { MAX_SAMPLES = 4096 };
  double cells = at_least_one(window, SIZE), step = fmax(1, cells / MAX_SAMPLES);
  for (int sample = 0; sample < fmin(cells, MAX_SAMPLES); sample++) {
    double offset = floor(sample * step) * spacing - padding;
    double first = fmax(0, ceil(-offset / stride));
    double last = fmin(output_size - 1, floor(((input_size - 1) * holes - offset) / stride));
    taps += step * fmax(0, last - first + 1);
  }
  return taps / holes;
}

static double product_flops(Bytes message, const HloInstruction *convolution) {
  if (convolution->operand_count < 2 || convolution->elements <= 0) return 0;
  const HloInstruction *input = convolution->operands[0], *kernel = convolution->operands[1];
  Bytes axes = proto_bytes(message, CONVOLUTION_AXES), window;
  double flops = 2 * convolution->elements *
                 size_of_axis(kernel, proto_number(axes, KERNEL_INPUT_FEATURE_AXIS));
  ProtoWalk windows = proto_walk(proto_bytes(message, WINDOW), WINDOW_AXES);
  ProtoWalk input_axes = proto_walk(axes, INPUT_SPATIAL_AXES);
  ProtoWalk output_axes = proto_walk(axes, OUTPUT_SPATIAL_AXES);
  int64_t input_axis, output_axis;
  while (proto_next_bytes(&windows, &window) && proto_next_number(&input_axes, &input_axis) &&
         proto_next_number(&output_axes, &output_axis)) {
    double positions = size_of_axis(convolution, output_axis);
    flops *= taps_along(window, size_of_axis(input, input_axis), positions) / positions;
  }
  return flops;
}

/* ---- Instructions ---- */

static HloOpcode opcode_named(Bytes name) {
#define HLO_NAME(name, text) text,
  static const char *const names[] = {"", HLO_OPCODES(HLO_NAME)};
#undef HLO_NAME
  for (int opcode = 0; opcode < HLO_OPCODE_COUNT; opcode++)
    if (bytes_equal(name, names[opcode])) return (HloOpcode)opcode;
  return HLO_OTHER;
}

/* The configuration is JSON, which quotes its 64-bit numbers. INT64_MAX stands for no estimate. */
static double estimated_cycles(Bytes config) {
  Bytes digits = bytes_after(config, "\"estimated_cycles\":\"");
  double cycles = 0;
  for (size_t i = 0; i < digits.size && isdigit((unsigned char)digits.data[i]); i++)
    cycles = 10 * cycles + (digits.data[i] - '0');
  return cycles > 0 && cycles < 0x1p62 ? cycles : -1;
}

static int64_t constant_value(Bytes literal, HloType type) {
  switch (type) {
    case HLO_PRED: return proto_number(literal, 2);
    case HLO_S32: return proto_number(literal, 4);
    case HLO_S64: return proto_number(literal, 5);
    case HLO_U32: return proto_number(literal, 6);
    case HLO_U64: return proto_number(literal, 7);
  }
  return 0;
}

/* The upper half of an instruction's id names its computation, and references may leave it out. */
static TtStatus define(Map *map, int64_t id, void *object) {
  uint32_t key = (uint32_t)id;
  void **place = map_insert(map, &key, sizeof key);
  if (!place) return status_no_memory();
  *place = object;
  return NULL;
}

static const void *look_up(Map *map, int64_t id) {
  uint32_t key = (uint32_t)id;
  void **place = map_find(map, &key, sizeof key);
  return place ? *place : NULL;
}

static int count_numbers(Bytes message, int field) {
  ProtoWalk walk = proto_walk(message, field);
  int count = 0;
  for (int64_t number; proto_next_number(&walk, &number);) count++;
  return count;
}

static TtStatus link_instruction(Parser *parser, Bytes message, HloInstruction *instruction) {
  instruction->operands = (const HloInstruction **)arena_allocate(
      parser->arena, count_numbers(message, OPERAND_IDS) * sizeof(void *));
  instruction->callees = (const HloComputation **)arena_allocate(
      parser->arena, count_numbers(message, CALLEE_IDS) * sizeof(void *));
  if (!instruction->operands || !instruction->callees) return status_no_memory();
  ProtoWalk operands = proto_walk(message, OPERAND_IDS), callees = proto_walk(message, CALLEE_IDS);
  for (int64_t id; proto_next_number(&operands, &id);)
    if (!(instruction->operands[instruction->operand_count++] = look_up(&parser->instructions, id)))
      return malformed();
  for (int64_t id; proto_next_number(&callees, &id);)
    if (!(instruction->callees[instruction->callee_count++] = look_up(&parser->computations, id)))
      return malformed();
  return NULL;
}

static TtStatus parse_instruction(Parser *parser, Bytes message, HloInstruction *instruction) {
  if (!proto_is_whole(message)) return malformed();
  TRY(link_instruction(parser, message, instruction));
  instruction->opcode = opcode_named(proto_bytes(message, OPCODE));
  if ((instruction->opcode == HLO_FUSION && !instruction->callee_count) ||
      (instruction->opcode == HLO_GET_TUPLE_ELEMENT && !instruction->operand_count))
    return malformed();
  instruction->shape = proto_bytes(message, SHAPE);
  instruction->type = (HloType)proto_number(instruction->shape, SHAPE_TYPE);
  instruction->cycles = estimated_cycles(proto_bytes(message, BACKEND_CONFIG));
  measure(instruction->shape, 0, instruction);
  switch (instruction->opcode) {
    case HLO_PARAMETER: instruction->number = proto_number(message, PARAMETER_NUMBER); break;
    case HLO_GET_TUPLE_ELEMENT: instruction->number = proto_number(message, TUPLE_INDEX); break;
    case HLO_COMPARE: instruction->label = proto_bytes(message, COMPARISON_DIRECTION); break;
    case HLO_CUSTOM_CALL: instruction->label = proto_bytes(message, CUSTOM_CALL_TARGET); break;
    case HLO_CONVOLUTION: instruction->product_flops = product_flops(message, instruction); break;
    case HLO_CONSTANT:
      instruction->number = constant_value(proto_bytes(message, LITERAL), instruction->type);
      break;
    default: break;
  }
  return define(&parser->instructions, proto_number(message, ID), instruction);
}

static TtStatus check_extent(const Parser *parser, HloComputation *computation) {
  for (int i = 0; i < computation->count; i++) {
    const HloInstruction *instruction = &computation->instructions[i];
    computation->expanded_count++;
    for (int j = 0; j < instruction->callee_count; j++) {
      const HloComputation *callee = instruction->callees[j];
      computation->expanded_count += callee->expanded_count;
      if (callee->depth >= computation->depth) computation->depth = callee->depth + 1;
    }
  }
  if (computation->depth <= DEEPEST_CALL &&
      computation->expanded_count <= parser->most_instructions)
    return NULL;
  return status_create(TT_RUNTIME_ERROR,
                       "the compiled program is too large to price: its calls nest %d deep and "
                       "expand to %.0f instructions, and the limits are %d and %.0f",
                       computation->depth, computation->expanded_count, DEEPEST_CALL,
                       parser->most_instructions);
}

static TtStatus parse_computation(Parser *parser, Bytes message) {
  ProtoWalk counted = proto_walk(message, COMPUTATION_INSTRUCTIONS), parsed = counted;
  size_t count = 0;
  for (Bytes each; proto_next_bytes(&counted, &each);) count++;
  HloComputation *computation = arena_allocate(parser->arena, sizeof *computation);
  HloInstruction *instructions = arena_allocate(parser->arena, count * sizeof *instructions);
  if (!computation || !instructions) return status_no_memory();
  computation->instructions = instructions;
  computation->name = proto_bytes(message, COMPUTATION_NAME);
  map_clear(&parser->instructions, NULL);
  for (Bytes each; proto_next_bytes(&parsed, &each);)
    TRY(parse_instruction(parser, each, &instructions[computation->count++]));
  computation->root = look_up(&parser->instructions, proto_number(message, COMPUTATION_ROOT_ID));
  if (!computation->root || !proto_is_whole(message)) return malformed();
  TRY(check_extent(parser, computation));
  return define(&parser->computations, proto_number(message, COMPUTATION_ID), computation);
}

/* For the computation that was parsed last. */
static void read_schedule(Parser *parser, Bytes module, int64_t computation_id) {
  ProtoWalk sequences = proto_walk(proto_bytes(module, MODULE_SCHEDULE), SCHEDULE_SEQUENCES);
  for (Bytes each; proto_next_bytes(&sequences, &each);) {
    if (proto_number(each, SEQUENCE_COMPUTATION) != computation_id) continue;
    ProtoWalk ids = proto_walk(proto_bytes(each, SEQUENCE), SEQUENCE_IDS);
    int turn = 0;
    for (int64_t id; proto_next_number(&ids, &id); turn++) {
      HloInstruction *instruction = (HloInstruction *)look_up(&parser->instructions, id);
      if (instruction) instruction->turn = turn;
    }
  }
}

static TtStatus parse_module(Parser *parser, Bytes module, const HloComputation **out_entry) {
  ProtoWalk computations = proto_walk(module, MODULE_COMPUTATIONS);
  int64_t entry_id = proto_number(module, MODULE_ENTRY_ID);
  for (Bytes each; proto_next_bytes(&computations, &each);) {
    TRY(parse_computation(parser, each));
    if (proto_number(each, COMPUTATION_ID) == entry_id) read_schedule(parser, module, entry_id);
  }
  *out_entry = look_up(&parser->computations, entry_id);
  return *out_entry && proto_is_whole(module) ? NULL : malformed();
}

TtStatus hlo_parse(Bytes module_with_config, Arena *arena, const HloComputation **out_entry) {
  Parser parser = {arena, fmin(MAX_INSTRUCTIONS, MAX_EXPANSION * (double)module_with_config.size)};
  TtStatus status =
      parse_module(&parser, proto_bytes(module_with_config, WRAPPED_MODULE), out_entry);
  map_clear(&parser.computations, NULL);
  map_clear(&parser.instructions, NULL);
  return status;
}
