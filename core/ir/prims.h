/* The primitives. Each row gives an enumerator PRIM_NAME, and an elementwise one an emitter
 * ir_name as well. */
#ifndef TT_IR_PRIMS_H
#define TT_IR_PRIMS_H

/* X(NAME, name, MLIR op, operand kinds, result): the result is SAME, REAL (a complex operand's
 * part), COMPLEX or BOOL. */
#define UNARY_PRIMS(X)                                                   \
  X(ABS, abs, "stablehlo.abs", KIND_SIGNED | KIND_INEXACT, REAL)         \
  X(NEG, neg, "stablehlo.negate", KIND_NUMERIC, SAME)                    \
  X(SIGN, sign, "stablehlo.sign", KIND_SIGNED | KIND_INEXACT, SAME)      \
  X(CEIL, ceil, "stablehlo.ceil", KIND_FLOAT, SAME)                      \
  X(FLOOR, floor, "stablehlo.floor", KIND_FLOAT, SAME)                   \
  X(ROUND, round, "stablehlo.round_nearest_even", KIND_FLOAT, SAME)      \
  X(EXP, exp, "stablehlo.exponential", KIND_INEXACT, SAME)               \
  X(EXPM1, expm1, "stablehlo.exponential_minus_one", KIND_INEXACT, SAME) \
  X(LOG, log, "stablehlo.log", KIND_INEXACT, SAME)                       \
  X(LOG1P, log1p, "stablehlo.log_plus_one", KIND_INEXACT, SAME)          \
  X(LOGISTIC, logistic, "stablehlo.logistic", KIND_INEXACT, SAME)        \
  X(SQRT, sqrt, "stablehlo.sqrt", KIND_INEXACT, SAME)                    \
  X(RSQRT, rsqrt, "stablehlo.rsqrt", KIND_INEXACT, SAME)                 \
  X(CBRT, cbrt, "stablehlo.cbrt", KIND_FLOAT, SAME)                      \
  X(SIN, sin, "stablehlo.sine", KIND_INEXACT, SAME)                      \
  X(COS, cos, "stablehlo.cosine", KIND_INEXACT, SAME)                    \
  X(TAN, tan, "stablehlo.tan", KIND_INEXACT, SAME)                       \
  X(TANH, tanh, "stablehlo.tanh", KIND_INEXACT, SAME)                    \
  X(NOT, not, "stablehlo.not", KIND_EXACT, SAME)                         \
  X(POPCOUNT, popcount, "stablehlo.popcnt", KIND_INTEGER, SAME)          \
  X(CLZ, clz, "stablehlo.count_leading_zeros", KIND_INTEGER, SAME)       \
  X(REAL, real, "stablehlo.real", KIND_INEXACT, REAL)                    \
  X(IMAG, imag, "stablehlo.imag", KIND_INEXACT, REAL)                    \
  X(IS_FINITE, is_finite, "stablehlo.is_finite", KIND_FLOAT, BOOL)       \
  X(ASIN, asin, "chlo.asin", KIND_INEXACT, SAME)                         \
  X(ACOS, acos, "chlo.acos", KIND_INEXACT, SAME)                         \
  X(ATAN, atan, "chlo.atan", KIND_INEXACT, SAME)                         \
  X(SINH, sinh, "chlo.sinh", KIND_INEXACT, SAME)                         \
  X(COSH, cosh, "chlo.cosh", KIND_INEXACT, SAME)                         \
  X(ASINH, asinh, "chlo.asinh", KIND_INEXACT, SAME)                      \
  X(ACOSH, acosh, "chlo.acosh", KIND_INEXACT, SAME)                      \
  X(ATANH, atanh, "chlo.atanh", KIND_INEXACT, SAME)                      \
  X(ERF, erf, "chlo.erf", KIND_FLOAT, SAME)                              \
  X(ERFC, erfc, "chlo.erfc", KIND_FLOAT, SAME)                           \
  X(ERFINV, erfinv, "chlo.erf_inv", KIND_FLOAT, SAME)                    \
  X(LGAMMA, lgamma, "chlo.lgamma", KIND_FLOAT, SAME)                     \
  X(DIGAMMA, digamma, "chlo.digamma", KIND_FLOAT, SAME)                  \
  X(BESSEL_I1E, bessel_i1e, "chlo.bessel_i1e", KIND_FLOAT, SAME)

/* On booleans ADD and MAX mean or, and MUL and MIN mean and. */
#define BINARY_PRIMS(X)                                               \
  X(ADD, add, "stablehlo.add", KIND_ANY, SAME)                        \
  X(SUB, sub, "stablehlo.subtract", KIND_NUMERIC, SAME)               \
  X(MUL, mul, "stablehlo.multiply", KIND_ANY, SAME)                   \
  X(DIV, div, "stablehlo.divide", KIND_NUMERIC, SAME)                 \
  X(REM, rem, "stablehlo.remainder", KIND_REAL, SAME)                 \
  X(POW, pow, "stablehlo.power", KIND_NUMERIC, SAME)                  \
  X(MAX, max, "stablehlo.maximum", KIND_ORDERED, SAME)                \
  X(MIN, min, "stablehlo.minimum", KIND_ORDERED, SAME)                \
  X(ATAN2, atan2, "stablehlo.atan2", KIND_FLOAT, SAME)                \
  X(AND, and, "stablehlo.and", KIND_EXACT, SAME)                      \
  X(OR, or, "stablehlo.or", KIND_EXACT, SAME)                         \
  X(XOR, xor, "stablehlo.xor", KIND_EXACT, SAME)                      \
  X(SHL, shl, "stablehlo.shift_left", KIND_INTEGER, SAME)             \
  X(SHR, shr, "stablehlo.shift_right_logical", KIND_INTEGER, SAME)    \
  X(SAR, sar, "stablehlo.shift_right_arithmetic", KIND_INTEGER, SAME) \
  X(COMPLEX, complex, "stablehlo.complex", KIND_FLOAT, COMPLEX)       \
  X(NEXT_AFTER, next_after, "chlo.next_after", KIND_FLOAT, SAME)      \
  X(ZETA, zeta, "chlo.zeta", KIND_FLOAT, SAME)                        \
  X(POLYGAMMA, polygamma, "chlo.polygamma", KIND_FLOAT, SAME)

/* X(NAME, name, operand kinds) */
#define COMPARE_PRIMS(X)  \
  X(EQ, eq, KIND_ANY)     \
  X(NE, ne, KIND_ANY)     \
  X(LT, lt, KIND_ORDERED) \
  X(LE, le, KIND_ORDERED) \
  X(GT, gt, KIND_ORDERED) \
  X(GE, ge, KIND_ORDERED)

/* X(NAME, MLIR op, fewest tensor operands, blocks). The blocks are the last operands. */
#define STRUCTURAL_PRIMS(X)                                 \
  X(PARAMETER, NULL, 0, 0)                                  \
  X(BLOCK_BEGIN, NULL, 0, 0)                                \
  X(ARGUMENT, NULL, 0, 0)                                   \
  X(BLOCK_END, NULL, 0, 0)                                  \
  X(COMBINER, NULL, 0, 0)                                   \
  X(RESULT, NULL, 0, 0)                                     \
  X(CONSTANT, "stablehlo.constant", 0, 0)                   \
  X(IOTA, "stablehlo.iota", 0, 0)                           \
  X(SELECT, "stablehlo.select", 3, 0)                       \
  X(CONVERT, "stablehlo.convert", 1, 0)                     \
  X(BITCAST, "stablehlo.bitcast_convert", 1, 0)             \
  X(RESHAPE, "stablehlo.reshape", 1, 0)                     \
  X(TRANSPOSE, "stablehlo.transpose", 1, 0)                 \
  X(BROADCAST, "stablehlo.broadcast_in_dim", 1, 0)          \
  X(SLICE, "stablehlo.slice", 1, 0)                         \
  X(CONCAT, "stablehlo.concatenate", 1, 0)                  \
  X(REVERSE, "stablehlo.reverse", 1, 0)                     \
  X(PAD, "stablehlo.pad", 2, 0)                             \
  X(DYNAMIC_SLICE, "stablehlo.dynamic_slice", 1, 0)         \
  X(DYNAMIC_UPDATE, "stablehlo.dynamic_update_slice", 2, 0) \
  X(DOT, "stablehlo.dot_general", 2, 0)                     \
  X(CONVOLUTION, "stablehlo.convolution", 2, 0)             \
  X(REDUCE, "stablehlo.reduce", 2, 1)                       \
  X(REDUCE_WINDOW, "stablehlo.reduce_window", 2, 1)         \
  X(SORT, "stablehlo.sort", 1, 1)                           \
  X(TOP_K, "chlo.top_k", 1, 0)                              \
  X(GATHER, "stablehlo.gather", 2, 0)                       \
  X(SCATTER, "stablehlo.scatter", 3, 1)                     \
  X(WHILE, "stablehlo.while", 1, 2)                         \
  X(CASE, "stablehlo.case", 1, 1)                           \
  X(CALL, "func.call", 0, 0)                                \
  X(KERNEL, NULL, 2, 0)                                     \
  X(LAYOUT, "stablehlo.custom_call", 1, 0)                  \
  X(TO_HOST, "stablehlo.custom_call", 1, 0)                 \
  X(TO_DEVICE, "stablehlo.custom_call", 1, 0)               \
  X(BARRIER, "stablehlo.optimization_barrier", 1, 0)        \
  X(ALL_REDUCE, "stablehlo.all_reduce", 1, 1)               \
  X(REDUCE_SCATTER, "stablehlo.reduce_scatter", 1, 1)       \
  X(ALL_GATHER, "stablehlo.all_gather", 1, 0)               \
  X(ALL_TO_ALL, "stablehlo.all_to_all", 1, 0)               \
  X(PERMUTE, "stablehlo.collective_permute", 1, 0)          \
  X(FFT, "stablehlo.fft", 1, 0)                             \
  X(TRIANGULAR_SOLVE, "stablehlo.triangular_solve", 2, 0)

/* X(NAME, the name under which python/torchtpu_kernels writes it) */
#define TUNED_KERNELS(X)                      \
  X(ATTENTION, "attention")                   \
  X(ATTENTION_BACKWARD, "attention_backward") \
  X(GROUPED_ROWS, "grouped_rows")             \
  X(GROUPED_SUMS, "grouped_sums")             \
  X(PAGED_ATTENTION, "paged_attention")

#define TUNED_ENUMERATOR(NAME, ...) TUNED_##NAME,
typedef enum Tuned { TUNED_KERNELS(TUNED_ENUMERATOR) TUNED_COUNT } Tuned;
#undef TUNED_ENUMERATOR

#define ALL_PRIMS(X) UNARY_PRIMS(X) BINARY_PRIMS(X) COMPARE_PRIMS(X) STRUCTURAL_PRIMS(X)

#define PRIM_ENUMERATOR(NAME, ...) PRIM_##NAME,
typedef enum Prim { PRIM_POISON, ALL_PRIMS(PRIM_ENUMERATOR) PRIM_COUNT } Prim;
#undef PRIM_ENUMERATOR

#endif
