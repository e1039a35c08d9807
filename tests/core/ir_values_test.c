/* Runs every primitive on the CPU plugin, and checks what it gives. */
#include "ir_program.h"

static Value matrix(Program *p, DType dtype) {
  return INPUT(p, dtype, DIMS(2, 3), 1, 2, 3, 4, 5, 6);
}

static void test_unary(Program *p) {
  const struct {
    Prim prim;
    double x, y;
  } rows[] = {
      {PRIM_ABS, -2, 2},
      {PRIM_NEG, 2, -2},
      {PRIM_SIGN, -2, -1},
      {PRIM_CEIL, 1.2, 2},
      {PRIM_FLOOR, -1.2, -2},
      {PRIM_ROUND, 2.5, 2},
      {PRIM_EXP, .5, exp(.5)},
      {PRIM_EXPM1, .5, expm1(.5)},
      {PRIM_LOG, .5, log(.5)},
      {PRIM_LOG1P, .5, log1p(.5)},
      {PRIM_LOGISTIC, .5, 1 / (1 + exp(-.5))},
      {PRIM_SQRT, 9, 3},
      {PRIM_RSQRT, 4, .5},
      {PRIM_CBRT, -8, -2},
      {PRIM_SIN, .5, sin(.5)},
      {PRIM_COS, .5, cos(.5)},
      {PRIM_TAN, .5, tan(.5)},
      {PRIM_TANH, .5, tanh(.5)},
      {PRIM_IS_FINITE, INFINITY, 0},
      {PRIM_ASIN, .5, asin(.5)},
      {PRIM_ACOS, .5, acos(.5)},
      {PRIM_ATAN, .5, atan(.5)},
      {PRIM_SINH, .5, sinh(.5)},
      {PRIM_COSH, .5, cosh(.5)},
      {PRIM_ASINH, .5, asinh(.5)},
      {PRIM_ACOSH, 2, acosh(2)},
      {PRIM_ATANH, .5, atanh(.5)},
      {PRIM_ERF, .5, erf(.5)},
      {PRIM_ERFC, .5, erfc(.5)},
      {PRIM_ERFINV, erf(.5), .5},
      {PRIM_LGAMMA, 4, log(6)},
      {PRIM_DIGAMMA, 1, -0.5772156649},
      {PRIM_BESSEL_I1E, 1, 0.2079104153},
  };
  for (int i = 0; i < COUNT_OF(rows); i++)
    EXPECT(p, ir_unary(p->b, rows[i].prim, INPUT(p, TT_F32, NO_DIMS, rows[i].x)), rows[i].y);
  Value bits = INPUT(p, TT_I32, DIMS(2), 5, -1);
  EXPECT(p, ir_not(p->b, bits), -6, 0);
  EXPECT(p, ir_popcount(p->b, bits), 2, 32);
  EXPECT(p, ir_clz(p->b, bits), 29, 0);
  EXPECT(p, ir_abs(p->b, INPUT(p, TT_U8, NO_DIMS, 200)), 200);
}

static void test_binary(Program *p) {
  const struct {
    Prim prim;
    DType dtype;
    double x, y, z;
  } rows[] = {
      {PRIM_ADD, TT_F32, 1, 2, 3},
      {PRIM_SUB, TT_U8, 1, 2, 255},
      {PRIM_MUL, TT_BF16, 3, 2, 6},
      {PRIM_DIV, TT_I32, -7, 2, -3},
      {PRIM_REM, TT_I64, -7, 2, -1},
      {PRIM_POW, TT_F32, 2, 3, 8},
      {PRIM_MAX, TT_F32, 1, NAN, NAN},
      {PRIM_MIN, TT_F16, 1, 2, 1},
      {PRIM_ATAN2, TT_F32, 1, 2, atan2(1, 2)},
      {PRIM_AND, TT_I8, 6, 3, 2},
      {PRIM_OR, TT_I16, 6, 3, 7},
      {PRIM_XOR, TT_U32, 6, 3, 5},
      {PRIM_SHL, TT_I32, 3, 2, 12},
      {PRIM_SHR, TT_I8, -8, 1, 124},
      {PRIM_SAR, TT_I8, -8, 1, -4},
      {PRIM_NEXT_AFTER, TT_F16, 1, 2, 1 + 0x1p-10},
      {PRIM_ZETA, TT_F32, 2, 1, M_PI * M_PI / 6},
      {PRIM_POLYGAMMA, TT_F32, 1, 1, M_PI * M_PI / 6},
      {PRIM_ADD, TT_BOOL, 1, 1, 1},
      {PRIM_MUL, TT_BOOL, 1, 0, 0},
      {PRIM_EQ, TT_F32, NAN, NAN, 0},
      {PRIM_NE, TT_C64, 1, 2, 1},
      {PRIM_LT, TT_BOOL, 0, 1, 1},
      {PRIM_LE, TT_U8, 200, 1, 0},
      {PRIM_GT, TT_I8, -1, 1, 0},
      {PRIM_GE, TT_F32, 1, 1, 1},
  };
  for (int i = 0; i < COUNT_OF(rows); i++) {
    Value x = INPUT(p, rows[i].dtype, NO_DIMS, rows[i].x),
          y = INPUT(p, rows[i].dtype, NO_DIMS, rows[i].y);
    EXPECT(p, ir_binary(p->b, rows[i].prim, x, y), rows[i].z);
  }
  Value x = matrix(p, TT_F32), z = ir_complex(p->b, x, ir_like(p->b, x, 1));
  EXPECT(p, ir_real(p->b, ir_mul(p->b, z, z)), 0, 3, 8, 15, 24, 35);
  EXPECT(p, ir_imag(p->b, ir_mul(p->b, z, z)), 2, 4, 6, 8, 10, 12);
  EXPECT(p, ir_select(p->b, INPUT(p, TT_BOOL, DIMS(3), 1, 0, 1), x, ir_like(p->b, x, 9)), 1, 9, 3,
         4, 9, 6);
}

static void test_constants_and_conversions(Program *p) {
  Builder *b = p->b;
  EXPECT(p, ir_literal(b, TT_I16, DIMS(2, 2), (int16_t[]){1, -2, 3, 4}), 1, -2, 3, 4);
  EXPECT(p, ir_literal(b, TT_BOOL, DIMS(3), (uint8_t[]){1, 0, 1}), 1, 0, 1);
  EXPECT(p, ir_imag(b, ir_literal(b, TT_C64, DIMS(2), (float[]){1, 2, 3, 4})), 2, 4);
  EXPECT(p, ir_iota(b, TT_BOOL, DIMS(3), 0), 0, 1, 1);
  EXPECT(p, ir_iota(b, TT_I64, DIMS(2, 2), 1), 0, 1, 0, 1);
  EXPECT(p, ir_float(b, TT_F8E4M3FN, 1.1), 1.125);
  const DType dtypes[] = {TT_I8,   TT_I16, TT_I32, TT_I64, TT_F16,
                          TT_BF16, TT_F32, TT_F64, TT_C64, TT_C128};
  for (int i = 0; i < COUNT_OF(dtypes); i++)
    EXPECT(p, ir_add(b, INPUT(p, dtypes[i], NO_DIMS, 1), ir_int(b, dtypes[i], -3)), -2);
  Value x = INPUT(p, TT_F32, DIMS(4), -1.5, 0, 2.9, 300);
  EXPECT(p, ir_convert(b, x, TT_U8), 255, 0, 2, 44);
  EXPECT(p, ir_convert(b, x, TT_I8), -1, 0, 2, 44);
  EXPECT(p, ir_convert(b, x, TT_U32), 0x1p32 - 1, 0, 2, 300);
  EXPECT(p, ir_convert(b, x, TT_U64), 0x1p64, 0, 2, 300);
  EXPECT(p, ir_convert(b, INPUT(p, TT_F32, DIMS(3), NAN, -0.0, .1), TT_BOOL), 1, 0, 1);
  EXPECT(p, ir_convert(b, ir_complex(b, ir_like(b, x, 0), x), TT_BOOL), 1, 0, 1, 1);
  EXPECT(p, INPUT(p, TT_F8E4M3FN, DIMS(3), 1000, -INFINITY, NAN), 448, -448, NAN);
  EXPECT(p, ir_bitcast(b, INPUT(p, TT_F8E8M0FNU, DIMS(2), 0, -2.5), TT_U8), 0, 128);
  EXPECT(p, INPUT(p, TT_F16, NO_DIMS, 1 + 0x1p-11 + 0x1p-40), 1);
  Value halves = ir_bitcast(b, INPUT(p, TT_I32, DIMS(1), 0x20001), TT_I16);
  EXPECT(p, halves, 1, 2);
  EXPECT(p, ir_bitcast(b, ir_reverse(b, halves, DIMS(1)), TT_U32), 0x10002);
}

static void test_shapes(Program *p) {
  Builder *b = p->b;
  Value x = matrix(p, TT_F32), nine = ir_like(b, x, 9), flat = ir_flatten(b, x);
  Value starts[] = {INPUT(p, TT_I32, NO_DIMS, 1), INPUT(p, TT_I32, NO_DIMS, 7)};
  EXPECT(p, ir_swap_axes(b, x, 0, 1), 1, 4, 2, 5, 3, 6);
  EXPECT(p, ir_expand(b, ir_narrow(b, x, 1, 1, 1), DIMS(2, 2)), 2, 2, 5, 5);
  EXPECT(p, ir_slice(b, ir_narrow(b, flat, 0, 1, 5), DIMS(1), DIMS(5), DIMS(2)), 3, 5);
  EXPECT(p, ir_concat(b, (Value[]){x, ir_narrow(b, x, 1, 0, 1)}, 2, 1), 1, 2, 3, 1, 4, 5, 6, 4);
  EXPECT(p, ir_reverse(b, x, DIMS(1)), 3, 2, 1, 6, 5, 4);
  EXPECT(p, ir_pad(b, flat, nine, DIMS(1), DIMS(-7), DIMS(1)), 9, 1, 9, 2, 9);
  EXPECT(p, ir_dynamic_slice(b, x, starts, DIMS(1, 2)), 5, 6);
  EXPECT(p, ir_dynamic_update(b, x, ir_expand(b, nine, DIMS(1, 2)), starts), 1, 2, 3, 4, 9, 9);
}

static void test_algebra(Program *p) {
  Builder *b = p->b;
  Value x = matrix(p, TT_F32), turned = ir_swap_axes(b, x, 0, 1);
  Value square = ir_matmul(b, x, turned);
  EXPECT(p, square, 14, 32, 32, 77);
  EXPECT(p, ir_dot(b, x, x, &(DotAxes){DIMS(0), DIMS(0), DIMS(1), DIMS(1)}, TT_F32), 14, 77);
  Value kernel = INPUT(p, TT_F32, DIMS(1, 2, 2), 1, 0, 0, 10), image = ir_unsqueeze(b, x, 0);
  EXPECT(p, ir_convolution(b, image, kernel, &(Convolution){0}, TT_F32), 51, 62);
  EXPECT(p,
         ir_convolution(b, image, ir_swap_axes(b, kernel, 1, 2),
                        &(Convolution){.strides = DIMS(2), .pad_low = DIMS(1)}, TT_F32),
         40, 62);
  EXPECT(p,
         ir_convolution(b, ir_unsqueeze(b, turned, 0), kernel,
                        &(Convolution){.input_layout = DIMS(0, 2, 1)}, TT_F32),
         51, 62);
  EXPECT(p, ir_convolution(b, x, x, &(Convolution){0}, TT_F32), 14, 32, 32, 77);
  Value spectrum = ir_fft(b, FFT_REAL, INPUT(p, TT_F32, DIMS(4), 1, 2, 3, 4), DIMS(4));
  EXPECT(p, ir_imag(b, spectrum), 0, 2, 0);
  EXPECT(p, ir_fft(b, FFT_REAL_INVERSE, spectrum, DIMS(4)), 1, 2, 3, 4);
  EXPECT(p, ir_fft(b, FFT_INVERSE, ir_fft(b, FFT_FORWARD, spectrum, DIMS(3)), DIMS(3)), 10, -2, -2);
  Value factor = INPUT(p, TT_F32, DIMS(2, 2), 2, 0, 1, 3);
  Triangular form = {.is_left = true, .is_lower = true};
  EXPECT(p, ir_triangular_solve(b, factor, INPUT(p, TT_F32, DIMS(2, 1), 2, 7), form), 1, 2);
}

static void test_reductions(Program *p) {
  Builder *b = p->b;
  Value x = INPUT(p, TT_F32, DIMS(4), 3, 7, 1, 7), positions = ir_iota(b, TT_I32, DIMS(4), 0);
  Value both[] = {x, positions}, results[2], arguments[4];
  Window pairs = {.sizes = DIMS(2), .strides = DIMS(2)};
  EXPECT(p, ir_reduce(b, PRIM_ADD, matrix(p, TT_I64), DIMS(1)), 6, 15);
  EXPECT(p, ir_reduce(b, PRIM_ADD, ir_gt(b, x, ir_like(b, x, 5)), DIMS(0)), 1);
  EXPECT(p, ir_reduce_window(b, PRIM_ADD, x, &(Window){DIMS(4), .pad_low = DIMS(3)}), 3, 10, 11,
         18);

  Value begun = ir_scalar_block(b, (DType[]){TT_F32, TT_I32, TT_F32, TT_I32}, 4, arguments);
  Value combined[] = {ir_max(b, arguments[0], arguments[2]), ir_add(b, arguments[1], arguments[3])};
  Value body = ir_block_end(b, begun, combined, 2);
  Value initial[] = {ir_identity(b, PRIM_MAX, TT_F32), ir_int(b, TT_I32, 0)};
  ir_reduce_many(b, both, initial, 2, DIMS(0), body, results);
  EXPECT(p, results[0], 7);
  EXPECT(p, results[1], 6);
  ir_reduce_window_many(b, both, initial, 2, &pairs, body, results);
  EXPECT(p, results[1], 1, 5);

  begun = ir_scalar_block(b, (DType[]){TT_F32, TT_F32, TT_I32, TT_I32}, 4, arguments);
  Value before = ir_block_end(b, begun, (Value[]){ir_lt(b, arguments[0], arguments[1])}, 1);
  ir_sort(b, both, 2, 0, before, results);
  EXPECT(p, results[1], 2, 0, 1, 3);
  ir_top_k(b, x, 3, &results[0], &results[1]);
  EXPECT(p, results[0], 7, 7, 3);
  EXPECT(p, results[1], 1, 3, 0);
}

static void test_indexing(Program *p) {
  Builder *b = p->b;
  Value x = matrix(p, TT_F32), columns = INPUT(p, TT_I64, DIMS(3), 2, 2, 9);
  Value along = INPUT(p, TT_I32, DIMS(2, 1), 2, 0), updates = INPUT(p, TT_F32, DIMS(2, 1), 8, 9);
  EXPECT(p, ir_take(b, x, 1, columns), 3, 3, 3, 6, 6, 6);
  EXPECT(p, ir_take(b, x, 0, ir_int(b, TT_I32, 1)), 4, 5, 6);
  EXPECT(p, ir_put(b, PRIM_ADD, x, 1, columns, x), 1, 2, 6, 4, 5, 15);
  EXPECT(p, ir_take_along(b, x, 1, along), 3, 4);
  EXPECT(p, ir_put_along(b, SCATTER_REPLACE, x, 1, along, updates), 1, 2, 8, 9, 5, 6);
}

static void test_control_flow(Program *p) {
  Builder *b = p->b;
  Value x = INPUT(p, TT_I32, DIMS(2), 1, 2), total = x, branches[2], picked = 0;
  Loop outer = ir_for(b, 3, &total, 1);
  Loop inner = ir_for(b, 2, &total, 1);
  total = ir_add(b, total, ir_mul(b, x, ir_add(b, outer.step, inner.step)));
  ir_end_for(b, &inner);
  ir_end_for(b, &outer);
  EXPECT(p, total, 10, 20);
  for (int i = 0; i < 2; i++) {
    Value begun = ir_block(b, NULL, 0, NULL);
    branches[i] = ir_block_end(b, begun, (Value[]){i ? ir_neg(b, x) : x}, 1);
  }
  ir_case(b, INPUT(p, TT_I32, NO_DIMS, 5), branches, 2, &picked);
  EXPECT(p, picked, -1, -2);
}

static void test_empty_operands(Program *p) {
  Builder *b = p->b;
  Value x = matrix(p, TT_F32), none = ir_narrow(b, x, 1, 3, 0);
  Value no_indices = ir_iota(b, TT_I32, DIMS(0), 0);
  EXPECT(p, ir_reduce(b, PRIM_MAX, none, DIMS(1)), -INFINITY, -INFINITY);
  EXPECT(p, ir_matmul(b, none, ir_swap_axes(b, none, 0, 1)), 0, 0, 0, 0);
  EXPECT(p, ir_put(b, PRIM_ADD, x, 1, no_indices, none), 1, 2, 3, 4, 5, 6);
  EXPECT(p, ir_take(b, none, 1, ir_int(b, TT_I32, 0)), 0, 0);
  EXPECT(p, ir_pad_axis(b, none, ir_like(b, x, 9), 1, 1, 0), 9, 9);
  Value carried[] = {none, x};
  Loop loop = ir_for(b, 2, carried, 2);
  carried[1] = ir_add(b, carried[1], x);
  ir_end_for(b, &loop);
  EXPECT(p, carried[1], 3, 6, 9, 12, 15, 18);
}

static void test_narrow_dtypes(Program *p) {
  Builder *b = p->b;
  const DType dtypes[] = {TT_F16, TT_BF16};
  for (int i = 0; i < COUNT_OF(dtypes); i++) {
    /* A sum of ones that is kept in either dtype stops growing long before this. */
    Value ones = ir_expand(b, INPUT(p, dtypes[i], NO_DIMS, 1), DIMS(2, 8192));
    ir_barrier(b, &ones, 1, &ones);
    EXPECT(p, ir_matmul(b, ones, ir_swap_axes(b, ones, 0, 1)), 8192, 8192, 8192, 8192);
  }
  Value bytes = INPUT(p, TT_I8, DIMS(2), 100, -100),
        flags = INPUT(p, TT_BOOL, DIMS(2, 2), 1, 1, 0, 0);
  EXPECT(p, ir_dot(b, bytes, bytes, &(DotAxes){NO_DIMS, NO_DIMS, DIMS(0), DIMS(0)}, TT_I32), 20000);
  EXPECT(p, ir_matmul(b, flags, ir_swap_axes(b, flags, 0, 1)), 1, 0, 0, 0);
  EXPECT(p, ir_erfc(b, INPUT(p, TT_F8E4M3FN, NO_DIMS, 0)), 1);
}

/* Compared as integers, because a double would hide the low bits. */
static void test_wide_integer_products(Program *p) {
  Builder *b = p->b;
  const int64_t left[] = {-3, 0x123456789abcdef, INT64_MIN + 1, UINT32_MAX};
  const int64_t right[] = {-0x7654321fedcba98, 0xfedcba987, -1, UINT32_MAX};
  uint64_t sum = 0;
  for (int i = 0; i < COUNT_OF(left); i++) sum += (uint64_t)left[i] * (uint64_t)right[i];
  Value xs[] = {ir_literal(b, TT_I64, DIMS(1, 1, 4), left),
                ir_literal(b, TT_I64, DIMS(1, 1, 4), right)};
  ir_barrier(b, xs, 2, xs);
  Value expected = ir_int(b, TT_I64, (int64_t)sum);
  EXPECT(p, ir_eq(b, ir_matmul(b, xs[0], ir_swap_axes(b, xs[1], 1, 2)), expected), 1);
  EXPECT(p, ir_eq(b, ir_convolution(b, xs[0], xs[1], &(Convolution){0}, TT_I64), expected), 1);
  Value many = ir_expand(b, INPUT(p, TT_I64, NO_DIMS, -1), DIMS(1, 70000));
  EXPECT(p, ir_matmul(b, many, ir_swap_axes(b, many, 0, 1)), 70000);
}

static void test_double_transforms(Program *p) {
  Builder *b = p->b;
  Value x = INPUT(p, TT_F64, DIMS(2, 4), 1, 2, 3, 4, 0, 1, 0, 0), odd = matrix(p, TT_F64);
  Value spectrum = ir_fft(b, FFT_REAL, x, DIMS(2, 4));
  EXPECT(p, ir_real(b, spectrum), 11, -2, -3, 9, -2, -1);
  EXPECT(p, ir_imag(b, spectrum), 0, 1, 0, 0, 3, 0);
  EXPECT(p, ir_fft(b, FFT_REAL_INVERSE, spectrum, DIMS(2, 4)), 1, 2, 3, 4, 0, 1, 0, 0);
  EXPECT(p, ir_fft(b, FFT_REAL_INVERSE, ir_fft(b, FFT_REAL, odd, DIMS(3)), DIMS(3)), 1, 2, 3, 4, 5,
         6);
}

/* The first result is the difference of two products, and needs the last bits of each operand. */
static void test_precise_convolutions(Program *p) {
  Value image = INPUT(p, TT_F32, DIMS(1, 1, 3), 1048833, 1048576, INFINITY);
  Value kernel = INPUT(p, TT_F32, DIMS(1, 1, 2), 1, -1);
  EXPECT(p, ir_convolution(p->b, image, kernel, &(Convolution){0}, TT_F32), 257, -INFINITY);
  Value turned =
      ir_convolution(p->b, ir_expand(p->b, ir_narrow(p->b, kernel, 2, 0, 1), DIMS(1, 1, 2)),
                     ir_narrow(p->b, image, 2, 0, 2), &(Convolution){0}, TT_F32);
  EXPECT(p, turned, 2097409);
}

/* Wide enough in its channels for the TPU's form to swap the operands. */
static void test_kernel_gradients(Program *p) {
  Builder *b = p->b;
  Value image = ir_expand(b, INPUT(p, TT_F32, DIMS(2, 1, 3), 1, 2, 3, 4, 5, 6), DIMS(2, 128, 3));
  Value features = INPUT(p, TT_F32, DIMS(2, 1, 2), 1, 10, 100, 1000);
  Dims layout = DIMS(1, 0, 2);
  Convolution gradient = {layout, layout, layout, .pad_low = DIMS(1), .pad_high = DIMS(0)};
  EXPECT(p, ir_narrow(b, ir_convolution(b, image, features, &gradient, TT_F32), 1, 127, 1), 4010,
         5421, 6532);
}

static void run(Device *device, Backend backend, void (*test)(Program *)) {
  Program *p = program_create(device);
  test(p);
  program_check(p, backend);
}

int main(void) {
  void (*const tests[])(Program *) = {
      test_unary,        test_binary,         test_constants_and_conversions,
      test_shapes,       test_algebra,        test_indexing,
      test_control_flow, test_empty_operands, test_narrow_dtypes};
  /* The TPU has forms of its own for these, which the CPU can run as well. */
  void (*const rewritten[])(Program *) = {test_reductions, test_wide_integer_products,
                                          test_double_transforms, test_precise_convolutions,
                                          test_kernel_gradients};
  Device *device;
  if (!CHECK_OK(device_create(&(TtOptions){CPU_PLUGIN_PATH}, &device))) return check_summary();
  for (int i = 0; i < COUNT_OF(tests); i++) run(device, BACKEND_CPU, tests[i]);
  for (int i = 0; i < COUNT_OF(rewritten); i++) {
    run(device, BACKEND_CPU, rewritten[i]);
    run(device, BACKEND_TPU, rewritten[i]);
  }
  device_release(device);
  return check_summary();
}
