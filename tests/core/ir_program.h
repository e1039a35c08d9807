/* Builds a program together with its inputs and the values that it should give, and runs it. */
#ifndef TT_TESTS_IR_PROGRAM_H
#define TT_TESTS_IR_PROGRAM_H

#include <math.h>

#include "base/memory.h"
#include "check.h"
#include "ir/builder.h"
#include "runtime/runtime.h"

enum { MAX_INPUTS = 64, MAX_OUTPUTS = 256, MAX_ELEMENTS = 64 };

typedef struct Program {
  Device *device;
  Builder *b;
  Buffer *inputs[MAX_INPUTS];
  Value outputs[MAX_OUTPUTS];
  struct Expected {
    char label[160];
    int count;
    double numbers[MAX_ELEMENTS];
  } expected[MAX_OUTPUTS];
  int input_count, output_count;
} Program;

#define NUMBERS(...) (const double[]){__VA_ARGS__}, COUNT_OF(((const double[]){__VA_ARGS__}))
#define INPUT(p, dtype, shape, ...) program_input(p, dtype, shape, NUMBERS(__VA_ARGS__))
#define EXPECT(p, x, ...) program_expect(p, #x, x, NUMBERS(__VA_ARGS__))

static inline Program *program_create(Device *device) {
  Program *p = memory_zeroed(sizeof *p);
  p->device = device;
  p->b = builder_create(TT_PRECISION_HIGHEST);
  return p;
}

/* A parameter behind a barrier, so that neither we nor XLA can fold what is made of it. */
static inline Value program_input(Program *p, DType dtype, Dims shape, const double *numbers,
                                  int count) {
  CHECK(dims_product(shape) == count);
  CHECK_OK(buffer_create(p->device, TT_F64, shape.count, shape.at, numbers,
                         &p->inputs[p->input_count++]));
  Value x = ir_convert(p->b, ir_parameter(p->b, TT_F64, shape), dtype);
  ir_barrier(p->b, &x, 1, &x);
  return x;
}

static inline void program_expect(Program *p, const char *label, Value x, const double *numbers,
                                  int count) {
  struct Expected *expected = &p->expected[p->output_count];
  (void)snprintf(expected->label, sizeof expected->label, "%s", label);
  expected->count = count;
  memcpy(expected->numbers, numbers, count * sizeof *numbers);
  check_record(numel_of(p->b, x) == count, __FILE__, __LINE__, label, "has another size");
  p->outputs[p->output_count++] = ir_flatten(p->b, ir_convert(p->b, x, TT_F64));
}

static inline bool is_close(double actual, double expected) {
  if (isnan(expected)) return isnan(actual);
  return actual == expected || fabs(actual - expected) <= 1e-6 * (1 + fabs(expected));
}

static inline void program_compare(Program *p, const double *actual) {
  for (struct Expected *e = p->expected; e < p->expected + p->output_count; actual += e++->count) {
    int i = 0;
    while (i + 1 < e->count && is_close(actual[i], e->numbers[i])) i++;
    char detail[96];
    (void)snprintf(detail, sizeof detail, "[%d] is %.9g, not %.9g", i, actual[i], e->numbers[i]);
    check_record(is_close(actual[i], e->numbers[i]), __FILE__, __LINE__, e->label, detail);
  }
}

static inline TtStatus program_launch(Program *p, const Graph *graph, Backend backend,
                                      Buffer **out_result) {
  char *text;
  TRY(graph_verify(graph));
  TRY(graph_print(graph, backend, NULL, &text));
  Executable *executable;
  Origin origin;
  TtStatus status = executable_obtain(p->device, plain_module(text), &executable, &origin);
  memory_free(text);
  TRY(status);
  status = executable_launch(executable, p->inputs, p->input_count, out_result, NULL);
  executable_release(executable);
  return status;
}

/* Runs the forms meant for `backend` on the device, checks the outputs, and releases the program.
 */
static inline void program_check(Program *p, Backend backend) {
  static double actual[MAX_OUTPUTS * MAX_ELEMENTS];
  Value all = ir_concat(p->b, p->outputs, p->output_count, 0);
  Graph *graph = NULL;
  Buffer *result = NULL;
  if (CHECK_OK(builder_finish(p->b, &all, 1, NULL, &graph)) &&
      CHECK_OK(program_launch(p, graph, backend, &result))) {
    if (CHECK_OK(buffer_read(p->device, result, actual, numel_of(p->b, all) * sizeof *actual)))
      program_compare(p, actual);
    buffer_release(p->device, result);
  }
  for (int i = 0; i < p->input_count; i++) buffer_release(p->device, p->inputs[i]);
  graph_release(graph);
  builder_release(p->b);
  memory_free(p);
}

#endif
