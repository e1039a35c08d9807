/* Ways to evaluate functions that are not primitives, as precisely as float32 or float64 allows. */
#ifndef TT_OPS_LIB_APPROXIMATION_H
#define TT_OPS_LIB_APPROXIMATION_H

#include "ir/builder.h"

/* A function of x from a family, evaluated on the host. It may be slow. */
typedef long double (*Reference)(long double x, long double order);

/* The polynomial that agrees with a smooth function at the Chebyshev points of [low, high], which
 * leave out both ends. It is fitted now, and has as many terms as x's dtype can tell apart. */
Value interpolate(Builder *b, Value x, double low, double high, Reference reference, double order);

/* The integral over s > 0 of a smooth function that dies away at least exponentially. For each
 * element, `scale` is the distance over which it first changes. */
typedef Value (*Integrand)(Builder *b, Value s, const void *context);
Value integrate_to_infinity(Builder *b, Value scale, Integrand integrand, const void *context);

/* Without the cancellation of their definitions: exp(x) - 1 - x, and x - log(1 + x). */
Value exp_above_tangent(Builder *b, Value x);
Value log_below_tangent(Builder *b, Value x);

/* log(rate^count * exp(-rate) / count!), for any count >= 0, however large. */
Value log_poisson_mass(Builder *b, Value count, Value rate);

#endif
