/* Householder reflections of stacks of matrices, with LAPACK's signs and storage. */
#ifndef TT_OPS_LIB_REFLECTORS_H
#define TT_OPS_LIB_REFLECTORS_H

#include "ops/lib/matrices.h"

/* The matrix H = I - scale * vector * adjoint(vector). */
typedef struct Reflector {
  Value vector, scale;
} Reflector;

/* The H whose adjoint clears the column below row j and leaves a real `out_head` in that row. */
Reflector reflector_for(Builder *b, Value column, Value j, Value *out_head);

/* H times x, or the same with H's adjoint. */
Value reflect(Builder *b, Reflector reflector, Value x, bool is_adjoint);

/* Q is the product of the reflectors, first to last. */
typedef struct Qr {
  Value packed; /* R, and below its diagonal the vectors, whose leading ones are left out */
  Value scales; /* a vector */
} Qr;

Qr factor_qr(Builder *b, Value x);

/* Q times x, or the same with Q's adjoint. */
Value multiply_by_q(Builder *b, Qr qr, Value x, bool is_adjoint);

/* The first columns of Q, and the first rows of R. */
Value q_of(Builder *b, Qr qr, int64_t columns);
Value r_of(Builder *b, Qr qr, int64_t rows);

#endif
